"""Whether a singular or spurious component describes the data or is an artefact of the likelihood.

A component with a variance at the variance floor is accepted in two cases.

* It is a point mass: many more rows share its value than share the nearest other value. A value of
  rounded data fails, and so does one level of a column that varies within a cluster.
* It is isolated: no other component could have produced any of its rows, and its value is not one
  step of a regular grid. This accepts outliers, and rejects a spike on an ordinary row.

The density of an accepted component is limited only by the dtype. Runs and models are therefore
compared with each point mass spread uniformly over a bin as wide as the data's resolution.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.flags import Flags
from jaxem.core.params import Fixed, get_nested_fixed
from jaxem.data.chunks import get_chunk_size, sum_over_rows
from jaxem.data.container import Data
from jaxem.data.missing import mask_empty_rows
from jaxem.data.subsamples import subsample
from jaxem.families.base import Family
from jaxem.families.residuals import MAX_EXACT_ERROR, Residuals
from jaxem.families.wrappers.submixture import Submixture, merge_axes
from jaxem.models.components import is_empty
from jaxem.models.labels import apply_known_labels
from jaxem.numerics.linalg import matmul
from jaxem.utils.struct import PyTree

# A point mass has at least this many rows, and this many times those at the nearest other value.
# Rounding gives a larger ratio only if its step exceeds 2.6 standard deviations.
_MIN_MASS = 10

# The minimum ratio for a point mass in a binary column. An equal split of one cluster gives 1.
_MIN_BINARY_RATIO = 3

# Outliers are fewer than `_MIN_MASS` rows, and at most this fraction of the data.
_MAX_OUTLIER_FRACTION = 0.2

# A residual beyond this many floored standard deviations belongs to a different value.
_MIN_DIFFERENCE = 8


class _Totals(NamedTuple):
    """Sums over the rows, weighted by their responsibilities.

    Attributes:
        sizes: The expected row count of each component, shape ``(K,)``.
        observed: The expected count of rows observed along each axis, shape ``(K, d)``.
        errors: The sum of squared standardised residuals, each clipped to 1; shape ``(K, d)``.
        proximities: Entry (k, l) sums 1 / (1 + squared distance to l) over the rows of k, so the
            nearest row dominates the sum.
    """

    sizes: Array
    observed: Array
    errors: Array
    proximities: Array


class _Levels(NamedTuple):
    """The data values other than a component's, on each singular axis; fields are ``(K, d)``.

    Attributes:
        steps: The distance to the nearest other value, or zero if there is none.
        is_binary: Whether there is at most one other value.
        on_grid: Whether a value lies one step beyond the nearest value or on the opposite side of
            the component, with no value between one and two steps away.
    """

    steps: Array
    is_binary: Array
    on_grid: Array


def examine_components(
    family: Family, params: PyTree, data: Data, fixed: Fixed, flags: Flags
) -> tuple[Array, Flags]:
    """Implement `examine_degeneracy` for the components `params` of a prepared `family`."""
    if isinstance(family, Submixture):
        return _examine_subcomponents(family, params, data, fixed, flags)
    data = mask_empty_rows(data)
    component_count = len(jax.tree.leaves(params)[0])
    sample_size = np.clip(2**19 // (component_count * data.x.shape[1]), 256, 4096)
    sample = subsample(data, int(sample_size))
    residuals = family.compute_residuals(params, sample, fixed)
    if residuals is None or flags.empty is None:
        return ~family.geometry.is_singular(params, fixed), flags

    # Use at least the row count as the sample size, as the weights may be normalised to sum to 1.
    row_count = jnp.maximum(data.total_weight, data.n_used)
    weights = sample.weights * (row_count / sample.weights.sum())
    bin_scales = _estimate_resolution(residuals, weights) / math.sqrt(2 * math.pi)
    totals = _sum_by_component(family, params, data, fixed, flags.empty, bin_scales)
    sizes = totals.sizes * (row_count / data.total_weight)
    observed = totals.observed * (row_count / data.total_weight)

    axes = residuals.singular & ~flags.empty[:, None]
    singular = axes.any(axis=1)
    spurious = jnp.zeros_like(singular) if flags.spurious is None else flags.spurious
    exact = jnp.all(totals.errors < MAX_EXACT_ERROR * totals.observed, axis=1, where=axes)
    # Any p rows fit p coefficients exactly.
    required = jnp.maximum(
        2 * residuals.coefficient_counts, jnp.minimum(sizes[:, None] / 2, _MIN_MASS)
    )
    supported = jnp.all(observed > 0.99 * required, axis=1, where=axes)
    references = ~flags.empty & jnp.where(singular, supported, ~spurious)

    # A column that is constant in every component holds codes, unless it splits a cluster.
    is_code = jnp.all(axes | flags.empty[:, None], axis=0, keepdims=True)
    different = axes[:, :, None] & (weights > 0)[None, None]
    different &= jnp.abs(residuals.values) > _MIN_DIFFERENCE * residuals.scales[:, :, None]
    levels = _find_levels(residuals, different)
    # Distances along the regular axes tell whether rows with other values are in the same cluster.
    distances = jnp.sum(_compute_squares(residuals), axis=1, where=~axes[:, :, None])
    dimensions = jnp.sum(~axes, axis=1, keepdims=True, dtype=weights.dtype)
    similar = jnp.where(distances < _compute_chi_squared_bound(dimensions, 3.0), weights[None], 0)
    neighbours, tapers = _sum_neighbour_weights(residuals, different, levels, similar)
    # The central half of the component leaves out the tail of an adjacent cluster.
    central = jnp.where(distances <= dimensions, jnp.where(dimensions > 0, 2, 1) * weights[None], 0)
    overlaps = _sum_neighbour_weights(residuals, different, levels, central)[0]

    masses = jnp.min(observed, axis=1, where=axes, initial=np.inf)
    is_binary = jnp.all(levels.is_binary | ~axes, axis=1)
    competing_weights = jnp.where(is_binary | is_code.any(), overlaps, neighbours)
    is_dominant = masses >= jnp.where(is_binary, _MIN_BINARY_RATIO, _MIN_MASS) * competing_weights
    is_point_mass = supported & (masses > 0.999 * _MIN_MASS) & is_dominant
    # A low-variance cluster that was rounded has a few rows one step away, and fewer beyond.
    is_point_mass &= ~jnp.any(tapers & levels.on_grid & ~is_code, axis=1)

    on_grid = jnp.all(levels.on_grid | ~axes, axis=1) & singular
    is_small = (sizes < _MIN_MASS) & (sizes < _MAX_OUTLIER_FRACTION * row_count)
    isolated = _find_isolated(residuals, totals, sizes, references, row_count)
    isolated &= (is_small | singular & supported) & ~on_grid

    # K components on the only K distinct rows are accepted, unless those lie on a grid and are
    # enough to show the thin tails of a rounded distribution.
    balanced = 4 * jnp.min(sizes, where=~flags.empty, initial=np.inf) > sizes.max()
    saturated = is_code.all() & references.any()
    saturated &= ~on_grid.any() | balanced | (jnp.sum(~flags.empty) <= 3)
    accepted = jnp.where(singular, exact & (is_point_mass | isolated | saturated), isolated)

    # Score a point mass with the variance of a Gaussian fitted to it and its neighbours. With no
    # neighbours, use a smaller variance than any regular component can have.
    has_neighbours = (neighbours > 0) & ~(is_code.any() & is_dominant.all())
    fractions = jnp.where(
        has_neighbours, math.e * neighbours / (masses + neighbours), 0.2 / row_count
    )
    fractions = jnp.minimum(2 * math.pi * fractions, 1)[:, None]
    fractions = jnp.where(levels.on_grid & has_neighbours[:, None], 1, fractions)
    gains = jnp.log(jnp.maximum(bin_scales * jnp.sqrt(fractions) / residuals.scales, 1))
    excess = jnp.sum(totals.observed * gains, where=axes)
    if flags.excess_log_likelihood is not None:
        excess += flags.excess_log_likelihood
    flags = flags.replace(
        spurious=None if flags.spurious is None else spurious & ~accepted,
        excess_log_likelihood=excess,
    )
    return residuals.singular.any() & jnp.all(accepted | ~singular), flags


def _examine_subcomponents(
    family: Submixture, params: PyTree, data: Data, fixed: Fixed, flags: Flags
) -> tuple[Array, Flags]:
    """Apply `examine_components` to the subcomponents, as to those of one mixture."""
    if flags.empty is None:
        return ~family.geometry.is_singular(params, fixed), flags
    empty = (flags.empty[:, None] | is_empty(params.weights)).ravel()
    is_justified, examined = examine_components(
        family.family,
        merge_axes(params.components),
        data.replace_unchecked(labels=None),
        get_nested_fixed(fixed, "components"),
        flags.replace(empty=empty, spurious=None),
    )
    return is_justified, flags.replace(excess_log_likelihood=examined.excess_log_likelihood)


def _compute_squares(residuals: Residuals) -> Array:
    """Return the squared standardised `residuals`, clipped so that their sums are finite."""
    return jnp.minimum((residuals.values / residuals.scales[:, :, None]) ** 2, 1e30)


def _compute_chi_squared_bound(dimension: Array | int, log_odds: Array | float) -> Array:
    """Return a value that χ² exceeds with probability below exp(−log_odds).

    The bound is that of Laurent and Massart (2000).
    """
    return dimension + 2 * jnp.sqrt(dimension * log_odds) + 2 * log_odds


def _sum_by_component(
    family: Family, params: PyTree, data: Data, fixed: Fixed, empty: Array, bin_scales: Array
) -> _Totals:
    """Return the `_Totals` over all rows of `data`, since a subsample may miss an outlier.

    The densities of singular and isolated components differ from the others' by so much that
    equal mixing weights give their responsibilities, in a hidden Markov model too. On singular
    axes, distances are measured in `bin_scales`, the standard deviations of one bin of the data.
    """
    kernel = family.kernel(params, data)
    log_joint = kernel.build_log_joint(jnp.where(empty, -jnp.inf, 0).astype(data.x.dtype))

    def sum_chunk(chunk: Data) -> _Totals:
        residuals = family.compute_residuals(params, chunk, fixed)
        assert residuals is not None
        posterior = jax.nn.softmax(
            apply_known_labels(log_joint(kernel.compute_features(chunk)), chunk), axis=0
        )
        weights = jnp.where(chunk.weights[None] > 0, chunk.weights[None] * posterior, 0)
        scales = jnp.maximum(residuals.scales, jnp.where(residuals.singular, bin_scales, 0))
        errors, squares = (
            jnp.where(chunk.weights[None, None] > 0, _compute_squares(scaled), 0)
            for scaled in (residuals, residuals._replace(scales=scales))
        )
        return _Totals(
            sizes=weights.sum(axis=1),
            observed=jnp.sum(jnp.where(residuals.observed, weights[:, None], 0), axis=2),
            errors=jnp.sum(weights[:, None] * jnp.minimum(errors, 1), axis=2),
            proximities=matmul(weights, 1 / (1 + squares.sum(axis=1).T)),
        )

    width = kernel.width + 4 * len(empty) * data.x.shape[1]
    return sum_over_rows(sum_chunk, data, get_chunk_size(width))


def _find_isolated(
    residuals: Residuals, totals: _Totals, sizes: Array, references: Array, row_count: Array
) -> Array:
    """Return which components have only rows that are implausible under all the `references`."""
    squared_distances = totals.sizes[:, None] / totals.proximities
    # A scale that is estimated from m rows gives the tail of a t with m degrees of freedom.
    degrees_of_freedom = jnp.minimum(sizes, residuals.degrees_of_freedom.min(axis=1) + 1)[None]
    deviances = degrees_of_freedom * jnp.log1p(squared_distances / degrees_of_freedom)
    # Data from the references have such a row with probability below 1 / (20 n).
    bound = _compute_chi_squared_bound(
        residuals.scales.shape[1], jnp.log(20.0) + 2 * jnp.log(row_count)
    )
    others = references[None] & ~np.eye(len(sizes), dtype=bool)
    return others.any(axis=1) & jnp.all(deviances > bound, axis=1, where=others)


def _sum_neighbour_weights(
    residuals: Residuals, different: Array, levels: _Levels, weights: Array
) -> tuple[Array, Array]:
    """Sum `weights`, shape ``(K, rows)``, over rows that are `different` on a singular axis.

    Returns:
        The weight at the nearest other value, shape ``(K,)``; and the axes on which the rows one
        step away outweigh all those further away, shape ``(K, d)``.
    """
    weights = jnp.where(different.any(axis=1), weights, 0)
    magnitudes = jnp.where(different, jnp.abs(residuals.values), 0)
    multiples = magnitudes / jnp.where(levels.steps > 0, levels.steps, 1)[:, :, None]
    distances = multiples.sum(axis=1)
    min_distances = jnp.min(distances, axis=1, where=weights > 0, initial=np.inf, keepdims=True)
    nearest = jnp.sum(weights, axis=1, where=distances <= 1.001 * min_distances)
    is_adjacent = distances < 1.05
    adjacent = jnp.sum(jnp.where(different & is_adjacent[:, None], weights[:, None], 0), axis=2)
    further = jnp.sum(weights, axis=1, where=~is_adjacent, keepdims=True)
    return nearest, adjacent > further


def _estimate_resolution(residuals: Residuals, weights: Array) -> Array:
    """Return the geometric mean gap between distinct values on each axis; zero if there is none."""
    values = jnp.where(residuals.observed & (weights > 0)[None, None], residuals.values, 0)
    gaps = jnp.diff(jnp.sort(values, stable=False), axis=2)
    distinct = gaps > residuals.scales[:, :, None]
    mean_log = jnp.mean(jnp.log(gaps), axis=2, where=distinct)
    return jnp.where(distinct.any(axis=2), jnp.exp(mean_log), 0)


def _find_levels(residuals: Residuals, different: Array) -> _Levels:
    """Return the `_Levels` of the `residuals` that the mask `different` selects."""
    magnitudes = jnp.abs(residuals.values)
    steps = jnp.min(magnitudes, axis=2, where=different, initial=np.inf)
    multiples = magnitudes / steps[:, :, None]

    def has_neighbour(condition: Array) -> Array:
        return jnp.any(different & condition, axis=2)

    both_sides = has_neighbour(residuals.values > 0) & has_neighbour(residuals.values < 0)
    has_third_level = has_neighbour((multiples > 1.9) & (multiples < 2.1)) | both_sides
    return _Levels(
        steps=jnp.where(steps < np.inf, steps, 0),
        is_binary=~both_sides & ~has_neighbour(multiples > 1.001),
        on_grid=has_third_level & ~has_neighbour((multiples > 1.05) & (multiples < 1.9)),
    )
