"""The E-step and the imputation of mixtures, including models of one component."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.softmax import expectation, normalize, weight_posterior
from jaxem.core.protocols import Posterior, require_method
from jaxem.core.stats import NumericalStats, RowStats
from jaxem.data.chunks import get_chunk_size, map_over_rows, sum_over_rows
from jaxem.data.container import Data
from jaxem.data.groups import copy_from_heads, count_once_per_group, weight_heads
from jaxem.data.patterns import merge_duplicate_rows, split_by_pattern
from jaxem.families.base import EStepOutput, Kernel
from jaxem.models.component_model import ComponentModel
from jaxem.models.labels import LabelSumModel, apply_known_labels
from jaxem.models.mixture.mixing import Proportions
from jaxem.models.mixture.noise import compute_noise_log_density
from jaxem.utils.struct import PyTree, Struct


class MixtureStats(Struct):
    """Expected statistics, which add over rows.

    Attributes:
        counts: The expected size of each component.
        components: The family's statistics.
        mixing: The statistics of mixing weights that depend on covariates.
        label_counts: The expected number of groups or rows with each label, if that is not
            `counts`: with groups, or with a noise component.
    """

    counts: Array
    components: Any
    mixing: NumericalStats | None = None
    label_counts: Array | None = None

    def get_label_counts(self) -> Array:
        """Return the counts from which the mixing weights are estimated."""
        return self.counts if self.label_counts is None else self.label_counts


class _Labels(Struct):
    """The distribution of the labels, and the density of the noise component if there is one."""

    mixing: Any
    weights: PyTree
    noise_density: Any

    def build_log_joint(self, kernel: Kernel, data: Data) -> Callable[[Any, Data], Array]:
        """Return a function from a chunk's features and the chunk to its ln p(x_i, k)."""
        constant = self.mixing.constant(self.weights)
        if self.noise_density is None and not data.is_grouped:
            log_joint = kernel.build_log_joint(constant)
            return lambda features, c: self.mixing.add_by_row(self.weights, log_joint(features), c)
        log_density = kernel.build_log_joint(jnp.zeros_like(self.drop_noise(constant)))

        def compute_log_joint(features: Any, chunk: Data) -> Array:
            log_densities = log_density(features)
            if self.noise_density is not None:
                noise = compute_noise_log_density(self.noise_density, chunk)
                log_densities = jnp.vstack([log_densities, noise[None]])
            log_weights = jnp.broadcast_to(constant[:, None], log_densities.shape)
            log_weights = self.mixing.add_by_row(self.weights, log_weights, chunk)
            return log_densities + count_once_per_group(chunk, log_weights)

        return compute_log_joint

    def drop_noise(self, values: Array) -> Array:
        """Return `values`, whose first axis is over the labels, for the family's components."""
        return values if self.noise_density is None else values[:-1]

    def compute_sums(self, chunk: Data, responsibilities: Array) -> tuple[PyTree, Array | None]:
        """Return the score of the mixing weights on `chunk`, and its `label_counts`."""
        responsibilities = count_once_per_group(chunk, responsibilities)
        has_counts = chunk.is_grouped or self.noise_density is not None
        score = self.mixing.compute_score(self.weights, chunk, responsibilities)
        return score, responsibilities.sum(axis=1) if has_counts else None


