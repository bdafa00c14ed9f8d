"""Kernels for Gaussian densities and moments: `CentredKernel` is stable, `FeatureKernel` fast."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.params import Params
from jaxem.data.container import Data
from jaxem.families.base import Kernel
from jaxem.families.covariance.matrices import Shared, compute_log_normalizer
from jaxem.families.gaussian.completion import Completion, complete_rows, compute_completion_width
from jaxem.families.gaussian.preconditioner import Preconditioner
from jaxem.numerics.linalg import matmul, matmul_transposed
from jaxem.utils.struct import Struct


class GaussianParams(Params):
    """The parameters of K Gaussians.

    Attributes:
        means: Shape ``(K, d)``.
        covariances: ``(K, d, d)`` if full or tied, ``(K, d)`` if diagonal, ``(K,)`` if spherical.
    """

    means: Array
    covariances: Array


class GaussianStats(Struct):
    """Weighted moments about the means μ_k of the parameters at which the E-step ran.

    Attributes:
        first: Σ_i r_ik (x_i − μ_k).
        second: Σ_i r_ik (x_i − μ_k)(x_i − μ_k)ᵀ, or its diagonal for diagonal covariances. For
            spherical covariances every column holds the mean of the diagonal. For tied covariances
            every component holds the mean of the K matrices.
    """

    first: Array
    second: Array


def recenter_moments(
    offset: Array, counts: Array, stats: GaussianStats, algebra: Any
) -> GaussianStats:
    """Return `stats` re-centred from μ_k to μ_k + `offset`, given the total weights `counts`."""
    first = stats.first - counts[:, None] * offset
    return GaussianStats(first, stats.second - algebra.outer(offset, stats.first + first))


def precondition_chunk(chunk: Data, preconditioner: Preconditioner | None) -> Array:
    """Return `chunk` preconditioned by `preconditioner`, as ``(d, rows)``, with NaN made finite."""
    x = chunk.x.T if chunk.missingness is None else jnp.where(jnp.isnan(chunk.x.T), 0, chunk.x.T)
    return x if preconditioner is None else preconditioner.rows(x)


class CentredKernel(Kernel):
    """A kernel that subtracts each component's mean from each row, which avoids cancellation."""

    def __init__(
        self, means: Array, factor: Any, preconditioner: Preconditioner | None, data: Data
    ) -> None:
        self.means, self.factor, self.preconditioner = means, factor, preconditioner
        self._width = compute_completion_width(factor, data)

    @property
    def width(self) -> int:
        return self._width

    def compute_features(self, chunk: Data) -> Any:
        # XLA would transpose the chunk again for each component, in a loop that is not vectorised.
        rows = lax.optimization_barrier(precondition_chunk(chunk, self.preconditioner))
        return complete_rows(rows[None] - self.means[:, :, None], self.factor, chunk)

    def build_log_joint(self, log_weights: Array) -> Callable[[Any], Array]:
        constant = (compute_log_normalizer(self.factor) + log_weights)[:, None]
        return lambda completion: (
            constant
            - self.factor.compute_squared_lengths(completion.residuals) / 2
            + completion.correction
        )

    def compute_sums(self, features: Any, responsibilities: Array) -> tuple[Array, Any]:
        moments = self.moments(features, responsibilities, responsibilities)
        return responsibilities.sum(axis=-1), moments

    def moments(self, rows: Completion, weights: Array, responsibilities: Array) -> GaussianStats:
        """Return the weighted moments of the completed `rows`.

        Args:
            rows: The result of `compute_features`.
            weights: The weights of the completed residuals, shape ``(K, rows)``.
            responsibilities: The weights of the conditional covariances, shape ``(K, rows)``.
        """
        first = jnp.sum(rows.residuals * weights[:, None], axis=-1)
        second = self.factor.scatter(rows.residuals, weights) + rows.scatter(responsibilities)
        return GaussianStats(first, second)

    def compute_statistics(self, sums: tuple[Array, GaussianStats]) -> tuple[Array, GaussianStats]:
        return sums[0], sums[1].replace(second=self.factor.average_tied_entries(sums[1].second))


