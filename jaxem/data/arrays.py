"""Converting user input (lists, data frames, any numeric dtype) to validated float arrays."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jaxem.data import dataframes
from jaxem.data.schema import Column, Header
from jaxem.utils.control import is_eager, is_traced
from jaxem.utils.hardware import is_on_accelerator
from jaxem.utils.meshes import has_explicit_axes
from jaxem.utils.struct import PyTree

# The largest weight must lie between this value and its reciprocal.
MAX_WEIGHT = 1e15
_USE_FLOAT64 = 'use float64: jax.config.update("jax_enable_x64", True)'
_ENCODE_ADVICE = "give it a categorical dtype, encode it as real numbers or drop it"

_keeps_on_host = contextvars.ContextVar("keeps_on_host", default=False)


class PrecisionError(ValueError):
    """The working dtype cannot represent the range or the spread of the data."""


def get_working_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return the computation dtype: float32 for floats of up to 32 bits, else JAX's default."""
    is_low_precision = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize <= 4
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float32 if is_low_precision else np.float64))


def as_numbers(value: Any, name: str, coded: bool = False) -> NDArray[Any] | Array:
    """Convert `value`, the argument `name`, to a real array with NaN for masked or null entries.

    Text categories are converted to codes if `coded`, and raise a `TypeError` otherwise.
    """
    if hasattr(type(value), "todense"):
        raise TypeError(
            f"{name} is a sparse matrix ({type(value).__name__}); convert it to a dense array with "
            f"{'toarray' if hasattr(value, 'toarray') else 'todense'}()."
        )
    if is_traced(value):
        return jnp.asarray(value)
    if (columns := dataframes.get_columns(value)) is not None:
        header = tuple(
            map(dataframes.describe_column, columns, dataframes.get_names(value), strict=True)
        )
        if not coded and (categorical := [column for column in header if column.categories]):
            subject = (
                f"column {categorical[0].name!r} of {name}" if dataframes.is_frame(value) else name
            )
            raise TypeError(f"{subject} holds text categories; encode them as real numbers.")
        values = stack_columns(columns, header, name)
        return values if dataframes.is_frame(value) else values[:, 0]
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} must have rows of equal length. Sequences go in a list of arrays."
        ) from error
    if array.dtype.names:
        raise TypeError(
            f"{name} is a record array with the fields {', '.join(array.dtype.names)}; convert it "
            "with pandas.DataFrame or numpy.lib.recfunctions.structured_to_unstructured."
        )
    if np.ma.is_masked(array):
        masked: Any = array
        array = masked.astype(np.result_type(array.dtype, np.float32)).filled(np.nan)
    array = np.asarray(array)
    if array.dtype.kind in "OUST":
        _check_no_text(array, name)
        try:
            return dataframes.replace_nulls(array).astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} holds values that are not numbers: {error}.") from error
    if kind := {"M": "dates", "m": "durations", "c": "complex numbers"}.get(array.dtype.kind):
        raise TypeError(f"{name} holds {kind}; {_ENCODE_ADVICE}.")
    return array


def stack_columns(columns: Sequence[dataframes.Series], header: Header, name: str) -> NDArray[Any]:
    """Return the series that `header` describes as the columns of a new array of real numbers."""

    def convert(series: dataframes.Series, column: Column) -> NDArray[Any] | Array:
        subject = name if column.name is None else f"column {column.name!r} of {name}"
        if series.dtype.is_nested():
            raise TypeError(
                f"{subject} has the nested dtype {series.dtype}; expand it into separate columns."
            )
        return as_numbers(dataframes.to_numpy(series, column), subject)

    values = list(map(convert, columns, header, strict=True))
    return np.column_stack(values) if values else np.empty((0, 0))


def _check_no_text(array: NDArray[Any], name: str) -> None:
    """Raise if `array` holds text, with the likely reason that it was not read as numbers."""
    values = array.ravel().tolist()
    texts = list(dict.fromkeys(value for value in values if isinstance(value, str | bytes)))
    if not texts:
        return
    invalid = [text for text in texts if not _is_number(text)]
    if not invalid:
        raise TypeError(
            f"{name} holds text that spells numbers, such as {texts[0]!r}; cast it to a numeric "
            "or categorical dtype."
        )
    prefix = f"{name} holds text, such as {invalid[0]!r}"
    if isinstance(invalid[0], str) and _is_number(invalid[0].replace(",", "")):
        raise TypeError(
            f"{prefix}; if the comma is a decimal or thousands separator, say so when reading the "
            "file (decimal= or thousands= in pandas, decimal_comma= in polars)."
        )
    has_numbers = len(invalid) < len(texts) or any(
        isinstance(value, int | float) and not math.isnan(value) for value in values
    )
    if has_numbers:
        raise TypeError(
            f"{prefix}, among numbers; if that marks a missing value, read it as null "
            f"(na_values=[{invalid[0]!r}] in pandas, null_values=[{invalid[0]!r}] in polars)."
        )
    raise TypeError(f"{prefix}; {_ENCODE_ADVICE}.")


