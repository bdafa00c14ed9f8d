"""Markov-switching autoregressions."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import family_cases, key
from support.sequences import enumerate_paths, forward_backward
from support.steps import assert_step_maximizes_q

import jaxem
from jaxem.families import Autoregressive, LinearParams

MODEL = jaxem.HMM(Autoregressive(2), 2)
TRUTH = jaxem.HMMParams(
    [0.5, 0.5],
    [[0.9, 0.1], [0.15, 0.85]],
    LinearParams([[[1, -0.5, 0.2]], [[0, 0.9, -0.3]]], [[[0.5]], [[1.0]]]),
)


def simulate_series(n=200):
    rng, x = np.random.default_rng(0), np.zeros(n)
    for t in range(2, n):
        leaves = [leaf[t // 20 % 2] for leaf in jax.tree.leaves(TRUTH.emissions)]
        x[t] = (
            leaves[0][0] @ [1, x[t - 1], x[t - 2]] + leaves[1].item() ** 0.5 * rng.standard_normal()
        )
    return x


def compute_emission_log_densities(params, x, order, u=None):
    """Return emission log-densities after the first `order` steps; 0 where a lag is missing."""
    x = x.reshape(len(x), -1)
    rows = np.hstack(
        [
            np.ones_like(x[:, :1]),
            *(np.roll(x, j + 1, 0) for j in range(order)),
            *([] if u is None else [u]),
        ]
    )
    normal = family_cases.make_marginal_log_density(stats.multivariate_normal)
    states = family_cases.components(params.emissions)
    return np.column_stack(
        [normal((x - rows @ w.T)[order:], {}, 0 * w[:, 0], s) for w, s in states]
    )


def make_vector_case():
    rng = np.random.default_rng(1)
    emissions = LinearParams(
        0.3 * rng.standard_normal((2, 2, 6)), [[[1, 0.4], [0.4, 1]], 2 * np.eye(2)]
    )
    return (
        TRUTH.replace(emissions=emissions),
        rng.standard_normal((60, 2)),
        rng.standard_normal((60, 1)),
    )


def test_likelihood_conditions_on_initial_steps_and_steps_after_missing_values():
    params, x, u = make_vector_case()
    x[[0, 20, 41], [0, 1, 0]] = np.nan
    data = jaxem.Data(x, covariates=u, lengths=[29, 1, 30])
    log_likelihoods = [
        forward_backward(params, compute_emission_log_densities(params, x[s], 2, u[s]))[0]
        for s in np.s_[:29, 30:]
    ]
    assert_allclose(jaxem.log_likelihood(MODEL, params, data), sum(log_likelihoods))
    assert np.flatnonzero(jaxem.predict(MODEL, params, data) < 0).tolist() == [0, 1, 29, 30, 31]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_fit_matches_direct_maximization(dtype):
    x = simulate_series()

    def objective(params):
        return forward_backward(params, compute_emission_log_densities(params, x, 2))[0]

    kinds = "simplex", "simplex", "real", "covariance"
    maximum = family_cases.maximize(objective, TRUTH.replace(initial=[1, 1e-12]), kinds)
    for shift in (0, 1000):
        result = jaxem.fit(MODEL, x + shift, key=key())
        assert result.converged
        assert_allclose(result.log_likelihood, maximum, atol=1e-5 if dtype == np.float64 else 3e-3)


@pytest.mark.slow
def test_step_maximizes_q_with_missing_values_and_covariates():
    _, x, u = make_vector_case()
    x[[20, 41], [1, 0]] = np.nan
    data = jaxem.Data(x, covariates=u, lengths=[30, 30])
    model = jaxem.HMM(Autoregressive(2), 2)
    assert_step_maximizes_q(model, jaxem.init(model, data, key()), data)


def test_forecasts_equal_the_mixture_over_every_future_path():
    params, x, u = make_vector_case()
    last_marginal = forward_backward(
        params, compute_emission_log_densities(params, x[:57], 2, u[:57])
    )[1][-1]
    paths, joint = enumerate_paths(
        params.replace(initial=last_marginal @ params.transitions), np.zeros((3, 2))
    )
    first_moments, second_moments = np.zeros((2, 3, 2))
    for path, probability in zip(paths, special.softmax(joint), strict=True):
        # Represent each value by a constant and its coefficients on six standard normal
        # innovations.
        values = [np.pad(row[:, None], ((0, 0), (0, 6))) for row in x[55:57]]
        for t, (w, s) in enumerate(family_cases.components(params.emissions)[k] for k in path):
            new = w[:, 1:5] @ np.vstack(values[:-3:-1])
            new[:, 0] += w[:, 0] + w[:, 5:] @ u[57 + t]
            new[:, 1 + 2 * t : 3 + 2 * t] = np.linalg.cholesky(s)
            values.append(new)
        first_moments += probability * np.array(values[2:])[..., 0]
        second_moments += probability * np.sum(np.square(values[2:]), axis=2)
    actual = jaxem.forecast(
        MODEL, params, jaxem.Data(x[:57], covariates=u[:57]), 3, covariates=u[57:]
    )
    assert_allclose(actual.means, first_moments)
    assert_allclose(actual.variances, second_moments - first_moments**2)


def test_samples_follow_per_state_regression():
    x, path = map(np.asarray, jaxem.sample(MODEL, TRUTH, key(), 20_000))
    rows = np.column_stack([np.ones(19_998), x[1:-1], x[:-2]])
    for k, (w, s) in enumerate(family_cases.components(TRUTH.emissions)):
        slopes, squares = np.linalg.lstsq(rows[path[2:] == k], x[2:][path[2:] == k])[:2]
        assert_allclose([*slopes.ravel(), *squares / np.sum(path == k)], [*w[0], *s[0]], atol=0.05)


@pytest.mark.slow
def test_parametric_bootstrap_regenerates_lags():
    x, options = simulate_series(600), {"fixed": "initial", "method": jaxem.EM()}
    params = jaxem.fit(MODEL, x, init=TRUTH, **options).params
    actual = jaxem.bootstrap(MODEL, params, x, key(), 200, **options).standard_errors
    expected = jaxem.standard_errors(MODEL, params, x, fixed="initial")
    assert_allclose(actual.transitions, expected.transitions, rtol=0.3)
    assert_allclose(actual.emissions.coefficients, expected.emissions.coefficients, rtol=0.3)
    assert_allclose(actual.emissions.covariances, expected.emissions.covariances, rtol=0.3)


def test_invalid_usage_raises():
    with pytest.raises(ValueError, match="use an HMM"):
        jaxem.Mixture(Autoregressive(), 2)
    with pytest.raises(ValueError, match="longer than that"):
        jaxem.log_likelihood(MODEL, TRUTH, [0.0, 1])
    with pytest.raises(ValueError, match="lag 2 of column 0 is constant, or a combination"):
        jaxem.fit(MODEL, np.arange(50.0), key=key())
    with pytest.raises(ValueError, match=r"1 lags and 0 covariates need \(2, 1, 2\)"):
        jaxem.log_likelihood(jaxem.HMM(Autoregressive(1), 2), TRUTH, simulate_series())
    with pytest.raises(ValueError, match="sequence 1 has nothing to forecast from"):
        jaxem.forecast(MODEL, TRUTH, [np.ones(5), np.array([1, 2, 3, np.nan, 5])], 1)
    with pytest.raises(NotImplementedError, match="cannot impute"):
        jaxem.impute(MODEL, TRUTH, simulate_series())
