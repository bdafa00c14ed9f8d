import gc
import os
from pathlib import Path

# The level of the tests marked `optimized`. Set XLA_FLAGS="" to run those with XLA's defaults.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
# The idle LAPACK threads of one pytest worker would slow the other worker tenfold.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The workers inherit this. XLA's compiler spends a sixth of its time in glibc's allocator. Each
# thread keeps its own cache, so a much higher count exhausts the memory within an hour.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=1000:glibc.malloc.mxfast=0")

import jax
import numpy as np
import pytest

from jaxem.core.compilation import Compiled
from jaxem.utils.hardware import get_hardware, use_hardware

# Tracing allocates many objects but few are garbage; at the default threshold, garbage collection
# takes a tenth of the run time.
gc.set_threshold(200_000)
# Tests that share a model and a shape share its compilation, across modules, workers and tiers.
jax.config.update(
    "jax_compilation_cache_dir",
    os.environ.get("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache")),
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

MAPPINGS = Path("/proc/self/maps")


@pytest.fixture(autouse=True)
def _release_programs():
    """Each compiled kernel holds memory mappings, of which Linux allows a process 65,530."""
    yield
    if MAPPINGS.exists() and MAPPINGS.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _set_precision(request):
    """Enable float64, unless the test's `dtype` argument is float32, JAX's default."""
    dtype = request.getfixturevalue("dtype") if "dtype" in request.fixturenames else np.float64
    jax.config.update("jax_enable_x64", dtype == np.float64)


@pytest.fixture(autouse=True)
def _set_optimization_level(request, monkeypatch):
    """Unoptimised code compiles in half the time, but runs too slowly for the longest searches."""
    is_optimized = request.node.get_closest_marker("optimized") is not None
    jax.config.update("jax_disable_most_optimizations", not is_optimized)
    if not is_optimized:
        monkeypatch.setattr("jaxem.fitting.search.plan._MAX_STALLED_ROUNDS", 3)


@pytest.fixture(
    params=[np.float32, pytest.param(np.float64, marks=pytest.mark.slow)],
    ids=["float32", "float64"],
)
def dtype(request):
    """Return the test's dtype: float32, the harder case, in `pytest`; also float64 in `.ci/run`."""
    return request.param


@pytest.fixture(params=[False, True], ids=["cpu", "accelerator"])
def hardware(request):
    """Run a test with the algorithms for a CPU and with those for an accelerator, on any device."""
    with use_hardware(get_hardware()._replace(is_accelerator=request.param)):
        yield


@pytest.fixture
def no_precompilation(monkeypatch):
    """Keep a fit that raises at its starts from compiling its loop in another thread."""
    monkeypatch.setattr(Compiled, "precompile", lambda *args, **kwargs: None)
