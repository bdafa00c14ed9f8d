"""Known labels, covariates on the mixing weights, and gradients in a prior."""

import jax
import numpy as np
import pytest
from scipy import special
from support import approx, key, mixture
from support.family_cases import CASES, N, maximize
from support.steps import assert_step_maximizes_q

import jaxem
from jaxem import families, priors

CASE = CASES["gaussian"]
X = CASE.fields(gaps=True)["x"]
NEAREST = CASE.log_joint(CASE.params, X).argmax(axis=1)
COVARIATE = 2000 + 5 * (NEAREST + np.random.default_rng(0).standard_normal(N))
GATED = jaxem.Mixture(families.Gaussian(), 2, mixing=jaxem.Logistic())


@pytest.mark.slow
def test_known_labels_match_scipy_and_keep_component_indices():
    labels = np.where(np.arange(N) % 5 == 0, 1 - NEAREST, -1)
    labels[0] = NEAREST[0]
    result = jaxem.fit(mixture(2), data := jaxem.Data(X, labels=labels), key=key())

    def objective(params):
        joint = CASE.log_joint(params, X)
        return np.where(labels < 0, special.logsumexp(joint, 1), joint[np.arange(N), labels]).sum()

    swapped = jax.tree.map(lambda leaf: leaf[::-1], CASE.params)
    maximum = maximize(objective, swapped, ("simplex", *CASE.kinds))
    assert result.log_likelihood == approx(maximum, abs=1e-5)
    assert result.params.components.means[0, 0] > result.params.components.means[1, 0]
    np.testing.assert_array_equal(jaxem.predict(mixture(2), result.params, data)[::5], labels[::5])


@pytest.mark.slow
@pytest.mark.optimized
def test_subsample_keeps_rare_labeled_rows():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=30_000)
    x = np.array([8.0, 0, 4])[truth] + 0.5 * rng.standard_normal(30_000)
    labels = np.full(30_000, -1)
    labels[[np.argmax(truth == k) for k in range(3)]] = range(3)
    for seed in range(5):
        result = jaxem.fit(mixture(3), jaxem.Data(x, labels=labels), key=key(seed))
        np.testing.assert_allclose(result.params.components.means[:, 0], [8, 0, 4], atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_covariates_on_the_weights_match_scipy(dtype):
    result = jaxem.fit(GATED, jaxem.Data(X, covariates=COVARIATE), key=key(), n_restarts=2)

    def objective(params):
        odds = params.weights[0] + params.weights[1] * (COVARIATE - 2000) / 5
        joint = CASE.log_joint(params.replace(weights=np.ones(2)), X)
        return special.logsumexp(joint + special.log_expit(np.c_[-odds, odds]), axis=1).sum()

    maximum = maximize(objective, CASE.params, ("real", *CASE.kinds))
    assert result.converged
    assert result.log_likelihood == approx(maximum, abs=3e-3)
    assert 0.1 < result.params.weights.coefficients[1, 1] < 0.4
    assert jaxem.n_parameters(GATED, result.params) == 12


@pytest.mark.slow
def test_step_maximizes_q_with_logistic_weights_and_labels():
    labels = np.where(np.arange(N) % 5 == 0, NEAREST, -1)
    data = jaxem.Data(X, covariates=COVARIATE - 2000, labels=labels)
    assert_step_maximizes_q(GATED, jaxem.init(GATED, data, key()), data)


@pytest.mark.slow
def test_gradients_in_the_priors_match_finite_differences():
    data = jaxem.Data(X + 1e3)
    start = CASE.params.replace(components=CASE.truth.replace(means=CASE.truth.means + 1e3))

    def outputs(t):
        prior = priors.NormalInverseWishart(1e3 + t[0], 2 + t[1], 5 + t[2], 1 + t[3])
        model = jaxem.Mixture(families.Gaussian(prior=prior), 2, prior=priors.Dirichlet(3 + t[4]))
        result = jaxem.fit(model, data, init=start, tol=1e-18, method=jaxem.EM())
        leaves = jax.tree.leaves((result.params, result.objective, result.log_likelihood))
        return jax.numpy.concatenate([leaf.ravel() for leaf in leaves])

    expected = np.stack([outputs(1e-4 * e) - outputs(-1e-4 * e) for e in np.eye(5)], axis=1) / 2e-4
    np.testing.assert_allclose(jax.jacrev(outputs)(np.zeros(5)), expected, rtol=1e-5, atol=1e-7)
