"""Fits on several devices or processes match single-device fits."""

import functools
import os
import socket
import subprocess
import sys

import jax
import jax.extend
import numpy as np
import pytest
from support import FAITHFUL, POISSON_MIXTURE, ROOT, approx, assert_trees_close, key
from support.backends import (
    HMM_MODEL,
    MIXTURE,
    PROBLEMS,
    assert_same_fit,
    assert_steps_match,
    fit,
    sequences,
)
from support.family_cases import CASES, REPRESENTATIVE_NAMES

import jaxem

slow = pytest.mark.slow


def mesh(n, axis="rows"):
    return jax.make_mesh((n,), (axis,), devices=jax.devices("cpu")[:n])


@functools.cache
def fit_unsharded(name):
    return fit(*PROBLEMS[name])


def test_row_sharding_matches_single_device_fit():
    result = fit(*PROBLEMS["mixture"], mesh=mesh(4))
    assert_same_fit(result, fit_unsharded("mixture"))
    assert_trees_close(
        result.restarts.history[:, :3], fit_unsharded("mixture").restarts.history[:, :3], 1e-9
    )


@slow
def test_restart_sharding_matches_single_device_fit():
    result = fit(*PROBLEMS["mixture"], mesh=mesh(2, "restarts"))
    assert_trees_close(result.restarts.params, fit_unsharded("mixture").restarts.params, 1e-6)


@slow
def test_two_process_fit_matches_single_process_fit(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    script, paths = ROOT / "tests/support/backends.py", [tmp_path / f"{i}.npz" for i in range(2)]
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    workers = [
        subprocess.Popen([sys.executable, script, str(rank), address, path], env=environment)
        for rank, path in enumerate(paths)
    ]
    try:
        assert [worker.wait(250) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for path in paths:
        with np.load(path) as actual:
            assert "inf" in str(actual["error"])
            for name, (model, _) in PROBLEMS.items():
                expected = fit_unsharded(name)
                assert actual[name][0] == approx(float(expected.log_likelihood), rel=1e-11)
                params = jaxem.unflatten(model, actual[name][1:], expected.params)
                assert_trees_close(params, expected.params, 1e-6)


def test_step_has_one_all_reduce():
    def run(x):
        return jaxem.fit(MIXTURE, x, init=start, mesh=mesh(2)).params

    x = PROBLEMS["mixture"][1]
    start = fit_unsharded("mixture").params
    all_equations = iterate_equations(jax.make_jaxpr(run)(x).jaxpr)
    (loop,) = [eq for eq in all_equations if eq.params.get("name") == "advance_runs"]
    assert (
        sum("psum" in eq.primitive.name for eq in iterate_equations(loop.params["jaxpr"].jaxpr))
        == 1
    )


def iterate_equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


@pytest.mark.slow
@pytest.mark.parametrize("name", REPRESENTATIVE_NAMES)
def test_sharded_steps_match_for_each_form_of_statistics(name):
    case = CASES[name]
    model, data = case.model(True), jaxem.Data(**case.fields(True, True))
    assert_steps_match(model, case.params, data, data, case.family.traits.needs_rows, mesh=mesh(3))


@slow
def test_sharded_search_gradient_matches_closed_form_under_jit():
    x = np.random.default_rng(0).poisson(np.resize([2, 60], 271))

    def compute_rate(weights):
        data = jaxem.Data(x, weights=weights)
        return jaxem.fit(POISSON_MIXTURE, data, key=key(), mesh=mesh(4)).params.components.rates[0]

    # The groups do not overlap, so the lower rate is the weighted mean of its rows.
    expected = np.where(x < 20, x - x[x < 20].mean(), 0) / np.sum(x < 20)
    np.testing.assert_allclose(jax.jit(jax.grad(compute_rate))(np.ones(271)), expected, atol=1e-7)


def test_invalid_sharding_arguments_raise():
    with pytest.raises(ValueError, match="One sequence cannot be sharded"):
        fit(HMM_MODEL, sequences()[0], mesh=mesh(2))
    with pytest.raises(TypeError, match="mesh is 4"):
        fit(MIXTURE, FAITHFUL, mesh=4)
    with pytest.raises(ValueError, match="without a mesh"):
        fit(MIXTURE, jaxem.Stream(FAITHFUL), mesh=mesh(2))
