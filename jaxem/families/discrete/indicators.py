"""The E-step for categorical columns, as two matrix products."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.container import Data
from jaxem.families.base import Kernel
from jaxem.numerics.linalg import matmul, matmul_transposed
from jaxem.numerics.special import safe_log

# A finite substitute for ln 0, since `0 * -inf` in a matrix product would give NaN.
_LOG_ZERO = -1e30


def encode_one_hot(x: Array, sizes: tuple[int, ...]) -> Array:
    """Return the one-hot encoding of `x`, shape ``(sum(sizes), rows)``.

    `sizes` holds the category count of each column. Every indicator of a missing value is 0.
    """
    columns = np.repeat(np.arange(len(sizes)), sizes)
    codes = np.concatenate([np.arange(size, dtype=x.dtype) for size in sizes])
    return (x.T[columns] == codes[:, None]).astype(x.dtype)


class IndicatorKernel(Kernel):
    """A kernel for probabilities of shape ``(K, indicators)``.

    Its statistics are the expected counts of the indicators in each component.
    """

    def __init__(self, probabilities: Array, sizes: tuple[int, ...]) -> None:
        self.logs, self.sizes = jnp.maximum(safe_log(probabilities), _LOG_ZERO), sizes

    @property
    def width(self) -> int:
        return sum(self.logs.shape)

    def compute_features(self, chunk: Data) -> Array:
        return encode_one_hot(chunk.x, self.sizes)

    def build_log_joint(self, log_weights: Array) -> Callable[[Array], Array]:
        def log_joint(features: Array) -> Array:
            logs = matmul(self.logs, features)
            return jnp.where(logs < _LOG_ZERO / 2, -jnp.inf, logs) + log_weights[:, None]

        return log_joint

    def compute_sums(self, features: Array, responsibilities: Array) -> tuple[Array, Array]:
        return responsibilities.sum(axis=-1), matmul_transposed(responsibilities, features)
