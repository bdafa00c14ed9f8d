"""The first calls of a new process, which are nearly all tracing and compilation."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from timing import in_fresh_process, table

from suites.models import names

IRIS_PATH = Path(__file__).parents[2] / "data" / "iris.csv"
PROCESS_COUNT = 3


def load_iris():
    return np.loadtxt(IRIS_PATH, np.float32, delimiter=",", skiprows=1, usecols=range(4))


def time_call(function, *args, **kwargs):
    """Return the seconds of one call, and its result."""
    import jax

    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **kwargs))
    return time.perf_counter() - start, result


def time_baseline():
    import jax
    from peers.textbook_em import fit_restarts

    return time_call(fit_restarts, load_iris(), jax.random.key(0))[0]


def time_first_calls(name, cache_directory=None):
    """Return the seconds of the first `fit`, `verify` and `standard_errors` of a model."""
    import jax
    from support.model_cases import ARRAY_CASES

    import jaxem

    if cache_directory:
        jax.config.update("jax_compilation_cache_dir", cache_directory)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if name == "iris":
        model, x = jaxem.Mixture(jaxem.families.Gaussian(), 3), load_iris()
    else:
        model, x = ARRAY_CASES[name].model, ARRAY_CASES[name].x
    fit_seconds, result = time_call(jaxem.fit, model, x, key=jax.random.key(0))
    seconds = [fit_seconds, time_call(jaxem.verify, model, result.params, x)[0]]
    if "standard errors" in model.traits.unsupported_features:
        return [*seconds, np.nan]
    return [*seconds, time_call(jaxem.standard_errors, model, result.params, x)[0]]


def time_batched_compilation(method_name):
    """Return the seconds to compile `jit(vmap(fit))` for 50 data sets with 8 starts each."""
    import jax
    import optax

    import jaxem

    model = jaxem.Mixture(jaxem.families.Gaussian(), 3)
    arguments = [optax.adam(0.05)] if method_name == "Gradient" else []
    options = {"n_restarts": 8, "method": getattr(jaxem, method_name)(*arguments)}
    fit_all = jax.jit(jax.vmap(lambda x, key: jaxem.fit(model, x, key=key, **options)))
    inputs = np.stack([load_iris()] * 50), jax.random.split(jax.random.key(0), 50)
    return time_call(lambda: fit_all.lower(*inputs).compile())[0]


def measure_beside_baseline(function, *args):
    """Return the median seconds of `function`, and their median ratio to the baseline's."""
    seconds, ratios = [], []
    for _ in range(PROCESS_COUNT):
        baseline = in_fresh_process(time_baseline, dtype="float32")
        seconds.append(np.atleast_1d(in_fresh_process(function, *args, dtype="float32")))
        ratios.append(seconds[-1] / baseline)
    pairs = zip(np.median(seconds, axis=0), np.median(ratios, axis=0), strict=True)
    return ["–" if np.isnan(value) else f"{value:.1f} ({ratio:.1f}×)" for value, ratio in pairs]


def report(rows=None):
    """Seconds in float32, and their ratio to those of the baseline."""
    all_names = ["iris", *in_fresh_process(names, dtype="float32")]

    def measure_models():
        for name in [all_names[index] for index in rows] if rows else all_names:
            yield name, *measure_beside_baseline(time_first_calls, name)
        with TemporaryDirectory() as directory:
            in_fresh_process(time_first_calls, "iris", directory, dtype="float32")
            cells = measure_beside_baseline(time_first_calls, "iris", directory)
        yield "iris, from JAX's persistent cache", *cells

    table(["model", "`fit`", "`verify`", "`standard_errors`"], measure_models())
    method_rows = (
        (name, *measure_beside_baseline(time_batched_compilation, name))
        for name in ("EM", "Anderson", "Gradient")
    )
    table(["method", "`jit(vmap(fit))`"], method_rows)
