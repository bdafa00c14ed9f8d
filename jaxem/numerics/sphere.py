"""The von Mises-Fisher distribution on the unit sphere in d dimensions.

The *gap* of a point is 1 minus its cosine with the mean direction: half their squared distance.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.numerics.special import find_root

# Over 13 standard deviations of the angle on each side of its mode, these nodes are exact to 1e-13.
_NODE_COUNT, _HALF_WIDTH = 96, 13


def integrate_sphere(concentrations: Array, d: int) -> tuple[Array, Array, Array]:
    """Return ln ∫ exp(−κ gap) over the sphere, and the mean and the variance of the gap.

    A quadrature over the angle replaces Bessel functions, which overflow for large κ or d.
    """
    kappa = lax.stop_gradient(concentrations)[:, None]
    scale = (d - 2) + jnp.hypot(d - 2, 2 * kappa)
    mode = jnp.arctan2(jnp.sqrt(2 * (d - 2) * scale), 2 * kappa)
    width = _HALF_WIDTH * lax.rsqrt(kappa + d)
    low, high = jnp.maximum(mode - width, 0), jnp.minimum(mode + width, math.pi)
    nodes, weights = (
        a[None].astype(kappa.dtype) for a in np.polynomial.legendre.leggauss(_NODE_COUNT)
    )
    angles = low + (high - low) * (1 + nodes) / 2
    gaps = 2 * jnp.sin(angles / 2) ** 2
    log_measure = jnp.log(weights * (high - low) / 2) + (d - 2) * jnp.log(jnp.sin(angles))
    terms = log_measure - concentrations[:, None] * gaps
    probabilities = jax.nn.softmax(terms, axis=1)
    mean = jnp.sum(probabilities * gaps, axis=1)
    variance = jnp.sum(probabilities * (gaps - mean[:, None]) ** 2, axis=1)
    log_equator = math.log(2) + (d - 1) / 2 * math.log(math.pi) - math.lgamma((d - 1) / 2)
    return jax.nn.logsumexp(terms, axis=1) + log_equator, mean, variance


def solve_concentration(mean_gaps: Array, d: int) -> Array:
    """Return the κ with the given mean gap in (0, 1), from the start of Banerjee et al. (2005)."""
    length = 1 - mean_gaps
    start = length * (d - length**2) / (mean_gaps * (1 + length))
    return find_root(lambda k, gap: gap / integrate_sphere(k, d)[1] - 1, start, mean_gaps)


def draw_gaps(key: Array, concentrations: Array, d: int) -> Array:
    """Return a random gap for each of `concentrations`, by the rejection sampler of Wood (1994)."""
    kappa, dtype = concentrations, concentrations.dtype
    b = (d - 1) / (2 * kappa + jnp.hypot(2 * kappa, d - 1))
    best_gap = 2 * b / (1 + b)

    def propose(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, beta_key, uniform_key = jax.random.split(state[0], 3)
        z = jax.random.beta(beta_key, (d - 1) / 2, (d - 1) / 2, kappa.shape, dtype)
        gaps = 2 * b * z / (1 - z + b * z)
        ratio = (best_gap + gaps * (1 - best_gap)) / (best_gap * (2 - best_gap))
        log_acceptance = kappa * (best_gap - gaps) + (d - 1) * jnp.log(ratio)
        is_rejected = log_acceptance < jnp.log(jax.random.uniform(uniform_key, kappa.shape, dtype))
        return key, jnp.where((state[1] < 0) & ~is_rejected, gaps, state[1])

    return lax.while_loop(lambda state: jnp.any(state[1] < 0), propose, (key, -jnp.ones_like(b)))[1]
