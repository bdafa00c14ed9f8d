"""Parameters keep a DataFrame's names, and later calls match columns and categories to them."""

import copy
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from support import (
    assert_trees_close,
    key,
    log_likelihood,
    make_mixture_params,
    mixture,
    record_compilations,
)
from support.model_cases import ARRAY_CASES

import jaxem
from jaxem import Data, families
from jaxem.core.names import match_column_names

RNG = np.random.default_rng(0)
X = RNG.standard_normal((48, 2)) * [1, 3] + [0, 5]
FRAME = pd.DataFrame(X, columns=["a", "b"])
SWAPPED = FRAME[["b", "a"]]
MODEL = mixture(2)
START = make_mixture_params([[-1, 4], [1, 6]], 4)
LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}


def name_params(model, params, data):
    """Return a copy of `params` with the names that a fit to `data` would give it."""

    @match_column_names
    def init(model, data):
        return copy.copy(params)

    return init(model, data)


def assert_has_names(params, model=MODEL):
    with pytest.raises(ValueError, match="x has no column 'b'"):
        jaxem.log_likelihood(model, params, FRAME.rename(columns={"b": "c"}))


@pytest.fixture
def params():
    return jaxem.em_step(MODEL, START, FRAME)


@pytest.mark.parametrize("library", LIBRARIES)
def test_columns_are_matched_by_name(library, dtype, params):
    dataframe = LIBRARIES[library]({"b": X[:, 1], "unused": ["text"] * 48, "a": X[:, 0]})
    assert_allclose(jaxem.log_likelihood(MODEL, params, dataframe), log_likelihood(params, X), 1e-5)


def test_data_objects_and_streams_are_matched_and_arrays_are_not(dtype, params):
    expected = log_likelihood(params, X)
    for data in (
        Data(SWAPPED),
        Data(SWAPPED).replace(weights=np.ones(48)),
        jaxem.Stream([SWAPPED[:24], FRAME[24:]]),
        lambda: iter([SWAPPED[:24], SWAPPED[24:]]),
    ):
        assert_allclose(jaxem.log_likelihood(MODEL, params, data=data), expected, 1e-5)
    actual = jaxem.log_likelihood(MODEL, params, X[:, ::-1])
    assert_allclose(actual, log_likelihood(params, X[:, ::-1]), 1e-5)


def test_rebuilt_data_keep_the_matched_order_at_full_precision():
    with jax.enable_x64(False):
        data = Data(SWAPPED).match(Data(FRAME).headers)
    assert_array_equal(data.rebuild().x, X)
    assert data.rebuild().names() == ["a", "b"]


MODELS = {
    name: ARRAY_CASES[name] for name in [*list(ARRAY_CASES)[:7], "ContinuousLatent, Quadrature"]
}


@pytest.mark.slow
@pytest.mark.parametrize("case", MODELS.values(), ids=MODELS)
def test_every_model_keeps_names(case):
    model = case.model
    x = case.x
    if model.traits.takes_sequences:
        model = jaxem.LinearGaussianSSM(1) if model.traits.has_real_latents else model
        x = X
    dataframe = pd.DataFrame(x, columns=list("abc")[: x.shape[1]])
    params = jaxem.init(model, dataframe, key())
    expected = jaxem.log_likelihood(model, params, x)
    assert jaxem.log_likelihood(model, params, dataframe.iloc[:, ::-1]) == expected
    with pytest.raises(ValueError, match="x has no column 'a'"):
        jaxem.log_likelihood(model, params, dataframe.drop(columns="a"))


CALLS_WITH_DATA = {
    **dict.fromkeys(
        """aic bic classify_stationary_point convergence_rate e_step em_step escape_saddle icl
        impute information log_likelihood posterior predict rate_spectrum score_samples
        standard_errors verify""".split(),  # noqa: SIM905
        (),
    ),
    **dict.fromkeys(["bootstrap", "multiple_impute"], (key(),)),
    **dict.fromkeys(["elbo_decomposition", "expected_stats", "forecast", "half_steps"], (1,)),
    "sample_posterior": (key(), 1),
    "condition": (),
}


@pytest.mark.parametrize("name", CALLS_WITH_DATA)
def test_every_call_reports_missing_column_by_name(name, params):
    with pytest.raises(ValueError, match="x has no column 'b'"):
        getattr(jaxem, name)(MODEL, params, FRAME[["a"]], *CALLS_WITH_DATA[name])


