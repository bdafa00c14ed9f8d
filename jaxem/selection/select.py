"""Choosing among models by an information criterion or by held-out likelihood."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxem.algorithms.softmax import expectation
from jaxem.core.boundary import public_call
from jaxem.core.calls import (
    as_in_memory_data,
    check_key,
    check_model_type,
    check_values,
    pad_data,
    validate_data,
)
from jaxem.core.candidates import CandidateBatch, SupportsBatching
from jaxem.core.compilation import compiled, is_small, select_compile_options
from jaxem.core.model import Model, check_supported
from jaxem.core.protocols import Prediction, require_method
from jaxem.data.arrays import check_count
from jaxem.data.container import Data
from jaxem.data.inputs import INTERNAL_FILE_PREFIXES
from jaxem.data.sequences import get_unit_weights, replace_unit_weights
from jaxem.fitting.fit import fit
from jaxem.fitting.result import FitResult, Status, is_valid_run
from jaxem.methods.em import EM
from jaxem.selection.criteria import compute_label_entropy, compute_sample_size
from jaxem.selection.search import search_candidates
from jaxem.selection.search_record import attach_search_record
from jaxem.selection.table import VALID_STATUSES, Row, Table, describe_model
from jaxem.selection.totals import compute_totals, needs_float64
from jaxem.utils.control import is_eager
from jaxem.utils.struct import PyTree

_CRITERIA = ("bic", "icl", "aic", "held-out")
_ZERO_PROBABILITY_STATUS = "gives a row probability zero; try with_weak_prior"


class Selection(NamedTuple):
    """The best model with a valid fit, its fit to all the data, and a table of every candidate."""

    model: Model
    result: FitResult
    table: Table

    def __repr__(self) -> str:
        return f"Selection: {self.table[0].name}\n{self.table.text(10)}"


@public_call
def select(
    models: Iterable[Model] | Mapping[str, Model],
    data: Any,
    *,
    key: Array,
    criterion: str = "bic",
    n_folds: int = 5,
    held_out: Any = None,
) -> Selection:
    """Fit each model and choose one. A fit that failed or is spurious is listed, and never chosen.

    Mixtures or hidden Markov models that differ only in K and in the structure of their Gaussians
    are searched together, in one compiled program. This function cannot be traced.

    Args:
        models: The candidates, or a dictionary that names them.
        data: An array, a data frame or a `Data`.
        key: A PRNG key for the starts and the folds.
        criterion: ``"bic"``, ``"icl"``, ``"aic"``, or ``"held-out"`` for −2 times the
            log-likelihood of rows or sequences that were excluded from the fit.
        n_folds: For ``"held-out"``, the number of cross-validation folds.
        held_out: Test data to score instead of cross-validating.

    Returns:
        A `Selection` of the chosen model, its `FitResult` and a table of all the candidates.
    """
    if criterion not in _CRITERIA:
        raise ValueError(f"criterion is {criterion!r}; choose one of {_CRITERIA}.")
    if held_out is not None and criterion != "held-out":
        raise ValueError('held_out needs criterion="held-out".')
    check_key(key)
    n_folds = check_count(n_folds, "n_folds", minimum=2)
    names, candidates = _name_models(models)
    data = as_in_memory_data(data)
    if not is_eager((candidates, data, key)):
        raise ValueError("select needs an eager call; under a trace, use fit and bic.")
    rows = [
        Row(name, np.nan, np.nan, None, "", model)
        for name, model in zip(names, candidates, strict=True)
    ]
    for model in candidates if criterion != "held-out" else ():
        check_supported(model, "information criteria")

    groups, errors = _group_candidates(candidates, data)
    if len({float(group.data.total_weight) for group in groups}) > 1:
        raise ValueError(
            "The models explain different steps of the data, as autoregressions of different "
            "orders do, so their likelihoods cannot be compared."
        )
    finishers: dict[int, Callable[[], Any]] = {}
    for group in groups:
        try:
            with select_compile_options(group.data, ()):
                scored = group.score(criterion, key, n_folds, held_out)
        except ValueError as error:
            errors |= dict.fromkeys(group.positions, error)
            continue
        for index, (row_fields, finisher) in zip(group.positions, scored, strict=True):
            rows[index], finishers[index] = rows[index]._replace(**row_fields), finisher
    if not finishers:
        raise next(iter(errors.values()))
    for index, reason in errors.items():
        rows[index] = rows[index]._replace(status=f"not fitted: {reason}")
    return _choose_model(rows, finishers, criterion)


def _name_models(models: Any) -> tuple[list[str], list[Model]]:
    if isinstance(models, Model):
        raise TypeError("models must be a list of models, or a dictionary that names them.")
    candidates = list(models.values() if isinstance(models, Mapping) else models)
    if not candidates:
        raise ValueError("models is empty; give at least one.")
    for model in candidates:
        check_model_type(model)
    names = map(str, models) if isinstance(models, Mapping) else map(describe_model, candidates)
    return list(names), candidates


class _FinalFit(NamedTuple):
    """A candidate's final fit, and its `gain` in nats over the candidate's score in the search."""

    result: FitResult
    warnings: list[Any]
    log_likelihood: float
    gain: float


def _choose_model(
    rows: list[Row], finishers: dict[int, Callable[[], Any]], criterion: str
) -> Selection:
    """Finish the fit of the best-scoring row, until the best row is both finished and valid."""
    finished: dict[int, _FinalFit] = {}

    def get_rank(index: int) -> tuple[bool, float]:
        return not rows[index].is_valid, np.nan_to_num(rows[index].score, nan=np.inf)

    while (row := rows[index := min(finishers, key=get_rank)]).is_valid:
        if index in finished:
            for warning in finished[index].warnings:
                warnings.warn(warning.message, skip_file_prefixes=INTERNAL_FILE_PREFIXES)
            order = sorted(range(len(rows)), key=lambda other: (other != index, get_rank(other)))
            table = Table([rows[i] for i in order], criterion)
            return Selection(row.model, finished[index].result, table)
        outcome = finished[index] = finishers[index]()
        status = _describe_result_status(outcome.result)
        rows[index] = row._replace(
            score=row.score - 2 * outcome.gain * (criterion != "held-out"),
            log_likelihood=outcome.log_likelihood,
            status="stopped at max_iter" if status == "unfinished" else status,
        )
    raise ValueError(f"No model has a converged, valid fit.\n{Table(rows, criterion).text(10)}")


def _describe_result_status(result: FitResult) -> str:
    return _describe_status(int(result.status), bool(is_valid_run(result.status, result.flags)))


def _describe_status(code: int, is_valid: bool) -> str:
    if code > Status.MAX_ITER:
        return Status(code).name.lower().replace("_", "-")
    return "spurious" if not is_valid else "unfinished" if code else "converged"


def _fit_without_warnings(model: Model, data: Data, **start: Any) -> tuple[FitResult, list[Any]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return fit(model, data, **start), caught


def _finish_fit(model: Model, data: Data, start_params: PyTree) -> tuple[FitResult, list[Any]]:
    if is_small(data):  # An accelerator would take longer to compile than `EM` takes to run.
        result_and_warnings = _fit_without_warnings(model, data, init=start_params, method=EM())
        if int(result_and_warnings[0].status) != Status.MAX_ITER:
            return result_and_warnings
    return _fit_without_warnings(model, data, init=start_params)


def _measure_fit(model: Model, result: FitResult, data: Data) -> tuple[float, float]:
    """Return the log-likelihood of a fit and its `FitResult.excess_log_likelihood`."""
    total = result.log_likelihood
    if needs_float64(model, data):
        total = compute_totals(
            _compute_log_likelihood, model, _add_leading_axis(result.params), data
        )[0]
    return float(total), float(result.excess_log_likelihood)


def _add_leading_axis(params: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], params)


class _Fits(NamedTuple):
    """The fits of a group's candidates, with their parameters stacked along a leading axis.

    Attributes:
        excesses: Each `FitResult.excess_log_likelihood`, which the criteria exclude.
        finishers: For each candidate, a function that runs its fit to convergence.
    """

    params: PyTree
    log_likelihoods: np.ndarray
    excesses: np.ndarray
    statuses: list[str]
    finishers: Sequence[Callable[[], _FinalFit]]


class _Group:
    """The candidates of one `CandidateBatch`, or a single model."""

    def __init__(
        self,
        candidate_batch: CandidateBatch | None,
        candidates: list[Model],
        positions: list[int],
        data: Data,
    ) -> None:
        self.candidate_batch = candidate_batch
        self.candidates = candidates
        self.positions = positions
        self.unpadded_data, self.data = data, pad_data(candidates[0], data)
        self.model = candidate_batch.model if candidate_batch else candidates[0]

    def score(
        self, criterion: str, key: Array, n_folds: int, held_out: Any
    ) -> list[tuple[dict[str, Any], Any]]:
        """Return each candidate's `Row` fields under `criterion`, and its finishing function."""
        sample_size = float(_compute_sample_size(self.data))
        penalty_per_param = np.log(sample_size) / 2 if criterion in ("bic", "icl") else 1.0
        splits = self._build_splits(key, n_folds, held_out) if criterion == "held-out" else []
        fits = self._fit(self.data, key, penalty_per_param)
        param_counts, statuses = self._count_parameters(fits.params), fits.statuses
        if criterion == "held-out":
            scores = np.zeros(len(self.candidates))
            for train, test in splits:
                fold_fits = fits if train is self.data else self._fit(train, key, penalty_per_param)
                scores -= 2 * compute_totals(
                    _compute_predictive_log_likelihood, self.model, fold_fits.params, test
                )
                # Assume that test rows fall on a point mass as often as training rows do.
                scores += (
                    2
                    * fold_fits.excesses
                    * float(_compute_sample_size(test) / _compute_sample_size(train))
                )
                pairs = zip(statuses, fold_fits.statuses, strict=True)
                statuses = [
                    f"{fold_status} in a fold"
                    if full_status in VALID_STATUSES and fold_status not in VALID_STATUSES
                    else full_status
                    for full_status, fold_status in pairs
                ]
        else:
            scores = 2 * penalty_per_param * np.array(param_counts) - 2 * (
                fits.log_likelihoods - fits.excesses
            )
        if criterion == "icl":
            scores += 2 * compute_totals(compute_label_entropy, self.model, fits.params, self.data)
        statuses = [
            _ZERO_PROBABILITY_STATUS
            if status in VALID_STATUSES and not np.isfinite(score)
            else status
            for status, score in zip(statuses, scores, strict=True)
        ]
        columns = zip(
            scores.tolist(), fits.log_likelihoods.tolist(), param_counts, statuses, strict=True
        )
        row_fields = [dict(zip(Row._fields[1:5], row, strict=True)) for row in columns]
        return list(zip(row_fields, fits.finishers, strict=True))

    def _build_splits(self, key: Array, n_folds: int, held_out: Any) -> list[tuple[Data, Data]]:
        """Return (train, test) pairs. Folds differ only in weights, so they compile once."""
        if held_out is not None:
            test = validate_data(self.model, held_out)
            if test.x.shape[1] != self.data.x.shape[1]:
                raise ValueError(
                    f"held_out has {test.x.shape[1]} columns but x has {self.data.x.shape[1]}."
                )
            names = [dataset.headers.get("x") for dataset in (test, self.data)]
            if all(names) and names[0] != names[1]:
                raise ValueError(f"held_out has the columns {names[0]} but x has {names[1]}.")
            check_values(self.model, test := pad_data(self.model, test))
            return [(self.data, jax.tree.map(self._cast_to_data_dtype, test))]
        weights = np.asarray(get_unit_weights(self.unpadded_data))
        if (count := np.count_nonzero(weights)) < n_folds:
            unit = "groups" if self.data.is_grouped else "sequences" if self.data.steps else "rows"
            raise ValueError(
                f"n_folds is {n_folds}, but the number of {unit} is {count}; give held_out."
            )
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)).tolist())
        fold_weights = np.zeros((len(weights), n_folds))
        if np.all(weights == np.round(weights)) and weights.max() > 1:
            # An integer weight counts independent rows, so split it at random among the folds.
            fold_weights[:] = rng.multinomial(weights.astype(int), np.full(n_folds, 1 / n_folds))
        else:
            fold_weights[weights > 0, rng.permutation(count) % n_folds] = weights[weights > 0]

        def build_fold(weights: NDArray[Any]) -> Data:
            unit_weights = jax.device_put(weights.astype(self.data.x.dtype))
            return pad_data(self.model, replace_unit_weights(self.unpadded_data, unit_weights))

        return [(build_fold(weights - fold), build_fold(fold)) for fold in fold_weights.T]

    def _cast_to_data_dtype(self, leaf: Array) -> Array:
        return leaf.astype(self.data.x.dtype) if leaf.dtype.kind == "f" else leaf

    def _count_parameters(self, params: PyTree) -> list[Any]:
        if "information criteria" in self.model.traits.unsupported_features:
            return [None]
        if self.candidate_batch is None:
            return [int(self.model.n_parameters(jax.tree.map(lambda leaf: leaf[0], params), ()))]
        return [
            self.candidate_batch.n_parameters(candidate, self.data) for candidate in self.candidates
        ]

    def _fit(self, data: Data, key: Array, penalty_per_param: float) -> _Fits:
        if (candidate_batch := self.candidate_batch) is None:
            result, caught = _fit_without_warnings(self.model, data, key=key)
            total, excess = _measure_fit(self.model, result, data)
            finished = _FinalFit(result, caught, total, 0.0)
            fit_fields = np.array([total]), np.array([excess]), [_describe_result_status(result)]
            return _Fits(_add_leading_axis(result.params), *fit_fields, [lambda: finished])
        codes = np.array(
            [candidate_batch.code(candidate) for candidate in self.candidates], np.int32
        )
        results, other_optima, margin = search_candidates(
            candidate_batch,
            codes,
            penalty_per_param * np.array(self._count_parameters(None)),
            data,
            key,
        )
        totals = results.objective.astype(float)
        if needs_float64(self.model, data):
            totals = compute_totals(_compute_log_likelihood, self.model, results.params, data)

        def finish_candidate(index: int) -> _FinalFit:
            candidate = self.candidates[index]
            params = jax.tree.map(lambda a: a[index], results.params)
            result, caught = _finish_fit(
                candidate, data, _extract_candidate_params(candidate_batch, params, candidate)
            )
            result = attach_search_record(
                result, results.traces[index], other_optima[index], margin
            )
            total, excess = _measure_fit(candidate, result, data)
            gain = (total - excess) - (totals[index] - float(results.excess[index]))
            return _FinalFit(result, caught, total, float(gain))

        statuses = list(map(_describe_status, results.status, results.is_valid, strict=True))
        finishers = [partial(finish_candidate, index) for index in range(len(codes))]
        return _Fits(results.params, totals, results.excess.astype(float), statuses, finishers)


