"""The initial and transition probabilities of a chain: distributions on the last axis.

A zero is structural: it stays zero and has no coordinate. No other entry reaches zero.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.core.geometry import simplex
from jaxem.core.geometry.simplex import Simplex
from jaxem.models.components import is_empty
from jaxem.numerics.special import safe_divide
from jaxem.priors import Dirichlet, dirichlet_counts


def maximize(p: Array, counts: Array, prior: Dirichlet | None) -> Array:
    """Return the M-step update of `p`. A distribution with no counts and no prior is unchanged."""
    totals = jnp.where(p > 0, counts + dirichlet_counts(prior, p[None]), 0).reshape(p.shape)
    return simplex.apply_floor(p, safe_divide(totals, totals.sum(axis=-1, keepdims=True), p))


def apply_structural_zeros(like: Array, p: Array) -> Array:
    """Return `p` with the structural zeros of `like` imposed, renormalised."""
    p = simplex.apply_floor(like, p)
    return p / p.sum(axis=-1, keepdims=True)


def log_prior(p: Array, prior: Dirichlet | None) -> Array | float:
    """Return the log-density of the non-zero entries of `p` under `prior`, or 0 without a prior."""
    return 0.0 if prior is None else prior.log_density(p[None], p[None] > 0)


class SparseSimplex(Simplex):
    """Distributions whose zeros are structural, and whose other entries stay positive."""

    def to_local_coordinates(self, origin: Array, params: Array) -> Array:
        step = super().to_local_coordinates(origin, params)
        return jnp.where(self.find_structural_zeros(origin), 0, step)

    def from_local_coordinates(self, origin: Array, step: Array) -> Array:
        return simplex.apply_floor(origin, super().from_local_coordinates(origin, step))

    def constrain(self, coordinates: Array) -> Array:
        # A structural zero has a coordinate far below that of any floored entry.
        p = super().from_local_coordinates(self.get_origin(coordinates), coordinates)
        return jnp.where(p > 1e4 * float(jnp.finfo(p.dtype).tiny), p, 0)

    def find_dimensionless(self, params: Array) -> Array:
        return ~self.find_structural_zeros(params)

    def find_active_bounds(self, params: Array) -> Array:
        return super().find_active_bounds(params) & ~self.find_structural_zeros(params)

    def find_structural_zeros(self, params: Array) -> Array:
        return self.arrange_by_coordinate(params, params == 0)


def find_unreachable_states(initial: Array, transitions: Array) -> Array:
    """Return the mask of states with negligible probability of being initial or being entered."""
    arrivals = jnp.where(jnp.eye(len(initial), dtype=bool), 0, transitions)
    return is_empty(initial + jnp.where(is_empty(arrivals), 0, arrivals).sum(axis=0))


def is_prior_invariant(order: Array, p: Array, prior: Dirichlet | None) -> Any:
    """Return whether the `prior` on `p` is invariant to the state permutation `order`."""
    if prior is None:
        return True
    values = prior.like(p[None]).concentration[0]
    return jnp.all(values == (values[order] if p.ndim == 1 else values[order][:, order]))
