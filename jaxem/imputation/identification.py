"""The columns whose missing values cannot be predicted, because their parameters are arbitrary."""

import jax.numpy as jnp
from jax import Array

from jaxem.core.calls import call, find_fit_violations, is_any_violated
from jaxem.core.identification import Unidentified, get_unidentified_columns
from jaxem.core.model import Model
from jaxem.core.params import Fixed
from jaxem.core.problem import Problem
from jaxem.data.container import Data
from jaxem.data.missing import assume_missing_values
from jaxem.utils.control import apply_if
from jaxem.utils.struct import PyTree

# An EM step gains about half a nat for each parameter on data that were not fitted.
_MAX_STATIONARY_GAIN = 0.01


def report_unidentified(
    model: Model, params: PyTree, data: Data, fixed: Fixed
) -> list[Unidentified]:
    """Return `Model.find_unidentified`, including the tests that a traced fit omits."""
    return model.find_unidentified(params, assume_missing_values(data), fixed)


def mark_unidentified_variances(
    model: Model, params: PyTree, data: Data, variances: Array
) -> Array:
    """Return `variances`, infinite in the columns that the fitted data did not identify.

    An eager fit stores those columns with `params`, but outside their leaves. Without that record,
    `data` are examined if they are the fitted data; new rows say nothing about the fit.
    """
    if (recorded_columns := get_unidentified_columns(params)) is not None:
        return jnp.where(recorded_columns[None], jnp.inf, variances)
    if (columns := call(_find_sparse_columns, model, params, data)) is None:
        return variances

    def mark_columns(variances: Array) -> Array:
        return jnp.where(columns[None] & call(_is_fit, model, params, data), jnp.inf, variances)

    return apply_if(columns.any(), mark_columns, variances)


def _find_sparse_columns(model: Model, params: PyTree, data: Data) -> Array | None:
    masks = [report.columns for report in report_unidentified(model, params, data, ())]
    return jnp.stack(masks).any(axis=0) if masks else None


def _is_fit(model: Model, params: PyTree, data: Data) -> Array:
    """Return whether `data` can be fitted, and an EM step on them does not improve `params`."""
    problem = Problem(model, data, ())
    objective, _, new_params = problem.em_step(params)
    max_gain = _MAX_STATIONARY_GAIN * jnp.minimum(data.total_weight / data.n_used, 1)
    max_gain += problem.compute_ulp_tolerance(objective)
    is_stationary = problem.objective(new_params) - objective < max_gain
    return is_stationary & ~is_any_violated(find_fit_violations(model, data))
