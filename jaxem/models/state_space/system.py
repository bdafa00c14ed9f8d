"""A state-space model at one value of its parameters, and its passes over the data."""

from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.algorithms import kalman
from jaxem.algorithms.gaussian_chain import GaussianChain, later
from jaxem.algorithms.softmax import expectation
from jaxem.data.arrays import check_level
from jaxem.data.chunks import get_chunk_size, map_over_rows, sum_over_rows, sum_terms
from jaxem.data.container import Data
from jaxem.families.covariance.matrices import Dense, compute_log_normalizer
from jaxem.families.gaussian.completion import Completion, complete_rows, compute_completion_width
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.gaussian.kernels import precondition_chunk
from jaxem.families.regression.multivariate import LinearStats
from jaxem.models.state_space.params import PARTS, Values, build_regression
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import draw_normal
from jaxem.utils.control import batch_any
from jaxem.utils.struct import Struct

# Within this many standard deviations of zero, float32 resolves a state to 2e-5 deviations.
_MAX_STANDARDIZED_STATE = 300


class Sums(NamedTuple):
    """The total weight of a regression's rows, shape ``(1,)``, and its sufficient statistics."""

    counts: Array
    stats: LinearStats


class GaussianForecast(Struct):
    """The predictive distribution of future steps under a state-space model.

    Attributes:
        means: The means of the observations.
        covariances: The covariances of the observations, including the emission noise.
        states: The means of the state.
        state_covariances: The covariances of the state.
    """

    means: Array
    covariances: Array
    states: Array
    state_covariances: Array

    @property
    def variances(self) -> Array:
        """Return the variances of the observations: the diagonals of `covariances`."""
        return self.covariances.diagonal(0, -2, -1)

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """Return the lower and upper prediction limits at `level`, treating parameters as known."""
        # Operators keep NumPy float64 fields in float64, which JAX functions would round.
        half_width = self.variances**0.5 * NormalDist().inv_cdf((1 + check_level(level)) / 2)
        return self.means - half_width, self.means + half_width


