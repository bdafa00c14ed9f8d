"""Vector autoregressions, the emissions of a Markov-switching model (Hamilton 1989)."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.flags import Flags
from jaxem.core.params import Fixed
from jaxem.data.arrays import check_count
from jaxem.data.container import Data
from jaxem.data.missing import mask_empty_rows
from jaxem.data.subsamples import column_moments
from jaxem.families.base import Family, FamilyTraits, check_type
from jaxem.families.columnwise import smooth_responsibilities
from jaxem.families.covariance.base import DiagonalCovariance
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.gaussian.kernels import precondition_chunk
from jaxem.families.gaussian.preconditioner import Preconditioner
from jaxem.families.gaussian.prior import build_weak_noise_prior, compute_difference_variances
from jaxem.families.regression import design, multivariate
from jaxem.families.regression.multivariate import (
    LinearGeometry,
    LinearKernel,
    LinearParams,
    LinearStats,
)
from jaxem.families.residuals import MAX_EXACT_ERROR, Residuals
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide
from jaxem.priors import InverseWishart, check_prior
from jaxem.utils.struct import internal, static


class Autoregressive(Family):
    """States in which x_t = W (1, x_t−1, …, x_t−order, covariates_t) + Gaussian noise.

    The likelihood is conditional on the first `order` steps of each sequence, and the Markov chain
    starts after them. It is also conditional on every step that follows a missing value within
    `order` steps.

    Args:
        order: The number of lags.
        covariance: The structure of the noise covariance, as for `Gaussian`.
        prior: The prior on the noise covariances.
    """

    order: int = static(default=1)
    covariance: str = static(default="full")
    prior: InverseWishart | None = None
    preconditioner: Preconditioner | None = internal()
    whitening: design.Whitening | None = internal()

    traits = FamilyTraits(data_fields=frozenset(["covariates"]), has_missing_value_kernel=True)

    def __post_init__(self) -> None:
        vars(self)["order"] = check_count(self.order, "order", minimum=1)
        check_prior(self.prior, InverseWishart, self)
        Gaussian(self.covariance)

    @property
    def noise(self) -> Gaussian:
        return Gaussian(self.covariance).replace(preconditioner=self.preconditioner)

    @property
    def geometry(self) -> LinearGeometry:
        return _WhitenedGeometry(self.noise, self.whitening)

    def _add_lag_covariates(self, data: Data) -> Data:
        """Return `data` with the lags prepended to the covariates.

        A missing value is replaced by the centre of the whitening, or by 0 if there is none.
        """
        values = jnp.hstack([data.sequence_steps.lags, design.select_covariates(data, None)])  # type: ignore[list-item]
        fill_value = 0 if self.whitening is None else self.whitening.centre[None]
        return data.replace_unchecked(covariates=jnp.where(jnp.isnan(values), fill_value, values))

    def kernel(self, params: LinearParams, data: Data) -> LinearKernel:
        def build_design_and_response(chunk: Data) -> tuple[Array, Array]:
            design_matrix = design.build_design_matrix(
                self._add_lag_covariates(chunk), None, self.whitening
            )
            return design_matrix, precondition_chunk(chunk, self.preconditioner)

        return LinearKernel(
            build_design_and_response, params.coefficients, self.noise.factor(params.noise), data
        )

    def maximize(
        self, params: LinearParams, counts: Array, stats: LinearStats, fixed: Fixed
    ) -> LinearParams:
        is_updated = (counts[:, None, None] > 0) & ("coefficients" not in fixed)
        change = jnp.where(
            is_updated, multivariate.solve_coefficient_change(stats.gram, stats.cross), 0
        )
        if "covariances" in fixed:
            return params.replace(coefficients=params.coefficients + change)
        # An exact fit keeps its coefficients: rounding them would change ln p by whole nats.
        algebra = self.noise.structure.algebra
        variances = algebra.diagonal(self.noise.matrices(params.noise))
        is_exact = (
            algebra.diagonal(stats.scatter) < MAX_EXACT_ERROR / 2 * counts[:, None] * variances
        )
        is_exact &= variances < 2 * self.noise.floor.compute(params.noise)
        change -= lax.stop_gradient(jnp.where(is_exact[:, :, None], change, 0))
        scatter = multivariate.compute_residual_scatter(self.noise, stats, change)
        covariances = multivariate.maximize_covariances(
            self.noise, self.prior, params, counts, scatter
        )
        return LinearParams(params.coefficients + change, covariances)

    def restate(
        self, counts: Array, stats: LinearStats, params: LinearParams, new_params: LinearParams
    ) -> LinearStats:
        return multivariate.restate(self.noise, stats, params, new_params)

    def expected_log_density(
        self, params: LinearParams, old_params: LinearParams, counts: Array, stats: LinearStats
    ) -> Array:
        return multivariate.expected_log_density(self.noise, params, old_params, counts, stats)

    def log_prior(self, params: LinearParams) -> Array | float:
        return multivariate.log_prior(self.noise, self.prior, params)

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        return self.replace(prior=build_weak_noise_prior(compute_difference_variances(data)))

    def start(self, sample: Data, responsibilities: Array) -> LinearParams:
        weights = smooth_responsibilities(responsibilities, sample)
        marginal_params = self.noise.start(
            sample, jnp.broadcast_to(sample.weights[None], weights.shape)
        )
        p = self._add_lag_covariates(sample).covariates.shape[1]

        # One step is not enough: its scatter includes the rounding error of the variance that the
        # lags explain, and any missing values are imputed from the initial parameters.
        def step(_: Array, params: LinearParams) -> LinearParams:
            kernel = self.kernel(params, sample)
            return self.maximize(
                params, *kernel.compute_sums(kernel.compute_features(sample), weights), ()
            )

        coefficients = jnp.pad(marginal_params.means[:, :, None], ((0, 0), (0, 0), (0, p)))
        return lax.fori_loop(0, 3, step, LinearParams(coefficients, marginal_params.covariances))

    # Sampling and forecasting

    def sample(
        self, params: LinearParams, key: Array, labels: Array, conditioning_data: Data
    ) -> Array:
        """Draw sequences from their initial lags in `conditioning_data`, or else from zeros."""
        segments, d = conditioning_data.sequence_steps, params.coefficients.shape[1]
        covariates = design.select_covariates(conditioning_data, None)
        self._check_width(params, covariates.shape[1])
        lags = jnp.zeros((len(labels), self.order * d), covariates.dtype)
        if segments.lags is not None:
            mean = column_moments(segments.lags, conditioning_data.row_weights)[0]
            lags = jnp.where(jnp.isnan(segments.lags), mean[None], segments.lags)

        def step(current_lags: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            is_first, lags, covariates, label, noise = row
            current_lags = jnp.where(is_first, lags, current_lags)
            x = (
                _compute_conditional_mean(params.coefficients[label], current_lags, covariates)
                + noise
            )
            return jnp.concatenate([x, current_lags[:-d]]), x

        noise = self.noise.sample(params.noise, key, labels, conditioning_data)
        return segments.scan(step, lags[0], (segments.first, lags, covariates, labels, noise))

    def forecast(
        self, params: LinearParams, transitions: Array, last: Array, data: Data, future: Data
    ) -> tuple[Array, Array]:
        """Return the exact means and variances of the steps in `future`, each ``(steps, d)``.

        Given its state, a step is linear in its lags, so the lags' first two moments suffice.

        Args:
            params: The states' parameters.
            transitions: The transition probabilities, shape ``(K, K)``.
            last: The state probabilities at the end of each sequence, shape ``(sequences, K)``.
            data: The observed sequences.
            future: The sequences that continue `data`, of equal length, with any covariates.
        """
        (k, d, _), size = params.coefficients.shape, self.order * data.x.shape[1]
        noise = self.noise.factor(params.noise).unwhiten(
            jnp.tile(jnp.eye(d, dtype=last.dtype), (k, 1, 1))
        )
        noise = jnp.pad(noise, ((0, 0), (0, size - d), (0, 0)))
        shift = jnp.broadcast_to(jnp.eye(size - d, size, dtype=last.dtype), (k, size - d, size))
        companion = jnp.concatenate([params.coefficients[:, :, 1 : 1 + size], shift], axis=1)

        def step(state: Any, covariates: Array) -> tuple[Any, Array]:
            pair_probabilities = state[0][:, None] * transitions
            probabilities = pair_probabilities.sum(axis=0)
            lags, lag_cov = _compute_mixture_moments(
                safe_divide(pair_probabilities.T, probabilities[:, None]), *state[1:]
            )
            x = jax.vmap(_compute_conditional_mean, (0, 0, None))(
                params.coefficients, lags, covariates
            )
            means = jnp.hstack([x, lags[:, :-d]])
            lag_cov = matmul(matmul(companion, lag_cov), companion.mT) + matmul(noise, noise.mT)
            mean, covariance = _compute_mixture_moments(probabilities[None], x, lag_cov[:, :d, :d])
            return (probabilities, means, lag_cov), jnp.stack([mean[0], jnp.diag(covariance[0])])

        def forecast_sequence(probabilities: Array, lags: Array, covariates: Array) -> Array:
            start = probabilities, jnp.tile(lags, (k, 1)), jnp.zeros_like(companion)
            return lax.scan(step, start, covariates)[1]

        lags = jnp.hstack([data.x, data.sequence_steps.lags])[data.sequence_steps.ends, :size]  # type: ignore[list-item]
        covariates = design.select_covariates(future, None)
        covariates = covariates.reshape(
            len(last), future.sequence_steps.max_length, covariates.shape[1]
        )
        moments = lax.collapse(jax.vmap(forecast_sequence)(last, lags, covariates), 0, 2)
        return moments[:, 0], moments[:, 1]

    def moments(self, params: LinearParams, chunk: Data) -> tuple[Array, Array]:
        raise NotImplementedError(
            "An Autoregressive family cannot impute: a missing value enters the later steps too."
        )

    def draw_missing(self, params: LinearParams, key: Array, labels: Array, chunk: Data) -> Array:
        return self.moments(params, chunk)[0]

    def scaled_step(self, params: LinearParams, new_params: LinearParams, counts: Array) -> Array:
        return multivariate.scaled_step(self.noise, params, new_params, counts, None)

    # Validation

    def check_shapes(self, params: LinearParams, n_components: int, data: Data | None) -> None:
        check_type(params, LinearParams)
        if len(shape := jnp.shape(params.coefficients)) != 3:
            raise ValueError(f"coefficients has shape {shape}, but must be (K, d, 1 + order × d).")
        if data is not None:
            self._check_width(params, 0 if data.covariates is None else data.covariates.shape[1])
        noise = jax.eval_shape(lambda params: params.noise, params)
        self.noise.check_shapes(noise, n_components, data)

    def _check_width(self, params: LinearParams, n_covariates: int) -> None:
        k, d, p = jnp.shape(params.coefficients)
        if p != (expected := 1 + self.order * d + n_covariates):
            raise ValueError(
                f"coefficients has shape {(k, d, p)}, but {self.order} lags and {n_covariates} "
                f"covariates need {(k, d, expected)}."
            )

    def data_violations(self, data: Data) -> dict[str, Array]:
        return multivariate.find_noise_violations(self.noise, self.prior, data.x)

    def check_data(self, data: Data) -> None:
        d, data = data.x.shape[1], mask_empty_rows(data.replace_unchecked(labels=None))
        if (j := design.find_redundant_covariate(self._add_lag_covariates(data), None)) is None:
            return
        name = f"lag {j // d + 1} of column {data.name(j % d)}"
        if j >= self.order * d:
            name = f"column {data.name(j - self.order * d, 'covariates')} of covariates"
        raise ValueError(
            f"{name} is constant, or a combination of the earlier lags and covariates to within "
            f"{data.x.dtype}; drop it."
        )

    # Before and after a fit

    def prepare(self, data: Data, n_components: int) -> Self:
        nonempty_data = mask_empty_rows(data.replace_unchecked(labels=None))
        whitening = design.build_whitening(self._add_lag_covariates(nonempty_data), None)
        return self.replace(
            preconditioner=multivariate.build_response_preconditioner(
                data, n_components, DiagonalCovariance()
            ),
            whitening=whitening,
        )

    def needs_exact_objective(self, params: LinearParams, data: Data) -> Array | bool:
        return True

    def compute_residuals(self, params: LinearParams, chunk: Data, fixed: Fixed) -> Residuals:
        differences = self.kernel(params, chunk).compute_features(chunk)[1].residuals
        slope_count = params.coefficients.shape[2] - 1
        return self.noise.decorrelate(differences, params.noise, chunk, fixed, slope_count)

    def sort_key(self, params: LinearParams) -> Array:
        """Return the coefficient of the first column on its own first lag."""
        return params.coefficients[:, 0, 1]

    def flags(self, params: LinearParams, sizes: Array, fixed: Fixed) -> Flags:
        d, p = params.coefficients.shape[1:]
        # Scale the sizes down: a state must estimate slopes as well as a mean and a covariance.
        flags = self.noise.flags(params.noise, sizes * (d + 1) / (d + p), fixed)
        return Flags(at_bound=flags.at_bound, spurious=flags.spurious)


class _WhitenedGeometry(LinearGeometry):
    """The space of the coefficients of a shifted response on whitened lags and covariates."""

    def __init__(self, noise: Gaussian, whitening: design.Whitening | None) -> None:
        super().__init__(noise)
        self.whitening = whitening

    def _apply_shift(self, coefficients: Array, sign: int) -> Array:
        if self.noise.preconditioner is None or self.noise.preconditioner.shift is None:
            return coefficients
        return coefficients.at[:, :, 0].add(sign * self.noise.preconditioner.shift[None])

    def to_internal(self, params: LinearParams) -> LinearParams:
        if self.whitening is None:
            return params
        coefficients = jax.vmap(self.whitening.to_internal)(
            self._apply_shift(params.coefficients, -1)
        )
        return params.replace(coefficients=coefficients)

    def to_external(self, params: LinearParams) -> LinearParams:
        if self.whitening is None:
            return params
        coefficients = self._apply_shift(
            jax.vmap(self.whitening.to_external)(params.coefficients), 1
        )
        return params.replace(coefficients=coefficients)


def _compute_conditional_mean(coefficients: Array, lags: Array, covariates: Array) -> Array:
    regressors = jnp.concatenate([lags, covariates])
    return coefficients[:, 0] + jnp.sum(coefficients[:, 1:] * regressors[None], axis=1)


def _compute_mixture_moments(
    weights: Array, means: Array, covariances: Array
) -> tuple[Array, Array]:
    """Return the mean and covariance of the mixture that each row of `weights` defines."""
    mean = matmul(weights, means)
    offsets = means[None] - mean[:, None]
    second_moments = covariances[None] + offsets[..., None] * offsets[:, :, None]
    return mean, jnp.sum(weights[:, :, np.newaxis, np.newaxis] * second_moments, axis=1)