def test_column_names_of_init_and_old_params_are_checked(params):
    for function in (
        lambda dataframe: jaxem.fit(MODEL, dataframe, init=params),
        lambda dataframe: jaxem.compare(MODEL, dataframe, {"EM": jaxem.EM()}, init=params),
        lambda dataframe: jaxem.q_function(MODEL, START, params, dataframe),
        lambda dataframe: jaxem.q_gradient(MODEL, params, START, dataframe),
        lambda dataframe: jaxem.online.init(MODEL, params, dataframe),
        lambda dataframe: jaxem.select(
            [MODEL], FRAME, key=key(), criterion="held-out", held_out=dataframe
        ),
    ):
        with pytest.raises(ValueError, match="x has no column 'b'"):
            function(FRAME[["a"]])
    with pytest.raises(ValueError, match="params and old_params come from different columns"):
        jaxem.q_function(MODEL, params, jaxem.em_step(MODEL, START, SWAPPED), FRAME)


def test_derived_parameters_keep_names(params):
    statistics, _ = jaxem.e_step(MODEL, params, SWAPPED)
    for derived in (
        jaxem.em_step(MODEL, params, X),
        jaxem.m_step(MODEL, params, statistics),
        jaxem.unflatten(MODEL, jaxem.flatten(MODEL, params), params),
        params.replace(weights=[0.3, 0.7]),
        pickle.loads(pickle.dumps(params)),
        copy.deepcopy(params),
    ):
        assert_has_names(derived)
    assert list(vars(params)) == ["weights", "components"]


@pytest.mark.slow
def test_results_keep_names():
    options = {"method": jaxem.EM(), "tol": 1e-3}
    result = jaxem.fit(MODEL, FRAME, init=START, n_restarts=1, **options)
    assert_has_names(pickle.loads(pickle.dumps(result)).params)
    assert_has_names(result.restarts.params)
    samples = jaxem.bootstrap(MODEL, result.params, SWAPPED, key(), 2, **options)
    assert_has_names(samples.params)
    streamed = jaxem.fit(MODEL, jaxem.Stream([FRAME[:24], SWAPPED[24:]]), init=START, **options)
    assert_has_names(streamed.params)
    assert_allclose(streamed.log_likelihood, log_likelihood(streamed.params, X))


@pytest.mark.slow
def test_select_matches_held_out_data_and_keeps_names():
    model = jaxem.MultivariateNormal()
    best = jaxem.select(iter([model]), FRAME, key=key(), criterion="held-out", held_out=SWAPPED)
    expected = stats.multivariate_normal(X.mean(axis=0), np.cov(X.T, bias=True)).logpdf(X).sum()
    assert_allclose(best.table[0].score, -2 * expected)
    assert_has_names(best.result.params, model)


@pytest.mark.slow
def test_dictionary_parameters_keep_names_in_a_pickled_result():
    case = ARRAY_CASES["DiscreteLatent"]
    start = {"means": np.array([0.0, 4]), "scale": np.array(2.0)}
    result = jaxem.fit(case.model, FRAME, init=start, method=jaxem.EM(), max_iter=1, tol=0)
    assert type(result.params) is dict
    assert_has_names(pickle.loads(pickle.dumps(result)).params, case.model)
    assert_has_names(result.params | {"scale": 1.0}, case.model)
    assert jaxem.log_likelihood(case.model, start, FRAME.rename(columns={"b": "c"})) < 0


@pytest.mark.slow
def test_online_em_matches_each_batch():
    expected = jaxem.online.update(MODEL, jaxem.online.init(MODEL, START, X), X)
    state = pickle.loads(pickle.dumps(jaxem.online.init(MODEL, START, FRAME)))
    state = jaxem.online.update(MODEL, state, SWAPPED)
    assert_trees_close(state.params, expected.params, 1e-12)
    assert_has_names(state.params)


def test_weak_prior_keeps_column_names_of_its_data():
    model = jaxem.with_weak_prior(MODEL, FRAME)
    assert_trees_close(jaxem.em_step(model, START, SWAPPED), jaxem.em_step(model, START, X), 1e-12)
    assert_has_names(START, model)
    jaxem.with_weak_prior(model, FRAME.add_prefix("other_"))


