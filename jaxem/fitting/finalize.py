"""Conversion of runs to the user's parameterisation, and their ranking."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.compilation import compiled
from jaxem.core.flags import Flags
from jaxem.core.params import restore_fixed
from jaxem.core.problem import Problem
from jaxem.core.protocols import Degeneracy, require_method
from jaxem.data.missing import assume_missing_values
from jaxem.fitting.initialize import broadcast_init
from jaxem.fitting.loop import RUNNING, Run, get_batch_width
from jaxem.fitting.result import Status, is_valid_run
from jaxem.utils.control import batched_map, fallback_if, is_traced
from jaxem.utils.struct import PyTree, Struct


class RunScores(Struct):
    """The parameters and scores of a batch of runs. All but `winner` have a leading run axis.

    Attributes:
        params: The parameters, in the user's parameterisation.
        objective: The objective at `params`.
        flags: The model's flags for `params`.
        status: The `Status` code, which is `MAX_ITER` for a run that has not ended.
        justified: Whether the run is not singular, or the data justify its singular components.
        is_inexact: Whether `objective` has reduced precision, so that a reported value needs
            another pass over the data. None if that is impossible.
        is_valid: Whether the run has neither failed nor become spurious.
        winner: The index of the highest `score` within the best class of runs. In order, the
            classes are converged, unfinished, spurious, collapsed or fallen, and non-finite.
    """

    params: PyTree
    objective: Array
    flags: Flags
    status: Array
    justified: Array
    is_inexact: Array | None
    is_valid: Array
    winner: Array

    @property
    def score(self) -> Array:
        """The objective less the excess log-likelihood, by which runs are compared."""
        return _discount_point_masses(self.objective, self.flags)


def _discount_point_masses(objective: Array, flags: Flags) -> Array:
    excess = flags.excess_log_likelihood
    return objective if excess is None else objective - excess


def score_runs(problem: Problem, init_params: PyTree, runs: Run, relabel: bool) -> RunScores:
    """Convert `runs` to the user's parameterisation, then flag and rank them.

    Args:
        problem: The problem, which holds the prepared model.
        init_params: The user's `init` with a leading axis, or None. It supplies the fixed
            parameters.
        runs: The runs, along a leading axis.
        relabel: Whether to put the parameters in their canonical form.
    """
    run_scores, degenerate = convert_runs(problem, init_params, runs, relabel)
    if degenerate is None:
        return run_scores
    operands = problem, runs.status, degenerate, run_scores
    if is_traced(degenerate):
        return fallback_if(degenerate.any(), run_scores, _examine_runs, *operands)
    return _examine_runs(*operands) if np.asarray(degenerate).any() else run_scores


@compiled(static_argnames="relabel")
def convert_runs(
    problem: Problem, init_params: PyTree, runs: Run, relabel: bool
) -> tuple[RunScores, Array | None]:
    """Rank `runs` with singular ones rejected; also return a mask of the degenerate runs."""
    prepared, data, fixed = problem.model, problem.data, problem.fixed

    def convert(element: tuple[PyTree, PyTree]) -> tuple[Any, ...]:
        internal_params, init_params = element
        params = restore_fixed(prepared.geometry.to_external(internal_params), init_params, fixed)
        params = prepared.canonical(params) if relabel else params
        needs_exact = prepared.needs_exact_objective(internal_params, data)
        is_inexact = None if needs_exact is False else jnp.asarray(needs_exact)
        is_singular = prepared.is_singular(internal_params, fixed)
        return params, prepared.flags(params, data, fixed), is_inexact, is_singular

    objective = runs.objective
    elements = runs.params, broadcast_init(init_params, len(runs.status))
    params, flags, is_inexact, is_singular = batched_map(
        convert, elements, 2 * get_batch_width(data)
    )
    if is_singular is None:
        return _rank_runs(
            params, objective, flags, runs.status, jnp.ones_like(objective, bool), is_inexact
        ), None
    if flags.excess_log_likelihood is None:
        flags = flags.replace(excess_log_likelihood=jnp.zeros_like(objective))
    run_scores = _rank_runs(params, objective, flags, runs.status, ~is_singular, is_inexact)
    degenerate = is_singular if flags.spurious is None else is_singular | flags.spurious.any(axis=1)
    return run_scores, degenerate & jnp.isfinite(objective)


@compiled()
def _examine_runs(
    problem: Problem, status: Array, degenerate: Array, run_scores: RunScores
) -> RunScores:
    """Rank the runs again, accepting the `degenerate` ones that hold point masses or outliers."""

    def examine_run(element: tuple[Array, PyTree, Flags]) -> tuple[Array, Flags]:
        is_degenerate, params, flags = element
        return lax.cond(
            is_degenerate,
            lambda: examine(params, problem.data, problem.fixed, flags),
            lambda: (jnp.array(False), flags),
        )

    examine = require_method(problem.model, Degeneracy.examine_degeneracy)
    accepted, flags = lax.map(examine_run, (degenerate, run_scores.params, run_scores.flags))
    justified = run_scores.justified | accepted
    return _rank_runs(
        run_scores.params, run_scores.objective, flags, status, justified, run_scores.is_inexact
    )


def _rank_runs(
    params: PyTree,
    objective: Array,
    flags: Flags,
    status: Array,
    justified: Array,
    is_inexact: Array | None,
) -> RunScores:
    """Return the `RunScores` of runs that left the loop with `status`."""
    status = jnp.where(status == RUNNING, Status.MAX_ITER.value, status)
    status = jnp.where(~justified & (status <= Status.FELL.value), Status.COLLAPSED.value, status)
    is_valid = is_valid_run(status, flags) & jnp.isfinite(objective)
    run_class = jnp.where(status == Status.CONVERGED.value, 0, 1) + jnp.where(is_valid, 0, 2)
    run_class = jnp.where(status > Status.MAX_ITER.value, 4, run_class)
    run_class = jnp.where(status >= Status.NON_FINITE.value, 5, run_class)
    run_class = jnp.where(jnp.isfinite(objective), run_class, 6)
    score = _discount_point_masses(objective, flags)
    best_index = jnp.argmax(jnp.where(run_class == run_class.min(), score, -jnp.inf))
    return RunScores(params, objective, flags, status, justified, is_inexact, is_valid, best_index)


@compiled()
def recompute_objectives(problem: Problem, run_scores: RunScores, is_needed: Array) -> Array:
    """Return the objectives of `run_scores`, recomputed on `problem` where `is_needed`."""
    # One pass does not repay the compilation of a second kernel for complete data.
    problem = problem.replace(data=assume_missing_values(problem.data))

    def recompute(element: tuple[Array, Array, PyTree]) -> Array:
        is_needed, objective, params = element
        return fallback_if(is_needed, objective, Problem.objective, problem, params)

    return batched_map(recompute, (is_needed, run_scores.objective, run_scores.params), 1)
