"""Successive halving of a few runs on all the data, which keeps those that can become the best."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.compilation import compiled
from jaxem.core.problem import Problem
from jaxem.fitting.driver import UNLIMITED, RunBatch
from jaxem.fitting.finalize import RunScores
from jaxem.fitting.loop import RUNNING, Run
from jaxem.fitting.runner import Runner
from jaxem.fitting.search.ranking import Tolerances, compute_ranks, get_valid_scores
from jaxem.utils.control import repeat_until
from jaxem.utils.struct import Struct

_FIRST_STEPS = 4

# A run continues only if it could end this many nats, for rows of weight 1, above the best run.
_MIN_ADVANTAGE = 0.3


class _HalvingState(Struct):
    """The state of successive halving between two stages.

    Attributes:
        limits: The step count at which each run pauses next, or −1 if it does not continue.
        scores: The score of each run after the last stage.
        stage: The stage index.
    """

    limits: Array
    scores: Array
    stage: Array
    done: Array


class _Stage(NamedTuple):
    run_batch: RunBatch
    state: _HalvingState
    scores: Any


def run_successive_halving(
    problem: Problem, runner: Runner, run_batch: RunBatch, is_initial: Array, tolerances: Tolerances
) -> tuple[RunBatch, RunScores]:
    """Advance the runs that are marked `is_initial` in stages, and finish the best.

    Each stage doubles the step count and halves the number of runs. The other runs of `run_batch`
    start only if all of those fail.
    """

    def run_stage(stage: _Stage) -> _Stage:
        run_batch = runner.driver(problem, stage.run_batch, tolerances.tol, stage.state.limits, 1)
        scores = runner.score_runs(problem, run_batch.runs)
        return _Stage(
            run_batch, _update_state(problem, run_batch.runs, scores, stage.state), scores
        )

    stage = _Stage(run_batch, _init_state(run_batch.runs, is_initial), None)
    stage = repeat_until(
        lambda stage: stage.state.done, run_stage, stage, runner.driver.is_concrete
    )
    return stage.run_batch, stage.scores


@compiled()
def _init_state(runs: Run, is_initial: Array) -> _HalvingState:
    limits = jnp.where(is_initial, np.int32(_FIRST_STEPS), np.int32(-1))
    return _HalvingState(
        limits, jnp.full_like(runs.objective, -jnp.inf), jnp.int32(0), jnp.array(False)
    )


@compiled()
def _update_state(
    problem: Problem, runs: Run, run_scores: RunScores, state: _HalvingState
) -> _HalvingState:
    scores, is_running = get_valid_scores(run_scores), runs.status == RUNNING
    ranks, best = compute_ranks(scores), scores.max()
    advantage = _MIN_ADVANTAGE * jnp.minimum(problem.data.total_weight / problem.data.n_used, 1)
    # A run is assumed to gain no more than it did in the last stage.
    can_become_best = 2 * scores - state.scores > best + advantage + problem.compute_ulp_tolerance(
        best
    )
    is_retained = (
        can_become_best & (ranks < jnp.maximum(len(scores) >> (state.stage + 1), 2)) & is_running
    )
    is_best = (ranks == 0) & is_running
    has_other_runs = jnp.any(is_retained & ~is_best) | ~jnp.isfinite(best)
    next_limits = jnp.where(has_other_runs, 2 * jnp.maximum(runs.n_iter, _FIRST_STEPS), UNLIMITED)
    continues = jnp.where(jnp.isfinite(best), is_retained | is_best, is_running) & ~state.done
    limits = jnp.where(continues, next_limits, np.int32(-1))
    return _HalvingState(limits, scores, state.stage + 1, ~continues.any())
