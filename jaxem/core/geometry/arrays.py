"""Spaces of one array whose entries are constrained one by one."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxem.core.geometry.base import Geometry
from jaxem.core.params import Fixed
from jaxem.numerics.special import MIN_POSITIVE, log_ratio, replace_zeros

# A rate or probability below this value is at its bound of zero.
NEGLIGIBLE = 1e4 * MIN_POSITIVE


class Real(Geometry):
    """An array of any real numbers, which are their own coordinates."""

    def get_origin(self, step: Array) -> Array:
        return jnp.zeros_like(step)

    def to_local_coordinates(self, origin: Array, params: Array) -> Array:
        return params - origin

    def from_local_coordinates(self, origin: Array, step: Array) -> Array:
        return origin + step

    def find_dimensionless(self, params: Array) -> Array:
        return self.fill_mask(params, False)


class Positive(Geometry):
    """An array of positive numbers, whose coordinates are their logarithms."""

    def get_origin(self, step: Array) -> Array:
        return jnp.ones_like(step)

    def to_local_coordinates(self, origin: Array, params: Array) -> Array:
        return log_ratio(replace_zeros(params), replace_zeros(origin))

    def from_local_coordinates(self, origin: Array, step: Array) -> Array:
        return origin * jnp.exp(step)

    def find_violations(self, params: Array) -> dict[str, Array]:
        return {"{name} must be positive": jnp.any(params <= 0)}


class NonNegative(Positive):
    """An array of numbers, such as Poisson rates, whose maximum-likelihood value may be zero."""

    def find_violations(self, params: Array) -> dict[str, Array]:
        return {"{name} must not be negative": jnp.any(params < 0)}

    def find_active_bounds(self, params: Array) -> Array:
        return params < NEGLIGIBLE

    def get_vanishing(self, params: Array) -> list[Array]:
        return [params]


class InverseDispersion(Positive):
    """An array of positive numbers, such as gamma shapes, that diverge on a point mass.

    A run in which an entry exceeds the limit is singular.

    Args:
        get_limit: Returns the value above which an entry is singular, given the array.
    """

    def __init__(self, get_limit: Callable[[Array], float]) -> None:
        self.get_limit = get_limit

    def find_active_bounds(self, params: Array) -> Array:
        return params > self.get_limit(params)

    def is_singular(self, params: Array, fixed: Fixed) -> Array:
        return jnp.any(self.find_active_bounds(params)) & (not fixed)

    def is_infeasible(self, params: Array, fixed: Fixed) -> Array:
        # An M-step keeps an entry at up to 8 times the limit.
        return jnp.any(params > 9 * self.get_limit(params)) & (not fixed)


class Dispersion(InverseDispersion):
    """Positive numbers, such as variances, whose reciprocals are an `InverseDispersion`."""

    def find_active_bounds(self, params: Array) -> Array:
        return super().find_active_bounds(1 / params)

    def is_infeasible(self, params: Array, fixed: Fixed) -> Array:
        return super().is_infeasible(1 / params, fixed)


class Probability(Geometry):
    """An array of probabilities, whose maximum-likelihood value may be 0 or 1.

    The coordinates are logits, negated at the upper bound so that every bound is a lower one.
    """

    @staticmethod
    def clip(p: Array) -> Array:
        """Return `p` limited to the range from which an EM step can move it."""
        return jnp.clip(p, MIN_POSITIVE, 1 - 4 * float(jnp.finfo(p.dtype).eps))

    @staticmethod
    def _is_at_upper_bound(p: Array) -> Array:
        return 1 - p < max(8 * float(jnp.finfo(p.dtype).eps), NEGLIGIBLE)

    def get_origin(self, step: Array) -> Array:
        return jnp.full_like(step, 0.5)

    def to_local_coordinates(self, origin: Array, params: Array) -> Array:
        get_log_ratio = Positive().to_local_coordinates
        step = get_log_ratio(origin, params) - get_log_ratio(1 - origin, 1 - params)
        return jnp.where(self._is_at_upper_bound(origin), -step, step)

    def from_local_coordinates(self, origin: Array, step: Array) -> Array:
        odds = origin * jnp.exp(jnp.where(self._is_at_upper_bound(origin), -step, step))
        return odds / (odds + (1 - origin))

    def find_violations(self, params: Array) -> dict[str, Array]:
        return {"{name} must lie between 0 and 1": jnp.any((params < 0) | (params > 1))}

    def find_active_bounds(self, params: Array) -> Array:
        return (params < NEGLIGIBLE) | self._is_at_upper_bound(params)

    def get_vanishing(self, params: Array) -> list[Array]:
        return [params, 1 - params]
