"""The fourteen covariance structures."""

import json

import jax
import numpy as np
import pytest
from support import (
    FAITHFUL,
    IRIS,
    ROOT,
    alternate_dtypes,
    approx,
    get_covariance_matrices,
    get_storage,
    init_from_partition,
    key,
    load,
    log_likelihood,
    make_mixture_params,
    mixture,
)
from support.steps import assert_step_maximizes_q

import jaxem
from jaxem.families import COVARIANCES, GaussianParams, StudentT

REFERENCE = json.loads((ROOT / "data/structures.json").read_text())
SPECIES = load("iris_k3_starts", 0) - 1
slow = pytest.mark.slow


# The tests of full, tied, diagonal and spherical covariances cover the other four.
NAMES = [name for name in COVARIANCES if name not in ("VVV", "EEE", "VVI", "VII")]


def assert_structure(name, covariances, tolerance):
    """Assert that `covariances` have the structure `name`, using NumPy's eigendecomposition."""
    values = np.linalg.eigvalsh(covariances)
    volumes = np.exp(np.log(values).mean(axis=1))
    shapes = values / volumes[:, None]
    if name[0] == "E":
        np.testing.assert_allclose(volumes, volumes[0], tolerance)
    if name[1] != "V":
        np.testing.assert_allclose(shapes / (shapes[0] if name[1] == "E" else 1), 1, tolerance)
    if name[2] == "E":
        axes = np.linalg.eigh(covariances[0])[1]
        rotated = axes.T @ covariances @ axes
        scales = np.sqrt(np.diagonal(rotated, axis1=1, axis2=2))
        assert np.abs(np.triu(rotated / scales[:, None] / scales[:, :, None], 1)).max() < tolerance


@slow
@alternate_dtypes(NAMES)
def test_unaccelerated_em_reaches_reference_maximum(name, dtype):
    case = "iris_k3" if dtype == np.float64 else "faithful_k3"
    expected, x = REFERENCE[case][name], IRIS if case == "iris_k3" else FAITHFUL
    model = mixture(3, name)
    start = init_from_partition(model, x, load(f"{case}_starts", 0) - 1)
    result = jaxem.fit(model, x, init=start, method=jaxem.EM())
    assert result.converged
    tolerance = 1e-5 if dtype == np.float64 else 0.01
    assert result.log_likelihood == approx(expected["loglik"], abs=tolerance)
    assert jaxem.n_parameters(model, result.params) == expected["df"]
    assert_structure(name, get_covariance_matrices(result.params), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["VEI", "EVV", "VVE"])
def test_step_maximizes_q_with_missing_values_weights_and_prior(name):
    """The names cover each constraint on the volume, the shape and the orientation."""
    rng = np.random.default_rng(0)
    x = np.where(rng.random(IRIS.shape) < 0.1, np.nan, IRIS)
    data = jaxem.Data(x, weights=rng.integers(1, 4, 150))
    model = jaxem.with_weak_prior(mixture(3, name), data)
    start = make_mixture_params(IRIS[::50], 0.5, get_storage(name))
    if name == "VVE":  # `verify` also differentiates through the shared axes.
        report = jaxem.verify(model, start, data)
        assert report.steps_ok, report
    else:
        assert_step_maximizes_q(model, start, data)


@slow
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.parametrize("name", ["VEV"])
def test_constant_column_does_not_change_maximum(name, dtype):
    x, model = np.insert(IRIS, 1, 7.0, axis=1), mixture(3, name)
    result = jaxem.fit(model, x, init=init_from_partition(model, x, SPECIES), method=jaxem.EM())
    assert result.converged
    assert result.flags.constant_columns.tolist() == [False, True, False, False, False]
    varying = [0, 2, 3, 4]
    means = result.params.components.means[:, varying]
    covariances = get_covariance_matrices(result.params)[:, varying][:, :, varying]
    marginal = result.params.replace(components=GaussianParams(means, covariances))
    assert log_likelihood(marginal, IRIS) == approx(REFERENCE["iris_k3"][name]["loglik"], abs=0.01)


@pytest.mark.slow
@alternate_dtypes(["VEE", "VVE"])
def test_collinear_column_is_fitted(name, dtype):
    x, model = np.column_stack([IRIS, IRIS[:, 0] + IRIS[:, 2]]), mixture(3, name)
    result = jaxem.fit(model, x, key=key(), n_restarts=8)
    assert result.converged
    assert result.flags.rank == 4
    assert np.all(jaxem.predict(model, result.params, x)[:50] == 0)


@slow
def test_gradient_through_shared_axes_matches_finite_differences():
    model, direction = mixture(3, "EVE"), np.random.default_rng(0).normal(size=150)
    start = make_mixture_params(IRIS[::50], 0.5)

    @jax.jit
    @jax.value_and_grad
    def compute_variance(step):
        data = jaxem.Data(IRIS, weights=1 + step * direction)
        result = jaxem.fit(model, data, init=start, tol=1e-16, method=jaxem.EM())
        return result.params.components.covariances[1].sum()

    expected = (compute_variance(1e-3)[0] - compute_variance(-1e-3)[0]) / 2e-3
    assert compute_variance(0.0)[1] == approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.optimized
@alternate_dtypes(["EVE"])
def test_many_columns_keep_the_structure(name, dtype):
    rng = np.random.default_rng(0)
    parts = [rng.normal(size=(700, 20)) @ rng.normal(size=(20, 20)) + 9 * k for k in range(3)]
    x, model = np.vstack(parts), mixture(3, name)
    result = jaxem.fit(model, x, key=key(), n_restarts=2)
    assert result.converged
    assert_structure(name, get_covariance_matrices(result.params), 0.02)


@pytest.mark.slow
def test_student_t_step_maximizes_q_with_a_structure():
    model = jaxem.Mixture(StudentT(None, "VEV"), 2)
    assert_step_maximizes_q(model, jaxem.init(model, FAITHFUL, key()), FAITHFUL)


@pytest.mark.slow
@alternate_dtypes(["VEI"])
def test_collapse_is_detected_with_shared_shape(name, dtype):
    x, model = np.round(FAITHFUL), mixture(4, name)
    start = init_from_partition(mixture(4, name), FAITHFUL, x[:, 0].astype(int) - 2)
    with pytest.warns(jaxem.FitWarning, match="collapsed"):
        jaxem.fit(model, x, init=start.replace(components=shrink_components(start.components)))


def shrink_components(components):
    means = components.means.at[:, 0].set(np.arange(2.0, 6))
    return components.replace(means=means, covariances=components.covariances / 10)


def test_parameters_of_another_structure_are_refused():
    params = init_from_partition(mixture(3), IRIS, SPECIES)
    with pytest.raises(ValueError, match="must have the structure EVV"):
        jaxem.log_likelihood(mixture(3, "EVV"), params, IRIS)
