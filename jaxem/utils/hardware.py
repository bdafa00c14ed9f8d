"""The kind of device that a computation is traced for, which selects layouts and algorithms.

Every choice gives correct results on every device; only the speed differs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from jaxem.utils.struct import list_arrays


class Hardware(NamedTuple):
    """The properties of a device on which the library's choices depend.

    Attributes:
        is_accelerator: Whether the device is fastest with few, large kernels, unlike a CPU.
        batch_width: The number of vmapped computations that share an accelerator's memory.
    """

    is_accelerator: bool
    batch_width: int = 1


# Unlike a `ContextVar`, this is part of the cache key of every jitted function.
_selected = jax.make_user_context(default_value=None)


def get_hardware() -> Hardware:
    """Return the value that `use_hardware` has set, or else that of JAX's default device."""
    return _selected.value or _describe_device(jax.config.jax_default_device)


def use_hardware(hardware: Hardware) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which `get_hardware` returns `hardware`."""
    return contextlib.nullcontext() if hardware == get_hardware() else _selected(hardware)


def share_memory(width: int) -> contextlib.AbstractContextManager[Any]:
    """Return a context for tracing a `vmap` of `width` elements. On a CPU it changes nothing."""
    hardware = get_hardware()
    factor = width if hardware.is_accelerator else 1
    return use_hardware(hardware._replace(batch_width=factor * hardware.batch_width))


def is_on_accelerator(array: jax.Array) -> bool:
    """Return whether the concrete `array` is outside host memory."""
    return _describe_array(array).is_accelerator


def select_hardware[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` so that it is traced for the device to which its arguments commit it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        array = None if _selected.value else _find_committed_array((*args, *kwargs.values()))
        if array is None:
            return function(*args, **kwargs)
        with use_hardware(_describe_array(array)):
            return function(*args, **kwargs)

    return call


def _find_committed_array(arguments: Iterable[Any]) -> jax.Array | None:
    concrete = (a for a in list_arrays(arguments) if not isinstance(a, jax.core.Tracer))
    return next((array for array in concrete if array.committed), None)


def _describe_array(array: jax.Array) -> Hardware:
    return _describe_device(next(iter(array.devices())))


@functools.cache
def _describe_device(device: Any) -> Hardware:
    """Describe `device`: a device, the name of a platform, or None for the default platform."""
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return Hardware(device.platform != "cpu")
