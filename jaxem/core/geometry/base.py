"""The protocol for a parameter space."""

import inspect
from abc import ABC, abstractmethod
from annotationlib import Format
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.params import Fixed
from jaxem.utils.struct import PyTree


class Geometry(ABC):
    """A parameter space: its coordinates, bounds, symmetries and singularities.

    A *step* is a pytree of unconstrained local coordinates, with the leaf names of the parameters
    and one entry for each degree of freedom. A *mask* is a Boolean pytree shaped like a step. The
    two coordinate maps are required, and `flatten` and `information` also need `get_origin`. No
    method depends on the data.
    """

    # Coordinates

    @abstractmethod
    def to_local_coordinates(self, origin: PyTree, params: PyTree) -> PyTree:
        """Return the step from the parameters `origin` to `params`."""

    @abstractmethod
    def from_local_coordinates(self, origin: PyTree, step: PyTree) -> PyTree:
        """Return the parameters at `step` from the parameters `origin`."""

    def get_origin(self, step: PyTree) -> PyTree:
        """Return the parameters whose absolute coordinates are zero, for the shapes of `step`."""
        raise NotImplementedError(f"{type(self).__name__} must define `get_origin` for this call.")

    def unconstrain(self, params: PyTree) -> PyTree:
        """Return the absolute coordinates of `params`: the step from `get_origin`."""
        zero = jax.tree.map(jnp.zeros_like, self.get_step_shapes(params))
        return self.to_local_coordinates(self.get_origin(zero), params)

    def constrain(self, coordinates: PyTree) -> PyTree:
        """Return the parameters at the absolute `coordinates`; the inverse of `unconstrain`."""
        return self.from_local_coordinates(self.get_origin(coordinates), coordinates)

    def get_step_shapes(self, params: PyTree) -> PyTree:
        """Return the shapes and dtypes of a step from `params`."""
        return jax.eval_shape(self.to_local_coordinates, params, params)

    def fill_mask(self, params: PyTree, value: bool) -> PyTree:
        """Return a mask for `params` in which every entry is `value`."""
        return jax.tree.map(lambda leaf: np.full(leaf.shape, value), self.get_step_shapes(params))

    def find_dimensionless(self, params: PyTree) -> PyTree:
        """Return a mask of the dimensionless coordinates, such as logs; by default all of them."""
        return self.fill_mask(params, True)

    def find_unused(self, step: PyTree) -> PyTree:
        """Return a NumPy mask of the entries of `step` that are no coordinates, and have no effect.

        They let a leaf whose components share some entries keep its shape.
        """
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, bool), step)

    # Constraints

    def find_violations(self, params: PyTree) -> dict[str, Array]:
        """Return ``{error message: is violated}`` for each constraint on `params`.

        In a message, ``{name}`` stands for the dotted name of `params` within the whole pytree.
        """
        return {}

    def find_active_bounds(self, params: PyTree) -> PyTree:
        """Return a mask of the coordinates that are at a lower bound."""
        return self.fill_mask(params, False)

    def find_structural_zeros(self, params: PyTree) -> PyTree:
        """Return a mask of the coordinates of entries that stay zero, and are not parameters."""
        return self.fill_mask(params, False)

    def get_vanishing(self, params: PyTree) -> list[Array]:
        """Return the non-negative quantities in `params` that can approach zero.

        A run does not converge while any of them is near zero and growing.
        """
        return []

    def is_singular(self, params: PyTree, fixed: Fixed) -> Array:
        """Return whether a variance that is not `fixed` is at its floor, although the data vary."""
        return jnp.array(False)

    def is_infeasible(self, params: PyTree, fixed: Fixed) -> Array:
        """Return whether a run must stop at `params`; by default, if they are singular."""
        return self.is_singular(params, fixed)

    # Symmetries

    def count_symmetries(self, params: PyTree, fixed: Fixed) -> int:
        """Return the number of directions, such as rotations, that preserve the distribution."""
        return 0

    def project_onto_symmetries(self, params: PyTree, step: PyTree) -> PyTree:
        """Return the orthogonal projection of `step` onto the symmetries at `params`."""
        return jax.tree.map(jnp.zeros_like, step)

    def canonicalize(self, params: PyTree) -> PyTree:
        """Return the standard representative of the parameters that are equivalent to `params`."""
        return params

    def align(self, params: PyTree, reference: PyTree) -> PyTree:
        """Return the parameters equivalent to `params` that are closest to `reference`."""
        return params

    # Preconditioning. The geometry of a prepared model describes its internal parameters.

    def to_internal(self, params: PyTree) -> PyTree:
        """Convert the user's `params` to the parameters that the prepared model iterates on."""
        return params

    def to_external(self, params: PyTree) -> PyTree:
        """Convert the prepared model's `params` to the user's; the inverse of `to_internal`."""
        return params


def check_geometry(geometry: object, description: str) -> None:
    """Raise TypeError, starting with `description`, unless `geometry` is a `Geometry`."""
    if not isinstance(geometry, Geometry):
        raise TypeError(f"{description} is {geometry!r}; give an instance such as Positive().")


def check_geometry_member(owner: type) -> None:
    """Raise TypeError unless the class `owner` has `geometry` as a property or a constant."""
    if "geometry" in inspect.get_annotations(owner, format=Format.FORWARDREF):
        raise TypeError(
            f"{owner.__name__}.geometry is annotated, and so a leaf; remove the annotation."
        )
    member = inspect.getattr_static(owner, "geometry")
    if inspect.isfunction(member):
        raise TypeError(f"{owner.__name__}.geometry is a method; decorate it with @property.")
    if not isinstance(member, property):
        check_geometry(member, f"{owner.__name__}.geometry")


def nest_violation(field: object, message: str) -> str:
    """Return the error `message` of the subtree `field`, as a message of the enclosing pytree."""
    return message.replace("{name}", f"{{name}}.{field}")


class Chart(Geometry):
    """A space given by one pair of maps to and from unconstrained coordinates.

    Args:
        unconstrain: Maps parameters to coordinates.
        constrain: The inverse of `unconstrain`.
    """

    def __init__(
        self, unconstrain: Callable[[PyTree], PyTree], constrain: Callable[[PyTree], PyTree]
    ) -> None:
        self._unconstrain = unconstrain
        self._constrain = constrain

    def unconstrain(self, params: PyTree) -> PyTree:
        return self._unconstrain(params)

    def constrain(self, coordinates: PyTree) -> PyTree:
        return self._constrain(coordinates)

    def to_local_coordinates(self, origin: PyTree, params: PyTree) -> PyTree:
        return jax.tree.map(jnp.subtract, self.unconstrain(params), self.unconstrain(origin))

    def from_local_coordinates(self, origin: PyTree, step: PyTree) -> PyTree:
        return self.constrain(jax.tree.map(jnp.add, self.unconstrain(origin), step))

    def find_dimensionless(self, params: PyTree) -> PyTree:
        return self.fill_mask(params, False)
