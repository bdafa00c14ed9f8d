"""What a model or family supplies for a numerical M-step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxem.core.geometry.base import Geometry
from jaxem.core.masks import EntryMask
from jaxem.core.params import (
    Fixed,
    get_free_leaves,
    get_leaf_names,
    get_named_leaves,
    restore_fixed,
)
from jaxem.data.container import Data
from jaxem.utils.struct import PyTree, Struct

# The weights of some rows, and a function from parameters to the unweighted term of each row.
RowTerms = tuple[Array, Callable[[PyTree], Array]]


class BlockQ(Struct, ABC):
    """The terms of Q that depend on one block of parameters, and on no other parameter."""

    @property
    @abstractmethod
    def geometry(self) -> Geometry:
        """The space of the block's parameters."""

    @property
    @abstractmethod
    def rows(self) -> PyTree:
        """The inputs of `build_terms`, with a leading axis over the rows."""

    @property
    @abstractmethod
    def total_weight(self) -> Array:
        """The total weight of the terms of Q. That of the terms of `rows` is scaled to match it."""

    @abstractmethod
    def build_terms(self, rows: Any) -> RowTerms:
        """Return the terms of Q for a sample of `rows`, from which to estimate its curvature."""

    @abstractmethod
    def evaluate(self, params: PyTree) -> Array:
        """Return Q at the block's `params`, without the prior."""

    def log_prior(self, params: PyTree) -> Array | float:
        """Return the log prior density of the block's `params`."""
        return 0.0


class NumericalPart(NamedTuple):
    """A subtree of a model's parameters that a fit updates by Newton steps.

    Attributes:
        path: The field names that lead from the model's parameters to the subtree.
        params: The subtree, with a leading axis over independent blocks.
        score: The gradient of Q, without the prior, with respect to `params`.
        fixed: The names of the subtree's fixed leaves.
        build_q: Returns the `BlockQ` of a block, given some data and the block's index. It computes
            its own posterior, at the E-step's parameters.
        masks: The mask of each leaf, from `apply_masks`.
    """

    path: tuple[str, ...]
    params: PyTree
    score: PyTree
    fixed: Fixed
    build_q: Callable[[Data, Array], BlockQ]
    masks: tuple[EntryMask | None, ...] = ()

    @classmethod
    def from_block(
        cls, params: PyTree, score: PyTree, fixed: Fixed, build_q: Callable[[Data], BlockQ]
    ) -> NumericalPart:
        """Return the part that consists of one block."""
        params, score = jax.tree.map(lambda leaf: leaf[None], (params, score))
        return cls((), params, score, fixed, lambda data, _: build_q(data))

    @property
    def block_count(self) -> int:
        """The number of independent blocks."""
        return len(jax.tree.leaves(self.params)[0])

    @property
    def leaf_names(self) -> list[str]:
        """The name of each leaf of this part within the model's parameters."""
        return [".".join(filter(None, (*self.path, n))) for n in get_leaf_names(self.params)]

    def apply_masks(self, masks: dict[str, EntryMask]) -> NumericalPart:
        """Return this part with those of the model's `masks` that belong to its leaves."""
        return self._replace(masks=tuple(map(masks.get, self.leaf_names)))

    def build_coordinates(self, q: BlockQ, params: PyTree, index: Array) -> FreeCoordinates:
        """Return the coordinates about `params`, the block at `index`, whose objective is `q`."""
        if not any(self.masks):
            return FreeCoordinates(q.geometry, params, self.fixed)

        def restore_leaf(mask: EntryMask | None, leaf: Array, origin: Array) -> Array:
            if mask is None:
                return leaf
            moved = origin.at[index].set(leaf).reshape(mask.is_fixed.shape)
            return mask.restore(moved, origin.reshape(moved.shape)).reshape(origin.shape)[index]

        def restore_entries(block: PyTree) -> PyTree:
            leaves = map(
                restore_leaf, self.masks, *map(jax.tree.leaves, (block, self.params)), strict=True
            )
            return jax.tree.unflatten(jax.tree.structure(block), leaves)

        return FreeCoordinates(q.geometry, params, self.fixed, restore_entries)

    def nest(self, field: object) -> NumericalPart:
        """Return this part as one of the pytree that holds it in `field`."""
        return self._replace(path=(str(field), *self.path))

    def select_columns(self, columns: tuple[int, ...]) -> NumericalPart:
        """Return this part for wider data, of which it describes only `columns`."""
        return self._replace(build_q=lambda data, index: self.build_q(data.select(columns), index))

    def write(self, params: PyTree, values: PyTree) -> PyTree:
        """Return the model's `params` with this part replaced by `values`."""
        leaves = get_named_leaves(params)
        for name, value in zip(self.leaf_names, jax.tree.leaves(values), strict=True):
            leaves[name] = value.reshape(leaves[name].shape)
        return jax.tree.unflatten(jax.tree.structure(params), leaves.values())


class FreeCoordinates:
    """The local coordinates about `origin` of the leaves that are not `fixed`, as one vector.

    `project` imposes any further constraints on the parameters that a step gives.

    Attributes:
        zero: The origin's coordinates.
        is_dimensionless: A mask of the coordinates, such as logarithms, that have no unit.
    """

    def __init__(
        self,
        geometry: Geometry,
        origin: PyTree,
        fixed: Fixed,
        project: Callable[[PyTree], PyTree] = lambda params: params,
    ) -> None:
        self.geometry, self.origin, self.fixed, self._project = geometry, origin, fixed, project
        self._zeros = jax.tree.map(jnp.zeros_like, geometry.get_step_shapes(origin))
        self.zero, self._unravel = ravel_pytree(self._list_free_leaves(self._zeros))
        masks = self._list_free_leaves(geometry.find_dimensionless(origin))
        self.is_dimensionless = np.concatenate([np.ravel(mask) for mask in masks])

    def _list_free_leaves(self, step: PyTree) -> list[Any]:
        return list(get_free_leaves(step, self.fixed).values())

    def to_params(self, vector: Array) -> PyTree:
        """Return the parameters at the coordinates `vector`."""
        names = get_free_leaves(self._zeros, self.fixed)
        leaves = get_named_leaves(self._zeros) | dict(
            zip(names, self._unravel(vector), strict=True)
        )
        step = jax.tree.unflatten(jax.tree.structure(self._zeros), leaves.values())
        params = self.geometry.from_local_coordinates(self.origin, step)
        return restore_fixed(self._project(params), self.origin, self.fixed)

    def to_vector(self, params: PyTree) -> Array:
        """Return the coordinates of `params`; the inverse of `to_params`."""
        step = self.geometry.to_local_coordinates(self.origin, params)
        return ravel_pytree(self._list_free_leaves(step))[0]
