"""Points and weights for expectations under a standard normal."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# One draw in `_T_DRAW_INTERVAL` is from a t distribution, which keeps importance weights bounded.
_T_DRAW_INTERVAL, _T_DEGREES_OF_FREEDOM, _T_SCALE = 4, 4, 1.25


class Rule(NamedTuple):
    """A quadrature rule: E[g] ≈ Σ weights g(nodes).

    Attributes:
        nodes: The evaluation points, shape ``(m, k)``.
        weights: The weight of each node, shape ``(m,)``.
        log_density: The log-density, at each node, of the distribution of the expectation.
    """

    nodes: Any
    weights: Any
    log_density: Any


def _build_normal_rule(nodes: Any, weights: Any, dtype: Any) -> Rule:
    log_density = -np.sum(nodes**2 + math.log(2 * math.pi), axis=1) / 2
    return Rule(*(np.asarray(a, dtype) for a in (nodes, weights, log_density)))


@functools.cache
def build_hermite_rule(n_nodes: int, k: int, dtype: Any) -> Rule:
    """Return the Gauss-Hermite product rule with `n_nodes` nodes in each of `k` dimensions.

    Nodes of weight 1e-30 or less are dropped.
    """
    nodes, weights = np.polynomial.hermite_e.hermegauss(n_nodes)
    index = np.indices([n_nodes] * k).reshape(k, -1).T
    products = np.prod(weights[index] / weights.sum(), axis=1)
    kept = products > 1e-30
    return _build_normal_rule(nodes[index[kept]], products[kept], dtype)


@functools.cache
def build_antithetic_rule(n_points: int, k: int, dtype: Any) -> Rule:
    """Return a rule of `n_points` fixed random nodes in antithetic pairs, in `k` dimensions.

    The nodes are whitened, so that the rule is exact for cubic polynomials.
    """
    half = np.random.default_rng(n_points).standard_normal((n_points // 2, k))
    left, _, right = np.linalg.svd(half, full_matrices=False)
    half = left @ right * len(half) ** 0.5
    return _build_normal_rule(
        np.vstack([half, -half]), np.full(2 * len(half), 0.5 / len(half)), dtype
    )


def draw_defensive_rule(key: Array, n_draws: int, k: int, dtype: Any) -> Rule:
    """Return a rule of `n_draws` random nodes in antithetic pairs, in `k` dimensions.

    The nodes are drawn from a defensive mixture of a normal and a t distribution (Hesterberg 1995).
    """
    pair_count = n_draws // 2
    t_count, (point_key, scale_key) = pair_count // _T_DRAW_INTERVAL, jax.random.split(key)
    half = jax.random.normal(point_key, (pair_count, k), dtype)
    gamma = jax.random.exponential(scale_key, (t_count, _T_DEGREES_OF_FREEDOM // 2), dtype).mean(
        axis=1
    )
    half = half.at[:t_count].multiply(_T_SCALE * jax.lax.rsqrt(gamma + 1e-6)[:, None])
    squared_norms = jnp.sum(half**2, 1)
    t_denominator = _T_DEGREES_OF_FREEDOM * _T_SCALE**2
    t_exponent = _T_DEGREES_OF_FREEDOM + k
    t_log_normalizer = (
        math.lgamma(t_exponent / 2)
        - math.lgamma(_T_DEGREES_OF_FREEDOM / 2)
        - k * math.log(math.pi * t_denominator) / 2
    )
    log_density = jnp.logaddexp(
        math.log(1 - t_count / pair_count) - (squared_norms + k * math.log(2 * math.pi)) / 2,
        math.log(t_count / pair_count)
        + t_log_normalizer
        - t_exponent * jnp.log1p(squared_norms / t_denominator) / 2,
    )
    weights = np.full(2 * pair_count, 0.5 / pair_count, dtype)
    return Rule(jnp.vstack([half, -half]), weights, jnp.tile(log_density, 2))
