"""Each call on a fitted model, beside the peer's matching one, on shapes of every kind."""

import os
import warnings

import numpy as np
from peers.mixtures import PEER_NAMES
from problems import Problem
from timing import best_time, in_fresh_process, table

MIXTURES = [
    Problem(300_000, 1, 2),
    Problem(50_000, 1, 500, clusters="separated"),
    Problem(200_000, 7, 2),
    Problem(50_000, 24, 20, clusters="separated"),
    Problem(10_000, 10, 500, clusters="touching"),
    Problem(10_000, 300, 2),
    Problem(30_000, 300, 2, "diagonal"),
    Problem(10_000, 300, 500, "diagonal", "touching"),
    Problem(50_000, 40, 50, "spherical", "separated"),
    Problem(30_000, 50, 30, "tied", "touching"),
]
# Rows, columns and factors.
FACTORS = [(200_000, 12, 2), (20_000, 300, 20), (500, 3000, 5)]
# Sequences, steps, columns and states.
CHAINS = [(1, 300_000, 1, 2), (10_000, 8, 2, 3), (1, 10_000, 300, 4), (1, 1000, 2, 500)]


def mixture_arrays(problem, dtype):
    x, (weights,), (means,), (covariances,) = problem.draw(dtype)
    if problem.covariance == "spherical":
        covariances = covariances[:, 0]
    return x, weights, means, covariances


def factor_arrays(shape, dtype):
    (n, d, q), rng = shape, np.random.default_rng(0)
    loadings, noise = rng.standard_normal((d, q)), rng.uniform(0.5, 2, d)
    x = rng.standard_normal((n, q)) @ loadings.T + noise**0.5 * rng.standard_normal((n, d))
    return tuple(a.astype(dtype) for a in (x, np.zeros(d), loadings, noise))


def chain_arrays(shape, dtype):
    count, steps, d, k = shape
    x, initial, *emissions = mixture_arrays(Problem(count * steps, d, k, "diagonal"), dtype)
    return x, [steps] * count, initial, 0.5 * np.eye(k, dtype=dtype) + 0.5 / k, *emissions


def steps_to_draw(x):
    """A tenth, since hmmlearn is slow at it; but enough to compare the spreads."""
    return len(x) // 10 if len(x) > 1000 else len(x)


def our_calls(kind, problem, dtype):
    import jax

    import jaxem
    from jaxem.families import Gaussian, GaussianParams

    if kind == "mixture":
        x, weights, *components = mixture_arrays(problem, dtype)
        model, data = jaxem.Mixture(Gaussian(problem.covariance), problem.k), lambda: x
        params = jaxem.MixtureParams(weights, GaussianParams(*components))
    elif kind == "factors":
        x, *leaves = factor_arrays(problem, dtype)
        model, data = jaxem.FactorAnalysis(problem[2]), lambda: x
        params = jaxem.FactorParams(*leaves)
    else:
        x, lengths, initial, transitions, *emissions = chain_arrays(problem, dtype)
        model = jaxem.HMM(Gaussian("diagonal"), len(initial))
        params = jaxem.HMMParams(initial, transitions, GaussianParams(*emissions))
        lengths = np.array(lengths)
        data = lambda: jaxem.Data(x, lengths=lengths)  # noqa: E731
    key, n = jax.random.key(0), steps_to_draw(x) if kind == "chain" else len(x)

    def posterior():
        q = jaxem.posterior(model, params, data())
        return getattr(q, "marginals", q)

    calls = {
        "predict": lambda: jaxem.predict(model, params, data()),
        "posterior": posterior,
        "score": lambda: jaxem.score_samples(model, params, data()),
        "sample": lambda: jaxem.sample(model, params, key, n)[0],
    }
    if kind == "chain":
        calls["score"] = lambda: jaxem.log_likelihood(model, params, data())
    return {name: calls[name] for name in (["predict", "score"] if kind == "factors" else calls)}


