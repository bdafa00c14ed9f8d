"""Residuals of each row under each component, for testing whether a singular fit is valid."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.container import Data
from jaxem.families.covariance.matrices import Dense
from jaxem.numerics.linalg import matmul

# An axis depends on a column that contributes this many of the axis' standard deviations.
_MIN_CONTRIBUTION = 10

# Rows fit a floored axis exactly if their mean squared residual is below this fraction of the
# floor. Rounding gives about 0.01.
MAX_EXACT_ERROR = 0.1


class Residuals(NamedTuple):
    """The residuals of a chunk along each component's d uncorrelated axes.

    Attributes:
        values: The residuals, with zeros where `observed` is false; shape ``(K, d, rows)``.
        observed: Whether the row has every value that the axis depends on; shape ``(K, d, rows)``.
        scales: The standard deviations, shape ``(K, d)``. On a singular axis, the peak density is
            that of a Gaussian with this standard deviation.
        singular: Whether the axis' variance is at its floor although the data vary; ``(K, d)``.
        coefficient_counts: The number of fitted coefficients that define each axis; ``(K, d)``.
        degrees_of_freedom: The tail parameter of each axis, infinite for a Gaussian; ``(K, d)``.
    """

    values: Array
    observed: Array
    scales: Array
    singular: Array
    coefficient_counts: Array
    degrees_of_freedom: Array


def build_residuals(
    differences: Array, factor: Any, singular: Array, chunk: Data, slope_count: int = 0
) -> Residuals:
    """Return the residuals of `chunk`, decorrelated by the factorised covariances `factor`.

    Args:
        differences: x minus each component's mean, shape ``(K, d, rows)``; any value if missing.
        factor: A `Dense` or a `Diagonal`.
        singular: As in `Residuals`.
        chunk: The rows.
        slope_count: The number of covariates and lags on which each mean depends.
    """
    scales, is_known = factor.scales, ~jnp.isnan(chunk.x.T)[None]
    if chunk.censoring is not None:
        is_known &= chunk.censoring.T[None] == 0
    values = jnp.where(is_known, differences, 0)
    observed, counts = jnp.broadcast_to(is_known, values.shape), jnp.ones_like(scales)
    if isinstance(factor, Dense):
        deviations = jnp.sqrt(jnp.sum(factor.root**2, axis=2))
        involved = jnp.abs(factor.inverse) * deviations[:, None] > _MIN_CONTRIBUTION
        identity = np.eye(scales.shape[1], dtype=bool)[None]
        involved = (involved | identity).astype(scales.dtype)
        counts = involved.sum(axis=2)
        if chunk.missingness is not None:
            observed = matmul(involved, (~observed).astype(scales.dtype)) == 0
        # A slope on a column that is constant in the component is arbitrary.
        arbitrary = (singular & (counts == 1))[:, None] & ~identity
        slopes = jnp.where(arbitrary, 0, scales[:, :, None] * factor.inverse)
        values = jnp.where(observed, matmul(slopes, values), 0)
    return Residuals(
        values, observed, scales, singular, counts + slope_count, jnp.full_like(scales, jnp.inf)
    )


def concatenate_residuals(groups: Sequence[Residuals | None]) -> Residuals | None:
    """Concatenate the axes of the column `groups`; return None if every group is None."""
    present = [group for group in groups if group is not None]
    if not present:
        return None
    return Residuals(*(jnp.concatenate(field, axis=1) for field in zip(*present, strict=True)))
