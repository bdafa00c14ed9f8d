"""Unaccelerated EM (Dempster, Laird and Rubin 1977), and the stopping rule of its variants."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.m_step import drop_unused_rows
from jaxem.core.masks import get_masks
from jaxem.core.problem import Problem
from jaxem.methods.base import Method, StepInfo
from jaxem.methods.newton_m_step import (
    EStepResult,
    NewtonMemory,
    init_memory,
    select_origin,
    take_newton_steps,
)
from jaxem.methods.ridge import bound_ridge_gain
from jaxem.methods.stopping import extrapolate_gain, is_leaving_boundary, measure_change
from jaxem.utils.control import select
from jaxem.utils.struct import PyTree, Struct, static


class EMStep(Struct):
    """One application of the EM map.

    Attributes:
        objective: The objective before the step.
        params: The parameters after the step.
        vector: The step, as a flat vector.
        must_continue: Whether the length of the step hides a gain, as when a parameter near zero
            has grown.
        scaled: Whether the model scaled `vector` so that its squared length is in nats.
        safe: The output of the ordinary M-step if `params` is that of the model's accelerated
            M-step (`Model.leap`), and otherwise None.
        ulp_step_norm: For an accelerated M-step in float32, the squared length of a step that
            changes each parameter by about one ulp.
        newton: The state of the numerical M-step, if the model has one.
    """

    objective: Array
    params: PyTree
    vector: Array
    must_continue: Array
    scaled: bool = static()
    safe: PyTree = None
    ulp_step_norm: Array | None = None
    newton: NewtonMemory | None = None

    @property
    def size(self) -> Array:
        """The squared length of `vector`."""
        return jnp.sum(self.vector**2)

    @classmethod
    def build_placeholder(
        cls, problem: Problem, params: PyTree, *, use_accelerated_m_step: bool = False
    ) -> EMStep:
        """Return a placeholder step to `params`, of objective −∞, shaped like `take_step`."""
        origin = jax.tree.map(jnp.zeros_like, _run_e_step.eval_shape(problem, params))
        objective = origin.objective - jnp.inf
        newton = init_memory(problem, origin._replace(params=params, objective=objective))
        arguments = problem, params, use_accelerated_m_step, newton, objective, np.False_
        step = jax.tree.map(jnp.zeros_like, _take_step.eval_shape(*arguments)[0])
        safe = None if step.safe is None else params
        return step.replace(objective=objective, params=params, safe=safe, newton=newton)


class StepOutcome(NamedTuple):
    """The result of `take_step`.

    Attributes:
        step: The step.
        collapsed: Whether the evaluated parameters have collapsed.
        is_retry: Whether the last Newton step lowered the objective, so that `step` replaces it.
    """

    step: EMStep
    collapsed: Array
    is_retry: Array | bool


def take_step(
    problem: Problem,
    params: PyTree,
    last: EMStep,
    *,
    is_trial: Array | np.bool_ = np.False_,
    use_accelerated_m_step: bool = False,
) -> StepOutcome:
    """Return the EM step from `params`.

    Args:
        problem: The problem.
        params: The parameters to evaluate.
        last: The step from the last accepted point.
        is_trial: Whether `params` is anything but the result of `last`.
        use_accelerated_m_step: Whether to use `Model.leap`, where the model has one.
    """
    outcome = _take_step(problem, params, use_accelerated_m_step, last.newton, last.size, is_trial)
    return outcome if last.newton else outcome._replace(is_retry=False)


@jax.jit
def _run_e_step(problem: Problem, params: PyTree) -> EStepResult:
    objective, stats = problem.e_step(params)
    stats = drop_unused_rows(problem.model, params, stats, problem.fixed)
    return EStepResult(params, objective, stats)


@partial(jax.jit, static_argnums=2)
def _take_step(
    problem: Problem,
    params: PyTree,
    use_accelerated_m_step: bool,
    newton: NewtonMemory | None,
    last_size: Array,
    is_trial: Array,
) -> StepOutcome:
    model, origin, is_retry = problem.model, _run_e_step(problem, params), jnp.array(False)
    if newton:
        origin, is_retry = select_origin(problem, newton, origin, last_size, is_trial)
    params, objective, stats = origin
    new_params = problem.m_step(params, stats)
    vector = model.scaled_step(params, new_params, stats)
    is_scaled, is_overdamped = vector is not None, jnp.array(False)
    if newton:
        newton, new_params, newton_vector, is_overdamped = take_newton_steps(
            problem, newton, origin, is_retry, new_params
        )
        vector = None if vector is None else jnp.concatenate([vector, newton_vector])
    if vector is None:
        vector = measure_change(model, params, new_params)
    m_step_params, squared_ulp_step = None, None
    if (
        use_accelerated_m_step
        and not get_masks(problem.fixed)
        and (accelerated := model.leap(params, new_params, stats, problem.fixed))
    ):
        m_step_params = new_params
        new_params = select(is_retry, new_params, accelerated[0]) if newton else accelerated[0]
        vector = jnp.concatenate([vector, accelerated[1]])
        if is_scaled and vector.dtype == jnp.float32:
            perturbed_params = jax.tree.map(lambda leaf: leaf * (1 + 2**-23), params)
            squared_ulp_step = jnp.sum(
                jnp.asarray(model.scaled_step(params, perturbed_params, stats)) ** 2
            )
    must_continue = is_overdamped | is_leaving_boundary(model, params, new_params)
    step = EMStep(
        objective,
        new_params,
        vector,
        must_continue,
        is_scaled,
        m_step_params,
        squared_ulp_step,
        newton,
    )
    return StepOutcome(step, model.collapsed(params, problem.fixed), is_retry)


def calibrate_step_scale(problem: Problem, scale: Array, last: EMStep, step: EMStep) -> Array:
    """Return `scale`, the nats per squared step length, updated from EM steps `last` and `step`."""
    if step.scaled:
        return jnp.ones_like(scale)
    # The gain of a step is proportional to its squared length, while it exceeds rounding error.
    gain = step.objective - last.objective
    rounding_error = 4 * problem.compute_ulp_tolerance(step.objective)
    return jnp.where(
        gain > rounding_error, gain / last.size, jnp.fmin(scale, rounding_error / last.size)
    )


def convert_to_nats(step: EMStep, scale: Array) -> Array:
    """Return the squared length of `step` in nats; `scale` is from `calibrate_step_scale`."""
    return jnp.where(step.size == 0, 0, scale * step.size)


def is_below_rounding(problem: Problem, step: EMStep, nats: Array) -> Array:
    """Return whether `step`, of squared length `nats`, is small enough to be rounding error."""
    rounding_error = float(jnp.finfo(nats.dtype).eps) * problem.data.total_weight
    if problem.covariance_error is not None:
        rounding_error += problem.covariance_error**2 * problem.data.total_weight / 1000
    # Accelerated M-steps also reverse direction when they overshoot, so their threshold is lower.
    return nats <= (
        1000 * rounding_error
        if step.ulp_step_norm is None
        else rounding_error + 32 * step.ulp_step_norm
    )


def is_direction_reversed(last: EMStep, step: EMStep) -> Array:
    """Return whether `step` points against the previous step `last`, or repeats it exactly.

    Near a maximum, EM steps keep their direction and shrink, until rounding error dominates.
    """
    is_repeated = jnp.all(step.vector == last.vector)
    return ((jnp.sum(step.vector * last.vector) <= 0) | is_repeated) & jnp.isfinite(last.objective)


class EMState(Struct):
    """The last step, its `calibrate_step_scale`, and the ratio of the last two step lengths."""

    last: EMStep
    scale: Array
    rate: Array


class EM(Method):
    """Alternate the E-step and the M-step.

    Differences of log-likelihoods are lost to rounding in float32, so the remaining gain is
    estimated from the steps. If s is the squared step in the metric of the complete information and
    steps shrink at the rate r, then about s / (1 − r) nats remain.
    """

    can_pad = True

    def init(self, problem: Problem, params: PyTree) -> EMState:
        infinity = jnp.array(jnp.inf, problem.data.x.dtype)
        return EMState(EMStep.build_placeholder(problem, params), infinity, infinity)

    def next_point(self, state: EMState) -> PyTree:
        return state.last.params

    def get_last_em_step(self, state: EMState) -> EMStep:
        return state.last

    def step(self, problem: Problem, state: EMState) -> tuple[EMState, StepInfo]:
        last = state.last
        step, collapsed, is_retry = take_step(problem, last.params, last)
        scale = calibrate_step_scale(problem, state.scale, last, step)
        nats, rate = convert_to_nats(step, scale), jnp.sqrt(step.size / last.size)
        remaining = extrapolate_gain(nats, rate, state.rate)
        remaining = jnp.maximum(remaining, bound_ridge_gain(problem, nats))
        remaining = jnp.where(
            is_direction_reversed(last, step) & is_below_rounding(problem, step, nats), 0, remaining
        )
        remaining = jnp.where(step.must_continue, jnp.inf, remaining)
        step_info = StepInfo(last.params, step.objective, collapsed, remaining)
        if step.newton:
            scale = jnp.where(is_retry, state.scale, scale)
            step_info = step_info.replace(accepted=jnp.logical_not(is_retry))
        return EMState(step, scale, rate), step_info
