"""A result has the leaves that version 0.1.0 stored, so that saved leaves still load."""

import jax
import pytest
from support import key
from support.model_cases import CASES

import jaxem
from jaxem.core.params import get_leaf_names

GAUSSIAN_FLAGS = ["empty", "at_bound", "spurious", "constant_columns", "unresolved", "rank"]
FLAGS = {
    "Mixture": GAUSSIAN_FLAGS,
    "FactorAnalysis": ["at_bound", "constant_columns"],
    "LinearGaussianSSM": ["at_bound", "constant_columns", "rank"],
}
FIELDS = ["log_likelihood", "objective", "history", "passes", "n_iter", "n_evaluations", "status"]


@pytest.mark.parametrize("name", FLAGS)
def test_result_has_released_leaves(name):
    case = CASES[name]
    result = jax.eval_shape(lambda: jaxem.fit(case.model, case.x, key=key(), n_restarts=1))
    expected = FIELDS + [f"flags.{flag}" for flag in FLAGS[name]]
    expected += ["optima.ends", "optima.starts", "optima.margin"]
    assert get_leaf_names(result.replace(params=None, restarts=None)) == expected
