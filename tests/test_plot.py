"""The content of each plot, read back from its axes."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from support import FAITHFUL, POISSON_MIXTURE, approx, death_notices, death_start, key, mixture

import jaxem
from jaxem import families, plot
from jaxem.selection.table import Row, Table

NAMES = ["cost in $ or $^", "_wait"]
FRAME = pd.DataFrame(FAITHFUL, columns=NAMES)
MEANS, COVARIANCES = np.array([[2.0, 55], [4.3, 80]]), np.array([[[0.1, 0.4], [0.4, 34]]] * 2)
GAUSSIANS = families.GaussianParams(MEANS, COVARIANCES)
PARAMS = jaxem.MixtureParams([0.4, 0.6], GAUSSIANS)


@pytest.fixture
def ax():
    yield (figure := Figure()).subplots()
    figure.draw_without_rendering()  # Raises if a name was parsed as mathtext.


def test_ellipses_are_at_one_and_two_standard_deviations(ax):
    assert plot.ellipses(mixture(2), PARAMS, FRAME, columns=NAMES[::-1], ax=ax) is ax
    assert [ax.get_ylabel(), ax.get_xlabel()] == NAMES
    for index, line in enumerate(ax.lines):
        offsets = line.get_xydata()[:, ::-1] - MEANS[index // 2]
        squares = np.sum(offsets @ np.linalg.inv(COVARIANCES[0]) * offsets, axis=1)
        assert squares == approx((1 + index % 2) ** 2)
    assert len(ax.lines) == 4 and sum(len(dots.get_offsets()) for dots in ax.collections) == 272
    with pytest.raises(ValueError, match="choose 2 of"):
        plot.ellipses(mixture(2), PARAMS, FRAME, columns=(0, "height"), ax=ax)


def test_plots_use_the_names_of_the_parameters(ax):
    params = jaxem.em_step(mixture(2), PARAMS, FRAME)
    plot.ellipses(mixture(2), params, FRAME[NAMES[::-1]], ax=ax)
    assert [ax.get_xlabel(), ax.get_ylabel()] == NAMES
    points = np.vstack([np.asarray(dots.get_offsets()) for dots in ax.collections])
    assert points.sum(axis=0) == approx(FAITHFUL.sum(axis=0))
    for function in (plot.ellipses, plot.density, plot.states):
        with pytest.raises(ValueError, match="x has no column '_wait'"):
            function(mixture(2), params, FRAME[NAMES[:1]], ax=ax)


@pytest.mark.slow
def test_rotated_loadings_keep_the_fitted_names(ax):
    frame = FRAME.assign(total=FAITHFUL.sum(axis=1) ** 2)
    rotation = jaxem.rotate(jaxem.init(jaxem.FactorAnalysis(1), frame, key()))
    for data in (None, frame.iloc[:, ::-1]):
        plot.loadings(rotation, data, ax=ax)
        assert [label.get_text() for label in ax.get_yticklabels()] == list(frame)


def test_density_plot_matches_marginal_density(ax):
    x, y = plot.density(mixture(2), PARAMS, FRAME, columns="_wait", ax=ax).lines[0].get_data()
    assert y == approx(stats.norm.pdf(x[:, None], MEANS[:, 1], 34**0.5) @ [0.4, 0.6])
    x, y = plot.density(POISSON_MIXTURE, death_start(), death_notices(), ax=ax).lines[1].get_data()
    assert list(x) == list(range(10))
    assert y == approx(stats.poisson.pmf(x[:, None], [1, 2.5]) @ [0.3, 0.7])


def test_integer_columns_are_indices_and_categories_are_tick_labels(ax):
    frame = pd.DataFrame({1: pd.Categorical(["no", NAMES[0]], ["no", NAMES[0]]), 0: [0, 1]})
    params = jaxem.MixtureParams([1.0], families.BinomialParams([[0.2, 0.9]]))
    plot.density(jaxem.Mixture(families.Bernoulli(), 1), params, frame, columns=0, ax=ax)
    assert ax.lines[0].get_ydata() == approx(np.array([0.8, 0.2]))
    assert [label.get_text() for label in ax.get_xticklabels()] == ["no", NAMES[0]]


def test_states_shade_the_viterbi_path(ax):
    model, parts = jaxem.HMM(families.Gaussian(), 2), [FRAME[:30], FRAME[30:50]]
    params = jaxem.HMMParams([0.5, 0.5], np.full((2, 2), 0.5), GAUSSIANS)
    plot.states(model, params, parts, sequence=1, ax=ax)
    spans = [bar.get_extents().intervalx for bar in ax.collections[1].get_paths()]
    shaded = [any(low < step < high for low, high in spans) for step in range(20)]
    assert shaded == list(FAITHFUL[30:50, 0] > 3)
    assert ax.lines[0].get_ydata() == approx(FAITHFUL[30:50, 0])


def test_convergence_and_optima_plots_show_every_restart(ax):
    result = jaxem.fit(mixture(3), FAITHFUL, key=key(), n_restarts=8, method=jaxem.EM())
    lines = plot.convergence(result, ax=ax).lines
    assert len(lines) == 9 and len(lines[-1].get_ydata()) == result.n_iter + 1
    assert lines[2].get_ydata()[0] == approx(result.objective - result.restarts.history[2, 0])
    ax.clear()
    assert sum(bar.get_width() for bar in plot.optima(result, ax=ax).patches) == 8
    assert ax.get_yticklabels()[0].get_text() == f"{result.objective:.3f}"


def test_selection_plot_omits_invalid_fits(ax):
    rows = [Row(NAMES[0], 10.0 - k, 0, 1, "converged", mixture(k)) for k in (3, 2, 1)]
    rows.append(Row("bad", 0.0, 0, 1, "spurious", mixture(4)))
    line = plot.selection(Table(rows, "bic"), ax=ax).lines[0]
    assert line.get_xydata().tolist() == [[1, 9], [2, 8], [3, 7]]
    ax.clear()
    plot.selection(Table(rows[2:], "bic"), ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == NAMES[:1]


def test_loadings_are_standardised(ax):
    params = jaxem.FactorParams([0.0, 0.0], [[3.0], [-4.0]], [16.0, 9.0])
    image = plot.loadings(params, FRAME, ax=ax).images[0]
    assert list(image.get_array().ravel()) == approx([0.6, -0.8])
    assert [label.get_text() for label in ax.get_yticklabels()] == NAMES


def test_comparison_has_a_line_for_each_run(ax):
    methods = dict.fromkeys(NAMES, jaxem.EM())
    runs = jaxem.compare(POISSON_MIXTURE, death_notices(), methods, init=death_start(), max_iter=9)
    line = plot.comparison(runs, ax=ax).lines[1]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == NAMES
    assert list(line.get_xdata()) == list(range(1, 11))
    assert line.get_ydata()[0] == approx(np.ptp(runs["_wait"][0].objective))
