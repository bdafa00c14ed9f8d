"""Comparison of several fitting methods from identical starts."""

import time
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxem import functions
from jaxem.core.boundary import public_call
from jaxem.core.calls import check_key, check_model_type, validate_data
from jaxem.core.captions import align_columns
from jaxem.core.model import Model
from jaxem.core.precision import Float64RequiredError
from jaxem.data.container import Data
from jaxem.fitting.fit import fit
from jaxem.fitting.result import FitResult, FitWarning, Status
from jaxem.methods.base import Method
from jaxem.utils.struct import PyTree


class Trace(NamedTuple):
    """The objective and the cumulative cost of one run at each step.

    Attributes:
        objective: The objective at the start and after each step.
        passes: The cumulative passes over the data at each entry of `objective`, including those
            of line searches.
        seconds: The cumulative wall time: the compiled run's total, in proportion to `passes`.
        result: The `FitResult` of the run.
    """

    objective: NDArray[np.floating]
    passes: NDArray[np.integer]
    seconds: NDArray[np.floating]
    result: FitResult

    @property
    def records(self) -> PyTree:
        """The values of `record` at each entry of `objective`; None without `record`."""
        return jax.tree.map(lambda a: np.asarray(a)[: len(self.objective)], self.result.records)


class Comparison(dict[str, list[Trace]]):
    """A mapping from method name to each run's `Trace`. It prints as a table of medians."""

    def __repr__(self) -> str:
        rows = [["method", "converged", "passes", "seconds", "objective"]]
        for name, traces in self.items():
            converged_count = sum(trace.result.status == Status.CONVERGED for trace in traces)
            final_values = [
                (trace.passes[-1], trace.seconds[-1], trace.objective[-1]) for trace in traces
            ]
            passes, seconds, objective = np.median(final_values, axis=0)
            count = f"{converged_count}/{len(traces)}"
            rows.append([str(name), count, f"{passes:.0f}", f"{seconds:.4f}", f"{objective:.6f}"])
        return "\n".join(align_columns(rows))


def compare(
    model: Model,
    data: Any,
    methods: Mapping[str, Method],
    *,
    key: Array | None = None,
    init: PyTree = None,
    n_starts: int = 1,
    **options: Any,
) -> Comparison:
    """Run and time each method, one start at a time, without counting compilation. Eager only.

    Args:
        model: The model.
        data: The data, or a batch of data sets: a list of `Data`, or an array with one axis more
            than the model takes. Unless the model takes sequences, a list of tables will do too.
        methods: A mapping from names to methods.
        key: A PRNG key from which to draw `n_starts` starts for each data set.
        init: The parameters of a single start, in place of `key`.
        n_starts: The number of starts to draw.
        **options: `tol`, `max_iter`, `fixed` and `record`, as for `fit`.

    Returns:
        A `Comparison` that maps each name in `methods` to one `Trace` per start, ordered by data
        set and then by start.
    """
    if not isinstance(methods, Mapping):
        raise TypeError('methods must map names to methods, as in {"EM": jaxem.EM()}.')
    if (key is None) == (init is None) or (key is None and n_starts != 1):
        raise ValueError("Give either a key and n_starts, or one start as init.")
    if key is not None:
        check_key(key)
        if options.get("fixed"):
            raise ValueError("fixed needs init, which gives the values to hold.")
    if not _is_batch(model, data):
        return _compare_on_data(model, data, methods, key, init, n_starts, options)
    keys = [None if key is None else jax.random.fold_in(key, i) for i in range(len(data))]
    parts = [
        _compare_on_data(model, part, methods, part_key, init, n_starts, options)
        for part, part_key in zip(data, keys, strict=True)
    ]
    return Comparison({name: [trace for part in parts for trace in part[name]] for name in methods})


def _is_batch(model: Model, data: Any) -> bool:
    """Return whether `data` holds several data sets."""
    check_model_type(model)
    batch_rank = 4 if model.traits.takes_sequences else 3
    if not isinstance(data, list | tuple):
        return getattr(data, "ndim", 0) == batch_rank
    ranks = (len(getattr(part, "shape", ())) + 1 for part in data)
    return bool(data) and all(
        isinstance(part, Data) or rank == batch_rank for part, rank in zip(data, ranks, strict=True)
    )


@public_call
def _compare_on_data(
    model: Model,
    data: Any,
    methods: Mapping[str, Method],
    key: Array | None,
    init: PyTree,
    n_starts: int,
    options: dict[str, Any],
) -> Comparison:
    data, starts = validate_data(model, data), [init]
    if key is not None:
        starts = [functions.init(model, data, k) for k in jax.random.split(key, n_starts)]

    def run(method: Method, start: PyTree) -> Trace:
        start_time = time.perf_counter()
        result = jax.block_until_ready(fit(model, data, init=start, method=method, **options))
        if result.objective.dtype != data.x.dtype:
            raise Float64RequiredError  # Each method must be timed in one dtype.
        seconds, entry_count = time.perf_counter() - start_time, int(result.n_iter) + 1
        objective = np.asarray(result.history)[:entry_count]
        passes = np.asarray(result.passes)[:entry_count]
        return Trace(objective, passes, seconds * passes / int(result.n_evaluations), result)

    comparison = Comparison()
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        for name, method in methods.items():
            run(method, starts[0])
            comparison[name] = [run(method, start) for start in starts]
    return comparison
