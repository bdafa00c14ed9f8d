"""Parameters that the data cannot identify are reported, and have no finite interval."""

import jax
import numpy as np
import pandas as pd
import pytest
from support import key

import jaxem
from jaxem import families

ROW_COUNT, NAMES = 120, list("abcd")
rng = np.random.default_rng(0)
LABELS = np.arange(ROW_COUNT) % 2
COMPLETE = rng.standard_normal((ROW_COUNT, 1)) + rng.standard_normal((ROW_COUNT, 4))
CLUSTERED = COMPLETE + 12 * LABELS[:, None]
NORMAL = jaxem.MultivariateNormal()
PRODUCT = families.Product([families.Gaussian()] * 2, [[3, 2], [0, 1]])
slow = pytest.mark.slow
float32_only = pytest.mark.parametrize("dtype", [np.float32])


def keep_first_values(x, count):
    """Return a frame in which column d has only `count` observed values."""
    frame = pd.DataFrame(x, columns=NAMES)
    frame.loc[count:, "d"] = np.nan
    return frame


def separate_first_columns(x):
    """Return a frame in which columns a and b are never observed together."""
    frame = pd.DataFrame(x, columns=NAMES)
    frame.loc[:59, "a"], frame.loc[60:, "b"] = np.nan, np.nan
    return frame


def fit_with_warning(model, data, pattern, **options):
    with pytest.warns(jaxem.FitWarning, match=pattern):
        return jaxem.fit(model, data, key=key(), **{"n_restarts": 2, "max_iter": 300} | options)


def assert_sparse_column_is_reported(model, frame, entry, **options):
    result = fit_with_warning(model, frame, "too few observed values in column 'd'", **options)
    assert result.status == jaxem.Status.COLLAPSED
    assert entry in result.unidentified
    _, variances = jaxem.impute(model, result.params, frame, return_variance=True)
    np.testing.assert_array_equal(variances["d"], [0] * 2 + [np.inf] * (len(frame) - 2))


def test_sparse_column_is_reported_by_name(dtype):
    assert_sparse_column_is_reported(NORMAL, keep_first_values(COMPLETE, 2), "mean[3]")


