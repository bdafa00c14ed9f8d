"""A versioned file, without pickle, for a built-in model and its parameters.

The file is an `.npz` archive. Its entry ``manifest`` is JSON that describes both objects by the
public names of their classes and fields, and refers to the other entries for the arrays.
"""

import dataclasses
import datetime
import functools
import json
import os
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import jaxem
from jaxem.core.calls import check_model_type, validate_params
from jaxem.core.identification import get_unidentified_columns, set_unidentified_columns
from jaxem.core.model import Model
from jaxem.data.schema import Column, get_schema, set_schema
from jaxem.utils.struct import PyTree, Struct

_VERSION = 1

_FUNCTION_REMEDY = (
    "A file without pickle cannot hold your own code. Save the parameters with "
    "np.savez(path, *jax.tree.leaves(params)), and build the model again when you load them."
)


def save(path: str | os.PathLike[str], model: Model, params: PyTree) -> None:
    """Write a built-in model and its parameters, with their column names, to one file.

    The write is atomic: if it fails, a file that was at `path` is unchanged.

    Args:
        path: The file name, which is used as it is given.
        model: A model that holds no function or class of your own.
        params: Its parameters, such as ``result.params``.

    Raises:
        TypeError: The model holds your own code, or a column name or category is not a string,
            number, Boolean, date or tuple of those.
    """
    check_model_type(model)
    arrays: dict[str, Any] = {}
    manifest = {"version": _VERSION, "model": _encode(model, "model", arrays)}
    validate_params(model, params, None)
    manifest["params"] = _encode(params, "params", arrays)
    if (columns := get_unidentified_columns(params)) is not None:
        manifest["unidentified_columns"] = columns.tolist()
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)

    target = Path(path).resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> tuple[Model, PyTree]:
    """Return the model and the parameters that `save` wrote. No code in the file is run.

    Float64 parameters keep their digits: they are NumPy arrays unless `jax_enable_x64` is set.

    Raises:
        ValueError: The file is truncated or damaged, was not written by `save`, or has a newer
            format version.
    """
    manifest, arrays = _read_archive(path)
    if manifest["version"] > _VERSION:
        raise ValueError(
            f"{path} has format version {manifest['version']}, but jaxem reads up to version "
            f"{_VERSION}; upgrade jaxem."
        )
    model = _decode(manifest["model"], arrays)
    params = _decode(manifest["params"], arrays)
    set_unidentified_columns(params, np.array(manifest.get("unidentified_columns", []), bool))
    return model, params


def _read_archive(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Return the manifest and the arrays of a file, after checking its checksums."""
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            manifest = json.loads(arrays["manifest"].tobytes())
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, ValueError) as error:
            raise ValueError(
                f"{path} is truncated or damaged, or was not written by jaxem.save. For a pickle "
                "from version 0.1.0, use jaxem.migrate_pickle."
            ) from error
    return manifest, arrays


@functools.cache
def _get_public_classes() -> dict[str, type[Struct]]:
    """Return the classes that a file may name, by public names such as ``priors.Gamma``."""
    exports = {
        f"{module.__name__}.{name}".removeprefix("jaxem."): getattr(module, name)
        for module in (jaxem, jaxem.families, jaxem.priors)
        for name in module.__all__
    }
    return {
        name: value
        for name, value in exports.items()
        if isinstance(value, type) and issubclass(value, Struct)
    }


def _encode(value: Any, location: str, arrays: dict[str, Any]) -> Any:
    """Return JSON data for `value`, and add its arrays to `arrays`.

    Args:
        value: A model, parameters, or any part of them.
        location: Its dotted name, for error messages.
        arrays: The entries of the archive so far.
    """
    match value:
        case np.ndarray() | jax.Array():
            arrays[name := f"array_{len(arrays)}"] = np.asarray(value)
            return {"array": name, "is_jax": isinstance(value, jax.Array)}
        case np.generic():
            return _encode(value.item(), location, arrays)
        case None | bool() | int() | float() | str():
            return value
        case datetime.date():
            return {"datetime" if isinstance(value, datetime.datetime) else "date": str(value)}
        case tuple() | list():
            return [_encode(item, location, arrays) for item in value]
        case Mapping():
            return {"dict": {k: _encode(v, f"{location}.{k}", arrays) for k, v in value.items()}}
        case Struct():
            return _encode_struct(value, location, arrays)
    if callable(value):
        raise TypeError(f"{location} is a function. {_FUNCTION_REMEDY}")
    raise TypeError(
        f"{location} holds {value!r}, a {type(value).__name__}, which cannot be saved; convert "
        "such column names and categories to strings before the fit."
    )


def _encode_struct(value: Struct, location: str, arrays: dict[str, Any]) -> dict[str, Any]:
    names = [name for name, cls in _get_public_classes().items() if cls is type(value)]
    if not names:
        raise TypeError(
            f"{location} is a {type(value).__name__}, which is not a built-in class. "
            f"{_FUNCTION_REMEDY}"
        )
    # Unset fields are left out, so that the file does not depend on the internal ones.
    fields = {
        field.name: _encode(content, f"{location}.{field.name}", arrays)
        for field in dataclasses.fields(value)  # type: ignore[arg-type]
        if (content := getattr(value, field.name)) is not None or field.default is not None
    }
    schema = {
        field: _encode(header, f"the header of {field}", arrays)
        for field, header in get_schema(value).items()
    }
    return {"class": names[0], "fields": fields, "schema": schema}


def _decode(node: Any, arrays: dict[str, NDArray[Any]]) -> Any:
    """Invert `_encode`. Constructors validate the fields, and lists become tuples."""
    match node:
        case list():
            return tuple(_decode(item, arrays) for item in node)
        case {"array": name, "is_jax": is_jax}:
            array = arrays[name]
            keeps_dtype = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
            return jnp.asarray(array) if is_jax and keeps_dtype else array
        case {"date": text}:
            return datetime.date.fromisoformat(text)
        case {"datetime": text}:
            return datetime.datetime.fromisoformat(text)
        case {"dict": items}:
            return {key: _decode(item, arrays) for key, item in items.items()}
        case {"class": name, "fields": fields, "schema": headers}:
            if (cls := _get_public_classes().get(name)) is None:
                raise ValueError(f"The file holds a {name}, which this jaxem lacks; upgrade jaxem.")
            schema = {
                field: tuple(Column(*column) for column in _decode(header, arrays))
                for field, header in headers.items()
            }
            return set_schema(cls(**{k: _decode(v, arrays) for k, v in fields.items()}), schema)
    return node
