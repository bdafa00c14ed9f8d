"""Generalised EM: one damped Newton step on each part of Q that has no closed-form maximum.

A step needs only the gradient of Q, which adds over rows, and a curvature from a sample (Lange
1995). The next E-step gives the objective after the step. If that has decreased, the step is taken
again from the same statistics with more damping, so the accepted objectives never decrease.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.m_step import list_numerical_parts
from jaxem.core.model import Model
from jaxem.core.newton.objective import FreeCoordinates, NumericalPart
from jaxem.core.newton.step import NewtonState, NewtonStep, propose_step
from jaxem.core.params import get_free_leaves
from jaxem.core.problem import Problem
from jaxem.core.stats import compute_linear_term
from jaxem.utils.control import are_all_finite, select
from jaxem.utils.struct import PyTree, Struct

# With this much damping a Newton step is zero, so it cannot be the cause of a decrease.
_MAX_DAMPING = 1e30


class EStepResult(NamedTuple):
    """The objective and the statistics at `params`."""

    params: PyTree
    objective: Array
    stats: PyTree


class NewtonMemory(Struct):
    """The E-step from which the last Newton steps were taken, and the state of each part."""

    origin: EStepResult
    states: list[NewtonState]

    @property
    def is_unresolved(self) -> Array:
        """Whether the dtype hides a direction in which Q still varies."""
        return jnp.concatenate([state.estimate.is_unresolved for state in self.states]).any()


class NewtonUpdate(NamedTuple):
    """The Newton steps on all parts.

    Attributes:
        params: The model's parameters after the steps.
        vector: The steps, scaled so that their squared length is in nats.
        is_overdamped: Whether damping hides a large gain.
    """

    memory: NewtonMemory
    params: PyTree
    vector: Array
    is_overdamped: Array


def list_free_parts(problem: Problem, origin: EStepResult) -> list[NumericalPart]:
    """Return the model's numerical parts that have a free parameter."""
    parts = list_numerical_parts(problem.model, origin.params, origin.stats, problem.fixed)
    return [part for part in parts if get_free_leaves(part.params, part.fixed)]


def init_memory(problem: Problem, origin: EStepResult) -> NewtonMemory | None:
    """Return the memory before the first step; None if the model's M-step is in closed form."""

    def create_states(part: NumericalPart) -> NewtonState:
        geometry = part.build_q(problem.data, jnp.int32(0)).geometry
        return jax.vmap(
            lambda params: NewtonState.create(FreeCoordinates(geometry, params, part.fixed))
        )(part.params)

    states = list(map(create_states, list_free_parts(problem, origin)))
    return NewtonMemory(origin, states) if states else None


def select_origin(
    problem: Problem, memory: NewtonMemory, new: EStepResult, step_size: Array, is_trial: Array
) -> tuple[EStepResult, Array]:
    """Return the E-step from which to step next, and whether it is the old one again.

    Args:
        problem: The problem.
        memory: The memory of the last step.
        new: The E-step after that step or, if `is_trial`, after an extrapolation.
        step_size: The squared length of that step, in nats.
        is_trial: Whether the caller decides on `new` itself.
    """
    old = memory.origin
    decrease = old.objective - new.objective
    # Rounding or integration explains a small decrease, unless the step is long enough to cause it.
    is_noise = decrease < problem.compute_rounding_tolerance(old.objective) / 10
    is_noise &= problem.model.defines(Model.error) or 100 * step_size < decrease
    is_valid = (decrease <= 2 * problem.compute_ulp_tolerance(old.objective)) | is_noise
    is_valid &= are_all_finite(
        (new.objective, [part.score for part in list_free_parts(problem, new)])
    )
    damping = jnp.concatenate([state.damping for state in memory.states]).min()
    can_retry = jnp.isfinite(old.objective) & are_all_finite(new.params) & (damping < _MAX_DAMPING)
    is_retry = can_retry & ~is_valid & ~is_trial
    return select(is_retry, old, new), is_retry


def take_newton_steps(
    problem: Problem, memory: NewtonMemory, origin: EStepResult, is_retry: Array, params: PyTree
) -> NewtonUpdate:
    """Return `params`, which holds the closed-form M-step, with the Newton steps from `origin`."""
    # An extrapolation that has lowered the objective is about to be discarded.
    may_refresh = ~(origin.objective < memory.origin.objective)

    def step_part(part: NumericalPart, states: NewtonState) -> tuple[NewtonState, NewtonStep]:
        def step_block(
            index: Array, params: PyTree, score: PyTree, state: NewtonState
        ) -> tuple[NewtonState, NewtonStep]:
            q = part.build_q(problem.data, index)
            coordinates = part.build_coordinates(q, params, index)

            def compute_linearized_q(vector: Array) -> Array:
                moved = coordinates.to_params(vector)
                return compute_linear_term(score, moved, params) + q.log_prior(moved)

            gradient = jax.grad(compute_linearized_q)(coordinates.zero)
            return propose_step(
                q, coordinates, gradient, state.adapt_damping(is_retry), may_refresh
            )

        indices = jnp.arange(len(states.damping))
        return jax.vmap(step_block)(indices, part.params, part.score, states)

    parts = list_free_parts(problem, origin)
    states, steps = zip(*map(step_part, parts, memory.states, strict=True), strict=True)
    for part, step in zip(parts, steps, strict=True):
        params = part.write(params, step.params)
    return NewtonUpdate(
        NewtonMemory(origin, list(states)),
        params,
        jnp.concatenate([step.scaled.ravel() for step in steps]),
        jnp.concatenate([step.is_overdamped for step in steps]).any(),
    )
