"""The cache of compiled programs, and compilation in another thread."""

import collections
import gc

import chex
import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend
from support import record_compilations

from jaxem.core import programs
from jaxem.core.compilation import compiled


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch):
    monkeypatch.setattr(programs, "_programs", collections.OrderedDict())


def build_function():
    return compiled()(lambda x: (x * x).sum())


def count_executables():
    gc.collect()
    return len(get_backend().live_executables())


def test_eviction_frees_the_least_recently_used_programs(monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAM_COUNT", 4)
    function, initial_count = build_function(), count_executables()
    for size in range(2, 14):
        assert [float(function(np.ones(n))) for n in (1, size)] == [1, size]
    assert count_executables() <= initial_count + 4
    with record_compilations() as recent:
        function(np.ones(1)), function(np.ones(13))
    with record_compilations() as evicted:
        function(np.ones(2))
    assert (len(recent), len(evicted)) == (0, 1)


def test_many_memory_mappings_halve_the_cache(monkeypatch):
    monkeypatch.setattr(programs, "_MIN_PROGRAM_COUNT", 4)
    monkeypatch.setattr(programs, "_MAPPING_CHECK_PERIOD", 1)
    function = build_function()
    for size in range(1, 10):
        function(np.ones(size))
    full_count = count_executables()
    monkeypatch.setattr(programs, "_count_mappings", lambda: 60_000)
    function(np.ones(10))
    assert count_executables() == full_count + 1 - 5


def test_precompiled_program_is_traced_and_compiled_once():
    chex.clear_trace_counter()
    function = compiled()(chex.assert_max_traces(lambda x: 2 * x, n=1))
    shape = jax.ShapeDtypeStruct((3,), np.float32)
    with record_compilations() as records:
        assert function.precompile(shape) == shape
        assert function(np.ones(3, np.float32)).tolist() == [2, 2, 2]
        assert function.precompile(shape) is None
    assert len(records) == 1
