import jax
import numpy as np
import pytest
from scipy import stats
from support import key

from jaxem.algorithms.seeding import draw_uniform, seed_partition, standardize_columns


def draw_partitions(x, weights, k, spread_out):
    draw = jax.jit(
        jax.vmap(
            lambda key, x, w: seed_partition(
                key, standardize_columns(x, w), w, k, spread_out=spread_out
            ),
            (0, None, None),
        )
    )
    return np.asarray(draw(jax.random.split(key(), 200), x, weights))


def test_kmeans_plus_plus_finds_separated_groups_in_any_units():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(6), 30)
    x = 30 * np.column_stack([groups % 3, groups // 3]) + rng.standard_normal((180, 2))
    assignments = draw_partitions(x, np.ones(180), 6, True)
    exact = [len(set(zip(labels, groups, strict=True))) == 6 for labels in assignments]
    assert np.mean(exact) > 0.97
    np.testing.assert_array_equal(
        draw_partitions(x * [1e6, 1e-3] + 5, np.ones(180), 6, True), assignments
    )


@pytest.mark.parametrize("spread_out", [True, False])
def test_seeds_are_distinct_rows_of_positive_weight(spread_out):
    x = np.r_[1e3, np.zeros(50), 1, 2][:, None]
    for labels in draw_partitions(x, np.r_[0, np.ones(52)], 3, spread_out):
        assert len(set(labels[-3:])) == 3


def test_uniform_draws_are_uniform_and_uncorrelated():
    draws = np.asarray(
        jax.vmap(lambda seed: draw_uniform(key(seed), 3, 3).ravel())(np.arange(20_000))
    )
    assert min(stats.kstest(column, "uniform").pvalue for column in draws.T) > 1e-3
    np.testing.assert_allclose(np.corrcoef(draws[1:].T, draws[:-1].T), np.eye(18), atol=0.03)
