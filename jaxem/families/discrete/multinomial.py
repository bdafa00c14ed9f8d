"""The multinomial family, for rows of counts with one column for each category."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem import priors
from jaxem.core.geometry import simplex
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.geometry.simplex import Simplex
from jaxem.core.params import Fixed, Params
from jaxem.data.container import Data
from jaxem.families.base import Family, FamilyTraits, Kernel, check_columns, check_type
from jaxem.families.columnwise import compute_mean_trials, is_count, smooth_responsibilities
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import (
    MIN_POSITIVE,
    compute_poisson_deviance,
    log_ratio,
    poisson_log_pmf_at_mean,
    replace_zeros,
    safe_divide,
)
from jaxem.utils.control import batch_any
from jaxem.utils.struct import Struct, internal

# By the dtype's item size, the maximum trials in a row for which x · ln p is computed as a matrix
# product. Cancellation amplifies the rounding error by the number of trials.
_MAX_MATMUL_TRIALS = {4: 300, 8: 1e5}


class MultinomialParams(Params):
    """The category probabilities of K components: shape ``(K, d)``, with rows that sum to 1."""

    probabilities: Array


class MultinomialStats(Struct):
    """The expected count in each column, and the log-density at the parameters of the E-step."""

    totals: Array
    log_density: Array


class Counts(NamedTuple):
    """The counts of a chunk, with rows on the last axis.

    Attributes:
        x: The counts, with zeros where they are missing.
        missing: 1 where a count is missing, and otherwise 0.
        observed: The total of `x` in each row.
        missing_total: The total of the missing counts in each row, or None if it is unknown.
    """

    x: Array
    missing: Array
    observed: Array
    missing_total: Array | None

    @classmethod
    def of(cls, chunk: Data) -> Counts:
        missing = jnp.isnan(chunk.x.T)
        x = jnp.where(missing, 0, jnp.maximum(chunk.x.T, 0))
        observed = x.sum(axis=0, keepdims=True)
        missing_total = None
        if chunk.trials is not None and chunk.missingness is not None:
            missing_total = jnp.maximum(chunk.trials[None, :, 0] - observed, 0)
            missing_total = jnp.where(missing.any(axis=0, keepdims=True), missing_total, 0)
        return cls(x, missing.astype(x.dtype), observed, missing_total)

    def scale(self, p: Array) -> Array:
        """Return a missing count's mean divided by its probability in `p`, shape ``(K, rows)``."""
        if self.missing_total is None:
            return safe_divide(self.observed, matmul(p, 1 - self.missing))
        return safe_divide(self.missing_total, matmul(p, self.missing))


class MultinomialKernel(Kernel):
    """The kernel of Poisson counts conditional on their total, a form that avoids cancellation."""

    def __init__(self, p: Array) -> None:
        self.p = p

    @property
    def width(self) -> int:
        return 4 * sum(self.p.shape)

    def compute_features(self, chunk: Data) -> tuple[Array, Counts, Array | None]:
        p, counts = self.p, Counts.of(chunk)
        x, total, scale = counts.x, counts.observed, None
        size = total
        observed_probability = p.sum(axis=1, keepdims=True)
        missing_term = jnp.zeros_like(total)
        if chunk.missingness is not None:
            size = scale = counts.scale(p)
            observed_probability = matmul(p, 1 - counts.missing)
        if counts.missing_total is not None:
            size = total = total + counts.missing_total
            missing_mean = total * matmul(p, counts.missing)
            missing_term = poisson_log_pmf_at_mean(counts.missing_total) - compute_poisson_deviance(
                counts.missing_total, missing_mean
            )

        def compute_by_expansion() -> Array:
            x_log_x = jnp.sum(x * jnp.log(jnp.where(x > 0, x, 1)), axis=0, keepdims=True)
            size_term = counts.observed * (jnp.log(jnp.where(size > 0, size, 1)) + 1)
            return x_log_x - matmul(jnp.log(p), x) - size_term + size * observed_probability

        def compute_by_column() -> Array:
            def add(column: tuple[Array, Array, Array]) -> Array:
                p, x, missing = column
                return compute_poisson_deviance(x[None], size * p[:, None] * (1 - missing[None]))

            return lax.map(add, (p.T, x, counts.missing), batch_size=min(len(x), 32)).sum(axis=0)

        may_cancel = jnp.any(total > _MAX_MATMUL_TRIALS[x.dtype.itemsize]) | jnp.any(p == 0)
        deviance = lax.cond(batch_any(may_cancel), compute_by_column, compute_by_expansion)
        peaks = poisson_log_pmf_at_mean(x).sum(axis=0, keepdims=True) - poisson_log_pmf_at_mean(
            total
        )
        return peaks + missing_term - deviance, counts, scale

    def build_log_joint(self, log_weights: Array) -> Callable[[Any], Array]:
        return lambda features: log_weights[:, None] + features[0]

    def compute_sums(
        self, features: Any, responsibilities: Array
    ) -> tuple[Array, MultinomialStats]:
        log_density, counts, scale = features
        totals = matmul(responsibilities, counts.x.T)
        if scale is not None:
            totals += self.p * matmul(responsibilities * scale, counts.missing.T)
        log_density = jnp.where(jnp.isinf(log_density), 0, log_density) * responsibilities
        return responsibilities.sum(axis=1), MultinomialStats(totals, log_density.sum(axis=1))


