"""Gaussian EM with missing values, through each kernel, against a row-by-row NumPy step."""

import jax
import numpy as np
import pytest
from scipy import special, stats
from support import (
    STRUCTURES,
    alternate_dtypes,
    approx,
    assert_trees_close,
    get_covariance_matrices,
    key,
    make_mixture_params,
    make_two_groups,
    mixture,
    variances,
)
from support.family_cases import make_marginal_log_density
from support.steps import assert_step_maximizes_q

import jaxem
from jaxem.data.container import as_data

slow = pytest.mark.slow


def make_incomplete_groups(n, d, k, share, seed=0, spread=3.0):
    """Return correlated groups with missing values and two all-missing rows, and their means."""
    rng = np.random.default_rng(seed)
    means = spread * rng.standard_normal((k, d))
    x = means[rng.integers(k, size=n)] + rng.standard_normal((n, d)) + rng.standard_normal((n, 1))
    x[rng.random(x.shape) < share] = x[[1, n - 1]] = np.nan
    return x, means


def numpy_step(params, x, covariance="full"):
    """Return the log-likelihood, updated (weights, means, covariances) and conditional moments."""
    pairs = list(
        zip(
            np.asarray(params.components.means, float), get_covariance_matrices(params), strict=True
        )
    )
    density, missing = make_marginal_log_density(stats.multivariate_normal), np.isnan(x)
    joint = (
        np.stack([density(x, None, *diagonal) for diagonal in pairs])
        + np.log(params.weights)[:, None]
    )
    r, filled = special.softmax(joint, axis=0), np.stack([x] * len(pairs))
    conditional_covariances = np.zeros((*filled.shape, x.shape[1]))
    for m in np.unique(missing, axis=0):
        rows, o = np.flatnonzero((missing == m).all(axis=1)), ~m
        for k, (mean, matrix) in enumerate(pairs):
            slopes = np.linalg.solve(matrix[np.ix_(o, o)], matrix[np.ix_(o, m)])
            filled[k][np.ix_(rows, m)] = mean[m] + (x[np.ix_(rows, o)] - mean[o]) @ slopes
            conditional_covariances[k][np.ix_(rows, m, m)] = (
                matrix[np.ix_(m, m)] - matrix[np.ix_(m, o)] @ slopes
            )
    row_weights = r / r.sum(axis=1, keepdims=True)
    means = np.einsum("ki,kij->kj", row_weights, filled)
    centred = filled - means[:, None]
    covariances = np.einsum("ki,kia,kib->kab", row_weights, centred, centred) + np.einsum(
        "ki,kiab->kab", row_weights, conditional_covariances
    )
    diagonal, identity = np.diagonal(covariances, axis1=1, axis2=2), np.eye(x.shape[1])
    covariances = {
        "tied": np.broadcast_to(
            np.einsum("k,kab->ab", r.mean(axis=1), covariances), covariances.shape
        ),
        "diagonal": diagonal[:, :, None] * identity,
        "spherical": diagonal.mean(axis=1)[:, None, None] * identity,
    }.get(covariance, covariances)
    imputed = np.einsum("ki,kij->ij", r, filled)
    second_moments = (
        np.diagonal(conditional_covariances, axis1=2, axis2=3) + (filled - imputed) ** 2
    )
    moments = imputed, np.einsum("ki,kij->ij", r, second_moments)
    return special.logsumexp(joint, axis=0).sum(), [r.mean(axis=1), means, covariances], moments


def make_correlated_params(means, covariance="full"):
    start = make_mixture_params(means, 2.0, covariance)
    if covariance in ("diagonal", "spherical"):
        return start
    components = start.components
    return start.replace(components=components.replace(covariances=components.covariances + 0.8))


def assert_step(model, start, x, covariance="full", tolerance=1e-9):
    log_likelihood, expected, _ = numpy_step(start, x, covariance)
    result = jaxem.fit(model, x, init=start, method=jaxem.EM(), tol=0, max_iter=1)
    params = result.params
    assert result.history[0] == approx(log_likelihood, rel=tolerance / 10)
    assert_trees_close(
        [params.weights, params.components.means, get_covariance_matrices(params)],
        expected,
        tolerance,
    )


