"""Models of K components that are initialised from a partition and can mask extra components."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.local_moves import compute_component_evidence, perturb_partition
from jaxem.algorithms.seeding import (
    MIN_WIDE_COLUMN_COUNT,
    draw_metric,
    refine_partition,
    seed_partition,
)
from jaxem.core.candidates import CandidateBatch
from jaxem.data.container import Data
from jaxem.data.groups import sum_within_groups, weight_heads
from jaxem.families.base import Family
from jaxem.models.candidates import group_candidates
from jaxem.models.component_model import ComponentModel
from jaxem.models.mixture.starts import build_assignments
from jaxem.utils.struct import PyTree


class Partitioned(ComponentModel):
    """The initialisation and masking shared by mixtures and hidden Markov models.

    A partition is passed as `assignments`, the weight of each row in each cluster, of shape
    ``(K, rows)``.
    """

    @abstractmethod
    def start_sample(self, data: Data) -> Data:
        """Return the weighted subsample of `data` that is partitioned for initialisation."""

    def seed_points(self, key: Array, sample: Data) -> Array:
        """Return the feature vector of each row of `sample`, among which seeds are drawn."""
        points = self.family.points(sample)
        if not sample.is_grouped:
            return points
        is_observed = ~jnp.isnan(points)
        totals = sum_within_groups(sample, jnp.where(is_observed, points, 0))
        return totals / sum_within_groups(sample, is_observed.astype(points.dtype))

    @property
    def spreads_seeds(self) -> bool:
        """Return whether seeds are drawn by k-means++."""
        return True

    @abstractmethod
    def joint(self, params: PyTree, sample: Data) -> Array:
        """Return ln p(x_i, k) under `params` for the rows of `sample`, shape ``(K, rows)``."""

    def order_partition(self, assignments: Array, sample: Data) -> Array:
        """Return the `assignments` of `sample`, with the clusters in their initial order."""
        return assignments

    @abstractmethod
    def build_initial_params(
        self, key: Array, sample: Data, assignments: Array, components: PyTree
    ) -> PyTree:
        """Return initial parameters with `components`, estimating the others from `assignments`."""

    def draw_partition(self, key: Array, sample: Data, used: Any) -> Array:
        """Return a random partition of `sample` into the first `used` clusters, ``(K, rows)``."""
        k, points = self.n_labels, draw_metric(key, self.seed_points(key, sample), sample.weights)
        labels = seed_partition(
            key,
            points,
            sample.weights,
            k,
            spread_out=self.spreads_seeds,
            known=sample.labels,
            used=used,
        )
        labels = self.family.repartition(key, sample, labels, k) % used
        is_wide = sample.x.shape[1] >= MIN_WIDE_COLUMN_COUNT
        if sample.n_rows > 2048 and is_wide and sample.labels is None:
            # Lloyd iterations make restarts similar, which harms small problems. In many columns,
            # however, one seed row represents its cluster poorly, and few restarts are affordable.
            labels = refine_partition(points, sample.weights, labels, k, 8)
        return build_assignments(sample, labels, k, key)

    def _start(self, key: Array, sample: Data, assignments: Array) -> PyTree:
        assignments = self.order_partition(assignments, sample)
        return self.build_initial_params(
            key, sample, assignments, self.family.draw_start(key, sample, assignments)
        )

    def init(self, data: Data, key: Array) -> PyTree:
        sample = self.start_sample(data)
        return self._start(key, sample, self.draw_partition(key, sample, self.n_labels))

    def perturb_labels(
        self, key: Array, sample: Data, log_joint: Array, used: Array | None = None
    ) -> Array:
        """Return the labels of `sample` after a local move; see `perturb_partition`."""
        return perturb_partition(
            key, self.seed_points(key, sample), weight_heads(sample).weights, log_joint, used
        )

    def neighbour(self, params: PyTree, data: Data, key: Array) -> PyTree:
        if (k := self.n_labels) == 1:
            return self.init(data, key)
        sample = self.start_sample(data)
        labels = self.perturb_labels(key, sample, self.joint(params, sample))
        return self._start(key, sample, build_assignments(sample, labels, k, key))

    def measure_evidence(self, params: PyTree, sample: Data) -> Array:
        return compute_component_evidence(self.joint(params, sample), weight_heads(sample).weights)

    # Masks

    @property
    @abstractmethod
    def can_mask(self) -> bool:
        """Return whether a component of probability 0 stays at 0 and affects no other parameter."""

    @property
    @abstractmethod
    def n_probabilities(self) -> int:
        """Return the number of free parameters that do not belong to the family."""

    @abstractmethod
    def pad_components(self, family: Family, k: int) -> Self:
        """Return a copy of this model with `k` components of `family`."""

    @abstractmethod
    def mask_components(self, params: PyTree, used: Array) -> PyTree:
        """Return `params` with probability 0 for the components where the mask `used` is False."""

    @abstractmethod
    def first(self, params: PyTree, k: int, convert: Callable[[Any], Any]) -> PyTree:
        """Return `params` for the first `k` components, applying `convert` to the family's part."""

    def batch_candidates(
        self, models: Sequence[Self], data: Data
    ) -> list[tuple[CandidateBatch, list[int]]]:
        return group_candidates(models, data)
