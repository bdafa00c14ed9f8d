"""Random partitions of rows, from which to start a fit."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.subsamples import column_moments
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide

MIN_WIDE_COLUMN_COUNT = 8


def seed_partition(
    key: Array,
    z: Array,
    weights: Array,
    k: int,
    *,
    spread_out: bool | Array,
    known: Array | None = None,
    used: Array | int | None = None,
) -> Array:
    """Draw `k` distinct rows as seeds, and label every row by the nearest seed.

    Args:
        key: A PRNG key.
        z: The rows in the metric of the distances, shape ``(d, n)``.
        weights: The row weights, shape ``(n,)``.
        k: The number of seeds.
        spread_out: Use greedy k-means++: draw a few candidates in proportion to their squared
            distance from the seeds so far, and keep the one that lowers the total most. Otherwise
            rows that are not yet seeds are drawn in proportion to their weights alone. It may be
            traced.
        known: Known labels, negative where unknown. Seed j is drawn from the rows labelled j or, if
            there are none, from the unlabelled rows.
        used: The number of seeds to draw, if fewer than `k`; it may be traced.
    """
    fractions = weights / weights.sum()
    candidate_count = 1 if spread_out is False else 2 + int(math.log(k))
    draws = draw_uniform(key, k, candidate_count).astype(z.dtype)

    def add_seed(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        min_distances, labels = state
        mass = fractions * jnp.where((j > 0) & spread_out, min_distances, jnp.sign(min_distances))
        if known is not None:
            labelled = jnp.where(known == j, fractions, 0)
            unlabelled = jnp.where(known >= 0, 0, mass)
            mass = jnp.where(
                labelled.any(), labelled, jnp.where(unlabelled.any(), unlabelled, mass)
            )
        cumulative = jnp.cumsum(mass)
        # The first seed is not chosen greedily: that would put it at the centre every time.
        target = jnp.where(j > 0, draws[j], draws[j, :1]) * cumulative[-1]
        candidates = jnp.argmax((cumulative[None] >= target[:, None]) & (mass[None] > 0), axis=1)
        distances = jnp.sum((z[None] - z.T[candidates][:, :, None]) ** 2, axis=1)
        costs = jnp.sum(fractions[None] * jnp.minimum(distances, min_distances[None]), axis=1)
        new_distances = distances[jnp.argmin(costs)]
        return jnp.minimum(new_distances, min_distances), jnp.where(
            new_distances < min_distances, j, labels
        )

    start = jnp.full(len(weights), jnp.inf, z.dtype), jnp.zeros(len(weights), int)
    return lax.fori_loop(0, k if used is None else used, add_seed, start)[1]


def build_assignment_weights(labels: Array, weights: Array, k: int) -> Array:
    """Return the ``(k, n)`` assignments: each row's weight under its label, and zero elsewhere."""
    return jnp.where(labels[None] == jnp.arange(k)[:, None], weights[None], 0)


def refine_partition(z: Array, weights: Array, labels: Array, k: int, n_steps: int) -> Array:
    """Return `labels` after `n_steps` of Lloyd's algorithm on the ``(d, n)`` points `z`.

    A step that would empty a cluster is skipped.
    """

    def step(_: Array, labels: Array) -> Array:
        assignments = build_assignment_weights(labels, weights, k)
        sizes = assignments.sum(axis=1, keepdims=True)
        centres = matmul(assignments, z.T) / sizes
        closeness = matmul(centres, z) - jnp.sum(centres**2, axis=1, keepdims=True) / 2
        new_labels = jnp.argmax(jnp.where(sizes > 0, closeness, -jnp.inf), axis=0).astype(
            labels.dtype
        )
        is_preserved = (build_assignment_weights(new_labels, weights, k).sum(axis=1) > 0) == (
            sizes[:, 0] > 0
        )
        return jnp.where(is_preserved.all(), new_labels, labels)

    return lax.fori_loop(0, n_steps, step, labels)


def draw_metric(key: Array, x: Array, weights: Array) -> Array:
    """Return the columns of `x` in a random metric in which to seed, shape ``(d, n)``.

    The columns are standardised. If they are many, two draws in three then scale each by a power of
    its negentropy, so that Gaussian noise columns do not hide the clusters in the others.
    """
    z = standardize_columns(x, weights)
    if len(z) < MIN_WIDE_COLUMN_COUNT:
        return z
    # Hyvärinen's (1998) approximation is bounded, and so is not dominated by outliers.
    terms = jnp.exp(-(z**2) / 2) * (weights / weights.sum())[None]
    is_observed = ~jnp.isnan(x.T) & jnp.any(z != 0, axis=1, keepdims=True)
    excess = terms - (weights / weights.sum())[None] * math.sqrt(0.5)
    negentropy = 7.41 * jnp.sum(z * terms, axis=1) ** 2
    negentropy += 33.67 * jnp.sum(jnp.where(is_observed, excess, 0), axis=1) ** 2
    draw = draw_uniform(key, 3, 4096)[-1, -1].astype(z.dtype)
    power = jnp.where(draw < 1 / 3, 0, draw)
    return z * ((safe_divide(negentropy, negentropy.max()) + 1e-6) ** power)[:, None]


def standardize_columns(x: Array, weights: Array) -> Array:
    """Return the columns of `x` with mean 0 and variance 1 under `weights`, shape ``(d, n)``.

    A missing value becomes 0.
    """
    mean, variance = column_moments(x, weights)
    centred = jnp.where(jnp.isnan(x.T), 0, x.T - mean[:, None])
    return centred * lax.rsqrt(jnp.where(variance > 0, variance, 1))[:, None]


def draw_uniform(key: Array, rows: int, columns: int) -> Array:
    """Return ``(rows, columns)`` uniform draws, by hashing a counter with `key`.

    The hash is MurmurHash3's finaliser. Compiling `jax.random.uniform` would take a tenth of the
    time of a first fit.
    """
    bits = jnp.asarray(np.arange(1, rows * columns + 1, dtype=np.uint32).reshape(rows, columns))
    for word in jax.random.key_data(key):
        bits = bits * np.uint32(0x9E3779B9) + word
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return (bits >> 8).astype(np.float32) / 2**24
