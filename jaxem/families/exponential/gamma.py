"""Independent gamma variables."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import priors
from jaxem.core.flags import Flags
from jaxem.core.geometry.arrays import InverseDispersion, Positive
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.params import Fixed, Params
from jaxem.data.container import Data
from jaxem.families.columnwise import ColumnStats, ObservedValues, reshape_to_columns
from jaxem.families.dispersion import flag_narrow_components, get_max_precision
from jaxem.families.exponential.base import ContinuousRateFamily, Deviances, compute_lower_quantiles
from jaxem.numerics.special import (
    compute_log_minus_digamma,
    find_root,
    gamma_log_pdf_at_mean,
    log_ratio,
    safe_divide,
    solve_gamma_shape,
)


class GammaParams(Params):
    """The shapes a and rates b of K components: ``(K, d)``, or ``(K,)`` for one column."""

    shapes: Array
    rates: Array

    @property
    def means(self) -> Array:
        """The means a / b."""
        return self.shapes / self.rates


class _GammaGeometry(TreeGeometry):
    """Positive shapes and rates, which diverge together on a point mass."""

    def find_active_bounds(self, params: GammaParams) -> GammaParams:
        is_singular = super().find_active_bounds(params).shapes
        return GammaParams(is_singular, is_singular)


class Gamma(ContinuousRateFamily):
    """Components in which each column has a density proportional to x^(a − 1) exp(−bx).

    Args:
        prior: The prior on the rates. The prior on the shapes is flat.
    """

    params_type = GammaParams
    support = "positive values"
    geometry = _GammaGeometry(shapes=InverseDispersion(get_max_precision), rates=Positive())

    def is_in_support(self, data: Data) -> Array:
        return data.x > 0

    def compute_terms(
        self, params: GammaParams, observations: ObservedValues
    ) -> tuple[Array, tuple[Array, ...]]:
        """Return the log-densities, and the statistics u and u − 1 − ln u for u = x / mean.

        These statistics avoid cancellation.
        """
        divergence = _compute_divergence(observations.x, params.means)
        log_density = (
            gamma_log_pdf_at_mean(params.shapes)
            - params.shapes * divergence
            - jnp.log(observations.x)
        )
        return log_density, (observations.x / params.means, divergence)

    def update(self, params: GammaParams, stats: ColumnStats, fixed: Fixed) -> GammaParams:
        events, exposure = priors.gamma_counts(self.prior, params.rates)
        n, has_values = jnp.where(stats.counts > 0, stats.counts, 1), stats.counts > 0
        mean_ratio, divergence = safe_divide(stats.sums[0], stats.counts, 1.0), stats.sums[1] / n
        mean = mean_ratio * params.means
        # ln(mean x) − mean(ln x), which rounding may have left at zero or below.
        # Its floor limits the shapes to twice `get_max_precision`, or to their current values up to
        # 8 times that.
        max_shapes = lax.stop_gradient(
            jnp.clip(params.shapes, 2 * get_max_precision(n), 8 * get_max_precision(n))
        )
        divergence = jnp.maximum(
            divergence - _compute_divergence(mean_ratio, jnp.ones_like(n)), 0.5 / max_shapes
        )
        if "shapes" in fixed:
            shapes = params.shapes
        elif "rates" in fixed:
            shapes = _invert_digamma(jnp.log(mean * params.rates) - divergence)
        else:
            shapes = solve_gamma_shape(divergence + jnp.log1p(exposure / (n * mean)), events / n)
        shapes = jnp.where(has_values, shapes, params.shapes)
        events = stats.counts * shapes + events
        rates = safe_divide(events, stats.counts * mean + exposure)
        return GammaParams(shapes, jnp.where(events > 0, rates, params.rates))

    def recenter_sums(
        self, params: GammaParams, old: GammaParams, stats: ColumnStats
    ) -> tuple[Array, ...]:
        (total, divergence), factor = stats.sums, old.means / params.means
        correction = (factor - 1) * (total - stats.counts) + stats.counts * _compute_divergence(
            old.means, params.means
        )
        return factor * total, divergence + correction

    def compute_gain(self, params: GammaParams, old: GammaParams, stats: ColumnStats) -> Array:
        n, (total, divergence) = stats.counts, stats.sums
        log_mean_ratio = log_ratio(old.means, params.means)
        new_divergence = divergence + total * jnp.expm1(log_mean_ratio) - n * log_mean_ratio
        peaks = gamma_log_pdf_at_mean(params.shapes) - gamma_log_pdf_at_mean(old.shapes)
        return n * peaks - params.shapes * new_divergence + old.shapes * divergence

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        return self.replace(prior=priors.Gamma(1.01, 0.01 * compute_lower_quantiles(data)))

    def points(self, sample: Data) -> Array:
        return jnp.log(jnp.where(sample.x <= 0, 1, sample.x))

    def estimate_start(
        self, observations: ObservedValues, average: Callable[[Array], Array]
    ) -> GammaParams:
        mean = average(observations.x)
        divergence = jnp.log(mean) - average(jnp.log(observations.x))
        shapes = solve_gamma_shape(jnp.maximum(divergence, 100 * float(jnp.finfo(mean.dtype).eps)))
        return GammaParams(shapes, shapes / mean)

    def draw(self, params: GammaParams, key: Array, conditioning_data: Data) -> Array:
        draws = jax.random.gamma(key, params.shapes, dtype=params.shapes.dtype) / params.rates
        return jnp.maximum(draws, jnp.finfo(draws.dtype).tiny)

    def compute_moments(self, params: GammaParams, chunk: Data) -> tuple[Array, Array]:
        return params.means, params.means / params.rates

    def measure_step(self, params: GammaParams, new_params: GammaParams) -> list[Array]:
        return [
            jnp.sqrt(params.shapes) * log_ratio(new_params.means, params.means),
            log_ratio(new_params.shapes, params.shapes) * 0.5**0.5,
        ]

    def compute_deviances(self, params: GammaParams, x: Array) -> Deviances:
        deviances = 2 * params.shapes * jnp.abs(_compute_divergence(x, params.means))
        return Deviances(params.means, params.means * lax.rsqrt(params.shapes), jnp.sqrt(deviances))

    def sort_key(self, params: GammaParams) -> Array:
        return super().sort_key(params.means)

    def flags(self, params: GammaParams, sizes: Array, fixed: Fixed) -> Flags:
        # As for a Gaussian, with 1 / a as the variance of ln x.
        variances = 1 / reshape_to_columns(params.shapes)
        is_spurious = flag_narrow_components(variances, sizes) & ("shapes" not in fixed)
        at_bound = jnp.any(variances < 1 / get_max_precision(variances), axis=1)
        return Flags(at_bound=at_bound, spurious=is_spurious)


def _compute_divergence(x: Array, mean: Array) -> Array:
    """Return u − 1 − ln u for u = x / mean."""
    return (x - mean) / mean - log_ratio(x, mean)


def _invert_digamma(y: Array) -> Array:
    """Solve ψ(a) = y for a by Newton's method in ln a, initialised as in Minka (2000)."""
    start = jnp.where(y > -2.22, jnp.logaddexp(y, -0.69), -jnp.log(jnp.abs(y + 0.5772)))
    return jnp.exp(find_root(lambda u, y: u - compute_log_minus_digamma(jnp.exp(u)) - y, start, y))
