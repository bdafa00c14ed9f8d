"""The Markov chain of a hidden Markov model: its first state and its transitions.

A method without a docstring implements the chain's part of the `Model` method of that name.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms import markov
from jaxem.algorithms.markov import Chain, MarkovChain
from jaxem.algorithms.softmax import expectation, weight_posterior
from jaxem.core.geometry import simplex
from jaxem.core.geometry.base import Geometry
from jaxem.core.newton.maximize import maximize_block
from jaxem.core.newton.objective import BlockQ, NumericalPart, RowTerms
from jaxem.core.newton.summed import GeometrySpace, maximize_summed_q
from jaxem.core.params import Fixed, get_nested_fixed
from jaxem.core.stats import NumericalStats, RowStats, compute_linear_term
from jaxem.data.chunks import mask_padding_rows
from jaxem.data.container import Data
from jaxem.families.base import check_shape
from jaxem.families.regression import design
from jaxem.models.components import is_empty
from jaxem.models.hmm import chain
from jaxem.models.hmm.passes import HMMStats
from jaxem.models.mixture.mixing import Logistic, LogisticParams
from jaxem.numerics.special import safe_divide, safe_log
from jaxem.priors import Dirichlet
from jaxem.utils.struct import PyTree, Struct, static


class Dynamics(Struct, ABC):
    """The chain's part of a model. `params` are `HMMParams`, whose emissions it leaves unchanged.

    Attributes:
        is_stationary: Whether the first state has the stationary distribution of the transitions.
        initial_prior: The prior on a free initial distribution.
    """

    is_stationary: bool = static()
    initial_prior: Dirichlet | None

    @property
    @abstractmethod
    def transition_geometry(self) -> Geometry:
        """The space of `params.transitions`."""

    @abstractmethod
    def build_chain(self, params: PyTree, data: Data) -> Chain:
        """Return the chain over the steps of `data`."""

    @abstractmethod
    def _maximize_transitions(self, params: PyTree, stats: HMMStats) -> PyTree: ...

    @abstractmethod
    def compute_q(self, params: PyTree, old_params: PyTree, stats: HMMStats) -> Array: ...

    @abstractmethod
    def scale_step(self, params: PyTree, new_params: PyTree, stats: HMMStats) -> Array | None: ...

    @abstractmethod
    def start_transitions(self, transitions: Array, sample: Data) -> PyTree:
        """Return the parameters that give every step the probabilities `transitions`."""

    @abstractmethod
    def reorder_transitions(self, transitions: PyTree, order: Array) -> PyTree:
        """Return the parameters `transitions` for the states taken in `order`."""

    @abstractmethod
    def check_transitions(self, transitions: PyTree, state_count: int, data: Data | None) -> None:
        """Raise unless the parameters `transitions` have the right type and shape."""

    def maximize(self, params: PyTree, stats: HMMStats, fixed: Fixed) -> PyTree:
        initial, transitions = params.initial, params.transitions
        if not (self.is_stationary or "initial" in fixed):
            initial = chain.maximize(initial, stats.initial[None], self.initial_prior)
        if not get_nested_fixed(fixed, "transitions"):
            transitions = self._maximize_transitions(params, stats)
        return params.replace(initial=initial, transitions=transitions)

    def get_numerical_parts(
        self, params: PyTree, stats: HMMStats, fixed: Fixed
    ) -> list[NumericalPart]:
        return []

    def log_prior(self, params: PyTree) -> Array | float:
        return chain.log_prior(params.initial, self.initial_prior)

    def _scale_initial_step(self, params: PyTree, new_params: PyTree, stats: HMMStats) -> Array:
        if self.is_stationary:
            return jnp.zeros(0, stats.initial.dtype)
        return simplex.scaled_step(params.initial, new_params.initial, stats.initial.sum())


class ConstantDynamics(Dynamics):
    """A chain with one transition matrix, whose statistics are the counts of the transitions."""

    transition_prior: Dirichlet | None

    @property
    def transition_geometry(self) -> Geometry:
        return chain.SparseSimplex("each row of transitions")

    def _get_initial(self, params: PyTree) -> Array:
        if self.is_stationary:
            return markov.compute_stationary_distribution(params.transitions)
        return params.initial

    def build_chain(self, params: PyTree, data: Data) -> Chain:
        return Chain(self._get_initial(params), params.transitions)

    def _maximize_transitions(self, params: PyTree, stats: HMMStats) -> Array:
        counts = jnp.where(
            is_empty(stats.counts / stats.counts.sum())[:, None], 0, stats.transitions
        )
        transitions = chain.maximize(params.transitions, counts[None], self.transition_prior)
        if not self.is_stationary or len(counts) == 1:
            return transitions

        def compute_objective(transitions: Array) -> Array:
            new_params = params.replace(transitions=transitions)
            return self.compute_q(new_params, params, stats) + self.log_prior(new_params)

        space, starts = GeometrySpace(self.transition_geometry), (params.transitions, transitions)
        return maximize_summed_q(compute_objective, space, starts, (), stats.counts.sum())

    def compute_q(self, params: PyTree, old_params: PyTree, stats: HMMStats) -> Array:
        initial_term = expectation(stats.initial, safe_log(self._get_initial(params)))
        return initial_term + expectation(stats.transitions, safe_log(params.transitions))

    def scale_step(self, params: PyTree, new_params: PyTree, stats: HMMStats) -> Array:
        counts = stats.transitions.sum(axis=1)
        step = simplex.scaled_step(params.transitions, new_params.transitions, counts)
        return jnp.concatenate([self._scale_initial_step(params, new_params, stats), step.ravel()])

    def log_prior(self, params: PyTree) -> Array | float:
        return super().log_prior(params) + chain.log_prior(
            params.transitions, self.transition_prior
        )

    def start_transitions(self, transitions: Array, sample: Data) -> Array:
        return transitions

    def reorder_transitions(self, transitions: Array, order: Array) -> Array:
        return transitions[order][:, order]

    def check_transitions(self, transitions: Array, state_count: int, data: Data | None) -> None:
        check_shape("transitions", transitions, (state_count, state_count))


class LogisticDynamics(Dynamics):
    """A chain in which each step's covariates drive the transition into that step."""

    logistic: Logistic

    @property
    def transition_geometry(self) -> Geometry:
        return self.logistic.geometry

    def build_inputs(self, data: Data) -> Array:
        """Return the regressors of each step of `data`, shape ``(steps, 1 + p)``."""
        data = mask_padding_rows(data)
        return design.build_design_matrix(data, self.logistic.covariates, self.logistic.whitening).T

    def build_chain(self, params: PyTree, data: Data) -> Chain:
        return self._build_chain(params.initial, params.transitions, data)

    def _build_chain(self, initial: Any, transitions: LogisticParams, data: Data) -> Chain:
        coefficients, inputs = transitions.coefficients, self.build_inputs(data)
        if not self.is_stationary:
            return Chain(initial, coefficients, inputs)
        steps, state_count = data.sequence_steps, len(coefficients)
        rows = jnp.where(steps.position == 0, jnp.arange(data.n_rows, dtype=np.int32), 0)
        first_inputs = inputs[jnp.zeros(steps.count, np.int32).at[steps.sequence_index].max(rows)]
        matrices = jnp.exp(markov.compute_log_transitions(coefficients, first_inputs))
        starts = jax.vmap(markov.compute_stationary_distribution)(matrices)
        uniform = jnp.full(state_count, 1 / state_count, inputs.dtype)
        return Chain(uniform, coefficients, inputs, jnp.log(state_count * starts))

    def compute_transition_q(
        self, transitions: LogisticParams, data: Data, q: MarkovChain
    ) -> Array:
        """Return the terms of Q that depend on `transitions`, under `q`."""
        built = self._build_chain(None, transitions, data)
        total = markov.compute_expected_log_transitions(q, built, data)
        if built.log_starts is None:
            return total
        log_starts = built.log_starts + jnp.log(built.initial)[None]
        weighted = weight_posterior(q.marginals, data.replace_unchecked(weights=data.row_weights))
        return total + expectation(
            weighted.T, markov.get_start_evidence(log_starts, data.sequence_steps)
        )

    def compute_stats(self, params: PyTree, data: Data, q: MarkovChain) -> NumericalStats:
        """Return the statistics of the transitions under `q`."""
        score = jax.grad(self.compute_transition_q)(params.transitions, data, q)
        return NumericalStats(score, RowStats(data, q))

    def _maximize_transitions(self, params: PyTree, stats: HMMStats) -> LogisticParams:
        if (rows := stats.transitions.rows) is None or len(stats.counts) == 1:
            return params.transitions
        q = _TransitionQ(self, params.transitions, stats.counts, rows.data, rows.q)
        return maximize_block(q, params.transitions, ())

    def get_numerical_parts(
        self, params: PyTree, stats: HMMStats, fixed: Fixed
    ) -> list[NumericalPart]:
        is_constant = get_nested_fixed(fixed, "transitions") or len(stats.counts) == 1
        build_q = partial(_TransitionQ, self, params.transitions, stats.counts)
        names = ("coefficients",) if is_constant else ()
        part = NumericalPart.from_block(params.transitions, stats.transitions.score, names, build_q)
        return [part.nest("transitions")]

    def compute_q(self, params: PyTree, old_params: PyTree, stats: HMMStats) -> Array:
        total = 0.0 if self.is_stationary else expectation(stats.initial, safe_log(params.initial))
        if (rows := stats.transitions.rows) is None:
            return total + compute_linear_term(
                stats.transitions.score, params.transitions, old_params.transitions
            )
        return total + self.compute_transition_q(params.transitions, rows.data, rows.q)

    def scale_step(self, params: PyTree, new_params: PyTree, stats: HMMStats) -> Array | None:
        return (
            None if stats.transitions.rows else self._scale_initial_step(params, new_params, stats)
        )

    def start_transitions(self, transitions: Array, sample: Data) -> LogisticParams:
        return jax.vmap(partial(self.logistic.start, sample=sample))(transitions)

    def reorder_transitions(self, transitions: LogisticParams, order: Array) -> LogisticParams:
        reordered = LogisticParams(transitions.coefficients[order])
        return jax.vmap(partial(self.logistic.reorder, order=order))(reordered)

    def check_transitions(self, transitions: PyTree, state_count: int, data: Data | None) -> None:
        if not isinstance(transitions, LogisticParams):
            raise TypeError(
                f"transitions must be LogisticParams, not {type(transitions).__name__}."
            )
        size = jnp.shape(transitions.coefficients)[-1]
        if data is not None:
            size = 1 + design.select_covariates(data, self.logistic.covariates).shape[1]
        check_shape(
            "transitions.coefficients", transitions.coefficients, (state_count, state_count, size)
        )


