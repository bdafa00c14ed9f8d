"""Converting sequences to concatenated rows, and results back to the input layout."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data import arrays
from jaxem.data.container import OPTIONAL_FIELDS, Data
from jaxem.data.inputs import INTERNAL_FILE_PREFIXES
from jaxem.data.segments import Steps, check_lengths, compute_sequence_indices
from jaxem.utils.control import is_eager, is_traced
from jaxem.utils.struct import PyTree, Struct

# Nested lists with at least this many columns, and fewer rows, probably hold sequences.
_MIN_AMBIGUOUS_WIDTH = 10


class PerStep(Struct):
    """Base class for a posterior whose fields, except those in `shared`, have an entry per step."""

    shared: ClassVar[tuple[str, ...]] = ()


class InputLayout(NamedTuple):
    """The layout in which the user passed sequences.

    Attributes:
        shape: ``(steps,)`` or ``(sequences, steps)``.
        has_sequence_axis: Whether per-sequence results keep a leading sequence axis.
        listed: The sequence lengths, if the sequences were passed as a list.
        kept: The indices of the remaining rows, if the padding of a batch was removed.
        order: The index in the input of each row, if the rows were sorted into groups.
    """

    shape: tuple[int, ...]
    has_sequence_axis: bool
    listed: tuple[int, ...] | None
    kept: Any = None
    order: Any = None


def flatten(data: Data) -> Data:
    """Return the sequences in `data` as concatenated rows, with `steps` set.

    Each row has the weight of its sequence, and padding rows have weight 0.
    """
    if data.steps is not None:
        return data
    if getattr(x := data.x, "ndim", 0) not in (1, 2, 3):
        raise ValueError(
            f"x must have shape (steps, d) or (sequences, steps, d), but has shape {np.shape(x)}."
        )
    if data.is_nested_list and x.ndim == 2 and data.lengths is None:
        _warn_of_ambiguous_lists(*x.shape)
    list_lengths = None if data.listed is None else data.listed.lengths
    is_batch = x.ndim == 3 or (list_lengths is not None and len(set(list_lengths)) == 1)
    shape, lengths, weights = x.shape[: 1 + is_batch], data.lengths, data.weights
    layout = InputLayout(
        shape, is_batch or list_lengths is not None or lengths is not None, list_lengths
    )
    if lengths is None:
        lengths = np.array(list_lengths or [shape[-1]] * (len(x) if is_batch else 1))
    lengths = lengths if is_traced(lengths) else np.asarray(lengths)
    check_lengths(shape, lengths, weights)

    position, sequence_index = compute_sequence_indices(shape, lengths)
    fields = {
        name: _flatten_field(getattr(data, name), name, shape) for name in ("x", *OPTIONAL_FIELDS)
    }
    longest = shape[-1]
    if not is_traced(lengths):
        if is_batch and 2 * lengths.sum() < len(position) and is_eager(data):
            layout = layout._replace(kept=np.flatnonzero(position >= 0))
            rows = jax.tree.map(
                lambda leaf: np.asarray(leaf)[layout.kept], (position, sequence_index, fields)
            )
            position, sequence_index, fields = rows[0], rows[1], arrays.to_device(rows[2])
        if len(position) != len(lengths) * longest:
            longest = _get_length_bound(lengths)
    steps = Steps(position, sequence_index, len(lengths), longest, weights is not None)
    if weights is not None or is_traced(lengths) or position.min() < 0:
        weights = _broadcast_to_steps(
            steps, np.ones(steps.count, x.dtype) if weights is None else weights
        )
    if is_traced(lengths):
        lengths_fit = lengths.max() <= shape[1] if is_batch else lengths.sum() <= shape[0]
        weights = jnp.where(lengths_fit & (lengths.min() >= 0), weights, jnp.nan)
    if is_batch and data.lengths is None and not is_traced(data):
        # Construction skipped this check, because the leading axis could have been a vmap axis.
        values = arrays.view_for_checks(data.source, "x").reshape(len(position), -1)
        used = None if weights is None else np.asarray(weights) > 0
        arrays.check_values(values, "x", x.dtype, used, data.headers.get("x"))
    missingness = data.missingness and data.missingness.replace(
        max_missing_count=min(data.missingness.max_missing_count, fields["x"][0].size - 1)
    )
    return data.replace_unchecked(
        **fields,
        weights=weights,
        lengths=None,
        listed=None,
        missingness=missingness,
        steps=arrays.to_device(steps),
        _form=layout,
    )


def _warn_of_ambiguous_lists(row_count: int, column_count: int) -> None:
    if column_count >= max(_MIN_AMBIGUOUS_WIDTH, row_count + 1):
        warnings.warn(
            f"x is {row_count} lists of equal length, which are taken as one sequence of "
            f"{row_count} steps and {column_count} columns. For {row_count} sequences, give "
            "[numpy.array(part) for part in x]; for one, give numpy.array(x).",
            skip_file_prefixes=INTERNAL_FILE_PREFIXES,
        )


def _flatten_field(field: Any, name: str, shape: tuple[int, ...]) -> Any:
    if field is None or len(shape) == 1:
        return field
    if field.shape[:2] == shape:
        return arrays.reshape(field, (-1, *field.shape[2:]))
    if len(field) != np.prod(shape):
        raise ValueError(
            f"{name} has shape {field.shape} but x has {shape[0]} sequences of {shape[1]} steps."
        )
    return field


def _get_length_bound(lengths: Any) -> int:
    """Return the maximum of `lengths`, rounded up to a power of two unless all are equal.

    Rounding lets similar data share a compiled program.
    """
    longest = int(lengths.max())
    return longest if longest == lengths.min() else 2 ** (longest - 1).bit_length()


def _broadcast_to_steps(steps: Steps, weights: Any) -> Array:
    xp = arrays.select_namespace((steps, weights))
    position, sequence_index, weights = map(
        xp.asarray, (steps.position, steps.sequence_index, weights)
    )
    return arrays.to_device(xp.where(position >= 0, weights[sequence_index], 0))


def get_unit_weights(data: Data) -> Array:
    """Return the weight of each independent unit of `data`: each sequence, or else each row."""
    if (steps := data.steps) is None:
        return data.row_weights
    return jnp.where(steps.ends >= 0, data.row_weights[steps.ends], 0)


def replace_unit_weights(data: Data, weights: Array) -> Data:
    """Return `data` with the given `weights`, one per independent unit as in `get_unit_weights`."""
    if inputs := vars(data).get("_inputs"):  # A refit in float64 rebuilds the data from these.
        input_weights = weights
        if data.is_grouped:
            input_weights = weights[inputs.fields["groups"]] * (inputs.fields.get("weights", 1) > 0)
        inputs = inputs._replace(fields=inputs.fields | {"weights": input_weights})
        data = data.replace_unchecked(_inputs=inputs)
    return data.replace_unchecked(
        weights=weights if data.steps is None else _broadcast_to_steps(data.steps, weights)
    )


def is_one_sequence(data: Data) -> bool:
    """Return whether `data` is one sequence, with no independent units to resample or compare."""
    if data.steps is None:
        return False
    if is_traced(data):
        return data.steps.count == 1
    used = np.s_[:] if data.weights is None else np.asarray(data.weights) > 0
    return len(np.unique(np.asarray(data.steps.sequence_index)[used])) == 1


def get_input_layout(data: Data) -> InputLayout | None:
    """Return the `InputLayout` of `data`, or None for independent rows and after `jit`."""
    return vars(data).get("_form")


def restore_input_layout(data: Data, values: PyTree, padding: float = 0) -> Any:
    """Convert `values`, an array or `PerStep` with an entry per row, to the layout of `data`.

    Removed padding rows are filled with `padding`.
    """
    if (layout := get_input_layout(data)) is None:
        return values
    if layout.order is not None:
        return _permute_rows(values, arrays.select_namespace(layout.order).argsort(layout.order))
    if layout.listed is not None:
        if not is_traced(values):
            values = map_step_fields(np.asarray, values)
        edges = np.cumsum([0, *layout.listed])
        return [
            map_step_fields(lambda a, s=s: a[s], values)
            for s in map(slice, edges[:-1], edges[1:], strict=True)
        ]

    def restore(leaf: Array) -> Array:
        if layout.kept is not None:
            xp, row_count = arrays.select_namespace(leaf), len(leaf)
            index = np.full(np.prod(layout.shape), row_count)
            index[layout.kept] = np.arange(row_count)
            padding_row = xp.full((1, *leaf.shape[1:]), padding, leaf.dtype)
            leaf = xp.concatenate([leaf, padding_row])[index]
        return arrays.reshape(leaf, (*layout.shape, *leaf.shape[1:]))

    return values if len(layout.shape) == 1 else map_step_fields(restore, values)


def as_rows(data: Data, values: Any) -> Any:
    """Convert `values` from the input layout of `data` to rows; inverts `restore_input_layout`."""
    if (layout := get_input_layout(data)) is None:
        return values
    if layout.order is not None:
        return _permute_rows(values, layout.order)
    if layout.listed is not None and isinstance(values, list | tuple):
        return map_step_fields(lambda *parts: jnp.concatenate(parts), *values)

    def select_rows(leaf: Any) -> Any:
        if len(layout.shape) == 1 or leaf.shape[:2] != layout.shape:
            return leaf
        leaf = leaf.reshape(-1, *leaf.shape[2:])
        return leaf if layout.kept is None else leaf[layout.kept]

    return map_step_fields(
        select_rows, values if isinstance(values, PerStep) else arrays.as_numbers(values, "q")
    )


def _permute_rows(values: PyTree, order: Any) -> PyTree:
    xp = arrays.select_namespace((values, order))
    return jax.tree.map(lambda leaf: jax.device_put(xp.asarray(leaf)[order]), values)


def map_step_fields(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to arrays, or to each field of `PerStep` values with an entry per step."""
    if not isinstance(first, PerStep):
        return function(first, *others)
    names = [n for n, field in vars(first).items() if n not in first.shared and field is not None]
    return first.replace(
        **{name: function(*(getattr(v, name) for v in (first, *others))) for name in names}
    )


