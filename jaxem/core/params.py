"""Parameter pytrees: their dtype, the names of their leaves, and fixed leaves."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxem.core.masks import get_masks
from jaxem.utils.control import is_traced
from jaxem.utils.static_leaves import freeze_static_leaves
from jaxem.utils.struct import PyTree, Struct

# The dotted names of the fixed leaves. A `MaskedFixed` also has masks, which nesting drops.
Fixed = tuple[str, ...]


class Params(Struct):
    """A `Struct` of parameters, in which a list of numbers is one array and not many leaves."""

    nested: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a family's parameters. A list there becomes a tuple, not an array."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in self.nested:
                vars(self)[name] = tuple(value) if type(value) is list else value
            elif isinstance(value, list | tuple):
                vars(self)[name] = (jnp if is_traced(value) else np).asarray(value)


def cast(params: PyTree, dtype: DTypeLike) -> PyTree:
    """Return `params` with every leaf cast to `dtype`, after `freeze_static_leaves`."""

    def cast_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return np.asarray(leaf, dtype)
        return leaf if leaf.dtype == dtype and not leaf.weak_type else leaf.astype(dtype)

    return jax.tree.map(cast_leaf, freeze_static_leaves(params))


def get_leaf_names(tree: PyTree) -> list[str]:
    """Return the dotted name of each leaf of `tree`, such as ``components.means``."""
    paths = jax.tree.leaves_with_path(tree)
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]


def get_named_leaves(tree: PyTree) -> dict[str, Any]:
    """Return the leaves of `tree`, keyed by their dotted names."""
    return dict(zip(get_leaf_names(tree), jax.tree.leaves(tree), strict=True))


def describe_shapes(tree: PyTree) -> dict[str, tuple[int, ...]]:
    """Return the shape of each leaf of `tree`, keyed by its dotted name."""
    return {name: np.shape(leaf) for name, leaf in get_named_leaves(tree).items()}


def get_free_leaves(params: PyTree, fixed: Fixed) -> dict[str, Any]:
    """Return the leaves that are not fixed, by their dotted names."""
    return {name: leaf for name, leaf in get_named_leaves(params).items() if name not in fixed}


def get_nested_fixed(fixed: Fixed, parent: str) -> Fixed:
    """Return the names in `fixed` that lie below `parent`, relative to `parent`."""
    return tuple(name.partition(".")[2] for name in fixed if name.partition(".")[0] == parent)


def restore_fixed(params: PyTree, source: PyTree, fixed: Fixed) -> PyTree:
    """Return `params` with the leaves and entries in `fixed` taken from `source`."""
    if not fixed:
        return params
    leaves, masks = get_named_leaves(params), get_masks(fixed)
    for name, source_leaf in zip(list(leaves), jax.tree.leaves(source), strict=True):
        if name in fixed:
            leaves[name] = source_leaf
        elif name in masks:
            leaves[name] = masks[name].restore(leaves[name], source_leaf)
    return jax.tree.unflatten(jax.tree.structure(params), leaves.values())