class FeatureKernel(Kernel):
    """A kernel that expands the quadratic about one centre, so the E-step is two matrix products.

    With y = x − centre and φ = (1, y, the distinct products y_i y_j), log-densities are W φ and
    moments are r φᵀ. All components and restarts share φ. `compute_cancellation` gives the loss of
    accuracy.
    """

    def __init__(
        self, means: Array, factor: Any, preconditioner: Preconditioner | None, centre: Array
    ) -> None:
        self.offsets, self.factor = means - centre[None], factor
        self.preconditioner, self.centre = preconditioner, centre

    @property
    def width(self) -> int:
        k, d = self.offsets.shape
        return k + 1 + d + self.factor.n_products(d)

    def compute_features(self, chunk: Data) -> Any:
        return self.factor.monomials(self.prepend_intercept(chunk))

    def prepend_intercept(self, chunk: Data) -> Array:
        """Return (1, y) for the rows of `chunk`, shape ``(1 + d, rows)``."""
        x = chunk.x.T
        y = (
            x - self.centre[:, None]
            if self.preconditioner is None
            else self.preconditioner.compute_centred_rows(x)
        )
        return jnp.vstack([jnp.ones_like(y[:1]), y])

    def build_log_joint(self, log_weights: Array) -> Callable[[Any], Array]:
        # A matrix product may multiply −∞ by its zero padding, which gives NaN.
        log_weights = jnp.maximum(log_weights, -1e30)
        return partial(matmul, self.coefficients(compute_log_normalizer(self.factor) + log_weights))

    def coefficients(self, constants: Array) -> Array:
        """Return W such that W φ is `constants` minus half the squared Mahalanobis distances."""
        factor, offsets = self.factor, self.offsets[..., None]
        constants = constants[:, None] - factor.compute_squared_lengths(offsets) / 2
        return jnp.hstack([constants, factor.solve(offsets)[..., 0], self._quadratic])

    @property
    def _quadratic(self) -> Array:
        return self.factor.quadratic

    def compute_sums(self, features: Any, responsibilities: Array) -> Any:
        if len(features) < len(responsibilities) < 16:
            return matmul_transposed(responsibilities, features)
        return matmul(responsibilities, features.T)

    def compute_statistics(self, sums: Any) -> tuple[Array, GaussianStats]:
        d, counts = len(self.centre), sums[:, 0]
        stats = GaussianStats(sums[:, 1 : d + 1], self.factor.expand_entries(sums[:, d + 1 :], d))
        stats = recenter_moments(self.offsets, counts, stats, self.factor)
        return counts, stats.replace(second=self.factor.average_tied_entries(stats.second))


class TiedKernel(FeatureKernel):
    """A kernel for tied covariances: φ = (1, y, yᵀ Σ⁻¹ y), with one scatter for all components."""

    factor: Shared

    @property
    def width(self) -> int:
        k, d = self.offsets.shape
        return k + 3 * d

    def compute_features(self, chunk: Data) -> Array:
        return self.factor.with_lengths(self.prepend_intercept(chunk))

    @property
    def _quadratic(self) -> Array:
        return jnp.full_like(self.offsets[:, :1], -0.5)

    def compute_sums(self, features: Array, responsibilities: Array) -> tuple[Array, Array]:
        scatter = self.factor.scatter(features[None, 1:-1], responsibilities.sum(axis=0)[None])
        return super().compute_sums(features, responsibilities), scatter

    def compute_statistics(self, sums: tuple[Array, Array]) -> tuple[Array, GaussianStats]:
        linear, scatter = sums[0][:, :-1], self.factor.pack(sums[1])
        component_scatters = jnp.repeat(scatter / len(linear), len(linear), axis=0)
        return super().compute_statistics(jnp.hstack([linear, component_scatters]))


def compute_cancellation(offsets: Array, matrices: Array, factor: Any) -> Array:
    """Return the factor by which `FeatureKernel` magnifies rounding error, shape ``(K,)``.

    A second moment about the centre has size offset² + variance, and its error is measured relative
    to the conditional variance given the other columns. The errors of the columns are independent.

    Args:
        offsets: The means minus the centre, shape ``(K, d)``.
        matrices: The covariances.
        factor: The factorisation of `matrices`.
    """
    magnified = (offsets**2 + factor.diagonal(matrices)) * factor.precision_diagonal
    return jnp.sqrt(jnp.sum(magnified**2, axis=-1))
