"""The space of probability distributions on the last axis of an array."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.geometry.arrays import NEGLIGIBLE
from jaxem.core.geometry.base import Geometry
from jaxem.numerics.special import MIN_POSITIVE, safe_log


class Simplex(Geometry):
    """An array whose last axis holds probabilities that sum to 1.

    The coordinates are log ratios to a reference category: the first whose probability is not
    small. A probability of exactly zero stays zero.

    Args:
        name: What to call the probabilities in error messages; by default, their field's name.
        sizes: The number of categories in each distribution, if some have fewer than the length of
            the axis. The probabilities and coordinates of the padding categories are zero.
    """

    def __init__(self, name: str = "{name}", sizes: Any = None) -> None:
        self.name = name
        self.sizes = sizes

    def get_origin(self, step: Array) -> Array:
        size = step.shape[-1] + 1
        return jnp.full((*step.shape[:-1], size), 1 / size, step.dtype)

    def to_local_coordinates(self, origin: Array, params: Array) -> Array:
        tiny = jnp.finfo(params.dtype).tiny
        change = jnp.log(jnp.maximum(params, tiny) / jnp.maximum(origin, tiny))
        change = self._rotate_categories(change, _find_reference(origin))
        return change[..., 1:] - change[..., :1]

    def from_local_coordinates(self, origin: Array, step: Array) -> Array:
        change = jnp.concatenate([jnp.zeros_like(origin[..., :1]), step], axis=-1)
        change = self._rotate_categories(change, -_find_reference(origin))
        return jax.nn.softmax(safe_log(origin) + change)

    def find_violations(self, params: Array) -> dict[str, Array]:
        return {
            f"{self.name} must not be negative": jnp.any(params < 0),
            f"{self.name} must sum to 1": jnp.any(jnp.abs(params.sum(axis=-1) - 1) > 1e-4),
        }

    def find_active_bounds(self, params: Array) -> Array:
        return self.arrange_by_coordinate(params, params < NEGLIGIBLE)

    def get_vanishing(self, params: Array) -> list[Array]:
        return [params]

    def arrange_by_coordinate(self, origin: Array, values: Array) -> Array:
        """Return the per-category `values` in the order of the coordinates about `origin`."""
        return self._rotate_categories(values, _find_reference(origin))[..., 1:]

    def _rotate_categories(self, values: Array, shift: Array) -> Array:
        positions = np.arange(values.shape[-1]).reshape(*[1] * (values.ndim - 1), -1)
        sizes = positions.size if self.sizes is None else self.sizes
        index = jnp.where(positions < sizes, (positions + shift) % sizes, positions)
        return jnp.take_along_axis(values, index, axis=-1, mode="promise_in_bounds")


def apply_floor(origin: Array, p: Array) -> Array:
    """Return `p` floored at `MIN_POSITIVE`, with zeros exactly where `origin` has zeros.

    The floor is needed because EM can never raise a probability from zero.
    """
    return jnp.where(origin > 0, jnp.maximum(p, MIN_POSITIVE), 0)


def scaled_step(p: Array, new: Array, counts: Array) -> Array:
    """Return √(counts / p) (new − p) in Hellinger's form, which is finite where `p` is zero."""
    counts = counts.reshape(counts.shape + (1,) * (p.ndim - counts.ndim))
    return 2 * jnp.sqrt(counts) * (jnp.sqrt(new) - jnp.sqrt(p))


def _find_reference(p: Array) -> Array:
    return jnp.argmax(p > 0.01 / p.shape[-1], axis=-1, keepdims=True)
