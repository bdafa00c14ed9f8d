"""Exactly collinear columns in data with missing values.

Such a column cannot be replaced by its residual, because that would propagate missing values. It
stays in the data's coordinates, and its conditional variance gets a floor of its own.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.container import Data
from jaxem.data.subsamples import column_moments, subsample
from jaxem.numerics import linalg

# The floor, as a fraction of the variances that the residual is computed from. The E-step inverts
# the covariance, so each row's log-density has an error of eps divided by this fraction. Keys are
# the dtype's size in bytes.
_RELATIVE_FLOOR = {4: 3e-4, 8: 1e-6}

# Any d rows are collinear, and a few more rows of small integers may be so by chance.
_MIN_SPARE_ROWS = 10


class Dependencies(NamedTuple):
    """The columns that are linear functions of earlier columns in the complete rows.

    Attributes:
        floor: The minimum conditional variance of each dependent column, and zero for the other
            columns; shape ``(d,)``.
        unresolved: A mask of the columns whose residual exceeds rounding error but is too small for
            the dtype to resolve; shape ``(d,)``.
    """

    floor: Array
    unresolved: Array


@jax.jit
def find_dependencies(data: Data, local_variances: Array) -> Dependencies:
    """Return the `Dependencies` from regressing each column on the earlier columns.

    The regressions use a subsample of the complete rows.

    Args:
        data: Data with missing values.
        local_variances: The approximate within-cluster variance of each column.
    """
    column_count, dtype = data.x.shape[1], data.x.dtype
    eps = float(jnp.finfo(dtype).eps)
    # A pilot sample of bounded size keeps the working memory independent of the number of rows.
    pilot = subsample(data, max(2**20 // column_count, 16 * column_count))
    is_complete = ~jnp.isnan(pilot.x).any(axis=1)
    weights = jnp.where(is_complete, jnp.sign(pilot.weights), 0)
    sample = subsample(pilot.replace_unchecked(weights=weights), max(512, 4 * column_count))

    mean, variances = column_moments(sample.x, sample.weights)
    centred = jnp.where(sample.weights[None] > 0, sample.x.T - mean[:, None], 0)
    rounding = eps * (8 * jnp.abs(centred).max(axis=1) + 2 * jnp.abs(mean))
    slopes, residual_variances = linalg.regress(
        centred * lax.rsqrt(jnp.maximum(sample.n_used, 1)), rounding
    )
    rounding_variances = jnp.sum(jnp.abs(slopes) * rounding[None], axis=1) ** 2
    within_variances = jnp.where(
        local_variances > 0, jnp.minimum(variances, 4 * local_variances), variances
    )
    magnitudes = jnp.sum(slopes**2 * within_variances[None], axis=1)

    dependent = residual_variances < jnp.minimum(
        rounding_variances + 64 * eps * magnitudes, 1e-3 * variances
    )
    dependent &= sample.n_used >= column_count + _MIN_SPARE_ROWS
    floor = _RELATIVE_FLOOR[dtype.itemsize] * magnitudes + 64 * rounding_variances
    return Dependencies(
        jnp.where(dependent, floor, 0), dependent & (residual_variances > 4 * rounding_variances)
    )
