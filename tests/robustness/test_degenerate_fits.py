"""Point masses and isolated outliers are fitted; collapses on other values are not selected."""

import jax
import numpy as np
import pytest
from scipy import stats
from support import (
    FAITHFUL,
    SMALL_GRID,
    approx,
    get_batch_element,
    get_covariance_matrices,
    key,
    log_likelihood,
    make_mixture_params,
    mixture,
    stack,
)

import jaxem
from jaxem import HMM, Data, FitWarning, Mixture, Status, families

ROW_COUNT = 272
slow = pytest.mark.slow


def draw_states(rng, state_count):
    """Return a persistent state sequence, usable for mixtures and hidden Markov models."""
    jumps = (rng.random(ROW_COUNT) < 0.1) * rng.integers(1, state_count, ROW_COUNT)
    return np.cumsum(jumps) % state_count


def make_zero_state(rng):
    labels = draw_states(rng, 3)
    noise = np.array([[0, 0], [8, 1], [40, 1]])[labels] * rng.normal(size=(ROW_COUNT, 2))
    return np.round(np.array([[0, 0], [120, 7], [1800, 12]])[labels] + noise, 1), labels


def make_outliers(rng, count=1):
    labels = 1 + draw_states(rng, 2)
    x = 9 * labels[:, None] + rng.normal(size=(ROW_COUNT, 2))
    x[40 : 40 + count] = [150, -300] + 5 * rng.normal(size=(count, 2))
    labels[40 : 40 + count] = 0
    return x, labels


def make_indicator(rng):
    labels = draw_states(rng, 3)
    return np.column_stack([9 * labels + rng.normal(size=ROW_COUNT), labels == 0]), labels


def make_rare_indicator(rng):
    labels = np.where(np.arange(ROW_COUNT) % 17 == 0, 0, 1 + draw_states(rng, 2))
    values = np.array([0, 5, 14])[labels] + rng.normal(size=ROW_COUNT)
    return np.column_stack([values, labels == 0]), labels


def make_forward_filled(rng):
    x, labels = make_outliers(rng, 0)
    x[100:140], labels[100:140] = x[100], 0
    return x, labels


def make_exact_line(rng):
    labels = draw_states(rng, 3)
    x = 12 * labels[:, None] * [[1, -1]] + rng.normal(size=(ROW_COUNT, 2))
    return np.where(labels[:, None] == 0, x[:, :1] * [[1, 2]], x), labels


def assert_partition_recovered(model, result, data, labels):
    """Check convergence, the partition, and that the component of label 0 is flagged."""
    assert result.converged
    assert not result.flags.spurious.any()
    predicted = np.asarray(jaxem.predict(model, result.params, data))
    table = stats.contingency.crosstab(labels, predicted).count
    assert len(set(table.argmax(axis=1))) == len(table)
    assert table.max(axis=1).sum() >= 0.985 * len(labels)
    assert result.flags.at_bound[np.bincount(predicted[(labels == 0) & (predicted >= 0)]).argmax()]


@pytest.mark.parametrize(
    "make_data",
    [
        make_zero_state,
        make_outliers,
        make_indicator,
        make_rare_indicator,
        make_forward_filled,
        make_exact_line,
    ],
)
@slow
def test_gaussian_mixture_recovers_singular_component(make_data, dtype):
    for seed, scale, shift in (0, 1, 0), (1, 1e-3, 0), (2, 0.37, 11.1):
        x, labels = make_data(np.random.default_rng(seed))
        x = (scale * x + shift).astype(dtype)
        result = jaxem.fit(mixture(3), x, key=key(seed))
        assert_partition_recovered(mixture(3), result, x, labels)
        group_means = np.stack([x[labels == k].mean(axis=0, dtype=float) for k in range(3)])
        actual = np.sort(result.params.components.means, axis=0)
        np.testing.assert_allclose(actual, np.sort(group_means, axis=0), atol=0.05 * scale)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (HMM(families.Gaussian(), 3), np.float32),
        (mixture(3, "VEI"), np.float64),
        (Mixture(families.StudentT(), 3), np.float32),
        (Mixture(families.FactorAnalyzer(1), 3), np.float64),
        (Mixture(families.Product([families.Gaussian()] * 2, [0, 1]), 3), np.float32),
    ],
    ids=["hmm", "shared shape", "t", "factor analyser", "product"],
)
@slow
@pytest.mark.filterwarnings("ignore:.*n_factors is 1, but 2 columns")
def test_other_models_recover_singular_component(model, dtype):
    for make_data in make_zero_state, make_outliers, make_indicator:
        x, labels = make_data(np.random.default_rng(0))
        result = jaxem.fit(model, x.astype(dtype), key=key(), n_restarts=16)
        assert_partition_recovered(model, result, x.astype(dtype), labels)


