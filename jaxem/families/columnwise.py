"""Base classes for families of independent columns. Their sums omit missing values."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.identification import Unidentified
from jaxem.core.params import Fixed, get_free_leaves, restore_fixed
from jaxem.data.container import Data
from jaxem.data.subsamples import column_moments
from jaxem.families.base import Family, Kernel, check_columns, check_type
from jaxem.families.coverage import Coverage
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide
from jaxem.utils.struct import PyTree, Struct


class ColumnStats(Struct):
    """Sums over the observed values, weighted by the responsibilities.

    Attributes:
        counts: The expected number of observed values in each column, shape ``(K, d)``.
        sums: The sums of the family's `compute_terms`, each of shape ``(K, d)``.
        log_density: The sum of the log-densities at the E-step's parameters, which supplies the
            constant terms of Q; shape ``(K,)``.
    """

    counts: Array
    sums: tuple[Array, ...]
    log_density: Array


class ObservedValues(NamedTuple):
    """The values `x` of `chunk` and the mask `is_observed`, each of shape ``(1, d, rows)``.

    `x` is the family's `placeholder` where `is_observed` is false.
    """

    x: Array
    is_observed: Array
    chunk: Data


class ColumnwiseKernel(Kernel):
    """The kernel of a `Columnwise` family, which sums its terms over the observed values."""

    def __init__(self, family: Columnwise, params: PyTree) -> None:
        self.family = family
        self.params = add_row_axis(params)

    @property
    def width(self) -> int:
        return 3 * jax.tree.leaves(self.params)[0].size

    def compute_features(self, chunk: Data) -> tuple[Array, tuple[Array, ...]]:
        observations = self.family.get_observed_values(chunk)
        log_density, terms = self.family.compute_terms(self.params, observations)
        terms = tuple(
            jnp.where(observations.is_observed, term, 0)
            for term in (jnp.ones_like(observations.x), *terms)
        )
        return jnp.sum(jnp.where(observations.is_observed, log_density, 0), axis=1), terms

    def build_log_joint(self, log_weights: Array) -> Callable[[Any], Array]:
        return lambda features: log_weights[:, None] + features[0]

    def compute_sums(self, features: Any, responsibilities: Array) -> tuple[Array, ColumnStats]:
        log_density = jnp.where(jnp.isinf(features[0]), 0, features[0])
        counts, *sums = (jnp.sum(term * responsibilities[:, None], -1) for term in features[1])
        stats = ColumnStats(counts, tuple(sums), jnp.sum(log_density * responsibilities, axis=-1))
        return responsibilities.sum(axis=-1), stats


class IndependentColumns(Family):
    """A family of independent columns, defined by its formulas for one column.

    Each parameter has shape ``(K, d)``, or ``(K,)`` for one column. The abstract methods receive
    shape ``(K, d)`` unless they say otherwise.
    """

    params_type: ClassVar[type]
    """The class of the parameters."""

    support: ClassVar[str]
    """The values that a column may hold, as a phrase for error messages."""

    placeholder: ClassVar[float] = 1
    """A value in the support, which stands in for a missing one."""

    @abstractmethod
    def is_in_support(self, data: Data) -> Array:
        """Return a mask of the values of `data.x` that lie in the family's support."""

    @abstractmethod
    def estimate_start(
        self, observations: ObservedValues, average: Callable[[Array], Array]
    ) -> Any:
        """Return initial parameters from `observations`.

        `average` maps an array shaped like `observations.x` to its component means, of shape
        ``(K, d)``.
        """

    @abstractmethod
    def draw(self, params: Any, key: Array, conditioning_data: Data) -> Array:
        """Return one random row for each row of `params`, whose leaves have shape ``(n, d)``."""

    @abstractmethod
    def compute_moments(self, params: Any, chunk: Data) -> tuple[Array, Array]:
        """Return the means and variances; they and `params` broadcast to ``(K, d, rows)``."""

    def get_observed_values(self, chunk: Data) -> ObservedValues:
        """Return `chunk` as `ObservedValues`. Out-of-support values of weight 0 are missing."""
        observed = (
            jnp.ones(chunk.x.shape, bool) if chunk.missingness is None else ~jnp.isnan(chunk.x)
        )
        observed &= self.is_in_support(chunk) | (chunk.row_weights[:, None] != 0)
        return ObservedValues(
            jnp.where(observed, chunk.x, self.placeholder).T[None], observed.T[None], chunk
        )

    def start(self, sample: Data, responsibilities: Array) -> PyTree:
        observations = self.get_observed_values(sample)
        weights = smooth_responsibilities(responsibilities, sample)

        def average_by_cluster(values: Array) -> Array:
            observed = observations.is_observed[0].T.astype(weights.dtype)
            return safe_divide(
                matmul(weights, values[0].T * observed), matmul(weights, observed), 1.0
            )

        params = self.estimate_start(observations, average_by_cluster)
        return jax.tree.map(lambda leaf: leaf[:, 0] if leaf.shape[1] == 1 else leaf, params)

    def sample(self, params: PyTree, key: Array, labels: Array, conditioning_data: Data) -> Array:
        row_params = jax.tree.map(lambda leaf: reshape_to_columns(leaf)[labels], params)
        return self.draw(row_params, key, conditioning_data)

    def moments(self, params: PyTree, chunk: Data) -> tuple[Array, Array]:
        return self.compute_moments(add_row_axis(params), chunk)

    def condition(self, params: PyTree, row: Data, kept: tuple[int, ...]) -> tuple[Family, PyTree]:
        family = self.replace(prior=None) if hasattr(self, "prior") else self
        return family, jax.tree.map(
            lambda leaf: reshape_to_columns(leaf)[:, np.array(kept)], params
        )

    def check_shapes(self, params: PyTree, n_components: int, data: Data | None) -> None:
        check_type(params, self.params_type)
        for name, leaf in vars(params).items():
            check_columns(name, leaf, n_components, data, ranks=(1, 2))

    def data_violations(self, data: Data) -> dict[str, Array]:
        message = f"column {{column}} of x must hold {self.support} for {type(self).__name__}"
        outside = data.reduce_any(~self.is_in_support(data) & ~jnp.isnan(data.x))
        return {message: outside}

    def find_unidentified(
        self, params: PyTree, data: Data, marginals: Array | None, fixed: Fixed
    ) -> list[Unidentified]:
        if marginals is None or getattr(self, "prior", None) is not None:
            return []
        return Coverage(data, marginals, get_free_leaves(params, fixed)).report(0)


