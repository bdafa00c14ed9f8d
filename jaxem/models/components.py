"""Functions on the K components, shared by mixtures and hidden Markov models."""

import jax
import jax.numpy as jnp
from jax import Array
lazy from optax.assignment import hungarian_algorithm

from jaxem.families.base import Family
from jaxem.priors import Prior
from jaxem.utils.struct import PyTree


def is_empty(proportions: Array) -> Array:
    """Return which of the data's `proportions` are small enough to count as empty.

    A fraction this small comes from a single distant row, onto which a component would collapse.
    """
    return proportions < 1e-12


def zero_empty_counts(counts: Array) -> Array:
    """Return `counts` with the entries of empty components set to 0."""
    return jnp.where(is_empty(counts / counts.sum()), 0, counts)


def extend_bounds_to_empty(empty: Array, bounds: PyTree) -> PyTree:
    """Return the mask `bounds`, extended to every unshared coordinate of the `empty` components."""

    def extend_mask(mask: Array) -> Array:
        if len(mask) < len(empty):
            return mask
        return mask | empty.reshape(-1, *[1] * (mask.ndim - 1))

    return jax.tree.map(extend_mask, bounds)


def compute_matching_order(
    family: Family, components: PyTree, target: PyTree, proportions: Array
) -> Array:
    """Return the permutation of `components` that minimises their total distance to `target`.

    `proportions` holds the fraction of the data in each component of `target`, shape ``(K,)``.
    """
    k = len(proportions)

    def compute_distances(index: Array) -> Array:
        copies = jax.tree.map(lambda a: jnp.broadcast_to(a[index], a.shape), components)
        steps = family.scaled_step(target, family.geometry.align(copies, target), proportions)
        steps = jax.tree.map(jnp.subtract, copies, target) if steps is None else steps
        return jnp.sum(jnp.hstack([s.reshape(k, -1) for s in jax.tree.leaves(steps)]) ** 2, 1)

    costs = jnp.nan_to_num(jnp.sqrt(jax.lax.map(compute_distances, jnp.arange(k))), posinf=1e30)
    source_indices, target_indices = hungarian_algorithm(costs)
    return jnp.zeros_like(source_indices).at[target_indices].set(source_indices)


def has_prior(model: PyTree) -> bool:
    """Return whether any part of `model` has a conjugate prior."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Prior))
    return any(isinstance(node, Prior) for node in nodes)


def find_prior_violations(model: PyTree, *, mode: bool = True) -> dict[str, Array]:
    """Return, by error message, whether any prior in `model` violates each constraint."""
    violations: dict[str, Array] = {}
    for node in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Prior)):
        for message, violated in (
            node.violations(mode=mode).items() if isinstance(node, Prior) else ()
        ):
            violations[message] = violations.get(message, False) | violated
    return violations
