"""Plots of convergence, restarts and model selection."""

from collections import defaultdict
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from jaxem.diagnostics.compare import Comparison
from jaxem.diagnostics.elbo import Decomposition
from jaxem.families.gaussian.family import Gaussian
from jaxem.fitting.result import FitResult
from jaxem.plot.text import add_legend, label_axes, label_rows
from jaxem.selection.select import Selection
from jaxem.selection.table import Row, Table, describe_model

_OBJECTIVE_GAP_LABEL = "nats below the best objective"


def convergence(result: FitResult, *, ax: Axes | None = None) -> Axes:
    """Plot the best objective of `result` minus each iteration's, with other restarts in grey."""
    ax, history = ax or plt.gca(), np.atleast_2d(result.history)
    restart_histories = (
        history[:0] if result.restarts is None else np.atleast_2d(result.restarts.history)
    )
    best_objective = np.nanmax(np.asarray(result.objective))
    for runs, style in (
        (restart_histories, {"color": "0.7", "linewidth": 0.8}),
        (history, {"marker": "."}),
    ):
        for run in runs:
            ax.semilogy(_compute_objective_gaps(best_objective, run[~np.isnan(run)]), **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return label_axes(ax, "iteration", _OBJECTIVE_GAP_LABEL)


def comparison(runs: Comparison, *, against: str = "passes", ax: Axes | None = None) -> Axes:
    """Plot the best objective minus each method's objective, for `runs` from `jaxem.compare`.

    `against` selects the horizontal axis: ``"passes"`` over the data, or ``"seconds"``.
    """
    if against not in ("passes", "seconds"):
        raise ValueError(f'against is {against!r}; choose "passes" or "seconds".')
    ax, lines = ax or plt.gca(), {}
    best_objective = max(trace.objective.max() for traces in runs.values() for trace in traces)
    for index, (name, traces) in enumerate(runs.items()):
        for trace in traces:
            differences = _compute_objective_gaps(best_objective, trace.objective)
            (lines[name],) = ax.loglog(getattr(trace, against), differences, color=f"C{index}")
    add_legend(ax, lines)
    return label_axes(
        ax, "passes over the data" if against == "passes" else against, _OBJECTIVE_GAP_LABEL
    )


def _compute_objective_gaps(best: Any, objectives: NDArray[Any]) -> NDArray[Any]:
    """Return `best - objectives`, floored at one ulp of ``|best| + 1`` for use on a log scale."""
    return np.maximum(best - objectives, np.spacing(np.abs(best) + 1))


def decomposition(path: Decomposition, *, ax: Axes | None = None) -> Axes:
    """Plot ln p, the ELBO and their KL divergence gap, for `path` from `jaxem.half_steps`."""
    ax, steps = ax or plt.gca(), np.arange(len(path.elbo))
    ax.plot(steps, path.log_likelihood, "o-", label="ln p(x|θ)")
    ax.plot(steps, path.elbo, "s--", markersize=4, label="L(q,θ)")
    ax.fill_between(steps, path.elbo, path.elbo + path.kl, color="C2", alpha=0.3, label="KL")
    ax.set_xticks(steps, ["EM"[step % 2] for step in steps])
    ax.legend()
    return label_axes(ax, "after each half-step", "nats")


def optima(result: FitResult, *, ax: Axes | None = None) -> Axes:
    """Plot how many converged, valid runs reached each of the best 20 optima of `result`."""
    if result.optima is None or not (table := result.optima.table[:20]):
        raise ValueError("The result has no converged, valid run; print it to see how they ended.")
    ax, (objectives, start_counts) = ax or plt.gca(), zip(*table, strict=True)
    ax.bar_label(
        ax.barh(range(len(table)), start_counts, color=["C1"] + ["C0"] * len(objectives)), padding=2
    )
    label_rows(ax, [f"{objective:.3f}" for objective in objectives])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.margins(x=0.08)
    return label_axes(ax, "starts", "objective")


def selection(table: Table | Selection, *, ax: Axes | None = None) -> Axes:
    """Plot the score of each valid candidate in `table`.

    If the candidates differ in their number of components K, the scores are plotted against K.
    Otherwise the plot lists the best 20.
    """
    ax, table = ax or plt.gca(), table.table if isinstance(table, Selection) else table
    rows, kinds = [row for row in table if row.is_valid], defaultdict(list)
    for row in rows:
        kinds[_describe_candidate(row)].append((_get_component_count(row), row.score))
    sizes = [[size for size, _ in points] for points in kinds.values()]
    if any(
        None in kind_sizes or len(set(kind_sizes)) < len(kind_sizes) for kind_sizes in sizes
    ) or len(kinds) == len(rows):
        ax.scatter([row.score for row in rows[:20]], range(len(rows[:20])))
        label_rows(ax, [row.name for row in rows[:20]])
        return label_axes(ax, f"{table.criterion} (lower is better)", "")
    lines = {}
    for index, (kind, points) in enumerate(kinds.items()):
        style = "o-" if index < 10 else "s--"
        (lines[kind],) = ax.plot(*np.transpose(sorted(points)), style, markersize=4, linewidth=1)
    ax.plot(_get_component_count(rows[0]), rows[0].score, "ko", markersize=13, fillstyle="none")  # type: ignore[arg-type]
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(ax, lines, ncols=1 + len(lines) // 5, fontsize="small")
    return label_axes(ax, "K", f"{table.criterion} (lower is better)")


def _get_component_count(row: Row) -> int | None:
    return getattr(row.model, "n_labels", None)


def _describe_candidate(row: Row) -> str:
    family = getattr(row.model, "family", row.model)
    return family.covariance if type(family) is Gaussian else describe_model(family)
