"""The fast kernel and its accuracy checks, against a float64 EM step in NumPy."""

import jax
import numpy as np
import pytest
import support
from scipy import special
from support import (
    approx,
    em_step,
    get_covariance_matrices,
    log_joint,
    make_mixture_params,
    mixture,
    stack,
)

import jaxem


def relative_error(params, covariances):
    """Return the maximum relative error of the variance over all components and directions."""
    inverse = np.linalg.inv(np.linalg.cholesky(covariances))
    return np.abs(
        np.linalg.eigvalsh(inverse @ get_covariance_matrices(params) @ inverse.mT) - 1
    ).max()


def make_clusters(distance, d, dtype, n=20_011, correlation=0.0):
    rng = np.random.default_rng(0)
    means = distance * rng.standard_normal((4, d)) / np.sqrt(d)
    noise = rng.standard_normal((n, d)) + correlation * rng.standard_normal((n, 1))
    return (means[rng.integers(4, size=n)] + noise).astype(dtype), means.astype(dtype)


@pytest.mark.parametrize(
    ("d", "dtype"), [(1, np.float32), (3, np.float32), (20, np.float32), (3, np.float64)]
)
@pytest.mark.slow
@pytest.mark.optimized
def test_covariances_are_accurate_at_every_separation(d, dtype):
    for distance in np.geomspace(1, 1e4, 25):
        for correlation in (0, 3):
            x, means = make_clusters(distance, d, dtype, correlation=correlation)
            # A start with a large variance passes the a-priori accuracy check, so only the
            # a-posteriori check can reject the fast kernel.
            for variance in (1, max(distance / 10, 1) ** 2):
                start = make_mixture_params(means, variance)
                expected = support.em_step(start, x)[2]
                if np.linalg.cond(expected).max() < 300:
                    error = relative_error(jaxem.em_step(mixture(4), start, x), expected)
                    assert error < (1e-3 if dtype == np.float32 else 1e-9), (distance, variance)


@pytest.mark.optimized
def test_accuracy_check_applies_per_vmap_element(dtype):
    datasets = [make_clusters(distance, 3, dtype) for distance in (2, 1e4, 5)]
    x = np.stack([x for x, _ in datasets])
    starts = [make_mixture_params(means) for _, means in datasets]
    actual = jax.vmap(lambda p, x: jaxem.em_step(mixture(4), p, x))(stack(starts), x)
    for index, start in enumerate(starts):
        error = relative_error(
            support.get_batch_element(actual, index), support.em_step(start, x[index])[2]
        )
        assert error < (1e-4 if dtype == np.float32 else 1e-11)


def test_distant_start_recovers_from_variance_floor(dtype):
    x = np.random.default_rng(0).standard_normal((600, 2))
    result = jaxem.fit(mixture(1), x, init=make_mixture_params([[1e5, -1e5]]))
    assert result.converged
    assert relative_error(result.params, np.cov(x.T, bias=True)[None]) < 1e-4


def test_column_that_varies_in_one_row_is_not_constant():
    x = np.column_stack([support.make_two_groups(n=5000)[0], np.zeros(5000)])
    x[1234, 2] = 1
    result = jaxem.fit(mixture(1), x, key=support.key(), n_restarts=1, method=jaxem.EM())
    assert result.converged
    assert result.flags.rank == 3
    assert relative_error(result.params, np.cov(x.T, bias=True)[None]) < 1e-9


@pytest.mark.parametrize("covariance", ["full", "tied", "diagonal", "spherical"])
@pytest.mark.optimized
def test_log_densities_are_accurate_on_many_rows(covariance, dtype):
    """Close groups use one matrix product; distant groups, and a row that overflows, must not."""
    rng, model = np.random.default_rng(0), mixture(4, covariance)
    for separation in (1, 3000):
        params = make_mixture_params(
            separation * rng.standard_normal((4, 3)).astype(dtype), 0.5, covariance
        )
        x = (params.components.means[np.arange(3000) % 4] + rng.random((3000, 3))).astype(dtype)
        expected = special.logsumexp(log_joint(params, x), axis=1)
        x[0], tolerance = 1e14, 40 * float(np.finfo(dtype).eps)
        actual = np.asarray(jaxem.score_samples(model, params, x))
        assert actual[0] == approx(-3e28, 1e-5) and actual[1:] == approx(expected[1:], tolerance)


@pytest.mark.optimized
def test_tied_step_pools_scatter_at_any_separation(dtype):
    """The last component is empty, but still stores part of the pooled statistics."""
    rng, model = np.random.default_rng(0), mixture(4, "tied")
    for separation in (2, 10, 30, 1000):
        params = make_mixture_params(
            separation * rng.standard_normal((4, 3)).astype(dtype), 2.0, "tied"
        )
        x = (params.components.means[np.arange(3000) % 3] + rng.random((3000, 3))).astype(dtype)
        nonempty_params = jax.tree.map(lambda leaf: leaf[:3], params)
        weights, _, covariances = em_step(nonempty_params, x)
        actual = jaxem.em_step(model, params.replace(weights=[1 / 3] * 3 + [0]), x)
        expected = np.average(covariances, axis=0, weights=weights)
        error = (
            np.abs(actual.components.covariances - expected[None]).max() / expected.diagonal().min()
        )
        assert error < (1e-3 if dtype == np.float32 else 1e-9)
