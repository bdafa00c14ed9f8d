"""Plots of fitted models. A column is selected by its index, or by its name if that is a string."""

from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from numpy.typing import NDArray

from jaxem.core.boundary import public_call
from jaxem.core.calls import map_rows, validate_data
from jaxem.core.model import Model
from jaxem.core.names import match_column_names
from jaxem.core.protocols import Posterior, Prediction
from jaxem.data.container import Data, as_data
from jaxem.data.schema import get_names, get_schema
from jaxem.families.discrete.multinomial import Multinomial
from jaxem.functions import score_samples
from jaxem.models.factor.model import FactorParams
from jaxem.models.factor.rotation import Rotation
from jaxem.models.variational.model import VariationalParams
from jaxem.plot.text import add_legend, label_axes, label_rows
from jaxem.utils.struct import PyTree


@public_call
def ellipses(
    model: Model, params: PyTree, data: Any, *, columns: Any = (0, 1), ax: Axes | None = None
) -> Axes:
    """Plot two `columns` of `data`, coloured by label, with each component's 1σ and 2σ contours.

    The components must be Gaussian or Student t.
    """
    ax, data = ax or plt.gca(), validate_data(model, data)
    pair, gaussians = _resolve_column_indices(data, columns, (2,)), _get_component_moments(params)
    labels = np.asarray(map_rows(Prediction.predict, model, params, data))
    used, angle = np.asarray(data.row_weights) > 0, np.linspace(0, 2 * np.pi, 200)
    for k, (mean, covariance) in enumerate(gaussians):
        if not (row_mask := used & (labels == k)).any() and isinstance(params, VariationalParams):
            continue  # The variational fit has left this component empty.
        matrix = covariance if covariance.ndim == 2 else covariance * np.eye(len(mean))
        root = np.linalg.cholesky(matrix[np.ix_(pair, pair)])
        x_values, y_values = np.asarray(data.x)[row_mask][:, pair].T
        ax.scatter(x_values, y_values, s=8, color=f"C{k}", alpha=0.5)
        for radius in (1, 2):
            outline = mean[pair, None] + radius * root @ [np.cos(angle), np.sin(angle)]
            ax.plot(*outline, color=f"C{k}", linewidth=2 / radius)
    return label_axes(ax, *(_label_column(data, j) for j in pair))


def _get_component_moments(params: PyTree) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """Return the mean and covariance, or the location and scale, of each component of `params`."""
    components = jax.tree.map(lambda leaf: np.asarray(leaf, float), params)
    components = getattr(components, "components", getattr(components, "emissions", components))
    for names in (("means", "covariances"), ("locations", "scales"), ("mean", "covariance")):
        if all(hasattr(components, name) for name in names):
            centres, matrices = (getattr(components, name) for name in names)
            return (
                [(centres, matrices)]
                if centres.ndim == 1
                else [*zip(centres, matrices, strict=True)]
            )
    raise TypeError(f"Ellipses need Gaussian or t components, not {type(components).__name__}.")


