"""Affine preconditioning of ill-conditioned data.

A mean far from the origin loses small updates to rounding, and the determinant of a covariance of
nearly collinear columns is dominated by rounding error. A fit therefore uses y = T (x − shift),
with T unit lower triangular or orthogonal, so that densities are unchanged. Well-conditioned
columns are not transformed.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.compilation import RunTime, compiled
from jaxem.data.chunks import get_chunk_size, sum_over_rows
from jaxem.data.container import Data
from jaxem.data.missing import has_missing_values
from jaxem.data.subsamples import column_moments, compute_outlier_limits, subsample
from jaxem.families.covariance.base import Structure
from jaxem.families.covariance.matrices import Dense
from jaxem.families.gaussian.dependencies import find_dependencies
from jaxem.numerics import linalg
from jaxem.utils.control import batch_any, fallback_if, is_traced
from jaxem.utils.struct import Struct

# Diagonal models test for collinearity only up to this many columns, since it costs d² per row.
_MAX_RANK_CHECK_COLUMNS = 256

# Sorting is slow, so quantiles and ties are measured on few rows.
_SORTED_ROW_COUNT = 192


class Preconditioner(Struct):
    """The change of coordinates y = T (x − shift) for one data set.

    Attributes:
        centre: The approximate mean of y.
        floor: The minimum variance of each column of y.
        null: A mask of the columns of y with zero variance. They are set to exactly zero.
        constant: A mask of the constant columns of x.
        unresolved: A mask of the null columns whose residual exceeded rounding error.
        rank: The number of directions in which x varies.
        level_floor: The minimum marginal variance of each column with few distinct values, and zero
            for the other columns.
        grid_steps: The spacing of each column whose values lie on a coarse grid, or else zero.
        shift: The centre of each column that lies far from zero. None if y is x.
        matrix: T, which replaces a nearly collinear column by its residual. None for the identity.
        inverse_matrix: T⁻¹.
        dependent: For data with missing values, a mask of the columns that are linear functions of
            earlier columns. They stay in y, with a higher `floor`. None if there are none.
    """

    centre: Array
    floor: Array
    null: Array
    constant: Array
    unresolved: Array
    rank: Array
    level_floor: Array
    grid_steps: Array
    shift: Array | None = None
    matrix: Array | None = None
    inverse_matrix: Array | None = None
    dependent: Array | None = None

    @property
    def redundant(self) -> Array:
        """A mask of the columns whose conditional variance is zero in the data, so is floored."""
        return self.null if self.dependent is None else self.null | self.dependent

    @property
    def has_linear_map(self) -> Array:
        """Whether T is not the identity."""
        return jnp.array(False) if self.matrix is None else jnp.any(jnp.tril(self.matrix, -1) != 0)

    @property
    def moves(self) -> Array | bool:
        """Whether y differs from x."""
        return self.shift is not None and self.has_linear_map | jnp.any(self.shift != 0)

    def rows(self, x: Array) -> Array:
        """Return the preconditioned coordinates y of the data `x`, both of shape ``(d, m)``."""
        y = x if self.shift is None else x - self.shift[:, None]
        return (
            y
            if self.matrix is None
            else jnp.where(self.null[:, None], 0, linalg.matmul(self.matrix, y))
        )

    def compute_centred_rows(self, x: Array) -> Array:
        """Return ``rows(x) - centre``, skipping the product if T is the identity at run time."""

        def centre_rows(preconditioner: Preconditioner) -> Array:
            return preconditioner.rows(x) - self.centre[:, None]

        if self.matrix is None:
            return centre_rows(self)
        return lax.cond(
            batch_any(self.has_linear_map),
            partial(centre_rows, self),
            partial(centre_rows, self.replace(matrix=None)),
        )

    def to_internal(self, means: Array, covariances: Array) -> tuple[Array, Array]:
        """Map `means` and `covariances` from the data's coordinates to the preconditioned ones."""
        means = means if self.shift is None else means - self.shift[None]
        if self.matrix is None:
            return means, covariances
        return linalg.matmul(means, self.matrix.T), linalg.sandwich(self.matrix[None], covariances)

    def to_external(self, means: Array, covariances: Array) -> tuple[Array, Array]:
        """Map `means` and `covariances` from the preconditioned coordinates to the data's."""
        if self.inverse_matrix is not None:
            means = linalg.matmul(means, self.inverse_matrix.T)
            covariances = linalg.sandwich(self.inverse_matrix[None], covariances)
        return means if self.shift is None else means + self.shift[None], covariances


