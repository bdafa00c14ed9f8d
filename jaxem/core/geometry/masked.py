"""A parameter space in which single entries are constrained."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.geometry.arrays import NEGLIGIBLE
from jaxem.core.geometry.base import Geometry
from jaxem.core.masks import ChartMask, get_masks
from jaxem.core.params import Fixed, get_named_leaves
from jaxem.utils.struct import PyTree


class MaskedGeometry(Geometry):
    """The coordinates and bounds of `base`, but those of the masks in `fixed` that have their own.

    The caller applies `restore_fixed` to the parameters that a step gives.
    """

    def __init__(self, base: Geometry, fixed: Fixed) -> None:
        self.base = base
        self.masks = {n: m for n, m in get_masks(fixed).items() if isinstance(m, ChartMask)}

    def _replace_leaves(
        self, result: PyTree, function: Callable[..., Array], *trees: PyTree
    ) -> PyTree:
        """Return `result` with `function(mask, leaf, *leaves of trees)` for each masked leaf."""
        if not self.masks:
            return result
        leaves, *others = map(get_named_leaves, (result, *trees))
        for name, mask in self.masks.items():
            leaves[name] = function(mask, *(jnp.asarray(t[name]) for t in (leaves, *others)))
        return jax.tree.unflatten(jax.tree.structure(result), leaves.values())

    def to_local_coordinates(self, origin: PyTree, params: PyTree) -> PyTree:
        step = self.base.to_local_coordinates(origin, params)
        return self._replace_leaves(step, lambda m, _, a, b: m.to_coordinates(a, b), origin, params)

    def from_local_coordinates(self, origin: PyTree, step: PyTree) -> PyTree:
        new = self.base.from_local_coordinates(origin, step)
        return self._replace_leaves(new, lambda m, _, a, b: m.from_coordinates(a, b), origin, step)

    def unconstrain(self, params: PyTree) -> PyTree:
        return self._replace_leaves(
            self.base.unconstrain(params),
            lambda mask, _, leaf: mask.to_coordinates(mask.get_origin(leaf), leaf),
            params,
        )

    def constrain(self, coordinates: PyTree) -> PyTree:
        return self._replace_leaves(
            self.base.constrain(coordinates),
            lambda mask, leaf, step: mask.from_coordinates(mask.get_origin(leaf), step),
            coordinates,
        )

    def find_active_bounds(self, params: PyTree) -> PyTree:
        return self.rearrange_flags(self.base.find_active_bounds(params), params, NEGLIGIBLE)

    def rearrange_flags(self, flags: PyTree, params: PyTree, limit: float = 0.0) -> PyTree:
        """Return the mask `flags` of `base` for these coordinates; it marks entries ≤ `limit`."""
        return self._replace_leaves(
            flags, lambda mask, flags, leaf: mask.rearrange_flags(flags, leaf <= limit), params
        )
