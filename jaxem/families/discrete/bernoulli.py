"""Independent binary columns."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxem.data.container import Data
from jaxem.families.columnwise import ColumnStats, reshape_to_columns
from jaxem.families.discrete.binomial import Binomial, BinomialParams
from jaxem.families.discrete.indicators import IndicatorKernel


class Bernoulli(Binomial):
    """Components in which each column is an independent Bernoulli variable, 0 or 1.

    Args:
        prior: The prior on the probabilities.
    """

    n_trials: int | None = dataclasses.field(default=1, kw_only=True, metadata={"static": True})

    support = "0 or 1"

    def n_codes(self, n_columns: int) -> Sequence[int | None]:
        return [2] * n_columns

    def kernel(self, params: BinomialParams, data: Data) -> IndicatorKernel:
        p = reshape_to_columns(params.probabilities)
        return _BernoulliKernel(
            jnp.stack([1 - p, p], axis=-1).reshape(len(p), -1), (2,) * p.shape[1]
        )


class _BernoulliKernel(IndicatorKernel):
    def compute_statistics(self, sums: tuple[Array, Array]) -> tuple[Array, ColumnStats]:
        counts, totals = sums
        failures, successes = totals[:, ::2], totals[:, 1::2]
        log_density = jnp.sum(totals * self.logs, axis=1)
        return counts, ColumnStats(successes + failures, (successes, failures), log_density)
