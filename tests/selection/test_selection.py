"""Model selection and the likelihood-ratio test."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import (
    FAITHFUL,
    IRIS,
    POISSON_MIXTURE,
    ROOT,
    SMALL_GRID,
    approx,
    death_notices,
    get_covariance_matrices,
    key,
    log_likelihood,
    make_two_groups,
    mixture,
    record_compilations,
)
from support.sequences import hmm, simulate_regimes

import jaxem
from jaxem.families import COVARIANCES, LinearRegression, Poisson

REFERENCE = json.loads((ROOT / "data/structures.json").read_text())
GRID = [mixture(k, name) for k in range(1, 10) for name in COVARIANCES]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("case", "dtype"), [("faithful", np.float32), pytest.param("iris", np.float64, marks=slow)]
)
@pytest.mark.optimized
@pytest.mark.slow
def test_select_matches_or_improves_on_mclust_bic(case, dtype):
    x, expected = FAITHFUL if case == "faithful" else IRIS, REFERENCE[f"{case}_bic"]
    with record_compilations() as compiled:
        model, result, table = jaxem.select(GRID, x, key=key())
    assert len(compiled) < 40
    assert (model.family.covariance, model.n_components) == (expected["model"], expected["K"])
    assert result.converged
    assert not result.flags.spurious.any()
    bic = table[0].n_parameters * np.log(len(x)) - 2 * log_likelihood(result.params, x)
    assert table[0].score == approx(bic, abs=0.01)
    assert bic < 0.01 - expected["bic_mclust"]
    # With many components, either library may find the higher maximum.
    scores = {row.name: row.score for row in table}
    grid_scores = np.array(
        [scores[f"Mixture(Gaussian('{m.family.covariance}'), {m.n_components})"] for m in GRID]
    )
    excess = grid_scores + np.array(expected["bic_table"], float).ravel()
    assert np.nanmax(excess[: 3 * len(COVARIANCES)]) < 0.05
    assert np.sum(excess < -0.05) > 4 * np.sum(excess > 0.05)
    assert len(pd.DataFrame(table)) == len(GRID)


@slow
@pytest.mark.parametrize("criterion", ["icl", "aic"])
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.optimized
def test_select_scores_match_icl_and_aic(criterion, dtype):
    x = make_two_groups(n=len(FAITHFUL))[0]
    model, result, table = jaxem.select(SMALL_GRID, x, key=key(), criterion=criterion)
    expected = getattr(jaxem, criterion)(model, result.params, x)
    assert table[0].score == approx(expected, abs=1e-3)
    assert max((row for row in table if row.is_valid), key=lambda row: row.score).model == mixture(
        1
    )


@slow
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.optimized
def test_selected_result_describes_the_search(dtype):
    result = jaxem.select(SMALL_GRID, FAITHFUL, key=key()).result
    history = np.asarray(result.history)[: result.n_iter + 1]
    assert history[-1] == result.objective > history[0] + 0.5
    assert np.diff(history).min() > -0.01
    assert np.isnan(result.history[result.n_iter + 1])
    assert result.passes[result.n_iter] == result.n_evaluations
    best_objective, start_count = result.optima.table[0]
    assert best_objective == approx(float(result.objective), abs=0.01)
    assert start_count > 1


@slow
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.optimized
def test_held_out_rows_are_scored(dtype):
    x, held_out = make_two_groups(n=len(FAITHFUL))[0], make_two_groups(1)[0]
    _, result, table = jaxem.select(
        SMALL_GRID, x, key=key(), criterion="held-out", held_out=held_out
    )
    assert table[0].score == approx(-2 * log_likelihood(result.params, held_out), abs=0.1)


@slow
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.optimized
def test_cross_validated_score_exceeds_training_score(dtype):
    x = make_two_groups(n=len(FAITHFUL))[0]
    _, result, table = jaxem.select(SMALL_GRID, x, key=key(), criterion="held-out", n_folds=3)
    rows = {row.model.n_components: row for row in table}
    assert rows[2].score < rows[1].score - 100
    # The expected optimism is 2.5 times the 11 parameters, for training sets of two thirds.
    assert 0 < rows[2].score + 2 * rows[2].log_likelihood < 60
    assert table[0].score > -2 * result.log_likelihood


@slow
def test_select_chooses_two_poissons_for_weighted_counts():
    models = {f"K={k}": jaxem.Mixture(Poisson(), k) for k in (1, 2, 3)}
    selection = jaxem.select(models, death_notices(), key=key())
    assert selection.table[0].name == "K=2"
    assert selection.result.log_likelihood == approx(-1989.945859883, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.optimized
def test_select_recovers_hmm_among_hmms_and_mixtures(dtype):
    models = [hmm(k, name) for k in (1, 2, 3, 4) for name in ("EII", "VVI")] + SMALL_GRID
    model = jaxem.select(models, simulate_regimes(n=len(FAITHFUL), k=3)[0], key=key()).model
    assert (model.n_states, model.family.covariance) == (3, "EII")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_select_recovers_factor_count(dtype):
    """The shapes are those of the notebook on factor analysis, which shares the programs."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2)) @ rng.normal(size=(2, 9)) + rng.normal(size=(400, 9))
    assert jaxem.select(map(jaxem.FactorAnalysis, (2, 3)), x, key=key()).model.n_factors == 2


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [np.float32])
def test_select_rejects_component_on_repeated_rows(dtype):
    x = np.vstack([FAITHFUL[:-6], np.tile([[3.0, 95.0]], (6, 1))])
    _, result, _ = jaxem.select(GRID, x, key=key())
    assert not (result.flags.at_bound | result.flags.spurious).any()


