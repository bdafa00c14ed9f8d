"""Constraints that a user can declare on a parameter, each with its unconstrained coordinates."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.geometry.arrays import Positive, Probability, Real
from jaxem.core.geometry.base import Chart, Geometry, nest_violation
from jaxem.core.geometry.simplex import Simplex
from jaxem.core.params import get_leaf_names, get_named_leaves
from jaxem.numerics import linalg
from jaxem.utils.struct import PyTree


class Constraint(NamedTuple):
    """A set of values.

    Attributes:
        unconstrain: Maps a value to absolute, unconstrained coordinates.
        constrain: The inverse of `unconstrain`.
        description: A phrase for error messages.
        local: The space that supplies local coordinates and bounds.
    """

    unconstrain: Callable[[Array], Array]
    constrain: Callable[[Array], Array]
    description: str
    local: Geometry

    def contains(self, value: Array) -> Array:
        """Return whether `value` is in the set, that is, `constrain` inverts its `unconstrain`."""
        coordinates = self.unconstrain(value)
        error = jnp.abs(self.constrain(coordinates) - value).max()
        return jnp.isfinite(coordinates).all() & (error <= 1e-4 * jnp.abs(value).max())


def _compute_log_ratios(p: Array) -> Array:
    return jnp.log(p[..., :-1]) - jnp.log(p[..., -1:])


def _simplex(ratios: Array) -> Array:
    return jax.nn.softmax(
        jnp.concatenate([ratios, jnp.zeros((*ratios.shape[:-1], 1), ratios.dtype)], -1)
    )


def _log_cholesky(matrices: Array) -> Array:
    d = matrices.shape[-1]
    root = linalg.cholesky(matrices.reshape(-1, d, d))[0]
    scales = linalg.diagonal(root)
    entries = jnp.tril(root / scales[:, :, None], -1) + linalg.from_diagonal(jnp.log(scales))
    return linalg.pack(entries).reshape(*matrices.shape[:-2], -1)


def _covariance(coordinates: Array) -> Array:
    d = math.isqrt(2 * coordinates.shape[-1])
    entries = linalg.unpack(coordinates.reshape(-1, coordinates.shape[-1]), d)
    scales = jnp.exp(linalg.diagonal(entries))
    root = scales[:, :, None] * jnp.tril(entries, -1) + linalg.from_diagonal(scales)
    return linalg.matmul(root, root.mT).reshape(*coordinates.shape[:-1], d, d)


class _OpenInterval(Probability):
    """Probabilities that a step never rounds to 0 or 1, where a user's logarithms are infinite."""

    def from_local_coordinates(self, origin: Array, step: Array) -> Array:
        p = super().from_local_coordinates(origin, step)
        return p + lax.stop_gradient(self.clip(p) - p)


CONSTRAINTS = {
    "real": Constraint(jnp.asarray, jnp.asarray, "real", Real()),
    "positive": Constraint(jnp.log, jnp.exp, "positive", Positive()),
    "probability": Constraint(
        jax.scipy.special.logit, jax.nn.sigmoid, "between 0 and 1", _OpenInterval()
    ),
    "simplex": Constraint(
        _compute_log_ratios, _simplex, "positive, with a sum of 1 on its last axis", Simplex()
    ),
    "covariance": Constraint(
        _log_cholesky,
        _covariance,
        "symmetric and positive definite",
        Chart(_log_cholesky, _covariance),
    ),
}


# The constraint on each leaf that has one, by dotted name.
ConstraintNames = tuple[tuple[str, str], ...]


def validate_constraints(constraints: Any) -> ConstraintNames:
    """Validate a user's `constraints`, and return them as a hashable static value.

    A single string is the constraint on parameters that consist of one array.
    """
    kinds = {"": constraints} if isinstance(constraints, str) else dict(constraints)
    for name, kind in kinds.items():
        if kind not in CONSTRAINTS:
            raise ValueError(
                f"The constraint on {name!r} is {kind!r}; choose one of {[*CONSTRAINTS]}."
            )
    return tuple(sorted(kinds.items()))


class Constrained(Chart):
    """A space in which each leaf of any pytree has one of the named constraints.

    Args:
        constraints: ``"positive"``, ``"probability"``, ``"simplex"`` or ``"covariance"``, by dotted
            leaf name; or one of them alone, for a single array. Other leaves are real.
    """

    def __init__(self, constraints: Any) -> None:
        self.kinds = dict(validate_constraints(constraints))
        super().__init__(
            partial(self._map_leaves, lambda constraint, leaf: constraint.unconstrain(leaf)),
            partial(self._map_leaves, lambda constraint, leaf: constraint.constrain(leaf)),
        )

    def get_leaf_constraints(self, tree: PyTree) -> dict[str, Constraint]:
        """Return the constraint on each leaf of `tree`; raise if a constrained leaf is missing."""
        names = get_leaf_names(tree)
        if unknown := sorted(self.kinds.keys() - names):
            raise ValueError(f"constraints names {unknown}, but the parameters are {names}.")
        return {name: CONSTRAINTS[self.kinds.get(name, "real")] for name in names}

    def _map_leaves(self, function: Callable[..., Any], *trees: PyTree) -> PyTree:
        constraints = self.get_leaf_constraints(trees[0]).values()
        leaves = map(function, constraints, *map(jax.tree.leaves, trees), strict=True)
        return jax.tree.unflatten(jax.tree.structure(trees[0]), leaves)

    def to_local_coordinates(self, origin: PyTree, params: PyTree) -> PyTree:
        return self._map_leaves(lambda c, a, b: c.local.to_local_coordinates(a, b), origin, params)

    def from_local_coordinates(self, origin: PyTree, step: PyTree) -> PyTree:
        return self._map_leaves(lambda c, a, b: c.local.from_local_coordinates(a, b), origin, step)

    def find_active_bounds(self, params: PyTree) -> PyTree:
        return self._map_leaves(lambda c, leaf: c.local.find_active_bounds(leaf), params)

    def get_vanishing(self, params: PyTree) -> list[Array]:
        return jax.tree.leaves(self._map_leaves(lambda c, a: c.local.get_vanishing(a), params))

    def find_dimensionless(self, params: PyTree) -> PyTree:
        return self._map_leaves(
            lambda constraint, leaf: np.full(leaf.shape, constraint is not CONSTRAINTS["real"]),
            self.get_step_shapes(params),
        )

    def find_violations(self, params: PyTree) -> dict[str, Array]:
        leaves, violations = get_named_leaves(params), {}
        for name, constraint in self.get_leaf_constraints(params).items():
            message = f"{{name}} must be {constraint.description}"
            message = nest_violation(name, message) if name else message
            violations[message] = ~constraint.contains(leaves[name])
        return violations
