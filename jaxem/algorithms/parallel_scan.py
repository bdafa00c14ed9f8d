"""Recursions over sequences, computed in parallel in time by an associative scan.

Each row is a map from the previous state to its own. Composing each row's map with that of an
earlier row doubles the number of steps that the map covers (Hillis and Steele 1986). A map is
constant once it covers the start of its sequence, or once the recursion has forgotten its input to
within rounding error. So the scan takes at most log₂(steps) rounds, and typically six or seven.

Derivatives come from the recursion's step, by the implicit function theorem, so the maps need none.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.chunks import get_chunk_size
from jaxem.data.segments import Steps
from jaxem.numerics.linalg import matmul
from jaxem.utils.control import batch_any, sparse_jvp
from jaxem.utils.hardware import get_hardware
from jaxem.utils.struct import PyTree

# On shorter sequences, a sequential scan launches fewer kernels.
_MIN_LENGTH = 32

# The limit on sequences × (state size)³. Above it, the additional arithmetic of the compositions
# takes longer than the kernel launches of a sequential scan.
_MAX_WORK = 2**17


class StateMap(Protocol):
    """A function from one state to another, as a pytree of arrays."""

    def compose(self, earlier: Self) -> Self:
        """Return the map that applies `earlier` and then this map."""

    def are_all_constant(self) -> Array:
        """Return whether every map of a batch ignores its input, to within rounding error."""

    @property
    def value(self) -> Array:
        """The output of each map of a batch of constant maps."""


class Recursion(Protocol):
    """A recursion whose state is one array. It is a pytree that holds every traced constant."""

    def step(self, state: Array, row: Any) -> tuple[Array, Any]:
        """Return the next state and an output. Where a sequence starts, `state` is ignored."""

    def build_map(self, row: Any) -> Any:
        """Return the `StateMap` that equals the state update of `step` at `row`."""


class AffineMap(NamedTuple):
    """The map x ↦ `matrix` x + `value`."""

    matrix: Array
    value: Array

    def compose(self, earlier: Self) -> AffineMap:
        offset = jnp.sum(self.matrix * earlier.value[None], axis=1)
        return AffineMap(matmul(self.matrix, earlier.matrix), self.value + offset)

    def are_all_constant(self) -> Array:
        magnitudes = jnp.abs(self.value)
        return is_input_negligible(self.matrix, magnitudes, jnp.finfo(magnitudes).eps)


def is_input_negligible(matrices: Array, scales: Array, tolerance: Any) -> Array:
    """Return whether linear maps shrink the largest of `scales` below `tolerance` times their own.

    Args:
        matrices: The linear part of the map of each row, shape ``(rows, k, k)``.
        scales: The size of each coordinate of the state in each row, shape ``(rows, k)``.
        tolerance: The largest relative contribution of the input to ignore.
    """
    contributions = jnp.sum(jnp.abs(matrices) * scales.max(axis=0)[None, None], axis=2)
    return jnp.all(contributions <= tolerance * scales)


def should_scan_in_parallel(steps: Steps, state_size: int) -> bool:
    """Return whether an associative scan is faster than a sequential one over `steps`."""
    sequence_count = len(steps.position) // steps.max_length
    return (
        get_hardware().is_accelerator
        and steps.max_length >= _MIN_LENGTH
        and sequence_count * state_size**3 <= _MAX_WORK
    )


def run_recursion(
    recursion: Recursion,
    start: Array,
    rows: PyTree,
    steps: Steps,
    state_size: int,
    reverse: bool = False,
) -> PyTree:
    """Return the outputs of `recursion` over `rows`, by a sequential or an associative scan.

    Args:
        recursion: The recursion.
        start: Any valid state.
        rows: The inputs, with a leading axis over the steps.
        steps: The sequence index of `rows`.
        state_size: The number of labels, or the dimension of a continuous state.
        reverse: Whether to run from the end of each sequence.
    """
    if not should_scan_in_parallel(steps, state_size):
        return steps.scan(recursion.step, start, rows, reverse)
    states = compute_states(recursion, rows, ~steps.linked if reverse else steps.first, reverse)
    return jax.vmap(recursion.step)(_shift(states, 1, reverse), rows)[1]


def _shift(rows: PyTree, distance: Array | int, reverse: bool) -> PyTree:
    """Return, for each of `rows`, the row that is `distance` steps earlier in the recursion."""
    count = len(jax.tree.leaves(rows)[0])
    index = (jnp.arange(count) + (distance if reverse else -distance)) % count
    return _take_rows(rows, index)


def _take_rows(rows: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda a: jnp.asarray(a).at[index].get(mode="promise_in_bounds"), rows)


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def compute_states(
    recursion: Recursion, rows: PyTree, is_start: Array, reverse: bool = False
) -> Array:
    """Return the state after each of `rows`, where the recursion restarts at each `is_start`."""
    return _evaluate_maps(recursion.build_map, rows, is_start, reverse)


@partial(compute_states.defjvp, symbolic_zeros=True)
def _compute_states_jvp(reverse: bool, primals: PyTree, tangents: PyTree) -> tuple[Array, Any]:
    """Solve δs_t = J_t δs_t−1 + b_t, for the step's Jacobian J and its tangent b at fixed s_t−1."""
    recursion, rows, is_start = primals
    states = compute_states(recursion, rows, is_start, reverse)
    if not jnp.issubdtype(states.dtype, jnp.floating):
        return states, jax.custom_derivatives.zero_from_primal(states, symbolic_zeros=True)
    previous, size = _shift(states, 1, reverse), states[0].size

    def update_states(previous: Array, recursion: Recursion, rows: PyTree) -> Array:
        return jax.vmap(recursion.step)(previous, rows)[0]

    def compute_residual(tangent: Array) -> Array:
        update = partial(update_states, recursion=recursion, rows=rows)
        return tangent - jax.jvp(update, (previous,), (_shift(tangent, 1, reverse),))[1]

    def build_affine_map(inputs: tuple[Any, ...], is_transposed: bool) -> AffineMap:
        state, row, offset = inputs
        jacobian = jax.jacfwd(lambda s: recursion.step(s, row)[0])(state).reshape(size, size)
        return AffineMap(jacobian.T if is_transposed else jacobian, offset.ravel())

    def solve(_: Any, offsets: Array, is_transposed: bool) -> Array:
        # The transposed recursion runs in the other direction, with the Jacobian of the next step.
        inputs = previous, rows, is_start
        *step_inputs, starts = _shift(inputs, -1, reverse) if is_transposed else inputs
        build_map = partial(build_affine_map, is_transposed=is_transposed)
        solution = _evaluate_maps(
            build_map, (*step_inputs, offsets), starts, reverse != is_transposed
        )
        return solution.reshape(offsets.shape)

    offsets = sparse_jvp(partial(update_states, previous), primals[:2], tangents[:2])[1]
    solvers = partial(solve, is_transposed=False), partial(solve, is_transposed=True)
    return states, lax.custom_linear_solve(compute_residual, offsets, *solvers)