@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.optimized
@pytest.mark.slow
def test_select_rejects_collapsed_fits_on_rounded_data(dtype):
    result = jaxem.select(GRID, np.round(FAITHFUL), key=key()).result
    assert np.linalg.eigvalsh(get_covariance_matrices(result.params)).min() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_incompatible_model_is_listed_with_reason(dtype):
    models = [
        mixture(2),
        jaxem.Mixture(LinearRegression(), 2),
        jaxem.FactorAnalysis(1),
    ]
    _, regression, factors = jaxem.select(models, FAITHFUL, key=key(), criterion="icl").table
    assert "has one response" in regression.status
    assert "ICL needs labels" in factors.status


def test_invalid_select_arguments_raise():
    with pytest.raises(ValueError, match="criterion is 'dic'"):
        jaxem.select(GRID, FAITHFUL, key=key(), criterion="dic")
    with pytest.raises(TypeError, match="must be a list"):
        jaxem.select(GRID[0], FAITHFUL, key=key())
    with pytest.raises(ValueError, match="2 distinct rows"):
        jaxem.select([mixture(3), mixture(4)], FAITHFUL[:2], key=key())


@pytest.mark.slow
@pytest.mark.optimized
def test_likelihood_ratio_test_has_nominal_level_and_power():
    samples = np.random.default_rng(0).normal(size=(300, 60))
    samples[200:, :30] += 5

    def p_value(sample_and_key):
        models = mixture(1, "spherical"), mixture(2, "spherical")
        return jaxem.likelihood_ratio_test(*models, *sample_and_key, 19, n_restarts=2).p_value

    p = np.asarray(jax.lax.map(p_value, (samples, jax.random.split(key(), 300))))
    for level in (0.05, 0.2, 0.5):
        assert stats.binomtest(int(np.sum(p[:200] < level + 1e-9)), 200, level).pvalue > 0.01
    assert np.mean(p[200:] < 0.051) > 0.9


@pytest.mark.slow
def test_death_notices_likelihood_ratio_matches_reference():
    null = jaxem.Mixture(Poisson(), 1)
    test = jaxem.likelihood_ratio_test(null, POISSON_MIXTURE, death_notices(), key(), 49)
    x, counts = np.asarray(death_notices().x), np.asarray(death_notices().weights)
    null_log_likelihood = counts @ stats.poisson.logpmf(x, np.average(x, weights=counts))
    assert test.statistic == approx(2 * (-1989.945859883 - null_log_likelihood), abs=0.02)
    assert test.p_value == approx(1 / 50)
