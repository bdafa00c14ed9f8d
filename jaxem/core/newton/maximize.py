"""An exact numerical M-step: Newton steps to convergence, with an implicit derivative."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.newton.objective import BlockQ, FreeCoordinates
from jaxem.core.newton.step import NewtonState, propose_step
from jaxem.core.params import Fixed, get_free_leaves, restore_fixed
from jaxem.numerics.stationary_point import differentiate_stationary_point
from jaxem.utils.control import batch_any, select
from jaxem.utils.struct import PyTree

_MAX_STEPS = 200


class _Iterate(NamedTuple):
    """The loop state. `value` and `gradient` are at `params`, and `candidate` is evaluated next.

    Attributes:
        step: The vector from `params` to `candidate`.
        stall_count: The number of consecutive small steps that did not shrink.
    """

    params: PyTree
    value: Array
    gradient: Array
    candidate: PyTree
    step: Array
    newton: NewtonState
    stall_count: Array
    is_done: Array


def maximize_block(q: BlockQ, params: PyTree, fixed: Fixed, tolerance: float = 0.0) -> PyTree:
    """Return the parameters that maximise `q` plus its log prior; NaN if there is no maximum.

    The objective at the result is never below that at `params`, up to rounding.

    Args:
        q: The block's objective. A block of zero weight keeps its parameters.
        params: The start, which also gives the values of the `fixed` leaves.
        fixed: The names of the leaves that must keep their values.
        tolerance: The gain for each row at which to stop. With 0, rounding error ends the steps.
    """
    if not get_free_leaves(params, fixed):
        return params
    best = _iterate(*lax.stop_gradient((q, params)), fixed, tolerance)
    origin = restore_fixed(best, params, fixed)
    coordinates = FreeCoordinates(q.geometry, origin, fixed)
    evaluate = partial(_evaluate, fixed)
    vector = differentiate_stationary_point(evaluate, coordinates.zero, (q, origin))
    return coordinates.to_params(vector)


def _evaluate(fixed: Fixed, vector: Array, inputs: tuple[BlockQ, PyTree]) -> Array:
    """Return Q plus the log prior at the coordinates `vector`; `inputs` holds Q and the origin."""
    q, origin = inputs
    params = FreeCoordinates(q.geometry, origin, fixed).to_params(vector)
    return jnp.asarray(q.evaluate(params) + q.log_prior(params), vector.dtype)


@partial(jax.jit, static_argnums=(2, 3))
def _iterate(q: BlockQ, start: PyTree, fixed: Fixed, tolerance: float) -> PyTree:
    start_coordinates = FreeCoordinates(q.geometry, start, fixed)
    zero, weight = start_coordinates.zero, q.total_weight
    eps = float(jnp.finfo(zero).eps)
    min_gain = max(tolerance, 1e-20, eps**1.5) * weight
    # Below this gain, the rounding error of the objective may exceed the gain itself.
    max_small_gain = 1e4 * eps * weight

    def advance(carry: tuple[Array, _Iterate]) -> tuple[Array, _Iterate]:
        count, old = carry
        value, gradient = jax.value_and_grad(_evaluate, 1)(fixed, zero, (q, old.candidate))
        old_gain = jnp.sum(old.gradient * old.step)
        is_small = old_gain < max_small_gain
        has_improved = value >= old.value - 16 * eps * jnp.abs(old.value)
        has_improved |= is_small & (old_gain + jnp.sum(gradient * old.step) > 0)
        is_accepted = has_improved & jnp.isfinite(value + gradient.sum())
        is_accepted |= count == 0
        params, value, gradient = select(
            is_accepted, (old.candidate, value, gradient), (old.params, old.value, old.gradient)
        )
        newton, step = propose_step(
            q,
            FreeCoordinates(q.geometry, params, fixed),
            gradient,
            old.newton.adapt_damping(~is_accepted),
            may_refresh=~old.is_done,
        )
        gain = jnp.sum(gradient * step.vector)
        is_slow = is_accepted & is_small & (count > 0) & (gain > old_gain / 2)
        stall_count = jnp.where(is_slow, old.stall_count + 1, 0)
        newton = newton.enlarge_sample(stall_count == 1)
        # A step needs no evaluation if, at the present rate, it leaves a negligible gain.
        next_gain = gain * jnp.where(is_accepted & (gain < old_gain), gain / old_gain, 1)
        is_last = (next_gain <= min_gain) & (gain < max_small_gain)
        params = select(is_last, step.params, params)
        has_converged = ~step.is_overdamped & (is_last | (gain <= min_gain) | (stall_count > 2))
        has_failed = ~jnp.isfinite(gain + sum(a.sum() for a in jax.tree.leaves(step.params)))
        params = jax.tree.map(lambda leaf: jnp.where(has_failed, jnp.nan, leaf), params)
        is_done = has_converged | has_failed
        new = _Iterate(
            params, value, gradient, step.params, step.vector, newton, stall_count, is_done
        )
        return count + 1, select(old.is_done, old, new)

    def should_continue(carry: tuple[Array, _Iterate]) -> Array:
        return batch_any(~carry[1].is_done) & (carry[0] < _MAX_STEPS)

    newton = NewtonState.create(start_coordinates)
    first = _Iterate(start, zero.sum(), zero, start, zero, newton, jnp.int32(0), weight == 0)
    return lax.while_loop(should_continue, advance, (jnp.int32(0), first))[1].params