class _TransitionQ(BlockQ):
    """The term of Q for logistic transitions.

    Its curvature depends on `q` only through the probabilities of the states that are left. Without
    `q`, their proportions `counts` stand in for them.
    """

    dynamics: LogisticDynamics
    old_transitions: LogisticParams
    counts: Array
    data: Data
    q: Any = None

    @property
    def geometry(self) -> Geometry:
        return self.dynamics.transition_geometry

    @property
    def rows(self) -> tuple[Data, Array | None]:
        data = self.data.as_weighted_rows()
        return data, None if self.q is None else jnp.roll(jnp.nan_to_num(self.q.marginals), 1, 0)

    @property
    def total_weight(self) -> Array:
        return self.counts.sum()

    def build_terms(self, rows: tuple[Data, Array | None]) -> RowTerms:
        chunk, sources = rows
        sources = safe_divide(self.counts, self.total_weight)[None] if sources is None else sources
        inputs = self.dynamics.build_inputs(chunk).T

        def compute_logs(transitions: LogisticParams) -> Array:
            return markov.compute_log_transitions_by_column(transitions.coefficients, inputs)

        pairs = sources.T[:, None] * jnp.exp(compute_logs(self.old_transitions))
        return chunk.weights, lambda params: jnp.sum(pairs * compute_logs(params), axis=(0, 1))

    def evaluate(self, params: LogisticParams) -> Array:
        return self.dynamics.compute_transition_q(params, self.data, self.q)
