"""Streamed fits match in-memory fits."""

import numpy as np
import pytest
from support import approx, assert_trees_close, key, log_likelihood, make_two_groups, mixture
from support.backends import (
    HMM_MODEL,
    MIXTURE,
    PROBLEMS,
    assert_same_fit,
    assert_steps_match,
    fit,
    make_incomplete_rows,
    sequences,
)
from support.family_cases import CASES, REPRESENTATIVE_NAMES, N

import jaxem
from jaxem import families

slow = pytest.mark.slow


def split_batches(data):
    """Split `data` into four batches of unequal sizes."""
    edges = (np.array([0, 0.2, 0.45, 0.8, 1]) * len(data)).astype(int)
    return [data[part] for part in map(slice, edges[:-1], edges[1:], strict=True)]


@pytest.mark.parametrize("name", ["mixture", pytest.param("hmm", marks=slow)])
@pytest.mark.slow
def test_streamed_fit_matches_in_memory_fit(name):
    model, data = PROBLEMS[name]
    actual, expected = fit(model, lambda: iter(split_batches(data))), fit(model, data)
    assert_same_fit(actual, expected)
    assert_trees_close(actual.restarts.history[:, :3], expected.restarts.history[:, :3], 1e-9)


def test_e_step_and_log_likelihood_accept_stream():
    x = make_incomplete_rows()
    params = jaxem.init(MIXTURE, x, key())
    for function in (jaxem.e_step, jaxem.log_likelihood):
        actual = function(MIXTURE, params, jaxem.Stream(split_batches(x)))
        assert_trees_close(actual, function(MIXTURE, params, x), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.optimized
def test_fit_is_accurate_on_sorted_memory_map_with_large_offset(tmp_path, dtype):
    rng = np.random.default_rng(0)
    labels = np.sort(rng.choice(4, 300_001, p=[0.5, 0.3, 0.19, 0.01]))
    np.save(
        tmp_path / "x.npy",
        (1e4 + 9 * labels[:, None] + rng.normal(size=(300_001, 2))).astype(dtype),
    )
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    result = jaxem.fit(mixture(4), jaxem.Stream(x, batch_size=50_000), key=key())
    assert result.converged
    np.testing.assert_allclose(result.params.weights, np.bincount(labels) / len(x), atol=1e-5)
    assert result.log_likelihood == approx(log_likelihood(result.params, x), rel=1e-6)


@pytest.mark.slow
@pytest.mark.optimized
def test_single_rare_row_in_stream_is_fitted():
    rng = np.random.default_rng(0)
    codes = rng.integers(2, size=(400_000, 3))
    codes[333_333, 1] = 5
    model = jaxem.Mixture(families.Categorical(6), 1)
    options = {"key": key(), "n_restarts": 1, "method": jaxem.EM()}
    params = jaxem.fit(model, jaxem.Stream(codes, 100_000), **options).params
    assert params.components.probabilities[0, 1, 5] == approx(1 / 400_000)
    x = np.column_stack([rng.normal(size=400_000), codes[:, 1] == 5])
    params = jaxem.fit(mixture(1), jaxem.Stream(x, 100_000), **options).params
    np.testing.assert_allclose(params.components.covariances[0], np.cov(x.T, bias=True), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", REPRESENTATIVE_NAMES)
def test_streamed_steps_match_for_each_form_of_statistics(name):
    case = CASES[name]
    model, fields = case.model(True), case.fields(True, True)
    parts = [
        jaxem.Data(**{n: a[rows] for n, a in fields.items()})
        for rows in split_batches(np.arange(N))
    ]
    stream, data = jaxem.Stream(parts), jaxem.Data(**fields)
    assert_steps_match(model, case.params, stream, data, case.family.traits.needs_rows)


@slow
def test_autoregression_streams_with_its_lags():
    model, data = jaxem.HMM(families.Autoregressive(1), 2), sequences()
    assert_steps_match(
        model, jaxem.init(model, data, key()), jaxem.Stream(split_batches(data)), data
    )


def raise_after_first_batch(batches):
    yield batches[0]
    raise OSError("disk gone")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (raise_after_first_batch, "failed at batch 1: OSError"),
        (lambda batches: batches[:3], "807 rows after 1009"),
        (lambda batches: [batches[0] + 1e-9, *batches[1:]], "other values"),
        (lambda batches: [batches[0][:, :2], *batches[1:]], "2 columns"),
    ],
)
def test_stream_error_carries_last_parameters(fault, message):
    x, passes = make_incomplete_rows(), iter(range(100))

    def source():
        return split_batches(x) if next(passes) < 7 else fault(split_batches(x))

    start = jaxem.init(MIXTURE, x, key())
    with pytest.raises(jaxem.StreamError, match=message) as caught:
        jaxem.fit(MIXTURE, source, init=start, method=jaxem.EM())
    for _ in range(4):  # Two passes inspect the data, and one evaluates the start.
        start = jaxem.em_step(MIXTURE, start, x)
    assert_trees_close(caught.value.params, start, 1e-9)


def test_invalid_streams_raise():
    x = make_two_groups()[0]
    with pytest.raises(TypeError, match="only once"):
        fit(MIXTURE, iter([x]))
    with pytest.raises(ValueError, match="no rows"):
        fit(MIXTURE, jaxem.Stream([]))
    with pytest.raises(ValueError, match=r"In batch 1: .*inf"):
        fit(MIXTURE, jaxem.Stream([x, x + np.inf]))
    with pytest.raises(ValueError, match="One sequence cannot be streamed"):
        fit(HMM_MODEL, jaxem.Stream(sequences()[0]))
    with pytest.raises(TypeError, match="Only fit, e_step and log_likelihood"):
        jaxem.init(MIXTURE, jaxem.Stream(x), key())
