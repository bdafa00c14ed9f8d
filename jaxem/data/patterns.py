"""Regrouping rows by their values, or their missingness pattern, before an eager fit."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxem.data.container import Data, MissingSpec
from jaxem.data.host_rows import read_slice

_BLOCK_SIZES = np.array([1, 8, 16, 32, 64, 128])

# The compilation cost of one additional part, in the units of `_estimate_cost`.
_PART_COST = 3e6


def split_by_pattern(data: Data, n_components: int, block_cost: float) -> tuple[Data, ...] | None:
    """Split `data` into a few parts, each made of blocks of rows with one missingness pattern.

    A part holds rows with similar numbers of missing values, and pads its blocks with rows of
    weight 0. A kernel then does one factorisation per block, of the size that the part needs.

    Args:
        data: The rows to split.
        n_components: The number of components, by which the cost is multiplied.
        block_cost: The relative cost of a row in a block. A row outside a block costs 4 plus its
            own factorisation.

    Returns:
        The parts, or None if `data` is complete or too small for splitting to save time.
    """
    n, d = data.x.shape
    if (
        data.missingness is None
        or n_components * n * _estimate_cost(data.missingness.max_missing_count, 1, d, block_cost)
        < 2 * _PART_COST
    ):
        return None
    host = jax.device_get(data)
    weights = np.ones(n, host.x.dtype) if host.weights is None else host.weights
    order, pattern_sizes, missing_counts = _sort_by_pattern(host.x, weights)
    starts, parts = np.cumsum(pattern_sizes) - pattern_sizes, []
    for min_missing, max_missing, block_size in _plan_parts(
        pattern_sizes,
        missing_counts,
        partial(_estimate_cost, d=d, block_cost=block_cost),
        n_components,
    ):
        pattern_indices = np.flatnonzero(
            (min_missing <= missing_counts) & (missing_counts <= max_missing)
        )
        padded_sizes = -(-pattern_sizes[pattern_indices] // block_size) * block_size
        padded_sizes[-1] += (
            _round_up_count(padded_sizes.sum() // block_size) * block_size - padded_sizes.sum()
        )
        pattern = np.repeat(pattern_indices, padded_sizes)
        offset = np.arange(len(pattern)) - np.repeat(
            np.cumsum(padded_sizes) - padded_sizes, padded_sizes
        )
        index = order[starts[pattern] + np.minimum(offset, pattern_sizes[pattern] - 1)]
        missingness = (
            MissingSpec(max(max_missing, 0), block_size) if max_missing or min_missing < 0 else None
        )
        part_weights = np.where(offset < pattern_sizes[pattern], weights[index], 0)
        parts.append(
            host.take(index).replace_unchecked(weights=part_weights, missingness=missingness)
        )
    return jax.device_put(tuple(parts))


def merge_duplicate_rows(data: Data) -> Data | None:
    """Return the distinct rows of `data` with their total weights.

    The result is None unless `data` has at least 4096 rows and merging at least halves their
    number.
    """
    if (n := data.n_rows) < 4096:
        return None
    leaves = jax.tree.leaves(data.replace_unchecked(weights=None))

    def build_row_keys(rows: slice) -> NDArray[Any]:
        table = np.column_stack([read_slice(leaf, rows) for leaf in leaves])
        return np.ascontiguousarray(table).view(f"V{table[0].nbytes}")[:, 0]

    # Sort all the rows only if a subsample already has many duplicates.
    pilot = build_row_keys(np.s_[:: n // 2048])
    if len(np.unique(pilot)) > 0.75 * len(pilot):
        return None
    _, first_indices, inverse = np.unique(
        build_row_keys(np.s_[:]), return_index=True, return_inverse=True
    )
    if (size := max(_round_up_count(len(first_indices)), 64)) > n // 2:
        return None
    host = jax.device_get(data)
    weights = np.bincount(inverse, host.weights, size).astype(host.x.dtype)
    return jax.device_put(
        host.take(np.resize(first_indices, size)).replace_unchecked(weights=weights)
    )


def compress_patterns(data: Data) -> Data:
    """Return a few rows with the weight, mean and scatter of each missingness pattern of `data`.

    The rows of a pattern that has more than d + 1 are replaced by the vertices of a simplex. This
    preserves the sufficient statistics of a single Gaussian.
    """
    x, d = np.asarray(data.x, np.float64), data.x.shape[1]
    weights = np.ones(len(x)) if data.weights is None else np.asarray(data.weights, np.float64)
    order, sizes, _ = _sort_by_pattern(x, weights)
    is_compressed, ends = sizes > d + 1, np.cumsum(sizes)
    uncompressed_rows = order[np.repeat(~is_compressed, sizes)]
    vertices = np.linalg.qr(np.c_[np.ones(d + 1), np.eye(d + 1, d)])[0][:, 1:] * (d + 1) ** 0.5
    output_rows, output_weights = [x[uncompressed_rows]], [weights[uncompressed_rows]]
    for end, size in zip(ends[is_compressed], sizes[is_compressed], strict=True):
        index = order[end - size : end]
        block, total_weight = x[index], weights[index].sum()
        mean = weights[index] @ block / total_weight
        centred = np.nan_to_num(block - mean) * np.sqrt(weights[index, None] / total_weight)
        output_rows.append(mean + vertices @ np.linalg.qr(centred, mode="r"))
        output_weights.append(np.full(d + 1, total_weight / (d + 1)))
    arrays = (
        np.concatenate(output_rows, dtype=data.x.dtype),
        np.concatenate(output_weights, dtype=data.x.dtype),
    )
    return data.replace_unchecked(x=jax.device_put(arrays[0]), weights=jax.device_put(arrays[1]))


def _sort_by_pattern(x: NDArray[Any], weights: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """Sort the rows of `x` with positive `weights` by missingness pattern.

    Returns:
        The sorted row indices, the row count of each pattern, and the number of missing values in
        each pattern (−1 if every value is missing).
    """
    missing = np.isnan(x)
    packed, used = np.packbits(missing, axis=1), np.flatnonzero(weights > 0)
    order = used[np.lexsort(packed[used].T)]
    starts = np.flatnonzero(np.r_[True, (packed[order[1:]] != packed[order[:-1]]).any(axis=1)])
    counts = missing[order[starts]].sum(axis=1)
    return order, np.diff(np.r_[starts, len(order)]), np.where(counts == x.shape[1], -1, counts)


def _estimate_cost(max_missing: Any, block_size: Any, d: int, block_cost: float) -> Any:
    """Return the estimated time per row and component, in units of about 0.1 ns."""
    row = d * (d + 10) + 4 * max_missing * (d + 3 * max_missing)
    factorisation = 6 * max_missing**3 + 30 * max_missing**2 + 10 * max_missing * d + 40 * d
    return row * np.where(block_size > 1, block_cost, 4) + factorisation / block_size


def _plan_parts(
    pattern_sizes: NDArray[Any],
    missing_counts: NDArray[Any],
    cost: Callable[[Any, Any], Any],
    n_components: int,
) -> list[tuple[int, int, int]]:
    """Return the minimum-cost parts, each as (minimum missing, maximum missing, block size)."""
    levels, level_index = np.unique(missing_counts, return_inverse=True)
    padded_sizes = np.stack(
        [
            np.bincount(level_index, -(-pattern_sizes // block_size) * block_size)
            for block_size in _BLOCK_SIZES
        ],
        axis=1,
    )
    ideal_cost = (
        n_components * pattern_sizes @ cost(missing_counts.clip(0), pattern_sizes.clip(max=64))
    )
    best: list[tuple[float, list[tuple[int, int, int]]]] = [(0, [])]
    for j, max_missing in enumerate(levels.tolist()):
        options = []
        for i, (prefix_cost, parts) in enumerate(best):
            costs = (
                n_components
                * padded_sizes[i : j + 1].sum(axis=0)
                * cost(max(max_missing, 0), _BLOCK_SIZES)
            )
            part = int(levels[i]), max_missing, int(_BLOCK_SIZES[costs.argmin()])
            options.append(
                (prefix_cost + costs.min() + _PART_COST + ideal_cost / 12, [*parts, part])
            )
        best.append(min(options))
    return best[-1][1]


def _round_up_count(count: int) -> int:
    """Round `count` up to four significant bits, so similar data often share a compiled program."""
    step = 2 ** max(int(count).bit_length() - 4, 0)
    return -(-count // step) * step
