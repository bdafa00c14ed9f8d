"""The base of mixtures and hidden Markov models, whose components come from a `Family`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxem.core.captions import Captions, nest_captions
from jaxem.core.flags import Flags
from jaxem.core.identification import Unidentified, nest_reports
from jaxem.core.inheritance import overrides_any_member, overrides_computation
from jaxem.core.masks import get_masks
from jaxem.core.model import Model
from jaxem.core.newton.objective import NumericalPart
from jaxem.core.params import Fixed, get_nested_fixed
from jaxem.data.container import Data
from jaxem.data.measurement_errors import has_exact_values
from jaxem.data.missing import mask_empty_rows
from jaxem.families.base import Family, find_data_violations
from jaxem.models.components import find_prior_violations, is_empty, zero_empty_counts
from jaxem.models.degeneracy import examine_components
from jaxem.models.labels import find_label_violations
from jaxem.utils.struct import PyTree


class ComponentModel(Model, ABC):
    """A model of K components of one `family`, and of a latent label that selects among them.

    This class does the family's part of each method. A subclass adds the labels' part.
    """

    component_field: ClassVar[str]
    """The field of the parameters, and of the statistics, that holds the family's part."""

    if TYPE_CHECKING:

        @property
        def family(self) -> Family: ...

    @property
    @abstractmethod
    def n_labels(self) -> int:
        """K, the number of components."""

    def get_components(self, params: PyTree) -> PyTree:
        """Return the family's part of `params`."""
        return getattr(params, self.component_field)

    def with_components(self, params: PyTree, components: PyTree) -> PyTree:
        """Return `params` with `components` as the family's part."""
        return params.replace(**{self.component_field: components})

    def get_component_fixed(self, fixed: Fixed) -> Fixed:
        """Return the names in `fixed` that belong to the family, as the family names them."""
        return get_nested_fixed(fixed, self.component_field)

    def with_family(self, family: Any) -> Self:
        """Return a copy of this model whose `family` is `family`."""
        return self.replace(family=family)

    # The M-step and the objective

    def m_step(self, params: PyTree, stats: PyTree) -> PyTree:
        return self.conditional_m_step(params, stats, ())

    def conditional_m_step(self, params: PyTree, stats: PyTree, fixed: Fixed) -> PyTree:
        components = self.family.maximize(
            self.get_components(params),
            zero_empty_counts(stats.counts),
            getattr(stats, self.component_field),
            self.get_component_fixed(fixed),
        )
        return self.with_components(params, components)

    def leap(
        self, params: PyTree, new_params: PyTree, stats: PyTree, fixed: Fixed
    ) -> tuple[PyTree, Array] | None:
        update = self.family.leap(
            self.get_components(params),
            self.get_components(new_params),
            zero_empty_counts(stats.counts),
            getattr(stats, self.component_field),
            self.get_component_fixed(fixed),
        )
        return update and (self.with_components(new_params, update[0]), update[1])

    def get_numerical_parts(
        self, params: PyTree, stats: PyTree, fixed: Fixed
    ) -> list[NumericalPart]:
        if overrides_computation(type(self)):
            return []
        parts = self.family.get_numerical_parts(
            self.get_components(params),
            zero_empty_counts(stats.counts),
            getattr(stats, self.component_field),
            self.get_component_fixed(fixed),
        )
        return [part.nest(self.component_field) for part in parts]

    def restate(self, stats: PyTree, params: PyTree, new_params: PyTree) -> PyTree:
        family_stats = self.family.restate(
            stats.counts,
            getattr(stats, self.component_field),
            self.get_components(params),
            self.get_components(new_params),
        )
        return stats.replace(**{self.component_field: family_stats})

    def scaled_step(self, params: PyTree, new_params: PyTree, stats: PyTree) -> Array | None:
        label_step = self._scale_label_step(params, new_params, stats)
        family_step = self.family.scale_m_step(
            self.get_components(params),
            self.get_components(new_params),
            stats.counts,
            getattr(stats, self.component_field),
        )
        if label_step is None or family_step is None:
            return None
        return jnp.concatenate([label_step, family_step.ravel()])

    @abstractmethod
    def _scale_label_step(self, params: PyTree, new_params: PyTree, stats: PyTree) -> Array | None:
        """Return the labels' part of `scaled_step`."""

    def log_prior(self, params: PyTree) -> Array | float:
        return self.family.log_prior(self.get_components(params))

    def with_weak_prior(self, data: Data) -> Self:
        return self.with_family(self.family.with_weak_prior(data, self.n_labels))

    def q_function(self, params: PyTree, old_params: PyTree, data: Data) -> Array:
        # Use the E-step's statistics, so that a check of Fisher's identity also verifies them.
        return self.build_surrogate(old_params, data)[0](params)

    def build_surrogate(
        self, params: PyTree, data: Data
    ) -> tuple[Callable[[PyTree], Array], Array]:
        stats, log_likelihood = self.e_step(params, data)
        return lambda new_params: self.compute_q(new_params, params, stats), log_likelihood

    def compute_q(self, params: PyTree, old_params: PyTree, stats: PyTree) -> Array:
        family_term = self.family.expected_log_density(
            self.get_components(params),
            self.get_components(old_params),
            stats.counts,
            getattr(stats, self.component_field),
        )
        return self._compute_label_q(params, old_params, stats) + family_term

    @abstractmethod
    def _compute_label_q(self, params: PyTree, old_params: PyTree, stats: PyTree) -> Array:
        """Return E[ln p(z|θ)], the labels' part of Q."""

    # Checks

    def n_codes(self, n_columns: int) -> Sequence[int | None]:
        return self.family.n_codes(n_columns)

    def data_violations(self, data: Data) -> dict[str, Array]:
        violations = find_label_violations(data, self.n_labels) | find_data_violations(
            self.family, data
        )
        return violations | find_prior_violations(self)

    # Before and after a fit

    def prepare(self, data: Data) -> Self:
        if overrides_computation(type(self)):
            return self
        return self.with_family(self.family.prepare(data, self.n_labels))

    def can_pad(self, data: Data) -> bool:
        return not (self._needs_rows or overrides_any_member(type(self)))

    @property
    def _needs_rows(self) -> bool:
        """Whether the M-step needs the rows and their posterior, and not only sums over them."""
        return self.family.traits.needs_rows

    def needs_exact_objective(self, params: PyTree, data: Data) -> Array | bool:
        return self.family.needs_exact_objective(self.get_components(params), data)

    def is_singular(self, params: PyTree, fixed: Fixed) -> Array | None:
        return None if self.family.traits.is_discrete else self.geometry.is_singular(params, fixed)

    def examine_degeneracy(
        self, params: PyTree, data: Data, fixed: Fixed, flags: Flags
    ) -> tuple[Array, Flags]:
        components = self.get_components(self.geometry.to_internal(params))
        is_justified, flags = examine_components(
            self.family, components, data, self.get_component_fixed(fixed), flags
        )
        if data.error_variances is not None:  # Errors bound the likelihood at a variance of zero.
            is_justified |= ~has_exact_values(data)
        return is_justified, flags

    def captions(self, params: PyTree, data: Data) -> Captions:
        captions = self.family.captions(self.get_components(params), data)
        return nest_captions(self.component_field, captions)

    def flags(self, params: PyTree, data: Data, fixed: Fixed) -> Flags:
        proportions = self._compute_proportions(params, data, fixed)
        observed = mask_empty_rows(data)
        # Use at least the row count as the sample size, as the weights may sum to 1.
        row_count = jnp.maximum(observed.total_weight, observed.n_used)
        flags = self.family.flags(
            self.get_components(params), proportions * row_count, self.get_component_fixed(fixed)
        )
        if (excess := flags.excess_log_likelihood) is not None:
            flags = flags.replace(excess_log_likelihood=excess * observed.total_weight / row_count)
        empty = is_empty(proportions)
        spurious = None if flags.spurious is None else flags.spurious & ~empty
        if spurious is not None and data.error_variances is not None:
            spurious &= has_exact_values(data)
        return flags.replace(empty=empty, spurious=spurious)

    @abstractmethod
    def _compute_proportions(self, params: PyTree, data: Data, fixed: Fixed) -> Array:
        """Return the fraction of the observed rows in each component, at the user's `params`."""

    def find_unidentified(self, params: PyTree, data: Data, fixed: Fixed) -> list[Unidentified]:
        has_missing = data.missingness is not None and data.missingness.is_static
        reports = self.family.find_unidentified(
            self.get_components(params),
            data,
            self._compute_marginals(params, data)
            if has_missing or self.family.traits.needs_rows
            else None,
            self.get_component_fixed((*fixed, *get_masks(fixed))),
        )
        return self._adopt_reports(reports)

    @abstractmethod
    def _compute_marginals(self, params: PyTree, data: Data) -> Array | None:
        """Return the component probabilities of each row, ``(n, K)``; None for one component."""

    def _adopt_reports(self, reports: list[Unidentified]) -> list[Unidentified]:
        """Return the family's `reports` with the leaf names and shapes of this model."""
        return nest_reports(self.component_field, reports)
