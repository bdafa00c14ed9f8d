"""Reading and writing the columns of pandas, polars and pyarrow data, through narwhals.

pandas needs its own code for what narwhals does not expose: the row index, repeated column names
and the declared categories of an unordered dtype.
"""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import jax
import narwhals as nw
import numpy as np
from narwhals import dependencies
from numpy.typing import NDArray

from jaxem.data.schema import DECLARE_CATEGORIES_ADVICE, Column

type Series = nw.Series[Any]

_NON_FRAME_TYPES = (np.ndarray, jax.Array, list, tuple, int, float, type(None))


def wrap(value: Any) -> nw.DataFrame[Any] | Series | None:
    """Return a frame or a series as a narwhals object, and None for anything else.

    The columns of a pandas frame are renamed to their indices; `get_names` has their names.
    """
    if isinstance(value, _NON_FRAME_TYPES):
        return None
    pandas = dependencies.get_pandas()
    pyarrow = dependencies.get_pyarrow()
    if pandas and isinstance(value, pandas.DataFrame):
        value = value.set_axis(range(value.shape[1]), axis=1)
    elif pandas and isinstance(value, pandas.api.extensions.ExtensionArray | pandas.Index):
        value = pandas.Series(value)
    elif pyarrow and isinstance(value, pyarrow.Array):
        value = pyarrow.chunked_array([value])
    elif pyarrow and isinstance(value, pyarrow.RecordBatch):
        value = pyarrow.table(value)
    wrapped = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(f"The data are a {type(value).__name__}; collect them first.")
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def is_frame(value: Any) -> bool:
    """Return whether `value` is a data frame."""
    return isinstance(wrap(value), nw.DataFrame)


def get_columns(value: Any) -> list[Series] | None:
    """Return the columns of a frame, or a series as one column; None for anything else."""
    wrapped = wrap(value)
    if isinstance(wrapped, nw.DataFrame):
        return list(wrapped.iter_columns())
    # A series of arrays or structs is a matrix, with no column names.
    return None if wrapped is None or wrapped.dtype.is_nested() else [wrapped]


def get_names(value: Any) -> list[Any]:
    """Return the column names of a frame, or the name of a series, which is None if unnamed."""
    if dependencies.is_pandas_dataframe(value):
        return value.columns.tolist()
    wrapped: Any = wrap(value)
    if isinstance(wrapped, nw.DataFrame):
        return wrapped.columns
    return [None if wrapped.name == "" else wrapped.name]


def get_index(value: Any) -> Any:
    """Return the row index of a pandas frame or series, and None for anything else."""
    if isinstance(value, _NON_FRAME_TYPES):
        return None
    is_pandas = dependencies.is_pandas_dataframe(value) or dependencies.is_pandas_series(value)
    return value.index if is_pandas else None


def copy_frame(value: Any) -> Any:
    """Return a frame or a series that shares no memory with `value`."""
    wrapped: Any = wrap(value)
    if wrapped.implementation.is_pandas():
        return value.copy()
    return wrapped[np.arange(len(wrapped))].to_native()


def replace_nulls(array: NDArray[np.object_]) -> NDArray[np.object_]:
    """Replace ``pandas.NA``, which cannot be converted to a float, with NaN."""
    pandas = dependencies.get_pandas()
    return np.where(pandas.isna(array), np.nan, array) if pandas else array


def describe_column(series: Series, name: Any, has_categories: bool = False) -> Column:
    """Return the `Column` of a series.

    Args:
        series: The series.
        name: The column name.
        has_categories: Whether the column is known to be categorical, even if its dtype is not.
    """
    if _is_categorical(series):
        categories = _get_categories(series)
    elif has_categories and not series.dtype.is_numeric():
        categories = tuple(series.drop_nulls().unique(maintain_order=True).to_list())
    else:
        return Column(name)
    if not categories and not has_categories:
        raise ValueError(
            f"The categorical column {name!r} has no categories; {DECLARE_CATEGORIES_ADVICE}."
        )
    if all(isinstance(category, Number | np.bool_) for category in categories):
        return Column(name, numbers=categories)
    return Column(name, categories)


