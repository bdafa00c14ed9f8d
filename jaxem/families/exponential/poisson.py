"""Independent Poisson counts."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem import priors
from jaxem.core.geometry.arrays import NonNegative
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.params import Fixed, Params
from jaxem.data.container import Data
from jaxem.data.subsamples import column_moments
from jaxem.families.base import FamilyTraits
from jaxem.families.columnwise import ColumnStats, ObservedValues, is_count
from jaxem.families.exponential.base import RateFamily
from jaxem.numerics.special import (
    MIN_POSITIVE,
    compute_poisson_deviance,
    log_ratio,
    poisson_log_pmf_at_mean,
    replace_zeros,
    safe_divide,
)


class PoissonParams(Params):
    """The rates of K components: shape ``(K, d)``, or ``(K,)`` for one column."""

    rates: Array


class Poisson(RateFamily):
    """Components in which each column is an independent Poisson count.

    Args:
        prior: The prior on the rates.
    """

    params_type = PoissonParams
    support = "counts (whole numbers, zero or more)"
    traits = FamilyTraits(is_discrete=True)
    geometry = TreeGeometry(rates=NonNegative())

    def is_in_support(self, data: Data) -> Array:
        return is_count(data.x)

    def compute_terms(
        self, params: PoissonParams, observations: ObservedValues
    ) -> tuple[Array, tuple[Array, ...]]:
        # Centring the sums on the rates avoids cancellation for large counts.
        log_density = poisson_log_pmf_at_mean(observations.x) - compute_poisson_deviance(
            observations.x, params.rates
        )
        return log_density, (observations.x - params.rates,)

    def update(self, params: PoissonParams, stats: ColumnStats, fixed: Fixed) -> PoissonParams:
        events, exposure = priors.gamma_counts(self.prior, params.rates)
        change = safe_divide(
            stats.sums[0] + events - exposure * params.rates, stats.counts + exposure
        )
        return PoissonParams(jnp.maximum(params.rates + change, MIN_POSITIVE))

    def recenter_sums(
        self, params: PoissonParams, old: PoissonParams, stats: ColumnStats
    ) -> tuple[Array, ...]:
        return (stats.sums[0] - stats.counts * (params.rates - old.rates),)

    def compute_gain(self, params: PoissonParams, old: PoissonParams, stats: ColumnStats) -> Array:
        totals = stats.sums[0] + stats.counts * old.rates
        log_rate_ratio = log_ratio(replace_zeros(params.rates), replace_zeros(old.rates))
        return totals * log_rate_ratio - stats.counts * (params.rates - old.rates)

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        # Equivalent to 0.1 events, with the exposure that gives 0.1 events at the column's mean.
        mean = column_moments(data.x, data.row_weights)[0]
        return self.replace(prior=priors.Gamma(1.1, 0.1 / jnp.maximum(mean, 0.1)))

    def estimate_start(
        self, observations: ObservedValues, average: Callable[[Array], Array]
    ) -> PoissonParams:
        return PoissonParams(jnp.maximum(average(observations.x), MIN_POSITIVE))

    def draw(self, params: PoissonParams, key: Array, conditioning_data: Data) -> Array:
        return jax.random.poisson(key, params.rates).astype(params.rates.dtype)

    def compute_moments(self, params: PoissonParams, chunk: Data) -> tuple[Array, Array]:
        return params.rates, params.rates

    def measure_step(self, params: PoissonParams, new_params: PoissonParams) -> list[Array]:
        return [2 * (jnp.sqrt(new_params.rates) - jnp.sqrt(params.rates))]
