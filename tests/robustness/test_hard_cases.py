"""Inputs on which EM implementations commonly fail, under default settings."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats
from support import (
    alternate_dtypes,
    approx,
    assert_trees_close,
    em_step,
    get_covariance_matrices,
    init_from_partition,
    key,
    log_joint,
    log_likelihood,
    make_mixture_params,
    make_two_groups,
    mixture,
    variances,
)

import jaxem
from jaxem import Status

# Data of this many rows and two columns share their programs with the fits to Old Faithful.
ROW_COUNT = 272


def fit_two_components(x, labels, covariance="full"):
    model = mixture(2, covariance)
    result = jaxem.fit(model, x, key=key())
    assert result.converged
    np.testing.assert_array_equal(jaxem.predict(model, result.params, x), labels)
    return result


def group_variances(x, labels):
    return np.stack([np.asarray(x, float)[labels == k].var(axis=0) for k in np.unique(labels)])


@pytest.mark.parametrize(
    ("scale", "shift"), [(1, 0), (1, 1e4), (1, -1e5), (1e-4, 0), (1e-12, 0), ([1e9, 1e-9], 0)]
)
@pytest.mark.slow
def test_fit_is_equivariant_to_scale_and_shift(scale, shift, dtype):
    x, labels = make_two_groups(n=ROW_COUNT)
    x = (x * scale + shift).astype(dtype)
    result = fit_two_components(x, labels)
    np.testing.assert_allclose(variances(result.params), group_variances(x, labels), rtol=1e-3)
    assert not result.flags.at_bound.any()
    assert result.flags.rank == 2
    assert result.log_likelihood == approx(log_likelihood(result.params, x), rel=1e-6)
    assert jaxem.verify(mixture(2), result.params, x).ok


@pytest.mark.slow
def test_variances_are_accurate_at_timestamp_offset(dtype):
    x, labels = make_two_groups(n=ROW_COUNT)
    result = fit_two_components(x + 1.7e9, labels)
    np.testing.assert_allclose(variances(result.params), group_variances(x, labels), rtol=1e-3)
    assert jaxem.verify(mixture(2), result.params, x + 1.7e9).ok


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["sums", "offset", "copies", "rounded", "constant first"])
@pytest.mark.slow
def test_collinear_columns_are_reported_and_fitted_accurately(kind, seed, dtype):
    x, labels = make_two_groups(seed)
    a, b = 100 * x.T
    columns = {
        "sums": [a, b, a + b, a - b],
        "offset": [a + 1e5, b, 0.3 * a + 0.7 * b - 4e4, a],
        "copies": [a, a, b, -b],
        "rounded": [a, b, np.round(a + b, 2), a - b],
        "constant first": [0 * a, a, 3 * a + 1, b],
    }[kind]
    x = np.column_stack(columns).astype(dtype)
    result = fit_two_components(x, labels)
    assert result.flags.rank == (3 if kind == "rounded" and dtype == np.float64 else 2)
    assert result.flags.at_bound.all()
    assert not result.flags.spurious.any()
    assert np.linalg.eigvalsh(get_covariance_matrices(result.params)).min() > 0
    np.testing.assert_allclose(variances(result.params), group_variances(x, labels), 5e-3, 1e-9)
    assert jaxem.verify(mixture(2), result.params, x).ok


@pytest.mark.slow
@alternate_dtypes(["full", "tied", "spherical", "diagonal"], "covariance")
def test_constant_column_is_reported(covariance, dtype):
    for value in (7.0, 0.0, 0.1):
        x, labels = with_third_column(lambda a, b, e, value=value: 0 * a + value, float, 8)
        result = fit_two_components(x, labels, covariance)
        assert result.flags.constant_columns.tolist() == [False, False, True, False]
        assert "constant columns: [2]" in str(result)


@pytest.mark.parametrize("n", [1500, 9001], ids=["centred", "fast"])
@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_covariances_are_accurate_for_distant_groups(n, dtype):
    rng = np.random.default_rng(1)
    for distant_mean in ([3e3, 3e3], [200, 2e4], [-5e4, 0]):
        means, labels = np.array([[0, 0], [4, 4], distant_mean]), rng.integers(3, size=n)
        x = (means[labels] + rng.standard_normal((n, 2))).astype(dtype)
        result = jaxem.fit(mixture(3), x, init=make_mixture_params(means))
        assert result.converged
        assert result.flags.rank == 2
        np.testing.assert_allclose(variances(result.params), 1, atol=0.25)
        np.testing.assert_allclose(
            get_covariance_matrices(result.params), em_step(result.params, x)[2], atol=1e-3
        )


@pytest.mark.optimized
def test_log_likelihood_sum_is_accurate_to_four_ulps(dtype):
    rng = np.random.default_rng(0)
    x = (3 * rng.integers(2, size=(200_000, 1)) + rng.standard_normal((200_000, 1))).astype(dtype)
    params = make_mixture_params([[0], [3]])
    expected = log_likelihood(params, x)
    tolerance = 4 * float(np.spacing(dtype(abs(expected))))
    assert jaxem.log_likelihood(mixture(2), params, x) == approx(expected, abs=tolerance)
    assert jaxem.e_step(mixture(2), params, x)[1] == approx(expected, abs=tolerance)


@pytest.mark.parametrize("spike", [7.0, 0.0])
def test_collapsed_restart_is_flagged_and_not_selected(spike, dtype):
    x = np.repeat([0.0, 3.0], [50, 56]) + np.random.default_rng(0).standard_normal(106)
    x[100:] = 7
    result = jaxem.fit(mixture(2), x - 7 + spike, key=key(), n_restarts=64)
    runs = result.restarts
    narrow = np.asarray(runs.params.components.covariances).min(axis=(1, 2, 3)) < 0.01
    assert narrow.any()
    assert (runs.status[narrow] == Status.COLLAPSED.value).all()
    assert np.isfinite(runs.log_likelihood).all()
    assert result.converged
    assert variances(result.params).min() > 0.01


def test_too_few_distinct_rows_raise(dtype):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 2))[rng.integers(3, size=90)]
    with pytest.raises(ValueError, match="3 distinct rows but n_components is 5"):
        jaxem.fit(mixture(5), x, key=key())


@pytest.mark.slow
@pytest.mark.parametrize("distance", [500, 14])
@pytest.mark.parametrize("dtype", [np.float32])
def test_empty_component_keeps_parameters(distance, dtype):
    x, labels = make_two_groups(n=ROW_COUNT)
    start = make_mixture_params([[0, 0], [6, 6], [distance, distance]])
    result = jaxem.fit(mixture(3), x, init=start)
    assert result.converged
    assert result.flags.empty.tolist() == [False, False, True]
    np.testing.assert_array_equal(result.params.components.means[2], [distance, distance])
    np.testing.assert_array_equal(get_covariance_matrices(result.params)[2], np.eye(2))
    np.testing.assert_allclose(variances(result.params)[:2], group_variances(x, labels), rtol=1e-3)
    assert jaxem.verify(mixture(3), result.params, x).ok


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [np.float32])
def test_slowly_converging_fit_reaches_maximum(seed, dtype):
    rng = np.random.default_rng(seed)
    x = 2.2 * (rng.random(3000) < 0.15) + rng.standard_normal(3000)

    def loss(v):
        weights = special.log_softmax([0, v[0]])
        joint = stats.norm.logpdf(x[:, None], v[1:3], np.exp(v[3:])) + weights
        return -special.logsumexp(joint, axis=1).sum()

    maximum = -optimize.minimize(loss, [-1.7, 0, 2.2, 0, 0]).fun
    result = jaxem.fit(mixture(2), x, key=key())
    assert result.converged
    assert log_likelihood(result.params, x) > maximum - 0.002


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_component_order_is_independent_of_seed(dtype):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=ROW_COUNT)
    x = labels[:, None] * [10, -3] + rng.standard_normal((ROW_COUNT, 2))
    for seed in range(8):
        params = jaxem.fit(mixture(3), x, key=key(seed)).params
        np.testing.assert_array_equal(jaxem.predict(mixture(3), params, x), labels)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_counts_equal_repeated_rows(dtype):
    x, counts, model = make_two_groups(n=180)[0], np.arange(180) % 4, mixture(2)
    datasets = jaxem.Data(x, weights=counts), np.repeat(x, counts, axis=0)
    weighted, repeated = (
        jaxem.fit(model, data, init=make_mixture_params([[1, 1], [5, 5]])) for data in datasets
    )
    tolerance = 1e-4 if dtype == np.float32 else 1e-7
    assert_trees_close(weighted.params, repeated.params, tolerance)
    for criterion in (jaxem.log_likelihood, jaxem.bic, jaxem.icl):
        assert_trees_close(
            *(criterion(model, weighted.params, data) for data in datasets), tolerance
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_variances_are_computed_about_fixed_means(dtype):
    x = make_two_groups(5, ROW_COUNT)[0]
    start, fixed = make_mixture_params([[1, 1], [7, 7]]), ("components.means",)
    result = jaxem.fit(mixture(2), x, init=start, fixed=fixed)
    assert result.converged
    np.testing.assert_array_equal(result.params.components.means, start.components.means)
    r = special.softmax(log_joint(result.params, x), axis=1)
    expected = [np.average((x - 6 * k - 1) ** 2, axis=0, weights=r[:, k]) for k in range(2)]
    np.testing.assert_allclose(variances(result.params), expected, rtol=1e-3)
    np.testing.assert_allclose(expected, 2, atol=0.4)
    assert jaxem.verify(mixture(2), result.params, x, fixed=fixed).ok
    assert not jaxem.verify(mixture(2), result.params, x).ok


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_working_memory_does_not_grow_with_the_rows(dtype):
    start = make_mixture_params(np.random.default_rng(0).standard_normal((32, 32)))

    def memory(n):
        fit = jax.jit(lambda x: jaxem.fit(mixture(32), x, init=start).params)
        compiled = fit.lower(jax.ShapeDtypeStruct((n, 32), dtype)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    # The data take 128 MB, and so would the responsibilities.
    assert memory(1_000_000) < 4e7


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [np.float32])
def test_many_restarts_in_many_dimensions_do_not_hang(dtype):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=500)
    x = 3 * labels[:, None] + rng.standard_normal((500, 64))
    result = jaxem.fit(mixture(2), x, key=key(), n_restarts=16)
    np.testing.assert_array_equal(jaxem.predict(mixture(2), result.params, x), labels)
    assert jaxem.verify(mixture(2), result.params, x).ok


def with_third_column(make, dtype, distance=3):
    rng = np.random.default_rng(0)
    labels, noise = rng.integers(2, size=600), rng.standard_normal((600, 4))
    x = noise[:, :2] + distance * labels[:, None]
    return np.column_stack([x, make(*x.T, noise[:, 2]), noise[:, 3]]).astype(dtype), labels


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda a, b, e: 0 * a + 7, lambda a, b, e: a + b], ids=["7", "sum"]
)
def test_start_below_variance_floor_of_redundant_column_converges(make, dtype):
    x, labels = with_third_column(make, dtype)
    result = jaxem.fit(mixture(2), x, init=init_from_partition(mixture(2), x, labels))
    refit = jaxem.fit(mixture(2), x, init=result.params)
    assert result.converged
    assert refit.converged


@pytest.mark.slow
def test_nearly_collinear_column_has_full_rank(dtype):
    x = with_third_column(lambda a, b, e: a + 0.01 * e, dtype, 6)[0]
    result = jaxem.fit(mixture(2), x, key=key())
    assert result.flags.rank == 4
    updated_params = make_mixture_params(np.zeros((2, 4)))
    updated_params = jax.tree.unflatten(
        jax.tree.structure(updated_params), em_step(result.params, x)
    )
    assert log_likelihood(result.params, x) > log_likelihood(updated_params, x) - 0.01
    if dtype == np.float32:
        x = with_third_column(lambda a, b, e: a + 1e-3 * e, dtype, 6)[0]
        assert jaxem.fit(mixture(2), x, key=key()).flags.rank == 4


def test_redundant_column_keeps_its_variance_in_distant_groups(dtype):
    x, labels = with_third_column(lambda a, b, e: a + b, dtype, 3000)
    result = fit_two_components(x, labels)
    np.testing.assert_allclose(variances(result.params), group_variances(x, labels), rtol=0.03)


@pytest.mark.parametrize("dtype", [np.float32])
def test_large_constant_column_does_not_distort_spherical_variance(dtype):
    x, labels = with_third_column(lambda a, b, e: 0 * a + 20240101, float, 8)
    result = fit_two_components(x, labels, "spherical")
    expected = group_variances(x, labels).mean(axis=1)
    np.testing.assert_allclose(result.params.components.covariances, expected, rtol=1e-3)


def test_verify_fails_a_component_that_is_about_to_collapse(dtype):
    x = make_two_groups(n=ROW_COUNT)[0]
    x[7] = 1e5
    params = make_mixture_params([[3, 3], [1e5, 1e5]], 9).replace(
        weights=[1 - 1 / ROW_COUNT, 1 / ROW_COUNT]
    )
    params = jaxem.em_step(mixture(2), params, x, fixed="components.covariances")
    assert jaxem.verify(mixture(2), params, x).fixed_point == np.inf


def test_padding_that_overflows_is_still_ignored(dtype):
    x = np.vstack([1e-12 * make_two_groups()[0], [[1e9, 1e9], [-1e9, 0]]])
    result = jaxem.fit(
        mixture(2), jaxem.Data(x, weights=np.arange(602) < 600), key=key(), n_restarts=2
    )
    assert result.converged
    np.testing.assert_allclose(variances(result.params), 1e-24, rtol=0.2)
