"""A float32 fit on a flat ridge is close to the float64 maximum, or does not report convergence."""

import jax
import numpy as np
import pytest
from support import key

import jaxem

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("dtype", [np.float32])]

MODEL = jaxem.LinearGaussianSSM(1)
OPTIONS = {"n_restarts": 1, "max_iter": 3000}


def simulate_series(seed, persistence, drift, noise):
    """Return 200 steps of an autoregressive state that two sensors observe."""
    generator, states = np.random.default_rng(seed), np.zeros(200)
    for step in range(1, len(states)):
        states[step] = persistence * states[step - 1] + drift + generator.standard_normal()
    return states[:, None] * [1, -2] + noise * generator.standard_normal((len(states), 2))


SERIES = {
    "stationary": simulate_series(0, 0.7, 0, 1),
    "random walk": simulate_series(1, 1, 0, 1),
    "trend": simulate_series(2, 1, 3, 1),
    "precise sensors": simulate_series(3, 0.99, 0, 0.05),
}


def compute_float64_gain(model, result, x, **options):
    with jax.enable_x64(True):
        start = jax.tree.map(lambda leaf: np.asarray(leaf, float)[None], result.params)
        refit = jaxem.fit(model, x, init=start, tol=1e-6, **options)
        return float(refit.objective) - float(refit.history[0])


@jax.jit
def fit_traced(x):
    return jaxem.fit(MODEL, x, key=key(), **OPTIONS)


@pytest.mark.parametrize("name", SERIES)
def test_eager_state_space_fit_reaches_float64_maximum(name, dtype):
    result = jaxem.fit(MODEL, SERIES[name], key=key(), **OPTIONS)
    assert result.converged
    assert compute_float64_gain(MODEL, result, SERIES[name], **OPTIONS) < 0.05
    assert name != "stationary" or result.objective.dtype == np.float32


@pytest.mark.parametrize("name", SERIES)
def test_traced_state_space_fit_converges_only_at_maximum(name, dtype):
    result = fit_traced(SERIES[name])
    assert result.converged or name != "stationary"
    assert (
        not result.converged or compute_float64_gain(MODEL, result, SERIES[name], **OPTIONS) < 0.05
    )


def test_heywood_case_with_many_rows_reaches_boundary(dtype):
    correlations = np.array([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]])
    x = np.random.default_rng(0).multivariate_normal(np.zeros(3), correlations, 20_000)
    result = jaxem.fit(jaxem.FactorAnalysis(1), x, key=key(), n_restarts=1)
    # On the boundary, the factor is the first column, and the others are regressions on it.
    covariance = np.cov(x.T, bias=True)
    variances = [
        covariance[0, 0],
        *(np.diag(covariance) - covariance[0] ** 2 / covariance[0, 0])[1:],
    ]
    expected = -len(x) / 2 * np.sum(np.log(2 * np.pi * np.e * np.array(variances)))
    assert result.converged
    assert abs(result.log_likelihood - expected) < 0.05

    traced = jax.jit(lambda x: jaxem.fit(jaxem.FactorAnalysis(1), x, key=key(), n_restarts=1))(x)
    assert traced.status == jaxem.Status.INVALID
