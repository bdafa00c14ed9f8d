"""The pure functions of a mixture against SciPy."""

import jax
import numpy as np
import pytest
import support
from scipy import special, stats
from support import (
    IRIS,
    STRUCTURES,
    approx,
    assert_trees_close,
    get_covariance_matrices,
    key,
    make_mixture_params,
    mixture,
)

import jaxem
from jaxem.families import GaussianParams

WEIGHTS = np.random.default_rng(0).integers(4, size=150).astype(float)
DATA = lambda: jaxem.Data(IRIS, weights=WEIGHTS)  # noqa: E731


def draw_params(covariance="full", seed=0):
    """Return random parameters of three components that overlap the rows of `IRIS`."""
    rng = np.random.default_rng(seed)
    matrices = np.stack([np.cov(rng.choice(IRIS, 20).T) for _ in range(3)])
    variances = np.diagonal(matrices, axis1=1, axis2=2)
    covariances = {
        "full": matrices,
        "tied": matrices[[0, 0, 0]],
        "diagonal": variances,
        "spherical": variances.mean(axis=1),
    }[covariance]
    components = GaussianParams(rng.choice(IRIS, 3), covariances)
    return jaxem.MixtureParams(rng.dirichlet(np.full(3, 20)), components)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_float32_fast_kernel_passes_verify(dtype):
    for seed in range(2):
        report = jaxem.verify(mixture(3), draw_params(seed=seed), np.tile(IRIS, (40, 1)))
        assert report.steps_ok, report


@pytest.mark.parametrize("covariance", STRUCTURES)
def test_elbo_decomposition_matches_scipy_for_random_q(covariance):
    model, rng = mixture(3, covariance), np.random.default_rng(0)
    for seed in range(4):
        params = draw_params(covariance, seed)
        q = rng.dirichlet(np.ones(3), 150) if seed else np.eye(3)[rng.integers(3, size=150)]
        joint = support.log_joint(params, IRIS)
        parts = jaxem.elbo_decomposition(model, params, DATA(), q)
        elbo = WEIGHTS @ ((q * joint).sum(axis=1) + stats.entropy(q, axis=1))
        kl = WEIGHTS @ (special.xlogy(q, q) - q * special.log_softmax(joint, axis=1)).sum(axis=1)
        assert_trees_close(parts, [WEIGHTS @ special.logsumexp(joint, axis=1), elbo, kl], 1e-11)
        assert parts.elbo + parts.kl == approx(float(parts.log_likelihood), rel=1e-11)
        posterior = jaxem.posterior(model, params, DATA())
        np.testing.assert_allclose(posterior, special.softmax(joint, axis=1), atol=1e-12)
        assert abs(jaxem.elbo_decomposition(model, params, DATA(), posterior).kl) < 1e-11


@pytest.mark.parametrize("covariance", STRUCTURES)
def test_q_function_matches_scipy_and_is_stationary_at_m_step(covariance):
    model = mixture(3, covariance)
    old, other = (draw_params(covariance, seed) for seed in range(2))
    q = special.softmax(support.log_joint(old, IRIS), axis=1)
    expected = WEIGHTS @ (q * support.log_joint(other, IRIS)).sum(axis=1)
    assert jaxem.q_function(model, other, old, DATA()) == approx(expected, rel=1e-11)

    def largest(params):
        gradient = jaxem.q_gradient(model, params, old, DATA())
        return max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradient))

    assert largest(jaxem.em_step(model, old, DATA())) < 1e-12
    assert largest(other) > 1e-2


@pytest.mark.parametrize("covariance", ["full", "tied"])
@pytest.mark.parametrize("fixed", ["weights", "components.means", "components.covariances"])
def test_conditional_m_step_maximizes_over_free_leaves(covariance, fixed):
    model = mixture(3, covariance)
    old = draw_params(covariance)
    new = jaxem.em_step(model, old, DATA(), fixed=fixed)
    fixed_index = {"weights": 0, "components.means": 1, "components.covariances": 2}[fixed]
    for index, (a, b) in enumerate(zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)):
        assert np.array_equal(a, b) == (index == fixed_index)
    gradient = jax.tree.leaves(jaxem.q_gradient(model, new, old, DATA()))
    assert [np.abs(g).max() > 1e-10 for g in gradient] == [
        index == fixed_index for index in range(3)
    ]
    sizes = [2, 12, 30 if covariance == "full" else 10]
    assert jaxem.n_parameters(model, old, fixed=fixed) == sum(sizes) - sizes[fixed_index]


