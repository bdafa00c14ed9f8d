"""Non-Gaussian and regression families on data that are ill-conditioned in float32."""

import numpy as np
import pytest
from support import approx, key

import jaxem
from jaxem import Data, Mixture
from jaxem.families import Exponential, Gamma, LinearRegression, StudentT

pytestmark = pytest.mark.parametrize("dtype", ["float32"])


def test_one_regression_on_many_rows_is_least_squares(dtype):
    rng = np.random.default_rng(0)
    year = 2000 + 5 * rng.standard_normal(5000)
    y = 1e4 + 0.2 * year + 2 * rng.standard_normal(5000)
    model, data = Mixture(LinearRegression(), 1), Data(y, covariates=year)
    result = jaxem.fit(model, data, key=key(), n_restarts=1)
    assert result.converged
    np.testing.assert_allclose(
        result.params.components.coefficients[0], np.polyfit(year, y, 1)[::-1], 1e-3
    )


@pytest.mark.slow
def test_weak_regression_prior_is_insensitive_to_covariate_offset(dtype):
    rng = np.random.default_rng(0)
    seconds = rng.uniform(0, 259_200, 200)
    data = Data(seconds / 86_400 + 0.1 * rng.standard_normal(200), covariates=seconds + 1.7e9)
    model_without_prior = Mixture(LinearRegression(), 1)
    ml_log_likelihood, map_log_likelihood = (
        float(jaxem.fit(model, data, key=key(), n_restarts=1, method=jaxem.EM()).log_likelihood)
        for model in (model_without_prior, jaxem.with_weak_prior(model_without_prior, data))
    )
    assert map_log_likelihood == approx(ml_log_likelihood, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("family", [Exponential(), Gamma()])
def test_weak_prior_does_not_bias_small_scale_component(family, dtype):
    x = np.random.default_rng(0).gamma(
        1 if family == Exponential() else 50, np.repeat([1, 1e4], 200)
    )
    model_without_prior = Mixture(family, 2)
    ml_log_likelihood, map_log_likelihood = (
        float(jaxem.fit(model, x, key=key(), n_restarts=4, method=jaxem.EM()).log_likelihood)
        for model in (model_without_prior, jaxem.with_weak_prior(model_without_prior, x))
    )
    assert map_log_likelihood == approx(ml_log_likelihood, abs=0.2)


def test_student_t_fit_is_robust_to_sentinel_row(dtype):
    x = np.random.default_rng(0).standard_t(3, (500, 2))
    fits = []
    for sentinel in (1e3, 999_999, 1e7):
        x[3] = sentinel
        fits.append(jaxem.fit(Mixture(StudentT(3), 1), x, key=key(), n_restarts=1))
        assert fits[-1].converged
        np.testing.assert_allclose(
            *(f.params.components.scales for f in (fits[-1], fits[0])), atol=2e-3
        )
    np.testing.assert_allclose(fits[0].params.components.scales[0], np.eye(2), atol=0.2)
