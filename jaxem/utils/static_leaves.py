"""Leaves of parameters that are not numbers to fit, such as the activations of an Equinox network.

Each is replaced by a stand-in that behaves like it, but is a pytree without leaves.
"""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxem.utils.struct import PyTree


class _Frozen:
    """The base of the stand-ins. `value` is the original leaf."""

    value: Any

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)


@dataclasses.dataclass(frozen=True)
class _FrozenFunction(_Frozen):
    value: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)


class _FrozenString(_Frozen, str):
    value = property(str.__str__)


class _FrozenFloat(_Frozen, float):
    value = property(float)


class _FrozenInteger(_Frozen, int):
    value = property(int)


class _FrozenBoolean(_Frozen, int):
    value = property(bool)


_STAND_INS = {str: _FrozenString, bool: _FrozenBoolean, int: _FrozenInteger, float: _FrozenFloat}


def freeze_static_leaves(params: PyTree, is_in_module: bool = False) -> PyTree:
    """Return `params` with stand-ins for functions, strings and Booleans.

    Within a module, which is any callable pytree, Python numbers are settings and are frozen too.

    Raises:
        TypeError: A leaf is none of these, and no array or number.
    """

    def is_module(node: Any) -> bool:
        return not is_in_module and callable(node) and not isinstance(node, _Frozen)

    def freeze(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct):
            return leaf
        if callable(leaf):
            is_leaf = jax.tree_util.all_leaves([leaf])
            return _FrozenFunction(leaf) if is_leaf else freeze_static_leaves(leaf, True)
        if type(leaf) in _STAND_INS and (is_in_module or isinstance(leaf, str | bool)):
            return _STAND_INS[type(leaf)](leaf)
        if isinstance(leaf, numbers.Number) or hasattr(leaf, "__array__"):
            return leaf
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "params"
        raise TypeError(
            f"The parameter {name} is a {type(leaf).__name__}; a leaf must be an array or number, "
            "or else a function, string or Boolean, which is held constant."
        )

    if all(isinstance(leaf, np.ndarray | jax.Array) for leaf in jax.tree.leaves(params)):
        return params
    return jax.tree.map_with_path(freeze, params, is_leaf=is_module)


def thaw_static_leaves(tree: PyTree, keep: type) -> PyTree:
    """Return `tree` with the original leaves in place of the stand-ins, or `tree` itself if none.

    Subtrees of the type `keep` are unchanged.
    """
    leaves, structure = jax.tree.flatten(tree, lambda node: isinstance(node, (_Frozen, keep)))
    if not any(isinstance(leaf, _Frozen) for leaf in leaves):
        return tree
    return jax.tree.unflatten(structure, [a.value if isinstance(a, _Frozen) else a for a in leaves])
