"""Calls on sharded arrays and inside JAX's mesh contexts, against a closed-form Poisson fit."""

import jax
import numpy as np
import optax
import pytest
from scipy import special, stats
from support import POISSON_MIXTURE, approx, stack

import jaxem
from jaxem.utils.closures import list_constants

# The groups do not overlap, so each rate is the mean of its rows.
X = np.random.default_rng(0).poisson(np.resize([2, 60], 272)).astype(float)
RATES = [X[::2].mean(), X[1::2].mean()]
START = jaxem.MixtureParams(np.array([0.4, 0.6]), jaxem.families.PoissonParams(np.array([1.0, 50])))
LOG_JOINT = stats.poisson.logpmf(X[:, None], [1, 50]) + np.log(START.weights)


def shard_rows(values):
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    return jax.device_put(values, jax.NamedSharding(mesh, jax.P("rows"))), mesh


def fit(data, **options):
    return jaxem.fit(POISSON_MIXTURE, data, **{"init": START, "method": jaxem.EM()} | options)


@pytest.mark.parametrize("is_jitted", [False, True])
def test_results_for_rows_on_explicit_axes_stay_sharded(is_jitted):
    def compute(x):
        arguments = POISSON_MIXTURE, START, x
        return jaxem.log_likelihood(*arguments), jaxem.posterior(*arguments)[:, 1] * x

    x, mesh = shard_rows(X)
    with jax.set_mesh(mesh):
        total, products = (jax.jit(compute) if is_jitted else compute)(x)
    assert total == approx(special.logsumexp(LOG_JOINT, axis=1).sum(), 1e-12)
    assert np.asarray(products) == approx(special.softmax(LOG_JOINT, axis=1)[:, 1] * X, abs=1e-9)
    assert products.sharding.is_equivalent_to(x.sharding, 1)


@pytest.mark.slow
def test_no_device_receives_more_than_its_shard(monkeypatch):
    x, sizes, device_put = np.tile(X, 1000), [], jax.device_put

    def record_sizes(*args, **kwargs):
        result = device_put(*args, **kwargs)
        arrays = [leaf for leaf in jax.tree.leaves(result) if hasattr(leaf, "addressable_shards")]
        sizes.extend(array.addressable_shards[0].data.size for array in arrays)
        return result

    sharded, mesh = shard_rows(x)
    committed = jax.device_put(START, jax.devices("cpu")[1])
    monkeypatch.setattr(jax, "device_put", record_sizes)
    with jax.set_mesh(mesh):
        assert fit(x, init=committed, mesh=mesh).params.components.rates == approx(RATES, 1e-9)
    assert fit(sharded).params.components.rates == approx(RATES, 1e-9)
    assert max(sizes) == len(x) // 4


@pytest.mark.slow
def test_mesh_shards_rows_and_restarts_together():
    mesh = jax.make_mesh((2, 2), ("restarts", "rows"), devices=jax.devices("cpu"))
    rates = np.array([[1.0, 50], [20, 21], [25, 90]])
    starts = stack([START.replace(components=jaxem.families.PoissonParams(r)) for r in rates])
    restarts = fit(X[:-1], init=starts, n_restarts=3, mesh=mesh).restarts
    expected = [RATES[0], X[1:-1:2].mean()]
    assert restarts.params.components.rates == approx(np.tile(expected, (3, 1)), 1e-9)
    first = special.logsumexp(stats.poisson.logpmf(X[:-1, None, None], rates), 2, START.weights)
    assert restarts.history[:, 0] == approx(first.sum(axis=0), 1e-12)


@pytest.mark.slow
def test_fit_and_its_gradient_inside_shard_map():
    def compute_rate(x, weights):
        return fit(jaxem.Data(x, weights=weights)).params.components.rates[:1]

    (x, mesh), spec = shard_rows(X), jax.P("rows")
    compute_rates = jax.shard_map(compute_rate, mesh=mesh, in_specs=(spec, jax.P()), out_specs=spec)
    with jax.set_mesh(mesh):
        function = jax.value_and_grad(lambda weights, x: compute_rates(x, weights).sum())
        total, gradient = jax.jit(function)(np.ones(68), x)
    low = X.reshape(4, 68)[:, ::2]
    assert total == approx(low.mean(axis=1).sum(), 1e-9)
    expected = np.sum(low - low.mean(axis=1, keepdims=True), axis=0) / 34
    assert np.asarray(gradient)[::2] == approx(expected, abs=1e-8)


def test_settings_that_processes_compare_include_captured_constants():
    def describe(rate, mask):
        method = jaxem.Gradient(optax.adam(optax.cosine_decay_schedule(rate, 100)))
        return list_constants((method, {"weights": jaxem.Equal(0, np.array(mask))}))

    assert describe(0.1, [True, False]) == describe(0.1, [True, False])
    assert describe(0.1, [True, False]) != describe(0.2, [True, False])
    assert describe(0.1, [True, False]) != describe(0.1, [False, True])
