"""Which parameters of a family the pattern of missing values leaves unidentified."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.core.identification import Unidentified
from jaxem.data.chunks import get_chunk_size, sum_over_rows
from jaxem.data.container import Data
from jaxem.numerics.linalg import diagonal, matmul

_PRIOR_ADVICE = "or use jaxem.with_weak_prior"


class Coverage:
    """Counts of the rows in which columns are observed. Positive row weights all count as 1.

    Args:
        data: Data that may have missing values.
        marginals: Each row's component probabilities, shape ``(n, K)``; None to skip the
            counts for individual components.
        leaves: The free parameters by name, with shape ``(K, d, ...)``. The means come first.
        matrix_name: The leaf of shape ``(K, d, d)`` that relates the columns, if there is one.
    """

    def __init__(
        self,
        data: Data,
        marginals: Array | None,
        leaves: dict[str, Any],
        matrix_name: str | None = None,
    ) -> None:
        self.data, self.marginals, self.matrix_name = data, marginals, matrix_name
        self.leaves = {name: leaf for name, leaf in leaves.items() if jnp.ndim(leaf) >= 2}

    def _sum_observed(self, term: Callable[..., Array], *aligned: Array) -> Array:
        """Sum `term(observed, *aligned)` over chunks; `observed` is 0 or 1, shape ``(rows, d)``."""

        def compute_chunk(chunk: Data, *aligned: Array) -> Array:
            observed = ~jnp.isnan(chunk.x) & (chunk.weights[:, None] > 0)
            return term(observed.astype(chunk.x.dtype), *aligned)

        return sum_over_rows(
            compute_chunk, self.data, get_chunk_size(self.data.x.shape[1]), *aligned
        )

    @cached_property
    def _pair_counts(self) -> Array:
        return self._sum_observed(lambda observed: matmul(observed.T, observed))

    def _mask_columns(self, columns: Array, names: Any) -> dict[str, Array]:
        """Return masks of the named leaves' entries for `columns`, shape ``(K or 1, d)``."""
        masks = {}
        for name in names:
            leaf = self.leaves[name]
            mask = columns.reshape(*columns.shape, *[1] * (leaf.ndim - 2))
            mask = mask | mask.mT if name == self.matrix_name else mask
            masks[name] = jnp.broadcast_to(mask, leaf.shape)
        return masks

    def report(self, coefficient_count: int, *, is_shared: bool = False) -> list[Unidentified]:
        """Return reports of columns, column pairs and components with too few observed values.

        Args:
            coefficient_count: How many values of a column its parameters can fit exactly,
                apart from its regression on other columns.
            is_shared: Whether the components share all but their first leaf.
        """
        if self.matrix_name in self.leaves:
            counts = diagonal(self._pair_counts)
            slope_counts = jnp.sum(self._pair_counts > 0, axis=1, dtype=counts.dtype) - 1
        else:
            counts = self._sum_observed(lambda observed: observed.sum(axis=0))
            slope_counts = jnp.zeros_like(counts)
        exact_counts = coefficient_count + slope_counts
        is_sparse = (counts <= exact_counts) & (counts < self.data.n_used)
        reason = (
            "x has too few observed values in {columns}, so the likelihood has no maximum. "
            f"Drop columns, {_PRIOR_ADVICE}"
        )
        entries = self._mask_columns(is_sparse[None], self.leaves)
        reports = [Unidentified(reason, entries, is_sparse, is_sparse.any())]
        if self.matrix_name in self.leaves:
            reports.append(self._report_disjoint_pairs(~is_sparse))
        if self.marginals is not None:
            names = list(self.leaves)[:1] if is_shared else self.leaves
            reports.append(
                self._report_components(~is_sparse, exact_counts * (not is_shared), names)
            )
        return reports

    def _report_disjoint_pairs(self, is_candidate: Array) -> Unidentified:
        assert self.matrix_name is not None
        is_disjoint = (self._pair_counts == 0) & is_candidate[None] & is_candidate[:, None]
        mask = jnp.broadcast_to(is_disjoint[None], self.leaves[self.matrix_name].shape)
        reason = (
            "some pairs of {columns} are never observed together. Use a diagonal covariance "
            f"or a factor model, {_PRIOR_ADVICE}"
        )
        return Unidentified(reason, {self.matrix_name: mask}, is_disjoint.any(axis=0))

    def _report_components(
        self, is_candidate: Array, exact_counts: Array, names: Any
    ) -> Unidentified:
        assert self.marginals is not None
        marginals = jnp.nan_to_num(self.marginals)
        counts = self._sum_observed(lambda observed, q: matmul(q.T, observed), marginals)
        # If a component's count is low in every column, missing values are not the cause.
        is_sparse = (counts < exact_counts[None] + 0.5) & is_candidate[None]
        is_sparse &= counts + 1 < counts.max(axis=1, keepdims=True) / 2
        reason = (
            "a component has too few observed values in {columns}. Use fewer components or "
            f"columns, {_PRIOR_ADVICE}"
        )
        return Unidentified(reason, self._mask_columns(is_sparse, names), is_sparse.any(axis=0))
