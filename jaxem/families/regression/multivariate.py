"""K regressions of a vector on a design, with Gaussian noise: y = W_k φ + e, e ~ N(0, Σ_k).

In each function, `noise` is the `Gaussian` family that holds the structure of Σ and its floor.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxem.core.compilation import compiled
from jaxem.core.geometry.base import Geometry
from jaxem.core.params import Fixed, Params
from jaxem.data.container import Data
from jaxem.data.subsamples import column_moments
from jaxem.families.base import Kernel
from jaxem.families.covariance.base import Structure
from jaxem.families.covariance.matrices import Dense, compute_log_normalizer
from jaxem.families.gaussian.completion import Completion, complete_rows, compute_completion_width
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.gaussian.kernels import GaussianParams, GaussianStats
from jaxem.families.gaussian.preconditioner import Preconditioner, build_preconditioner
from jaxem.families.gaussian.prior import CovariancePrior
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.priors import InverseWishart
from jaxem.utils.struct import Struct


class LinearParams(Params):
    """The parameters of K regressions of d columns.

    Attributes:
        coefficients: Shape ``(K, d, p)``, the intercepts first.
        covariances: The noise covariances, shaped like the covariances of a `Gaussian`.
    """

    coefficients: Array
    covariances: Array

    @property
    def noise(self) -> GaussianParams:
        """The parameters of the zero-mean Gaussian noise e."""
        return GaussianParams(jnp.zeros_like(self.coefficients[:, :, 0]), self.covariances)


class LinearStats(Struct):
    """Σ r φ φᵀ, Σ r e φᵀ and Σ r e eᵀ or its diagonal, for the residuals e of the E-step."""

    gram: Array
    cross: Array
    scatter: Array

    def compute_scatter_after(self, change: Array, algebra: Any) -> Array:
        """Return the residual scatter after `change` is added to the coefficients."""
        return self.scatter + algebra.product(change, matmul(change, self.gram) - 2 * self.cross)


class LinearKernel(Kernel):
    """The kernel of K regressions. `columns(chunk)` returns the design and response, rows last."""

    def __init__(
        self,
        columns: Callable[[Data], tuple[Array, Array]],
        coefficients: Array,
        factor: Any,
        data: Data,
    ) -> None:
        self.columns, self.coefficients, self.factor = columns, coefficients, factor
        self._width = 4 * coefficients[:, 0].size + compute_completion_width(factor, data)

    @property
    def width(self) -> int:
        return self._width

    def compute_features(self, chunk: Data) -> tuple[Array, Completion]:
        (design_matrix, y), (k, d, p) = self.columns(chunk), self.coefficients.shape
        means = matmul(self.coefficients.reshape(k * d, p), design_matrix).reshape(k, d, -1)
        return design_matrix, complete_rows(y[None] - means, self.factor, chunk)

    def build_log_joint(self, log_weights: Array) -> Callable[[Any], Array]:
        constant = (compute_log_normalizer(self.factor) + log_weights)[:, None]
        return lambda features: (
            constant
            - self.factor.compute_squared_lengths(features[1].residuals) / 2
            + features[1].correction
        )

    def compute_sums(self, features: Any, responsibilities: Array) -> tuple[Array, LinearStats]:
        design_matrix, completion = features
        weighted = (responsibilities[:, None] * completion.residuals).reshape(
            -1, design_matrix.shape[1]
        )
        stats = LinearStats(
            Dense.scatter(design_matrix[None], responsibilities),
            matmul(weighted, design_matrix.T).reshape(self.coefficients.shape),
            self.factor.scatter(completion.residuals, responsibilities)
            + completion.scatter(responsibilities),
        )
        return responsibilities.sum(axis=1), stats


def factor_gram(gram: Array) -> Dense:
    """Factorise the matrices `gram`, damped where the rows do not determine a coefficient."""
    info, diagonal = jnp.finfo(gram.dtype), linalg.diagonal(gram)
    min_pivots = jnp.where(diagonal > 1000 * info.tiny, 8 * info.eps * diagonal, 1)
    return Dense.of(gram + linalg.from_diagonal(linalg.compute_pivot_increments(gram, min_pivots)))


def solve_coefficient_change(gram: Array, cross: Array) -> Array:
    """Return the least-squares change in the coefficients; undetermined ones keep their values."""
    return factor_gram(gram).solve(cross.mT).mT


def solve_masked_change(gram: Array, cross: Array, is_free: NDArray[np.bool_]) -> Array:
    """Return `solve_coefficient_change` for each response, in its coefficients that are `is_free`.

    Args:
        gram: The Gram matrix of the regressors, shape ``(p, p)``.
        cross: Their products with the residuals of each response, shape ``(d, p)``.
        is_free: Shape ``(d, p)``.
    """
    identity = np.eye(len(gram), dtype=gram.dtype)[None]
    grams = jnp.where(is_free[:, None] & is_free[:, :, None], gram[None], identity)
    return solve_coefficient_change(grams, jnp.where(is_free, cross, 0)[:, None])[:, 0]


def compute_residual_scatter(noise: Gaussian, stats: LinearStats, change: Array) -> Array:
    """Return the scatter after the coefficients' `change`, plus a bound on its rounding error."""
    algebra = noise.structure.algebra
    scatter = stats.compute_scatter_after(change, algebra)
    rounding = 8 * float(jnp.finfo(scatter.dtype).eps) * algebra.diagonal(stats.scatter - scatter)
    return scatter + algebra.from_diagonal(jnp.abs(rounding))


