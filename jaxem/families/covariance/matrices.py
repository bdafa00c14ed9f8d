"""Batches of K covariance matrices, dense or diagonal, behind one set of operations.

An instance is a factorised batch, Σ = L Lᵀ. Static methods work on plain arrays: "matrices" have
shape ``(K, d, d)`` for `Dense` and ``(K, d)`` for `Diagonal`, and "rows" ``(K, d, m)``.
"""

import math
from functools import reduce
from itertools import pairwise
from operator import add
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxem.data.chunks import materialize
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.utils.control import differentiate_as
from jaxem.utils.struct import Struct

LOG_ROOT_2PI = math.log(2 * math.pi) / 2


def compute_log_normalizer(factor: Any) -> Array:
    """Return −½ ln |2πΣ| for each component of the factorised covariances `factor`."""
    return -jnp.sum(jnp.log(factor.scales) + LOG_ROOT_2PI, axis=-1)


def _sum_whitened_squares(inverse: Array, rows: Array) -> Array:
    return jnp.sum(matmul(inverse, rows) ** 2, axis=1)


def _unroll_whitened_squares(inverse: Array, rows: Array) -> Array:
    """Return `_sum_whitened_squares` with unrolled sums.

    With no reduction operation, XLA compiles this to one loop, which is several times faster.
    """
    whitened = [
        reduce(add, (inverse[:, i, j, None] * rows[:, j] for j in range(i + 1)))
        for i in range(rows.shape[1])
    ]
    return reduce(add, (column**2 for column in whitened))


_compute_narrow_squares = differentiate_as(_unroll_whitened_squares, _sum_whitened_squares)


