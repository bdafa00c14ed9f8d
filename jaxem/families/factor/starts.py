"""Initial factor-model parameters from a partition of the rows into clusters."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.seeding import draw_uniform
from jaxem.data.container import Data
from jaxem.families.covariance.matrices import Diagonal
from jaxem.families.gaussian.starts import compute_cluster_moments
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide


def draw_initial_params(
    key: Array, sample: Data, assignments: Array, q: int
) -> tuple[Array, Array, Array]:
    """Return each cluster's means, random loadings and random uniquenesses.

    The loadings are random linear combinations of the cluster's centred rows.

    Args:
        key: A random key.
        sample: The rows.
        assignments: The weight of each row in each cluster, shape ``(K, rows)``.
        q: The number of factors.
    """
    (n, d), k, dtype = sample.x.shape, len(assignments), sample.x.dtype
    means, variances = compute_cluster_moments(
        sample, assignments, Diagonal, None, lambda m, _: jnp.zeros_like(m)
    )
    # The draws for the columns come first, so that none depends on the row count.
    draws = draw_uniform(key, d + n, q + 1).T.astype(dtype)
    # With coefficients of variance 1 / (2q), the factors explain half of the variance.
    coefficients = (draws[:q] - 0.5) * (6 / q) ** 0.5

    def combine_rows(cluster: tuple[Array, Array]) -> Array:
        mean, weights = cluster
        rows = jnp.nan_to_num(sample.x - mean[None])
        return matmul(
            coefficients[:, d:] * jnp.sqrt(safe_divide(weights, weights.sum()))[None], rows
        )

    # A factor whose loadings start at zero stays at zero. Without the added noise, that would
    # happen in a cluster of fewer than q rows.
    loadings = jax.lax.map(
        combine_rows, (means, assignments), batch_size=min(k, max(2**20 // (n * d), 1))
    )
    loadings += 0.1 * jnp.sqrt(variances)[:, None] * coefficients[None, :, :d]
    return means, loadings.mT, variances * (0.02 + 0.98 * draws[q:, :d] ** 2)
