"""A joint search over the candidates of a `CandidateBatch`, which warm-start each other."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxem.core.candidates import CandidateBatch
from jaxem.core.compilation import compiled
from jaxem.core.params import cast
from jaxem.core.problem import Problem
from jaxem.data.container import Data
from jaxem.data.subsamples import build_coreset
from jaxem.fitting.driver import UNLIMITED, Driver, RunBatch
from jaxem.fitting.finalize import score_runs
from jaxem.fitting.loop import Run, get_batch_width, init_run
from jaxem.fitting.result import Status, is_valid_run
from jaxem.methods.anderson import Anderson
from jaxem.methods.base import Method
from jaxem.selection.search_record import RunTrace
from jaxem.utils.control import batched_map
from jaxem.utils.struct import PyTree

_SCREENING_STEPS, _FINISHING_STEPS, _MAX_STEPS = 8, 60, 2000

# A candidate whose penalised score is within this many nats of the best is searched further.
_MAX_SCORE_DEFICIT = 10

Indices = NDArray[np.intp]


class RunResults(NamedTuple):
    """The final states of runs, on the host, with a leading run axis.

    Attributes:
        working: The parameters of the prepared model.
        params: The parameters of the user's model.
        objective: The objective at `params`.
        excess: The `Flags.excess_log_likelihood`.
        status: A `Status` code.
        is_valid: Whether the run has neither failed nor become spurious.
        traces: The `RunTrace` of each run.
    """

    working: PyTree
    params: PyTree
    objective: NDArray[Any]
    excess: NDArray[Any]
    status: NDArray[Any]
    is_valid: NDArray[np.bool_]
    traces: NDArray[np.object_]

    @property
    def score(self) -> NDArray[np.float64]:
        """`objective` less `excess` for valid runs, and −∞ for the others."""
        return np.where(self.is_valid, self.objective.astype(float) - self.excess, -np.inf)


class SearchOutcome(NamedTuple):
    """The best run of each candidate, and the other arguments of `attach_search_record`."""

    best: RunResults
    other_optima: list[list[float]]
    margin: float


def search_candidates(
    candidate_batch: CandidateBatch,
    codes: NDArray[np.int32],
    penalties: NDArray[Any],
    data: Data,
    key: Array,
) -> SearchOutcome:
    """Return the best run of each candidate. Only the top candidates are run to convergence.

    Args:
        candidate_batch: The batch of candidates.
        codes: The `CandidateBatch.code` of each candidate, one in each row.
        penalties: The nats to subtract from each candidate's score when ranking the candidates.
        data: The data.
        key: A PRNG key for the starts.
    """
    search, all_indices = _Search(candidate_batch, codes, data, key), np.arange(len(codes))
    full_problem = search.problem
    min_rows = candidate_batch.model.get_min_search_rows(()) or data.n_rows
    sample_rows = max(min_rows, 256 * (search.size // 128))
    if is_subsampled := data.n_rows > 2 * sample_rows:
        search.problem = full_problem.replace(
            data=build_coreset(data, sample_rows), parts=None
        ).with_reduced_data()

    best = search.screen_starts(np.repeat(all_indices, search.start_count), None)
    best = search.improve(best, all_indices, penalties)
    if is_subsampled:
        search.problem, search.optima = full_problem, [[] for _ in codes]
        best = search.run_starts(best.working, _FINISHING_STEPS // 2)
    for _ in range(search.start_count + 1):
        invalid_indices = np.flatnonzero(~best.is_valid & (search.start_count > 2))
        old_scores = best.score - penalties
        best = search.improve(
            best, np.union1d(_find_top_candidates(best, penalties), invalid_indices), penalties
        )
        if (
            search.start_count <= 2
            and not (best.score - penalties).max() > old_scores.max() + search.tol
        ):
            break
    # If a top candidate fails before it converges, others can come within `_MAX_SCORE_DEFICIT`.
    finished = np.zeros(0, int)
    while (pending := np.setdiff1d(_find_top_candidates(best, penalties), finished)).size:
        best = search.continue_runs(best, pending, _MAX_STEPS)
        finished = np.union1d(finished, pending)
    return SearchOutcome(best, search.optima, 10 * float(search.tol))


def _find_top_candidates(best: RunResults, penalties: NDArray[Any]) -> Indices:
    """Return up to 16 valid candidates' indices: the best 3, and any in `_MAX_SCORE_DEFICIT`."""
    scores = best.score - penalties
    order = np.argsort(-scores)[:16]
    return order[
        ((scores[order] >= scores.max() - _MAX_SCORE_DEFICIT) | (np.arange(len(order)) < 3))
        & best.is_valid[order]
    ]


