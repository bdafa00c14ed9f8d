"""GLMs, the wrappers and the families with a numerical M-step, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import special, stats
from statsmodels import api
from support import alternate_dtypes, approx, key
from support.part_cases import (
    COVARIATES,
    GROUP_WEIGHTS,
    LABELS,
    PARTS,
    N,
    build_mixture,
    remove_rows,
    sum_mixture,
)
from support.steps import assert_step_maximizes_q

import jaxem
from jaxem import families
from jaxem.core.calls import validate_data
from jaxem.numerics import log_densities, sphere


@pytest.mark.slow
@alternate_dtypes(PARTS)
def test_log_likelihood_with_weights_and_missing_rows_matches_scipy(name, dtype):
    part = PARTS[name]
    x, (model, params) = remove_rows(part.draw()), build_mixture(part)
    data = jaxem.Data(**part.get_fields(x), weights=GROUP_WEIGHTS)
    expected = sum_mixture(
        part.compute_log_densities(part.params, x), params.weights, None, GROUP_WEIGHTS
    )
    assert jaxem.log_likelihood(model, params, data) == approx(
        expected, 50 * float(np.finfo(dtype).eps), 1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTS)
def test_draws_and_imputed_moments_match_scipy_draws(name):
    part = PARTS[name]
    expected = np.stack([part.draw(seed=seed) for seed in range(200)])
    fields = part.get_fields(np.full(expected.shape[1:], np.nan))
    data = validate_data(build_mixture(part)[0], jaxem.Data(**fields, weights=np.ones(N)))

    @jax.jit
    def draw_and_impute(params, keys):
        draws = jax.lax.map(lambda key: part.family.sample(params, key, LABELS, data), keys)
        return draws, part.family.impute(params, data, np.eye(2)[LABELS].T)

    draws, (means, variances) = draw_and_impute(part.params, jax.random.split(key(), 40))
    for label in range(2):
        pair = (np.reshape(a[:, label == LABELS], (-1, a.shape[2])) for a in (draws, expected))
        assert stats.ks_2samp(*pair, method="asymp").pvalue.min() > 1e-4
    standardized = np.asarray((expected - means.T[None]) / np.sqrt(variances.T)[None])
    assert standardized.mean(axis=(0, 1)) == approx(0, abs=0.03)
    assert standardized.var(axis=(0, 1)) == approx(1, abs=0.12)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["von mises-fisher", "gaussian submixture", "zero-inflated glm", "weibull submixture"]
)
def test_em_step_maximizes_q(name):
    """The other parts share the numerical M-step of these, and differ only in their density."""
    part = PARTS[name]
    data = jaxem.Data(**part.get_fields(remove_rows(part.draw())), weights=GROUP_WEIGHTS)
    assert_step_maximizes_q(*build_mixture(part), data)


@pytest.mark.parametrize("name", ["weibull", "log-normal"])
def test_censored_values_contribute_their_tail_probability(name):
    part, censoring = PARTS[name], np.arange(N) % 3 - 1
    x, (model, params) = part.draw()[:, 0], build_mixture(part)
    terms = [
        np.choose(censoring + 1, [d.logcdf(x), d.logpdf(x), d.logsf(x)])
        for d in part.get_distributions(part.params)
    ]
    actual = jaxem.log_likelihood(model, params, jaxem.Data(x, censoring=censoring))
    assert actual == approx(sum_mixture(np.column_stack(terms), params.weights), 1e-10)


def test_dirichlet_marginalizes_and_imputes_missing_parts():
    model = jaxem.Mixture(families.Dirichlet(), 1)
    params = jaxem.MixtureParams([1.0], families.DirichletParams([[2.0, 3, 5]]))
    x = np.array([[0.2, np.nan, np.nan]])
    assert jaxem.log_likelihood(model, params, x) == approx(stats.beta.logpdf(0.2, 2, 8))
    assert jaxem.impute(model, params, x) == approx(np.array([[0.2, 0.3, 0.5]]))


@pytest.mark.parametrize("dtype", [np.float32])
def test_log_densities_of_large_counts_are_accurate_in_float32(dtype):
    x, log_mean = np.float32(1_001_000), np.log(np.float32(1e6))
    mean = np.exp(float(log_mean))
    actual = jax.jit(log_densities.compute_poisson_log_pmf)(x, log_mean)
    assert actual == approx(stats.poisson.logpmf(float(x), mean), abs=2e-3)
    # With a huge shape, a negative binomial is a Poisson.
    arguments = np.float32([7, np.log(5), 1e9])
    actual = jax.jit(log_densities.compute_negative_binomial_log_pmf)(*arguments)
    assert actual == approx(stats.poisson.logpmf(7, 5), abs=1e-5)


@pytest.mark.parametrize("d", [2, 3, 700])
def test_sphere_integral_and_concentration_match_bessel_functions(d):
    kappa = np.array([1e-3, 0.7, 20, 500, 3e6])[3 if d > 100 else 0 :]
    log_integrals, gaps, _ = jax.jit(sphere.integrate_sphere, static_argnums=1)(kappa, d)
    bessel = special.ive(d / 2 - 1, kappa)
    expected = d / 2 * np.log(2 * np.pi) + np.log(bessel) - (d / 2 - 1) * np.log(kappa)
    assert log_integrals == approx(expected, 1e-11, 1e-11)
    assert 1 - gaps == approx(special.ive(d / 2, kappa) / bessel, 1e-9)
    assert jax.jit(sphere.solve_concentration, static_argnums=1)(gaps, d) == approx(kappa, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_single_glm_matches_statsmodels_for_covariates_far_from_zero(dtype):
    covariates, y = COVARIATES + np.array([0, 2000, 0]), PARTS["bernoulli glm"].draw()[:, 0]
    model, data = (
        jaxem.Mixture(families.GLM("bernoulli", offset=2), 1),
        jaxem.Data(y, covariates=covariates),
    )
    result = jaxem.fit(model, data, key=key(), n_restarts=1)
    design = api.add_constant(covariates[:, :2])
    expected = api.GLM(y, design, api.families.Binomial(), offset=covariates[:, 2]).fit()
    assert result.converged and result.log_likelihood == approx(expected.llf, abs=1e-3)
    errors = (result.params.components.coefficients[0] - expected.params) / expected.bse
    assert np.abs(errors).max() < 0.01

    for separated in (covariates[:, 0] > 0.3, y * (covariates[:, 0] > 0)):
        indicator = np.column_stack([covariates[:, 0] > 0, covariates[:, 1:]])
        columns = covariates if separated.dtype == bool else indicator
        with pytest.warns(jaxem.FitWarning, match="separate the outcomes"):
            result = jaxem.fit(
                model, jaxem.Data(separated, covariates=columns), key=key(), n_restarts=1
            )
        assert not result.converged


@pytest.mark.usefixtures("no_precompilation")
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("negative binomial", 1.5, "whole numbers"),
        ("beta", 1.0, "strictly between 0 and 1"),
        ("dirichlet", 0.9, "add up to 1"),
        ("weibull", 0.0, "positive values for Weibull"),
        ("von mises-fisher", 2.0, "unit length"),
        ("binomial glm", 12.0, "whole number of trials"),
        ("zero-inflated log-normal", -1.0, "positive values for LogNormal"),
    ],
)
def test_value_outside_support_is_refused(name, value, message):
    part = PARTS[name]
    x = part.draw()
    x[5, 0] = value
    with pytest.raises(ValueError, match=message):
        jaxem.log_likelihood(*build_mixture(part), jaxem.Data(**part.get_fields(x)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("gaussian",), "use LinearRegression"), (("poisson", [0, 1], (), 1), "is the offset")],
)
def test_invalid_glm_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        families.GLM(*arguments)


def test_tied_slope_counts_once():
    model, params = build_mixture(PARTS["poisson glm"])
    assert jaxem.n_parameters(model, params) == len(jaxem.flatten(model, params)) == 1 + 2 * 2 + 1