@slow
def test_regression_recovers_exact_component(dtype):
    rng = np.random.default_rng(0)
    labels, covariate = draw_states(rng, 2), np.round(256 * rng.normal(3, 1, ROW_COUNT)) / 256
    model = Mixture(families.LinearRegression(), 2)
    for intercept, slope in (0, 0), (-2, 1.25):
        noisy = 10 + covariate + rng.normal(size=ROW_COUNT)
        y = np.where(labels == 0, intercept + slope * covariate, noisy)
        data = Data(y.astype(dtype), covariates=covariate.astype(dtype))
        result = jaxem.fit(model, data, key=key(), n_restarts=16)
        assert_partition_recovered(model, result, data, labels)
        (exact,) = result.flagged("at_bound")
        assert result.params.components.coefficients[exact] == approx([intercept, slope], abs=1e-4)


@slow
def test_autoregression_recovers_forward_filled_state(dtype):
    rng = np.random.default_rng(0)
    labels, y = draw_states(rng, 2), np.ones(ROW_COUNT, dtype)
    for step in range(1, ROW_COUNT):
        y[step] = 0.5 * y[step - 1] + rng.normal() if labels[step] else y[step - 1]
    model = HMM(families.Autoregressive(1), 2)
    # The regression above covers acceleration on an exact component.
    result = jaxem.fit(model, y, key=key(), n_restarts=8, method=jaxem.EM())
    assert_partition_recovered(model, result, y, labels)
    (exact,) = result.flagged("at_bound")
    assert result.params.emissions.coefficients[exact, 0] == approx([0, 1], abs=1e-4)


@pytest.mark.parametrize(
    ("family", "value", "dtype"),
    [(families.Gamma(), 3.3, np.float32), (families.Exponential(), 0, np.float64)],
    ids=["gamma", "exponential"],
)
@slow
def test_positive_families_recover_point_mass(family, value, dtype):
    rng = np.random.default_rng(0)
    is_mass = rng.random(ROW_COUNT) < 0.4
    x = np.where(is_mass, value, rng.exponential(20, ROW_COUNT)).astype(dtype)
    result = jaxem.fit(Mixture(family, 2), x, key=key(), n_restarts=16)
    assert result.converged
    (index,) = result.flagged("at_bound")
    assert result.params.weights[index] == approx(is_mass.mean(), abs=1e-3)


@slow
def test_groups_of_outliers_are_not_spurious(dtype):
    for count in 2, 4:
        x, labels = make_outliers(np.random.default_rng(0), count)
        result = jaxem.fit(mixture(3), x.astype(dtype), key=key())
        assert result.converged
        assert not result.flags.spurious.any()
        assert np.sort(result.params.weights) == approx(np.sort(np.bincount(labels)) / ROW_COUNT)


@slow
def test_data_of_only_point_masses_converge(dtype):
    x = np.array([[0.0, 1], [1, 1], [5, 2]], dtype)[np.arange(ROW_COUNT) % 3]
    result = jaxem.fit(mixture(3), x, key=key())
    assert result.converged
    assert result.flags.at_bound.all()
    np.testing.assert_allclose(result.params.components.means, x[:3], atol=1e-6)


@slow
def test_collapse_on_ordinary_or_rounded_values_is_not_selected(dtype):
    for seed in (0, 1) if dtype == np.float32 else (2,):
        rng = np.random.default_rng(seed)
        x = 4 * rng.integers(2, size=(ROW_COUNT, 1)) + rng.normal(size=(ROW_COUNT, 2))
        for rounded in x, np.round(x, 1), np.round(x):
            result = jaxem.fit(mixture(3), rounded.astype(dtype), key=key(seed))
            assert result.converged
            assert not result.flags.at_bound.any()
            assert result.excess_log_likelihood == 0


