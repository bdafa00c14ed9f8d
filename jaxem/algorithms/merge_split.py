"""Many merges and splits of a partition at once, ranked by their estimated gain.

Both are scored by `compute_separation`, on the points alone, so that any family can use them.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms.seeding import build_assignment_weights, standardize_columns
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide

_BISECTION_STEPS = 3
_PRIOR_ROW_COUNT = 4


def apply_ranked_moves(
    gumbel: Array, x: Array, weights: Array, log_joint: Array, is_used: Array
) -> tuple[Array, Array]:
    """Return labels in which the cheapest merges pay for the best splits, and the number of pairs.

    Args:
        gumbel: A standard Gumbel draw for each row, shape ``(n,)``.
        x: Rows, shape ``(n, d)``.
        weights: The row weights, shape ``(n,)``.
        log_joint: ln p(x_i, k), shape ``(K, n)``.
        is_used: Which components may have rows, shape ``(K,)``.
    """
    labels = jnp.argmax(log_joint, axis=0)
    members = build_assignment_weights(labels, weights, len(log_joint))
    z = standardize_columns(x, weights)
    residuals = z - _compute_centres(z, members)[labels].T
    # The geometric mean of the variances is little affected by clusters that should be split.
    log_variances = jnp.log(_compute_centres(residuals**2, members) + 1e-6)
    fractions = members.sum(axis=1, keepdims=True) / weights.sum()
    z *= jnp.exp(-jnp.sum(fractions * log_variances, axis=0) / 2)[:, None]

    is_far_half = _bisect_clusters(gumbel, z, labels, members)
    far_members = jnp.where(is_far_half[None], members, 0)
    gains = compute_separation(z, members - far_members, far_members)
    gains = jnp.where(jnp.sum(far_members > 0, axis=1) > 1, gains, 0)  # One row would collapse.
    costs = jnp.where(is_used & ~(gains > 0), _compute_merge_costs(z, members), jnp.inf)

    merge_order, split_order = jnp.argsort(costs), jnp.argsort(-gains)
    is_paired = gains[split_order] > jnp.maximum(costs[merge_order], 0)
    is_removed = jnp.zeros_like(is_paired).at[merge_order].set(is_paired)
    new_labels = jnp.where(is_paired, merge_order, split_order)
    far_labels = jnp.zeros_like(new_labels).at[split_order].set(new_labels)
    merged_labels = jnp.argmax(jnp.where(is_removed[:, None], -jnp.inf, log_joint), axis=0)
    is_moved = is_far_half & ~is_removed[labels]
    return jnp.where(is_moved, far_labels[labels], merged_labels), is_paired.sum()


def compute_separation(z: Array, first: Array, second: Array) -> Array:
    """Return the nats that two Gaussians gain over one, for each of K pairs of clusters.

    The Gaussians have one variance, and lie on the line through the pair's centres. The result is
    negative for the two halves of one Gaussian, and 0 if a cluster is empty.

    Args:
        z: The points, shape ``(d, n)``, scaled to unit variance within the clusters.
        first: The weight of each point in the first cluster of each pair, shape ``(K, n)``.
        second: The same for the second cluster.
    """
    centres = _compute_centres(z, first), _compute_centres(z, second)
    axes = centres[1] - centres[0]
    # The centres are at 0 and 1 on this scale.
    axes = safe_divide(axes, jnp.sum(axes**2, axis=1, keepdims=True))
    positions = matmul(axes, z) - jnp.sum(axes * centres[0], axis=1, keepdims=True)
    scatter = jnp.sum(first * positions**2 + second * (positions - 1) ** 2, axis=1)
    sizes = first.sum(axis=1), second.sum(axis=1)
    total = sizes[0] + sizes[1]
    between = sizes[0] * (sizes[1] / total)
    entropy = sizes[0] * jnp.log(total / sizes[0]) + sizes[1] * jnp.log(total / sizes[1])
    # A few rows of unit variance keep a small cluster from seeming to separate by chance.
    row_weights = total / jnp.sum((first > 0) | (second > 0), axis=1, dtype=z.dtype)
    scatter += _PRIOR_ROW_COUNT * row_weights * jnp.sum(axes**2, axis=1)
    gains = total / 2 * jnp.log1p(between / scatter) - entropy
    return jnp.where(between > 0, gains, 0)


def _compute_centres(z: Array, members: Array) -> Array:
    return safe_divide(matmul(members, z.T), members.sum(axis=1, keepdims=True))


def _bisect_clusters(gumbel: Array, z: Array, labels: Array, members: Array) -> Array:
    """Return which rows 2-means separates from each cluster, starting from a distant random row."""

    def compute_distances(centres: Array) -> Array:
        return jnp.sum((z - centres[labels].T) ** 2, axis=0)

    def refine(_: Array, is_far: Array) -> Array:
        far_members = jnp.where(is_far[None], members, 0)
        far, near = (_compute_centres(z, half) for half in (far_members, members - far_members))
        return compute_distances(far) < compute_distances(near)

    radii = compute_distances(_compute_centres(z, members))
    # Draw in proportion to the eighth power of the distance, which finds a small absorbed cluster.
    seeds = jnp.argmax(
        jnp.where(members > 0, (4 * jnp.log(radii) + gumbel)[None], -jnp.inf), axis=1
    )
    return lax.fori_loop(0, _BISECTION_STEPS, refine, compute_distances(z.T[seeds]) < radii)


def _compute_merge_costs(z: Array, members: Array) -> Array:
    """Return the nats lost by merging each cluster into the nearest; ∞ if that merges into it."""
    centres, sizes = _compute_centres(z, members), members.sum(axis=1)
    index = jnp.arange(len(sizes))
    closeness = matmul(centres, centres.T) - jnp.sum(centres**2, axis=1)[None] / 2
    is_candidate = (index[:, None] != index[None]) & (sizes > 0)[None]
    partners = jnp.argmax(jnp.where(is_candidate, closeness, -jnp.inf), axis=1)
    costs = compute_separation(z, members, members[partners])
    is_kept = (partners[partners] == index) & (index < partners)
    return jnp.where(sizes > 0, jnp.where(is_kept, jnp.inf, costs), -jnp.inf)
