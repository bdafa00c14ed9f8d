"""Reports of parameters that the data cannot identify."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxem.core.params import get_named_leaves
from jaxem.utils.struct import PyTree, Struct, static

_MAX_LISTED_COUNT = 8


class Unidentified(Struct):
    """One possible cause of unidentified parameters. It applies if any of its masks is set.

    Attributes:
        reason: The cause and its remedy. ``{columns}`` stands for the names of `columns`.
        entries: For some leaves, by dotted name, a Boolean mask of the leaf's shape.
        columns: The columns whose missing values cannot be predicted, shape ``(d,)``.
        is_unbounded: Whether the cause leaves the likelihood without a maximum.
    """

    reason: str = static()
    entries: dict[str, Array]
    columns: Array
    is_unbounded: Array | bool = False

    def rename(self, get_name: Callable[[str], str]) -> Unidentified:
        """Return this report with `get_name` applied to the name of each leaf."""
        return self.replace(entries={get_name(name): mask for name, mask in self.entries.items()})

    def drop_component_axis(self) -> Unidentified:
        """Return this report without the leading axis, of length 1, of each mask."""
        return self.replace(entries={name: mask[0] for name, mask in self.entries.items()})

    def list_entries(self) -> list[str]:
        """Return the name of each unidentified entry, such as ``covariance[0, 2]``."""
        return [
            f"{name}{index.tolist() or ''}"
            for name, mask in self.entries.items()
            for index in np.argwhere(mask)
        ]

    def describe(self, column_names: Sequence[Any]) -> str | None:
        """Return a message that names the parameters and the cause; None if it does not apply."""
        if not (leaf_names := [name for name, mask in self.entries.items() if np.any(mask)]):
            return None
        names = [repr(column_names[index]) for index in np.flatnonzero(self.columns).tolist()]
        listed = ", ".join(names[:_MAX_LISTED_COUNT]) + ", ..." * (len(names) > _MAX_LISTED_COUNT)
        reason = self.reason.replace("{columns}", f"column{'s' * (len(names) > 1)} {listed}")
        return f"The data do not identify entries of {' and '.join(leaf_names)}: {reason}."


def nest_reports(parent: Any, reports: list[Unidentified]) -> list[Unidentified]:
    """Return `reports` with `parent` prefixed to the name of each leaf."""
    return [report.rename(lambda name: f"{parent}.{name}") for report in reports]


def mask_whole_leaves(params: PyTree, names: Sequence[str]) -> dict[str, Array]:
    """Return `Unidentified.entries` that select every entry of the named leaves."""
    leaves = get_named_leaves(params)
    return {name: jnp.ones(jnp.shape(leaves[name]), bool) for name in names}


def merge_masks(reports: list[Unidentified], params: PyTree) -> PyTree:
    """Return Booleans shaped like `params`: the entries that any report selects."""
    masks = {
        name: jnp.zeros(jnp.shape(leaf), bool) for name, leaf in get_named_leaves(params).items()
    }
    for report in reports:
        for name, mask in report.entries.items():
            masks[name] |= mask
    return jax.tree.unflatten(jax.tree.structure(params), masks.values())


def set_unidentified_columns(params: PyTree, columns: NDArray[np.bool_]) -> None:
    """Store with `params`, outside their leaves, the columns that their fit could not predict."""
    if columns.any():
        object.__setattr__(params, "_unidentified_columns", columns)


def get_unidentified_columns(params: PyTree) -> NDArray[np.bool_] | None:
    """Return the mask that `set_unidentified_columns` stored, or None."""
    return getattr(params, "_unidentified_columns", None)
