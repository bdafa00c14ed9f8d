"""Transitions that depend on covariates, and stationary starts, against sums over all paths."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats
from support import approx, key
from support.steps import assert_step_maximizes_q

import jaxem
from jaxem.core.calls import validate_data
from jaxem.families import Gaussian, GaussianParams

K, MEANS = 3, np.array([-1.5, 0, 2])
rng = np.random.default_rng(0)
COEFFICIENTS = rng.standard_normal((K, K, 2)) * (np.arange(K) > 0)[:, None]
EMISSIONS = GaussianParams(MEANS[:, None], np.ones(K))
MODEL = jaxem.HMM(
    Gaussian("spherical"), K, transition_model=jaxem.Logistic(), initial_distribution="stationary"
)
PARAMS = jaxem.HMMParams(None, jaxem.LogisticParams(COEFFICIENTS), EMISSIONS)
X, U = 1.5 * rng.standard_normal((2, 40))


def compute_transitions(u):
    return special.softmax(COEFFICIENTS[..., 0] + u[:, None, None] * COEFFICIENTS[..., 1], axis=2)


def compute_stationary(transitions):
    return np.linalg.matrix_power(transitions, 4096)[0]


def enumerate_paths(x, u):
    """Return every path, and its joint log-probability with `x`."""
    paths, steps = np.array(list(itertools.product(range(K), repeat=len(x)))), np.arange(1, len(x))
    transitions = compute_transitions(u)
    log_joint = np.log(compute_stationary(transitions[0])[paths[:, 0]])
    log_joint += np.log(transitions[steps, paths[:, :-1], paths[:, 1:]]).sum(axis=1)
    return paths, log_joint + stats.norm.logpdf(x, MEANS[paths]).sum(axis=1)


@pytest.mark.slow
def test_inference_matches_enumeration_of_two_sequences():
    data = jaxem.Data(X[:11], covariates=U[:11], lengths=[5, 6])
    first, (paths, log_joint) = enumerate_paths(X[:5], U[:5])[1], enumerate_paths(X[5:11], U[5:11])
    expected = special.logsumexp(first) + special.logsumexp(log_joint)
    assert jaxem.log_likelihood(MODEL, PARAMS, data) == approx(expected, 1e-10)
    np.testing.assert_array_equal(jaxem.predict(MODEL, PARAMS, data)[5:], paths[log_joint.argmax()])

    q, indicators = jaxem.posterior(MODEL, PARAMS, data), np.eye(K)[paths]
    pairs = np.einsum(
        "p,pti,ptj->tij", special.softmax(log_joint), indicators[:, :-1], indicators[:, 1:]
    )
    assert q.pairwise[5:] == approx(pairs, abs=1e-10)
    assert jaxem.elbo_decomposition(MODEL, PARAMS, data, q).elbo == approx(expected, 1e-10)

    tempered = jax.jit(MODEL.tempered_posterior)(PARAMS, validate_data(MODEL, data), 0.4)
    assert tempered.marginals[5:] == approx(
        np.tensordot(special.softmax(0.4 * log_joint), indicators, 1), abs=1e-10
    )

    future = jaxem.forecast(MODEL, PARAMS, data, 2, covariates=U[:4].reshape(2, 2, 1))
    next_matrices = compute_transitions(U[2:4])
    assert future.states[1, 1] == approx(
        pairs[-1].sum(axis=0) @ next_matrices[0] @ next_matrices[1]
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_long_sequence_matches_forward_recursion(dtype, hardware):
    x, u = np.random.default_rng(1).standard_normal((2, 5000))
    transitions, expected = compute_transitions(u), 0
    filtered = compute_stationary(transitions[0])
    for matrix, likelihoods in zip(transitions, stats.norm.pdf(x[:, None], MEANS), strict=True):
        joint = filtered @ matrix * likelihoods
        filtered, expected = joint / joint.sum(), expected + np.log(joint.sum())
    assert jaxem.log_likelihood(MODEL, PARAMS, jaxem.Data(x, covariates=u)) == approx(
        expected, 2e-6
    )


@pytest.mark.slow
def test_e_step_stores_no_matrix_for_each_step():
    state_count, step_count = 40, 200_000
    model = MODEL.replace(n_states=state_count, initial_distribution="free")
    data = jaxem.Data(np.arange(step_count) % 99.0, covariates=np.cos(np.arange(step_count)))
    params = jax.eval_shape(lambda: jaxem.init(model, data, key()))
    compiled = (
        jax.jit(lambda p, d: jaxem.e_step(model, p, d)[0].transitions.score)
        .lower(params, data)
        .compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * step_count * state_count**2 / 3


@pytest.mark.slow
def test_samples_follow_the_covariates_of_the_step_that_is_entered():
    u = np.resize([-1.5, 1.5], 40_000)
    path = np.asarray(jaxem.sample(MODEL, PARAMS, key(), len(u), covariates=u)[1])
    counts = np.zeros((K, K))
    np.add.at(counts, (path[::2], path[1::2]), 1)
    expected = counts.sum(axis=1, keepdims=True) * compute_transitions(u[1:2])[0]
    assert stats.chisquare(counts, expected, axis=None, ddof=K - 1).pvalue > 1e-3


@pytest.mark.slow
def test_stationary_start_of_constant_transitions_has_an_exact_m_step():
    model, transitions = MODEL.replace(transition_model=None), compute_transitions(U[:1])[0]
    params, data = jaxem.HMMParams(None, transitions, EMISSIONS), jaxem.Data(X, lengths=[4] * 10)
    free = (
        model.replace(initial_distribution="free"),
        params.replace(initial=compute_stationary(transitions)),
    )
    assert jaxem.log_likelihood(model, params, data) == approx(jaxem.log_likelihood(*free, data))
    assert_step_maximizes_q(model, params, data)


def test_inconsistent_arguments_are_refused():
    with pytest.raises(ValueError, match="initial must be None"):
        jaxem.log_likelihood(
            MODEL, PARAMS.replace(initial=np.ones(K) / K), jaxem.Data(X, covariates=U)
        )
    with pytest.raises(ValueError, match="need Data"):
        jaxem.fit(MODEL, X, key=key())
    with pytest.raises(ValueError, match="initial_distribution is 'uniform'"):
        MODEL.replace(initial_distribution="uniform")
