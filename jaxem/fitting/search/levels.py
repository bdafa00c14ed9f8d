"""The search on large data, in which growing subsamples propose optima and all the rows decide."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.calls import find_fit_violations, is_any_violated, raise_violations
from jaxem.core.compilation import RunTime, compiled
from jaxem.core.problem import Problem
from jaxem.core.protocols import ComponentEvidence, Prediction, require_method
from jaxem.data.container import Data
from jaxem.data.subsamples import compute_coreset_probabilities, draw_coreset, mix_probabilities
from jaxem.fitting.driver import RunBatch
from jaxem.fitting.loop import Run, init_run
from jaxem.fitting.runner import Runner
from jaxem.fitting.search.halving import run_successive_halving
from jaxem.fitting.search.plan import CANDIDATE_COUNT, Schedule, SearchPlan, plan_search
from jaxem.fitting.search.ranking import (
    Tolerances,
    compute_ranks,
    find_best_unperturbed,
    find_near_best,
    get_valid_scores,
    is_winner_invalid,
    merge_duplicates,
)
from jaxem.fitting.search.rounds import SearchResult, search_in_rounds
from jaxem.methods.base import Method
from jaxem.utils.control import apply_if
from jaxem.utils.struct import PyTree, Struct

# The second subsample is drawn from a pool that is this many times as large.
_POOL_FACTOR = 3


class Candidates(Struct):
    """The best distinct optima on a subsample, best first, padded with other runs.

    Attributes:
        params: Their parameters, along a leading axis.
        start_counts: The number of runs that each represents.
        is_near_best: Whether each is distinct, and within sampling error of the best.
        is_invalid: Whether the data or the fixed parameters violate a constraint.
    """

    params: PyTree
    start_counts: Array
    is_near_best: Array
    is_invalid: Array


def search(problem: Problem, runner: Runner, tolerances: Tolerances, max_iter: int) -> SearchResult:
    """Search for the global maximum, first on subsamples if the data are large.

    Args:
        problem: The problem to solve.
        runner: Starts and scores the runs. Its key also draws the local moves.
        tolerances: The tolerances on all the data.
        max_iter: The maximum number of steps of a run on all the data.
    """
    plan = plan_search(problem, runner.key)
    if plan.first_rows is None:
        return _search_from_starts(problem, runner, plan.first_schedule, tolerances, max_iter)

    sample, probabilities, violations = _draw_first_sample(problem, plan.first_rows)
    raise_violations(violations, problem.data)
    subproblem, sample_tolerances = _restrict_problem(problem, sample, plan)
    schedule = plan.first_schedule
    result = _search_from_starts(
        subproblem, runner, schedule, sample_tolerances, schedule.max_finalist_steps
    )
    candidates = _select_candidates(result, sample_tolerances, violations)
    if plan.second_schedule is not None:
        is_undecided = _has_weak_component(problem.model, sample, candidates, sample_tolerances)
        refine = partial(_search_second_level, problem, runner, plan, probabilities)
        candidates = apply_if(is_undecided, refine, candidates)
    run_batch = RunBatch(_init_runs(problem, runner.driver.method, candidates), max_iter)
    run_batch, scores = run_successive_halving(
        problem, runner, run_batch, candidates.is_near_best, tolerances
    )
    return SearchResult(run_batch, scores, candidates.start_counts)


def _search_from_starts(
    problem: Problem, runner: Runner, schedule: Schedule, tolerances: Tolerances, max_iter: int
) -> SearchResult:
    run_batch = runner.start_runs(
        problem, schedule.run_count, tolerances.tol, max_iter, schedule.batch_width
    )
    return search_in_rounds(problem, runner, schedule, run_batch, tolerances)


def _search_second_level(
    problem: Problem, runner: Runner, plan: SearchPlan, probabilities: Array, candidates: Candidates
) -> Candidates:
    """Return the candidates after local moves on more rows, which favour those of low density."""
    schedule = plan.second_schedule
    assert schedule is not None
    sample, move_data = _draw_second_samples(
        problem.model, problem.data, plan, probabilities, candidates
    )
    sample = problem.data if sample is None else sample
    subproblem, tolerances = _restrict_problem(problem, sample, plan)
    runs = _init_runs(subproblem, runner.driver.method, candidates)
    run_batch = RunBatch(runs, schedule.max_finalist_steps)
    result = search_in_rounds(
        subproblem, runner, schedule, run_batch, tolerances, candidates.start_counts, move_data
    )
    return _select_candidates(result, tolerances, {})


def _restrict_problem(
    problem: Problem, sample: Data, plan: SearchPlan
) -> tuple[Problem, Tolerances]:
    """Return `problem` on `sample`, and tolerances to match the sample's resolution."""
    subproblem = Problem(problem.model, sample, problem.fixed, problem.user_model)
    return subproblem.with_reduced_data(), _compute_sample_tolerances(sample, plan.component_size)


