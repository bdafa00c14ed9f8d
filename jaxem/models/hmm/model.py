"""Hidden Markov models: each step comes from one of K states, which follow a Markov chain."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.algorithms import markov
from jaxem.algorithms.local_moves import perturb_partition
from jaxem.algorithms.markov import MarkovChain
from jaxem.algorithms.softmax import expectation, weight_posterior
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.identification import Unidentified, nest_reports
from jaxem.core.inheritance import overrides_computation
from jaxem.core.masks import get_masks
from jaxem.core.model import Traits
from jaxem.core.newton.objective import NumericalPart
from jaxem.core.params import Fixed, Params, cast
from jaxem.core.stats import RowStats
from jaxem.data.arrays import check_count
from jaxem.data.chunks import get_chunk_size, map_over_rows
from jaxem.data.container import Data
from jaxem.data.missing import mask_empty_rows
from jaxem.data.sequences import as_rows, compute_lags, with_lags
from jaxem.families.base import Family, check_family, check_shape
from jaxem.families.regression import design
from jaxem.models.components import (
    compute_matching_order,
    extend_bounds_to_empty,
)
from jaxem.models.hmm import chain
from jaxem.models.hmm.dynamics import ConstantDynamics, Dynamics, LogisticDynamics
from jaxem.models.hmm.passes import HMMStats, Passes
from jaxem.models.hmm.starts import (
    SAMPLE_STEPS,
    draw_window_features,
    estimate_chain,
    sort_by_time,
    start_sample,
)
from jaxem.models.labels import check_probabilities
from jaxem.models.mixture.mixing import Logistic
from jaxem.models.mixture.starts import check_distinct_rows
from jaxem.models.partitioned import Partitioned
from jaxem.models.sequence import SequenceModel, as_sequence, is_stationary, with_unit_weights
from jaxem.numerics.special import safe_log
from jaxem.priors import Dirichlet, check_prior
from jaxem.utils.control import batched_map, select
from jaxem.utils.struct import Struct, static


class HMMParams(Params):
    """The parameters of an `HMM`. Zeros in `initial` and `transitions` are structural.

    Attributes:
        initial: The distribution of a sequence's first state, shape ``(K,)``; None if it is the
            stationary one.
        transitions: Row i is the distribution of the state after state i; shape ``(K, K)``. With a
            `transition_model`, `LogisticParams`.
        emissions: The family's parameters.
    """

    initial: Any
    transitions: Any
    emissions: Any

    nested = ("emissions",)


class StateForecast(Struct):
    """The predictive distribution of future steps under a hidden Markov model.

    Attributes:
        states: The probability of each state.
        means: The mean of each column; for a categorical column, the most probable category.
        variances: The variance of each column; for a categorical column, the probability of any
            category other than the most probable one.
    """

    states: Array
    means: Array | None
    variances: Array | None


class _HMMGeometry(TreeGeometry):
    """The space of `HMMParams`, in which an unreachable state's coordinates are at a bound."""

    def find_active_bounds(self, params: HMMParams) -> HMMParams:
        bounds = super().find_active_bounds(params)
        unused = chain.find_unreachable_states(params.initial, params.transitions)
        extended = extend_bounds_to_empty(unused, (bounds.transitions, bounds.emissions))
        return HMMParams(bounds.initial, *extended)


