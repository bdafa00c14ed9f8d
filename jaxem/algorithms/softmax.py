"""Posteriors over one latent label per row.

Arrays have shape ``(K, rows)``, the faster layout on a CPU.
"""

from functools import reduce

import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.container import Data
from jaxem.numerics.special import log


def normalize(log_joint: Array, weights: Array, unused: Array | None = None) -> tuple[Array, Array]:
    """Return each row's posterior times its weight, and ln p(x_i) = ln Σ_k p(x_i, k).

    A row of probability zero gets zeros, or NaN if the mask `unused` is given and is False there.
    """
    unroll = len(log_joint) <= 5  # An unrolled reduction fuses with adjacent operations.
    max_log = lax.stop_gradient(
        reduce(jnp.maximum, log_joint) if unroll else jnp.max(log_joint, axis=0)
    )
    max_log = jnp.where(jnp.isfinite(max_log), max_log, 0)
    joint = jnp.exp(log_joint - max_log[None])
    total = reduce(jnp.add, joint) if unroll else jnp.sum(joint, axis=0)
    # A row of weight zero contributes zero, even if it has probability zero or overflows.
    is_ignored = (weights == 0 if unused is None else unused) & ~(total > 0)
    # The total is at least 1 in any possible row; the floor keeps gradients finite in the others.
    scale = weights / (jnp.maximum(total, 0.5) if unused is None else total)
    return jnp.where(is_ignored[None], 0, joint * scale[None]), max_log + log(total)


def expectation(q: Array, values: Array) -> Array:
    """Return Σ q · values, in which non-finite `values` contribute zero where `q` is zero."""
    return jnp.sum(q * jnp.where((q == 0) & ~jnp.isfinite(values), 0, values))


def weight_posterior(q: Array, chunk: Data) -> Array:
    """Return `q`, shape ``(rows, K)``, times the row weights of `chunk`, as ``(K, rows)``.

    Rows of weight zero may hold NaN in `q`.
    """
    return jnp.where((chunk.weights[None] == 0) & jnp.isnan(q.T), 0, q.T) * chunk.weights[None]
