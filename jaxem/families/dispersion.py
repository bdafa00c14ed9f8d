"""Limits on the dispersion of components whose variance has no unit, such as that of ln x."""

import jax.numpy as jnp
from jax import Array


def get_max_precision(like: Array) -> float:
    """Return the reciprocal of the least relative variance that the dtype of `like` resolves.

    At this precision, rounding the mean changes ln p by 1e-4 in float32, or 1e-12 in float64.
    """
    ulps = 100 if like.dtype == jnp.float32 else 1e6
    return (ulps * float(jnp.finfo(like.dtype).eps)) ** -2


def flag_narrow_components(variances: Array, sizes: Array, slope_count: int = 0) -> Array:
    """Return which components are spurious: of few rows, and far narrower than the others.

    Args:
        variances: The variances, shape ``(K, d)``.
        sizes: The number of rows in each component.
        slope_count: The number of covariates on which each mean depends.
    """
    pooled = jnp.sum(sizes[:, None] * variances, axis=0, keepdims=True) / sizes.sum()
    has_few_rows = sizes < 2 * (variances.shape[1] + slope_count + 1)
    return jnp.any(variances < 0.01 * pooled, axis=1) & has_few_rows