def _is_number(text: str | bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


@contextlib.contextmanager
def keep_on_host() -> Iterator[None]:
    """Return a context in which new data keep NumPy arrays, since no one device may hold them."""
    token = _keeps_on_host.set(True)
    try:
        yield
    finally:
        _keeps_on_host.reset(token)


def to_device(tree: PyTree) -> PyTree:
    """Return `tree` with its NumPy arrays on the default device, unless in `keep_on_host`."""
    return tree if _keeps_on_host.get() else jax.device_put(tree)


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an uninitialised array, aligned to 64 bytes so that JAX can use it in place.

    NumPy requests huge pages, so a copy into it is several times as fast as a copy made by JAX.
    """
    memory = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % 64)


def copy_aligned(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return a copy of `array` in `dtype`, in memory from `allocate_aligned`."""
    copy = allocate_aligned(array.shape, dtype)
    copy[...] = array
    return copy


def view_for_checks(values: Any, name: str) -> NDArray[Any] | Array:
    """Return `values` as a NumPy array, unless it is traced or a float array on an accelerator."""
    if not isinstance(values, jax.Array) or is_traced(values):
        return values
    is_float = jnp.issubdtype(values.dtype, jnp.floating)
    if (
        is_float
        and is_on_accelerator(values)
        and is_eager(values)
        and not has_explicit_axes(values)
    ):
        return values
    return as_numbers(values, name)


def select_namespace(values: PyTree) -> Any:
    """Return NumPy if the arrays in `values` are concrete and in host memory, and otherwise JAX.

    An eager JAX operation would compile a program for each new shape.
    """
    if is_traced(values):
        return jnp
    device_arrays = [leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, jax.Array)]
    return jnp if any(a.committed or is_on_accelerator(a) for a in device_arrays) else np


def reshape(array: Any, shape: tuple[int, ...]) -> Array:
    """Return `array` in `shape`, with neither a copy nor a compilation if it is in host memory."""
    xp = select_namespace(array)
    reshaped = xp.asarray(array).reshape(shape)
    return to_device(reshaped) if xp is np else reshaped


def expand_like(row_values: Array, array: Array) -> Array:
    """Return `row_values`, shape ``(n,)``, with axes appended so that it broadcasts to `array`."""
    return row_values.reshape(-1, *[1] * (array.ndim - 1))


def get_list_lengths(value: Any) -> tuple[int, ...] | None:
    """Return the length of each sequence if `value` is a list of sequences, else None.

    Nested lists of equal length are the rows of one array, not sequences.
    """
    if not (_is_list_of_parts(value) and value):
        return None
    shapes = [getattr(part, "shape", None) for part in value]
    lengths = tuple(s[0] if s else len(part) for s, part in zip(shapes, value, strict=True))
    return lengths if all(shapes) or len(set(lengths)) > 1 else None


def has_parts(value: Any, is_listed: bool) -> bool:
    """Return whether `value` is a list of sequences; `is_listed` says whether x is one."""
    if is_listed:
        return _is_list_of_parts(value) and len(value) > 0
    return get_list_lengths(value) is not None


def _is_list_of_parts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(part, list | tuple) or getattr(part, "shape", ()) for part in value
    )


def check_parts(value: Any, name: str, lengths: Any) -> None:
    """Raise if `value` is a list of sequences that do not match `lengths`, the lengths in x."""
    if _is_list_of_parts(value) and len(value) == len(lengths) and len(set(lengths)) > 1:
        for index, (part, length) in enumerate(zip(value, lengths, strict=True)):
            if len(part) != length:
                raise ValueError(
                    f"sequence {index} has {length} steps in x but {len(part)} in {name}."
                )
    elif _is_list_of_parts(value) and len({len(part) for part in value}) > 1:
        raise ValueError(f"{name} must have a part for each sequence in x, and of the same length.")


def join_sequences(value: Any, name: str, ragged: bool = False) -> NDArray[Any] | Array:
    """Apply `as_numbers` to `value`, or to each part if it is a list of sequences.

    Parts of equal length are stacked, and parts of unequal length are concatenated.
    """
    coded = name in ("x", "covariates", "labels")
    if not has_parts(value, ragged):
        return as_numbers(value, name, coded)
    parts = [as_numbers(part, name, coded) for part in value]
    if len(widths := {part.shape[1:] for part in parts}) > 1:
        raise ValueError(f"The sequences in {name} have rows of shapes {sorted(widths)}; use one.")
    xp: Any = jnp if is_traced(parts) else np
    return xp.concatenate(parts) if len({len(part) for part in parts}) > 1 else xp.stack(parts)


