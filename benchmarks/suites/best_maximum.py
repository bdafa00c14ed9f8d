"""The time of a whole default fit, beside peers that reach its maximum and an earlier release."""

import os
import time
import warnings

import numpy as np
from problems import Problem
from slow_problems import load
from timing import in_fresh_process, table

from suites.search import fit_from_seed, simulate

PEER_TIMEOUT_SECONDS = 30
PEER_PROBLEMS = [
    "Old Faithful, K=3",
    "iris, K=3",
    "iris, K=4",
    Problem(20000, 4, 5, clusters="touching"),
    Problem(131072, 16, 16, clusters="separated"),
    Problem(250000, 2, 3),
    "HMM, 5000 × 2, K=3",
]
SLOW_PROBLEMS = [
    Problem(10**6, 4, 5),
    Problem(131072, 16, 16),
    Problem(250000, 2, 4),
    Problem(500000, 1, 3),
    Problem(300000, 8, 6, "diagonal"),
    Problem(400000, 3, 4, "spherical"),
]
EASY_PROBLEMS = [
    "iris, K=3",
    Problem(131072, 16, 16, clusters="separated"),
    Problem(10**6, 4, 5, clusters="separated"),
]


def build_problem(problem):
    """Return the model and the data of an entry of the lists above."""
    import jaxem

    if isinstance(problem, Problem):
        family = jaxem.families.Gaussian(problem.covariance)
        return jaxem.Mixture(family, problem.k), problem.draw("float64")[0]
    if problem.startswith("HMM"):
        return simulate("HMM", 5000, 2, np.array([0.6, 0.3, 0.1]), np.random.default_rng(0))[:2]
    x = load("iris", range(4)) if problem.startswith("iris") else load("faithful")
    return jaxem.Mixture(jaxem.families.Gaussian(), int(problem[-1])), x


def time_default_fit(problem):
    """Return the seconds of a first fit and of a warm one, and the log-likelihood of the latter."""
    model, x = build_problem(problem)
    seconds = []
    while len(seconds) < 2 or sum(seconds[1:]) < 0.5:
        start = time.perf_counter()
        log_likelihood = float(fit_from_seed(model, x, 0).log_likelihood)
        seconds.append(time.perf_counter() - start)
    return seconds[0], min(seconds[1:]), log_likelihood


def time_peer(problem, target):
    """Return the peer's seconds to reach `target`, or None if it has not within the timeout.

    It restarts until a run gets there. Each run stops as soon as it does, or at its own maximum,
    which no real setting could know.
    """
    from hmmlearn.hmm import GaussianHMM
    from sklearn.mixture import GaussianMixture

    warnings.simplefilter("ignore")
    model, x = build_problem(problem)
    start, seed = time.perf_counter(), 0
    while time.perf_counter() - start < PEER_TIMEOUT_SECONDS:
        if is_hmm := str(problem).startswith("HMM"):
            peer = GaussianHMM(
                3, "full", n_iter=5, tol=0, random_state=seed, implementation="scaling"
            )
        else:
            method = "k-means++" if seed % 2 else "kmeans"
            options = {"tol": 0, "max_iter": 5, "init_params": method, "warm_start": True}
            peer = GaussianMixture(model.n_components, random_state=seed, **options)
        value, gain, seed = -np.inf, np.inf, seed + 1
        while gain > 1e-4 and time.perf_counter() - start < PEER_TIMEOUT_SECONDS:
            peer.fit(x)
            peer.init_params = "" if is_hmm else peer.init_params
            new_value = peer.monitor_.history[-1] if is_hmm else len(x) * peer.lower_bound_
            value, gain = new_value, new_value - value
            # Far above the target, a component has collapsed.
            if target <= value < target + 1:
                return time.perf_counter() - start
    return None


def report_peers(rows=None):
    def measure_row(problem):
        first, warm, log_likelihood = in_fresh_process(time_default_fit, problem, dtype="float64")
        peer = in_fresh_process(time_peer, problem, log_likelihood - 0.01, dtype="float64")
        prefix, peer = ("", peer) if peer else ("> ", PEER_TIMEOUT_SECONDS)
        return (
            problem,
            f"{first:.0f}",
            f"{warm:.2f}",
            f"{prefix}{peer:.2f}",
            f"{prefix}{peer / warm:.1f}",
        )

    problems = [PEER_PROBLEMS[index] for index in rows or range(len(PEER_PROBLEMS))]
    table(["problem", "first fit, s", "warm, s", "peer, s", "× peer"], map(measure_row, problems))


def time_baseline_fit(problem):
    """Return `time_default_fit` for the checkout at the path in the variable `BASELINE_PATH`."""
    import sys

    sys.path.insert(0, os.environ["BASELINE_PATH"])
    return time_default_fit(problem)


def report_baseline(rows=None):
    def measure_row(problem):
        new, old = (
            in_fresh_process(function, problem, dtype="float32")
            for function in (time_default_fit, time_baseline_fit)
        )
        times = f"{new[0]:.0f} and {old[0]:.0f}", f"{new[1]:.2f} and {old[1]:.2f}"
        return problem, *times, f"{old[1] / new[1]:.1f}", f"{new[2] - old[2]:+.1f}"

    if "BASELINE_PATH" not in os.environ:
        print("Set BASELINE_PATH to a checkout of an earlier release to compare with it.\n")
        return
    problems = SLOW_PROBLEMS + EASY_PROBLEMS
    header = ["problem", "first fit, s", "warm, s", "× baseline", "nats higher"]
    table(header, (measure_row(problems[index]) for index in rows or range(len(problems))))
