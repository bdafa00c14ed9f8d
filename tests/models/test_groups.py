"""Rows that share a latent variable, against sums over each group in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import approx, assert_trees_close, key
from support.part_cases import (
    COVARIATES,
    GROUP_WEIGHTS,
    GROUPS,
    LABELS,
    PARTS,
    N,
    build_mixture,
    remove_rows,
    sum_mixture,
)

import jaxem
from jaxem.core.calls import validate_data

PART = PARTS["poisson glm"]
X = remove_rows(PART.draw())
MODEL, PARAMS = build_mixture(PART)
LOG_DENSITIES = PART.compute_log_densities(PART.params, X)
IS_SAME_GROUP = GROUPS[:, None] == GROUPS[None]


def build_data(groups=GROUPS, **fields):
    return jaxem.Data(X, covariates=COVARIATES, groups=groups, **fields)


def test_results_follow_input_order_for_text_ids():
    data = build_data(pd.Series(GROUPS).map("clinic {}".format), weights=GROUP_WEIGHTS)
    expected = special.softmax(IS_SAME_GROUP @ LOG_DENSITIES + np.log(PARAMS.weights), axis=1)
    assert jaxem.posterior(MODEL, PARAMS, data) == approx(expected, abs=1e-10)
    total = sum_mixture(LOG_DENSITIES, PARAMS.weights, GROUPS, GROUP_WEIGHTS)
    assert jaxem.score_samples(MODEL, PARAMS, data) @ GROUP_WEIGHTS == approx(total, 1e-12)
    assert jaxem.elbo_decomposition(MODEL, PARAMS, data, expected).elbo == approx(total, 1e-10)


def test_bic_counts_groups_and_ignores_rows_of_weight_zero():
    is_used = np.arange(N) % 5 > 0
    total = sum_mixture(LOG_DENSITIES[is_used], PARAMS.weights, GROUPS[is_used])
    group_count = len(np.unique(GROUPS[is_used & ~np.isnan(X[:, 0])]))
    actual = jaxem.bic(MODEL, PARAMS, build_data(weights=1.0 * is_used))
    assert actual == approx(6 * np.log(group_count) - 2 * total, 1e-12)


def test_traced_ids_give_the_same_likelihood():
    actual = jax.jit(lambda groups: jaxem.log_likelihood(MODEL, PARAMS, build_data(groups)))(GROUPS)
    assert actual == approx(sum_mixture(LOG_DENSITIES, PARAMS.weights, GROUPS), 1e-12)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"groups": [None, *map(str, GROUPS[1:])]}, "groups is missing in row 0"),
        ({"groups": GROUPS[1:]}, "groups has shape"),
        ({"weights": 1.0 + np.arange(N)}, "equal within each group"),
        ({"labels": np.arange(N) % 2}, "labels must be equal within each group"),
    ],
)
def test_inconsistent_groups_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        jaxem.log_likelihood(MODEL, PARAMS, build_data(**fields))


def test_model_without_groups_refuses_them():
    with pytest.raises(ValueError, match="The data have groups"):
        jaxem.fit(jaxem.MultivariateNormal(), jaxem.Data(X, groups=GROUPS), key=key())


@pytest.mark.slow
def test_sandwich_and_bootstrap_resample_whole_groups():
    """For one Poisson component the fit is a mean, whose cluster-robust error is known."""
    x = np.random.default_rng(0).poisson(5 + 10 * LABELS)
    model, data = jaxem.Mixture(jaxem.families.Poisson(), 1), jaxem.Data(x, groups=GROUPS)
    params = jaxem.MixtureParams([1.0], jaxem.families.PoissonParams([x.mean()]))
    expected = np.linalg.norm(np.bincount(GROUPS, x - x.mean())) / N
    assert expected > 1.5 * x.std() / N**0.5
    errors = jaxem.standard_errors(model, params, data, sandwich=True)
    assert errors.components.rates[0] == approx(expected, 1e-6)
    errors = jaxem.bootstrap(model, params, data, key(), 400, method=jaxem.EM()).standard_errors
    assert errors.components.rates[0] == approx(expected, 0.2)


def compute_normal_log_conditional(params, x, z, covariates):
    return jax.scipy.stats.norm.logpdf(x[0], params["slope"] * covariates[0] + z[0], 0.7)


def compute_normal_log_latent(params, z):
    return jax.scipy.stats.norm.logpdf(z[0], 0, params["sd"])


@pytest.mark.slow
def test_random_intercepts_match_the_marginal_gaussian_for_skewed_group_sizes():
    groups = np.where(np.arange(N) % 2, -1, GROUPS)  # One group spans several blocks.
    y = remove_rows(np.random.default_rng(0).normal(LABELS)[:, None])[:, 0]
    model = jaxem.ContinuousLatent.from_conditional(
        compute_normal_log_conditional,
        compute_normal_log_latent,
        1,
        {"sd": "positive"},
        integrator=jaxem.Quadrature(3),
    )
    data, is_observed = jaxem.Data(y, covariates=COVARIATES[:, 0], groups=groups), ~np.isnan(y)
    shared = (groups[:, None] == groups[None])[:, is_observed]

    def build_marginal(slope, sd):
        covariance = sd**2 * shared[is_observed] + 0.49 * np.eye(is_observed.sum())
        return stats.multivariate_normal(slope * COVARIATES[is_observed, 0], covariance)

    params, marginal = {"slope": 0.3, "sd": 1.2}, build_marginal(0.3, 1.2)
    statistics, log_likelihood = jaxem.e_step(model, params, data)
    assert log_likelihood == approx(marginal.logpdf(y[is_observed]), 1e-10)
    ends = [build_marginal(0.3, 1.2 + step).logpdf(y[is_observed]) for step in (1e-5, -1e-5)]
    assert statistics.score["sd"] == approx((ends[0] - ends[1]) / 2e-5, 1e-6)
    assert jax.jit(model.flags)(params, validate_data(model, data), ()).integration_error < 1e-6
    effects = 1.2**2 * shared @ np.linalg.solve(marginal.cov, y[is_observed] - marginal.mean)
    assert jaxem.predict(model, params, data)[:, 0] == approx(effects, abs=1e-8)


def compute_rating_log_probability(params, x, z, covariates):
    return jnp.log(params["confusion"][covariates[0].astype(int), z, x[0].astype(int)])


def compute_class_log_probability(params, z):
    return jnp.log(params["weights"][z])


@pytest.mark.slow
def test_dawid_skene_step_matches_closed_form():
    rng, raters = np.random.default_rng(0), np.arange(N) % 2
    ratings = np.where(rng.random(N) < 0.3, 1 - LABELS, LABELS)
    params = {"weights": np.array([0.4, 0.6]), "confusion": rng.dirichlet([9, 9], (2, 2))}
    model = jaxem.DiscreteLatent.from_conditional(
        compute_rating_log_probability,
        compute_class_log_probability,
        2,
        dict.fromkeys(params, "simplex"),
    )
    actual = jaxem.em_step(model, params, jaxem.Data(ratings, covariates=raters, groups=GROUPS))
    log_joint = IS_SAME_GROUP @ np.log(params["confusion"][raters, :, ratings])
    q, counts = special.softmax(log_joint + np.log(params["weights"]), axis=1), np.zeros((2, 2, 2))
    for rater, rating in itertools.product(range(2), repeat=2):
        counts[rater, :, rating] = q[(raters == rater) & (ratings == rating)].sum(axis=0)
    weights = q[np.unique(GROUPS, return_index=True)[1]].mean(axis=0)
    assert_trees_close(
        actual, {"weights": weights, "confusion": counts / counts.sum(2, keepdims=True)}, 1e-7
    )
