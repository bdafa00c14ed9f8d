"""Traceable counterparts of the checks on data that make an eager fit raise."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.model import Model
from jaxem.data.arrays import MAX_WEIGHT, get_value_limits
from jaxem.data.container import Data
from jaxem.data.subsamples import subsample

SAMPLE_SIZE = 128


def is_refused(model: Model, data: Data) -> Array:
    """Return whether an eager fit of `model` would refuse `data` that pass its constraints."""
    return _is_out_of_range(data) | fails_check_data(model, data)


def _is_out_of_range(data: Data) -> Array:
    """Apply the limits of `arrays.check_values` and `arrays.check_weights`."""
    max_value, min_range = get_value_limits(data.x.dtype)
    failures = [data.reduce_any(jnp.abs(data.x) >= max_value).any()]
    if data.covariates is not None:
        failures.append(data.reduce_any(~(jnp.abs(data.covariates) < max_value)).any())
    if data.weights is not None:
        largest_weight = data.weights.max()
        failures.append(~((largest_weight > 1 / MAX_WEIGHT) & (largest_weight < MAX_WEIGHT)))
    values = sample_columns(data)
    ranges = jnp.nanmax(values, axis=0) - jnp.nanmin(values, axis=0)
    return jnp.stack([*failures, jnp.any((ranges > 0) & (ranges < min_range))]).any()


def sample_columns(data: Data) -> Array:
    """Return a few rows of `x` with their covariates appended, and NaN in rows not in use."""
    sample = subsample(data, SAMPLE_SIZE)
    values = jnp.hstack(sample.list_numeric_columns())
    return jnp.where(sample.weights[:, None] > 0, values, jnp.nan)


def fails_check_data(owner: Any, data: Data) -> Array | bool:
    """Return whether `check_data` of a model or a family would raise."""
    if type(owner).check_data.__module__.startswith("jaxem."):
        return fails_builtin_check(owner, data)
    # A user's check may need concrete values, which only the host has.
    flag = jax.ShapeDtypeStruct((), np.bool_)
    return jax.pure_callback(raises_on_host, flag, owner, data, vmap_method="sequential")


def raises_on_host(owner: Any, data: Data) -> np.bool_:
    """Return whether `owner.check_data` raises on concrete data."""
    try:
        owner.check_data(data)
    except TypeError, ValueError:
        return np.True_
    return np.False_


@functools.singledispatch
def fails_builtin_check(owner: Any, data: Data) -> Array | bool:
    """Return `fails_check_data` for the classes that `jaxem.models.data_checks` registers."""
    return False
