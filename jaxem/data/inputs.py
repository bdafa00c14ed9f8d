"""Converting the arguments of `Data` to full-precision arrays, with names and categories."""

import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.data import arrays, dataframes
from jaxem.data.schema import (
    Column,
    Header,
    Schema,
    find_columns,
    get_names,
    match_values,
    merge_headers,
)
from jaxem.utils.control import is_traced

# The fields that have a header, and those that can have a value for each entry of x.
_NAMED_FIELDS = ("x", "covariates", "labels")
ENTRY_FIELDS = ("censoring", "trials", "error_variances")

# The names that pandas, polars and pyarrow assign to a row index saved without a name.
_UNNAMED_INDEX = re.compile(r"|Unnamed: 0(\.\d+)?|__index_level_\d+__")
# Row index names from `reset_index`, `with_row_index` and R. Data columns can have them too.
_INDEX_NAMES = ("index", "level_0", "rownames", "X", "...1")

# Warnings skip this package's stack frames, and that of a dataclass's generated `__init__`.
INTERNAL_FILE_PREFIXES = (f"{Path(__file__).parents[1]}{os.sep}", "<string>")


class Inputs(NamedTuple):
    """The arguments of `Data`, converted but not yet rounded to the working dtype.

    Attributes:
        fields: Each argument that was given, as one NumPy or JAX array.
        headers: The headers of the fields that were frames or series.
        list_lengths: The lengths of the sequences, if x was a list of them.
        template: The frame, series or JAX array passed as x, else None, from which `impute`
            restores the input type. For a list of sequences, a list with one template each.
        is_nested_list: Whether x was Python lists of equal length, which are taken as rows.
    """

    fields: dict[str, Any]
    headers: Schema
    list_lengths: tuple[int, ...] | None
    template: Any
    is_nested_list: bool = False


def read_inputs(arguments: dict[str, Any], expected: Header | None, copy: bool) -> Inputs:
    """Convert the arguments of `Data`.

    Args:
        arguments: The arguments that are not None, by name.
        expected: The columns to take from x, if it has names; None for all its columns.
        copy: Whether the result must share no memory with the arguments.
    """
    x = arguments["x"]
    list_lengths = arrays.get_list_lengths(x)
    if list_lengths is not None:
        if "lengths" in arguments:
            raise ValueError("x is a list of sequences, so leave lengths out.")
        for name in arguments.keys() - {"x", "weights"}:
            arrays.check_parts(arguments[name], name, list_lengths)
    arguments = align_arguments(arguments, list_lengths is not None or "lengths" in arguments)

    fields: dict[str, Any] = {}
    headers: Schema = {}
    for name, value in arguments.items():
        if name == "groups":
            fields[name] = _encode_groups(value)
            continue
        if name in ENTRY_FIELDS and "x" in headers:
            value = _match_entries(value, x, headers["x"], name)
        values, header = read_field(
            value, name, expected if name == "x" else None, list_lengths is not None
        )
        is_new = isinstance(value, list | tuple) or dataframes.is_frame(value)
        if copy and isinstance(values, np.ndarray):
            values = values if is_new else arrays.copy_aligned(values, values.dtype)
            values.flags.writeable = False
        fields[name] = values
        if header:
            headers[name] = header
    for name in ("x", "covariates"):
        if name in headers and expected is None:
            _warn_of_row_index(fields[name], headers[name], name)
    if list_lengths is None:
        return Inputs(fields, headers, None, _get_template(x, copy), isinstance(x, list | tuple))
    return Inputs(fields, headers, list_lengths, [_get_template(part, copy) for part in x])


def read_field(
    value: Any, name: str, expected: Header | None = None, is_listed: bool = False
) -> tuple[Any, Header | None]:
    """Return one argument as an array, and its header if it has one.

    Args:
        value: The argument.
        name: The argument's name.
        expected: The columns and codes to convert frames and series to; None for their own.
        is_listed: Whether x is a list of sequences, so that nested lists are sequences too.
    """
    if isinstance(value, jax.Array):
        return value, None
    if not arrays.has_parts(value, is_listed):
        return _read_part(value, name, expected)
    expected = expected or read_header(value, name)
    parts = [_read_part(part, name, expected) for part in value]
    is_named = any(header for _, header in parts)
    return arrays.join_sequences(
        [values for values, _ in parts], name, True
    ), expected if is_named else None