@pytest.mark.parametrize("covariance", STRUCTURES)
def test_step_matches_numpy_on_small_data(covariance):
    x, means = make_incomplete_groups(100, 5, 2, 0.3)
    model, start = mixture(2, covariance), make_correlated_params(means, covariance)
    log_likelihood, expected, _ = numpy_step(start, x, covariance)
    statistics, actual_log_likelihood = jaxem.e_step(model, start, x)
    assert actual_log_likelihood == approx(log_likelihood, rel=1e-10)
    params = jaxem.m_step(model, start, statistics)
    actual = [params.weights, params.components.means, get_covariance_matrices(params)]
    assert_trees_close(actual, expected, 1e-9)


@alternate_dtypes(["full", "diagonal"], "covariance")
@pytest.mark.optimized
@pytest.mark.slow
def test_step_matches_numpy_on_large_data_at_any_separation(covariance, dtype):
    """With distant groups and unchanged shapes, the fast kernel falls back to the centred one."""
    for separation in (1.0, 3e3):
        x, means = make_incomplete_groups(20_000, 6, 3, 0.15, spread=separation)
        x, means = x.astype(dtype).astype(float), means.astype(dtype)
        x[[1, -1], 0] = x[[1, -1], 0] if separation == 1 else means[0, 0]
        model, tolerance = mixture(3, covariance), 1e-9 if dtype == np.float64 else 2e-3
        assert (model.reduce(as_data(x)) is not None) == (covariance == "full")
        assert_step(model, make_correlated_params(means, covariance), x, covariance, tolerance)


@slow
def test_step_matches_numpy_with_distinct_pattern_per_row():
    x, means = make_incomplete_groups(600, 24, 2, 0.4)
    assert len(np.unique(np.isnan(x), axis=0)) > 590
    assert_step(mixture(2), make_correlated_params(means), x)


def test_normal_step_on_compressed_rows_matches_numpy():
    x, means = make_incomplete_groups(5000, 4, 1, 0.2)
    start, model = make_correlated_params(means), jaxem.MultivariateNormal()
    assert sum(part.n_rows for part in model.reduce(as_data(x))) < 100
    init_params = jaxem.NormalParams(means[0], start.components.covariances[0])
    result = jaxem.fit(model, x, init=init_params, method=jaxem.EM(), tol=0, max_iter=1)
    log_likelihood, (_, mean, matrix), _ = numpy_step(start, x)
    assert_trees_close(
        [result.history[0], result.params], [log_likelihood, mean[0], matrix[0]], 1e-9
    )


def test_imputations_are_the_conditional_moments():
    x, means = make_incomplete_groups(100, 5, 2, 0.3)
    actual = jaxem.impute(
        mixture(2), start := make_correlated_params(means), x, return_variance=True
    )
    assert_trees_close(actual, numpy_step(start, x)[2], 1e-9)


def test_traced_likelihood_and_gradients_match_reference():
    x, means = make_incomplete_groups(100, 5, 2, 0.3)
    start = make_correlated_params(means)
    traced = jax.jit(
        jax.value_and_grad(lambda p, x: jaxem.log_likelihood(mixture(2), p, x), (0, 1))
    )
    for data in (x, np.nan_to_num(x)):
        log_likelihood, gradients = traced(start, data)
        assert log_likelihood == approx(numpy_step(start, data)[0], rel=1e-12)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
        shift = 1e-5 * np.cos(np.arange(500.0)).reshape(x.shape)
        change = numpy_step(start, data + shift)[0] - numpy_step(start, data - shift)[0]
        assert np.sum(gradients[1] * shift) == approx(change / 2, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["tied", "spherical"])
def test_step_maximizes_q_with_prior(covariance):
    x, means = make_incomplete_groups(100, 5, 2, 0.3)
    model = jaxem.with_weak_prior(mixture(2, covariance), x)
    assert_step_maximizes_q(model, make_correlated_params(means, covariance), x)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_fit_handles_offset_data_with_missing_values_and_empty_rows(dtype):
    x, labels = make_two_groups()
    x[np.random.default_rng(1).random(x.shape) < 0.1] = np.nan
    has_observed = ~np.isnan(x).all(axis=1)
    result = jaxem.fit(mixture(2), x + 1e4, key=key(), n_restarts=2)
    assert result.converged
    np.testing.assert_allclose(variances(result.params), 1, atol=0.25)
    assert (
        np.mean(
            jaxem.predict(mixture(2), result.params, x + 1e4)[has_observed] == labels[has_observed]
        )
        > 0.99
    )
    icl_with_empty_rows, icl_without_empty_rows = (
        jaxem.icl(mixture(2), result.params, a + 1e4) for a in (x, x[has_observed])
    )
    assert not has_observed.all()
    assert icl_with_empty_rows == approx(float(icl_without_empty_rows), rel=1e-6)
