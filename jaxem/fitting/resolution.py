"""The check, after an eager float32 fit, of whether rounding has affected its result."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxem.core.flags import Flags
from jaxem.core.model import Model
from jaxem.core.resolution import (
    EPS,
    FLOAT64_ROUNDING,
    MIN_SPREAD_ULPS,
    Magnitudes,
    Moments,
    compute_host_moments,
    compute_source_rank,
    has_unresolved_data,
)
from jaxem.data.container import Data
from jaxem.data.host_rows import HostRows, RecordedStream, read_rows, sample_rows
from jaxem.fitting.finalize import RunScores
from jaxem.fitting.result import FitResult, Status
from jaxem.utils.struct import PyTree

# A component is a point mass if this fraction of the rows within its radius share one value.
MIN_POINT_MASS_FRACTION = 0.9

# The maximum number of values to search for the rows of a component with collinear columns.
_MAX_SEARCHED_VALUES = 2**22

# A collapsed component with fewer rows than this per column is degenerate in float64 too.
_MIN_ROWS_PER_COLUMN = 5

# A uniqueness on its float32 floor costs up to this many nats for each row.
_HEYWOOD_LOSS_PER_ROW = 1.5e-4

# The maximum log-likelihood, in nats, that a converged fit may lose to float32.
_MAX_LOSS = 0.05


@np.errstate(all="ignore")
def is_fit_unresolved(
    model: Model, result: FitResult, runs: RunScores, data: Data, source: Any
) -> bool:
    """Return whether a float32 fit has to be repeated in float64.

    A component that is too narrow or too flat for float32 is accepted only if its rows are exactly
    equal, or exactly collinear, in `source`. Only that test reads more than a sample of the rows.

    Args:
        model: The model that was fitted.
        result: Its fit.
        runs: All the runs of the fit.
        data: The data that the model was prepared with.
        source: The same data at full precision, or a stream that has recorded a sample of them.
    """
    status, flags = int(result.status), jax.tree.map(np.asarray, result.flags)
    if status == Status.FELL or (flags.unresolved is not None and flags.unresolved.any()):
        return True
    if status == Status.NON_FINITE and np.isfinite(float(result.objective)):
        return True  # The start was valid, so rounding or overflow may have ended the run.
    if status == Status.CONVERGED and has_costly_heywood_cases(model, flags, data):
        return True
    if (sample := sample_rows(source, model.traits.takes_sequences)) is None:
        return False
    if isinstance(source, RecordedStream) and has_unresolved_data(sample):
        return True
    if _has_lost_rank(model, flags, source):
        return True
    get_rows = functools.cache(lambda: read_rows(source, model.traits.takes_sequences) or sample)
    is_at_bound = flags.at_bound is not None and flags.at_bound.any()
    magnitudes = Magnitudes.from_host_rows(get_rows() if is_at_bound else sample)

    def has_unresolved_component(params: PyTree, at_bound: Any, min_rows: int) -> bool:
        return any(
            _is_unresolved(moments, at_bound, magnitudes, get_rows, min_rows)
            for moments in compute_host_moments(model, params, magnitudes)
            if moments.judges_fit
        )

    if has_unresolved_component(result.params, flags.at_bound, min_rows=0):
        return True
    # Rounding may have made the best run collapse, so that a poor local maximum was selected.
    is_collapsed = np.asarray(runs.status) == Status.COLLAPSED
    if status == Status.COLLAPSED or not is_collapsed.any():
        return False
    index = np.argmax(np.where(is_collapsed, np.nan_to_num(runs.objective, nan=-np.inf), -np.inf))
    params = jax.tree.map(lambda leaf: np.asarray(leaf)[index], runs.params)
    return has_unresolved_component(params, None, _MIN_ROWS_PER_COLUMN * (data.x.shape[1] + 1))


def find_narrow_columns(
    moments: Moments, at_bound: Any, magnitudes: Magnitudes, min_ulps: float
) -> Any:
    """Return which standard deviations of a fit span fewer than `min_ulps` ulps.

    A variance floor also depends on the other components, so a component that is `at_bound` is
    measured against the magnitude of the whole column as well as against its own mean.
    """
    is_narrow = moments.find_narrow(min_ulps)
    if at_bound is None or moments.columns is None:
        return is_narrow
    at_bound = at_bound[:, None] if at_bound.shape == is_narrow.shape[:1] else at_bound.any()
    columns = moments._replace(means=magnitudes.x[None, np.array(moments.columns)])
    return is_narrow | (at_bound & columns.find_narrow(min_ulps))


def has_costly_heywood_cases(model: Model, flags: Flags, data: Data) -> Any:
    """Return whether float32's floor on the uniquenesses may cost over `_MAX_LOSS` nats."""
    # Only an accelerated M-step takes the noise of a model with continuous latents to its floor.
    if not (model.traits.has_real_latents and model.defines(Model.leap)) or flags.at_bound is None:
        return False
    is_constant = np.False_ if flags.constant_columns is None else flags.constant_columns
    case_count = (flags.at_bound & ~is_constant).sum(dtype=np.float32)
    return case_count * _HEYWOOD_LOSS_PER_ROW * data.total_weight > _MAX_LOSS


