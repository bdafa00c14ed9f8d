"""A `vmap` over rows that keeps the row axis last in the mapped function's intermediate arrays.

`jax.vmap` moves the batch axis first as soon as a row meets a parameter. XLA then vectorises over
the few columns of a row instead of over the many rows, which is up to three times as slow.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxem.utils.struct import PyTree

# The primitives that broadcast their operands against each other.
_BROADCASTING_PRIMITIVES = frozenset(
    {"add", "sub", "mul", "div", "pow", "max", "min", "select_n", "and", "or"}
    | {"eq", "ne", "lt", "le", "gt", "ge"}
)


class _Value(NamedTuple):
    """An array, and whether it has an additional last axis over the rows."""

    array: Any
    has_rows: bool


def map_rows_last(function: Callable[[Any], Array], rows: PyTree) -> Array:
    """Return `jax.vmap(function, out_axes=-1)(rows)`, for a `function` that returns one array."""
    leaves = jax.tree.leaves(rows)
    row_count = len(leaves[0])
    row = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)
    inputs = [_Value(jnp.moveaxis(leaf, 0, -1), True) for leaf in leaves]
    (output,) = _evaluate(jax.make_jaxpr(function)(row), inputs, row_count)
    return _broadcast(output, jnp.shape(output.array)[: -1 if output.has_rows else None], row_count)


def _broadcast(value: _Value, shape: tuple[int, ...], row_count: int) -> Array:
    array = value.array if value.has_rows else jnp.asarray(value.array)[..., None]
    return jnp.broadcast_to(array, (*shape, row_count))


def _evaluate(closed: ClosedJaxpr, inputs: Sequence[_Value], row_count: int) -> list[_Value]:
    jaxpr = closed.jaxpr
    constants = [_Value(constant, False) for constant in closed.consts]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variable: Any) -> _Value:
        return _Value(variable.val, False) if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        outputs = _apply(equation, list(map(read, equation.invars)), row_count)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation: JaxprEqn, inputs: list[_Value], row_count: int) -> list[_Value]:
    primitive = equation.primitive

    def bind(*arrays: Array) -> list[Array]:
        outputs = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
        return outputs if primitive.multiple_results else [outputs]

    if not any(value.has_rows for value in inputs):
        return [_Value(array, False) for array in bind(*(value.array for value in inputs))]
    if primitive.name == "jit":
        return _evaluate(equation.params["jaxpr"], inputs, row_count)
    if primitive.name in _BROADCASTING_PRIMITIVES:
        output: Any = equation.outvars[0].aval
        inputs = [_Value(_broadcast(value, output.shape, row_count), True) for value in inputs]
    axes = tuple(-1 if value.has_rows else None for value in inputs)
    outputs = jax.vmap(bind, axes, -1)(*(value.array for value in inputs))
    return [_Value(array, True) for array in outputs]