def read_header(value: Any, name: str) -> Header | None:
    """Return the header of a frame, a series or a list of them, without converting values."""
    if name not in _NAMED_FIELDS:
        return None
    parts = value if isinstance(value, list | tuple) else [value]
    named = [(part, columns) for part in parts if (columns := dataframes.get_columns(part))]
    if not named:
        return None
    headers = [
        tuple(map(dataframes.describe_column, columns, _get_names(part, name), strict=True))
        for part, columns in named
    ]
    # The names of a list of series, such as the columns of a wide frame, identify its sequences.
    is_series = not any(dataframes.is_frame(part) for part, _ in named)
    if is_series and len({header[0].name for header in headers}) > 1:
        headers = [(header[0]._replace(name=None),) for header in headers]
    header = merge_headers(headers, name)
    if name == "labels":
        return header if header[0].categories else None
    return None if header == (Column(None),) else header


def _get_names(value: Any, name: str) -> list[Any]:
    names = dataframes.get_names(value)
    return ["labels"] if name == "labels" and len(names) == 1 else names


def _read_part(value: Any, name: str, expected: Header | None) -> tuple[Any, Header | None]:
    """Implement `read_field` for a `value` that is not a list of sequences."""
    if not (columns := dataframes.get_columns(value)):
        return arrays.as_numbers(value, name), None
    if expected is None:
        return arrays.as_numbers(value, name, name in _NAMED_FIELDS), read_header(value, name)
    names = _get_names(value, name)
    indices = find_columns(names, get_names(expected), name)
    header = tuple(
        dataframes.describe_column(columns[j], names[j], bool(column.categories or column.numbers))
        for j, column in zip(indices, expected, strict=True)
    )
    values = arrays.stack_columns([columns[j] for j in indices], header, name)
    if not dataframes.is_frame(value):
        values = values[:, 0]
    return match_values(values, header, expected, name), expected


def match_inputs(inputs: Inputs, schema: Schema) -> Inputs:
    """Return `inputs` with the columns and codes of `schema` in each field that has a header."""
    fields = dict(inputs.fields)
    matched = {name: schema[name] for name in inputs.headers if name in schema}
    for name, expected in matched.items():
        fields[name] = match_values(fields[name], inputs.headers[name], expected, name)
    if "x" in matched and len(names := get_names(inputs.headers["x"])) > 1:
        indices = find_columns(names, get_names(matched["x"]), "x")
        for name in fields.keys() & ENTRY_FIELDS:
            if fields[name].size == inputs.fields["x"].size:
                fields[name] = fields[name][..., np.array(indices)]
            elif fields[name].shape == (*inputs.fields["x"].shape, len(names)):
                fields[name] = fields[name][..., *np.ix_(indices, indices)]
    return inputs._replace(fields=fields, headers=inputs.headers | matched)


def _match_entries(value: Any, x: Any, header: Header, name: str) -> Any:
    """Return censoring or trials with their columns in the order of `header`.

    A frame that shares column names with x is matched by name. Anything else has the columns of
    the frame x, which in a list of frames need not be in the order of `header`.
    """
    if isinstance(x, list | tuple) and arrays.has_parts(value, True) and len(value) == len(x):
        return [_match_entries(*pair, header, name) for pair in zip(value, x, strict=True)]
    expected = get_names(header)
    names = dataframes.get_names(value) if dataframes.is_frame(value) else []
    if len(names) < len(expected) or set(names).isdisjoint(expected):
        names = dataframes.get_names(x) if dataframes.is_frame(x) else expected
    if names == expected:
        return value
    values = arrays.as_numbers(value, name)
    if set(values.shape[1:]) != {len(names)}:
        return values
    indices = np.asarray(find_columns(names, expected, name))
    return values[:, indices] if values.ndim == 2 else values[:, indices[:, None], indices]


