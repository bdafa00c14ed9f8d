"""The associative scans that an accelerator uses, against NumPy and the sequential scans."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_trees_close
from support.sequences import (
    DenseGaussian,
    forward_backward,
    hmm_params,
    path_log_joint,
    random_system,
)

import jaxem
from jaxem.algorithms import markov
from jaxem.algorithms.parallel_scan import should_scan_in_parallel
from jaxem.data.segments import Steps, compute_sequence_indices
from jaxem.utils.hardware import Hardware, use_hardware

# This batch width leaves each scan the smallest chunk, of 256 rows.
ACCELERATOR, CPU = Hardware(True, batch_width=2**28), Hardware(False)

LENGTHS = np.array([500, 1, 200])
STEPS = Steps(*compute_sequence_indices((LENGTHS.sum(),), LENGTHS), len(LENGTHS), 512)

TRANSITIONS = {
    "mixing": [[0.5, 0.3, 0.2], [0.1, 0.8, 0.1], [0.3, 0.3, 0.4]],
    "persistent": np.eye(3) + 1e-12,
    "left to right": [[0.99, 0.01, 0], [0, 0.99, 0.01], [0, 0, 1]],
    "transient first state": [[0.5, 0.5, 0], [0, 0.99, 0.01], [0, 0.01, 0.99]],
    "periodic": np.roll(np.eye(3), 1, axis=1),
}


def split_sequences(rows):
    return np.split(np.asarray(rows), np.cumsum(LENGTHS)[:-1])


@jax.jit
def decode(chain, evidence):
    assert should_scan_in_parallel(STEPS, 3)
    log_filtered, scores = markov.forward(chain, evidence, STEPS)
    viterbi_scores = markov.forward(chain, evidence, STEPS, jnp.max)[0]
    path = markov.backtrack(viterbi_scores, chain, STEPS)
    return scores, markov.smooth(log_filtered, chain, STEPS).marginals, path


def decode_in_parallel(params, evidence, dtype):
    chain = markov.Chain(params.initial.astype(dtype), params.transitions.astype(dtype))
    with use_hardware(ACCELERATOR):
        return map(split_sequences, decode(chain, evidence.astype(dtype)))


def compute_best_log_joint(params, evidence):
    with np.errstate(divide="ignore"):
        scores, transitions = np.log(params.initial) + evidence[0], np.log(params.transitions)
    for row in evidence[1:]:
        scores = (scores[:, None] + transitions).max(axis=0) + row
    return scores.max()


@pytest.mark.parametrize("name", TRANSITIONS)
@pytest.mark.parametrize("strength", [0.01, 3])
def test_hidden_markov_scans_match_numpy(name, strength, dtype):
    rng, params = np.random.default_rng(0), hmm_params([1, 0, 0], TRANSITIONS[name], [0, 1, 2])
    evidence = strength * rng.standard_normal((LENGTHS.sum(), 3))
    evidence[[40, 300, 600], [0, 1, 2]] -= 1000  # These densities underflow in either dtype.
    if name == "transient first state":
        # The chain must leave state 0, which then explains the data far better than the others.
        evidence[5, 0] = -np.inf
        evidence[6:500, 0] += 30
    evidence = evidence.astype(dtype).astype(float)
    tolerance = 3e-4 if dtype == np.float32 else 1e-9
    outputs = zip(
        split_sequences(evidence), *decode_in_parallel(params, evidence, dtype), strict=True
    )
    for logs, scores, marginals, path in outputs:
        total, expected_marginals, _ = forward_backward(params, logs)
        assert_allclose(scores.sum(dtype=float), total, rtol=tolerance / 100, atol=tolerance)
        assert_allclose(marginals, expected_marginals, atol=tolerance)
        best_log_joint = compute_best_log_joint(params, logs)
        assert_allclose(path_log_joint(params, logs, path[None]), best_log_joint, atol=tolerance)


@pytest.mark.parametrize("step", [0, 100, 499])
def test_impossible_step_affects_its_whole_sequence_and_no_other(step, dtype):
    params = hmm_params([1, 0, 0], TRANSITIONS["mixing"], [0, 1, 2])
    evidence = np.random.default_rng(0).standard_normal((LENGTHS.sum(), 3))
    evidence[step] = -np.inf
    scores, marginals, paths = decode_in_parallel(params, evidence, dtype)
    assert_array_equal(np.isfinite(scores[0]), np.arange(500) < step)
    assert (marginals[0] == 0).all() and (paths[0] == -1).all()
    assert_allclose(marginals[2], forward_backward(params, evidence[501:])[1], atol=1e-5)


@pytest.mark.slow
def test_second_derivatives_of_hidden_markov_scans_match_sequential_scans():
    evidence = np.random.default_rng(0).standard_normal((LENGTHS.sum(), 3))

    def summarize(transitions):
        chain = markov.Chain(jnp.array([1.0, 0, 0]), transitions)
        log_filtered, scores = markov.forward(chain, evidence, STEPS)
        marginals = markov.smooth(log_filtered, chain, STEPS).marginals
        return scores.sum() + jnp.sum(marginals * evidence)

    def compute_derivatives(hardware):
        transitions = jnp.array(TRANSITIONS["transient first state"])
        with use_hardware(hardware):
            return jax.jit(lambda a: jax.jvp(jax.grad(summarize), (a,), (a**2,)))(transitions)

    assert_trees_close(compute_derivatives(ACCELERATOR), compute_derivatives(CPU), 1e-8)


def make_sparse_observations():
    """Return 300 steps of one column, fewer than the states, with a long run of missing values."""
    x = np.random.default_rng(0).standard_normal((300, 1))
    x[0] = x[150:270] = np.nan
    return x


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_kalman_scans_match_the_dense_gaussian_across_chunks(dtype):
    x, model = make_sparse_observations(), jaxem.LinearGaussianSSM(3)
    for radius in (0.9, 1):  # The second filter never forgets its initial state.
        params = random_system(0, k=3, d=1, p=0)
        matrix = params.transitions.matrix * radius / 0.9
        params = params.replace(transitions=params.transitions.replace(matrix=matrix))
        with use_hardware(ACCELERATOR):
            q = jaxem.posterior(model, params, x)
        dense = DenseGaussian(params, x)
        assert_trees_close(
            (q.means.ravel(), q.covariances), (dense.states[0], dense.blocks()), 1e-3
        )


@pytest.mark.slow
def test_gradient_of_kalman_scans_matches_finite_difference_of_the_dense_gaussian():
    x, model = make_sparse_observations()[:170], jaxem.LinearGaussianSSM(3)
    params, direction = (random_system(seed, k=3, d=1, p=0) for seed in (0, 1))
    with use_hardware(ACCELERATOR):
        gradient = jax.grad(jaxem.log_likelihood, 1)(model, params, x)

    def compute_log_likelihood(step):
        moved = jax.tree.map(lambda a, b: a + step * b, params, direction)
        return DenseGaussian(moved, x).log_likelihood

    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    expected = (compute_log_likelihood(1e-6) - compute_log_likelihood(-1e-6)) / 2e-6
    assert_allclose(slope, expected, rtol=1e-5)