class _Conditioning(Struct):
    """The conditioning of the data as estimated from a subsample, to be verified on all rows.

    Attributes:
        identity: The identity preconditioner.
        is_ill_conditioned: Whether the data are ill-conditioned, so that `identity` is not enough.
        has_large_offset: A mask of the columns that lie far from zero.
        flat: A mask of the columns that are constant in the subsample.
        redundant: A mask of the columns that are constant or linear functions of earlier columns.
        replaced: A mask of the columns to replace by their residuals.
        matrix: T.
        rounding_error: The rounding error of each residual.
        tolerance: The largest residual that a redundant column may have.
        null_variance: The variance to give a redundant column.
        local_variances: The approximate within-cluster variance of each column.
    """

    identity: Preconditioner
    is_ill_conditioned: Array
    has_large_offset: Array
    flat: Array
    redundant: Array
    replaced: Array
    matrix: Array | None
    rounding_error: Array
    tolerance: Array
    null_variance: Array
    local_variances: Array


def build_preconditioner(
    data: Data, n_components: int, structure: Structure, *, robust: bool = False
) -> Preconditioner:
    """Return the preconditioner for `data`.

    Concrete, well-conditioned data get the identity, so that no transform is compiled.

    Args:
        data: The data to fit.
        n_components: The number of clusters to assume in estimating within-cluster variances.
        structure: The covariance structure, which the transform must preserve.
        robust: Whether to exclude gross outliers, which would make columns appear collinear.
    """
    check_collinearity = structure.algebra is Dense or data.x.shape[1] <= _MAX_RANK_CHECK_COLUMNS
    # Linear combinations of columns would propagate their missing values.
    check_collinearity &= data.missingness is None or not data.missingness.is_static
    conditioning = _estimate_conditioning(data, n_components, check_collinearity, robust)
    needs_transform = is_traced(conditioning) or conditioning.is_ill_conditioned
    preconditioner = (
        _build_verified_preconditioner(conditioning, data, structure)
        if needs_transform
        else conditioning.identity
    )
    if data.missingness is None or structure.algebra is not Dense or data.x.shape[1] == 1:
        return preconditioner
    extended = _add_dependencies(preconditioner, data, conditioning.local_variances)
    return (
        extended
        if is_traced(extended) or np.any(np.asarray(extended.dependent))
        else preconditioner
    )


@compiled(run_time=RunTime.NEGLIGIBLE)
def _add_dependencies(
    preconditioner: Preconditioner, data: Data, local_variances: Array
) -> Preconditioner:
    """Return `preconditioner` with floors for the collinear columns of incomplete `data`."""
    inputs = data, local_variances
    no_dependencies = jax.tree.map(jnp.zeros_like, jax.eval_shape(find_dependencies, *inputs))
    dependencies = fallback_if(
        has_missing_values(data), no_dependencies, find_dependencies, *inputs
    )
    dependent = dependencies.floor > 0
    return preconditioner.replace(
        floor=preconditioner.floor + dependencies.floor,
        unresolved=preconditioner.unresolved | dependencies.unresolved,
        rank=preconditioner.rank - jnp.sum(dependent, dtype=jnp.int32),
        dependent=dependent,
    )


