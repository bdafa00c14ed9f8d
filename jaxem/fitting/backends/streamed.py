"""Exact EM over a stream: the host sums the E-step over batches and passes it to the loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxem.core.m_step import drop_unused_rows
from jaxem.core.model import Model
from jaxem.core.params import Fixed
from jaxem.core.problem import Problem
from jaxem.core.reader import Reader
from jaxem.core.stats import PrecomputedSummary
from jaxem.data.container import Data
from jaxem.data.stream import Stream, StreamError
from jaxem.fitting.backends.coreset import build_global_coreset
from jaxem.fitting.backends.local import Backend
from jaxem.fitting.finalize import RunScores
from jaxem.fitting.history import History
from jaxem.fitting.loop import Limits, Run, advance_runs
from jaxem.fitting.result import Status
from jaxem.methods.base import Method
from jaxem.utils.struct import PyTree


class Streamed(Backend):
    """The backend for a stream. All active runs share each pass over the data."""

    is_local = False

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def problem(self, model: Model, data: Data, fixed: Fixed) -> Problem:
        return Problem.prepare(model, data, fixed).replace(streamed=True)

    def advance(
        self,
        problem: Problem,
        method: Method,
        runs: Run,
        history: History,
        limits: Limits,
        width: int,
    ) -> tuple[Run, History]:
        if not problem.streamed:
            return super().advance(problem, method, runs, history, limits, width)
        host_runs = jax.device_get(runs.replace(state=method.next_point(runs.state)))
        active_indices = np.flatnonzero(limits.find_active(host_runs))
        if not active_indices.size:
            return runs, history
        objectives = np.nan_to_num(host_runs.objective, nan=-np.inf)
        best_index = np.where(host_runs.status <= Status.MAX_ITER, objectives, -np.inf).argmax()
        with _attach_params_to_errors(
            lambda: problem.model.geometry.to_external(_take_run(host_runs.params, best_index))
        ):
            e_step = partial(_e_step, problem.fixed)
            totals = self._run_data_pass(problem.model, e_step, host_runs.state, active_indices)
        # Inactive runs receive the totals of an active run, and ignore them.
        total_indices = np.minimum(
            np.searchsorted(active_indices, np.arange(len(objectives))), len(active_indices) - 1
        )
        summaries = PrecomputedSummary(
            jax.tree.map(lambda *leaves: np.stack(leaves)[total_indices], *totals)
        )
        limits = limits.replace(max_rounds=np.int32(1))
        return advance_runs(problem, method, runs, history, limits, len(objectives), summaries)

    def recompute_objectives(
        self, model: Model, problem: Problem, run_scores: RunScores, is_needed: Any
    ) -> Any:
        with _attach_params_to_errors(lambda: _take_run(run_scores.params, run_scores.winner)):
            totals = self._run_data_pass(
                model, _log_likelihood, run_scores.params, np.flatnonzero(is_needed)
            )
        objectives = np.array(run_scores.objective)
        log_priors = np.asarray(jax.vmap(model.log_prior)(run_scores.params))
        objectives[is_needed] = totals + log_priors[is_needed]
        return objectives

    def _run_data_pass(
        self, model: Model, function: Callable[..., Any], params: PyTree, run_indices: Any
    ) -> list[PyTree]:
        model, params = jax.device_put(model), jax.device_get(params)
        points = [jax.device_put(_take_run(params, index)) for index in run_indices]
        return self.reader.total(lambda batch: [function(model, point, batch) for point in points])


def stream_data(model: Model, stream: Stream) -> tuple[Data, Streamed]:
    """Validate `stream` in one pass, and return a coreset of its rows and its backend."""
    reader = Reader(model, stream)
    for _ in reader:
        pass
    return build_global_coreset(reader, reader.n_rows), Streamed(reader)


@partial(jax.jit, static_argnums=0)
def _e_step(fixed: Fixed, model: Model, params: PyTree, batch: Data) -> tuple[PyTree, Array]:
    stats, log_likelihood = model.e_step(params, batch)
    return drop_unused_rows(model, params, stats, fixed), log_likelihood


@jax.jit
def _log_likelihood(model: Model, params: PyTree, batch: Data) -> Array:
    return model.log_likelihood(params, batch)


def _take_run(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


@contextmanager
def _attach_params_to_errors(get_params: Any) -> Iterator[None]:
    """Set the `params` of any `StreamError` raised in this context to `get_params()`."""
    try:
        yield
    except StreamError as error:
        error.params = get_params()
        error.add_note(
            "The last parameters are in this error's `params`; pass them as init to go on."
        )
        raise
