"""The optional methods of a model that describe its parameter space."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpy.typing import NDArray

from jaxem.core.geometry.base import Chart, Geometry, check_geometry_member
from jaxem.core.geometry.masked import MaskedGeometry
from jaxem.core.masks import get_masks
from jaxem.core.params import Fixed, get_leaf_names, restore_fixed
from jaxem.core.protocols import build_missing_method_error
from jaxem.utils.control import is_traced
from jaxem.utils.struct import PyTree


class ParameterSpace:
    """A model's `geometry`, and the methods whose defaults come from it.

    A model defines either `geometry`, or `unconstrain` and `constrain`. It may override any of the
    other methods in both cases. A *step* and a *mask* are as for `Geometry`.
    """

    def __init_subclass__(cls) -> None:
        check_geometry_member(cls)
        super().__init_subclass__()

    @property
    def geometry(self) -> Geometry:
        """The parameter space; by default, the one that `unconstrain` and `constrain` define."""
        return Chart(self.unconstrain, self.constrain)

    @property
    def has_geometry(self) -> bool:
        """Whether the model overrides `geometry`."""
        return type(self).geometry is not ParameterSpace.geometry

    def unconstrain(self, params: PyTree) -> PyTree:
        """Return a minimal pytree of unconstrained coordinates for `params`, such as logits."""
        if not self.has_geometry:
            raise build_missing_method_error(self, "unconstrain")
        return self.geometry.unconstrain(params)

    def constrain(self, coordinates: PyTree) -> PyTree:
        """Return the parameters at `coordinates`; the inverse of `unconstrain`."""
        if not self.has_geometry:
            raise build_missing_method_error(self, "constrain")
        return self.geometry.constrain(coordinates)

    def unit_free(self, params: PyTree) -> PyTree:
        """Return a mask of the dimensionless coordinates, such as logs and logits.

        A dimensionless coordinate with almost no information is taken to have diverged, its
        parameter approaching a bound.
        """
        return self.geometry.find_dimensionless(params)

    def violations(self, params: PyTree) -> dict[str, Array]:
        """Return ``{error message: is violated}`` for each constraint on `params`."""
        return {
            message.replace("{name}.", "").replace("{name}", "params"): is_violated
            for message, is_violated in self.geometry.find_violations(params).items()
        }

    def absent(self, params: PyTree) -> PyTree:
        """Return a mask of the structural zeros, which are not parameters."""
        return self.geometry.find_structural_zeros(params)

    def vanishing(self, params: PyTree) -> list[Array]:
        """Return the non-negative quantities in `params` that can approach zero.

        A run does not converge while any of them is near zero and growing.
        """
        return self.geometry.get_vanishing(params)

    def collapsed(self, params: PyTree, fixed: Fixed) -> Array:
        """Return whether `params` have reached a singularity at which a run must stop."""
        return self.geometry.is_infeasible(params, fixed)

    def n_symmetries(self, params: PyTree, fixed: Fixed) -> int:
        """Return the number of directions, such as rotations, that preserve the distribution."""
        return self.geometry.count_symmetries(params, (*fixed, *get_masks(fixed)))

    def along_symmetries(self, params: PyTree, step: PyTree) -> PyTree:
        """Return the orthogonal projection of `step` onto the symmetries."""
        return self.geometry.project_onto_symmetries(params, step)

    def canonical(self, params: PyTree) -> PyTree:
        """Return equivalent `params` with the labels, and any factors, in a standard form."""
        return self.geometry.canonicalize(params)

    def align(self, params: PyTree, reference: PyTree) -> PyTree:
        """Return equivalent `params` with labels and factors that best match `reference`."""
        return self.geometry.align(params, reference)

    def n_parameters(self, params: PyTree, fixed: Fixed) -> Any:
        """Return the number of coordinates not `fixed` or `absent`, minus `n_symmetries`."""
        absent = MaskedGeometry(self.geometry, fixed).rearrange_flags(self.absent(params), params)
        xp: Any = jnp if is_traced(absent) else np
        is_absent = xp.concatenate([xp.ravel(mask) for mask in jax.tree.leaves(absent)])
        is_free = find_free_coordinates(self, self.geometry.get_step_shapes(params), fixed)
        return xp.sum(is_free & ~is_absent) - self.n_symmetries(params, fixed)


def find_free_coordinates(
    model: ParameterSpace, coordinates: PyTree, fixed: Fixed
) -> NDArray[np.bool_]:
    """Return a mask of the flattened `coordinates` whose parameter is not in `fixed`."""
    names, leaves = get_leaf_names(coordinates), jax.tree.leaves(coordinates)
    if not set(fixed) <= set(names):
        raise NotImplementedError(
            f"To hold {fixed} fixed, {type(model).__name__} must name its coordinates as its "
            f"parameters, but they are {names}."
        )
    masks, zeros = get_masks(fixed), jax.tree.map(lambda a: np.zeros(a.shape), coordinates)
    unused = [np.ravel(mask) for mask in jax.tree.leaves(model.geometry.find_unused(zeros))]
    return ~np.concatenate(unused) & np.concatenate(
        [
            masks[name].is_free.ravel() if name in masks else np.full(leaf.size, name not in fixed)
            for name, leaf in zip(names, leaves, strict=True)
        ]
    )


def build_absolute_chart(model: ParameterSpace, fixed: Fixed) -> Chart:
    """Return the space of the coordinates of `flatten`, before those in `fixed` are left out."""
    geometry = MaskedGeometry(Chart(model.unconstrain, model.constrain), fixed)
    return Chart(geometry.unconstrain, geometry.constrain)


def to_free_vector(model: ParameterSpace, params: PyTree, fixed: Fixed) -> Array:
    """Return the unconstrained coordinates of the `params` not in `fixed`, as one vector."""
    coordinates = build_absolute_chart(model, fixed).unconstrain(params)
    return ravel_pytree(coordinates)[0][find_free_coordinates(model, coordinates, fixed)]


def from_free_vector(model: ParameterSpace, params: PyTree, vector: Array, fixed: Fixed) -> PyTree:
    """Return `params` with their `to_free_vector` replaced by `vector`."""
    chart = build_absolute_chart(model, fixed)
    coordinates = chart.unconstrain(params)
    free_indices = np.flatnonzero(find_free_coordinates(model, coordinates, fixed))
    if vector.shape != free_indices.shape:
        raise ValueError(
            f"vector has shape {vector.shape}, but {len(free_indices)} parameters are free."
        )
    flat, unravel = ravel_pytree(coordinates)
    return restore_fixed(
        chart.constrain(unravel(flat.at[free_indices].set(vector.astype(flat.dtype)))),
        params,
        fixed,
    )