class Multinomial(Family):
    """Components in which each row is a multinomial draw, with a column for each category.

    If the data have ``trials``, the missing counts of a row sum to the remaining trials. Otherwise
    the row's likelihood is conditional on the total of its observed counts.

    Args:
        prior: The prior on the probabilities.
    """

    prior: priors.Dirichlet | None = None
    mean_trials: Array | None = internal()

    traits = FamilyTraits(data_fields=frozenset(["trials"]), is_discrete=True)
    geometry = TreeGeometry(probabilities=Simplex("each component's probabilities"))

    def __post_init__(self) -> None:
        priors.check_prior(self.prior, priors.Dirichlet, self)

    def kernel(self, params: MultinomialParams, data: Data) -> MultinomialKernel:
        return MultinomialKernel(params.probabilities)

    def maximize(
        self, params: MultinomialParams, counts: Array, stats: MultinomialStats, fixed: Fixed
    ) -> MultinomialParams:
        if fixed:
            return params
        totals = jnp.where(counts[:, None] == 0, 0, stats.totals)
        totals += priors.dirichlet_counts(self.prior, totals)
        probabilities = safe_divide(totals, totals.sum(axis=1, keepdims=True), params.probabilities)
        return MultinomialParams(jnp.maximum(probabilities, MIN_POSITIVE))

    def expected_log_density(
        self,
        params: MultinomialParams,
        old_params: MultinomialParams,
        counts: Array,
        stats: MultinomialStats,
    ) -> Array:
        log_ratios = log_ratio(
            replace_zeros(params.probabilities), replace_zeros(old_params.probabilities)
        )
        return stats.log_density.sum() + jnp.sum(stats.totals * log_ratios)

    def log_prior(self, params: MultinomialParams) -> Array | float:
        return 0.0 if self.prior is None else self.prior.log_density(params.probabilities)

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        # Equivalent to one trial, divided equally among the components and columns.
        return self.replace(prior=priors.Dirichlet(1 + 1 / (n_components * data.x.shape[1])))

    def points(self, sample: Data) -> Array:
        return jnp.sqrt(jnp.abs(sample.x) / jnp.maximum(Counts.of(sample).observed.T, 1))

    def start(self, sample: Data, responsibilities: Array) -> MultinomialParams:
        counts, weights = Counts.of(sample), smooth_responsibilities(responsibilities, sample)
        means = safe_divide(matmul(weights, counts.x.T), matmul(weights, 1 - counts.missing.T))
        means += 0.01 * means.mean(axis=1, keepdims=True) + MIN_POSITIVE
        return MultinomialParams(means / means.sum(axis=1, keepdims=True))

    def sample(
        self, params: MultinomialParams, key: Array, labels: Array, conditioning_data: Data
    ) -> Array:
        if conditioning_data.trials is None:
            raise ValueError("To sample from a Multinomial, give the number of trials as trials=.")
        p = params.probabilities[labels]
        return jax.random.multinomial(key, conditioning_data.trials[:, 0], p, dtype=p.dtype)

    def moments(self, params: MultinomialParams, chunk: Data) -> tuple[Array, Array]:
        counts = Counts.of(chunk)
        means = counts.scale(params.probabilities)[:, None] * params.probabilities[:, :, None]
        if counts.missing_total is None:  # Negative multinomial.
            return means, means * (1 + safe_divide(means, counts.observed[None]))
        return means, means * jnp.maximum(1 - safe_divide(means, counts.missing_total[None]), 0)

    def draw_missing(
        self, params: MultinomialParams, key: Array, labels: Array, chunk: Data
    ) -> Array:
        counts, p = Counts.of(chunk), params.probabilities[labels]
        missing_p = p * counts.missing.T
        if counts.missing_total is not None:
            conditional_p = safe_divide(missing_p, missing_p.sum(axis=1, keepdims=True), p)
            return jax.random.multinomial(
                key, counts.missing_total[0], conditional_p, dtype=p.dtype
            )
        size_key, count_key = jax.random.split(key)
        size = jax.random.gamma(size_key, counts.observed.T, dtype=p.dtype)
        means = p * safe_divide(size, jnp.sum(p - missing_p, axis=1, keepdims=True))
        return jax.random.poisson(count_key, means).astype(p.dtype)

    def condition(
        self, params: MultinomialParams, row: Data, kept: tuple[int, ...]
    ) -> tuple[Family, MultinomialParams]:
        p = params.probabilities[:, np.array(kept)]
        return Multinomial(), MultinomialParams(p / p.sum(axis=1, keepdims=True))

    def scaled_step(
        self, params: MultinomialParams, new_params: MultinomialParams, counts: Array
    ) -> Array:
        trials = counts if self.mean_trials is None else counts * self.mean_trials
        return simplex.scaled_step(params.probabilities, new_params.probabilities, trials)

    def check_shapes(self, params: MultinomialParams, n_components: int, data: Data | None) -> None:
        check_type(params, MultinomialParams)
        check_columns("probabilities", params.probabilities, n_components, data)

    def data_violations(self, data: Data) -> dict[str, Array]:
        message = (
            "column {column} of x must hold counts (whole numbers, zero or more) for Multinomial"
        )
        missing = jnp.isnan(data.x)
        violations = {message: data.reduce_any(~is_count(data.x) & ~missing)}
        if data.trials is not None:
            missing_total = data.trials - jnp.nansum(data.x, axis=1, keepdims=True)
            valid = jnp.where(
                missing.any(axis=1, keepdims=True), is_count(missing_total), missing_total == 0
            )
            violations["trials must be the total of each Multinomial row"] = data.reduce_any(
                ~valid
            ).any()
        return violations

    def prepare(self, data: Data, n_components: int) -> Self:
        return self.replace(
            mean_trials=compute_mean_trials(jnp.nansum(data.x, 1, keepdims=True), data)
        )
