"""The curvature of a block's Q, estimated from as small a sample of rows as is reliable.

The sample grows by batches until its two halves agree, so that a parameter which depends on a few
rare rows gets a large sample, and the usual one a small sample.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.newton.objective import BlockQ, FreeCoordinates
from jaxem.numerics.linalg import matmul
from jaxem.numerics.newton import (
    MAX_DENSE_SIZE,
    has_unresolved_direction,
    make_positive_definite,
    replace_unusable_scales,
)
from jaxem.numerics.special import safe_divide
from jaxem.utils.control import batch_any, batched_map

_BATCH_ROW_COUNT = 256
_MIN_ROWS_PER_COORDINATE = 8

# The number of random vectors that estimate the diagonal of a matrix too large to form.
_PROBE_COUNT = 8


class _Sums(NamedTuple):
    """Sums over sampled rows.

    Attributes:
        weight: The total weight.
        information: The negative Hessian, or None if it is too large to form.
        score_products: The outer products of the rows' gradients, or their diagonal if so.
        min_diagonal: A floor for the diagonal of `information`; see `_sum_batch`.
        scores: The weighted gradients of the rows of a batch, shape ``(coordinates, rows)``.
    """

    weight: Array
    information: Any
    score_products: Array
    min_diagonal: Any = None
    scores: Any = None


class Estimate(NamedTuple):
    """An estimate of the curvature.

    Attributes:
        curvature: A positive definite matrix, or its diagonal if it is too large to form.
        batch_count: The number of batches in the sample.
        is_unresolved: The result of `has_unresolved_direction`.
        is_flat: For each coordinate, whether Q is piecewise linear in it.
    """

    curvature: Array
    batch_count: Array
    is_unresolved: Array
    is_flat: Array


class SampledCurvature:
    """The negative Hessian of Q plus the log prior, at the origin of `coordinates`.

    Attributes:
        is_dense: Whether `estimate` returns a matrix. If not, `multiply` takes its place.
    """

    def __init__(self, q: BlockQ, coordinates: FreeCoordinates) -> None:
        self._q, self._coordinates, self._size = q, coordinates, len(coordinates.zero)
        self._row_count = len(jax.tree.leaves(q.rows)[0])
        self._batch_size = min(self._row_count, _BATCH_ROW_COUNT)
        self._batch_count = -(-self._row_count // self._batch_size)
        self.is_dense = self._size <= MAX_DENSE_SIZE

    def estimate(self, gradient: Array, sample_factor: Array) -> Estimate:
        """Return the curvature from a sample that is large enough.

        Args:
            gradient: The gradient of Q on all the rows.
            sample_factor: The factor by which to increase the minimum sample size.
        """
        # A product with the Hessian costs about twice as much as a gradient.
        min_rows = max(_MIN_ROWS_PER_COORDINATE * self._size, self._row_count // (4 * self._size))
        min_count = sample_factor * max(min_rows // _BATCH_ROW_COUNT, 2)
        sum_batch = jax.jit(self._sum_batch)

        def add_batch(carry: tuple[Array, _Sums, _Sums]) -> tuple[Array, _Sums, _Sums]:
            index, half, other_half = carry
            return index + 1, other_half, jax.tree.map(jnp.add, half, sum_batch(index))

        def should_continue(carry: tuple[Array, _Sums, _Sums]) -> Array:
            is_enough = (carry[0] >= min_count) & self._is_reliable(gradient, *carry[1:])
            return batch_any(~is_enough) & (carry[0] < self._batch_count)

        count = jnp.int32(0)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sum_batch, count))
        count, *halves = lax.while_loop(should_continue, add_batch, (count, zeros, zeros))
        sums = jax.tree.map(jnp.add, *halves)
        scale = safe_divide(self._q.total_weight, sums.weight)
        if not self.is_dense:
            diagonal = replace_unusable_scales(scale * sums.score_products)
            return Estimate(diagonal, count, jnp.array(False), jnp.zeros(self._size, bool))
        # A log-density such as −|x − μ| has no curvature, but its scores give the information.
        is_flat = jnp.diag(sums.information) == 0
        matrix = jnp.where(is_flat[:, None] | is_flat[None], 0, sums.information)
        matrix += jnp.where(is_flat[:, None] & is_flat[None], sums.score_products, 0)
        diagonal = jnp.diag(matrix)
        matrix += jnp.diag(
            jnp.where(jnp.abs(diagonal) < sums.min_diagonal, sums.min_diagonal - diagonal, 0)
        )
        prior_hessian = jax.jacfwd(jax.grad(self._compute_log_prior))(self._coordinates.zero)
        matrix = scale * matrix - prior_hessian
        is_unresolved = has_unresolved_direction(matrix, sums.scores)
        return Estimate(make_positive_definite(matrix), count, is_unresolved, is_flat)

    def multiply(self, vector: Array, batch_count: Array) -> Array:
        """Return the product with `vector` of the negative Hessian on `batch_count` batches."""

        def differentiate(function: Callable[[Array], Array]) -> Array:
            return jax.jvp(jax.grad(function), (self._coordinates.zero,), (vector,))[1]

        def add_batch(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            index, weight, product = carry
            weights, compute_terms = self._build_terms(index)
            product += differentiate(lambda point: jnp.sum(weights * compute_terms(point)))
            return index + 1, weight + weights.sum(), product

        start = jnp.int32(0), jnp.zeros((), vector.dtype), jnp.zeros_like(vector)
        _, weight, product = lax.while_loop(
            lambda carry: batch_any(carry[0] < batch_count), add_batch, start
        )
        scale = safe_divide(self._q.total_weight, weight)
        return -scale * product - differentiate(self._compute_log_prior)

    def _compute_log_prior(self, vector: Array) -> Array:
        return jnp.asarray(self._q.log_prior(self._coordinates.to_params(vector)), vector.dtype)

    def _build_terms(self, index: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return the weights of batch `index`, and its terms as a function of the coordinates."""
        # A stride of the golden ratio spreads every prefix of the batches evenly over the rows.
        n, size = self._row_count, self._batch_size
        stride = next(s for s in range(int(0.618 * n) + 1, 2 * n) if math.gcd(s, n) == 1)
        starts = np.arange(self._batch_count, dtype=np.int64) * (size * stride % n) % n
        offsets = (np.arange(size, dtype=np.int64) * stride % n).astype(np.int32)
        indices = (jnp.asarray(starts, np.int32)[index] + offsets) % n
        weights, compute_terms = self._q.build_terms(
            jax.tree.map(lambda leaf: jnp.asarray(leaf)[indices], self._q.rows)
        )
        weights = jnp.where(index * size + np.arange(size) < n, weights, 0)

        def compute_used_terms(vector: Array) -> Array:
            return jnp.where(weights == 0, 0, compute_terms(self._coordinates.to_params(vector)))

        return weights, compute_used_terms

    def _sum_batch(self, index: Array) -> _Sums:
        (weights, compute_terms), zero = self._build_terms(index), self._coordinates.zero
        if not self.is_dense:
            signs = np.random.default_rng(0).choice([-1, 1], (_PROBE_COUNT, len(weights)))
            probes = signs.astype(zero.dtype) * jnp.sqrt(weights)[None]
            (scores,) = jax.vmap(jax.vjp(compute_terms, zero)[1])(probes)
            return _Sums(weights.sum(), None, jnp.mean(scores**2, axis=0))

        def compute_gradient_and_terms(vector: Array) -> tuple[Array, Array]:
            terms, pull_back = jax.vjp(compute_terms, vector)
            return pull_back(weights)[0], terms

        (_, terms), (hessian, scores) = batched_map(
            lambda direction: jax.jvp(compute_gradient_and_terms, (zero,), (direction,)),
            jnp.eye(self._size, dtype=zero.dtype),
            16,
        )
        scores *= jnp.sqrt(weights)[None]
        # In a linear tail a log-density has almost no curvature. With this floor, a step predicts a
        # gain of no more than a few times the magnitude of the log-density itself.
        min_diagonal = jnp.sum(scores**2 / (4 + 4 * jnp.abs(terms)), axis=1)
        return _Sums(weights.sum(), -hessian, matmul(scores, scores.T), min_diagonal, scores)

    def _is_reliable(self, gradient: Array, *halves: _Sums) -> Array:
        """Return whether the `halves` of a sample agree, and have rows for every coordinate."""
        squares = [
            jnp.diag(h.score_products) if self.is_dense else h.score_products for h in halves
        ]
        is_unreliable = (squares[0] + squares[1] == 0) & (gradient != 0)
        if self.is_dense:
            first, second = (jnp.diag(half.information) for half in halves)
            tolerance = (jnp.abs(first) + jnp.abs(second)) / 2 + jnp.minimum(*squares) / 4
            is_unreliable |= jnp.abs(first - second) > tolerance
        return ~is_unreliable.any()
