"""Separation: covariates that predict an outcome perfectly, so that coefficients are infinite."""

import jax.numpy as jnp
from jax import Array

from jaxem.core.identification import Unidentified
from jaxem.data.chunks import get_chunk_size, sum_over_rows
from jaxem.data.container import Data
from jaxem.families.covariance.matrices import Dense
from jaxem.families.regression import design
from jaxem.numerics import linalg

# Along standardised covariates, less information than this is a standard error above 10 in the
# log odds or the log mean.
_MIN_INFORMATION = 0.01

# An outcome whose expected count is below this never occurs, and needs no covariate to say so.
_MIN_COUNT = 0.5

_REASON = (
    "the covariates separate the outcomes perfectly in some rows, so the likelihood rises as the "
    "coefficients grow without limit. Drop or merge the covariates that cause the separation, or "
    "fix their coefficients"
)


def find_separated(
    data: Data, columns: design.Columns, successes: Array, variances: Array
) -> Array:
    """Return which of K regressions on the covariates `columns` have a direction of no information.

    Args:
        data: The rows.
        columns: The covariates of the regressions.
        successes: The expected count of the rarer outcome in each regression, shape ``(K,)``.
        variances: The information about its linear predictor in each row, shape ``(K, rows)``.
    """
    whitening = design.build_whitening(data, columns)

    def term(chunk: Data, variances: Array) -> Array:
        weights = jnp.where(chunk.weights[None] == 0, 0, chunk.weights[None] * variances.T)
        return Dense.scatter(design.build_design_matrix(chunk, columns, whitening)[None], weights)

    size = 1 + design.select_covariates(data, columns).shape[1]
    information = sum_over_rows(term, data, get_chunk_size(len(variances) * size), variances.T)
    unit_weight = jnp.minimum(data.total_weight / data.n_used, 1)
    floor = _MIN_INFORMATION * unit_weight * jnp.eye(size, dtype=information.dtype)[None]
    has_information = jnp.all(linalg.diagonal(linalg.cholesky(information - floor)[0]) > 0, axis=1)
    return ~has_information & (successes > _MIN_COUNT * unit_weight)


def find_separated_logits(
    data: Data, columns: design.Columns, probabilities: Array, totals: Array
) -> Array:
    """Return `find_separated` for `totals` trials of the given `probabilities`, ``(K, rows)``."""
    weights = data.row_weights[None]
    successes, failures = (
        jnp.sum(weights * totals * p, axis=1, where=weights > 0)
        for p in (probabilities, 1 - probabilities)
    )
    variances = totals * probabilities * (1 - probabilities)
    return find_separated(data, columns, jnp.minimum(successes, failures), variances)


def report_separation(
    data: Data, name: str, coefficients: Array, is_separated: Array, is_unbounded: bool = False
) -> Unidentified:
    """Return the report for the rows of the leaf `coefficients` that are marked `is_separated`."""
    entries = {name: jnp.broadcast_to(is_separated[..., None], coefficients.shape)}
    columns = jnp.zeros(data.x.shape[1], bool)
    return Unidentified(_REASON, entries, columns, is_separated.any() & is_unbounded)
