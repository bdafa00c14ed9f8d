"""Tests of whether float32 can resolve given parameters or data.

The spread (dispersion) of a set of values is measured in their ulps, here ``eps * |value|``.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxem.data.host_rows import HostRows
from jaxem.utils.struct import PyTree

EPS = float(np.finfo(np.float32).eps)

# An eager call computes in float64 if a standard deviation spans fewer ulps than this.
MIN_SPREAD_ULPS = 128

# A float32 covariance holds a conditional variance of this fraction of the variance to 0.1%.
MIN_CONDITIONAL_FRACTION = 1024 * EPS

# Above this value, float32 cannot represent every integer.
MAX_EXACT_INTEGER = 2.0**24

# Float64 values that differ by less than this fraction differ only by rounding.
FLOAT64_ROUNDING = 2.0**-46

# A cluster must have this score, which uniform values reach with a probability of 1e-7.
MIN_CLUSTER_SCORE = 9

# Within this many ulps, repeats count towards a cluster, because rounding may have caused them.
TIE_RADIUS_ULPS = 2

# The largest variance for which sums of variances, and their reciprocals, fit in float32's range.
_MAX_VARIANCE = 1e29

# The cost of the search for collinear columns is cubic in the column count.
_MAX_SCREENED_COLUMNS = 64


class Moments(NamedTuple):
    """The location and spread of components. Arrays have shape ``(..., columns)``.

    Attributes:
        columns: The indices of the columns of `x` described, or None for other quantities.
        means: The locations or, for a regression, the total size of the terms of its mean.
        variances: The variance of each column.
        conditional_variances: The variance of each column given the others.
        min_conditional_fraction: The minimum ratio of `conditional_variances` to `variances` that
            float32 can store.
        covariances: The full covariance matrices of the rows about `means`, if they apply.
        judges_fit: False if these moments only select the dtype of calls that receive parameters.
        cancellation: The size of the terms that cancel in a log-density, if they can be large.
    """

    columns: tuple[int, ...] | None
    means: Any
    variances: Any
    conditional_variances: Any
    min_conditional_fraction: float = MIN_CONDITIONAL_FRACTION
    covariances: Any = None
    judges_fit: bool = True
    cancellation: Any = None

    def compute_rounding(self, min_ulps: float) -> Any:
        """Return the minimum conditional variance of each column that float32 resolves."""
        return self.min_conditional_fraction * self.variances + (min_ulps * EPS * self.means) ** 2

    def find_narrow(self, min_ulps: float) -> Any:
        """Return which standard deviations span fewer than `min_ulps` ulps of the mean."""
        return abs(self.variances) ** 0.5 < min_ulps * EPS * abs(self.means)

    def find_collinear(self, min_ulps: float) -> Any:
        """Return which columns, narrow ones aside, have a residual that float32 would lose."""
        is_lost = self.conditional_variances < self.compute_rounding(min_ulps)
        return is_lost & ~self.find_narrow(min_ulps)


class Magnitudes(NamedTuple):
    """The root mean square of each column, with the sign of its mean; None if unknown."""

    x: Any = None
    covariates: Any = None

    @classmethod
    def from_rows(cls, x: Any, covariates: Any) -> Magnitudes:
        """Return the magnitudes of NumPy or JAX arrays of shape ``(rows, columns)``."""

        def compute_magnitudes(values: Any) -> Any:
            xp = values.__array_namespace__()
            is_observed = xp.isfinite(values)
            values = xp.where(is_observed, values, 0) * 1.0
            squares = (values**2).sum(axis=0) / xp.maximum(is_observed.sum(axis=0), 1)
            return xp.copysign(squares**0.5, values.sum(axis=0))

        return cls(*(None if a is None else compute_magnitudes(a) for a in (x, covariates)))

    @classmethod
    def from_host_rows(cls, rows: HostRows | None) -> Magnitudes:
        """Return the magnitudes of `rows`, computed in float64."""
        if rows is None:
            return cls()
        return cls.from_rows(*(None if a is None else a.astype(np.float64) for a in rows))


@functools.singledispatch
def iterate_moments(owner: Any, params: PyTree, magnitudes: Magnitudes) -> Iterator[Moments]:
    """Yield the `Moments` of the NumPy or JAX `params` of a model or a family.

    `jaxem.models.moments` registers the built-in ones. For any other, this default takes the
    largest parameter for a location, and the smallest positive one for its standard deviation.
    """
    leaves = jax.tree.leaves(params)
    if leaves and all(isinstance(leaf, np.ndarray) for leaf in leaves):
        values = np.concatenate([leaf.ravel() for leaf in leaves])
        values = values[np.isfinite(values)]
        max_deviation = MIN_SPREAD_ULPS * EPS * MAX_EXACT_INTEGER
        variance = values[values > 0].min(initial=max_deviation, keepdims=True) ** 2
        mean = np.abs(values).max(initial=0, keepdims=True)
        yield Moments(None, mean, variance, variance, judges_fit=False)


def compute_host_moments(model: Any, params: PyTree, magnitudes: Magnitudes) -> list[Moments]:
    """Return the `Moments` of concrete `params` in float64; none if `params` are malformed."""
    try:
        params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)
        return list(iterate_moments(model, params, magnitudes))
    except AttributeError, IndexError, KeyError, TypeError, ValueError:
        return []  # The call that receives the parameters reports what is wrong with them.


@np.errstate(all="ignore")
def has_unresolved_params(model: Any, params: PyTree, rows: HostRows | None) -> bool:
    """Return whether float32 would lose the spread or the range of the components of `params`."""
    for moments in compute_host_moments(model, params, Magnitudes.from_host_rows(rows)):
        variances = moments.variances
        is_lost = moments.conditional_variances < moments.compute_rounding(MIN_SPREAD_ULPS)
        is_out_of_range = (variances < 1 / _MAX_VARIANCE) | (variances > _MAX_VARIANCE)
        if ((is_lost | is_out_of_range) & (variances > 0)).any():
            return True
    return False


@np.errstate(all="ignore")
def has_unresolved_data(rows: HostRows) -> bool:
    """Return whether the sample `rows` has structure that is finer than float32, for any model."""
    values = rows.stack_columns()
    if len(values) < MIN_CLUSTER_SCORE:
        return False
    ordered = values.T.copy()
    ordered.sort(axis=1)
    lag = MIN_CLUSTER_SCORE - 1
    spans = np.abs(ordered[:, :-lag] / ordered[:, lag:] - 1)
    is_dense = (spans > FLOAT64_ROUNDING) & (spans < 2 * MIN_SPREAD_ULPS * EPS)
    if is_dense.any():
        counts = is_dense.sum(axis=1)
        candidates = np.argsort(-counts)[: min(np.count_nonzero(counts), _MAX_SCREENED_COLUMNS)]
        if any(_has_narrow_cluster(ordered[column]) for column in candidates):
            return True
    return 1 < values.shape[1] <= _MAX_SCREENED_COLUMNS and _has_narrow_residual(values)


def score_clusters(inner_weights: Any, outer_weights: Any) -> Any:
    """Return the evidence that values within a radius of a point form a cluster.

    Args:
        inner_weights: The weight of the values within the radius.
        outer_weights: The weight of the values within 8 times the radius.
    """
    return inner_weights - 1.5 * (outer_weights - inner_weights)


def weigh_ties(counts: Any) -> Any:
    """Return the weight of a value with `counts` repeats, too low for one value to be a cluster."""
    xp = counts.__array_namespace__()
    return xp.minimum(xp.log2(1.0 + counts), 5)


def _has_narrow_cluster(ordered: NDArray[np.float64]) -> bool:
    """Return whether sorted values have a cluster of at most `MIN_SPREAD_ULPS` in radius."""
    ordered = ordered[np.isfinite(ordered)]
    is_new = np.diff(ordered, prepend=-np.inf) > FLOAT64_ROUNDING * np.abs(ordered)
    values = ordered[is_new]
    counts = np.diff(np.flatnonzero(is_new), append=len(ordered))
    # A larger sample has more chances of a cluster.
    min_score = MIN_CLUSTER_SCORE + np.log(max(len(ordered) / 512, 1)) / 2
    gaps = np.diff(values, append=np.inf)
    for ulps in (TIE_RADIUS_ULPS, 8, 32, MIN_SPREAD_ULPS):
        weights = weigh_ties(counts) if ulps == TIE_RADIUS_ULPS else np.ones(len(values))
        cumulative = np.concatenate([[0], weights.cumsum()])
        centres = values[gaps <= ulps * EPS * np.abs(values)]
        radii = np.array([[1], [8]]) * (ulps * EPS * np.abs(centres))
        upper = np.searchsorted(values, centres + radii, "right")
        inner, outer = cumulative[upper] - cumulative[np.searchsorted(values, centres - radii)]
        if np.any(score_clusters(inner, outer) >= min_score):
            return True
    return False


def _has_narrow_residual(values: NDArray[np.float64]) -> bool:
    """Return whether a combination of columns varies by a few ulps, but by more than rounding."""
    values = _drop_incomplete_rows(values)
    values = values[:: len(values) // 1024 + 1]
    if len(values) <= 2 * values.shape[1]:
        return False
    # A Gram matrix rules out ordinary data more quickly than a singular value decomposition.
    centred = (values - values[0]) / np.maximum(np.abs(values).max(axis=0), 1e-300)
    limit = MIN_SPREAD_ULPS * EPS
    if np.linalg.eigvalsh(centred.T @ centred)[0] > 4 * len(values) * limit**2:
        return False
    return bool(np.any(_compute_real_spreads(values) < limit / 4))


def _drop_incomplete_rows(values: NDArray[Any]) -> NDArray[Any]:
    is_finite = np.isfinite(values)
    return values if is_finite.all() else values[is_finite.all(axis=1)]


def compute_relative_spreads(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the spread of complete rows along principal directions, relative to their size.

    The result has one entry for each column, plus one for the intercept. Each row is normalised,
    which keeps linear relations and stops an outlier from hiding the spread of the other rows.
    """
    sizes = np.sort(np.abs(values), axis=0)
    medians = sizes[len(sizes) // 2]
    scales = np.where(medians > 0, medians, np.maximum(sizes[-1], 1e-300))
    rows = np.column_stack([np.ones(len(values)), values / scales])
    rows /= np.abs(rows).max(axis=1, keepdims=True)
    return np.linalg.svd(rows, compute_uv=False) / len(rows) ** 0.5


def _compute_real_spreads(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the `compute_relative_spreads` that the rounding of `values` does not explain."""
    spreads = compute_relative_spreads(values)
    is_float32 = np.all(values.astype(np.float32) == values) and np.any(values != np.rint(values))
    if not is_float32:
        return spreads[spreads > 8 * FLOAT64_ROUNDING]
    # Float64 would fit the rounding of an exact relation as a residual, so a spread that is not
    # much larger than that rounding gains nothing from it.
    has_exact_relation = spreads.min() <= 2 * EPS
    return spreads[spreads > (64 if has_exact_relation else 2) * EPS]


def compute_source_rank(values: NDArray[np.float64]) -> int:
    """Return the number of directions in which complete rows vary by more than rounding."""
    if not len(values := _drop_incomplete_rows(values)):
        return 0
    return len(_compute_real_spreads(values)) - 1