def _is_categorical(series: Series) -> bool:
    return isinstance(series.dtype, nw.Categorical | nw.Enum)


def _is_pandas_category(series: Series) -> bool:
    return series.implementation.is_pandas() and series.to_native().dtype.name == "category"


def _get_categories(series: Series) -> tuple[Any, ...]:
    """Return the categories that the dtype declares, or else the sorted distinct values."""
    if _is_pandas_category(series):
        return tuple(series.to_native().cat.categories.tolist())
    if isinstance(series.dtype, nw.Enum):
        return series.dtype.categories
    return tuple(sorted(series.drop_nulls().unique().to_list()))


def to_numpy(series: Series, column: Column) -> NDArray[Any]:
    """Return the values of a series, or the codes of `column.categories`, with NaN for nulls."""
    if categories := column.categories or column.numbers:
        outputs = np.array(column.numbers or range(len(categories)), np.float64)
        if _is_pandas_category(series):
            # The code of a null is -1, which selects the appended NaN.
            return np.append(outputs, np.nan)[series.to_native().cat.codes.to_numpy()]
        series = series.replace_strict(list(categories), outputs.tolist(), return_dtype=nw.Float64)
    elif _is_categorical(series):
        return np.full(len(series), np.nan)
    elif series.dtype.is_decimal() or (series.dtype.is_boolean() and series.null_count()):
        series = series.cast(nw.Float64)
    return series.to_numpy()


def decode_categories(template: Series, codes: NDArray[Any], categories: Sequence[Any]) -> Series:
    """Return the `categories` with these `codes`, or null for NaN, in the dtype of `template`.

    If the dtype declares its categories, any of `categories` that it lacks are appended.
    """
    choices = [*categories, None]
    values = [choices[code] for code in np.nan_to_num(codes, nan=-1).astype(int)]
    backend = template.implementation
    if not _is_categorical(template):
        return nw.new_series("", values, backend=backend)
    declared = list(dict.fromkeys([*_get_categories(template), *categories]))
    if backend.is_pandas():
        native = template.to_native()
        dtype = native.dtype
        if _is_pandas_category(template):
            dtype = type(dtype)(declared, dtype.ordered)
        return nw.from_native(type(native)(values, dtype=dtype), series_only=True)
    if isinstance(template.dtype, nw.Enum):
        return nw.new_series("", values, nw.Enum(declared), backend=backend)
    is_text = isinstance(categories[0], str)
    return nw.new_series("", values, template.dtype if is_text else None, backend=backend)


def replace_columns(
    template: Any, replacements: dict[int, Series | NDArray[Any]], keep_others: bool
) -> Any:
    """Return the frame or series `template` with new values in some columns.

    Args:
        template: The frame or series, which is not modified.
        replacements: The new values, by column index.
        keep_others: Whether the result has the columns that are not replaced.
    """
    wrapped: Any = wrap(template)
    is_series = isinstance(wrapped, nw.Series)
    frame = wrapped.alias("values").to_frame() if is_series else wrapped
    names = frame.columns
    columns = [
        values.alias(names[index])
        if isinstance(values, nw.Series)
        else nw.new_series(names[index], values, backend=frame.implementation)
        for index, values in replacements.items()
    ]
    output_indices = list(range(len(names))) if keep_others else sorted(replacements)
    frame = (frame.with_columns(columns) if columns else frame)[:, output_indices]
    if is_series:
        series = frame["values"].alias(wrapped.name).to_native()
        is_pandas_array = frame.implementation.is_pandas() and get_index(template) is None
        return series.array if is_pandas_array else series
    if frame.implementation.is_pandas():
        return frame.to_native().set_axis(template.columns[output_indices], axis=1)
    return frame.to_native()
