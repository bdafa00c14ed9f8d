"""Float64 fits whose covariances a gross outlier has made ill-conditioned."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxem.core.compilation import RunTime, compiled
from jaxem.core.model import Model
from jaxem.core.problem import Problem
from jaxem.core.resolution import (
    Magnitudes,
    Moments,
    compute_host_moments,
    compute_relative_spreads,
    iterate_moments,
)
from jaxem.data.host_rows import sample_rows
from jaxem.fitting.finalize import RunScores
from jaxem.fitting.result import FitResult, Status
from jaxem.utils.control import apply_if, batched_map, is_traced, repeat_until
from jaxem.utils.struct import PyTree

# `Problem.compute_rounding_tolerance` already allows for a relative error below this value.
_MIN_COVARIANCE_ERROR = 1e-9

# Reaching a `max_iter` below this value is no evidence of rounding error.
_MIN_FUTILE_STEPS = 1000

# A conditional variance below this fraction of the variance is singular in float64.
_MAX_SINGULAR_FRACTION = 1e-12

# Rows whose relative spread along a direction exceeds this value are not collinear.
_MIN_CLEAR_SPREAD = 1e-4


def run_with_covariance_error[T](
    run: Callable[[Problem], tuple[T, RunScores]],
    model: Model,
    problem: Problem,
    max_iter: int,
    is_concrete: bool,
) -> tuple[T, RunScores]:
    """Return `run(problem)`, repeated with `Problem.covariance_error` if rounding ended a run.

    An outlier of 1e7 standard deviations leaves a conditional variance only a few correct digits.

    Args:
        run: Returns the outcome of a fit, and the scores of its runs.
        model: The user's model.
        problem: The problem to solve.
        max_iter: The maximum number of steps of a run.
        is_concrete: Whether `run` returns concrete values.
    """
    if problem.data.x.dtype != np.float64:
        return run(problem)

    def attempt(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        output = run(problem.replace(covariance_error=(error := state[1])))
        estimate = _estimate_covariance_error(model, output[1], max_iter)
        # Under `vmap`, a finished element is run again with the same error, so it does not change.
        needs_repeat = (estimate > 0) & (error == 0)
        return ~needs_repeat, error + needs_repeat * estimate, output

    state: tuple[Any, Any, Any] = np.False_, np.zeros(()), None
    return repeat_until(lambda state: state[0], attempt, state, is_concrete)[2]


def _estimate_covariance_error(model: Model, runs: RunScores, max_iter: int) -> Any:
    """Return the relative error of the covariances if it may have ended a run, and otherwise 0."""
    xp: Any = jnp if is_traced(runs) else np
    if runs.flags.at_bound is None:
        return xp.zeros(())
    status, objective, winner, at_bound = map(
        xp.asarray, (runs.status, runs.objective, runs.winner, runs.flags.at_bound)
    )
    is_futile = (status == Status.MAX_ITER.value) & (max_iter >= _MIN_FUTILE_STEPS)
    is_suspect = (status == Status.FELL.value) & xp.isfinite(objective)
    is_suspect |= is_futile & (winner == np.arange(len(status)))
    # A variance on its floor is exact, however small it is.
    is_suspect &= ~at_bound.reshape(len(status), -1).any(axis=1)

    return apply_if(
        is_suspect.any(), lambda _: _compute_max_error(model, runs.params, is_suspect), xp.zeros(())
    )


@compiled(run_time=RunTime.NEGLIGIBLE)
def _compute_max_error(model: Model, params: PyTree, is_suspect: Array) -> Array:
    """Return the largest relative error among the suspect runs' `params`; 0 if it is of no use."""

    def compute_condition(params: PyTree) -> Array:
        ratios = []
        for moments in iterate_moments(model, params, Magnitudes()):
            if moments.covariances is not None:
                ratios.append(jnp.sum(moments.variances / moments.conditional_variances, -1).max())
            if moments.cancellation is not None:
                ratios.append(moments.cancellation.max())
        return jnp.array([0.0, *ratios]).max()

    conditions = jnp.where(is_suspect, batched_map(compute_condition, params, 1), 0)
    error = 16 * np.finfo(np.float64).eps * conditions.max()
    return jnp.where((error > _MIN_COVARIANCE_ERROR) & (error < 1), error, 0)


@np.errstate(all="ignore")
def check_lost_spread(model: Model, result: FitResult, source: Any) -> None:
    """Raise if a converged component is singular only because of an outlier in `source`."""
    at_bound = result.flags.at_bound
    if at_bound is None or not np.asarray(at_bound).any() or int(result.status) != Status.CONVERGED:
        return
    if (rows := sample_rows(source, model.traits.takes_sequences)) is None:
        return
    for moments in compute_host_moments(model, result.params, Magnitudes()):
        if moments.columns is None or moments.covariances is None:
            continue
        x = rows.x[:, np.array(moments.columns)].astype(np.float64)
        for component in np.flatnonzero(find_singular_components(moments)):
            if _has_clear_spread(x, moments.means[component], moments.covariances[component]):
                raise ValueError(
                    "x has an outlier so large that a float64 covariance cannot also hold the "
                    "spread of the other rows. If it marks missing values, replace it by NaN."
                )


def find_singular_components(moments: Moments) -> Any:
    """Return a mask of the components in `moments` that are singular in float64."""
    is_floored = moments.conditional_variances < _MAX_SINGULAR_FRACTION * moments.variances
    return is_floored.any(axis=1)


def _has_clear_spread(x: NDArray[Any], mean: NDArray[Any], covariance: NDArray[Any]) -> bool:
    """Return whether the rows of `x` near `mean` have a higher rank than `covariance`."""
    scales = np.diag(covariance) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(covariance * scales * scales[:, None])
    projections = ((x - mean) * scales) @ eigenvectors
    distances = np.sum(projections**2 / np.maximum(eigenvalues, 1e-16), axis=1)
    if not len(rows := x[distances < 2 * len(mean) + 30]):
        return False
    rank = np.sum(compute_relative_spreads(rows) > _MIN_CLEAR_SPREAD) - 1
    return bool(rank > np.sum(eigenvalues > _MAX_SINGULAR_FRACTION))
