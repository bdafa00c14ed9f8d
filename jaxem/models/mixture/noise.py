"""A noise component of constant density, which absorbs outliers (Banfield and Raftery 1993)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.arrays import as_numbers
from jaxem.data.container import Data
from jaxem.utils.control import is_traced

# The weight of the noise in a start.
INITIAL_NOISE_WEIGHT = 0.05

# The ratio of two columns' standard deviations up to which one density can serve for both.
_MAX_SCALE_RATIO = 5


def validate_noise_density(value: Any) -> Any:
    """Return the argument `noise_density` as an array, or raise unless it is positive."""
    density = as_numbers(value, "noise_density")
    is_valid = is_traced(density) or np.all((density > 0) & (density < np.inf))
    if density.ndim > 1 or not is_valid:
        raise ValueError(
            f"noise_density is {value!r}; give a positive number, or one for each column."
        )
    return density


def split_noise_density(density: Array, column_count: int) -> Array:
    """Return the log-density of the noise in each column. A scalar is that of a cube."""
    if density.ndim and len(density) != column_count:
        raise ValueError(
            f"noise_density has {len(density)} entries but x has {column_count} columns."
        )
    return (
        jnp.log(density)
        if density.ndim
        else jnp.full(column_count, jnp.log(density) / column_count)
    )


def compute_noise_log_density(density: Array, chunk: Data) -> Array:
    """Return the log-density of the noise for the observed values of each row of `chunk`."""
    terms = split_noise_density(density, chunk.x.shape[1]).astype(chunk.x.dtype)
    if chunk.missingness is None:
        return jnp.full(chunk.n_rows, terms.sum())
    return jnp.sum(jnp.where(jnp.isnan(chunk.x), 0, terms[None]), axis=1)


def check_noise_data(density: Array, data: Data) -> None:
    """Raise if `data` have incomplete rows whose density as noise is undefined."""
    if density.ndim or data.missingness is None:
        return
    x = np.asarray(data.x)[np.asarray(data.row_weights) > 0]
    is_missing = np.isnan(x)
    if is_missing.all(axis=0).any() or np.all(is_missing == is_missing[:, :1]):
        return
    scales = np.nanstd(x, axis=0)
    if scales.max() > _MAX_SCALE_RATIO * scales.min():
        raise ValueError(
            "x has missing values and columns of different scales, so noise_density needs an "
            "entry for each column, such as 1 over its range."
        )