def _evaluate_maps(
    build_map: Callable[[Any], Any], rows: PyTree, is_start: Array, reverse: bool
) -> Array:
    """Return the state after each of `rows`, holding the maps of one chunk of rows at a time."""
    row_count = len(is_start)
    shapes = jax.eval_shape(build_map, jax.tree.map(lambda leaf: leaf[0], rows))
    size = get_chunk_size(16 * sum(leaf.size for leaf in jax.tree.leaves(shapes)))
    if row_count <= size:
        return _compose_prefixes(jax.vmap(build_map)(rows), is_start, reverse).value

    def run_chunk(carried: Any, index: Array) -> tuple[Any, Array]:
        # The first map is that of the previous chunk's last row, which is constant.
        maps = jax.vmap(build_map)(_take_rows(rows, index))
        maps = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), carried, maps)
        maps = _compose_prefixes(maps, jnp.append(True, _take_rows(is_start, index)), reverse=False)
        return jax.tree.map(lambda leaf: leaf[-1], maps), maps.value[1:]

    chunk_count = -(-row_count // size)
    order = jnp.arange(chunk_count * -(-row_count // chunk_count)) % row_count
    indices = (row_count - 1 - order if reverse else order).reshape(chunk_count, -1)
    states = lax.scan(run_chunk, jax.tree.map(jnp.zeros_like, shapes), indices)[1]
    states = lax.collapse(states, 0, 2)[:row_count]
    return states[::-1] if reverse else states


def _compose_prefixes[M: StateMap](maps: M, is_start: Array, reverse: bool) -> M:
    """Return each of `maps` composed with earlier ones until it is constant."""

    def double_span(carry: tuple[M, Array, Array]) -> tuple[M, Array, Array]:
        maps, is_complete, span = carry
        earlier, is_earlier_complete = _shift((maps, is_complete), span, reverse)

        def extend_map(current: M, earlier: M, is_complete: Array) -> M:
            return jax.tree.map(partial(jnp.where, is_complete), current, current.compose(earlier))

        maps = jax.vmap(extend_map)(maps, earlier, is_complete)
        return maps, is_complete | is_earlier_complete, 2 * span

    def should_continue(carry: tuple[M, Array, Array]) -> Array:
        maps, is_complete, _ = carry
        return batch_any(~(maps.are_all_constant() | is_complete.all()))

    return lax.while_loop(should_continue, double_span, (maps, is_start, jnp.int32(1)))[0]