def check_count(value: Any, name: str, minimum: int) -> int:
    """Return `value` as an `int`, or raise unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer (static under jit), but is {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}.")
    return int(value)


def check_level(level: float) -> float:
    """Return the confidence `level`, or raise unless it is strictly between 0 and 1."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, but is {level}.")
    return level


def check_weights(weights: NDArray[Any]) -> None:
    """Raise unless `weights` are finite and non-negative, and their maximum is within range."""
    if (invalid := ~np.isfinite(weights)).any():
        raise ValueError(
            f"weights must be finite, but {_describe_first_invalid(weights, invalid)}."
        )
    if (invalid := weights < 0).any():
        raise ValueError(
            f"weights must not be negative, but {_describe_first_invalid(weights, invalid)}."
        )
    if weights.size and not weights.any():
        raise ValueError("weights are all zero, so the data are empty.")
    if not 1 / MAX_WEIGHT < (largest := float(weights.max(initial=0))) < MAX_WEIGHT:
        raise ValueError(f"the largest of the weights is {largest:g}; rescale them nearer to 1.")


def get_value_limits(dtype: DTypeLike) -> tuple[float, float]:
    """Return the maximum magnitude of a value and the minimum range of a varying column.

    The margins keep sums of squares and their reciprocals from overflowing or underflowing.
    """
    info = np.finfo(np.dtype(dtype))
    return 1e-4 * float(info.max) ** 0.5, 1e4 * float(info.tiny) ** 0.5


def check_values(
    values: Any,
    name: str,
    dtype: np.dtype[Any],
    used: NDArray[np.bool_] | None,
    header: Header | None,
) -> bool:
    """Raise unless `dtype` can represent the `used` rows of `values`, the field `name`.

    Only `x` may have missing values. If `values` is a JAX array, only a sample of rows is copied to
    the host.

    Returns:
        Whether every entry, including those in unused rows, is finite and within range.
    """
    max_magnitude, min_range = get_value_limits(dtype)
    advice = "rescale it" + (f", or {_USE_FLOAT64}" if np.finfo(dtype).bits == 32 else "")
    x = values.reshape(len(values), -1)
    is_named = header is not None and header[0].name is not None
    names = [repr(column.name) for column in header or ()] if is_named else range(x.shape[1])

    if not (all_in_range := -max_magnitude < float(x.min()) <= float(x.max()) < max_magnitude):
        with np.errstate(over="ignore"):
            invalid = abs(x) >= max_magnitude if name == "x" else ~(abs(x) < max_magnitude)
        if (invalid := invalid & (True if used is None else used[:, None])).any():
            row, column = divmod(int(invalid.argmax()), x.shape[1])
            value, location = float(x[row, column]), f"row {row}, column {names[column]}"
            if np.isnan(value):
                raise ValueError(f"{name} has a missing value at {location}; drop or fill it.")
            if np.isinf(value):
                raise ValueError(
                    f"{name} has an infinite value at {location}; values must be finite."
                )
            raise PrecisionError(
                f"{name} has {value:g} at {location}, too large for {dtype}; {advice}."
            )

    rows = range(len(x)) if used is None else np.flatnonzero(used)
    max_rows = int(np.clip(2**19 // x.shape[1], 31, 509))
    sample = np.asarray(x[np.asarray(rows[:: len(rows) // max_rows + 1])], np.float64)
    if (missing := np.isnan(sample)).any():
        # Repeat each column's observed values to fill the length of the sample.
        counts = len(sample) - missing.sum(axis=0)
        index = np.arange(len(sample))[:, None] * counts // len(sample)
        sample = np.nan_to_num(np.take_along_axis(np.sort(sample, axis=0), index, axis=0))
    column_range = np.ptp(sample, axis=0)
    if (invalid := (column_range > 0) & (column_range < min_range)).any():
        raise PrecisionError(
            f"column {names[invalid.argmax()]} of {name} spans only "
            f"{column_range[invalid.argmax()]:g}, too little for {dtype}; {advice}."
        )
    if x.dtype != dtype and len(sample) >= 10:  # A few rows may be close by chance.
        rounding = np.abs(sample.astype(dtype) - sample).mean(axis=0)
        # Use the interquartile range, so that outliers cannot hide rounding error in other rows.
        interquartile_range = np.subtract(*np.percentile(sample, [75, 25], axis=0))
        if (
            invalid := (column_range > 0)
            & (
                rounding
                > 0.01 * np.where(interquartile_range > 0, interquartile_range, column_range)
            )
        ).any():
            raise PrecisionError(
                f"column {names[invalid.argmax()]} of {name} lies so far from zero that {dtype} "
                f"would lose its spread; subtract an offset, or {_USE_FLOAT64}."
            )
    return all_in_range


def _describe_first_invalid(values: NDArray[Any], where: NDArray[np.bool_]) -> str:
    return f"row {np.argwhere(where)[0][-1]} has {values[where][0]}"
