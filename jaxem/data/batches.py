"""Concatenating, slicing and padding preprocessed data on the host."""

from typing import Any

import jax
import numpy as np

from jaxem.data.container import OPTIONAL_FIELDS, Data, MissingSpec
from jaxem.utils.control import is_traced


def to_host(data: Data) -> Data:
    """Return `data` as NumPy arrays, with weights of 1 if it has none."""
    host = jax.device_get(data)
    weights = np.ones(data.n_rows, data.x.dtype) if data.weights is None else host.weights
    return host.replace_unchecked(weights=weights).copy_headers_from(data)


def describe_layout(data: Data) -> str:
    """Describe the fields, widths and headers of `data`, which all batches must share."""
    names = [name for name in ("x", *OPTIONAL_FIELDS) if getattr(data, name) is not None]
    shapes = [getattr(data, name).shape[1:] for name in names]
    parts = [
        f"{shape[0]} columns of {name}" if shape else name
        for name, shape in zip(names, shapes, strict=True)
    ]
    return ", ".join(parts) + "".join(f" {list(header)}" for header in data.headers.values())


def merge_missing_specs(*specs: MissingSpec | None) -> MissingSpec | None:
    """Return the `MissingSpec` in `specs` with the largest `max_missing_count`, if there is one."""
    return max(
        filter(None, specs), key=lambda missingness: missingness.max_missing_count, default=None
    )


def concatenate(parts: list[Data]) -> Data:
    """Concatenate the rows of `parts`, which must be on the host and have equal `missingness`."""
    without_steps = [part.replace_unchecked(steps=None) for part in parts]
    data = jax.tree.map(lambda *leaves: np.concatenate(leaves), *without_steps)
    data = data.copy_headers_from(parts[0])
    if parts[0].steps is None:
        return data
    steps = [part.sequence_steps for part in parts]
    offsets = np.cumsum([0] + [part_steps.count for part_steps in steps], dtype=np.int32)
    joined = steps[0].replace(
        position=np.concatenate([part_steps.position for part_steps in steps]),
        sequence_index=np.concatenate(
            [part_steps.sequence_index + offsets[i] for i, part_steps in enumerate(steps)]
        ),
        count=int(offsets[-1]),
        max_length=max(part_steps.max_length for part_steps in steps),
        lags=jax.tree.map(
            lambda *lags: np.concatenate(lags), *(part_steps.lags for part_steps in steps)
        ),
    )
    return data.replace_unchecked(steps=joined)


def take_single_rows(data: Data, index: Any) -> Data:
    """Return the rows of `data` at `index`; each time step becomes a sequence of length 1."""
    data = data.take(index)
    if (steps := data.steps) is None:
        return data
    row_indices = np.arange(data.n_rows, dtype=np.int32)
    return data.replace_unchecked(
        steps=steps.replace(
            position=0 * row_indices,
            sequence_index=row_indices,
            count=len(row_indices),
            max_length=1,
        )
    )


def pad_rows(data: Data, start: int, stop: int, size: int, longest: int | None = None) -> Data:
    """Return rows `start:stop` of `data`, padded to `size` with rows of weight 0.

    `data` must have weights, and the range must not split a sequence. Sequences must have equal
    length unless `longest`, an upper bound on their length, is passed.
    """
    xp: Any = jax.numpy if is_traced(data) else np
    used = np.arange(size) < stop - start
    data = data.take(np.minimum(start + np.arange(size), max(stop - 1, 0)))
    data = data.replace_unchecked(weights=xp.where(used, data.weights, 0))
    if (steps := data.steps) is None:
        return data
    steps = steps.replace(
        position=xp.where(used, steps.position, -1),
        sequence_index=steps.sequence_index - steps.sequence_index[0],
        # Any upper bound is valid, but `count * longest == size` implies equal lengths.
        count=size if longest else size // steps.max_length,
        max_length=longest or steps.max_length,
        weighted=True,
    )
    return data.replace_unchecked(steps=steps)


def remove_padding(data: Data) -> Data:
    """Return `data`, which must be on the host, without the rows that `pad_rows` added."""
    if data.steps is None:
        return data.take(data.weights > 0)
    data = data.take(data.steps.position >= 0)
    _, sequence_index, lengths = np.unique(
        data.sequence_steps.sequence_index, return_inverse=True, return_counts=True
    )
    shape = {"count": len(lengths), "max_length": int(lengths.max())}
    return data.replace_unchecked(
        steps=data.sequence_steps.replace(sequence_index=sequence_index.astype(np.int32), **shape)
    )


def round_up_to_power_of_two(count: int) -> int:
    """Round `count` up to a power of two, so that similar sizes share a compiled program."""
    return 2 ** (count - 1).bit_length()
