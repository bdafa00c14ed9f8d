"""A preconditioner that only centres the columns, in time linear in their number."""

import jax.numpy as jnp
from jax import Array

from jaxem.core.compilation import compiled
from jaxem.data.container import Data
from jaxem.data.subsamples import column_moments, subsample
from jaxem.families.covariance.base import Structure
from jaxem.utils.control import fallback_if
from jaxem.utils.struct import Struct


class ShiftPreconditioner(Struct):
    """The shift that a fit subtracts from the data, so that rounding loses no update of a mean.

    Attributes:
        shift: The approximate mean of each column, exact for a constant column.
        variances: The approximate variance of each column.
        floor: The minimum variance of each column.
    """

    shift: Array
    variances: Array
    floor: Array

    @property
    def constant(self) -> Array:
        """A mask of the constant columns."""
        return self.variances == 0


@compiled(static_argnums=1)
def build_shift_preconditioner(data: Data, structure: Structure) -> ShiftPreconditioner:
    """Return the preconditioner from a subsample, or from all rows if a column appears constant."""
    sample = subsample(data, max(min(2**18 // data.x.shape[1], 512), 16))
    moments = column_moments(sample.x, sample.weights)
    mean, variances = fallback_if(
        ~moments[1].all(), moments, column_moments, data.x, data.row_weights
    )
    # The only scale of a constant column is its value. It sets no floor for a shared variance.
    scales = jnp.where(mean == 0, 1, (16 * mean) ** 2) * structure.find_zero_variance_columns(
        variances == 0
    )
    return ShiftPreconditioner(
        mean, variances, float(jnp.finfo(mean.dtype).eps) ** 2 * (variances + scales)
    )
