"""The table of the candidates in a selection."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem.core.captions import align_columns
from jaxem.core.model import Model
from jaxem.utils.struct import Struct

VALID_STATUSES = ("converged", "unfinished")


class Row(NamedTuple):
    """One candidate in a selection.

    Attributes:
        name: The candidate's key in the dictionary of models, or else a description.
        score: The value of the criterion; lower is better.
        log_likelihood: The log-likelihood of the candidate's fit to all the data.
        n_parameters: The number of free parameters, or None if it is unknown.
        status: ``"converged"``; ``"unfinished"`` if the fit was stopped before convergence, with
            a score well behind the best; or else the reason why the candidate cannot be chosen.
        model: The model.
    """

    name: str
    score: float
    log_likelihood: float
    n_parameters: int | None
    status: str
    model: Model

    @property
    def is_valid(self) -> bool:
        """Whether the candidate's fit is valid, so that it can be chosen."""
        return self.status in VALID_STATUSES


class Table(list[Row]):
    """The rows of a selection, best first. ``pandas.DataFrame(table)`` converts the table."""

    def __init__(self, rows: Iterable[Row], criterion: str) -> None:
        super().__init__(rows)
        self.criterion = criterion

    def text(self, most: int | None = None) -> str:
        """Return the first `most` rows, or all of them if it is None, as aligned text."""
        cells = [["model", self.criterion, "log-likelihood", "parameters", "status"]]
        for row in self[:most]:
            count = "" if row.n_parameters is None else str(row.n_parameters)
            scores = ("" if np.isnan(value) else f"{value:.2f}" for value in row[1:3])
            cells.append([row.name, *scores, count, row.status])
        aligned_lines = align_columns([line[:4] for line in cells])
        lines = [f"{prefix}  {line[4]}" for prefix, line in zip(aligned_lines, cells, strict=True)]
        hidden_count = len(self) + 1 - len(lines)
        return "\n".join(lines + [f"... and {hidden_count} more"] * (hidden_count > 0))

    def __repr__(self) -> str:
        return self.text()


def describe_model(value: Any) -> str:
    """Return the constructor call of the model `value`, without its defaults and its arrays."""
    if isinstance(value, jax.tree_util.Partial):
        return getattr(value.func, "__name__", "...")
    if isinstance(value, tuple):
        return f"[{', '.join(map(describe_model, value))}]"
    if isinstance(value, np.ndarray | jax.Array):
        return "..." if value.ndim else f"{value.item():g}"
    if not isinstance(value, Struct):
        return "..." if isinstance(value, dict) else repr(value)
    arguments = []
    for field in dataclasses.fields(value):  # type: ignore[arg-type]
        if (text := describe_model(getattr(value, field.name))) != describe_model(field.default):
            named = field.default is not dataclasses.MISSING and field.name != "covariance"
            arguments.append(f"{field.name}={text}" if named else text)
    return f"{type(value).__name__}({', '.join(arguments)})"