def test_icl_adds_twice_the_entropy():
    model = mixture(3)
    params = draw_params()
    entropy = WEIGHTS @ stats.entropy(special.softmax(support.log_joint(params, IRIS), 1), axis=1)
    difference = jaxem.icl(model, params, DATA()) - jaxem.bic(model, params, DATA())
    assert difference == approx(2 * entropy)


def test_half_steps_alternately_zero_kl_and_increase_elbo():
    model = mixture(3)
    start = draw_params()
    path = jaxem.half_steps(model, start, DATA(), 4)
    history = jaxem.fit(model, DATA(), init=start, method=jaxem.EM(), tol=0, max_iter=4).history
    np.testing.assert_allclose(path.log_likelihood, np.repeat(history, 2)[1:-1])
    np.testing.assert_allclose(path.kl[::2], 0, atol=1e-10)
    assert (path.kl[1::2] > 0).all()
    assert (np.diff(path.elbo) > 0).all()


@pytest.mark.parametrize("covariance", STRUCTURES)
def test_samples_have_the_moments_of_their_components(covariance):
    model = mixture(3, covariance)
    params = draw_params(covariance)
    x, labels = map(np.asarray, jaxem.sample(model, params, key(), 200_000))
    np.testing.assert_allclose(np.bincount(labels) / len(x), params.weights, atol=0.005)
    for k, matrix in enumerate(get_covariance_matrices(params)):
        whitened = np.linalg.solve(
            np.linalg.cholesky(matrix), (x[labels == k] - np.asarray(params.components.means[k])).T
        )
        np.testing.assert_allclose(whitened.mean(axis=1), 0, atol=0.03)
        np.testing.assert_allclose(np.cov(whitened), np.eye(4), atol=0.04)


def test_results_for_each_row_keep_their_order_across_chunks():
    x, params = support.make_two_groups(n=9001)[0], make_mixture_params([[0, 0], [1, 1], [6, 6]])
    joint = support.log_joint(params, x)
    np.testing.assert_allclose(jaxem.posterior(mixture(3), params, x), special.softmax(joint, 1))
    np.testing.assert_array_equal(jaxem.predict(mixture(3), params, x), joint.argmax(axis=1))
    np.testing.assert_allclose(
        jaxem.score_samples(mixture(3), params, x), special.logsumexp(joint, 1)
    )


@pytest.mark.slow
def test_gradients_through_an_em_step_match_finite_differences():
    x, params = support.make_two_groups(n=9001)[0], make_mixture_params([[0, 0], [1, 1], [6, 6]])
    rng = np.random.default_rng(0)
    weights = rng.integers(3, size=len(x)).astype(float)
    dx, dw = rng.standard_normal(x.shape), rng.random(len(x))

    @jax.jit
    @jax.value_and_grad
    def loss(t):
        data = jaxem.Data(x + t * dx, weights=weights + t * dw)
        start = params.replace(components=jax.tree.map(lambda a: a * (1 + t), params.components))
        return jaxem.em_step(mixture(3), start, data).components.covariances.sum()

    assert loss(0.0)[1] == approx(float(loss(1e-6)[0] - loss(-1e-6)[0]) / 2e-6, rel=1e-6)


@pytest.mark.slow
def test_float32_data_stay_float32_when_float64_is_on():
    x, params = np.tile(IRIS, (20, 1)).astype(np.float32), make_mixture_params(IRIS[::50])

    def compute_outputs():
        result = jaxem.fit(mixture(3), x, key=key(), init=params, fixed="weights", n_restarts=2)
        return result, jaxem.e_step(mixture(3), params, x), jaxem.verify(mixture(3), params, x)

    outputs = jax.eval_shape(compute_outputs)
    assert {a.dtype.name for a in jax.tree.leaves(outputs) if a.dtype.kind == "f"} == {"float32"}
