"""Properties of every family. `everything` enables missing values, weights and priors together."""

import itertools
from functools import cache

import jax
import numpy as np
import pytest
from scipy import special, stats
from support import approx, assert_trees_close, key
from support.family_cases import CASES, TRIALS, N, components, maximize
from support.steps import log_prior

import jaxem
from jaxem.core.params import get_named_leaves
from jaxem.data.container import as_data
from jaxem.testing import check_model

every_family = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
# Other modules test these two families in more detail.
SEPARATELY_TESTED_FAMILIES = "gaussian", "poisson"
other_families = pytest.mark.parametrize(
    "name", [name for name in CASES if name not in SEPARATELY_TESTED_FAMILIES]
)


@cache
def compute_scipy_maximum(name, everything):
    case = CASES[name]
    fields = case.fields(everything, everything)
    return maximize(
        lambda params: case.objective(params, fields, everything),
        case.params,
        ("simplex", *case.kinds),
    )


def assert_at_scipy_maximum(name, everything, tolerance, **options):
    case = CASES[name]
    fields, model = case.fields(everything, everything), case.model(everything)
    result = jaxem.fit(model, jaxem.Data(**fields), **options)
    assert result.converged
    assert result.objective == approx(compute_scipy_maximum(name, everything), abs=tolerance)
    expected_log_likelihood = case.objective(jax.device_get(result.params), fields, False)
    assert result.log_likelihood == approx(expected_log_likelihood, abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_map_steps_with_missing_values_and_weights_reach_scipy_maximum(name):
    case = CASES[name]
    fields, model = case.fields(True, True), case.model(True)
    data = jaxem.Data(**fields)

    def compute_objective(params):
        return case.objective(jax.device_get(params), fields, True)

    def run_steps(params):
        for _ in range(25):
            params = jaxem.m_step(model, params, jaxem.e_step(model, params, data)[0])
        return params

    starts = (jaxem.init(model, data, key(seed)) for seed in range(4))
    params, old_objective = max(map(run_steps, starts), key=compute_objective), -np.inf
    while (objective := compute_objective(params)) > old_objective + 1e-8:
        params, old_objective = run_steps(params), objective
    assert objective == approx(compute_scipy_maximum(name, True), abs=1e-5)
    log_likelihood = jaxem.e_step(model, params, data)[1]
    assert log_likelihood == approx(case.objective(jax.device_get(params), fields, False), abs=1e-5)
    assert log_likelihood + log_prior(model, params) == approx(objective, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t", "categorical", "censored regression", "custom", "product"])
def test_map_fit_with_missing_values_and_weights_reaches_scipy_maximum(name):
    """A fit adds to the steps a change of coordinates, structural zeros or Newton steps."""
    assert_at_scipy_maximum(name, True, 1e-5, init=CASES[name].params)


@pytest.mark.slow
@other_families
@pytest.mark.parametrize("dtype", [np.float32])
def test_float32_search_reaches_scipy_maximum(name, dtype):
    assert_at_scipy_maximum(name, False, 3e-3, key=key())


# Which of missing values, weights and a prior each family is checked with. The other tests of this
# module have all three or none; between them the families have every other combination.
COMBINATIONS = itertools.cycle(list(itertools.product([0, 1], repeat=3))[1:-1])
OPTIONS = dict(zip(CASES, COMBINATIONS, strict=False))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), OPTIONS.items(), ids=str)
def test_family_steps_pass_verify(name, options):
    has_missing, has_weights, has_prior = options
    case = CASES[name]
    data = jaxem.Data(**case.fields(has_missing, has_weights))
    report = jaxem.verify(case.model(has_prior), case.params, data)
    assert report.steps_ok, report


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t", "categorical", "censored regression", "product"])
def test_each_form_of_statistics_passes_check_model(name):
    """`check_model` adds checks of `jit`, `vmap` and additivity to those of `verify`."""
    has_missing, has_weights, has_prior = OPTIONS[name]
    data = jaxem.Data(**CASES[name].fields(has_missing, has_weights))
    check_model(CASES[name].model(has_prior), data, n_starts=1)


