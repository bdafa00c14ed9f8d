"""Standard errors from the information, by the delta method."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxem.core.boundary import public_call
from jaxem.core.calls import call_prepared, validate_data
from jaxem.core.fixed import FixedNames
from jaxem.core.identification import merge_masks
from jaxem.core.masks import get_masks
from jaxem.core.model import Model, check_supported
from jaxem.core.params import Fixed, get_named_leaves
from jaxem.data.chunks import sum_over_rows
from jaxem.data.container import Data
from jaxem.data.sequences import get_unit_weights, is_one_sequence, replace_unit_weights
from jaxem.diagnostics.spectrum import Spectrum
from jaxem.numerics.linalg import matmul
from jaxem.utils.struct import PyTree


@public_call
def standard_errors(
    model: Model, params: PyTree, data: Any, *, sandwich: bool = False, fixed: FixedNames = ()
) -> PyTree:
    """Return standard errors in the parameters' own units, as a pytree shaped like `params`.

    An entry is NaN if it varies along a direction that the data do not identify or that lies on a
    bound, and all entries are NaN at a saddle point. The errors of fixed parameters are zero.

    Args:
        model: The model.
        params: A maximum of the model's objective.
        data: The data. Weights count as frequencies.
        sandwich: Use the sandwich estimator, from the scatter of the scores of rows, groups or
            sequences. It remains valid if the model is misspecified.
        fixed: Names of the parameters that the fit held fixed.
    """
    data = validate_data(model, data)
    check_supported(model, "standard errors")
    if sandwich and is_one_sequence(data):
        raise ValueError(
            "Sandwich errors compare the scores of independent sequences or groups, and the data "
            "are one sequence or group; leave sandwich out."
        )
    return call_prepared(
        _standard_errors, model, params, data, sandwich=bool(sandwich), fixed=fixed
    )


def _standard_errors(
    model: Model, params: PyTree, data: Data, prepared: Model, sandwich: bool, fixed: Fixed
) -> PyTree:
    spectrum = Spectrum(prepared, params, data, fixed)
    local_coordinates = spectrum.local_coordinates
    is_identified = spectrum.information_ratios > spectrum.rounding_error
    jacobian = jax.jacfwd(
        lambda v: ravel_pytree(
            local_coordinates.problem.model.geometry.to_external(local_coordinates.params(v))
        )[0]
    )(local_coordinates.zero)
    loadings = matmul(jacobian, spectrum.directions)
    influence = jnp.where(
        is_identified[None],
        loadings / jnp.where(is_identified, spectrum.information_ratios, 1)[None],
        0,
    )
    right_factor = matmul(influence, _compute_score_scatter(spectrum)) if sandwich else loadings
    variances = jnp.sum(influence * right_factor, axis=1)

    unidentified_norms = jnp.sum(jnp.where(is_identified[None], 0, loadings**2), axis=1)
    unidentified_norms += (
        jnp.sum(jnp.where(spectrum.bounded[None], jacobian**2, 0), axis=1) / data.total_weight
    )
    max_fraction = jnp.maximum(100 * spectrum.rounding_error**2, 1e-8)
    is_valid = (unidentified_norms < max_fraction * jnp.sum(loadings**2, axis=1)) & (
        spectrum.information_ratios >= -spectrum.rounding_error
    ).all()
    errors = jnp.where(is_valid, jnp.sqrt(jnp.where(is_valid, variances, 1)), jnp.nan)
    # A parameter that the model determines, such as the weight for K = 1, has zero error.
    is_constant = ~jacobian.any(axis=1) & ~spectrum.bounded.any()
    errors = ravel_pytree(params)[1](jnp.where(is_constant, 0, errors))
    masks = merge_masks(model.find_unidentified(params, data, fixed), params)
    errors = jax.tree.map(lambda error, mask: jnp.where(mask, jnp.nan, error), errors, masks)
    return _zero_fixed_entries(errors, fixed)


def _zero_fixed_entries(errors: PyTree, fixed: Fixed) -> PyTree:
    masks = get_masks(fixed)
    leaves = [
        jnp.where(masks[name].is_fixed if name in masks else name in fixed, 0, leaf)
        for name, leaf in get_named_leaves(errors).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(errors), leaves)


def _compute_score_scatter(spectrum: Spectrum) -> Array:
    """Return Σ_i w_i s_i s_iᵀ, for the scores s_i along `spectrum.directions`."""
    local_coordinates, model = spectrum.local_coordinates, spectrum.local_coordinates.problem.model

    def term(chunk: Data) -> Array:
        weights = get_unit_weights(chunk)

        def compute_row_log_likelihoods(vector: Array) -> Array:
            params = local_coordinates.params(vector)
            return jax.grad(lambda w: model.log_likelihood(params, replace_unit_weights(chunk, w)))(
                weights
            )

        scores = jax.lax.map(
            jax.linearize(compute_row_log_likelihoods, local_coordinates.zero)[1],
            spectrum.directions.T,
        )
        scores = jnp.where(weights[None] > 0, scores, 0)
        return matmul(scores * weights[None], scores.T)

    data = local_coordinates.problem.data
    return term(data) if data.steps else sum_over_rows(term, data, 2048)