class System:
    """The initial, transition and emission regressions, with factorised noise covariances.

    Args:
        values: The parameters and the known values, by dotted name.
        noises: The family of each regression's noise.
        centre: The vector subtracted from the covariates in the statistics, or None.
    """

    def __init__(self, values: Values, noises: dict[str, Gaussian], centre: Array | None) -> None:
        self.values, self.noises, self.centre = values, noises, centre
        self.regressions = {part: build_regression(values, part) for part in PARTS}
        self.factors = {p: noises[p].factor(self.regressions[p].noise) for p in PARTS}
        self.dynamics, self.loadings = values["transitions.matrix"], values["emissions.matrix"]
        self.factor = self.factors["emissions"]

    def root(self, part: str) -> Array:
        """Return the Cholesky factor of the noise covariance of `part`, as a dense matrix."""
        factor = self.factors[part]
        return factor.unwhiten(jnp.eye(factor.scales.shape[1], dtype=self.dynamics.dtype)[None])[0]

    def offsets(self, part: str, chunk: Data) -> Array:
        """Return the offset plus the covariate term of `part`, shape ``(len(y), rows)``."""
        offset = self.regressions[part].coefficients[0, :, :1]
        if (inputs := self.values.get(f"{part}.inputs")) is None:
            return jnp.broadcast_to(offset, (len(offset), chunk.n_rows))
        return offset + matmul(inputs, chunk.covariates.T)

    def fitted(self, chunk: Data, states: Array) -> Array:
        """Return the mean of each row of `chunk` given `states`, shape ``(d, rows)``."""
        return self.offsets("emissions", chunk) + matmul(self.loadings, states.T)

    def _get_chunk_size(self, data: Data) -> int:
        k = len(self.dynamics)
        return get_chunk_size(
            8 * k * k
            + (k + 1 if data.missingness else 1) * compute_completion_width(self.factor, data)
        )

    def _compute_transition_noise(self, chunk: Data, previous: Array, states: Array) -> Array:
        """Return the transition noise from `previous` to `states`, shape ``(k, rows)``.

        Differencing the states first avoids cancellation when the state changes slowly.
        """
        a_minus_identity = self.dynamics - np.eye(len(self.dynamics), dtype=states.dtype)
        return (
            (states - previous).T
            - matmul(a_minus_identity, previous.T)
            - self.offsets("transitions", chunk)
        )

    def _complete_emission_noise(
        self, chunk: Data, path: Array, deviations: Array | None = None
    ) -> tuple[Completion, Array | None]:
        """Return the completed emission noise at the state `path + deviations`, and its slopes.

        The slopes are minus the derivative of the noise with respect to the state, shape
        ``(k, d, rows)``, or None if no value is missing. The completion of a missing value is
        linear in the observed values, so they are the completed columns of the emission matrix.
        """
        errors = precondition_chunk(chunk, self.noises["emissions"].preconditioner) - self.offsets(
            "emissions", chunk
        )
        coarse = _reduce_precision(self.loadings)
        errors = errors - matmul(coarse, path.T) - matmul(self.loadings - coarse, path.T)
        errors = errors if deviations is None else errors - matmul(self.loadings, deviations.T)
        errors = jnp.where(chunk.sequence_steps.position[None] < 0, 0, errors)
        completed, (d, k) = complete_rows(errors[None], self.factor, chunk), self.loadings.shape
        if chunk.missingness is None:
            return completed, None
        slopes = jnp.broadcast_to(self.loadings.T[:, :, None], (k, d, chunk.n_rows))
        return completed, jax.vmap(
            lambda column: complete_rows(column[None], self.factor, chunk).residuals[0]
        )(slopes)

    def _whiten_emission_noise(
        self, chunk: Data, states: Array
    ) -> tuple[Array, Array | None, Array]:
        """Return the whitened completed residuals and slopes, rows first, and log-normalisers."""
        completed, slopes = self._complete_emission_noise(chunk, states)
        constant = jnp.broadcast_to(
            compute_log_normalizer(self.factor)[:, None] + completed.correction, (1, chunk.n_rows)
        )
        if slopes is not None:
            slopes = jax.vmap(lambda c: self.factor.whiten(c[None])[0])(slopes).T
        return self.factor.whiten(completed.residuals)[0].T, slopes, constant[0]

    # The filter

    def filter(self, data: Data) -> tuple[Array, kalman.Filtered]:
        """Return a reference path, and the Kalman filter of the state's deviations from that path.

        The path is zero, unless the states are too far from zero for float32 to resolve; then it
        comes from a first pass of the filter. The scores are ln p(x_t | x_1, …, x_t−1).
        """
        path = jnp.zeros((data.n_rows, len(self.dynamics)), self.dynamics.dtype)
        if path.dtype != np.float32:
            return path, self._filter_about(path, data)
        inverse_scales = jnp.maximum(
            jnp.linalg.norm(self.factor.whiten(self.loadings[None])[0], axis=0),
            jnp.sqrt(self.factors["transitions"].precision_diagonal[0]),
        )
        run = jax.jit(lambda path: (path, self._filter_about(path, data)))

        def refilter_if_far(
            previous: tuple[Array, kalman.Filtered], is_first_pass: Any
        ) -> tuple[Any, None]:
            path = _reduce_precision(previous[1].means)
            is_far = jnp.any(
                jnp.abs(path) * lax.stop_gradient(inverse_scales)[None] > _MAX_STANDARDIZED_STATE
            )
            return lax.cond(
                batch_any(is_first_pass | is_far), lambda: run(path), lambda: previous
            ), None

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, path))
        return lax.scan(refilter_if_far, zeros, np.array([True, False]))[0]

    def _filter_about(self, path: Array, data: Data) -> kalman.Filtered:
        def term(chunk: Data, previous: Array, path: Array) -> tuple[Any, ...]:
            start = self.values["initial.mean"][None] - path
            transition_noise = self._compute_transition_noise(chunk, previous, path).T
            return *self._whiten_emission_noise(chunk, path), jnp.where(
                chunk.sequence_steps.first[:, None], start, -transition_noise
            )

        time_index, previous = data.sequence_steps, jnp.roll(path, 1, axis=0)
        y, loadings, constants, drifts = map_over_rows(
            term, data, self._get_chunk_size(data), previous, path
        )
        pattern_changed = jnp.zeros(data.n_rows, bool)
        if loadings is None:
            loadings = self.factor.whiten(self.loadings[None])[0]
        else:
            pattern_changed = jnp.any(
                jnp.isnan(data.x) != jnp.roll(jnp.isnan(data.x), 1, axis=0), axis=1
            )
        identity = jnp.eye(len(self.dynamics), dtype=y.dtype)[None]
        inverse = self.factors["transitions"].whiten(identity)[0]
        dynamics = kalman.Dynamics(self.dynamics, self.root(PARTS[1]), inverse, self.root(PARTS[0]))
        readings = kalman.Readings(drifts, y, loadings, pattern_changed)
        if can_share_covariances(data):
            filtered = kalman.forward_shared(dynamics, readings, time_index.max_length)
        else:
            filtered = kalman.forward(dynamics, readings, time_index)
        return filtered._replace(
            scores=jnp.where(time_index.position < 0, 0, filtered.scores + constants)
        )

    @staticmethod
    def smooth(filtered: kalman.Filtered, data: Data) -> GaussianChain:
        """Return the posterior of the state's deviations from the reference path of `filter`.

        If `can_share_covariances` holds, the covariances are stored once for all sequences.
        """
        if can_share_covariances(data):
            return kalman.smooth_shared(filtered)
        return kalman.smooth(filtered, data.sequence_steps)

    # Expectations under q

    def e_step(self, data: Data) -> tuple[dict[str, Sums], Array]:
        """Return the statistics and the log-likelihood of `data`.

        Sequences for which `can_share_covariances` holds are processed one group at a time.
        """

        def run(subset: Data, weights: Array | None) -> tuple[dict[str, Sums], Array]:
            path, filtered = self.filter(subset)
            q = self.smooth(filtered, subset)
            subset = subset.replace_unchecked(weights=weights)
            return self.compute_sums(subset, path, q), expectation(
                subset.row_weights, filtered.scores
            )

        count, length = data.sequence_steps.count, data.sequence_steps.max_length
        group_count = count // max(2 * self._get_chunk_size(data) // length, 256)
        if group_count < 2 or not can_share_covariances(data):
            return run(data, data.weights)
        group_size = -(-count // group_count)

        def run_group(index: Array) -> tuple[dict[str, Sums], Array]:
            # The last group overlaps the previous one, so `is_new` masks the repeated sequences.
            first_sequence = jnp.minimum(index * group_size, count - group_size)
            slice_rows = partial(
                lax.dynamic_slice_in_dim,
                start_index=first_sequence * length,
                slice_size=group_size * length,
            )
            subset = jax.tree.map(slice_rows, data)
            is_new = jnp.repeat(
                first_sequence + jnp.arange(group_size) >= index * group_size, length
            )
            return run(
                subset.replace_unchecked(steps=subset.steps.replace(count=group_size)),
                is_new.astype(data.x.dtype),
            )

        return sum_terms(run_group, group_count)

    def compute_sums(self, data: Data, path: Array, q: GaussianChain) -> dict[str, Sums]:
        """Return the three regressions' statistics, where `q` is over deviations from `path`."""

        def term(chunk: Data, path: Array, q: GaussianChain, *next_step: Any) -> dict[str, Sums]:
            first_step_weights = jnp.where(chunk.sequence_steps.first, chunk.weights, 0)
            errors = (path - self.values["initial.mean"][None] + q.means).T
            parts = {
                "initial": (
                    chunk,
                    first_step_weights,
                    errors,
                    _sum_weighted_matrices(first_step_weights, q.covariances),
                    None,
                ),
                "transitions": self._transition_noise(chunk, path, q, *next_step),
                "emissions": self._emission_noise(chunk, path, q),
            }
            state_q = q.replace(means=path + q.means)
            return {part: self._sums(part, state_q, *noise) for part, noise in parts.items()}

        next_step = jax.tree.map(later, (path, q.means, q.covariances, data.covariates))
        chunk_size = data.n_rows if len(q.covariances) < data.n_rows else self._get_chunk_size(data)
        return sum_over_rows(term, data, chunk_size, path, q, data.sequence_steps.linked, next_step)

    def _transition_noise(
        self, chunk: Data, path: Array, q: GaussianChain, linked: Array, next_step: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        """Return the moments of the transition noise under `q`, as the arguments of `_sums`.

        The noise z_t+1 − A z_t deviates from its mean by (I − A J) δz_t+1 − A ε, whose two terms
        are independent.
        """
        (next_path, means, covariances, inputs), a = next_step, self.dynamics
        weights = jnp.where(linked, chunk.weights, 0)
        if inputs is not None:
            chunk = chunk.replace_unchecked(covariates=jnp.where(weights[:, None] > 0, inputs, 0))
        errors = self._compute_transition_noise(chunk, path, next_path) + (
            means.T - matmul(a, q.means.T)
        )
        residual_map = jnp.eye(len(a), dtype=a.dtype)[None] - matmul(a[None], q.gains)
        weighted_product = (
            matmul(residual_map, covariances)
            * _sum_weights_by_matrix(weights, residual_map)[:, None, None]
        )
        conditional_term = matmul(a, _sum_weighted_matrices(weights, q.spreads))
        covariance = _sum_matrix_products(weighted_product, residual_map) + matmul(
            conditional_term, a.T
        )
        return (
            chunk,
            weights,
            errors,
            covariance,
            _sum_matrix_products(weighted_product, q.gains) - conditional_term,
        )

    def _emission_noise(self, chunk: Data, path: Array, q: GaussianChain) -> tuple[Any, ...]:
        (completed, slopes) = self._complete_emission_noise(chunk, path, q.means)
        weights = chunk.weights
        if slopes is None:
            weighted_product = matmul(self.loadings, _sum_weighted_matrices(weights, q.covariances))
            covariance = self.factor.product(weighted_product[None], self.loadings[None])
            cross = -weighted_product
        else:
            weighted_product = matmul(slopes.T, q.covariances) * weights[:, None, None]
            covariance = self.factor.product(
                _concatenate_columns(weighted_product)[None], _concatenate_columns(slopes.T)[None]
            )
            cross = -weighted_product.sum(axis=0)
        covariance += completed.scatter(weights[None])
        return chunk, weights, completed.residuals[0], covariance[0], cross

    def _sums(
        self,
        part: str,
        q: GaussianChain,
        chunk: Data,
        weights: Array,
        errors: Array,
        covariance: Array,
        cross: Array | None,
    ) -> Sums:
        """Return the statistics of `part` from the moments of its noise.

        `errors` holds the noise means, `covariance` the noise covariance summed over rows, and
        `cross` the summed covariance of the noise with the state.
        """
        factor, rows = self.factors[part], [jnp.ones_like(weights)[None]]
        if cross is not None:
            rows.append(q.means.T)
        if f"{part}.inputs" in self.values:
            rows.append(chunk.covariates.T - (0 if self.centre is None else self.centre[:, None]))
        design, errors = jnp.vstack(rows), jnp.where(weights[None] == 0, 0, errors)
        weighted = design * weights[None]
        gram, products = matmul(weighted, design.T), matmul(errors, weighted.T)
        if cross is not None:
            states = slice(1, 1 + len(self.dynamics))
            gram = gram.at[states, states].add(_sum_weighted_matrices(weights, q.covariances))
            products = products.at[:, states].add(cross)
        if covariance.ndim == 2 and not isinstance(factor, Dense):
            covariance = linalg.diagonal(covariance)
        scatter = factor.product((errors * weights[None])[None], errors[None]) + covariance[None]
        return Sums(
            weights.sum()[None], LinearStats(linalg.symmetrize(gram)[None], products[None], scatter)
        )

    def compute_expected_log_emissions(self, data: Data, q: GaussianChain) -> Array:
        """Return E_q[ln p(x | z)] for the observed values of `data`."""

        def term(chunk: Data, q: GaussianChain) -> Array:
            errors, slopes, constants = self._whiten_emission_noise(chunk, q.means)
            slopes = self.factor.whiten(self.loadings[None]) if slopes is None else slopes
            traces = jnp.sum(matmul(slopes, q.covariances) * slopes, axis=(1, 2))
            return expectation(chunk.weights, constants - (jnp.sum(errors**2, axis=1) + traces) / 2)

        return sum_over_rows(term, data, self._get_chunk_size(data), q)

    # Inference with fitted parameters

    def impute(self, data: Data, q: GaussianChain) -> tuple[Array, Array]:
        """Return the mean and variance under `q` of each value of `data`, each ``(rows, d)``."""

        def term(chunk: Data, q: GaussianChain) -> tuple[Array, Array]:
            completed, slopes = self._complete_emission_noise(chunk, q.means)
            residual_loadings = self.loadings[None] - (
                self.loadings[None] if slopes is None else slopes.T
            )
            variances = (
                jnp.sum(matmul(residual_loadings, q.covariances) * residual_loadings, axis=2)
                + completed.variances()[0].T
            )
            return (self.fitted(chunk, q.means) + completed.residuals[0]).T, variances

        return map_over_rows(term, data, self._get_chunk_size(data), q)

    def draw_missing(self, data: Data, states: Array, key: Array) -> Array:
        """Draw the missing values of `data`, given `states` and the observed values."""
        noise, params = self.noises["emissions"], self.regressions["emissions"].noise

        def term(chunk: Data, states: Array, index: Array) -> Array:
            fitted, chunk_key = self.fitted(chunk, states).T, jax.random.fold_in(key, index[0])
            errors = chunk.replace_unchecked(x=chunk.x - fitted)
            return fitted + noise.draw_missing(params, chunk_key, 0 * index, errors)

        return map_over_rows(
            term, data, self._get_chunk_size(data), states, jnp.arange(data.n_rows)
        )

    def sample(self, key: Array, conditioning_data: Data) -> tuple[Array, Array]:
        """Draw observations and states for the sequences and covariates of `conditioning_data`."""
        (d, k), time_index = self.loadings.shape, conditioning_data.sequence_steps
        noise = draw_normal(key, (k + d, conditioning_data.n_rows), self.dynamics.dtype)
        start, transition_noise = (matmul(self.root(part), noise[:k]).T for part in PARTS[:2])

        def step(state: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            propagated = jnp.where(row[0], 0, matmul(self.dynamics, state[:, None])[:, 0])
            return (state := propagated + row[1]), state

        start += self.values["initial.mean"][None]
        shocks = jnp.where(
            time_index.first[:, None],
            start,
            transition_noise + self.offsets("transitions", conditioning_data).T,
        )
        states = time_index.scan(step, shocks[0], (time_index.first, shocks))
        return (
            self.fitted(conditioning_data, states) + self.factor.unwhiten(noise[None, k:])[0]
        ).T, states

    def forecast(self, means: Array, covariances: Array, future: Data) -> GaussianForecast:
        """Forecast `future` from the `means` and `covariances` of each sequence's last state."""
        a = self.dynamics
        (transition_noise, emission_noise) = (matmul(r, r.T) for r in map(self.root, PARTS[1:]))

        def step(state: tuple[Array, Array], drifts: Array) -> tuple[Any, Any]:
            state = (
                matmul(state[0], a.T) + drifts,
                linalg.sandwich(a[None], state[1]) + transition_noise[None],
            )
            return state, state

        drifts = self.offsets("transitions", future).reshape(len(a), len(means), -1).T
        paths = lax.scan(step, (means, covariances), drifts)[1]
        states, state_covariances = (lax.collapse(path.swapaxes(0, 1), 0, 2) for path in paths)
        covariances = linalg.sandwich(self.loadings[None], state_covariances) + emission_noise[None]
        return GaussianForecast(
            self.fitted(future, states).T, covariances, states, state_covariances
        )


def can_share_covariances(data: Data) -> bool:
    """Return whether `data` has several complete sequences of equal length.

    Such sequences share their filtered and smoothed covariances.
    """
    time_index = data.sequence_steps
    is_complete = data.missingness is None and data.weights is None  # Padded data have weights.
    return (
        is_complete
        and time_index.count > 1
        and data.n_rows == time_index.count * time_index.max_length
    )


def _reduce_precision(values: Array) -> Array:
    """Return `values` rounded to 11 mantissa bits, so that float32 products are exact."""
    return lax.reduce_precision(lax.stop_gradient(values), jnp.finfo(values.dtype).nexp, 11)


def _sum_weighted_matrices(weights: Array, matrices: Array) -> Array:
    weights = _sum_weights_by_matrix(weights, matrices)
    return matmul(weights[None], matrices.reshape(len(weights), -1)).reshape(matrices.shape[1:])


def _sum_weights_by_matrix(weights: Array, matrices: Array) -> Array:
    """Return the total of `weights` for each of `matrices`, which sequences may share."""
    return weights.reshape(-1, len(matrices)).sum(axis=0)


def _concatenate_columns(matrices: Array) -> Array:
    return matrices.swapaxes(0, 1).reshape(matrices.shape[1], -1)


def _sum_matrix_products(a: Array, b: Array) -> Array:
    """Return Σ_t A_t B_tᵀ for the stacks of matrices `a` and `b`."""
    return matmul(_concatenate_columns(a), _concatenate_columns(b).T)
