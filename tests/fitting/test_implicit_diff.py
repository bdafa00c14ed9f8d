"""Derivatives through `fit`, against finite differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    DEATHS,
    FAITHFUL,
    POISSON_MIXTURE,
    approx,
    death_start,
    key,
    make_mixture_params,
    make_two_groups,
    mixture,
)
from support.user_models import ANIMALS, Linkage, MinimalLinkage

import jaxem

START = make_mixture_params([[2, 60], [4, 70]], 30)


def compute_central_difference(function, step=1e-4):
    return (np.asarray(function(step)) - np.asarray(function(-step))) / (2 * step)


def test_weight_gradient_of_slowly_converging_fit_under_jit_and_vmap():
    deaths, days = DEATHS

    def rate(days):
        data = jaxem.Data(deaths, weights=days)
        return jaxem.fit(
            POISSON_MIXTURE, data, init=death_start(), tol=1e-18
        ).params.components.rates[0]

    weight_batch = np.stack([days, days + 1])
    actual = jax.jit(jax.vmap(jax.grad(rate)))(weight_batch)
    for base, gradient in zip(weight_batch, actual, strict=True):
        expected = [
            compute_central_difference(lambda t, e=e, b=base: rate(b + t * e), 1e-3)
            for e in np.eye(10)
        ]
        np.testing.assert_allclose(gradient, expected, rtol=1e-5)


@pytest.mark.slow
def test_jacobian_in_incomplete_data_weights_and_fixed_parameters_matches_finite_differences():
    rng = np.random.default_rng(0)
    dx, dw = rng.standard_normal(FAITHFUL.shape), rng.standard_normal(272)
    x = np.where(rng.random(FAITHFUL.shape) < 0.1, np.nan, FAITHFUL)

    def outputs(t):
        data = jaxem.Data(x + 1e4 + t[0] * dx, weights=1 + t[1] * dw)
        start = make_mixture_params([[10002, 10060], [10004, 10070]], 30)
        start = start.replace(weights=jnp.stack([0.4 + t[2], 0.6 - t[2]]))
        result = jaxem.fit(mixture(2), data, init=start, fixed="weights", tol=1e-18)
        return jnp.concatenate(
            [a.ravel() for a in jax.tree.leaves((result.params, result.log_likelihood))]
        )

    expected = np.stack(
        [compute_central_difference(lambda t, e=e: outputs(t * e), 2e-5) for e in np.eye(3)], axis=1
    )
    np.testing.assert_allclose(jax.jacrev(outputs)(np.zeros(3)), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_search_is_differentiated_at_best_restart(dtype):
    def mean(x):
        return jaxem.fit(mixture(2, "diagonal"), x, key=key()).params.components.means[1, 1]

    # The fitted mean is equivariant to a shift and a rescaling of the data.
    value, gradient = jax.device_get(jax.value_and_grad(mean)(FAITHFUL))
    tolerance = 2e-3 if dtype == np.float32 else 1e-6
    np.testing.assert_allclose(gradient.sum(axis=0), [0, 1], atol=tolerance)
    assert gradient[:, 1] @ FAITHFUL[:, 1] == approx(value, rel=tolerance)


def compute_closed_form_theta(counts):
    a, b, c = counts[0], counts[1] + counts[2], counts[3]
    linear = a - 2 * b - c
    return (linear + jnp.sqrt(linear**2 + 8 * c * counts.sum())) / (2 * counts.sum())


@pytest.mark.parametrize(
    "model", [MinimalLinkage(), Linkage()], ids=["fixed point", "stationarity"]
)
@pytest.mark.slow
def test_user_model_gradient_and_hessian_match_closed_form(model):
    def theta(counts):
        return jaxem.fit(model, jaxem.Data(np.arange(4), weights=counts), init=0.5).params

    counts = ANIMALS().weights
    for derivative in (jax.grad, jax.hessian):
        np.testing.assert_allclose(
            derivative(theta)(counts), derivative(compute_closed_form_theta)(counts), 1e-5
        )


class BetaPrior(Linkage):
    extra_heads: float

    def log_prior(self, theta):
        return self.extra_heads * jnp.log(theta)

    def m_step(self, theta, stats):
        return super().m_step(theta, (stats[0] + self.extra_heads, stats[1]))


def test_gradient_in_prior_matches_finite_differences():
    def outputs(extra_heads):
        result = jaxem.fit(BetaPrior(extra_heads), ANIMALS(), init=0.5, tol=1e-20)
        return jnp.stack([result.params, result.log_likelihood, result.objective])

    np.testing.assert_allclose(
        jax.jacrev(outputs)(5.0), compute_central_difference(lambda t: outputs(5 + t), 1e-3), 1e-5
    )


def test_unconverged_fit_has_nan_gradient():
    def theta(counts):
        return jaxem.fit(
            Linkage(), jaxem.Data(np.arange(4), weights=counts), init=0.5, max_iter=2
        ).params

    assert np.isnan(jax.grad(theta)(ANIMALS().weights)).all()


@pytest.mark.slow
def test_minimal_model_gradient_is_invariant_to_units():
    class TwoGaussians(jaxem.Model):
        def e_step(self, params, data):
            (mixing_weights, means, variances), x = (leaf[None] for leaf in params), data.x
            joint = jnp.log(mixing_weights) + jax.scipy.stats.norm.logpdf(x, means, variances**0.5)
            r = jax.nn.softmax(joint, axis=1) * data.row_weights[:, None]
            sums = [jnp.sum(r * x**power, axis=0) for power in range(3)]
            return sums, data.row_weights @ jax.nn.logsumexp(joint, axis=1)

        def m_step(self, params, sums):
            means = sums[1] / sums[0]
            return sums[0] / sums[0].sum(), means, sums[2] / sums[0] - means**2

    @jax.jit
    @jax.grad
    def influence(weights, unit):
        start = jnp.full(2, 0.5), unit * np.array([50, 80]), jnp.full(2, 100 * unit**2)
        data = jaxem.Data(unit * FAITHFUL[:, 1], weights=weights)
        return jaxem.fit(TwoGaussians(), data, init=start).params[1][0] / unit

    np.testing.assert_allclose(influence(np.ones(272), 1e4), influence(np.ones(272), 1.0), 1e-5)


@pytest.mark.slow
def test_gradient_with_fast_kernel_stores_no_iterations():
    x, direction = make_two_groups(n=6000)[0] / 2, np.cos(np.arange(6000.0))

    def share(weights):
        data, start = jaxem.Data(x, weights=weights), make_mixture_params([[0, 0], [3, 3]])
        result = jaxem.fit(mixture(2), data, init=start, tol=1e-18)
        return result.params.weights[0]

    ones = np.ones(6000)
    evaluate = jax.jit(jax.value_and_grad(share)).lower(ones).compile()
    expected = compute_central_difference(lambda t: evaluate(ones + t * direction)[0])
    np.testing.assert_allclose(evaluate(ones)[1] @ direction, expected, 1e-5)
    # One step's posterior takes 96,000 bytes, and `max_iter` allows 10,000 steps.
    assert evaluate.memory_analysis().temp_size_in_bytes < 50 * 96_000