@compiled(static_argnums=(1, 2, 3), run_time=RunTime.NEGLIGIBLE)
def _estimate_conditioning(
    data: Data, n_components: int, check_collinearity: bool, robust: bool
) -> _Conditioning:
    """Estimate the conditioning of `data` from a subsample."""
    d, eps = data.x.shape[1], float(jnp.finfo(data.x.dtype).eps)
    sample = subsample(data, max(512, 4 * d) if check_collinearity else 512)
    if robust:
        low, high = compute_outlier_limits(sample)
        outlying = jnp.any((sample.x < low) | (sample.x > high), axis=1)
        sample = sample.replace_unchecked(
            weights=jnp.where(outlying & ~outlying.all(), 0, sample.weights)
        )
    used = (sample.weights > 0)[None] & ~jnp.isnan(sample.x.T)
    mean, variance = column_moments(sample.x, jnp.sign(sample.weights))
    centred = jnp.where(used, sample.x.T - mean[:, None], 0)
    max_deviation = jnp.abs(centred).max(axis=1)
    few_rows = subsample(sample, max(_SORTED_ROW_COUNT, 16 * n_components))
    is_observed = (few_rows.weights > 0)[None] & ~jnp.isnan(few_rows.x.T)
    ordered = jnp.sort(jnp.where(is_observed, few_rows.x.T - mean[:, None], jnp.inf), stable=False)
    local_variances = _estimate_local_variances(ordered, n_components)
    rounding = eps * (8 * max_deviation + 2 * jnp.abs(mean))
    has_large_offset = jnp.abs(mean) > 16 * max_deviation
    constant = variance == 0
    no_columns = jnp.zeros(d, bool)
    floor = eps**2 * jnp.where(local_variances > 0, local_variances, variance)
    level_floor, grid_steps = _measure_levels(ordered, jnp.maximum(data.total_weight, data.n_used))
    identity = Preconditioner(
        mean, floor, no_columns, no_columns, no_columns, jnp.int32(d), level_floor, grid_steps
    )

    redundant, replaced, transform = constant, no_columns, None
    rounding_error, tolerance, null_variance = rounding, jnp.zeros_like(mean), (8 * rounding) ** 2
    if check_collinearity:
        regression, residual_variance = linalg.regress(centred * lax.rsqrt(sample.n_used), rounding)
        rounding_error = _matvec(jnp.abs(regression), rounding)
        # Below this variance, a residual is lost in the rounding of a component's covariance.
        resolution_limit = 64 * eps * _matvec(regression**2, local_variances)
        is_complete = data.missingness is None or ~has_missing_values(data)
        redundant = constant | is_complete & (
            residual_variance <= jnp.minimum(rounding_error**2 + resolution_limit, 1e-3 * variance)
        )
        # Distant clusters also make columns correlated, and transforming such columns would make
        # the components' covariances ill-conditioned; hence the comparison with the within-cluster
        # variance.
        replaced = (
            is_complete & ~constant & (redundant | (residual_variance < 0.01 * local_variances))
        )
        transform = jnp.where(replaced[:, None], regression, np.eye(d, dtype=mean.dtype))
        tolerance = jnp.where(replaced, 2 * rounding_error + 5 * jnp.sqrt(resolution_limit), 0)
        # Large enough to exceed rounding error in any component, however distant the components.
        max_variance = jnp.where(
            local_variances > 0, jnp.minimum(variance, 64 * local_variances), variance
        )
        residual_floor = (8 * rounding_error) ** 2 + 256 * eps * _matvec(
            regression**2, max_variance
        )
        identity = identity.replace(
            unresolved=redundant & (residual_variance > 4 * rounding_error**2)
        )
        null_variance = jnp.where(replaced, residual_floor, null_variance)
    # A column of zeros has no scale of its own.
    null_variance = jnp.where(null_variance > 0, null_variance, eps**2)
    ill_conditioned = jnp.any(has_large_offset | constant | replaced)
    return _Conditioning(
        identity,
        ill_conditioned,
        has_large_offset,
        constant,
        redundant,
        replaced,
        transform,
        rounding_error,
        tolerance,
        null_variance,
        local_variances,
    )


