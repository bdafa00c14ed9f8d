"""Values outside a family's support, and parameters on the boundary of their range."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import digamma
from support import DEATH_MAXIMUM, POISSON_MIXTURE, approx, death_notices, death_start, key

import jaxem
from jaxem import Data, Mixture, priors
from jaxem import families as f
from jaxem.numerics import special

slow = pytest.mark.slow


def make_dataframe(cell):
    return pd.DataFrame({"first": [1, 1, 1, np.nan], "second": [1, 1, cell, 1]})


@pytest.mark.parametrize(
    ("family", "cell", "message"),
    [
        (f.Poisson(), -1, "must hold counts"),
        (f.Poisson(), 0.5, "must hold counts"),
        (f.Multinomial(), 0.5, "must hold counts"),
        (f.Bernoulli(), 2, "must hold 0 or 1"),
        (f.Binomial(5), 6, "must hold whole numbers from zero"),
        (f.Categorical(4), 9, "has an unknown category"),
        (f.Categorical(4), -1, "has an unknown category"),
        (f.Exponential(), -1, "must hold values of zero or more"),
        (f.Gamma(), 0, "must hold positive values"),
        (f.Product([f.Poisson(), f.Exponential()], [1, 0]), 0.5, "must hold counts"),
    ],
)
@pytest.mark.usefixtures("no_precompilation")
def test_value_outside_the_support_names_its_column(family, cell, message):
    with pytest.raises(ValueError, match=f"column 'second' of x {message}"):
        jaxem.fit(Mixture(family, 1), make_dataframe(cell), key=key(), n_restarts=1)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        (
            f.Gaussian(),
            {"x": make_dataframe(2).assign(first=np.nan)},
            "'first' of x has nothing observed",
        ),
        (
            f.LinearRegression(),
            {"covariates": make_dataframe(2)},
            "missing value at row 3, column 'first'",
        ),
        (
            f.LinearRegression(),
            {"covariates": make_dataframe(2).fillna(1)},
            "'first' of covariates is const",
        ),
        (f.LinearRegression(), {"x": make_dataframe(2)}, "one response, but x has 2 columns"),
        (f.Gaussian(), {"covariates": [1, 2, 3, 4]}, "no part of this model uses"),
        (f.Poisson(), {"censoring": [0, 1, 0, 0]}, "column 0 of x is censored"),
        (f.Exponential(), {"censoring": [0, 2, 0, 0]}, "censoring must be 0, 1 or −1"),
        (f.Poisson(), {"labels": [0, 1, -1, 0]}, "labels must be whole numbers from 0 to 0"),
        (f.Poisson(), {"labels": [0, 0]}, "labels has shape"),
        (f.Exponential(), {"censoring": [1, 1, 1, 1]}, "censored on one side throughout"),
        (f.Binomial(), {}, "needs n_trials"),
    ],
)
@pytest.mark.usefixtures("no_precompilation")
def test_invalid_data_fields_raise(family, fields, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(Mixture(family, 1), Data(**{"x": [1, 2, 3, 5]} | fields), key=key(), n_restarts=1)


@pytest.mark.usefixtures("no_precompilation")
def test_prior_must_be_conjugate_and_have_a_mode():
    with pytest.raises(ValueError, match="concentration of a Dirichlet prior must be at least 1"):
        jaxem.fit(
            jaxem.Mixture(f.Poisson(), 2, prior=priors.Dirichlet(0.5)),
            [0, 1],
            key=key(),
            n_restarts=1,
        )
    with pytest.raises(ValueError, match="concentration of a Dirichlet prior must be positive"):
        priors.Dirichlet(0.0)
    with pytest.raises(TypeError, match=r"must be a jaxem\.priors\.Beta"):
        f.Bernoulli(priors.Gamma(2, 1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*n_components is 2, but the categories")
@pytest.mark.parametrize("dtype", [np.float32])
def test_unobserved_category_has_positive_probability_only_with_prior(dtype):
    x = np.random.default_rng(0).integers(3, size=200)
    model_without_prior = Mixture(f.Categorical(4), 2)
    for model, finite in (
        (model_without_prior, False),
        (jaxem.with_weak_prior(model_without_prior, x), True),
    ):
        result = jaxem.fit(model, x, key=key(), n_restarts=1, method=jaxem.EM())
        assert result.converged
        scores = jaxem.score_samples(model, result.params, [0, 3, 1])
        assert (np.asarray(scores) > -np.inf).tolist() == [True, finite, True]
        assert (jaxem.predict(model, result.params, [0, 3, 1])[1] >= 0) == finite
    with pytest.raises(ValueError, match="unknown category"):
        jaxem.score_samples(model, result.params, [0, 9, 1])


@pytest.mark.parametrize("dtype", ["float32"])
def test_large_trial_counts_avoid_float32_cancellation(dtype):
    p = np.array([0.25, 0.5, 0.125, 0.125])
    x = np.random.default_rng(0).multinomial(10**6, p, 50)
    for family, components, expected in (
        (f.Multinomial(), f.MultinomialParams(p[None]), stats.multinomial.logpmf(x, 10**6, p)),
        (f.Binomial(10**6), f.BinomialParams(p[None]), stats.binom.logpmf(x, 10**6, p).sum(axis=1)),
    ):
        actual = jaxem.score_samples(Mixture(family, 1), jaxem.MixtureParams([1], components), x)
        np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_special_functions_match_scipy(dtype):
    tolerance = 3e-3 if dtype == np.float32 else 1e-8
    z = np.array([-30, -3, 0, 2, 4.9, 5.1, 12], dtype)
    tails = [stats.truncnorm(float(limit), np.inf) for limit in z]
    expected = (
        stats.norm.logsf(z.astype(float)),
        [t.mean() for t in tails],
        [t.var() for t in tails],
    )
    np.testing.assert_allclose(
        jax.jit(special.compute_normal_tail)(z), expected, 3 * tolerance, 1e-30
    )
    shapes = np.geomspace(1e-3, 1e5, 9)
    log_minus_digamma = (np.log(shapes) - digamma(shapes)).astype(dtype)
    np.testing.assert_allclose(
        jax.jit(special.solve_gamma_shape)(log_minus_digamma), shapes, tolerance
    )


@pytest.mark.parametrize("dtype", ["float32"])
def test_rate_initialized_at_zero_leaves_boundary(dtype):
    start = jaxem.MixtureParams([0.5, 0.5], f.PoissonParams([0, 2.0]))
    result = jaxem.fit(POISSON_MIXTURE, death_notices(), init=start)
    assert result.log_likelihood == approx(DEATH_MAXIMUM, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_rate_converging_to_zero_has_no_standard_error(dtype):
    data = Data(np.arange(10), weights=[150, 40, 60, 35, 15, 5, 0, 0, 0, 0])
    at_maximum = POISSON_MIXTURE, jaxem.fit(POISSON_MIXTURE, data, init=death_start()).params, data
    assert jaxem.classify_stationary_point(*at_maximum).kind == "boundary"
    errors = jaxem.standard_errors(*at_maximum).components.rates
    assert np.isfinite(errors).tolist() == [False, True]


def test_repeated_rows_are_merged_without_changing_the_fit():
    counts = 4 * np.asarray(death_notices().weights, int)
    x = np.random.default_rng(0).permutation(np.repeat(np.arange(10), counts))
    assert POISSON_MIXTURE.reduce(Data(x[:, None]))[0].n_rows == 64
    result = jaxem.fit(POISSON_MIXTURE, x, key=key(), n_restarts=2)
    assert result.log_likelihood == approx(4 * DEATH_MAXIMUM, abs=1e-6)


def test_zero_probability_padding_keeps_gradients_finite():
    model, data = Mixture(f.Categorical(3), 1), Data([1, 2, 2, 0], weights=[1, 1, 1, 0])

    def height(p):
        params = jaxem.MixtureParams([1.0], f.CategoricalParams(p[None, None]))
        return jaxem.log_likelihood(model, params, data)

    np.testing.assert_allclose(jax.grad(height)(np.array([0, 0.5, 0.5])), [0, 2, 4])
