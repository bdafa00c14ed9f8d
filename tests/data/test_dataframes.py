"""DataFrames give the same results as arrays, and their names appear in results and errors."""

import io
import pickle

import jax
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import approx, assert_trees_close, key, make_two_groups

import jaxem
from jaxem import families

X, GROUPS = make_two_groups(n=60)
LEVELS = ["low", "mid", "top"]
CODES = (GROUPS + np.arange(60) % 2).astype(float)
ARRAY = np.column_stack([X[:, 0], CODES, np.round(X[:, 1])])
ARRAY[[3, 4], 1], ARRAY[5, 2] = np.nan, np.nan
GRADES = [None if np.isnan(code) else LEVELS[int(code)] for code in ARRAY[:, 1]]
COUNTS = [None if np.isnan(count) else int(count) for count in ARRAY[:, 2]]
PANDAS = pd.DataFrame(
    {"a": X[:, 0], "grade": pd.Categorical(GRADES, LEVELS), "n": pd.array(COUNTS, "Int64")},
    index=np.arange(60)[::-1],
)
POLARS = pl.DataFrame({"a": X[:, 0], "grade": GRADES, "n": COUNTS})
FRAMES = {
    "pandas": PANDAS,
    "pyarrow": POLARS.cast({"grade": pl.Categorical}).to_arrow(),
    "enum": POLARS.cast({"grade": pl.Enum(LEVELS)}),
    "categorical": POLARS.cast({"grade": pl.Categorical}),
}
MIXED = families.Product([families.Gaussian("diagonal"), families.Categorical(3)], [[0, 2], 1])
MODEL = jaxem.Mixture(MIXED, 2)


def fit_model(data, model=MODEL):
    return jaxem.fit(model, data, key=key(), n_restarts=1, method=jaxem.EM())


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_categories_are_encoded_for_fit_and_decoded_by_impute(frame):
    result, array_result = fit_model(frame), fit_model(ARRAY)
    assert_trees_close(result.params, array_result.params, 1e-12)
    filled, variances = jaxem.impute(MODEL, result.params, frame, return_variance=True)
    expected, expected_variances = jaxem.impute(MODEL, result.params, ARRAY, return_variance=True)
    assert type(filled) is type(frame)
    filled, frame = nw.from_native(filled), nw.from_native(frame)
    assert filled["grade"].dtype == frame["grade"].dtype
    assert list(filled["grade"]) == [LEVELS[int(code)] for code in expected[:, 1]]
    assert list(filled["n"]) == approx(expected[:, 2])
    assert np.asarray(variances) == approx(expected_variances)


def test_summary_labels_values_with_column_names():
    result = fit_model(PANDAS)
    lines = [line.split() for line in str(pickle.loads(pickle.dumps(result))).splitlines()]
    gaussians, categories = result.params.components
    assert ["n", *(f"{mean:.5g}" for mean in gaussians.means[:, 1])] in lines
    assert ["grade", "=", "top", *(f"{p:.5g}" for p in categories.probabilities[:, 0, 2])] in lines
    assert jax.tree.structure(result) == jax.tree.structure(fit_model(ARRAY))


def test_flags_and_coefficients_use_column_names():
    frame = pd.DataFrame({"a": X[:, 0], "<b>$": 1.0, "c": X[:, 1]})
    result = fit_model(frame, jaxem.MultivariateNormal())
    assert result.flagged("constant_columns") == ["<b>$"]
    assert "constant columns: ['<b>$']" in str(result)
    sides = pd.DataFrame({"side": pd.Categorical(np.array(["left", "right"])[GROUPS])})
    model = jaxem.Mixture(families.LinearRegression(), 1)
    line = str(fit_model(jaxem.Data(X[:, 0], covariates=sides), model)).split("side")[1]
    assert float(line.split()[0]) == approx(np.polyfit(GROUPS, X[:, 0], 1)[0], 1e-4)


