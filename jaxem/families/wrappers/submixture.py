"""Components that are themselves mixtures.

The wrapped family sees the K × M subcomponents along one axis, those of component 0 first.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.seeding import build_assignment_weights, seed_partition, standardize_columns
from jaxem.algorithms.softmax import expectation
from jaxem.core.captions import Captions
from jaxem.core.flags import Flags
from jaxem.core.geometry import simplex
from jaxem.core.geometry.base import nest_violation
from jaxem.core.geometry.composite import CompositeGeometry
from jaxem.core.identification import Unidentified, nest_reports
from jaxem.core.newton.objective import NumericalPart
from jaxem.core.params import Fixed, Params, get_nested_fixed
from jaxem.core.stats import NumericalStats, RowStats
from jaxem.data.arrays import check_count
from jaxem.data.chunks import get_chunk_size, map_over_rows
from jaxem.data.container import Data
from jaxem.families.base import (
    Family,
    FamilyTraits,
    Kernel,
    check_family,
    check_shape,
    check_type,
)
from jaxem.numerics.special import log, replace_log_zeros, safe_divide, safe_log
from jaxem.utils.struct import PyTree, Struct, static


class SubmixtureParams(Params):
    """The parameters of K mixtures of M subcomponents each.

    Attributes:
        weights: Shape ``(K, M)``, with rows that sum to 1.
        components: The wrapped family's parameters, whose leaves have shape ``(K, M, ...)``.
    """

    weights: Array
    components: Any

    nested = ("components",)


class SubmixtureStats(Struct):
    """The expected `counts`, shape ``(K, M)``, and the wrapped family's statistics.

    `rows` holds the data and the posterior over the K components if that family needs rows.
    """

    counts: Array
    components: Any
    rows: NumericalStats | RowStats | None = None


def merge_axes(components: PyTree) -> PyTree:
    """Return `components` with the leading axes ``(K, M)`` of each leaf merged into one."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), components)


def _split_axis(components: PyTree, shape: tuple[int, ...]) -> PyTree:
    """Invert `merge_axes`. A step may have a leaf without an entry for each subcomponent."""

    def split_leaf(leaf: Array) -> Array:
        has_entries = len(leaf) == shape[0] * shape[1]
        return leaf.reshape(*shape, *leaf.shape[1:]) if has_entries else leaf[None]

    return jax.tree.map(split_leaf, components)


class _SubmixtureGeometry(CompositeGeometry):
    """The space of `SubmixtureParams`."""

    def __init__(self, family: Submixture) -> None:
        super().__init__([simplex.Simplex(), family.family.geometry])
        self.subcomponent_count = family.n_components

    def split(self, tree: SubmixtureParams) -> list[PyTree]:
        return [tree.weights, merge_axes(tree.components)]

    def join(self, template: SubmixtureParams, subtrees: Sequence[PyTree]) -> SubmixtureParams:
        shape = len(template.weights), self.subcomponent_count
        return SubmixtureParams(subtrees[0], _split_axis(subtrees[1], shape))

    def split_fixed(self, fixed: Fixed) -> list[Fixed]:
        return [get_nested_fixed(fixed, name) for name in ("weights", "components")]

    def describe_violation(self, part_index: int, message: str) -> str:
        return nest_violation(("weights", "components")[part_index], message)


