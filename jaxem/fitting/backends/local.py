"""The single-device backend. The loop and the search are independent of the backend."""

from typing import Any

from jaxem.core.model import Model
from jaxem.core.params import Fixed
from jaxem.core.problem import Problem
from jaxem.data.container import Data
from jaxem.fitting.finalize import RunScores, recompute_objectives
from jaxem.fitting.history import History
from jaxem.fitting.loop import Limits, Run, advance_runs
from jaxem.fitting.result import FitResult
from jaxem.methods.base import Method


class Backend:
    """The backend that holds all data and runs on one device, and the base of the others."""

    is_local = True
    """Whether the data and the runs are in the memory of one device."""

    is_multiprocess = False
    """Whether other processes must make identical calls."""

    def problem(self, model: Model, data: Data, fixed: Fixed) -> Problem:
        """Return the `Problem` for `model` on `data`, which may be a coreset of the full data."""
        return Problem.prepare(model, data, fixed).with_reduced_data()

    def advance(
        self,
        problem: Problem,
        method: Method,
        runs: Run,
        history: History,
        limits: Limits,
        width: int,
    ) -> tuple[Run, History]:
        """Call `advance_runs` with these arguments. A backend may run fewer rounds."""
        return advance_runs(problem, method, runs, history, limits, width)

    def recompute_objectives(
        self, model: Model, problem: Problem, run_scores: RunScores, is_needed: Any
    ) -> Any:
        """Return the objectives of `run_scores`, recomputed by `model` where `is_needed`."""
        return recompute_objectives(Problem(model, problem.rows, ()), run_scores, is_needed)

    def collect_result(self, result: FitResult) -> FitResult:
        """Return `result` on this process's default device."""
        return result
