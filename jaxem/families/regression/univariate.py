"""Linear regressions of one column on covariates."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln

from jaxem.algorithms.seeding import draw_uniform
from jaxem.core.captions import Captions
from jaxem.core.flags import Flags
from jaxem.core.params import Fixed
from jaxem.data.container import Data
from jaxem.data.missing import mask_empty_rows
from jaxem.data.subsamples import column_moments
from jaxem.families.base import Family, FamilyTraits, check_shape, check_type
from jaxem.families.columnwise import smooth_responsibilities
from jaxem.families.covariance.base import average_components
from jaxem.families.covariance.matrices import Diagonal
from jaxem.families.gaussian.floor import MAX_UNDERSHOOT
from jaxem.families.regression import design
from jaxem.families.regression.kernel import (
    RegressionKernel,
    RegressionStats,
    fit_least_squares,
    solve_normal_equations,
)
from jaxem.families.regression.univariate_params import RegressionGeometry, RegressionParams
from jaxem.families.residuals import MAX_EXACT_ERROR, Residuals, build_residuals
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide
from jaxem.priors import NormalInverseGamma, check_prior
from jaxem.utils.struct import Struct, internal, static


class Response(Struct):
    """The preconditioning: the covariates' whitening, and the response's mean and variance."""

    whitening: design.Whitening | None
    mean: Array
    variance: Array


class LinearRegression(Family):
    """Components in which x = β₀ + β · covariates + Gaussian noise. x may be censored.

    Args:
        covariates: The indices of the covariates to use; by default, all.
        tied: Whether all the components share one variance.
        prior: The prior on the coefficients and variances.
    """

    covariates: Any = static(default=None)
    tied: bool = static(default=False)
    prior: NormalInverseGamma | None = None
    preconditioner: Response | None = internal()

    traits = FamilyTraits(data_fields=frozenset(["covariates"]))

    def __post_init__(self) -> None:
        check_prior(self.prior, NormalInverseGamma, self)
        vars(self)["covariates"] = design.validate_covariate_indices(self.covariates)

    @property
    def geometry(self) -> RegressionGeometry:
        return RegressionGeometry(self)

    def takes_censoring(self, n_columns: int) -> bool:
        return True

    def build_design_matrix(self, data: Data) -> Array:
        """Return the preconditioned design matrix of `data`, shape ``(1 + p, rows)``."""
        return design.build_design_matrix(
            data, self.covariates, self.preconditioner.whitening if self.preconditioner else None
        )

    def get_response(self, data: Data) -> Array:
        """Return the preconditioned response, shape ``(1, rows)``, with 0 where it is missing."""
        if data.x.shape[1] != 1:
            raise ValueError(
                f"A LinearRegression has one response, but x has {data.x.shape[1]} columns; pass "
                "the others as Data(x, covariates=...), or use a Product."
            )
        y = data.x.T if self.preconditioner is None else data.x.T - self.preconditioner.mean
        return y if data.missingness is None else jnp.where(jnp.isnan(y), 0, y)

    def kernel(self, params: RegressionParams, data: Data) -> RegressionKernel:
        def build_design_and_response(chunk: Data) -> tuple[Array, Array]:
            return self.build_design_matrix(chunk), self.get_response(chunk)

        factor = Diagonal.of(params.variances[:, None])
        return RegressionKernel(
            build_design_and_response, params.coefficients[:, None], factor, data
        )

    # M-step

    def maximize(
        self, params: RegressionParams, counts: Array, stats: RegressionStats, fixed: Fixed
    ) -> RegressionParams:
        if self.prior is not None:
            prior_stats, prior_counts = self._compute_prior_stats(self.prior, params)
            stats, counts = jax.tree.map(jnp.add, stats, prior_stats), counts + prior_counts
        change = (
            jnp.zeros_like(stats.cross)
            if "coefficients" in fixed
            else solve_normal_equations(stats)
        )
        # An exact fit keeps its coefficients: rounding them would change ln p by whole nats.
        is_exact = self.find_floored(params) & (
            stats.squares < MAX_EXACT_ERROR / 2 * counts * params.variances
        )
        change -= lax.stop_gradient(jnp.where(is_exact[:, None], change, 0))
        coefficients = params.coefficients + jnp.where(counts[:, None] > 0, change, 0)
        if "variances" in fixed:
            return RegressionParams(coefficients, params.variances)
        eps = float(jnp.finfo(counts.dtype).eps)
        squares = jnp.maximum(stats.compute_squares_after(change), 32 * eps * stats.squares)
        variances = self._pool(safe_divide(squares, counts, params.variances), counts)
        # Do not increase a variance that is below the floor by up to a factor of MAX_UNDERSHOOT.
        floor = self.compute_floor(coefficients)
        floor = lax.stop_gradient(jnp.clip(params.variances, floor / MAX_UNDERSHOOT, floor))
        return RegressionParams(coefficients, jnp.maximum(variances, floor))

    def _pool(self, values: Array, counts: Array) -> Array:
        return (
            jnp.broadcast_to(average_components(values, counts), values.shape)
            if self.tied
            else values
        )

    def compute_floor(self, coefficients: Array) -> Array:
        """Return the minimum variance that is distinguishable from a residual's rounding error."""
        info, magnitude = jnp.finfo(coefficients.dtype), coefficients[:, 0] ** 2
        if self.preconditioner is not None:
            magnitude = (
                jnp.sum(coefficients**2, axis=1)
                + self.preconditioner.variance
                + self.preconditioner.mean**2 / 16
            )
        floor = (4 * float(info.eps)) ** 2 * lax.stop_gradient(magnitude) + 1000 * float(info.tiny)
        return self._pool(floor, jnp.ones_like(floor))

    def restate(
        self,
        counts: Array,
        stats: RegressionStats,
        params: RegressionParams,
        new_params: RegressionParams,
    ) -> RegressionStats:
        change = new_params.coefficients - params.coefficients
        cross = stats.cross - matmul(stats.gram, change[:, :, None])[:, :, 0]
        return RegressionStats(stats.gram, cross, stats.compute_squares_after(change))

    def expected_log_density(
        self,
        params: RegressionParams,
        old_params: RegressionParams,
        counts: Array,
        stats: RegressionStats,
    ) -> Array:
        squares = stats.compute_squares_after(params.coefficients - old_params.coefficients)
        variances = params.variances
        return -jnp.sum(counts * jnp.log(2 * np.pi * variances) + squares / variances) / 2

    # The prior

    def _compute_prior_stats(
        self, prior: NormalInverseGamma, params: RegressionParams
    ) -> tuple[RegressionStats, Array]:
        """Return `prior` as statistics at `params`, and the pseudo-count for each variance."""
        (k, p), prior = params.coefficients.shape, prior.like(params.coefficients)
        basis, copies = jnp.eye(p, dtype=prior.mean.dtype), k if self.tied else 1
        # The rows of `basis` map preconditioned coefficients to the prior's coefficients.
        whitening = self.preconditioner.whitening if self.preconditioner else None
        if whitening is None:
            basis = basis.at[1:, 0].set(prior.centre)
        else:
            basis = whitening.replace(centre=whitening.centre - prior.centre).to_external(basis)
        mean = (
            prior.mean.at[0].add(-self.preconditioner.mean) if self.preconditioner else prior.mean
        )
        offsets = mean[None] - matmul(params.coefficients, basis)
        gram = linalg.sandwich(basis, prior.precision)
        weighted_offsets = matmul(offsets, prior.precision)
        cross = matmul(weighted_offsets, basis.T)
        squares = jnp.sum(weighted_offsets * offsets, axis=1) + 2 * prior.scale / copies
        return RegressionStats(gram[None], cross, squares), p + 2 * (prior.shape + 1) / copies

    def log_prior(self, params: RegressionParams) -> Array | float:
        if self.prior is None:
            return 0.0
        (k, p), prior = params.coefficients.shape, self.prior.like(params.coefficients)
        stats, prior_counts = self._compute_prior_stats(self.prior, params)
        root = linalg.diagonal(linalg.cholesky(prior.precision[None])[0])
        constant = k * (jnp.log(root).sum() - p * math.log(2 * math.pi) / 2)
        constant += (1 if self.tied else k) * (
            prior.shape * jnp.log(prior.scale) - gammaln(prior.shape)
        )
        variances = params.variances
        return constant - jnp.sum(prior_counts * jnp.log(variances) + stats.squares / variances) / 2

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        # Equivalent to 0.01 rows with zero slopes, and 3 rows with 1% of the response's variance.
        (mean,), (variance,) = column_moments(data.x, data.row_weights)
        centre, covariate_variances = column_moments(
            design.select_covariates(data, self.covariates), data.row_weights
        )
        precision = 0.01 * jnp.pad(
            jnp.where(covariate_variances > 0, covariate_variances, 1), (1, 0), constant_values=1
        )
        prior_mean = jnp.zeros_like(precision).at[0].set(mean)
        prior = NormalInverseGamma(prior_mean, precision, 1.5, 0.015 * variance, centre)
        return self.replace(prior=prior)

    # Initialisation

    def points(self, sample: Data) -> Array:
        return jnp.hstack([sample.x, design.select_covariates(sample, self.covariates)])

    def repartition(self, key: Array, sample: Data, labels: Array, k: int) -> Array:
        """With probability 1/2, label the rows by `k` random regressions; else return `labels`.

        Each regression passes through a few random rows and has a random noise scale. If `sample`
        has labels of its own, the result is always `labels`.
        """
        design_matrix, y = self.build_design_matrix(sample), self.get_response(sample)
        draws = draw_uniform(key, k + 1, len(design_matrix) + 1).astype(y.dtype)
        weight_cumsum = jnp.cumsum(jnp.where(jnp.isnan(sample.x[:, 0]), 0, sample.weights))
        anchor_indices = jnp.argmax(
            weight_cumsum[None, None] > draws[:k, 1:, None] * weight_cumsum[-1], axis=-1
        )
        anchor_weights = jax.nn.one_hot(anchor_indices, len(weight_cumsum), dtype=y.dtype).sum(
            axis=1
        )
        residuals = y - matmul(fit_least_squares(design_matrix, y, anchor_weights), design_matrix)
        noise_scales = (
            jnp.sqrt(column_moments(y.T, sample.weights)[1])[None] * 0.02 ** draws[:k, :1]
        )
        regression_labels = jnp.argmin(
            jnp.log(noise_scales) + (residuals / noise_scales) ** 2 / 2, axis=0
        )
        return jnp.where((draws[k, 0] < 0.5) & (sample.labels is None), regression_labels, labels)

    def start(self, sample: Data, responsibilities: Array) -> RegressionParams:
        design_matrix, y = self.build_design_matrix(sample), self.get_response(sample)
        weights = jnp.where(
            jnp.isnan(sample.x.T), 0, smooth_responsibilities(responsibilities, sample)
        )
        coefficients = fit_least_squares(design_matrix, y, weights)
        squares, counts = (y - matmul(coefficients, design_matrix)) ** 2, weights.sum(axis=1)
        variances = self._pool(jnp.sum(weights * squares, axis=1) / counts, counts)
        return RegressionParams(
            coefficients, jnp.maximum(variances, self.compute_floor(coefficients))
        )

    # Sampling, imputation and conditioning

    def sample(
        self, params: RegressionParams, key: Array, labels: Array, conditioning_data: Data
    ) -> Array:
        design.check_coefficients(
            params.coefficients, len(params.variances), conditioning_data, self.covariates
        )
        means = jnp.sum(
            params.coefficients[labels] * self.build_design_matrix(conditioning_data).T, axis=1
        )
        noise = jax.random.normal(key, means.shape, means.dtype)
        return (means + jnp.sqrt(params.variances)[labels] * noise)[:, None]

    def moments(self, params: RegressionParams, chunk: Data) -> tuple[Array, Array]:
        means = matmul(params.coefficients, self.build_design_matrix(chunk))
        return means[:, None], params.variances[:, None, None]

    def condition(
        self, params: RegressionParams, row: Data, kept: tuple[int, ...]
    ) -> tuple[Family, RegressionParams]:
        return self.replace(prior=None), params

    def find_floored(self, params: RegressionParams) -> Array:
        """Return a mask of the components whose variance is on its floor."""
        return ~(params.variances > 2 * self.compute_floor(params.coefficients))

    def scaled_step(
        self, params: RegressionParams, new_params: RegressionParams, counts: Array
    ) -> Array:
        variance_step = jnp.log(new_params.variances / params.variances) * 0.5**0.5
        step = jnp.hstack(
            [
                self.geometry.to_local_coordinates(params, new_params).coefficients,
                variance_step[:, None],
            ]
        )
        return jnp.sqrt(counts)[:, None] * step

    # Validation

    def captions(self, params: RegressionParams, data: Data) -> Captions:
        return design.get_coefficient_labels(data, self.covariates)

    def check_shapes(self, params: RegressionParams, n_components: int, data: Data | None) -> None:
        check_type(params, RegressionParams)
        design.check_coefficients(params.coefficients, n_components, data, self.covariates)
        check_shape("variances", params.variances, (n_components,))

    def check_data(self, data: Data) -> None:
        design.check_rank(mask_empty_rows(data), self.covariates)

    # Before and after a fit

    def prepare(self, data: Data, n_components: int) -> Self:
        self.get_response(data)
        (mean,), (variance,) = jax.jit(column_moments)(data.x, data.row_weights)
        return self.replace(
            preconditioner=Response(design.build_whitening(data, self.covariates), mean, variance)
        )

    def needs_exact_objective(self, params: RegressionParams, data: Data) -> Array | bool:
        return True

    def compute_residuals(self, params: RegressionParams, chunk: Data, fixed: Fixed) -> Residuals:
        differences = self.get_response(chunk) - matmul(
            params.coefficients, self.build_design_matrix(chunk)
        )
        factor = Diagonal.of(params.variances[:, None])
        singular = self.find_floored(params)[:, None] & ("variances" not in fixed)
        slope_count = params.coefficients.shape[1] - 1
        return build_residuals(differences[:, None], factor, singular, chunk, slope_count)

    def sort_key(self, params: RegressionParams) -> Array:
        """Return the first slope, or the intercept if there are no covariates."""
        return params.coefficients[:, min(1, params.coefficients.shape[1] - 1)]

    def flags(self, params: RegressionParams, sizes: Array, fixed: Fixed) -> Flags:
        has_low_variance = params.variances < 0.01 * average_components(params.variances, sizes)
        has_few_rows = sizes < 2 * (params.coefficients.shape[1] + 1)
        at_bound = self.find_floored(self.geometry.to_internal(params))
        return Flags(
            at_bound=at_bound, spurious=has_low_variance & has_few_rows & ("variances" not in fixed)
        )
