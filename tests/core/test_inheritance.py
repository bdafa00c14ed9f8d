"""A subclass keeps the preconditioning of a built-in class unless it changes the computation."""

import numpy as np
import pytest
from support import approx, key, make_mixture_params, make_two_groups

import jaxem
from jaxem import families


class NamedGaussian(families.Gaussian):
    label: str = jaxem.static(default="sensor")


class CheckedMixture(jaxem.Mixture):
    def check_data(self, data):
        assert data.n_rows > 10


class NamedHMM(jaxem.HMM):
    def describe(self):
        return f"{self.n_states} states"


class ClippedMixture(jaxem.Mixture):
    def m_step(self, params, stats):
        new = super().m_step(params, stats)
        return new.replace(
            components=new.components.replace(means=new.components.means.clip(1e4 + 1))
        )


@pytest.mark.parametrize(
    "model",
    [
        CheckedMixture(NamedGaussian(), 2),
        pytest.param(NamedHMM(NamedGaussian(), 2), marks=pytest.mark.slow),
    ],
    ids=["mixture", "hmm"],
)
def test_subclass_reports_redundant_columns(model):
    x = make_two_groups(n=100)[0]
    x = np.column_stack([x, x.sum(axis=1), np.full(100, 7.0)])
    result = jaxem.fit(model, x, key=key(), n_restarts=1, method=jaxem.EM())
    assert result.converged
    assert (result.flags.rank, result.flagged("constant_columns")) == (2, [3])


def test_overridden_m_step_receives_original_units():
    x = 1e4 + make_two_groups(n=100)[0]
    start = make_mixture_params(1e4 + np.array([[2, 2], [6, 6]]))
    options = {"method": jaxem.EM(), "tol": 0, "max_iter": 1}
    result = jaxem.fit(ClippedMixture(families.Gaussian(), 2), x, init=start, **options)
    assert np.min(result.params.components.means) == approx(1e4 + 1, abs=1e-9)
