"""Calls inside a user's `jax.shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxem.utils.closures import hoist_tracers
from jaxem.utils.struct import PyTree


def run_on_manual_axes[T](run: Callable[[Any], T], arguments: Any) -> T:
    """Return `run(arguments)` inside a `shard_map`, as a value that varies wherever they do.

    `check_vma` would require every loop here, and in a user's model, to declare the axes along
    which its state varies. JAX has no public way to suspend that check.
    """
    from jax._src.config import _check_vma

    rebuild, tracers = hoist_tracers(arguments)
    axes = frozenset().union(*(jax.typeof(tracer).mat.varying for tracer in tracers))
    if not (axes and _check_vma.value):
        return run(arguments)

    def mark_varying(leaf: Array) -> Array:
        return lax.pcast(leaf, tuple(sorted(axes - jax.typeof(leaf).mat.varying)), to="varying")

    def unmark(leaf: Array) -> Array:
        return jnp.where(True, leaf, leaf)  # With the check suspended, no result is marked.

    @jax.jit
    def compute(tracers: Sequence[Array]) -> T:
        return run(rebuild(tracers))

    @jax.custom_vjp
    def call_unchecked(tracers: Sequence[Array]) -> T:
        with _check_vma(False):
            result = compute(_map_values(unmark, tracers))
        return _map_values(mark_varying, result)

    def run_forward(primals: Sequence[Any]) -> tuple[T, Any]:
        with _check_vma(False):
            values = _map_values(unmark, [primal.value for primal in primals])
            varied = {i: values[i] for i, primal in enumerate(primals) if primal.perturbed}
            result, linear = jax.linearize(
                lambda varied: compute([varied.get(i, a) for i, a in enumerate(values)]), varied
            )
        # `shard_map` would store an unmarked residual only once, not once for each device.
        return _map_values(mark_varying, (result, (linear, varied)))

    def run_backward(residuals: Any, cotangents: T) -> Any:
        # A field that is not differentiable has a NaN derivative, so unused ones are left out.
        leaves = enumerate(jax.tree.leaves(cotangents))
        used = {i: leaf for i, leaf in leaves if not isinstance(leaf, SymbolicZero)}
        with _check_vma(False):
            (linear, varied), used = _map_values(unmark, (residuals, used))

            def compute_used_tangents(tangents: PyTree) -> dict[int, Array]:
                return {i: a for i, a in enumerate(jax.tree.leaves(linear(tangents))) if i in used}

            (gradients,) = jax.linear_transpose(compute_used_tangents, varied)(used)
        return (_map_values(mark_varying, [gradients.get(i) for i in range(len(tracers))]),)

    call_unchecked.defvjp(run_forward, run_backward, symbolic_zeros=True)
    return call_unchecked(_map_values(mark_varying, tracers))


def _map_values(function: Callable[[Array], Array], tree: PyTree) -> PyTree:
    """Apply `function` to the arrays in `tree`, except the empty cotangents of integers."""

    def apply(leaf: Any) -> Any:
        has_values = isinstance(leaf, Array) and leaf.dtype != jax.dtypes.float0
        return function(leaf) if has_values else leaf

    return jax.tree.map(apply, tree)
