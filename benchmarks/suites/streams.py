"""Data beyond memory: exact EM over a file, and one pass of online EM. All in float32."""

import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from timing import best_time, in_fresh_process, table

# Gigabytes, columns, components and their covariance.
FILES = [(4, 16, 8, "full"), (1, 32, 4, "diagonal")]
STEPS = 10

# Columns, components, the spread of their means, the rows in a batch, and those for the start.
PASSES = [(8, 8, 2.0, 10_000, 10_000), (4, 5, 1.5, 2000, 2000), (4, 5, 1.5, 2000, 50_000)]


def draw(rng, n, d, k, spread=2.0):
    centres = np.random.default_rng(0).normal(0, spread, (k, d)).astype(np.float32)
    return centres[rng.integers(k, size=n)] + rng.standard_normal((n, d), np.float32)


def write(path, gigabytes, d, k):
    rng, rows = np.random.default_rng(1), 10**8 // (4 * d)
    with open(path, "wb") as file:
        for _ in range(10 * gigabytes):
            draw(rng, rows, d, k).tofile(file)


def watch_memory(peaks):
    """Record the megabytes that are not the page cache's. Needs Linux."""
    while True:
        line = Path("/proc/self/status").read_text().partition("RssAnon:")[2]
        peaks.append(int(line.split()[0]) * 1024 / 1e6)
        time.sleep(0.02)


def fit_file(path, d, k, covariance, streamed):
    """Seconds for `STEPS` iterations and for a default fit, its log-likelihood, and peak memory."""
    import jax

    import jaxem

    threading.Thread(target=watch_memory, args=(peaks := [],), daemon=True).start()
    x = np.memmap(path, np.float32, "r").reshape(-1, d)
    model, key = jaxem.Mixture(jaxem.families.Gaussian(covariance), k), jax.random.key(0)
    start = jaxem.init(model, np.array(x[:10_000]), key)
    data = x if streamed else jaxem.Data(np.array(x))

    def timed(**options):
        began = time.perf_counter()
        result = jax.block_until_ready(jaxem.fit(model, data, **options))
        return time.perf_counter() - began, float(result.log_likelihood)

    plain = min(timed(init=start, method=jaxem.EM(), tol=0, max_iter=STEPS) for _ in range(2))
    return plain[0], *min(timed(key=key) for _ in range(2)), max(peaks)


def report_files(rows=None):
    """Whole calls, on the file in the page cache and on a `Data` that is already on the device."""

    def row(gigabytes, d, k, covariance):
        with tempfile.TemporaryDirectory() as directory:
            write(path := Path(directory) / "x.bin", gigabytes, d, k)
            file, memory = (
                in_fresh_process(fit_file, path, d, k, covariance, streamed, dtype="float32")
                for streamed in (True, False)
            )
        times = (
            f"{file[i]:.2f} against {memory[i]:.2f} ({memory[i] / file[i]:.0%})" for i in (0, 1)
        )
        name = f"{gigabytes} GB, d={d}, K={k}, {covariance}"
        return name, *times, f"{file[3]:.0f}", f"{abs(file[2] / memory[2] - 1):.0e}"

    header = ["file", f"{STEPS} iterations, s", "the default fit, s", "peak MB", "ln p differs by"]
    table(header, (row(*FILES[i]) for i in rows or range(len(FILES))))


def one_pass(d, k, spread, size, first):
    import jax

    import jaxem

    x = draw(np.random.default_rng(1), 10**7, d, k, spread)
    model, key = jaxem.Mixture(jaxem.families.Gaussian(), k), jax.random.key(0)

    def run():
        start = jaxem.fit(model, x[:first], key=key).params
        state = jaxem.online.init(model, start, x[:size])
        for batch in x.reshape(-1, size, d):
            state = jaxem.online.update(model, state, batch)
        return state.params

    (seconds, params), whole = best_time(run), jaxem.fit(model, x, key=key)
    heights = [
        np.asarray(jaxem.score_samples(model, own, x)).mean(dtype=float)
        for own in (whole.params, params)
    ]
    return f"{seconds:.2f}", f"{heights[0] - heights[1]:.1e}"


def report_online(rows=None):
    """The pass starts from a fit to the first rows, which its time includes."""
    header = ["10,000,000 rows", "one pass, s", "nats a row below the batch fit"]
    table(
        header,
        (
            (
                "d={}, K={}, spread {}, batches of {}, start from {}".format(*problem),
                *in_fresh_process(one_pass, *problem, dtype="float32"),
            )
            for problem in ([PASSES[i] for i in rows] if rows else PASSES)
        ),
    )
