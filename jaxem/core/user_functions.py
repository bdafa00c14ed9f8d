"""The functions that a user passes to a model, a family or a method."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.tree_util import Partial

from jaxem.data.container import Data
from jaxem.utils.closures import hoist_tracers
from jaxem.utils.struct import Struct


def wrap_callable(function: Any, name: str) -> Partial:
    """Return `function`, the argument `name`, as a pytree of the tracers that it captures."""
    if isinstance(function, Partial):
        return function
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {function!r}.")
    rebuild, tracers = hoist_tracers(function)
    if not tracers:
        return Partial(function)

    def call(tracers: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        return rebuild(tracers)(*args, **kwargs)

    first = inspect.Parameter("_tracers", inspect.Parameter.POSITIONAL_ONLY)
    vars(call)["__signature__"] = inspect.Signature([first, *_get_parameters(function).values()])
    return Partial(call, tracers)


def wrap_callable_fields(owner: Struct, *names: str) -> None:
    """Apply `wrap_callable` in place to the fields `names` of `owner` that are not None."""
    for name in names:
        if (function := getattr(owner, name)) is not None:
            vars(owner)[name] = wrap_callable(function, name)


def _get_parameters(function: Callable[..., Any]) -> Any:
    # The user's annotations may name things that only a type checker imports.
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def takes_covariates(function: Callable[..., Any]) -> bool:
    """Return whether `function` has an argument named ``covariates``."""
    return "covariates" in _get_parameters(function)


def bind_covariates[T](function: Callable[..., T], data: Data) -> Callable[..., T]:
    """Return `function` with the covariates of `data` bound, if there are any and it takes them."""
    if data.covariates is not None and takes_covariates(function):
        function = partial(function, covariates=data.covariates)
    # A derivative rule may trace the function again, outside the public call.
    return jax.default_matmul_precision("highest")(function)
