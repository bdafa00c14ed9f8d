"""Special functions in forms that avoid cancellation, so that they are accurate in float32."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

# Replaces a rate or probability of exactly 0, which EM cannot increase and whose log is −∞.
MIN_POSITIVE = 1e-16


def safe_log(p: Array) -> Array:
    """Return ln `p`, with a gradient of 0 instead of NaN where `p` is 0."""
    return jnp.where(p == 0, -jnp.inf, jnp.log(jnp.where(p == 0, 1, p)))


def safe_divide(a: Array | float, b: Array, otherwise: Array | float = 0.0) -> Array:
    """Return `a / b` where `b` is positive, and `otherwise`, with finite derivatives, elsewhere."""
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), otherwise)


def replace_zeros(values: Array) -> Array:
    """Return `values` with exact zeros replaced by `MIN_POSITIVE`."""
    return jnp.where(values == 0, MIN_POSITIVE, values)


@jax.custom_jvp
def log(a: Array) -> Array:
    """Return ln `a`, for `a` within the range of float32.

    XLA vectorises exp and the float32 log but not the float64 log, so a float64 result is computed
    by refining the float32 one.
    """
    if a.dtype == jnp.float32:
        return jnp.log(a)
    guess = jnp.log(a.astype(jnp.float32)).astype(a.dtype)
    error = jnp.where(a == 0, 0, a * jnp.exp(-guess) - 1)
    return guess + (error - error**2 / 2)


log.defjvps(lambda tangent, _, a: tangent / jnp.where(a == 0, 1, a))


def draw_normal(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return standard normal draws of `shape`, generated as a vector (2–4 times as fast in XLA)."""
    return lax.optimization_barrier(jax.random.normal(key, (math.prod(shape),), dtype)).reshape(
        shape
    )


def log_ratio(a: Array, b: Array) -> Array:
    """Return ln(`a` / `b`), with full relative precision where `a` and `b` are close."""
    is_close = jnp.abs(a - b) < b / 2
    close_result = jnp.log1p(jnp.where(is_close, a - b, 0) / jnp.where(is_close, b, 1))
    return jnp.where(is_close, close_result, jnp.log(a) - jnp.log(b))


def poisson_log_pmf_at_mean(x: Array) -> Array:
    """Return x ln x − x − ln Γ(x + 1), by Stirling's series where the direct form would cancel."""
    limit = 3 if x.dtype == np.float32 else 16  # From here the series is exact to rounding.
    large, small = jnp.where(x >= limit, x, limit), jnp.where((x >= limit) | (x < 0), 0, x)
    series = _evaluate_polynomial([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], large**-2)
    direct = small * jnp.log(jnp.where(small > 0, small, 1)) - small - lax.lgamma(small + 1)
    return jnp.where(x >= limit, -jnp.log(2 * np.pi * large) / 2 - series / large, direct)


def compute_poisson_deviance(x: Array, mean: Array) -> Array:
    """Return x ln(x / mean) − (x − mean), which equals `log_peak(x)` − ln Poisson(x | mean)."""
    excess = x - mean
    deviance = x * log_ratio(jnp.where(x > 0, x, 1), replace_zeros(mean)) - excess
    return jnp.where(mean == 0, jnp.where(x == 0, 0, jnp.inf), deviance)


def gamma_log_pdf_at_mean(a: Array) -> Array:
    """Return a ln a − a − ln Γ(a), the log-density at 1 of a gamma with shape `a` and mean 1."""
    return poisson_log_pmf_at_mean(a) + jnp.log(a)


def compute_log_minus_digamma(a: Array) -> Array:
    """Return ln a − ψ(a), which is E[u − 1 − ln u] for a gamma u with shape `a` and mean 1."""
    reciprocals = 1 / (a[..., None] + np.arange(10, dtype=a.dtype).reshape(*[1] * a.ndim, -1))
    t = 1 / (a + 10)
    series = _evaluate_polynomial(
        [-691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12], t**2
    )
    return jnp.sum(reciprocals - jnp.log1p(reciprocals), axis=-1) + t / 2 + t**2 * series


