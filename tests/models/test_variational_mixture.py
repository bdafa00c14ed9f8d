"""Variational Bayes against closed-form evidence and scikit-learn."""

import jax
import numpy as np
import pytest
from scipy import special, stats
from sklearn.mixture import BayesianGaussianMixture
from support import FAITHFUL, approx, assert_trees_close, get_batch_element, key, make_two_groups
from support.steps import assert_step_maximizes_q

import jaxem
from jaxem import families, priors

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
MEAN = np.array([3.0, 60.0])
STRENGTH = 0.3
DEGREES_OF_FREEDOM = 3.5
SCALE = np.array([[1.0, 2], [2, 40]])
PRIOR = priors.NormalInverseWishart(MEAN, STRENGTH, DEGREES_OF_FREEDOM, SCALE)
GROUPS = RNG.integers(2, size=300)
COUNTS = RNG.poisson(np.array([[2, 9, 1], [12, 3, 30]])[GROUPS]).astype(float)
CODES = np.where(RNG.random((300, 6)) < 0.8, 2 * GROUPS[:, None], 1).astype(float)
MISSING_MASK = RNG.random((300, 6)) < 0.1


def add_missing_values(x):
    return np.where(MISSING_MASK[: len(x), : x.shape[1]], np.nan, x)


def gaussian_evidence(x, mean, scale):
    """Return the log marginal likelihood of `x` under a normal-inverse-Wishart prior."""
    (n, d), offset = x.shape, x.mean(axis=0) - mean
    total = scale + n * np.cov(x.T, bias=True) + np.outer(offset, offset) / (1 / n + 1 / STRENGTH)
    gammas = special.multigammaln((DEGREES_OF_FREEDOM + n) / 2, d) - special.multigammaln(
        DEGREES_OF_FREEDOM / 2, d
    )
    logs = (
        DEGREES_OF_FREEDOM * np.linalg.slogdet(scale)[1]
        - (DEGREES_OF_FREEDOM + n) * np.linalg.slogdet(total)[1]
    )
    return gammas + (logs + d * np.log(STRENGTH / (STRENGTH + n)) - n * d * np.log(np.pi)) / 2


def diagonal_evidence(x):
    return sum(gaussian_evidence(x[:, [j]], MEAN[j], SCALE[[j]][:, [j]]) for j in range(2))


def spherical_evidence(x):
    n, scale = len(x), np.trace(SCALE) / 2 / DEGREES_OF_FREEDOM
    shape = np.kron(np.eye(2), np.eye(n) + 1 / STRENGTH) * scale
    return stats.multivariate_t(np.repeat(MEAN, n), shape, DEGREES_OF_FREEDOM).logpdf(x.T.ravel())


def poisson_evidence(x, shape=0.5, rate=0.2):
    total, n = shape + np.nansum(x, axis=0), np.sum(~np.isnan(x), axis=0)
    logs = special.gammaln(total) - special.gammaln(shape) + shape * np.log(rate)
    return np.sum(logs - total * np.log(rate + n)) - np.nansum(special.gammaln(x + 1))


def categorical_evidence(x):
    def log_beta(alpha):
        return special.gammaln(alpha).sum() - special.gammaln(alpha.sum())

    counts = (
        np.sum(column[:, None] == np.arange(size), axis=0)
        for column, size in zip(x.T, SIZES, strict=True)
    )
    return sum(
        log_beta(0.5 + column_counts) - log_beta(0.5 + 0 * column_counts)
        for column_counts in counts
    )


SIZES = [3, 4, 3, 3, 3, 3]
POISSON = families.Poisson(priors.Gamma(0.5, 0.2))
CATEGORICAL = families.Categorical(SIZES, priors.Dirichlet(0.5))


