"""Conditional moments of the missing and censored values in Gaussian rows.

With its missing values at their conditional means, a row has the same Mahalanobis distance as its
observed values alone. The complete-data formulas therefore apply, with one correction to each.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem.data.container import Data, MissingSpec
from jaxem.families.covariance.matrices import LOG_ROOT_2PI, Dense, compute_log_normalizer
from jaxem.families.gaussian.pattern_blocks import PatternBlocks
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import compute_normal_tail


class Completion(NamedTuple):
    """A chunk with its unobserved values replaced by their conditional means under K Gaussians.

    Attributes:
        residuals: E[x − μ_k | observations], shape ``(K, d, rows)``.
        correction: The log-density of the observations minus that of the completed row.
        scatter: Maps weights of shape ``(K, rows)`` to the weighted sum of the conditional
            covariances.
        variances: Returns the conditional variances, shaped like `residuals`.
    """

    residuals: Array
    correction: Array | float
    scatter: Callable[[Array], Array | float]
    variances: Callable[[], Array]


def complete_rows(residuals: Array, factor: Any, chunk: Data) -> Completion:
    """Return the `Completion` of `chunk` under the factorised covariances `factor`.

    `residuals` is x − μ_k, shape ``(K, d, rows)``, with any finite number for a missing value.
    """
    if not isinstance(factor, Dense) or residuals.shape[1] == 1:
        if chunk.missingness is not None or chunk.censoring is not None:
            return _complete_independent(residuals, factor, chunk)
    elif chunk.missingness is not None:
        return _complete_dense(residuals, factor, chunk.x, chunk.missingness)
    return Completion(residuals, 0.0, lambda _: 0.0, lambda: jnp.zeros_like(residuals))


def compute_completion_width(factor: Any, data: Data) -> int:
    """Return the number of array elements of working memory needed per row of `data`."""
    k, d = factor.scales.shape
    if data.missingness is None or not isinstance(factor, Dense):
        return 4 * k * d
    max_missing = min(data.missingness.max_missing_count, d)
    return k * (4 * d + max_missing * (2 * max_missing + d) // data.missingness.run)


def _complete_independent(residuals: Array, factor: Any, chunk: Data) -> Completion:
    """Return the `Completion` of `chunk` for independent columns, one value at a time."""
    scales, missing = factor.scales[:, :, None], jnp.isnan(chunk.x.T)[None]
    log_normalizers = jnp.log(scales) + LOG_ROOT_2PI
    residuals, correction = jnp.where(missing, 0, residuals), jnp.where(missing, log_normalizers, 0)
    variances = jnp.where(missing, scales**2, 0)
    if chunk.censoring is not None:
        side = jnp.where(missing, 0, chunk.censoring.T[None])
        log_tail, mean, variance = compute_normal_tail(side * residuals / scales)
        residuals = jnp.where(side == 0, residuals, side * scales * mean)
        correction = jnp.where(side == 0, correction, log_normalizers + mean**2 / 2 + log_tail)
        variances = jnp.where(side == 0, variances, scales**2 * variance)

    def compute_scatter(weights: Array) -> Array:
        return factor.from_diagonal(jnp.sum(variances * weights[:, None], axis=-1))

    return Completion(residuals, correction.sum(axis=1), compute_scatter, lambda: variances)


def _complete_dense(
    residuals: Array, factor: Dense, x: Array, missing_spec: MissingSpec
) -> Completion:
    """Return the `Completion` of the rows `x` for full covariances."""
    blocks = PatternBlocks(factor, x, missing_spec)
    y = jnp.where(blocks.each(blocks.missing)[None], 0, blocks.split(residuals))
    gradients = blocks.split(matmul(factor.precision, y.reshape(residuals.shape)))
    y += blocks.to_columns(blocks.means(blocks.to_slots(gradients)))
    matrices = factor.unwhiten(factor.root.mT)

    def compute_scatter(weights: Array) -> Array:
        totals = blocks.total(blocks.split(weights))
        all_missing_counts = jnp.sum(jnp.where(blocks.all_missing[None], totals, 0), axis=1)
        return (
            blocks.scatter(blocks.covariance * totals[:, None, None])
            + all_missing_counts[:, None, None] * matrices
        )

    def compute_variances() -> Array:
        slot_variances = blocks.to_columns(
            blocks.each(jnp.diagonal(blocks.covariance, axis1=1, axis2=2).mT)
        )
        all_missing_variances = blocks.each(
            factor.diagonal(matrices)[:, :, None] * blocks.all_missing[None, None]
        )
        return jnp.broadcast_to(slot_variances + all_missing_variances, y.shape).reshape(
            residuals.shape
        )

    correction = jnp.where(
        blocks.all_missing[None], -compute_log_normalizer(factor)[:, None], blocks.correction
    )
    correction = jnp.repeat(correction, missing_spec.run, axis=-1)
    return Completion(y.reshape(residuals.shape), correction, compute_scatter, compute_variances)
