"""The traceable counterpart of each built-in model's and family's `check_data`."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.data_checks import (
    SAMPLE_SIZE,
    fails_builtin_check,
    fails_check_data,
    raises_on_host,
)
from jaxem.data.container import Data
from jaxem.data.missing import mask_empty_rows
from jaxem.data.subsamples import column_moments, subsample
from jaxem.families import (
    GLM,
    Autoregressive,
    FactorAnalyzer,
    LinearRegression,
    Product,
    Submixture,
    ZeroInflated,
)
from jaxem.families.regression import design
from jaxem.models.factor.model import FactorAnalysis
from jaxem.models.hmm.model import HMM
from jaxem.models.log_joint.continuous import ContinuousLatent
from jaxem.models.mixture.model import Mixture
from jaxem.numerics import linalg
from jaxem.utils.control import fallback_if


@fails_builtin_check.register(Mixture)
def _fails_mixture_check(model: Mixture, data: Data) -> Array:
    fails = _has_few_distinct_rows(data, model.n_components) | fails_check_data(model.family, data)
    if model.mixing is None:
        return fails
    return fails | _has_redundant_covariate(data, model.mixing.covariates)


@fails_builtin_check.register(HMM)
def _fails_hmm_check(model: HMM, data: Data) -> Array | bool:
    fails = fails_check_data(model.family, data)
    if model.transition_model is not None:
        fails |= _has_redundant_covariate(data, model.transition_model.covariates)
    return (
        fails
        if model.family.traits.is_discrete
        else fails | _has_few_distinct_rows(data, model.n_states)
    )


@fails_builtin_check.register(ContinuousLatent)
def _fails_size_check(model: ContinuousLatent, data: Data) -> bool:
    return bool(raises_on_host(model, data))  # The check depends only on shapes.


@fails_builtin_check.register(FactorAnalysis | FactorAnalyzer)
def _fails_factor_check(model_or_family: Any, data: Data) -> Array:
    return model_or_family.n_factors > jnp.minimum(data.x.shape[1] - 1, data.n_used - 2)


@fails_builtin_check.register(Product)
def _fails_product_check(family: Product, data: Data) -> Array:
    failures = map(fails_check_data, family.families, family.split(data), strict=True)
    return jnp.array(list(failures)).any()


@fails_builtin_check.register(LinearRegression)
def _fails_regression_check(family: LinearRegression, data: Data) -> Array | bool:
    return _has_redundant_covariate(mask_empty_rows(data), family.covariates)


@fails_builtin_check.register(GLM)
def _fails_glm_check(family: GLM, data: Data) -> Array | bool:
    return _has_redundant_covariate(mask_empty_rows(data), family.get_columns(data))


@fails_builtin_check.register(ZeroInflated)
def _fails_zero_inflated_check(family: ZeroInflated, data: Data) -> Array | bool:
    fails = fails_check_data(family.family, family.get_base_data(data))
    return fails | _has_redundant_covariate(mask_empty_rows(data), family.covariates)


@fails_builtin_check.register(Submixture)
def _fails_submixture_check(family: Submixture, data: Data) -> Array | bool:
    return fails_check_data(family.family, data)


@fails_builtin_check.register(Autoregressive)
def _fails_autoregression_check(family: Autoregressive, data: Data) -> Array | bool:
    return _has_redundant_covariate(
        family._add_lag_covariates(mask_empty_rows(data.replace_unchecked(labels=None))), None
    )


def _holds_for_all_rows(predicate: Any, data: Data, sample_size: int) -> Array:
    """Return `predicate(data)`, with no pass over the data unless it holds for a subsample."""
    holds = predicate(subsample(data, sample_size))
    return holds if data.n_rows <= sample_size else fallback_if(holds, holds, predicate, data)


def _has_few_distinct_rows(data: Data, min_count: int) -> Array:
    """Return whether `data` has fewer than `min_count` distinct rows in use."""

    def has_few(data: Data) -> Array:
        fields = [data.x, data.covariates, data.censoring, data.trials, data.labels]
        rows = jnp.hstack([a.reshape(data.n_rows, -1) for a in fields if a is not None])
        rows = jnp.where(jnp.isnan(rows), jnp.inf, rows)

        def remove_repeats(_: Array, is_remaining: Array) -> Array:
            return is_remaining & jnp.any(rows != rows[jnp.argmax(is_remaining)][None], axis=1)

        is_used = (data.row_weights > 0) & ~jnp.isnan(data.x).all(axis=1)
        return ~lax.fori_loop(0, min_count - 1, remove_repeats, is_used).any()

    return _holds_for_all_rows(has_few, data, max(SAMPLE_SIZE, 4 * min_count))


def _has_redundant_covariate(data: Data, columns: design.Columns) -> Array | bool:
    """Return whether a covariate in `columns` is constant or collinear with earlier ones."""

    def has_redundant(data: Data) -> Array:
        values, is_used = design.select_covariates(data, columns), data.row_weights > 0
        means, variances = column_moments(values, is_used.astype(values.dtype))
        centred = jnp.where(is_used[:, None], values - means[None], 0) * lax.rsqrt(data.n_used)
        # The mean's rounding error is common to all rows, and must not count as a residual.
        centred -= jnp.where(is_used[:, None], centred.sum(axis=0, keepdims=True) / data.n_used, 0)
        rounding = 4 * float(jnp.finfo(values.dtype).eps) * jnp.sqrt(variances + means**2)
        transform, residuals = linalg.regress(centred.T, rounding)
        return jnp.any(residuals <= jnp.sum(jnp.abs(transform) * rounding[None], axis=1) ** 2)

    covariate_count = design.select_covariates(data, columns).shape[1]
    sample_size = max(SAMPLE_SIZE, 4 * covariate_count)
    return covariate_count > 0 and _holds_for_all_rows(has_redundant, data, sample_size)
