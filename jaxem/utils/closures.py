"""Closure conversion: tracers that a function captures become leaves of a pytree.

A fit can then see that it is traced, and differentiate with respect to them. Unlike
`jax.closure_convert`, this needs no example arguments, and so works when a model is constructed.
"""

import dataclasses
import functools
import numbers
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np

from jaxem.utils.control import is_transformed

# Builds a value from the list of all tracers; None if the value holds none.
_Builder = Callable[[Sequence[Any]], Any] | None


def hoist_tracers[T](value: T) -> tuple[Callable[[Sequence[Any]], T], list[Any]]:
    """Return a function that rebuilds `value` from a list of tracers, and those of `value`.

    The search covers closures, default arguments, partial functions, bound methods and pytrees.
    """
    tracers: list[Any] = []
    builder = _find_builder(value, tracers, {}) if is_transformed() else None
    return builder or (lambda _: value), tracers


def _find_builder(
    value: Any, tracers: list[Any], visited: dict[int, tuple[Any, _Builder]]
) -> _Builder:
    """Append the tracers in `value` to `tracers`. `visited` holds the objects seen, by id."""
    if isinstance(value, jax.core.Tracer):
        tracers.append(value)
        index = len(tracers) - 1
        return lambda leaves: leaves[index]
    if id(value) in visited:
        return visited[id(value)][1]
    if (decomposed := _decompose(value)) is None:
        return None
    visited[id(value)] = value, None  # This ends a cycle, as in a recursive function.
    parts, compose = decomposed
    builders = [_find_builder(part, tracers, visited) for part in parts]
    if not any(builders):
        return None
    constants = [None if builder else part for part, builder in zip(parts, builders, strict=True)]
    pairs = list(zip(builders, constants, strict=True))

    def build_value(leaves: Sequence[Any]) -> Any:
        return compose([build(leaves) if build else part for build, part in pairs])

    visited[id(value)] = value, build_value
    return build_value


def _decompose(value: Any) -> tuple[Sequence[Any], Callable[[list[Any]], Any]] | None:
    """Return the parts of `value` and a function that rebuilds it from others, or None."""
    if isinstance(value, types.FunctionType):
        return _decompose_function(value)
    if isinstance(value, types.MethodType):
        return (value.__func__, value.__self__), lambda parts: types.MethodType(*parts)
    if isinstance(value, functools.partial):
        cls = type(value)
        return (value.func, value.args, value.keywords), lambda p: cls(p[0], *p[1], **p[2])
    if type(value) is dict:  # Unlike a pytree's, its keys need not be sortable.
        keys = list(value)
        return list(value.values()), lambda parts: dict(zip(keys, parts, strict=True))
    leaves, structure = jax.tree.flatten(value, lambda node: node is not value)
    if not leaves or leaves[0] is value:
        return None
    return leaves, functools.partial(jax.tree.unflatten, structure)


def _decompose_function(function: Any) -> tuple[Sequence[Any], Callable[[list[Any]], Any]] | None:
    code, namespace = function.__code__, function.__globals__
    try:
        contents = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable of the closure has not been assigned yet.
        return None

    def compose(parts: list[Any]) -> Any:
        defaults, keyword_defaults, *contents = parts
        closure = tuple(map(types.CellType, contents))
        rebuilt = types.FunctionType(code, namespace, argdefs=defaults, closure=closure)
        rebuilt.__kwdefaults__ = keyword_defaults
        return rebuilt

    return (function.__defaults__, function.__kwdefaults__, *contents), compose


def list_constants(value: Any) -> list[str]:
    """Return the text of every constant in `value`, including those that its functions capture.

    Unlike a `repr`, the result is the same in every process.
    """
    visited: dict[int, Any] = {}

    def describe(value: Any) -> Iterator[str]:
        if isinstance(value, np.ndarray | jax.Array):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            yield np.asarray(jax.random.key_data(value) if is_key else value).tobytes().hex()
        elif isinstance(value, str | numbers.Number | np.generic):
            yield repr(value)
        elif id(value) not in visited:
            visited[id(value)] = value
            yield getattr(value, "__qualname__", type(value).__qualname__)
            for part in _list_parts(value):
                yield from describe(part)

    return list(describe(value))


def _list_parts(value: Any) -> Sequence[Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, Mapping):
        return [part for key in sorted(value, key=str) for part in (key, value[key])]
    if isinstance(value, Set):
        return sorted(value, key=str)
    return decomposed[0] if (decomposed := _decompose(value)) else ()
