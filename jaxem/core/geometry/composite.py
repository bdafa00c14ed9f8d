"""Products of parameter spaces."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.geometry.base import Geometry, check_geometry, nest_violation
from jaxem.core.params import Fixed, get_nested_fixed
from jaxem.utils.struct import PyTree


class CompositeGeometry(Geometry):
    """The product of the spaces `parts`. A subclass says how a pytree divides among them."""

    def __init__(self, parts: Sequence[Geometry]) -> None:
        self.parts = parts

    @abstractmethod
    def split(self, tree: PyTree) -> Sequence[PyTree]:
        """Return the subtree of each part, from parameters, a step or a mask."""

    @abstractmethod
    def join(self, template: PyTree, subtrees: Sequence[PyTree]) -> PyTree:
        """Return `subtrees` as a pytree of the type of `template`; the inverse of `split`."""

    @abstractmethod
    def split_fixed(self, fixed: Fixed) -> Sequence[Fixed]:
        """Return the names in `fixed` that belong to each part, as that part names them."""

    def _collect[T](self, function: Callable[..., T], *trees: PyTree) -> list[T]:
        return list(map(function, self.parts, *map(self.split, trees), strict=True))

    def _map(self, function: Callable[..., PyTree], *trees: PyTree) -> PyTree:
        return self.join(trees[0], self._collect(function, *trees))

    def _zip_with_fixed(self, params: PyTree, fixed: Fixed) -> zip[tuple[Geometry, PyTree, Fixed]]:
        return zip(self.parts, self.split(params), self.split_fixed(fixed), strict=True)

    def to_local_coordinates(self, origin: PyTree, params: PyTree) -> PyTree:
        return self._map(lambda part, *trees: part.to_local_coordinates(*trees), origin, params)

    def from_local_coordinates(self, origin: PyTree, step: PyTree) -> PyTree:
        return self._map(lambda part, *trees: part.from_local_coordinates(*trees), origin, step)

    def unconstrain(self, params: PyTree) -> PyTree:
        return self._map(lambda part, tree: part.unconstrain(tree), params)

    def constrain(self, coordinates: PyTree) -> PyTree:
        return self._map(lambda part, tree: part.constrain(tree), coordinates)

    def find_dimensionless(self, params: PyTree) -> PyTree:
        return self._map(lambda part, tree: part.find_dimensionless(tree), params)

    def find_unused(self, step: PyTree) -> PyTree:
        return self._map(lambda part, tree: part.find_unused(tree), step)

    def find_violations(self, params: PyTree) -> dict[str, Array]:
        part_violations = self._collect(lambda part, tree: part.find_violations(tree), params)
        merged: dict[str, Array] = {}
        for index, violations in enumerate(part_violations):
            for part_message, is_violated in violations.items():
                message = self.describe_violation(index, part_message)
                merged[message] = merged.get(message, False) | is_violated
        return merged

    def describe_violation(self, part_index: int, message: str) -> str:
        """Return the error `message` of the part at `part_index`, in the terms of the whole."""
        return message

    def find_active_bounds(self, params: PyTree) -> PyTree:
        return self._map(lambda part, tree: part.find_active_bounds(tree), params)

    def find_structural_zeros(self, params: PyTree) -> PyTree:
        return self._map(lambda part, tree: part.find_structural_zeros(tree), params)

    def get_vanishing(self, params: PyTree) -> list[Array]:
        return jax.tree.leaves(self._collect(lambda part, tree: part.get_vanishing(tree), params))

    def is_singular(self, params: PyTree, fixed: Fixed) -> Array:
        parts = self._zip_with_fixed(params, fixed)
        return jnp.stack([part.is_singular(tree, names) for part, tree, names in parts]).any()

    def is_infeasible(self, params: PyTree, fixed: Fixed) -> Array:
        parts = self._zip_with_fixed(params, fixed)
        return jnp.stack([part.is_infeasible(tree, names) for part, tree, names in parts]).any()

    def count_symmetries(self, params: PyTree, fixed: Fixed) -> int:
        parts = self._zip_with_fixed(params, fixed)
        return sum(part.count_symmetries(tree, names) for part, tree, names in parts)

    def project_onto_symmetries(self, params: PyTree, step: PyTree) -> PyTree:
        return self._map(lambda part, *trees: part.project_onto_symmetries(*trees), params, step)

    def canonicalize(self, params: PyTree) -> PyTree:
        return self._map(lambda part, tree: part.canonicalize(tree), params)

    def align(self, params: PyTree, reference: PyTree) -> PyTree:
        return self._map(lambda part, *trees: part.align(*trees), params, reference)

    def to_internal(self, params: PyTree) -> PyTree:
        return self._map(lambda part, tree: part.to_internal(tree), params)

    def to_external(self, params: PyTree) -> PyTree:
        return self._map(lambda part, tree: part.to_external(tree), params)


class TreeGeometry(CompositeGeometry):
    """A space with a `Geometry` for each field of a `Params`, a named tuple or a dictionary.

    Args:
        **fields: The geometry of each field, by name.
    """

    def __init__(self, **fields: Geometry) -> None:
        for name, geometry in fields.items():
            check_geometry(geometry, f"The geometry of {name}")
        super().__init__(list(fields.values()))
        self.names = list(fields)

    def split(self, tree: Any) -> list[PyTree]:
        fields = _get_fields(tree)
        if fields.keys() != set(self.names):
            raise ValueError(
                f"TreeGeometry has the fields {self.names}, but the parameters have {[*fields]}."
            )
        return [fields[name] for name in self.names]

    def join(self, template: Any, subtrees: Sequence[PyTree]) -> PyTree:
        fields = dict(zip(self.names, subtrees, strict=True))
        return fields if isinstance(template, Mapping) else copy.replace(template, **fields)

    def split_fixed(self, fixed: Fixed) -> list[Fixed]:
        return [get_nested_fixed(fixed, name) for name in self.names]

    def describe_violation(self, part_index: int, message: str) -> str:
        return nest_violation(self.names[part_index], message)


def _get_fields(tree: PyTree) -> dict[str, PyTree]:
    """Return the children of `tree` by name, without those that are None."""
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    return {
        jax.tree_util.keystr(path, simple=True): child
        for path, child in children
        if child is not None
    }
