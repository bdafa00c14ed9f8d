"""`fit`: validation of the arguments, the runs, and checks of the best result."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxem.core.boundary import public_call
from jaxem.core.calls import (
    check_model_type,
    pad_data,
    raise_for_impossible_step,
    validate_data,
)
from jaxem.core.captions import label_axis
from jaxem.core.compilation import RunTime, compiled, select_compile_options
from jaxem.core.fixed import FixedNames
from jaxem.core.model import Model
from jaxem.core.params import cast
from jaxem.core.precision import Float64RequiredError, call_in_float64, can_switch_to_float64
from jaxem.core.problem import Problem
from jaxem.core.user_functions import wrap_callable
from jaxem.data.arrays import check_count
from jaxem.data.container import Data
from jaxem.data.host_rows import RecordedStream
from jaxem.data.stream import as_stream
from jaxem.fitting.assemble import attach_history, build_result
from jaxem.fitting.backends.local import Backend
from jaxem.fitting.backends.sharded import find_data_mesh, shard_data
from jaxem.fitting.backends.streamed import stream_data
from jaxem.fitting.conditioning import check_lost_spread, run_with_covariance_error
from jaxem.fitting.driver import RunBatch, open_driver
from jaxem.fitting.finalize import RunScores
from jaxem.fitting.findings import attach_findings, examine_result
from jaxem.fitting.fit_warnings import warn_about_fit
from jaxem.fitting.history import DEFAULT_MAX_ITER, Recorder, check_size_limits
from jaxem.fitting.implicit_diff import attach_derivative
from jaxem.fitting.initialize import check_start, validate_init
from jaxem.fitting.loop import MAX_CPU_BATCH_WIDTH
from jaxem.fitting.resolution import is_fit_unresolved
from jaxem.fitting.result import FitResult
from jaxem.fitting.runner import Runner
from jaxem.fitting.search.levels import search
from jaxem.fitting.search.ranking import Tolerances
from jaxem.fitting.stalls import can_stall, mark_stalled_runs
from jaxem.methods.base import Method
from jaxem.methods.default import DefaultMethod
from jaxem.methods.em import EM
from jaxem.methods.saem import SAEM
from jaxem.utils.control import is_eager, is_traced, is_transformed, stop_traced_gradients
from jaxem.utils.meshes import release_devices
from jaxem.utils.static_leaves import freeze_static_leaves
from jaxem.utils.struct import PyTree

# The default `tol` when a float32 fit that has stalled on a ridge continues in float64. The
# usual float64 default is seldom met on a ridge.
_RIDGE_TOLERANCE = 1e-7


@public_call
def fit(
    model: Model,
    data: Any,
    *,
    key: Array | None = None,
    init: PyTree = None,
    n_restarts: int | None = None,
    method: Method | None = None,
    tol: float | Array | None = None,
    max_iter: int = DEFAULT_MAX_ITER,
    fixed: FixedNames = (),
    record: Callable[[PyTree], PyTree] | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> FitResult:
    """Maximise the likelihood, from random starts or from given ones.

    Args:
        model: The model.
        data: An array, a data frame, a `Data` or a `Stream`. A large memory map is streamed.
        key: A PRNG key from which to draw the starts, and for a stochastic E-step.
        init: Initial parameters. With `n_restarts` and no `key`, a stack of `n_restarts` sets.
            With `key` and `fixed`, only the source of the fixed parameters.
        n_restarts: The number of runs, up to 100,000, all of which are kept in
            ``result.restarts``. If omitted, `key` starts a search, which screens many starts and
            tries local moves.
        method: The optimisation method; by default `Anderson()`, or on large data `Newton()` if
            its steps are cheap. The default is `EM()` for a model with no free coordinates,
            and `SAEM()` for a model with a stochastic E-step.
        tol: Stop when the estimated remaining gain is below this many nats in total. Zero runs
            exactly `max_iter` steps. The default is 1e-4 in float32 and 1e-11 in float64, or 0.01
            for `SAEM`, times the mean weight if that is below 1.
        max_iter: The maximum number of steps of a run, up to 10,000,000. It sets the length of
            ``history``.
        fixed: Names of parameters to hold at their values in `init`, such as
            ``("components.means",)``; or a dictionary from names to Boolean masks of the entries to
            hold, or to `Equal` constraints.
        record: A traceable function of the parameters, in the data's units, that returns any
            pytree of arrays. ``result.records`` holds its value at each entry of ``history``.
        mesh: Devices over which to shard the runs, along an axis named ``"restarts"``, and the
            rows, along the others; by default, those over which `data` are already sharded. With
            several processes, each passes its own rows and identical other arguments.
        progress: Show a progress bar. Eager calls only.

    Returns:
        The best run: a converged, valid one if there is any. Its `params`, `log_likelihood` and
        `objective` can be differentiated with respect to the data, the weights, the model's leaves
        and the fixed parameters. The derivatives are NaN if the run did not converge. Where float32
        cannot resolve the fit, an eager call computes in float64 and returns NumPy arrays, and a
        traced one does not report convergence.

    Raises:
        StreamError: The source of a stream failed or changed. The error holds the last parameters.

    Warns:
        FitWarning: In an eager call, if the best run did not converge, is spurious, depends on an
            inaccurate integral, has parameters that the data do not identify, or has columns that
            are collinear beyond the precision of float64.
    """
    check_model_type(model)
    max_iter, method = check_count(max_iter, "max_iter", minimum=0), validate_method(model, method)
    if n_restarts is not None:
        n_restarts = check_count(n_restarts, "n_restarts", minimum=1)
    check_size_limits(max_iter, n_restarts)
    if tol is not None:
        check_tolerance(tol)
    if mesh is None and not is_transformed():
        mesh = find_data_mesh(model, data)
    if mesh is not None:
        model, key, init, tol = release_devices((model, key, init, tol))
    arguments = {"model": model, "data": data, "key": key, "init": init, "n_restarts": n_restarts}
    arguments |= {"method": method, "max_iter": max_iter, "mesh": mesh, "progress": progress}
    record = arguments["record"] = None if record is None else wrap_callable(record, "record")
    settings = key, freeze_static_leaves(init), n_restarts, method, tol, max_iter, record
    data, source, backend = _select_backend(model, data, mesh, settings, (method, fixed))
    init_params, fixed = validate_init(model, data, key, init, n_restarts, fixed)
    if is_eager(data):
        model.check_data(data)
    noise_key = None
    if model.figure == "estimate":
        noise_key = jax.random.fold_in(jax.random.key(0) if key is None else key, 2**30)
        key = key if init_params is None or fixed else None
    check_start(model, data, key, init_params)

    if isinstance(source, Data) and mesh is None and method.can_pad:
        data = pad_data(model, data, settings)
    inputs = model, data, init_params if fixed else None
    constants = stop_traced_gradients((model, data, init_params, method, tol, record))
    model, data, init_params, method, tol, record = constants
    loop_inputs = constants, key, noise_key
    with (
        select_compile_options(data, loop_inputs),
        open_driver(method, is_eager(loop_inputs), progress, backend) as driver,
    ):
        problem = backend.problem(model, data, fixed).replace(key=noise_key)
        runner = Runner(driver, key, init_params)
        if record is not None:
            problem = problem.replace(recorder=Recorder(record, runner.should_relabel(problem)))
        run = partial(_fit, model, runner, n_restarts, tol, max_iter)
        outcome, scores = run_with_covariance_error(
            run, model, problem, max_iter, driver.is_concrete
        )
    result = backend.collect_result(outcome.result)
    is_float32, is_concrete = data.x.dtype == np.float32, not is_traced((result, inputs))
    if can_refit := is_concrete and is_float32 and can_switch_to_float64():
        if is_fit_unresolved(model, result, scores, data, source):
            raise Float64RequiredError
        if outcome.is_stalled:
            if n_restarts is None:  # Continue from the best run instead of repeating the search.
                arguments |= {"key": None, "init": jax.device_get(result.params)}
            tol = _RIDGE_TOLERANCE if tol is None else tol
            return call_in_float64(fit, arguments | {"tol": tol, "fixed": fixed})
    checks_validity = not is_concrete or (is_float32 and not can_refit)
    with select_compile_options(data, result):
        result, findings = examine_result(model, result, data, fixed, checks_validity)
    result = attach_history(result, outcome.run_batch, scores)
    if not is_concrete:
        result = attach_derivative(fixed, key is not None, result, inputs)
        return attach_findings(result, findings, is_concrete)
    result = attach_findings(result, findings, is_concrete)
    if not np.isfinite(float(result.objective)):
        raise_for_impossible_step(model, result.params, data)
        if data.missingness is not None and data.steps is None:
            _raise_for_unhandled_nan(model, result.params, data)
    if data.headers:
        flag_labels = dict.fromkeys(
            ["flags.constant_columns", "flags.unresolved"], label_axis(0, data.names())
        )
        result = result._attach_captions(flag_labels | model.captions(result.params, data))
    if not (is_float32 or backend.is_multiprocess):
        check_lost_spread(model, result, source)
    warn_about_fit(result, data, findings.reports, exact_steps=bool(tol == 0))
    return result


class _BackendData(NamedTuple):
    """The data or a coreset of them, the source of the data at full precision, and the backend."""

    data: Data
    source: Any
    backend: Backend


def _select_backend(
    model: Model, value: Any, mesh: Any, settings: PyTree, options: Any
) -> _BackendData:
    """Convert the `data` argument, and choose between one device, a mesh and a stream."""
    needs_memory = mesh is not None or not is_eager((model, settings))
    stream = as_stream(value, model.traits.takes_sequences)
    if stream is None or (needs_memory and isinstance(value, np.memmap)):
        if mesh is None:
            data = validate_data(model, value)
            return _BackendData(data, data, Backend())
        data, sharded = shard_data(model, value, mesh, settings, options)
        return _BackendData(data, value, sharded)
    if needs_memory:
        raise ValueError("A stream is read by the host: fit it eagerly, and without a mesh.")
    source = RecordedStream(stream, model.traits.takes_sequences)
    data, streamed = stream_data(model, source)
    return _BackendData(data, source, streamed)


class _Outcome(NamedTuple):
    """The best run, all the runs, and whether rounding stopped the best one on a ridge."""

    result: FitResult
    run_batch: RunBatch
    is_stalled: Any


def _fit(
    model: Model,
    runner: Runner,
    n_restarts: int | None,
    tol: Any,
    max_iter: int,
    problem: Problem,
) -> tuple[_Outcome, RunScores]:
    data, driver = problem.data, runner.driver
    # NaN encodes the default `tol`, so that the default and explicit values share a compilation.
    default_tol = driver.method.tolerance(data.x.dtype)
    tol, margin = _compute_tolerances(
        cast((np.nan if tol is None else tol, default_tol), data.x.dtype), data
    )
    if runner.key is not None and n_restarts is None and problem.key is None:
        run_batch, scores, start_counts, _ = search(
            problem, runner, Tolerances(tol, margin, margin), max_iter
        )
    else:
        # Short runs are too noisy to screen, so a stochastic fit finishes all of its few starts.
        run_count = n_restarts or (1 if runner.key is None else 4)
        run_batch = runner.start_runs(problem, run_count, tol, max_iter, MAX_CPU_BATCH_WIDTH)
        run_batch, start_counts = driver(problem, run_batch, tol), None
        scores = runner.score_runs(problem, run_batch.runs)
    keeps_restarts = n_restarts is not None
    scores = _rescore_reported_runs(model, problem, driver.backend, scores, keeps_restarts)
    is_stalled: Any = np.False_
    if can_stall(problem, driver.method, run_batch.runs):
        scores, is_stalled = mark_stalled_runs(problem, driver.method, run_batch.runs, tol, scores)
    result = build_result(model, run_batch.runs, scores, start_counts, margin, keeps_restarts)
    return _Outcome(result, run_batch, is_stalled), scores


def _rescore_reported_runs(
    model: Model, problem: Problem, backend: Backend, scores: RunScores, keeps_restarts: bool
) -> RunScores:
    """Return `scores` with the exact objective of the best run, or of all if `keeps_restarts`."""
    if scores.is_inexact is None:
        return scores
    xp: Any = jnp if is_traced(scores) else np
    is_reported = keeps_restarts | (xp.asarray(scores.winner) == np.arange(len(scores.status)))
    is_needed = is_reported & xp.asarray(scores.is_inexact)
    is_needed &= xp.isfinite(xp.asarray(scores.objective))
    if xp is np and not is_needed.any():
        return scores
    objectives = backend.recompute_objectives(model, problem, scores, is_needed)
    return scores.replace(objective=objectives)


@compiled(run_time=RunTime.NEGLIGIBLE)
def _compute_tolerances(tolerances: tuple[Array, Array], data: Data) -> tuple[Array, Array]:
    """Return the stopping tolerance, and the difference below which two optima count as one.

    `tolerances` holds the user's `tol`, which is NaN if omitted, and the method's default.
    """
    (tol, default_tol), unit_weight = tolerances, jnp.minimum(data.total_weight / data.n_used, 1)
    tol = jnp.where(jnp.isnan(tol), default_tol * unit_weight, tol)
    rounding = 32 * float(jnp.finfo(tol.dtype).eps) * data.total_weight * data.x.shape[1]
    return tol, jnp.maximum(1e-3 * unit_weight, 30 * tol) + rounding


def validate_method(model: Model, method: Method | None) -> Method:
    """Return `method` after checking that it suits `model`, or the default if it is None."""
    stochastic = model.figure == "estimate"
    if method is None:
        return SAEM() if stochastic else DefaultMethod() if model.has_coordinates else EM()
    if not isinstance(method, Method):
        raise TypeError(f"method is {method!r}; give one such as jaxem.EM().")
    if stochastic and not isinstance(method, SAEM):
        raise ValueError(f"method is {type(method).__name__}, but a stochastic E-step needs SAEM.")
    if isinstance(method, SAEM) and not stochastic:
        raise ValueError("SAEM needs a stochastic E-step, such as that of jaxem.MonteCarlo().")
    return method


def check_tolerance(tol: Any) -> None:
    """Raise ValueError unless `tol` is traced or is a non-negative scalar."""
    if is_traced(tol):
        return
    if not (np.ndim(tol) == 0 and np.asarray(tol).dtype.kind in "iuf" and tol >= 0):
        raise ValueError(f"tol must be a number of nats, zero or more, but is {tol!r}.")


def _raise_for_unhandled_nan(model: Model, params: PyTree, data: Data) -> None:
    """Raise ValueError if only rows with missing values make the likelihood non-finite."""
    is_nan = np.isnan(data.x)
    is_complete = ~is_nan.any(axis=1)
    if not is_complete.any() or np.isfinite(
        float(model.log_likelihood(params, data.take(is_complete)))
    ):
        raise ValueError(
            f"x has missing values, first in column {data.name(is_nan.any(axis=0).argmax())}, and "
            "the likelihood of those rows is not finite. The model's functions must allow for NaN."
        )