def compute_gamma_divergence(a: Array, prior: Array) -> Array:
    """Return (a − prior) ψ(a) − ln Γ(a) + ln Γ(prior) − a.

    These are the terms of the KL divergence between gamma distributions with shapes `a` and `prior`
    that do not depend on the rates.
    """
    return (
        gamma_log_pdf_at_mean(a)
        - (a - prior) * compute_log_minus_digamma(a)
        - prior * jnp.log(a)
        + lax.lgamma(prior)
    )


def compute_dirichlet_expected_log(alpha: Array) -> Array:
    """Return E[ln p] for p ~ Dirichlet(`alpha`) on the last axis; −∞ where `alpha` is 0."""
    safe_alpha, total = jnp.where(alpha > 0, alpha, 1), alpha.sum(axis=-1, keepdims=True)
    return jnp.where(
        alpha > 0, jnp.log(safe_alpha / total) - compute_log_minus_digamma(safe_alpha), -jnp.inf
    ) + compute_log_minus_digamma(total)


def compute_dirichlet_divergence(alpha: Array, prior: Array) -> Array:
    """Return the sum of KL(Dirichlet(`alpha`) ‖ Dirichlet(`prior`)) over the leading axes.

    `alpha` and `prior` must be 0 at the same entries.
    """
    terms = compute_gamma_divergence(jnp.where(prior > 0, alpha, 1), jnp.where(prior > 0, prior, 1))
    return (
        jnp.sum(terms, where=prior > 0)
        - compute_gamma_divergence(alpha.sum(-1), prior.sum(-1)).sum()
    )


def solve_gamma_shape(spread: Array, extra: Array | float = 0.0) -> Array:
    """Solve ln a − ψ(a) + ln(1 + `extra` / a) = `spread` for a.

    Newton's method is applied to 1 / a, in which the equation is nearly linear.
    """
    return 1 / find_root(
        lambda t, spread, extra: compute_log_minus_digamma(1 / t) + jnp.log1p(extra * t) - spread,
        spread / (1 + extra),
        spread,
        jnp.asarray(extra, spread.dtype),
    )


def find_root(function: Callable[..., Array], start: Array, *inputs: Array) -> Array:
    """Return the root of `function(x, *inputs)`, by 8 Newton steps from `start`.

    `function` must be elementwise, monotone and nearly linear.
    """

    def step(_: Array, x: Array) -> Array:
        value, slope = jax.jvp(lambda x: function(x, *inputs), (x,), (jnp.ones_like(x),))
        return x - value / slope

    return lax.fori_loop(0, 8, step, lax.stop_gradient(start))


def compute_normal_tail(z: Array) -> tuple[Array, Array, Array]:
    """Return ln P(Z > z), E[Z | Z > z] and Var[Z | Z > z] for a standard normal Z."""
    is_large = z > 5
    small, large = jnp.where(is_large, 0, z), jnp.where(is_large, z, 5)
    log_tail = jax.scipy.special.log_ndtr(-small)
    mean = jnp.exp(_normal_log_pdf(small) - log_tail)
    # Laplace's continued fraction for E[Z | Z > z] − z.
    terms = np.arange(24 if z.dtype == np.float64 else 10, 1, -1, dtype=z.dtype)
    fraction_tail = lax.scan(lambda t, i: (i / (large + t), None), jnp.zeros_like(z), terms)[0]
    excess = 1 / (large + fraction_tail)
    return (
        jnp.where(is_large, _normal_log_pdf(large) - jnp.log(large + excess), log_tail),
        jnp.where(is_large, large + excess, mean),
        jnp.where(is_large, excess * (fraction_tail - excess), 1 - mean * (mean - small)),
    )


def _normal_log_pdf(z: Array) -> Array:
    return -(z**2 + math.log(2 * math.pi)) / 2


def _evaluate_polynomial(coefficients: list[float], x: Array) -> Array:
    return functools.reduce(lambda total, c: total * x + c, coefficients, jnp.zeros_like(x))


def replace_log_zeros(logs: Array) -> Array:
    """Return `logs` with 0 in place of −∞, so that subtracting the result cannot give NaN."""
    return jnp.where(logs == -np.inf, 0, logs)
