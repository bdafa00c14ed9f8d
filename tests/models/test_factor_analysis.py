"""Factor analysis against R, closed forms and dense Gaussian algebra."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats
from support import ROOT, approx, assert_trees_close, get_batch_element, key, load
from support.steps import assert_step_maximizes_q

import jaxem
from jaxem import families

REFERENCE = json.loads((ROOT / "data/latents.json").read_text())
TEST_SCORES = load("holzinger_swineford")
SWISS = load("swiss")
THREE_FACTOR_MODEL = jaxem.FactorAnalysis(3)


def simulate_factor_data(seed=0, n=301, d=9, q=3, noise=1.0):
    rng = np.random.default_rng(seed)
    common = rng.normal(size=(n, q)) @ rng.normal(size=(q, d))
    return common + noise * rng.uniform(0.5, 1.5, d) * rng.normal(size=(n, d)) + rng.normal(size=d)


def add_missing_values(x, share=0.2):
    x = np.where(np.random.default_rng(1).random(x.shape) < share, np.nan, x)
    x[5] = np.nan
    return x


def covariance(params):
    loadings = np.asarray(params.loadings, float)
    return loadings @ loadings.T + np.asarray(params.uniquenesses, float) * np.eye(len(loadings))


def compute_log_densities(mean, matrix, x):
    def one(row):
        observed = ~np.isnan(row)
        root = np.linalg.cholesky(matrix[np.ix_(observed, observed)])
        whitened = np.linalg.solve(root, row[observed] - np.asarray(mean, float)[observed])
        return np.sum(stats.norm.logpdf(whitened) - np.log(np.diag(root)))

    return np.array([one(row) for row in np.asarray(x, float)])


def principal_components(x, q):
    """Return the log-likelihood, noise variance and eigenvalues at the maximum of PPCA."""
    (n, d), x = x.shape, x.astype(float)
    values = np.linalg.svd(x - x.mean(axis=0), compute_uv=False) ** 2 / n
    noise = values[q:].sum() / (d - q)
    logs = np.log(values[:q]).sum() + (d - q) * np.log(noise)
    return -n / 2 * (d * np.log(2 * np.pi * np.e) + logs), noise, values[:q]


def test_holzinger_swineford_matches_r_in_any_units(dtype):
    expected, is_float32 = REFERENCE["holzinger_swineford"], dtype == np.float32
    tolerances = {"atol": 1e-3 if is_float32 else 1e-5}
    for scales in (np.ones(9), 10.0 ** np.arange(-4, 5)):
        x = (TEST_SCORES * scales).astype(dtype)
        result, sd = jaxem.fit(THREE_FACTOR_MODEL, x, key=key()), x.std(axis=0, dtype=float)
        assert result.converged and not result.flags.at_bound.any()
        assert abs(result.log_likelihood - expected["loglik"]) < (5e-3 if is_float32 else 1e-5)
        params = jax.device_get(result.params)
        np.testing.assert_allclose(
            params.uniquenesses / sd**2, expected["uniquenesses"], **tolerances
        )
        np.testing.assert_allclose(
            params.loadings / sd[:, None], expected["loadings_unrotated"], **tolerances
        )
        rotated = jaxem.rotate(params)
        np.testing.assert_allclose(rotated.standardized, expected["loadings_varimax"], **tolerances)
        np.testing.assert_allclose(
            rotated.loadings / sd[:, None], rotated.standardized, **tolerances
        )
    assert jaxem.n_parameters(THREE_FACTOR_MODEL, params) == 9 + 45 - 12


@pytest.mark.slow
def test_promax_matches_r_and_keeps_the_distribution():
    params = jaxem.fit(THREE_FACTOR_MODEL, TEST_SCORES, key=key()).params
    expected = REFERENCE["holzinger_swineford"]
    rotated = jax.device_get(jaxem.rotate(params, "promax"))
    np.testing.assert_allclose(rotated.standardized, expected["loadings_promax"], atol=1e-5)
    loadings = np.asarray(params.loadings)
    np.testing.assert_allclose(rotated.loadings @ rotated.transform.T, loadings, atol=1e-10)
    common = rotated.loadings @ rotated.correlations @ rotated.loadings.T
    np.testing.assert_allclose(common, loadings @ loadings.T, atol=1e-10)
    np.testing.assert_allclose(np.diag(rotated.correlations), 1)

    def corner(step):
        moved = params.replace(loadings=params.loadings.at[0, 1].add(step))
        return jaxem.rotate(moved, "promax").loadings[3, 1]

    np.testing.assert_allclose(jax.grad(corner)(0.0), (corner(1e-5) - corner(-1e-5)) / 2e-5, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_heywood_case_converges_at_bound(dtype):
    model, expected = jaxem.FactorAnalysis(2), REFERENCE["swiss"]
    for seed in range(3):
        result = jaxem.fit(model, SWISS.astype(dtype), key=key(seed))
        assert result.converged and np.flatnonzero(result.flags.at_bound).tolist() == [3]
        assert abs(result.log_likelihood - expected["boundary_loglik"]) < 2e-3
        variance_fractions = result.params.uniquenesses / SWISS.var(axis=0)
        np.testing.assert_allclose(variance_fractions, expected["boundary_uniquenesses"], atol=2e-3)


def test_loading_that_would_exceed_one_converges_at_bound(dtype):
    noise = np.random.default_rng(0).standard_normal((300, 3))
    whitened = np.linalg.qr(noise - noise.mean(axis=0))[0] * 300**0.5
    x = whitened @ np.linalg.cholesky([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]]).T
    result = jaxem.fit(jaxem.FactorAnalysis(1), x.astype(dtype), key=key(), n_restarts=1)
    assert result.converged and result.flags.at_bound.tolist() == [True, False, False]
    np.testing.assert_allclose(result.params.uniquenesses, [0, 0.36, 0.36], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((5000, 9), np.float64), pytest.param((40, 3000), np.float32, marks=pytest.mark.optimized)],
)
def test_probabilistic_pca_matches_closed_form(shape, dtype):
    model, tolerance = jaxem.FactorAnalysis(3, "spherical"), 1e-3 if dtype == np.float32 else 1e-6
    # A noise scale of 0.01 is too small for the expanded quadratic form to be accurate.
    for seed, noise in [(0, 1), (0, 0.01), (1, 0.01), (2, 0.1), (3, 0.1)]:
        x = simulate_factor_data(seed, *shape, noise=noise).astype(dtype)
        result = jaxem.fit(model, x, key=key())
        (log_likelihood, variance, eigenvalues) = principal_components(x, 3)
        assert result.converged
        assert result.log_likelihood == approx(log_likelihood, rel=tolerance / 100)
        assert result.params.uniquenesses == approx(variance, rel=tolerance)
        squared_norms = np.sum(np.square(result.params.loadings), axis=0)
        np.testing.assert_allclose(squared_norms + variance, eigenvalues, rtol=10 * tolerance)


def test_wide_data_never_form_a_square_matrix():
    x = jax.ShapeDtypeStruct((30, 20_000), np.float32)
    traced = jax.make_jaxpr(
        lambda x: jaxem.fit(THREE_FACTOR_MODEL, x, key=key(), n_restarts=1).params
    )(x)
    assert "20000,3]" in str(traced) and "20000,20000" not in str(traced)


@pytest.mark.parametrize("dtype", [np.float32])
def test_float32_fit_handles_ill_conditioned_columns(dtype):
    # The default `tol` leaves the flattest uniqueness uncertain by about 1%.
    baseline, shifted = (
        jaxem.fit(
            THREE_FACTOR_MODEL, (simulate_factor_data() + shift).astype(dtype), key=key(), tol=1e-6
        )
        for shift in (0, 1e4)
    )
    np.testing.assert_allclose(shifted.params.uniquenesses, baseline.params.uniquenesses, rtol=5e-3)
    low_noise = jaxem.fit(
        THREE_FACTOR_MODEL, x := simulate_factor_data(noise=0.003).astype(dtype), key=key()
    )
    assert low_noise.converged and not low_noise.flags.at_bound.any()
    direct = compute_log_densities(low_noise.params.mean, covariance(low_noise.params), x).sum()
    assert abs(low_noise.log_likelihood - direct) < 0.05
    x = simulate_factor_data().astype(dtype)
    x[:, 1], x[:, 4] = x[:, 0], 7
    singular = jaxem.fit(THREE_FACTOR_MODEL, x, key=key())
    assert singular.converged and np.flatnonzero(singular.flags.constant_columns).tolist() == [4]
    # The duplicated column uses one factor, which leaves a Heywood case in column 6.
    assert np.flatnonzero(singular.flags.at_bound).tolist() == [0, 1, 4, 6]
    for seed in (1, 2):
        other = jaxem.fit(THREE_FACTOR_MODEL, x, key=key(seed))
        assert abs(other.log_likelihood - singular.log_likelihood) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_float32_fit_does_not_stop_early_on_flat_ridge(dtype):
    for seed in range(4):
        x = simulate_factor_data(seed, q=1).astype(dtype)
        result = jaxem.fit(THREE_FACTOR_MODEL, x, key=key(seed))
        correlations = np.corrcoef(x.T.astype(float))

        def loss(log_uniquenesses, correlations=correlations):
            values, vectors = np.linalg.eigh(
                correlations * np.outer(*[np.exp(-log_uniquenesses / 2)] * 2)
            )
            values, vectors = values[:-3], vectors[:, :-3]
            return 150.5 * np.sum(values - np.log(values)), 150.5 * vectors**2 @ (1 - values)

        start = np.log(np.asarray(result.params.uniquenesses, float) / x.var(axis=0))
        best = optimize.minimize(loss, start, jac=True, bounds=[(-16, 1)] * 9, tol=1e-14)
        assert result.converged and loss(start)[0] - best.fun < 5e-3


@pytest.mark.slow
def test_missing_values_match_dense_formulas():
    x = add_missing_values(TEST_SCORES)
    weights = np.random.default_rng(0).integers(0, 3, len(TEST_SCORES))
    result = jaxem.fit(THREE_FACTOR_MODEL, jaxem.Data(x, weights=weights), key=key(), n_restarts=2)
    params, matrix = jax.device_get(result.params), covariance(result.params)
    scores = compute_log_densities(params.mean, matrix, x)
    np.testing.assert_allclose(
        jaxem.score_samples(THREE_FACTOR_MODEL, params, x), scores, atol=1e-10
    )
    assert result.log_likelihood == approx(weights @ scores, abs=1e-8)
    assert jaxem.verify(THREE_FACTOR_MODEL, params, jaxem.Data(x, weights=weights)).ok

    row = np.argmax(np.isnan(x).sum(axis=1) == 3)
    observed = ~np.isnan(x[row])
    precision = np.linalg.inv(matrix[np.ix_(observed, observed)])
    offset = (x[row] - params.mean)[observed]
    gain = params.loadings[observed].T @ precision
    q = jaxem.posterior(THREE_FACTOR_MODEL, params, x)
    np.testing.assert_allclose(jaxem.predict(THREE_FACTOR_MODEL, params, x)[row], gain @ offset)
    np.testing.assert_allclose(q.covariances[row], np.eye(3) - gain @ params.loadings[observed])
    cross = matrix[np.ix_(~observed, observed)]
    mean = params.mean[~observed] + cross @ precision @ offset
    conditional_covariance = matrix[np.ix_(~observed, ~observed)] - cross @ precision @ cross.T
    filled, variances = jaxem.impute(THREE_FACTOR_MODEL, params, x, return_variance=True)
    assert_trees_close(
        (filled[row, ~observed], variances[row, ~observed]),
        (mean, np.diag(conditional_covariance)),
        1e-9,
    )
    conditional = jaxem.condition(THREE_FACTOR_MODEL, params, x[row])[1]
    assert_trees_close(
        (conditional.mean, covariance(conditional)), (mean, conditional_covariance), 1e-9
    )
    draws = THREE_FACTOR_MODEL.draw_missing(
        result.params, jaxem.Data(np.tile(x[row], (20_000, 1))), key()
    )
    assert_trees_close(
        (draws.mean(axis=0)[~observed], np.cov(draws.T[~observed])),
        (mean, conditional_covariance),
        0.05,
    )
    rows, factors = jaxem.sample(THREE_FACTOR_MODEL, params, key(), 50_000)
    np.testing.assert_allclose(
        np.cov(rows.T, factors.T)[:9], np.c_[matrix, params.loadings], atol=0.05
    )


def test_em_step_matches_rubin_and_thayer():
    params = jax.device_get(jaxem.init(THREE_FACTOR_MODEL, TEST_SCORES, key()))
    gain = np.linalg.solve(covariance(params), params.loadings)
    scores = np.c_[np.ones(len(TEST_SCORES)), (TEST_SCORES - params.mean) @ gain]
    gram = scores.T @ scores
    gram[1:, 1:] += len(TEST_SCORES) * (np.eye(3) - gain.T @ params.loadings)
    coefficients = np.linalg.solve(gram, scores.T @ TEST_SCORES)
    noise = np.mean(TEST_SCORES * (TEST_SCORES - scores @ coefficients), axis=0)
    expected = jaxem.FactorParams(coefficients[0], coefficients[1:].T, noise)
    assert_trees_close(jaxem.em_step(THREE_FACTOR_MODEL, params, TEST_SCORES), expected, 1e-9)
    stats = jaxem.expected_stats(
        THREE_FACTOR_MODEL,
        params,
        TEST_SCORES,
        jaxem.posterior(THREE_FACTOR_MODEL, params, TEST_SCORES),
    )
    assert_trees_close(jaxem.m_step(THREE_FACTOR_MODEL, params, stats), expected, 1e-9)


@pytest.mark.slow
def test_rate_and_standard_errors_account_for_rotation_invariance():
    params = jaxem.fit(THREE_FACTOR_MODEL, TEST_SCORES, key=key()).params
    assert (
        jaxem.classify_stationary_point(THREE_FACTOR_MODEL, params, TEST_SCORES).kind == "maximum"
    )
    point, unravel = jax.flatten_util.ravel_pytree(params)

    def step(vector):
        new_params = jaxem.em_step(THREE_FACTOR_MODEL, unravel(vector), TEST_SCORES)
        return jax.flatten_util.ravel_pytree(new_params)[0]

    rates = np.sort(np.abs(np.linalg.eigvals(jax.jacfwd(step)(point))))
    np.testing.assert_allclose(rates[-3:], 1, atol=1e-6)
    assert jaxem.convergence_rate(THREE_FACTOR_MODEL, params, TEST_SCORES) == approx(
        rates[-4], abs=1e-6
    )

    def dense(vector):
        trial_params = unravel(vector)
        matrix = trial_params.loadings @ trial_params.loadings.T + jnp.diag(
            trial_params.uniquenesses
        )
        return jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, (0, None, None))(
            TEST_SCORES, trial_params.mean, matrix
        ).sum()

    scales = np.sqrt(np.r_[np.ones(9), np.repeat(params.uniquenesses, 3), np.ones(9)])
    hessian = -np.outer(scales, scales) * jax.jit(jax.hessian(dense))(point)
    expected = scales * np.sqrt(np.diag(np.linalg.pinv(hessian, 1e-6)))
    assert_trees_close(
        jaxem.standard_errors(THREE_FACTOR_MODEL, params, TEST_SCORES), unravel(expected), 1e-5
    )


@pytest.mark.slow
def test_gradients_of_canonical_loadings_match_finite_differences():
    direction = np.random.default_rng(0).normal(size=TEST_SCORES.shape)

    def fitted(step):
        return jaxem.fit(
            THREE_FACTOR_MODEL, TEST_SCORES + step * direction, key=key(), n_restarts=1, tol=1e-18
        ).params

    slopes = jax.jit(lambda: jax.jvp(fitted, (0.0,), (1.0,))[1])()
    expected = jax.tree.map(lambda a, b: (a - b) / 2e-4, fitted(1e-4), fitted(-1e-4))
    assert_trees_close(slopes, expected, 1e-4)


@pytest.mark.slow
def test_jit_and_vmap_with_and_without_missing_values():
    def fit(x):
        return jaxem.fit(THREE_FACTOR_MODEL, x, key=key(), n_restarts=2)

    batched = jax.jit(jax.vmap(fit))
    for batch in (
        np.stack([TEST_SCORES, simulate_factor_data()]),
        np.stack([TEST_SCORES, add_missing_values(simulate_factor_data())]),
    ):
        result = get_batch_element(batched(batch), 1)
        expected = compute_log_densities(
            result.params.mean, covariance(result.params), batch[1]
        ).sum()
        assert result.converged and result.log_likelihood == approx(expected, abs=1e-8)
        assert get_batch_element(batched(batch), 0).log_likelihood == approx(
            REFERENCE["holzinger_swineford"]["loglik"], abs=1e-5
        )


@pytest.mark.slow
def test_bootstrap_aligns_its_loadings():
    x = simulate_factor_data(noise=0.5)
    params = jaxem.fit(THREE_FACTOR_MODEL, x, key=key()).params
    errors = jaxem.bootstrap(THREE_FACTOR_MODEL, params, x, key(), 400).standard_errors
    np.testing.assert_allclose(
        errors.loadings, jaxem.standard_errors(THREE_FACTOR_MODEL, params, x).loadings, rtol=0.25
    )


def make_two_factor_groups(n=300):
    return np.vstack(
        [simulate_factor_data(1, n // 2, 5, 1), simulate_factor_data(2, n // 2, 5, 1) + 2]
    )


@pytest.mark.slow
def test_mixture_matches_a_direct_maximisation():
    x, model = make_two_factor_groups(), jaxem.Mixture(families.FactorAnalyzer(1), 2)

    def loss(vector):
        logs = [
            stats.multivariate_normal(
                mean, np.outer(loading, loading) + np.diag(np.exp(noise))
            ).logpdf(x)
            for mean, loading, noise in vector[1:].reshape(2, 3, 5)
        ]
        return -special.logsumexp(logs + special.log_softmax([[0], [vector[0]]]), axis=0).sum()

    start = [[half.mean(axis=0), np.ones(5), np.zeros(5)] for half in (x[:150], x[150:])]
    best = optimize.minimize(loss, np.r_[0, np.ravel(start)], method="BFGS")
    result = jaxem.fit(model, x, key=key(), n_restarts=8)
    assert result.converged and result.log_likelihood == approx(-best.fun, abs=1e-5)
    assert jaxem.n_parameters(model, result.params) == 31


PRIOR = jaxem.priors.InverseGamma(2.0, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "fixed"),
    [
        (jaxem.FactorAnalysis(2, "spherical", PRIOR), "mean"),
        (jaxem.FactorAnalysis(2), "loadings"),
        (jaxem.FactorAnalysis(2), "uniquenesses"),
    ],
)
def test_conditional_step_maximizes_q(model, fixed):
    x = add_missing_values(make_two_factor_groups(), 0.1)
    uniquenesses = 2.0 if model.noise == "spherical" else np.full(5, 2.0)
    start = jaxem.FactorParams(np.zeros(5), np.tri(5, 2), uniquenesses)
    assert_step_maximizes_q(model, start, x, [fixed])


@pytest.mark.slow
def test_mixture_with_tied_noise_converges_to_verified_fixed_point():
    model = jaxem.Mixture(families.FactorAnalyzer(2, "tied", PRIOR), 2)
    x = add_missing_values(make_two_factor_groups(), 0.1)
    start = jaxem.init(model, x, key())
    assert jaxem.verify(model, start, x).steps_ok
    result = jaxem.fit(model, x, init=start)
    assert result.converged and jaxem.verify(model, result.params, x).ok


def test_invalid_input_raises():
    with pytest.raises(ValueError, match="n_factors is 9, but 301 rows of 9 columns"):
        jaxem.fit(jaxem.FactorAnalysis(9), TEST_SCORES, key=key())
    with pytest.raises(ValueError, match="noise is 'full'"):
        jaxem.FactorAnalysis(2, "full")
    params = jaxem.FactorParams(np.zeros(9), np.ones((9, 3)), np.ones(9))
    with pytest.raises(ValueError, match="mean, loadings and uniquenesses have shapes"):
        jaxem.predict(THREE_FACTOR_MODEL, params, SWISS)
    with pytest.raises(ValueError, match="row 0 of q must be finite, with a positive definite"):
        q = jaxem.Gaussians(np.zeros((301, 3)), np.zeros((301, 3, 3)))
        jaxem.elbo_decomposition(THREE_FACTOR_MODEL, params, TEST_SCORES, q)
    with pytest.raises(ValueError, match="kind is 'oblimin'"):
        jaxem.rotate(params, "oblimin")
