"""The record of each run's steps, and the limits that bound its memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.problem import Problem
from jaxem.utils.struct import PyTree, Struct, static

DEFAULT_MAX_ITER = 10_000

_MAX_STEP_COUNT = 10**7
_MAX_RUN_COUNT = 10**5

# An entry is an objective and a pass count: 8 bytes in float32.
_INITIAL_ENTRY_COUNT = 2**22
_MAX_ENTRY_COUNT = 2**28


class Recorder(Struct):
    """The user's `record` function.

    Attributes:
        function: Takes parameters in the data's units.
        relabel: Whether to put the parameters in their canonical form, as in the fit's result.
    """

    function: Callable[[PyTree], PyTree]
    relabel: bool = static()

    def __call__(self, problem: Problem, params: PyTree) -> PyTree:
        params = problem.to_user_params(params)
        values = self.function(problem.model.canonical(params) if self.relabel else params)
        return jax.tree.map(jnp.asarray, values)


class History(Struct):
    """The progress of runs, as NumPy or JAX arrays with the leading axes ``(run count, capacity)``.

    Entries after a run's last step are arbitrary.

    Attributes:
        objectives: The objective at the start and after each step.
        passes: The cumulative passes over the data at each of those points.
        records: The values of the `Recorder` at each of those points, or None.
    """

    objectives: Any
    passes: Any
    records: PyTree = None

    def allocate(self, capacity: int, xp: Any = np) -> History:
        """Return zeros for `capacity` steps, where this history has the shapes of one step."""
        check_record_size(self.count_record_values() * capacity)
        return jax.tree.map(lambda a: xp.zeros((len(a), capacity, *a.shape[1:]), a.dtype), self)

    def count_record_values(self) -> int:
        """Return the total size of `records`."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.records))

    @property
    def capacity(self) -> int:
        """The number of entries for each run."""
        return self.objectives.shape[1]

    def record(self, runs: Array, steps: Array, entries: History) -> History:
        """Return this history with the `entries` of `runs`, unless their step is out of range."""
        return jax.tree.map(lambda a, new: a.at[runs, steps].set(new, mode="drop"), self, entries)

    def copy_window(self, window: History, old_steps: Any, new_steps: Any) -> History:
        """Return this history with each run's steps after `old_steps`, up to `new_steps`.

        `window` holds them, with its first entry for step ``max(old_steps, 0)``. This history must
        be on the host. It is updated in place, unless it has to grow.
        """
        history = self
        if (shortfall := int(new_steps.max()) + 1 - self.capacity) > 0:
            history = self._extend(self.capacity + max(shortfall, self.capacity))
        step_counts = new_steps - old_steps
        runs, offsets = np.nonzero(np.arange(step_counts.max()) < step_counts[:, None])
        steps = old_steps[runs] + 1 + offsets
        window_index = runs, steps - np.maximum(old_steps, 0)[runs]
        for leaf, new in zip(jax.tree.leaves(history), jax.tree.leaves(window), strict=True):
            leaf[runs, steps] = np.asarray(new)[window_index]
        return history

    def _extend(self, capacity: int) -> History:
        """Return this history with unused entries appended, up to `capacity`."""
        xp = self.objectives.__array_namespace__()

        def extend_leaf(leaf: Any) -> Any:
            shape = len(leaf), capacity - self.capacity, *leaf.shape[2:]
            return xp.concatenate([leaf, xp.full(shape, _get_fill_value(leaf), leaf.dtype)], axis=1)

        return jax.tree.map(extend_leaf, self)

    def export(self, n_iter: Any, length: int) -> History:
        """Return `length` entries for each run, which are NaN, or else 0, after `n_iter`."""
        xp, capacity = self.objectives.__array_namespace__(), min(self.capacity, length)
        is_recorded = np.arange(capacity)[None] <= n_iter[:, None]

        def mask_leaf(leaf: Any) -> Any:
            mask = is_recorded.reshape(*is_recorded.shape, *[1] * (leaf.ndim - 2))
            return xp.where(mask, leaf[:, :capacity], _get_fill_value(leaf))

        return jax.tree.map(mask_leaf, self)._extend(length)


def _get_fill_value(leaf: Any) -> Any:
    return np.array(np.nan if jnp.issubdtype(leaf.dtype, jnp.inexact) else 0, leaf.dtype)


def check_record_size(value_count: int) -> None:
    """Raise ValueError if records of `value_count` values exceed the size limit."""
    if value_count > _MAX_ENTRY_COUNT:
        raise ValueError(
            f"record would store {value_count} values over all runs and steps, and the limit is "
            f"{_MAX_ENTRY_COUNT}; record less, or lower max_iter or n_restarts."
        )


def get_initial_capacity(run_count: int, max_iter: int) -> int:
    """Return the history entries to allocate per run, capped for a large `max_iter`."""
    return min(max_iter, max(DEFAULT_MAX_ITER, _INITIAL_ENTRY_COUNT // run_count)) + 1


def check_size_limits(max_iter: int, n_restarts: int | None) -> None:
    """Raise ValueError if `max_iter`, `n_restarts` or their histories exceed the size limits."""
    if max_iter > _MAX_STEP_COUNT:
        raise ValueError(f"max_iter is {max_iter}; use at most {_MAX_STEP_COUNT}.")
    if n_restarts is None:
        return
    if n_restarts > _MAX_RUN_COUNT:
        raise ValueError(f"n_restarts is {n_restarts}; use at most {_MAX_RUN_COUNT}.")
    if n_restarts * get_initial_capacity(n_restarts, max_iter) > _MAX_ENTRY_COUNT:
        max_step_count = _MAX_ENTRY_COUNT // n_restarts - 1
        raise ValueError(
            f"n_restarts={n_restarts} with max_iter={max_iter} needs over {_MAX_ENTRY_COUNT} "
            f"history entries; lower n_restarts, or max_iter to {max_step_count}."
        )