def with_lags(data: Data, order: int) -> Data:
    """Return `data` with the `order` previous values of each step in `steps.lags`.

    The first `order` steps of each sequence become padding.
    """
    if data.sequence_steps.lags is not None:
        return data
    if data.sequence_steps.max_length <= order:
        raise ValueError(f"An autoregression of order {order} needs a sequence longer than that.")
    xp = arrays.select_namespace(data)
    position = xp.maximum(xp.asarray(data.sequence_steps.position) - order, -1)
    weights = xp.ones((), data.x.dtype) if data.weights is None else data.weights
    position, weights = arrays.to_device((position, xp.where(position >= 0, weights, 0)))
    data = data.replace_unchecked(weights=weights)
    return compute_lags(
        data.replace_unchecked(steps=data.sequence_steps.replace(position=position)), order
    )


def compute_lags(data: Data, order: int) -> Data:
    """Return `data` with `order` lags of `x` in `steps.lags`.

    A step with a missing lag can only be conditioned on, so its `x` is set to NaN.
    """
    xp = arrays.select_namespace(data)
    x = xp.asarray(data.x)
    lags = xp.hstack([xp.roll(x, lag, axis=0) for lag in range(1, order + 1)])
    lags = xp.where(xp.asarray(data.sequence_steps.position)[:, None] >= 0, lags, 0)
    if data.missingness is not None:
        x = xp.where(xp.isnan(lags).any(axis=1, keepdims=True), np.nan, x)
    x, lags = arrays.to_device((x, lags))
    return data.replace_unchecked(x=x, steps=data.sequence_steps.replace(lags=lags))