@slow
@pytest.mark.parametrize(
    ("model", "separation", "entry", "dtype"),
    [
        (jaxem.FactorAnalysis(2), 0, "loadings[3, 0]", np.float32),
        (jaxem.Mixture(families.StudentT(5), 2), 12, "components.locations[1, 3]", np.float64),
    ],
    ids=["factors", "t"],
)
def test_accelerated_fit_reports_sparse_column(model, separation, entry, dtype):
    """These share their programs with `test_other_models_impute_collinear_columns`."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((272, 1)) + rng.standard_normal((272, 5))
    frame = pd.DataFrame(x + separation * (np.arange(272) % 2)[:, None], columns=[*NAMES, "e"])
    frame.loc[2:, "d"] = np.nan
    assert_sparse_column_is_reported(model, frame, entry, max_iter=20)


@slow
@pytest.mark.parametrize(
    ("model", "x", "entry", "dtype"),
    [
        (jaxem.Mixture(PRODUCT, 2), CLUSTERED, "components.0.means[1, 0]", np.float32),
        (jaxem.HMM(families.Gaussian(), 2), CLUSTERED, "emissions.means[0, 3]", np.float64),
        (jaxem.LinearGaussianSSM(1), COMPLETE, "emissions.matrix[3, 0]", np.float32),
    ],
    ids=["product", "hmm", "ssm"],
)
def test_other_models_report_sparse_column(model, x, entry, dtype):
    # The report depends only on the data, and unaccelerated EM compiles faster.
    options = {"method": jaxem.EM(), "n_restarts": 1, "max_iter": 20}
    assert_sparse_column_is_reported(model, keep_first_values(x, 2), entry, **options)


def test_sparse_column_threshold_is_its_coefficient_count(dtype):
    """Four coefficients fit four values exactly, but not twelve."""
    fit_with_warning(NORMAL, keep_first_values(COMPLETE, 4), "column 'd'")
    result = jaxem.fit(
        NORMAL, keep_first_values(COMPLETE, 12), key=key(), n_restarts=2, max_iter=300
    )
    assert result.unidentified == []


@slow
@float32_only
def test_traced_fit_with_sparse_column_is_not_converged(dtype):
    def get_status(x):
        return jaxem.fit(NORMAL, x, key=key(), n_restarts=1, method=jaxem.EM()).status

    batch = np.stack([keep_first_values(COMPLETE, count) for count in (4, 60)])
    statuses = jax.jit(jax.vmap(get_status))(batch)
    assert statuses.tolist() == [jaxem.Status.COLLAPSED, jaxem.Status.CONVERGED]


@slow
def test_disjoint_columns_are_reported_and_not_imputed(dtype):
    frame = separate_first_columns(COMPLETE)
    result = fit_with_warning(NORMAL, frame, "columns 'a', 'b' are never observed together")
    assert result.unidentified == ["covariance[0, 1]", "covariance[1, 0]"]
    with pytest.raises(ValueError, match="never observed together"):
        jaxem.multiple_impute(NORMAL, result.params, frame, key())


@slow
@float32_only
def test_disjoint_columns_have_no_interval_for_their_covariance(dtype):
    frame = separate_first_columns(COMPLETE)
    params = fit_with_warning(NORMAL, frame, "never observed together").params
    expected = np.zeros((4, 4), bool)
    expected[0, 1] = expected[1, 0] = True
    errors = jaxem.standard_errors(NORMAL, params, frame)
    np.testing.assert_array_equal(np.isnan(errors.covariance), expected)
    lower, _ = jaxem.bootstrap(NORMAL, params, frame, key(), 29, method=jaxem.EM()).interval()
    np.testing.assert_array_equal(np.isnan(lower.covariance), expected)
    assert np.isfinite(lower.mean).all()


@slow
@float32_only
def test_traced_imputation_finds_unidentified_columns_only_in_the_fitted_data(dtype):
    @jax.jit
    def find_infinite_columns(params, x):
        return np.inf == jaxem.impute(NORMAL, params, x, return_variance=True)[1].max(axis=0)

    def fit_params(x):
        return jaxem.fit(NORMAL, x, key=key(), n_restarts=2, max_iter=300).params

    disjoint, sparse = separate_first_columns(COMPLETE), keep_first_values(COMPLETE, 4)
    identified_params = fit_params(keep_first_values(COMPLETE, 60))
    for frame, expected in [(disjoint, [0, 1]), (sparse, [3])]:
        with pytest.warns(jaxem.FitWarning):
            params = fit_params(frame)
        assert np.flatnonzero(find_infinite_columns(params, frame.to_numpy())).tolist() == expected
        assert not find_infinite_columns(identified_params, frame.to_numpy()).any()
    assert not find_infinite_columns(identified_params, np.full_like(COMPLETE, np.nan)).any()


@slow
def test_prior_identifies_disjoint_columns():
    frame = separate_first_columns(COMPLETE)
    result = jaxem.fit(
        jaxem.with_weak_prior(NORMAL, frame), frame, key=key(), n_restarts=1, method=jaxem.EM()
    )
    assert result.converged and result.unidentified == []


@slow
@pytest.mark.parametrize(
    ("family", "leaf", "dtype"),
    [(families.Gaussian("tied"), "means", np.float32), (families.Poisson(), "rates", np.float64)],
    ids=["tied", "poisson"],
)
def test_column_missing_from_one_component_is_reported(family, leaf, dtype):
    x = np.random.default_rng(1).poisson(5 + 40 * LABELS[:, None], (ROW_COUNT, 4)).astype(float)
    x[LABELS == 1, 3] = np.nan
    model, pattern = jaxem.Mixture(family, 2), "a component has too few .* column 3"
    result = fit_with_warning(model, x, pattern, method=jaxem.EM())
    assert result.unidentified == [f"components.{leaf}[1, 3]"]


@slow
def test_excess_factors_are_reported(dtype):
    """Four columns have 10 covariances; two factors and the noise have 11 parameters."""
    model = jaxem.FactorAnalysis(2)
    result = fit_with_warning(
        model, COMPLETE, "n_factors is 2, but 4 columns identify at most 1", method=jaxem.EM()
    )
    if dtype == np.float32:
        errors = jaxem.standard_errors(model, result.params, COMPLETE)
        assert np.isnan(errors.uniquenesses).all() and np.isnan(errors.loadings).all()


@slow
def test_excess_latent_classes_are_reported(dtype):
    """Three binary columns have 7 free probabilities; three classes have 11 parameters."""
    x = (COMPLETE[:, :3] > 0).astype(float)
    fit_with_warning(
        jaxem.Mixture(families.Bernoulli(), 3), x, "identify at most 2", method=jaxem.EM()
    )
