"""Gaussian log-densities without statistics, by one matrix product where that is accurate."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.chunks import get_chunk_size, map_over_rows
from jaxem.data.container import Data
from jaxem.families.base import Kernel
from jaxem.families.covariance.matrices import Diagonal, Shared, compute_log_normalizer
from jaxem.families.gaussian.kernels import compute_cancellation
from jaxem.families.gaussian.missing_kernels import build_feature_kernel
from jaxem.numerics.linalg import matmul
from jaxem.utils.control import run_with_fallback


def is_density_accurate(offsets: Array, matrices: Array, factor: Any) -> Array:
    """Return whether `FeatureKernel` gives log-densities to about ten units in the last place.

    The arguments are those of `compute_cancellation`.
    """
    return compute_cancellation(offsets, matrices, factor).max() <= 32 * offsets.shape[1]


class DensityKernel(Kernel):
    """A kernel for the log-densities of complete rows.

    Its features are minus half the squared Mahalanobis distances, shape ``(K, rows)``.
    """

    def __init__(self, means: Array, matrices: Array, factor: Any, data: Data) -> None:
        # The centre does not depend on the data, so no row affects the density of another.
        fast = build_feature_kernel(
            means, factor, None, centre := lax.stop_gradient(means.mean(axis=0)), data
        )
        self.factor, self._width = factor, fast.width
        self.accurate = lax.stop_gradient(is_density_accurate(fast.offsets, matrices, factor))
        self.operands = means, factor, centre, fast.coefficients(jnp.zeros_like(means[:, 0]))

    @property
    def width(self) -> int:
        return self._width

    def compute_features(self, chunk: Data) -> Array:
        return run_with_fallback(
            _compute_expanded_exponents,
            _compute_centred_exponents,
            self.accurate,
            chunk.x,
            *self.operands,
        )

    def build_log_joint(self, log_weights: Array) -> Callable[[Array], Array]:
        constant = (compute_log_normalizer(self.factor) + log_weights)[:, None]
        return lambda exponents: constant + exponents

    def compute_sums(self, features: Array, responsibilities: Array) -> Any:
        raise NotImplementedError("Statistics need the family's `kernel`.")


def _compute_expanded_exponents(
    x: Array, means: Array, factor: Any, centre: Array, coefficients: Array
) -> Any:
    """Return the exponents of `x` from the expanded quadratic, and whether they are valid."""
    y, d = x - centre[None], len(centre)
    if type(factor) is Diagonal and d >= 32:  # Wide rows cost more to transpose than to multiply.
        linear, squares = matmul(y, coefficients[:, 1:-d].T), matmul(y**2, coefficients[:, -d:].T)
        exponents = coefficients[:, :1] + (linear + squares).T
    else:
        features = factor.with_lengths if isinstance(factor, Shared) else factor.monomials
        exponents = matmul(coefficients, features(jnp.vstack([jnp.ones_like(y.T[:1]), y.T])))
    # A very distant row overflows to ∞ − ∞.
    return exponents, ~jnp.isnan(exponents[0].sum())


def _compute_centred_exponents(x: Array, means: Array, factor: Any, *_: Array) -> Array:
    """Return the exponents of `x` from its differences from `means`, without cancellation."""

    def compute_exponents(chunk: Data) -> Array:
        return -factor.compute_squared_lengths(chunk.x.T[None] - means[:, :, None]).T / 2

    return map_over_rows(
        compute_exponents, Data(None).replace_unchecked(x=x), get_chunk_size(means.size)
    ).T