def peer_calls(kind, problem, dtype):
    from hmmlearn.hmm import GaussianHMM
    from sklearn.decomposition import FactorAnalysis
    from sklearn.mixture import GaussianMixture

    if kind == "factors":
        peer = FactorAnalysis(problem[2])
        x, peer.mean_, loadings, peer.noise_variance_ = factor_arrays(problem, dtype)
        peer.components_ = loadings.T
        return {"predict": lambda: peer.transform(x), "score": lambda: peer.score_samples(x)}
    if kind == "chain":
        peer = GaussianHMM(problem[3], implementation="scaling")
        x, lengths, initial, transitions, peer.means_, peer.covars_ = chain_arrays(problem, dtype)
        peer.startprob_, peer.transmat_, peer.n_features = initial, transitions, x.shape[1]
        return {
            "predict": lambda: peer.predict(x, lengths),
            "posterior": lambda: peer.predict_proba(x, lengths),
            "score": lambda: peer.score(x, lengths),
            "sample": lambda: peer.sample(steps_to_draw(x))[0],
        }
    structure = PEER_NAMES.get(problem.covariance, problem.covariance)
    peer = GaussianMixture(problem.k, covariance_type=structure)
    x, peer.weights_, peer.means_, covariances = mixture_arrays(problem, dtype)
    peer.covariances_ = covariances[0] if structure == "tied" else covariances
    dense = structure in ("full", "tied")
    peer.precisions_cholesky_ = (
        np.linalg.inv(np.linalg.cholesky(peer.covariances_)).mT.copy()
        if dense
        else covariances**-0.5
    )
    return {
        "predict": lambda: peer.predict(x),
        "posterior": lambda: peer.predict_proba(x),
        "score": lambda: peer.score_samples(x),
        "sample": lambda: peer.sample(len(x))[0],
    }


def measure(calls, kind, problem, dtype):
    """Each call's warm seconds, from NumPy arrays to NumPy arrays, and its answer in brief."""
    warnings.simplefilter("ignore")
    measurements = {}
    for name, function in calls(kind, problem, dtype).items():
        seconds, answer = best_time(lambda f=function: np.asarray(f()), min_seconds=0.4)
        measurements[name] = (
            seconds,
            np.atleast_1d(answer.std() if name == "sample" else answer)[:500],
        )
    return measurements


def describe(kind, problem):
    forms = {"factors": "factors, {} × {}, q={}", "chain": "HMM, {} × {} × {}, K={}"}
    return str(problem) if kind == "mixture" else forms[kind].format(*problem)


def report(rows=None):
    """Milliseconds, each beside the peer's, and the geometric mean where that takes 10 or more."""
    kinds = {"mixture": MIXTURES, "factors": FACTORS, "chain": CHAINS}
    problems, ratios = [(kind, own) for kind, listed in kinds.items() for own in listed], []
    names = ["predict", "posterior", "score", "sample"]

    def cell(name, ours, theirs):
        if name not in ours:
            return "–"
        (a, measurements), (b, expected) = ours[name], theirs[name]
        close = (
            np.isclose(measurements, expected, 0.1 if name == "sample" else 1e-3, 1e-3).mean()
            > 0.98
        )
        ratios.extend([b / a] * (b >= 0.01))
        return f"{1e3 * a:.1f}, {1e3 * b:.0f} ({b / a:.1f}×)" + " DIFFERS" * (not close)

    def row(case, dtype):
        both = [in_fresh_process(measure, c, *case, dtype, dtype=dtype) for c in SIDES]
        return describe(*case), dtype, *(cell(name, *both) for name in names)

    chosen = [problems[i] for i in rows or range(len(problems))]
    dtypes = os.environ.get("DTYPES", "float64 float32").split()
    table(["problem", "dtype", *names], (row(case, d) for case in chosen for d in dtypes))
    print(f"Geometric mean of {len(ratios)} ratios: {np.exp(np.mean(np.log(ratios))):.1f}\n")


SIDES = our_calls, peer_calls
