"""State-space models against the dense joint Gaussian, and on ill-conditioned inputs."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import assert_trees_close, family_cases, hardware_and_dtypes, key, load
from support.sequences import REFERENCE, DenseGaussian, random_system
from support.steps import assert_step_maximizes_q

import jaxem
from jaxem import Data, Equation, Initial, LinearGaussianSSM, SSMParams
from jaxem.core.calls import validate_data, validate_params
from jaxem.utils.hardware import Hardware, use_hardware

MODEL, PARAMS = LinearGaussianSSM(2), random_system(0)
NILE, LOCAL_LEVEL = load("nile", 1), LinearGaussianSSM.local_level(0, 1e7)


def observations(n=90, gaps=True):
    """Return x and inputs, long enough for a steady-state filter before and after missing rows."""
    rng = np.random.default_rng(1)
    x, u = 2 * rng.standard_normal((n, 3)), rng.standard_normal((n, 1))
    if gaps:
        x[0, 1] = x[3] = x[50:53, :2] = x[-1, 2] = np.nan
    return x, u


def diagonal(params):
    def own(equation):
        return equation.replace(covariance=np.diag(equation.covariance))

    return SSMParams(Initial(params.initial.mean), own(params.transitions), own(params.emissions))


DIAGONAL_MODEL = LinearGaussianSSM(2, "diagonal", "diagonal")


@pytest.mark.parametrize(
    ("model", "params", "gaps", "dtype"),
    [
        (MODEL, PARAMS, True, np.float32),
        pytest.param(MODEL, PARAMS, True, np.float64, marks=pytest.mark.slow),
        pytest.param(MODEL, PARAMS, False, np.float64, marks=pytest.mark.slow),
        pytest.param(DIAGONAL_MODEL, diagonal(PARAMS), True, np.float32, marks=pytest.mark.slow),
    ],
)
def test_smoother_equals_the_dense_gaussian(model, params, gaps, dtype):
    x, u = observations(gaps=gaps)
    data = Data(x, covariates=u)
    dense = DenseGaussian(params, x, u)
    dense_prefix = DenseGaussian(params, x[:52], u[:52])
    q, tolerance = jaxem.posterior(model, params, data), 3e-5 if dtype == np.float32 else 1e-10
    scores = jaxem.score_samples(model, params, data)
    assert_allclose(
        [scores.sum(), scores[:52].sum()],
        [dense.log_likelihood, dense_prefix.log_likelihood],
        rtol=tolerance,
    )
    actual = (
        q.means.ravel(),
        q.covariances,
        q.cross_covariances,
        q.filtered_means[51],
        q.filtered_covariances[51],
    )
    expected = (
        dense.states[0],
        dense.blocks(),
        dense.blocks(1),
        dense_prefix.states[0][-2:],
        dense_prefix.blocks()[-1],
    )
    assert_trees_close(actual, expected, tolerance)


def test_elbo_decomposition_matches_dense_gaussians():
    (x, u), other = observations(), random_system(1)
    data = Data(x, covariates=u)
    dense = DenseGaussian(PARAMS, x, u)
    (mean, covariance) = DenseGaussian(other, x, u).states
    ratio, offset = np.linalg.solve(dense.states[1], covariance), mean - dense.states[0]
    kl = (
        np.trace(ratio)
        - len(mean)
        - np.linalg.slogdet(ratio)[1]
        + offset @ np.linalg.solve(dense.states[1], offset)
    ) / 2
    parts = jaxem.elbo_decomposition(MODEL, PARAMS, data, jaxem.posterior(MODEL, other, data))
    assert_trees_close(parts, (dense.log_likelihood, dense.log_likelihood - kl, kl), 1e-9)


@pytest.mark.slow
def test_imputations_forecasts_and_draws_equal_the_dense_gaussian():
    x, u = observations()
    data, future = Data(x, covariates=u), np.array([[1.0], [-2.0]])
    dense = DenseGaussian(PARAMS, np.vstack([x, np.full((2, 3), np.nan)]), np.vstack([u, future]))
    means, variances = dense.imputations
    assert_trees_close(
        jaxem.impute(MODEL, PARAMS, data, return_variance=True), (means[:90], variances[:90]), 1e-9
    )
    forecast = jaxem.forecast(MODEL, PARAMS, data, 2, covariates=future)
    assert_trees_close(
        forecast.interval(0.9), stats.norm.interval(0.9, means[90:], variances[90:] ** 0.5), 1e-9
    )
    assert_allclose(forecast.state_covariances, dense.blocks()[90:], atol=1e-9)
    draws = np.asarray(jaxem.sample_posterior(MODEL, PARAMS, data, key(), 20_000)).reshape(
        20_000, -1
    )
    assert_allclose(draws.mean(axis=0), dense.states[0][:180], atol=0.04)
    assert_allclose(np.cov(draws.T), dense.states[1][:180, :180], atol=0.04)

    rows, keys = MODEL.preprocess_data(data), jax.random.split(key(), 4000)
    missing_draws = jax.jit(jax.vmap(lambda key: MODEL.draw_missing(PARAMS, rows, key)))(keys)[
        :, np.isnan(x)
    ]
    assert_allclose(missing_draws.var(axis=0), variances[:90][np.isnan(x)], rtol=0.1)


@pytest.mark.slow
def test_samples_have_the_dense_moments():
    u = np.array([[1.0], [-2.0], [0.5]])
    x, z = jax.vmap(lambda key: jaxem.sample(MODEL, PARAMS, key, 3, covariates=u))(
        jax.random.split(key(), 40_000)
    )
    joint_draws = np.hstack([z.reshape(40_000, -1), x.reshape(40_000, -1)])
    one_observed = np.full((3, 3), np.nan)
    one_observed[0, 0] = 0
    # Conditioning the draws on one entry of x, by regression, gives the dense result.
    slopes = np.linalg.lstsq(np.column_stack([np.ones(40_000), joint_draws[:, 6]]), joint_draws)[0]
    dense = DenseGaussian(PARAMS, one_observed, u)
    assert_allclose(slopes[0], dense.mean, atol=0.06)
    assert_allclose(
        np.cov((joint_draws - joint_draws[:, 6:7] * slopes[1]).T), dense.covariance, atol=0.12
    )


@pytest.mark.slow
def test_weighted_sequences_are_additive_for_any_padding():
    (x, u), lengths, weights = observations(), np.tile([9, 1, 6], 4)[:10], np.arange(10) % 4
    is_valid_step = np.arange(9)[None, :, None] < lengths[:, None, None]
    x = np.where(is_valid_step, x.reshape(10, 9, 3), 1e30)
    u = np.where(is_valid_step, u.reshape(10, 9, 1), np.nan)
    direction = random_system(1)

    def compute_expected_total(step):
        params = jax.tree.map(lambda a, b: a + step * b, PARAMS, direction)
        parts = zip(x, u, lengths, strict=True)
        return weights @ [DenseGaussian(params, a[:n], b[:n]).log_likelihood for a, b, n in parts]

    @jax.jit
    def run(params, x, u, lengths):
        data = Data(x, weights, lengths, covariates=u)
        total, gradient = jax.value_and_grad(jaxem.log_likelihood, 1)(MODEL, params, data)
        return total, gradient, jaxem.em_step(MODEL, params, data)

    total, gradient, new = run(PARAMS, x, u, lengths)
    assert_allclose(total, compute_expected_total(0))
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    expected = (compute_expected_total(1e-6) - compute_expected_total(-1e-6)) / 2e-6
    assert_allclose(slope, expected, rtol=1e-6)
    repeated = [[a[i, : lengths[i]] for i in np.repeat(np.arange(10), weights)] for a in (x, u)]
    assert_trees_close(
        new, jaxem.em_step(MODEL, PARAMS, Data(repeated[0], covariates=repeated[1])), 1e-9
    )


@pytest.mark.slow
def test_step_maximizes_q_with_inputs_missing_values_and_noise_priors():
    (x, u), prior = observations(), jaxem.priors.InverseWishart(5.0, 1.0)
    model = LinearGaussianSSM(2, transition_prior=prior, emission_prior=prior)
    assert_step_maximizes_q(model, PARAMS, Data(x, covariates=u + 5, lengths=[60, 30]))


@pytest.mark.slow
def test_conditional_step_maximizes_q_with_diagonal_noise():
    (x, u), fixed = observations(), ("emissions.offset", "transitions.matrix")
    data = Data(x, covariates=u + 5, lengths=[60, 30])
    model = DIAGONAL_MODEL.replace(emission_prior=jaxem.priors.InverseWishart(5.0, 1.0))
    assert_step_maximizes_q(model, diagonal(PARAMS), data, fixed)


def test_nile_matches_statsmodels(dtype):
    expected, result = REFERENCE["nile_local_level"], jaxem.fit(LOCAL_LEVEL, NILE, key=key())
    tolerance = 1e-5 if dtype == np.float64 else 1e-2
    assert result.converged and jaxem.n_parameters(LOCAL_LEVEL, result.params) == 2
    assert_allclose(result.log_likelihood, expected["loglik"], atol=tolerance / 30)
    variances = np.ravel(jax.tree.leaves(result.params))
    assert_allclose(
        variances, [expected["level_variance"], expected["observation_variance"]], rtol=tolerance
    )
    q = jaxem.posterior(LOCAL_LEVEL, result.params, NILE)
    assert_allclose(q.means[:, 0], expected["smoothed_level"], rtol=tolerance)
    assert_allclose(q.covariances[:, 0, 0], expected["smoothed_variance"], rtol=tolerance)


def level_likelihood(variances, y=NILE):
    state, noise = (Equation(np.eye(1), variance) for variance in variances)
    return DenseGaussian(
        SSMParams(Initial([0.0], [[1e7]]), state, noise), y[:, None]
    ).log_likelihood


@pytest.mark.slow
def test_nile_standard_errors_and_bootstrap_match_reference():
    params = jaxem.fit(LOCAL_LEVEL, NILE, key=key()).params
    point = np.ravel(jax.tree.leaves(params))
    steps = np.diag(0.01 * point)
    hessian = [
        [
            sum(s * t * level_likelihood(point + s * a + t * b) for s in (1, -1) for t in (1, -1))
            for a in steps
        ]
        for b in steps
    ]
    expected = np.diag(np.linalg.inv(-np.array(hessian) / 4)) ** 0.5 * np.diag(steps)
    assert_allclose(
        np.ravel(jax.tree.leaves(jaxem.standard_errors(LOCAL_LEVEL, params, NILE))),
        expected,
        rtol=2e-3,
    )
    bootstrap_errors = jaxem.bootstrap(LOCAL_LEVEL, params, NILE, key(), 200).standard_errors
    assert_allclose(np.ravel(jax.tree.leaves(bootstrap_errors)), expected, rtol=0.4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_default_search_reaches_maximum_in_any_units(dtype):
    truth = random_system(3, p=0)
    truth = truth.replace(
        initial=Initial(truth.initial.mean), transitions=truth.transitions.replace(offset=None)
    )
    rng, z, x = np.random.default_rng(0), np.zeros(2), np.empty((60, 3))
    for t in range(60):
        z = truth.transitions.matrix @ z + rng.standard_normal(2)
        x[t] = truth.emissions.matrix @ z + rng.standard_normal(3)
    model = LinearGaussianSSM(2, emission_noise="spherical")
    truth = truth.replace(emissions=truth.emissions.replace(covariance=1.0))
    kinds = "real", "real", "covariance", "real", "positive", "real"
    maximum = family_cases.maximize(
        lambda params: DenseGaussian(params, x).log_likelihood, truth, kinds
    )
    for scale, shift in ((1e-4, 0), (1, 1e3)):
        result = jaxem.fit(model, scale * x + shift, key=key())
        assert result.converged
        assert_allclose(result.log_likelihood + x.size * np.log(scale), maximum, atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("walks", [True, False])
def test_fit_reaches_boundary_maximum_with_zero_variance(walks, dtype):
    noise = np.random.default_rng(0).standard_normal(101)
    # The increments are more (if `walks`), or less, autocorrelated than those of any local level
    # model.
    y = np.cumsum(noise[1:] + noise[:-1]) if walks else np.diff(noise)
    result = jaxem.fit(LOCAL_LEVEL, y, key=key())
    variances = [np.mean(np.diff(y) ** 2), 0] if walks else [0, y.var(ddof=1)]
    assert result.converged
    assert_allclose(result.log_likelihood, level_likelihood(variances, y), atol=1e-3)


def make_tracking_problem(angle=0.0):
    """Return data and parameters with low sensor noise and a diffuse prior, rotated by `angle`."""
    rng = np.random.default_rng(0)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    x = np.cumsum(1 + np.cumsum(0.01 * rng.standard_normal(200))) + 0.01 * rng.standard_normal(200)
    motion = Equation(
        rotation @ [[1, 1], [0, 1]] @ rotation.T, rotation @ np.diag([1e-6, 1e-4]) @ rotation.T
    )
    params = SSMParams(
        Initial(np.zeros(2), 1e6 * np.eye(2)), motion, Equation(rotation.T[:1], [[1e-4]])
    )
    return x.astype(np.float32), jax.tree.map(np.float32, params)


@pytest.mark.slow
@pytest.mark.parametrize("angle", [0, 0.7])
@pytest.mark.usefixtures("hardware")
def test_float32_is_accurate_with_low_noise_and_diffuse_prior(angle):
    x, params = make_tracking_problem(angle)
    q_float32 = jaxem.posterior(MODEL, params, x)
    with use_hardware(Hardware(is_accelerator=False)):
        q_float64 = jaxem.posterior(MODEL, params, x.astype(float))
        expected_total = jaxem.log_likelihood(MODEL, params, x.astype(float))
    assert (q_float32.covariances == q_float32.covariances.mT).all()
    assert np.linalg.eigvalsh(q_float32.covariances).min() > 0
    assert_allclose(q_float32.covariances, q_float64.covariances, rtol=2e-3, atol=2e-8)
    assert_allclose(q_float32.means, q_float64.means, atol=1e-4)
    total = jaxem.log_likelihood(MODEL, params, x)
    assert_allclose(total, expected_total, atol=0.03 if angle else 1e-3)
    if not angle:
        # The second differences are a moving average, and the first two steps contribute the
        # density of the diffuse prior.
        noise = np.diff(np.eye(200), 2, axis=0), np.diff(np.eye(199), axis=0), np.eye(198)
        covariance = sum(v * m @ m.T for v, m in zip((1e-4, 1e-6, 1e-4), noise, strict=True))
        changes = stats.multivariate_normal.logpdf(np.diff(x.astype(float), 2), cov=covariance)
        assert_allclose(expected_total, changes - np.log(2 * np.pi * 1e6), atol=1e-4)
    # The matrices are fixed, so rounding their updates cannot decrease the likelihood.
    options = {"method": jaxem.EM(), "tol": 0, "max_iter": 40}
    history = jaxem.fit(
        MODEL, x, init=params, fixed=("transitions.matrix", "emissions.matrix"), **options
    ).history
    assert history[-1] > history[0] + 20 and np.diff(history).min() > -1e-4


@hardware_and_dtypes
@pytest.mark.usefixtures("hardware")
def test_alternating_sensors_equal_one_merged_sensor(dtype):
    def sensors(d):
        level = Equation([[1.0]], [[1.0]])
        return SSMParams(
            Initial([0.0], [[1.0]]), level, Equation(np.ones((d, 1)), 0.09 * np.eye(d))
        )

    merged = np.cumsum(np.random.default_rng(0).standard_normal(100))[:, None]
    x, dense = (
        np.where(np.arange(100)[:, None] % 2 == np.arange(2), merged, np.nan),
        DenseGaussian(sensors(1), merged),
    )
    model = LinearGaussianSSM(1)
    assert_allclose(jaxem.log_likelihood(model, sensors(2), x), dense.log_likelihood, rtol=1e-5)
    assert_allclose(jaxem.predict(model, sensors(2), x)[:, 0], dense.states[0], atol=1e-5)


@pytest.mark.slow
def test_redundant_columns_are_reported_and_do_not_change_dynamics():
    model, x = LinearGaussianSSM(1), np.column_stack([NILE, NILE[::-1]])
    baseline = jaxem.fit(model, x, key=key(), n_restarts=2)
    result = jaxem.fit(
        model, np.column_stack([x, x.sum(axis=1), np.full(100, 7)]), key=key(), n_restarts=2
    )
    assert result.converged and result.flags.rank == 2 and result.flags.constant_columns[3]
    assert_allclose(result.params.transitions.matrix, baseline.params.transitions.matrix, atol=1e-3)


@pytest.mark.parametrize(
    ("model", "params", "fixed", "count"),
    [
        # Of the 34 coordinates, four change the state's basis and two shift its origin.
        (MODEL, PARAMS, (), 34 - 6),
        (MODEL, PARAMS, ("emissions.matrix", "emissions.offset"), 34 - 9),
        (MODEL, PARAMS, ("transitions.covariance",), 34 - 3 - 3),
        (DIAGONAL_MODEL, diagonal(PARAMS), (), 27 - 5),
    ],
)
def test_parameter_count_excludes_unidentified_directions(model, params, fixed, count):
    assert jaxem.n_parameters(model, params, fixed=fixed) == count


def test_invalid_models_and_parameters_raise():
    x, u = observations()
    data, emissions = Data(x, covariates=u), PARAMS.emissions
    for model, params, rows, message in [
        (MODEL, PARAMS, x, "0 covariates but the inputs take 1"),
        (MODEL, PARAMS, Data(x[:, :2], covariates=u), r"emissions.matrix has shape \(3, 2\)"),
        (
            MODEL,
            PARAMS.replace(emissions=emissions.replace(matrix=None)),
            data,
            "lack emissions.matrix",
        ),
        (DIAGONAL_MODEL, PARAMS, data, "transitions.covariance has shape"),
        (MODEL.replace(known={"initial.mean": [0, 0]}), PARAMS, data, "knows initial.mean"),
        (
            MODEL,
            PARAMS.replace(emissions=emissions.replace(covariance=np.ones((3, 3)))),
            data,
            "emissions.covariance must be positive definite",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxem.score_samples(model, params, rows)
    with pytest.raises(ValueError, match="known has 'A'"):
        LinearGaussianSSM(1, known={"A": 1})
    with pytest.raises(ValueError, match="Give covariates="):
        jaxem.forecast(MODEL, PARAMS, data, 2)


@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.optimized
@pytest.mark.slow
def test_shared_covariances_of_equal_length_sequences_match_unshared(dtype):
    """Weights disable covariance sharing. This row count also selects XLA's library kernels."""
    x = np.random.default_rng(0).standard_normal((10_001, 4, 5), dtype).cumsum(axis=1)
    model, state = jaxem.LinearGaussianSSM(3), np.eye(3)
    transitions, emissions = (state + 0.1, state), (np.tri(5, 3), np.eye(5))
    params = jaxem.SSMParams(
        jaxem.Initial(np.zeros(3), state), jaxem.Equation(*transitions), jaxem.Equation(*emissions)
    )
    datasets = x, jaxem.Data(x, weights=np.ones(len(x)))
    for function in (jaxem.e_step, jaxem.posterior):
        actual, expected = (jax.tree.leaves(function(model, params, data)) for data in datasets)
        for a, b in zip(actual, expected, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max() + 0.1 * (b.size < 99))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_many_short_sequences_are_summarised_by_their_moments(dtype):
    rng, model = np.random.default_rng(0), LinearGaussianSSM(1)
    inputs = np.stack(np.broadcast_arrays(rng.random((300, 4)) < 0.3, np.arange(4.0)), axis=2)
    x = rng.exponential(size=(300, 4, 2)).cumsum(axis=1) + inputs
    emissions = Equation([[1.0], [0.5]], np.eye(2), np.zeros(2), 0.5 * np.eye(2))
    params = SSMParams(Initial([1.0], [[2.0]]), Equation([[0.9]], [[1.0]]), emissions)
    data = validate_data(model, Data(x, covariates=inputs))
    summary = model.summarize(data)
    assert summary.n_rows == 17 * 4
    params = validate_params(model, params, data)
    actual, expected = jax.jit(summary.e_step)(params), jaxem.e_step(model, params, data)
    for pair in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_allclose(*pair, atol=2e-5 * np.abs(pair[1]).max())
    # Here the rounding of 17 sequences would shift the estimates.
    assert model.summarize(validate_data(model, x.astype(dtype) + 1e5)) is None
