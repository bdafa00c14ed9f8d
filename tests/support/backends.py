"""Problems for streamed and sharded fits. Run as a script, it is one process of two."""

import sys

import jax
import numpy as np

import jaxem
from jaxem.families import Gaussian

MIXTURE, HMM_MODEL = jaxem.Mixture(Gaussian(), 3), jaxem.HMM(Gaussian("diagonal"), 2)


def make_incomplete_rows():
    """Return 1009 rows (a prime), sorted by cluster, with missing values from row 300 onwards."""
    rng = np.random.default_rng(0)
    x = 3.0 * np.sort(rng.integers(3, size=1009))[:, None] + rng.standard_normal((1009, 3))
    x[300:][rng.random((709, 3)) < 0.15] = np.nan
    return x


def sequences():
    rng = np.random.default_rng(1)
    paths = [np.cumsum(rng.random(n) > 0.9) % 2 for n in rng.integers(20, 90, 11)]
    return [2.5 * path[:, None] + rng.standard_normal((len(path), 2)) for path in paths]


PROBLEMS = {"mixture": (MIXTURE, make_incomplete_rows()), "hmm": (HMM_MODEL, sequences())}


def fit(model, data, **options):
    return jaxem.fit(model, data, key=jax.random.key(0), n_restarts=3, **options)


def assert_same_fit(actual, expected, tolerance=1e-6):
    assert actual.converged
    np.testing.assert_allclose(actual.log_likelihood, expected.log_likelihood, tolerance / 1e5)
    for a, b in zip(*(jax.tree.leaves(r.params) for r in (actual, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance)


def assert_steps_match(model, params, source, data, takes_newton_steps=False, **options):
    """Assert that two steps of `fit` on `source` equal two E-steps and M-steps on `data`.

    With `takes_newton_steps`, `fit` does not maximise Q, so the reference is `fit` on `data`.
    """
    settings = {"init": params, "method": jaxem.EM(), "tol": 0, "max_iter": 2}
    result = jaxem.fit(model, source, **settings, **options)
    if takes_newton_steps:
        params = jaxem.fit(model, data, **settings).params
    else:
        for _ in range(2):
            params = jaxem.m_step(model, params, jaxem.e_step(model, params, data)[0])
    for actual, expected in zip(*map(jax.tree.leaves, (result.params, params)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


if __name__ == "__main__":
    rank, address, output = int(sys.argv[1]), *sys.argv[2:]
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh, actual = jax.make_mesh((2,), ("rows",)), {}
    for name, (model, data) in PROBLEMS.items():
        cut = len(data) // 4
        result = fit(model, data[cut:] if rank else data[:cut], mesh=mesh)
        actual[name] = np.hstack([result.log_likelihood, jaxem.flatten(model, result.params)])
    try:
        fit(MIXTURE, np.full((9, 3), np.inf if rank else 1.0), mesh=mesh)
    except ValueError as error:
        actual["error"] = str(error)
    np.savez(output, **actual)
