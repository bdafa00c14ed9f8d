"""Information criteria, for which lower is better.

p is the number of free parameters, and n is the total weight of the rows, time steps or groups that
have at least one observed value.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.core.boundary import public_call
from jaxem.core.calls import call, validate_params
from jaxem.core.fixed import FixedNames, resolve_fixed
from jaxem.core.model import Model, check_supported
from jaxem.core.params import Fixed
from jaxem.core.protocols import Posterior, require_method
from jaxem.data.container import Data
from jaxem.data.groups import weight_heads
from jaxem.data.missing import mask_empty_rows
from jaxem.utils.control import is_traced
from jaxem.utils.struct import PyTree


@public_call
def n_parameters(model: Model, params: PyTree, *, fixed: FixedNames = ()) -> Any:
    """Return p, the number of free parameters: an integer, unless it depends on traced values.

    Args:
        model: The model.
        params: The model's parameters.
        fixed: Names of the parameters that the fit held fixed, which are not counted.
    """
    params = validate_params(model, params, None)
    check_supported(model, "information criteria")
    count = model.n_parameters(params, resolve_fixed(model, params, fixed))
    return count if is_traced(count) else int(count)


@public_call
def aic(model: Model, params: PyTree, data: Any, *, fixed: FixedNames = ()) -> Array:
    """Return Akaike's information criterion, −2 ln p(x|θ) + 2p. Lower is better.

    Args:
        model: The model.
        params: The fitted parameters θ.
        data: The data x.
        fixed: Names of the parameters that the fit held fixed, which are not counted in p.
    """
    return call(_aic, model, params, data, fixed=fixed)


@public_call
def bic(model: Model, params: PyTree, data: Any, *, fixed: FixedNames = ()) -> Array:
    """Return the Bayesian information criterion, −2 ln p(x|θ) + p ln n. Lower is better.

    Args:
        model: The model.
        params: The fitted parameters θ.
        data: The data x. n is the total weight of the rows that have an observed value, or of
            their groups.
        fixed: Names of the parameters that the fit held fixed, which are not counted in p.
    """
    return call(_bic, model, params, data, fixed=fixed)


@public_call
def icl(model: Model, params: PyTree, data: Any, *, fixed: FixedNames = ()) -> Array:
    """Return the integrated completed likelihood: BIC plus twice the entropy of the posterior.

    The arguments are those of `bic`. The model's latent variables must be discrete.
    """
    return call(_icl, model, params, data, fixed=fixed)


def _aic(model: Model, params: PyTree, data: Data, fixed: Fixed) -> Array:
    check_supported(model, "information criteria")
    return 2 * model.n_parameters(params, fixed) - 2 * model.log_likelihood(params, data)


def _bic(model: Model, params: PyTree, data: Data, fixed: Fixed) -> Array:
    check_supported(model, "information criteria")
    penalty = model.n_parameters(params, fixed) * jnp.log(compute_sample_size(data))
    return penalty - 2 * model.log_likelihood(params, data)


def _icl(model: Model, params: PyTree, data: Data, fixed: Fixed) -> Array:
    return _bic(model, params, data, fixed) + 2 * compute_label_entropy(model, params, data)


def compute_sample_size(data: Data) -> Array:
    """Return n: the total weight of the rows, time steps or groups that have an observed value."""
    return weight_heads(mask_empty_rows(data)).total_weight


def compute_label_entropy(model: Model, params: PyTree, data: Data) -> Array:
    """Return the entropy of the posterior over the discrete latent variables at `params`."""
    if model.traits.has_real_latents:
        raise ValueError(f"ICL needs labels, which a {type(model).__name__} lacks; use BIC.")
    # Rows with no observed value are excluded, but such a time step still connects its chain.
    q = require_method(model, Posterior.posterior)(params, data)
    return require_method(model, Posterior.entropy)(
        data if data.steps else mask_empty_rows(data), q
    )
