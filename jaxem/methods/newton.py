"""Steps that are damped between those of EM and of Newton's method."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem.core.coordinates import MAX_DENSE_SIZE, LocalCoordinates
from jaxem.core.problem import Problem
from jaxem.data.container import Data
from jaxem.methods.base import Method, StepInfo
from jaxem.methods.em import (
    EMStep,
    calibrate_step_scale,
    convert_to_nats,
    is_below_rounding,
    is_direction_reversed,
    take_step,
)
from jaxem.methods.observed_information import (
    draw_information_sample,
    estimate_information,
    fill_unobserved_coordinates,
    update_correction,
)
from jaxem.methods.stopping import extrapolate_gain
from jaxem.numerics import linalg
from jaxem.numerics.newton import diagonalize_pair
from jaxem.utils.control import apply_if, select
from jaxem.utils.struct import PyTree, Struct

_INITIAL_DAMPING = 0.01

# While the squared length of EM steps shrinks by this factor, no information matrix is needed.
_FAST_CONTRACTION = 0.1

# The rounding error of a gradient, in ulps of the parameters.
_GRADIENT_ULPS = 4


class QuadraticModel(Struct):
    """The objective about the last accepted point, in the local coordinates there.

    Attributes:
        gradient: The gradient.
        information: The result of `estimate_information`.
        correction: The secant estimate of the observed information less `information`.
        extrapolation: The damped Newton step less the EM step.
        predicted_gain: The gain of the damped Newton step, in nats.
        step_ratio: The ratio of observed to complete information along that step.
        decrement: The gain of the undamped step, in nats.
    """

    gradient: Array
    information: Array
    correction: Array
    extrapolation: Array
    predicted_gain: Array
    step_ratio: Array
    decrement: Array


class NewtonState(Struct):
    """The state of `Newton` between two steps.

    Attributes:
        params: The point to evaluate next.
        is_trial: Whether `params` is anything but the result of `last`.
        origin: The last accepted point.
        last: The EM step from `origin`.
        best: The highest objective of an accepted point.
        scale: Nats per squared step length, from `calibrate_step_scale`.
        damping: λ, the multiple of the complete information that is added to the observed.
        is_slow: Whether EM has been slow, so that `quadratic` is in use.
        sample: The rows from which the information is estimated, or None if it is exact.
    """

    params: PyTree
    is_trial: Array
    origin: PyTree
    last: EMStep
    best: Array
    scale: Array
    damping: Array
    is_slow: Array
    quadratic: QuadraticModel
    sample: Data | None


class _Evaluation(NamedTuple):
    """An evaluated point, with derivatives in its local coordinates.

    Attributes:
        cached_problem: The problem, with the E-step at `params` cached.
        complete_information: The negative Hessian of Q.
        displacement: The step from the last accepted point, in the coordinates of this one.
    """

    params: PyTree
    cached_problem: Problem
    gradient: Array
    complete_information: Array
    displacement: Array


class Newton(Method):
    """Step by (1 + λ) (|I_observed| + λ I_complete)⁻¹ ∇, which is EM's step for a large λ.

    λ shrinks while the quadratic model predicts the gain, and an EM step replaces a trial that
    lowers the objective. The Newton decrement estimates the remaining gain. On large data with
    independent rows, I_observed comes from the scores of a subsample, and a step costs one pass.
    Otherwise it is the exact Hessian, at one Hessian-vector product for each parameter.
    """

    can_pad = True

    def init(self, problem: Problem, params: PyTree) -> NewtonState:
        zero = LocalCoordinates(problem, params).zero
        if (size := len(zero)) > MAX_DENSE_SIZE:
            raise ValueError(
                f"The model has {size} parameters, and Newton() is limited to {MAX_DENSE_SIZE}; "
                "use jaxem.Anderson()."
            )
        last, matrix = EMStep.build_placeholder(problem, params), jnp.outer(zero, zero)
        infinity, false = -last.objective, jnp.array(False)
        return NewtonState(
            params=params,
            is_trial=false,
            origin=params,
            last=last,
            best=last.objective,
            scale=infinity,
            damping=jnp.full_like(infinity, _INITIAL_DAMPING),
            is_slow=false,
            quadratic=QuadraticModel(zero, matrix, matrix, zero, *[infinity] * 3),
            sample=draw_information_sample(problem, size),
        )

    def next_point(self, state: NewtonState) -> PyTree:
        return state.params

    def get_last_em_step(self, state: NewtonState) -> EMStep:
        return state.last

    def step(self, problem: Problem, state: NewtonState) -> tuple[NewtonState, StepInfo]:
        params, last, is_trial = state.params, state.last, state.is_trial
        point = _evaluate_point(problem, params, state.origin)
        step, collapsed, is_retry = take_step(point.cached_problem, params, last, is_trial=is_trial)
        gain_ratio = _measure_gain(problem, state, point, step) / state.quadratic.predicted_gain
        is_valid = jnp.isfinite(step.objective + step.size) & ~collapsed
        is_valid &= step.objective >= state.best - 2 * _estimate_rounding_error(problem, state.best)
        accepted = jnp.where(is_trial, is_valid & (gain_ratio > 0), jnp.logical_not(is_retry))

        damping = jnp.where(is_trial, _update_damping(state, gain_ratio, accepted), state.damping)
        is_slow_step = (step.size > _FAST_CONTRACTION * last.size) & jnp.isfinite(last.objective)
        is_slow = state.is_slow | is_slow_step
        update = partial(_update_quadratic_model, problem, state, point, damping)
        quadratic = apply_if(accepted & is_slow, update, state.quadratic)

        scale = calibrate_step_scale(problem, state.scale, last, step)
        scale = jnp.where(is_trial | is_retry, state.scale, scale)
        nats, rate = convert_to_nats(step, scale), jnp.sqrt(step.size / last.size)
        has_decrement = is_slow & jnp.isfinite(quadratic.decrement)
        remaining = jnp.where(
            has_decrement,
            jnp.maximum(quadratic.decrement, nats),
            extrapolate_gain(nats, rate, rate),
        )
        # Only an EM step that reverses the last one shows that the rest is rounding error.
        is_rounding = is_direction_reversed(last, step) & is_below_rounding(problem, step, nats)
        is_rounding &= ~is_trial
        remaining = jnp.where(step.must_continue, jnp.inf, jnp.where(is_rounding, 0, remaining))

        is_next_trial = accepted & has_decrement & ~is_rounding & (quadratic.predicted_gain > 0)
        last = select(accepted | is_retry, step, last)
        trial_params = problem.displace(last.params, quadratic.extrapolation)
        new_state = state.replace(
            params=select(is_next_trial, trial_params, last.params),
            is_trial=is_next_trial,
            origin=select(accepted, params, state.origin),
            last=last,
            best=jnp.maximum(state.best, last.objective),
            scale=scale,
            damping=damping,
            is_slow=jnp.where(accepted, is_slow, state.is_slow),
            quadratic=quadratic,
        )
        return new_state, StepInfo(params, step.objective, collapsed, remaining, accepted)


def _evaluate_point(problem: Problem, params: PyTree, origin: PyTree) -> _Evaluation:
    cached_problem = problem.cache_e_step(params)
    coordinates = LocalCoordinates(problem, params)
    derivatives = coordinates.hessian(cached_problem.build_q(params, is_first_order=False)[1])
    return _Evaluation(params, cached_problem, *derivatives, -coordinates.coordinates(origin))


def _estimate_rounding_error(problem: Problem, objective: Array) -> Array:
    """Return the rounding error of `objective`, whose terms, about 1 a value, may cancel."""
    value_count = problem.data.total_weight * problem.data.x.shape[1]
    return problem.compute_ulp_tolerance(jnp.abs(objective) + value_count)


def _measure_gain(problem: Problem, state: NewtonState, point: _Evaluation, step: EMStep) -> Array:
    """Return the gain of the trial `point`; from its slopes, if rounding hides the difference."""
    difference = step.objective - state.last.objective
    slope_sums = (state.quadratic.gradient + point.gradient) * point.displacement
    integral = jnp.sum(jnp.where(jnp.isfinite(slope_sums), slope_sums, 0)) / 2
    rounding_error = _estimate_rounding_error(problem, step.objective)
    return jnp.clip(integral, difference - rounding_error, difference + rounding_error)


def _update_damping(state: NewtonState, gain_ratio: Array, accepted: Array) -> Array:
    """Return λ after a trial that gained the fraction `gain_ratio` of its prediction."""
    # The step is inversely proportional to this sum, in which λ alone may be negligible.
    total = state.damping + jnp.nan_to_num(state.quadratic.step_ratio, posinf=0)
    changes = 1.5 * total, total / 2, -0.6 * state.damping
    change = jnp.select([~accepted, gain_ratio < 0.25, gain_ratio > 0.5], changes)
    return jnp.clip(state.damping + change, _get_min_ratio(total), 100)


def _get_min_ratio(like: Array) -> float:
    """Return the least ratio of observed to complete information that the dtype resolves."""
    return max(8 * float(jnp.finfo(like).eps), 1e-10)


def _update_quadratic_model(
    problem: Problem, state: NewtonState, point: _Evaluation, damping: Array, old: QuadraticModel
) -> QuadraticModel:
    """Return the model about the accepted `point`, given `old`, the model about the one before."""
    coordinates = LocalCoordinates(problem, point.params)
    is_free = coordinates.interior

    def restrict(matrix: Array) -> Array:
        return jnp.where(is_free[:, None] & is_free[None], matrix, 0)

    complete = restrict(point.complete_information)
    information = restrict(estimate_information(problem, point.params, state.sample))
    if state.sample is not None:
        information = fill_unobserved_coordinates(information, complete, coordinates.bounded.any())
    gradient, correction = jnp.where(is_free, point.gradient, 0), old.correction
    if state.sample is not None or problem.streamed:
        step = jnp.where(is_free, point.displacement, 0)
        average = (old.information + information) / 2
        target = old.gradient - gradient - jnp.sum(average * step[None], axis=1)
        metric_step = jnp.sum((information + damping * complete) * step[None], axis=1)
        updated = update_correction(correction, step, target, metric_step)
        correction = restrict(jnp.where(state.is_trial, updated, correction))

    # Along each direction, EM gains the fraction `ratio` of the distance to the maximum.
    ratios, directions = diagonalize_pair(information + correction, complete)
    ratios = jnp.clip(jnp.abs(ratios), _get_min_ratio(ratios), 1)
    slopes = linalg.matmul(gradient[None], directions)[0]
    noise = _GRADIENT_ULPS * jnp.finfo(slopes).eps * jnp.sqrt(problem.data.total_weight)
    slopes = jnp.where(jnp.abs(slopes) <= noise, 0, slopes)
    lengths = (1 + damping) / (ratios + damping)
    return QuadraticModel(
        gradient=gradient,
        information=information,
        correction=correction,
        extrapolation=jnp.sum(directions * ((lengths - 1) * slopes)[None], axis=1),
        predicted_gain=jnp.sum(slopes**2 * lengths * (1 - ratios * lengths / 2)),
        step_ratio=jnp.sum(ratios * (slopes * lengths) ** 2) / jnp.sum((slopes * lengths) ** 2),
        decrement=jnp.sum(slopes**2 / ratios) / 2,
    )
