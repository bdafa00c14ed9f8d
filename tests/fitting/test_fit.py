"""The fitting loop: JAX transformations, status, history and interruption."""

import os
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import (
    FAITHFUL,
    approx,
    assert_trees_close,
    get_batch_element,
    key,
    make_mixture_params,
    mixture,
    record_compilations,
    stack,
)
from support.user_models import ANIMALS, THETA, MinimalLinkage

import jaxem
from jaxem import FitWarning, Status

MODEL = mixture(2)
START = make_mixture_params([[2, 60], [4, 70]], 30)


def assert_same_fits(batch, singles):
    for index, single in enumerate(singles):
        actual = get_batch_element(batch, index)
        assert actual.status == single.status == Status.CONVERGED
        assert_trees_close(actual.log_likelihood, single.log_likelihood, 1e-11)
        assert_trees_close(actual.params, single.params, 1e-6)


@pytest.mark.slow
def test_jit_and_vmap_take_models_and_data_as_pytrees():
    model, (x, counts) = support.POISSON_MIXTURE, support.DEATHS
    weights, start = np.stack([counts, counts + 1]), support.death_start()
    fit_each = jax.vmap(lambda *args: jaxem.fit(*args, init=start), (None, jaxem.Data(None, 0)))
    singles = [jaxem.fit(model, jaxem.Data(x, weights=row), init=start) for row in weights]
    assert_same_fits(jax.jit(fit_each)(model, jaxem.Data(x, weights=weights)), singles)


@pytest.mark.slow
def test_vmap_over_starts_and_many_restarts_match_separate_fits():
    starts = [jaxem.init(MODEL, FAITHFUL, key(seed)) for seed in range(70)]
    singles = [jaxem.fit(MODEL, FAITHFUL, init=start) for start in starts]
    assert len({int(single.n_iter) for single in singles}) > 1
    for batch in (
        jax.vmap(lambda start: jaxem.fit(MODEL, FAITHFUL, init=start))(stack(starts)),
        jaxem.fit(MODEL, FAITHFUL, init=stack(starts), n_restarts=70).restarts,
    ):
        assert_same_fits(batch, singles)
        assert_trees_close(batch.history[:, :4], stack(singles).history[:, :4], 1e-11)
        np.testing.assert_array_equal(np.isfinite(batch.history).sum(axis=1), batch.n_iter + 1)


@pytest.mark.slow
def test_vmap_over_data_and_weights_matches_numpy():
    n = 9001  # Enough rows for the fast kernel.
    x = np.stack([support.make_two_groups(seed, n)[0] + 1e6 * seed for seed in range(3)])
    weights = np.random.default_rng(0).poisson(1, (3, n))

    def fit(x, weights):
        return jaxem.fit(MODEL, jaxem.Data(x, weights=weights), key=key(), n_restarts=2)

    results = jax.vmap(fit)(x, weights)
    for seed in range(3):
        rows = np.repeat(x[seed] - 1e6 * seed, weights[seed], axis=0)
        expected = make_mixture_params([[0, 0], [6, 6]])
        for _ in range(10):
            expected = jax.tree.unflatten(
                jax.tree.structure(START), support.em_step(expected, rows)
            )
        actual = get_batch_element(results, seed)
        assert actual.status == Status.CONVERGED
        assert_trees_close(actual.log_likelihood, support.log_likelihood(expected, rows), 1e-11)
        mixing_weights, means, covariances = jax.tree.leaves(actual.params)
        assert_trees_close([mixing_weights, means - 1e6 * seed, covariances], expected, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32])
def test_new_key_tol_or_max_iter_does_not_recompile(dtype):
    x, keys = support.make_two_groups(n=201)[0], [key(seed) for seed in range(4)]
    rng = np.random.default_rng(0)
    with record_compilations() as first:
        jaxem.fit(mixture(2), x, key=keys[0])
    with record_compilations() as later:
        for k, tol in zip(keys, (None, 1e-3, np.float64(1e-4), 1), strict=True):
            jaxem.fit(mixture(2), x + 1, key=k, tol=tol, max_iter=int(rng.integers(500, 50_000)))
    names = [record["fun_name"] for record in first]
    assert len(names) == len(set(names)) <= 12
    assert not later


def test_history_ends_at_the_returned_parameters():
    result = jaxem.fit(MODEL, FAITHFUL, init=START)
    n, history = int(result.n_iter), np.asarray(result.history)
    assert history[0] == approx(support.log_likelihood(START, FAITHFUL), rel=1e-12)
    assert history[n] == result.objective == result.log_likelihood
    assert history[n] == approx(support.log_likelihood(result.params, FAITHFUL), rel=1e-12)
    assert (np.diff(history[: n + 1]) > -1e-10).all()
    assert np.isnan(history[n + 1 :]).all()
    assert result.restarts is None