class _Search:
    """Draws starts and runs EM from them, in batches of a fixed size."""

    def __init__(
        self, candidate_batch: CandidateBatch, codes: NDArray[np.int32], data: Data, key: Array
    ) -> None:
        self.codes = codes
        self.optima: list[list[float]] = [[] for _ in codes]
        self.problem = Problem.prepare(candidate_batch.model, data, ()).with_reduced_data()
        self.candidate_batch = candidate_batch.replace(model=self.problem.model)
        self.driver = Driver(Anderson(), is_concrete=True)
        self.rng = np.random.default_rng(np.asarray(jax.random.key_data(key)).tolist())
        shapes = _draw_start.eval_shape(
            self.candidate_batch, data, (codes[0], self._draw_keys(1)[0])
        )
        self.size = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        self.batch = int(np.clip(2**18 // self.size, 1, min(4 * len(codes), 64)))
        work = min(data.n_rows, 4096) * self.size * candidate_batch.model.traits.row_cost
        self.start_count = int(np.clip(2**28 // (work * len(codes)), 2, 2 + 256 // len(codes)))
        self.unit = min(float(data.total_weight / data.n_used), 1)
        self.tol: Any = np.asarray(0.01 * self.unit, data.x.dtype)

    def _draw_keys(self, count: int) -> NDArray[np.uint32]:
        return self.rng.integers(2**32, size=(count, 2), dtype=np.uint32)

    def _map_batches(self, function: Any, elements: PyTree, size: int) -> Any:
        """Concatenate `function(batch, real_count)` over padded `size`-batches of `elements`."""
        count, parts = len(jax.tree.leaves(elements)[0]), []
        for start in range(0, count, size):
            real_count = min(size, count - start)
            output = function(
                _take_runs(elements, start + np.arange(size) % real_count), real_count
            )
            parts.append(_take_runs(jax.device_get(output), np.arange(real_count)))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def run_starts(self, starts: PyTree, steps: int) -> RunResults:
        """Run from each of `starts` until the run ends or has taken `steps` steps."""
        problem = self.problem

        def run(starts: PyTree, real_count: int) -> RunResults:
            limits = np.where(np.arange(self.batch) < real_count, steps, -1).astype(np.int32)
            run_batch = RunBatch(_init_runs(problem, self.driver.method, starts), int(UNLIMITED))
            run_batch = self.driver(problem, run_batch, self.tol, limits, 8)
            run_scores = score_runs(problem, None, run_batch.runs, relabel=False)
            return _collect_results(run_batch, jax.device_get(run_scores))

        return self._map_batches(run, starts, self.batch)

    def continue_runs(self, results: RunResults, indices: Indices, steps: int) -> RunResults:
        """Return `results` after up to `steps` more steps of the runs at `indices`."""
        later = self.run_starts(_take_runs(results.working, indices), steps)
        traces = np.array(
            list(map(RunTrace.extend, results.traces[indices], later.traces, strict=True))
        )
        return _replace_runs(results, indices, later._replace(traces=traces))

    def record_optima(self, results: RunResults, candidates: Indices) -> None:
        """Add the converged, valid runs among `results` to the optima of their `candidates`."""
        for index in np.flatnonzero(results.is_valid & (results.status == Status.CONVERGED)):
            self.optima[candidates[index]].append(float(results.score[index]))

    def screen_starts(
        self, candidate_of_start: Indices, best: RunResults | None, *lineage: Any
    ) -> RunResults:
        """Screen one start per entry of `candidate_of_start`; continue each candidate's best run.

        Args:
            candidate_of_start: The candidate index of each start.
            best: The best run so far of every candidate, or None.
            *lineage: The `parent` and `move` arguments of `CandidateBatch.build_warm_start` for
                each start. Without them, the starts are random.

        Returns:
            The best run of each candidate, including the runs in `best`.
        """
        data, draw = self.problem.data, _derive_starts if lineage else _draw_starts
        elements = (
            self.codes[candidate_of_start],
            self._draw_keys(len(candidate_of_start)),
            *lineage,
        )
        starts = self._map_batches(
            lambda batch, _: draw(self.candidate_batch, data, batch), elements, min(self.batch, 16)
        )
        results = self.run_starts(starts, _SCREENING_STEPS)
        order = np.lexsort((-results.score, candidate_of_start))
        candidates, first_indices = np.unique(candidate_of_start[order], return_index=True)
        discarded = np.delete(order, first_indices)
        self.record_optima(_take_runs(results, discarded), candidate_of_start[discarded])
        results = _take_runs(results, order[first_indices])
        unfinished = results.status == Status.MAX_ITER
        if best is not None:
            max_deficit = 3 * self.unit + 1e-3 * float(data.total_weight)
            unfinished &= results.score > best.score[candidates] - max_deficit
        if (unfinished := np.flatnonzero(unfinished)).size:
            results = self.continue_runs(results, unfinished, _FINISHING_STEPS)
        if best is None:
            return results
        improved = np.flatnonzero(results.score > best.score[candidates])
        displaced = _take_runs(best, candidates[improved])
        self.record_optima(_replace_runs(results, improved, displaced), candidates)
        return _replace_runs(best, candidates[improved], _take_runs(results, improved))

    def improve(
        self, best: RunResults, candidate_indices: Indices, penalties: NDArray[Any]
    ) -> RunResults:
        """Return `best` after warm-starting the candidates at `candidate_indices`.

        The starts derive from a candidate's own fit, from fits with an equal number of components,
        and from fits with one component fewer.
        """
        component_counts = self.codes[:, 0]
        scores = best.score - penalties
        warm_starts = []

        def find_warm_start_source(size: int, rank: int) -> int | None:
            (indices,) = np.nonzero((component_counts == size) & best.is_valid)
            if not indices.size:
                return None
            return int(
                indices[np.argmax(scores[indices])] if rank == 0 else self.rng.choice(indices)
            )

        round_count = max(
            self.start_count * len(component_counts) // (8 * len(candidate_indices) or 1), 1
        )
        for candidate in candidate_indices[component_counts[candidate_indices] > 1]:
            for round_index in range(min(round_count, 4)):
                peer, smaller = (
                    find_warm_start_source(component_counts[candidate], round_index),
                    find_warm_start_source(component_counts[candidate] - 1, round_index),
                )
                options = [(candidate, True), (smaller, True), (peer, peer == candidate)]
                warm_starts += [(candidate, *option) for option in options if option[0] is not None]
        if not warm_starts:
            return best
        candidate_of_start, parents, moves = map(np.array, zip(*warm_starts, strict=True))
        return self.screen_starts(
            candidate_of_start, best, _take_runs(best.working, parents), moves
        )


def _collect_results(run_batch: RunBatch, run_scores: Any) -> RunResults:
    """Return the `RunResults` of the runs of `run_batch`, given their host `run_scores`."""
    excess = run_scores.flags.excess_log_likelihood
    excess = np.zeros_like(run_scores.objective) if excess is None else excess
    # The batch's M-step only approximates a candidate's, so at the variance floor rounding can
    # lower the objective. The candidate's own fit will finish such a run.
    unfinished = (run_scores.status == Status.FELL) & (excess > 0)
    status = np.where(unfinished, Status.MAX_ITER, run_scores.status)
    is_valid = np.asarray(is_valid_run(status, run_scores.flags)) & np.isfinite(
        run_scores.objective
    )
    history, ends = run_batch.history, np.maximum(np.asarray(run_batch.runs.n_iter), 0) + 1
    assert history is not None
    traces = [
        RunTrace(history.objectives[i, :end].copy(), history.passes[i, :end].copy())
        for i, end in enumerate(ends)
    ]
    return RunResults(
        run_batch.runs.params,
        run_scores.params,
        run_scores.objective,
        excess,
        status,
        is_valid,
        np.array(traces),
    )


def _take_runs(tree: Any, index: Indices) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _replace_runs(results: RunResults, index: Indices, new: RunResults) -> RunResults:
    def replace_leaf(leaf: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
        (leaf := leaf.copy())[index] = values
        return leaf

    return jax.tree.map(replace_leaf, results, new)


def _wrap_key(bits: Array) -> Array:
    """Return the key for two words from `_Search._draw_keys`, whatever JAX's default generator."""
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


@jax.jit
def _draw_start(candidate_batch: CandidateBatch, data: Data, element: tuple[Any, ...]) -> PyTree:
    return cast(candidate_batch.seed(element[0], data, _wrap_key(element[1])), data.x.dtype)


@compiled()
def _draw_starts(candidate_batch: CandidateBatch, data: Data, elements: tuple[Any, ...]) -> PyTree:
    return batched_map(
        lambda element: _draw_start(candidate_batch, data, element), elements, get_batch_width(data)
    )


@compiled()
def _derive_starts(
    candidate_batch: CandidateBatch, data: Data, elements: tuple[Any, ...]
) -> PyTree:
    starts = batched_map(
        lambda element: candidate_batch.build_warm_start(
            element[0], data, _wrap_key(element[1]), *element[2:]
        ),
        elements,
        get_batch_width(data),
    )
    return cast(starts, data.x.dtype)


@compiled()
def _init_runs(problem: Problem, method: Method, starts: PyTree) -> Run:
    return jax.vmap(lambda start: init_run(problem, method, start))(starts)