@pytest.mark.parametrize(
    ("family", "x", "evidence"),
    [
        (families.Gaussian("full", PRIOR), FAITHFUL, lambda x: gaussian_evidence(x, MEAN, SCALE)),
        (families.Gaussian("diagonal", PRIOR), FAITHFUL, diagonal_evidence),
        (families.Gaussian("spherical", PRIOR), FAITHFUL, spherical_evidence),
        (POISSON, add_missing_values(COUNTS), poisson_evidence),
        (CATEGORICAL, add_missing_values(CODES), categorical_evidence),
    ],
    ids=["full", "diagonal", "spherical", "poisson", "categorical"],
)
@slow
def test_one_component_matches_closed_form_evidence_and_predictive(family, x, evidence):
    model, data = jaxem.VariationalMixture(family, 1), jaxem.Data(x)

    @jax.jit
    def step(data, row):
        params = jaxem.em_step(model, jaxem.init(model, data, key()), data)
        elbo = jaxem.log_likelihood(model, params, data) + model.log_prior(params)
        return elbo, jaxem.score_samples(model, params, row)[0]

    elbo, score = step(data, jaxem.Data(x[3:4]))
    assert elbo == approx(evidence(x), abs=1e-8)
    assert score == approx(evidence(np.vstack([x, x[3:4]])) - evidence(x), abs=1e-8)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_steps_match_scikit_learn_and_never_lower_the_bound():
    def peer(steps):
        fitted = BayesianGaussianMixture(
            n_components=4,
            weight_concentration_prior_type="dirichlet_distribution",
            weight_concentration_prior=0.25,
            mean_prior=MEAN,
            mean_precision_prior=STRENGTH,
            degrees_of_freedom_prior=DEGREES_OF_FREEDOM,
            covariance_prior=SCALE,
            reg_covar=0,
            tol=0,
            max_iter=steps,
            random_state=0,
        ).fit(FAITHFUL)
        leaves = fitted.means_, fitted.covariances_, fitted.mean_precision_
        q = families.GaussianPosterior(*leaves, fitted.degrees_of_freedom_)
        return jaxem.VariationalParams(fitted.weight_concentration_, q), fitted

    model = jaxem.VariationalMixture(families.Gaussian(prior=PRIOR), 4)
    result = jaxem.fit(model, FAITHFUL, init=peer(1)[0], method=jaxem.EM(), tol=0, max_iter=40)
    expected, fitted = peer(41)
    assert_trees_close((result.params, result.params.weights), (expected, fitted.weights_), 1e-9)
    assert np.all(np.diff(result.history) > -1e-10)
    assert result.figure == "bound" and "objective (lower bound)" in repr(result)


@pytest.mark.slow
@pytest.mark.parametrize("prior", [None, priors.StickBreaking(1.0)])
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.optimized
def test_redundant_components_become_empty(prior, dtype):
    x, labels = make_two_groups(n=3000)
    model = jaxem.VariationalMixture(families.Gaussian(), 8, prior)
    for seed, scale in enumerate([1, 1e-4]):
        result = jaxem.fit(model, (scale * x).astype(dtype), key=key(seed))
        assert result.converged and result.flags.empty.tolist() == [False] * 2 + [True] * 6
        proportions = np.sort(np.bincount(labels) / len(x))[::-1]
        np.testing.assert_allclose(result.params.weights[:2], proportions, atol=2e-3)
        assert result.params.weights.sum() == approx(1, abs=1e-5)


@pytest.mark.slow
def test_predictive_of_a_small_sample_integrates_to_one():
    model, x = jaxem.VariationalMixture(families.Gaussian(), 5), make_two_groups(n=20)[0][:, 0]
    result = jaxem.fit(model, x, key=key(), n_restarts=1, method=jaxem.EM())
    grid = np.sinh(np.linspace(-9, 9, 6001))
    density = np.exp(jaxem.score_samples(model, result.params, grid))
    assert np.trapezoid(density, grid) == approx(1, abs=1e-5)

    def elbo(params):
        return jaxem.log_likelihood(model, params, x) + model.log_prior(params)

    slopes = jax.jit(jax.grad(elbo))(result.params)
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(slopes.replace(prior=None))) < 1e-4


