"""A traced fit does not converge on data that an eager one refuses or fits in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import key, mixture

import jaxem
from jaxem import Status, families
from jaxem.core.calls import validate_data
from jaxem.core.data_checks import is_refused

EPOCH = 1.7e9
ROW_COUNT = 160
LABELS = np.arange(ROW_COUNT)[:, None] // 10 % 2
NOISE = np.random.default_rng(0).standard_normal((ROW_COUNT, 2))
ORDINARY = 6.0 * LABELS + NOISE
START_TIMES = EPOCH + 1e7 * NOISE[:, :1]


def replace_row(x, value):
    x = x.copy()
    x[7] = value
    return x


@jax.jit
def fit_mixture(x):
    return jaxem.fit(mixture(2), x, key=key(), n_restarts=2, method=jaxem.EM()).status


@jax.jit
def fit_normal(x):
    model = jaxem.MultivariateNormal()
    return jaxem.fit(model, x, key=key(), n_restarts=1, method=jaxem.EM()).status


UNRESOLVED = {
    "one burst": ORDINARY * [30, 1] + [EPOCH, 0],
    "bursts": NOISE * [5, 1] + LABELS * [86400, 0] + [EPOCH, 0],
    "coordinates": np.where(LABELS, [40.7, -74.0], [35.7, 139.7]) + 1e-5 * NOISE,
    "intervals": START_TIMES + (600 * LABELS + 30 * NOISE) * [0, 1],
    "huge": 1e16 * ORDINARY,
    "tiny": 1e-17 * ORDINARY,
    "unobserved column": ORDINARY * [1, np.nan],
    "one distinct row": np.ones_like(NOISE),
}
RESOLVED = {
    "plain": ORDINARY,
    "offset": ORDINARY + 1e4,
    "rounded": ORDINARY.round(1) + 1000,
    "constant": ORDINARY * [1, 0] + [0, 7],
    "collinear": ORDINARY[:, :1] * [1, 3],
    "large and rounded": 1e7 * (ORDINARY + 3).round(),
    "zeros": np.where(LABELS, 6 + NOISE, 0),
    "small integers": np.where(LABELS, 20 + NOISE, 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.parametrize("name", UNRESOLVED)
def test_unresolved_or_refused_data_do_not_converge(name, dtype):
    assert fit_mixture(UNRESOLVED[name]) > Status.MAX_ITER


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.parametrize("name", RESOLVED)
def test_resolved_data_converge(name, dtype):
    assert fit_mixture(RESOLVED[name]) == Status.CONVERGED


@pytest.mark.slow
@pytest.mark.parametrize("sentinel", [9999, 1e5, 1e7])
def test_sentinel_row_converges_only_in_float64(sentinel, dtype):
    assert (fit_normal(replace_row(NOISE, sentinel)) == Status.CONVERGED) == (dtype == np.float64)


@pytest.mark.slow
def test_rounding_from_sentinel_row_does_not_end_traced_fits():
    batch = np.random.default_rng(0).standard_normal((40, ROW_COUNT, 2))
    batch[:30, 7] = np.repeat([3e6, 1e7], 15)[:, None]
    assert set(jax.vmap(fit_normal)(batch).tolist()) == {Status.CONVERGED}


@pytest.mark.slow
@pytest.mark.parametrize("sentinel", [1e9, 1e14, 1e20])
def test_sentinel_row_beyond_float64_does_not_converge(sentinel):
    assert fit_normal(replace_row(NOISE, sentinel)) > Status.MAX_ITER
    assert fit_normal(NOISE[:, :1] * [1, 3]) == Status.CONVERGED


class PositiveMixture(jaxem.Mixture):
    def check_data(self, data):
        if np.min(data.x) <= 0:
            raise ValueError("x must be positive.")


REGRESSION = jaxem.Mixture(families.LinearRegression(), 2)
RARE_ROW = replace_row(np.ones_like(NOISE), 2)
CHECKS = {
    "distinct rows": (mixture(2), {"x": RARE_ROW}, {"x": np.ones_like(NOISE)}),
    "distinct steps": (jaxem.HMM(families.Gaussian(), 3), {"x": NOISE}, {"x": RARE_ROW}),
    "collinear covariates": (
        REGRESSION,
        {"x": LABELS, "covariates": NOISE},
        {"x": LABELS, "covariates": NOISE[:, :1] * [1, 3] + 5},
    ),
    "constant covariate": (
        REGRESSION,
        {"x": NOISE[:, 0], "covariates": RARE_ROW[:, 0]},
        {"x": NOISE[:, 0], "covariates": np.full(ROW_COUNT, 0.1)},
    ),
    "constant lag": (
        jaxem.HMM(families.Autoregressive(), 2),
        {"x": NOISE},
        {"x": NOISE * [1, 0]},
    ),
    "too few rows": (
        jaxem.FactorAnalysis(1),
        {"x": NOISE, "weights": np.arange(ROW_COUNT) < 3},
        {"x": NOISE, "weights": np.arange(ROW_COUNT) < 2},
    ),
    "user's check": (PositiveMixture(families.Gaussian(), 2), {"x": NOISE + 9}, {"x": NOISE}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_traced_check_agrees_with_check_data(name, dtype):
    model, valid, invalid = CHECKS[name]
    model.check_data(validate_data(model, jaxem.Data(**valid)))
    with pytest.raises(ValueError, match=r"x has|constant|n_factors|positive"):
        model.check_data(validate_data(model, jaxem.Data(**invalid)))

    def check(fields):
        return is_refused(model, validate_data(model, jaxem.Data(**fields)))

    field_batch = jax.tree.map(lambda *leaves: jnp.array(np.stack(leaves), dtype), valid, invalid)
    assert jax.jit(jax.vmap(check))(field_batch).tolist() == [False, True]
