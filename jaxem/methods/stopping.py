"""The stopping rule for any method whose steps shrink geometrically towards a fixed point."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxem.core.model import Model
from jaxem.core.problem import Problem
from jaxem.methods.base import StepInfo
from jaxem.utils.struct import PyTree

# A step that changes no leaf by more than this many ulps of its largest entry is rounding error.
_MAX_ROUNDING_ULPS = 8


def measure_change(model: Model, params: PyTree, new_params: PyTree) -> Array:
    """Return the step from `params` to `new_params` as a vector, without units if possible."""
    if model.has_geometry:
        return ravel_pytree(model.geometry.to_local_coordinates(params, new_params))[0]
    return ravel_pytree(jax.tree.map(jnp.subtract, new_params, params))[0]


def is_leaving_boundary(model: Model, params: PyTree, new_params: PyTree) -> Array:
    """Return whether a parameter near zero has grown, which a length in nats would not show."""
    pairs = zip(model.vanishing(new_params), model.vanishing(params), strict=True)
    has_grown = [jnp.any((new > 1.001 * old) & (old < 1e-3)) for new, old in pairs]
    return jnp.stack([jnp.array(False), *has_grown]).any()


def extrapolate_gain(nats: Array, rate: Array, last_rate: Array) -> Array:
    """Return the gain that remains after a step of `nats`, which shrank by the factor `rate`."""
    # While the rate r is increasing, extrapolate its increase over 1 / (1 − r) steps.
    limiting_rate = rate + jnp.fmax(rate - last_rate, 0) / (1 - rate)
    return jnp.where((rate < 1) & (limiting_rate < 1), nats / (1 - limiting_rate), jnp.inf)


class _Trend(NamedTuple):
    """The last step's squared length, its ratio of lengths, and the nats per squared length."""

    size: Array
    rate: Array
    scale: Array


def create_trend(dtype: jnp.dtype) -> Array:
    """Return the initial state of `estimate_remaining_gain`: a `_Trend` packed into one array."""
    return jnp.full(len(_Trend._fields), jnp.nan, dtype)


def estimate_remaining_gain(
    problem: Problem, trend: Array, old_params: PyTree, old_objective: Array, step_info: StepInfo
) -> tuple[Array, Array]:
    """Return the new `trend`, and the change in the objective that the steps would still add up to.

    Args:
        problem: The problem.
        trend: The result of `create_trend` or of the previous call.
        old_params: The last accepted parameters.
        old_objective: The objective at `old_params`; NaN before the first step.
        step_info: The new point.
    """
    last, params = _Trend(*trend), step_info.params
    size = jnp.sum(measure_change(problem.model, old_params, params) ** 2)
    change = jnp.abs(step_info.objective - old_objective)
    # The change is proportional to the squared length, while it exceeds rounding error.
    rounding_error = 4 * problem.compute_ulp_tolerance(step_info.objective)
    scale = jnp.where(
        change > rounding_error, change / size, jnp.fmin(last.scale, rounding_error / size)
    )
    rate = jnp.sqrt(size / last.size)

    def is_unchanged(old: Array, new: Array) -> Array:
        limit = _MAX_ROUNDING_ULPS * jnp.finfo(old).eps * jnp.abs(old).max(initial=0)
        return jnp.all(jnp.abs(new - old) <= limit)

    is_fixed_point = jnp.stack(
        jax.tree.leaves(jax.tree.map(is_unchanged, old_params, params))
    ).all()
    remaining = jnp.where(is_fixed_point, 0, extrapolate_gain(scale * size, rate, last.rate))
    must_continue = jnp.isnan(old_objective) | is_leaving_boundary(
        problem.model, old_params, params
    )
    return jnp.stack(_Trend(size, rate, scale)), jnp.where(must_continue, jnp.inf, remaining)
