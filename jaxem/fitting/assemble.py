"""Assembly of the `FitResult` from the scores and the histories of the runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.compilation import RunTime, compiled
from jaxem.core.model import Model
from jaxem.fitting.driver import RunBatch
from jaxem.fitting.finalize import RunScores
from jaxem.fitting.history import History, get_initial_capacity
from jaxem.fitting.loop import Run
from jaxem.fitting.result import FitResult, Optima
from jaxem.utils.control import is_traced


@compiled(static_argnames="keeps_restarts", run_time=RunTime.NEGLIGIBLE)
def build_result(
    model: Model,
    runs: Run,
    run_scores: RunScores,
    start_counts: Array | None,
    margin: Array,
    keeps_restarts: bool,
) -> FitResult:
    """Return the `FitResult` of the best run, without the fields that `attach_history` sets.

    Args:
        model: The user's model.
        runs: The runs.
        run_scores: Their scores.
        start_counts: The number of starts that each run represents, or None for one each.
        margin: The difference in objective below which two optima count as one.
        keeps_restarts: Whether to store the result of every run in `FitResult.restarts`.
    """
    unset: Any = None
    results = FitResult(
        params=run_scores.params,
        log_likelihood=run_scores.objective - jax.vmap(model.log_prior)(run_scores.params),
        objective=run_scores.objective,
        history=unset,
        passes=unset,
        n_iter=jnp.maximum(runs.n_iter, 0),
        n_evaluations=runs.n_evaluations,
        status=run_scores.status,
        flags=run_scores.flags,
        figure=model.figure,
    )
    optima = Optima(
        jnp.where(run_scores.is_valid & results.converged, run_scores.score, jnp.nan),
        jnp.ones_like(runs.status) if start_counts is None else start_counts,
        margin,
    )
    best = jax.tree.map(lambda leaf: leaf[run_scores.winner], results)
    return best.replace(optima=optima, restarts=results if keeps_restarts else None)


def attach_history(result: FitResult, run_batch: RunBatch, run_scores: RunScores) -> FitResult:
    """Return `result` with `history`, `passes` and `records`.

    An eager fit builds them on the host, because their length, ``max_iter + 1``, would otherwise
    cause a compilation.
    """
    runs, max_iter = run_batch.runs, run_batch.max_iter
    values = run_batch.history, runs.n_iter, runs.objective, run_scores.objective, run_scores.winner
    xp: Any = jnp if is_traced(values) else np
    history, n_iter, old_objectives, objectives, winner = jax.tree.map(xp.asarray, values)
    # Shift the history of a run whose objective was recomputed, so that it ends at the new value.
    with np.errstate(invalid="ignore"):
        shifted = history.objectives - old_objectives[:, None] + objectives[:, None]
    is_unchanged = (objectives == old_objectives)[:, None]
    history = history.replace(objectives=xp.where(is_unchanged, history.objectives, shifted))
    best_history, best_n_iter = jax.tree.map(lambda leaf: leaf[winner][None], (history, n_iter))
    best_history = jax.tree.map(
        lambda leaf: leaf[0], best_history.export(best_n_iter, max_iter + 1)
    )
    length = min(max(get_initial_capacity(len(n_iter), max_iter), history.capacity), max_iter + 1)
    best_history, history = jax.device_put(
        (best_history, result.restarts and history.export(n_iter, length))
    )
    restarts = result.restarts and _set_history(result.restarts, history)
    return _set_history(result, best_history).replace(restarts=restarts)


def _set_history(result: FitResult, history: History) -> FitResult:
    return result.replace(
        history=history.objectives, passes=history.passes, records=history.records
    )