def _has_lost_rank(model: Model, flags: Flags, source: Any) -> bool:
    """Return whether `source` varies in a direction that the fit has treated as redundant."""
    if flags.rank is None or flags.constant_columns is None:
        return False
    column_count = len(flags.constant_columns)
    if flags.rank >= column_count - flags.constant_columns.sum():
        return False
    rows = read_rows(
        source, model.traits.takes_sequences, max(512, 2 * column_count), _MAX_SEARCHED_VALUES
    )
    return rows is not None and compute_source_rank(rows.x.astype(np.float64)) > int(flags.rank)


def _is_unresolved(
    moments: Moments,
    at_bound: Any,
    magnitudes: Magnitudes,
    get_rows: Callable[[], HostRows],
    min_rows: int,
) -> bool:
    """Return whether a component of at least `min_rows` rows has a spread that float32 loses."""
    is_narrow = find_narrow_columns(moments, at_bound, magnitudes, MIN_SPREAD_ULPS)
    is_collinear = moments.find_collinear(MIN_SPREAD_ULPS) & ~is_narrow
    if not (is_narrow.any() or is_collinear.any()):
        return False
    if moments.columns is None or (is_collinear.any() and moments.covariances is None):
        return min_rows == 0  # The rows of the component cannot be found.
    x, columns = get_rows().x, np.array(moments.columns)
    radii = compute_point_mass_radii(moments)
    windows = {(columns[j], moments.means[k, j], radii[k, j]) for k, j in np.argwhere(is_narrow)}
    for column, mean, radius in windows:
        values = x[np.abs(x[:, column] - mean) <= radius, column].astype(np.float64)
        if len(values) >= min_rows and not _is_point_mass(values):
            return True
    x = x[:: x.size // _MAX_SEARCHED_VALUES + 1, columns].astype(np.float64)
    return any(
        _has_lost_residual(x, moments, int(component), min_rows)
        for component in np.flatnonzero(is_collinear.any(axis=1))
    )


def compute_point_mass_radii(moments: Moments) -> Any:
    """Return the distance from each mean in `moments` that contains a narrow component's rows."""
    return 4 * (abs(moments.variances) ** 0.5 + EPS * abs(moments.means))


def _is_point_mass(values: NDArray[np.float64]) -> bool:
    """Return whether `values` is non-empty and nearly all of its entries are equal."""
    if not len(values):
        return False
    median = np.partition(values, len(values) // 2)[len(values) // 2]
    is_equal = np.abs(values - median) <= FLOAT64_ROUNDING * abs(median)
    return bool(is_equal.mean() >= MIN_POINT_MASS_FRACTION)


def _has_lost_residual(
    x: NDArray[np.float64], moments: Moments, component: int, min_rows: int
) -> bool:
    """Return whether a component's complete rows vary in a direction that float32 loses."""
    mean, covariance = moments.means[component], moments.covariances[component]
    scales = moments.compute_rounding(MIN_SPREAD_ULPS)[component] ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(covariance * scales * scales[:, None])
    projections = ((x - mean) * scales) @ eigenvectors
    distances = np.sum(projections**2 / np.maximum(np.abs(eigenvalues), 1e-8), axis=1)
    rows = x[distances < 2 * len(mean) + 30]
    return len(rows) >= min_rows and bool(compute_source_rank(rows) > np.sum(eigenvalues >= 1))
