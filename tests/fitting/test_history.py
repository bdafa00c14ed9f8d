"""The history's memory does not grow with max_iter times the number of starts."""

import jax
import numpy as np
import pytest
from support import FAITHFUL, POISSON_MIXTURE, death_notices, death_start, key, mixture

import jaxem
from jaxem.fitting import history


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_iter": 10**9}, "max_iter is 1000000000; use at most 10000000"),
        ({"n_restarts": 10**7}, "n_restarts is 10000000; use at most 100000"),
        ({"n_restarts": 10**5}, "lower n_restarts, or max_iter to 2683"),
    ],
)
def test_oversized_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(mixture(2), FAITHFUL, key=key(), **options)


def test_only_the_best_run_has_max_iter_entries():
    result = jax.eval_shape(
        lambda: jaxem.fit(POISSON_MIXTURE, [0, 1, 5], key=key(), n_restarts=64, max_iter=10**6)
    )
    assert result.history.shape == result.passes.shape == (10**6 + 1,)
    assert result.restarts.history.size < 5 * 10**6


def test_eager_history_grows_to_hold_every_step(monkeypatch):
    options = {"init": death_start(), "method": jaxem.EM(), "tol": 0}
    expected = jaxem.fit(POISSON_MIXTURE, death_notices(), max_iter=16, **options)
    monkeypatch.setattr(history, "DEFAULT_MAX_ITER", 7)
    monkeypatch.setattr(history, "_INITIAL_ENTRY_COUNT", 1)
    actual = jaxem.fit(POISSON_MIXTURE, death_notices(), max_iter=15, **options)
    assert actual.n_iter == 15
    np.testing.assert_allclose(actual.history, expected.history[:16], rtol=1e-13)
    np.testing.assert_array_equal(actual.passes, np.arange(1, 17))
