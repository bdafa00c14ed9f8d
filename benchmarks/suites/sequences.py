"""Hidden Markov and state-space models beside hmmlearn and dynamax, in milliseconds."""

import resource
from functools import partial

import numpy as np
from peers import sequences as libraries
from timing import best_time, in_fresh_process, table

# Sequences, steps, columns, states and restarts; and whether the chain goes left to right.
CHAINS = [
    (1, 100_000, 2, 4, 1),
    (200, 500, 4, 8, 1),
    (1, 20_000, 4, 32, 1),
    (1, 300, 2, 3, 32),
    (10_000, 10, 3, 5, 1),
    (3, 15_000, 20, 12, 1),
    (500, 100, 6, 6, 1, True),
]
SYSTEMS = [
    (1, 10_000, 8, 4, 1),
    (200, 50, 8, 4, 1),
    (1, 3000, 40, 16, 1),
    (1, 200, 1, 1, 1),
    (10_000, 12, 5, 3, 1),
]
BAUM_WELCH = {
    "jaxem": libraries.our_baum_welch,
    "hmmlearn, scaling": partial(libraries.hmmlearn_baum_welch, implementation="scaling"),
    "hmmlearn, default": partial(libraries.hmmlearn_baum_welch, implementation="log"),
    "dynamax": libraries.dynamax_baum_welch,
}
KALMAN = {"jaxem": libraries.our_kalman, "dynamax": libraries.dynamax_kalman}


def chains(n, steps, d, k, restarts, ordered=False):
    """Sticky chains of overlapping states, and starts near the truth."""
    rng = np.random.default_rng(0)
    means, size = 2 * rng.standard_normal((k, d)), (n, steps)
    path = np.cumsum((rng.random(size) > 0.9) * rng.integers(1, k, size), axis=1) % k
    shared = np.full(k, 1 / k), 0.5 * np.eye(k) + 0.5 / k, np.ones((k, d))
    if ordered:
        path = np.minimum(np.cumsum(rng.random(size) < k / steps, axis=1), k - 1)
        moves = np.eye(k) + np.eye(k, k=1)
        shared = np.eye(k)[0], moves / moves.sum(axis=1, keepdims=True), shared[2]
    initial, transitions, variances = (np.stack([leaf] * restarts) for leaf in shared)
    starts = initial, transitions, means + 0.3 * rng.standard_normal((restarts, k, d)), variances
    return means[path] + rng.standard_normal((*size, d)), starts


def systems(n, steps, d, k, restarts):
    """A damped rotation seen through noise, and a start near the truth."""
    rng = np.random.default_rng(0)
    a, c = 0.95 * np.linalg.qr(rng.standard_normal((k, k)))[0], rng.standard_normal((d, k))
    z = rng.standard_normal((n, steps, k))
    for t in range(1, steps):
        z[:, t] += z[:, t - 1] @ a.T
    x = z @ c.T + rng.standard_normal((n, steps, d))
    return x, (0.8 * a, c + 0.3 * rng.standard_normal((d, k)))


def iteration(adapter, draw, shape, dtype="float64"):
    """The time of a whole call less that of a one-step call, over the steps between; its answer."""
    x, start = draw(*shape)
    run, steps = adapter(x.astype(dtype), start), 11 if x.size > 10_000 else 31
    seconds, answer = best_time(run, steps)
    return 1e3 * (seconds - best_time(run, 1)[0]) / (steps - 1), answer


def decoding(adapter, shape):
    x, starts = chains(*shape)
    calls = adapter(x, [leaf[0] for leaf in starts])
    return {name: best_time(call) for name, call in calls.items()}


def _name(n, steps, d, k, restarts, ordered=False):
    notes = f", {restarts} restarts" * (restarts > 1) + ", left to right" * ordered
    return f"{n} × {steps} × {d}, {k} states{notes}"


def _cell(ms, ours, gap, agreement):
    return f"{ms:.2f} ({ms / ours:.1f}×)" + f", differs by {gap:.0e}" * bool(gap > agreement)


def _fits(adapters, draw, shape):
    (ours, answer), *peers = (
        in_fresh_process(iteration, adapter, draw, shape, dtype="float64")
        for adapter in adapters.values()
    )
    single = in_fresh_process(iteration, adapters["jaxem"], draw, shape, "float32", dtype="float32")
    # dynamax has weak priors that cannot be switched off.
    cells = [_cell(ms, ours, np.median(np.abs(own - answer)), 0.01) for ms, own in peers]
    return _name(*shape), f"{ours:.2f}", *cells, f"{single[0]:.2f}"


def _decodes(shape):
    ours, theirs = (
        in_fresh_process(decoding, adapter, shape, dtype="float64")
        for adapter in (libraries.our_decoders, libraries.hmmlearn_decoders)
    )
    cells = []
    for (seconds, answer), (peer, own) in zip(ours.values(), theirs.values(), strict=True):
        gap = np.abs(answer.ravel() - np.ravel(own)).max()
        cells.append(f"{1e3 * seconds:.2f} against {_cell(1e3 * peer, 1e3 * seconds, gap, 1e-5)}")
    return _name(*shape), *cells


def _chosen(shapes, rows):
    return [shapes[row] for row in rows] if rows else shapes


def report_baum_welch(rows=None):
    header = ["problem", *BAUM_WELCH, "jaxem, float32"]
    table(header, (_fits(BAUM_WELCH, chains, shape) for shape in _chosen(CHAINS, rows)))


def report_decoding(rows=None):
    shapes = [(*shape[:4], 1, *shape[5:]) for shape in _chosen(CHAINS, rows)]
    table(["problem", "Viterbi", "smoothing", "likelihood"], map(_decodes, shapes))


def report_kalman(rows=None):
    header = ["problem", *KALMAN, "jaxem, float32"]
    table(header, (_fits(KALMAN, systems, shape) for shape in _chosen(SYSTEMS, rows)))


def growth(adapter, draw, shape):
    """Milliseconds for each iteration, and the peak memory of the process in MB."""
    return iteration(adapter, draw, shape)[0], resource.getrusage(
        resource.RUSAGE_SELF
    ).ru_maxrss / 1024


def report_length():
    def row(name, adapter, draw, d, k):
        shapes = [(1, steps, d, k, 1) for steps in (100_000, 500_000, 1_000_000)]
        measurements = [in_fresh_process(growth, adapter, draw, s, dtype="float64") for s in shapes]
        return f"{name}, {d} columns, {k} states", *(
            f"{ms:.1f} ms, {mb:.0f} MB" for ms, mb in measurements
        )

    cases = [
        ("HMM", libraries.our_baum_welch, chains, 2, 4),
        ("HMM", libraries.our_baum_welch, chains, 4, 32),
        ("State space", libraries.our_kalman, systems, 8, 4),
    ]
    table(["model", "100,000 steps", "500,000", "1,000,000"], (row(*case) for case in cases))
