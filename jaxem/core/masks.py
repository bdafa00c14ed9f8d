"""Constraints on single entries of a parameter: entries that are fixed, or equal to each other."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxem.numerics.special import safe_divide, safe_log

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Equal:
    """An entry of ``fixed={...}`` that makes some entries of one parameter share their value.

    Args:
        labels: Integers that broadcast to the parameter. Entries with the same positive label are
            estimated as one value, and those with label 0 separately.
        fixed: A Boolean mask of further entries that keep their values.
    """

    labels: Any
    fixed: Any = False


class EntryMask:
    """The constrained entries of one leaf. It is hashable, so that it can be a static argument.

    In this class each coordinate of the leaf's geometry belongs to one entry, so that overwriting
    the constrained entries leaves valid coordinates for the others.

    Attributes:
        name: The dotted name of the leaf.
        is_fixed: The entries that keep their values, shaped like the leaf.
        is_free: The coordinates that remain free, shaped like the leaf's step.
        sources: For each entry, the flat index of the entry whose value it takes. None if no
            entries are equal.
    """

    def __init__(
        self,
        name: str,
        is_fixed: NDArray[np.bool_],
        is_free: NDArray[np.bool_],
        sources: NDArray[np.intp] | None = None,
    ) -> None:
        self.name, self.is_fixed, self.is_free, self.sources = name, is_fixed, is_free, sources
        contents = [None if a is None else (a.shape, a.tobytes()) for a in (is_fixed, sources)]
        self._key = type(self).__name__, name, is_free.shape, *contents

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EntryMask) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"EntryMask{self._key}"

    def restore(self, leaf: Array, source: Array) -> Array:
        """Return `leaf` with the constraints imposed; `source` has the fixed entries."""
        leaf = jnp.where(self.is_fixed, source, leaf)
        return leaf if self.sources is None else leaf.ravel()[self.sources]

    def measure_violation(self, change: Array) -> Array:
        """Return the part of a `change` in the leaf that the constraints forbid."""
        return change - self.restore(change, jnp.zeros_like(change))


class ChartMask(EntryMask):
    """A mask on a leaf whose own coordinates mix its entries, so that the mask supplies others."""

    def get_origin(self, like: Array) -> Array:
        """Return the leaf whose absolute coordinates are zero, in the dtype of `like`."""
        raise NotImplementedError

    def to_coordinates(self, origin: Array, leaf: Array) -> Array:
        """Return the step from `origin` to `leaf`."""
        raise NotImplementedError

    def from_coordinates(self, origin: Array, step: Array) -> Array:
        """Return the leaf at `step` from `origin`, before `restore`."""
        raise NotImplementedError

    def rearrange_flags(self, flags: Array, is_flagged_entry: Array) -> Array:
        """Return the geometry's `flags` of bounds or structural zeros for these coordinates.

        `is_flagged_entry` marks the entries of the leaf that are small enough to have the flag.
        """
        return flags


class SimplexMask(ChartMask):
    """A mask on probabilities, whose free entries share what the fixed ones leave.

    The coordinates are log ratios to the first free entry of each distribution.
    """

    def __init__(self, name: str, is_fixed: NDArray[np.bool_]) -> None:
        self._order = np.argsort(is_fixed, axis=-1, stable=True)
        super().__init__(name, is_fixed, ~np.take_along_axis(is_fixed, self._order, -1)[..., 1:])

    def restore(self, leaf: Array, source: Array) -> Array:
        remainder = jnp.where(self.is_fixed, 0, source).sum(axis=-1, keepdims=True)
        free = jnp.where(self.is_fixed, 0, leaf)
        scaled = safe_divide(remainder * free, free.sum(axis=-1, keepdims=True), source)
        return jnp.where(self.is_fixed, source, scaled)

    def get_origin(self, like: Array) -> Array:
        return jnp.full_like(like, 1 / like.shape[-1])

    def to_coordinates(self, origin: Array, leaf: Array) -> Array:
        tiny = jnp.finfo(leaf.dtype).tiny
        change = jnp.log(jnp.maximum(leaf, tiny) / jnp.maximum(origin, tiny))
        change = jnp.take_along_axis(change, self._order, -1)
        return change[..., 1:] - change[..., :1]

    def from_coordinates(self, origin: Array, step: Array) -> Array:
        change = jnp.concatenate([jnp.zeros_like(origin[..., :1]), step * self.is_free], -1)
        change = jnp.take_along_axis(change, np.argsort(self._order, axis=-1), -1)
        return jax.nn.softmax(safe_log(origin) + change)

    def rearrange_flags(self, flags: Array, is_flagged_entry: Array) -> Array:
        arranged = jnp.take_along_axis(is_flagged_entry, self._order, -1)[..., 1:]
        return arranged & jnp.any(flags, axis=-1, keepdims=True)


class MatrixMask(ChartMask):
    """A mask on covariance or correlation matrices, whose coordinates are their lower triangles.

    A step is measured in the standard deviations of the origin, and on the diagonal is a logarithm.
    It may leave the positive definite matrices, where the objective is NaN.
    """

    def __init__(self, name: str, is_fixed: NDArray[np.bool_], step_shape: Shape) -> None:
        is_fixed, size = is_fixed | is_fixed.mT, is_fixed.shape[-1]
        has_diagonal = 2 * step_shape[-1] == size * (size + 1)
        self._rows, self._columns = np.tril_indices(size, 0 if has_diagonal else -1)
        is_free = ~is_fixed[..., self._rows, self._columns]
        super().__init__(name, is_fixed, reduce_shared_mask(name, is_free, step_shape))

    def get_origin(self, like: Array) -> Array:
        return jnp.broadcast_to(jnp.eye(like.shape[-1], dtype=like.dtype), like.shape)

    def _get_units(self, origin: Array) -> Array:
        deviations = jnp.sqrt(origin.diagonal(0, -2, -1))
        return deviations[..., :, None] * deviations[..., None, :]

    def to_coordinates(self, origin: Array, leaf: Array) -> Array:
        changes = ((leaf - origin) / self._get_units(origin))[..., self._rows, self._columns]
        is_diagonal = np.broadcast_to(self._rows == self._columns, changes.shape)
        step = jnp.where(is_diagonal, jnp.log1p(jnp.where(is_diagonal, changes, 0)), changes)
        return step[: len(self.is_free)]

    def from_coordinates(self, origin: Array, step: Array) -> Array:
        is_diagonal = np.broadcast_to(self._rows == self._columns, step.shape)
        changes = jnp.where(is_diagonal, jnp.expm1(jnp.where(is_diagonal, step, 0)) / 2, step)
        lower = jnp.zeros((*step.shape[:-1], *origin.shape[-2:]), step.dtype)
        lower = lower.at[..., self._rows, self._columns].set(changes)
        return origin + (lower + lower.mT) * self._get_units(origin)


def reduce_shared_mask(name: str, mask: NDArray[np.bool_], step_shape: Shape) -> NDArray[np.bool_]:
    """Return `mask` in `step_shape`, which may have one row that all the components share."""
    if mask.size > np.prod(step_shape):
        if np.any(mask != mask[:1]):
            raise ValueError(f"The components share {name}, so its mask must be the same for each.")
        mask = mask[:1]
    return mask.reshape(step_shape)


class MaskedFixed(tuple[str, ...]):
    """The names of the leaves that are fixed whole, and the `masks` of those fixed in part."""

    masks: tuple[EntryMask, ...]

    def __new__(cls, names: tuple[str, ...], masks: tuple[EntryMask, ...] = ()) -> Self:
        self = super().__new__(cls, names)
        self.masks = masks
        return self

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.masks == getattr(other, "masks", ())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((tuple(self), self.masks))


def get_masks(fixed: tuple[str, ...]) -> dict[str, EntryMask]:
    """Return the masks in `fixed`, by the names of their leaves."""
    return {mask.name: mask for mask in fixed.masks} if isinstance(fixed, MaskedFixed) else {}
