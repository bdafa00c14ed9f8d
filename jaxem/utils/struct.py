"""Frozen dataclasses that are JAX pytrees."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self, dataclass_transform

import jax

PyTree = Any


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a static field: hashable, never traced, and part of the `jit` cache key.

    Args:
        default: The default value of the field. If omitted, the field is required.
    """
    return dataclasses.field(default=default, metadata={"static": True})


def internal(*, init: Literal[False] = False) -> Any:
    """Declare a leaf that is not a constructor argument. It is None until `replace` sets it."""
    return dataclasses.field(default=None, init=init, repr=False)


@dataclass_transform(frozen_default=True, field_specifiers=(static, internal))
class Struct:
    """Base class whose subclasses are frozen dataclasses and pytrees.

    Annotated fields are leaves unless declared with `static`.
    """

    # `schema.set_schema` fills the `_schema` slot, which `vars` and flattening exclude.
    __slots__ = ("__dict__", "__weakref__", "_schema")

    def __init_subclass__(cls) -> None:
        decorated: Any = dataclasses.dataclass(frozen=True)(cls)
        fields = dataclasses.fields(decorated)
        statics = [field.name for field in fields if field.metadata.get("static")]
        leaves = [field.name for field in fields if field.name not in statics]
        keys = [jax.tree_util.GetAttrKey(name) for name in leaves]

        def flatten(self: Struct) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(self, n) for n in leaves], tuple(getattr(self, n) for n in statics)

        def flatten_with_keys(self: Struct) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(self)
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Struct:
            # JAX unflattens with placeholder leaves, so `__post_init__` must not run.
            self = object.__new__(cls)
            vars(self).update(zip(statics + leaves, (*structure, *children), strict=True))
            return self

        # Unlike `register_dataclass`, classes with equal fields never share jit cache entries.
        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the given fields changed."""
        instance: Any = self
        internal_fields = {
            field.name: changes.pop(field.name, getattr(self, field.name))
            for field in dataclasses.fields(instance)
            if not field.init
        }
        copy = dataclasses.replace(instance, **changes)
        vars(copy).update(internal_fields)
        if hasattr(self, "_schema"):
            object.__setattr__(copy, "_schema", self._schema)
        return copy

    def __setstate__(self, state: Any) -> None:
        # The default would restore slots with `setattr`, which a frozen dataclass rejects.
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes or {})
        for name, value in slots.items():
            object.__setattr__(self, name, value)


def list_arrays(arguments: Iterable[Any]) -> list[jax.Array]:
    """Return the JAX arrays in a call's `arguments`, except in lists, which may be very long."""
    trees = [argument for argument in arguments if isinstance(argument, jax.Array | Struct | dict)]
    return [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]


def map_arrays[T](function: Callable[[jax.Array], Any], tree: T) -> T:
    """Apply `function` to the JAX arrays in `tree`, keeping the attributes that are not leaves."""

    def is_container(node: Any) -> bool:
        return isinstance(node, Struct | dict)

    def convert(node: Any) -> Any:
        if isinstance(node, jax.Array):
            return function(node)
        if not is_container(node):
            return node
        entries = node if isinstance(node, dict) else vars(node)
        converted = {name: map_arrays(function, entry) for name, entry in entries.items()}
        if all(converted[name] is entry for name, entry in entries.items()):
            return node
        node = copy.copy(node)
        (node if isinstance(node, dict) else vars(node)).update(converted)
        return node

    leaves, structure = jax.tree.flatten(tree, is_leaf=is_container)
    converted = [convert(leaf) for leaf in leaves]
    if all(new is old for new, old in zip(converted, leaves, strict=True)):
        return tree
    return jax.tree.unflatten(structure, converted)