def test_labels_may_be_categories():
    labels = pd.Series(["x", "y", None] * 20, dtype="category")
    np.testing.assert_array_equal(jaxem.Data(X, labels=labels).labels, [0, 1, np.nan] * 20)


def test_condition_accepts_dataframe_row():
    params = fit_model(ARRAY).params
    actual, expected = (jaxem.condition(MODEL, params, r)[1] for r in (PANDAS.iloc[[5]], ARRAY[5]))
    assert_trees_close(actual, expected, 1e-12)


@pytest.mark.parametrize(
    "model, data, message",
    [
        (jaxem.Mixture(families.Gaussian(), 2), PANDAS, "'grade' of x has 3 .* quantities"),
        (jaxem.FactorAnalysis(1), FRAMES["enum"], "'grade' of x has 3 .* quantities"),
        (jaxem.LinearGaussianSSM(1), PANDAS, "'grade' of x has 3 .* quantities"),
        (MODEL, FRAMES["categorical"].filter(pl.col("grade") != "low"), "2 categories, .* takes 3"),
        (jaxem.Mixture(families.Poisson(), 2), PANDAS["a"], "column 'a' of x must hold counts"),
    ],
)
def test_column_type_incompatible_with_model_raises(model, data, message):
    with pytest.raises(ValueError, match=message):
        fit_model(data, model)


def test_categories_are_validated_across_batches_and_fields():
    other = PANDAS.assign(grade=PANDAS.grade.cat.reorder_categories(LEVELS[::-1]))
    np.testing.assert_array_equal(jaxem.Data([PANDAS, other]).x, [ARRAY, ARRAY])
    parts = [FRAMES["categorical"].filter(pl.col("grade") == level) for level in LEVELS]
    assert jaxem.Data(parts).columns()[1].categories == tuple(LEVELS)
    with pytest.raises(ValueError, match="same columns, but frame 1 has 'a', 'grade' and"):
        jaxem.Data([PANDAS, other.drop(columns="n")])
    with pytest.raises(ValueError, match=r"In batch 1.*'grade' of x has the unseen category 'LOW'"):
        fit_model(jaxem.Stream([PANDAS, other.assign(grade=pd.Categorical(["LOW"] * 60))]))
    with pytest.raises(ValueError, match=r"In batch 1.*2 columns of x"):
        fit_model(jaxem.Stream([PANDAS[["a"]], PANDAS[["a", "n"]]]), jaxem.MultivariateNormal())
    halves = [jaxem.Data(X[:2], labels=pd.Categorical([label] * 2)) for label in "uv"]
    with pytest.raises(ValueError, match=r"In batch 1.*labels has the unseen category 'v'"):
        fit_model(jaxem.Stream(halves), jaxem.Mixture(families.Gaussian(), 2))
    with pytest.raises(ValueError, match="'grade' has no categories"):
        jaxem.Data(FRAMES["categorical"][3:5])
    with pytest.raises(TypeError, match="LazyFrame; collect"):
        jaxem.Data(FRAMES["enum"].lazy())
    with pytest.raises(ValueError, match="'grade' of covariates has 3 categories"):
        jaxem.Data(X, covariates=PANDAS[["grade"]].fillna("low"))
    with pytest.raises(TypeError, match="weights holds text"):
        jaxem.Data(X, weights=PANDAS.grade)


def test_parameters_round_trip_through_savez_and_pickle():
    params, file = fit_model(ARRAY).params, io.BytesIO()
    np.savez(file, *jax.tree.leaves(params))
    file.seek(0)
    like = jax.eval_shape(jaxem.init, MODEL, ARRAY, key())
    loaded = jax.tree.unflatten(jax.tree.structure(like), np.load(file).values())
    for model, loaded_params in ((MODEL, loaded), pickle.loads(pickle.dumps((MODEL, params)))):
        assert model == MODEL and jax.tree.structure(loaded_params) == jax.tree.structure(params)
        assert_trees_close(loaded_params, params, 0)
