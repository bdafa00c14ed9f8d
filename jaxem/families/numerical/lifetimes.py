"""Independent log-normal and Weibull variables, which may be censored."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.geometry.arrays import Dispersion, InverseDispersion, Positive, Real
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.params import Params
from jaxem.data.container import Data
from jaxem.families.columnwise import ObservedValues
from jaxem.families.dispersion import get_max_precision
from jaxem.families.numerical.columns import NumericalColumns, apply_censoring
from jaxem.numerics.log_densities import (
    compute_exp,
)
from jaxem.numerics.special import (
    compute_normal_tail,
)


class _Lifetimes(NumericalColumns):
    """Positive values whose logarithms have a location and a scale."""

    support = "positive values"

    def is_in_support(self, data: Data) -> Array:
        return data.x > 0

    def takes_censoring(self, n_columns: int) -> bool:
        return True

    def points(self, sample: Data) -> Array:
        return jnp.log(jnp.where(sample.x <= 0, 1, sample.x))

    @staticmethod
    def _estimate_log_moments(
        observations: ObservedValues, average: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """Return the mean and the variance of ln x in each cluster, shape ``(K, d)``."""
        logs = jnp.log(observations.x)
        centre = average(logs).mean(axis=0, keepdims=True)
        offsets = average(centred := logs - centre[:, :, None])
        squares = average(centred**2)
        return centre + offsets, jnp.maximum(squares - offsets**2, 1e-5 * squares + 1e-9)


class LogNormalParams(Params):
    """The means and variances of ln x in K components: ``(K, d)``, or ``(K,)`` for one column."""

    log_means: Array
    log_variances: Array


class LogNormal(_Lifetimes):
    """Components in which the logarithm of each column is Gaussian. Values may be censored."""

    params_type = LogNormalParams
    geometry = TreeGeometry(log_means=Real(), log_variances=Dispersion(get_max_precision))

    def compute_log_density(self, params: LogNormalParams, observations: ObservedValues) -> Array:
        logs, variances = jnp.log(observations.x), params.log_variances
        z = (logs - params.log_means) * lax.rsqrt(variances)
        log_density = -(z**2 + jnp.log(2 * math.pi * variances)) / 2 - logs
        if (censoring := observations.chunk.censoring) is None:
            return log_density
        log_tail = compute_normal_tail(jnp.where(censoring.T[None] < 0, -z, z))[0]
        return apply_censoring(observations, log_density, log_tail, log_tail)

    def estimate_start(
        self, observations: ObservedValues, average: Callable[[Array], Array]
    ) -> LogNormalParams:
        return LogNormalParams(*self._estimate_log_moments(observations, average))

    def draw(self, params: LogNormalParams, key: Array, conditioning_data: Data) -> Array:
        noise = jax.random.normal(key, params.log_means.shape, params.log_means.dtype)
        return jnp.exp(params.log_means + jnp.sqrt(params.log_variances) * noise)

    def compute_moments(self, params: LogNormalParams, chunk: Data) -> tuple[Array, Array]:
        means = jnp.exp(params.log_means + params.log_variances / 2)
        return means, means**2 * jnp.expm1(params.log_variances)

    def measure_dispersion(self, params: LogNormalParams) -> Array:
        return params.log_variances


class WeibullParams(Params):
    """The scales and shapes of K components: ``(K, d)``, or ``(K,)`` for one column."""

    scales: Array
    shapes: Array


class Weibull(_Lifetimes):
    """Components in which each column exceeds x with probability exp(−(x / scale)^shape).

    Values may be censored.
    """

    params_type = WeibullParams
    geometry = TreeGeometry(
        scales=Positive(), shapes=InverseDispersion(lambda like: get_max_precision(like) ** 0.5)
    )

    def compute_log_density(self, params: WeibullParams, observations: ObservedValues) -> Array:
        z = params.shapes * jnp.log(observations.x / params.scales)
        hazard = compute_exp(z)
        # Far in the left tail the cumulative hazard underflows, and equals the probability.
        log_cdf = jnp.where(z < -30, z, jnp.log(-jnp.expm1(-compute_exp(jnp.maximum(z, -30)))))
        log_density = jnp.log(params.shapes) - jnp.log(observations.x) + z - hazard
        return apply_censoring(observations, log_density, log_cdf, -hazard)

    def estimate_start(
        self, observations: ObservedValues, average: Callable[[Array], Array]
    ) -> WeibullParams:
        means, variances = self._estimate_log_moments(observations, average)
        shapes = math.pi * lax.rsqrt(6 * variances)
        return WeibullParams(jnp.exp(means + np.euler_gamma / shapes), shapes)

    def draw(self, params: WeibullParams, key: Array, conditioning_data: Data) -> Array:
        noise = jax.random.gumbel(key, params.scales.shape, params.scales.dtype)
        return params.scales * jnp.exp(-noise / params.shapes)

    def compute_moments(self, params: WeibullParams, chunk: Data) -> tuple[Array, Array]:
        first, second = (lax.lgamma(1 + order / params.shapes) for order in (1, 2))
        means = params.scales * jnp.exp(first)
        return means, means**2 * jnp.maximum(jnp.expm1(second - 2 * first), 0)

    def measure_dispersion(self, params: WeibullParams) -> Array:
        return params.shapes**-2
