"""Control flow that remains efficient under `vmap`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import get_opaque_trace_state

from jaxem.utils.hardware import share_memory
from jaxem.utils.struct import PyTree

with jax.core.eval_context():
    _UNTRANSFORMED_STATE = get_opaque_trace_state()


def is_traced(tree: PyTree) -> bool:
    """Return whether any leaf of `tree` is a tracer, and so has no concrete value."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def are_all_finite(tree: PyTree) -> Array:
    """Return whether every entry of every leaf of `tree` is finite."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def is_transformed() -> bool:
    """Return whether the caller runs inside a JAX transformation, such as `jit` or `vmap`."""
    return get_opaque_trace_state() != _UNTRANSFORMED_STATE


def is_eager(tree: PyTree) -> bool:
    """Return whether the leaves of `tree`, and any values computed from them, are concrete."""
    if not is_transformed():
        return not is_traced(tree)
    # Inside `jit`, even the result of an operation on a constant is traced.
    return not is_traced((tree, jnp.logical_not(np.False_)))


@custom_vmap
def batch_any(flags: Array) -> Array:
    """Return `jnp.any(flags)`, reduced over the batch axes of every enclosing `vmap` as well.

    The result is never batched, so a `cond` on it runs one branch and a `while_loop` on it does not
    copy its state at each step.
    """
    return jnp.any(flags)


@batch_any.def_vmap
def _batch_any_rule(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return batch_any(flags), False


def select[T](condition: Array, if_true: T, if_false: T) -> T:
    """Return the pytree `if_true` if the scalar `condition` is true, else `if_false`."""
    # XLA would otherwise compile the computation of `condition` again for each leaf.
    condition = lax.optimization_barrier(condition)
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def stack_trees[T](trees: Sequence[T]) -> T:
    """Stack the leaves of pytrees of one structure along a new leading axis."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def fallback_if[T](needed: Array, value: T, function: Callable[..., T], *operands: Any) -> T:
    """Return `function(*operands)` if `needed`, else `value`.

    Under `vmap`, `function` runs only for the batch elements where `needed` is true. It must not
    close over traced values. Reverse-mode differentiation is not supported.
    """

    @sequential_vmap
    def run_element(needed: Array, value: T, operands: tuple[Any, ...]) -> T:
        return lax.cond(needed, lambda: function(*operands), lambda: value)

    return replace_if(needed, value, lambda value: run_element(needed, value, operands))


def replace_if[T](needed: Array, value: T, function: Callable[[T], T]) -> T:
    """Return `function(value)` if `needed` is true for any batch element, else `value`.

    This uses a `while_loop` because a `cond` would copy `value`.
    """
    start = batch_any(needed), value
    return lax.while_loop(
        lambda carry: carry[0], lambda carry: (carry[0] & False, function(carry[1])), start
    )[1]


