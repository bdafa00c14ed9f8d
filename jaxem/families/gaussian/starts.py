"""Initial Gaussian parameters from a partition of the rows into clusters."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.data.chunks import get_chunk_size, sum_over_rows
from jaxem.data.container import Data
from jaxem.data.subsamples import column_moments
from jaxem.families.covariance.base import average_components, scale_components
from jaxem.families.gaussian.kernels import (
    precondition_chunk,
)
from jaxem.families.gaussian.preconditioner import Preconditioner
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide


def compute_cluster_moments(
    sample: Data,
    responsibilities: Array,
    algebra: Any,
    preconditioner: Preconditioner | None,
    noise: Callable[[Array, Array], Array],
) -> tuple[Array, Array]:
    """Return each cluster's mean, and its covariance shrunk towards the pooled covariance.

    Args:
        sample: The rows.
        responsibilities: The weight of each row in each cluster, shape ``(K, rows)``.
        algebra: The matrix class, such as `Dense` or `Diagonal`.
        preconditioner: The preconditioner to apply to `sample`, or None.
        noise: Maps means and variances to the smallest variances that the dtype can resolve.
    """
    x = precondition_chunk(sample, preconditioner)
    counts = responsibilities.sum(axis=1)
    row_fractions = responsibilities / jnp.where(counts > 0, counts, 1)[:, None]
    means = matmul(row_fractions, x.T)
    if sample.missingness is not None:
        missing = jnp.isnan(sample.x)
        overall_means, overall_variances = column_moments(
            jnp.where(missing, jnp.nan, x.T), sample.weights
        )
        observed_fractions = matmul(row_fractions, (~missing).astype(x.dtype))
        means = safe_divide(
            matmul(row_fractions, jnp.where(missing, 0, x.T)),
            observed_fractions,
            overall_means[None],
        )
        missing_fractions = matmul(row_fractions, missing.astype(x.dtype))

    def compute_scatter(chunk: Data, row_fractions: Array) -> Array:
        residuals = precondition_chunk(chunk, preconditioner)[None] - means[:, :, None]
        if chunk.missingness is not None:
            residuals = jnp.where(jnp.isnan(chunk.x.T)[None], 0, residuals)
        return algebra.scatter(residuals, jnp.where(chunk.weights[None] > 0, row_fractions.T, 0))

    covariances = sum_over_rows(
        compute_scatter, sample, get_chunk_size(4 * means.size), row_fractions.T
    )
    if sample.missingness is not None:
        # A missing value contributes its column's within-cluster variance, or the overall variance
        # if that is zero.
        within_variances = safe_divide(
            average_components(algebra.diagonal(covariances), counts),
            average_components(observed_fractions, counts),
        )
        covariances += algebra.from_diagonal(
            missing_fractions
            * jnp.where(within_variances > 0, within_variances, overall_variances[None])
        )
    within = average_components(covariances, counts)
    between = average_components((means - average_components(means, counts)) ** 2, counts)
    # Clusters that split a discrete column exactly would have singular initial covariances.
    resolved = algebra.diagonal(within) > average_components(noise(means, 0 * means), counts)
    within += algebra.from_diagonal(jnp.where(resolved, 0, between))
    # Each cluster gets a pseudo-count of d + 1 rows with the pooled covariance.
    row_counts = jnp.sum(responsibilities > 0, axis=1, dtype=x.dtype)
    # For a large cluster of small variance the pooled covariance is scaled down, since one outlier
    # in another cluster could make it dominate.
    ratios = algebra.diagonal(covariances) / jnp.where(resolved, algebra.diagonal(within), jnp.inf)
    prior_scale = ratios.max(axis=1)
    prior_scale = jnp.where(
        (row_counts > 4 * (len(x) + 1)) & (prior_scale > 1e-12), jnp.minimum(prior_scale, 1), 1
    )
    data_fraction = row_counts / (row_counts + len(x) + 1)
    return means, scale_components(data_fraction, covariances) + scale_components(
        (1 - data_fraction) * prior_scale, within
    )
