"""Stepwise EM."""

import jax
import numpy as np
import pytest
from support import (
    assert_trees_close,
    em_step,
    key,
    log_likelihood,
    make_mixture_params,
    make_two_groups,
    mixture,
)
from support.backends import PROBLEMS
from support.family_cases import CASES
from support.steps import log_prior

import jaxem
from jaxem import families, online
from jaxem.core.calls import validate_data, validate_params

MODEL, START = mixture(2), make_mixture_params([[1.0, 2.0], [4.0, 3.0]], 4.0)
BATCHES = make_two_groups(n=100_000)[0].reshape(200, 500, 2)


def run_updates(state, batches):
    for batch in batches:
        state = online.update(MODEL, state, batch)
    return state


@pytest.mark.parametrize("dtype", [np.float32])
def test_one_pass_approximates_batch_fit(dtype):
    x, state = BATCHES.reshape(-1, 2), run_updates(online.init(MODEL, START, BATCHES[0]), BATCHES)
    maximum = make_mixture_params([[0, 0], [6, 6]])
    for _ in range(3):
        maximum = jax.tree.unflatten(jax.tree.structure(maximum), em_step(maximum, x))
    assert abs(log_likelihood(maximum, x) - log_likelihood(state.params, x)) / len(x) < 2e-4
    assert (state.seen, state.n_updates) == (100_000, 200)


def test_resumed_run_matches_uninterrupted_run(tmp_path):
    start = online.init(MODEL, START, BATCHES[0])
    np.savez(tmp_path / "state.npz", *jax.tree.leaves(run_updates(start, BATCHES[:7])))
    with np.load(tmp_path / "state.npz") as saved:
        resumed = run_updates(
            jax.tree.unflatten(jax.tree.structure(start), saved.values()), BATCHES[7:20]
        )
    assert_trees_close(resumed, run_updates(start, BATCHES[:20]), 0)


def test_invalid_batch_raises_eagerly_and_is_skipped_under_tracing():
    start, invalid_batches = online.init(MODEL, START, BATCHES[0]), BATCHES[:4].copy()
    invalid_batches[2, 0, 0] = np.inf
    with pytest.raises(ValueError, match="inf"):
        run_updates(start, invalid_batches)
    state = jax.lax.scan(
        lambda state, x: (online.update(MODEL, state, x), None), start, invalid_batches
    )[0]
    assert state.n_skipped == 1
    assert_trees_close(state.params, run_updates(start, invalid_batches[[0, 1, 3]]).params, 1e-10)
    with pytest.raises(ValueError, match="decay must be above"):
        online.update(MODEL, start, BATCHES[0], decay=0.3)


def test_category_absent_from_early_batches_is_learned():
    codes = np.random.default_rng(0).integers(2, size=(40, 100, 4))
    codes[20::2, :5, 0] = 2
    model = jaxem.Mixture(families.Categorical(3), 1)
    state = online.init(model, jaxem.init(model, codes[0], key()), codes[0])
    for batch in codes:
        state = online.update(model, state, batch)
    assert 0.0125 < state.params.components.probabilities[0, 0, 2] < 0.03


MODEL_CASES = [
    (jaxem.FactorAnalysis(1), "mixture"),
    (jaxem.MultivariateNormal(), "mixture"),
    (jaxem.VariationalMixture(families.Gaussian(), 3), "mixture"),
    (jaxem.HMM(families.Autoregressive(1), 2), "hmm"),
    (jaxem.LinearGaussianSSM(1), "hmm"),
]


def assert_recentered_statistics_keep_fixed_point(model, data):
    """Assert that M-steps on re-centred statistics maximise the same Q function as one M-step."""
    data = validate_data(model, data)
    params = validate_params(model, jaxem.init(model, data, key()), data)
    stats = jaxem.e_step(model, params, data)[0]

    def run_em(stats, params):
        return jax.lax.scan(
            lambda current, _: (model.m_step(current, model.restate(stats, params, current)), None),
            params,
            length=60,
        )[0]

    iterated, single_step = jax.jit(run_em)(stats, params), jaxem.m_step(model, params, stats)
    if isinstance(model, jaxem.VariationalMixture):
        return assert_trees_close(iterated, single_step, 1e-7)
    objectives = [
        jaxem.q_function(model, p, params, data) + log_prior(model, p)
        for p in (single_step, iterated)
    ]
    assert objectives[1] >= objectives[0] - 1e-7


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["gaussian", "t", "poisson", "censored exponential", "gamma", "censored regression", "product"],
)
def test_recentered_family_statistics_keep_fixed_point(name):
    case = CASES[name]
    data = jaxem.Data(**case.fields(True, True))
    assert_recentered_statistics_keep_fixed_point(case.model(True), data)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "name"), MODEL_CASES)
def test_recentered_model_statistics_keep_fixed_point(model, name):
    assert_recentered_statistics_keep_fixed_point(model, PROBLEMS[name][1])
