"""The E-step of factor models, x = μ + Λz + e, with z ~ N(0, I) and e ~ N(0, Ψ) for diagonal Ψ.

The Woodbury form of Σ⁻¹ suffers cancellation as a uniqueness nears zero. Each squared distance is
instead computed as the sum of the squared factor scores and the squared residuals.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.algorithms.gaussian_rows import Gaussians
from jaxem.data.container import Data
from jaxem.families.base import Kernel
from jaxem.families.covariance.matrices import LOG_ROOT_2PI
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.utils.struct import Struct


class FactorStats(Struct):
    """Expected sums over the rows, with z̃ = (1, z) and ẽ = Ψ^−½ e at the E-step's parameters.

    Attributes:
        factors: Σ r z̃ z̃ᵀ, shape ``(K, 1 + q, 1 + q)``.
        cross: Σ r z̃ ẽᵀ, shape ``(K, 1 + q, d)``.
        excess: Σ r (ẽ² − 1), shape ``(K, d)``.
        information: Σ r (1 − leverage)² over the observed values: the effective sample size for
            each uniqueness.
        missing: Σ r over the missing values.
    """

    factors: Array
    cross: Array
    excess: Array
    information: Array
    missing: Array


class Basis(Struct):
    """An orthonormal basis [B, W] for the rows of [A, I], where A = Λᵀ Ψ^−½ and B = W A.

    For a row with y = Ψ^−½ (x − μ), the posterior of z is N(Wᵀ B y, WᵀW). A row with missing
    values has its own basis, from an A with zeros in the missing columns.

    Attributes:
        columns: B, shape ``(..., q, d)``.
        root: W, triangular, shape ``(..., q, q)``.
    """

    columns: Array
    root: Array

    @classmethod
    def of(cls, a: Array) -> Self:
        """Return the basis for the matrix `a` by two passes of Cholesky QR.

        A single pass would square the condition number.
        """
        q, eps = a.shape[-2], float(jnp.finfo(a.dtype).eps)
        identity = np.eye(q, dtype=a.dtype).reshape(*[1] * (a.ndim - 2), q, q)

        def invert_cholesky(gram: Array) -> Array:
            return linalg.cholesky(gram.reshape(-1, q, q))[1].reshape(gram.shape)

        gram = (matmul(a, a.mT) + identity) * (1 + 8 * q * eps * identity)
        first_whitener = invert_cholesky(lax.stop_gradient(gram))
        # The barrier gives every use of `columns` identical rounding.
        columns = lax.optimization_barrier(matmul(first_whitener, a))
        second_whitener = invert_cholesky(
            matmul(columns, columns.mT) + matmul(first_whitener, first_whitener.mT)
        )
        return cls(matmul(second_whitener, columns), matmul(second_whitener, first_whitener))

    @property
    def leverage(self) -> Array:
        """The fraction of each column's variance, given the other columns, due to the factors."""
        return linalg.dot(self.columns, self.columns, axis=-2)

    @property
    def uniqueness_fraction(self) -> Array:
        """The fraction due to the uniqueness: 1 − `leverage`, but at least eps."""
        return jnp.maximum(1 - self.leverage, jnp.finfo(self.root.dtype).eps)

    @property
    def covariances(self) -> Array:
        """The posterior covariances of z, WᵀW."""
        return matmul(self.root.mT, self.root)

    @property
    def log_scale(self) -> Array:
        """Half the log-determinant of `covariances`."""
        return jnp.log(linalg.diagonal(self.root)).sum(axis=-1)


class Scores(NamedTuple):
    """A Gaussian distribution of z for each row of a chunk.

    Attributes:
        means: Shape ``(K, q, rows)``.
        residuals: y − Aᵀ means, shape ``(K, d, rows)``, with zeros for the missing values.
        basis: With leading axes ``(K, rows)``; or ``(K, 1)`` if the rows are complete.
        is_observed: 1 for each observed value, shape ``(rows, d)``; or a single row of ones.
    """

    means: Array
    residuals: Array
    basis: Basis
    is_observed: Array


