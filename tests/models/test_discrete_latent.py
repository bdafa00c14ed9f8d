"""Models given by their joint density alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from jax.scipy import stats
from support import (
    DEATH_MAXIMUM,
    DEATH_STARTS,
    approx,
    assert_trees_close,
    count_e_steps_to_reach,
    death_notices,
    key,
)

import jaxem


def compute_poisson_log_joint(params, x, z):
    return jnp.log(params["mixing"][z]) + stats.poisson.logpmf(x, params["rates"][z])


def draw(data, key):
    return {
        "mixing": jnp.full(2, 0.5),
        "rates": jax.random.uniform(key, (2,), minval=0.5, maxval=4),
    }


MODEL = jaxem.DiscreteLatent(
    compute_poisson_log_joint, 2, {"mixing": "simplex", "rates": "positive"}, start=draw
)


def start(index=0):
    weight, *rates = DEATH_STARTS[index]
    return {"mixing": np.array([weight, 1 - weight]), "rates": np.array(rates)}


def test_death_notices_fit_matches_reference(dtype):
    results = [jaxem.fit(MODEL, death_notices(), init=start(index)) for index in range(3)]
    for result in results:
        assert result.converged
        assert result.objective == approx(DEATH_MAXIMUM, abs=2e-3 if dtype == np.float32 else 1e-8)
    if dtype == np.float64:
        assert max(count_e_steps_to_reach(result, DEATH_MAXIMUM - 1e-6) for result in results) <= 36
        at_maximum = MODEL, results[0].params, death_notices()
        assert_trees_close(results[0].params, list(map(np.array, support.DEATH_FIT)), 1e-5)
        assert_trees_close(
            jaxem.standard_errors(*at_maximum), list(map(np.array, support.DEATH_ERRORS)), 1e-5
        )
        assert jaxem.convergence_rate(*at_maximum) == approx(support.DEATH_RATE, abs=1e-6)


def test_numerical_step_and_its_derivative_equal_the_closed_form():
    def step(model, params, days):
        fixed = "mixing" if model is MODEL else "weights"
        return jax.tree.leaves(
            jaxem.em_step(model, params, jaxem.Data(support.DEATHS[0], weights=days), fixed=fixed)
        )

    pairs = (MODEL, start()), (support.POISSON_MIXTURE, support.death_start())
    days = support.DEATHS[1]
    assert_trees_close(
        *(jax.jvp(lambda w, p=p: step(*p, w), (days,), (days**0.5,)) for p in pairs), 1e-7
    )


def compute_gaussian_log_joint(params, x, z):
    weight = jnp.where(z == 0, params["share"], 1 - params["share"])
    return jnp.log(weight) + stats.multivariate_normal.logpdf(
        x, params["means"][z], params["spreads"][z]
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_covariance_constraints_handle_badly_scaled_columns(dtype):
    units = np.array([1e-3, 1e3])
    model = jaxem.DiscreteLatent(
        compute_gaussian_log_joint, 2, {"share": "probability", "spreads": "covariance"}
    )
    init = {
        "share": 0.5,
        "means": units * [[2, 60], [4, 70]],
        "spreads": np.stack([np.diag(units**2 * [1, 50])] * 2),
    }
    result = jaxem.fit(model, units * support.FAITHFUL, init=init)
    assert result.converged
    assert result.objective == approx(support.MCLUST["faithful_k2"]["full"]["loglik"], abs=2e-3)
    assert jaxem.n_parameters(model, init) == 11


@pytest.mark.slow
def test_abo_allele_frequencies_match_reference():
    """Blood groups of 521 patients (Clarke et al. 1959); the expected values are from R."""
    group = jnp.array([[0, 2, 0], [2, 1, 1], [0, 1, 3]])  # A, B, AB or O, by pair of alleles.

    def log_joint(p, x, z):
        return jnp.where(group[z // 3, z % 3] == x[0], jnp.log(p[z // 3] * p[z % 3]), -jnp.inf)

    model = jaxem.DiscreteLatent(log_joint, 9, "simplex")
    data = jaxem.Data(np.arange(4), weights=[186, 38, 13, 284])
    result = jaxem.fit(model, data, init=np.full(3, 1 / 3), method=jaxem.EM())
    np.testing.assert_allclose(
        result.params, [0.2135909390895, 0.050145328869449, 0.73626373204105], 1e-6
    )
    first_iterate = np.array([0.25047984644914, 0.061100447856686, 0.68841970569418])
    np.testing.assert_allclose(jaxem.em_step(model, np.full(3, 1 / 3), data), first_iterate, 1e-8)
    errors = jaxem.standard_errors(model, result.params, data)
    np.testing.assert_allclose(
        errors, [0.01351735342744, 0.0068449888081545, 0.014459757276303], 1e-5
    )
    assert jaxem.convergence_rate(model, result.params, data) == approx(0.11972232, abs=1e-6)


def test_invalid_constraints_or_missing_start_raise():
    with pytest.raises(ValueError, match="mixing must be positive, with a sum of 1"):
        jaxem.log_likelihood(MODEL, start() | {"mixing": np.array([0.9, 0.9])}, death_notices())
    with pytest.raises(ValueError, match=r"constraints names \['rate'\]"):
        jaxem.log_likelihood(
            MODEL.replace(constraints={"rate": "positive"}), start(), death_notices()
        )
    with pytest.raises(ValueError, match="give it `start`"):
        jaxem.fit(MODEL.replace(start=None), death_notices(), key=key())


def test_too_many_states_for_the_parameters_is_an_error():
    with pytest.raises(ValueError, match="indexes past the end of an array at z = 2"):
        jaxem.fit(MODEL.replace(n_states=3), death_notices(), init=start())


def test_missing_values_unhandled_by_density_raise():
    days = np.r_[support.DEATHS[0, :-1], np.nan]
    with pytest.raises(ValueError, match="missing values, first in column 0"):
        jaxem.fit(MODEL, jaxem.Data(days, weights=support.DEATHS[1]), init=start())


def compute_univariate_normal_log_joint(params, x, z):
    return jnp.log(params["mixing"][z]) + stats.norm.logpdf(x[0], params["m"][z], params["s"][z])


@pytest.mark.slow
def test_collapsed_fit_is_not_converged(dtype):
    model = jaxem.DiscreteLatent(
        compute_univariate_normal_log_joint, 2, {"mixing": "simplex", "s": "positive"}
    )
    narrow_start = {
        "mixing": np.array([0.2, 0.8]),
        "m": np.array([0.2, 1.4]),
        "s": np.array([0.02, 0.7]),
    }
    with pytest.warns(jaxem.FitWarning, match="no upper bound"):
        assert not jaxem.fit(model, support.IRIS[:, 3], init=narrow_start).converged


def compute_zero_inflated_log_joint(params, x, z):
    zero = jnp.log(params["extra"]) + jnp.where(x[0] == 0, 0, -jnp.inf)
    count = jnp.log1p(-params["extra"]) + stats.poisson.logpmf(x[0], params["rate"])
    return jnp.where(z == 0, zero, count)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_zero_probability_is_classified_as_boundary(dtype):
    model = jaxem.DiscreteLatent(
        compute_zero_inflated_log_joint, 2, {"extra": "probability", "rate": "positive"}
    )
    data = jaxem.Data(np.arange(6), weights=[20, 60, 60, 35, 15, 5])
    params = jaxem.fit(model, data, init={"extra": 0.3, "rate": 2.0}).params
    assert jaxem.classify_stationary_point(model, params, data).kind == "boundary"
    errors = jaxem.standard_errors(model, params, data)
    assert np.isnan(errors["extra"])
    assert errors["rate"] == approx((float(params["rate"]) / 195) ** 0.5, 1e-3)
