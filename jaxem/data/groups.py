"""Groups of rows that share a latent variable.

A model receives the rows sorted by group, with `Data.steps` as for sequences, so that a group is
the unit wherever a sequence is. The first row of a group is its *head*, and carries the terms that
count once for the group. A row of weight 0 in a group of positive weight is padding.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.arrays import to_device
from jaxem.data.container import OPTIONAL_FIELDS, Data
from jaxem.data.segments import Steps
from jaxem.data.sequences import InputLayout
from jaxem.utils.control import is_eager


def sort_into_groups(data: Data) -> Data:
    """Return `data` with its rows sorted by `groups`, which `steps` replaces."""
    if data.groups is None or data.group_spec is None:
        return data
    xp: Any = np if is_eager(data) else jnp
    codes, rows = xp.asarray(data.groups), xp.arange(data.n_rows, dtype=np.int32)
    weights = None if data.weights is None else xp.asarray(data.weights)
    order = xp.lexsort((rows if weights is None else -weights, codes))
    codes = codes[order]
    heads = xp.searchsorted(codes, codes).astype(np.int32)
    position = rows - heads
    if weights is not None:
        weights = weights[order]
        position = xp.where((weights == 0) & (weights[heads] > 0), np.int32(-1), position)
        weights = xp.where((position < 0) | (weights == weights[heads]), weights, np.nan)
    count, max_size = data.group_spec.count, data.group_spec.max_size
    steps = Steps(position, codes, count, max_size, weights is not None, is_grouped=True)
    fields = {name: getattr(data, name) for name in ("x", *OPTIONAL_FIELDS) if name != "groups"}
    fields = jax.tree.map(lambda leaf: xp.asarray(leaf)[order], fields)
    return data.replace_unchecked(
        **to_device(fields | {"weights": weights, "steps": steps}),
        groups=None,
        group_spec=None,
        _form=InputLayout((data.n_rows,), False, None, order=order),
    )


def get_head_indices(data: Data) -> Array:
    """Return the index of the head of each row's group. The rows must be consecutive."""
    position = data.sequence_steps.position
    return jnp.arange(data.n_rows, dtype=np.int32) - jnp.maximum(position, 0)


def sum_within_groups(data: Data, values: Array) -> Array:
    """Return, for each row, the sum of `values` over its group; `values` itself without groups."""
    if not data.is_grouped:
        return values
    heads = get_head_indices(data)
    return jax.ops.segment_sum(values, heads, data.n_rows, indices_are_sorted=True)[heads]


def copy_from_heads(data: Data, values: Array) -> Array:
    """Return, for each row, the entry of `values` for the head of its group, if it has one."""
    return values[get_head_indices(data)] if data.is_grouped else values


def divide_by_group_size(data: Data, values: Array) -> Array:
    """Return each row's equal share of its group's entry in `values`, shape ``(rows,)``."""
    return values / sum_within_groups(data, jnp.ones_like(values)) if data.is_grouped else values


def weight_heads(data: Data) -> Data:
    """Return `data` in which each group's head has its weight, and its other rows have none."""
    if not data.is_grouped:
        return data
    # The head's own weight is 0 if its values are all missing and `mask_empty_rows` has masked it.
    weights, heads = data.row_weights, get_head_indices(data)
    others = jnp.zeros_like(weights).at[heads].max(jax.lax.stop_gradient(weights))
    weights = jnp.where(weights == 0, others, weights)
    return data.replace_unchecked(weights=jnp.where(data.sequence_steps.first, weights, 0))


def count_once_per_group(chunk: Data, values: Array) -> Array:
    """Return `values`, whose last axis is over the rows, with zeros except at the heads."""
    if not chunk.is_grouped:
        return values
    return jnp.where(jnp.broadcast_to(chunk.sequence_steps.first, values.shape), values, 0)