class FactorKernel(Kernel):
    """A kernel that costs O(d q) for a complete row, and O(d q²) for a row with missing values."""

    def __init__(
        self,
        means: Array,
        loadings: Array,
        variances: Array,
        shift: Array | None,
        has_missing: bool,
    ) -> None:
        self.means = means
        self.scales = jnp.sqrt(variances)
        self.shift = shift
        self.has_missing = has_missing
        self.loadings = loadings.mT * (1 / self.scales)[:, None]
        self.basis = Basis.of(self.loadings)

    @property
    def width(self) -> int:
        k, q, d = self.loadings.shape
        return 4 * k * (d + q) * (q if self.has_missing else 1)

    def standardized(self, chunk: Data) -> tuple[Array, Array]:
        """Return y = Ψ^−½ (x − μ) for `chunk`, and the indicators of the observed values.

        y has shape ``(K, d, rows)``, with zeros for missing values. The indicators have shape
        ``(rows, d)``.
        """
        x = chunk.x if self.shift is None else chunk.x - self.shift[None]
        observed = jnp.ones(x.shape, bool) if chunk.missingness is None else ~jnp.isnan(x)
        centred = jnp.where(observed.T[None], x.T[None] - self.means[:, :, None], 0)
        return centred * (1 / self.scales)[:, :, None], observed.astype(x.dtype)

    def compute_features(self, chunk: Data) -> Scores:
        y, observed = self.standardized(chunk)
        if chunk.missingness is None:
            return self.project(y)
        basis = Basis.of(self.loadings[:, None] * observed[None, :, None])
        u = matmul(basis.columns, y.mT[..., None])
        residuals = y - linalg.dot(basis.columns, u, axis=2).mT
        return Scores(linalg.dot(basis.root, u, axis=2).mT, residuals, basis, observed)

    def project(self, y: Array) -> Scores:
        """Return the posterior of z for the complete standardised rows `y`, ``(K, d, rows)``."""
        columns, root = self.basis.columns, self.basis.root
        u, shared_basis = matmul(columns, y), Basis(columns[:, None], root[:, None])
        residuals = y - matmul(columns.mT, u)
        return Scores(matmul(root.mT, u), residuals, shared_basis, jnp.ones_like(self.means[:1]))

    def compute_scores(self, q: Gaussians, chunk: Data) -> Scores:
        """Return the `Scores` of `chunk` under any Gaussian distribution `q` of z.

        The kernel must have one component. The basis in the result is not orthonormal.
        """
        (y, observed), means = self.standardized(chunk), jnp.nan_to_num(q.means.T[None])
        # Rows of weight zero may hold NaN.
        root = jnp.nan_to_num(linalg.cholesky(q.covariances)[0].mT[None])
        basis = Basis(matmul(root, self.loadings[:, None]) * observed[None, :, None], root)
        return Scores(
            means, (y - matmul(self.loadings.mT, means)) * observed.T[None], basis, observed
        )

    def at_means(self, scores: Scores) -> Array:
        """Return ln p(x, z) at z = ``scores.means``, without the normalising constant of p(z)."""
        distances = jnp.sum(scores.residuals**2, axis=1) + jnp.sum(scores.means**2, axis=1)
        # Centre the terms: a matrix product sums sequentially, and loses whole nats to rounding
        # over thousands of equal terms.
        log_scales = jnp.log(self.scales) + LOG_ROOT_2PI
        mean_log_scale = log_scales.mean(axis=1, keepdims=True)
        constants = mean_log_scale * scores.is_observed.sum(axis=1)[None] + matmul(
            log_scales - mean_log_scale, scores.is_observed.T
        )
        return -constants - distances / 2

    def build_log_joint(self, log_weights: Array) -> Callable[[Scores], Array]:
        return lambda scores: (
            self.at_means(scores) + (scores.basis.log_scale + log_weights[:, None])
        )

    def compute_sums(self, features: Scores, responsibilities: Array) -> tuple[Array, FactorStats]:
        means, residuals, basis, observed = features
        weights, counts = responsibilities[:, None], responsibilities.sum(axis=1)
        augmented = jnp.concatenate([jnp.ones_like(weights), means], axis=1)
        # The posterior covariance of z is weighted by the total responsibility of each basis.
        totals = responsibilities if len(observed) > 1 else counts[:, None]
        weighted = lax.collapse(basis.root * totals[:, :, None, None], 1, 3).mT
        covariance_sum, cross_covariance_sum = (
            matmul(weighted, lax.collapse(a, 1, 3)) for a in (basis.root, basis.columns)
        )
        noise_fractions = (1 - basis.leverage) * observed[None]
        return counts, FactorStats(
            matmul(augmented * weights, augmented.mT)
            + jnp.pad(covariance_sum, ((0, 0), (1, 0), (1, 0))),
            matmul(augmented * weights, residuals.mT)
            - jnp.pad(cross_covariance_sum, ((0, 0), (1, 0), (0, 0))),
            matmul(residuals**2, weights.mT)[:, :, 0]
            - matmul(totals[:, None], noise_fractions)[:, 0],
            matmul(totals[:, None], noise_fractions**2)[:, 0],
            matmul(totals, 1 - observed),
        )
