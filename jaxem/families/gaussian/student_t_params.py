"""The parameters of t components, and their space."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.core.geometry.arrays import Positive
from jaxem.core.geometry.base import nest_violation
from jaxem.core.geometry.composite import CompositeGeometry
from jaxem.core.params import Fixed, Params
from jaxem.families.gaussian.kernels import GaussianParams
from jaxem.numerics.special import log_ratio
lazy from jaxem.families.gaussian.student_t import StudentT

# The upper bound on ν. For light-tailed data, ν would diverge at an ever slower rate.
MAX_DEGREES_OF_FREEDOM = 200.0

GAUSSIAN_NAMES = {"locations": "means", "scales": "covariances"}


class StudentTParams(Params):
    """The parameters of K t distributions.

    Attributes:
        locations: Shape ``(K, d)``.
        scales: Shaped as a Gaussian's covariances. The covariance is ν / (ν − 2) times this.
        degrees_of_freedom: ν, shape ``(K,)``; None if the family fixes it.
    """

    locations: Array
    scales: Array
    degrees_of_freedom: Array | None = None


def to_gaussian_params(params: StudentTParams) -> GaussianParams:
    """Return the locations and scales as a Gaussian's means and covariances."""
    return GaussianParams(params.locations, params.scales)


def from_gaussian_params(
    gaussian_params: GaussianParams, freedom: Array | None = None
) -> StudentTParams:
    """Return the t parameters with `freedom` degrees of freedom; invert `to_gaussian_params`."""
    return StudentTParams(gaussian_params.means, gaussian_params.covariances, freedom)


def to_gaussian_names(fixed: Fixed) -> Fixed:
    """Return the names in `fixed` as a Gaussian names them."""
    return tuple(GAUSSIAN_NAMES.get(name, name) for name in fixed)


class DegreesOfFreedom(Positive):
    """The space of ν. Its coordinate is −ln ν, so that the upper bound on ν is a lower bound."""

    def to_local_coordinates(self, origin: Array, params: Array) -> Array:
        return log_ratio(origin, params)

    def from_local_coordinates(self, origin: Array, step: Array) -> Array:
        moved, limit = origin * jnp.exp(-step), jnp.maximum(origin, MAX_DEGREES_OF_FREEDOM)
        return jnp.where(moved > limit, limit, moved)

    def constrain(self, coordinates: Array) -> Array:
        return jnp.exp(-coordinates)

    def find_active_bounds(self, params: Array) -> Array:
        return params > 0.999 * MAX_DEGREES_OF_FREEDOM


class StudentTGeometry(CompositeGeometry):
    """The space of the Gaussian parameters and, if `family` estimates it, of ν."""

    def __init__(self, family: StudentT) -> None:
        estimates_freedom = family.degrees_of_freedom is None
        super().__init__([family.gaussian.geometry, *[DegreesOfFreedom()] * estimates_freedom])
        self.family = family

    def split(self, tree: StudentTParams) -> list[Any]:
        return [to_gaussian_params(tree), tree.degrees_of_freedom][: len(self.parts)]

    def join(self, template: StudentTParams, subtrees: Sequence[Any]) -> StudentTParams:
        return from_gaussian_params(*subtrees)

    def split_fixed(self, fixed: Fixed) -> list[Fixed]:
        return [to_gaussian_names(fixed), ()][: len(self.parts)]

    def describe_violation(self, part_index: int, message: str) -> str:
        return nest_violation("degrees_of_freedom", message.replace("covariances", "scales"))

    def find_active_bounds(self, params: StudentTParams) -> StudentTParams:
        bounds = super().find_active_bounds(params)
        if bounds.degrees_of_freedom is None:
            return bounds
        is_singular = self.family.find_singular_components(params)
        return bounds.replace(degrees_of_freedom=bounds.degrees_of_freedom | is_singular)
