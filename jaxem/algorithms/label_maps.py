"""Maps between the states of recursions over K labels, for `parallel_scan`."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import replace_log_zeros, safe_divide
from jaxem.utils.struct import Struct, static

# Two values that differ by at most this many units of relative rounding error count as equal.
_TOLERANCE_ULPS = 32


class FilterMap(Struct):
    """The filter after a span of steps, as a function of the label before the span.

    Each row is normalised separately, so that a label which the chain cannot reach costs the other
    rows no precision, however well it would explain the data.

    Attributes:
        log_filters: ln p(z_t = j | z_s = i, x_s+1, …, x_t), shape ``(K, K)``.
        log_likelihoods: ln p(x_s+1, …, x_t | z_s = i), less its maximum over i.
        combine: The reduction over paths: `log_sum`, or the maximum for Viterbi scores.
    """

    log_filters: Array
    log_likelihoods: Array
    combine: Callable[..., Array] = static()

    @classmethod
    def from_log_joint(cls, log_joint: Array, combine: Callable[..., Array]) -> Self:
        """Return the map for `log_joint`, which is ln p(z_t = j, x_s+1, …, x_t | z_s = i)."""
        totals = combine(log_joint, 1)
        return cls(log_joint - replace_log_zeros(totals)[:, None], _subtract_max(totals), combine)

    def compose(self, earlier: Self) -> FilterMap:
        # The distribution of the label between the two spans, given the data of both.
        log_joint = earlier.log_filters + self.log_likelihoods[None]
        middle = FilterMap.from_log_joint(log_joint, self.combine)
        return FilterMap(
            self.combine(middle.log_filters[:, :, None] + self.log_filters[None], 1),
            _subtract_max(earlier.log_likelihoods + middle.log_likelihoods),
            self.combine,
        )

    def are_all_constant(self) -> Array:
        logs, first = self.log_filters, self.log_filters[:, :1]
        tolerance = _TOLERANCE_ULPS * jnp.finfo(logs).eps * (1 + jnp.abs(jnp.maximum(logs, first)))
        is_equal = (logs == first) | (jnp.abs(logs - first) <= tolerance)
        # If a label makes the span impossible, the earlier steps decide whether the sequence is.
        is_possible = self.log_likelihoods[:, :, None] > -np.inf
        return jnp.all(is_equal & is_possible)

    @property
    def value(self) -> Array:
        # Large log-likelihoods leave a rounding error in the normalisation.
        logs = self.log_filters[:, 0]
        return logs - replace_log_zeros(self.combine(logs, 1))[:, None]


def _subtract_max(logs: Array) -> Array:
    return logs - replace_log_zeros(logs.max())


class StochasticMap(NamedTuple):
    """The map q ↦ `matrix` q between distributions. A column is 0 for an impossible label."""

    matrix: Array

    def compose(self, earlier: Self) -> StochasticMap:
        # Without normalisation, the rounding error of a column's sum would double in each round.
        product = matmul(self.matrix, earlier.matrix)
        return StochasticMap(safe_divide(product, product.sum(axis=0, keepdims=True)))

    def are_all_constant(self) -> Array:
        first, info = self.matrix[:, :, :1], jnp.finfo(self.matrix)
        tolerance = _TOLERANCE_ULPS * info.eps * first + info.tiny / info.eps
        is_possible = first.sum(axis=1, keepdims=True) > 0
        return jnp.all((jnp.abs(self.matrix - first) <= tolerance) & is_possible)

    @property
    def value(self) -> Array:
        return self.matrix[:, :, 0]


class LabelTable(NamedTuple):
    """The map z ↦ `labels[z]`. The last of its K + 1 entries is for −1, which means no label."""

    labels: Array

    @classmethod
    def tabulate(cls, function: Callable[[Array], Array], label_count: int) -> Self:
        """Return the table of `function`, which maps one label or −1 to another."""
        return cls(jnp.vectorize(function)(np.r_[:label_count, -1].astype(np.int32)))

    def compose(self, earlier: Self) -> LabelTable:
        return LabelTable(self.labels[earlier.labels])

    def are_all_constant(self) -> Array:
        labels = self.labels[:, :-1]
        return jnp.all((labels == labels[:, :1]) & (labels >= 0))

    @property
    def value(self) -> Array:
        return self.labels[:, 0]
