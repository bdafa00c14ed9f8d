"""A model-independent check of each capability, and the unsupported combinations."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxem
from jaxem.core.params import get_named_leaves
from support import approx, assert_trees_close, key, stack
from support.model_cases import N
from support.steps import LocalCoordinates, compute_slopes, log_prior

ONES = np.ones(N)
NEEDS_ALL_ROWS = "draws to keep for each row", "needs all the rows at once"
STOCHASTIC_E_STEP = "a stochastic E-step", "stochastic"
MONTE_CARLO_MODEL = "ContinuousLatent, MonteCarlo"
# Maps (model, capability) to the reason that it is unsupported and a pattern of the error message.
UNSUPPORTED = (
    {(MONTE_CARLO_MODEL, "streaming"): NEEDS_ALL_ROWS}
    | {
        (MONTE_CARLO_MODEL, name): STOCHASTIC_E_STEP
        for name in ("acceleration", "standard errors", "gradients")
    }
    | {("VariationalMixture", "standard errors"): ("a posterior of its own", "already a posterior")}
)


def is_stochastic(case):
    return case.model.figure == "estimate"


def fit(case, weights=ONES, units=np.s_[:], **options):
    """Fit from `case.start`. Every call passes weights, so that all calls share a compilation."""
    method = None if is_stochastic(case) else jaxem.EM()
    defaults = {"init": case.start, "method": method, "fixed": case.masks}
    return jaxem.fit(case.model, case.build_data(weights, units), **defaults | options)


fit_baseline = cache(fit)


def assert_same_params(case, actual, expected):
    assert_trees_close(actual.params, expected.params, 0.1 if is_stochastic(case) else 1e-5)


def assert_stationary(case, params, fixed):
    """Assert that central differences of the objective vanish in every free direction."""
    model = case.model.replace(integrator=jaxem.Quadrature()) if is_stochastic(case) else case.model
    data = case.build_data()
    slopes = compute_slopes(lambda p: jaxem.log_likelihood(model, p, data), model, params, fixed)
    assert np.abs(slopes).max() < (2 if is_stochastic(case) else 1e-3)


@cache
def fit_with_missing_values_prior_and_fixed_parameter(case):
    """Return the modified case and its fit. One compilation serves three capabilities."""
    modified = replace(case.with_missing_values, model=case.with_prior)
    return modified, fit(modified, fixed=case.masks | {case.fixed_name: True})


def missing_values(case):
    modified, result = fit_with_missing_values_prior_and_fixed_parameter(case)
    assert np.isnan(modified.x).any() and result.converged
    assert_stationary(modified, result.params, case.masks | {case.fixed_name: True})


def weights(case):
    counts, repeated = ONES.copy(), np.arange(N)
    counts[:12], counts[12:24], repeated[12:24] = 2, 0, repeated[:12]
    assert_same_params(case, fit(case, counts), fit(case, units=repeated))


def priors(case):
    modified, result = fit_with_missing_values_prior_and_fixed_parameter(case)
    assert abs(result.objective - result.log_likelihood) > 0.1
    expected = log_prior(modified.model, result.params)
    assert result.objective - result.log_likelihood == approx(expected, 1e-6)


def fixed_parameters(case):
    modified, result = fit_with_missing_values_prior_and_fixed_parameter(case)
    actual, expected = map(get_named_leaves, (result.params, modified.start))
    np.testing.assert_array_equal(actual[case.fixed_name], expected[case.fixed_name])


def fit_three_restarts(case, **options):
    """Fit by the default method. Starts from a key and from `init` share the compiled loop."""
    return fit(case, n_restarts=3, **{"method": None} | options)


def restarts(case):
    result = fit_three_restarts(case, init=case.start if case.masks else None, key=key())
    assert result.restarts.converged.shape == (3,) and result.converged
    assert result.objective == approx(
        fit_baseline(case).objective, abs=0.5 if is_stochastic(case) else 1e-6
    )


def acceleration(case):
    result = fit_three_restarts(case, init=stack([case.start] * 3), method=jaxem.Anderson())
    assert_same_params(case, result, fit_baseline(case))
    assert result.n_evaluations <= fit_baseline(case).n_evaluations + 2


def verify(case):
    data = case.build_data(ONES)
    assert jaxem.verify(case.model, fit_baseline(case).params, data, fixed=case.masks).ok
    coordinates = LocalCoordinates(case.model, fit_baseline(case).params, case.masks)
    perturbed_report = jaxem.verify(
        case.model, coordinates.at(np.full(coordinates.size, 0.7)), data, fixed=case.masks
    )
    assert perturbed_report.steps_ok and not perturbed_report.ok


def standard_errors(case):
    """Check standard errors against the delta method with a finite-difference Hessian."""
    params, data = fit_baseline(case).params, case.build_data()
    actual = jaxem.standard_errors(case.model, params, data, fixed=case.masks)
    steps = 1e-3 * np.eye((coordinates := LocalCoordinates(case.model, params, case.masks)).size)

    def both_ways(step):
        return sum(jaxem.log_likelihood(case.model, coordinates.at(s), data) for s in (step, -step))

    def flat(step):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(coordinates.at(step))])

    hessian, centre = np.zeros_like(steps), both_ways(0 * steps[0])
    along_axes = [both_ways(step) - centre for step in steps]
    for i, j in zip(*np.tril_indices(len(steps)), strict=True):
        along_sum = both_ways(steps[i] + steps[j]) - centre
        hessian[i, j] = hessian[j, i] = (along_sum - along_axes[i] - along_axes[j]) / 2
    jacobian = np.array([flat(step) - flat(-step) for step in steps]) / 2
    expected = np.sqrt(np.sum(jacobian * np.linalg.solve(-hessian, jacobian), axis=0))
    assert np.asarray(ravel_pytree(actual)[0]) == approx(expected, 1e-3)


def gradients(case):
    """Check a fitted parameter's gradient in the weights against finite differences of refits."""

    def entry(weights):
        return get_named_leaves(fit(case, weights).params)[case.fixed_name].ravel()[0]

    direction = 0.003 * np.cos(np.arange(N))
    actual = jax.grad(entry)(ONES) @ direction
    assert actual == approx((entry(ONES + direction) - entry(ONES - direction)) / 2, 5e-3)


def streaming(case):
    options = {} if is_stochastic(case) else {"method": jaxem.EM()}
    stream = jaxem.Stream(case.x, 16)
    if case.fields or case.is_grouped:
        batches = [case.build_data(units=units) for units in np.split(np.arange(N), 3)]
        stream = jaxem.Stream(lambda: iter(batches))
    result = jaxem.fit(case.model, stream, init=case.start, fixed=case.masks, **options)
    assert_same_params(case, result, fit_baseline(case))


def sharding(case):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
    assert_same_params(case, fit(case, mesh=mesh), fit_baseline(case))


CHECKS = {
    check.__name__.replace("_", " "): check
    for check in (
        *(missing_values, weights, priors, fixed_parameters, restarts, acceleration),
        *(verify, standard_errors, gradients, streaming, sharding),
    )
}
