"""Input containers, and the error messages for invalid input."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import support
from jax.experimental.sparse import BCOO
from scipy import sparse
from support import approx, assert_trees_close, key, make_mixture_params, mixture

import jaxem
from jaxem import Data, MixtureParams
from jaxem.core.reader import Reader
from jaxem.data import arrays
from jaxem.families import Gaussian, GaussianParams

X = np.round(10 * support.make_two_groups()[0])
START = make_mixture_params([[0, 0], [60, 60]], 100)
FRAME = pd.DataFrame(X, columns=["a", "b"])


@pytest.mark.parametrize(
    "held",
    [
        X.tolist(),
        X.astype(np.int16),
        X.astype(object),
        np.asfortranarray(X),
        np.ma.masked_invalid(X),
        FRAME,
        FRAME.astype({"a": "Int64", "b": "Float64"}),
        FRAME.set_axis(["same", "same"], axis=1),
        pl.DataFrame(X, ["a", "b"]).cast({"a": pl.Int32}),
        pl.DataFrame(X, ["a", "b"]).cast(pl.Decimal(10, 1)),
        pl.Series(X),
        pa.table(FRAME),
        pa.record_batch(FRAME),
    ],
    ids=lambda held: type(held).__name__,
)
def test_containers_match_numpy_array(held, dtype):
    actual = jaxem.log_likelihood(mixture(2), START, held)
    assert actual == approx(support.log_likelihood(START, X), rel=1e-6)
    assert actual.dtype == dtype


def test_parameters_may_be_lists_of_integers():
    start = MixtureParams([0.5, 0.5], GaussianParams([[0, 0], [60, 60]], [100, 100]))
    actual = jaxem.log_likelihood(mixture(2, "spherical"), start, X)
    assert actual == approx(support.log_likelihood(START, X))


def test_values_in_zero_weight_rows_are_ignored(dtype):
    padded = np.vstack([[[np.nan, np.inf], [1e300, -1e30]], X])
    data = Data(padded, weights=np.r_[0, 0, np.ones(len(X))])
    actual, expected = (jaxem.fit(mixture(2), d, key=key(), n_restarts=2) for d in (data, X))
    assert_trees_close(
        (actual.params, actual.objective), (expected.params, expected.objective), 1e-4
    )


def replace_entry(value):
    x = X.copy()
    x[7, 1] = value
    return x


@pytest.mark.parametrize(
    ("x", "weights", "message"),
    [
        (replace_entry(np.inf), None, "infinite value at row 7, column 1"),
        (replace_entry(1e200), None, "too large for float"),
        (X * 1e-170, None, "spans only"),
        (np.empty((0, 2)), None, "empty"),
        ([], None, "empty"),
        ([[1, 2], [3]], None, "rows of equal length"),
        (X[None], None, r"shape \(n, d\)"),
        (FRAME.assign(city="Oslo"), None, "column 'city' of x holds text"),
        (FRAME.assign(code="12"), None, "column 'code' of x holds text"),
        (pl.DataFrame({"a": [1.0], "city": ["Oslo"]}), None, "column 'city' of x holds text"),
        (FRAME.assign(day=pd.Timestamp("2020-01-01")), None, "column 'day' of x holds dates"),
        (FRAME.assign(b=["1", "?"] * 300), None, r"'b' of x .*na_values=\['\?'\]"),
        (pl.DataFrame({"b": ["1", "NA"]}), None, r"'b' of x .* null_values=\['NA'\]"),
        (pa.table({"b": ["1", "2,5"]}), None, "'2,5'; if the comma is a decimal"),
        (pl.DataFrame({"a": [1.0], "v": pl.Series(X[:1])}), None, "'v' of x has the nested dtype"),
        (sparse.csr_array(X), None, r"sparse matrix .* toarray\(\)"),
        ([sparse.coo_matrix(X)], None, "sparse matrix"),
        (np.rec.fromarrays(X.T, names="a,b"), None, "record array with the fields a, b"),
        (X + 1j, None, "complex"),
        (X, -np.ones(600), "weights must not be negative"),
        (X, np.full(600, np.nan), "weights must be finite"),
        (X, np.zeros(600), "all zero"),
        (X, np.ones(2), "600 rows"),
        (X, np.ones((600, 1)), "600 rows"),
        (X[:, :1], None, "x has 1 columns but the means have 2"),
    ],
)
def test_invalid_data_raise(x, weights, message, dtype):
    for function in (jaxem.log_likelihood, lambda m, p, data: jaxem.fit(m, data, init=p)):
        with pytest.raises((ValueError, TypeError), match=message):
            function(mixture(2), START, Data(x, weights=weights))


def replace_covariance(matrix):
    return START.replace(components=START.components.replace(covariances=[matrix, np.eye(2)]))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (START.replace(weights=[0.9, 0.9]), "must sum to 1"),
        (START.replace(weights=[1.5, -0.5]), "must not be negative"),
        (START.replace(weights=[np.nan, 0.5]), "must be finite"),
        (START.replace(weights=[1.0]), "has 2 components"),
        (replace_covariance([[1, 2], [2, 1]]), "positive definite"),
        (replace_covariance([[0, 0], [0, 1]]), "positive definite"),
        (replace_covariance([[1, 0.5], [0, 1]]), "symmetric"),
        (make_mixture_params([[0, 0], [1, 1]], covariance="diagonal"), r"must be \(2, 2, 2\)"),
        ({"weights": np.ones(2)}, "must be MixtureParams"),
    ],
)
def test_invalid_parameters_raise(params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxem.fit(mixture(2), X, init=params)
    with pytest.raises((ValueError, TypeError), match=message):
        jaxem.log_likelihood(mixture(2), params, X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give a key"),
        ({"key": 0}, "PRNG key"),
        ({"key": "key", "fixed": "weights"}, "PRNG key"),
        ({"init": START, "fixed": ["means"]}, "the parameters are weights, components.means"),
        (
            {"init": START, "fixed": np.array([True, False])},
            "a dictionary from names to Boolean masks",
        ),
        ({"init": START, "n_restarts": 4}, "needs a key"),
        ({"init": START, "n_restarts": 0}, "at least 1"),
        ({"init": START, "tol": -1}, "tol must be"),
        ({"init": START, "max_iter": 1.5}, "max_iter must be an integer"),
        ({"init": START, "method": "em"}, "method is 'em'"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxem.fit(mixture(2), X, **options)


def test_invalid_models_and_q_raise():
    with pytest.raises(ValueError, match="'diag'; choose one of"):
        Gaussian("diag")
    with pytest.raises(TypeError, match=r"such as families.Gaussian\(\)"):
        jaxem.Mixture(Gaussian, 2)
    with pytest.raises(ValueError, match="tied covariances must all be equal"):
        jaxem.log_likelihood(mixture(2, "tied"), replace_covariance(2 * np.eye(2)), X)
    with pytest.raises(ValueError, match="row 0 of q"):
        jaxem.elbo_decomposition(mixture(2), START, X, np.full((600, 2), 0.9))
    with pytest.raises(ValueError, match="q has shape"):
        jaxem.expected_stats(mixture(2), START, X, np.ones(600))


@pytest.mark.parametrize(
    "x",
    [
        np.ma.masked_equal([[1, 0], [9, 1]], 9),
        [[1, 0], [None, 1]],
        pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [0, 1]}),
        pd.DataFrame({"a": pd.array([True, None], "boolean"), "b": [False, True]}),
        pl.DataFrame({"a": [True, None], "b": [0, 1]}),
        pa.table({"a": [True, None], "b": [0, 1]}),
        pa.table({"a": pa.array([1, None]).dictionary_encode(), "b": [0, 1]}),
        pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [False, True]}).to_numpy(),
    ],
)
def test_null_types_convert_to_nan(x):
    np.testing.assert_array_equal(jaxem.Data(x).x, [[1, 0], [np.nan, 1]])


def test_sparse_jax_array_is_refused():
    matrix = BCOO((np.ones(1), np.zeros((1, 2), np.int32)), shape=(3000, 300))
    with pytest.raises(TypeError, match=r"sparse matrix .* todense\(\)"):
        Data(matrix)


def test_known_parameters_must_be_finite():
    with pytest.raises(ValueError, match=r"known\['emissions.matrix'\] has a NaN"):
        jaxem.LinearGaussianSSM(2, known={"emissions.matrix": [[np.nan, 0]]})


def allocate_aligned(values, dtype):
    """Return a copy of `values` at an address that JAX can use without copying."""
    memory = np.empty(values.size * np.dtype(dtype).itemsize + 64, np.uint8)
    array = np.ndarray(values.shape, dtype, memory, offset=-memory.ctypes.data % 64)
    array[...] = values
    return array


@pytest.mark.parametrize("input_dtype", [np.float32, np.float64])
def test_data_share_no_memory_with_their_arguments(input_dtype, dtype):
    x, weights, lengths = (allocate_aligned(a, input_dtype) for a in (X, np.ones(1), np.r_[600]))
    data = Data(x, weights, lengths, covariates=x)
    for array in (x, weights, lengths):
        array[...] = 7
    for copy in (data, data.rebuild()):
        assert_trees_close(copy, [X, 1, 600, X], 0)
    np.testing.assert_array_equal(data.source, X)


@pytest.mark.parametrize(
    "library", [lambda columns: pd.DataFrame(columns, copy=False), pl.DataFrame, pa.table]
)
def test_impute_ignores_dataframe_mutation_after_data_construction(library):
    a, b = np.array([1.0, 2]), np.array([np.nan, 3])
    data = Data(library({"a": a, "b": b}))
    a[:] = b[:] = 7
    filled = jaxem.impute(jaxem.MultivariateNormal(), jaxem.NormalParams([0, 5], np.eye(2)), data)
    np.testing.assert_array_equal(filled, [[1, 5], [2, 3]])


def test_statistics_that_hold_rows_share_no_memory_with_x():
    x = allocate_aligned(X, np.float64)
    model = jaxem.DiscreteLatent(lambda params, x, z: -jnp.sum((x - params[z]) ** 2), 2)
    statistics, _ = jaxem.e_step(model, np.array([0.0, 60]), x)
    x[...] = 7
    np.testing.assert_array_equal(statistics.rows.data.x, X)


def test_stream_source_may_reuse_its_buffer():
    class BufferedArray:
        shape = X.shape
        buffer = allocate_aligned(X[:200], np.float64)

        def __getitem__(self, index):
            self.buffer[...] = X[index]
            return self.buffer

    reader = Reader(mixture(2), jaxem.Stream(BufferedArray(), 200))
    for _ in range(2):  # Later passes take a faster path than the first.
        np.testing.assert_array_equal(np.vstack([batch.x for batch in list(reader)]), X)


def test_accelerator_arrays_are_checked_without_a_host_copy(monkeypatch):
    monkeypatch.setattr(arrays, "is_on_accelerator", lambda array: True)
    monkeypatch.setattr(arrays, "as_numbers", None)
    x = jax.device_put(replace_entry(np.nan))
    data = Data(x)
    assert data.x is x and data.missingness.max_missing_count == 1
    with pytest.raises(ValueError, match="infinite value at row 7, column 1"):
        Data(jax.device_put(replace_entry(np.inf)))


@pytest.mark.parametrize("name", ["weights", "covariates", "labels", "censoring", "trials"])
def test_series_are_aligned_with_the_index_of_x(name):
    x = pd.Series([5.0, 6, 7], index=["p", "q", "r"])
    values = pd.Series([1, 0, 0], index=["r", "p", "q"])
    np.testing.assert_array_equal(getattr(Data(x, **{name: values}), name), [0, 0, 1])
    np.testing.assert_array_equal(getattr(Data(x).replace(**{name: values}), name), [0, 0, 1])
    for index in (["r", "p", "z"], ["r", "p", "p"], range(3)):
        with pytest.raises(ValueError, match=f"index of {name} differs from the index of x"):
            Data(x, **{name: values.set_axis(index)})


def test_series_are_aligned_within_sequences_and_with_lengths():
    x = pd.Series([5.0, 6, 7])
    data = Data([x, x[1:]], covariates=[x[::-1], x[:0:-1]])
    np.testing.assert_array_equal(data.covariates, data.x)
    lengths = pd.Series({"p": 1, "q": 2})
    np.testing.assert_array_equal(Data(x, lengths[::-1], lengths).weights, [1, 2])
    with pytest.raises(ValueError, match="index of covariates differs from the index of weights"):
        Data(x.to_numpy(), weights=x, covariates=x[::-1])


@pytest.mark.parametrize(
    ("frame", "name"),
    [
        (pd.read_csv(io.StringIO(FRAME.to_csv())), "Unnamed: 0"),
        (pl.read_csv(FRAME.to_csv().encode()), ""),
        (FRAME[::2].reset_index(), "index"),
        (pa.table(FRAME.iloc[[3, 1, 7]]), "__index_level_0__"),
    ],
)
def test_saved_row_index_is_reported(frame, name):
    with pytest.warns(
        UserWarning, match=f"column '{name}' of x appears to be a saved row"
    ) as records:
        Data(frame)
    assert records[0].filename == __file__


def test_measurements_named_index_are_not_reported(recwarn):
    assert Data(FRAME.set_axis(["index", "X"], axis=1)).x.shape == FRAME.shape
    assert not recwarn.list
