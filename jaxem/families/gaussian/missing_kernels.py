"""Variants of `FeatureKernel` for rows with missing values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.container import Data
from jaxem.families.covariance.matrices import LOG_ROOT_2PI, Dense, Shared
from jaxem.families.gaussian.kernels import FeatureKernel, GaussianStats, TiedKernel
from jaxem.families.gaussian.pattern_blocks import PatternBlocks
from jaxem.families.gaussian.preconditioner import Preconditioner
from jaxem.numerics.linalg import MAX_UNROLLED_DIMENSION, dot, matmul


class MissingDiagonalKernel(FeatureKernel):
    """A kernel for diagonal covariances: φ has zeros and indicators for the missing values."""

    @property
    def width(self) -> int:
        return len(self.offsets) + 1 + 2 * len(self.centre)

    def compute_features(self, chunk: Data) -> Array:
        missing = jnp.isnan(chunk.x.T)
        y = jnp.where(missing, 0, self.prepend_intercept(chunk)[1:])
        return jnp.vstack([missing.astype(y.dtype), y, y**2, jnp.ones_like(y[:1])])

    def build_log_joint(self, log_weights: Array) -> Callable[[Array], Array]:
        offsets, precision = self.offsets, self.factor.precision
        constants = -jnp.log(self.factor.scales) - LOG_ROOT_2PI - offsets**2 * precision / 2
        weights = (jnp.maximum(log_weights, -1e30) + constants.sum(axis=1))[:, None]
        return partial(
            matmul, jnp.hstack([-constants, offsets * precision, -precision / 2, weights])
        )

    def compute_statistics(self, sums: Array) -> tuple[Array, GaussianStats]:
        counts, (missing_counts, first, second) = sums[:, -1], jnp.split(sums[:, :-1], 3, axis=1)
        centred_first = first - (counts[:, None] - missing_counts) * self.offsets
        second += missing_counts * self.factor.scales**2 - self.offsets * (first + centred_first)
        return counts, GaussianStats(centred_first, self.factor.average_tied_entries(second))


class MissingDenseKernel(FeatureKernel):
    """A kernel for full covariances: φ with the missing values at the centre, plus a correction.

    If δ moves the missing values to their conditional means and g = Λ(y − μ), the squared distance
    changes by g · δ and the moments by δ yᵀ + y δᵀ + δ δᵀ. These terms involve only the missing
    columns of each row, which are the slots of `PatternBlocks`.
    """

    def compute_features(self, chunk: Data) -> tuple[Any, ...]:
        assert chunk.missingness is not None
        blocks, factor = PatternBlocks(self.factor, chunk.x, chunk.missingness), self.factor
        missing = jnp.isnan(chunk.x.T)
        all_missing = jnp.repeat(blocks.all_missing, chunk.missingness.run)[None]
        augmented = jnp.where(jnp.vstack([all_missing, missing]), 0, self.prepend_intercept(chunk))
        tiles = augmented.reshape(len(augmented), -1, chunk.missingness.run).swapaxes(0, 1)
        slopes = jnp.concatenate([-factor.solve(self.offsets[..., None]), factor.precision], -1)
        slot_slopes = (
            slopes.swapaxes(0, 1).at[blocks.column.T].get(mode="promise_in_bounds")
        )  # t a k j
        gradients = matmul(lax.collapse(slot_slopes, 1, 3), tiles).reshape(
            *slot_slopes.shape[:3], -1
        )
        gradients = blocks.split(lax.collapse(gradients.transpose(2, 1, 0, 3), 2))
        return factor.monomials(augmented), blocks, tiles, gradients, blocks.means(gradients)

    def build_log_joint(self, log_weights: Array) -> Callable[[Any], Array]:
        base = super().build_log_joint(log_weights)

        def log_joint(features: tuple[Any, ...]) -> Array:
            products, blocks, _, gradients, means = features
            correction = blocks.each(
                jnp.where(blocks.all_missing[None], log_weights[:, None], blocks.correction)
            )
            return base(products) + lax.collapse(
                correction - dot(gradients, means, 1, MAX_UNROLLED_DIMENSION) / 2, 1
            )

        return log_joint

    def compute_sums(self, features: Any, responsibilities: Array) -> tuple[Array, ...]:
        products, blocks, tiles, _, means = features
        block_responsibilities = blocks.split(responsibilities)
        totals = blocks.total(block_responsibilities)
        weighted = means * block_responsibilities[:, None]
        squares = blocks.total(weighted[:, :, None] * means[:, None])
        (k, slots), (t, width, _) = means.shape[:2], tiles.shape
        by_block = weighted.reshape(k, slots, t, -1).transpose(2, 1, 0, 3).reshape(t, slots * k, -1)
        cross = jnp.zeros((width - 1, k * width), tiles.dtype).at[blocks.column.T.ravel()]
        return (
            super().compute_sums(products, responsibilities),
            cross.add(matmul(by_block, tiles.mT).reshape(t * slots, -1), mode="promise_in_bounds"),
            blocks.scatter(squares + blocks.covariance * totals[:, None, None]),
            jnp.sum(jnp.where(blocks.all_missing[None], totals, 0), axis=1),
        )

    def compute_statistics(self, sums: tuple[Array, ...]) -> tuple[Array, GaussianStats]:
        base, cross, squares, all_missing_counts = sums
        factor, cross = self.factor, cross.reshape(len(cross), len(base), -1).swapaxes(0, 1)
        squares += cross[:, :, 1:] + cross[:, :, 1:].mT
        sum_corrections = jnp.hstack(
            [jnp.zeros_like(base[:, :1]), cross[:, :, 0], factor.pack(squares)]
        )
        counts, stats = super().compute_statistics(base + sum_corrections)
        second = stats.second + all_missing_counts[:, None, None] * factor.unwhiten(factor.root.mT)
        return counts + all_missing_counts, stats.replace(
            second=factor.average_tied_entries(second)
        )


def build_feature_kernel(
    means: Array, factor: Any, preconditioner: Preconditioner | None, centre: Array, data: Data
) -> FeatureKernel:
    """Return the `FeatureKernel` about `centre` for `factor` and the missingness of `data`."""
    if data.missingness is None:
        kernel_class = TiedKernel if isinstance(factor, Shared) else FeatureKernel
        return kernel_class(means, factor, preconditioner, centre)
    missing_kernel_class = (
        MissingDenseKernel if isinstance(factor, Dense) else MissingDiagonalKernel
    )
    return missing_kernel_class(means, factor, preconditioner, centre)
