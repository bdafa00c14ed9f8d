"""Conversion of the argument `fixed` to the names of whole leaves and masks of single entries."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxem.core.masks import (
    EntryMask,
    Equal,
    MaskedFixed,
    MatrixMask,
    Shape,
    SimplexMask,
    reduce_shared_mask,
)
from jaxem.core.parameter_space import ParameterSpace
from jaxem.core.params import Fixed, describe_shapes, get_named_leaves
from jaxem.utils.control import is_traced
from jaxem.utils.struct import PyTree

FixedNames = str | Iterable[str] | Mapping[str, Any]


def resolve_fixed(model: ParameterSpace, params: PyTree, fixed: FixedNames | None) -> Fixed:
    """Return the leaves of `params` that `fixed` names, directly or by a parent, and its masks.

    Only the shapes of `params` are used.
    """
    if isinstance(fixed, MaskedFixed):
        return fixed
    if not (entries := _list_entries(fixed)):
        return ()
    shapes, names, masks = describe_shapes(params), set(), {}
    for prefix, value in entries:
        if not (matches := [name for name in shapes if f"{name}.".startswith(f"{prefix}.")]):
            raise ValueError(f"fixed names {prefix!r}, but the parameters are {', '.join(shapes)}.")
        constraint = value if isinstance(value, Equal) else Equal(0, value)
        for name in matches:
            is_fixed = _broadcast_argument(constraint.fixed, name, shapes[name], "b")
            labels = _broadcast_argument(constraint.labels, name, shapes[name], "iu")
            if is_fixed.all():
                names.add(name)
            elif is_fixed.any() or labels.any():
                masks[name] = is_fixed, labels
    whole, masked = tuple(sorted(names)), sorted(masks.keys() - names)
    if not masked:
        return whole
    steps = model.geometry.get_step_shapes(params)
    step_shapes = describe_shapes(steps)
    for name, is_copy in get_named_leaves(model.geometry.find_unused(steps)).items():
        if name in masked and is_copy.any():
            _check_shared_entries(name, is_copy, *masks[name])
    return MaskedFixed(whole, tuple(_build_mask(n, *masks[n], step_shapes.get(n)) for n in masked))


def _check_shared_entries(name: str, is_copy: NDArray[np.bool_], *masks: NDArray[Any]) -> None:
    """Raise unless `masks` agree in all components wherever they copy the first one's entry."""
    rows = [mask.reshape(-1, mask.shape[-1]) for mask in masks]
    if any(np.any(is_copy.reshape(mask.shape) & (mask != mask[:1])) for mask in rows):
        raise ValueError(
            f"The components share entries of {name}, so their mask must be the same for each."
        )


def _list_entries(fixed: Any) -> list[tuple[str, Any]]:
    """Return each name in `fixed` with its mask."""
    if isinstance(fixed, Mapping):
        entries = list(fixed.items())
    else:
        is_collection = isinstance(fixed, Iterable) and not isinstance(fixed, str)
        names = [] if fixed is None else fixed if is_collection else [fixed]
        entries = [(name, True) for name in names]
    if not all(isinstance(name, str) for name, _ in entries):
        raise TypeError(
            f"fixed is a {type(fixed).__name__}, but must be a name such as 'components.means', a "
            "list of names, or a dictionary from names to Boolean masks."
        )
    return entries


def _broadcast_argument(value: Any, name: str, shape: Shape, dtype_kinds: str) -> NDArray[Any]:
    """Return a mask or the labels of an `Equal`, given for the leaf `name`, in its `shape`."""
    subject = f"The {'mask' if dtype_kinds == 'b' else 'labels'} for {name}"
    if is_traced(value):
        raise TypeError(f"{subject} cannot be traced; give a NumPy array or a list.")
    array = np.asarray(value)
    if array.dtype.kind not in dtype_kinds:
        expected = "Booleans; init gives the values" if dtype_kinds == "b" else "integers"
        raise TypeError(f"{subject} has dtype {array.dtype}, but must hold {expected}.")
    try:
        return np.broadcast_to(array, shape).copy()
    except ValueError:
        raise ValueError(
            f"{subject} has shape {array.shape}, which does not broadcast to its shape {shape}."
        ) from None


def _build_mask(
    name: str, is_fixed: NDArray[np.bool_], labels: NDArray[Any], step_shape: Shape | None
) -> EntryMask:
    """Return the mask for a leaf, whose kind follows from the shape of its coordinates."""
    shape = is_fixed.shape
    if step_shape is None:
        raise NotImplementedError(f"To mask {name}, the model must have coordinates of that name.")
    if math.prod(step_shape) == is_fixed.size:
        sources = _find_sources(name, is_fixed, labels)
        is_free = ~is_fixed & (sources == np.arange(labels.size).reshape(shape))
        return EntryMask(
            name, is_fixed, is_free.reshape(step_shape), sources if labels.any() else None
        )
    if labels.any():
        raise ValueError(f"The entries of {name} constrain each other, so Equal cannot tie them.")
    rows = is_fixed.reshape(len(is_fixed), -1)
    if len(step_shape) > 1 and step_shape[0] == shape[0] and np.all(rows == rows[:, :1]):
        is_free = np.repeat(~rows[:, 0], math.prod(step_shape[1:])).reshape(step_shape)
        return EntryMask(name, is_fixed, is_free)
    if step_shape == (*shape[:-1], shape[-1] - 1):
        return SimplexMask(name, is_fixed)
    if len(shape) > 1 and step_shape == (*shape[:-2], shape[-2] - 1, shape[-1]):
        return EntryMask(name, is_fixed, ~is_fixed[..., 1:, :])  # Log odds against row 0.
    if _is_matrix(shape, step_shape):
        return MatrixMask(name, is_fixed, step_shape)
    if step_shape[0] == 1 and math.prod(step_shape) == rows.shape[1]:
        return EntryMask(name, is_fixed, reduce_shared_mask(name, ~is_fixed, step_shape))
    raise ValueError(f"The entries of {name} constrain each other, so it can only be fixed whole.")


def _is_matrix(shape: Shape, step_shape: Shape) -> bool:
    """Return whether the coordinates are a triangle of each matrix, or of one that is shared."""
    if len(shape) < 2 or (size := shape[-1]) != shape[-2]:
        return False
    is_triangle = 2 * step_shape[-1] in (size * (size + 1), size * (size - 1))
    return is_triangle and step_shape[:-1] in (shape[:-2], (1,) * (len(shape) - 2))


def _find_sources(name: str, is_fixed: NDArray[np.bool_], labels: NDArray[Any]) -> NDArray[np.intp]:
    """Return, for each entry, the flat index of the first entry that has its positive label."""
    if np.any((labels < 0) | ((labels > 0) & is_fixed)):
        raise ValueError(f"The labels for {name} must not be negative, and must be 0 where fixed.")
    _, first, inverse = np.unique(labels.ravel(), return_index=True, return_inverse=True)
    sources = np.where(labels.ravel() > 0, first[inverse], np.arange(labels.size))
    return sources.reshape(labels.shape)