def test_names_cause_no_recompilation_and_are_dropped_by_jit(params):
    renamed = FRAME.add_prefix("other_")
    identity = jax.jit(lambda params: params)
    identity(params)
    jaxem.log_likelihood(MODEL, params, FRAME)
    with record_compilations() as compiled:
        other = jaxem.em_step(MODEL, START, renamed)
        actual = jaxem.log_likelihood(MODEL, identity(other), renamed)
    assert not compiled and jax.tree.structure(other) == jax.tree.structure(START)
    assert_allclose(actual, log_likelihood(params, X))


def test_names_of_closed_over_parameters_are_matched_under_tracing():
    model = ARRAY_CASES["DiscreteLatent"].model
    params = name_params(model, {"means": np.array([0.0, 4]), "scale": np.array(2.0)}, FRAME)
    with pytest.raises(ValueError, match="x has no column 'b'"):
        jax.eval_shape(lambda: jaxem.log_likelihood(model, params, FRAME[["a"]]))
    shapes = jax.eval_shape(lambda key: jaxem.init(model, FRAME, key), key())
    assert shapes["means"].shape == (2,)


def test_repeated_names_match_only_in_the_fitted_order():
    repeated = FRAME.set_axis(["a", "a"], axis=1)
    params = jaxem.em_step(MODEL, START, repeated)
    assert_allclose(jaxem.log_likelihood(MODEL, params, repeated), log_likelihood(params, X))
    with pytest.raises(ValueError, match="'a' is not unique"):
        jaxem.log_likelihood(MODEL, params, FRAME)


def test_series_are_matched_by_name_unless_unnamed():
    params = jaxem.em_step(MODEL, make_mixture_params([[-1], [1]]), FRAME["a"])
    for data in (SWAPPED, pl.Series(X[:, 0]), pd.Series(X[:, 0])):
        assert_allclose(jaxem.log_likelihood(MODEL, params, data), log_likelihood(params, X[:, :1]))
    with pytest.raises(ValueError, match="x has no column 'a'"):
        jaxem.log_likelihood(MODEL, params, FRAME["b"])


@pytest.mark.parametrize("library", LIBRARIES)
def test_impute_keeps_dataframe_column_order(library, dtype):
    model = jaxem.MultivariateNormal()
    params = name_params(model, jaxem.NormalParams([0, 5], [[1, 1], [1, 4]]), FRAME)
    dataframe = LIBRARIES[library]({"b": [None, 7.1], "id": ["p", "q"], "a": [2.1, None]})
    for data in (dataframe, Data(LIBRARIES[library]({"b": [None, 7.1], "a": [2.1, None]}))):
        filled, variances = jaxem.impute(model, params, data, return_variance=True)
        assert type(filled) is type(dataframe)
        filled, variances = (pl.DataFrame(pa.table(table)) for table in (filled, variances))
        assert filled.columns == (["b", "id", "a"] if data is dataframe else ["b", "a"])
        assert filled["b"][1] == 7.1 and filled["a"][0] == 2.1
        assert_allclose(filled["b", "a"], [[7.1, 2.1], [7.1, 0.525]], 1e-6)
        assert_allclose(variances, [[3, 0], [0, 0.75]], 1e-6)


def test_condition_matches_a_row_and_names_the_remaining_columns():
    model = jaxem.MultivariateNormal()
    params = name_params(model, jaxem.NormalParams([0, 5], [[1, 1], [1, 4]]), FRAME)
    dataframe = pd.DataFrame({"b": [np.nan], "a": [2.0]})
    for arguments in (
        [dataframe],
        [dataframe.iloc[0]],
        [[2, np.nan]],
        [dataframe.fillna(0), ["b"]],
    ):
        conditional = jaxem.condition(model, params, *arguments)
        assert_trees_close(conditional[1], [7, 3], 1e-12)
        assert_has_names(conditional[1], conditional[0])


def test_censoring_and_trials_are_reordered_with_columns():
    counts = pd.DataFrame({"a": [0, 1, 2], "b": [7, 3, 9]})
    trials = pd.DataFrame({"a": [2, 2, 3], "b": [9, 10, 11]})
    model = jaxem.Mixture(families.Binomial(), 1)
    params = jaxem.MixtureParams([1.0], families.BinomialParams([[0.3, 0.6]]))
    params = name_params(model, params, counts)
    expected = stats.binom.logpmf(counts, trials, [0.3, 0.6]).sum()
    order = ["b", "a"]
    for data in (
        Data(counts[order], trials=trials[order].to_numpy()),
        Data(counts[order], trials=trials),
        Data(counts, trials=trials[order][::-1]),
    ):
        assert_allclose(jaxem.log_likelihood(model, params, data), expected)
    draws, _ = jaxem.sample(model, params, key(), 3, trials=(trials * [0, 1])[order])
    assert not draws[:, 0].any() and draws[:, 1].any()

    censoring = np.array([[1, 0], [0, 0], [0, -1]])
    data = Data([counts, counts[order][:2]], censoring=[censoring, censoring[:2, ::-1]])
    assert_array_equal(data.x, np.vstack([counts, counts[:2]]))
    assert_array_equal(data.censoring, np.vstack([censoring, censoring[:2]]))
    data = Data(counts[order], censoring=censoring[:, ::-1]).match(Data(counts).headers)
    assert_array_equal(data.censoring, censoring)


