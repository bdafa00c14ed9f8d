"""All input layouts of sequences are equivalent, and results keep the input layout."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import key
from support.sequences import (
    compute_emission_log_densities,
    compute_viterbi_path,
    forward_backward,
    hmm,
    random_hmm,
)

import jaxem
from jaxem import Data
from jaxem.core.calls import validate_data
from jaxem.data.sequences import replace_unit_weights

MODEL, PARAMS = hmm(3), random_hmm(0)


def sequences(lengths):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((n, 2)) for n in lengths]


def pad_sequences(parts, filler=np.nan):
    longest = max(map(len, parts))
    return np.stack(
        [np.pad(p, ((0, longest - len(p)), (0, 0)), constant_values=filler) for p in parts]
    )


def compute_references(parts):
    return [
        forward_backward(PARAMS, compute_emission_log_densities(PARAMS, part)) for part in parts
    ]


# Lengths uneven enough that padding is removed; a nearly uniform batch; a ragged batch.
@pytest.mark.parametrize(
    "lengths",
    [
        [1, 7, 40, 2],
        *(pytest.param(n, marks=pytest.mark.slow) for n in ([5, 6] * 5, [1, 4, 3, 2] * 12)),
    ],
    ids=len,
)
@pytest.mark.parametrize("form", ["list", "nested lists", "frames", "end to end", "batch"])
def test_each_layout_gives_per_sequence_results(form, lengths):
    parts, weights = sequences(lengths), np.arange(len(lengths)) % 3
    totals, marginals, _ = zip(*compute_references(parts), strict=True)
    data = {
        "list": lambda: Data(parts, weights),
        "nested lists": lambda: Data([part.tolist() for part in parts], weights),
        "frames": lambda: Data([pd.DataFrame(part) for part in parts], weights),
        "end to end": lambda: Data(np.vstack(parts), weights, lengths),
        "batch": lambda: Data(pad_sequences(parts, np.inf), weights, lengths),
    }[form]()
    assert_allclose(jaxem.log_likelihood(MODEL, PARAMS, data), weights @ totals)
    q, paths = jaxem.posterior(MODEL, PARAMS, data), jaxem.predict(MODEL, PARAMS, data)
    expected_paths = [
        compute_viterbi_path(PARAMS, compute_emission_log_densities(PARAMS, part)) for part in parts
    ]
    if form == "batch":
        assert_allclose(q.marginals, pad_sequences(marginals, 0), atol=1e-12)
        assert_array_equal(paths < 0, np.isnan(pad_sequences(parts)[..., 0]))
        paths = paths[paths >= 0]
    elif form == "end to end":
        assert_allclose(q.marginals, np.vstack(marginals), atol=1e-12)
    else:
        assert [len(path) for path in paths] == lengths
        assert_allclose(
            np.vstack([posterior.marginals for posterior in q]), np.vstack(marginals), atol=1e-12
        )
    assert_array_equal(np.hstack(paths), np.hstack(expected_paths))
    parts = jaxem.elbo_decomposition(MODEL, PARAMS, data, q)
    assert_allclose([parts.elbo, parts.kl], [weights @ totals, 0], atol=1e-10)


def test_list_of_arrays_is_several_sequences_and_nested_list_is_one():
    model, params, x = hmm(3), random_hmm(0, d=1), np.arange(8.0).reshape(2, 4) / 4
    total = sum(
        forward_backward(params, compute_emission_log_densities(params, row[:, None]))[0]
        for row in x
    )
    assert_allclose(jaxem.log_likelihood(model, params, list(x)), total)
    assert_allclose(
        jaxem.log_likelihood(MODEL, PARAMS, x.T.tolist()), compute_references([x.T])[0][0]
    )


def test_ragged_lists_of_symbols_are_sequences(dtype):
    model = jaxem.HMM(jaxem.families.Categorical(2), 1)
    params = jaxem.HMMParams([1.0], [[1.0]], jaxem.families.CategoricalParams([[[0.25, 0.75]]]))
    symbols = [[0, 1, 1], (1,), np.array([0, 0])]
    assert_allclose(jaxem.log_likelihood(model, params, symbols), 3 * np.log(0.25 * 0.75), 1e-6)
    with pytest.warns(UserWarning, match="one sequence of 2 steps and 12 columns"):
        validate_data(model, [[0, 1] * 6] * 2)


def test_padding_does_not_affect_gradient_under_jit(dtype):
    parts, lengths = sequences([1, 7, 4]), np.array([1, 7, 4])

    @jax.jit
    def both(x, lengths):
        def total(params, x):
            return jaxem.log_likelihood(MODEL, params, Data(x, lengths=lengths))

        return jax.value_and_grad(total, (0, 1))(PARAMS, x)

    zero_padded = both(pad_sequences(parts, 0), lengths)
    assert_allclose(zero_padded[0], sum(r[0] for r in compute_references(parts)), rtol=1e-6)
    for padding_value in (np.nan, np.inf, -1e30):
        for actual, expected in zip(
            *map(
                jax.tree.leaves, (both(pad_sequences(parts, padding_value), lengths), zero_padded)
            ),
            strict=True,
        ):
            assert_allclose(actual, expected, rtol=1e-4, atol=1e-6, equal_nan=False)
    assert np.isnan(both(pad_sequences(parts, 0), lengths + 1)[0])


def test_padding_is_removed_for_uneven_lengths():
    lengths = [500] + [2] * 99
    data = validate_data(MODEL, Data(pad_sequences(sequences(lengths)), lengths=lengths))
    assert data.n_rows == sum(lengths)


@pytest.mark.slow
def test_imputations_draws_forecasts_and_scores_keep_input_layout():
    parts = sequences([5, 3])
    parts[1][1, 0] = np.nan
    frames = [pd.DataFrame(part, columns=["a", "b"]) for part in parts]
    batch = Data(pad_sequences(parts), lengths=[5, 3])
    filled = jaxem.impute(MODEL, PARAMS, frames)[1]
    assert_allclose(filled["a"], jaxem.impute(MODEL, PARAMS, parts[1])[:, 0])
    assert_allclose(jaxem.impute(MODEL, PARAMS, batch)[1, :3], filled)
    assert [d.shape for d in jaxem.sample_posterior(MODEL, PARAMS, parts, key(), 4)] == [
        (4, 5),
        (4, 3),
    ]
    assert jaxem.sample_posterior(MODEL, PARAMS, batch, key(), 4).shape == (4, 2, 5)
    separate_results = [jaxem.forecast(MODEL, PARAMS, part, 3).means for part in parts]
    assert_allclose(jaxem.forecast(MODEL, PARAMS, batch, 3).means, separate_results)
    assert_allclose(
        jaxem.score_samples(MODEL, PARAMS, batch).sum(axis=1),
        [r[0] for r in compute_references(parts)],
    )


X = np.vstack(sequences([6]))
INFINITE = np.where(np.arange(6)[:, None] == 4, np.inf, X)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: Data(X, lengths=[2, 3]), "add up to 5 but x has 6"),
        (lambda: Data(X, lengths=[7, -1]), "zero or more"),
        (lambda: Data(X, lengths=[2.5, 3.5]), "whole numbers"),
        (lambda: Data(X, weights=np.ones(6)), "1 sequence; give one for each sequence"),
        (lambda: Data(X, np.ones(6), [3, 3]), "2 sequences; give one for each sequence"),
        (lambda: Data(X.reshape(2, 3, 2), lengths=[3, 4]), "longest of the lengths is 4"),
        (lambda: Data(X.reshape(2, 3, 2), lengths=[3]), "one number for each sequence"),
        (lambda: Data(X.reshape(2, 3, 2), labels=[0, 1]), "labels has shape"),
        (lambda: Data([X, X], lengths=[6, 6]), "leave lengths out"),
        (
            lambda: Data([X, X[:2]], labels=[[0, 1], np.zeros(6)]),
            "sequence 0 has 6 steps in x but 2",
        ),
        (lambda: Data([X, X], labels=[np.zeros(4), np.zeros(8)]), "of the same length"),
        (lambda: [X, X[:3, :1]], "rows of shapes"),
        (lambda: [pd.DataFrame(X), pd.DataFrame(X, columns=[1, 2])], "same columns"),
        (lambda: [X, INFINITE[:5]], "infinite value"),
        (lambda: INFINITE.reshape(2, 3, 2), "infinite value"),
        (lambda: X.reshape(1, 2, 3, 2), "x must have shape"),
    ],
)
def test_invalid_sequences_raise(data, message):
    with pytest.raises(ValueError, match=message):
        jaxem.log_likelihood(MODEL, PARAMS, data())


@pytest.mark.parametrize("options", [{"weights": [1, 0], "lengths": [3, 3]}, {"lengths": [6, 0]}])
def test_sandwich_sequence_count_excludes_empty_and_zero_weight_sequences(options):
    with pytest.raises(ValueError, match="one sequence"):
        jaxem.standard_errors(MODEL, PARAMS, Data(X, **options), sandwich=True)


def test_mixture_rejects_sequences():
    with pytest.raises(ValueError, match="takes independent rows"):
        jaxem.fit(jaxem.Mixture(MODEL.family, 2), Data(X, lengths=[3, 3]), key=key())


def test_fold_weights_survive_a_rebuild_in_float64():
    model = jaxem.LinearGaussianSSM(1)
    data = validate_data(model, [np.arange(3.0), np.arange(2.0)])
    fold = replace_unit_weights(data, np.array([0.0, 1.0]))
    assert validate_data(model, fold.rebuild()).weights.tolist() == [0, 0, 0, 1, 1]
