"""The base of families that supply a log-density, and whose M-step is numerical."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.softmax import expectation, normalize, weight_posterior
from jaxem.core.geometry.base import Geometry
from jaxem.core.inheritance import overrides_computation
from jaxem.core.newton.maximize import maximize_block
from jaxem.core.newton.objective import BlockQ, NumericalPart, RowTerms
from jaxem.core.params import Fixed
from jaxem.core.stats import NumericalStats, RowStats, compute_linear_term
from jaxem.data.chunks import get_chunk_size, mask_padding_rows, sum_over_rows
from jaxem.data.container import Data
from jaxem.families.base import Family, Kernel
from jaxem.numerics.special import safe_log
from jaxem.utils.struct import PyTree, Struct

# The statistics hold the rows alone if a fit does not take Newton steps.
ScoreStats = NumericalStats | RowStats


class ScoreKernel(Kernel):
    """The kernel that evaluates `NumericalFamily.tabulate`, and its gradient if `has_score`."""

    def __init__(self, family: NumericalFamily, params: PyTree, has_score: bool) -> None:
        self.family, self.params, self.has_score = family, params, has_score

    @property
    def width(self) -> int:
        return 4 * sum(leaf.size for leaf in jax.tree.leaves(self.params))

    def compute_features(self, chunk: Data) -> tuple[Array, Any]:
        tabulate = partial(self.family.tabulate, chunk=chunk)
        return jax.vjp(tabulate, self.params) if self.has_score else (tabulate(self.params), None)

    def build_log_joint(self, log_weights: Array) -> Callable[[Any], Array]:
        return lambda features: log_weights[:, None] + features[0]

    def compute_sums(self, features: Any, responsibilities: Array) -> tuple[Array, PyTree]:
        stats = NumericalStats(*features[1](responsibilities)) if self.has_score else None
        return responsibilities.sum(axis=1), stats


class NumericalFamily(Family):
    """A family whose statistics are the gradient of Q. Its `traits` must have `needs_rows` set."""

    @abstractmethod
    def tabulate(self, params: PyTree, chunk: Data) -> Array:
        """Return the log-density of each row of `chunk` under each component, ``(K, rows)``.

        Its gradient must be finite in rows of weight 0, whatever they hold.
        """

    @property
    def has_shared_parameters(self) -> bool:
        """Whether the components take one joint Newton step.

        If not, `geometry` must also accept one component's parameters, without a leading axis.
        """
        return False

    def kernel(self, params: PyTree, data: Data) -> ScoreKernel:
        return ScoreKernel(self, params, has_score=not overrides_computation(type(self)))

    def build_density_kernel(self, params: PyTree, data: Data) -> ScoreKernel:
        return ScoreKernel(self, params, has_score=False)

    def add_row_stats(self, stats: NumericalStats | None, rows: RowStats) -> ScoreStats:
        return rows if stats is None else stats.replace(rows=rows)

    def maximize(self, params: PyTree, counts: Array, stats: ScoreStats, fixed: Fixed) -> PyTree:
        rows = _get_rows(stats)
        return params if rows is None else self.maximize_on_rows(params, counts, rows, fixed, 0.0)

    def maximize_on_rows(
        self, params: PyTree, counts: Array, rows: RowStats, fixed: Fixed, tolerance: float
    ) -> PyTree:
        """Return the exact M-step, or one that stops at a gain of `tolerance` for each row."""
        data = rows.data.replace_unchecked(weights=rows.data.row_weights)

        def maximize_part(params: PyTree, count: Array, q: Array) -> PyTree:
            return maximize_block(_FamilyQ(self, count, data, q), params, fixed, tolerance)

        if self.has_shared_parameters:
            return maximize_part(params, counts.sum(), rows.q)
        return jax.vmap(maximize_part)(params, counts, rows.q.T[:, :, None])

    def get_numerical_parts(
        self, params: PyTree, counts: Array, stats: ScoreStats, fixed: Fixed
    ) -> list[NumericalPart]:
        if isinstance(stats, RowStats):
            return []

        def build_q(data: Data, index: Array | None = None) -> BlockQ:
            count = counts.sum() if index is None else counts[index]
            return _FamilyQ(self, count, data, _MixturePosterior(params, counts, index))

        if self.has_shared_parameters:
            return [NumericalPart.from_block(params, stats.score, fixed, build_q)]
        return [NumericalPart((), params, stats.score, fixed, build_q)]

    def scale_m_step(
        self, params: PyTree, new_params: PyTree, counts: Array, stats: ScoreStats
    ) -> Array | None:
        return None if _get_rows(stats) else jnp.zeros((len(counts), 0), counts.dtype)

    def expected_log_density(
        self, params: PyTree, old_params: PyTree, counts: Array, stats: Any
    ) -> Array:
        if (rows := _get_rows(stats)) is None:
            return compute_linear_term(stats.score, params, old_params)

        def term(chunk: Data, q: Array) -> Array:
            return expectation(weight_posterior(q, chunk), self.tabulate(params, chunk))

        chunk_size = get_chunk_size(self.kernel(params, rows.data).width)
        return sum_over_rows(term, rows.data, chunk_size, rows.q)


def _get_rows(stats: ScoreStats) -> RowStats | None:
    return stats if isinstance(stats, RowStats) else stats.rows


class _MixturePosterior(Struct):
    """The posterior in a mixture of `params` with weights `counts`; of component `index`, if set.

    It needs no other row or column, and is close enough to any model's posterior for a curvature.
    """

    params: PyTree
    counts: Array
    index: Array | None

    def evaluate(self, family: NumericalFamily, chunk: Data) -> Array:
        """Return the probabilities times the weights of `chunk`, shape ``(K or 1, rows)``."""
        log_joint = safe_log(self.counts)[:, None] + family.tabulate(self.params, chunk)
        responsibilities = normalize(log_joint, chunk.weights)[0]
        return responsibilities if self.index is None else responsibilities[self.index][None]


class _FamilyQ(BlockQ):
    """The term of Q for one component, or for all if they share parameters.

    `q` holds their probabilities for each row of `data`, shape ``(rows, K or 1)``.
    """

    family: NumericalFamily
    count: Array
    data: Data
    q: Array | _MixturePosterior

    @property
    def geometry(self) -> Geometry:
        return self.family.geometry

    @property
    def rows(self) -> tuple[Data, Array | None]:
        data = self.data.as_weighted_rows()
        return data, None if isinstance(self.q, _MixturePosterior) else self.q

    @property
    def total_weight(self) -> Array:
        return self.count

    def _add_component_axis(self, params: PyTree) -> PyTree:
        if self.family.has_shared_parameters:
            return params
        return jax.tree.map(lambda leaf: leaf[None], params)

    def build_terms(self, rows: tuple[Data, Any]) -> RowTerms:
        chunk = mask_padding_rows(rows[0])
        if isinstance(self.q, _MixturePosterior):
            responsibilities = self.q.evaluate(self.family, chunk)
        else:
            responsibilities = weight_posterior(rows[1], chunk)
        weights = responsibilities.sum(axis=0)

        def compute_terms(params: PyTree) -> Array:
            log_densities = self.family.tabulate(self._add_component_axis(params), chunk)
            if len(log_densities) == 1:
                return log_densities[0]
            fractions = responsibilities / jnp.where(weights == 0, 1, weights)[None]
            return jnp.sum(fractions * jnp.where(fractions == 0, 0, log_densities), axis=0)

        return weights, compute_terms

    def evaluate(self, params: PyTree) -> Array:
        def term(chunk: Data, q: Array) -> Array:
            weights, compute_terms = self.build_terms((chunk, q))
            return expectation(weights, compute_terms(params))

        width = 16 * sum(leaf.size for leaf in jax.tree.leaves(params))
        return sum_over_rows(term, self.data, get_chunk_size(width), self.q)

    def log_prior(self, params: PyTree) -> Array | float:
        return self.family.log_prior(self._add_component_axis(params))
