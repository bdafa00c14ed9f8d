"""Properties of a fit: row order, column order, units, padding and tracing do not change it."""

from functools import cache

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import approx, key

import jaxem
from jaxem import families

# The mixture shares its programs with `test_precision.py`.
UNIT_COUNT, PADDING_COUNT, STEP_COUNT, COLUMN_COUNT = 100, 12, 3, 3
MODELS = {
    "mixture": jaxem.Mixture(families.Gaussian(), 2),
    "normal_with_missing_values": jaxem.MultivariateNormal(),
    "factor_analysis": jaxem.FactorAnalysis(1),
    "hmm": jaxem.HMM(families.Gaussian("diagonal"), 2),
}

every_model = pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("mixture", np.float32),
        pytest.param("normal_with_missing_values", np.float64, marks=pytest.mark.slow),
        pytest.param("factor_analysis", np.float32, marks=pytest.mark.slow),
        pytest.param("hmm", np.float32, marks=pytest.mark.slow),
    ],
)
seeded = settings(
    max_examples=8,
    derandomize=True,
    database=None,
    deadline=None,
    # The `dtype` fixture only sets a flag, which holds for every example.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
seeds = st.integers(0, 2**16)


def draw_column_values(low, high):
    return st.lists(st.floats(low, high), min_size=COLUMN_COUNT, max_size=COLUMN_COUNT).map(
        np.array
    )


def generate_data(name, seed, dtype):
    """Return rows or sequences from two separated groups, with one clear maximum."""
    rng = np.random.default_rng(seed)
    shape = (UNIT_COUNT, STEP_COUNT) if MODELS[name].traits.takes_sequences else (UNIT_COUNT,)
    labels = rng.permutation(np.arange(np.prod(shape)) % 2).reshape(*shape, 1)
    separation = 3 if name == "factor_analysis" else 8
    x = separation * labels + rng.standard_normal((*shape, COLUMN_COUNT))
    if name == "normal_with_missing_values":
        x.reshape(-1)[::7] = np.nan
    return x.astype(dtype)


def fit_weighted(model, x, weights):
    return jaxem.fit(model, jaxem.Data(x, weights=weights), key=key(), n_restarts=4)


@cache
def get_jitted_fit(name):
    return jax.jit(lambda x, weights: fit_weighted(MODELS[name], x, weights))


def compute_scores(name, x, padding_value=0.0, padding_indices=None, traced=False):
    """Return the fitted log-density of each row. Padding keeps every call at one shape."""
    indices = np.full(PADDING_COUNT, len(x)) if padding_indices is None else padding_indices
    padded = np.insert(x, indices, padding_value, axis=0)
    weights = np.insert(np.ones(len(x), x.dtype), indices, 0)
    if traced:
        result = get_jitted_fit(name)(padded, weights)
    else:
        result = fit_weighted(MODELS[name], padded, weights)
    assert result.converged
    scores = np.asarray(jaxem.score_samples(MODELS[name], result.params, x), float)
    assert float(result.log_likelihood) == approx(scores.sum(), abs=get_tolerance(x.dtype))
    return scores


def get_tolerance(dtype):
    return 0.02 if dtype == np.float32 else 1e-5


def assert_same_scores(actual, expected, dtype):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=get_tolerance(dtype))


@every_model
@seeded
@given(seed=seeds, order=st.permutations(range(UNIT_COUNT)))
def test_fit_is_invariant_to_row_order(name, dtype, seed, order):
    x = generate_data(name, seed, dtype)
    assert_same_scores(compute_scores(name, x[order]), compute_scores(name, x)[order], dtype)


@every_model
@seeded
@given(seed=seeds, order=st.permutations(range(COLUMN_COUNT)))
def test_fit_is_invariant_to_column_order(name, dtype, seed, order):
    x = generate_data(name, seed, dtype)
    assert_same_scores(compute_scores(name, x[..., order]), compute_scores(name, x), dtype)


@every_model
@seeded
@given(seed=seeds, exponents=draw_column_values(-6, 6), offsets=draw_column_values(-500, 500))
def test_fit_is_equivariant_to_units_and_offsets(name, dtype, seed, exponents, offsets):
    x, scales = generate_data(name, seed, dtype), 10**exponents
    log_jacobians = np.sum(~np.isnan(x) * np.log(scales), axis=-1)
    actual = compute_scores(name, ((x + offsets) * scales).astype(dtype)) + log_jacobians
    assert_same_scores(actual, compute_scores(name, x), dtype)


@every_model
@seeded
@given(
    seed=seeds,
    value=st.sampled_from([1e30, -7.5, np.inf]),
    indices=st.lists(st.integers(0, UNIT_COUNT), min_size=PADDING_COUNT, max_size=PADDING_COUNT),
)
def test_fit_is_invariant_to_padding(name, dtype, seed, value, indices):
    x = generate_data(name, seed, dtype)
    assert_same_scores(compute_scores(name, x, value, indices), compute_scores(name, x), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("normal_with_missing_values", np.float64), ("hmm", np.float32)]
)
@seeded
@given(seed=seeds)
def test_traced_fit_matches_eager_fit(name, dtype, seed):
    """`test_fit.py` and `test_factor_analysis.py` trace the other two models."""
    x = generate_data(name, seed, dtype)
    assert_same_scores(compute_scores(name, x, traced=True), compute_scores(name, x), dtype)
