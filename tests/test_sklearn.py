"""The estimators follow scikit-learn's conventions and match its estimators."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import decomposition, mixture
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from support import FAITHFUL, approx, load, record_compilations

import jaxem
from jaxem.sklearn import EMImputer, FactorAnalysis, GaussianMixture

# JAX's default, under which the estimators must still keep float64.
pytestmark = pytest.mark.parametrize("dtype", [np.float32])


def test_importing_jaxem_loads_no_optional_library(dtype):
    code = (
        "import sys, jaxem; print({'matplotlib', 'pandas', 'polars', 'sklearn'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxem.FitWarning")  # The checks fit noise, or a few rows.
@pytest.mark.parametrize("kind", [GaussianMixture, EMImputer, FactorAnalysis])
def test_estimator_passes_check_estimator(kind, dtype):
    results = check_estimator(kind(n_init=1), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35


def test_mixture_matches_scikit_learn(dtype):
    estimator = GaussianMixture(2, covariance_type="tied", n_init=1, random_state=0).fit(FAITHFUL)
    options = {
        "covariance_type": "tied",
        "reg_covar": 0,
        "tol": 1e-14,
        "means_init": estimator.means_,
    }
    reference = mixture.GaussianMixture(2, **options).fit(FAITHFUL)
    assert estimator.covariances_ == approx(reference.covariances_, 1e-6)
    assert estimator.predict_proba(FAITHFUL) == approx(reference.predict_proba(FAITHFUL), abs=1e-6)
    assert estimator.bic(FAITHFUL) == approx(reference.bic(FAITHFUL), 1e-10)
    assert estimator.sample(5000)[0].mean(axis=0) == approx(FAITHFUL.mean(axis=0), 0.02)


def test_fitted_parameters_keep_column_names(dtype):
    frame = pd.DataFrame(FAITHFUL, columns=["eruption", "wait"])
    fitted = GaussianMixture(2, covariance_type="tied", n_init=1, random_state=0).fit(frame)
    swapped = frame[["wait", "eruption"]]
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(swapped)
    loaded = pickle.loads(pickle.dumps(fitted))
    labels = jaxem.predict(loaded.model_, loaded.params_, swapped)
    np.testing.assert_array_equal(labels, fitted.predict(frame))


@pytest.mark.slow
def test_factor_analysis_matches_scikit_learn(dtype):
    x = load("holzinger_swineford")
    estimator = FactorAnalysis(3, rotation="varimax", n_init=1, random_state=0).fit(x)
    reference = decomposition.FactorAnalysis(3, tol=1e-10, svd_method="lapack").fit(x)
    assert estimator.noise_variance_ == approx(reference.noise_variance_, 1e-4)
    actual, expected = (
        fitted.transform(x) @ fitted.components_ for fitted in (estimator, reference)
    )
    assert actual == approx(expected, abs=1e-4)


@pytest.mark.slow
def test_imputer_supports_grid_search_in_pipeline(dtype):
    frame = pd.DataFrame(FAITHFUL[:250], columns=["eruption", "wait"])
    frame.iloc[::3, 0] = np.nan
    pipeline = make_pipeline(EMImputer(n_init=1, random_state=0), LinearRegression())
    search = GridSearchCV(pipeline, {"emimputer__n_components": [1, 2]}, cv=3)
    search.fit(frame, FAITHFUL[:250, 0])
    assert search.best_params_ == {"emimputer__n_components": 2}  # The two kinds of eruption.
    imputer = search.best_estimator_[0].set_output(transform="pandas")
    with record_compilations() as compiled:
        filled = imputer.fit_transform(frame[:201])
    assert not compiled and list(filled) == list(frame) and not filled.isna().any(axis=None)
    assert "eruption" in str(imputer.result_)
    assert filled.iloc[1::3].equals(frame[1:201:3])
