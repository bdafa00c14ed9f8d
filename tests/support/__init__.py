"""Data, and NumPy and SciPy references that share no code with jaxem."""

import contextlib
import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxem
from jaxem.families import Gaussian, GaussianParams

ROOT = Path(__file__).parents[2]
STRUCTURES = ["full", "tied", "diagonal", "spherical"]
MCLUST = json.loads((ROOT / "data/mclust.json").read_text())


def load(name, columns=None):
    return np.loadtxt(ROOT / f"data/{name}.csv", delimiter=",", skiprows=1, usecols=columns)


FAITHFUL, IRIS = load("faithful"), load("iris", range(4))


def load_undistributed(name):
    path = ROOT.parent / f"shared/reference/data/{name}.csv"
    if not path.exists():
        pytest.skip(f"{name}.csv is not distributed with the project")
    return np.genfromtxt(path, delimiter=",", names=True)


def load_crabs():
    table = load_undistributed("crabs")
    return table["midpoint"], table["count"]


def key(seed=0):
    return jax.random.key(seed)


def alternate_dtypes(cases, argument="name"):
    """Parametrise `argument` and `dtype`, alternating the dtypes to limit compilations."""
    pairs = zip(cases, itertools.cycle([np.float32, np.float64]), strict=False)
    return pytest.mark.parametrize((argument, "dtype"), list(pairs))


# The accelerator's algorithms are tested in float64 in `algorithms/test_parallel_scan.py`.
hardware_and_dtypes = pytest.mark.parametrize(
    ("hardware", "dtype"),
    [
        pytest.param(False, np.float32, id="cpu-float32"),
        pytest.param(True, np.float32, id="accelerator-float32"),
        pytest.param(False, np.float64, id="cpu-float64", marks=pytest.mark.slow),
    ],
    indirect=["hardware"],
)


def mixture(k, covariance="full", **options):
    return jaxem.Mixture(Gaussian(covariance), k, **options)


# Selections among these on float32 data shaped like `FAITHFUL` share one compilation.
SMALL_GRID = [mixture(k) for k in range(1, 6)]


def make_two_groups(seed=0, n=600):
    """Return two unit-variance groups in 2-d, 6 apart on each axis, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=n)
    return 6.0 * labels[:, None] + rng.standard_normal((n, 2)), labels


def make_mixture_params(means, variance=1.0, covariance="full"):
    means = np.asarray(means, float)
    k, d = means.shape
    unit = {"diagonal": np.ones(d), "spherical": np.ones(())}.get(covariance, np.eye(d))
    covariances = np.broadcast_to(variance * unit, (k, *unit.shape))
    return jaxem.MixtureParams(np.full(k, 1 / k), GaussianParams(means, covariances))


def get_storage(structure):
    """Return the unconstrained structure whose covariances have the shape of `structure`'s."""
    return {"II": "spherical", "EI": "diagonal", "VI": "diagonal"}.get(structure[1:], structure)


def init_from_partition(model, data, labels):
    """Return the parameters of an M-step of a Gaussian mixture on the hard partition `labels`."""
    q = np.eye(model.n_components)[np.asarray(labels, int)]
    x = np.reshape(data.x if isinstance(data, jaxem.Data) else data, (len(q), -1))
    means = q.T @ x / q.sum(axis=0)[:, None]
    params = make_mixture_params(means, x.var(axis=0).mean(), get_storage(model.family.covariance))
    return jaxem.m_step(model, params, jaxem.expected_stats(model, params, data, q))


def get_covariance_matrices(params):
    """Return the covariances as full float64 matrices, for any structure."""
    stored = np.asarray(params.components.covariances, float)
    identity = np.eye(params.components.means.shape[1])
    return stored if stored.ndim == 3 else np.stack([c * identity for c in stored])


def variances(params):
    return np.diagonal(get_covariance_matrices(params), axis1=1, axis2=2)


def log_joint(params, x):
    means, weights = np.asarray(params.components.means, float), np.asarray(params.weights, float)
    pairs = zip(means, get_covariance_matrices(params), strict=True)
    x = np.asarray(x, float)
    densities = [
        stats.multivariate_normal(m, stats.Covariance.from_cholesky(np.linalg.cholesky(c))).logpdf(
            x
        )
        for m, c in pairs
    ]
    return np.column_stack(densities) + np.log(weights)


def log_likelihood(params, x):
    return special.logsumexp(log_joint(params, x), axis=1).sum()


def em_step(params, x):
    """Return the weights, means and covariances of one full-covariance EM step in float64."""
    x, r = np.asarray(x, float), special.softmax(log_joint(params, x), axis=1).T
    means = np.stack([np.average(x, axis=0, weights=w) for w in r])
    covariances = np.stack([np.atleast_2d(np.cov(x.T, aweights=w, bias=True)) for w in r])
    return r.mean(axis=1), means, covariances


def approx(expected, rel=None, abs=None):
    """Return `pytest.approx` of `expected`, after converting JAX arrays, which it rejects."""
    return pytest.approx(jax.tree.map(lambda a: np.asarray(a)[()], expected), rel, abs)


def assert_trees_close(actual, expected, tolerance):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a, float), b, rtol=tolerance, atol=tolerance)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def get_batch_element(tree, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


@contextlib.contextmanager
def record_compilations():
    """Collect an entry for each XLA compilation."""
    records = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            records.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield records
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


# Hasselblad's death notices. The reference values are from R's SQUAREM 2021.1 and numDeriv.
DEATHS, POISSON_MIXTURE = load("death_notices").T, jaxem.Mixture(jaxem.families.Poisson(), 2)
DEATH_STARTS = [(0.3, 1, 2.5), (0.5, 1, 3), (0.4462944498772, 5.3433980730264, 0.8713512982687)]
DEATH_MAXIMUM, DEATH_RATE = -1989.945859883, 0.99566622322485
DEATH_FIT = [0.35988539698481, 0.64011460301519], [1.2560951012241, 2.6634043566323]
DEATH_ERRORS = [0.19468429868964] * 2, [0.35002971139945, 0.25047827031399]


def death_notices():
    return jaxem.Data(DEATHS[0], weights=DEATHS[1])


def death_start(index=0):
    weight, *rates = DEATH_STARTS[index]
    return jaxem.MixtureParams([weight, 1 - weight], jaxem.families.PoissonParams(rates))


def make_overlapping_groups(seed=0):
    """Return overlapping groups of weights 0.85 and 0.15, on which EM converges slowly."""
    rng = np.random.default_rng(seed)
    return 2.2 * (rng.random(3000) < 0.15) + rng.standard_normal(3000)


def count_e_steps_to_reach(result, level):
    (reached,) = np.nonzero(np.asarray(result.history) > level)
    return result.passes[reached[0]]
