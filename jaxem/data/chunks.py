"""Passes over the data in chunks, so that working memory does not grow with the rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.arrays import expand_like
from jaxem.data.container import Data
from jaxem.data.shards import map_over_shards
from jaxem.utils.hardware import get_hardware

# Accelerators are fastest with few, large kernels. This many float32 values are 1 GiB.
_ACCELERATOR_VALUE_COUNT = 2**28


def get_chunk_size(width: int) -> int:
    """Return the number of rows per chunk when each row needs `width` values of working memory."""
    if (hardware := get_hardware()).is_accelerator:
        value_count = _ACCELERATOR_VALUE_COUNT // hardware.batch_width
        return int(np.clip(value_count // width, 256, 2**20))
    # Narrow rows are fastest while the chunk stays in one core's cache, wide ones on all cores.
    min_rows = np.clip(2**22 // width, 16, 256)
    return int(np.clip(2**20 // width, min_rows, 2048 if width < 32 else 4096))


def materialize(values: Array) -> Array:
    """Materialise `values` on an accelerator, where XLA would recompute them for each use."""
    return lax.optimization_barrier(values) if get_hardware().is_accelerator else values


def sum_over_rows[T](function: Callable[..., T], data: Data, size: int, *aligned: Any) -> T:
    """Return the sum of `function(chunk, *aligned_chunks)` over chunks of about `size` rows.

    Every chunk has weights, which `function` must apply: the last chunk overlaps the previous one,
    with weight 0 on the repeated rows, because padding would copy `data`.
    """
    if data.spread is not None:
        return map_over_shards(
            lambda shard, *aligned_shards: sum_over_rows(function, shard, size, *aligned_shards),
            data,
            *aligned,
        )
    count, size = _plan_chunks(data, size)

    def term(index: Array | int) -> T:
        start = jnp.minimum(index * size, data.n_rows - size)
        chunk, aligned_chunks = _slice_rows((data, aligned), start, size)
        is_new = start + jnp.arange(size) >= index * size
        weights = jnp.where(is_new, chunk.row_weights, 0)
        return function(
            mask_padding_rows(chunk).replace_unchecked(weights=weights), *aligned_chunks
        )

    if count == 1:
        return function(mask_padding_rows(data), *aligned)
    return sum_terms(term, count)


def sum_terms[T](term: Callable[[Any], T], count: int) -> T:
    """Return the sum of `term(index)` for `index` in `range(count)`."""
    if count == 1:
        return term(0)

    def add(carry: tuple[T, T], index: Array) -> tuple[tuple[T, T], None]:
        # Kahan summation: a naive float32 sum over many rows has an error of several nats.
        total, compensation = carry
        increment = jax.tree.map(
            jnp.subtract, jax.checkpoint(term, prevent_cse=False)(index), compensation
        )
        new_total = jax.tree.map(jnp.add, total, increment)
        return (new_total, jax.tree.map(compute_rounding_error, new_total, total, increment)), None

    def compute_rounding_error(new_total: Array, old_total: Array, increment: Array) -> Array:
        if count <= 100 and new_total.size >= 4096:  # Few large terms: not worth compensating.
            return jnp.zeros((), new_total.dtype)
        return lax.stop_gradient(
            jnp.where(jnp.isfinite(new_total), (new_total - old_total) - increment, 0)
        )

    # Tracing `term` for its shapes alone would double the tracing time; jit caches it.
    term = jax.jit(term)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, jnp.int32(0)))
    compensation = jax.tree.map(compute_rounding_error, zeros, zeros, zeros)
    return lax.scan(add, (zeros, compensation), jnp.arange(count, dtype=jnp.int32))[0][0]


def map_over_rows[T](function: Callable[..., T], data: Data, size: int, *aligned: Any) -> T:
    """Concatenate `function(chunk, *aligned_chunks)` over chunks of about `size` rows of `data`.

    The leading axis of each output leaf must index the rows of the chunk.
    """
    if data.spread is not None:
        return map_over_shards(
            lambda shard, *aligned_shards: map_over_rows(function, shard, size, *aligned_shards),
            data,
            *aligned,
            rowwise=True,
        )
    count, size = _plan_chunks(data, size)

    def part(start: Array) -> T:
        chunk, aligned_chunks = _slice_rows((data, aligned), start, size)
        return function(mask_padding_rows(chunk), *aligned_chunks)

    if count == 1:
        return function(mask_padding_rows(data), *aligned)
    starts = np.minimum(np.arange(count) * size, data.n_rows - size).astype(np.int32)
    part = jax.jit(jax.checkpoint(part, prevent_cse=False))

    def write(output: T, start: Any) -> tuple[T, None]:
        update_slice = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(update_slice, output, part(start)), None

    def allocate_output(leaf: Array) -> Array:
        return jnp.zeros((data.n_rows, *leaf.shape[1:]), leaf.dtype)

    return lax.scan(write, jax.tree.map(allocate_output, jax.eval_shape(part, starts[0])), starts)[
        0
    ]


def _plan_chunks(data: Data, size: int) -> tuple[int, int]:
    """Return the chunk count and size, aligned to the vector width and `data.missingness.run`."""
    n, alignment = data.n_rows, 16 if data.missingness is None else max(data.missingness.run, 16)
    count = -(-n // size)
    size = min(n, -(-n // (alignment * count)) * alignment)
    return -(-n // size), size


def _slice_rows[T](tree: T, start: Array, size: int) -> T:
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), tree)


def mask_padding_rows(data: Data) -> Data:
    """In rows of weight 0, set values above `finfo.max ** 0.25` to 0, so `0 * inf` cannot give NaN.

    NaN in those rows is also set to 0, except in `x` if `data.missingness` is set. The result
    always has weights.
    """
    if data.weights is None or data.validity is not None:
        return data.replace_unchecked(weights=data.row_weights)

    def mask_leaf(leaf: Array) -> Array:
        is_safe = jnp.abs(leaf) < float(jnp.finfo(leaf.dtype).max) ** 0.25
        if leaf is data.x and data.missingness is not None:
            is_safe |= jnp.isnan(leaf)
        return jnp.where(is_safe | expand_like(data.weights != 0, leaf), leaf, 0)

    return jax.tree.map(lambda leaf: mask_leaf(leaf) if leaf.ndim > 1 else leaf, data)
