"""Information, rates, standard errors and the bootstrap."""

import jax
import numpy as np
import pytest
import support
from jax.flatten_util import ravel_pytree
from scipy import optimize
from support import (
    FAITHFUL,
    POISSON_MIXTURE,
    approx,
    assert_trees_close,
    death_notices,
    key,
    make_mixture_params,
    mixture,
)
from support.user_models import ANIMALS, THETA, Linkage, MinimalLinkage

import jaxem
from jaxem.families import GaussianParams

MODEL, START = mixture(2), make_mixture_params([[2, 60], [4, 70]], 30)


def faithful_fit():
    return jaxem.fit(MODEL, FAITHFUL, init=START).params


def test_linkage_iterates_rate_and_information_match_reference():
    theta, iterates = 0.5, [0.60824742268041, 0.62432105036927, 0.62648887907967, 0.62677732234731]
    for expected in iterates:
        theta = jaxem.em_step(Linkage(), theta, ANIMALS())
        assert theta == approx(expected, abs=1e-13)
    for model in (Linkage(), MinimalLinkage()):
        assert jaxem.convergence_rate(model, THETA, ANIMALS()) == approx(0.1327787337456)
    assert jaxem.standard_errors(Linkage(), THETA, ANIMALS()) == approx(0.051467349200889)
    information = jaxem.information(Linkage(), THETA, ANIMALS())
    theta_information = (
        np.ravel([information.observed, information.complete, information.missing])
        / (THETA * (1 - THETA)) ** 2
    )
    np.testing.assert_allclose(
        theta_information, [377.51690039469, 435.31785379897, 57.800953404278]
    )


def test_death_notices_standard_errors_and_rate_match_reference(dtype):
    weights, rates = support.DEATH_FIT
    at_maximum = (
        POISSON_MIXTURE,
        jaxem.MixtureParams(weights, jaxem.families.PoissonParams(rates)),
        death_notices(),
    )
    tolerance = 1e-3 if dtype == np.float32 else 1e-6
    assert_trees_close(
        jaxem.standard_errors(*at_maximum), list(map(np.array, support.DEATH_ERRORS)), tolerance
    )
    assert jaxem.convergence_rate(*at_maximum) == approx(support.DEATH_RATE, abs=tolerance / 100)
    assert jaxem.classify_stationary_point(*at_maximum).kind == "maximum"
    assert (
        jaxem.classify_stationary_point(
            POISSON_MIXTURE, support.death_start(), death_notices()
        ).kind
        == "not stationary"
    )


@pytest.mark.slow
def test_rate_spectrum_matches_em_jacobian_eigenvalues():
    params = faithful_fit()
    point, unravel = ravel_pytree(params)
    jacobian = jax.jit(
        jax.jacfwd(lambda v: ravel_pytree(jaxem.em_step(MODEL, unravel(v), FAITHFUL))[0])
    )(point)
    expected = np.sort(np.linalg.eigvals(jacobian).real)[::-1][:11]
    np.testing.assert_allclose(jaxem.rate_spectrum(MODEL, params, FAITHFUL), expected, atol=1e-7)


@pytest.mark.slow
def test_identical_components_are_saddle_that_escape_saddle_leaves():
    identical_components = GaussianParams(
        [FAITHFUL.mean(axis=0)] * 2, [np.cov(FAITHFUL.T, bias=True)] * 2
    )
    saddle_params = jaxem.fit(
        MODEL, FAITHFUL, init=jaxem.MixtureParams([0.5, 0.5], identical_components)
    ).params
    assert jaxem.classify_stationary_point(MODEL, saddle_params, FAITHFUL).kind == "saddle"
    assert all(
        np.isnan(leaf).all()
        for leaf in jax.tree.leaves(jaxem.standard_errors(MODEL, saddle_params, FAITHFUL))
    )
    escaped = jaxem.fit(MODEL, FAITHFUL, init=jaxem.escape_saddle(MODEL, saddle_params, FAITHFUL))
    assert escaped.log_likelihood > jaxem.log_likelihood(MODEL, saddle_params, FAITHFUL) + 1
    assert jaxem.classify_stationary_point(MODEL, escaped.params, FAITHFUL).kind == "maximum"
    assert_trees_close(jaxem.escape_saddle(MODEL, escaped.params, FAITHFUL), escaped.params, 0)


class Unidentified(jaxem.Model):
    """Unit normal columns with means a + b and c."""

    def e_step(self, p, data):
        return (), -((data.x - jax.numpy.array([[p[0] + p[1], p[2]]])) ** 2).sum() / 2

    def unconstrain(self, p):
        return p

    constrain = unconstrain


