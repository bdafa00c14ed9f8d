"""Variational Bayes for mixtures (Attias 2000; Blei and Jordan 2006)."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms.local_moves import perturb_partition
from jaxem.algorithms.seeding import build_assignment_weights, draw_uniform
from jaxem.core.captions import Captions, nest_captions
from jaxem.core.compilation import compiled
from jaxem.core.flags import Flags
from jaxem.core.geometry.arrays import Positive
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.inheritance import overrides_any_member
from jaxem.core.model import Traits
from jaxem.core.params import Fixed, Params, cast, get_nested_fixed, restore_fixed
from jaxem.data.arrays import check_count
from jaxem.data.chunks import map_over_rows
from jaxem.data.container import Data
from jaxem.data.schema import get_schema, set_schema
from jaxem.families import Categorical, Family, Gaussian, Poisson
from jaxem.families.base import check_shape, find_data_violations
from jaxem.families.conjugate.base import Conjugate
from jaxem.families.conjugate.counts import CategoricalConjugate, PoissonConjugate
from jaxem.families.conjugate.gaussian import GaussianConjugate
from jaxem.families.covariance.coupled import NonConjugateCovariance
from jaxem.models.components import find_prior_violations
from jaxem.models.labels import LabelModel
from jaxem.models.mixture.base import MixtureStats
from jaxem.models.mixture.model import Mixture, MixtureParams
from jaxem.models.mixture.starts import build_assignments, start_sample
from jaxem.models.variational import weights
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import compute_dirichlet_divergence
from jaxem.priors import Dirichlet, Prior, StickBreaking
from jaxem.utils.control import select, stop_traced_gradients
from jaxem.utils.struct import PyTree, Struct, internal, static

_CONJUGATES: dict[type, type[Conjugate]] = {
    Gaussian: GaussianConjugate,
    Poisson: PoissonConjugate,
    Categorical: CategoricalConjugate,
}


class VariationalParams(Params):
    """q(θ), a distribution over the parameters of a mixture.

    Attributes:
        concentrations: The parameters of q over the mixing weights: shape ``(K,)`` for a Dirichlet,
            or ``(K − 1, 2)`` for the Beta distributions of stick-breaking.
        components: A `GaussianPosterior`, `PoissonPosterior` or `CategoricalPosterior`.
        prior: The weak prior derived from the data at initialisation, if the family has no prior.
        sticks: Whether `concentrations` parameterises stick-breaking.
    """

    concentrations: Any
    components: Any
    prior: Prior | None = None
    sticks: bool = static(default=False)

    @property
    def weights(self) -> Array:
        """Return the expected mixing weights, shape ``(K,)``."""
        return weights.expected_weights(self.concentrations, self.sticks)


class _LogWeights(Struct):
    """The log weights of the plug-in mixture, where c = E_q[ln p(x|θ)] − ln p(x|plug-in θ).

    Attributes:
        complete: E[ln π] + c for a complete row, shape ``(K,)``.
        by_column: The term of c that a missing column omits, shape ``(K, d)``, or None.
    """

    complete: Array
    by_column: Array | None


class _PlugInMixing(Struct):
    """The replacement for `Proportions` in a mixture whose weights are `_LogWeights`."""

    needs_rows = False

    def compute_score(self, logs: _LogWeights, chunk: Data, responsibilities: Array) -> None:
        return None

    def constant(self, logs: _LogWeights) -> Array:
        return logs.complete

    def add_by_row(self, logs: _LogWeights, log_joint: Array, chunk: Data) -> Array:
        if logs.by_column is None or chunk.missingness is None:
            return log_joint
        return log_joint - matmul(logs.by_column, jnp.isnan(chunk.x.T).astype(log_joint.dtype))


class _PlugInMixture(Mixture):
    """The mixture with log-joint E_q[ln p(x, z|θ)], so that its E-step is the variational one."""

    @property
    def _mixing(self) -> _PlugInMixing:
        return _PlugInMixing()


class _VariationalGeometry(TreeGeometry):
    """The space of `VariationalParams`. Their `prior` is constant, and has no coordinates."""

    def split(self, tree: VariationalParams) -> list[PyTree]:
        return [tree.concentrations, tree.components]

    def to_local_coordinates(self, origin: VariationalParams, params: VariationalParams) -> Any:
        return super().to_local_coordinates(origin, params).replace(prior=None)

    def unconstrain(self, params: VariationalParams) -> Any:
        raise NotImplementedError("A VariationalMixture has no absolute coordinates to flatten.")

    def find_dimensionless(self, params: VariationalParams) -> Any:
        return self.fill_mask(params, False)

    find_active_bounds = find_structural_zeros = find_dimensionless


class VariationalMixture(LabelModel):
    """A Bayesian mixture with posterior approximation q(z) q(θ). Unneeded components become empty.

    Its parameters are q(θ). Its `log_likelihood` is the data term of the ELBO and its `log_prior`
    is −KL(q(θ) ‖ p(θ)), so a fit's `objective` is the ELBO, a lower bound on the evidence.
    Scores, samples and imputations come from the posterior predictive.

    Args:
        family: `Gaussian`, `Poisson` or `Categorical`. If it has no prior, initialisation derives
            one from the data by `with_weak_prior`, and stores it in the parameters.
        n_components: K, the maximum number of components.
        prior: The prior on the mixing weights: a `Dirichlet` or a `StickBreaking`. The default is
            Dirichlet(1 / K).
    """

    family: Any
    n_components: int = static()
    prior: Dirichlet | StickBreaking | None = None
    default: Prior | None = internal()

    traits = Traits(
        data_fields=frozenset(["labels"]),
        unsupported_features={
            "standard errors": "its parameters are already a posterior distribution",
            "information criteria": "compare the objectives of fits, which bound the evidence",
        },
    )

    def __post_init__(self) -> None:
        if not any(isinstance(self.family, base) for base in _CONJUGATES):
            raise TypeError(
                f"family is {self.family!r}; variational Bayes needs families.Gaussian(), "
                "Poisson() or Categorical(n_categories)."
            )
        if isinstance(getattr(self.family, "structure", None), NonConjugateCovariance):
            raise ValueError(
                f"Variational Bayes needs a conjugate prior, which {self.family.covariance} lacks; "
                "use EII, VII, EEI, VVI, EEE or VVV."
            )
        vars(self)["n_components"] = check_count(self.n_components, "n_components", minimum=1)
        if not isinstance(self.prior, Dirichlet | StickBreaking | None):
            raise TypeError(f"prior is {self.prior!r}; give a Dirichlet or a StickBreaking.")

    @property
    def n_labels(self) -> int:
        return self.n_components

    @property
    def geometry(self) -> TreeGeometry:
        return _VariationalGeometry(concentrations=Positive(), components=self._get_conjugate(None))

    @property
    def _weight_prior(self) -> Dirichlet | StickBreaking:
        return self.prior or Dirichlet(1 / self.n_components)

    @property
    def _has_stick_breaking_prior(self) -> bool:
        return isinstance(self.prior, StickBreaking)

    @property
    def _mixture(self) -> _PlugInMixture:
        return _PlugInMixture(self.family, self.n_components)

    def _get_conjugate(self, prior: Prior | None) -> Conjugate:
        """Return the family's `Conjugate`, using `prior` if the family has no prior."""
        family = self.family if self.family.prior else self.family.replace(prior=prior)
        return next(c for base, c in _CONJUGATES.items() if isinstance(family, base))(family)

    def _plug_in(self, params: VariationalParams) -> MixtureParams:
        components, offsets = self._get_conjugate(params.prior).plug_in(params.components)
        total_offsets = offsets.reshape(len(offsets), -1).sum(axis=1)
        log_weights = weights.compute_expected_log_weights(params.concentrations) + total_offsets
        return MixtureParams(
            _LogWeights(log_weights, offsets if offsets.ndim == 2 else None), components
        )

    def _log_joint(
        self, params: VariationalParams, data: Data
    ) -> tuple[Callable[[Data], Array], int]:
        return self._mixture._log_joint(self._plug_in(params), data)

    def _dispatch_on_missing(self, function: Callable[[Data], Any], data: Data) -> Any:
        return self._mixture._dispatch_on_missing(function, data)

    # E-step and M-step

    def e_step(self, params: VariationalParams, data: Data) -> tuple[MixtureStats, Array]:
        return self._mixture.e_step(self._plug_in(params), data)

    def expected_stats(self, params: VariationalParams, data: Data, q: Array) -> MixtureStats:
        return self._mixture.expected_stats(self._plug_in(params), data, q)

    def m_step(self, params: VariationalParams, stats: MixtureStats) -> VariationalParams:
        conjugate = self._get_conjugate(params.prior)
        return params.replace(
            concentrations=weights.concentrations(self._weight_prior, stats.counts),
            components=conjugate.update(params.components, stats.counts, stats.components),
        )

    def conditional_m_step(
        self, params: VariationalParams, stats: MixtureStats, fixed: Fixed
    ) -> VariationalParams:
        if 0 < len(get_nested_fixed(fixed, "components")) < len(jax.tree.leaves(params.components)):
            raise ValueError('A VariationalMixture can hold "concentrations" or all "components".')
        return restore_fixed(self.m_step(params, stats), params, fixed)

    def restate(
        self, stats: MixtureStats, params: VariationalParams, new_params: VariationalParams
    ) -> MixtureStats:
        return self._mixture.restate(stats, self._plug_in(params), self._plug_in(new_params))

    def can_pad(self, data: Data) -> bool:
        return not overrides_any_member(type(self))

    # Initialisation

    def init(self, data: Data, key: Array) -> VariationalParams:
        start = Mixture(self.family, self.n_components).init(data, key)
        return self._build_params(start.components, start.weights * data.total_weight, self.default)

    def neighbour(self, params: VariationalParams, data: Data, key: Array) -> VariationalParams:
        """Return `params` with one component emptied or, half of the time, with one split."""
        if (k := self.n_components) == 1:
            return params
        counts = self._compute_sizes(params, data)
        (drop_draw, *component_draws) = draw_uniform(key, 1, 7 + k)[0, 6:]
        # Among the active components, smaller ones are more likely to be emptied.
        drop_scores = jnp.where(
            self._find_empty_components(counts, data), 0, jnp.stack(component_draws) / counts**0.25
        )
        remaining_counts = jnp.where(np.arange(k) == jnp.argmax(drop_scores), 0, counts)
        centres = self._get_conjugate(params.prior).split(params.components)[0]

        points = self.family.points(sample := start_sample(data, k))
        log_joint = self._run_data_pass(
            map_over_rows, lambda log_joint, _: log_joint.T, params, sample
        ).T
        labels = perturb_partition(key, points, sample.weights, log_joint)
        split = self.family.start(sample, build_assignments(sample, labels, k, key))
        split = split, build_assignment_weights(labels, sample.weights, k).sum(axis=1)
        should_drop = (drop_draw < 0.5) & (jnp.sum(drop_scores > 0) > 1)
        return self._build_params(
            *select(should_drop, (centres, remaining_counts), split), params.prior
        )

    def _build_params(
        self, centres: PyTree, counts: Array, prior: Prior | None
    ) -> VariationalParams:
        if (
            self._has_stick_breaking_prior
        ):  # The stick-breaking prior favours the earlier components.
            order = jnp.argsort(-counts)
            centres, counts = jax.tree.map(lambda leaf: leaf[order], (centres, counts))
        alpha = weights.concentrations(self._weight_prior, counts)
        return VariationalParams(
            alpha,
            self._get_conjugate(prior).build_posterior(centres, counts),
            prior,
            self._has_stick_breaking_prior,
        )

    def with_defaults(self, params: VariationalParams, data: Data) -> VariationalParams:
        return params.replace(prior=_build_default_prior(self.family, data, self.n_components))

    # The objective

    @property
    def figure(self) -> str:
        return "bound"

    def log_prior(self, params: VariationalParams) -> Array:
        alpha = params.concentrations
        prior = weights.concentrations(
            self._weight_prior, jnp.zeros(self.n_components, alpha.dtype)
        )
        component_divergence = self._get_conjugate(params.prior).compute_kl(params.components)
        return -compute_dirichlet_divergence(alpha, prior) - component_divergence

    def with_weak_prior(self, data: Data) -> Self:
        return self.replace(family=self.family.with_weak_prior(data, self.n_components), prior=None)

    def q_function(
        self, params: VariationalParams, old_params: VariationalParams, data: Data
    ) -> Array:
        return self.build_surrogate(old_params, data)[0](params)

    def build_surrogate(
        self, params: VariationalParams, data: Data
    ) -> tuple[Callable[[VariationalParams], Array], Array]:
        stats, data_term = self.e_step(params, data)
        return lambda new_params: self.compute_q(new_params, params, stats), data_term

    def compute_q(
        self, params: VariationalParams, old_params: VariationalParams, stats: PyTree
    ) -> Array:
        plug_in_params, counts = self._plug_in(params), stats.counts
        component_term = self.family.expected_log_density(
            plug_in_params.components,
            self._plug_in(old_params).components,
            counts,
            stats.components,
        )
        if (terms := plug_in_params.weights.by_column) is not None:
            component_term -= jnp.sum(terms * (counts[:, None] - stats.components.counts))
        return component_term + jnp.sum(counts * plug_in_params.weights.complete)

    # Inference with fitted parameters

    def predictive(self, params: VariationalParams) -> tuple[Mixture, MixtureParams]:
        """Return the posterior predictive distribution as a `Mixture` and its parameters."""
        family, components = self._get_conjugate(params.prior).predictive(params.components)
        mixture_params = set_schema(MixtureParams(params.weights, components), get_schema(params))
        return Mixture(family, self.n_components), mixture_params

    def score_samples(self, params: VariationalParams, data: Data) -> Array:
        mixture, mixture_params = self.predictive(params)
        return mixture.score_samples(mixture_params, data)

    def sample(self, params: VariationalParams, key: Array, n: int) -> tuple[Array, Array]:
        mixture, mixture_params = self.predictive(params)
        return mixture.sample(mixture_params, key, n)

    def impute(self, params: VariationalParams, data: Data) -> tuple[Array, Array]:
        mixture, mixture_params = self.predictive(params)
        return mixture.impute(mixture_params, data)

    def draw_missing(self, params: VariationalParams, data: Data, key: Array) -> Array:
        mixture, mixture_params = self.predictive(params)
        return mixture.draw_missing(mixture_params, data, key)

    def scaled_step(
        self, params: VariationalParams, new_params: VariationalParams, stats: MixtureStats
    ) -> Array:
        conjugate = self._get_conjugate(None)
        posteriors = (params.components, new_params.components)
        centre_steps = self.family.scaled_step(
            *(conjugate.split(q)[0] for q in posteriors), stats.counts + 1
        )
        root_steps = jnp.sqrt(new_params.concentrations) - jnp.sqrt(params.concentrations)
        return jnp.concatenate([2 * root_steps.ravel(), centre_steps.ravel()])

    # Checks

    def n_codes(self, n_columns: int) -> Sequence[int | None]:
        return self.family.n_codes(n_columns)

    def check_shapes(self, params: VariationalParams, data: Data | None) -> None:
        if not isinstance(params, VariationalParams):
            raise TypeError(
                f"The parameters must be VariationalParams, not {type(params).__name__}."
            )
        if not (self.family.prior or params.prior):
            raise ValueError("Neither the family nor the parameters have a prior; give one.")
        if params.sticks != self._has_stick_breaking_prior:
            raise ValueError(f"The parameters have sticks={params.sticks}, unlike the prior.")
        k = self.n_components
        check_shape(
            "concentrations",
            params.concentrations,
            (k - 1, 2) if self._has_stick_breaking_prior else (k,),
        )
        self._get_conjugate(params.prior).check_shapes(params.components, k, data)

    def data_violations(self, data: Data) -> dict[str, Array]:
        violations = super().data_violations(data) | find_data_violations(self.family, data)
        return violations | find_prior_violations((self.family, self.prior), mode=False)

    # Preprocessing, postprocessing and diagnostics

    def prepare(self, data: Data) -> Self:
        default = stop_traced_gradients(_build_default_prior(self.family, data, self.n_components))
        return self.replace(family=self.family.prepare(data, self.n_components), default=default)

    def get_min_search_rows(self, fixed: Fixed) -> None:
        return None  # A subsample's large weights would make its noise look like extra components.

    def reduce(self, data: Data) -> tuple[Data, ...] | None:
        return self._mixture.reduce(data)

    def needs_exact_objective(self, params: VariationalParams, data: Data) -> Array | bool:
        return self.family.needs_exact_objective(
            self._get_conjugate(None).split(params.components)[0], data
        )

    def _compute_sizes(self, params: VariationalParams, data: Data) -> Array:
        return weights.recover_counts(self._weight_prior, params.concentrations, data.total_weight)

    @staticmethod
    def _find_empty_components(counts: Array, data: Data) -> Array:
        return counts < 0.5 * jnp.minimum(data.total_weight / data.n_used, 1)

    def canonical(self, params: VariationalParams) -> VariationalParams:
        if self._has_stick_breaking_prior or np.size(self._weight_prior.concentration) > 1:
            return params  # The prior is not invariant to permuting the components.
        order = jnp.argsort(-params.concentrations)
        alpha, components = jax.tree.map(
            lambda a: a[order], (params.concentrations, params.components)
        )
        return params.replace(concentrations=alpha, components=components)

    def captions(self, params: VariationalParams, data: Data) -> Captions:
        return nest_captions("components", self.family.captions(params.components, data))

    def flags(self, params: VariationalParams, data: Data, fixed: Fixed) -> Flags:
        counts = self._compute_sizes(params, data)
        if "concentrations" in fixed:
            counts = self.e_step(self.geometry.to_internal(params), data)[0].counts
        family_flags = self.family.flags(
            self._get_conjugate(None).split(params.components)[0], counts, ()
        )
        return Flags(
            self._find_empty_components(counts, data),
            constant_columns=family_flags.constant_columns,
            rank=family_flags.rank,
        )


@compiled(static_argnums=2)
def _build_default_prior(family: Family, data: Data, n_components: int) -> Prior | None:
    """Return the weak prior derived from `data`, or None if `family` already has a prior."""
    untyped_family: Any = family
    return (
        None
        if untyped_family.prior
        else cast(untyped_family.with_weak_prior(data, n_components).prior, data.x.dtype)
    )
