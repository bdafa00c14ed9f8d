"""Files written by version 0.1.0, as its manual describes, load with unchanged likelihoods."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from support import FAITHFUL, ROOT, approx, key, load, make_mixture_params, mixture

import jaxem
from jaxem import families, online

pytestmark = pytest.mark.parametrize("dtype", [np.float32])

STORED = Path(__file__).parent / "stored_0_1_0"
EXPECTED = json.loads((STORED / "expected.json").read_text())
AIR = np.genfromtxt(ROOT / "data/airquality.csv", delimiter=",", skip_header=1, usecols=range(4))
PRODUCT = families.Product([families.Gaussian(), families.Bernoulli()], [0, 1])
CASES = {
    "mixture": (mixture(2), FAITHFUL),
    "student_t": (jaxem.Mixture(families.StudentT(4), 2), FAITHFUL),
    "product": (jaxem.Mixture(PRODUCT, 2), np.c_[FAITHFUL[:, 0], FAITHFUL[:, 1] > 70]),
    "normal": (jaxem.MultivariateNormal(), AIR),
    "factors": (jaxem.FactorAnalysis(1), AIR),
    "hmm": (jaxem.HMM(families.Gaussian(), 2), load("geyser", 0)),
    "state_space": (jaxem.LinearGaussianSSM.local_level(0, 1e7), load("nile", 1)),
    "variational": (jaxem.VariationalMixture(families.Gaussian(), 3), FAITHFUL),
}


def read_leaves(name, like):
    with np.load(STORED / f"{name}.npz") as archive:
        return jax.tree.unflatten(jax.tree.structure(like), archive.values())


def assert_stored_likelihood(name, model, params, x):
    assert jaxem.log_likelihood(model, params, x) == approx(EXPECTED[name], abs=2e-3)


@pytest.mark.parametrize("name", CASES)
def test_leaves_load_unchanged(name, dtype):
    model, x = CASES[name]
    like = jax.eval_shape(jaxem.init, model, jaxem.Data(x), key())
    assert_stored_likelihood(name, model, read_leaves(name, like), x)


def test_online_state_resumes(dtype):
    like = online.init(mixture(2), make_mixture_params(FAITHFUL[:2]), FAITHFUL)
    resumed = online.update(mixture(2), read_leaves("online", like), FAITHFUL[:68])
    assert_stored_likelihood("online", mixture(2), resumed.params, FAITHFUL)


@pytest.mark.parametrize("name", CASES)
def test_pickle_migrates_and_saves(name, dtype, tmp_path):
    model, result = jaxem.migrate_pickle(STORED / f"{name}.pkl")
    assert isinstance(result, jaxem.FitResult) and "converged" in repr(result)
    assert_stored_likelihood(name, model, result.params, CASES[name][1])
    assert result.history[result.n_iter] == result.objective

    jaxem.save(tmp_path / "fit", model, result.params)
    assert_stored_likelihood(name, *jaxem.load(tmp_path / "fit"), CASES[name][1])


def test_migration_distinguishes_families_from_priors_of_same_name(dtype, tmp_path):
    family = families.Gamma(jaxem.priors.Gamma(2.0, 1.0))
    # Protocol 2 stores module names as lines of text, so the 0.1.0 name can be substituted.
    content = pickle.dumps(family, protocol=2)
    (tmp_path / "old").write_bytes(content.replace(b"exponential.gamma", b"gamma"))
    assert jaxem.migrate_pickle(tmp_path / "old") == family


def test_truncated_pickle_is_refused(dtype, tmp_path):
    (tmp_path / "cut").write_bytes((STORED / "mixture.pkl").read_bytes()[:3000])
    with pytest.raises(ValueError, match="truncated"):
        jaxem.migrate_pickle(tmp_path / "cut")
