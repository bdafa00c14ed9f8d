"""Totals over the rows, computed precisely enough to compare models."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxem.core.compilation import compiled
from jaxem.core.model import Model
from jaxem.data.container import Data
from jaxem.fitting.loop import get_batch_width
from jaxem.utils.control import batched_map
from jaxem.utils.struct import PyTree

Total = Callable[[Model, PyTree, Data], Array]

# In nats. The rounding of a normalising constant is repeated in every row, so it adds up.
_MAX_ROUNDING = 0.01


def needs_float64(model: Model, data: Data) -> bool:
    """Return whether rounding in float32 could change the order of two log-likelihoods."""
    value_count = float(data.total_weight) * data.x.shape[1]
    rounding = float(np.finfo(np.float32).eps) * value_count
    return data.x.dtype == np.float32 and model.figure == "likelihood" and rounding > _MAX_ROUNDING


def compute_totals(function: Total, model: Model, params: PyTree, data: Data) -> NDArray[Any]:
    """Return `function(model, p, data)` for each p in the stacked `params`, as float64."""
    if not needs_float64(model, data):
        return np.asarray(_map_params(function, model, params, data), float)
    with jax.enable_x64(True):
        return np.asarray(_map_params_in_float64(function, model, params, data))


@compiled(static_argnums=0)
def _map_params(function: Total, model: Model, params: PyTree, data: Data) -> Array:
    return batched_map(lambda point: function(model, point, data), params, get_batch_width(data))


@compiled(static_argnums=0)
def _map_params_in_float64(function: Total, model: Model, params: PyTree, data: Data) -> Array:
    params, data = jax.tree.map(_widen_leaf, (params, data))

    def evaluate(point: PyTree) -> Array:
        if model.has_coordinates:
            # A zero step renormalises probabilities, whose sum has an error of 1e-7 in each row.
            step = jax.tree.map(jnp.zeros_like, model.geometry.get_step_shapes(point))
            point = model.geometry.from_local_coordinates(point, step)
        return function(model, point, data)

    return batched_map(evaluate, params, get_batch_width(data))


def _widen_leaf(leaf: Array) -> Array:
    return leaf.astype(np.float64) if leaf.dtype == np.float32 else leaf
