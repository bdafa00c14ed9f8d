"""Eager calls pad their data to a few sizes, and their results do not depend on the padding."""

import chex
import jax
import numpy as np
import pandas as pd
import pytest
import support
from scipy.special import logsumexp, softmax
from support import FAITHFUL, approx, assert_trees_close, key, mixture, record_compilations
from support.sequences import (
    compute_emission_log_densities,
    compute_viterbi_path,
    forward_backward,
    hmm_params,
)

import jaxem
from jaxem import families
from jaxem.data.buckets import get_bucket_size

HMM = jaxem.HMM(families.Gaussian("diagonal"), 2)
float32_only = pytest.mark.parametrize("dtype", [np.float32])


def draw_rows(row_count, column_count=2):
    noise = np.random.default_rng(row_count).standard_normal((row_count, column_count))
    return noise + 5 * (np.arange(row_count) // 10 % 2)[:, None]


@pytest.mark.parametrize("width", [1, 7, 300, 5000])
def test_bucket_sizes_bound_the_padding(width):
    counts = np.unique(np.geomspace(1, 2**21, 3000).astype(int))
    sizes = np.array([get_bucket_size(int(count), width) for count in counts])
    assert (sizes >= counts).all()
    assert [get_bucket_size(int(size), width) for size in sizes] == sizes.tolist()
    ratios = sizes / counts
    assert ratios[counts > 8].max() < 2 and ratios[counts > 1024].max() < 1.25
    assert ratios[counts * width > 2**16].max() < 1 + 1 / 16


class TestRowResults(chex.TestCase):
    """An eager call pads the 272 rows and a jitted one does not."""

    @chex.variants(with_jit=True, without_jit=True)
    def test_results_match_scipy(self):
        params = support.make_mixture_params([[2, 55], [4.5, 80]], 20.0)
        log_joint = support.log_joint(params, FAITHFUL)
        expected_results = {
            jaxem.predict: log_joint.argmax(axis=1),
            jaxem.posterior: softmax(log_joint, axis=1),
            jaxem.score_samples: logsumexp(log_joint, axis=1),
            jaxem.log_likelihood: logsumexp(log_joint, axis=1).sum(),
        }
        for function, expected in expected_results.items():
            actual = self.variant(function)(mixture(2), params, jaxem.Data(FAITHFUL))
            assert isinstance(actual, jax.Array)
            chex.assert_equal_shape([actual, expected])
            np.testing.assert_allclose(actual, expected, atol=1e-9)


SEQUENCE_LAYOUTS = {
    "one": draw_rows(130),
    "ragged": [draw_rows(length) for length in (40, 25, 3)],
    # The padded count of 16 times the length bound of 4 equals the padded row count.
    "short": [draw_rows(length) for length in (4, 3, 4, 3, 4, 3, 4, 3, 4, 3, 4)],
    "batch": draw_rows(110).reshape(11, 10, 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", SEQUENCE_LAYOUTS)
def test_padded_sequences_match_numpy(layout):
    params, x = (
        hmm_params([0.3, 0.7], [[0.9, 0.1], [0.2, 0.8]], [[0, 0], [1, 1]], 2),
        SEQUENCE_LAYOUTS[layout],
    )
    parts = [x] if layout == "one" else list(x)
    logs = [compute_emission_log_densities(params, part) for part in parts]
    _, marginals, pairs = zip(*(forward_backward(params, part) for part in logs), strict=True)
    expected_paths = [compute_viterbi_path(params, part) for part in logs]

    paths, q = jaxem.predict(HMM, params, x), jaxem.posterior(HMM, params, x)
    actual_marginals = [part.marginals for part in q] if isinstance(x, list) else q.marginals
    actual = ([paths], [actual_marginals]) if layout == "one" else (paths, actual_marginals)
    actual, expected = [*map(list, actual)], [expected_paths, list(marginals)]
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=0, atol=1e-10)

    rows, weights = np.vstack(parts), np.vstack(marginals).T
    weights /= weights.sum(axis=1, keepdims=True)
    means, counts = weights @ rows, sum(pairs)
    initial = np.mean([part[0] for part in marginals], axis=0)
    transitions = counts / counts.sum(axis=1, keepdims=True)
    expected = initial, transitions, means, weights @ rows**2 - means**2
    assert_trees_close(jaxem.em_step(HMM, params, x), expected, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x"),
    [
        pytest.param(mixture(2), draw_rows(600), id="mixture"),
        pytest.param(HMM, draw_rows(600), id="hmm"),
        pytest.param(jaxem.FactorAnalysis(1), draw_rows(700, 3), id="factors"),
        pytest.param(jaxem.LinearGaussianSSM(2), SEQUENCE_LAYOUTS["short"], id="state-space"),
    ],
)
def test_random_start_does_not_depend_on_padding(model, x):
    data = jaxem.Data(x)
    for seed in range(4):
        expected = jax.jit(jaxem.init)(model, data, key(seed))
        assert_trees_close(jaxem.init(model, data, key(seed)), expected, 1e-9)


@pytest.mark.slow
@float32_only
def test_row_counts_compile_once_for_each_size(dtype):
    def fit_and_predict(row_count):
        x = draw_rows(row_count, 1)
        options = {"n_restarts": 1, "method": jaxem.EM(), "max_iter": row_count}
        with record_compilations() as compiled:
            result = jaxem.fit(model, x, key=key(), **options)
            labels = jaxem.predict(model, result.params, x)
        assert labels.shape == (row_count,) and result.history.shape == (row_count + 1,)
        return bool(compiled)

    model = mixture(2, "spherical")
    row_counts = np.random.default_rng(0).permutation(np.arange(100, 289))
    assert 1 <= sum(map(fit_and_predict, row_counts.tolist())) <= 2
    assert len({get_bucket_size(count) for count in range(100, 1001)}) == 5


INPUT_FORMS = {
    "vector": (mixture(2, "spherical"), lambda x: x[:, 0]),
    "jax": (mixture(2, "spherical"), lambda x: jax.device_put(x.astype(np.float32))),
    "frame": (mixture(2, "spherical"), pd.DataFrame),
    "sequences": (HMM, lambda x: [x[:70], x[70:]]),
    "batch": (HMM, lambda x: x.reshape(-1, 10, 1)),
}


@pytest.mark.slow
@float32_only
@pytest.mark.parametrize("form", INPUT_FORMS)
def test_new_row_count_compiles_nothing(form, dtype):
    def run_calls(row_count):
        x = convert(draw_rows(row_count, 1))
        params = jaxem.init(model, x, key())
        for function in (jaxem.posterior, jaxem.impute, jaxem.log_likelihood):
            function(model, params, x)

    model, convert = INPUT_FORMS[form]
    run_calls(120)
    with record_compilations() as compiled:
        run_calls(130)
    assert not compiled


class RowCountingMixture(jaxem.Mixture):
    def log_likelihood(self, params, data):
        return super().log_likelihood(params, data) / len(data.x)


def test_overriding_subclass_receives_unpadded_rows():
    model = RowCountingMixture(families.Gaussian(), 2)
    params = support.make_mixture_params([[2, 55], [4.5, 80]], 20.0)
    expected = support.log_likelihood(params, FAITHFUL) / len(FAITHFUL)
    assert jaxem.log_likelihood(model, params, FAITHFUL) == approx(expected)
