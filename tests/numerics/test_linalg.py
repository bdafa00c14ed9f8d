import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxem.numerics import linalg


def covariances(d, rank=None):
    a = np.random.default_rng(d).standard_normal((3, d, rank or 2 * d))
    return a @ a.mT


@pytest.mark.parametrize("d", [1, 5, 20, 130])
def test_cholesky_matches_numpy_and_finite_differences(d):
    a = covariances(d)
    root, inverse = linalg.cholesky(a)
    np.testing.assert_allclose(root, np.linalg.cholesky(a), atol=1e-12)
    np.testing.assert_allclose(inverse, np.linalg.inv(np.linalg.cholesky(a)), atol=1e-12)
    check_grads(jax.jit(linalg.cholesky), (a,), order=1)
    assert not (linalg.diagonal(linalg.cholesky(-a)[0]) > 0).all()


@pytest.mark.parametrize("d", [5, 20, 130])
def test_only_singular_pivots_are_increased(d):
    noise = np.full((3, d), 1e-10)
    assert not linalg.compute_pivot_increments(covariances(d), noise).any()
    singular = covariances(d, rank=d - 2)
    added = np.asarray(linalg.compute_pivot_increments(singular, noise))
    assert (added > 0).tolist() == 3 * [[False] * (d - 2) + [True] * 2]
    assert np.linalg.eigvalsh(singular + added[:, None] * np.eye(d)).min() > 1e-11


def test_invert_unit_lower_returns_inverse():
    a = np.tril(covariances(5)[0], -1) + np.eye(5)
    np.testing.assert_allclose(
        linalg.invert_unit_lower(jax.numpy.asarray(a)) @ a, np.eye(5), atol=1e-12
    )


@pytest.mark.parametrize("dtype", [np.float32])
def test_floored_matrix_of_low_rank_has_positive_pivots(dtype):
    singular = covariances(70, rank=29).astype(dtype)
    noise = 32 * np.finfo(dtype).eps * singular.diagonal(0, 1, 2)
    floored = singular + linalg.from_diagonal(linalg.compute_pivot_increments(singular, noise))
    root = np.asarray(linalg.cholesky(floored)[0], float)
    assert (root.diagonal(0, 1, 2) > 0).all()
    np.testing.assert_allclose(root @ root.mT, floored, atol=1e-5 * floored.max())
