"""Functions and parameters as users write them: covariates, networks, closures and keys."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy import special
from support import POISSON_MIXTURE, approx, death_notices, death_start, key

import jaxem
from jaxem.families import Custom, LinearRegression
from jaxem.utils.row_map import map_rows_last

pytestmark = pytest.mark.parametrize("dtype", [np.float32])

INPUTS = np.linspace(-2, 2, 200)[:, None]
RESPONSES = np.sin(2 * INPUTS) + 0.1 * np.random.default_rng(0).standard_normal((200, 1))


def compute_network_log_joint(params, x, z, covariates):
    return stats.norm.logpdf(x, params["network"](covariates), params["noise"]).sum()


class FlaxNetwork(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.output = nnx.Linear(1, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, x):
        return self.output(jnp.tanh(self.hidden(x)))


def build_equinox_network():
    layers = [eqx.nn.MLP(1, 1, 4, 1, jnp.tanh, key=key()), eqx.nn.Dropout(0.5, inference=True)]
    return eqx.nn.Sequential(layers)


@pytest.mark.slow
@pytest.mark.parametrize("build", [build_equinox_network, lambda: FlaxNetwork(nnx.Rngs(0))])
def test_network_is_fitted_and_keeps_its_structure(build, dtype):
    model = jaxem.DiscreteLatent(compute_network_log_joint, 1, {"noise": "positive"})
    start, data = {"network": build(), "noise": 1.0}, jaxem.Data(RESPONSES, covariates=INPUTS)
    result = jaxem.fit(model, data, init=start, tol=0, max_iter=60)
    assert jax.tree.structure(result.params) == jax.tree.structure(start)
    residuals = RESPONSES - jax.vmap(result.params["network"])(INPUTS)
    assert residuals.std() < 0.11 and result.params["noise"] == approx(residuals.std(), rel=0.01)
    assert "network" in repr(result)


def test_leaf_that_is_no_array_function_or_setting_is_named(dtype):
    model = jaxem.DiscreteLatent(compute_network_log_joint, 1)
    with pytest.raises(TypeError, match="parameter network is a range"):
        jaxem.log_likelihood(model, {"network": range(3), "noise": 1.0}, RESPONSES)


def compute_logistic_log_density(params, x, covariates):
    logit = params["slopes"] @ covariates
    return x[0] * logit - jax.nn.softplus(logit)


def test_custom_family_receives_covariates_and_multiplies_at_full_precision(dtype):
    rng = np.random.default_rng(0)
    y, covariates, slopes = (
        rng.integers(2, size=50),
        rng.normal(size=(50, 2)),
        rng.normal(size=(3, 2)),
    )
    model = jaxem.Mixture(Custom(compute_logistic_log_density, {"slopes": np.zeros(2)}), 3)
    params = jaxem.MixtureParams(np.full(3, 1 / 3), {"slopes": slopes})
    data = jaxem.Data(y, covariates=covariates)
    expected = special.expit((2 * y[:, None] - 1) * covariates @ slopes.T).mean(axis=1)
    assert_allclose(jaxem.score_samples(model, params, data), np.log(expected), atol=1e-5)
    text = str(jax.make_jaxpr(jax.grad(lambda p: jaxem.log_likelihood(model, p, data)))(params))
    assert 0 < text.count("dot_general") == text.count("precision=(Precision.HIGHEST")


def test_built_in_regression_refuses_a_matrix_of_covariates_for_each_row(dtype):
    data = jaxem.Data(RESPONSES, covariates=np.random.default_rng(0).random((200, 2, 2)))
    for model in (jaxem.Mixture(LinearRegression(), 2), jaxem.LinearGaussianSSM(1)):
        with pytest.raises(ValueError, match=r"covariates of shape \(2, 2\)"):
            jaxem.fit(model, data, key=key())


def test_rows_last_map_equals_vmap_with_its_gradient(dtype):
    def compute_value(matrix, row):
        hidden = jax.nn.relu(matrix @ row) + jnp.where(row[0] > 0, matrix[:, 0], 2) ** 2
        total = jax.lax.fori_loop(0, 2, lambda _, total: total * row[1], hidden.max())
        return jnp.outer(jnp.sort(hidden), row) / total.clip(1) + jnp.arange(3)[None]

    def summarize(mapper, matrix):
        values = mapper(lambda row: compute_value(matrix, row), rows)
        return jnp.sum(jnp.sin(values)), values

    rng = np.random.default_rng(0)
    rows, matrix = jnp.asarray(rng.normal(size=(5, 3))), rng.normal(size=(4, 3))
    differentiate = jax.jit(jax.grad(summarize, 1, has_aux=True), static_argnums=0)
    expected = differentiate(lambda function, rows: jax.vmap(function, out_axes=-1)(rows), matrix)
    for a, b in zip(differentiate(map_rows_last, matrix), expected, strict=True):
        assert_allclose(a, b, atol=1e-4)


@pytest.mark.slow
def test_fit_is_differentiable_in_a_value_that_the_log_joint_captures(dtype):
    def fit_mean(shift):
        model = jaxem.DiscreteLatent(lambda mean, x, z: -((x[0] - 3 * shift - mean) ** 2), 1)
        return jaxem.fit(model, RESPONSES, init=0.0, method=jaxem.EM()).params

    assert_allclose(jax.value_and_grad(fit_mean)(0.5), [RESPONSES.mean() - 1.5, -3], rtol=1e-4)


@pytest.mark.slow
def test_vmap_over_learning_rate_equals_separate_fits(dtype):
    def fit_history(learning_rate):
        method = jaxem.Gradient(optax.adam(learning_rate))
        options = {"method": method, "tol": 0, "max_iter": 5}
        return jaxem.fit(POISSON_MIXTURE, death_notices(), init=death_start(), **options).history

    histories = jax.vmap(fit_history)(jnp.array([0.01, 0.1]))
    assert_allclose(histories[1], fit_history(0.1), rtol=1e-6)
    assert abs(histories[0, 1] - histories[1, 1]) > 0.1


def test_debug_nans_allows_a_fit(dtype):
    with jax.debug_nans(True):
        assert jaxem.fit(POISSON_MIXTURE, death_notices(), init=death_start()).converged


@pytest.mark.slow
def test_selection_and_monte_carlo_take_rbg_keys(dtype):
    def compute_log_joint(mean, x, z):
        return stats.norm.logpdf(x, z).sum() + stats.norm.logpdf(z, mean).sum()

    model = jaxem.ContinuousLatent(compute_log_joint, 1, integrator=jaxem.MonteCarlo())
    candidates = [POISSON_MIXTURE.replace(n_components=1), POISSON_MIXTURE]
    with jax.default_prng_impl("rbg"):
        selection = jaxem.select(candidates, death_notices(), key=jax.random.PRNGKey(0))
        estimate = jaxem.log_likelihood(model, 0.0, RESPONSES)
    assert selection.model.n_components == 2
    assert estimate == approx(stats.norm.logpdf(RESPONSES, 0, 2**0.5).sum(), abs=0.5)
