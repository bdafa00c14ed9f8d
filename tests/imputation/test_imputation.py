"""Imputation, conditioning and Rubin's rules."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from support import ROOT, approx, key
from support.family_cases import CASES

import jaxem
from jaxem import MultivariateNormal

NORMAL, AIR = MultivariateNormal(), pd.read_csv(ROOT / "data/airquality.csv")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32"])
def test_imputed_dataframes_keep_observed_values(dtype):
    dataframe = AIR.convert_dtypes().set_axis(AIR.index[::-1]).rename(columns={"Ozone": "<b>|O₃"})
    params = jaxem.fit(NORMAL, dataframe, key=key(), n_restarts=8).params
    filled, variances = jaxem.impute(NORMAL, params, dataframe, return_variance=True)
    copies = jaxem.multiple_impute(NORMAL, params, dataframe, key(), 20)
    is_observed = dataframe.notna().to_numpy()
    for table in (filled, *copies):
        assert table.index.equals(dataframe.index)
        assert table.columns.equals(dataframe.columns)
        assert table.Temp.dtype == "Int64"
        assert table.notna().all(axis=None)
        np.testing.assert_array_equal(
            table.to_numpy(float)[is_observed], AIR.to_numpy()[is_observed]
        )
    assert dataframe.isna().sum().sum() == 44
    assert (copies[0].to_numpy(float) != copies[1].to_numpy(float)).sum() == 44
    np.testing.assert_array_equal(variances.to_numpy() == 0, is_observed)
    polars_dataframe = pl.read_csv(ROOT / "data/airquality.csv", new_columns=list(dataframe))
    polars_filled = jaxem.impute(NORMAL, params, polars_dataframe)
    assert polars_filled.columns == list(dataframe)
    np.testing.assert_array_equal(polars_filled.to_numpy(), filled.to_numpy(float))


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("t", [1]),
        pytest.param("gaussian", [0], marks=pytest.mark.slow),
        pytest.param("categorical", [1, 3], marks=pytest.mark.slow),
        ("product", [0, 2]),
    ],
)
def test_conditional_density_equals_joint_divided_by_marginal(name, kept):
    case = CASES[name]
    x = case.fields()["x"]
    row = np.where(np.isin(np.arange(x.shape[1]), kept), np.nan, x[0])
    model, params = jaxem.condition(case.model(False), case.params, row)
    joint, marginal = (
        np.logaddexp.reduce(case.log_joint(case.params, rows), axis=1)
        for rows in (np.where(np.isnan(row), x, row), row[None])
    )
    np.testing.assert_allclose(
        jaxem.score_samples(model, params, x[:, kept]), joint - marginal, 1e-9
    )


def test_rubins_rules_match_closed_form():
    # The within- and between-imputation variances are 0.5 and 1, so the total variance is 0.5 +
    # (4/3) 1, of which the fraction 8/11 is due to missing values.
    pooled = jaxem.pool([1, 2, 3], [0.4, 0.5, 0.6])
    expected_df = 2 * (1 + 3 / 8) ** 2
    assert (pooled.estimate, pooled.standard_error**2) == approx((2, 11 / 6))
    assert pooled.degrees_of_freedom == approx(expected_df)
    assert pooled.missing_information == approx((8 / 3 + 2 / (expected_df + 3)) / (11 / 3))
    assert pooled.interval() == approx(stats.t.interval(0.95, expected_df, 2, (11 / 6) ** 0.5))
    small_sample = jaxem.pool([1, 2, 3], [0.4, 0.5, 0.6], degrees_of_freedom=10)
    assert 1 / small_sample.degrees_of_freedom == approx(1 / expected_df + 13 / 110 / (3 / 11))
    assert jaxem.pool([2, 2], [4, 4]).interval() == approx(stats.norm.interval(0.95, 2, 2))
    with pytest.raises(ValueError, match="at least 2 imputations"):
        jaxem.pool([1], [1])


def compute_maximum(x):
    """Return the maximum-likelihood normal for two columns, of which the first is complete."""
    u, v = x[~np.isnan(x[:, 1])].T
    (slope, intercept), mean, variance = np.polyfit(u, v, 1), x[:, 0].mean(), x[:, 0].var()
    covariance = variance * np.outer([1, slope], [1, slope]) + np.diag([0, np.var(v - slope * u)])
    return jaxem.NormalParams(np.array([mean, intercept + slope * mean]), covariance)


@pytest.mark.slow
@pytest.mark.optimized
def test_pooled_intervals_have_nominal_coverage_when_missing_at_random():
    rng, n, trials = np.random.default_rng(0), 200, 1000
    x = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], (trials, n))
    x[rng.random((trials, n)) < 1 / (1 + np.exp(0.3 - 1.5 * x[..., 0])), 1] = np.nan

    draw_copies = jax.jit(lambda params, x, key: jaxem.multiple_impute(NORMAL, params, x, key, 10))
    copies = [draw_copies(compute_maximum(data), data, key(seed)) for seed, data in enumerate(x)]
    y = np.stack(copies, axis=1)[..., 1]
    pooled = jaxem.pool(y.mean(axis=2), y.var(axis=2, ddof=1) / n, degrees_of_freedom=n - 1)
    low, high = pooled.interval()
    assert 0.93 <= np.mean((low < 0) & (high > 0)) <= 0.97
    assert np.nanmean(x[..., 1]) < -0.2  # The complete-case mean is strongly biased.
