"""Finite mixtures: each row comes from one of K components, and its label is missing."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.captions import Captions, nest_captions
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.identification import Unidentified, nest_reports
from jaxem.core.inheritance import overrides_computation
from jaxem.core.masks import get_masks
from jaxem.core.model import Traits
from jaxem.core.newton.objective import NumericalPart
from jaxem.core.params import Fixed, Params, get_nested_fixed
from jaxem.data.arrays import check_count
from jaxem.data.chunks import map_over_rows
from jaxem.data.container import Data
from jaxem.data.groups import copy_from_heads, count_once_per_group
from jaxem.data.missing import mask_empty_rows
from jaxem.families.base import Family, check_family
from jaxem.families.parameter_counts import report_excess_classes
from jaxem.families.regression import design
from jaxem.models.components import (
    compute_matching_order,
    extend_bounds_to_empty,
    has_prior,
    is_empty,
)
from jaxem.models.labels import LabelModel, check_probabilities
from jaxem.models.mixture import noise
from jaxem.models.mixture.base import MixtureBase, MixtureStats
from jaxem.models.mixture.mixing import Logistic, Proportions
from jaxem.models.mixture.starts import check_distinct_rows, start_sample
from jaxem.models.partitioned import Partitioned
from jaxem.priors import Dirichlet, check_prior
from jaxem.utils.struct import PyTree, static

_SEEDINGS = ("kmeans++", "random")


class MixtureParams(Params):
    """The parameters of a mixture.

    Attributes:
        weights: The mixing proportions, shape ``(K,)``; or `LogisticParams`. A noise component
            adds a last entry.
        components: The family's parameters.
    """

    weights: Any
    components: Any

    nested = ("components",)


class _MixtureGeometry(TreeGeometry):
    """The space of `MixtureParams`, in which an empty component's coordinates are at a bound."""

    def find_active_bounds(self, params: MixtureParams) -> MixtureParams:
        bounds = super().find_active_bounds(params)
        count = len(jax.tree.leaves(params.components)[0])
        components = extend_bounds_to_empty(is_empty(params.weights[:count]), bounds.components)
        return bounds.replace(components=components)


