"""`save` and `load` preserve a model, its parameters and names, or raise without data loss."""

import datetime
import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import FAITHFUL, family_cases, make_mixture_params, mixture, model_cases
from support.sequences import random_system
from support.user_models import Linkage

import jaxem
from jaxem import families
from jaxem.core.identification import get_unidentified_columns, set_unidentified_columns

MODEL, PARAMS = mixture(2), make_mixture_params([[2, 55], [4, 80]], 30)

ROUND_TRIPS = {
    name: (case.model(prior=True), case.params)
    for name, case in family_cases.CASES.items()
    if name != "custom"
} | {
    "state space": (jaxem.LinearGaussianSSM(2), random_system(0)),
    "logistic weights": (
        jaxem.Mixture(families.Gaussian(), 2, mixing=jaxem.Logistic([1])),
        PARAMS.replace(weights=jaxem.LogisticParams(np.eye(2) * [[0], [1]])),
    ),
    "autoregression": (
        jaxem.HMM(families.Autoregressive(1, "diagonal"), 1, jaxem.priors.Dirichlet(2.0)),
        jaxem.HMMParams([1.0], [[1.0]], families.LinearParams([[[0, 0.5]]], [[2.0]])),
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.jaxem"


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_round_trip_is_exact(name, path):
    jaxem.save(path, *ROUND_TRIPS[name])
    (actual, structure), expected = map(jax.tree.flatten, (jaxem.load(path), ROUND_TRIPS[name]))
    assert structure == expected[1]
    for loaded, saved in zip(actual, expected[0], strict=True):
        np.testing.assert_array_equal(loaded, saved, strict=True)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("dtype", [np.float32])
def test_float64_parameters_keep_precision_in_float32_mode(dtype, path):
    params = make_mixture_params([[1.7e9 + 0.25], [1.7e9 + 9]])
    with jax.enable_x64(True):
        jaxem.save(path, MODEL, jax.tree.map(jnp.asarray, params))
    np.testing.assert_array_equal(jaxem.load(path)[1].components.means, params.components.means)


@pytest.mark.parametrize(
    "names",
    [["<b>é", 'a"\n'], [7, 2.5], [("a", 1), ("a", 2)], pd.date_range("2020-01-01", periods=2)],
    ids=["text", "numbers", "tuples", "timestamps"],
)
def test_loaded_parameters_match_columns_by_name(names, path):
    frame = pd.DataFrame(FAITHFUL, columns=pd.Index(names))
    params = jaxem.em_step(MODEL, PARAMS, frame)
    jaxem.save(path, MODEL, params)
    model, loaded = jaxem.load(path)
    expected = jaxem.predict(MODEL, params, FAITHFUL)
    np.testing.assert_array_equal(jaxem.predict(model, loaded, frame.iloc[:, ::-1]), expected)


@pytest.mark.parametrize(
    "categories", [["no", "yes"], [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]]
)
def test_loaded_parameters_match_categories_by_name(categories, path):
    def build_frame(order):
        return pd.DataFrame({"answer": pd.Categorical(categories + categories[:1] * 2, order)})

    model = jaxem.Mixture(families.Categorical(2), 1)
    start = jaxem.MixtureParams([1.0], families.CategoricalParams([[[0.5, 0.5]]]))
    jaxem.save(path, model, jaxem.em_step(model, start, build_frame(categories)))
    scores = jaxem.score_samples(*jaxem.load(path), build_frame(categories[::-1]))
    np.testing.assert_allclose(np.exp(scores), [0.75, 0.25, 0.75, 0.75])


def test_unidentified_columns_are_kept(path):
    params = PARAMS.replace()
    set_unidentified_columns(params, np.array([False, True]))
    jaxem.save(path, MODEL, params)
    assert get_unidentified_columns(jaxem.load(path)[1]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (model_cases.CASES["DiscreteLatent"].model, r"model\.log_joint is a function"),
        (family_cases.CASES["custom"].model(False), r"model\.family\.log_density is a function"),
        (Linkage(), "model is a Linkage, which is not a built-in class"),
    ],
)
def test_user_code_is_refused_with_the_remedy(model, message, path):
    with pytest.raises(TypeError, match=f"{message}.*np.savez"):
        jaxem.save(path, model, PARAMS)
    assert not path.exists()


def test_parameters_of_another_model_are_refused(path):
    with pytest.raises(ValueError, match="weights"):
        jaxem.save(path, mixture(3), PARAMS)


def test_failed_write_keeps_the_previous_file(path, monkeypatch):
    jaxem.save(path, MODEL, PARAMS)
    content = path.read_bytes()

    def write_partially(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", write_partially)
    with pytest.raises(OSError, match="No space"):
        jaxem.save(path, MODEL, PARAMS)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def test_truncated_and_damaged_files_are_refused(path):
    jaxem.save(path, MODEL, PARAMS)
    content = path.read_bytes()
    damaged = content.replace(np.float64(55).tobytes(), np.float64(56).tobytes())
    for invalid in [damaged, *(content[:size] for size in range(0, len(content), 97))]:
        path.write_bytes(invalid)
        with pytest.raises(ValueError, match="truncated or damaged"):
            jaxem.load(path)


def test_newer_format_is_refused(path):
    with path.open("wb") as file:
        np.savez(file, manifest=np.frombuffer(json.dumps({"version": 2}).encode(), np.uint8))
    with pytest.raises(ValueError, match="format version 2, but jaxem reads up to version 1"):
        jaxem.load(path)
