"""Perturbations of the partition that a fit implies, from which to escape a local maximum."""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms.merge_split import apply_ranked_moves
from jaxem.algorithms.seeding import build_assignment_weights, draw_uniform, standardize_columns
from jaxem.numerics.linalg import matmul

# With fewer components, a round of random moves tries most merges and splits.
_MIN_RANKED_COMPONENT_COUNT = 5

_MAX_ROW_EVIDENCE = 6

_DRAW_COUNT = 7
_PROJECTION_COUNT = 3


class _Kind(IntEnum):
    """The kinds of random move. All but the first give a group of rows to a removed component."""

    TEMPERING = 0
    """Draw every label from a tempered posterior, which frees rows that bias their component."""
    BISECTION = 1
    """The rows of a component that are nearer to one of two of its rows."""
    OUTLYING_BALL = 2
    """The rows nearest to a row of low density."""
    ELLIPSOID = 3
    """The rows nearest to a row of a component, in a random metric."""
    SUBSET = 4
    """A few random rows of a component."""


# The probability of each kind. On few rows, the best maxima often have a small, thin component.
_MAX_FEW_ROWS = 2000
_PROBABILITIES_ON_FEW_ROWS = 0.1, 0.1, 0.15, 0.4, 0.25
_PROBABILITIES_ON_MANY_ROWS = 0.1, 0.3, 0.45, 0.15, 0


class _Draws(NamedTuple):
    """The random numbers of a move: uniform scalars, a ``(3, d)`` projection, and Gumbel draws."""

    ranking: Array
    kind: Array
    removal: Array
    split: Array
    size: Array
    first_row: Array
    second_row: Array
    projection: Array
    gumbel: Array


def _draw_move(key: Array, x: Array, k: int) -> _Draws:
    # The rows draw last, so that padding does not change the move.
    count = _DRAW_COUNT + _PROJECTION_COUNT * (x.shape[1] + 1)
    uniform = draw_uniform(key, 1, count + len(x) * k)[0].astype(x.dtype)
    entries = uniform[_DRAW_COUNT:count].reshape(_PROJECTION_COUNT, -1)
    projection = (entries[:, 1:] - 0.5) * 30 ** entries[:, :1]
    gumbel = -jnp.log(1e-9 - jnp.log1p(-uniform[count:].reshape(-1, k).T))
    return _Draws._make([*uniform[:_DRAW_COUNT], projection, gumbel])


def perturb_partition(
    key: Array,
    x: Array,
    weights: Array,
    log_joint: Array,
    used: Array | None = None,
    *,
    must_bisect: Array | bool = False,
) -> Array:
    """Return the labels of the rows after a local move.

    It makes either one random move or, more often the more components there are, all the merges and
    splits that are estimated to gain.

    Args:
        key: A PRNG key.
        x: Rows, shape ``(n, d)``.
        weights: The row weights, shape ``(n,)``.
        log_joint: ln p(x_i, k), shape ``(K, n)``.
        used: The number of components that may have rows, if fewer than K. If the last of them is
            empty, the move gives it rows.
        must_bisect: Whether the random move is to split a component in two halves.
    """
    k = len(log_joint)
    draws = _draw_move(key, x, k)
    labels = _apply_random_move(draws, x, weights, log_joint, used, must_bisect)
    if k < _MIN_RANKED_COMPONENT_COUNT:
        return labels
    ranked_fraction = max(1 - _MIN_RANKED_COMPONENT_COUNT / k, 0.25)
    is_used = jnp.arange(k) < (k if used is None else used)
    ranked_labels, move_count = apply_ranked_moves(draws.gumbel[0], x, weights, log_joint, is_used)
    return jnp.where((move_count > 0) & (draws.ranking < ranked_fraction), ranked_labels, labels)


