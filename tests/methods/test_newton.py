"""`Newton`, with the exact information and with that estimated from a subsample's scores."""

import numpy as np
import pytest
import support
from scipy import linalg, optimize, special, stats
from support import approx, make_mixture_params, mixture

import jaxem
from jaxem.methods.observed_information import update_correction
from jaxem.numerics.newton import diagonalize_pair


def compute_negative_log_likelihood(vector, x):
    """Return it for two Gaussians with a logit weight, two means and two log deviations."""
    log_weights = special.log_softmax([vector[0], 0])[:, None]
    log_densities = stats.norm.logpdf(x[None], vector[1:3, None], np.exp(vector[3:, None]))
    return -np.logaddexp(*(log_weights + log_densities)).sum()


@pytest.mark.optimized
def test_default_reaches_flat_maximum_of_large_data_in_few_passes(dtype):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal(65536) + 1.3 * (rng.random(65536) < 0.3)).astype(dtype)
    result = jaxem.fit(mixture(2), x, init=make_mixture_params(np.array([[-1.0], [2.0]])))
    history = np.asarray(result.history)[: result.n_iter + 1]
    assert result.converged
    assert result.n_evaluations <= 40
    assert np.diff(history).min() >= -8 * np.finfo(dtype).eps * abs(history[-1])

    weights, components = result.params.weights, result.params.components
    vector = np.r_[
        special.logit(weights[0]),
        components.means[:, 0],
        np.log(components.covariances.ravel()) / 2,
    ].astype(float)
    reference = optimize.minimize(
        compute_negative_log_likelihood, [0.85, 0, 1.3, 0, 0], x.astype(float)
    )
    assert compute_negative_log_likelihood(vector, x.astype(float)) < reference.fun + 1e-3


@pytest.mark.slow
def test_newton_fits_hmm_with_fixed_emissions_like_em():
    rng = np.random.default_rng(0)
    x = (np.cumsum(rng.random(200) < 0.1) % 2 + rng.standard_normal(200))[:, None]
    model = jaxem.HMM(jaxem.families.Poisson(), 2)
    counts = rng.poisson(np.exp(1 + 0.4 * x))
    init = jaxem.HMMParams(
        np.full(2, 0.5),
        np.array([[0.8, 0.2], [0.2, 0.8]]),
        jaxem.families.PoissonParams(np.array([[2.0], [5.0]])),
    )
    newton, em = (
        jaxem.fit(model, counts, init=init, fixed="emissions", method=method)
        for method in (jaxem.Newton(), jaxem.EM())
    )
    assert newton.converged
    assert newton.objective == approx(float(em.objective), abs=1e-8)
    assert newton.n_evaluations < em.n_evaluations
    support.assert_trees_close(newton.params.emissions, init.emissions, 0)


def test_newton_rejects_more_parameters_than_its_limit():
    x = np.random.default_rng(0).standard_normal((8, 1300))
    with pytest.raises(ValueError, match=r"5201 parameters, and Newton\(\) is limited to 5000"):
        jaxem.fit(mixture(2, "diagonal"), x, key=support.key(), n_restarts=1, method=jaxem.Newton())


def test_pair_is_diagonalized_in_any_units_without_the_null_direction():
    rng = np.random.default_rng(0)
    root, units = rng.standard_normal((4, 4)), 10.0 ** np.arange(-6, 6, 3)
    metric = root @ root.T * np.outer(units, units)
    matrix = root @ np.diag([-0.1, 1e-6, 0.3, 1]) @ root.T * np.outer(units, units)
    # The fifth coordinate repeats the first.
    basis = np.vstack([np.eye(4), [1, 0, 0, 0]])
    matrix, metric = basis @ matrix @ basis.T, basis @ metric @ basis.T
    ratios, directions = map(np.asarray, diagonalize_pair(matrix, metric))
    np.testing.assert_allclose(ratios[:4], [-0.1, 1e-6, 0.3, 1], atol=1e-9)
    expected = linalg.block_diag(np.eye(4), 0)
    np.testing.assert_allclose(directions.T @ metric @ directions, expected, atol=1e-9)


def test_correction_is_symmetric_and_satisfies_the_secant_equation():
    root, (step, target) = np.split(np.random.default_rng(0).standard_normal((7, 5)), [5])
    updated = np.asarray(update_correction(root + root.T, step, target, root @ root.T @ step))
    np.testing.assert_allclose(updated @ step, target, atol=1e-12)
    np.testing.assert_allclose(updated, updated.T, atol=1e-12)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [np.float32])
def test_newton_converges_with_a_variance_at_its_floor(dtype):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(16384) + 1.5 * (rng.random(16384) < 0.3)
    x = np.column_stack([x, np.ones_like(x)])
    init = make_mixture_params(np.array([[-1.0, 1], [2, 1]]))
    result = jaxem.fit(mixture(2), x, init=init, method=jaxem.Newton(), max_iter=40)
    assert result.converged
    reference = optimize.minimize(compute_negative_log_likelihood, [0.85, 0, 1.5, 0, 0], x[:, 0])
    np.testing.assert_allclose(result.params.components.means[:, 0], reference.x[1:3], atol=0.01)