@pytest.mark.slow
@other_families
def test_conditional_m_step_maximises_over_other_leaves(name):
    case = CASES[name]
    model, data = case.model(True), jaxem.Data(**case.fields(True, True))
    stats = jaxem.e_step(model, case.params, data)[0]
    old_leaves = get_named_leaves(case.params)
    for fixed in list(old_leaves)[1:]:
        params = jaxem.m_step(model, case.params, stats, fixed=fixed)
        np.testing.assert_array_equal(get_named_leaves(params)[fixed], old_leaves[fixed])
        gradients = get_named_leaves(jaxem.q_gradient(model, params, case.params, data))
        for leaf_name, gradient in gradients.items():
            assert (np.abs(gradient).max() > 1e-7) == (leaf_name == fixed), leaf_name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["binomial", "censored regression"])
def test_integer_weights_equal_repeated_rows(name):
    case = CASES[name]
    fields, model = case.fields(True, True), case.model(False)
    counts = fields.pop("weights")
    weighted = jaxem.Data(**fields, weights=counts)
    repeated = jaxem.Data(**{name: np.repeat(a, counts, axis=0) for name, a in fields.items()})
    params = case.params
    for function in (jaxem.em_step, jaxem.bic):
        actual, expected = (function(model, params, data) for data in (weighted, repeated))
        assert np.isfinite(jax.tree.leaves(expected)[0]).all()
        assert_trees_close(actual, expected, 1e-7)


@pytest.mark.slow
def test_standard_errors_count_weights_as_frequencies():
    case = CASES["categorical"]
    fields, model = case.fields(True, True), case.model(False)
    data, doubled = (jaxem.Data(**fields | {"weights": k * fields["weights"]}) for k in (1, 2))
    params = jaxem.fit(model, data, init=case.params, method=jaxem.EM()).params
    errors = jaxem.standard_errors(model, params, data)
    assert np.isfinite(jax.tree.leaves(errors)[0]).all()
    expected = jax.tree.map(lambda leaf: leaf / 2**0.5, errors)
    assert_trees_close(jaxem.standard_errors(model, params, doubled), expected, 1e-7)


@pytest.mark.slow
@every_family
def test_imputed_moments_match_draws_of_missing_values(case):
    fields, model = case.fields(gaps=True), case.model(False)
    x, data = fields["x"], as_data(jaxem.Data(**fields))
    posterior = special.softmax(case.log_joint(case.params, x), axis=1)
    np.testing.assert_allclose(jaxem.posterior(model, case.params, data), posterior, atol=1e-9)

    means, variances = jaxem.impute(model, case.params, data, return_variance=True)
    params, missing = jax.device_put(case.params), np.isnan(x)
    np.testing.assert_array_equal(means[~missing], x[~missing])
    draw = jax.jit(jax.vmap(lambda key: model.draw_missing(params, data, key)))
    draws = np.asarray(draw(jax.random.split(key(), 2000)))[:, missing]
    means, variances = means[missing], variances[missing]
    if isinstance(case.family, jaxem.families.Categorical):
        np.testing.assert_allclose(np.mean(draws != means, axis=0), variances, atol=0.05)
        return
    assert np.all(np.abs(draws.mean(axis=0) - means) <= 4.5 * np.sqrt(variances / 2000) + 1e-9)
    ratios = draws.var(axis=0)[variances > 1e-9] / variances[variances > 1e-9]
    assert np.median(ratios) == approx(1, abs=0.05)


@pytest.mark.slow
@every_family
def test_sample_distribution_matches_numpy(case):
    conditioning_data = {
        name: values for name, values in case.extras.items() if name != "censoring"
    }
    conditioning_data = {"trials": TRIALS} if case is CASES["multinomial"] else conditioning_data
    model, rng = case.model(False), np.random.default_rng(0)
    samples = [
        jaxem.sample(model, case.params, key(seed), N, **conditioning_data) for seed in range(20)
    ]
    x, labels = (np.concatenate(arrays) for arrays in zip(*samples, strict=True))
    assert labels.mean() == approx(0.6, abs=0.04)
    for k, leaves in enumerate(components(case.truth)):
        reference_draws = np.concatenate(
            [case.draw(rng, conditioning_data, *leaves) for _ in range(20)]
        ).astype(float)
        assert stats.ks_2samp(x[labels == k], reference_draws, method="asymp").pvalue.min() > 1e-4
