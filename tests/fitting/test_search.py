"""The default search of `fit`, given only a PRNG key."""

import jax
import jax.extend
import numpy as np
import pytest
import support
from support import FAITHFUL, IRIS, MCLUST, approx, key, make_mixture_params, mixture

import jaxem


@pytest.mark.parametrize(
    ("case", "covariance", "dtype"),
    [
        ("faithful_k3", "full", np.float32),
        ("iris_k3", "full", np.float32),
    ],
)
@pytest.mark.slow
@pytest.mark.optimized
def test_every_seed_reaches_best_valid_maximum(case, covariance, dtype):
    x, best = IRIS if case == "iris_k3" else FAITHFUL, MCLUST[case][covariance]["best_loglik"]
    for seed in range(5):
        result = jaxem.fit(mixture(3, covariance), x, key=key(seed))
        assert result.converged
        assert result.log_likelihood == approx(best, abs=0.01)
        assert result.optima.table[0][0] == result.objective


def test_optima_table_counts_restarts_per_objective():
    result = jaxem.fit(mixture(3), FAITHFUL, key=key(), n_restarts=8)
    final_objectives, counts = np.unique(np.round(result.restarts.objective, 4), return_counts=True)
    assert len(final_objectives) > 1
    np.testing.assert_allclose(
        result.optima.table, np.column_stack([final_objectives, counts])[::-1], atol=1e-4
    )
    assert "optima (starts)" in str(result)


@pytest.mark.slow
def test_traced_search_matches_eager_search():
    def fit(key):
        result = jaxem.fit(mixture(3), FAITHFUL, key=key)
        return result.params, result.objective, result.status

    keys = jax.random.split(key(), 2)
    support.assert_trees_close(
        jax.jit(jax.vmap(fit))(keys), support.stack([fit(k) for k in keys]), 1e-5
    )


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [np.float32])
def test_search_finds_clusters_in_two_of_many_columns(dtype):
    labels = np.arange(600) % 4
    x = np.random.default_rng(0).standard_normal((600, 200))
    x[:, :2] += 12 * np.column_stack([labels % 2, labels // 2])
    for seed in range(3):
        means = jaxem.fit(mixture(4, "diagonal"), x, key=key(seed)).params.components.means
        assert {*map(tuple, np.round(means[:, :2] / 12).tolist())} == {
            (0, 0),
            (0, 1),
            (1, 0),
            (1, 1),
        }


@pytest.mark.slow
@pytest.mark.optimized
def test_subsample_search_recovers_many_groups():
    rng = np.random.default_rng(0)
    means = 7.0 * np.indices((5, 4)).reshape(2, -1).T + rng.standard_normal((20, 2)) / 2
    x = means[
        np.sort(rng.choice(20, 30_000, p=rng.dirichlet(np.full(20, 2))))
    ] + rng.standard_normal((30_000, 2))
    model = mixture(20, "spherical")
    expected = jaxem.fit(
        model, x, init=make_mixture_params(means, 1, "spherical"), method=jaxem.EM()
    ).objective
    for seed in range(3):
        result = jaxem.fit(model, x, key=key(seed))
        assert result.converged
        assert result.objective == approx(float(expected), abs=1e-3)


@pytest.mark.slow
@pytest.mark.optimized
def test_search_recovers_group_too_rare_for_uniform_subsample():
    for seed in range(3):
        x = support.make_two_groups(seed, 100_000)[0]
        x[500:512] += 60
        result = jaxem.fit(mixture(3), x, key=key(seed))
        assert result.converged
        assert result.params.weights[2] == approx(12e-5)


@pytest.mark.slow
@pytest.mark.optimized
def test_full_data_decide_for_rare_group_near_another():
    for seed in range(3):
        x, labels = support.make_two_groups(seed, 100_000)
        x[np.flatnonzero(labels == 0)[:60]] += [5.5, 0]
        means = jaxem.fit(mixture(3), x, key=key(seed)).params.components.means
        np.testing.assert_allclose(means, [[0, 0], [5.5, 0], [6, 6]], atol=0.6)


def count_data_passes(jaxpr, row_count):
    """Return the number of loops over chunks of the `row_count` rows, in any branch."""
    count = 0
    for equation in jaxpr.eqns:
        reads_rows = any(row_count in operand.aval.shape for operand in equation.invars)
        if reads_rows and equation.primitive.name == "scan" and equation.params["length"] > 100:
            count += 1
        else:
            inner_jaxprs = jax.extend.core.jaxprs_in_params(equation.params)
            count += sum(count_data_passes(inner, row_count) for inner in inner_jaxprs)
    return count


@pytest.mark.parametrize("dtype", [np.float32])
def test_traced_search_on_complete_data_has_at_most_six_passes(dtype):
    """They check redundancy, draw a coreset, run two kernels, rescore and examine singular runs."""
    data = jaxem.Data(np.random.default_rng(0).random((500_003, 4), dtype))
    jaxpr = jax.make_jaxpr(lambda data: jaxem.fit(mixture(8), data, key=key()))(data).jaxpr
    assert 2 <= count_data_passes(jaxpr, data.n_rows) <= 6


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_traced_array_adds_at_most_five_passes_for_missing_values(dtype):
    """One kernel completes the rows, and the others count observed values or mask empty rows."""
    x = jax.ShapeDtypeStruct((500_003, 4), dtype)
    jaxpr = jax.make_jaxpr(lambda x: jaxem.fit(mixture(8), x, key=key()))(x).jaxpr
    assert 6 < count_data_passes(jaxpr, 500_003) <= 11
