"""Maximisation of the EM objective by any optax optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
lazy import optax

from jaxem.core.coordinates import LocalCoordinates
from jaxem.core.problem import Problem, compute_objective_by_e_step
from jaxem.methods.base import Method, StepInfo
from jaxem.utils.closures import hoist_tracers
from jaxem.utils.struct import PyTree, Struct, internal, static


class GradientState(Struct):
    """The state of `Gradient` between two steps.

    Attributes:
        origin: The initial parameters, which are the origin of the coordinates.
        vector: The coordinates to evaluate next.
        last_vector: The coordinates that were evaluated last.
        last_gradient: The gradient of the loss at `last_vector`.
        curvature: The minimum curvature along recent steps.
        optimizer: The optax state.
    """

    origin: PyTree
    vector: Array
    last_vector: Array
    last_gradient: Array
    curvature: Array
    optimizer: PyTree


class _TracedOptimizer(NamedTuple):
    """An optimiser whose functions captured tracers, and which is rebuilt from their values."""

    rebuild: Callable[[Any], Any]


class Gradient(Method):
    """Minimise −objective / n in the model's free coordinates around the start.

    The gradient comes from one E-step, by Fisher's identity.
    A decrease of the objective does not end the run. The remaining gain is estimated as
    n |g|² / h, for the gradient g and the minimum curvature h along recent steps.

    Args:
        optimizer: An optax optimiser. Each new object causes a recompilation, so create it once.
    """

    optimizer: Any = static()
    captured_tracers: Any = internal()

    monotone = False
    can_pad = True

    def __post_init__(self) -> None:
        if not (hasattr(self.optimizer, "update") or isinstance(self.optimizer, _TracedOptimizer)):
            raise TypeError(f"optimizer is {self.optimizer!r}; give one such as optax.adam(0.01).")
        rebuild, tracers = hoist_tracers(self.optimizer)
        if tracers:  # Such as a learning rate under `vmap`.
            vars(self).update(optimizer=_TracedOptimizer(rebuild), captured_tracers=tracers)

    def _get_optimizer(self) -> Any:
        if isinstance(self.optimizer, _TracedOptimizer):
            return self.optimizer.rebuild(self.captured_tracers)
        return self.optimizer

    def init(self, problem: Problem, params: PyTree) -> GradientState:
        zero = LocalCoordinates(problem, params).zero
        infinity = jnp.array(jnp.inf, zero.dtype)
        return GradientState(
            params, zero, zero + jnp.nan, zero, infinity, self._get_optimizer().init(zero)
        )

    def step(self, problem: Problem, state: GradientState) -> tuple[GradientState, StepInfo]:
        local_coordinates, n = LocalCoordinates(problem, state.origin), problem.data.total_weight

        def to_params(vector: Array) -> PyTree:
            # Along a direction in which the data have no variance, the objective is unbounded.
            return local_coordinates.params(jnp.where(local_coordinates.bounded, 0, vector))

        def loss(vector: Array) -> Array:
            return -compute_objective_by_e_step(problem, to_params(vector)) / n

        # A line search stores the value and gradient at the point that it chose.
        has_stored_gradient = optax.tree.get(state.optimizer, "grad") is not None
        evaluate = (
            optax.value_and_grad_from_state(loss)
            if has_stored_gradient
            else jax.value_and_grad(loss)
        )
        value, gradient = evaluate(
            state.vector, **({"state": state.optimizer} if has_stored_gradient else {})
        )
        update, optimizer = optax.with_extra_args_support(self._get_optimizer()).update(
            gradient, state.optimizer, state.vector, value=value, grad=gradient, value_fn=loss
        )
        optimizer = jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), optimizer, state.optimizer)
        # Count the passes of the previous line search, which found this point.
        passes = optax.tree.get(state.optimizer, "num_linesearch_steps", 0)
        passes += (
            ~jnp.isfinite(optax.tree.get(state.optimizer, "value")) if has_stored_gradient else 1
        )

        step_length = jnp.linalg.norm(state.vector - state.last_vector)
        squared_gradient = jnp.sum(gradient**2)
        secant_curvature = jnp.linalg.norm(gradient - state.last_gradient) / step_length
        # The curvature estimate grows only while the gradient shrinks, which stops once the
        # learning rate has decayed.
        growth_factor = jnp.where(
            squared_gradient < 0.998 * jnp.sum(state.last_gradient**2), 1.1, 1
        )
        curvature = jnp.fmin(
            growth_factor * state.curvature,
            jnp.where(secant_curvature > 0, secant_curvature, jnp.inf),
        )
        remaining = jnp.where(jnp.isfinite(curvature), n * squared_gradient / curvature, jnp.inf)
        eps = float(jnp.finfo(squared_gradient.dtype).eps)
        is_stalled = (step_length == 0) & (
            squared_gradient < (eps if has_stored_gradient else 1e4 * eps**2)
        )
        point = to_params(state.vector)
        step_info = StepInfo(
            point,
            -n * value,
            problem.model.collapsed(point, problem.fixed),
            jnp.where(is_stalled, 0, remaining),
            passes=passes,
        )
        vector = state.vector + update
        return GradientState(
            state.origin, vector, state.vector, gradient, curvature, optimizer
        ), step_info
