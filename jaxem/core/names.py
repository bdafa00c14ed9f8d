"""Matching the data of a public call to the column names that its parameters were fitted to."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxem.core.calls import encode_header
from jaxem.core.model import Model
from jaxem.data import dataframes
from jaxem.data.arrays import join_sequences
from jaxem.data.container import Data, match_data
from jaxem.data.inputs import read_field, read_header
from jaxem.data.schema import (
    Column,
    Header,
    Schema,
    format_values,
    get_names,
    get_schema,
    set_result_schema,
    set_schema,
)
from jaxem.data.stream import Stream, StreamError, as_stream

# The parameters of public functions that can carry a schema, and those that hold the data.
_SCHEMA_ARGUMENTS = (
    "params",
    "old_params",
    "init",
    "like",
    "state",
    "model",
    "null",
    "alternative",
)
_DATA_ARGUMENTS = ("data", "batch")
# The arguments that hold further data, which are matched to the columns of the main data.
_EXTRA_ARGUMENTS = ("held_out", "covariates", "trials")

# The public functions whose return value has columns, and so takes the schema of the call.
_RETURNS_PARAMETERS = frozenset(
    {"init", "m_step", "em_step", "unflatten", "escape_saddle", "rotate", "with_weak_prior"}
)
_RETURNS_RESULT = frozenset({"fit", "bootstrap"})


def match_column_names[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function to match frames by name, and to name the parameters it returns.

    Arguments are recognised by the names of the function's parameters.
    """
    parameter_names = list(inspect.signature(function).parameters)
    data_name = next((name for name in _DATA_ARGUMENTS if name in parameter_names), "")
    # The functions of online EM, which take a batch, return a state that holds parameters.
    returns_result = function.__name__ in _RETURNS_RESULT or data_name == "batch"
    returns_schema = returns_result or function.__name__ in _RETURNS_PARAMETERS
    # `with_weak_prior` replaces the prior that the model's schema describes.
    ignored = "model" if function.__name__ == "with_weak_prior" else None
    schema_names = [n for n in _SCHEMA_ARGUMENTS if n in parameter_names and n != ignored]
    extra_names = [name for name in _EXTRA_ARGUMENTS if name in parameter_names]

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> T:
        arguments = dict(zip(parameter_names, args, strict=False))
        positional_names = list(arguments)
        if len(positional_names) < len(args) or not kwargs.keys().isdisjoint(arguments):
            return function(*args, **kwargs)  # Raises Python's own TypeError.
        arguments |= kwargs
        if isinstance(arguments.get("models"), Iterator):
            arguments["models"] = list(arguments["models"])
        schema = _collect_schema(arguments, schema_names)
        model = arguments.get("model")
        raw_data = data = arguments.get(data_name)
        if data_name in arguments:
            arguments[data_name] = data = _match_argument(model, raw_data, schema)
        for name in extra_names:
            if (value := arguments.get(name)) is not None:
                _check_array_order(value, name, raw_data, schema)
                arguments[name] = _match_extra(value, name, _get_headers(data) | schema)

        try:
            result = function(
                *(arguments[name] for name in positional_names),
                **{name: arguments[name] for name in kwargs},
            )
        except StreamError as error:
            set_schema(error.params, _build_schema(model, data, schema))
            raise
        if not returns_schema:
            return result
        schema = _build_schema(model, data, schema)
        return (set_result_schema if returns_result else set_schema)(result, schema)

    return wrapper


def _collect_schema(arguments: dict[str, Any], names: list[str]) -> Schema:
    """Return the schema of the parameters and models in `arguments`; raise if they disagree."""
    sources = {name: arguments[name] for name in names if name in arguments}
    models = arguments.get("models")
    if isinstance(models, Mapping | list | tuple):
        pairs = models.items() if isinstance(models, Mapping) else enumerate(models)
        sources |= {f"models[{key!r}]": model for key, model in pairs}
    schema: Schema = {}
    owners: dict[str, str] = {}
    for name, source in sources.items():
        for field, header in get_schema(source).items():
            owner = owners.setdefault(field, name)
            if schema.setdefault(field, header) != header:
                raise ValueError(
                    f"{owner} and {name} come from different columns of {field}: "
                    f"{format_values(schema[field])} and {format_values(header)}. Derive both "
                    "from frames with the same columns and categories, in the same order."
                )
    return schema


def _match_argument(model: Any, value: Any, schema: Schema) -> Any:
    """Return the data of a call, matched to `schema`. A stream is matched as it is read."""
    if isinstance(value, np.ndarray | jax.Array | Iterator):
        return value
    takes_sequences = isinstance(model, Model) and model.traits.takes_sequences
    if (stream := as_stream(value, takes_sequences)) is not None:
        return stream.with_schema(schema)
    return match_data(value, schema)


def _check_array_order(value: Any, name: str, data: Any, schema: Schema) -> None:
    """Raise if an array of new covariates or trials could be in either of two column orders."""
    field = {"covariates": "covariates", "trials": "x"}.get(name, "")
    if not isinstance(data, Data) or field not in data.headers or field not in schema:
        return
    names = get_names(schema[field])
    if len(names) == 1 or get_names(data.headers[field]) == names:
        return
    if _get_first_frame(value) is None and join_sequences(value, name).shape[-1:] == (len(names),):
        raise ValueError(
            f"{name} is an array, but the columns of the data's {field} are not in the fitted "
            f"order, {format_values(names)}, so its own order is ambiguous; give it as a frame."
        )


def _get_first_frame(value: Any) -> Any:
    """Return `value` or its first element if that is a frame, and otherwise None."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return first if dataframes.is_frame(first) else None


def _match_extra(value: Any, name: str, schema: Schema) -> Any:
    """Return `held_out`, or the `covariates` or `trials` of new rows, matched to `schema`."""
    if name == "held_out":
        return match_data(value, schema)
    if name == "covariates":
        return read_field(value, name, schema[name])[0] if name in schema else value
    frame = _get_first_frame(value)
    names = get_names(schema.get("x", ()))
    if frame is not None and not set(names).isdisjoint(dataframes.get_names(frame)):
        return read_field(value, name, tuple(map(Column, names)))[0]
    return value


def _get_headers(data: Any) -> Schema:
    if isinstance(data, Data | Stream):
        return data.headers
    header = read_header(data, "x")
    return {"x": header} if header else {}


def _build_schema(model: Model | None, data: Any, schema: Schema) -> Schema:
    """Return `schema`, with the headers of the data for the fields that it lacks."""
    headers = {name: header for name, header in _get_headers(data).items() if name not in schema}
    if model is not None and "x" in headers:
        headers["x"] = encode_header(model, headers["x"])
    return schema | {name: _drop_numbers(header) for name, header in headers.items()}


def _drop_numbers(header: Header) -> Header:
    """Remove the numeric categories that the model took as values, so they never become codes."""
    return tuple(Column(column.name, column.categories) for column in header)
