"""The search on one set of rows: screen new runs, finish the best, and perturb those in rounds."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.compilation import RunTime, compiled
from jaxem.core.params import cast, restore_fixed
from jaxem.core.problem import Problem
from jaxem.core.protocols import Starts, require_method
from jaxem.data.container import Data
from jaxem.fitting.driver import RunBatch
from jaxem.fitting.finalize import RunScores
from jaxem.fitting.loop import RUNNING, Run, get_batch_width, init_run, replace_runs
from jaxem.fitting.runner import Runner
from jaxem.fitting.search.plan import Schedule
from jaxem.fitting.search.ranking import (
    Tolerances,
    compute_ranks,
    find_best_unperturbed,
    find_near_best,
    get_valid_scores,
    is_winner_invalid,
    merge_duplicates,
)
from jaxem.methods.base import Method
from jaxem.utils.control import apply_if, batched_map, repeat_until
from jaxem.utils.struct import PyTree, Struct

# The total number of rounds is at most this many more than twice the stalled ones.
_EXTRA_ROUND_COUNT = 12

# A round whose finalists all end at optima that were already known counts as this many.
_REPEATED_ROUND_WEIGHT = 4


class SearchResult(NamedTuple):
    """The final runs and their scores, with the fields of `_Progress` that describe each run."""

    run_batch: RunBatch
    scores: RunScores
    start_counts: Array
    is_perturbed: Array | None = None


class _Progress(Struct):
    """The state of the rounds between two stages.

    Attributes:
        limits: The step count at which each run pauses next.
        start_counts: The number of runs that each run represents: itself and those that ended at
            its optimum, or 0 if it is counted with another.
        is_perturbed: Whether each run started from a local move.
        stage: The stage index: even while runs are screened, odd while the best are finished.
        best: The highest objective of a finished, valid run.
        stalled_rounds: The number of consecutive rounds that did not increase `best`.
        agreement: The fraction of `Schedule.agreement_count` that started at `best`.
        uses_local_moves: Whether new runs are to start from local moves.
        done: Whether the search has ended.
    """

    limits: Array
    start_counts: Array
    is_perturbed: Array
    stage: Array
    best: Array
    stalled_rounds: Array
    agreement: Array
    uses_local_moves: Array
    done: Array

    @classmethod
    def create(cls, schedule: Schedule, start_counts: Any, dtype: Any) -> _Progress:
        """Return the state before the first stage, for objectives of type `dtype`."""
        fields = {
            "limits": np.full(schedule.run_count, schedule.screening_steps, np.int32),
            "start_counts": start_counts,
            "is_perturbed": np.zeros(schedule.run_count, bool),
            "stage": np.int32(0),
            "best": np.array(-np.inf, dtype),
            "stalled_rounds": np.int32(0),
            "agreement": np.zeros((), dtype),
            "uses_local_moves": np.False_,
            "done": np.False_,
        }
        return cls(**jax.device_put(fields))


class _Stage(NamedTuple):
    """The carry of the loop. `scores` belong to the runs before any local moves."""

    run_batch: RunBatch
    progress: _Progress
    scores: Any


def search_in_rounds(
    problem: Problem,
    runner: Runner,
    schedule: Schedule,
    run_batch: RunBatch,
    tolerances: Tolerances,
    start_counts: Any = None,
    move_data: Data | None = None,
) -> SearchResult:
    """Improve on the new runs of `run_batch` until the starts agree or local moves stop gaining.

    Args:
        problem: The problem to solve.
        runner: Scores the runs. Its key draws the local moves.
        schedule: The effort to spend.
        run_batch: `schedule.run_count` runs that have taken no step.
        tolerances: The tolerances.
        start_counts: The number of starts that each run represents, or None for one each.
        move_data: The rows from which to draw local moves, if not those of `problem`.
    """
    driver, tol = runner.driver, tolerances.tol
    move_problem = Problem(problem.model, move_data or problem.data, problem.fixed)

    def run_stage(stage: _Stage) -> _Stage:
        run_batch = driver(
            problem, stage.run_batch, tol, stage.progress.limits, schedule.batch_width
        )
        scores = runner.score_runs(problem, run_batch.runs)
        progress = _update_progress(schedule, run_batch.runs, scores, stage.progress, tolerances)
        if schedule.move_count:
            arguments = problem, runner, schedule, move_problem, scores
            runs, progress = apply_if(
                progress.uses_local_moves,
                partial(_apply_local_moves, *arguments),
                (run_batch.runs, progress),
            )
            run_batch = run_batch.replace(runs=runs)
        return _Stage(run_batch, progress, scores)

    if start_counts is None:
        start_counts = np.ones(schedule.run_count, np.int32)
    progress = _Progress.create(schedule, start_counts, problem.data.x.dtype)
    stage = _Stage(run_batch, progress, None)
    stage = repeat_until(lambda stage: stage.progress.done, run_stage, stage, driver.is_concrete)
    return SearchResult(
        stage.run_batch, stage.scores, stage.progress.start_counts, stage.progress.is_perturbed
    )


@compiled(run_time=RunTime.NEGLIGIBLE)
def _update_progress(
    schedule: Schedule,
    runs: Run,
    run_scores: RunScores,
    progress: _Progress,
    tolerances: Tolerances,
) -> _Progress:
    """Return the state after a stage: choose the runs to finish, or stop, or start a round."""
    scores, is_running = get_valid_scores(run_scores), runs.status == RUNNING
    _, margin, min_gain = tolerances
    is_finishing = (progress.stage % 2 == 1) & ~progress.done
    finished_scores = jnp.where(is_running, -jnp.inf, scores)
    best = finished_scores.max()
    has_improved = best > progress.best + min_gain

    # Only independent starts can agree: local moves often return to their parent.
    is_near_best = (scores >= best - jnp.where(is_running, 30, 1) * margin) & jnp.isfinite(best)
    agreement = jnp.where(has_improved, 0, progress.agreement)
    agreement = jnp.where(
        progress.stage == 1,
        jnp.maximum(is_near_best.sum(dtype=best.dtype) - 1, 0) / (schedule.agreement_count - 1),
        agreement,
    )
    is_repeated = _are_all_known(finished_scores, progress.limits > 0, margin)
    round_weight = jnp.where(is_repeated, np.int32(_REPEATED_ROUND_WEIGHT), np.int32(1))
    stalled_rounds = jnp.where(has_improved, 0, progress.stalled_rounds + round_weight)
    max_rounds = schedule.max_stalled_rounds * (1 - agreement) ** 2
    max_rounds = jnp.where(jnp.isfinite(best), max_rounds, min(4 * schedule.max_stalled_rounds, 16))
    is_exhausted = (agreement >= 1) | (stalled_rounds >= max_rounds) | (schedule.move_count == 0)
    has_better_run = jnp.any(is_running & (scores > best + min_gain))
    is_last_round = progress.stage // 2 >= 2 * schedule.max_stalled_rounds + _EXTRA_ROUND_COUNT
    done = progress.done | (is_finishing & ((is_exhausted & ~has_better_run) | is_last_round))

    running_scores = jnp.where(is_running, jnp.maximum(scores, jnp.finfo(best).min), -jnp.inf)
    is_finalist = (compute_ranks(running_scores) < schedule.finalist_count) & ~is_finishing & ~done
    if schedule.is_provisional:
        is_finalist &= find_near_best(scores, tolerances) | ~jnp.isfinite(scores.max())
    return _Progress(
        limits=jnp.where(is_finalist, np.int32(schedule.max_finalist_steps), np.int32(-1)),
        start_counts=merge_duplicates(finished_scores, progress.start_counts, margin),
        is_perturbed=progress.is_perturbed,
        stage=progress.stage + 1,
        best=jnp.where(is_finishing, best, progress.best),
        stalled_rounds=jnp.where(is_finishing, stalled_rounds, progress.stalled_rounds),
        agreement=jnp.where(is_finishing, agreement, progress.agreement),
        uses_local_moves=is_finishing & ~done & ~is_exhausted,
        done=done,
    )


def _are_all_known(scores: Array, is_finalist: Array, margin: Array) -> Array:
    """Return whether each finalist's score is within `margin` of that of an earlier run."""
    is_match = (jnp.abs(scores[:, None] - scores[None]) <= margin) & ~is_finalist[None]
    return is_finalist.any() & jnp.all(is_match.any(axis=1) | ~is_finalist)