class Dense(Struct):
    """Full matrices, as their lower Cholesky factors L (`root`) and L⁻¹ (`inverse`)."""

    root: Array
    inverse: Array

    diagonal = staticmethod(linalg.diagonal)
    from_diagonal = staticmethod(linalg.from_diagonal)
    pack = staticmethod(linalg.pack)
    expand_entries = staticmethod(linalg.unpack)
    compute_shortfall = staticmethod(linalg.compute_pivot_increments)

    @classmethod
    def of(cls, matrices: Array) -> Self:
        """Return the Cholesky factorisation of `matrices`."""
        return cls(*linalg.cholesky(matrices))

    @staticmethod
    def outer(a: Array, b: Array) -> Array:
        """Return the symmetric part of a bᵀ, for vectors `a` and `b` of shape ``(K, d)``."""
        return (a[:, :, None] * b[:, None, :] + b[:, :, None] * a[:, None, :]) / 2

    @staticmethod
    def product(a: Array, b: Array) -> Array:
        """Return the symmetric part of A Bᵀ, for matrices `a` and `b` of shape ``(K, d, m)``."""
        return linalg.symmetrize(matmul(a, b.mT))

    @staticmethod
    def scatter(rows: Array, weights: Array) -> Array:
        """Return Σ_i w_i v_i v_iᵀ, for the vectors v_i in `rows` and `weights` of ``(K, m)``."""
        weighted = rows * weights[:, None]
        if rows.shape[1] <= linalg.MAX_UNROLLED_DIMENSION:
            product = jnp.sum(weighted[:, :, None] * rows[:, None], axis=-1)
        else:
            product = matmul(weighted, rows.mT)
        return linalg.symmetrize(product)

    @staticmethod
    def entries(d: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the row and column indices of the distinct entries of a `d` × `d` matrix."""
        row, column = np.tril_indices(d)
        return row, column

    @staticmethod
    def average_tied_entries(scatter: Array) -> Array:
        """Return `scatter` averaged over the entries that this class constrains to be equal."""
        return scatter

    @staticmethod
    def n_products(d: int) -> int:
        """Return the number of distinct products y_i y_j in a quadratic form in `d` columns."""
        return d * (d + 1) // 2

    @staticmethod
    def monomials(rows: Array) -> Array:
        """Append the distinct products y_i y_j to `rows`, which is (1, y) of ``(1 + d, m)``."""
        return _append_products(rows, *Dense.entries(len(rows) - 1))

    @property
    def quadratic(self) -> Array:
        """The coefficients of the distinct products y_i y_j in −½ yᵀ Σ⁻¹ y."""
        multipliers = np.where(np.equal(*self.entries(self.root.shape[-1])), -0.5, -1.0)
        return multipliers.astype(self.root.dtype)[None] * self.pack(self.precision)

    @property
    def scales(self) -> Array:
        """The diagonal of L: each column's standard deviation given the earlier columns."""
        return linalg.diagonal(self.root)

    @property
    def precision(self) -> Array:
        """Σ⁻¹."""
        return matmul(self.inverse.mT, self.inverse)

    @property
    def precision_diagonal(self) -> Array:
        """The diagonal of Σ⁻¹."""
        return jnp.sum(self.inverse**2, axis=1)

    def compute_floor_ratios(self, noise: Array) -> Array:
        """Return each pivot's floor divided by the pivot: 1 on the floor, and less above it.

        A pivot is a column's variance given the earlier columns. Its floor follows from `noise`,
        the variance floors of the columns. `noise` and the result have shape ``(K, d)``.
        """
        return jnp.sum(self.inverse**2 * noise[:, None, :], axis=-1)

    def whiten(self, rows: Array) -> Array:
        """Return L⁻¹ v for each vector v in `rows`."""
        return matmul(self.inverse, rows)

    def compute_squared_lengths(self, rows: Array) -> Array:
        """Return vᵀ Σ⁻¹ v for each vector v in `rows`, shape ``(K, m)``."""
        if (d := rows.shape[1]) > 128:  # Bands of L⁻¹ skip most of its upper triangle.
            bands = pairwise(np.linspace(0, d, min(d // 64, 8) + 1).astype(int).tolist())
            whitened = [matmul(self.inverse[:, a:b, :b], rows[:, :b]) for a, b in bands]
            return reduce(add, (jnp.sum(band**2, axis=1) for band in whitened))
        is_narrow = d <= linalg.MAX_UNROLLED_DIMENSION
        return (_compute_narrow_squares if is_narrow else _sum_whitened_squares)(self.inverse, rows)

    def solve(self, rows: Array) -> Array:
        """Return Σ⁻¹ v for each vector v in `rows`."""
        return matmul(self.inverse.mT, self.whiten(rows))

    def unwhiten(self, rows: Array) -> Array:
        """Return L v for each vector v in `rows`, the inverse of `whiten`."""
        return matmul(self.root, rows)

    def whiten_matrices(self, matrices: Array) -> Array:
        """Return L⁻¹ A L⁻ᵀ for each matrix A in `matrices`."""
        return linalg.sandwich(self.inverse, matrices)

    def to_local_coordinates(self, other: Self) -> Array:
        """Return the packed entries of L⁻¹ L_other, with logarithms on the diagonal."""
        lower_triangle = jnp.tril(matmul(self.inverse, other.root), -1)
        return self.pack(lower_triangle + self.from_diagonal(jnp.log(other.scales / self.scales)))

    def from_local_coordinates(self, step: Array) -> Array:
        """Return the matrices with the local coordinates `step` about this batch."""
        entries = self.expand_entries(step, self.root.shape[-1])
        change = jnp.tril(entries, -1) + self.from_diagonal(jnp.exp(self.diagonal(entries)))
        root = matmul(self.root, change)
        return linalg.symmetrize(matmul(root, root.mT))


class Shared(Dense):
    """One full matrix for all the components, factorised once."""

    @classmethod
    def of(cls, matrices: Array) -> Self:
        # This form of the mean is exact for equal matrices, and divides a derivative equally among
        # them.
        mean_matrix = matrices[:1] + jnp.mean(matrices - matrices[:1], axis=0, keepdims=True)
        return cls(*(jnp.broadcast_to(a, matrices.shape) for a in linalg.cholesky(mean_matrix)))

    @staticmethod
    def average_tied_entries(scatter: Array) -> Array:
        return jnp.broadcast_to(scatter.mean(axis=0, keepdims=True), scatter.shape)

    def with_lengths(self, rows: Array) -> Array:
        """Append yᵀ Σ⁻¹ y to `rows`, which is (1, y) of shape ``(1 + d, m)``."""
        single_factor = Dense(self.root[:1], self.inverse[:1])
        return materialize(
            jnp.vstack([rows, single_factor.compute_squared_lengths(rows[None, 1:])])
        )


class Diagonal(Struct):
    """Diagonal matrices, as their square roots. The methods are those of `Dense`."""

    scales: Array

    @classmethod
    def of(cls, matrices: Array) -> Self:
        return cls(jnp.sqrt(matrices))

    @staticmethod
    def diagonal(matrices: Array) -> Array:
        return matrices

    from_diagonal = pack = average_tied_entries = diagonal

    @staticmethod
    def compute_shortfall(matrices: Array, noise: Array) -> Array:
        return lax.stop_gradient(jnp.maximum(noise - matrices, 0))

    @staticmethod
    def outer(a: Array, b: Array) -> Array:
        return a * b

    @staticmethod
    def product(a: Array, b: Array) -> Array:
        return jnp.sum(a * b, axis=-1)

    @staticmethod
    def scatter(rows: Array, weights: Array) -> Array:
        return jnp.sum(rows**2 * weights[:, None], axis=-1)

    @staticmethod
    def entries(d: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        return np.arange(d), np.arange(d)

    @staticmethod
    def n_products(d: int) -> int:
        return d

    @staticmethod
    def monomials(rows: Array) -> Array:
        return _append_products(rows, *Diagonal.entries(len(rows) - 1))

    @property
    def quadratic(self) -> Array:
        return -self.precision / 2

    @staticmethod
    def expand_entries(entries: Array, d: int) -> Array:
        return entries

    @property
    def precision(self) -> Array:
        return self.scales**-2

    precision_diagonal = precision

    def compute_floor_ratios(self, noise: Array) -> Array:
        return self.whiten_matrices(noise)

    def whiten(self, rows: Array) -> Array:
        return rows * (1 / self.scales)[..., None]

    def compute_squared_lengths(self, rows: Array) -> Array:
        whitened = self.whiten(rows)
        if (d := rows.shape[1]) > linalg.MAX_UNROLLED_DIMENSION:
            return jnp.sum(whitened**2, axis=1)
        return reduce(add, (whitened[:, j] ** 2 for j in range(d)))

    def solve(self, rows: Array) -> Array:
        return rows * self.precision[..., None]

    def unwhiten(self, rows: Array) -> Array:
        return rows * self.scales[..., None]

    def whiten_matrices(self, matrices: Array) -> Array:
        return matrices * self.precision

    def to_local_coordinates(self, other: Self) -> Array:
        return jnp.log(other.scales / self.scales)

    def from_local_coordinates(self, step: Array) -> Array:
        return (self.scales * jnp.exp(step)) ** 2


class Isotropic(Diagonal):
    """Multiples of the identity, whose only quadratic feature is the squared norm of y."""

    @staticmethod
    def average_tied_entries(scatter: Array) -> Array:
        return jnp.broadcast_to(scatter.mean(axis=1, keepdims=True), scatter.shape)

    @staticmethod
    def n_products(d: int) -> int:
        return 1

    @staticmethod
    def monomials(rows: Array) -> Array:
        return materialize(jnp.vstack([rows, jnp.sum(rows[1:] ** 2, axis=0, keepdims=True)]))

    @property
    def quadratic(self) -> Array:
        return -self.precision[:, :1] / 2

    @staticmethod
    def expand_entries(entries: Array, d: int) -> Array:
        return jnp.broadcast_to(entries / d, (len(entries), d))


def _append_products(rows: Array, row: NDArray[np.intp], column: NDArray[np.intp]) -> Array:
    rows, indices = materialize(rows), np.arange(len(rows))
    return materialize(rows[np.r_[0 * indices, row + 1]] * rows[np.r_[indices, column + 1]])
