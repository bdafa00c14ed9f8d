"""The Newton steps of a fit, on objectives that are hard for a sampled Hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from numpy.testing import assert_allclose
from support import approx, key

import jaxem
from jaxem.families import Custom


def compute_regression_log_joint(params, x, z, covariates):
    return stats.norm.logpdf(x[0], jnp.sum(covariates * params["slopes"]), params["scale"])


REGRESSION = jaxem.DiscreteLatent(compute_regression_log_joint, 1, {"scale": "positive"})


def assert_monotone(result, tolerance):
    assert np.diff(result.history[: result.n_iter + 1]).min() >= -tolerance


@pytest.mark.parametrize("dtype", [np.float32])
def test_rare_and_correlated_covariates_give_least_squares(dtype):
    rng = np.random.default_rng(0)
    years, indicators = rng.uniform(90, 110, 20_000), np.arange(20_000)[:, None] % 7001 == [3, 4]
    design = np.column_stack([np.ones(20_000), years, indicators])
    y = design @ [5, 0.3, 40, -20] + rng.standard_normal(20_000)
    # Each row's covariates are a matrix.
    data = jaxem.Data(y, covariates=design.reshape(-1, 2, 2))
    result = jaxem.fit(REGRESSION, data, init={"slopes": np.zeros((2, 2)), "scale": 1.0})
    assert result.converged and result.n_evaluations < 60
    assert_allclose(result.params["slopes"].ravel(), np.linalg.lstsq(design, y)[0], atol=5e-3)
    assert_monotone(result, 0.1)


@pytest.mark.slow
def test_many_parameters_give_least_squares_without_a_dense_hessian():
    rng = np.random.default_rng(0)
    design = rng.standard_normal((1500, 300)) * np.geomspace(0.01, 100, 300)
    y = design @ rng.standard_normal(300) + rng.standard_normal(1500)
    start = {"slopes": np.zeros(300), "scale": y.std()}
    result = jaxem.fit(REGRESSION, jaxem.Data(y, covariates=design), init=start, method=jaxem.EM())
    assert result.converged
    assert_allclose(result.params["slopes"], np.linalg.lstsq(design, y)[0], atol=1e-4)
    assert_monotone(result, 1e-9)


def compute_laplace_log_density(params, x):
    return stats.laplace.logpdf(x, params["centres"], params["scales"])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 0.02), (np.float64, 1e-4)])
def test_density_with_a_kink_reaches_the_medians(dtype, tolerance):
    rng = np.random.default_rng(0)
    groups = 1000 * rng.laplace([[0], [40]], [[1], [2]], (2, 501))
    family = Custom(
        compute_laplace_log_density, {"centres": 0.0, "scales": 1.0}, {"scales": "positive"}
    )
    result = jaxem.fit(jaxem.Mixture(family, 2), groups.ravel(), key=key(), n_restarts=2)
    medians = np.median(groups, axis=1)
    deviations = np.abs(groups - medians[:, None]).mean(axis=1)
    expected = -501 * np.log(4 * np.e * deviations).sum()
    assert result.converged
    assert result.log_likelihood == approx(expected, abs=tolerance)


def compute_grid_log_joint(params, x, z):
    return jnp.log(params["mixing"][z]) + stats.norm.logpdf(x[0], 2.0 * z)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_weights_leave_and_reach_the_boundary_of_the_simplex(dtype):
    rng, model = (
        np.random.default_rng(1),
        jaxem.DiscreteLatent(compute_grid_log_joint, 5, {"mixing": "simplex"}),
    )
    x = rng.normal(2.0 * rng.choice([1, 2], 400))
    densities, expected = np.exp(-((x[:, None] - 2.0 * np.arange(5)) ** 2) / 2), np.full(5, 0.2)
    for _ in range(5000):
        expected = expected * np.mean(densities / (densities @ expected)[:, None], axis=0)
    for small_weight in (0.2, 1e-12):
        start = {"mixing": np.r_[1 - 4 * small_weight, np.full(4, small_weight)]}
        result = jaxem.fit(model, x, init=start)
        assert result.converged
        assert_allclose(result.params["mixing"], expected, atol=1e-3)
    assert jaxem.verify(model, result.params, x).ok


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_working_memory_does_not_grow_with_rows_times_states(dtype):
    row_count, state_count = 1_000_000, 50
    model = jaxem.DiscreteLatent(compute_grid_log_joint, state_count, {"mixing": "simplex"})
    start = {"mixing": np.full(state_count, 1 / state_count)}
    fit = jax.jit(lambda x: jaxem.fit(model, x, init=start, method=jaxem.EM()).params)
    compiled = fit.lower(jax.ShapeDtypeStruct((row_count, 1), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * row_count * state_count / 8


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_ill_conditioned_regression_continues_in_float64_but_a_redundant_one_does_not(dtype):
    rng = np.random.default_rng(0)
    u, noise = rng.standard_normal((2, 400))
    for column, expected_dtype in ((u + 2e4, np.float64), (1 + 0 * u, np.float32)):
        design = np.column_stack([np.ones(400), column])
        data, start = (
            jaxem.Data(u + noise, covariates=design),
            {"slopes": np.zeros(2), "scale": 1.0},
        )
        result = jaxem.fit(REGRESSION, data, init=start, method=jaxem.EM())
        residuals = u + noise - design @ np.linalg.lstsq(design, u + noise)[0]
        assert result.converged and result.objective.dtype == expected_dtype
        assert result.params["scale"] == approx(residuals.std(), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_traced_ill_conditioned_regression_is_not_reported_as_converged(dtype):
    u, noise = np.random.default_rng(0).standard_normal((2, 400))
    start = {"slopes": np.zeros(2), "scale": 1.0}
    fit = jax.jit(lambda data: jaxem.fit(REGRESSION, data, init=start, method=jaxem.EM()))
    for offset in (0, 2e3, 2e4, 1e5, 2e5, 5e5):
        result = fit(jaxem.Data(u + noise, covariates=np.column_stack([np.ones(400), u + offset])))
        assert result.converged == (offset == 0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_start_far_out_in_a_linear_tail_reaches_the_maximum(dtype):
    x = np.random.default_rng(0).logistic(50, 2, 300)
    model = jaxem.DiscreteLatent(
        lambda p, x, z: stats.logistic.logpdf(x[0], p["centre"], p["scale"]),
        1,
        {"scale": "positive"},
    )
    for scale in (1.0, 0.01):
        result = jaxem.fit(model, x, init={"centre": 0.0, "scale": scale})
        assert result.converged
        assert_allclose(jax.tree.leaves(result.params), scipy.stats.logistic.fit(x), rtol=1e-3)