def batched_map[T](function: Callable[[Any], T], elements: PyTree, width: int) -> T:
    """Map `function` over the leading axis of `elements`, in `vmap` batches of at most `width`.

    `function` is compiled once.
    """
    count = len(jax.tree.leaves(elements)[0])
    if count == 1:
        return jax.tree.map(lambda a: a[None], function(jax.tree.map(lambda a: a[0], elements)))
    if count <= width:
        with share_memory(count):
            return jax.vmap(function)(elements)
    if width == 1:
        return lax.map(function, elements)
    batch_count = -(-count // width)
    index = np.resize(np.arange(count), (batch_count, -(-count // batch_count)))
    with share_memory(index.shape[1]):
        results = lax.map(jax.vmap(function), jax.tree.map(lambda a: a[index], elements))
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:count], results)


def repeat_until[T](
    done: Callable[[T], Any], body: Callable[[T], T], state: T, is_concrete: bool
) -> T:
    """Apply `body` to `state` until `done(state)` is true, and return the final state.

    The loop runs in Python if `is_concrete`, and is compiled otherwise. Under `vmap` it runs until
    every batch element is done, so `body` must not change finished elements. Parts of `state` that
    `body` writes but does not read may start as None.
    """
    if is_concrete:
        while not done(state):
            state = body(state)
        return state

    def fill_part(part: PyTree, shapes: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, shapes) if part is None else part

    shapes = jax.eval_shape(body, state)
    state = jax.tree.map(fill_part, state, shapes, is_leaf=lambda part: part is None)
    return lax.while_loop(lambda state: batch_any(~done(state)), body, state)


def iterate_to_convergence[T](step: Callable[[T], tuple[T, Array]], state: T, max_steps: int) -> T:
    """Apply `step` to `state` until it converges to rounding error, at most `max_steps` times.

    `step` returns the new state and the relative change. Iteration stops when the change is at most
    4 eps, or is at most √eps and no longer decreasing.
    """
    dtype = jax.tree.leaves(state)[0].dtype
    eps = float(jnp.finfo(dtype).eps)

    def should_continue(carry: tuple[T, Array, Array, Array]) -> Array:
        _, change, previous_change, count = carry
        return (
            (change > 4 * eps)
            & ((change < previous_change) | (change > eps**0.5))
            & (count < max_steps)
        )

    def advance(carry: tuple[T, Array, Array, Array]) -> tuple[T, Array, Array, Array]:
        return *step(carry[0]), carry[1], carry[3] + 1

    infinity = jnp.array(jnp.inf, dtype)
    return lax.while_loop(should_continue, advance, (state, infinity, infinity, jnp.int32(0)))[0]


def apply_if[T](condition: Array, function: Callable[[T], T], state: T) -> T:
    """Return `function(state)` if `condition`, else `state`.

    If `condition` is concrete and false, `function` is neither traced nor compiled.
    """
    if not is_traced(condition):
        return function(state) if condition else state
    return lax.cond(
        batch_any(condition), lambda: select(condition, function(state), state), lambda: state
    )


def sparse_jvp[T](function: Callable[..., T], primals: PyTree, tangents: PyTree) -> tuple[T, T]:
    """Return `jax.jvp` of `function`, treating `primals` with symbolic zero `tangents` as constant.

    This is for custom JVP rules, in which symbolic zeros then add no computation.
    """
    leaves, structure = jax.tree.flatten(primals)
    nonzero_tangents = dict(enumerate(jax.tree.leaves(tangents)))
    nonzero_tangents = {
        i: leaf for i, leaf in nonzero_tangents.items() if not isinstance(leaf, SymbolicZero)
    }

    def apply_to_varying_leaves(varying_leaves: dict[int, Array]) -> T:
        return function(
            *jax.tree.unflatten(structure, [varying_leaves.get(i, a) for i, a in enumerate(leaves)])
        )

    return jax.jvp(
        apply_to_varying_leaves, ({i: leaves[i] for i in nonzero_tangents},), (nonzero_tangents,)
    )


def differentiate_as[T](
    function: Callable[..., T], equivalent: Callable[..., T]
) -> Callable[..., T]:
    """Return `function` with the derivatives of `equivalent`, which computes the same values."""
    wrapped = jax.custom_jvp(function)

    def compute_jvp(primals: PyTree, tangents: PyTree) -> tuple[T, T]:
        return wrapped(*primals), sparse_jvp(equivalent, primals, tangents)[1]

    wrapped.defjvp(compute_jvp, symbolic_zeros=True)
    return wrapped


def dispatch_kernels[T](
    fast: Callable[..., tuple[T, Array]],
    exact: Callable[..., T],
    precheck_ok: Array | None,
    *operands: Any,
) -> tuple[T, Array]:
    """Return the result of `fast` if it is accurate, else that of `exact`, and whether `exact` ran.

    Reverse-mode differentiation needs a custom rule, such as that of `run_with_fallback`.

    Args:
        fast: Returns a result and a flag that is true if the result is accurate.
        exact: Returns the result. It must not close over traced values.
        precheck_ok: An a priori accuracy check, which skips `fast` if false. None for no check.
        *operands: The arguments of `fast` and `exact`.
    """
    if precheck_ok is None:
        result, is_accurate = fast(*operands)
    else:
        attempt = jax.jit(lambda: fast(*operands))
        skipped = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt))
        result, is_accurate = lax.cond(batch_any(precheck_ok), attempt, lambda: skipped)
        is_accurate &= precheck_ok
    needs_fallback = ~is_accurate
    return fallback_if(needs_fallback, result, exact, *operands), needs_fallback


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def run_with_fallback[T](
    fast: Callable[..., tuple[T, Array]],
    exact: Callable[..., T],
    precheck_ok: Array | None,
    *operands: Any,
) -> T:
    """Return the result of `dispatch_kernels`, with the derivatives of `exact`.

    Neither function may close over traced values.
    """
    return dispatch_kernels(fast, exact, precheck_ok, *operands)[0]


@partial(run_with_fallback.defjvp, symbolic_zeros=True)
def _with_fallback_jvp(fast: Any, exact: Any, primals: PyTree, tangents: PyTree) -> Any:
    return sparse_jvp(exact, primals[1:], tangents[1:])


def stop_traced_gradients[T](tree: T) -> T:
    """Apply `stop_gradient` to the traced leaves of `tree`, leaving concrete leaves unchanged."""
    if not is_traced(tree):
        return tree
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)
