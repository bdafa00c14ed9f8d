"""Real data against the fits of other tools."""

import json

import numpy as np
import pandas as pd
import pytest
from support import FAITHFUL, ROOT, approx, key, mixture

import jaxem
from jaxem import Data, Mixture, MultivariateNormal
from jaxem.families import Bernoulli, Categorical, Exponential, LinearRegression, StudentT

REFERENCE = json.loads((ROOT / "data/incomplete.json").read_text("utf-8"))
slow = pytest.mark.slow


def load_table(name):
    return pd.read_csv(ROOT / f"data/{name}.csv")


def fit_and_check_reference(model, data, reference, **options):
    result = jaxem.fit(model, data, key=key(), **options)
    assert result.converged
    tolerance = 1e-5 if result.objective.dtype == np.float64 else 5e-3
    assert result.log_likelihood == approx(reference["loglik"], abs=tolerance)
    return result.params


def assert_normal(x, reference, n_restarts=1):
    params = fit_and_check_reference(MultivariateNormal(), x, reference, n_restarts=n_restarts)
    errors = jaxem.standard_errors(MultivariateNormal(), params, x)
    np.testing.assert_allclose(errors.mean, reference["se_mean"], 1e-3)
    np.testing.assert_allclose(errors.covariance, reference["se_covariance"], 1e-3)


@slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_airquality_normal_matches_reference(dtype):
    assert_normal(load_table("airquality"), REFERENCE["airquality_mvn"], n_restarts=8)


@slow
def test_cholesterol_normal_matches_reference():
    directory = ROOT.parent / "shared/reference"
    if not directory.exists():
        pytest.skip("cholesterol.csv is not distributed with the project")
    reference = json.loads((directory / "values.json").read_text("utf-8"))["cholesterol_mvn"]
    assert_normal(pd.read_csv(directory / "data/cholesterol.csv"), reference)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_airquality_mixture_matches_reference(covariance):
    reference = REFERENCE["airquality_k2_missing"][covariance[:4]]
    fit_and_check_reference(mixture(2, covariance), load_table("airquality"), reference)


@slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_murray_saddle_is_classified_and_avoided_by_search(dtype):
    model, x, reference = MultivariateNormal(), load_table("murray"), REFERENCE["murray"]
    saddle = jaxem.fit(model, x, init=jaxem.NormalParams([0, 0], np.eye(2)), method=jaxem.EM())
    assert saddle.log_likelihood == approx(reference["saddle"]["loglik"], abs=1e-3)
    assert jaxem.classify_stationary_point(model, saddle.params, x).kind == "saddle"
    for seed in range(10):
        best = jaxem.fit(model, x, key=key(seed))
        assert best.objective == approx(reference["maximum_positive"]["loglik"], abs=1e-3)
        np.testing.assert_allclose(np.abs(best.params.covariance) * 3, [[8, 4], [4, 8]], 2e-2)


@pytest.mark.parametrize(
    ("family", "k"),
    [
        (Categorical(2), 3),
        pytest.param(Bernoulli(), 2, marks=pytest.mark.slow),
        pytest.param(Categorical(2), 4, marks=pytest.mark.slow),
    ],
)
def test_carcinoma_latent_classes_match_reference(family, k):
    model = Mixture(family, k)
    x = load_table("carcinoma") - 1
    reference = REFERENCE["carcinoma"][f"K{k}"]
    params = fit_and_check_reference(model, x, reference)
    assert jaxem.bic(model, params, x) == approx(reference["bic"], abs=1e-4)


@slow
@pytest.mark.parametrize("name", ["unequal", "equal"])
def test_tonedata_regression_mixture_matches_reference(name):
    tones, model = load_table("tonedata"), Mixture(LinearRegression(tied=name == "equal"), 2)
    data = Data(tones.tuned, covariates=tones.stretchratio)
    fit_and_check_reference(model, data, REFERENCE["tonedata"][f"{name}_variances"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "freedom"), [("fixed_nu", 4), ("free_nu", None)])
def test_stock_returns_student_t_matches_reference(name, freedom):
    model, reference = Mixture(StudentT(freedom), 1), REFERENCE["eustock_t"][name]
    components = fit_and_check_reference(
        model, load_table("eustock_returns"), reference, n_restarts=1
    ).components
    assert model.family.get_degrees_of_freedom(components) == approx(reference["nu"], 1e-4)


@pytest.mark.slow
def test_faithful_student_t_mixture_matches_reference():
    fit_and_check_reference(
        Mixture(StudentT(4), 2), FAITHFUL, REFERENCE["faithful_t_k2"], n_restarts=4
    )


@pytest.mark.slow
def test_censored_remission_times_match_reference():
    rows = load_table("gehan").query("treat == '6-MP'")
    model, data = Mixture(Exponential(), 1), Data(rows.time, censoring=rows.event == 0)
    params = fit_and_check_reference(
        model, data, reference := REFERENCE["gehan_exponential"], n_restarts=1
    )
    error = jaxem.standard_errors(model, params, data).components.rates / params.components.rates
    assert error == approx(reference["se_log_mean"], 1e-3)
    assert jaxem.convergence_rate(model, params, data) == approx(reference["em_rate"])

    model, data = MultivariateNormal(), Data(np.log(rows.time), censoring=rows.event == 0)
    params = fit_and_check_reference(
        model, data, reference := REFERENCE["gehan_normal"], n_restarts=1
    )
    errors = jaxem.standard_errors(model, params, data)
    assert errors.mean == approx(reference["se_coefficients"][0], 1e-3)
    assert errors.covariance / params.covariance / 2 == approx(reference["se_log_sd"], 1e-3)


@slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_motorettes_censored_regression_matches_reference(dtype):
    rows = load_table("motors")
    model = Mixture(LinearRegression(), 1)
    reference = REFERENCE["motors_normal"]
    inverse_temperature = 1000 / (rows.temp + 273.2)
    data = Data(np.log10(rows.time), covariates=inverse_temperature, censoring=rows.event == 0)
    params = fit_and_check_reference(model, data, reference, n_restarts=1)
    fit, errors = params.components, jaxem.standard_errors(model, params, data).components
    np.testing.assert_allclose(fit.coefficients[0], reference["coefficients"], 2e-3)
    np.testing.assert_allclose(errors.coefficients[0], reference["se_coefficients"], 2e-3)
    assert errors.variances / fit.variances / 2 == approx(reference["se_log_sd"], 1e-3)
