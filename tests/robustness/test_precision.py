"""Eager calls compute in float64 where float32 cannot resolve them, and only there."""

import io
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats as jax_stats
from scipy import stats
from support import (
    FAITHFUL,
    approx,
    key,
    log_likelihood,
    make_mixture_params,
    mixture,
    record_compilations,
)

import jaxem
from jaxem import families
from jaxem.core.resolution import has_unresolved_data
from jaxem.data.host_rows import HostRows
from jaxem.sklearn import GaussianMixture

EPOCH = 1.7e9
ROW_COUNT = 120
LABELS = np.arange(ROW_COUNT) // 10 % 2
NOISE = np.random.default_rng(0).standard_normal((ROW_COUNT, 3))

# Two bursts of events, a day apart. The float32 spacing at `EPOCH` is 128 s.
OFFSETS = 86400.0 * LABELS[:, None] + 5 * (NOISE + NOISE[:, ::-1] / 2 + NOISE[:, :1])
TIMESTAMPS = EPOCH + OFFSETS
COORDINATES = np.array([[40.7, -74.0, 10], [35.7, 139.7, 40]])[LABELS] + NOISE * [1e-5, 1e-5, 1]
START_TIMES = EPOCH + 3e7 * stats.norm.cdf(NOISE[:, 0])
INTERVALS = np.column_stack(
    [START_TIMES, START_TIMES + 600 * (1 + LABELS) + 30 * NOISE[:, 1], NOISE[:, 2]]
)
ORDINARY = 6.0 * LABELS[:, None] + NOISE


def add_sentinel(value):
    x = NOISE.copy()
    x[7] = value
    return x


def compute_normal_maximum(x):
    """Return the maximum log-likelihood of one Gaussian, from a QR factorisation in float64."""
    x = np.asarray(x, float)
    x = x - x[0]
    deviations = np.abs(np.diag(np.linalg.qr(x - x.mean(axis=0), mode="r"))) / len(x) ** 0.5
    return -len(x) * np.sum(np.log(deviations * np.sqrt(2 * np.pi * np.e)))


def compute_mixture_maximum(x):
    """Return the maximum log-likelihood of two Gaussians that `LABELS` separate completely."""
    return sum(compute_normal_maximum(x[k == LABELS]) for k in (0, 1)) - len(x) * np.log(2)


def assert_float64(tree, dtype):
    """Assert that the leaves are float64: NumPy arrays in float32 mode, otherwise JAX arrays."""
    for leaf in jax.tree.leaves(tree):
        assert leaf.dtype == np.float64
        assert isinstance(leaf, np.ndarray if dtype == np.float32 else jax.Array)


def assert_same_partition(labels):
    assert np.array_equal(np.asarray(labels) == labels[0], LABELS[0] == LABELS)


def fit_mixture(data, **options):
    return jaxem.fit(mixture(2), data, key=key(), n_restarts=4, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "x",
    [
        TIMESTAMPS,
        np.rint(TIMESTAMPS).astype(np.int64),
        COORDINATES,
        1e20 * ORDINARY,
        1e-20 * ORDINARY,
    ],
    ids=["timestamps", "integers", "coordinates", "huge", "tiny"],
)
def test_mixture_reaches_closed_form(x, dtype):
    result = fit_mixture(x)
    assert result.converged
    assert_float64(result.params, dtype)
    assert result.log_likelihood == approx(compute_mixture_maximum(x), abs=1e-3)
    assert_same_partition(jaxem.predict(mixture(2), result.params, x))


