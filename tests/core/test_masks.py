"""Single entries that are fixed or equal, against constrained optimisation in SciPy."""

import jax
import numpy as np
import pytest
from scipy import linalg, optimize, special, stats
from statsmodels.tsa.statespace.dynamic_factor import DynamicFactor
from support import approx, key, load
from support.part_cases import PARTS, build_mixture, sum_mixture

import jaxem
from jaxem.families import Gaussian, GaussianParams

rng = np.random.default_rng(0)
X = rng.standard_normal((96, 3)) @ np.triu(np.ones((3, 3))) + 4.0 * (np.arange(96) % 3)[:, None]
MODEL = jaxem.Mixture(Gaussian(), 3)
START = jaxem.MixtureParams(
    [0.2, 0.5, 0.3],
    GaussianParams(np.outer([0, 4, 8], np.ones(3)), np.tile(2 * np.eye(3), (3, 1, 1))),
)
FIXED = {
    "weights": [True, False, False],
    "components.means": np.eye(3, dtype=bool),
    "components.covariances": np.eye(3, k=2, dtype=bool),
}


def maximize_in_scipy(function, size):
    return -optimize.minimize(lambda v: -function(v), np.zeros(size), options={"gtol": 1e-5}).fun


@pytest.mark.slow
def test_m_step_maximizes_q_over_the_free_entries():
    q, new = (
        np.asarray(jaxem.posterior(MODEL, START, X)),
        jax.device_get(jaxem.em_step(MODEL, START, X, fixed=FIXED)),
    )
    assert new.weights == approx([0.2, *(0.8 * q.sum(0)[1:] / q[:, 1:].sum())])
    np.testing.assert_array_equal(np.diag(new.components.means), [0, 4, 8])
    np.testing.assert_array_equal(new.components.covariances[:, [0, 2], [2, 0]], 0)
    mean, covariance = new.components.means[1], new.components.covariances[1]

    def compute_q(vector):
        lower = np.zeros((3, 3))
        lower[[0, 1, 1, 2, 2], [0, 0, 1, 1, 2]] = 0.01 * vector[2:]
        moved_mean = mean + 0.01 * np.insert(vector[:2], 1, 0)
        return q[:, 1] @ stats.multivariate_normal.logpdf(
            X, moved_mean, covariance + lower + lower.T
        )

    assert compute_q(np.zeros(7)) == approx(maximize_in_scipy(compute_q, 7), abs=1e-8)


def test_flatten_and_parameter_count_leave_out_the_fixed_entries():
    vector = jaxem.flatten(MODEL, START, fixed=FIXED) + 0.1
    assert len(vector) == jaxem.n_parameters(MODEL, START, fixed=FIXED) == 1 + 3 * (2 + 5)
    moved = jaxem.unflatten(MODEL, vector, START, fixed=FIXED)
    assert moved.weights[0] == 0.2 and moved.weights.sum() == approx(1)
    assert jaxem.flatten(MODEL, moved, fixed=FIXED) == approx(vector)


@pytest.mark.parametrize(
    ("fixed", "error", "message"),
    [
        ({"weights": [True, False]}, ValueError, r"shape \(2,\), which does not broadcast"),
        ({"weights": [0.2, 0, 0]}, TypeError, "must hold Booleans"),
        ({"means": True}, ValueError, "the parameters are weights"),
        ({"weights": jaxem.Equal([1, 1, 0])}, ValueError, "Equal cannot tie them"),
    ],
)
def test_invalid_mask_is_refused(fixed, error, message):
    with pytest.raises(error, match=message):
        jaxem.fit(MODEL, X, init=START, fixed=fixed)


def test_mask_of_a_shared_slope_or_covariance_must_be_shared():
    model, params = build_mixture(PARTS["poisson glm"])
    assert jaxem.n_parameters(model, params, fixed={"components": [False, False, True]}) == 5
    with pytest.raises(ValueError, match="must be the same for each"):
        jaxem.n_parameters(model, params, fixed={"components": np.eye(2, 3, 1, dtype=bool)})
    with pytest.raises(ValueError, match="must be the same for each"):
        mask = np.arange(27).reshape(3, 3, 3) == 1
        jaxem.n_parameters(
            jaxem.Mixture(Gaussian("tied"), 3), START, fixed={"components.covariances": mask}
        )


