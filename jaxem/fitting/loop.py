"""The compiled loop, which advances many runs in vmapped batches of bounded width."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.compilation import compiled
from jaxem.core.problem import Problem
from jaxem.core.stats import Summary
from jaxem.data.container import Data
from jaxem.fitting.history import History
from jaxem.fitting.result import Status
from jaxem.methods.base import Method
from jaxem.methods.stopping import create_trend, estimate_remaining_gain
from jaxem.utils.control import are_all_finite, batch_any, batched_map, select
from jaxem.utils.hardware import get_hardware
from jaxem.utils.struct import PyTree, Struct

RUNNING = -1

MAX_CPU_BATCH_WIDTH = 32


class Run(Struct):
    """One run in progress.

    Attributes:
        state: The state of the method.
        params: The last accepted parameters.
        objective: The objective at `params`.
        best: The highest objective so far, against which many small decreases accumulate.
        tolerance_met: Whether the last accepted step met the tolerance. Convergence needs two in a
            row.
        n_iter: The number of steps taken; −1 until the start has been evaluated.
        n_evaluations: The number of passes over the data.
        accepted_evaluation_count: The value of `n_evaluations` when `params` was accepted.
        trend: The state of the stopping rule for a method that has none of its own.
        status: `RUNNING` or a `Status` code.
    """

    state: PyTree
    params: PyTree
    objective: Array
    best: Array
    tolerance_met: Array
    n_iter: Array
    n_evaluations: Array
    accepted_evaluation_count: Array
    trend: Array
    status: Array


class Limits(Struct):
    """When the loop ends or pauses each run. No field causes a compilation.

    Attributes:
        tol: The stopping tolerance, in nats.
        max_iter: The step count at which a run ends.
        max_rounds: The maximum number of rounds. A round steps the first few active runs, so that
            memory is bounded and an active run replaces each finished one.
        first_steps: For each run, the step that the first entry of its `History` records.
        last_steps: For each run, the step count at which it pauses.
    """

    tol: Any
    max_iter: Any
    max_rounds: Any
    first_steps: Any
    last_steps: Any

    def find_active(self, runs: Run) -> Any:
        """Return a mask of the `runs` that have neither ended nor paused."""
        return (runs.status == RUNNING) & (runs.n_iter < self.last_steps)


def get_batch_width(data: Data, max_cpu_width: int = MAX_CPU_BATCH_WIDTH) -> int:
    """Return the number of runs to vmap together. On large `data`, one run occupies all cores.

    `max_cpu_width` limits the time that a CPU spends on finished runs while others continue.
    """
    # The runs of a sequence model each hold arrays as long as the data, and wait for the slowest.
    if get_hardware().is_accelerator:
        return max((2**19 if data.steps else 2**24) // data.x.size, 1)
    return min(max((2**15 if data.steps else 2**18) // data.x.size, 1), max_cpu_width)


def init_run(
    problem: Problem, method: Method, params: PyTree, invalid: Array | bool = False
) -> Run:
    """Return a run that starts at `params`, with `Status.INVALID` if `invalid`."""
    dtype = problem.data.x.dtype
    return Run(
        state=method.init(problem, params),
        params=params,
        objective=jnp.array(jnp.nan, dtype),
        best=jnp.array(-jnp.inf, dtype),
        tolerance_met=jnp.array(False),
        n_iter=jnp.int32(-1),
        n_evaluations=jnp.int32(0),
        accepted_evaluation_count=jnp.int32(0),
        trend=create_trend(dtype),
        status=jnp.where(invalid, jnp.int32(Status.INVALID), jnp.int32(RUNNING)),
    )


@compiled(static_argnames="width")
def advance_runs(
    problem: Problem,
    method: Method,
    runs: Run,
    history: History,
    limits: Limits,
    width: int,
    summaries: Summary | None = None,
) -> tuple[Run, History]:
    """Step each of `runs` until it ends or reaches `limits`, and record the steps in `history`.

    Args:
        problem: The problem to solve.
        method: The fitting method.
        runs: The runs, along a leading axis.
        history: The record of the runs. Steps beyond its capacity are not recorded.
        limits: When to end or pause the runs.
        width: The number of runs to vmap together.
        summaries: A `Summary` for each run, which replaces `problem.summary`.
    """
    run_count = len(runs.status)

    def step_element(element: tuple[Run, Array, Summary | None]) -> Run:
        run_problem = problem if element[2] is None else problem.replace(summary=element[2])
        return _step_run(run_problem, method, limits.tol, limits.max_iter, *element[:2])

    def run_round(carry: tuple[Run, History, Array]) -> tuple[Run, History, Array]:
        runs, history, round_count = carry
        elements = runs, limits.find_active(runs), summaries
        if width >= run_count:
            index = jnp.arange(run_count)
            runs = stepped = batched_map(step_element, elements, width)
        else:
            index = lax.top_k(elements[1].astype(jnp.float32), width)[1]
            selected = jax.tree.map(lambda leaf: leaf[index], elements)
            stepped = batched_map(step_element, selected, width)
            runs = replace_runs(runs, index, stepped)
        steps = jnp.maximum(stepped.n_iter, 0) - limits.first_steps[index]
        history = history.record(index, steps, get_entries(problem, stepped))
        return runs, history, round_count + 1

    def should_continue(carry: tuple[Run, History, Array]) -> Array:
        return batch_any(limits.find_active(carry[0])) & (carry[2] < limits.max_rounds)

    return lax.while_loop(should_continue, run_round, (runs, history, jnp.int32(0)))[:2]


@jax.jit
def get_entries(problem: Problem, runs: Run) -> History:
    """Return the current entry of the history of each of `runs`."""
    records = problem.recorder and jax.vmap(partial(problem.recorder, problem))(runs.params)
    return History(runs.objective, runs.accepted_evaluation_count, records)


def describe_entries(problem: Problem, runs: Run) -> History:
    """Return a history with the shapes and dtypes of `get_entries`, without computing it."""
    if problem.recorder is None:
        return History(runs.objective, runs.accepted_evaluation_count)
    return get_entries.eval_shape(problem, runs)


def replace_runs(runs: Run, indices: Array, new_runs: Run) -> Run:
    """Return `runs` with `new_runs` at the distinct `indices`."""
    return jax.tree.map(lambda old, new: old.at[indices].set(new), runs, new_runs)


def _step_run(
    problem: Problem, method: Method, tol: Array, max_iter: Array, run: Run, is_active: Array
) -> Run:
    """Return `run` after one step of `method`, or unchanged unless `is_active`."""
    state, step_info = method.step(problem, run.state)
    is_first, is_accepted = run.n_iter < 0, is_active & step_info.accepted
    step_info = step_info.replace(objective=jnp.asarray(step_info.objective, run.objective.dtype))
    trend, remaining, collapsed = run.trend, step_info.remaining, step_info.collapsed
    if remaining is None:
        trend, remaining = estimate_remaining_gain(
            problem, trend, run.params, run.objective, step_info
        )
        trend = jnp.where(is_accepted, trend, run.trend)
    if collapsed is None:
        collapsed = problem.model.collapsed(step_info.params, problem.fixed)
    non_finite = ~are_all_finite((step_info.objective, step_info.params))
    collapsed &= ~is_first
    has_decreased = method.monotone & (
        step_info.objective < run.best - problem.compute_rounding_tolerance(step_info.objective)
    )
    tolerance_met = (remaining < tol) & step_info.may_converge
    status = jnp.int32(RUNNING)
    for condition, code in (  # Later entries take precedence.
        (run.n_iter + 1 >= max_iter, Status.MAX_ITER),
        (tolerance_met & run.tolerance_met, Status.CONVERGED),
        (has_decreased, Status.FELL),
        (collapsed, Status.COLLAPSED),
        (non_finite, Status.NON_FINITE),
    ):
        status = jnp.where(condition, jnp.int32(code), status)
    failed = is_accepted & (non_finite | collapsed | has_decreased)
    is_recorded = is_accepted & (is_first | ~failed)
    n_evaluations = run.n_evaluations + jnp.where(is_active, step_info.passes, 0).astype(jnp.int32)
    return Run(
        state=select(is_active & ~failed, state, run.state),
        params=select(is_recorded, step_info.params, run.params),
        objective=jnp.where(is_recorded, step_info.objective, run.objective),
        best=jnp.where(is_recorded, jnp.maximum(run.best, step_info.objective), run.best),
        tolerance_met=jnp.where(is_accepted, tolerance_met, run.tolerance_met),
        n_iter=run.n_iter + is_recorded.astype(jnp.int32),
        n_evaluations=n_evaluations,
        accepted_evaluation_count=jnp.where(
            is_recorded, n_evaluations, run.accepted_evaluation_count
        ),
        trend=trend,
        status=jnp.where(is_accepted, status, run.status),
    )
