"""Every method reaches the same maximum; accelerated EM is monotone and takes fewer E-steps."""

import numpy as np
import optax
import pytest
import support
from support import (
    DEATH_MAXIMUM,
    POISSON_MIXTURE,
    approx,
    count_e_steps_to_reach,
    death_notices,
    death_start,
    key,
    mixture,
)

import jaxem

METHODS = {"EM": jaxem.EM(), "SQUAREM": jaxem.Squarem(), "Newton": jaxem.Newton(), "default": None}


@pytest.mark.parametrize(
    ("name", "most"), [("EM", 1611), ("SQUAREM", 200), ("Newton", 25), ("default", 36)]
)
def test_death_notices_converge_monotonically_within_e_step_limit(name, most, dtype):
    for index in range(3):
        result = jaxem.fit(
            POISSON_MIXTURE, death_notices(), init=death_start(index), method=METHODS[name]
        )
        history = np.asarray(result.history)[: result.n_iter + 1]
        assert result.converged
        assert np.diff(history).min() >= -10 * np.finfo(dtype).eps * abs(DEATH_MAXIMUM)
        assert result.objective == approx(DEATH_MAXIMUM, abs=2e-3 if dtype == np.float32 else 1e-8)
        if dtype == np.float64:
            assert count_e_steps_to_reach(result, DEATH_MAXIMUM - 1e-6) <= most
            assert result.passes[result.n_iter] == result.n_evaluations > result.n_iter
            np.testing.assert_allclose(
                np.sort(result.params.components.rates), support.DEATH_FIT[1], 1e-5
            )


def test_crabs_fit_takes_at_most_50_e_steps():
    x, counts = support.load_crabs()
    data = jaxem.Data(x, weights=counts)
    result = jaxem.fit(
        mixture(2), data, init=support.init_from_partition(mixture(2), data, x > 0.64)
    )
    assert count_e_steps_to_reach(result, 2567.5788989866 - 1e-6) <= 50


def test_overlapping_groups_take_at_most_100_e_steps():
    for seed in range(3):
        x = support.make_overlapping_groups(seed)
        start = jaxem.init(mixture(2), x, key(seed))
        em_result, accelerated_result = (
            jaxem.fit(mixture(2), x, init=start, method=m) for m in (jaxem.EM(), None)
        )
        assert (
            count_e_steps_to_reach(accelerated_result, em_result.objective - 1e-6)
            <= 100
            < em_result.n_evaluations / 5
        )


def test_compare_traces_em_and_gradient_methods_to_maximum():
    methods = {
        "EM": jaxem.EM(),
        "L-BFGS": jaxem.Gradient(optax.lbfgs()),
        "Adam": jaxem.Gradient(optax.adam(0.05)),
    }
    comparison = jaxem.compare(
        POISSON_MIXTURE, death_notices(), methods, key=key(), n_starts=2, tol=1e-8
    )
    for name, traces in comparison.items():
        assert f"{name}  " in str(comparison)
        for trace, em_trace in zip(traces, comparison["EM"], strict=True):
            assert trace.result.converged
            assert trace.objective[0] == approx(em_trace.objective[0], rel=1e-12)
            assert trace.objective[-1] == approx(DEATH_MAXIMUM, abs=1e-6)
            assert (np.diff(trace.seconds) > 0).all()

    assert all(trace.passes[-1] == len(trace.passes) for trace in comparison["Adam"])
    assert np.diff(comparison["Adam"][0].objective).min() < 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_lbfgs_respects_fixed_parameters_and_a_constant_column(dtype):
    x = np.column_stack([support.make_two_groups()[0], np.ones(600)])
    options = {
        "init": jaxem.init(mixture(2), x, key()).replace(weights=[0.3, 0.7]),
        "fixed": "weights",
    }
    result = jaxem.fit(
        mixture(2), x, method=jaxem.Gradient(optax.lbfgs(learning_rate=8)), **options
    )
    assert result.converged
    assert result.n_evaluations > result.n_iter + 1  # Line-search evaluations are counted.
    support.assert_trees_close(
        result.params, jaxem.fit(mixture(2), x, method=jaxem.EM(), **options).params, 2e-3
    )


def test_learning_rate_decayed_to_zero_is_not_convergence(dtype):
    method = jaxem.Gradient(optax.adam(optax.cosine_decay_schedule(0.05, 100)))
    with pytest.warns(jaxem.FitWarning, match="max_iter"):
        result = jaxem.fit(POISSON_MIXTURE, death_notices(), init=death_start(1), method=method)
    assert result.log_likelihood < DEATH_MAXIMUM - 0.005
