"""The starting and scoring of runs, which a search and a fixed set of restarts share."""

from typing import NamedTuple

from jax import Array

from jaxem.core.calls import raise_violations
from jaxem.core.problem import Problem
from jaxem.fitting.driver import Driver, RunBatch
from jaxem.fitting.finalize import RunScores, convert_runs, score_runs
from jaxem.fitting.history import check_record_size
from jaxem.fitting.initialize import init_runs
from jaxem.fitting.loop import Run, describe_entries
from jaxem.utils.struct import PyTree


class Runner(NamedTuple):
    """The settings of a fit that hold for all its runs, on the full data or on a subsample.

    Attributes:
        driver: The driver that advances the runs.
        key: A PRNG key from which to draw the starts, or None to start from `init_params`.
        init_params: The user's `init` with a leading axis, or None. With `key`, it supplies the
            fixed parameters.
    """

    driver: Driver
    key: Array | None
    init_params: PyTree

    def start_runs(
        self, problem: Problem, count: int, tol: Array, max_iter: int, width: int
    ) -> RunBatch:
        """Return `count` initial runs, which the driver is to advance `width` at a time.

        On the first eager call for these shapes, the programs that start, advance and score the
        runs compile concurrently.
        """
        arguments = problem, self.driver.method, self.key, self.init_params, count
        if self.driver.can_precompile and (shapes := init_runs.precompile(*arguments)):
            self.driver.precompile(problem, shapes[0], tol, width)
            convert_runs.precompile(
                problem, self.init_params, shapes[0], self.should_relabel(problem)
            )
        runs, violations = init_runs(*arguments)
        raise_violations(violations, problem.data)
        check_record_size(describe_entries(problem, runs).count_record_values() * (max_iter + 1))
        return RunBatch(runs, max_iter)

    def score_runs(self, problem: Problem, runs: Run) -> RunScores:
        """Return the scores of `runs`."""
        return score_runs(problem, self.init_params, runs, self.should_relabel(problem))

    def should_relabel(self, problem: Problem) -> bool:
        """Return whether the labels are arbitrary, so that results are put in canonical form."""
        return self.init_params is None and problem.data.labels is None
