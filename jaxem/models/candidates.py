"""Candidate batches for models that differ only in K and in Gaussian covariance structure."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.candidates import CandidateBatch
from jaxem.core.inheritance import overrides_computation
from jaxem.data.container import Data
from jaxem.families.base import Family
from jaxem.families.covariance.base import Structure
from jaxem.families.covariance.matrices import Dense
from jaxem.families.covariance.rotated import count_covariances
from jaxem.families.gaussian.any_structure import AnyStructure, encode_structure
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.gaussian.preconditioner import build_preconditioner
from jaxem.models.mixture.starts import build_assignments
from jaxem.priors import Prior
from jaxem.utils.struct import PyTree

# Above this column count, a separate E-step for diagonal structures is worth its compilation time.
_MAX_SHARED_COLUMNS = 16


class MaskedCandidateBatch(CandidateBatch):
    """A model padded to the largest K; a candidate's extra components have probability 0."""

    model: Any

    @property
    def _has_mixed_structures(self) -> bool:
        return isinstance(self.model.family, AnyStructure)

    def code(self, candidate: Any) -> tuple[int, ...]:
        return candidate.n_labels, *(
            encode_structure(candidate.family.covariance) if self._has_mixed_structures else ()
        )

    def seed(self, code: Array, data: Data, key: Array) -> PyTree:
        sample = self.model.start_sample(data)
        return self._start(code, key, sample, self.model.draw_partition(key, sample, code[0]))

    def build_warm_start(
        self, code: Array, data: Data, key: Array, parent: PyTree, move: Array
    ) -> PyTree:
        model, sample = self.model, self.model.start_sample(data)
        log_joint = model.joint(parent, sample)
        perturbed_labels = model.perturb_labels(key, sample, log_joint, code[0])
        labels = jnp.where(move, perturbed_labels, jnp.argmax(log_joint, axis=0))
        return self._start(
            code, key, sample, build_assignments(sample, labels, len(log_joint), key)
        )

    def _start(self, code: Array, key: Array, sample: Data, assignments: Array) -> PyTree:
        model, used = self.model, np.arange(len(assignments)) < code[0]
        components = model.family.draw_start(key, sample, assignments)
        if self._has_mixed_structures:
            counts = jnp.where(used, assignments.sum(axis=1), 0)
            components = model.family.conform(components, counts, code[1:])
        return model.mask_components(
            model.build_initial_params(key, sample, assignments, components), used
        )

    def n_parameters(self, candidate: Any, data: Data) -> int:
        family, k = candidate.family, candidate.n_labels
        if _is_builtin_gaussian(
            family
        ):  # Tracing `init` for a hundred candidates would take seconds.
            d = data.x.shape[1]
            return candidate.n_probabilities + k * d + count_covariances(family.covariance, k, d)
        start = jax.eval_shape(candidate.init, data, jax.eval_shape(jax.random.key, 0))
        return int(candidate.n_parameters(jax.tree.map(jnp.ones_like, start), ()))

    def extract_candidate_params(self, params: PyTree, candidate: Any) -> PyTree:
        convert = (
            partial(self.model.family.extract_candidate_params, candidate.family)
            if self._has_mixed_structures
            else lambda components: components
        )
        return self.model.first(params, candidate.n_labels, convert)


def group_candidates(models: Sequence[Any], data: Data) -> list[tuple[CandidateBatch, list[int]]]:
    """Return each candidate batch with its indices into `models`."""
    if data.labels is not None:
        return []
    is_gaussian = [_is_builtin_gaussian(model.family) for model in models]
    # Ill-conditioned columns need preconditioning, and structures allow different transforms.
    preconditioner = (
        build_preconditioner(data, 1, Structure())
        if any(is_gaussian) and data.x.shape[1] <= 256
        else None
    )
    can_merge_structures = (
        data.censoring is None
        and data.error_variances is None
        and not (preconditioner and (preconditioner.has_linear_map or preconditioner.null.any()))
    )
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, model in enumerate(models):
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Prior))
        if not model.can_mask or any(isinstance(node, Prior) for node in nodes):
            continue
        family, use_dense = model.family, None
        if is_gaussian[index] and can_merge_structures:
            use_dense = family.structure.algebra is Dense or data.x.shape[1] <= _MAX_SHARED_COLUMNS
            family = Gaussian()
        leaves, structure = jax.tree.flatten(model.pad_components(family, 1))
        groups[structure, use_dense, *(np.asarray(leaf).tobytes() for leaf in leaves)].append(index)
    return [
        (_build_candidate_batch([models[i] for i in indices]), indices)
        for indices in groups.values()
        if len(indices) > 1
    ]


def _build_candidate_batch(models: list[Any]) -> MaskedCandidateBatch:
    family = models[0].family
    if _is_builtin_gaussian(family) and len(structures := {m.family.structure for m in models}) > 1:
        family = AnyStructure(any(structure.algebra is Dense for structure in structures))
    return MaskedCandidateBatch(
        models[0].pad_components(family, max(model.n_labels for model in models))
    )


def _is_builtin_gaussian(family: Family) -> bool:
    """Return whether `family` computes as `Gaussian` does, so `AnyStructure` can replace it."""
    return isinstance(family, Gaussian) and not overrides_computation(type(family))