class Mixture(MixtureBase, Partitioned, LabelModel):
    """p(x) = Σ_k weights_k p(x | components_k).

    Its q, and its posterior, is an ``(n, K)`` array whose rows sum to 1. With `Data.groups`, the
    rows of a group share their component.

    Args:
        family: The component distribution, such as ``families.Gaussian()``.
        n_components: K, the number of components.
        seeding: How initialisation selects its K seed rows: ``"kmeans++"`` or ``"random"``.
        prior: The prior on the mixing weights. The prior on the components is set on `family`.
        mixing: ``Logistic()`` makes the weights depend on covariates.
        noise_density: The constant density of one more component, with label K, which absorbs
            outliers: usually 1 over the volume of the data. It may be given as a factor for each
            column, which rows with missing values need unless the columns have similar scales.
    """

    family: Family
    n_components: int = static()
    seeding: str = static(default="kmeans++")
    prior: Dirichlet | None = None
    mixing: Logistic | None = None
    noise_density: Any = None

    def __post_init__(self) -> None:
        check_family(self.family)
        if self.family.order:
            raise ValueError("An autoregression needs steps in order: use an HMM, not a Mixture.")
        vars(self)["n_components"] = check_count(self.n_components, "n_components", minimum=1)
        if self.seeding not in _SEEDINGS:
            raise ValueError(f"seeding is {self.seeding!r}; choose one of {_SEEDINGS}.")
        check_prior(self.prior, Dirichlet, self)
        if not isinstance(self.mixing, Logistic | None):
            raise TypeError(f"mixing is {self.mixing!r}; give jaxem.Logistic() or leave it out.")
        if self.mixing and self.prior:
            raise ValueError("Logistic mixing weights have no conjugate prior; leave prior out.")
        if self.noise_density is not None:
            vars(self)["noise_density"] = noise.validate_noise_density(self.noise_density)

    @property
    def n_labels(self) -> int:
        return self.n_components

    @property
    def _weight_count(self) -> int:
        """The number of mixing weights, with that of any noise component."""
        return self.n_components + (self.noise_density is not None)

    @property
    def _mixing(self) -> Any:
        return self.mixing or Proportions(self.prior)

    @property
    def traits(self) -> Traits:
        fields = self.family.traits.data_fields | {"labels", "groups"}
        fields |= {"censoring"} if self.noise_density is None else set()
        traits = Traits(data_fields=fields | {"covariates"} if self.mixing else fields)
        has_partition = self._weight_count > 1 or self.family.traits.has_subcomponents
        return traits if has_partition else traits._replace(max_starts=8)

    @property
    def geometry(self) -> TreeGeometry:
        geometry_type = TreeGeometry if self.mixing else _MixtureGeometry
        return geometry_type(weights=self._mixing.geometry, components=self.family.geometry)

    def get_weights(self, params: MixtureParams) -> PyTree:
        return params.weights

    def conditional_m_step(
        self, params: MixtureParams, stats: MixtureStats, fixed: Fixed
    ) -> MixtureParams:
        new_params = super().conditional_m_step(params, stats, fixed)
        if get_nested_fixed(fixed, "weights"):
            return new_params
        return new_params.replace(
            weights=self._mixing.maximize(params.weights, stats.get_label_counts(), stats.mixing)
        )

    def get_numerical_parts(
        self, params: MixtureParams, stats: MixtureStats, fixed: Fixed
    ) -> list[NumericalPart]:
        parts = super().get_numerical_parts(params, stats, fixed)
        if self.mixing is None or stats.mixing is None or overrides_computation(type(self)):
            return parts
        fixed = get_nested_fixed(fixed, "weights")
        part = self.mixing.get_numerical_part(params.weights, stats.mixing, fixed)
        return [part.nest("weights"), *parts]

    def solves_masks(self, fixed: Fixed) -> bool:
        return get_masks(fixed).keys() == {"weights"} and not overrides_computation(type(self))

    def can_prepare(self, fixed: Fixed) -> bool:
        return get_masks(fixed).keys() <= {"weights"}

    # Initialisation

    def start_sample(self, data: Data) -> Data:
        return start_sample(data, self.n_components)

    def get_min_search_rows(self, fixed: Fixed) -> int:
        return max(4096, 64 * self.n_components)

    @property
    def spreads_seeds(self) -> bool:
        return self.seeding == "kmeans++"

    def joint(self, params: MixtureParams, sample: Data) -> Array:
        joint = self._run_data_pass(map_over_rows, lambda joint, _: joint.T, params, sample).T
        return joint[: self.n_components]

    def build_initial_params(
        self, key: Array, sample: Data, assignments: Array, components: PyTree
    ) -> MixtureParams:
        proportions = assignments.sum(axis=1) / assignments.sum()
        if self.noise_density is not None:
            weight = noise.INITIAL_NOISE_WEIGHT
            proportions = jnp.append((1 - weight) * proportions, weight)
        return MixtureParams(self._mixing.start(proportions, sample), components)

    def mask_components(self, params: MixtureParams, used: Array) -> MixtureParams:
        weights = jnp.where(used, params.weights, 0)
        return params.replace(weights=weights / weights.sum())

    def first(self, params: MixtureParams, k: int, convert: Callable[[Any], Any]) -> MixtureParams:
        weights, components = jax.tree.map(
            lambda leaf: leaf[:k], (params.weights, params.components)
        )
        return MixtureParams(weights, convert(components))

    @property
    def n_probabilities(self) -> int:
        return self.n_components - 1

    def pad_components(self, family: Family, k: int) -> Self:
        return self.replace(family=family, n_components=k)

    @property
    def can_mask(self) -> bool:
        return (
            not overrides_computation(type(self))
            and self.mixing is None
            and self.noise_density is None
        )

    # The prior

    def log_prior(self, params: MixtureParams) -> Array | float:
        return self._mixing.log_prior(params.weights) + super().log_prior(params)

    def with_weak_prior(self, data: Data) -> Self:
        prior = None if self.mixing else Dirichlet(1 + 1 / self.n_components)
        return super().with_weak_prior(data).replace(prior=prior)

    # Inference with fitted parameters

    def sample_given(
        self, params: MixtureParams, key: Array, conditioning_data: Data
    ) -> tuple[Array, Array]:
        if self.noise_density is not None:
            raise ValueError(
                "A noise component has a density but no region, so it cannot be sampled."
            )
        label_key, row_key = jax.random.split(key)
        self._mixing.check_shapes(params.weights, self.n_components, conditioning_data)
        if self.mixing:
            log_weights = self.mixing.log_weights(params.weights, conditioning_data)
            labels = jax.random.categorical(label_key, log_weights, axis=0)
        else:
            labels = jax.random.choice(
                label_key, self.n_labels, (conditioning_data.n_rows,), p=params.weights
            )
        labels = copy_from_heads(conditioning_data, labels)
        return self.family.sample(params.components, row_key, labels, conditioning_data), labels

    def condition(
        self, params: MixtureParams, row: Data, kept: tuple[int, ...]
    ) -> tuple[Mixture, MixtureParams]:
        family, components = self.family.condition(params.components, row, kept)
        weights = self.posterior(params, row)[0]
        if (density := self.noise_density) is not None:
            density = jnp.exp(noise.split_noise_density(density, row.x.shape[1])[np.array(kept)])
        model = Mixture(family, self.n_components, noise_density=density)
        return model, MixtureParams(weights, components)

    # Checks

    def check_shapes(self, params: MixtureParams, data: Data | None) -> None:
        if not isinstance(params, MixtureParams):
            raise TypeError(f"The parameters must be MixtureParams, not {type(params).__name__}.")
        self._mixing.check_shapes(params.weights, self._weight_count, data)
        self.family.check_shapes(params.components, self.n_components, data)

    def check_data(self, data: Data) -> None:
        check_distinct_rows(data, self.n_components)
        self.family.check_data(data)
        if self.mixing:
            design.check_rank(data, self.mixing.covariates)
        if self.noise_density is not None:
            noise.check_noise_data(self.noise_density, data)

    def data_violations(self, data: Data) -> dict[str, Array]:
        violations = super().data_violations(data)
        if self.mixing and data.is_grouped:
            covariates = design.select_covariates(data, self.mixing.covariates)
            message = "the covariates of the mixing weights must be equal within each group"
            violations[message] = data.reduce_any(
                covariates != copy_from_heads(data, covariates)
            ).any()
        return violations

    def check_q(self, q: Any, data: Data) -> Any:
        return check_probabilities(q, data, self._weight_count)

    # Preprocessing, postprocessing and diagnostics

    def prepare(self, data: Data) -> Self:
        if self.mixing is None or overrides_computation(type(self)):
            return super().prepare(data)
        return super().prepare(data).replace(mixing=self.mixing.prepare(data))

    def needs_exact_objective(self, params: MixtureParams, data: Data) -> Array | bool:
        return bool(self.mixing) or self.family.needs_exact_objective(params.components, data)

    def canonical(self, params: MixtureParams) -> MixtureParams:
        params = super().canonical(params)
        return self._reorder(params, jnp.argsort(self.family.sort_key(params.components)))

    def align(self, params: MixtureParams, reference: MixtureParams) -> MixtureParams:
        target = reference.components
        equal_weights = jnp.ones(self.n_components, jax.tree.leaves(target)[0].dtype)
        fractions = equal_weights if self.mixing else reference.weights[: self.n_components]
        reordered = self._reorder(
            params, compute_matching_order(self.family, params.components, target, fractions)
        )
        return super().align(reordered, reference)

    def _reorder(self, params: MixtureParams, order: Array) -> MixtureParams:
        if self.prior is not None and np.size(self.prior.concentration) > 1:
            return params  # The prior is not invariant to permuting the components.
        components = jax.tree.map(lambda leaf: leaf[order], params.components)
        order = order if self.noise_density is None else jnp.append(order, self.n_components)
        return MixtureParams(self._mixing.reorder(params.weights, order), components)

    def captions(self, params: MixtureParams, data: Data) -> Captions:
        weight_captions = (
            design.get_coefficient_labels(data, self.mixing.covariates) if self.mixing else {}
        )
        return nest_captions("weights", weight_captions) | super().captions(params, data)

    def _compute_proportions(self, params: MixtureParams, data: Data, fixed: Fixed) -> Array:
        if not (self.mixing or self.prior or "weights" in fixed):
            return params.weights[: self.n_components]
        observed = mask_empty_rows(data)
        stats = self.e_step(self.geometry.to_internal(params), observed)[0]
        return stats.counts / observed.total_weight

    def _compute_marginals(self, params: MixtureParams, data: Data) -> Array | None:
        return (
            self.posterior(params, data)[:, : self.n_components] if self._weight_count > 1 else None
        )

    def find_unidentified(
        self, params: MixtureParams, data: Data, fixed: Fixed
    ) -> list[Unidentified]:
        reports = super().find_unidentified(params, data, fixed)
        if self.mixing and not any(
            name.startswith("weights") for name in (*fixed, *get_masks(fixed))
        ):
            totals = count_once_per_group(data, jnp.ones((1, data.n_rows), data.x.dtype))
            reports += nest_reports(
                "weights", [self.mixing.find_separation(params.weights, data, totals)]
            )
        if fixed or data.labels is not None or self.mixing or data.is_grouped or has_prior(self):
            return reports
        return reports + report_excess_classes(
            params, self.n_components, self.n_codes(data.x.shape[1])
        )