class _SubmixtureKernel(Kernel):
    """The kernel whose features are the wrapped ones, the log-densities, and the posterior."""

    def __init__(self, kernel: Kernel, weights: Array) -> None:
        self.kernel, self.shape = kernel, weights.shape
        self.compute_log_joint = kernel.build_log_joint(safe_log(weights).ravel())

    @property
    def width(self) -> int:
        return self.kernel.width + 2 * self.shape[0] * self.shape[1]

    def compute_features(self, chunk: Data) -> tuple[Any, Array, Array]:
        features = self.kernel.compute_features(chunk)
        log_joint = self.compute_log_joint(features).reshape(*self.shape, -1)
        max_log = replace_log_zeros(jax.lax.stop_gradient(log_joint.max(axis=1)))
        joint = jnp.exp(log_joint - max_log[:, None])
        totals = joint.sum(axis=1)
        return features, max_log + log(totals), safe_divide(joint, totals[:, None])

    def build_log_joint(self, log_weights: Array) -> Callable[[Any], Array]:
        return lambda features: log_weights[:, None] + features[1]

    def compute_sums(self, features: Any, responsibilities: Array) -> PyTree:
        return self.kernel.compute_sums(
            features[0], merge_axes(features[2] * responsibilities[:, None])
        )

    def compute_statistics(self, sums: PyTree) -> tuple[Array, SubmixtureStats]:
        counts, stats = self.kernel.compute_statistics(sums)
        counts = counts.reshape(self.shape)
        return counts.sum(axis=1), SubmixtureStats(counts, stats)


