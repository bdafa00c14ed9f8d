"""Selection of the dtype of an eager public call: float64 where float32 cannot resolve it.

A call that computes in float64 does so in a `jax.enable_x64` scope. It returns NumPy arrays,
because float64 JAX arrays are truncated to float32 outside that scope. Calls share no state: the
dtype depends only on the arguments' values, so parameters behave alike after saving and loading.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxem.core.calls import is_typed_key
from jaxem.core.model import Model
from jaxem.core.resolution import has_unresolved_data, has_unresolved_params
from jaxem.data import arrays
from jaxem.data.container import Data
from jaxem.data.host_rows import StreamView, sample_rows
from jaxem.data.stream import as_stream
from jaxem.utils.control import is_eager
from jaxem.utils.struct import PyTree, map_arrays

Arguments = dict[str, Any]

# The names under which public functions take data, parameters, and the outputs of earlier calls.
_DATA_NAMES = ("data", "batch", "held_out")
_PARAMS_NAMES = ("params", "like", "init")
_STATISTICS_NAMES = ("stats", "state")

# The arguments of the outermost public call in progress, which selects the dtype of nested calls.
_outermost_arguments = contextvars.ContextVar[Arguments | None]("arguments", default=None)


class Float64RequiredError(Exception):
    """Restarts the outermost public call in float64. See `can_switch_to_float64`."""


def select_precision[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function so that it computes in float64 where float32 is not enough."""
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if _outermost_arguments.get() is not None:
            return function(*args, **kwargs)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        token = _outermost_arguments.set(arguments)
        try:
            if not (_needs_float64(arguments) and can_switch_to_float64()):
                try:
                    return function(*args, **kwargs)
                except (Float64RequiredError, ValueError) as error:
                    if not (_is_precision_error(error) and can_switch_to_float64()):
                        raise
            return call_in_float64(function, arguments)
        finally:
            _outermost_arguments.reset(token)

    return call


def can_switch_to_float64() -> bool:
    """Return whether the outermost public call is eager, and can change its dtype on its own."""
    arguments = _outermost_arguments.get()
    # The processes of a mesh must make the same calls, and each sees only its own rows.
    if arguments is None or getattr(arguments.get("mesh"), "is_multi_process", False):
        return False
    return is_eager(list(arguments.values()))


def call_in_float64[T](function: Callable[..., T], arguments: Arguments) -> T:
    """Return `function(**arguments)` computed in float64, with JAX arrays converted to NumPy."""
    with jax.enable_x64(True):
        float64_data = {
            name: _widen_data(arguments.get("model"), value)
            for name, value in arguments.items()
            if value is not None and (name in _DATA_NAMES or isinstance(value, Data))
        }
        return _convert_to_numpy(function(**arguments | float64_data))


def _is_precision_error(error: Exception) -> bool:
    # A stream's reader wraps the error of a batch.
    is_wrapped = isinstance(error.__cause__, arrays.PrecisionError)
    return is_wrapped or isinstance(error, Float64RequiredError | arrays.PrecisionError)


def _needs_float64(arguments: Arguments) -> bool:
    """Return whether the values of the arguments show that float32 is not enough."""
    params = _find_argument(arguments, _PARAMS_NAMES)
    statistics = _find_argument(arguments, _STATISTICS_NAMES)
    data = _find_argument(arguments, _DATA_NAMES)
    has_float64_inputs = _is_numpy_float64((params, statistics))
    starts_fit = data is not None and not {"params", "state"} & arguments.keys()
    if not (has_float64_inputs or starts_fit):
        return False
    model = _find_model(arguments)
    takes_sequences = isinstance(model, Model) and model.traits.takes_sequences
    # Random starts can find a rare cluster, and take much longer than a large sample does.
    is_search = starts_fit and arguments.get("key") is not None
    rows = sample_rows(data, takes_sequences, size_factor=16 if is_search else 1)
    if jax.config.jax_enable_x64 and (rows is None or not rows.is_narrow):
        return False  # The call already computes in float64.
    if any(isinstance(a, np.ndarray) and a.dtype == float for a in jax.tree.leaves(statistics)):
        return True  # Only a call in float64 returns statistics as NumPy float64 arrays.
    if has_float64_inputs and has_unresolved_params(arguments.get("model"), params, rows):
        return True
    return rows is not None and has_unresolved_data(rows)


def _find_argument(arguments: Arguments, names: tuple[str, ...]) -> Any:
    return next((arguments[name] for name in names if name in arguments), None)


def _find_model(arguments: Arguments) -> Any:
    """Return the model of a call, or the first of its models."""
    models = _find_argument(arguments, ("model", "null", "models"))
    if isinstance(models, Mapping):
        models = list(models.values())
    return models[0] if isinstance(models, list | tuple) and models else models


def _is_numpy_float64(tree: PyTree) -> bool:
    """Return whether some leaf is a float64 on the host, and no leaf is a JAX array."""
    leaves = jax.tree.leaves(tree)
    if any(isinstance(leaf, jax.Array) for leaf in leaves):
        return False
    return any(isinstance(a, float) or getattr(a, "dtype", None) == np.float64 for a in leaves)


def _widen_data(model: Any, value: Any) -> Any:
    """Return a `data` argument from which the enclosing float64 scope makes float64 data."""
    if (
        isinstance(model, Model)
        and (stream := as_stream(value, model.traits.takes_sequences)) is not None
    ):
        return value if isinstance(value, np.memmap) and value.itemsize > 4 else _WideStream(stream)
    return _widen_batch(value)


def _widen_batch(value: Any) -> Any:
    rows = sample_rows(value, takes_sequences=True)
    if rows is None or not rows.is_narrow:
        return value.rebuild() if isinstance(value, Data) else value
    if isinstance(value, np.ndarray):
        return value.astype(np.float64)
    inputs = (value if isinstance(value, Data) else Data.from_shared_memory(value)).get_inputs()
    fields = inputs.fields | {"x": np.asarray(inputs.fields["x"], np.float64)}
    return Data.from_inputs(inputs._replace(fields=fields))


class _WideStream(StreamView):
    """A stream whose batches become float64 data, whatever their original dtype."""

    def __iter__(self) -> Iterator[Any]:
        return map(_widen_batch, self.stream)


def _convert_to_numpy(tree: Any) -> Any:
    return map_arrays(lambda array: array if is_typed_key(array) else np.asarray(array), tree)
