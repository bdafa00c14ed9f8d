"""Statistics that the fitting code treats in a special way."""

from abc import ABC, abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.data.container import Data
from jaxem.data.shards import PerRow
from jaxem.utils.struct import PyTree, Struct


class RowStats(PerRow):
    """The data and each row's posterior q, not summed."""

    data: Data
    q: PyTree


class NumericalStats(Struct):
    """The statistics of parameters that have no closed-form M-step.

    Attributes:
        score: The gradient of Q at the E-step's parameters, which adds over rows. A fit needs
            nothing else for its Newton steps.
        rows: What the exact M-step needs; None after `drop_rows`.
    """

    score: PyTree
    rows: RowStats | None = None


def drop_rows(stats: PyTree) -> PyTree:
    """Return `stats` without the rows of any `NumericalStats`, which `jit` then never computes."""

    def drop(node: Any) -> Any:
        return node.replace(rows=None) if _is_numerical(node) else node

    return jax.tree.map(drop, stats, is_leaf=_is_numerical)


def has_dropped_rows(stats: PyTree) -> bool:
    """Return whether `drop_rows` has removed rows from `stats`."""
    nodes = jax.tree.leaves(stats, is_leaf=_is_numerical)
    return any(_is_numerical(node) and node.rows is None for node in nodes)


def _is_numerical(node: Any) -> bool:
    return isinstance(node, NumericalStats)


def compute_linear_term(score: PyTree, params: PyTree, old_params: PyTree) -> Array:
    """Return the first-order change in Q from `old_params`, where its gradient is `score`."""
    terms = jax.tree.map(lambda g, new, old: jnp.sum(g * (new - old)), score, params, old_params)
    return jnp.stack(jax.tree.leaves(terms)).sum()


class Summary(Struct, ABC):
    """Sufficient statistics of a data set without missing values, enough for a model's E-step."""

    @property
    @abstractmethod
    def n_rows(self) -> int:
        """Return the cost of `e_step`, as the equivalent number of data rows."""

    @abstractmethod
    def e_step(self, params: PyTree) -> tuple[PyTree, Array]:
        """Return the result of `Model.e_step` at `params` on the summarised data."""


class PrecomputedSummary(Summary):
    """A `Summary` that returns the precomputed outputs of an E-step."""

    outputs: tuple[PyTree, Array]

    @property
    def n_rows(self) -> int:
        return 1

    def e_step(self, params: PyTree) -> tuple[PyTree, Array]:
        return self.outputs