@slow
def test_component_narrower_than_grid_step_has_excess_log_likelihood(dtype):
    rng = np.random.default_rng(0)
    labels = np.arange(ROW_COUNT) % 3
    narrow = rng.choice([-1, 0, 1], ROW_COUNT, p=[0.04, 0.92, 0.04])
    first_column = np.where(labels == 0, narrow, np.round(9 * labels + rng.normal(size=ROW_COUNT)))
    x = np.column_stack([first_column, rng.normal(size=ROW_COUNT)]).astype(dtype)
    start = make_mixture_params([[0, 0], [9, 0], [18, 0]])
    result = jaxem.fit(mixture(3), x, init=start)
    assert result.converged and not result.flags.at_bound.any()
    # The excess is that of the peak density over 1, the reciprocal of the step.
    log_peak = stats.norm.logpdf(0, scale=narrow[labels == 0].std())
    assert result.excess_log_likelihood == approx(np.sum(labels == 0) * log_peak, rel=1e-3)


@slow
def test_levels_of_independent_binary_column_are_not_point_masses(dtype):
    rng = np.random.default_rng(0)
    labels = draw_states(rng, 3)
    x = np.column_stack([8 * labels + rng.normal(size=ROW_COUNT), rng.random(ROW_COUNT) < 0.4])
    result = jaxem.fit(mixture(3), x.astype(dtype), key=key())
    assert result.converged
    assert not result.flags.at_bound.any()


def start_with_spike(centre, variance):
    """Return the groups of `make_outliers`, and a narrow third component."""
    start = make_mixture_params([centre, [9, 9], [18, 18]])
    covariances = start.components.covariances * np.array([variance, 1, 1])[:, None, None]
    return start.replace(components=start.components.replace(covariances=covariances))


@slow
def test_narrow_init_is_accepted_only_on_outlier(dtype):
    x, labels = make_outliers(np.random.default_rng(0))
    x = x.astype(dtype)
    result = jaxem.fit(mixture(3), x, init=start_with_spike(x[40], 1))
    assert_partition_recovered(mixture(3), result, x, labels)
    assert result.log_likelihood == approx(log_likelihood(result.params, x), abs=0.01)
    x[40] = x[41] + 0.5
    with pytest.warns(FitWarning, match="collapsed"):
        jaxem.fit(mixture(3), x, init=start_with_spike(x[40], 1e-8))


@pytest.mark.parametrize("dtype", [np.float32])
@slow
def test_traced_fit_detects_collapse_per_data_set(dtype):
    x = make_outliers(np.random.default_rng(0))[0].astype(dtype)
    ordinary = x.copy()
    ordinary[40] = x[41] + 0.5
    centres = np.array([[40.7, -74], [51.5, -0.12], [35.7, 139.7]])
    noise = 1e-5 * np.random.default_rng(0).normal(size=x.shape)
    unresolved = (centres[np.arange(ROW_COUNT) % 3] + noise).astype(dtype)
    starts = [
        start_with_spike(x[40], 1),
        start_with_spike(ordinary[40], 1e-8),
        make_mixture_params(centres),
    ]
    fit_each = jax.vmap(lambda data, start: jaxem.fit(mixture(3), data, init=start))
    results = jax.jit(fit_each)(stack([Data(x), Data(ordinary), Data(unresolved)]), stack(starts))
    assert results.status[:2].tolist() == [Status.CONVERGED, Status.COLLAPSED]
    # A failed run still returns parameters that `predict` accepts.
    assert not results.converged[2]
    params = get_batch_element(results.params, 2)
    np.testing.assert_array_equal(
        get_covariance_matrices(params), get_covariance_matrices(params).mT
    )
    labels = jaxem.predict(mixture(3), params, unresolved)
    np.testing.assert_array_equal(labels, np.arange(ROW_COUNT) % 3)


@pytest.mark.parametrize("dtype", [np.float32])
@slow
@pytest.mark.optimized
def test_select_keeps_point_masses_and_rejects_rounding(dtype):
    for make_data in make_zero_state, make_outliers, make_indicator:
        x, labels = make_data(np.random.default_rng(0))
        model, result, _ = jaxem.select(SMALL_GRID, x.astype(dtype), key=key())
        assert model.n_components == 3
        assert_partition_recovered(model, result, x.astype(dtype), labels)
    rounded = np.round(FAITHFUL / [0.5, 5]).astype(dtype)
    assert not jaxem.select(SMALL_GRID, rounded, key=key()).result.flags.at_bound.any()


