"""Observed, complete and missing information, and the rate of EM that they imply."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxem.core.boundary import public_call
from jaxem.core.calls import call, call_prepared
from jaxem.core.coordinates import LocalCoordinates
from jaxem.core.fixed import FixedNames
from jaxem.core.model import Model
from jaxem.core.params import Fixed, restore_fixed
from jaxem.core.problem import Problem
from jaxem.data.container import Data
from jaxem.diagnostics.elbo import compute_penalized_q
from jaxem.diagnostics.spectrum import Spectrum
from jaxem.numerics import linalg
from jaxem.utils.struct import PyTree, Struct


class Information(Struct):
    """Negative Hessians, prior included, in the free coordinates of `flatten`.

    Attributes:
        observed: The negative Hessian of ln p(x|θ).
        complete: The negative Hessian of Q: the expected information if the latent variables
            were observed.
    """

    observed: Array
    complete: Array

    @property
    def missing(self) -> Array:
        """The missing information, `complete` minus `observed`."""
        return self.complete - self.observed


@public_call
def information(model: Model, params: PyTree, data: Any, *, fixed: FixedNames = ()) -> Information:
    """Return the observed, complete and missing information matrices.

    Args:
        model: The model.
        params: The point at which to take the Hessians.
        data: The data.
        fixed: Names of the parameters to exclude from the matrices.
    """
    return call(_information, model, params, data, fixed=fixed)


@public_call
def rate_spectrum(model: Model, params: PyTree, data: Any, *, fixed: FixedNames = ()) -> Array:
    """Return the eigenvalues of the EM map's Jacobian at a fixed point, in descending order.

    Each is the fraction of missing information along one direction. Fixed parameters, bounds and
    symmetries give zeros. For a model without free coordinates or without a Q-function, the result
    holds the moduli of the eigenvalues.

    Args:
        model: The model.
        params: A fixed point of EM.
        data: The data.
        fixed: Names of the parameters that the fit held fixed.
    """
    return call_prepared(_rate_spectrum, model, params, data, fixed=fixed)


@public_call
def convergence_rate(model: Model, params: PyTree, data: Any, *, fixed: FixedNames = ()) -> Array:
    """Return the factor by which exact EM shrinks its error at each step; above 1 at a saddle.

    This is the largest entry of `rate_spectrum`, which documents the arguments.
    """
    return rate_spectrum(model, params, data, fixed=fixed)[0]


def _information(model: Model, params: PyTree, data: Data, fixed: Fixed) -> Information:
    problem = Problem(model, data, fixed)
    local_coordinates = LocalCoordinates(problem, params, absolute=True)
    functions = problem.objective, lambda new: compute_penalized_q(problem, params, new)
    return Information(
        *(
            local_coordinates.hessian(f)[1][np.ix_(local_coordinates.free, local_coordinates.free)]
            for f in functions
        )
    )


def _rate_spectrum(
    model: Model, params: PyTree, data: Data, prepared: Model, fixed: Fixed
) -> Array:
    if model.has_coordinates and model.has_q_function:
        return jnp.sort(
            1 - Spectrum(prepared, params, data, fixed).information_ratios, descending=True
        )
    problem = Problem(prepared, data, fixed)
    origin = problem.model.geometry.to_internal(params)
    point, unravel = ravel_pytree(origin)

    def step(vector: Array) -> Array:
        return ravel_pytree(problem.em_step(restore_fixed(unravel(vector), origin, fixed))[2])[0]

    return jnp.sort(linalg.compute_eigenvalue_moduli(jax.jacfwd(step)(point)), descending=True)
