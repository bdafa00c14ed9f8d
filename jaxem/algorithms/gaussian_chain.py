"""Gaussian distributions over paths, as a Markov chain that runs backwards in time."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.softmax import expectation
from jaxem.data.chunks import get_chunk_size, sum_over_rows
from jaxem.data.container import Data
from jaxem.data.segments import Steps
from jaxem.data.sequences import PerStep
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul


class GaussianChain(PerStep):
    """q(z_t | z_t+1) = N(means_t + gains_t (z_t+1 − means_t+1), spreads_t).

    Attributes:
        means: E[z_t], shape ``(steps, k)``: for a posterior, given the whole sequence.
        covariances: Cov(z_t) under the distribution of `means`, shape ``(steps, k, k)``.
        filtered_means: E[z_t] given the sequence up to step t.
        filtered_covariances: Cov(z_t) given the sequence up to step t.
        gains: The smoother gains; zeros in the last step of a sequence.
        spreads: The conditional covariances Cov(z_t | z_t+1).
    """

    means: Array
    covariances: Array
    filtered_means: Array
    filtered_covariances: Array
    gains: Array
    spreads: Array

    @property
    def cross_covariances(self) -> Array:
        """Return Cov(z_t, z_t+1), shape ``(steps − 1, k, k)``; zeros where a sequence ends."""
        return matmul(self.gains[..., :-1, :, :], self.covariances[..., 1:, :, :])

    def factorize_covariances(self, used: Array) -> tuple[Array, Array]:
        """Return the Cholesky factors of `spreads` and their inverses; I where not `used`."""
        identity = jnp.eye(self.means.shape[1], dtype=self.means.dtype)[None]
        return linalg.cholesky(jnp.where(used[:, None, None], self.spreads, identity))


def later(values: Array) -> Array:
    """Return `values` at each step's successor; undefined in the last step of a sequence."""
    return jnp.roll(values, -1, axis=0)


def _compute_log_scales(roots: Array) -> Array:
    return jnp.log(linalg.diagonal(roots)).sum(axis=1)


def entropy(q: GaussianChain, data: Data) -> Array:
    """Return H(q), by the chain rule."""
    k = q.means.shape[1]

    def term(chunk: Data, q: GaussianChain) -> Array:
        entropies = (
            _compute_log_scales(q.factorize_covariances(chunk.weights > 0)[0])
            + k * math.log(2 * math.pi * math.e) / 2
        )
        return expectation(chunk.weights, entropies)

    return sum_over_rows(term, data, get_chunk_size(8 * k * k), q)


def kl(q: GaussianChain, p: GaussianChain, data: Data) -> Array:
    """Return KL(q ‖ p), the sum of the expected divergences of their conditionals."""
    k = q.means.shape[1]

    def term(chunk: Data, q: GaussianChain, p: GaussianChain, *next_moments: Array) -> Array:
        (q_root, _) = q.factorize_covariances(chunk.weights > 0)
        (p_root, inverse) = p.factorize_covariances(chunk.weights > 0)
        offsets = (q.means - p.means)[..., None] - matmul(p.gains, next_moments[0][..., None])
        slopes = matmul(inverse, q.gains - p.gains)
        squares = matmul(inverse, q_root) ** 2 + matmul(slopes, next_moments[1]) * slopes
        squares = squares.sum(axis=(1, 2)) + jnp.sum(matmul(inverse, offsets) ** 2, axis=(1, 2))
        return expectation(
            chunk.weights,
            (squares - k) / 2 + _compute_log_scales(p_root) - _compute_log_scales(q_root),
        )

    next_moments = later(q.means - p.means), later(q.covariances)
    return sum_over_rows(term, data, get_chunk_size(16 * k * k), q, p, *next_moments)


def draw(q: GaussianChain, roots: Array, key: Array, steps: Steps) -> Array:
    """Draw one path from `q`, given the Cholesky factors `roots` of `q.spreads`."""
    noise = matmul(roots, jax.random.normal(key, (*q.means.shape, 1), q.means.dtype))

    def step(next_offset: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return (offset := matmul(row[0], next_offset) + row[1]), offset[:, 0]

    return q.means + steps.scan(step, jnp.zeros_like(noise[0]), (q.gains, noise), reverse=True)