@public_call
def density(
    model: Model, params: PyTree, data: Any, *, columns: Any = None, ax: Axes | None = None
) -> Axes:
    """Plot the density of one column over a histogram, or of two as contours over a scatter plot.

    `columns` defaults to the first two columns of `data`. The other columns are marginalised out.
    """
    ax, data = ax or plt.gca(), validate_data(model, data)
    if data.steps is not None or data.covariates is not None or data.trials is not None:
        raise ValueError("A density needs independent rows, with no covariates or trials.")
    if isinstance(getattr(model, "family", None), Multinomial):
        raise ValueError("A Multinomial gives no density to some columns without the others.")
    d, weights = data.x.shape[1], np.asarray(data.row_weights)
    indices = _resolve_column_indices(
        data, range(min(d, 2)) if columns is None else columns, (1, 2)
    )
    x = np.asarray(data.x)[:, indices]
    used = (weights > 0) & ~np.isnan(x).any(axis=1)
    if not used.any():
        raise ValueError("No row has all of those columns observed.")
    x, weights = x[used], weights[used]
    axes = [
        _build_grid(model, params, data, j, values) for j, values in zip(indices, x.T, strict=True)
    ]
    grid = np.meshgrid(*axes)
    densities = np.exp(_score_grid(model, params, data, indices, grid)).reshape(grid[0].shape)
    if len(indices) == 2:
        ax.scatter(x[:, 0], x[:, 1], s=8, color="0.5", alpha=0.6)
        ax.contour(*grid, densities, densities.max() * 0.5 ** np.arange(6, 0, -1), colors="C0")
        return label_axes(
            ax, *map(_label_column, [data] * 2, indices, (ax.xaxis, ax.yaxis), strict=True)
        )
    is_integer_grid = np.all(np.diff(axes[0]) == 1)
    bins: Any = (
        np.append(axes[0], axes[0][-1] + 1) - 0.5 if is_integer_grid else min(len(x) // 10 + 5, 60)
    )
    ax.hist(x[:, 0], bins, weights=weights, density=True, color="0.8")
    ax.plot(axes[0], densities, "o-" if is_integer_grid else "-")
    return label_axes(ax, _label_column(data, indices[0], ax.xaxis), "density")


def _build_grid(
    model: Model, params: PyTree, data: Data, j: int, values: NDArray[Any]
) -> NDArray[Any]:
    """Return a grid over the `values` of column `j` that lies in the support of `model`.

    The grid has a 10% margin if the model accepts it, or else no margin, or else only integers.
    """
    low, high, size = float(values.min()), float(values.max()), 200
    for margin in (0.1 * (high - low), 0):
        try:
            _score_grid(
                model, params, data, [j], [grid := np.linspace(low - margin, high + margin, size)]
            )
        except ValueError:
            continue
        return grid
    return np.unique(np.linspace(low, high, size).round())


def _score_grid(model: Model, params: PyTree, data: Data, columns: list[int], grid: Any) -> Any:
    """Return the marginal log-density of `columns` at each point of `grid`."""
    rows = np.full((grid[0].size, data.x.shape[1]), np.nan, data.x.dtype)
    rows[:, columns] = np.column_stack([axis.ravel() for axis in grid])
    return np.asarray(score_samples(model, params, rows))


@public_call
def states(
    model: Model,
    params: PyTree,
    data: Any,
    *,
    column: Any = 0,
    sequence: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot `column` of one sequence of `data` over the inferred states.

    `sequence` is the index of the sequence. Discrete states appear as the shaded Viterbi path, and
    a state-space model's states as posterior means ± 2σ. A state-space plot includes the column
    only if the emission matrix is known to be ``[[1]]``.
    """
    ax, data = ax or plt.gca(), validate_data(model, data)
    segments = jax.device_get(data.sequence_steps)
    (j,) = _resolve_column_indices(data, column, (1,))
    if not (row_mask := (segments.sequence_index == sequence) & (segments.position >= 0)).any():
        raise ValueError(f"sequence is {sequence}, but the data have no steps in such a one.")
    time, lines = np.flatnonzero(row_mask[segments.sequence_index == sequence]), dict[str, Any]()
    if model.traits.has_real_latents:
        q = jax.device_get(map_rows(Posterior.posterior, model, params, data))
        half_widths = 2 * np.sqrt(np.diagonal(q.covariances[row_mask], axis1=1, axis2=2))
        for k, (mean, half_width) in enumerate(
            zip(q.means[row_mask].T, half_widths.T, strict=True)
        ):
            (lines[f"state {k}"],) = ax.plot(time, mean, color=f"C{k}")
            ax.fill_between(
                time, mean - half_width, mean + half_width, color=f"C{k}", alpha=0.25, linewidth=0
            )
        if not np.array_equal(getattr(model, "known", {}).get("emissions.matrix", ()), [[1]]):
            add_legend(ax, lines)
            return label_axes(ax, "step", "state")  # The states are not on any column's scale.
    else:
        labels = map_rows(Prediction.predict, model, params, data)
        path = np.asarray(labels)[row_mask]
        span_starts = np.flatnonzero(np.diff(path, prepend=-2))
        spans = np.column_stack([time[span_starts] - 0.5, np.diff(span_starts, append=len(path))])
        style: Any = {"alpha": 0.3, "linewidth": 0, "transform": ax.get_xaxis_transform()}
        for k in np.unique(path[path >= 0]):
            state_spans = spans[path[span_starts] == k].tolist()
            lines[f"state {k}"] = ax.broken_barh(state_spans, (0, 1), color=f"C{k}", **style)
    ax.plot(time, np.asarray(data.x)[row_mask, j], color="0.2", linewidth=0.6)
    ax.margins(x=0)
    add_legend(ax, lines, ncols=min(len(lines), 6), loc="upper left")
    return label_axes(ax, "step", _label_column(data, j, ax.yaxis))


@match_column_names
def loadings(params: FactorParams | Rotation, data: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot the standardised loadings of `params` as a heat map; `data` supplies column names."""
    if not isinstance(params, FactorParams | Rotation):
        raise TypeError(f"params must be FactorParams or a Rotation, not {type(params).__name__}.")
    fitted_names = get_names(get_schema(params).get("x", ()))
    ax, params = ax or plt.gca(), jax.tree.map(np.asarray, params)
    if isinstance(params, Rotation):
        values = np.asarray(params.standardized)
    else:
        values = params.loadings / np.sqrt(np.asarray(params.variances))[:, None]
    d, q = values.shape
    names = fitted_names if data is None else as_data(data).names()
    if names and len(names) != d:
        raise ValueError(f"x has {len(names)} columns but the loadings have {d}.")
    image = ax.imshow(values, cmap="RdBu", vmin=-1, vmax=1, aspect="auto", interpolation="none")
    if d > 40 or q > 12:
        ax.figure.colorbar(image, ax=ax)
        return label_axes(ax, "factor", "column")
    for (j, k), value in np.ndenumerate(values):
        colour = "white" if abs(value) > 0.6 else "black"
        ax.text(k, j, f"{value:.2f}", ha="center", va="center", color=colour)
    ax.set_xticks(range(q))
    label_rows(ax, fitted_names or names or range(d))
    return label_axes(ax, "factor", "")


def _resolve_column_indices(data: Data, columns: Any, counts: tuple[int, ...]) -> list[int]:
    """Return the indices of `columns` in `data`; raise unless their number is in `counts`."""
    names = data.names()
    requested = [columns] if isinstance(columns, str | int | np.integer) else list(columns)
    index_by_key = {name: j for j, name in enumerate(names)} | {j: j for j in range(len(names))}
    indices = [index_by_key[column] for column in requested if column in index_by_key]
    if len(set(indices)) != len(requested) or len(indices) not in counts:
        allowed_counts = " or ".join(map(str, counts))
        raise ValueError(f"columns is {columns!r}; choose {allowed_counts} of those of x, {names}.")
    return indices


def _label_column(data: Data, j: int, axis: Axis | None = None) -> Any:
    """Return the name of column `j`, and set its categories, if any, as the ticks of `axis`."""
    if axis is not None and (categories := data.columns()[j].categories):
        axis.set_ticks(
            range(len(categories)), [str(category) for category in categories], parse_math=False
        )
    return data.names()[j] if "x" in data.headers else f"column {j}"
