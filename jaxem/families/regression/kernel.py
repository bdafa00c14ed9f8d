"""The E-step of a linear regression, and least squares from its statistics."""

import jax.numpy as jnp
from jax import Array

from jaxem.families.covariance.matrices import Dense
from jaxem.families.regression.multivariate import (
    LinearKernel,
    LinearStats,
    solve_coefficient_change,
)
from jaxem.numerics.linalg import matmul
from jaxem.utils.struct import Struct


class RegressionStats(Struct):
    """Σ r c cᵀ, Σ r c e and Σ r e², for design rows c and the residuals e of the E-step.

    These are `LinearStats` without the response axis. A stored `OnlineState` has these shapes.
    """

    gram: Array
    cross: Array
    squares: Array

    def compute_squares_after(self, change: Array) -> Array:
        """Return Σ r e² after `change` is added to the coefficients."""
        gram_product = matmul(self.gram, change[:, :, None])[:, :, 0]
        return self.squares + jnp.sum(change * (gram_product - 2 * self.cross), axis=1)


class RegressionKernel(LinearKernel):
    """A `LinearKernel` for a single response, whose statistics omit the response axis."""

    def compute_statistics(self, sums: tuple[Array, LinearStats]) -> tuple[Array, RegressionStats]:
        counts, stats = sums
        return counts, RegressionStats(stats.gram, stats.cross[:, 0], stats.scatter[:, 0])


def fit_least_squares(rows: Array, y: Array, weights: Array) -> Array:
    """Return the coefficients of `y` on the design matrix `rows`, for each row of `weights`."""
    cross = matmul(weights * y, rows.T)
    return solve_normal_equations(
        RegressionStats(Dense.scatter(rows[None], weights), cross, cross[:, 0])
    )


def solve_normal_equations(stats: RegressionStats) -> Array:
    """Return the least-squares change in the coefficients from `stats`."""
    return solve_coefficient_change(stats.gram, stats.cross[:, None])[:, 0]
