"""A Gaussian distribution over the latent vector of each row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.params import Params, cast
from jaxem.data.container import Data
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.utils.control import is_traced


class Gaussians(Params):
    """q(z_i) = N(means_i, covariances_i), of shapes ``(n, k)`` and ``(n, k, k)``."""

    means: Array
    covariances: Array

    def compute_entropies(self) -> Array:
        """Return the entropy of each row's Gaussian, shape ``(n,)``."""
        scales = linalg.diagonal(linalg.cholesky(self.covariances)[0])
        return jnp.sum(jnp.log(scales) + float(np.log(2 * np.pi * np.e)) / 2, axis=1)

    def compute_kl(self, other: Gaussians) -> Array:
        """Return KL(self ‖ other) for each row, shape ``(n,)``."""
        inverse = linalg.cholesky(other.covariances)[1]
        relative = matmul(inverse, linalg.cholesky(self.covariances)[0])
        offsets = matmul(inverse, (self.means - other.means)[:, :, None])[:, :, 0]
        terms = (jnp.sum(relative**2, axis=2) + offsets**2 - 1) / 2
        return jnp.sum(terms - jnp.log(linalg.diagonal(relative)), axis=1)

    def draw(self, keys: Array) -> Array:
        """Return one draw of every row for each of `keys`, shape ``(keys, n, k)``."""
        roots, means = linalg.cholesky(self.covariances)[0], self.means

        def draw_sample(key: Array) -> Array:
            noise = jax.random.normal(key, (*means.shape, 1), means.dtype)
            return means + matmul(roots, noise)[:, :, 0]

        return jax.lax.map(draw_sample, keys)


def check_gaussians(q: Any, data: Data, k: int) -> Gaussians:
    """Return a user's `q` in the dtype of `data`; raise unless it is valid for `k` dimensions."""
    if not isinstance(q, Gaussians):
        raise TypeError(f"q must be jaxem.Gaussians(means, covariances), not {type(q).__name__}.")
    actual, expected = (np.shape(q.means), np.shape(q.covariances)), (data.n_rows, k)
    if actual != (expected, (*expected, k)):
        raise ValueError(f"q has shapes {actual}, but must have {expected} and {(*expected, k)}.")
    q = cast(q, data.x.dtype)
    if not is_traced((q, data.weights)):
        valid = np.isfinite(q.means).all(axis=1) & np.isfinite(q.covariances).all(axis=(1, 2))
        valid &= np.linalg.eigvalsh(np.nan_to_num(q.covariances))[:, 0] > 0
        if data.weights is not None:
            valid |= np.asarray(data.weights) == 0
        if not valid.all():
            raise ValueError(
                f"row {valid.argmin()} of q must be finite, with a positive definite covariance."
            )
    return q
