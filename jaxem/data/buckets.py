"""Padding of concrete data to a few sizes, so that a new row count compiles nothing.

The padding follows the last row, and repeats it with weight 0. The arrays are copied on the host,
because a device operation would itself compile for each row count.
"""

from typing import Any

import jax
import numpy as np

from jaxem.data.arrays import allocate_aligned
from jaxem.data.batches import round_up_to_power_of_two
from jaxem.data.container import OPTIONAL_FIELDS, Data, ValidRows
from jaxem.data.segments import MIN_SEGMENTS, Steps
from jaxem.data.sequences import PerStep, map_step_fields
from jaxem.utils.struct import PyTree

# Small data run for milliseconds and compile for seconds, so they get few, coarse sizes.
_SMALL_SIZES = (8, 16, 32, 64, 96, 160, 288, 512, 768, 1024)
_MAX_SMALL_VALUE_COUNT = 2**16

# Up to this size, masking the rows of weight 0 costs little, and all weights share one program.
_MAX_MASKED_VALUE_COUNT = 2**14


def get_bucket_size(count: int, width: int = 1) -> int:
    """Return the size to which `count` rows of `width` values each are padded.

    Beyond the small sizes the padding is under a quarter of `count`. That limit falls as the number
    of values grows, to 1/16 at 2¹⁶ and 1/32 at 2¹⁸.
    """
    if count <= _SMALL_SIZES[-1] and count * width <= _MAX_SMALL_VALUE_COUNT:
        return next(size for size in _SMALL_SIZES if size >= count)
    count_exponent, value_exponent = ((n - 1).bit_length() - 1 for n in (count, count * width))
    step = 2 ** max(count_exponent - min(max(value_exponent // 2 - 4, 2), 5), 0)
    return -(-count // step) * step


def pad_to_bucket(data: Data, is_reused: bool) -> Data:
    """Return the concrete `data` with weights, and with a row count that similar data share.

    Unless the result `is_reused` by several programs, it keeps NumPy arrays, which `jit` transfers
    faster than `jax.device_put` does.
    """
    size, steps = get_bucket_size(*data.x.shape), data.steps
    if steps is not None:
        size, steps = _pad_steps(steps, size)
    weights = np.zeros(size, data.x.dtype)
    weights[: data.n_rows] = 1 if data.weights is None else data.weights
    fields = {name: getattr(data, name) for name in ("x", *OPTIONAL_FIELDS)}
    fields = jax.tree.map(lambda leaf: repeat_last_row(leaf, size), fields)
    fields |= {"weights": weights, "steps": steps}
    skips_masking = data.x.size > _MAX_MASKED_VALUE_COUNT and weights[: data.n_rows].min() > 0
    return data.replace_unchecked(
        **jax.device_put(fields) if is_reused else fields,
        validity=ValidRows() if skips_masking else None,
        _unpadded_row_count=data.n_rows,
    )


def is_padded(data: Data) -> bool:
    """Return whether `data` is a result of `pad_to_bucket` that no transformation has rebuilt."""
    return "_unpadded_row_count" in vars(data)


def pad_like(data: Data, values: PyTree) -> PyTree:
    """Return `values`, whose leaves have an entry for each original row, padded as `data` is."""
    return _map_row_leaves(lambda leaf: repeat_last_row(leaf, data.n_rows), values)


def remove_bucket_padding(data: Data, values: PyTree) -> PyTree:
    """Return `values`, whose leaves have an entry for each row of `data`, without its padding."""
    row_count = vars(data)["_unpadded_row_count"]
    if row_count == data.n_rows:
        return values
    return _map_row_leaves(lambda leaf: jax.device_put(np.asarray(leaf)[:row_count]), values)


def repeat_last_row(array: Any, size: int) -> Any:
    """Return `array` with its last row repeated until it has `size` rows."""
    if len(array) == size:
        return array
    padded = allocate_aligned((size, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    padded[len(array) :] = padded[len(array) - 1]
    return padded


def _pad_steps(steps: Steps, size: int) -> tuple[int, Steps]:
    """Return the padded row count, which is at most `size`, and `steps` with that many rows."""
    row_count, count, max_length = len(steps.position), steps.count, steps.max_length
    if count >= MIN_SEGMENTS and row_count == count * max_length:
        # Whole sequences keep the layout that `Steps.scan` vectorises without a gather.
        count = size // max_length
        size = count * max_length
    else:
        # Only a vectorised scan, which needs many sequences, gains from a tight bound.
        is_short = size > MIN_SEGMENTS * max_length and count > 1
        max_length = round_up_to_power_of_two(max_length) if is_short else size
        if count > 1:
            count = get_bucket_size(count)
            count += count * max_length == size  # That equality would imply equal lengths.
    position = np.full(size, -1, np.int32)
    position[:row_count] = steps.position
    padded = jax.tree.map(lambda leaf: repeat_last_row(leaf, size), steps)
    return size, padded.replace(position=position, count=count, max_length=max_length)


def _map_row_leaves(function: Any, values: PyTree) -> PyTree:
    if isinstance(values, PerStep):
        return map_step_fields(function, values)
    return jax.tree.map(function, values)
