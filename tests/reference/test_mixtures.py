"""Real data against mclust and scikit-learn."""

import numpy as np
import pytest
from sklearn.mixture import GaussianMixture
from support import (
    FAITHFUL,
    IRIS,
    MCLUST,
    STRUCTURES,
    approx,
    get_covariance_matrices,
    init_from_partition,
    load,
    load_crabs,
    make_mixture_params,
    mixture,
    stack,
)

import jaxem


@pytest.mark.parametrize("covariance", STRUCTURES)
@pytest.mark.parametrize(
    ("case", "dtype"),
    [("faithful_k2", np.float32), ("iris_k3", np.float64)],
)
@pytest.mark.slow
def test_unaccelerated_em_reaches_mclust_maximum(case, covariance, dtype):
    expected, x = MCLUST[case][covariance], IRIS if case == "iris_k3" else FAITHFUL
    model = mixture(int(case[-1]), covariance)
    start = init_from_partition(model, x, load(f"{case}_starts", 0) - 1)
    result = jaxem.fit(model, x, init=start, method=jaxem.EM())
    assert result.converged
    assert result.log_likelihood.dtype == dtype
    tolerance = 1e-5 if dtype == np.float64 else 0.01
    assert result.log_likelihood == approx(expected["loglik"], abs=tolerance)
    assert jaxem.n_parameters(model, result.params) == expected["df"]
    if dtype == np.float64:
        order = np.argsort(result.params.components.means[:, 0])
        np.testing.assert_allclose(result.params.components.means[order], expected["means"], 1e-4)
        assert jaxem.bic(model, result.params, x) == approx(-expected["bic_mclust"], abs=2e-5)


def test_weighted_crabs_fit_matches_reference(dtype):
    x, counts = load_crabs()
    model, data = mixture(2), jaxem.Data(x, weights=counts)
    result = jaxem.fit(
        model, data, init=init_from_partition(model, data, x > 0.64), method=jaxem.EM()
    )
    assert result.converged
    tolerance = 1e-5 if dtype == np.float64 else 0.01
    assert result.log_likelihood == approx(2567.5788989866, abs=tolerance)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance", STRUCTURES)
@pytest.mark.parametrize("copies", [1, 61], ids=["centred", "fast"])
@pytest.mark.slow
def test_ten_iterations_match_scikit_learn(covariance, copies):
    x = np.tile(IRIS, (copies, 1)) + 0.05 * np.random.default_rng(0).normal(size=(150 * copies, 4))
    model = mixture(3, covariance)
    start = make_mixture_params(IRIS[::50], 0.5, covariance)
    stored = np.asarray(start.components.covariances)
    precisions = np.linalg.inv(stored) if stored.ndim == 3 else 1 / stored
    peer = GaussianMixture(
        3,
        covariance_type=covariance.replace("diagonal", "diag"),
        tol=0,
        reg_covar=0,
        max_iter=10,
        weights_init=np.asarray(start.weights),
        means_init=np.asarray(start.components.means),
        precisions_init=precisions[0] if covariance == "tied" else precisions,
    ).fit(x)
    result = jaxem.fit(model, x, init=start, method=jaxem.EM(), tol=0, max_iter=10)
    params = result.params
    assert (result.n_iter, result.n_evaluations) == (10, 11)
    np.testing.assert_allclose(params.weights, peer.weights_, rtol=1e-9)
    np.testing.assert_allclose(params.components.means, peer.means_, rtol=1e-9)
    actual = (
        get_covariance_matrices(params)[0]
        if covariance == "tied"
        else params.components.covariances
    )
    np.testing.assert_allclose(actual, peer.covariances_, rtol=1e-9)
    assert result.log_likelihood == approx(peer.score(x) * len(x), rel=1e-11)
    if copies == 1:
        np.testing.assert_allclose(jaxem.score_samples(model, params, x), peer.score_samples(x))
        np.testing.assert_array_equal(jaxem.predict(model, params, x), peer.predict(x))
        assert jaxem.aic(model, params, x) == approx(peer.aic(x))


@pytest.mark.slow
def test_spurious_iris_maximum_is_flagged_and_not_selected():
    model, species = mixture(3), np.repeat([0, 1, 2], 50)
    coplanar = np.minimum(species, 1)
    coplanar[[22, 24, 43, 83, 96, 134]] = 2
    starts = [init_from_partition(model, IRIS, labels) for labels in (coplanar, species)]
    result = jaxem.fit(model, IRIS, init=stack(starts), n_restarts=2)
    assert result.restarts.converged.all()
    assert result.restarts.log_likelihood[0] > result.restarts.log_likelihood[1]
    assert result.restarts.flags.spurious.tolist() == [[False, False, True], [False] * 3]
    assert result.log_likelihood == approx(MCLUST["iris_k3"]["full"]["loglik"], abs=1e-5)
    with pytest.warns(jaxem.FitWarning, match="spurious"):
        jaxem.fit(model, IRIS, init=starts[0])
