"""Returning imputed values in the type and layout of the input data."""

from typing import Any

import jax
import numpy as np

from jaxem.data import dataframes
from jaxem.data.arrays import select_namespace
from jaxem.data.container import Data
from jaxem.data.schema import Header, find_columns, get_names
from jaxem.utils.control import is_traced


def fill_missing(data: Data, values: Any, observed_value: float | None = None) -> Any:
    """Return x in its input type and layout, with `values` in its missing entries.

    Args:
        data: The data, before a model has preprocessed them.
        values: An array with the entries of x, or a list with one for each sequence.
        observed_value: The value of every observed entry. If None they keep their own values, at
            full precision whatever the dtype of the computation.
    """
    x = data.source
    header = data.headers.get("x")
    if not isinstance(values, list):
        return _fill_part(x, data.template, header, values, observed_value)
    lengths = [len(part) for part in values]
    rows = x.reshape(-1, *x.shape[2:]) if len(set(lengths)) == 1 else x
    starts = np.cumsum([0, *lengths])
    templates = data.template or [None] * len(values)
    return [
        _fill_part(rows[start : start + len(part)], template, header, part, observed_value)
        for start, template, part in zip(starts[:-1], templates, values, strict=True)
    ]


def _fill_part(
    x: Any, template: Any, header: Header | None, values: Any, observed_value: float | None
) -> Any:
    """Implement `fill_missing` for one array, frame or series."""
    is_jax = isinstance(x, jax.Array) or isinstance(template, jax.Array) or is_traced(values)
    xp = select_namespace((x, values)) if is_jax else np
    is_missing = xp.isnan(x)
    observed = x if observed_value is None else observed_value
    filled = xp.where(is_missing, xp.asarray(values).reshape(x.shape), observed)
    if is_jax:
        return jax.device_put(filled)
    if (columns := dataframes.get_columns(template)) is None:
        return filled

    names = dataframes.get_names(template)
    indices = find_columns(names, get_names(header), "x") if header else [0]
    filled = filled.reshape(len(x), -1)
    has_missing = is_missing.reshape(len(x), -1).any(axis=0)
    replacements: dict[int, Any] = {}
    for j in np.flatnonzero(has_missing | (observed_value is not None)):
        index = indices[j]
        if header and header[j].categories and observed_value is None:
            categories = header[j].categories
            replacements[index] = dataframes.decode_categories(
                columns[index], filled[:, j], categories
            )
        else:
            replacements[index] = np.ascontiguousarray(filled[:, j])
    return dataframes.replace_columns(template, replacements, keep_others=observed_value is None)
