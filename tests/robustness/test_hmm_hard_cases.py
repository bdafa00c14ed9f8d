"""Inputs on which other libraries' hidden Markov models fail, under default settings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from support import hardware_and_dtypes, key
from support.sequences import (
    compute_emission_log_densities,
    forward_backward,
    hmm,
    hmm_params,
    simulate_regimes,
)

import jaxem
from jaxem.families import Categorical, CategoricalParams, GaussianParams


@pytest.mark.parametrize("leak", [0, 1e-30, 1e-16])
@pytest.mark.parametrize("distance", [20, 60])
@hardware_and_dtypes
@pytest.mark.usefixtures("hardware")
def test_outlier_before_absorbing_state_matches_log_space_reference(leak, distance, dtype):
    path, model = np.repeat([0, 1], 40), hmm(2)
    x = distance * path + np.random.default_rng(0).standard_normal(80)
    x[5] = distance
    params = hmm_params([1, 0], [[0.95, 0.05], [leak, 1]], [0, distance])
    total, marginals, _ = forward_backward(
        params, compute_emission_log_densities(params, x[:, None])
    )
    assert marginals[6:40, 0].min() > 0.99
    assert_allclose(
        [jaxem.log_likelihood(model, params, x), jaxem.e_step(model, params, x)[1]],
        total,
        rtol=1e-6,
    )
    assert_allclose(jaxem.posterior(model, params, x).marginals, marginals, atol=1e-5)
    assert_array_equal(jaxem.predict(model, params, x), marginals.argmax(axis=1))


@pytest.mark.slow
@pytest.mark.parametrize("unused_state", [False, True], ids=["scaled", "logs"])
@pytest.mark.optimized
@hardware_and_dtypes
@pytest.mark.usefixtures("hardware")
def test_long_sequence_log_likelihood_is_accurate(unused_state, dtype):
    rng = np.random.default_rng(0)
    probabilities = [0.5, 0.5, 0] if unused_state else [0.25, 0.5, 0.25]
    x = (3.0 * rng.integers(2, size=200_000) + rng.standard_normal(200_000)).astype(np.float32)
    params = hmm_params(probabilities, [probabilities] * 3, [0, 3, 0])
    expected = special.logsumexp(
        compute_emission_log_densities(params, x[:, None]), b=probabilities, axis=1
    ).sum()
    stats, total = jaxem.e_step(hmm(3), params, x)
    assert_allclose([total, jaxem.log_likelihood(hmm(3), params, x)], expected, rtol=3e-7)
    assert_allclose([stats.transitions.sum() + 1, stats.counts.sum()], 200_000, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_left_to_right_fit_keeps_structural_zeros(dtype):
    x = np.repeat([0.0, 5, 10], 60) + np.random.default_rng(0).standard_normal(180)
    start = hmm_params([1, 0, 0], [[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]], [0, 5, 10])
    result = jaxem.fit(model := hmm(3), x, init=start)
    assert result.converged and jaxem.n_parameters(model, result.params) == 8
    assert_array_equal(result.params.initial, [1, 0, 0])
    assert_array_equal(result.params.transitions == 0, start.transitions == 0)
    assert_allclose(np.diag(result.params.transitions, 1), 1 / 60, rtol=1e-2)
    errors = jaxem.standard_errors(model, result.params, x).transitions
    assert_allclose(
        errors, (59 / 60**3) ** 0.5 * np.array([[1, 1, 0], [0, 1, 1], [0, 0, 0]]), rtol=1e-2
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_zero_probability_step_is_reported_by_index(dtype):
    x, model = np.random.default_rng(0).integers(2, size=20), jaxem.HMM(Categorical(3), 2)
    x[10] = 2
    emissions = CategoricalParams([[[0.8, 0.2, 0]], [[0.3, 0.7, 0]]])
    params = jaxem.HMMParams([0.5, 0.5], np.full((2, 2), 0.5), emissions)
    assert jaxem.log_likelihood(model, params, x) == -np.inf
    params = params.replace(emissions=CategoricalParams([[[0.8, 0.2, 0]], [[0, 1, 0]]]))
    assert (
        jaxem.fit(model, x % 2, init=params, method=jaxem.EM()).params.emissions.probabilities[
            1, 0, 0
        ]
        == 0
    )
    for call in (
        jaxem.predict,
        jaxem.posterior,
        lambda m, p, x: jaxem.fit(m, x, init=p, method=jaxem.EM()),
    ):
        with pytest.raises(ValueError, match="step 10 of sequence 0"):
            call(model, params, x)


@pytest.mark.slow
def test_zero_probability_sequence_with_zero_weight_is_ignored():
    model, emissions = jaxem.HMM(Categorical(2), 2), CategoricalParams([[[1.0, 0]], [[0, 1.0]]])
    params = jaxem.HMMParams([1, 0], [[0.5, 0.5], [0, 1]], emissions)
    parts = [np.array([0, 0, 0, 1]), np.array([0, 1, 0])]
    assert_allclose(
        jaxem.em_step(model, params, jaxem.Data(parts, [1, 0])).transitions[0], [2 / 3, 1 / 3]
    )
    with pytest.raises(ValueError, match="step 2 of sequence 1"):
        jaxem.predict(model, params, parts)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_fit_is_equivariant_to_scale_and_shift(dtype):
    # The shapes are those of the hidden Markov model in `test_degenerate_fits.py`.
    (x, path), model = simulate_regimes(n=272, k=3), hmm(3, "full")
    baseline = jaxem.fit(model, x, key=key(), n_restarts=16).params
    for scale, shift in ((1, 1e4), (1e-4, 0)):
        result = jaxem.fit(model, transformed := scale * x + shift, key=key(1), n_restarts=16)
        assert result.converged
        assert_array_equal(jaxem.predict(model, result.params, transformed), path)
        assert_allclose(
            result.params.emissions.covariances / scale**2,
            baseline.emissions.covariances,
            atol=2e-3,
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_empty_state_keeps_parameters(dtype):
    start = hmm_params(np.full(3, 1 / 3), np.full((3, 3), 1 / 3), [0, 6, 500])
    result = jaxem.fit(hmm(3), simulate_regimes(n=272)[0][:, 0], init=start)
    assert result.converged and result.flags.empty.tolist() == [False, False, True]
    assert_allclose(result.params.emissions.means, start.emissions.means, atol=0.2)
    assert_allclose(result.params.transitions[2], 1 / 3, rtol=1e-5)
    assert (result.params.transitions > 0).all()


def test_invalid_models_and_parameters_raise():
    x = simulate_regimes(n=80)[0][:, 0]
    params = hmm_params([0.5, 0.5], np.full((2, 2), 0.5), [0, 1])
    for change, message in [
        ({"initial": [0.9, 0.9]}, "initial must sum to 1"),
        ({"transitions": [[0.9, 0.5], [0.1, 0.5]]}, "each row of transitions must sum to 1"),
        ({"transitions": [0.5, 0.5]}, "transitions has shape"),
        ({"emissions": GaussianParams(np.ones((2, 2)), np.ones((2, 2)))}, "1 columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxem.log_likelihood(hmm(2), params.replace(**change), x)
    with pytest.raises(ValueError, match="3 distinct rows but n_states is 5"):
        jaxem.fit(hmm(5), np.arange(90) % 3, key=key())
