"""Variants of EM against NumPy, methods that users write, and records of each step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import support
from numpy.testing import assert_allclose
from scipy import special
from support import (
    DEATH_MAXIMUM,
    POISSON_MIXTURE,
    approx,
    assert_trees_close,
    death_notices,
    death_start,
    get_batch_element,
    key,
    make_mixture_params,
    mixture,
)
from support.sequences import compute_emission_log_densities, enumerate_paths, hmm, random_hmm

import jaxem
from jaxem.families import GaussianParams

X = np.random.default_rng(0).standard_normal((272, 2)) + np.repeat([[0, 0], [2, 1]], 136, axis=0)
START = make_mixture_params([[-1, 1], [1, -1]])


def record_params(params):
    return params


def record_means(params):
    return {"means": params.components.means, "largest": jnp.argmax(params.weights)}


def take_numpy_m_step(q):
    means = np.stack([np.average(X, axis=0, weights=w) for w in q.T])
    covariances = np.stack([np.cov(X.T, aweights=w, bias=True) for w in q.T])
    return jaxem.MixtureParams(q.mean(axis=0), GaussianParams(means, covariances))


def assert_steps_match_numpy(method, compute_q):
    result, expected = (
        jaxem.fit(mixture(2), X, init=START, method=method, record=record_params),
        START,
    )
    assert result.converged and result.n_iter > 5
    for step in range(result.n_iter + 1):
        assert_trees_close(get_batch_element(result.records, step), expected, 1e-9)
        assert result.history[step] == approx(support.log_likelihood(expected, X), abs=1e-8)
        expected = take_numpy_m_step(compute_q(support.log_joint(expected, X), step))
    assert_trees_close(result.params, expected, 1e-6)


def test_hard_em_equals_numpy_classification_em():
    assert_steps_match_numpy(jaxem.HardEM(), lambda log_joint, _: np.eye(2)[log_joint.argmax(1)])


def test_annealed_em_equals_numpy_and_outlasts_a_constant_stage():
    # The steps at the first temperature converge long before it ends.
    def get_beta(step):
        return jnp.where(step < 600, 1.1, 1.0)

    def compute_q(log_joint, step):
        return special.softmax((1.1 if step < 600 else 1) * log_joint, axis=1)

    assert_steps_match_numpy(jaxem.AnnealedEM(get_beta), compute_q)


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0.3, np.inf])
def test_hidden_markov_variants_match_enumeration(beta):
    x, params = np.random.default_rng(2).standard_normal((10, 2)), random_hmm(1, k=2)
    params = params.replace(emissions=params.emissions.replace(means=np.array([[0.0, 0], [2, 2]])))
    x[3:7] += 2
    paths, log_joints = enumerate_paths(params, compute_emission_log_densities(params, x))
    probabilities = special.softmax(min(beta, 1e9) * log_joints)
    states = np.eye(2)[paths]
    marginals = np.einsum("p,ptk->kt", probabilities, states)
    pairs = np.einsum("p,pti,ptj->ij", probabilities, states[:, :-1], states[:, 1:])
    method = jaxem.HardEM() if beta == np.inf else jaxem.AnnealedEM(lambda _: beta)
    actual = jaxem.fit(hmm(2), x, init=params, method=method, tol=0, max_iter=1).params
    assert_allclose(actual.transitions, pairs / pairs.sum(axis=1, keepdims=True), atol=1e-9)
    assert_allclose(actual.emissions.means, marginals @ x / marginals.sum(1, keepdims=True), 1e-9)


@pytest.mark.slow
def test_natural_gradient_reaches_the_maximum_by_the_same_steps_in_any_units(dtype):
    method, scale = jaxem.NaturalGradient(0.8), 1000
    result = jaxem.fit(mixture(2), X, init=START, method=method)
    expected = START
    for _ in range(1000):
        expected = take_numpy_m_step(special.softmax(support.log_joint(expected, X), axis=1))
    assert result.converged
    assert result.objective == approx(support.log_likelihood(expected, X), abs=2e-3)
    scaled_start = make_mixture_params(scale * START.components.means, scale**2)
    scaled = jaxem.fit(mixture(2), scale * X, init=scaled_start, method=method)
    assert_allclose(scaled.history[:10] + X.size * np.log(scale), result.history[:10], atol=0.01)


def take_over_relaxed_step(model, params, data, step):
    old, new = (jaxem.flatten(model, p) for p in (params, jaxem.em_step(model, params, data)))
    return jaxem.unflatten(model, old + 1.8 * (new - old), params)


def test_over_relaxed_custom_method_converges_in_fewer_steps_than_em(dtype):
    methods = jaxem.CustomMethod(take_over_relaxed_step), jaxem.EM()
    relaxed, plain = (
        jaxem.fit(POISSON_MIXTURE, death_notices(), init=death_start(1), method=m) for m in methods
    )
    assert relaxed.converged and relaxed.n_iter < 0.7 * plain.n_iter
    assert relaxed.objective == approx(DEATH_MAXIMUM, abs=2e-3 if dtype == np.float32 else 1e-8)


def clip_means(model, params, data, step):
    assert data.n_rows == len(X)
    params = jaxem.em_step(model, params, data)
    means = jnp.minimum(params.components.means, 1e6 + 0.5)
    return params.replace(components=params.components.replace(means=means))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_custom_method_and_records_use_the_units_of_shifted_data(dtype):
    start = make_mixture_params(START.components.means + 1e6)
    options = {"method": jaxem.CustomMethod(clip_means), "record": record_means}
    result = jaxem.fit(mixture(2), X + 1e6, init=start, tol=0, max_iter=2, **options)
    expected = np.minimum(support.em_step(START, X)[1], 0.5)
    assert_allclose(
        result.records["means"][:2] - 1e6, [START.components.means, expected], atol=1e-6
    )


class HalfSteps(jaxem.Method):
    """Moves halfway to each EM step, and counts its steps in its own state."""

    def init(self, problem, params):
        return params, jnp.int32(0)

    def step(self, problem, state):
        params, count = state
        objective, _, new_params = problem.em_step(params)
        halfway = jax.tree.map(lambda a, b: (a + b) / 2, params, new_params)
        return (halfway, count + 1), jaxem.StepInfo(params, objective)


@pytest.mark.parametrize("dtype", [np.float32])
def test_method_subclass_gets_a_stopping_rule(dtype):
    result = jaxem.fit(POISSON_MIXTURE, death_notices(), init=death_start(1), method=HalfSteps())
    assert result.converged and result.objective == approx(DEATH_MAXIMUM, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_records_of_restarts_agree_under_jit_and_vmap(dtype):
    def fit(x):
        options = {"n_restarts": 3, "method": jaxem.EM(), "max_iter": 40, "tol": 0.01}
        return jaxem.fit(mixture(2), x, key=key(), record=record_means, **options)

    x = support.make_two_groups(n=272)[0]
    eager, traced = fit(x), jax.jit(jax.vmap(fit))(np.stack([x, -x]))
    assert_allclose(traced.restarts.records["means"][0], eager.restarts.records["means"], atol=1e-4)
    means, last = eager.records["means"], int(eager.n_iter)
    assert means.shape == (41, 2, 2) and eager.records["largest"].dtype == np.int32
    assert (means[last] == eager.params.components.means).all() and np.isnan(
        means[last + 1 :]
    ).all()
    with pytest.raises(ValueError, match="record would store"):
        jaxem.fit(mixture(2), x, key=key(), n_restarts=3, record=lambda _: jnp.zeros(10**5))


@pytest.mark.slow
def test_compare_records_each_run_of_a_batch_of_data_sets():
    methods, batch = {"hard": jaxem.HardEM()}, np.stack([X, X[::-1] + 0.5])
    traces = jaxem.compare(mixture(2), batch, methods, init=START, record=record_params)["hard"]
    for trace, x in zip(traces, batch, strict=True):
        assert trace.objective[0] == approx(support.log_likelihood(START, x))
        assert_trees_close(get_batch_element(trace.records, -1), trace.result.params, 1e-12)


@pytest.mark.slow
def test_gradient_through_the_e_step_equals_a_finite_difference():
    x, params = np.random.default_rng(0).standard_normal((9, 2)), random_hmm(0, k=2)
    method, step_size = jaxem.Gradient(optax.sgd(1e-6)), 1e-6
    moved = jaxem.fit(hmm(2), x, init=params, method=method, tol=0, max_iter=1).params

    def compute_log_likelihood(shift):
        shifted = params.replace(
            emissions=params.emissions.replace(means=params.emissions.means + shift)
        )
        return special.logsumexp(
            enumerate_paths(params, compute_emission_log_densities(shifted, x))[1]
        )

    # A mean's coordinate is in units of its standard deviation.
    direction = np.array([[0, 1.0], [0, 0]])
    slope = (
        compute_log_likelihood(1e-5 * direction) - compute_log_likelihood(-1e-5 * direction)
    ) / 2e-5
    expected = step_size * slope * params.emissions.covariances[0, 1] / len(x)
    assert moved.emissions.means[0, 1] - params.emissions.means[0, 1] == approx(expected, 1e-4)


def test_invalid_method_arguments_raise():
    with pytest.raises(ValueError, match="learning_rate must be a positive number"):
        jaxem.NaturalGradient(-1)
    with pytest.raises(TypeError, match="schedule must be a function"):
        jaxem.AnnealedEM(0.5)
    with pytest.raises(ValueError, match="update returned shapes"):
        method = jaxem.CustomMethod(lambda model, params, data, step: params.weights)
        jaxem.fit(POISSON_MIXTURE, death_notices(), init=death_start(), method=method)