def test_stick_breaking_moments_and_kl_match_monte_carlo():
    model = jaxem.VariationalMixture(POISSON, 3, priors.StickBreaking(2.0))
    alpha, ones = np.array([[4.0, 7], [3, 2.5]]), np.ones(3)
    q = families.PoissonPosterior(2.5 * ones, 0.2 * ones)  # The prior itself.
    params = jaxem.VariationalParams(alpha, q, sticks=True)
    stick_fractions = stats.beta(*alpha.T).rvs((400_000, 2), random_state=0)
    draws = (
        np.c_[stick_fractions, np.ones(len(stick_fractions))]
        * np.c_[np.ones(len(stick_fractions)), np.cumprod(1 - stick_fractions, axis=1)]
    )
    np.testing.assert_allclose(params.weights, draws.mean(axis=0), atol=1e-3)
    expected = special.softmax(np.log(draws).mean(axis=0))
    np.testing.assert_allclose(jaxem.posterior(model, params, [1.0])[0], expected, atol=1e-3)
    log_ratios = stats.beta(*alpha.T).logpdf(stick_fractions) - stats.beta(1, 2).logpdf(
        stick_fractions
    )
    assert -jax.jit(model.log_prior)(params) == approx(log_ratios.sum(axis=1).mean(), abs=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "x", "prior"),
    [
        (families.Gaussian("tied", PRIOR), add_missing_values(FAITHFUL), priors.StickBreaking(1.0)),
        (
            families.Gaussian("diagonal"),
            add_missing_values(FAITHFUL),
            priors.Dirichlet([0.1, 1, 2]),
        ),
        (families.Poisson(), add_missing_values(COUNTS), priors.StickBreaking(0.5)),
        (CATEGORICAL, add_missing_values(CODES), None),
    ],
)
def test_step_maximizes_q_with_missing_values(family, x, prior):
    model = jaxem.VariationalMixture(family, 3, prior)
    assert_step_maximizes_q(model, jaxem.init(model, x, key()), x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "x"), [(families.Gaussian("diagonal"), FAITHFUL), (POISSON, COUNTS)]
)
def test_samples_and_imputations_come_from_the_predictive(family, x):
    model = jaxem.VariationalMixture(family, 2, priors.Dirichlet(5.0))
    params = jaxem.em_step(model, jaxem.init(model, x[:20], key()), x[:20])
    rows = jaxem.sample(model, params, key(), 200_000)[0]
    mean, variance = jaxem.impute(model, params, np.nan * x[:1], return_variance=True)
    np.testing.assert_allclose(
        [rows.mean(axis=0), rows.var(axis=0)], np.r_[mean, variance], rtol=0.02
    )


@pytest.mark.slow
def test_jit_vmap_and_gradients_through_the_weak_prior():
    model, direction = jaxem.VariationalMixture(families.Gaussian(), 2), RNG.normal(size=(272, 2))

    options = {"key": key(), "n_restarts": 1, "tol": 1e-18, "method": jaxem.EM()}

    def fitted(step):
        result = jaxem.fit(model, FAITHFUL + step * direction, **options)
        return result.objective, result.params.components.covariances

    differentiate = jax.jit(jax.vmap(lambda step: jax.jvp(fitted, (step,), (1.0,))))
    values, slopes = differentiate(np.array([1e-4, -1e-4, 0]))
    expected = jax.tree.map(lambda leaf: (leaf[0] - leaf[1]) / 2e-4, values)
    assert_trees_close(get_batch_element(slopes, 2), expected, 1e-4)


def test_unsupported_operations_raise():
    model = jaxem.VariationalMixture(POISSON, 2)
    params = jaxem.VariationalParams([1.0, 1.0], families.PoissonPosterior([1.0, 2.0], [1.0, 1.0]))
    with pytest.raises(ValueError, match="no standard errors: its parameters are already"):
        jaxem.standard_errors(model, params, [1, 2])
    with pytest.raises(ValueError, match="no information criteria"):
        jaxem.bic(model, params, [1, 2])
    with pytest.raises(ValueError, match="Neither the family nor the parameters have a prior"):
        jaxem.predict(model.replace(family=families.Poisson()), params, [1, 2])
    with pytest.raises(TypeError, match="variational Bayes needs"):
        jaxem.VariationalMixture(families.StudentT(), 2)
