"""The protocol for covariance structures, and the structures whose M-step is an average."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxem.families.covariance.matrices import Dense, Diagonal, Isotropic, Shared
from jaxem.numerics.special import safe_divide


class Structure:
    """Full covariances, and the base class of the structures that constrain them.

    Covariances are *stored* in the shape that users see and *expanded* to the matrices of `algebra`
    for computing. The methods use these arguments:

    - `stored`: Covariances in the stored shape.
    - `matrices`: Expanded covariances, ``(K, d, d)`` if dense and ``(K, d)`` if diagonal.
    - `old`: The expanded covariances before the M-step.
    - `counts`: The expected count of each component, shape ``(K,)``.
    - `noise`: The variance floor of each component in each column, shape ``(K, d)``.
    """

    algebra: ClassVar[Any] = Dense

    unshared: ClassVar[str] = "full"
    """The name of the structure of the same stored shape in which components share nothing."""

    rotates: ClassVar[bool] = False
    """Whether rotations are the only changes of coordinates that preserve the structure."""

    def shape(self, k: int, d: int) -> tuple[int, ...]:
        """Return the stored shape for `k` components and `d` columns."""
        return (k, d, d)

    def expand(self, stored: Array, d: int) -> Array:
        """Return the covariances `stored` as matrices for `d` columns."""
        return stored

    def store(self, matrices: Array) -> Array:
        """Return `matrices`, which must have this structure, in the stored shape."""
        return matrices

    def factor(self, matrices: Array) -> Any:
        """Return the factorisation of `matrices`, which must have this structure."""
        return self.algebra.of(matrices)

    def per_row(self, sums: Array, counts: Array) -> Array:
        """Return each component's `sums` divided by its entry of `counts`, as input for `pool`."""
        return scale_components(safe_divide(jnp.ones_like(counts), counts), sums)

    def pool(self, values: Array, counts: Array) -> Array:
        """Return `values` averaged over the components or columns that share a parameter.

        Components are weighted by `counts`. Applied to the components' unconstrained estimates,
        this is the M-step.
        """
        return values

    def replace_points(self, matrices: Array, old: Array, noise: Array) -> Array:
        """Return the estimates `matrices`, with a shape assigned to each point mass."""
        return matrices

    def constrain(self, matrices: Array, counts: Array, old: Array, noise: Array) -> Array:
        """Return the M-step's covariances from the pooled and floored estimates `matrices`."""
        return matrices

    def improve(self, matrices: Array, counts: Array, old: Array, noise: Array) -> Array:
        """Return covariances that fit the estimates `matrices` better than `old`, at fixed cost."""
        return self.constrain(self.pool(matrices, counts), counts, old, noise)

    def copies(self, k: int, d: int) -> int:
        """Return how often each free variance is repeated in `k` matrices of `d` columns."""
        return 1

    def keep_empty(self, empty: Array, old: Array, new: Array) -> Array:
        """Return `new`, with the unshared parameters of the components in `empty` from `old`."""
        return jnp.where(empty.reshape(-1, *[1] * (new.ndim - 1)), old, new)

    def drop_repeats(self, coordinates: Array) -> Array:
        """Drop the repeats from `coordinates` of shape ``(K, entries)``; the result broadcasts."""
        return coordinates

    def to_local_coordinates(self, origin: Array, matrices: Array, noise: Array) -> Array:
        """Return the unconstrained local coordinates of `matrices` about the matrices `origin`."""
        return self._select_free_entries(
            self.algebra.of(origin).to_local_coordinates(self.algebra.of(matrices)), origin, noise
        )

    def from_local_coordinates(self, origin: Array, step: Array, noise: Array) -> Array:
        """Return the matrices at the local coordinates `step` about the matrices `origin`."""
        size = len(self.algebra.entries(origin.shape[-1])[0])
        return self.algebra.of(origin).from_local_coordinates(
            jnp.broadcast_to(step, (len(origin), size))
        )

    def find_active_bounds(self, origin: Array, floored: Array, noise: Array) -> Array:
        """Return a mask of the coordinates of the conditional variances marked in `floored`."""
        entries = self.algebra.pack(self.algebra.from_diagonal(floored.astype(origin.dtype)))
        return self._select_free_entries(entries, origin, noise) > 0

    def _select_free_entries(self, entries: Array, origin: Array, noise: Array) -> Array:
        """Return the free coordinates among `entries`, the packed entries of every component."""
        return self.drop_repeats(entries)

    def compute_constraint_residual(self, matrices: Array) -> Array | None:
        """Return the deviation of `matrices` from the structure, or None if `violations` tests it.

        The residual is meaningful only for matrices that are well above their floor.
        """
        return None

    def find_zero_variance_columns(self, columns: Array) -> Array:
        """Return a mask of the variances estimated as 0 if the masked `columns` are constant."""
        return columns

    def violations(self, stored: Array) -> dict[str, Array]:
        """Return a violation flag for each constraint on `stored` except positive definiteness."""
        scale = jnp.sqrt(jnp.abs(Dense.diagonal(stored)))
        asymmetric = jnp.abs(stored - stored.mT) > 1e-3 * Dense.outer(scale, scale)
        return {"covariances must be symmetric": jnp.any(asymmetric)}