@pytest.mark.parametrize("dtype", [np.float32])
@slow
def test_bootstrap_accepts_point_masses_and_outliers(dtype):
    for make_data in make_zero_state, make_outliers:
        x = make_data(np.random.default_rng(0))[0].astype(dtype)
        params = jaxem.fit(mixture(3), x, key=key()).params
        samples = jaxem.bootstrap(mixture(3), params, x, key(), 100)
        assert samples.sound.mean() > 0.95
        largest = params.weights.argmax()
        weight = float(params.weights[largest])
        expected = np.sqrt(weight * (1 - weight) / ROW_COUNT)
        assert samples.standard_errors.weights[largest] == approx(expected, rel=0.25)


def make_items_and_total(rng):
    items = np.round(3 + 0.8 * rng.normal(size=(200, 1)) + 0.8 * rng.normal(size=(200, 4)))
    complete = np.column_stack([items, items.sum(axis=1)])
    return complete, np.where(rng.random(complete.shape) < 0.1, np.nan, complete)


@slow
def test_collinear_columns_with_missing_values_are_imputed(dtype):
    model = jaxem.MultivariateNormal()
    for seed, order in enumerate([[0, 1, 2, 3, 4], [4, 0, 1, 2, 3]]):
        complete, x = (a[:, order] for a in make_items_and_total(np.random.default_rng(seed)))
        x, determined = x.astype(dtype), np.isnan(x).sum(axis=1) == 1
        result = jaxem.fit(model, x, key=key())
        assert result.converged
        assert result.flags.rank == 4
        imputed = np.asarray(jaxem.impute(model, result.params, x))
        np.testing.assert_allclose(imputed[determined], complete[determined], atol=0.02)
    if dtype == np.float32:
        copies = np.asarray(jaxem.multiple_impute(model, result.params, x, key(), 5))
        np.testing.assert_allclose(copies[..., 0], copies[..., 1:].sum(axis=-1), atol=0.4)


@slow
@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (mixture(2), np.float32),
        (Mixture(families.StudentT(5), 2), np.float64),
        (HMM(families.Gaussian(), 2), np.float32),
        (jaxem.FactorAnalysis(2), np.float32),
        (jaxem.LinearGaussianSSM(1), np.float64),
    ],
    ids=["mixture", "t", "hmm", "factors", "ssm"],
)
def test_other_models_impute_collinear_columns(model, dtype):
    rng = np.random.default_rng(0)
    items = np.round(20 * draw_states(rng, 2)[:, None] + 4 * rng.normal(size=(ROW_COUNT, 4)))
    complete = np.column_stack([items, items[:, 0] + items[:, 1]])
    # At most one value of each row is missing, so that the other two terms determine it.
    x = np.where(np.arange(ROW_COUNT)[:, None] % 15 == np.arange(5), np.nan, complete).astype(dtype)
    result = jaxem.fit(model, x, key=key(), n_restarts=4)
    assert result.converged
    imputed = np.asarray(jaxem.impute(model, result.params, x, return_variance=True)[0])
    related = [0, 1, 4]
    np.testing.assert_allclose(imputed[:, related], complete[:, related], atol=0.1)


@pytest.mark.parametrize("dtype", [np.float32])
@slow
@pytest.mark.optimized
def test_select_totals_are_precise_on_many_rows(dtype):
    # The weights sum to about ten million, where float32 rounding error exceeds one nat.
    x = FAITHFUL.astype(dtype)
    data = Data(x, weights=np.full(ROW_COUNT, 40_000, dtype))
    _, result, table = jaxem.select(SMALL_GRID, data, key=key())
    weights = np.asarray(result.params.weights, float)
    expected = 40_000 * log_likelihood(result.params.replace(weights=weights / weights.sum()), x)
    assert table[0].log_likelihood == approx(expected, abs=0.01)
    single = stats.multivariate_normal(x.mean(0, float), np.cov(x.T.astype(float), bias=True))
    (single_row,) = (row for row in table if row.model == mixture(1))
    assert single_row.log_likelihood == approx(40_000 * single.logpdf(x).sum(), abs=0.1)