def _apply_random_move(
    draws: _Draws,
    x: Array,
    weights: Array,
    log_joint: Array,
    used: Array | None,
    must_bisect: Array | bool,
) -> Array:
    """Return the labels after a move of a random `_Kind`.

    The removed component is likely to be one whose rows the others explain nearly as well, and the
    component that loses rows is likely to be a large one that explains them badly.
    """
    k, row_count = len(log_joint), jnp.sum(weights > 0, dtype=x.dtype)
    active_count = k if used is None else used.astype(x.dtype)
    index = jnp.arange(k)[:, None]
    has_few_rows = row_count <= _MAX_FEW_ROWS
    thresholds = np.cumsum([_PROBABILITIES_ON_FEW_ROWS, _PROBABILITIES_ON_MANY_ROWS], axis=1)
    kind = jnp.sum(draws.kind >= jnp.where(has_few_rows, thresholds[0], thresholds[1])[:-1])

    def sum_by_cluster(labels: Array, values: Array) -> Array:
        weighted_values = jnp.where(weights > 0, weights * values, 0)
        return build_assignment_weights(labels, weighted_values, k).sum(axis=1)

    def select_component(costs: Array, draw: Array) -> Array:
        order = jnp.argsort(jnp.where(index[:, 0] < active_count, costs, jnp.inf))
        return order[(active_count * draw**2).astype(int)]

    tempered_labels = jnp.argmax(log_joint + 2 * 8**draws.size * draws.gumbel, axis=0)
    labels, log_density = jnp.argmax(log_joint, axis=0), log_joint.max(axis=0)
    runner_up = jnp.where(labels[None] == index, -jnp.inf, log_joint).max(axis=0)
    removal_costs = sum_by_cluster(labels, jax.nn.softplus(log_density - runner_up))
    removed = select_component(removal_costs, draws.removal)
    if used is not None:
        is_empty = jnp.all(log_joint[used - 1] == -jnp.inf)
        removed = jnp.where(is_empty, used - 1, removed)
        must_bisect |= is_empty & (draws.kind < 0.5)
    kind = jnp.where(must_bisect, _Kind.BISECTION, kind)
    log_joint = jnp.where(index == removed, -jnp.inf, log_joint)
    labels = jnp.argmax(log_joint, axis=0)
    sizes = sum_by_cluster(labels, jnp.ones_like(weights))
    mean_densities = sum_by_cluster(labels, log_joint.max(axis=0)) / sizes
    split_costs = jnp.where(sizes > 0, mean_densities - 2 * jnp.log(sizes), jnp.inf)
    split = select_component(split_costs, draws.split * ((active_count - 1) / active_count) ** 0.5)

    # The row's rank by density is log-uniform, as the size of a missed cluster is unknown.
    outlying_rank = ((row_count / 4 + 1) ** draws.first_row - 1).astype(int)
    outlying_row = jnp.argsort(jnp.where(weights > 0, log_density, jnp.inf))[outlying_rank]
    split = jnp.where(kind == _Kind.OUTLYING_BALL, labels[outlying_row], split)
    is_taken = _select_group(draws, kind, x, weights, labels == split, outlying_row)
    return jnp.where(kind == _Kind.TEMPERING, tempered_labels, jnp.where(is_taken, removed, labels))


def _select_group(
    draws: _Draws, kind: Array, x: Array, weights: Array, in_cluster: Array, outlying_row: Array
) -> Array:
    """Return a mask of the rows that a move of `kind` takes from the cluster, or from near it."""
    cluster_weights = jnp.where(in_cluster, weights, 0)
    z, cumulative = standardize_columns(x, cluster_weights), jnp.cumsum(cluster_weights)
    first_row, second_row = (
        jnp.argmax(cumulative > draw * cumulative[-1])
        for draw in (draws.first_row, draws.second_row)
    )
    offsets = z - z[:, jnp.where(kind == _Kind.OUTLYING_BALL, outlying_row, first_row), None]
    distances = jnp.sum(offsets**2, axis=0)
    is_nearer = in_cluster & (distances < jnp.sum((z - z[:, second_row, None]) ** 2, axis=0))

    projected_distances = jnp.sum(matmul(draws.projection, offsets) ** 2, axis=0)
    distances += jnp.where(kind == _Kind.ELLIPSOID, projected_distances, 0)
    random_distances = jnp.where(in_cluster, draws.gumbel[0], jnp.inf)
    distances = jnp.where(kind == _Kind.SUBSET, random_distances, distances)
    min_count, max_count = len(z) + 1, jnp.sum(cluster_weights > 0, dtype=x.dtype) / 2
    count = jnp.minimum(min_count * (max_count / min_count) ** (draws.size**2), max_count)
    radius = jnp.sort(jnp.where(weights > 0, distances, jnp.inf))[count.astype(int)]
    return jnp.where(kind == _Kind.BISECTION, is_nearer, distances <= radius)


def compute_component_evidence(log_joint: Array, weights: Array) -> Array:
    """Return roughly the nats that would be lost by a refit without each component, shape ``(K,)``.

    Without a refit, the loss is −Σ ln(1 − r_ik). A refit recovers about 2.5 nats for each row of a
    component, which is all of the loss if it is within two standard deviations of another. The loss
    of a row is capped, since a few rows cannot show that their component is real.
    """
    responsibilities = jax.nn.softmax(log_joint, axis=0)
    losses = jnp.minimum(-jnp.log1p(-responsibilities), _MAX_ROW_EVIDENCE)
    terms = weights[None] * (losses - 2.5 * responsibilities)
    return jnp.sum(jnp.where(weights[None] > 0, terms, 0), axis=1)
