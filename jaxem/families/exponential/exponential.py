"""Independent exponential waiting times, which may be censored."""

import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem import priors
from jaxem.core.geometry.arrays import InverseDispersion
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.params import Fixed, Params
from jaxem.data.container import Data
from jaxem.families.columnwise import ColumnStats, ObservedValues
from jaxem.families.exponential.base import ContinuousRateFamily, Deviances, compute_lower_quantiles
from jaxem.numerics.special import log_ratio


class ExponentialParams(Params):
    """The rates of K components: shape ``(K, d)``, or ``(K,)`` for one column."""

    rates: Array


def _get_singular_rate(like: Array) -> float:
    """Return the rate above which a component fits only exact zeros, for the dtype of `like`."""
    return float(jnp.finfo(like.dtype).max) ** 0.5


class Exponential(ContinuousRateFamily):
    """Components in which each column has the density λ exp(−λx).

    Args:
        prior: The prior on the rates.
    """

    params_type = ExponentialParams
    support = "values of zero or more (above zero if left-censored)"
    geometry = TreeGeometry(rates=InverseDispersion(_get_singular_rate))

    def takes_censoring(self, n_columns: int) -> bool:
        return True

    def is_in_support(self, data: Data) -> Array:
        if data.censoring is None:
            return data.x >= 0
        return jnp.where(data.censoring < 0, data.x > 0, data.x >= 0)

    def compute_terms(
        self, params: ExponentialParams, observations: ObservedValues
    ) -> tuple[Array, tuple[Array, ...]]:
        """Return the log-densities, and the statistic E[λt] for the uncensored time t."""
        z = params.rates * observations.x
        log_density = jnp.log(params.rates) - z
        if observations.chunk.censoring is None:
            return log_density, (z,)
        censoring = observations.chunk.censoring.T[None]
        # Right-censored: P(λt > z) = exp(−z), and E[λt | λt > z] = z + 1.
        log_density = jnp.where(censoring > 0, -z, log_density)
        expected_z = jnp.where(censoring > 0, z + 1, z)
        log_cdf, mean_below = _truncate_above(jnp.where(censoring < 0, z, 1))
        log_density = jnp.where(censoring < 0, log_cdf, log_density)
        return log_density, (jnp.where(censoring < 0, mean_below, expected_z),)

    def update(
        self, params: ExponentialParams, stats: ColumnStats, fixed: Fixed
    ) -> ExponentialParams:
        events, exposure = priors.gamma_counts(self.prior, params.rates)
        events, exposure = stats.counts + events, stats.sums[0] + exposure * params.rates
        # With zero events the rate is unchanged; with zero exposure it grows towards `max_rate`.
        factor = events / jnp.where(events > 0, jnp.maximum(exposure, 1e-10 * events), 1)
        max_rate = jnp.maximum(2 * _get_singular_rate(factor), params.rates)
        return ExponentialParams(
            jnp.minimum(params.rates * jnp.where(events > 0, factor, 1), max_rate)
        )

    def recenter_sums(
        self, params: ExponentialParams, old: ExponentialParams, stats: ColumnStats
    ) -> tuple[Array, ...]:
        return (stats.sums[0] * (params.rates / old.rates),)

    def compute_gain(
        self, params: ExponentialParams, old: ExponentialParams, stats: ColumnStats
    ) -> Array:
        log_rate_ratio = log_ratio(params.rates, old.rates)
        return stats.counts * log_rate_ratio - stats.sums[0] * jnp.expm1(log_rate_ratio)

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        return self.replace(prior=priors.Gamma(1.1, 0.1 * compute_lower_quantiles(data)))

    def points(self, sample: Data) -> Array:
        return jnp.cbrt(sample.x)  # Nearly normal (Wilson and Hilferty 1931).

    def estimate_start(
        self, observations: ObservedValues, average: Callable[[Array], Array]
    ) -> ExponentialParams:
        mean = average(observations.x)
        return ExponentialParams(1 / jnp.where(mean > 0, mean, 1))

    def draw(self, params: ExponentialParams, key: Array, conditioning_data: Data) -> Array:
        return jax.random.exponential(key, params.rates.shape, params.rates.dtype) / params.rates

    def compute_moments(self, params: ExponentialParams, chunk: Data) -> tuple[Array, Array]:
        return 1 / params.rates, 1 / params.rates**2

    def measure_step(self, params: ExponentialParams, new_params: ExponentialParams) -> list[Array]:
        return [log_ratio(new_params.rates, params.rates)]

    def compute_deviances(self, params: ExponentialParams, x: Array) -> Deviances:
        scales = 1 / (math.sqrt(2 * math.pi) * params.rates)
        return Deviances(jnp.zeros_like(scales), scales, jnp.sqrt(2 * params.rates * x))


def _truncate_above(limit: Array) -> tuple[Array, Array]:
    """Return ln P(z < limit) and E[z | z < limit], for a standard exponential z."""
    cdf = -jnp.expm1(-limit)
    series = limit / 2 - limit**2 / 12  # Avoids cancellation.
    return jnp.log(cdf), jnp.where(limit < 1e-3, series, 1 - limit * (1 - cdf) / cdf)