@compiled(run_time=RunTime.NEGLIGIBLE)
def _compute_sample_tolerances(sample: Data, component_size: int) -> Tolerances:
    row_weight = sample.total_weight / sample.n_used
    # A superfluous component gains about one row's weight for each of its parameters.
    return Tolerances(row_weight / 20, row_weight / 2, row_weight * component_size)


@compiled(static_argnames="rows")
def _draw_first_sample(problem: Problem, rows: int) -> tuple[Data, Array, dict[str, Array]]:
    """Return a coreset of `rows` rows, each row's sampling probability, and data violations."""
    probabilities = compute_coreset_probabilities(problem.data)
    violations = find_fit_violations(problem.model, problem.data)
    return draw_coreset(problem.data, rows, probabilities), probabilities, violations


@compiled()
def _draw_second_samples(
    model: PyTree, data: Data, plan: SearchPlan, probabilities: Array, candidates: Candidates
) -> tuple[Data | None, Data]:
    """Return the second subsample, or None for all the rows, and a smaller one for local moves."""
    assert plan.first_rows is not None
    if plan.second_rows is not None:
        data = draw_coreset(data, _POOL_FACTOR * plan.second_rows, probabilities)
    params = jax.tree.map(lambda leaf: leaf[0], candidates.params)
    weights = data.row_weights / data.total_weight
    log_densities = require_method(model, Prediction.score_samples)(params, data)
    log_densities = jnp.where(weights > 0, jnp.nan_to_num(log_densities, neginf=-1e6), 0)
    deficits = jnp.clip(jnp.sum(weights * log_densities) - log_densities, 0, 100)
    probabilities = mix_probabilities(data, weights * deficits**2)
    sample = plan.second_rows and draw_coreset(data, plan.second_rows, probabilities)
    return sample or None, draw_coreset(data, plan.first_rows, probabilities)


@compiled()
def _has_weak_component(
    model: PyTree, sample: Data, candidates: Candidates, tolerances: Tolerances
) -> Array:
    """Return whether sampling noise could explain a component of the best of `candidates`."""
    params = jax.tree.map(lambda leaf: leaf[0], candidates.params)
    evidence = require_method(model, ComponentEvidence.measure_evidence)(params, sample)
    return (
        ~jnp.all(evidence > 2 * tolerances.min_gain + 120 * tolerances.margin)
        & ~candidates.is_invalid
    )


@compiled()
def _select_candidates(
    result: SearchResult, tolerances: Tolerances, violations: dict[str, Array]
) -> Candidates:
    scores = get_valid_scores(result.scores)
    start_counts = merge_duplicates(scores, result.start_counts, tolerances.margin)
    scores = jnp.where(start_counts > 0, scores, -jnp.inf)
    # If no run is valid, the least bad one goes on.
    is_fallback = ~jnp.isfinite(scores.max()) & (np.arange(len(scores)) == result.scores.winner)
    ranks = compute_ranks(jnp.where(is_fallback, 0, scores))
    assert result.is_perturbed is not None
    is_kept = find_best_unperturbed(scores, result.is_perturbed, CANDIDATE_COUNT // 2)
    order = jnp.argsort(jnp.where(is_kept | (ranks == 0), ranks - len(ranks), ranks))
    indices = order[np.arange(CANDIDATE_COUNT) % len(scores)]
    is_first_copy = np.arange(CANDIDATE_COUNT) < len(scores)
    is_near_best = find_near_best(scores, tolerances)[indices]
    return Candidates(
        params=jax.tree.map(lambda leaf: leaf[indices], result.run_batch.runs.params),
        start_counts=jnp.where(is_first_copy, start_counts[indices], 0),
        is_near_best=(is_near_best & is_first_copy) | (np.arange(CANDIDATE_COUNT) == 0),
        is_invalid=is_any_violated(violations) | is_winner_invalid(result.scores),
    )


@compiled()
def _init_runs(problem: Problem, method: Method, candidates: Candidates) -> Run:
    return jax.vmap(partial(init_run, problem, method, invalid=candidates.is_invalid))(
        candidates.params
    )
