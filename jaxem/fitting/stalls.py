"""Detection of runs that stop on a flat ridge, where a wider dtype would still improve."""

from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.compilation import RunTime, compiled
from jaxem.core.params import Fixed
from jaxem.core.problem import Problem
from jaxem.data.container import Data
from jaxem.fitting.finalize import RunScores
from jaxem.fitting.loop import Run
from jaxem.fitting.result import Status
from jaxem.methods.base import Method
from jaxem.methods.ridge import bound_ridge_gain, has_ridges
from jaxem.utils.struct import PyTree

# A converged run may exceed `tol` by these factors in its bound on a vanishing variance, and in
# the gain that the slow offset of a state-space model may hide. By default, 0.01 and 0.02 nats.
_MAX_RIDGE_FACTOR = 10
_MAX_OFFSET_FACTOR = 200


@runtime_checkable
class HasSlowOffset(Protocol):
    """A model, such as a state-space model, whose offset EM can move more slowly than rounding."""

    def estimate_offset_speed(self, params: PyTree, data: Data, fixed: Fixed) -> Array:
        """Return about 1 − r for the rate r of EM along the offset."""


def can_stall(problem: Problem, method: Method, runs: Run) -> bool:
    """Return whether `runs` take EM steps that rounding may stop short of the maximum."""
    step = method.get_last_em_step(runs.state)
    return step is not None and (has_ridges(problem) or step.newton is not None)


@compiled(run_time=RunTime.NEGLIGIBLE)
def mark_stalled_runs(
    problem: Problem, method: Method, runs: Run, tol: Array, run_scores: RunScores
) -> tuple[RunScores, Array]:
    """Return `run_scores` with `Status.MAX_ITER` for stalled runs, and whether the best is one.

    Args:
        problem: A problem whose runs `can_stall`.
        method: The method of the runs.
        runs: All the runs, along a leading axis.
        tol: The tolerance of the fit. One below the default counts as the default.
        run_scores: The scores of the runs.
    """
    tol = jnp.maximum(tol, method.tolerance(np.float32))

    def is_run_stalled(run: Run) -> Array:
        step = method.get_last_em_step(run.state)
        squared_step = step.size
        is_stalled = bound_ridge_gain(problem, squared_step) > _MAX_RIDGE_FACTOR * tol
        if step.newton:
            is_stalled |= step.newton.is_unresolved
        if not isinstance(model := problem.model, HasSlowOffset):
            return is_stalled
        speed = model.estimate_offset_speed(run.params, problem.data, problem.fixed)
        return is_stalled | (squared_step > _MAX_OFFSET_FACTOR * tol * speed)

    is_stalled = jax.vmap(is_run_stalled)(runs) & (run_scores.status == Status.CONVERGED.value)
    status = jnp.where(is_stalled, Status.MAX_ITER.value, run_scores.status)
    return run_scores.replace(status=status), is_stalled[run_scores.winner]