def _group_candidates(
    models: Sequence[Model], data: Data
) -> tuple[list[_Group], dict[int, ValueError]]:
    """Return the groups of `models` that can fit `data`, and the other models' errors by index."""
    data_by_index: dict[int, Data] = {}
    errors: dict[int, ValueError] = {}
    indices_by_type: dict[type[Model], list[int]] = defaultdict(list)
    for index, model in enumerate(models):
        try:
            model.check_data(validated := validate_data(model, data))
        except ValueError as error:
            errors[index] = error
        else:
            data_by_index[index] = validated
            indices_by_type[type(model)].append(index)
    parts: list[tuple[CandidateBatch | None, list[int]]] = []
    for indices in indices_by_type.values():
        if not isinstance(first_model := models[indices[0]], SupportsBatching):
            continue
        batches = first_model.batch_candidates(
            [models[i] for i in indices], data_by_index[indices[0]]
        )
        parts += [
            (candidate_batch, [indices[i] for i in batch_indices])
            for candidate_batch, batch_indices in batches
        ]
    batched_indices = {index for _, indices in parts for index in indices}
    groups = []
    for candidate_batch, indices in parts + [
        (None, [index]) for index in data_by_index if index not in batched_indices
    ]:
        candidates = [models[i] for i in indices]
        group = _Group(candidate_batch, candidates, indices, data_by_index[indices[0]])
        try:
            check_values(group.model, group.data, fitted=True)
        except ValueError as error:
            errors |= dict.fromkeys(indices, error)
        else:
            groups.append(group)
    return groups, errors


_compute_sample_size = compiled()(compute_sample_size)


@compiled()
def _extract_candidate_params(
    candidate_batch: CandidateBatch, params: PyTree, candidate: Model
) -> PyTree:
    return candidate.canonical(candidate_batch.extract_candidate_params(params, candidate))


def _compute_log_likelihood(model: Model, params: PyTree, data: Data) -> Array:
    return model.log_likelihood(params, data)


def _compute_predictive_log_likelihood(model: Model, params: PyTree, data: Data) -> Array:
    if model.figure == "bound" and model.defines(Prediction.score_samples):
        scores = require_method(model, Prediction.score_samples)(params, data)
        return expectation(data.row_weights, scores)
    return model.log_likelihood(params, data)
