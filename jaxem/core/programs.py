"""A bounded cache of compiled programs, and their compilation in other threads.

JAX keeps a jitted function's programs for as long as the function exists. So each combination of
shapes gets a separate jitted function, and evicting that function frees its programs.
"""

import collections
import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import jax

# A fit compiles about ten programs, which take about 3 MB each.
MAX_PROGRAM_COUNT = 512

# Each compiled kernel holds memory mappings, and XLA crashes at Linux's limit of 65,530. Above this
# count the cache is halved, unless it is too small to be the cause.
_MAX_MAPPING_COUNT = 45_000
_MIN_PROGRAM_COUNT = 32
_MAPPING_CHECK_PERIOD = 8  # In traces. Counting takes up to 50 ms.
_MAPPINGS = Path("/proc/self/maps")

_programs: collections.OrderedDict[Any, Program] = collections.OrderedDict()
_trace_indices = itertools.count()
_lock = threading.RLock()


class Program:
    """One jitted function, for one combination of shapes.

    Attributes:
        jitted: The result of `jax.jit`.
        trace_count: The number of traces, which is above 1 if static arguments have varied.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        reference = weakref.ref(self)  # A cycle would delay the release until a garbage collection.

        @functools.wraps(function)
        def trace_function(*args: Any, **kwargs: Any) -> Any:
            if program := reference():
                program.trace_count += 1
            _evict_programs()
            return function(*args, **kwargs)

        self.jitted = jax.jit(trace_function, **options)
        self.trace_count = 0
        self._compilation: Future[None] | None = None

    def start_compilation(self, lowered: jax.stages.Lowered) -> None:
        """Compile `lowered` in another thread. The call of `jitted` then finds its executable."""
        is_x64 = jax.config.jax_enable_x64

        def compile_program() -> None:
            with jax.enable_x64(is_x64):
                lowered.compile()

        executor = ThreadPoolExecutor(1)
        self._compilation = executor.submit(compile_program)
        executor.shutdown(wait=False)

    def wait_until_compiled(self) -> None:
        """Wait for `start_compilation`. If it failed, the call of `jitted` raises its error."""
        if compilation := self._compilation:
            wait([compilation])
            self._compilation = None


def get_program(key: Any, build_program: Callable[[], Program]) -> Program:
    """Return the program of `key`, from the cache or else from `build_program`."""
    with _lock:
        if (program := _programs.get(key)) is None:
            program = _programs[key] = build_program()
        _programs.move_to_end(key)
        return program


def _evict_programs() -> None:
    """Evict the least recently used programs until the cache is within its limits."""
    with _lock:
        count = sum(program.trace_count for program in _programs.values())
        is_due = next(_trace_indices) % _MAPPING_CHECK_PERIOD == 0 and count > _MIN_PROGRAM_COUNT
        is_near_limit = is_due and _count_mappings() > _MAX_MAPPING_COUNT
        max_count = count // 2 if is_near_limit else MAX_PROGRAM_COUNT
        while count > max_count and len(_programs) > 1:
            count -= _programs.popitem(last=False)[1].trace_count


def _count_mappings() -> int:
    return _MAPPINGS.read_bytes().count(b"\n") if _MAPPINGS.exists() else 0
