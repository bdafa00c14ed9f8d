"""Column names and categories: matching data to them, and storing them with parameters."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxem.utils.struct import PyTree, Struct

DECLARE_CATEGORIES_ADVICE = "declare them in its dtype, which in polars is an Enum"


class Column(NamedTuple):
    """The description of one column.

    Attributes:
        name: The column name, or None for an unnamed series.
        categories: The category of each code, if the column holds codes.
        numbers: The categories of a categorical dtype of numbers, while the column holds those
            numbers. `encode_numbers` decides for each model whether they become codes.
    """

    name: Any
    categories: tuple[Any, ...] = ()
    numbers: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return repr(self.name) + (f" of {list(self.categories)}" if self.categories else "")


type Header = tuple[Column, ...]

# The header of each of "x", "covariates" and "labels" that has one.
type Schema = dict[str, Header]


def get_names(header: Header) -> list[Any]:
    """Return the name of each column."""
    return [column.name for column in header]


def format_values(values: Sequence[Any], max_count: int = 8) -> str:
    """Return the first `max_count` values as a comma-separated list for a message."""
    excess = len(values) - max_count
    return ", ".join(map(repr, values[:max_count])) + f" and {excess} more" * (excess > 0)


def find_columns(names: list[Any], expected: list[Any], field: str) -> list[int]:
    """Return the index in `names` of each `expected` name, or raise."""
    is_unnamed = len(names) == len(expected) == 1 and None in (names[0], expected[0])
    if names == expected or is_unnamed:
        return list(range(len(names)))
    indices: dict[Any, list[int]] = {}
    for index, name in enumerate(names):
        indices.setdefault(name, []).append(index)
    if missing := [name for name in expected if name not in indices]:
        raise ValueError(
            f"{field} has no column {format_values(missing)}; its columns are "
            f"{format_values(names)}. Columns are matched by name: rename them, or give an array "
            "to match by position."
        )
    if repeated := [n for n in expected if len(indices[n]) > 1 or expected.count(n) > 1]:
        raise ValueError(
            f"The column name {repeated[0]!r} is not unique, so {field} cannot be matched by name; "
            "rename the columns."
        )
    return [indices[name][0] for name in expected]


def match_values(values: Any, header: Header, expected: Header, field: str) -> Any:
    """Return `values`, which `header` describes, with the columns and codes of `expected`."""
    indices = find_columns(get_names(header), get_names(expected), field)
    changed = [j for j, i in enumerate(indices) if header[i].categories != expected[j].categories]
    if not changed and indices == list(range(len(header))):
        return values
    table = np.take(np.asarray(values).reshape(-1, len(header)), indices, axis=1)
    if changed and table.dtype.kind != "f":
        table = table.astype(np.float64)
    for j in changed:
        table[:, j] = _recode(table[:, j], header[indices[j]], expected[j], field)
    return table.reshape(values.shape if len(header) == 1 else (*values.shape[:-1], -1))


def _recode(values: NDArray[Any], column: Column, expected: Column, field: str) -> NDArray[Any]:
    """Return the values or codes of `column` as codes of `expected`."""
    is_observed = ~np.isnan(values)
    distinct, inverse = np.unique(values[is_observed], return_inverse=True)
    if column.categories:
        categories = [column.categories[int(code)] for code in distinct]
    else:
        categories = [int(value) if value.is_integer() else value for value in distinct.tolist()]
    codes = {category: code for code, category in enumerate(expected.categories)}
    if unseen := [category for category in categories if category not in codes]:
        subject = field if column.name in (None, field) else f"column {column.name!r} of {field}"
        known = f"one of {format_values(expected.categories)}" if codes else "numbers"
        raise ValueError(
            f"{subject} has the unseen category {format_values(unseen)}; expected {known}."
        )
    recoded = np.full(len(values), np.nan)
    recoded[is_observed] = np.array([codes[category] for category in categories])[inverse]
    return recoded


def merge_headers(headers: Sequence[Header], field: str) -> Header:
    """Return the first header, with the categories that each column has in any of `headers`."""
    names = get_names(headers[0])
    aligned = []
    for index, header in enumerate(headers):
        if len(header) != len(names) or set(get_names(header)) != set(names):
            raise ValueError(
                f"The frames in {field} must have the same columns, but frame {index} has "
                f"{format_values(get_names(header))} and the first has {format_values(names)}."
            )
        aligned.append([header[j] for j in find_columns(get_names(header), names, field)])
    return tuple(
        Column(
            name,
            _merge_categories([column.categories for column in columns]),
            _merge_categories([column.numbers for column in columns]),
        )
        for name, *columns in zip(names, *aligned, strict=True)
    )


def _merge_categories(groups: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Return the union, which starts with the largest group in its own order."""
    largest_first = sorted(groups, key=len, reverse=True)
    return tuple(dict.fromkeys(category for group in largest_first for category in group))


def encode_numbers(header: Header, code_counts: Sequence[int | None]) -> Header:
    """Turn numeric categories into `categories` where the model takes codes.

    Args:
        header: The header of x.
        code_counts: The model's `n_codes`.
    """

    def encode(column: Column, code_count: int | None) -> Column:
        if not column.numbers or not code_count:
            return column
        if not set(column.numbers) <= set(range(code_count)):
            return Column(column.name, column.numbers)
        # Valid codes keep their values, so that a frame and its array give the same fit.
        is_complete = len(column.numbers) == code_count
        return Column(column.name, tuple(sorted(column.numbers))) if is_complete else column

    if len(code_counts) != len(header):
        return header  # The model's shape check reports this.
    return tuple(map(encode, header, code_counts, strict=True))


# Dictionaries, tuples and arrays take no attributes, and a subclass would change the pytree's
# structure. The schema of such parameters is therefore stored by the `id` of each leaf.
_LEAF_SCHEMAS: dict[int, Schema] = {}


def get_schema(tree: PyTree) -> Schema:
    """Return the schema that `set_schema` stored with `tree`, or an empty one."""
    if isinstance(tree, Struct):
        return getattr(tree, "_schema", {})
    schemas = (_LEAF_SCHEMAS.get(id(leaf)) for leaf in jax.tree.leaves(tree))
    return next(filter(None, schemas), {})


def set_schema[T](tree: T, schema: Schema) -> T:
    """Store `schema` with `tree`, outside its leaves and structure, and return `tree`."""
    if not schema:
        return tree
    if isinstance(tree, Struct):
        object.__setattr__(tree, "_schema", schema)
        return tree
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray | jax.Array):
            _LEAF_SCHEMAS[id(leaf)] = schema
            weakref.finalize(leaf, _LEAF_SCHEMAS.pop, id(leaf), None)
    return tree


def set_result_schema[T](result: T, schema: Schema) -> T:
    """Store `schema` with a result, such as a `FitResult`, and with all the parameters in it."""
    if not schema or result is None:
        return result
    trees = [getattr(result, name, None) for name in ("params", "iterate")]
    vars(result)["_schema_record"] = _SchemaRecord(trees, schema)
    set_result_schema(getattr(result, "restarts", None), schema)
    return set_schema(result, schema)


class _SchemaRecord:
    """Calls `set_schema` when constructed, and again when unpickled with new leaves."""

    def __init__(self, trees: list[PyTree], schema: Schema) -> None:
        self.trees = [set_schema(tree, schema) for tree in trees]
        self.schema = schema

    def __reduce__(self) -> tuple[Any, ...]:
        return _SchemaRecord, (self.trees, self.schema)
