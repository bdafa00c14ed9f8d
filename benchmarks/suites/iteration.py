"""Milliseconds per plain EM iteration, jaxem beside its peers."""

import os
import sys

import numpy as np
from peers.mixtures import LIBRARIES, UNSUPPORTED
from problems import PROBLEMS
from timing import best_time, in_fresh_process, table

# Largest difference from jaxem's fitted means, in component standard deviations, that counts as
# the same answer.
AGREEMENT = {"float64": 1e-4, "float32": 2e-2}

# Seconds to wait for a peer.
PEER_TIMEOUT = 60

# These need an older Python.
ON_TORCH = "torchgmm", "pomegranate"
PEER_PYTHON = os.environ.get("PEER_PYTHON") or sys.executable


def measure(library, problem, dtype):
    """Return the best time per iteration and of the whole call, in ms, and the fitted means.

    An iteration's time is that of the whole call less a one-step call, over the steps between.
    """
    x, *starts = problem.draw(dtype)
    # These two take minutes to loop over many restarts, so a few are timed and scaled up.
    count = min(problem.restarts, 4) if library in ON_TORCH else problem.restarts
    run = LIBRARIES[library](problem.covariance, x, *(leaf[:count] for leaf in starts))
    unit = 1e3 * problem.restarts / count
    seconds, means = best_time(run, problem.steps)
    return unit * (seconds - best_time(run, 1)[0]) / (problem.steps - 1), unit * seconds, means


def report(libraries, rows=None):
    """Print one line for each problem and dtype."""
    peers = [name for name in libraries if name != "jaxem"]
    header = ["problem", "dtype", "jaxem", *peers, "× scikit-learn", "× fastest peer"]
    header.append("the same, whole call")
    problems = [PROBLEMS[row] for row in rows] if rows else PROBLEMS
    table(header, (_row(p, dtype, peers) for p in problems for dtype in AGREEMENT))


def _row(problem, dtype, peers):
    ours, our_call, reference = in_fresh_process(measure, "jaxem", problem, dtype, dtype=dtype)
    cells, times, calls = [], {}, []
    for peer in peers:
        if problem.covariance == "tied" and peer != "scikit-learn":
            cells.append("–")
            continue
        if (peer, dtype) in UNSUPPORTED:
            cells.append("n/a")
            continue
        python = PEER_PYTHON if peer in ON_TORCH else sys.executable
        try:
            ms, call, means = in_fresh_process(
                measure, peer, problem, dtype, dtype=dtype, timeout=PEER_TIMEOUT, python=python
            )
        except RuntimeError:
            cells.append("failed")
            continue
        # The median over restarts: rounding can send a rare start to another maximum.
        gap = np.median(np.abs(means - reference[: len(means)]).max(axis=(1, 2)))
        cells.append(f"{ms:.2f}" if gap < AGREEMENT[dtype] else f"{ms:.1f} (differs by {gap:.0e})")
        times[peer] = ms
        calls.append(call * ours / our_call)
    ratios = [
        times.get("scikit-learn"),
        min(times.values(), default=None),
        min(calls, default=None),
    ]
    return [
        problem,
        dtype,
        f"{ours:.2f}",
        *cells,
        *(f"{r / ours:.1f}" if r else "" for r in ratios),
    ]
