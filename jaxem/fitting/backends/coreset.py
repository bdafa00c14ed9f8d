"""A weighted sample of all batches or shards, for a fit's initialisation and preconditioning."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxem.data.batches import (
    concatenate,
    remove_padding,
    round_up_to_power_of_two,
    take_single_rows,
    to_host,
)
from jaxem.data.container import Data
from jaxem.data.row_partition import Allgather
from jaxem.data.subsamples import WINDOW_LENGTH, build_coreset
from jaxem.numerics import linalg

# Non-negative integers below this value may be category codes.
_MAX_CATEGORY_COUNT = 4096

# The maximum column count for the test of collinearity, whose cost is cubic in that count.
_MAX_COLLINEARITY_COLUMNS = 2048


def build_global_coreset(
    batches: Iterable[Data], n_rows: int, allgather: Allgather = lambda value: [value]
) -> Data:
    """Return all the rows if they are few, or else a weighted sample that includes rare rows.

    Args:
        batches: This process's data, which may be iterated twice.
        n_rows: The total row count over all processes.
        allgather: A function that takes this process's value and returns those of all processes.
    """
    parts, row_deficit, skipped_weight = [], 0.0, 0.0
    for batch in batches:
        sample_size = int(np.clip(2**22 // batch.x.shape[1], 2**13, 2**16))
        proportional_rows = sample_size * float(batch.n_used) / n_rows
        min_quota = WINDOW_LENGTH if batch.steps else 16
        weight = float(batch.total_weight)
        quota = max(round_up_to_power_of_two(int(np.ceil(proportional_rows))), min_quota)
        # If a batch's quota is below the minimum sample size, some batches are skipped, and their
        # weight is added to the next sampled batch.
        row_deficit += proportional_rows
        if row_deficit <= 0 and n_rows > sample_size:
            skipped_weight += weight
            continue
        row_deficit = min(row_deficit - quota, 0) if quota == min_quota else 0
        part = to_host(
            batch
            if n_rows <= sample_size or quota >= batch.n_rows
            else build_coreset(batch, quota).copy_headers_from(batch)
        )
        parts.append(part.replace_unchecked(weights=part.weights * (1 + skipped_weight / weight)))
        skipped_weight = 0.0
    if skipped_weight:
        parts[-1] = parts[-1].replace_unchecked(
            weights=parts[-1].weights * (1 + skipped_weight / parts[-1].weights.sum())
        )
    sample = concatenate([part for received in allgather(parts) for part in received])
    if n_rows > sample_size and (finder := _RareRowFinder(sample)).is_needed:
        for batch in batches:
            finder.inspect(to_host(batch))
        rare_rows = [part for received in allgather(finder.rows) for part in received]
        total_weight, sample = sample.weights.sum(dtype=float), concatenate([sample, *rare_rows])
        sample = sample.replace_unchecked(
            weights=sample.weights * float(total_weight / sample.weights.sum(dtype=float))
        )
    unpadded_sample = remove_padding(sample)
    has_unit_weights = unpadded_sample.steps is None and np.all(unpadded_sample.weights == 1)
    return jax.device_put(
        unpadded_sample.replace_unchecked(weights=None) if has_unit_weights else unpadded_sample
    ).copy_headers_from(sample)


_regress = jax.jit(linalg.regress)


class _RareRowFinder:
    """Finds rare rows that a sample omits, and that a fit based on the sample would rule out.

    A rare row has a category code that is not in the sample, or is an extreme of a quantity that
    is constant in the sample: a column, or the residual of a collinear column.
    """

    def __init__(self, sample: Data) -> None:
        x = _stack_columns(sample)[sample.weights > 0]
        low, high = np.fmin.reduce(x, axis=0), np.fmax.reduce(x, axis=0)
        self.flat = ~(low < high)
        self.coded = (
            np.all(np.isnan(x) | (x == np.round(x)), axis=0)
            & (low >= 0)
            & (high < _MAX_CATEGORY_COUNT)
        )
        self.seen = np.zeros(self.coded.sum() * _MAX_CATEGORY_COUNT, bool)
        self.seen[self._encode_categories(x)] = True
        self.centre, self.residuals = (
            np.nan_to_num((low + high) / 2),
            self._find_collinear_columns(x),
        )
        self.extremes = np.full(2 * (self.flat.sum() + len(self.residuals)), -np.inf)
        self._coded_rows: list[Data] = []
        self._extreme_rows: dict[int, Data] = {}

    @property
    def is_needed(self) -> bool:
        """Whether the sample has a categorical, constant or collinear column."""
        return bool(self.seen.size or self.extremes.size)

    @property
    def rows(self) -> list[Data]:
        """The rare rows found so far."""
        return self._coded_rows + list(self._extreme_rows.values())

    def _find_collinear_columns(self, x: NDArray[Any]) -> NDArray[Any]:
        d = x.shape[1]
        x = x[~np.isnan(x).any(axis=1)][:: max(len(x) // max(2048, 4 * d), 1)]
        if (
            not len(x)
            or not 1 < np.sum(varies := np.ptp(x, axis=0) > 0) <= _MAX_COLLINEARITY_COLUMNS
        ):
            return np.zeros((0, d), x.dtype)
        if np.linalg.eigvalsh(np.corrcoef(x[:, varies].T))[0] > 0.01:
            return np.zeros((0, d), x.dtype)
        centred = (x - x.mean(axis=0, dtype=float)).astype(x.dtype)
        rounding = 8 * np.finfo(x.dtype).eps * np.abs(x).max(axis=0)
        rows, residuals = jax.device_get(_regress(centred.T / len(x) ** 0.5, rounding))
        return rows[varies & (residuals < 0.01 * centred.var(axis=0))]

    def _encode_categories(self, x: NDArray[Any]) -> NDArray[np.intp]:
        codes = (
            np.nan_to_num(x[:, self.coded], nan=-1)
            .clip(-1, _MAX_CATEGORY_COUNT - 1)
            .astype(np.intp)
        )
        return codes % _MAX_CATEGORY_COUNT + _MAX_CATEGORY_COUNT * np.arange(codes.shape[1])

    def inspect(self, batch: Data) -> None:
        """Store the rows of `batch` that have a new category code or a new extreme."""
        (used_indices,) = np.nonzero(batch.weights > 0)
        x = (
            _stack_columns(batch)
            if len(used_indices) == batch.n_rows
            else _stack_columns(batch)[used_indices]
        )
        if (
            self.seen.size
            and (unseen_indices := np.nonzero(~self.seen[codes := self._encode_categories(x)]))[
                0
            ].size
        ):
            new_codes, first_indices = np.unique(codes[unseen_indices], return_index=True)
            self.seen[new_codes] = True
            self._coded_rows.append(
                take_single_rows(batch, used_indices[np.unique(unseen_indices[0][first_indices])])
            )
        if self.extremes.size:
            values = np.vstack([x.T[self.flat], self.residuals @ np.nan_to_num(x - self.centre).T])
            values = np.nan_to_num(np.vstack([values, -values]), nan=-np.inf, neginf=-np.inf)
            for j in np.flatnonzero((maxima := values.max(axis=1)) > self.extremes):
                self.extremes[j] = maxima[j]
                self._extreme_rows[int(j)] = take_single_rows(
                    batch, used_indices[[values[j].argmax()]]
                )


def _stack_columns(data: Data) -> NDArray[Any]:
    return np.hstack(data.list_numeric_columns())