def _apply_local_moves(
    problem: Problem,
    runner: Runner,
    schedule: Schedule,
    move_problem: Problem,
    run_scores: RunScores,
    state: tuple[Run, _Progress],
) -> tuple[Run, _Progress]:
    """Replace the least useful runs by perturbations of the best distinct ones."""
    parents, keys, indices = _select_parents(*state, run_scores, runner.key, schedule.move_count)
    starts = _perturb_parents(move_problem, parents, keys)
    return _restart_runs(
        problem, runner.driver.method, schedule, *state, run_scores, indices, starts
    )


@compiled(static_argnames="move_count", run_time=RunTime.NEGLIGIBLE)
def _select_parents(
    runs: Run, progress: _Progress, run_scores: RunScores, key: Any, move_count: int
) -> tuple[PyTree, Array, Array]:
    """Return the parameters to perturb, a key for each, and the indices of the runs to replace."""
    scores = jnp.where(progress.start_counts > 0, get_valid_scores(run_scores), -jnp.inf)
    # Finished runs are replaced last, since `FitResult.optima` is built from them.
    is_optimum = jnp.isfinite(scores) & (runs.status != RUNNING)
    ranks = jnp.where(is_optimum, 0, len(scores)) + compute_ranks(scores)
    order = jnp.argsort(ranks.at[run_scores.winner].set(-1))
    # Most moves perturb one of the few best runs.
    parent_ranks = np.arange(move_count) ** 2 // (2 * move_count + 16)
    indices = order[jnp.minimum(parent_ranks, jnp.maximum(jnp.isfinite(scores).sum() - 1, 0))]
    keys = jax.random.split(jax.random.fold_in(key, 2**30 + progress.stage), move_count)
    # Moves overfit a subsample, so the best runs from the original starts remain as alternatives.
    is_kept = find_best_unperturbed(scores, progress.is_perturbed, (len(scores) - move_count) // 2)
    replaced = jnp.argsort(jnp.where(is_kept, 0, ranks).at[run_scores.winner].set(-1))[-move_count:]
    return jax.tree.map(lambda leaf: leaf[indices], runs.params), keys, replaced


@compiled()
def _perturb_parents(problem: Problem, parents: PyTree, keys: Array) -> PyTree:
    """Return a local move from each of `parents`. All the levels of a search share this program."""
    model, data = problem.model, problem.data

    def perturb(element: tuple[PyTree, Array]) -> PyTree:
        parent, key = element
        params = cast(require_method(model, Starts.neighbour)(parent, data, key), data.x.dtype)
        return restore_fixed(model.conform(params, parent), parent, problem.fixed)

    return batched_map(perturb, (parents, keys), get_batch_width(data))


@compiled(run_time=RunTime.NEGLIGIBLE)
def _restart_runs(
    problem: Problem,
    method: Method,
    schedule: Schedule,
    runs: Run,
    progress: _Progress,
    run_scores: RunScores,
    indices: Array,
    starts: PyTree,
) -> tuple[Run, _Progress]:
    invalid = is_winner_invalid(run_scores)
    new_runs = jax.vmap(partial(init_run, problem, method, invalid=invalid))(starts)
    return replace_runs(runs, indices, new_runs), progress.replace(
        limits=progress.limits.at[indices].set(schedule.screening_steps),
        start_counts=progress.start_counts.at[indices].set(1),
        is_perturbed=progress.is_perturbed.at[indices].set(True),
    )