@pytest.mark.slow
def test_fit_holds_entries_of_a_numerical_family():
    part, is_fixed = PARTS["binomial glm"], np.eye(2, 3, dtype=bool)
    x, (model, start) = part.draw(), build_mixture(part)
    result = jaxem.fit(
        model,
        jaxem.Data(**part.get_fields(x)),
        init=start,
        fixed={"components.coefficients": is_fixed},
    )

    def compute_log_likelihood(vector):
        coefficients = part.params.coefficients.copy()
        coefficients[~is_fixed] += vector[1:]
        return sum_mixture(
            part.compute_log_densities([coefficients], x), special.softmax([0, vector[0]])
        )

    assert result.converged
    assert result.log_likelihood == approx(maximize_in_scipy(compute_log_likelihood, 5), abs=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_confirmatory_factor_analysis_matches_lavaan(dtype):
    x, pattern = load("holzinger_swineford"), np.kron(np.eye(3), np.ones((3, 1)))
    model, fixed = jaxem.FactorAnalysis(3, correlated=True), {"loadings": pattern == 0}
    init = jaxem.FactorParams(np.zeros(9), pattern, np.ones(9), np.eye(3))
    result = jaxem.fit(model, x, key=key(), init=init, fixed=fixed, n_restarts=2)
    assert result.log_likelihood == approx(-3737.7449, abs=2e-3)
    assert result.params.correlations[0] == approx([1, 0.45851, 0.47053], abs=1e-3)
    assert jaxem.n_parameters(model, result.params, fixed=fixed) == 30
    errors = jaxem.standard_errors(model, result.params, x, fixed=fixed)
    assert errors.loadings[0] == approx([0.083233, 0, 0], 2e-3)
    assert errors.correlations[0] == approx([0, 0.063464, 0.086231], 2e-3)
    params = jax.device_get(result.params)
    weighted = params.loadings @ params.correlations
    covariance = weighted @ params.loadings.T + np.diag(params.uniquenesses)
    scores = (x - params.mean) @ np.linalg.solve(covariance, weighted)
    assert jaxem.predict(model, params, x) == approx(scores, abs=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Passing several requirements")  # From statsmodels.
def test_stationary_dynamic_factors_with_zero_and_equal_entries_match_statsmodels():
    rng, pattern = np.random.default_rng(0), np.kron(np.eye(2), np.ones((3, 1)))
    factors = linalg.toeplitz(0.6 ** np.arange(96), np.zeros(96)) @ rng.standard_normal((96, 2))
    x = factors @ pattern.T + 0.6 * rng.standard_normal((96, 6))
    known = {"transitions.covariance": np.eye(2), "emissions.offset": None}
    model = jaxem.LinearGaussianSSM(2, "full", "diagonal", known, initial_distribution="stationary")
    start = jaxem.SSMParams(
        jaxem.Initial(), jaxem.Equation(0.3 * np.eye(2)), jaxem.Equation(pattern, np.ones(6))
    )
    peer = DynamicFactor(x, k_factors=2, factor_order=1)
    for labels in (np.arange(1, 7), np.array([1, 1, 1, 2, 2, 2])):
        fixed = {"emissions.matrix": pattern == 0}
        fixed |= {"emissions.covariance": jaxem.Equal(labels)} if labels.max() == 2 else {}
        result = jaxem.fit(model, x, init=start, fixed=fixed, method=jaxem.EM(), tol=1e-8)
        emissions, size = result.params.emissions, 10 + labels.max()

        def compute_log_likelihood(vector, emissions=emissions, labels=labels, result=result):
            loadings = emissions.matrix + pattern * vector[:6, None]
            variances = emissions.covariance * np.exp(vector[9 + labels])
            matrix = result.params.transitions.matrix.ravel() + vector[6:10]
            return peer.loglike(np.concatenate([loadings.ravel(), variances, matrix]))

        assert result.log_likelihood == approx(compute_log_likelihood(np.zeros(size)), 1e-9)
        slopes = optimize.approx_fprime(np.zeros(size), compute_log_likelihood)
        assert np.abs(slopes).max() < 0.01
        assert jaxem.n_parameters(model, result.params, fixed=fixed) == size
