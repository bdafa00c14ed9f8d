"""Intractable E-steps against lme4, and against SciPy's integrals."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal, norm
from scipy import integrate, optimize, special, stats
from support import ROOT, approx, assert_trees_close, key, load
from support.steps import assert_step_maximizes_q

import jaxem

slow = pytest.mark.slow
REFERENCE = json.loads((ROOT / "data/latents.json").read_text())["sleepstudy"]
REACTIONS, DAYS = (load("sleepstudy", column).reshape(18, 10) for column in (0, 1))


def compute_sleepstudy_log_joint(params, x, z, covariates):
    """With two random effects, this shares its programs with `docs/continuous-latents.md`."""
    intercept, slope = params["fixed"] + (z if len(z) == 2 else jnp.append(z, 0))
    rows = norm.logpdf(x, intercept + slope * covariates, params["noise"])
    return rows.sum() + multivariate_normal.logpdf(z, jnp.zeros(len(z)), params["spread"])


def make_sleepstudy_problem(k, integrator):
    """Return the sleepstudy model with `k` random effects, its data and a distant start."""
    kinds = {"spread": "covariance", "noise": "positive"}
    start = {"fixed": np.array([200.0, 0.0]), "noise": 3000**0.5, "spread": 100 * np.eye(k)}
    model = jaxem.ContinuousLatent(compute_sleepstudy_log_joint, k, kinds, integrator=integrator)
    return model, jaxem.Data(REACTIONS, covariates=DAYS), start


def compute_sleepstudy_log_likelihood(params):
    fixed, noise, random_covariance = (np.asarray(leaf, float) for leaf in jax.tree.leaves(params))
    design = np.c_[np.ones(10), np.arange(10)]
    matrix = design[:, : len(random_covariance)] @ random_covariance @ design[
        :, : len(random_covariance)
    ].T + noise**2 * np.eye(10)
    return stats.multivariate_normal(design @ fixed, matrix).logpdf(REACTIONS).sum()


@pytest.mark.parametrize(
    ("integrator", "dtype", "tolerance"),
    [
        (jaxem.Quadrature(), np.float64, 1e-6),
        (jaxem.Quadrature(), np.float32, 2e-3),
        (jaxem.Variational(), np.float32, 2e-3),
        pytest.param(jaxem.MonteCarlo(), np.float32, 0.1, marks=pytest.mark.optimized),
    ],
)
@pytest.mark.slow
def test_sleepstudy_fit_matches_lme4(integrator, dtype, tolerance):
    (model, data, start) = make_sleepstudy_problem(2, integrator)
    expected = REFERENCE["random_intercept_and_slope"]
    sampling_key = key() if model.figure == "estimate" else None
    result = jaxem.fit(model, data, init=start, key=sampling_key)
    assert result.converged and result.figure == integrator.figure
    assert abs(result.log_likelihood - expected["loglik"]) < tolerance
    assert abs(compute_sleepstudy_log_likelihood(result.params) - expected["loglik"]) < tolerance
    if sampling_key is None:
        effects = jaxem.predict(model, result.params, data)
        np.testing.assert_allclose(effects, expected["random_effects"], atol=20 * tolerance**0.5)


def make_random_intercept_maximum():
    expected = REFERENCE["random_intercept"]
    return {
        "fixed": np.polyfit(DAYS.ravel(), REACTIONS.ravel(), 1)[::-1],  # The design is balanced.
        "noise": expected["residual_variance"] ** 0.5,
        "spread": np.array(expected["random_covariance"]),
    }


@pytest.mark.slow
@pytest.mark.parametrize("integrator", [jaxem.Quadrature(), jaxem.Variational()])
def test_gaussian_posterior_has_zero_kl_and_reference_draws(integrator):
    (model, data, _) = make_sleepstudy_problem(1, integrator)
    expected, params = REFERENCE["random_intercept"], make_random_intercept_maximum()
    parts = jaxem.elbo_decomposition(model, params, data, jaxem.posterior(model, params, data))
    assert_trees_close(
        [parts.log_likelihood, parts.elbo, parts.kl], [expected["loglik"]] * 2 + [0], 1e-9
    )
    draws = jaxem.sample_posterior(model, params, data, key(), 1000)
    precision = 10 / expected["residual_variance"] + 1 / expected["random_covariance"][0][0]
    residuals = np.ravel(draws - np.array([expected["random_effects"]]))
    assert stats.kstest(residuals * precision**0.5, "norm").pvalue > 1e-3


@pytest.mark.slow
def test_random_intercept_standard_errors_match_lme4():
    (model, data, _) = make_sleepstudy_problem(1, jaxem.Quadrature())
    expected = REFERENCE["random_intercept"]
    errors = jaxem.standard_errors(model, make_random_intercept_maximum(), data)
    np.testing.assert_allclose(errors["fixed"], expected["se_fixed"], rtol=1e-5)
    # In a balanced design of ten days, the intercept's variance is the variance of a subject's mean
    # minus a tenth of the residual variance.
    total = expected["random_covariance"][0][0] + expected["residual_variance"] / 10
    noise = expected["residual_variance"]
    variance = 2 * total**2 / 18 + 2 * noise**2 / 162 / 100
    assert errors["spread"] == approx(variance**0.5, rel=1e-5)


def item_joint(params, x, z):
    logits = params["slopes"] * z[0] + params["easiness"]
    terms = jax.nn.log_sigmoid((2 * jnp.nan_to_num(x) - 1) * logits)
    return jnp.sum(terms, where=~jnp.isnan(x)) + norm.logpdf(z[0])


def item_start(data, key):
    return {"slopes": jax.random.uniform(key, (5,)) + 0.5, "easiness": jnp.zeros(5)}


TRUTH = {"slopes": np.array([1.0, 2.0, 1.5, 0.8, 2.5]), "easiness": np.linspace(-1, 1, 5)}


def simulate_responses():
    """Return the distinct response patterns of 400 subjects (one has a NaN) and their counts."""
    rng = np.random.default_rng(0)
    probabilities = special.expit(rng.normal(size=(400, 1)) * TRUTH["slopes"] + TRUTH["easiness"])
    x, counts = np.unique(rng.random((400, 5)) < probabilities, axis=0, return_counts=True)
    x = x.astype(float)
    x[3, 1] = np.nan
    return x, counts


def compute_reference_item_log_joint(params, row, z):
    logits = np.multiply.outer(z, params["slopes"]) + params["easiness"]
    return np.nansum(special.log_expit((2 * row - 1) * logits), axis=-1) + stats.norm.logpdf(z)


def make_item_response_model(integrator):
    return jaxem.ContinuousLatent(item_joint, 1, start=item_start, integrator=integrator)


def test_elbo_equals_log_likelihood_minus_kl():
    (x, counts), model = simulate_responses(), make_item_response_model(jaxem.Variational())
    data = jaxem.Data(x, weights=counts)
    q = jax.device_get(jaxem.posterior(model, TRUTH, data))
    log_likelihoods, divergences = np.zeros((2, len(x)))
    for i, row in enumerate(x):
        log_likelihoods[i] = np.log(
            integrate.quad(
                lambda z, row=row: np.exp(compute_reference_item_log_joint(TRUTH, row, z)), -12, 12
            )[0]
        )

        def divergence(mean_and_sd, row=row, log=log_likelihoods[i]):
            z = np.linspace(-9, 9, 721) * mean_and_sd[1] + mean_and_sd[0]
            density = stats.norm.logpdf(z, *mean_and_sd)
            return np.trapezoid(
                np.exp(density) * (density - compute_reference_item_log_joint(TRUTH, row, z) + log),
                z,
            )

        divergences[i] = divergence(mean_and_sd := [q.means[i, 0], q.covariances[i, 0, 0] ** 0.5])
        if i % 8 == 0:
            assert optimize.minimize(divergence, mean_and_sd).fun > divergences[i] - 1e-9
    parts = jaxem.elbo_decomposition(model, TRUTH, data, q)
    bound = jaxem.log_likelihood(model, TRUTH, data)
    expected = (
        counts @ log_likelihoods,
        counts @ (log_likelihoods - divergences),
        counts @ divergences,
    )
    assert expected[2] > 0.5
    np.testing.assert_allclose([parts.log_likelihood, parts.elbo, parts.kl], expected, atol=1e-5)
    assert bound == approx(expected[1], abs=1e-5)


@pytest.mark.slow
def test_item_responses_by_quadrature_match_a_direct_maximisation():
    (x, counts), grid = simulate_responses(), np.linspace(-9, 9, 361)

    def loss(vector):
        params = {"easiness": vector[:5], "slopes": vector[5:]}
        return -counts @ [
            special.logsumexp(compute_reference_item_log_joint(params, row, grid), b=0.05)
            for row in x
        ]

    best = optimize.minimize(loss, np.r_[np.zeros(5), np.ones(5)])
    result = jaxem.fit(
        make_item_response_model(jaxem.Quadrature()),
        jaxem.Data(x, weights=counts),
        key=key(),
        n_restarts=3,
    )
    assert result.restarts.converged.all() and result.flags.integration_error < 1e-4
    np.testing.assert_allclose(result.restarts.log_likelihood, -best.fun, atol=1e-4)


@slow
def test_variational_step_maximizes_q_with_non_gaussian_posterior():
    x, counts = simulate_responses()
    model = make_item_response_model(jaxem.Variational())
    assert_step_maximizes_q(model, TRUTH, jaxem.Data(x, weights=counts))


@slow
@pytest.mark.parametrize("integrator", [jaxem.Quadrature(), jaxem.MonteCarlo()])
def test_fit_under_jit_and_vmap_reaches_closed_form(integrator):
    x = np.random.default_rng(0).normal([[0], [5]], 2**0.5, (2, 30))
    model = jaxem.ContinuousLatent(linear_joint, 1, integrator=integrator)
    means = jax.jit(jax.vmap(lambda x: jaxem.fit(model, x, init=np.ones(1)).params[0]))(x)
    tolerance = 0.05 if model.figure == "estimate" else 1e-5
    np.testing.assert_allclose(means, x.mean(axis=1), atol=tolerance)


def compute_offset_log_joint(params, x, z, covariates):
    return linear_joint(params, x - covariates, z)


@slow
def test_fit_with_metropolis_sampler_reaches_closed_form():
    def sample(params, x, z, key, covariates):
        proposal_key, acceptance_key = jax.random.split(key)
        proposal = z + jax.random.normal(proposal_key, z.shape, z.dtype)
        new, old = (compute_offset_log_joint(params, x, a, covariates) for a in (proposal, z))
        return jnp.where(jnp.log(jax.random.uniform(acceptance_key)) < new - old, proposal, z)

    x, offsets = np.random.default_rng(0).normal([[5], [-3]], 2**0.5, (2, 30))
    integrator = jaxem.MonteCarlo(sampler=sample)
    model = jaxem.ContinuousLatent(compute_offset_log_joint, 1, integrator=integrator)
    data = jaxem.Data(x + offsets, covariates=offsets)
    result = jaxem.fit(model, data, init=np.zeros(1), key=key())
    maximum = stats.norm.logpdf(x, x.mean(), 2**0.5).sum()
    assert result.converged
    assert result.log_likelihood == approx(maximum, abs=0.1)
    assert stats.norm.logpdf(x, result.params[0], 2**0.5).sum() == approx(maximum, abs=0.1)


@slow
def test_verify_detects_biased_sampler():
    def sample(params, x, z, key, covariates):
        """Draw from the posterior for covariates of zero, which is biased for any others."""
        return (x - params) / 2 + 0.5**0.5 * jax.random.normal(key, (1,))

    integrator = jaxem.MonteCarlo(256, sample)
    model = jaxem.ContinuousLatent(compute_offset_log_joint, 1, integrator=integrator)
    x, start = np.random.default_rng(0).normal(size=30), np.full(1, 3.0)
    assert jaxem.verify(model, start, jaxem.Data(x, covariates=np.zeros(30))).steps_ok
    assert not jaxem.verify(model, start, jaxem.Data(x, covariates=np.full(30, 4))).steps_ok


def linear_joint(params, x, z):
    return norm.logpdf(x, params + z).sum() + norm.logpdf(z).sum()


@pytest.mark.slow
def test_high_dimensional_latent_reports_only_elbo():
    x = np.random.default_rng(0).normal(size=(30, 8))
    model = jaxem.ContinuousLatent(linear_joint, 8, integrator=jaxem.Variational())
    result = jaxem.fit(model, x, init=np.ones(8), method=jaxem.EM())
    assert result.log_likelihood == approx(stats.norm(x.mean(axis=0), 2**0.5).logpdf(x).sum())
    parts = jaxem.elbo_decomposition(
        model, result.params, x, jaxem.posterior(model, result.params, x)
    )
    assert np.isnan([parts.log_likelihood, parts.kl]).all()
    assert parts.elbo == approx(result.log_likelihood)
    assert jaxem.verify(model, result.params, x).ok


@pytest.mark.slow
def test_inaccurate_quadrature_warns():
    def two_modes(params, x, z):
        return norm.logpdf(x[0], z[0] ** 2, 0.3) + norm.logpdf(z[0], params)

    x = np.random.default_rng(0).normal(0.3, size=200) ** 2
    with pytest.warns(jaxem.FitWarning, match="integrals that err"):
        jaxem.fit(jaxem.ContinuousLatent(two_modes, 1), x, init=0.3, max_iter=20)


@slow
def test_missed_mode_sets_integration_error_and_inaccurate_status(dtype):
    def log_joint(mean, x, z):
        prior = jnp.logaddexp(norm.logpdf(z[0], -3, 0.3), norm.logpdf(z[0], 4, 0.3)) - np.log(2)
        return prior + norm.logpdf(x[0], z[0] + mean, 2)

    rng = np.random.default_rng(0)
    x = rng.choice([-3, 4], 100) + rng.normal(0, np.hypot(2, 0.3), 100)
    with pytest.warns(jaxem.FitWarning, match="several modes"):
        result = jaxem.fit(jaxem.ContinuousLatent(log_joint, 1), x, init=0.0, method=jaxem.EM())
    terms = stats.norm.logpdf(x[:, None] - float(result.params), [-3, 4], np.hypot(2, 0.3))
    expected = special.logsumexp(terms, b=0.5, axis=1).sum() - float(result.log_likelihood)
    assert result.status == jaxem.Status.INACCURATE
    assert result.flags.integration_error == approx(expected, rel=0.01)


def test_invalid_input_raises():
    x = np.array([[0.5], [np.nan]])
    with pytest.raises(ValueError, match="Quadrature in 8 dimensions"):
        jaxem.ContinuousLatent(linear_joint, 8)
    with pytest.raises(ValueError, match="not finite at z = 0 for row 1"):
        jaxem.fit(jaxem.ContinuousLatent(linear_joint, 1), x, init=np.zeros(1))
    noisy = jaxem.ContinuousLatent(linear_joint, 1, integrator=jaxem.MonteCarlo())
    with pytest.raises(ValueError, match="a stochastic E-step needs SAEM"):
        jaxem.fit(noisy, x, init=np.zeros(1), method=jaxem.Anderson())
    with pytest.raises(ValueError, match="no standard errors"):
        jaxem.standard_errors(noisy, np.zeros(1), x)
    with pytest.raises(ValueError, match="have covariates, which no part"):
        jaxem.log_likelihood(noisy, np.zeros(1), jaxem.Data(x, covariates=[1, 2]))
