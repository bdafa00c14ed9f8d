"""A noise component and known measurement errors, against SciPy."""

import numpy as np
import pytest
from scipy import special, stats
from support import approx, key
from support.steps import assert_step_maximizes_q

import jaxem
from jaxem.families import Gaussian, GaussianParams

rng = np.random.default_rng(0)
X = 3.0 * (np.arange(48) % 2)[:, None] + rng.standard_normal((48, 2))
X[::5, 0] = np.nan
ROOTS = 0.6 * rng.standard_normal((48, 2, 2))
MEANS, COVARIANCES = np.array([[0.0, 0], [3, 2]]), np.array([[[1, 0.4], [0.4, 2]], np.eye(2)])


def compute_log_densities(covariances, errors):
    """Return the log-density of the observed values of each row under each component."""

    def evaluate(row, mean, covariance):
        observed = ~np.isnan(row)
        return stats.multivariate_normal.logpdf(
            row[observed], mean[observed], covariance[observed][:, observed]
        )

    return np.array(
        [
            [
                evaluate(row, mean, matrix + error)
                for mean, matrix in zip(MEANS, covariances, strict=True)
            ]
            for row, error in zip(X, errors, strict=True)
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_full", [False, True])
def test_measurement_errors_add_to_the_covariances(is_full):
    kept = np.ones((2, 2)) if is_full else np.eye(2)
    covariances, errors = COVARIANCES * kept, ROOTS @ ROOTS.mT * kept

    def store(matrices):
        return matrices if is_full else matrices.diagonal(0, 1, 2)

    model = jaxem.Mixture(Gaussian("full" if is_full else "diagonal"), 2)
    params = jaxem.MixtureParams([0.4, 0.6], GaussianParams(MEANS, store(covariances)))
    data = jaxem.Data(X, error_variances=store(errors))
    expected = special.logsumexp(compute_log_densities(covariances, errors), b=[0.4, 0.6], axis=1)
    assert jaxem.log_likelihood(model, params, data) == approx(expected.sum(), 1e-12)
    assert_step_maximizes_q(model, params, data)
    with pytest.raises(ValueError, match="semidefinite" if is_full else "negative in column 0"):
        jaxem.log_likelihood(model, params, data.replace(error_variances=-store(errors)))


def test_noise_is_a_last_component_of_constant_density():
    model = jaxem.Mixture(Gaussian(), 2, noise_density=[0.1, 0.02])
    params = jaxem.MixtureParams([0.3, 0.5, 0.2], GaussianParams(MEANS, COVARIANCES))
    noise = np.log(np.where(np.isnan(X[:, 0]), 0.02, 0.002))
    log_joint = np.column_stack([compute_log_densities(COVARIANCES, 0 * ROOTS), noise])
    expected = special.softmax(log_joint + np.log(params.weights), axis=1)
    assert jaxem.posterior(model, params, X) == approx(expected, abs=1e-12)
    assert jaxem.em_step(model, params, X).weights == approx(expected.mean(axis=0), 1e-12)


def test_one_noise_density_is_refused_for_incomplete_columns_of_different_scales():
    with pytest.raises(ValueError, match="an entry for each column"):
        jaxem.fit(jaxem.Mixture(Gaussian(), 2, noise_density=1e-4), X * [1, 100], key=key())