def test_covariates_are_matched_in_data_and_in_sample(dtype):
    model = jaxem.Mixture(families.LinearRegression(), 1)
    covariates = pd.DataFrame({"dose": X[:, 0], "side": pd.Categorical(["left", "right"] * 24)})
    params = jaxem.MixtureParams([1.0], families.RegressionParams([[1, 2, 30]], [1e-4]))
    params = name_params(model, params, Data(X[:, 1], covariates=covariates))
    new = pd.DataFrame({"side": pd.Categorical(["right"] * 2), "dose": [1, 2]})
    actual = jaxem.log_likelihood(model, params, Data([33, 35], covariates=new))
    assert_allclose(actual, 2 * stats.norm.logpdf(0, 0, 0.01), 1e-4)
    draws, _ = jaxem.sample(model, params, key(), 2, covariates=new)
    assert_allclose(np.ravel(draws), [33, 35], atol=0.1)
    with pytest.raises(ValueError, match="covariates has no column 'dose'"):
        jaxem.sample(model, params, key(), 2, covariates=new[["side"]])


def test_forecast_matches_covariates_and_lists_of_frames():
    model = jaxem.HMM(families.LinearRegression(), 1)
    params = jaxem.HMMParams([1.0], [[1.0]], families.RegressionParams([[1, 2, 30]], [1.0]))
    y = [X[:30, 0], X[30:, 0]]
    params = name_params(model, params, Data(X[:, 0], covariates=FRAME))
    data = Data(y, covariates=[SWAPPED[:30], FRAME[30:]])
    expected = stats.norm.logpdf(X[:, 0], 1 + X @ [2, 30]).sum()
    assert_allclose(jaxem.log_likelihood(model, params, data), expected)
    forecast = jaxem.forecast(model, params, data, 3, covariates=[SWAPPED[:3], FRAME[3:6]])
    assert_allclose(np.ravel(forecast.means), 1 + X[:6] @ [2, 30])
    with pytest.raises(ValueError, match=r"covariates is an array.*give it as a frame"):
        jaxem.forecast(model, params, data, 3, covariates=X[:6].reshape(2, 3, 2))


LEVELS = ["no", "maybe", "yes"]
PROBABILITIES = np.array([0.7, 0.2, 0.1])
CLASSES = jaxem.Mixture(families.Categorical(3), 1)
CLASS_PARAMS = jaxem.MixtureParams([1.0], families.CategoricalParams(PROBABILITIES[None, None]))
ANSWERS = ["yes", None, "maybe", "yes"]
ANSWER_COLUMNS = {
    "pandas category": pd.Series(ANSWERS, dtype="category"),
    "pandas ordered": pd.Series(ANSWERS, dtype=pd.CategoricalDtype(["?", *LEVELS[::-1]], True)),
    "pandas text": pd.Series(ANSWERS),
    "pandas array": pd.Categorical(ANSWERS),
    "pandas dictionary": pa.table({"q": pa.array(ANSWERS).dictionary_encode()}).to_pandas(
        types_mapper=pd.ArrowDtype
    )["q"],
    "polars Categorical": pl.Series(ANSWERS, dtype=pl.Categorical),
    "polars Enum": pl.Series(ANSWERS, dtype=pl.Enum(["yes", "maybe"])),
    "polars text": pl.Series(ANSWERS),
    "pyarrow dictionary": pa.array(ANSWERS).dictionary_encode(),
}


