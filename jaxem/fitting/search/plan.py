"""The sizes and the effort of a search, which follow from the shapes of the problem."""

import jax
import numpy as np
from jax import Array

from jaxem.core.problem import Problem
from jaxem.core.protocols import ComponentEvidence, Starts
from jaxem.data.buckets import get_bucket_size
from jaxem.fitting.driver import UNLIMITED
from jaxem.fitting.initialize import draw_start
from jaxem.utils.struct import Struct, static

MAX_RUN_COUNT = 64

# The number of runs that a search carries from one subsample to the next, and to all the data.
CANDIDATE_COUNT = 8

# The work of one step of all the starts, in rows times parameters.
_WORK_PER_STEP = 2**26

# The work that each of many components adds for a row, beyond that of its parameters.
_COMPONENT_COST = 24

_MAX_STALLED_ROUNDS = 40


class Schedule(Struct):
    """The effort of the search on one set of rows.

    Attributes:
        run_count: The number of runs that exist at a time.
        batch_width: The maximum number of runs to vmap together on a CPU.
        screening_steps: The number of steps with which each new run is screened.
        finalist_count: The number of best runs that continue after each screening stage.
        max_finalist_steps: The maximum step count of a run that continues.
        move_count: The number of local moves in a round.
        max_stalled_rounds: The number of consecutive rounds without improvement that ends the
            search if no two starts agree.
        agreement_count: The number of starts at the best optimum that ends the search at once.
        is_provisional: Whether the search only proposes candidates, so that runs which are far
            behind after screening need not be finished.
    """

    run_count: int = static()
    batch_width: int = static()
    screening_steps: int = static()
    finalist_count: int = static()
    max_finalist_steps: int = static()
    move_count: int = static()
    max_stalled_rounds: int = static()
    agreement_count: int = static()
    is_provisional: bool = static()


class SearchPlan(Struct):
    """The levels of a search: random starts, then local moves on more rows if those are needed.

    Attributes:
        first_rows: The size of the subsample for the random starts, or None to use all the data.
        first_schedule: The schedule of the random starts.
        second_rows: The size of the larger subsample, or None to use all the data.
        second_schedule: Its schedule, or None if the search has no second level.
        component_size: The number of entries of the parameters, for each component.
    """

    first_rows: int | None = static()
    first_schedule: Schedule = static()
    second_rows: int | None = static()
    second_schedule: Schedule | None = static()
    component_size: int = static()


def plan_search(problem: Problem, key: Array | None) -> SearchPlan:
    """Return a plan for `problem`, with more starts and rounds the cheaper its EM step is."""
    model = problem.model
    leaves = jax.tree.leaves(draw_start.eval_shape(problem, key))
    param_count = sum(leaf.size for leaf in leaves)
    component_count = 1
    if has_components := model.defines(ComponentEvidence.measure_evidence):
        component_count = len(leaves[0])
    component_size = param_count // component_count
    min_rows = model.get_min_search_rows(problem.fixed)
    min_rows = min_rows if problem.n_rows == problem.data.n_rows else None
    # The plan is the same with and without padding.
    row_count = get_bucket_size(problem.n_rows, problem.data.x.shape[1])
    first_rows = max(min_rows or row_count, 2 * param_count)

    def count_affordable_runs(rows: int) -> int:
        return _WORK_PER_STEP // (
            rows
            * (param_count + _COMPONENT_COST * max(component_count - 8, 0))
            * model.traits.row_cost
        )

    if row_count <= 2 * first_rows:
        schedule = _schedule_starts(problem, count_affordable_runs(row_count), is_subsampled=False)
        return SearchPlan(None, schedule, None, None, component_size)
    schedule = _schedule_starts(problem, count_affordable_runs(first_rows), is_subsampled=True)
    if not (schedule.move_count and has_components):
        return SearchPlan(first_rows, schedule, None, None, component_size)
    second_rows = max(8, row_count // (16 * first_rows)) * first_rows
    second_rows = second_rows if 3 * second_rows <= row_count else row_count
    affordable_count = count_affordable_runs(second_rows)
    second_schedule = Schedule(
        run_count=CANDIDATE_COUNT,
        batch_width=1,
        screening_steps=6,
        finalist_count=int(np.clip(affordable_count, 1, 3)),
        max_finalist_steps=40,
        move_count=schedule.move_count,
        max_stalled_rounds=int(np.clip(affordable_count // 4, 2, 3)),
        agreement_count=int(UNLIMITED),
        is_provisional=True,
    )
    uses_all_rows = second_rows == row_count
    return SearchPlan(
        first_rows,
        schedule,
        None if uses_all_rows else second_rows,
        second_schedule,
        component_size,
    )


def _schedule_starts(problem: Problem, affordable_count: int, *, is_subsampled: bool) -> Schedule:
    # A subsample only proposes candidates, so it gets less effort than data that decide.
    max_count = MAX_RUN_COUNT // 2 if is_subsampled else MAX_RUN_COUNT
    max_count = min(max_count, problem.model.traits.max_starts)
    count = int(np.clip(affordable_count, problem.model.traits.min_starts, max_count))
    max_rounds = 2 if is_subsampled else min(_MAX_STALLED_ROUNDS, max_count)
    move_count = max(min(count // 2, CANDIDATE_COUNT // 2 if is_subsampled else count), 4)
    return Schedule(
        run_count=count,
        # A costly step gains nothing from a batch, whose finished runs would still take time.
        batch_width=8 if affordable_count > 16 else 1,
        screening_steps=max(count // (3 if is_subsampled else 2), 3),
        finalist_count=max(count // 8, 1),
        max_finalist_steps=max(2 * count, 12) if is_subsampled else int(UNLIMITED),
        move_count=move_count if problem.model.defines(Starts.neighbour) else 0,
        max_stalled_rounds=int(np.clip(affordable_count // 64, 2, max_rounds)),
        agreement_count=3 * count // 4 if count > 16 else 2,
        is_provisional=is_subsampled,
    )