def _encode_groups(value: Any) -> Any:
    """Return the code of each row's group. Concrete codes increase with the size of the group."""
    if is_traced(value):
        codes = jnp.unique(value, return_inverse=True, size=value.size)[1]
        return codes.astype(np.int32)
    ids = np.asarray(value)
    if ids.ndim != 1:
        raise ValueError(f"groups has shape {ids.shape}; give one number or text for each row.")
    if ids.dtype.kind == "O":
        ids = dataframes.replace_nulls(ids)
    if (is_missing := ids != ids).any():
        raise ValueError(f"groups is missing in row {is_missing.argmax()}; give it a group.")
    try:
        _, codes, sizes = np.unique(ids, return_inverse=True, return_counts=True)
    except TypeError as error:
        raise TypeError(f"groups mixes types of id; convert them all to text: {error}.") from error
    return np.argsort(np.argsort(sizes, stable=True)).astype(np.int32)[codes]


def align_arguments(arguments: dict[str, Any], has_sequences: bool) -> dict[str, Any]:
    """Put the rows of pandas arguments in the order of the index of x."""
    aligned = dict(arguments)
    per_sequence = [name for name in ("lengths", "weights") if has_sequences and name in arguments]
    per_row = [name for name in arguments if name not in per_sequence]
    for names in (per_row, per_sequence):
        indexed = [name for name in names if _has_index(arguments[name])]
        for name in indexed[1:]:
            aligned[name] = _align_rows(arguments[name], name, arguments[indexed[0]], indexed[0])
    return aligned


def _has_index(value: Any) -> bool:
    parts = value[:1] if isinstance(value, list | tuple) else [value]
    return any(dataframes.get_index(part) is not None for part in parts)


def _align_rows(value: Any, name: str, reference: Any, reference_name: str) -> Any:
    """Return `value` with its rows in the order of the index of `reference`, or raise."""
    if isinstance(value, list | tuple) and isinstance(reference, list | tuple):
        if len(value) != len(reference):
            return value  # The shape checks report this.
        pairs = zip(value, reference, strict=True)
        return [_align_rows(part, name, other, reference_name) for part, other in pairs]
    index = dataframes.get_index(value)
    expected = dataframes.get_index(reference)
    if index is None or expected is None or len(index) != len(expected) or index.equals(expected):
        return value
    # Only x and lengths define the order of the rows and the sequences.
    if reference_name in ("x", "lengths") and index.is_unique and expected.is_unique:
        indices = index.get_indexer(expected)
        if np.all(indices >= 0):
            return value.iloc[indices]
    raise ValueError(
        f"The index of {name} differs from the index of {reference_name}, and they cannot be "
        f"aligned. Give them the same index, or pass {name}.to_numpy() to match rows by position."
    )


def _get_template(value: Any, copy: bool) -> Any:
    if isinstance(value, jax.Array):
        return value
    if dataframes.wrap(value) is None:
        return None
    return dataframes.copy_frame(value) if copy else value


def _warn_of_row_index(values: Any, header: Header, name: str) -> None:
    """Warn if a frame has a column that is a saved row index."""
    if len(header) == 1 or not isinstance(values, np.ndarray):
        return
    for j, column in enumerate(header):
        is_unnamed = isinstance(column.name, str) and _UNNAMED_INDEX.fullmatch(column.name)
        is_counter = column.name in _INDEX_NAMES and _is_row_counter(values[..., j].ravel())
        if is_unnamed or is_counter:
            warnings.warn(
                f"column {column.name!r} of {name} appears to be a saved row index, and is "
                "modelled as data. Drop it (in pandas, read the file with index_col=0), or rename "
                "it if it is data.",
                skip_file_prefixes=INTERNAL_FILE_PREFIXES,
            )


def _is_row_counter(values: Any) -> bool:
    """Return whether `values` are distinct row numbers, in increasing order or a permutation."""
    if len(values) < 3 or not np.all(values == np.round(values)):
        return False
    return bool(np.all(np.diff(values) > 0) or np.all(np.diff(np.sort(values)) == 1))
