"""A user's exponential family against NumPy and the built-in families."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from numpy.testing import assert_allclose
from support import DEATH_MAXIMUM, FAITHFUL, approx, death_notices, key, make_two_groups
from support.sequences import compute_emission_log_densities, forward_backward, random_hmm

import jaxem
from jaxem.families import ExponentialFamily

GAUSSIAN = ExponentialFamily(
    lambda x: (x, x**2),
    lambda p: (p["means"] / p["variances"], -0.5 / p["variances"]),
    lambda p: jnp.sum(p["means"] ** 2 / p["variances"] + jnp.log(2 * np.pi * p["variances"])) / 2,
    {"means": np.zeros(2), "variances": np.ones(2)},
    {"variances": "positive"},
)
POISSON = ExponentialFamily(
    lambda x: x, jnp.log, jnp.sum, 1.0, "positive", lambda x: -special.gammaln(x + 1)
)


def test_hidden_markov_step_matches_numpy(dtype):
    x, params = np.random.default_rng(0).standard_normal((60, 2)), random_hmm(0)
    x[7] = np.nan
    total, marginals, _ = forward_backward(params, compute_emission_log_densities(params, x))
    weights, rows = np.delete(marginals, 7, axis=0).T, np.delete(x, 7, axis=0)
    means = weights @ rows / weights.sum(axis=1, keepdims=True)
    variances = weights @ rows**2 / weights.sum(axis=1, keepdims=True) - means**2
    emissions = {"means": params.emissions.means, "variances": params.emissions.covariances}
    model, params = jaxem.HMM(GAUSSIAN, 3), params.replace(emissions=emissions)
    stats, log_likelihood = jaxem.e_step(model, params, x)
    actual, tolerance = (
        jaxem.m_step(model, params, stats).emissions,
        3e-5 if dtype == np.float32 else 1e-9,
    )
    assert log_likelihood == approx(total, rel=tolerance)
    assert_allclose([actual["means"], actual["variances"]], [means, variances], atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_fit_from_a_key_is_accurate_at_any_offset(dtype):
    (x, labels), model = make_two_groups(), jaxem.Mixture(GAUSSIAN, 2)
    groups = [x[labels == k] for k in range(2)]
    for offset, expected_dtype in ((3, np.float32), (300, np.float64), (1e5, np.float64)):
        result = jaxem.fit(model, x + offset, key=key(), n_restarts=2)
        components = result.params.components
        assert result.converged and components["means"].dtype == expected_dtype
        assert_allclose(components["means"] - offset, [g.mean(axis=0) for g in groups], atol=1e-3)
        assert_allclose(components["variances"], [g.var(axis=0) for g in groups], rtol=2e-3)
    assert jaxem.log_likelihood(model, result.params, x + offset) == approx(result.objective, 1e-6)


@pytest.mark.slow
def test_poisson_mixture_streams_and_learns_online():
    model, data = jaxem.Mixture(POISSON, 2), death_notices()
    start = jaxem.MixtureParams([0.5, 0.5], np.array([1.0, 3.0]))
    result = jaxem.fit(
        model, jaxem.Stream([data.take(np.s_[:4]), data.take(np.s_[4:])]), init=start
    )
    assert result.converged and result.objective == approx(DEATH_MAXIMUM, abs=1e-7)
    state = jaxem.online.update(model, jaxem.online.init(model, result.params, data), data)
    assert_allclose(state.params.components, result.params.components, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32])
def test_invalid_functions_or_data_raise(dtype):
    model = jaxem.Mixture(GAUSSIAN, 2)
    params = jaxem.MixtureParams(
        [0.5, 0.5], jax.tree.map(lambda a: np.stack([a, a]), GAUSSIAN.like)
    )
    with pytest.raises(ValueError, match=r"statistics returns shapes .*\(3,\)"):
        jaxem.log_likelihood(model, params, np.ones((5, 3)))
    renamed = jaxem.Mixture(GAUSSIAN.replace(statistics=lambda x: {"x": x, "square": x**2}), 2)
    with pytest.raises(ValueError, match=r"statistics returns shapes .*square"):
        jaxem.log_likelihood(renamed, params, FAITHFUL)
    with pytest.raises(ValueError, match="column 1 of x is missing in a row that has other"):
        jaxem.log_likelihood(model, params, np.vstack([FAITHFUL, [1, np.nan]]))
    with pytest.raises(ValueError, match="outside the support"):
        jaxem.log_likelihood(
            jaxem.Mixture(POISSON, 1), jaxem.MixtureParams([1], np.ones(1)), [2, -1]
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_gaussian_family_passes_verify_with_fixed_means(dtype):
    x, model = make_two_groups()[0], jaxem.Mixture(GAUSSIAN, 2)
    components = {"means": np.array([[1.0, 0], [5, 5]]), "variances": np.full((2, 2), 4.0)}
    params = jaxem.MixtureParams([0.3, 0.7], components)
    assert jaxem.verify(model, params, x, fixed="components.means").steps_ok