class Submixture(Family):
    """A mixture as each component, or as the emission of each state.

    With `Data.labels`, a `Mixture` of these is mixture discriminant analysis. Whatever `family`
    ties, such as a ``"tied"`` covariance, all the subcomponents of all the components share.

    Args:
        family: The distribution of the subcomponents.
        n_components: M, the number of subcomponents in each component.
    """

    family: Family
    n_components: int = static()

    def __post_init__(self) -> None:
        check_family(self.family)
        if self.family.order:
            raise ValueError("A Submixture cannot hold an autoregression.")
        vars(self)["n_components"] = check_count(self.n_components, "n_components", minimum=1)

    @property
    def traits(self) -> FamilyTraits:
        return self.family.traits._replace(has_subcomponents=True)

    @property
    def geometry(self) -> CompositeGeometry:
        return _SubmixtureGeometry(self)

    # E-step and M-step

    def kernel(self, params: SubmixtureParams, data: Data) -> Kernel:
        return _SubmixtureKernel(
            self.family.kernel(merge_axes(params.components), data), params.weights
        )

    def build_density_kernel(self, params: SubmixtureParams, data: Data) -> Kernel:
        kernel = self.family.build_density_kernel(merge_axes(params.components), data)
        return _SubmixtureKernel(kernel, params.weights)

    def _compute_posterior(self, params: SubmixtureParams, chunk: Data) -> Array:
        """Return the probability of each subcomponent given its component, ``(K, M, rows)``."""
        return self.build_density_kernel(params, chunk).compute_features(chunk)[2]

    def _expand_posterior(self, params: SubmixtureParams, data: Data, q: Array) -> Array:
        """Return the probabilities `q` of the components as those of the subcomponents."""

        def expand_chunk(chunk: Data, q: Array) -> Array:
            return merge_axes(self._compute_posterior(params, chunk) * q.T[:, None]).T

        return map_over_rows(expand_chunk, data, get_chunk_size(self.kernel(params, data).width), q)

    def add_row_stats(self, stats: SubmixtureStats, rows: RowStats) -> SubmixtureStats:
        if not self.traits.needs_rows:
            return stats
        return stats.replace(rows=rows if stats.components is None else NumericalStats(None, rows))

    def _unwrap(
        self, params: SubmixtureParams, stats: SubmixtureStats
    ) -> tuple[PyTree, Array, PyTree]:
        """Return the wrapped family's parameters, counts and statistics at `params`."""
        rows = stats.rows.rows if isinstance(stats.rows, NumericalStats) else stats.rows
        family_stats, counts = stats.components, stats.counts.ravel()
        if rows is not None:
            rows = rows.replace(q=self._expand_posterior(params, rows.data, rows.q))
            family_stats = self.family.add_row_stats(family_stats, rows)
        counts = jnp.where(counts < 1e-12 * counts.sum(), 0, counts)
        return merge_axes(params.components), counts, family_stats

    def maximize(
        self, params: SubmixtureParams, counts: Array, stats: SubmixtureStats, fixed: Fixed
    ) -> SubmixtureParams:
        components = self.family.maximize(
            *self._unwrap(params, stats), get_nested_fixed(fixed, "components")
        )
        weights = params.weights
        if "weights" not in fixed:
            weights = simplex.apply_floor(
                weights, safe_divide(stats.counts, counts[:, None], weights)
            )
        return SubmixtureParams(weights, _split_axis(components, weights.shape))

    def get_numerical_parts(
        self, params: SubmixtureParams, counts: Array, stats: SubmixtureStats, fixed: Fixed
    ) -> list[NumericalPart]:
        family_fixed = get_nested_fixed(fixed, "components")
        parts = self.family.get_numerical_parts(*self._unwrap(params, stats), family_fixed)
        return [part.nest("components") for part in parts]

    def scale_m_step(
        self,
        params: SubmixtureParams,
        new_params: SubmixtureParams,
        counts: Array,
        stats: SubmixtureStats,
    ) -> Array | None:
        components, *arguments = self._unwrap(params, stats)
        step = self.family.scale_m_step(components, merge_axes(new_params.components), *arguments)
        weight_step = simplex.scaled_step(params.weights, new_params.weights, counts)
        return (
            None
            if step is None
            else jnp.hstack([weight_step, step.reshape(len(counts), step.size // len(counts))])
        )

    def restate(
        self,
        counts: Array,
        stats: SubmixtureStats,
        params: SubmixtureParams,
        new_params: SubmixtureParams,
    ) -> SubmixtureStats:
        old, new = merge_axes((params.components, new_params.components))
        return stats.replace(
            components=self.family.restate(stats.counts.ravel(), stats.components, old, new)
        )

    def expected_log_density(
        self,
        params: SubmixtureParams,
        old_params: SubmixtureParams,
        counts: Array,
        stats: SubmixtureStats,
    ) -> Array:
        total = self.family.expected_log_density(
            merge_axes(params.components), *self._unwrap(old_params, stats)
        )
        return total + expectation(stats.counts, safe_log(params.weights))

    def log_prior(self, params: SubmixtureParams) -> Array | float:
        return self.family.log_prior(merge_axes(params.components))

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        return self.replace(
            family=self.family.with_weak_prior(data, n_components * self.n_components)
        )

    # Initialisation

    def points(self, sample: Data) -> Array:
        return self.family.points(sample)

    def start(self, sample: Data, responsibilities: Array) -> SubmixtureParams:
        return self.draw_start(jax.random.key(0), sample, responsibilities)

    def draw_start(self, key: Array, sample: Data, responsibilities: Array) -> SubmixtureParams:
        points, count = standardize_columns(self.points(sample), sample.weights), self.n_components

        def split_cluster(key: Array, weights: Array) -> Array:
            # Seeds that are spread out find small subcomponents, but also land on outliers.
            spread_out = jax.random.bernoulli(jax.random.fold_in(key, 1))
            labels = seed_partition(key, points, weights, count, spread_out=spread_out)
            # The share of every row keeps a subcomponent from being empty or singular.
            return (
                0.99 * build_assignment_weights(labels, weights, count)
                + 0.01 * weights[None] / count
            )

        assignments = jax.vmap(split_cluster)(
            jax.random.split(key, len(responsibilities)), responsibilities
        )
        weights = assignments.sum(axis=2) / assignments.sum(axis=(1, 2))[:, None]
        components = self.family.draw_start(key, sample, merge_axes(assignments))
        return SubmixtureParams(weights, _split_axis(components, weights.shape))

    # Sampling, imputation and conditioning

    def _draw_subcomponents(self, key: Array, labels: Array, probabilities: Array) -> Array:
        return labels * self.n_components + jax.random.categorical(key, safe_log(probabilities))

    def sample(
        self, params: SubmixtureParams, key: Array, labels: Array, conditioning_data: Data
    ) -> Array:
        label_key, row_key = jax.random.split(key)
        labels = self._draw_subcomponents(label_key, labels, params.weights[labels])
        return self.family.sample(merge_axes(params.components), row_key, labels, conditioning_data)

    def impute(
        self, params: SubmixtureParams, chunk: Data, posterior: Array
    ) -> tuple[Array, Array]:
        posterior = merge_axes(self._compute_posterior(params, chunk) * posterior[:, None])
        return self.family.impute(merge_axes(params.components), chunk, posterior)

    def draw_missing(
        self, params: SubmixtureParams, key: Array, labels: Array, chunk: Data
    ) -> Array:
        label_key, row_key = jax.random.split(key)
        probabilities = self._compute_posterior(params, chunk)[labels, :, jnp.arange(len(labels))]
        labels = self._draw_subcomponents(label_key, labels, probabilities)
        return self.family.draw_missing(merge_axes(params.components), row_key, labels, chunk)

    def condition(
        self, params: SubmixtureParams, row: Data, kept: tuple[int, ...]
    ) -> tuple[Family, SubmixtureParams]:
        family, components = self.family.condition(merge_axes(params.components), row, kept)
        weights = self._compute_posterior(params, row.replace_unchecked(weights=row.row_weights))[
            :, :, 0
        ]
        return self.replace(family=family), SubmixtureParams(
            weights, _split_axis(components, weights.shape)
        )

    # Validation

    def n_codes(self, n_columns: int) -> Sequence[int | None]:
        return self.family.n_codes(n_columns)

    def takes_censoring(self, n_columns: int) -> bool:
        return self.family.takes_censoring(n_columns)

    def check_shapes(self, params: SubmixtureParams, n_components: int, data: Data | None) -> None:
        check_type(params, SubmixtureParams)
        check_shape("weights", params.weights, shape := (n_components, self.n_components))

        def merge_shape(leaf: Any) -> jax.ShapeDtypeStruct:
            check_shape("Each leaf of components", leaf, (*shape, *leaf.shape[2:]))
            return jax.ShapeDtypeStruct((shape[0] * shape[1], *leaf.shape[2:]), leaf.dtype)

        self.family.check_shapes(
            jax.tree.map(merge_shape, params.components), shape[0] * shape[1], data
        )

    def check_data(self, data: Data) -> None:
        self.family.check_data(data)

    def data_violations(self, data: Data) -> dict[str, Array]:
        return self.family.data_violations(data)

    # Before and after a fit

    def prepare(self, data: Data, n_components: int) -> Self:
        return self.replace(family=self.family.prepare(data, n_components * self.n_components))

    def needs_exact_objective(self, params: SubmixtureParams, data: Data) -> Array | bool:
        return self.family.needs_exact_objective(merge_axes(params.components), data)

    def sort_key(self, params: SubmixtureParams) -> Array:
        keys = self.family.sort_key(merge_axes(params.components))
        return jnp.sum(params.weights * keys.reshape(params.weights.shape), axis=1)

    def captions(self, params: SubmixtureParams, data: Data) -> Captions:
        return {}

    def flags(self, params: SubmixtureParams, sizes: Array, fixed: Fixed) -> Flags:
        subcomponent_sizes = (sizes[:, None] * params.weights).ravel()
        flags = self.family.flags(
            merge_axes(params.components), subcomponent_sizes, get_nested_fixed(fixed, "components")
        )
        masks = {"at_bound": flags.at_bound, "spurious": flags.spurious}
        return flags.replace(**jax.tree.map(lambda m: m.reshape(len(sizes), -1).any(axis=1), masks))

    def find_unidentified(
        self, params: SubmixtureParams, data: Data, marginals: Array | None, fixed: Fixed
    ) -> list[Unidentified]:
        if marginals is None and len(params.weights) == 1:
            marginals = jnp.ones((data.n_rows, 1), data.x.dtype)
        marginals = None if marginals is None else self._expand_posterior(params, data, marginals)
        family_fixed = get_nested_fixed(fixed, "components")
        reports = self.family.find_unidentified(
            merge_axes(params.components), data, marginals, family_fixed
        )
        reports = [r.replace(entries=_split_axis(r.entries, params.weights.shape)) for r in reports]
        return nest_reports("components", reports)
