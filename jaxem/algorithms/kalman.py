"""A square-root Kalman filter and smoother, for concatenated sequences.

No covariance is ever a difference of two others, so all stay positive definite in float32, even
with a vague prior and precise observations. Observations are whitened: y_t = W_t z_t + N(0, I).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.algorithms.covariance_maps import CongruenceMap, RiccatiMap
from jaxem.algorithms.gaussian_chain import GaussianChain
from jaxem.algorithms.parallel_scan import (
    AffineMap,
    compute_states,
    run_recursion,
    should_scan_in_parallel,
)
from jaxem.data.segments import Steps
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul, orthonormalize, symmetrize, triangularize
from jaxem.utils.control import batch_any


class Dynamics(NamedTuple):
    """The state equation z_t = matrix z_t−1 + drift_t + noise.

    In the first step of a sequence, z_t = drift_t + initial noise. The covariances are given by
    their lower Cholesky factors.
    """

    matrix: Array
    root: Array
    inverse_root: Array
    initial_root: Array


class Readings(NamedTuple):
    """The inputs of the filter at each step.

    Attributes:
        drifts: The offsets of the state equation, shape ``(steps, k)``.
        values: The whitened observations y, shape ``(steps, d)``.
        loadings: W, shape ``(steps, d, k)``, or ``(d, k)`` if it never changes.
        changed: Whether W differs from the previous step's.
    """

    drifts: Array
    values: Array
    loadings: Array
    changed: Array


class Gains(NamedTuple):
    """The quantities of one filter step that do not depend on the observed values.

    Attributes:
        basis: The orthonormalised rows of [(W S)ᵀ, I], for the root S of the predicted covariance.
        root: A square root of the filtered covariance.
        next_root: A square root of the next step's predicted covariance.
        backward: The filtered covariance, and the gain and covariance of z_t given z_t+1.
        log_scale: −½ ln |I + W S Sᵀ Wᵀ|.
        memory: The sensitivity of the covariance to its value at the last step where it changed.
    """

    basis: Array
    root: Array
    next_root: Array
    backward: Array
    log_scale: Array
    memory: Array


class Filtered(NamedTuple):
    """The predicted and filtered means, `Gains.backward`, and ln p(y_t | y_1…t−1) + d ln √2π."""

    predicted: Array
    means: Array
    backward: Array
    scores: Array


def _compute_gains(dynamics: Dynamics, predicted: Array, loadings: Array, memory: Array) -> Gains:
    k = len(predicted)
    identity = jnp.eye(k, dtype=predicted.dtype)
    basis = orthonormalize(jnp.hstack([matmul(loadings, predicted).T, identity]))
    shrink = basis[:, -k:]
    root = matmul(predicted, shrink.T)

    # z_t+1 is linear in the noise of z_t and in the transition noise, with coefficients `rows`.
    # The residual of z_t after projection onto `rows` gives Cov(z_t | z_t+1).
    rows = jnp.hstack([matmul(dynamics.matrix, root), dynamics.root])
    next_basis = orthonormalize(rows)
    next_root, shared = jnp.tril(matmul(rows, next_basis.T)), matmul(root, next_basis[:, :k].T)
    residual = jnp.pad(root, ((0, 0), (0, k))) - matmul(shared, next_basis)
    gain = matmul(shared, matmul(next_basis[:, k:], dynamics.inverse_root))
    backward = jnp.stack([matmul(root, root.T), gain, matmul(residual, residual.T)])

    has_changed = jnp.any(jnp.abs(jnp.diag(next_root) / jnp.diag(predicted) - 1) > 0.01)
    memory = jnp.where(has_changed, identity, matmul(matmul(next_basis[:, :k], shrink), memory))
    log_scale = jnp.log(jnp.diag(shrink)).sum()
    return Gains(basis, root, next_root, backward, log_scale, lax.stop_gradient(memory))


class _MeanFilter(NamedTuple):
    """The recursion of the filtered means, given the `Gains` of each step.

    A row holds whether the step starts a sequence, its drift, y, W and its `Gains`.
    """

    matrix: Array

    def step(self, mean: Array, row: tuple[Any, ...]) -> tuple[Array, Filtered]:
        is_first, drift, y, loadings, gains = row
        predicted = drift + jnp.where(is_first, 0, _apply(self.matrix, mean))
        innovation = y - _apply(loadings, predicted)
        observed, latent = jnp.split(gains.basis, [len(y)], axis=1)
        projection = _apply(observed, innovation)
        mean = predicted + _apply(gains.root, projection)
        # The squared distance of (innovation, 0) from the span of the basis.
        distance = jnp.sum((innovation - _apply(observed.T, projection)) ** 2)
        distance += jnp.sum(_apply(latent.T, projection) ** 2)
        return mean, Filtered(predicted, mean, gains.backward, gains.log_scale - distance / 2)

    def build_map(self, row: tuple[Any, ...]) -> AffineMap:
        is_first, drift, y, loadings, gains = row
        correction = matmul(gains.root, matmul(gains.basis[:, : len(y)], loadings))
        matrix = jnp.where(is_first, 0, self.matrix - matmul(correction, self.matrix))
        return AffineMap(matrix, self.step(jnp.zeros_like(drift), row)[0])


class _CovarianceFilter(NamedTuple):
    """The recursion of the predicted covariances' roots.

    A row holds whether the step starts a sequence, and W of the previous step, or None if W is the
    constant `loadings`.
    """

    dynamics: Dynamics
    loadings: Array | None

    def step(self, root: Array, row: tuple[Array, Any]) -> tuple[Array, Array]:
        is_first, loadings = row[0], row[1] if self.loadings is None else self.loadings
        # Another sequence's values must not reach the derivatives, as they may be non-finite.
        root = jnp.where(is_first, self.dynamics.initial_root, root)
        next_root = _compute_gains(self.dynamics, root, loadings, root).next_root
        return (root := jnp.where(is_first, root, next_root)), root

    def build_map(self, row: tuple[Array, Any]) -> RiccatiMap:
        is_first, loadings = row[0], row[1] if self.loadings is None else self.loadings
        return RiccatiMap(
            jnp.where(is_first, 0, self.dynamics.matrix),
            jnp.where(is_first, self.dynamics.initial_root, self.dynamics.root),
            jnp.where(is_first, 0, triangularize(loadings.T)),
        )


def forward(dynamics: Dynamics, readings: Readings, steps: Steps) -> Filtered:
    """Run the Kalman filter."""
    is_parallel = should_scan_in_parallel(steps, len(dynamics.matrix))
    return (_filter_in_parallel if is_parallel else _filter_in_order)(dynamics, readings, steps)


def _filter_in_parallel(dynamics: Dynamics, readings: Readings, steps: Steps) -> Filtered:
    """Compute the covariances of all steps by one associative scan, and the means by another."""
    loadings, k = readings.loadings, len(dynamics.matrix)
    if loadings.ndim == 3:
        recursion, previous = _CovarianceFilter(dynamics, None), jnp.roll(loadings, 1, axis=0)
    else:
        recursion, previous = _CovarianceFilter(dynamics, loadings), None
        loadings = jnp.broadcast_to(loadings, (len(steps.position), *loadings.shape))
    roots = compute_states(recursion, (steps.first, previous), steps.first)
    gains = jax.vmap(partial(_compute_gains, dynamics))(roots, loadings, roots)
    rows = steps.first, readings.drifts, readings.values, loadings, gains
    return run_recursion(_MeanFilter(dynamics.matrix), readings.drifts[0], rows, steps, k)


def _filter_in_order(dynamics: Dynamics, readings: Readings, steps: Steps) -> Filtered:
    """Scan the steps in order. Once the covariances have converged, steps reuse their `Gains`."""
    d, k = readings.loadings.shape[-2:]
    varying, dtype = readings.loadings.ndim == 3, readings.values.dtype
    identity, tolerance = np.eye(k, dtype=dtype), float(jnp.finfo(dtype).eps) / 100
    mean_filter = _MeanFilter(dynamics.matrix)

    def step(state: tuple[Array, Gains], row: tuple[Array, ...]) -> tuple[tuple, Filtered]:
        (mean, gains), (is_first, needs_reset, is_valid, drift, y, loadings) = state, row
        loadings = loadings if varying else readings.loadings

        def recompute_gains() -> Gains:
            predicted = jnp.where(is_first, dynamics.initial_root, gains.next_root)
            return _compute_gains(
                dynamics, predicted, loadings, jnp.where(needs_reset, identity, gains.memory)
            )

        needs_update = is_valid & (needs_reset | ~(jnp.sum(gains.memory**2) < tolerance))
        gains = lax.cond(batch_any(needs_update), recompute_gains, lambda: gains)
        mean, filtered = mean_filter.step(mean, (is_first, drift, y, loadings, gains))
        return (mean, gains), filtered

    unit = jnp.asarray(identity)
    initial_gains = Gains(
        jnp.eye(k, d + k, d, dtype), unit, unit, jnp.stack([unit] * 3), unit[0, 0], unit
    )
    flags = steps.first, steps.first | readings.changed, steps.position >= 0
    rows = *flags, readings.drifts, readings.values, readings.loadings if varying else None
    return steps.scan(jax.checkpoint(step, prevent_cse=False), (unit[0], initial_gains), rows)


class _MeanSmoother(NamedTuple):
    """The recursion of the smoothed means less the predicted ones, which runs backwards.

    A row holds whether the step has a next one, its gain, and its filtered and predicted means.
    """

    def step(self, next_correction: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        linked, gain, mean, predicted = row
        mean += jnp.where(linked, _apply(gain, next_correction), 0)
        return mean - predicted, mean

    def build_map(self, row: tuple[Array, ...]) -> AffineMap:
        _, gain, mean, predicted = row
        return AffineMap(gain, mean - predicted)


class _CovarianceSmoother(NamedTuple):
    """The recursion of the smoothed covariances. A row holds a gain and Cov(z_t | z_t+1)."""

    def step(self, next_covariance: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        gain, conditional = row
        covariance = conditional + matmul(matmul(gain, next_covariance), gain.T)
        return covariance, covariance

    def build_map(self, row: tuple[Array, Array]) -> CongruenceMap:
        return CongruenceMap(*row)


def smooth(filtered: Filtered, steps: Steps) -> GaussianChain:
    """Return the posterior, by the Rauch-Tung-Striebel recursion, only ever adding covariances."""
    linked, filtered_covariances = steps.linked[:, None, None], filtered.backward[:, 0]
    gains = jnp.where(linked, filtered.backward[:, 1], 0)
    conditionals = jnp.where(linked, filtered.backward[:, 2], filtered_covariances)
    run_backwards = partial(run_recursion, steps=steps, state_size=gains.shape[1], reverse=True)
    rows = steps.linked, gains, filtered.means, filtered.predicted
    means = run_backwards(_MeanSmoother(), jnp.zeros_like(filtered.means[0]), rows)
    covariances = run_backwards(
        _CovarianceSmoother(), jnp.zeros_like(gains[0]), (gains, conditionals)
    )
    return GaussianChain(
        means,
        symmetrize(covariances),
        filtered.means,
        filtered_covariances,
        gains,
        conditionals,
    )


def forward_shared(dynamics: Dynamics, readings: Readings, length: int) -> Filtered:
    """Run `forward` on sequences of equal `length` without missing values.

    The sequences share `Filtered.backward`, which has only `length` rows.
    """

    def filter_sequence(drifts: Array, values: Array) -> tuple[Array, ...]:
        sequence_readings = Readings(drifts, values, readings.loadings, jnp.zeros(length, bool))
        return tuple(forward(dynamics, sequence_readings, _sequence(length)))

    return Filtered(*_map_over_sequences(filter_sequence, (0, 0, None, 0), length, *readings[:2]))


def smooth_shared(filtered: Filtered) -> GaussianChain:
    """Run `smooth` on a result of `forward_shared`.

    The means have a row for every step of every sequence. The other fields are shared, and have the
    length of one sequence.
    """
    steps = _sequence(len(filtered.backward))

    def smooth_sequence(predicted: Array, means: Array) -> tuple[Array, ...]:
        q = smooth(filtered._replace(predicted=predicted, means=means), steps)
        return tuple(jax.tree.leaves(q))

    axes = 0, None, 0, None, None, None
    return GaussianChain(
        *_map_over_sequences(smooth_sequence, axes, steps.max_length, *filtered[:2])
    )


def _sequence(length: int) -> Steps:
    return Steps(jnp.arange(length), jnp.zeros(length, int), 1, length)


def _map_over_sequences(function: Callable[..., Any], axes: Any, length: int, *rows: Array) -> Any:
    """Map `function` over concatenated sequences; `axes` has None for each shared output."""
    outputs = jax.vmap(function, out_axes=axes)(*(a.reshape(-1, length, a.shape[1]) for a in rows))
    pairs = zip(outputs, axes, strict=True)
    return [output if axis is None else lax.collapse(output, 0, 2) for output, axis in pairs]


def _apply(matrix: Array, vector: Array) -> Array:
    # Over many sequences, both of these are faster than a `sum` of the product.
    if len(vector) <= 16:
        return linalg.dot(matrix, vector[None], axis=1)
    return matmul(matrix, vector[:, None])[:, 0]
