"""The Q-function, and the decomposition ln p = L(q,θ) + KL."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.boundary import public_call
from jaxem.core.calls import (
    call,
    call_prepared,
    call_with_q,
    raise_violations,
    validate_data,
    validate_params,
    violations,
)
from jaxem.core.compilation import RunTime
from jaxem.core.coordinates import LocalCoordinates
from jaxem.core.fixed import FixedNames
from jaxem.core.m_step import maximize
from jaxem.core.model import Model
from jaxem.core.params import Fixed
from jaxem.core.problem import Problem
from jaxem.core.protocols import Posterior, require_method
from jaxem.data.arrays import check_count
from jaxem.data.container import Data
from jaxem.utils.struct import PyTree, Struct


class Decomposition(Struct):
    """The terms of ln p(x|θ) = L(q,θ) + KL, each computed from its own definition.

    Attributes:
        log_likelihood: ln p(x|θ). NaN, as is `kl`, where only a bound on ln p is available.
        elbo: L(q,θ) = E_q[ln p(x,z|θ)] + H(q).
        kl: KL(q ‖ p(z|x,θ)).
    """

    log_likelihood: Array
    elbo: Array
    kl: Array


@public_call
def elbo_decomposition(model: Model, params: PyTree, data: Any, q: Any) -> Decomposition:
    """Return the terms of ln p(x|θ) = L(q,θ) + KL(q ‖ p(z|x,θ)).

    Args:
        model: The model.
        params: The parameters θ.
        data: The data x.
        q: Any distribution over the latent variables, of the type that `posterior` returns.
    """
    return call_with_q(decompose, model, params, data, q)


@public_call
def half_steps(
    model: Model, params: PyTree, data: Any, n_steps: int, *, fixed: FixedNames = ()
) -> Decomposition:
    """Return the decomposition ln p = L + KL after each E-step and each M-step of EM.

    Args:
        model: The model.
        params: The initial parameters.
        data: The data.
        n_steps: The number of EM iterations.
        fixed: Names of the parameters to hold fixed.

    Returns:
        A `Decomposition` whose fields have shape ``(2 * n_steps,)``. Even entries follow an
        E-step, and odd entries an M-step.
    """
    n_steps = check_count(n_steps, "n_steps", minimum=1)
    return call(_half_steps, model, params, data, n_steps=n_steps, fixed=fixed)


@public_call
def q_function(model: Model, params: PyTree, old_params: PyTree, data: Any) -> Array:
    """Return Q(params | old_params) = E[ln p(x,z | params) | x, old_params], without the prior.

    Args:
        model: The model.
        params: The parameters of the complete-data log-likelihood.
        old_params: The parameters of the posterior over which the expectation is taken.
        data: The data x.
    """
    data = validate_data(model, data)
    return call(_q_function, model, params, data, _validate_old_params(model, old_params, data))


@public_call
def q_gradient(
    model: Model, params: PyTree, old_params: PyTree, data: Any, *, fixed: FixedNames = ()
) -> PyTree:
    """Return the gradient of Q(params | old_params) + ln p(params), divided by the sample size.

    The gradient is zero where `params` is the M-step from `old_params`.

    Args:
        model: The model.
        params: The point at which to take the gradient.
        old_params: The parameters of the posterior over which the expectation is taken.
        data: The data.
        fixed: Names of the parameters to hold fixed.

    Returns:
        A pytree in the model's free coordinates, which are dimensionless for the built-in models.
        Entries are zero for fixed parameters and for parameters whose bound is active.
    """
    data = validate_data(model, data)
    old_params = _validate_old_params(model, old_params, data)
    return call_prepared(
        _q_gradient, model, params, data, old_params, fixed=fixed, run_time=RunTime.SHORT
    )


def decompose(model: Model, params: PyTree, data: Data, q: PyTree) -> Decomposition:
    """Return `elbo_decomposition` for arguments that are already validated."""
    elbo = require_method(model, Posterior.expected_log_joint)(params, data, q)
    elbo += require_method(model, Posterior.entropy)(data, q)
    if (log_likelihood := model.marginal(params, data)) is None:
        log_likelihood = model.log_likelihood(params, data)
    return Decomposition(log_likelihood, elbo, require_method(model, Posterior.kl)(params, data, q))


def compute_penalized_q(problem: Problem, old_params: PyTree, params: PyTree) -> Array:
    """Return the objective of the M-step, Q(params | old_params) + ln p(params)."""
    model = problem.model
    return model.q_function(params, old_params, problem.data) + model.log_prior(params)


def _validate_old_params(model: Model, old_params: PyTree, data: Data) -> PyTree:
    old_params = validate_params(model, old_params, data)
    raise_violations(_violations(model, old_params, None))
    return old_params


_violations = jax.jit(violations)


def _q_function(model: Model, params: PyTree, data: Data, old_params: PyTree) -> Array:
    return model.q_function(params, old_params, data)


def _q_gradient(
    model: Model, params: PyTree, data: Data, prepared: Model, old_params: PyTree, fixed: Fixed
) -> PyTree:
    problem = Problem(prepared, data, fixed)
    local_coordinates = LocalCoordinates(problem, prepared.geometry.to_internal(params))
    old_params = prepared.geometry.to_internal(old_params)
    gradient = local_coordinates.gradient(
        lambda params: compute_penalized_q(problem, old_params, params)
    )
    return local_coordinates.unravel(
        local_coordinates.project_gradient(gradient) / data.total_weight
    )


def _half_steps(
    model: Model, params: PyTree, data: Data, n_steps: int, fixed: Fixed
) -> Decomposition:
    def step(params: PyTree, _: None) -> tuple[PyTree, Decomposition]:
        q = require_method(model, Posterior.posterior)(params, data)
        stats = require_method(model, Posterior.expected_stats)(params, data, q)
        new_params = maximize(model, params, stats, fixed)
        decompositions = decompose(model, params, data, q), decompose(model, new_params, data, q)
        return new_params, jax.tree.map(lambda *terms: jnp.stack(terms), *decompositions)

    return jax.tree.map(jnp.ravel, jax.lax.scan(step, params, length=n_steps)[1])