@pytest.mark.parametrize("tol", [1e-1, 1e-3, 1e-6])
def test_tol_bounds_distance_to_maximum(tol):
    rng = np.random.default_rng(0)
    x = 2.2 * (rng.random(3000) < 0.15) + rng.standard_normal(3000)
    options = {"init": make_mixture_params([[0], [2]]), "method": jaxem.EM()}
    maximum = jaxem.fit(MODEL, x, **options).log_likelihood
    assert 1e-4 * tol < maximum - jaxem.fit(MODEL, x, tol=tol, **options).log_likelihood < 3 * tol


def test_reaching_max_iter_is_reported():
    with pytest.warns(FitWarning, match="max_iter"):
        result = jaxem.fit(MODEL, FAITHFUL, init=START, max_iter=2)
    assert (result.status, result.n_iter, result.converged) == (Status.MAX_ITER, 2, False)


def test_collapse_returns_last_valid_parameters():
    x = np.r_[np.random.default_rng(0).standard_normal(50), 4.5, 4.5, 4.5]
    with pytest.warns(FitWarning, match="collapsed"):
        result = jaxem.fit(MODEL, x, init=make_mixture_params([[0], [4.5]], 0.1))
    assert result.status == Status.COLLAPSED
    assert result.log_likelihood == approx(support.log_likelihood(result.params, x))


class FaultyMStep(MinimalLinkage):
    target: float

    def m_step(self, theta, stats):
        return jnp.where(theta < 0.6, super().m_step(theta, stats), self.target)


@pytest.mark.parametrize(("target", "status"), [(0.9, Status.FELL), (1.5, Status.NON_FINITE)])
def test_decreasing_or_non_finite_step_is_discarded(target, status):
    with pytest.warns(FitWarning):
        result = jaxem.fit(FaultyMStep(target), ANIMALS(), init=0.5)
    assert (result.status, result.n_iter) == (status, 1)
    assert result.params == approx(59 / 97)


def test_fit_requires_only_e_step_and_m_step(dtype):
    result = jaxem.fit(MinimalLinkage(), ANIMALS(), init=0.5)
    assert result.converged
    assert result.params == approx(THETA, abs=1e-4 if dtype == np.float32 else 1e-7)
    assert jaxem.fit(MinimalLinkage(), ANIMALS(), init=THETA).n_iter < 8


def test_invalid_traced_inputs_set_status():
    @jax.jit
    def fit(x, weights, start):
        return jaxem.fit(MODEL, jaxem.Data(x, weights), init=start, method=jaxem.EM()).status

    ones = np.ones(272)
    assert fit(FAITHFUL, ones, START) == Status.CONVERGED
    assert fit(FAITHFUL, np.r_[-1, ones[1:]], START) == Status.INVALID
    assert fit(FAITHFUL, ones, START.replace(weights=np.array([0.9, 0.9]))) == Status.INVALID
    assert fit(np.where(FAITHFUL > 95, np.inf, FAITHFUL), ones, START) == Status.NON_FINITE


def test_init_with_key_sets_only_fixed_leaves():
    init_params = START.replace(weights=np.array([0.7, 0.3]))
    runs = jaxem.fit(
        MODEL,
        FAITHFUL,
        key=key(),
        init=init_params,
        fixed="weights",
        n_restarts=6,
        method=jaxem.EM(),
    ).restarts
    np.testing.assert_array_equal(runs.params.weights, np.tile([0.7, 0.3], (6, 1)))
    assert len(set(runs.history[:, 0].tolist())) > 1


def test_tiny_weights_do_not_stop_a_fit_early():
    small = jaxem.fit(MODEL, jaxem.Data(FAITHFUL, weights=np.full(272, 1e-12)), init=START)
    assert_trees_close(small.params, jaxem.fit(MODEL, FAITHFUL, init=START).params, 1e-7)


def test_progress_bar_does_not_change_result(capsys):
    result = jaxem.fit(MODEL, FAITHFUL, init=START, progress=True)
    assert "1/1 runs ended" in capsys.readouterr().err
    assert_trees_close(result, jaxem.fit(MODEL, FAITHFUL, init=START), 0)


LONG_FIT_SCRIPT = """
import signal, jax, numpy as np, jaxem
signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
x = np.random.default_rng(0).standard_normal((50_000, 2))
model = jaxem.Mixture(jaxem.families.Gaussian(), 2)
jaxem.fit(model, x, key=jax.random.key(0), n_restarts=1, tol=0, max_iter=10**7, progress=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_sigint_interrupts_long_fit():
    with subprocess.Popen(
        [sys.executable, "-c", LONG_FIT_SCRIPT],
        stderr=subprocess.PIPE,
        cwd=support.ROOT,
        env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
    ) as process:
        try:
            stderr_output = b""
            while b"runs ended" not in stderr_output and process.poll() is None:
                stderr_output += process.stderr.read1()
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