@pytest.mark.slow
def test_duration_separates_start_and_end_times(dtype):
    durations = INTERVALS - INTERVALS[:, :1] * [[0, 1, 0]]
    start = make_mixture_params([[EPOCH, 600, 0], [EPOCH, 1200, 0]], np.array([[1e15, 1e3, 1]]))
    shear = np.array([[1.0, 0, 0], [1, 1, 0], [0, 0, 1]])
    means, covariances = jax.tree.leaves(start.components)
    components = families.GaussianParams(means @ shear.T, shear @ covariances @ shear.T)
    result = jaxem.fit(mixture(2), INTERVALS, init=start.replace(components=components))
    assert result.flags.rank == 3
    assert result.log_likelihood == approx(compute_mixture_maximum(durations), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("source_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sentinel", [999, 9999, 1e5, 1e7])
def test_normal_with_sentinel_row_reaches_closed_form(sentinel, source_dtype, dtype):
    x = add_sentinel(sentinel).astype(source_dtype)
    model = jaxem.MultivariateNormal()
    result = jaxem.fit(model, x, key=key(), n_restarts=1)
    assert result.converged
    assert result.flags.rank == 3
    assert result.log_likelihood == approx(compute_normal_maximum(x), abs=0.1)
    assert jaxem.log_likelihood(model, result.params, x) == approx(result.log_likelihood, abs=0.1)


@pytest.mark.slow
def test_sentinel_beyond_float64_is_refused(dtype):
    with pytest.raises(ValueError, match="outlier so large"):
        jaxem.fit(jaxem.MultivariateNormal(), add_sentinel(1e10), key=key(), n_restarts=1)


@pytest.mark.slow
def test_collapse_that_rounding_causes_is_refitted(dtype):
    """One component is a plane with a residual that a float32 covariance cannot hold."""
    x = ORDINARY.copy()
    x[LABELS == 1, 2] = (x[:, 0] + x[:, 1] + 1e-4 * x[:, 2])[LABELS == 1]
    assert fit_mixture(x).log_likelihood == approx(compute_mixture_maximum(x), abs=0.01)


def compute_two_means_log_joint(params, x, z):
    return jax_stats.norm.logpdf(x, params["means"][z], params["scale"]).sum() - np.log(2)


def draw_two_means(data, key):
    return {"means": jnp.stack([data.x.min(), data.x.max()]), "scale": 10.0}


SHIFT_EQUIVARIANT = {
    "StudentT": jaxem.Mixture(families.StudentT(5, "diagonal"), 2),
    "FactorAnalyzer": jaxem.Mixture(families.FactorAnalyzer(1, "spherical"), 2),
    "HMM": jaxem.HMM(families.Gaussian("diagonal"), 2),
    "VariationalMixture": jaxem.VariationalMixture(families.Gaussian("diagonal"), 2),
    "DiscreteLatent": jaxem.DiscreteLatent(
        compute_two_means_log_joint, 2, {"scale": "positive"}, draw_two_means
    ),
    "FactorAnalysis": jaxem.FactorAnalysis(1, "spherical"),
    "LinearGaussianSSM": jaxem.LinearGaussianSSM(1, emission_noise="diagonal"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIFT_EQUIVARIANT)
def test_fit_to_timestamps_equals_fit_to_offsets(name, dtype):
    model = SHIFT_EQUIVARIANT[name]
    # Unaccelerated EM compiles faster, but converges too slowly for a state-space model.
    method = None if name == "LinearGaussianSSM" else jaxem.EM()
    options = {"key": key(), "n_restarts": 1, "tol": 1e-6, "method": method}
    offsets = OFFSETS - 86400 * LABELS[:, None] * (name in ("FactorAnalysis", "LinearGaussianSSM"))
    result = jaxem.fit(model, EPOCH + offsets, **options)
    with jax.enable_x64(True):
        expected = float(jaxem.fit(model, offsets, **options).log_likelihood)
    assert result.converged
    assert_float64(result.params, dtype)
    assert result.log_likelihood == approx(expected, abs=0.01)
    assert jaxem.log_likelihood(model, result.params, EPOCH + offsets) == approx(expected, abs=0.01)
    if name != "DiscreteLatent":
        assert_float64(jaxem.sample(model, result.params, key(), 2)[0], dtype)


@pytest.mark.slow
def test_gamma_resolves_narrow_component(dtype):
    x = 1e6 + NOISE[:, 0]
    result = jaxem.fit(jaxem.Mixture(families.Gamma(), 1), x, key=key(), n_restarts=1)
    assert result.converged
    assert result.log_likelihood == approx(compute_normal_maximum(x[:, None]), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("span", [60, 3e7])
def test_regression_on_timestamps_matches_least_squares(span, dtype):
    seconds = span * stats.norm.cdf(NOISE[:, 0])
    y = seconds + NOISE[:, 1]
    model = jaxem.Mixture(families.LinearRegression(), 1)
    result = jaxem.fit(model, jaxem.Data(y, covariates=EPOCH + seconds), key=key(), n_restarts=1)
    residuals = y - np.polynomial.Polynomial.fit(seconds, y, 1)(seconds)
    assert result.converged
    assert result.params.components.variances[0] == approx(residuals.var(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.parametrize("saving", ["savez", "pickle"])
def test_saved_parameters_compute_in_float64(saving, dtype):
    params = fit_mixture(TIMESTAMPS).params
    if saving == "pickle":
        params = pickle.loads(pickle.dumps(params))
    else:
        np.savez(file := io.BytesIO(), *jax.tree.leaves(params))
        file.seek(0)
        like = jax.eval_shape(jaxem.init, mixture(2), jaxem.Data(TIMESTAMPS), key())
        params = jax.tree.unflatten(jax.tree.structure(like), np.load(file).values())
    row = TIMESTAMPS[:1]
    assert jaxem.log_likelihood(mixture(2), params, row) == approx(log_likelihood(params, row))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_manual_steps_stay_in_float64(dtype):
    params = make_mixture_params(TIMESTAMPS[[0, 10]], variance=1e9)
    for _ in range(8):
        stats, _ = jaxem.e_step(mixture(2), params, TIMESTAMPS)
        params = jaxem.m_step(mixture(2), params, stats)
    assert log_likelihood(params, TIMESTAMPS) == approx(compute_mixture_maximum(TIMESTAMPS))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.parametrize("container", ["Data", "frame", "stream"])
def test_containers_keep_float64_precision(container, dtype):
    frame = pd.DataFrame(TIMESTAMPS, columns=["opened", "sent", "closed"])
    batches = [jaxem.Data(TIMESTAMPS[:60]), jaxem.Data(TIMESTAMPS[60:])]
    data = {"Data": jaxem.Data(TIMESTAMPS), "frame": frame, "stream": jaxem.Stream(batches)}
    result = fit_mixture(data[container])
    assert result.log_likelihood == approx(compute_mixture_maximum(TIMESTAMPS), abs=1e-3)
    assert ("closed" in repr(result)) == (container == "frame")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_comparisons_of_models_and_methods_use_float64(dtype):
    expected = compute_mixture_maximum(TIMESTAMPS)
    selection = jaxem.select([mixture(2)], TIMESTAMPS, key=key())
    assert selection.table[0].log_likelihood == approx(expected, abs=1e-3)
    assert_float64(selection.result.params, dtype)
    methods = {"Anderson": jaxem.Anderson()}
    runs = jaxem.compare(
        mixture(2), TIMESTAMPS, methods, init=make_mixture_params(TIMESTAMPS[[0, 10]], 25)
    )
    assert runs["Anderson"][0].objective[-1] == approx(expected, abs=1e-3)
    assert_float64(runs["Anderson"][0].result.params, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_bootstrap_resolves_standard_error_of_timestamps(dtype):
    model, x = jaxem.MultivariateNormal("diagonal"), EPOCH + NOISE
    params = jaxem.NormalParams(x.mean(axis=0), x.var(axis=0))
    samples = jaxem.bootstrap(model, params, x, key(), 200, method=jaxem.EM())
    assert samples.params.mean.std(axis=0) == approx(x.std(axis=0) / ROW_COUNT**0.5, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_estimator_resolves_float32_sentinel_row(dtype):
    x = add_sentinel(1e5).astype(np.float32)
    estimator = GaussianMixture(n_init=1, random_state=0).fit(x)
    assert ROW_COUNT * estimator.score(x) == approx(compute_normal_maximum(x), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_discarded_attempt_does_not_warn(dtype):
    with warnings.catch_warnings(record=True, action="always") as records:
        jaxem.fit(jaxem.MultivariateNormal(), add_sentinel(1e5), key=key(), n_restarts=1, tol=0)
        fit_mixture(TIMESTAMPS, tol=0.0)
    assert not records


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.parametrize(
    "x",
    [
        ORDINARY,
        ORDINARY + 1e4,
        np.column_stack([ORDINARY[:, :2], np.full(ROW_COUNT, 0.1)]),
        np.column_stack([ORDINARY[:, :2], ORDINARY[:, :2].sum(axis=1)]),
        np.where(LABELS[:, None], 0.3, 6 + NOISE),
    ],
    ids=["plain", "offset", "constant", "total", "point-mass"],
)
def test_data_that_float32_resolves_stay_in_float32(x, dtype):
    result = fit_mixture(x)
    assert result.converged
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(result.params))


@pytest.mark.parametrize("dtype", [np.float32])
def test_ordinary_numpy_parameters_compute_in_float32(dtype):
    params = make_mixture_params([[2.0, 55], [4.1, 80]], 1 / 3)
    expected = jaxem.log_likelihood(mixture(2), jax.tree.map(np.float32, params), FAITHFUL)
    with record_compilations() as compiled:
        actual = jaxem.log_likelihood(mixture(2), params, FAITHFUL)
    assert not compiled
    assert isinstance(actual, jax.Array)
    assert actual == expected


@pytest.mark.parametrize("offset", [0, 30, 3e3])
def test_resolution_check_accepts_ordinary_samples(offset):
    generator = np.random.default_rng(1)
    for _ in range(20):
        values = generator.standard_normal((512, 4))
        samples = [values, values.round(1), np.exp(values), values[::8].repeat(8, axis=0)]
        assert not any(has_unresolved_data(HostRows(offset + sample)) for sample in samples)


def test_resolution_check_detects_narrow_cluster_in_uniform_background():
    generator = np.random.default_rng(2)
    seconds = np.append(generator.uniform(0, 30 * 86400, 470), generator.normal(1e6, 20, 40))
    assert has_unresolved_data(HostRows(EPOCH + seconds[:, None]))


@pytest.mark.parametrize("dtype", [np.float32])
def test_ragged_sequences_of_timestamps_are_screened(dtype):
    model = jaxem.HMM(families.Gaussian("diagonal"), 2)
    sequences = [TIMESTAMPS[:50, 0], TIMESTAMPS[50:, 0]]
    assert_float64(jaxem.init(model, sequences, key()), dtype)
