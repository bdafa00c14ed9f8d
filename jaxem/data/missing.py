"""Queries about missing values, computed without a mask as large as the data."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.chunks import get_chunk_size, map_over_rows, sum_over_rows
from jaxem.data.container import Data
from jaxem.utils.control import batch_any


@jax.jit
def sum_weights_by_missingness(data: Data) -> tuple[Array, Array]:
    """Return the total weights of the observed and of the missing values in each column of x."""

    def term(chunk: Data) -> tuple[Array, Array]:
        missing, weights = jnp.isnan(chunk.x), chunk.weights[:, None]
        return jnp.where(missing, 0, weights).sum(0), jnp.where(missing, weights, 0).sum(0)

    data = lax.stop_gradient(data)
    return sum_over_rows(term, data, get_chunk_size(data.x.shape[1]))


def has_missing_values(data: Data) -> Array:
    """Return whether any row of `data` with positive weight has a missing value."""
    sum_is_nan = jnp.isnan(lax.stop_gradient(data.x).sum())
    if data.weights is None:
        return sum_is_nan
    return lax.cond(
        batch_any(sum_is_nan), lambda: sum_weights_by_missingness(data)[1].any(), lambda: sum_is_nan
    )


def assume_missing_values(data: Data) -> Data:
    """Return `data` marked so that, if they may have NaN, only the missing-value path is traced."""
    if data.missingness is None:
        return data
    return data.replace_unchecked(missingness=data.missingness.replace(is_static=True))


def branch_on_missing[T](function: Callable[[Data], T], data: Data) -> T:
    """Return `function(data)`, using the missing-value path for traced `data` only if x has NaN."""
    if data.missingness is None or data.missingness.is_static:
        return function(data)
    return lax.cond(
        batch_any(has_missing_values(data)),
        lambda: function(assume_missing_values(data)),
        lambda: function(data.replace_unchecked(missingness=None)),
    )


def mask_empty_rows(data: Data) -> Data:
    """Return `data` with weight 0 on rows that have neither an observed value nor a label."""
    if data.missingness is None:
        return data

    def mask_weights(chunk: Data) -> Array:
        is_empty = jnp.isnan(chunk.x).all(axis=1)
        if chunk.labels is not None:
            is_empty &= ~(chunk.labels >= 0)
        return jnp.where(is_empty, 0, chunk.weights)

    return data.replace_unchecked(
        weights=map_over_rows(mask_weights, data, get_chunk_size(data.x.shape[1]))
    )
