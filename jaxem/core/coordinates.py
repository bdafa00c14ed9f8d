"""Flat, unconstrained coordinates about one point, in which to take derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpy.typing import NDArray

from jaxem.core.geometry.masked import MaskedGeometry
from jaxem.core.parameter_space import ParameterSpace, build_absolute_chart, find_free_coordinates
from jaxem.core.params import Fixed, restore_fixed
from jaxem.numerics.linalg import symmetrize
from jaxem.utils.control import batched_map
from jaxem.utils.struct import PyTree
lazy from jaxem.core.problem import Problem

MAX_DENSE_SIZE = 5000


class Coordinates:
    """The coordinates of `space` as one vector, which is zero at `origin`.

    With `absolute`, steps are in the coordinates of `unconstrain`, even if `space` has local
    coordinates.

    Attributes:
        zero: The origin's coordinates.
        unravel: Converts a vector to a pytree of coordinates.
    """

    def __init__(
        self, space: ParameterSpace, origin: PyTree, fixed: Fixed, *, absolute: bool = False
    ) -> None:
        self.space, self.origin, self.fixed = space, origin, fixed
        self._masked = MaskedGeometry(space.geometry, fixed)
        self._geometry = build_absolute_chart(space, fixed) if absolute else self._masked
        self._shapes = self._geometry.get_step_shapes(origin)
        self.zero, self.unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, self._shapes))

    @property
    def bounded(self) -> Array:
        """Return a mask of the coordinates that are at a lower bound."""
        return ravel_pytree(self._masked.find_active_bounds(self.origin))[0]

    @property
    def free(self) -> NDArray[np.bool_]:
        """Return a mask of the coordinates that do not belong to a fixed parameter."""
        return find_free_coordinates(self.space, self._shapes, self.fixed)

    @property
    def absent(self) -> Array:
        """Return a mask of the coordinates of structural zeros."""
        flags = self._masked.rearrange_flags(self.space.absent(self.origin), self.origin)
        return ravel_pytree(flags)[0]

    @property
    def present(self) -> Array:
        """Return a mask of the `free` coordinates that are not structural zeros."""
        return ~self.absent & self.free

    @property
    def interior(self) -> Array:
        """Return a mask of the `present` coordinates that are not at a bound."""
        return ~self.bounded & self.present

    @property
    def has_symmetries(self) -> bool:
        """Return whether some directions leave the distribution unchanged."""
        return self.space.n_symmetries(self.origin, self.fixed) > 0

    def along_symmetries(self, vector: Array) -> Array:
        """Return the projection of `vector` onto the directions that preserve the distribution."""
        step = self.space.along_symmetries(self.origin, self.unravel(vector))
        return ravel_pytree(step)[0]

    def params(self, vector: Array) -> PyTree:
        """Return the parameters at the coordinates `vector`."""
        moved = self._geometry.from_local_coordinates(self.origin, self.unravel(vector))
        return restore_fixed(moved, self.origin, self.fixed)

    def coordinates(self, params: PyTree) -> Array:
        """Return the coordinates of `params` as a vector; the inverse of the method `params`."""
        return ravel_pytree(self._geometry.to_local_coordinates(self.origin, params))[0]

    def gradient(self, function: Callable[[PyTree], Array]) -> Array:
        """Return the gradient at the origin of `function`, which takes parameters."""
        return jax.grad(lambda vector: function(self.params(vector)))(self.zero)

    def curvature(
        self, function: Callable[[PyTree], Array]
    ) -> tuple[Array, Callable[[Array], Array]]:
        """Return the gradient of `function` at the origin, and the map v ↦ −Hessian · v."""
        gradient, product = jax.linearize(jax.grad(lambda v: function(self.params(v))), self.zero)
        return gradient, lambda vector: -product(vector)

    def hessian(self, function: Callable[[PyTree], Array]) -> tuple[Array, Array]:
        """Return the gradient and the negative Hessian of `function`, a few columns at a time."""
        if (size := len(self.zero)) > MAX_DENSE_SIZE:
            raise ValueError(
                f"The model has {size} parameters, and dense information matrices stop at "
                f"{MAX_DENSE_SIZE}; use jaxem.bootstrap."
            )
        gradient, product = self.curvature(function)
        matrix = batched_map(product, jnp.eye(size, dtype=self.zero.dtype), 8)
        return gradient, symmetrize(matrix)

    def project_gradient(self, gradient: Array) -> Array:
        """Return the projected `gradient`, which is zero at a Karush-Kuhn-Tucker point."""
        return jnp.where(self.bounded, jnp.maximum(gradient, 0), gradient)


class LocalCoordinates(Coordinates):
    """The `Coordinates` of the model of `problem`, in which its fixed parameters do not move."""

    def __init__(self, problem: Problem, origin: PyTree, *, absolute: bool = False) -> None:
        super().__init__(problem.model, origin, problem.fixed, absolute=absolute)
        self.problem = problem
