"""The host side of the loop: one call under a trace, and short blocks of steps when eager."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from tqdm.auto import tqdm

from jaxem.core.problem import Problem
from jaxem.fitting.backends.local import Backend
from jaxem.fitting.history import History, get_initial_capacity
from jaxem.fitting.loop import (
    MAX_CPU_BATCH_WIDTH,
    RUNNING,
    Limits,
    Run,
    advance_runs,
    describe_entries,
    get_batch_width,
)
from jaxem.methods.base import Method
from jaxem.utils.struct import Struct, static

UNLIMITED = np.int32(np.iinfo(np.int32).max)

# Python handles Ctrl-C and updates the progress bar only between blocks.
_BLOCK_SECONDS = 0.2

# The history entries of one block, over all its runs.
_WINDOW_ENTRY_COUNT = 2**14
_MAX_WINDOW_RECORD_SIZE = 2**22


class RunBatch(Struct):
    """Runs along a leading axis, and their record.

    Attributes:
        max_iter: The maximum number of steps of a run.
        history: The steps so far: on the host in an eager fit, and None before the first step.
    """

    runs: Run
    max_iter: int = static()
    history: History | None = None


class Driver:
    """Advances the run batches of one fit with one method, and updates one progress bar.

    Args:
        method: The fitting method.
        is_concrete: Whether the fit is eager. Its compiled loop then records a block of steps at a
            time, so that the program does not depend on `max_iter`.
        bar: The progress bar, or None.
        backend: The backend; by default, the local one.
    """

    def __init__(
        self, method: Method, is_concrete: bool, bar: Any = None, backend: Backend | None = None
    ) -> None:
        self.method, self.is_concrete = method, is_concrete
        self.bar, self.backend = bar, backend or Backend()

    @property
    def can_precompile(self) -> bool:
        """Whether the fit is eager, and `precompile` knows the program of its loop."""
        return self.is_concrete and self.backend.is_local

    def __call__(
        self,
        problem: Problem,
        run_batch: RunBatch,
        tol: Array,
        limits: Any = None,
        width: int = MAX_CPU_BATCH_WIDTH,
    ) -> RunBatch:
        """Advance each run until it ends or its step count reaches its entry of `limits`.

        Args:
            problem: The problem to solve.
            run_batch: The runs.
            tol: The stopping tolerance, in nats.
            limits: The step count at which to pause each run, or None for no limit.
            width: The maximum number of runs to vmap together on a CPU.
        """
        runs, max_iter = run_batch.runs, run_batch.max_iter
        limits = _build_limits(run_batch, tol, limits)
        width = get_batch_width(problem.data, width)
        if self.is_concrete:
            return self._advance_in_blocks(problem, run_batch, limits, width)
        capacity = get_initial_capacity(len(runs.status), max_iter)
        history = run_batch.history or describe_entries(problem, runs).allocate(capacity, jnp)
        runs, history = self.backend.advance(problem, self.method, runs, history, limits, width)
        return RunBatch(runs, max_iter, history)

    def precompile(self, problem: Problem, runs: Run, tol: Array, width: int) -> None:
        """Start to compile the loop of an eager call with these arguments; `runs` are shapes."""
        limits = _build_limits(RunBatch(runs, 0), tol, None)
        width = get_batch_width(problem.data, width)
        advance_runs.precompile(
            problem, self.method, runs, _allocate_window(problem, runs), limits, width
        )

    def _advance_in_blocks(
        self, problem: Problem, run_batch: RunBatch, limits: Limits, width: int
    ) -> RunBatch:
        runs, last_steps = run_batch.runs, np.asarray(limits.last_steps)
        empty_window = _allocate_window(problem, runs)
        history = run_batch.history or jax.tree.map(np.copy, empty_window)
        # The initial estimate of the rounds in a block. Each block reallocates the loop's memory.
        value_count = problem.rows.x.size
        round_count = max(2**16 / value_count, min(2**25 / value_count, 8), 1)
        steps = np.asarray(runs.n_iter)
        while True:
            start_time, old_steps, first_steps = time.perf_counter(), steps, np.maximum(steps, 0)
            block_limits = limits.replace(
                max_rounds=np.int32(round_count),
                first_steps=first_steps,
                last_steps=np.minimum(last_steps, first_steps + empty_window.capacity - 1),
            )
            runs, window = self.backend.advance(
                problem, self.method, runs, empty_window, block_limits, width
            )
            steps = np.asarray(runs.n_iter)
            history = history.copy_window(window, old_steps, steps)
            is_active = (np.asarray(runs.status) == RUNNING) & (steps < last_steps)
            if self.bar is not None:
                remaining_steps = np.minimum(last_steps, run_batch.max_iter) - np.maximum(steps, 0)
                block_steps = np.maximum(steps, 0) - first_steps
                self._update_bar(runs, is_active, int(block_steps.sum()), remaining_steps)
            if not is_active.any():
                return RunBatch(runs, run_batch.max_iter, history)
            round_count *= _BLOCK_SECONDS / (time.perf_counter() - start_time)
            round_count = 16 if self.backend.is_multiprocess else min(max(round_count, 1), 1e6)

    def _update_bar(self, runs: Run, is_active: Any, step_count: int, remaining_steps: Any) -> None:
        # The total leaves out the steps that finished runs did not need.
        self.bar.total = self.bar.n + step_count + int(remaining_steps[is_active].sum())
        best_objective = np.fmax.reduce(np.asarray(runs.objective))
        self.bar.set_postfix_str(
            f"{np.sum(~is_active)}/{len(is_active)} runs ended, best {best_objective:.4f}", False
        )
        self.bar.update(step_count)


def _build_limits(run_batch: RunBatch, tol: Array, last_steps: Any) -> Limits:
    run_count = len(run_batch.runs.status)
    last_steps = np.full(run_count, UNLIMITED) if last_steps is None else last_steps
    first_steps = np.zeros(run_count, np.int32)
    return Limits(tol, np.int32(run_batch.max_iter), UNLIMITED, first_steps, last_steps)


def _allocate_window(problem: Problem, runs: Run) -> History:
    """Return an empty history for one block of steps of `runs`."""
    entries = describe_entries(problem, runs)
    capacity = int(np.clip(_WINDOW_ENTRY_COUNT // len(runs.status), 64, 4096))
    max_capacity = _MAX_WINDOW_RECORD_SIZE // max(entries.count_record_values(), 1)
    return entries.allocate(max(min(capacity, max_capacity), 2))


@contextmanager
def open_driver(
    method: Method, is_concrete: bool, progress: bool, backend: Backend
) -> Iterator[Driver]:
    """Yield a `Driver` for `method` and `backend`, with a progress bar if `progress`."""
    if not progress:
        yield Driver(method, is_concrete, None, backend)
        return
    if not is_concrete:
        raise ValueError("progress=True needs an eager call; leave it out under a trace.")
    with tqdm(desc=type(method).__name__) as bar:
        yield Driver(method, is_concrete, bar, backend)
