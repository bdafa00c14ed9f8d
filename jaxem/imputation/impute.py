"""Single and multiple imputation of missing values, and conditioning on some columns."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.boundary import public_call
from jaxem.core.calls import (
    call,
    check_key,
    encode_data,
    map_rows,
    raise_for_impossible_step,
    validate_data,
    validate_params,
)
from jaxem.core.fixed import FixedNames
from jaxem.core.model import Model
from jaxem.core.protocols import Imputation, require_method
from jaxem.data import dataframes
from jaxem.data.arrays import as_numbers, check_count
from jaxem.data.container import Data, MissingSpec, match_data
from jaxem.data.schema import Schema, find_columns, get_names, get_schema, set_schema
from jaxem.data.sequences import restore_input_layout
from jaxem.data.tables import fill_missing
from jaxem.fitting.loop import get_batch_width
from jaxem.imputation.identification import mark_unidentified_variances, report_unidentified
from jaxem.uncertainty.bootstrap import Bootstrap, bootstrap
from jaxem.utils.control import batched_map, is_traced
from jaxem.utils.struct import PyTree


@public_call
def impute(model: Model, params: PyTree, data: Any, *, return_variance: bool = False) -> Any:
    """Return `data` with each missing value replaced by its mean given its row or sequence.

    A data frame or an array is returned as the same type, with its observed values unchanged. A
    missing categorical value is replaced by its most probable category.

    Args:
        model: The model.
        params: The model's parameters.
        data: An array, a data frame or a `Data`.
        return_variance: Also return the conditional variances in the form of `data`, with zeros
            for observed values. For a categorical value, the entry is the probability that the
            imputed category is wrong. It is infinite in a column whose parameters the fitted data
            do not identify.
    """
    data = encode_data(model, data)
    validated_data = _allow_missing_in_all_rows(model, data)
    means, variances = map_rows(Imputation.impute, model, params, validated_data)
    if not is_traced(means):
        failed = np.any(np.isnan(np.asarray(means)) & np.isnan(validated_data.x), axis=1)
        if validated_data.weights is not None:
            failed &= np.asarray(validated_data.weights) > 0
        if failed.any():
            raise_for_impossible_step(model, params, validated_data)
            raise ValueError(
                f"row {failed.argmax()} of x has probability zero under the model, so it says "
                "nothing of its missing values. A fit with a prior rules out no category."
            )
    filled = fill_missing(data, restore_input_layout(validated_data, means, np.nan))
    if not return_variance:
        return filled
    variances = mark_unidentified_variances(model, params, validated_data, variances)
    return filled, fill_missing(data, restore_input_layout(validated_data, variances), 0)


@public_call
def multiple_impute(
    model: Model,
    params: PyTree,
    data: Any,
    key: Array,
    n_imputations: int = 20,
    *,
    fixed: FixedNames = (),
    **options: Any,
) -> Any:
    """Return imputed copies of `data` that reflect parameter and sampling uncertainty.

    For each copy, the model is refitted from `params` to a bootstrap resample, and the missing
    values of the original rows are drawn under that fit (Honaker and King 2010). Combine the
    analyses of the copies with `pool`.

    Args:
        model: The model.
        params: The fit of `model` to `data`.
        data: An array, a data frame or a `Data`.
        key: A PRNG key.
        n_imputations: The number of copies.
        fixed: Names of the parameters that the fit held fixed.
        **options: `method`, `tol` and `max_iter`, as for `bootstrap`.

    Returns:
        A list of data frames for a data frame, and otherwise one array with a leading axis.

    Raises:
        ValueError: Too many refits failed, or the data do not identify the distribution of a
            column. Under a trace, the affected values are NaN instead.
    """
    check_key(key)
    data = encode_data(model, data)
    count = check_count(n_imputations, "n_imputations", minimum=1)
    validated_data = validate_data(model, data)
    reports = call(report_unidentified, model, params, validated_data, fixed=fixed)
    for report in [] if is_traced(reports) else reports:
        if np.any(report.columns):
            raise ValueError(report.describe(validated_data.names()))
    fit_key, draw_key = jax.random.split(key)
    # The extra resamples replace refits that fail.
    fits = bootstrap(
        model,
        params,
        validated_data,
        fit_key,
        count + count // 4 + 4,
        fixed=fixed,
        **options,
    )
    if not is_traced(fits) and (n_valid := int(np.sum(fits.sound))) < count:
        raise ValueError(
            f"Only {n_valid} of {len(fits.sound)} bootstrap refits were valid, and {count} are "
            "needed. Use a simpler model or jaxem.with_weak_prior, and weights that count rows."
        )
    draws = call(
        _draw_imputations,
        model,
        params,
        _allow_missing_in_all_rows(model, validated_data),
        fits,
        draw_key,
        may_pad=False,
        count=count,
    )
    for report in reports if is_traced(reports) else []:
        draws = jnp.where(report.columns[None, None], jnp.nan, draws)
    imputations = draws if is_traced(draws) else np.asarray(draws)
    copies = [
        fill_missing(data, restore_input_layout(validated_data, values, np.nan))
        for values in imputations
    ]
    if isinstance(copies[0], np.ndarray | jax.Array):
        return (np if isinstance(copies[0], np.ndarray) else jnp).stack(copies)
    return copies


def condition(
    model: Model, params: PyTree, row: Any, columns: Sequence[int | str] | None = None
) -> tuple[Model, PyTree]:
    """Return the model and parameters of some columns, conditional on the values of the others.

    Args:
        model: The model.
        params: The model's parameters.
        row: One value for each column, with NaN in the columns to keep: an array, a row of a data
            frame, or a `Data` of one row.
        columns: The names of the columns to keep, or their indices in the parameters. Their values
            in `row` are then ignored. Needed only under a trace.
    """
    schema = get_schema(params)
    row = _match_row(model, row, schema)
    schema = (row.headers if isinstance(row, Data) else {}) | schema
    header = schema.get("x", ())
    indices = None if columns is None else _find_indices(columns, get_names(header))
    conditional_model, conditional_params = _condition_on_row(model, params, row, indices)
    if header:
        if indices is None:
            values = row.x if isinstance(row, Data) else as_numbers(row, "row")
            indices = np.flatnonzero(np.isnan(np.asarray(values))).tolist()
        set_schema(conditional_params, schema | {"x": tuple(header[j] for j in indices)})
    return conditional_model, conditional_params


def _match_row(model: Model, row: Any, schema: Schema) -> Any:
    """Return a row with column names as a `Data` that is matched to `schema`."""
    index = None if dataframes.is_frame(row) else dataframes.get_index(row)
    names = get_names(schema.get("x", ()))
    # The index of a pandas row holds the column names, unless it is the default one.
    if index is not None and names:
        is_default = index.tolist() == list(range(len(index)))
        row = row.to_numpy() if is_default else row.to_frame().T.infer_objects()
    if isinstance(row, Data) or dataframes.is_frame(row):
        return encode_data(model, match_data(row, schema))
    return row


def _find_indices(columns: Sequence[int | str], names: list[Any]) -> list[int]:
    """Return the sorted indices of `columns`, in which a string is one of `names`."""
    indices = [
        find_columns(names, [column], "row")[0] if isinstance(column, str) else column
        for column in np.atleast_1d(np.asarray(columns, object))
    ]
    return np.unique(indices).tolist()


@public_call
def _condition_on_row(
    model: Model, params: PyTree, row: Any, columns: list[int] | None
) -> tuple[Model, PyTree]:
    if not isinstance(row, Data):
        dtype = jax.tree.leaves(validate_params(model, params, None))[0].dtype
        row = Data(as_numbers(row, "row", coded=True).reshape(1, -1).astype(dtype))
    n, d = (row := validate_data(model, row)).x.shape
    if columns is None and is_traced(row.x):
        raise ValueError("Under a trace, give the positions of the columns to keep as columns=.")
    kept = np.flatnonzero(np.isnan(row.x).any(axis=0)) if columns is None else np.unique(columns)
    if n != 1 or not len(kept) or not 0 <= kept[0] <= kept[-1] < d:
        raise ValueError(f"row must be one row of {d} cells, with NaN in the columns to keep.")
    x = jnp.where(np.isin(np.arange(d), kept)[None], jnp.nan, row.x)
    return call(
        _condition,
        model,
        params,
        row.replace_unchecked(x=x, missingness=MissingSpec(d - 1)),
        may_pad=False,
        kept=tuple(kept.tolist()),
    )


def _allow_missing_in_all_rows(model: Model, data: Any) -> Data:
    """Return validated `data` that allows missing values in rows of weight 0, unlike a fit."""
    data = validate_data(model, data)
    if data.missingness is None and data.weights is not None:
        return data.replace_unchecked(missingness=MissingSpec(data.x.shape[1] - 1))
    return data


def _draw_imputations(
    model: Model, params: PyTree, data: Data, fits: Bootstrap, key: Array, count: int
) -> Array:
    def draw(element: tuple[Bootstrap, Array]) -> Array:
        fit, key = element
        draw_missing = require_method(model, Imputation.draw_missing, "for multiple imputation")
        return jnp.where(fit.sound, draw_missing(fit.params, data, key), jnp.nan)

    valid_indices = jnp.argsort(~fits.sound, stable=True)[:count]
    fits = Bootstrap(*jax.tree.map(lambda leaf: leaf[valid_indices], (fits.params, fits.sound)))
    elements = fits, jax.random.split(key, count)
    return batched_map(draw, elements, get_batch_width(data))


def _condition(
    model: Model, params: PyTree, row: Data, kept: tuple[int, ...]
) -> tuple[Model, PyTree]:
    return require_method(model, Imputation.condition)(params, row, kept)
