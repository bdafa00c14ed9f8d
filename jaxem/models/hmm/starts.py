"""Initialisation of a hidden Markov model from a random partition of subsampled steps."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms.markov import Chain
from jaxem.algorithms.seeding import draw_uniform, standardize_columns
from jaxem.data.container import Data
from jaxem.data.missing import mask_empty_rows
from jaxem.data.subsamples import subsample_windows
from jaxem.numerics.linalg import matmul

# A step of a slowly switching chain may be far less informative than a row of a mixture.
SAMPLE_STEPS = 16384


def start_sample(data: Data, k: int) -> Data:
    """Return a subsample of the steps of `data`, in time order, to partition into `k` states."""
    return mask_empty_rows(subsample_windows(data, max(SAMPLE_STEPS, 64 * k)))


def draw_window_features(key: Array, points: Array, weights: Array) -> tuple[Array, Array]:
    """Return standardised `points` or, with probability 1/2, their moving-window features.

    The features measure the level, dispersion and lag-1 autocorrelation in a window. One step may
    be uninformative about its regime, as when regimes differ only in variance.

    Returns:
        The features of each step, and whether they come from windows.
    """
    z, n = standardize_columns(points, weights).T, len(points)
    z, index = jnp.where(weights[:, None] > 0, z, 0), jnp.arange(n)
    end = jnp.max(jnp.where(weights > 0, index, 0)) + 1  # Later rows are padding.
    draw = draw_uniform(key, 2, 64)[1, -4:].astype(z.dtype)
    radius = jnp.where(
        draw[0] < 0.5, 0, jnp.minimum(end.astype(z.dtype) / 10, 128) ** jnp.sqrt(draw[1])
    ).astype(np.int32)
    # Standardisation would undo any scaling, so each feature block is either kept or zeroed.
    block_mask = (
        (radius == 0) | (draw[2] < 0.6),
        (radius > 0) & (draw[2] > 0.3),
        (radius > 0) & (draw[3] < 0.3),
    )
    blocks = z, jnp.abs(z), jnp.tanh(z * jnp.pad(z[:-1], ((1, 0), (0, 0))))
    features = jnp.hstack(
        [jnp.where(kept, block, 0) for kept, block in zip(block_mask, blocks, strict=True)]
    )
    cumulative_sums = jnp.pad(jnp.cumsum(features, axis=0), ((1, 0), (0, 0)))
    low, high = jnp.maximum(index - radius, 0), jnp.minimum(index + radius + 1, end)
    features = jnp.where(
        radius == 0,
        features,
        (cumulative_sums[high] - cumulative_sums[low]) / jnp.maximum(high - low, 1)[:, None],
    )
    return features, radius > 0


def sort_by_time(assignments: Array, sample: Data) -> Array:
    """Return the clusters of `assignments` sorted by mean time, for a left-to-right chain."""
    time_indices = sample.sequence_steps.position.astype(assignments.dtype)[None]
    return assignments[
        jnp.argsort(jnp.sum(assignments * time_indices, axis=1) / assignments.sum(axis=1))
    ]


def estimate_chain(key: Array, assignments: Array, sample: Data) -> Chain:
    """Return a `Chain` from the transitions of the partition `assignments`, shape ``(K, steps)``.

    The transition probabilities are smoothed so that none is zero.
    """
    k = len(assignments)
    transitions = matmul(
        assignments,
        jnp.where(sample.sequence_steps.linked[None], jnp.roll(assignments, -1, 1), 0).T,
    )
    transitions /= jnp.maximum(transitions.sum(axis=1, keepdims=True), 1e-30)
    # Constant smoothing would erase the persistence that alone identifies poorly separated regimes.
    switch_rate = 1 - jnp.trace(transitions) / k
    smoothing = jnp.clip(2 * switch_rate, 0.01, 1)
    transitions += (
        smoothing * (0.1 + 0.2 * draw_uniform(key, k + 1, k)[1:].astype(assignments.dtype)) / k
    )
    return Chain(
        jnp.full(k, 1 / k, assignments.dtype), transitions / transitions.sum(axis=1, keepdims=True)
    )