def log_prior(noise: Gaussian, prior: InverseWishart | None, params: LinearParams) -> Array | float:
    """Return the log-density of the noise covariances under `prior`, or 0 if it is None."""
    if prior is None:
        return 0.0
    covariance_prior = CovariancePrior(
        prior, noise.structure, noise.preconditioner, params.noise.means
    )
    return covariance_prior.log_covariances(noise.factor(params.noise))


def find_noise_violations(
    noise: Gaussian, prior: InverseWishart | None, rows: Array
) -> dict[str, Array]:
    """Return the violations of the constraints on `prior`, for noise in the columns of `rows`."""
    if prior is None:
        return {}
    return prior.violations() | CovariancePrior(prior, noise.structure, None, rows[:1]).violations()


def maximize_covariances(
    noise: Gaussian,
    prior: InverseWishart | None,
    params: LinearParams,
    counts: Array,
    scatter: Array,
) -> Array:
    """Return the M-step's noise covariances, from the residual `scatter` and any `prior`."""
    if prior is not None:
        covariance_prior = CovariancePrior(
            prior, noise.structure, noise.preconditioner, params.noise.means
        )
        counts, scatter = counts + covariance_prior.rows, scatter + covariance_prior.spread
    stats = GaussianStats(params.noise.means, scatter)
    return noise.maximize(params.noise, counts, stats, ("means",)).covariances


def restate(
    noise: Gaussian, stats: LinearStats, params: LinearParams, new: LinearParams
) -> LinearStats:
    """Return `stats`, computed at `params`, re-centred on the parameters `new`."""
    change = new.coefficients - params.coefficients
    cross = stats.cross - matmul(change, stats.gram)
    return LinearStats(
        stats.gram, cross, stats.compute_scatter_after(change, noise.structure.algebra)
    )


def expected_log_density(
    noise: Gaussian, params: LinearParams, old: LinearParams, counts: Array, stats: LinearStats
) -> Array:
    """Return the regressions' part of Q(params | old), from `stats` computed at `old`."""
    scatter = stats.compute_scatter_after(
        params.coefficients - old.coefficients, noise.structure.algebra
    )
    noise_params = params.noise
    return noise.expected_log_density(
        noise_params, noise_params, counts, GaussianStats(noise_params.means, scatter)
    )


class LinearGeometry(Geometry):
    """The space of `LinearParams`, with coefficients in standard deviations of the `noise`."""

    def __init__(self, noise: Gaussian) -> None:
        self.noise = noise

    def get_origin(self, step: LinearParams) -> LinearParams:
        covariances = self.noise.geometry.get_origin(step.noise).covariances
        return LinearParams(jnp.zeros_like(step.coefficients), covariances)

    def to_local_coordinates(self, origin: LinearParams, params: LinearParams) -> LinearParams:
        change = self.noise.factor(origin.noise).whiten(params.coefficients - origin.coefficients)
        noise_step = self.noise.geometry.to_local_coordinates(origin.noise, params.noise)
        return LinearParams(change, noise_step.covariances)

    def from_local_coordinates(self, origin: LinearParams, step: LinearParams) -> LinearParams:
        change = self.noise.factor(origin.noise).unwhiten(step.coefficients)
        noise_params = self.noise.geometry.from_local_coordinates(origin.noise, step.noise)
        return LinearParams(origin.coefficients + change, noise_params.covariances)

    def find_violations(self, params: LinearParams) -> dict[str, Array]:
        return self.noise.geometry.find_violations(params.noise)

    def find_active_bounds(self, params: LinearParams) -> LinearParams:
        noise_bounds = self.noise.geometry.find_active_bounds(params.noise)
        return LinearParams(jnp.zeros(params.coefficients.shape, bool), noise_bounds.covariances)

    def is_singular(self, params: LinearParams, fixed: Fixed) -> Array:
        return self.noise.geometry.is_singular(params.noise, fixed)

    def is_infeasible(self, params: LinearParams, fixed: Fixed) -> Array:
        return self.noise.geometry.is_infeasible(params.noise, fixed)


def scaled_step(
    noise: Gaussian, params: LinearParams, new: LinearParams, counts: Array, roots: Array | None
) -> Array:
    """Return `Family.scaled_step` from `params` to `new`.

    `roots` holds the square roots of the Gram matrices, or is None if the design is whitened.
    """
    change = noise.factor(params.noise).whiten(new.coefficients - params.coefficients)
    change = jnp.sqrt(counts)[:, None, None] * change if roots is None else matmul(change, roots)
    covariance_step = noise.scaled_step(params.noise, new.noise, counts)[:, change.shape[1] :]
    return jnp.hstack([change.reshape(len(counts), -1), covariance_step])


def build_response_preconditioner(
    data: Data, n_components: int, structure: Structure
) -> Preconditioner:
    """Return a preconditioner whose variance floor includes the rounding error of a residual."""
    return _add_rounding_floor(build_preconditioner(data, n_components, structure), data)


@compiled()
def _add_rounding_floor(preconditioner: Preconditioner, data: Data) -> Preconditioner:
    mean, variance = column_moments(data.x, data.row_weights)
    rounding = (4 * float(jnp.finfo(mean.dtype).eps)) ** 2 * (variance + mean**2 / 16)
    # A residual can be far smaller than the spacing of the response's values.
    return preconditioner.replace(
        floor=preconditioner.floor + rounding, level_floor=0 * preconditioner.level_floor
    )
