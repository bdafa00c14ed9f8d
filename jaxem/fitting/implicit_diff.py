"""Derivatives of a fit, by the implicit function theorem. No iteration is stored or unrolled."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxem.core.coordinates import LocalCoordinates
from jaxem.core.model import Model, check_supported
from jaxem.core.params import Fixed, restore_fixed
from jaxem.core.problem import Problem
from jaxem.data.container import Data
from jaxem.fitting.result import FitResult
from jaxem.numerics.krylov import solve, solve_symmetric
from jaxem.utils.struct import PyTree

# What a fit depends on: the model with its priors, the data, and the source of the fixed leaves.
Inputs = tuple[Model, Data, PyTree]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def attach_derivative(fixed: Fixed, drawn: bool, result: FitResult, inputs: Inputs) -> FitResult:
    """Return `result`, which was computed without derivatives, as a function of `inputs`.

    Args:
        fixed: The names of the fixed parameters.
        drawn: Whether the fit began from random starts.
        result: The fit.
        inputs: The model, the data and the source of the fixed parameters.
    """
    return result


@attach_derivative.defjvp
def _attach_derivative_jvp(
    fixed: Fixed,
    has_random_starts: bool,
    primals: tuple[FitResult, Inputs],
    tangents: tuple[FitResult, Inputs],
) -> tuple[FitResult, FitResult]:
    # The recursive call applies this rule again, which makes higher derivatives correct.
    result = attach_derivative(fixed, has_random_starts, *primals)
    d_params, d_log_likelihood, d_objective = _compute_tangents(
        fixed, has_random_starts, result, primals[1], tangents[1]
    )

    def fill_nan(leaf: Array) -> Array | np.ndarray:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return np.zeros(leaf.shape, jax.dtypes.float0)
        return jnp.full_like(leaf, jnp.nan) * d_objective

    nan_tangents = jax.tree.map(fill_nan, result)
    return result, nan_tangents.replace(
        params=d_params, log_likelihood=d_log_likelihood, objective=d_objective
    )


@jax.default_matmul_precision("highest")
@partial(jax.jit, static_argnums=(0, 1))
def _compute_tangents(
    fixed: Fixed, has_random_starts: bool, result: FitResult, inputs: Inputs, tangents: Inputs
) -> tuple[PyTree, Array, Array]:
    def build_problem(inputs: Inputs) -> tuple[Problem, PyTree]:
        model, data, init_params = inputs
        problem = Problem.prepare(model, data, fixed)
        init_params = jax.tree.map(lambda leaf: leaf[0], init_params)
        params = model.with_defaults(result.params, data) if has_random_starts else result.params
        return problem, problem.model.geometry.to_internal(
            restore_fixed(params, init_params, fixed)
        )

    check_supported(inputs[0], "gradients")
    inputs = jax.tree.map(jnp.asarray, inputs)
    if inputs[0].has_coordinates:
        solution = _differentiate_stationary_point(build_problem, inputs, tangents)
    else:
        solution = _differentiate_fixed_point(build_problem, inputs, tangents)
    params, d_objective, d_params = solution
    relabelled = has_random_starts and not fixed and inputs[1].labels is None
    if relabelled and inputs[0].n_symmetries(params, fixed):
        d_params = jax.jvp(build_problem(inputs)[0].model.canonical, (params,), (d_params,))[1]
    d_prior = jax.jvp(_compute_log_prior, (inputs[0], params), (tangents[0], d_params))[1]
    nan_unless_converged = jnp.where(result.converged, 1, jnp.nan).astype(result.objective.dtype)
    return jax.tree.map(
        lambda leaf: nan_unless_converged * leaf,
        (d_params, d_objective - d_prior, d_objective),
    )


def _compute_log_prior(model: Model, params: PyTree) -> Array:
    return jnp.asarray(model.log_prior(params), jax.tree.leaves(params)[0].dtype)


ProblemBuilder = Callable[[Inputs], tuple[Problem, PyTree]]


def _differentiate_stationary_point(
    build_problem: ProblemBuilder, inputs: Inputs, tangents: Inputs
) -> tuple[PyTree, Array, PyTree]:
    """Return the parameters, the objective's tangent and the parameters' tangent.

    The tangents follow from differentiating ∇objective = 0 along the `tangents` of `inputs`.
    """
    problem, origin = build_problem(inputs)
    local_coordinates = LocalCoordinates(problem, origin)
    interior = local_coordinates.interior

    def to_params(vector: Array, problem: Problem, origin: PyTree) -> PyTree:
        return problem.from_local_coordinates(
            origin, local_coordinates.unravel(jnp.where(interior, vector, 0))
        )

    def compute_gradient(vector: Array, inputs: Inputs) -> tuple[Array, Array]:
        problem, origin = build_problem(inputs)
        model, anchor = problem.model, to_params(vector, problem, origin)
        surrogate, value = model.build_surrogate(anchor, problem.data)

        def compute_objective(vector: Array) -> Array:
            params = to_params(vector, problem, origin)
            return surrogate(params) + model.log_prior(params)

        return jax.grad(compute_objective)(vector), value + model.log_prior(anchor)

    def compute_output(vector: Array, inputs: Inputs) -> PyTree:
        problem, origin = build_problem(inputs)
        return problem.model.geometry.to_external(to_params(vector, problem, origin))

    # At a stationary point, the objective's derivative has no term through the parameters.
    rhs, d_objective = jax.jvp(
        partial(compute_gradient, local_coordinates.zero), (inputs,), (tangents,)
    )[1]
    hessian = jax.linearize(
        lambda vector: compute_gradient(vector, inputs)[0], local_coordinates.zero
    )[1]

    def multiply_curvature(vector: Array) -> Array:
        if not local_coordinates.has_symmetries:
            return -hessian(vector)
        # `rhs` is zero along a symmetry, so any positive curvature there gives a zero step.
        return problem.data.total_weight * local_coordinates.along_symmetries(vector) - hessian(
            vector
        )

    step = solve_symmetric(multiply_curvature, rhs)
    params, d_params = jax.jvp(compute_output, (local_coordinates.zero, inputs), (step, tangents))
    return params, d_objective, d_params


def _differentiate_fixed_point(
    build_problem: ProblemBuilder, inputs: Inputs, tangents: Inputs
) -> tuple[PyTree, Array, PyTree]:
    """Return the parameters, the objective's tangent and the parameters' tangent.

    The tangents follow from differentiating θ = EM(θ), which needs no free coordinates.
    """
    problem, origin = build_problem(inputs)
    point, unravel = ravel_pytree(origin)
    # GMRES minimises an unweighted norm, which a leaf in large units would dominate.
    scales = ravel_pytree(jax.tree.map(_compute_leaf_scale, jax.lax.stop_gradient(origin)))[0]

    def step(vector: Array, inputs: Inputs) -> tuple[Array, Array]:
        problem, origin = build_problem(inputs)
        objective, _, new_params = problem.em_step(
            restore_fixed(unravel(vector), origin, problem.fixed)
        )
        return ravel_pytree(new_params)[0] / scales, objective

    rhs, d_objective = jax.jvp(partial(step, point), (inputs,), (tangents,))[1]
    jacobian = jax.linearize(lambda vector: step(vector, inputs)[0], point)[1]
    d_point = scales * solve(lambda vector: vector - jacobian(scales * vector), rhs)
    to_external = problem.model.geometry.to_external
    params, d_params = jax.jvp(lambda vector: to_external(unravel(vector)), (point,), (d_point,))
    return params, d_objective, d_params


def _compute_leaf_scale(leaf: Array) -> Array:
    max_magnitude = jnp.abs(leaf).max(initial=0)
    return jnp.where(max_magnitude > 0, max_magnitude, jnp.ones_like(leaf))
