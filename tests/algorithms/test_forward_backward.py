"""The scaled recursion over parallel time segments: its results and its accuracy check."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.sequences import (
    compute_emission_log_densities,
    forward_backward,
    hmm,
    hmm_params,
    random_hmm,
    simulate_regimes,
)

import jaxem
from jaxem.algorithms.forward_backward import Scaled
from jaxem.algorithms.markov import Chain
from jaxem.core.calls import validate_data

N = 6001


@jax.jit
def run_scaled_recursion(chain, data):
    """Return the E-step, posterior and scores, where `data.x` holds emission log-densities."""
    run = Scaled(chain, lambda chunk: chunk.x.T, 8, data)
    assert run.segments.count > 1
    return run.compute_expectations(lambda *_: None), run.posterior(), run.scores()


def run_forward_backward(params, logs, lengths):
    chain = Chain(jnp.asarray(params.initial), jnp.asarray(params.transitions))
    return run_scaled_recursion(chain, validate_data(hmm(2), jaxem.Data(logs, lengths=lengths)))


def make_persistent_params(leak):
    return hmm_params([0.5, 0.5], [[1 - leak, leak], [leak, 1 - leak]], [0, 1])


@pytest.mark.parametrize(("leak", "strength"), [(0.3, 1), (1e-16, 3), (0.06, 0.01), (1e-9, 0.02)])
def test_segmented_recursion_matches_sequential_recursion(leak, strength, dtype):
    # In the last two cases, the filter depends on its initial state for longer than one segment, or
    # indefinitely.
    params, lengths = make_persistent_params(leak), [4000, 1, 2000]
    log_densities = strength * np.random.default_rng(0).standard_normal((N, 2))
    totals, marginals, pairs = zip(
        *(forward_backward(params, part) for part in np.split(log_densities, [4000, 4001])),
        strict=True,
    )
    ((total, counts, _), is_accurate), (q, is_posterior_accurate), (scores, are_scores_accurate) = (
        run_forward_backward(params, log_densities, lengths)
    )
    tolerance = 2e-4 if dtype == np.float32 else 1e-9
    assert is_accurate and is_posterior_accurate and are_scores_accurate
    assert_allclose([total, scores.sum()], sum(totals), rtol=tolerance, atol=tolerance * 10)
    assert_allclose(counts, sum(pairs), rtol=tolerance, atol=tolerance)
    assert_allclose(q.marginals, np.vstack(marginals), atol=tolerance)


def test_sparse_chains_match_reference_when_accuracy_check_passes(dtype):
    accuracy_flags = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        leak = rng.choice([0, 1e-16, 1e-8])
        params = hmm_params([1, 0], [[0.9, 0.1], [leak, 1 - leak]], [0, 1])
        # Each sequence has one change of state, and outliers whose densities nearly or fully
        # underflow.
        log_densities = np.tile(np.repeat([[0.0, -8], [-8, 0]], 150, axis=0), (20, 1))
        size = -np.log(np.finfo(dtype).tiny) * rng.uniform(0.1, 1.5)
        log_densities[rng.integers(1, 300, 3), rng.integers(2, size=3)] -= size
        log_densities = np.vstack([log_densities, [[0, 0]]]).astype(dtype).astype(float)
        ((total, counts, _), is_accurate), (q, is_posterior_accurate), _ = run_forward_backward(
            params, log_densities, [300] * 20 + [1]
        )
        first, other = (forward_backward(params, log_densities[s : s + 300]) for s in (0, 300))
        accuracy_flags.append(bool(is_accurate))
        if is_accurate:
            assert_allclose(total, first[0] + 19 * other[0], rtol=1e-5)
            assert_allclose(counts, first[2] + 19 * other[2], rtol=1e-4, atol=1e-4)
        if is_posterior_accurate:
            assert_allclose(q.marginals[:300], first[1], atol=1e-4)
    assert any(accuracy_flags) and not all(accuracy_flags)


@pytest.mark.slow
def test_fallback_is_chosen_per_restart_under_vmap(dtype):
    x, model = simulate_regimes(n=N, apart=1.0)[0], hmm(2)
    x[1:5000] = np.nan
    starts = (
        random_hmm(0, 2),
        random_hmm(1, 2).replace(transitions=make_persistent_params(1e-16).transitions),
    )
    starts += (starts[0].replace(transitions=[[0.99, 0.01], [0, 1]]),)
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
    stats, totals = jax.vmap(lambda params: jaxem.e_step(model, params, x))(stack)
    for params, total, pairs in zip(starts, totals, stats.transitions, strict=True):
        expected = forward_backward(params, compute_emission_log_densities(params, x))
        assert_allclose(total, expected[0], rtol=1e-6)
        assert_allclose(pairs, expected[2], rtol=2e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [jaxem.e_step, jaxem.posterior, jaxem.predict, jax.grad(jaxem.log_likelihood, 1)]
)
def test_memory_excludes_per_step_transition_matrices(function):
    x, k = jax.ShapeDtypeStruct((1_000_000, 2), np.float64), 64
    compiled = jax.jit(function).lower(hmm(k), random_hmm(0, k), x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 12 * 1_000_000 * k * 8