def test_unidentified_parameters_have_nan_standard_errors():
    a, c = FAITHFUL.mean(axis=0)
    at_maximum = Unidentified(), np.array([1, a - 1, c]), FAITHFUL
    assert jaxem.classify_stationary_point(*at_maximum).kind == "flat"
    np.testing.assert_allclose(jaxem.standard_errors(*at_maximum), [np.nan, np.nan, 272**-0.5])


def test_hessian_and_sandwich_errors_of_one_gaussian_match_closed_forms():
    rng = np.random.default_rng(0)
    x, weights = 1e6 + rng.exponential(size=2500), rng.integers(3, size=2500)
    rows = np.repeat(x, weights)
    n, params = len(rows), make_mixture_params([[rows.mean()]], rows.var())
    score_deviations = {False: np.sqrt(2) * rows.var(), True: ((rows - rows.mean()) ** 2).std()}
    for sandwich, score_deviation in score_deviations.items():
        errors = jaxem.standard_errors(
            mixture(1), params, jaxem.Data(x, weights=weights), sandwich=sandwich
        )
        assert_trees_close(errors, [0, rows.std() / np.sqrt(n), score_deviation / np.sqrt(n)], 1e-7)


@pytest.mark.optimized
@pytest.mark.slow
def test_intervals_have_nominal_coverage_in_simulation():
    truth, rng = make_mixture_params([[0], [3.5]]), np.random.default_rng(0)
    x = 3.5 * rng.integers(2, size=(2000, 1000)) + rng.standard_normal((2000, 1000))

    def covers(x):
        params = jaxem.fit(MODEL, x, init=truth, tol=1e-6).params
        error = ravel_pytree(jaxem.standard_errors(MODEL, params, x))[0]
        estimate = ravel_pytree(params)[0]
        return abs(estimate - ravel_pytree(truth)[0]) < 1.96 * error

    coverage = jax.jit(lambda x: jax.lax.map(covers, x))(x).mean(axis=0)
    np.testing.assert_allclose(coverage, 0.95, atol=0.02)


@pytest.mark.slow
def test_bootstrap_agrees_with_the_sandwich():
    params = faithful_fit()
    samples = jaxem.bootstrap(MODEL, params, FAITHFUL, key(), 1000)
    expected = jaxem.standard_errors(MODEL, params, FAITHFUL, sandwich=True)
    assert samples.sound.all()
    np.testing.assert_allclose(
        ravel_pytree(samples.standard_errors)[0], ravel_pytree(expected)[0], rtol=0.15
    )
    low, high = samples.interval(0.9)
    np.testing.assert_allclose(high.weights - low.weights, 3.29 * expected.weights, rtol=0.15)
    weighted = jaxem.bootstrap(Linkage(), THETA, ANIMALS(), key(), 1000)
    assert weighted.standard_errors == approx(0.0515, rel=0.1)


def test_align_undoes_component_permutation():
    params = make_mixture_params(FAITHFUL[:4], 2.0).replace(weights=np.array([0.1, 0.2, 0.3, 0.4]))
    shuffled = jax.tree.map(lambda leaf: 1.01 * leaf[np.array([2, 0, 3, 1])], params)
    assert_trees_close(
        jax.jit(mixture(4).align)(shuffled, params), jax.tree.map(lambda a: 1.01 * a, params), 1e-12
    )


def test_external_optimizer_reaches_maximum_through_flatten():
    def loss(vector):
        return -jaxem.log_likelihood(MODEL, jaxem.unflatten(MODEL, vector, START), FAITHFUL)

    vector = jaxem.flatten(MODEL, faithful_fit())
    assert_trees_close(jaxem.unflatten(MODEL, vector, START), faithful_fit(), 1e-12)
    result = optimize.minimize(jax.jit(jax.value_and_grad(loss)), vector + 0.1, jac=True)
    np.testing.assert_allclose(result.x, vector, atol=1e-4)
    assert jaxem.flatten(MODEL, START, fixed="components.means").shape == (7,)


def test_bootstrap_refuses_a_model_that_ignores_weights():
    class Mean(jaxem.Model):
        def e_step(self, mean, data):
            return data.x.mean(), -((data.x - mean) ** 2).sum() / 2

        def m_step(self, mean, stats):
            return stats

    with pytest.raises(ValueError, match="row_weights"):
        jaxem.bootstrap(Mean(), 2.0, [1.0, 2.0, 3.0], key(), 4)