class Columnwise(IndependentColumns):
    """Independent columns whose M-step is in closed form, from sums over the observed values."""

    @abstractmethod
    def compute_terms(
        self, params: Any, observations: ObservedValues
    ) -> tuple[Array, tuple[Array, ...]]:
        """Return the log-density of each observation, and its terms of `ColumnStats.sums`.

        The leaves of `params` have shape ``(K, d, 1)``.
        """

    @abstractmethod
    def update(self, params: Any, stats: ColumnStats, fixed: Fixed) -> Any:
        """Return the parameters after the M-step, from `stats` computed at `params`."""

    @abstractmethod
    def compute_gain(self, params: Any, old: Any, stats: ColumnStats) -> Array:
        """Return Q(params | old) − Q(old | old), or an array that sums to it."""

    @abstractmethod
    def measure_step(self, params: Any, new_params: Any) -> list[Array]:
        """Return arrays whose squares sum to Δᵀ I Δ, for the Fisher information I of one row."""

    def kernel(self, params: PyTree, data: Data) -> Kernel:
        return ColumnwiseKernel(self, params)

    def maximize(self, params: PyTree, counts: Array, stats: ColumnStats, fixed: Fixed) -> PyTree:
        stats = jax.tree.map(
            lambda leaf: jnp.where(counts[:, None] == 0, 0, reshape_to_columns(leaf)), stats
        )
        new_params = self.update(jax.tree.map(reshape_to_columns, params), stats, fixed)
        return restore_fixed(
            jax.tree.map(lambda a, b: a.reshape(b.shape), new_params, params), params, fixed
        )

    def restate(
        self, counts: Array, stats: ColumnStats, params: PyTree, new_params: PyTree
    ) -> ColumnStats:
        old, new = jax.tree.map(reshape_to_columns, (params, new_params))
        return stats.replace(sums=self.recenter_sums(new, old, stats))

    def recenter_sums(self, params: Any, old: Any, stats: ColumnStats) -> tuple[Array, ...]:
        """Return `stats.sums`, computed at `old`, re-centred on `params`."""
        return stats.sums

    def expected_log_density(
        self, params: PyTree, old_params: PyTree, counts: Array, stats: ColumnStats
    ) -> Array:
        new, old = jax.tree.map(reshape_to_columns, (params, old_params))
        gain = self.compute_gain(new, old, stats)
        return stats.log_density.sum() + gain.sum()

    def scaled_step(self, params: PyTree, new_params: PyTree, counts: Array) -> Array:
        steps = self.measure_step(*jax.tree.map(reshape_to_columns, (params, new_params)))
        return jnp.sqrt(counts)[:, None] * jnp.hstack(steps)


def reshape_to_columns(leaf: Array) -> Array:
    """Reshape `leaf` from ``(K, d)`` or ``(K,)`` to ``(K, d)``."""
    return leaf.reshape(len(leaf), -1)


def add_row_axis(params: PyTree) -> PyTree:
    """Reshape each leaf of `params` to ``(K, d, 1)``."""
    return jax.tree.map(lambda leaf: reshape_to_columns(leaf)[:, :, None], params)


def is_count(x: Array) -> Array:
    """Return a mask of the values of `x` that are non-negative integers."""
    return (x >= 0) & (x == jnp.round(x))


def smooth_responsibilities(responsibilities: Array, sample: Data) -> Array:
    """Add the row weights of `sample`, divided by its row count, to `responsibilities`.

    Each cluster gains the weight of one average row, which keeps its estimates off any bound.
    """
    return responsibilities + sample.weights[None] / sample.n_used


@jax.jit
def compute_mean_trials(totals: Array, data: Data) -> Array:
    """Return the weighted mean of the trial counts `totals`, and at least 1.

    The information in a row of `data` is proportional to this mean.
    """
    totals = jnp.broadcast_to(totals, (data.n_rows, totals.shape[1]))
    return jnp.maximum(column_moments(totals, data.row_weights)[0].mean(), 1)