class Tied(Structure):
    """One full matrix, repeated for every component."""

    def factor(self, matrices: Array) -> Any:
        return (Shared if self.algebra is Dense else self.algebra).of(matrices)

    def per_row(self, sums: Array, counts: Array) -> Array:
        # A tied scatter matrix is divided among all the components, including empty ones.
        return jnp.broadcast_to(sums.sum(axis=0, keepdims=True) / counts.sum(), sums.shape)

    def pool(self, values: Array, counts: Array) -> Array:
        return jnp.broadcast_to(average_components(values, counts), values.shape)

    def copies(self, k: int, d: int) -> int:
        return k

    def keep_empty(self, empty: Array, old: Array, new: Array) -> Array:
        return new

    def drop_repeats(self, coordinates: Array) -> Array:
        return coordinates[:1]

    def violations(self, stored: Array) -> dict[str, Array]:
        scale = jnp.sqrt(jnp.abs(Dense.diagonal(stored)))
        differ = jnp.any(jnp.abs(stored - stored[:1]) > 1e-3 * Dense.outer(scale, scale))
        return super().violations(stored) | {"tied covariances must all be equal": differ}


class DiagonalCovariance(Structure):
    """A variance for each component and column."""

    algebra = Diagonal
    unshared = "diagonal"

    def shape(self, k: int, d: int) -> tuple[int, ...]:
        return (k, d)

    def violations(self, stored: Array) -> dict[str, Array]:
        return {}


class TiedDiagonal(Tied, DiagonalCovariance):
    """A variance for each column, repeated for every component."""

    def violations(self, stored: Array) -> dict[str, Array]:
        differ = jnp.any(jnp.abs(stored - stored[:1]) > 1e-3 * stored)
        return {"tied variances must all be equal": differ}


class Spherical(DiagonalCovariance):
    """One variance for each component."""

    algebra, unshared = Isotropic, "spherical"

    def shape(self, k: int, d: int) -> tuple[int, ...]:
        return (k,)

    def expand(self, stored: Array, d: int) -> Array:
        return jnp.broadcast_to(stored[:, None], (len(stored), d))

    def store(self, matrices: Array) -> Array:
        return matrices[:, 0]

    def pool(self, values: Array, counts: Array) -> Array:
        return Isotropic.average_tied_entries(values)

    def copies(self, k: int, d: int) -> int:
        return d

    def drop_repeats(self, coordinates: Array) -> Array:
        return coordinates[:, :1]

    def find_zero_variance_columns(self, columns: Array) -> Array:
        return columns & columns.all()


class TiedSpherical(Spherical, TiedDiagonal):
    """One variance, repeated for every component."""

    def pool(self, values: Array, counts: Array) -> Array:
        return Tied.pool(self, super().pool(values, counts), counts)

    def copies(self, k: int, d: int) -> int:
        return k * d

    def drop_repeats(self, coordinates: Array) -> Array:
        return coordinates[:1, :1]


def scale_components(factors: Array, values: Array) -> Array:
    """Multiply each component's `values` by its entry of `factors`."""
    return factors.reshape(-1, *[1] * (values.ndim - 1)) * values


def average_components(values: Array, counts: Array) -> Array:
    """Return the mean of `values` over the components, weighted by `counts`, keeping the axis."""
    return jnp.sum(scale_components(counts / counts.sum(), values), axis=0, keepdims=True)