@pytest.mark.parametrize("column", ANSWER_COLUMNS.values(), ids=ANSWER_COLUMNS)
def test_categories_are_matched_by_value(column, dtype):
    params = name_params(CLASSES, CLASS_PARAMS, pd.DataFrame({"q": pd.Categorical([], LEVELS)}))
    assert_allclose(jaxem.log_likelihood(CLASSES, params, column), np.log(0.1 * 0.2 * 0.1), 1e-6)
    filled = jaxem.impute(CLASSES, params, column)
    assert pa.array(filled).to_pylist() == ["yes", "no", "maybe", "yes"]
    assert isinstance(filled, pa.ChunkedArray) or type(filled) is type(column)


@pytest.mark.parametrize(
    "column", [pd.Series([None], name="q"), pd.Series([np.nan]), pl.Series([None]), pa.nulls(1)]
)
def test_column_of_nulls_takes_the_fitted_categories(column):
    params = name_params(CLASSES, CLASS_PARAMS, pd.DataFrame({"q": pd.Categorical([], LEVELS)}))
    assert pa.array(jaxem.impute(CLASSES, params, column)).to_pylist() == ["no"]


def test_unseen_category_is_reported_by_name():
    params = name_params(CLASSES, CLASS_PARAMS, pd.DataFrame({"q": pd.Categorical([], LEVELS)}))
    dataframe = pd.DataFrame({"q": pd.Categorical(["no", "unsure", "yes"])})
    for data in (
        dataframe,
        Data(dataframe),
        jaxem.Stream([dataframe]),
        pl.DataFrame({"q": ["unsure"]}),
    ):
        with pytest.raises(ValueError, match="'q' of x has the unseen category 'unsure'"):
            jaxem.log_likelihood(CLASSES, params, data)
    with pytest.raises(ValueError, match="'a' of x has the unseen category 'u'; expected numbers"):
        jaxem.log_likelihood(
            MODEL, name_params(MODEL, START, FRAME), FRAME.assign(a=pd.Categorical(["u"] * 48))
        )


@pytest.mark.parametrize("levels", [[1, 2, 3], [0, 1, 2], [-0.5, 10.0, 2.5]], ids=str)
def test_numeric_categories_become_codes(levels, dtype):
    column = pd.Series(np.array(levels)[[0, 0, 1, 2]], dtype=pd.CategoricalDtype(levels), name="q")
    params = jaxem.em_step(CLASSES, CLASS_PARAMS, column)
    assert_allclose(params.components.probabilities.ravel(), [0.5, 0.25, 0.25], 1e-6)
    for library in LIBRARIES.values():
        dataframe = library({"q": [levels[1], None, levels[2], levels[1]]})
        assert_allclose(jaxem.log_likelihood(CLASSES, params, dataframe), 3 * np.log(0.25), 1e-6)
        assert pa.array(jaxem.impute(CLASSES, params, dataframe)["q"]).to_pylist()[1] == levels[0]
    with pytest.raises(ValueError, match="unseen category 7;"):
        jaxem.log_likelihood(CLASSES, params, pd.Series([7], dtype="category"))


def test_numeric_categories_are_values_for_other_families():
    column = pd.Series([1, 2, 3, 3], dtype="category", name="q")
    model = jaxem.Mixture(families.Poisson(), 1)
    params = jaxem.MixtureParams([1.0], families.PoissonParams([2.0]))
    expected = stats.poisson.logpmf([1, 2, 3, 3], 2).sum()
    assert_allclose(jaxem.log_likelihood(model, params, column), expected)
    # These parameters were fitted to the codes 0 to 2, so 1 to 3 must not be shifted onto them.
    params = name_params(CLASSES, CLASS_PARAMS, pd.Series([0, 1, 2], name="q"))
    with pytest.raises(ValueError, match="'q' of x has an unknown category"):
        jaxem.log_likelihood(CLASSES, params, column)


def test_labels_are_matched_by_value():
    labels = pd.Series(["u", "v"] * 24, dtype="category")
    params = name_params(MODEL, START, Data(FRAME, labels=labels))
    new = pd.Series(["v", None] * 24, dtype="category", name="group")
    log_joint = np.log(0.5) + stats.norm.logpdf(X[:, None], START.components.means, 2).sum(axis=2)
    expected = log_joint[::2, 1].sum() + special.logsumexp(log_joint[1::2], axis=1).sum()
    assert_allclose(jaxem.log_likelihood(MODEL, params, Data(SWAPPED, labels=new)), expected)
    with pytest.raises(ValueError, match="labels has the unseen category 'w'"):
        jaxem.predict(MODEL, params, Data(X, labels=pd.Categorical(["w"] * 48)))
