"""`jit` for the library's entry points, with faster compilation and slower code on small data."""

import contextlib
import contextvars
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxem.core.programs import Program, get_program
from jaxem.data.container import Data
from jaxem.utils.control import is_eager
from jaxem.utils.hardware import get_hardware
from jaxem.utils.struct import PyTree

# On data with this many values, a fit runs for milliseconds and compiles for seconds.
_MAX_SMALL_SIZE = 4096

_ARRAY_TYPES = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct

_quick = contextvars.ContextVar("quick", default=False)


class RunTime(enum.Enum):
    """How long a program runs on small data. The value is the optimisation level that XLA uses.

    Level 0 compiles in half the time of level 1, and its code runs several times as long.
    """

    NEGLIGIBLE = 0
    SHORT = 1
    LONG = 3


class Compiled[**P, T]:
    """A jitted function that obeys `select_compile_options`, and whose programs are evicted."""

    def __init__(
        self, function: Callable[P, T], run_time: RunTime, options: dict[str, Any]
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._run_time, self._options = function, run_time, options

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        program = self._get_program(args, kwargs)
        program.wait_until_compiled()
        return program.jitted(*args, **kwargs)

    def precompile(self, *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Trace the function, and compile it in another thread while the caller traces on.

        Args:
            *args: The arguments of a later eager call. Arrays may be `jax.ShapeDtypeStruct`s.
            **kwargs: Its keyword arguments.

        Returns:
            The shapes of the results, or None if no compilation was started, as for known shapes.
        """
        program = self._get_program(args, kwargs)
        if program.trace_count or jax.config.jax_disable_jit:
            return None
        if any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves((args, kwargs))):
            return None  # The shapes of the results would not carry their device.
        lowered = program.jitted.lower(*args, **kwargs)
        program.start_compilation(lowered)
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type),
            lowered.out_info,
        )

    def _get_program(self, args: Any, kwargs: Any) -> Program:
        leaves, structure = jax.tree.flatten((args, kwargs))
        types = [(a.shape, a.dtype) if isinstance(a, _ARRAY_TYPES) else None for a in leaves]
        is_quick = _quick.get()
        return get_program(
            (self, is_quick, structure, *types), lambda: self._build_program(is_quick)
        )

    def _build_program(self, is_quick: bool) -> Program:
        @functools.wraps(self._function)
        def trace_function(*args: P.args, **kwargs: P.kwargs) -> T:
            with _set_quick_compilation(False):  # Only the outermost jit may have compiler options.
                return self._function(*args, **kwargs)

        level = {"xla_backend_optimization_level": self._run_time.value} if is_quick else None
        return Program(trace_function, compiler_options=level, **self._options)


def compiled[**P, T](
    *, run_time: RunTime = RunTime.SHORT, **options: Any
) -> Callable[[Callable[P, T]], Compiled[P, T]]:
    """Return a decorator like `jax.jit(**options)`, for a function of `run_time` on small data."""
    return lambda function: Compiled(function, run_time, options)


def select_compile_options(
    data: Data | None, others: PyTree
) -> contextlib.AbstractContextManager[None]:
    """Return a context that lowers XLA's optimisation level if `data` are small.

    The level is unchanged if `data` or the call's other arguments, `others`, are being traced.
    """
    # A `RunTime` would override the lower level of this JAX option.
    if data is None or jax.config.read("jax_disable_most_optimizations"):
        return _set_quick_compilation(False)
    return _set_quick_compilation(is_small(data) and is_eager((data, others)))


def is_small(data: Data) -> bool:
    """Return whether a fit to `data` would spend nearly all its time compiling."""
    return data.x.size <= _MAX_SMALL_SIZE and not get_hardware().is_accelerator


@contextlib.contextmanager
def _set_quick_compilation(quick: bool) -> Iterator[None]:
    token = _quick.set(quick)
    try:
        yield
    finally:
        _quick.reset(token)
