"""Distributions over mixing weights: a Dirichlet, or Beta sticks of shape ``(K − 1, 2)``."""

import jax.numpy as jnp
from jax import Array

from jaxem.numerics.special import compute_dirichlet_expected_log
from jaxem.priors import Dirichlet, StickBreaking


def concentrations(prior: Dirichlet | StickBreaking, counts: Array) -> Array:
    """Return the posterior concentrations under `prior`, given the component sizes `counts`."""
    if isinstance(prior, Dirichlet):
        return prior.like(counts[None]).concentration[0] + counts
    tail_counts = jnp.cumsum(counts[::-1])[::-1][1:]
    return jnp.stack(
        [1 + counts[:-1], prior.like(tail_counts[None]).concentration[0] + tail_counts], axis=1
    )


def recover_counts(prior: Dirichlet | StickBreaking, alpha: Array, total: Array) -> Array:
    """Return the component sizes, summing to `total`, whose `concentrations` are `alpha`."""
    if alpha.ndim == 1:
        return jnp.maximum(alpha - concentrations(prior, jnp.zeros_like(alpha)), 0)
    increments = jnp.maximum(
        alpha - concentrations(prior, jnp.zeros(len(alpha) + 1, alpha.dtype)), 0
    )
    return jnp.append(increments[:, 0], increments[-1, 1] if len(alpha) else total)


def compute_expected_log_weights(alpha: Array) -> Array:
    """Return E[ln π] under the concentrations `alpha`."""
    return (
        compute_dirichlet_expected_log(alpha)
        if alpha.ndim == 1
        else _compute_stick_log_weights(compute_dirichlet_expected_log(alpha))
    )


def expected_weights(alpha: Array, sticks: bool) -> Array:
    """Return E[π] under the concentrations `alpha`, which may have leading axes."""
    fractions = alpha / jnp.sum(alpha, axis=-1, keepdims=True)
    return jnp.exp(_compute_stick_log_weights(jnp.log(fractions))) if sticks else fractions


def _compute_stick_log_weights(log_fractions: Array) -> Array:
    """Return ln π_k = ln v_k + Σ_{j<k} ln(1 − v_j), where the last fraction v_K is 1.

    `log_fractions` holds ln v_k and ln(1 − v_k), shape ``(..., K − 1, 2)``.
    """
    zero = jnp.zeros((*log_fractions.shape[:-2], 1), log_fractions.dtype)
    log_v, log_remainder = log_fractions[..., 0], jnp.cumsum(log_fractions[..., 1], axis=-1)
    return jnp.concatenate([log_v, zero], axis=-1) + jnp.concatenate([zero, log_remainder], axis=-1)