class MixtureBase(ComponentModel, LabelSumModel):
    """A model of independent rows, each of which comes from one of the components."""

    component_field = "components"

    @property
    def _mixing(self) -> Any:
        """The model of the mixing weights: `Proportions` or `Logistic`."""
        return Proportions()

    def _get_labels(self, params: PyTree) -> _Labels:
        return _Labels(self._mixing, self.get_weights(params), getattr(self, "noise_density", None))

    @abstractmethod
    def get_weights(self, params: PyTree) -> PyTree:
        """Return the parameters of the mixing weights."""

    def _dispatch_on_missing[T](self, function: Callable[[Data], T], data: Data) -> T:
        return self.family.dispatch_on_missing(function, data)

    def e_step(self, params: PyTree, data: Data) -> tuple[MixtureStats, Array]:
        if data.is_grouped:
            log_joints = self._compute_group_log_joints(params, data).T
            q, log_densities = normalize(
                log_joints, jnp.ones_like(log_joints[0]), data.row_weights == 0
            )
            log_likelihood = expectation(weight_heads(data).weights, log_densities)
            return self.expected_stats(params, data, q.T), log_likelihood

        def run(data: Data) -> EStepOutput:
            components = self.get_components(params)
            return self.family.accumulate(_run_e_step, components, data, self._get_labels(params))

        counts, stats, (label_sums, log_likelihood) = self._dispatch_on_missing(run, data)
        if not self._needs_rows:
            return MixtureStats(counts, stats, *label_sums), log_likelihood
        q = require_method(self, Posterior.posterior)(params, data)
        return self._with_rows(params, counts, stats, label_sums, RowStats(data, q)), log_likelihood

    def expected_stats(self, params: PyTree, data: Data, q: PyTree) -> MixtureStats:
        labels = self._get_labels(params)

        def run(data: Data) -> EStepOutput:
            kernel = self.family.kernel(self.get_components(params), data)

            def term(chunk: Data, q: Array) -> PyTree:
                responsibilities, features = (
                    weight_posterior(q, chunk),
                    kernel.compute_features(chunk),
                )
                sums = kernel.compute_sums(features, labels.drop_noise(responsibilities))
                return sums, labels.compute_sums(chunk, responsibilities)

            sums, label_sums = sum_over_rows(term, data, get_chunk_size(kernel.width), q)
            return *kernel.compute_statistics(sums), label_sums

        return self._with_rows(params, *self._dispatch_on_missing(run, data), RowStats(data, q))

    @property
    def _needs_rows(self) -> bool:
        return self._mixing.needs_rows or self.family.traits.needs_rows

    def _with_rows(
        self, params: PyTree, counts: Array, stats: PyTree, label_sums: PyTree, rows: RowStats
    ) -> MixtureStats:
        score, label_counts = label_sums
        family_rows = rows.replace(q=self._get_labels(params).drop_noise(rows.q.T).T)
        return MixtureStats(
            counts,
            self.family.add_row_stats(stats, family_rows),
            NumericalStats(score, rows.replace(data=weight_heads(rows.data)))
            if self._mixing.needs_rows
            else None,
            label_counts,
        )

    def _log_joint(self, params: PyTree, data: Data) -> tuple[Callable[[Data], Array], int]:
        kernel = self.family.build_density_kernel(self.get_components(params), data)
        log_joint = self._get_labels(params).build_log_joint(kernel, data)
        return lambda c: log_joint(kernel.compute_features(c), c), get_chunk_size(kernel.width)

    def impute(self, params: PyTree, data: Data) -> tuple[Array, Array]:
        def term(log_joint: Array, chunk: Data) -> tuple[Array, Array]:
            posterior = jax.nn.softmax(self._get_labels(params).drop_noise(log_joint), axis=0)
            means, variances = self.family.impute(self.get_components(params), chunk, posterior)
            return means.T, variances.T

        return self._run_data_pass(map_over_rows, term, params, data)

    def draw_missing(self, params: PyTree, data: Data, key: Array) -> Array:
        def term(log_joint: Array, chunk: Data, index: Array, units: Array) -> Array:
            log_joint = self._get_labels(params).drop_noise(log_joint)
            # The rows of a group share a key, and so their label.
            keys = jax.vmap(jax.random.fold_in, (None, 0))(label_key, units)
            labels = jax.vmap(jax.random.categorical)(keys, log_joint.T)
            chunk_key = jax.random.fold_in(row_key, index[0])
            return self.family.draw_missing(self.get_components(params), chunk_key, labels, chunk)

        (label_key, row_key), index = jax.random.split(key), jnp.arange(data.n_rows)
        return self._run_data_pass(
            map_over_rows, term, params, data, index, copy_from_heads(data, index)
        )

    def reduce(self, data: Data) -> tuple[Data, ...] | None:
        if self._needs_rows or data.is_grouped or data.error_variances is not None:
            return None
        if self.family.traits.has_missing_value_kernel:
            cost = self.family.get_block_cost(self.n_labels, data.x.shape[1])
            return None if cost is None else split_by_pattern(data, self.n_labels, cost)
        merged = merge_duplicate_rows(data)
        return None if merged is None else (merged,)

    def _scale_label_step(
        self, params: PyTree, new_params: PyTree, stats: MixtureStats
    ) -> Array | None:
        return self._mixing.scaled_step(
            self.get_weights(params),
            self.get_weights(new_params),
            stats.get_label_counts(),
            stats.mixing,
        )

    def _compute_label_q(self, params: PyTree, old_params: PyTree, stats: MixtureStats) -> Array:
        weights, old_weights = self.get_weights(params), self.get_weights(old_params)
        return self._mixing.expected_log(
            weights, old_weights, stats.get_label_counts(), stats.mixing
        )


def _run_e_step(kernel: Kernel, data: Data, labels: _Labels) -> EStepOutput:
    """Run the E-step over `data`, storing responsibilities for only one chunk at a time."""
    log_joint = labels.build_log_joint(kernel, data)

    def term(chunk: Data) -> tuple[PyTree, PyTree]:
        features = kernel.compute_features(chunk)
        joint = apply_known_labels(log_joint(features, chunk), chunk)
        responsibilities, log_density = normalize(joint, chunk.weights)
        model_sums = (
            labels.compute_sums(chunk, responsibilities),
            expectation(chunk.weights, log_density),
        )
        return kernel.compute_sums(features, labels.drop_noise(responsibilities)), model_sums

    sums, model_sums = sum_over_rows(term, data, get_chunk_size(kernel.width))
    return *kernel.compute_statistics(sums), model_sums
