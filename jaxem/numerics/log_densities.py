"""Log-densities as functions of a log mean or log odds, in forms that do not cancel.

Each is the log-density at the best mean for the value, less half the deviance.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.numerics.special import gamma_log_pdf_at_mean, poisson_log_pmf_at_mean

# Beyond this argument an exponential continues linearly, so that it and its gradient stay finite.
_MAX_EXPONENT = 30.0


def compute_exp(exponent: Array) -> Array:
    """Return exp(`exponent`), continued linearly where the log-density is below −10¹³."""
    return jnp.exp(jnp.minimum(exponent, _MAX_EXPONENT)) + _continue_linearly(exponent)


def compute_divergence(log_ratio: Array) -> Array:
    """Return u − 1 − ln u for u = exp(`log_ratio`)."""
    excess = jnp.expm1(jnp.minimum(log_ratio, _MAX_EXPONENT)) + _continue_linearly(log_ratio)
    return excess - log_ratio


def _continue_linearly(exponent: Array) -> Array:
    return math.exp(_MAX_EXPONENT) * jnp.maximum(exponent - _MAX_EXPONENT, 0)


def compute_poisson_log_pmf(x: Array, log_mean: Array) -> Array:
    """Return the log-probability of the Poisson count `x`."""
    log_ratio = log_mean - jnp.log(jnp.where(x > 0, x, 1))
    deviance = jnp.where(x > 0, x * compute_divergence(log_ratio), compute_exp(log_ratio))
    return poisson_log_pmf_at_mean(x) - deviance


def compute_binomial_log_pmf(successes: Array, failures: Array, log_odds: Array) -> Array:
    """Return the log-probability of `successes` and `failures`, which need not be integers."""

    def compute_term(count: Array, other_count: Array, log_probability: Array) -> Array:
        log_ratio = log_probability + jnp.log1p(other_count / jnp.where(count > 0, count, 1))
        deviance = jnp.where(
            count > 0, count * compute_divergence(log_ratio), other_count * jnp.exp(log_probability)
        )
        return poisson_log_pmf_at_mean(count) - deviance

    return (
        compute_term(successes, failures, jax.nn.log_sigmoid(log_odds))
        + compute_term(failures, successes, jax.nn.log_sigmoid(-log_odds))
        - poisson_log_pmf_at_mean(successes + failures)
    )


def compute_negative_binomial_log_pmf(x: Array, log_mean: Array, shape: Array) -> Array:
    """Return the log-probability of the count `x`, whose variance is mean + mean² / `shape`."""
    return compute_binomial_log_pmf(x, shape, log_mean - jnp.log(shape)) - jnp.log1p(x / shape)


def compute_gamma_log_pdf(x: Array, log_mean: Array, shape: Array) -> Array:
    """Return the log-density of the gamma variable `x`, whose variance is mean² / `shape`."""
    log_x = jnp.log(x)
    return gamma_log_pdf_at_mean(shape) - shape * compute_divergence(log_x - log_mean) - log_x


def compute_dirichlet_term(x: Array, concentration: Array, total: Array) -> Array:
    """Return the term of a Dirichlet's log-density for the part `x`, of the `total` concentration.

    The log-density is the sum of these terms, less ``gamma_log_pdf_at_mean(total)``.
    """
    return compute_gamma_log_pdf(x, jnp.log(concentration / total), concentration)
