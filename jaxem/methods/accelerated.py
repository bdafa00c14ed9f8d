"""The base of the EM accelerators: a monotonicity safeguard and a stopping rule."""

from abc import abstractmethod

import jax.numpy as jnp
from jax import Array

from jaxem.core.model import Model
from jaxem.core.problem import Problem
from jaxem.methods.base import Method, StepInfo
from jaxem.methods.em import (
    EMStep,
    calibrate_step_scale,
    convert_to_nats,
    is_below_rounding,
    is_direction_reversed,
    take_step,
)
from jaxem.methods.ridge import bound_ridge_gain
from jaxem.utils.control import select
from jaxem.utils.struct import PyTree, Struct


class Proposal(Struct):
    """The point that an accelerator proposes to evaluate next.

    Attributes:
        params: The point to evaluate next.
        trial: Whether `params` is anything but the EM step from the last accepted point.
        probe: Whether `params` is evaluated only to obtain the EM step from it.
        gap: The latest estimate of 1 − r for the slowest rate r; infinite if there is none.
        memory: The state that is specific to the accelerator.
    """

    params: PyTree
    trial: Array
    probe: Array
    gap: Array
    memory: PyTree


class AcceleratedState(Struct):
    """The state of an accelerator between two steps.

    Attributes:
        proposal: The point to evaluate next.
        last: The EM step from the last accepted point.
        best: The highest objective of an accepted point.
        scale: Nats per squared step length, from `calibrate_step_scale`.
        gap: The stopping rule's estimate of 1 − r, for the slowest rate r.
        is_accelerated_m_step: Whether `proposal` is the model's accelerated M-step (`Model.leap`),
            which can be rejected like a trial.
    """

    proposal: Proposal
    last: EMStep
    best: Array
    scale: Array
    gap: Array
    is_accelerated_m_step: Array


class Accelerated(Method):
    """EM with trial extrapolations. An EM step replaces a trial that lowers the objective."""

    can_pad = True

    @abstractmethod
    def init_memory(self, problem: Problem, start: EMStep) -> PyTree:
        """Return the initial `Proposal.memory`.

        Args:
            problem: The problem to solve.
            start: A placeholder step whose `params` are the initial parameters.
        """

    @abstractmethod
    def propose(
        self, problem: Problem, made: Proposal, last: EMStep, step: EMStep, accepted: Array
    ) -> Proposal:
        """Return the next point to evaluate.

        Args:
            problem: The problem to solve.
            made: The proposal that has just been evaluated.
            last: The EM step from the last point that was accepted before `made`.
            step: The EM step from `made.params`.
            accepted: Whether `made.params` was accepted.
        """

    def init(self, problem: Problem, params: PyTree) -> AcceleratedState:
        last = EMStep.build_placeholder(problem, params, use_accelerated_m_step=True)
        false = jnp.array(False)
        infinity = -last.objective
        proposal = Proposal(params, false, false, infinity, self.init_memory(problem, last))
        return AcceleratedState(proposal, last, last.objective, infinity, infinity, false)

    def next_point(self, state: AcceleratedState) -> PyTree:
        return state.proposal.params

    def get_last_em_step(self, state: AcceleratedState) -> EMStep:
        return state.last

    def step(self, problem: Problem, state: AcceleratedState) -> tuple[AcceleratedState, StepInfo]:
        evaluated, last = state.proposal, state.last
        step, collapsed, is_retry = take_step(
            problem, evaluated.params, last, is_trial=evaluated.trial, use_accelerated_m_step=True
        )
        has_improved = step.objective >= state.best - problem.compute_ulp_tolerance(state.best)
        if problem.model.defines(Model.error):
            # The fixed point of an approximate E-step differs slightly from the maximiser.
            is_near_best = (
                step.objective >= state.best - problem.compute_rounding_tolerance(state.best) / 10
            )
            has_improved |= is_near_best & (step.size < last.size / 2)
        is_valid = jnp.isfinite(step.objective + step.size) & ~collapsed
        min_objective = last.objective - 4 * problem.compute_ulp_tolerance(last.objective)
        min_objective = jnp.maximum(
            min_objective, state.best - problem.compute_rounding_tolerance(state.best) / 2
        )
        is_rejected = is_retry | (
            (last.safe is not None)
            & state.is_accelerated_m_step
            & ~(is_valid & (step.objective >= min_objective))
        )
        accepted = jnp.where(
            evaluated.trial, has_improved & is_valid & ~evaluated.probe, ~is_rejected
        )
        proposal = self.propose(problem, evaluated, last, step, accepted)

        scale = jnp.where(
            evaluated.trial | is_retry,
            state.scale,
            calibrate_step_scale(problem, state.scale, last, step),
        )
        # One good extrapolation can mask the slowest rate, so `gap` grows by at most 10% a step.
        gap = jnp.fmin(jnp.fmin(1.1 * state.gap, jnp.where(proposal.gap > 0, proposal.gap, 1)), 1)
        nats, has_shrunk = convert_to_nats(step, scale), step.size < last.size
        remaining = jnp.where(has_shrunk | evaluated.trial, nats / gap, jnp.inf)
        # An accelerated M-step converges in the other directions before a flat ridge is detectable.
        remaining *= 1 if step.safe is None else 10
        # After a large gain, the step length is a poor estimate of the remaining gain.
        gain = step.objective - last.objective - 4 * problem.compute_ulp_tolerance(step.objective)
        remaining = jnp.maximum(remaining, gain / 100)
        remaining = jnp.maximum(remaining, bound_ridge_gain(problem, nats))
        is_rounding_level = is_below_rounding(problem, step, nats)
        is_reversed = ~evaluated.trial & is_direction_reversed(last, step)
        remaining = jnp.where(
            step.must_continue,
            jnp.inf,
            jnp.where(is_rounding_level & is_reversed, 0, remaining),
        )

        # Only unaccelerated EM steps can show that the remaining change is rounding error.
        needs_em_step = (
            accepted & is_rounding_level & (is_reversed | (evaluated.trial & ~has_shrunk))
        )
        last = select(accepted | is_retry, step, last)
        trial = proposal.trial & ~(needs_em_step | is_rejected)
        em_params = (
            last.params if last.safe is None else select(is_rejected, last.safe, last.params)
        )
        proposal = proposal.replace(
            params=select(trial, proposal.params, em_params),
            trial=trial,
            probe=proposal.probe & trial,
        )
        best_objective = jnp.maximum(state.best, last.objective)
        step_info = StepInfo(evaluated.params, step.objective, collapsed, remaining, accepted)
        return AcceleratedState(
            proposal, last, best_objective, scale, gap, ~(trial | is_rejected | is_rounding_level)
        ), step_info