class HMM(SequenceModel, Partitioned):
    """p(x, z) = initial[z_1] Π_t transitions[z_t−1, z_t] Π_t p(x_t | emissions[z_t]).

    Its posterior is a `MarkovChain`. A q is either a `MarkovChain` or, for independent steps,
    probabilities of shape ``(steps, K)``.

    Args:
        family: The emission distribution: any family that `Mixture` takes, or `Autoregressive`.
        n_states: K, the number of hidden states.
        initial_prior: The prior on `initial`.
        transition_prior: The prior on each row of `transitions`; its concentration may have shape
            ``(K, K)``.
        transition_model: ``Logistic()`` makes the covariates of step t drive the transition into
            step t.
        initial_distribution: ``"free"``, or ``"stationary"`` for the stationary distribution of the
            transitions, which with a `transition_model` are those of a sequence's first row.
    """

    family: Family
    n_states: int = static()
    initial_prior: Dirichlet | None = None
    transition_prior: Dirichlet | None = None
    transition_model: Logistic | None = None
    initial_distribution: str = static(default="free")

    component_field = "emissions"

    def __post_init__(self) -> None:
        check_family(self.family)
        vars(self)["n_states"] = check_count(self.n_states, "n_states", minimum=1)
        check_prior(self.initial_prior, Dirichlet, self)
        check_prior(self.transition_prior, Dirichlet, self)
        if not isinstance(self.transition_model, Logistic | None):
            raise TypeError(
                f"transition_model is {self.transition_model!r}; give jaxem.Logistic() or None."
            )
        if self.transition_model and self.transition_prior:
            raise ValueError(
                "Logistic transitions have no conjugate prior; leave transition_prior out."
            )
        if is_stationary(self.initial_distribution) and self.initial_prior:
            raise ValueError(
                "A stationary initial distribution has no prior; leave initial_prior out."
            )

    @property
    def _dynamics(self) -> Dynamics:
        arguments = is_stationary(self.initial_distribution), self.initial_prior
        if self.transition_model is None:
            return ConstantDynamics(*arguments, self.transition_prior)
        return LogisticDynamics(*arguments, self.transition_model)

    @property
    def _has_plain_chain(self) -> bool:
        """Whether the chain has free probabilities for its first state and for its transitions."""
        return self.transition_model is None and not self._dynamics.is_stationary

    @property
    def traits(self) -> Traits:
        fields = self.family.traits.data_fields | {"labels", "censoring"}
        fields |= {"covariates"} if self.transition_model else set()
        return Traits(data_fields=fields, takes_sequences=True, row_cost=4)

    @property
    def geometry(self) -> TreeGeometry:
        fields = {
            "transitions": self._dynamics.transition_geometry,
            "emissions": self.family.geometry,
        }
        if self._dynamics.is_stationary:
            return TreeGeometry(**fields)
        geometry_type = _HMMGeometry if self._has_plain_chain else TreeGeometry
        return geometry_type(initial=chain.SparseSimplex(), **fields)

    def _build_passes(self, params: HMMParams, data: Data) -> Passes:
        return Passes(self.family, self._dynamics.build_chain(params, data), params.emissions, data)

    # E-step and M-step

    def e_step(self, params: HMMParams, data: Data) -> tuple[HMMStats, Array]:
        passes = self._build_passes(params, data)
        if self.transition_model is not None:
            q, scores = passes.smooth()
            return self.expected_stats(params, data, q), expectation(data.row_weights, scores)
        stats, log_likelihood = passes.e_step()
        if self.family.traits.needs_rows:
            stats = self._with_rows(stats, data, self.posterior(params, data))
        return stats, log_likelihood

    def expected_stats(self, params: HMMParams, data: Data, q: MarkovChain) -> HMMStats:
        stats = self._with_rows(self._build_passes(params, data).expected_stats(q), data, q)
        if isinstance(dynamics := self._dynamics, LogisticDynamics):
            return stats.replace(transitions=dynamics.compute_stats(params, data, q))
        return stats

    def _with_rows(self, stats: HMMStats, data: Data, q: MarkovChain) -> HMMStats:
        rows = RowStats(data, q.marginals)
        return stats.replace(emissions=self.family.add_row_stats(stats.emissions, rows))

    @property
    def _needs_rows(self) -> bool:
        return self.transition_model is not None or self.family.traits.needs_rows

    def conditional_m_step(self, params: HMMParams, stats: HMMStats, fixed: Fixed) -> HMMParams:
        emissions = super().conditional_m_step(params, stats, fixed).emissions
        return self._dynamics.maximize(params, stats, fixed).replace(emissions=emissions)

    def get_numerical_parts(
        self, params: HMMParams, stats: HMMStats, fixed: Fixed
    ) -> list[NumericalPart]:
        if overrides_computation(type(self)):
            return []
        parts = self._dynamics.get_numerical_parts(params, stats, fixed)
        return parts + super().get_numerical_parts(params, stats, fixed)

    def solves_masks(self, fixed: Fixed) -> bool:
        return (
            self._has_plain_chain
            and self.can_prepare(fixed)
            and not overrides_computation(type(self))
        )

    def can_prepare(self, fixed: Fixed) -> bool:
        return get_masks(fixed).keys() <= {"initial", "transitions"}

    def _scale_label_step(
        self, params: HMMParams, new_params: HMMParams, stats: HMMStats
    ) -> Array | None:
        return self._dynamics.scale_step(params, new_params, stats)

    # Initialisation

    @property
    def n_labels(self) -> int:
        return self.n_states

    def start_sample(self, data: Data) -> Data:
        return start_sample(data, self.n_states)

    def seed_points(self, key: Array, sample: Data) -> Array:
        return draw_window_features(key, self.family.points(sample), sample.weights)[0]

    def perturb_labels(
        self, key: Array, sample: Data, log_joint: Array, used: Array | None = None
    ) -> Array:
        weights = sample.weights
        points, is_smoothed = draw_window_features(key, self.family.points(sample), weights)
        return perturb_partition(key, points, weights, log_joint, used, must_bisect=is_smoothed)

    def joint(self, params: HMMParams, sample: Data) -> Array:
        """Return ln p(x_t, z_t = k | x_1, …, x_t−1) for `sample`, shape ``(K, steps)``."""
        log_filtered, scores = self._build_passes(params, sample).forward()
        return log_filtered.T + scores[None]

    def order_partition(self, assignments: Array, sample: Data) -> Array:
        return assignments if sample.labels is not None else sort_by_time(assignments, sample)

    def build_initial_params(
        self, key: Array, sample: Data, assignments: Array, components: Any
    ) -> HMMParams:
        start = estimate_chain(key, assignments, sample)
        initial = None if self._dynamics.is_stationary else start.initial
        return HMMParams(
            initial, self._dynamics.start_transitions(start.transitions, sample), components
        )

    def mask_components(self, params: HMMParams, used: Array) -> HMMParams:
        return self.conform(params, HMMParams(used, used[None], None))

    def first(self, params: HMMParams, k: int, convert: Callable[[Any], Any]) -> HMMParams:
        emissions = convert(jax.tree.map(lambda leaf: leaf[:k], params.emissions))
        return HMMParams(params.initial[:k], params.transitions[:k, :k], emissions)

    @property
    def n_probabilities(self) -> int:
        return self.n_states**2 - 1

    def pad_components(self, family: Family, k: int) -> Self:
        return self.replace(family=family, n_states=k)

    @property
    def can_mask(self) -> bool:
        return self._has_plain_chain and not overrides_computation(type(self))

    def conform(self, start: HMMParams, like: HMMParams) -> HMMParams:
        return start.replace(
            **{
                name: chain.apply_structural_zeros(getattr(like, name), getattr(start, name))
                for name in self._probability_fields
            }
        )

    @property
    def _probability_fields(self) -> list[str]:
        """The fields of the parameters that hold probabilities, and may have structural zeros."""
        return ["initial"] * (not self._dynamics.is_stationary) + ["transitions"] * (
            not self.transition_model
        )

    # The objective and its decomposition

    def log_prior(self, params: HMMParams) -> Array | float:
        return self._dynamics.log_prior(params) + super().log_prior(params)

    def with_weak_prior(self, data: Data) -> Self:
        prior = Dirichlet(1 + 1 / self.n_states)
        return (
            super()
            .with_weak_prior(data)
            .replace(
                initial_prior=None if self._dynamics.is_stationary else prior,
                transition_prior=None if self.transition_model else prior,
            )
        )

    def log_likelihood(self, params: HMMParams, data: Data) -> Array:
        return expectation(data.row_weights, self._build_passes(params, data).scores())

    def _compute_label_q(self, params: HMMParams, old_params: HMMParams, stats: HMMStats) -> Array:
        return self._dynamics.compute_q(params, old_params, stats)

    def posterior(self, params: HMMParams, data: Data) -> MarkovChain:
        return self._build_passes(params, data).posterior()

    def hard_posterior(self, params: HMMParams, data: Data) -> MarkovChain:
        marginals = jax.nn.one_hot(self.predict(params, data), self.n_states, dtype=data.x.dtype)
        transitions = jnp.ones((self.n_states, self.n_states), data.x.dtype)
        return MarkovChain(marginals, jnp.log(marginals), data.sequence_steps.linked, transitions)

    def tempered_posterior(
        self, params: HMMParams, data: Data, inverse_temperature: Array
    ) -> MarkovChain:
        passes, steps = self._build_passes(params, data), data.sequence_steps
        tempered, evidence = markov.temper(
            passes.chain, passes.compute_log_emissions(), inverse_temperature, data
        )
        return markov.smooth(markov.forward(tempered, evidence, steps)[0], tempered, steps)

    def expected_log_joint(self, params: HMMParams, data: Data, q: MarkovChain) -> Array:
        responsibilities = weight_posterior(
            q.marginals, data.replace_unchecked(weights=data.row_weights)
        ).T
        initial_counts = jnp.where(data.sequence_steps.first[:, None], responsibilities, 0).sum(
            axis=0
        )
        passes = self._build_passes(params, data)
        return (
            expectation(initial_counts, safe_log(passes.chain.initial))
            + markov.compute_expected_log_transitions(q, passes.chain, data)
            + expectation(responsibilities, passes.compute_log_emissions())
        )

    def entropy(self, data: Data, q: MarkovChain) -> Array:
        return markov.entropy(q, data)

    def kl(self, params: HMMParams, data: Data, q: MarkovChain) -> Array:
        passes = self._build_passes(params, data)
        return markov.kl(q, passes.forward()[0], passes.chain, data)

    # Inference with fitted parameters

    def score_samples(self, params: HMMParams, data: Data) -> Array:
        scores = self._build_passes(params, with_unit_weights(data)).scores()
        return jnp.where(data.sequence_steps.position < 0, 0, scores)

    def predict(self, params: HMMParams, data: Data) -> Array:
        passes = self._build_passes(params, data)
        return markov.backtrack(passes.forward(jnp.max)[0], passes.chain, data.sequence_steps)

    def sample_posterior(self, params: HMMParams, data: Data, keys: Array) -> Array:
        log_filtered = self.posterior(params, data).log_filtered

        def draw(key: Array) -> Array:
            noise = jax.random.gumbel(key, log_filtered.shape, log_filtered.dtype)
            return markov.backtrack(
                log_filtered + noise, self._dynamics.build_chain(params, data), data.sequence_steps
            )

        return batched_map(draw, keys, max(2**20 // log_filtered.size, 1))

    def sample_given(
        self, params: HMMParams, key: Array, conditioning_data: Data
    ) -> tuple[Array, Array]:
        conditioning_data = as_sequence(conditioning_data)
        (path_key, row_key) = jax.random.split(key)
        path = markov.draw_path(
            self._build_passes(params, conditioning_data).chain,
            path_key,
            conditioning_data.sequence_steps,
        )
        return self.family.sample(params.emissions, row_key, path, conditioning_data), path

    def simulate(self, params: HMMParams, key: Array, data: Data) -> Data:
        if not self.family.order:
            return super().simulate(params, key, data)
        simulated = super().simulate(params, key, data.replace_unchecked(x=jnp.nan_to_num(data.x)))
        x = jnp.where(data.sequence_steps.position[:, None] < 0, data.x, simulated.x)
        simulated = compute_lags(simulated.replace_unchecked(x=x), self.family.order)
        return simulated.replace_unchecked(x=jnp.where(jnp.isnan(data.x), jnp.nan, simulated.x))

    def forecast(self, params: HMMParams, data: Data, future: Data) -> StateForecast:
        last_indices, n_steps = data.sequence_steps.ends, future.sequence_steps.max_length
        last_marginals = jnp.where(
            last_indices[:, None] < 0, jnp.nan, self.posterior(params, data).marginals[last_indices]
        )

        states = markov.forecast(
            self._dynamics.build_chain(params, future), last_marginals, n_steps
        )
        if self.family.order and self.transition_model:
            return StateForecast(states, None, None)
        if self.family.order:
            family: Any = self.family
            moments = family.forecast(
                params.emissions, params.transitions, last_marginals, data, future
            )
            return StateForecast(states, *moments)
        try:
            return StateForecast(states, *self._compute_moments(params, future, states))
        except NotImplementedError:  # The family has no moments.
            return StateForecast(states, None, None)

    def impute(self, params: HMMParams, data: Data) -> tuple[Array, Array]:
        return self._compute_moments(params, data, self.posterior(params, data).marginals)

    def _compute_moments(
        self, params: HMMParams, data: Data, marginals: Array
    ) -> tuple[Array, Array]:
        def term(chunk: Data, marginals: Array) -> tuple[Array, Array]:
            means, variances = self.family.impute(params.emissions, chunk, marginals.T)
            return means.T, variances.T

        chunk_size = get_chunk_size(self.family.kernel(params.emissions, data).width)
        return map_over_rows(term, data, chunk_size, marginals)

    def draw_missing(self, params: HMMParams, data: Data, key: Array) -> Array:
        path_key, row_key = jax.random.split(key)

        def term(chunk: Data, path: Array, index: Array) -> Array:
            key = jax.random.fold_in(row_key, index[0])
            return self.family.draw_missing(params.emissions, key, path, chunk)

        path = self.sample_posterior(params, data, path_key[None])[0]
        chunk_size = get_chunk_size(self.family.kernel(params.emissions, data).width)
        return map_over_rows(term, data, chunk_size, path, jnp.arange(data.n_rows))

    # Checks

    def preprocess_data(self, data: Data) -> Data:
        data = super().preprocess_data(data)
        return with_lags(data, self.family.order) if self.family.order else data

    def check_shapes(self, params: HMMParams, data: Data | None) -> None:
        if not isinstance(params, HMMParams):
            raise TypeError(f"The parameters must be HMMParams, not {type(params).__name__}.")
        if self._dynamics.is_stationary != (params.initial is None):
            raise ValueError(
                'initial must be None exactly if initial_distribution is "stationary".'
            )
        if params.initial is not None:
            check_shape("initial", params.initial, (self.n_states,))
        self._dynamics.check_transitions(params.transitions, self.n_states, data)
        self.family.check_shapes(params.emissions, self.n_states, data)

    def check_data(self, data: Data) -> None:
        if not self.family.traits.is_discrete:
            check_distinct_rows(data, self.n_states, "states")
        self.family.check_data(data)
        if self.transition_model:
            design.check_rank(data, self.transition_model.covariates)

    def check_q(self, q: Any, data: Data) -> MarkovChain:
        q, k = as_rows(data, q), self.n_states
        if isinstance(q, MarkovChain):
            check_shape("q.log_filtered", q.log_filtered, (data.n_rows, k))
            marginals = check_probabilities(q.marginals, data, k)
            log_filtered, transitions = (
                jnp.asarray(a, data.x.dtype) for a in (q.log_filtered, q.transitions)
            )
            return MarkovChain(
                marginals,
                log_filtered,
                data.sequence_steps.linked,
                transitions,
                cast(q.inputs, data.x.dtype),
            )
        q = jnp.where(data.row_weights[:, None] > 0, check_probabilities(q, data, k), 0)
        return MarkovChain(
            q, safe_log(q), data.sequence_steps.linked, jnp.full((k, k), 1 / k, q.dtype)
        )

    # Preprocessing, postprocessing and diagnostics

    def get_min_search_rows(self, fixed: Fixed) -> int | None:
        # A subsampled window starts mid-sequence, which may be impossible under the initial and
        # transition probabilities supplied with `fixed`.
        return None if fixed else SAMPLE_STEPS

    def prepare(self, data: Data) -> Self:
        if self.transition_model is None or overrides_computation(type(self)):
            return super().prepare(data)
        return super().prepare(data).replace(transition_model=self.transition_model.prepare(data))

    def needs_exact_objective(self, params: HMMParams, data: Data) -> Array | bool:
        return bool(self.transition_model) or super().needs_exact_objective(params, data)

    def find_unidentified(self, params: HMMParams, data: Data, fixed: Fixed) -> list[Unidentified]:
        reports = super().find_unidentified(params, data, fixed)
        if self.transition_model is None or "transitions.coefficients" in (
            *fixed,
            *get_masks(fixed),
        ):
            return reports
        sources = jnp.roll(jnp.nan_to_num(self._compute_marginals(params, data)), 1, axis=0)
        sources = jnp.where(data.sequence_steps.first[None], 0, sources.T)
        report = self.transition_model.find_separation(params.transitions, data, sources)
        return reports + nest_reports("transitions", [report])

    def canonical(self, params: HMMParams) -> HMMParams:
        params = super().canonical(params)
        return self._reorder(params, jnp.argsort(self.family.sort_key(params.emissions)))

    def align(self, params: HMMParams, reference: HMMParams) -> HMMParams:
        equal_weights = jnp.ones(self.n_states, jax.tree.leaves(params)[0].dtype)
        order = compute_matching_order(
            self.family, params.emissions, reference.emissions, equal_weights
        )
        reordered = self._reorder(params, order)
        # States that differ in their structural zeros cannot be permuted.
        has_same_zeros = jnp.array(True)
        for name in self._probability_fields:
            has_same_zeros &= jnp.all(
                (getattr(reordered, name) == 0) == (getattr(params, name) == 0)
            )
        reordered = select(has_same_zeros, reordered, params)
        return super().align(reordered, reference)

    def _reorder(self, params: HMMParams, order: Array) -> HMMParams:
        initial, emissions = jax.tree.map(
            lambda leaf: leaf[order], (params.initial, params.emissions)
        )
        transitions = self._dynamics.reorder_transitions(params.transitions, order)
        reordered = HMMParams(initial, transitions, emissions)
        allowed = chain.is_prior_invariant(order, params.initial, self.initial_prior)
        allowed &= chain.is_prior_invariant(order, params.transitions, self.transition_prior)
        return reordered if allowed is True else select(allowed, reordered, params)

    def _compute_proportions(self, params: HMMParams, data: Data, fixed: Fixed) -> Array:
        observed = mask_empty_rows(data)
        marginals = self._compute_marginals(self.geometry.to_internal(params), data)
        weighted = weight_posterior(
            marginals, observed.replace_unchecked(weights=observed.row_weights)
        )
        return weighted.sum(axis=1) / observed.total_weight

    def _compute_marginals(self, params: HMMParams, data: Data) -> Array:
        return self.posterior(params, data).marginals
