"""Precision checks for a traced fit, which can neither inspect the data nor change its dtype."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.data_checks import sample_columns
from jaxem.core.flags import Flags
from jaxem.core.model import Model
from jaxem.core.resolution import (
    EPS,
    MAX_EXACT_INTEGER,
    MIN_CLUSTER_SCORE,
    TIE_RADIUS_ULPS,
    Magnitudes,
    Moments,
    iterate_moments,
    score_clusters,
    weigh_ties,
)
from jaxem.data.container import Data
from jaxem.fitting.conditioning import find_singular_components
from jaxem.fitting.resolution import (
    MIN_POINT_MASS_FRACTION,
    compute_point_mass_radii,
    find_narrow_columns,
    has_costly_heywood_cases,
)
from jaxem.utils.control import batch_any
from jaxem.utils.struct import PyTree

# Rounding changes a variance whose standard deviation spans this many ulps by less than 1e-4.
# The limit of an eager call is higher, because there float64 costs only time.
_MIN_SPREAD_ULPS = 32


def is_unresolved(model: Model, params: PyTree, flags: Flags, data: Data) -> Array | bool:
    """Return whether rounding error may have determined the fit `params` of `data`."""
    check = _is_lost_in_float32 if data.x.dtype == np.float32 else _is_lost_in_float64
    return check(model, params, flags, data)


def _is_lost_in_float64(model: Model, params: PyTree, flags: Flags, data: Data) -> Array | bool:
    """Return whether an outlier makes a component singular; the traced `check_lost_spread`."""
    column_count = data.x.shape[1]
    if flags.at_bound is None or column_count == 1:
        return False

    def is_dominated_by_outlier() -> Array:
        is_singular = [
            find_singular_components(moments).any()
            for moments in iterate_moments(model, params, Magnitudes())
            if moments.columns is not None and moments.covariances is not None
        ]
        if not is_singular:
            return jnp.array(False)
        sample = sample_columns(data)[:, :column_count]
        has_outlier = _find_outlier_columns(sample, *_compute_extremes(data), 1e-6)
        return jnp.stack(is_singular).any() & (has_outlier.sum() > 1)

    return _evaluate_if(flags.at_bound.any(), is_dominated_by_outlier)


def _is_lost_in_float32(model: Model, params: PyTree, flags: Flags, data: Data) -> Array:
    values, column_count = sample_columns(data), data.x.shape[1]
    covariates = None if data.covariates is None else values[:, column_count:]
    magnitudes = Magnitudes.from_rows(values[:, :column_count], covariates)
    is_lost = _has_unresolved_sample(values) | has_costly_heywood_cases(model, flags, data)
    is_singular = jnp.array(False)
    if flags.unresolved is not None:
        is_lost |= flags.unresolved.any()
    if flags.rank is not None and flags.constant_columns is not None:
        is_singular = flags.rank < jnp.sum(~flags.constant_columns)
    for moments in iterate_moments(model, params, magnitudes):
        if not moments.judges_fit:
            continue
        is_narrow = find_narrow_columns(moments, flags.at_bound, magnitudes, _MIN_SPREAD_ULPS)
        is_lost |= _has_rounded_component(moments, is_narrow, data)
        is_singular |= jnp.any(moments.find_collinear(_MIN_SPREAD_ULPS) & ~is_narrow)
    sample = values[:, :column_count]
    return is_lost | _evaluate_if(is_singular, lambda: _may_seem_collinear(sample, data))


def _evaluate_if(condition: Array, predicate: Callable[[], Array]) -> Array:
    """Return `condition & predicate()`, evaluating `predicate` only if `condition` is true."""
    return condition & lax.cond(batch_any(condition), predicate, lambda: jnp.array(False))


def _has_unresolved_sample(values: Array) -> Array:
    """Return whether a column of the sample `values` has a cluster that float32 cannot resolve."""
    ordered, lag = jnp.sort(values, axis=0), MIN_CLUSTER_SCORE - 1
    lows, highs = ordered[:-lag], ordered[lag:]
    is_dense = highs - lows <= 2 * _MIN_SPREAD_ULPS * EPS * jnp.abs(highs)
    is_suspect = is_dense & ((lows < highs) | (jnp.abs(highs) >= MAX_EXACT_INTEGER))
    return _evaluate_if(is_suspect.any(), lambda: lax.map(_has_narrow_cluster, values.T).any())


def _may_be_merged(values: Array, x: Array) -> Array:
    """Return which repeated `values` may be whole clusters that rounding has merged.

    That is plausible for a value of at least `MAX_EXACT_INTEGER` that consists mostly of an offset
    which the other rows share.

    Args:
        values: Shape ``(1, columns)``.
        x: The rows, with NaN in unused rows. A single column is broadcast to all `values`.
    """
    distances = jnp.abs(x - values)
    is_offset = 2 * jnp.sum(distances < jnp.abs(values) / 8, axis=0) > jnp.sum(distances >= 0, 0)
    return is_offset & (jnp.abs(values[0]) >= MAX_EXACT_INTEGER)


def _has_narrow_cluster(values: Array) -> Array:
    """Return whether a sample of one column has a cluster that is only a few ulps wide."""
    ulps = jnp.abs(values[:, None] - values[None]) / (EPS * jnp.abs(values[:, None]))
    counts = jnp.maximum(jnp.sum(values[:, None] == values[None], axis=1, dtype=values.dtype), 1)
    radii = np.array([TIE_RADIUS_ULPS, 8, _MIN_SPREAD_ULPS], values.dtype)[:, None, None]
    weights = jnp.where(radii == TIE_RADIUS_ULPS, weigh_ties(counts[None, None]), 1)
    weights /= counts[None, None]
    scores = score_clusters(ulps[None] <= radii, (ulps[None] <= 8 * radii).astype(values.dtype))
    is_cluster = jnp.sum(scores * weights, axis=2) > MIN_CLUSTER_SCORE - 1e-3
    is_merged = (counts >= MIN_CLUSTER_SCORE) & _may_be_merged(values[None], values[:, None])
    return is_cluster.any() | is_merged.any()


def _has_rounded_component(moments: Moments, is_narrow: Array, data: Data) -> Array:
    """Return whether a narrow component is anything but a point mass that float32 holds exactly."""
    if moments.columns is None:
        return is_narrow.any()
    columns = np.array(moments.columns)

    def is_rounded(component: tuple[Array, Array, Array]) -> Array:
        is_narrow, means, radii = component
        x = jnp.where(data.row_weights[:, None] > 0, data.x[:, columns], jnp.nan)
        distances = jnp.abs(x - means[None])
        is_near = distances <= radii[None]
        nearest = jnp.argmin(jnp.where(is_near, distances, jnp.inf), axis=0, keepdims=True)
        values = jnp.take_along_axis(x, nearest, axis=0)
        counts = jnp.sum(is_near & (x == values), axis=0, dtype=x.dtype)
        is_point_mass = counts > MIN_POINT_MASS_FRACTION * jnp.sum(is_near, axis=0, dtype=x.dtype)
        is_exact = (counts == 1) | ~_may_be_merged(values, x)
        return jnp.any(is_narrow & ~(is_point_mass & is_exact))

    components = is_narrow, moments.means, compute_point_mass_radii(moments)
    return _evaluate_if(is_narrow.any(), lambda: lax.map(is_rounded, components).any())


def _may_seem_collinear(sample: Array, data: Data) -> Array:
    """Return whether an outlier or a large offset dominates the spread of two or more columns."""
    lows, highs = _compute_extremes(data)
    has_outlier = _find_outlier_columns(sample, lows, highs, 1e-3)
    has_offset = jnp.minimum(jnp.abs(lows), jnp.abs(highs)) > jnp.maximum(
        MAX_EXACT_INTEGER, 4 * (highs - lows)
    )
    return jnp.sum(has_outlier | has_offset) > 1


def _compute_extremes(data: Data) -> tuple[Array, Array]:
    """Return the minimum and the maximum of each column, over the rows of positive weight."""
    values = jnp.where(data.row_weights[:, None] > 0, data.x, jnp.nan)
    return jnp.nanmin(values, axis=0), jnp.nanmax(values, axis=0)


def _find_outlier_columns(sample: Array, lows: Array, highs: Array, fraction: float) -> Array:
    """Return the columns in which most rows differ by less than `fraction` of the range."""
    differences = jnp.abs(sample - jnp.roll(sample, len(sample) // 2, axis=0))
    is_small = (differences > 0) & (differences < fraction * (highs - lows)[None])
    return 2 * is_small.sum(axis=0) > jnp.sum(differences >= 0, axis=0)
