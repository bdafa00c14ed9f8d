"""Axis labels and legends with mathtext disabled, so that dollar signs in names are literal."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes


def label_axes(ax: Axes, across: Any, up: Any) -> Axes:
    """Label the x-axis of `ax` with `across` and the y-axis with `up`, and return `ax`."""
    ax.set_xlabel(str(across), parse_math=False)
    ax.set_ylabel(str(up), parse_math=False)
    return ax


def label_rows(ax: Axes, names: Sequence[Any]) -> None:
    """Label the y positions 0, 1, … of `ax` with `names`, from the top down."""
    ax.set_yticks(range(len(names)), [str(name) for name in names], parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)


def add_legend(ax: Axes, lines: dict[Any, Any], **options: Any) -> None:
    """Add a legend to `ax` from `lines`, which maps labels to artists."""
    for text in ax.legend(lines.values(), map(str, lines), **options).get_texts():
        text.set_parse_math(False)
