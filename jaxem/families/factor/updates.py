"""The M-step of factor models, and its parameter-expanded (PX-EM) acceleration."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.params import Fixed
from jaxem.families.factor.kernels import FactorStats
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide


def solve_regression(counts: Array, stats: FactorStats, fixed: Fixed) -> Array:
    """Return the M-step's change in (μ, Λ), in noise standard deviations.

    The change is the coefficient of the regression of ẽ on z̃ in `stats`, shape ``(K, 1 + q, d)``.
    It is zero for the parameters in `fixed` and for components whose entry of `counts` is zero.
    """
    size, dtype = stats.factors.shape[1], counts.dtype
    free = np.array(["means" not in fixed] + (size - 1) * ["loadings" not in fixed])
    free = free[None] & (counts[:, None] > 0)
    identity = np.eye(size, dtype=dtype)[None]
    # For a component far from the data all rows have equal scores, so the Gram matrix is singular.
    # A ridge penalty on the change leaves the fixed points unchanged.
    gram = stats.factors * (1 + 4 * float(jnp.finfo(dtype).eps) * identity)
    inverse = linalg.cholesky(jnp.where(free[:, None] & free[:, :, None], gram, identity))[1]
    return matmul(matmul(inverse.mT, inverse), jnp.where(free[:, :, None], stats.cross, 0))


def compute_updated_excess(change: Array, stats: FactorStats) -> Array:
    """Return ``stats.excess`` after adding `change`, as from `solve_regression`, to (μ, Λ)."""
    return stats.excess + linalg.dot(change, matmul(stats.factors, change) - 2 * stats.cross, 1)


def apply_parameter_expansion(
    means: Array, loadings: Array, counts: Array, stats: FactorStats, fixed: Fixed
) -> tuple[Array, Array, Array]:
    """Return the PX-EM update of `means` and `loadings` (Liu, Rubin and Wu 1998).

    The update also fits the mean and covariance of the factors, and absorbs them into (μ, Λ). To
    rescale a factor, plain EM needs a number of steps of the order of the signal-to-noise ratio.

    Returns:
        The means, the loadings, and the step in the factors' mean and covariance, scaled to nats.
    """
    identity = jnp.eye(stats.factors.shape[1], dtype=counts.dtype)[None]
    moments = safe_divide(stats.factors, counts[:, None, None], identity)
    centre = moments[:, 1:, :1] * ("means" not in fixed)
    covariance = (
        identity[:, 1:, 1:] if "loadings" in fixed else moments[:, 1:, 1:] - centre * centre.mT
    )
    if "means" not in fixed:
        means += matmul(loadings, centre)[:, :, 0]
    if "loadings" not in fixed:
        loadings = matmul(loadings, linalg.cholesky(covariance)[0])
    change = jnp.broadcast_to(covariance - identity[:, 1:, 1:], moments[:, 1:, 1:].shape) / 2**0.5
    scaled_step = jnp.sqrt(counts)[:, None, None] * jnp.concatenate([centre, change], axis=2)
    return means, loadings, scaled_step.ravel()


def estimate_step_fraction(counts: Array, stats: FactorStats) -> Array:
    """Return `counts` times each uniqueness's approximate ratio of EM to Fisher-scoring step.

    The uniquenesses of columns with high leverage h are strongly coupled. The factor 1 + 2h
    prevents overshooting when all are updated at once.
    """
    noise_fraction = jnp.sqrt(safe_divide(stats.information, counts[:, None]))
    return stats.information * (3 - 2 * noise_fraction)
