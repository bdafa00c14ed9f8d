"""How memory and time grow with the rows."""

import resource

import numpy as np
from timing import best_time, in_fresh_process, table

DTYPES = ("float64", "float32")


def large_fit(n, dtype):
    """Seconds for three iterations, and peak MB beyond the imports and two copies of the data."""
    import jax

    import jaxem

    key, model = jax.random.key(0), jaxem.Mixture(jaxem.families.Gaussian(), 64)
    before = _peak_megabytes()
    rng = np.random.default_rng(0)
    x, centres = rng.standard_normal((n, 16), dtype), 3 * rng.standard_normal((64, 16))
    for k, centre in enumerate(centres):
        x[k::64] += centre

    def fit():
        options = {"n_restarts": 1, "method": jaxem.EM(), "tol": 0, "max_iter": 3}
        return jax.block_until_ready(jaxem.fit(model, x, key=key, **options))

    return best_time(fit)[0], _peak_megabytes() - before - 2 * x.nbytes / 1e6


def _peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # KiB on Linux.


def report_scale():
    """Print time and memory at 500,000 and 5,000,000 rows."""

    def row(dtype):
        sizes = (500_000, 5_000_000)
        (small, _), (large, extra) = (
            in_fresh_process(large_fit, n, dtype, dtype=dtype) for n in sizes
        )
        return [dtype, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}", f"{extra:.0f}"]

    header = ["d=16, K=64", "500,000 rows, s", "5,000,000 rows, s", "ratio", "extra MB"]
    table(header, map(row, DTYPES))