@compiled(static_argnums=2, run_time=RunTime.NEGLIGIBLE)
def _build_verified_preconditioner(
    conditioning: _Conditioning, data: Data, structure: Structure
) -> Preconditioner:
    """Return the preconditioner for `conditioning`, with redundancy verified on all of `data`."""
    mean = conditioning.identity.centre
    transform = conditioning.matrix
    is_dense = structure.algebra is Dense
    violation_weights = fallback_if(
        conditioning.redundant.any(),
        jnp.zeros_like(mean),
        _sum_violation_weights,
        data,
        mean,
        transform,
        conditioning.tolerance,
    )
    redundant = conditioning.redundant & (violation_weights == 0)
    constant = conditioning.flat & redundant
    shift = jnp.where(conditioning.has_large_offset, mean, 0)
    zero_variance = redundant if is_dense else constant
    null = structure.find_zero_variance_columns(zero_variance)
    # A column of zero variance sets no floor for a variance that it shares with other columns.
    floor = jnp.where(
        null, conditioning.null_variance, jnp.where(zero_variance, 0, conditioning.identity.floor)
    )

    rank = jnp.sum(~redundant, dtype=jnp.int32)
    unresolved = conditioning.identity.unresolved & null
    level_floor = conditioning.identity.level_floor
    preconditioner = Preconditioner(
        mean - shift,
        floor,
        null,
        constant,
        unresolved,
        rank,
        level_floor,
        conditioning.identity.grid_steps,
        shift,
    )
    if transform is None or not is_dense:
        return preconditioner

    floor = jnp.where(
        conditioning.replaced, jnp.maximum(floor, conditioning.rounding_error**2), floor
    )
    if structure.rotates:
        # Gram-Schmidt preserves the span of the leading rows, so the redundant ones go first.
        order = jnp.argsort(jnp.where(redundant, 0, jnp.where(conditioning.replaced, 1, 2)))
        rotation = jnp.zeros_like(transform).at[order].set(linalg.orthonormalize(transform[order]))
        floor /= jnp.where(conditioning.replaced, jnp.sum(rotation * transform, axis=1) ** 2, 1)
        transform, inverse_transform = rotation, rotation.T
    else:
        inverse_transform = linalg.invert_unit_lower(transform)
    centre = _matvec(transform, preconditioner.centre)
    # Residuals are centred, so that a null column is zero.
    shift += _matvec(inverse_transform, jnp.where(conditioning.replaced, centre, 0))
    return preconditioner.replace(
        centre=jnp.where(conditioning.replaced, 0, centre),
        floor=floor,
        level_floor=jnp.where(conditioning.replaced, 0, level_floor),
        shift=shift,
        matrix=transform,
        inverse_matrix=inverse_transform,
    )


def _matvec(matrix: Array, vector: Array) -> Array:
    return linalg.matmul(matrix, vector[:, None])[:, 0]


def _measure_levels(ordered: Array, row_count: Array) -> tuple[Array, Array]:
    """Return the `level_floor` and `grid_steps`, which are zero unless most values are tied.

    With only the rounding-error floor, a component that is constant in such a column would have a
    density high enough to take every row with that value, whatever the other columns hold. A
    component with weight 0.1 on an adjacent value has a variance above this floor, so no regular
    fit reaches it. `ordered` is as for `_estimate_local_variances`.
    """
    differences = jnp.diff(ordered, axis=1, append=jnp.inf)
    distinct = (differences > 0) & (differences < np.inf)
    step = jnp.min(differences, axis=1, where=distinct, initial=np.inf)
    discrete = (3 * distinct.sum(axis=1) < jnp.sum(differences == 0, axis=1)) & (step < np.inf)
    on_grid = discrete & (jnp.sum(distinct & (differences < 1.05 * step[:, None]), axis=1) > 1)
    level_floor = jnp.where(discrete & (len(ordered) > 1), step**2 / (10 * row_count), 0)
    return level_floor, jnp.where(on_grid, step, 0)


def _estimate_local_variances(ordered: Array, n_components: int) -> Array:
    """Return each column's approximate within-cluster variance, at any cluster separation.

    Quantiles divide the column into 4K intervals. Fewer than K of them span two clusters, so the
    interval of median width lies within one cluster, and covers about half a standard deviation.
    `ordered` has each column's sorted values, followed by infinities.
    """
    count = jnp.sum(ordered < np.inf, axis=1, dtype=jnp.int32, keepdims=True)
    interval_count = 4 * n_components
    indices = (
        np.arange(interval_count + 1, dtype=np.int32)[None]
        * jnp.maximum(count - 1, 0)
        // interval_count
    )
    edges = jnp.where(count > 0, jnp.take_along_axis(ordered, indices, axis=1), 0)
    return (2 * jnp.sort(jnp.diff(edges, axis=1), stable=False)[:, interval_count // 2 - 1]) ** 2


def _sum_violation_weights(
    data: Data, mean: Array, matrix: Array | None, tolerance: Array
) -> Array:
    """Return, for each column, the total weight of the rows whose residual exceeds `tolerance`."""

    def sum_weights(chunk: Data) -> Array:
        y = jnp.nan_to_num(chunk.x.T - mean[:, None])
        violated = jnp.abs(y if matrix is None else linalg.matmul(matrix, y)) > tolerance[:, None]
        return jnp.sum(jnp.where(violated, chunk.weights[None], 0), axis=1)

    return sum_over_rows(sum_weights, data, get_chunk_size(len(mean)))
