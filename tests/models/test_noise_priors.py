"""Inverse-Wishart priors on the noise of state-space models and autoregressions."""

import numpy as np
import pytest
from scipy import stats
from support import approx, key
from support.steps import log_prior

import jaxem
from jaxem import families
from jaxem.priors import InverseWishart

SCALE = np.array([[2.0, 0.5], [0.5, 1.0]])
PRIOR = InverseWishart(5.0, SCALE)
X = 1000 + np.random.default_rng(0).standard_normal((60, 2)).cumsum(axis=0)
STATE_SPACE_MODEL = jaxem.LinearGaussianSSM(
    2, emission_noise="diagonal", transition_prior=PRIOR, emission_prior=PRIOR
)
PARAMS = jaxem.SSMParams(
    jaxem.Initial(np.zeros(2), np.eye(2)),
    jaxem.Equation(np.eye(2), np.array([[1.5, -0.3], [-0.3, 0.8]])),
    jaxem.Equation(np.eye(2), np.array([0.7, 2])),
)


def test_autoregression_reaches_the_closed_form():
    model = jaxem.HMM(families.Autoregressive(1, prior=PRIOR), 1)
    emissions = families.LinearParams([np.eye(2, 3, 1)], [np.eye(2)])
    result = jaxem.fit(model, X, init=jaxem.HMMParams([1.0], [[1.0]], emissions), method=jaxem.EM())
    design = np.column_stack([np.ones(59), X[:-1] - 1000])
    residuals = X[1:] - design @ np.linalg.lstsq(design, X[1:])[0]
    expected = (SCALE + residuals.T @ residuals) / (59 + 5 + 3)
    assert np.asarray(result.params.emissions.covariances[0]) == approx(expected, 1e-7)
    density = stats.invwishart.logpdf(expected, 5, SCALE)
    assert result.objective - result.log_likelihood == approx(density, 1e-7)


def test_state_space_log_prior_matches_scipy():
    expected = stats.invwishart.logpdf(PARAMS.transitions.covariance, 5, SCALE)
    expected += stats.invgamma.logpdf(PARAMS.emissions.covariance, 2.5, scale=[1, 0.5]).sum()
    assert log_prior(STATE_SPACE_MODEL, PARAMS) == approx(expected)


def test_prior_must_be_proper():
    model = jaxem.LinearGaussianSSM(1, emission_prior=InverseWishart(0.5, 1.0))
    with pytest.raises(ValueError, match="degrees_of_freedom of the InverseWishart prior must"):
        jaxem.init(model, X, key())
    with pytest.raises(TypeError, match="InverseWishart"):
        families.Autoregressive(prior=jaxem.priors.Dirichlet(1.0))
