"""Forward-backward passes of a hidden Markov model: scaled if accurate, else in log space."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms import markov
from jaxem.algorithms.forward_backward import Scaled, can_filter
from jaxem.algorithms.markov import Chain, MarkovChain
from jaxem.algorithms.parallel_scan import should_scan_in_parallel
from jaxem.algorithms.softmax import expectation, weight_posterior
from jaxem.data.chunks import get_chunk_size, map_over_rows, sum_over_rows
from jaxem.data.container import Data
from jaxem.families.base import EStepOutput, Family, Kernel
from jaxem.models.labels import apply_known_labels
from jaxem.utils.control import run_with_fallback
from jaxem.utils.struct import PyTree, Struct


class HMMStats(Struct):
    """Expected statistics, which add over sequences.

    Attributes:
        initial: The expected number of sequences that start in each state.
        transitions: The expected count of each transition, or `NumericalStats` if the transitions
            depend on covariates.
        counts: The expected number of steps in each state.
        emissions: The family's statistics.
    """

    initial: Array
    transitions: Any
    counts: Array
    emissions: Any


class Passes(Struct):
    """The forward-backward computations for one parameter value and one set of sequences."""

    family: Family
    chain: Chain
    emissions: Any
    data: Data

    def e_step(self) -> tuple[HMMStats, Array]:
        """Return the expected statistics and the log-likelihood, for constant transitions."""
        return self._dispatch(Passes._run_scaled_e_step, Passes._run_exact_e_step, None)

    def scores(self) -> Array:
        """Return ln p(x_t | x_1, …, x_t−1) for each step, using only the forward pass."""
        implementations = Passes._compute_scaled_scores, Passes._compute_exact_scores
        return self._dispatch(*implementations, can_filter(self.chain))

    def posterior(self) -> MarkovChain:
        """Return p(z | x), with marginals of 0 in padding and NaN in zero-probability sequences."""
        implementations = Passes._compute_scaled_posterior, Passes._compute_exact_posterior
        return self._dispatch(*implementations, can_filter(self.chain))

    def smooth(self) -> tuple[MarkovChain, Array]:
        """Return `posterior`, but zeros for an impossible sequence, and `scores`, in one pass."""
        return self._dispatch(Passes._smooth_scaled, Passes._smooth_exactly, can_filter(self.chain))

    def _dispatch[T](
        self,
        scaled: Callable[[Passes], tuple[T, Array]],
        exact: Callable[[Passes], T],
        precheck_ok: Array | None,
    ) -> T:
        """Return the result of `scaled` if it is accurate and the faster, else that of `exact`."""
        if should_scan_in_parallel(self.data.sequence_steps, len(self.chain.initial)):
            return exact(self)
        return run_with_fallback(scaled, exact, precheck_ok, self)

    def _run_with_kernel[T](self, function: Callable[[Kernel, Data], T]) -> T:
        return self._dispatch_with_kernel(self.family.kernel, function)

    def _run_with_density_kernel[T](self, function: Callable[[Kernel, Data], T]) -> T:
        return self._dispatch_with_kernel(self.family.build_density_kernel, function)

    def _dispatch_with_kernel[T](
        self, kernel: Callable[..., Kernel], function: Callable[[Kernel, Data], T]
    ) -> T:
        return self.family.dispatch_on_missing(
            lambda data: function(kernel(self.emissions, data), data), self.data
        )

    # In log space

    def compute_log_emissions(self) -> Array:
        """Return ln p(x_t | z_t), shape ``(steps, K)``."""

        def run(kernel: Kernel, data: Data) -> Array:
            log_density = _build_log_density(kernel, self.chain)
            return map_over_rows(
                lambda c: _prevent_fusion(log_density(c)).T, data, get_chunk_size(kernel.width)
            )

        return self._run_with_density_kernel(run)

    def forward(self, *combine: Callable[..., Array]) -> tuple[Array, Array]:
        """Return the log filtered probabilities and the scores from `markov.forward`."""
        return markov.forward(
            self.chain, self.compute_log_emissions(), self.data.sequence_steps, *combine
        )

    def expected_stats(self, q: MarkovChain) -> HMMStats:
        """Return the expected statistics under `q`, which need not be the posterior."""

        def run(kernel: Kernel, data: Data) -> tuple[Array, Array, PyTree]:
            def term(chunk: Data, marginals: Array) -> tuple[Array, PyTree]:
                return _sum_chunk_stats(
                    kernel, chunk, _prevent_fusion(weight_posterior(marginals, chunk))
                )

            initial_counts, sums = sum_over_rows(
                term, data, get_chunk_size(kernel.width), q.marginals
            )
            return initial_counts, *kernel.compute_statistics(sums)

        initial_counts, counts, stats = self._run_with_kernel(run)
        return HMMStats(initial_counts, markov.compute_expected_pairs(q, self.data), counts, stats)

    def _compute_exact_scores(self) -> Array:
        return self.forward()[1]

    def _compute_exact_posterior(self) -> MarkovChain:
        q = markov.smooth(self.forward()[0], self.chain, self.data.sequence_steps)
        is_impossible = (q.marginals.sum(axis=1) == 0) & (self.data.row_weights > 0)
        marginals = jnp.where(self.data.sequence_steps.position[:, None] < 0, 0, q.marginals)
        return q.replace(marginals=jnp.where(is_impossible[:, None], jnp.nan, marginals))

    def _smooth_exactly(self) -> tuple[MarkovChain, Array]:
        log_filtered, scores = self.forward()
        return markov.smooth(log_filtered, self.chain, self.data.sequence_steps), scores

    def _run_exact_e_step(self) -> tuple[HMMStats, Array]:
        q, scores = self._smooth_exactly()
        return self.expected_stats(q), expectation(self.data.row_weights, scores)

    # With scaled probabilities

    def _compute_scaled_scores(self) -> tuple[Array, Array]:
        return self._run_with_density_kernel(
            lambda kernel, data: _build_scaled_pass(kernel, data, self.chain).scores()
        )

    def _compute_scaled_posterior(self) -> tuple[MarkovChain, Array]:
        return self._run_with_density_kernel(
            lambda kernel, data: _build_scaled_pass(kernel, data, self.chain).posterior()
        )

    def _smooth_scaled(self) -> tuple[tuple[MarkovChain, Array], Array]:
        def run(kernel: Kernel, data: Data) -> tuple[tuple[MarkovChain, Array], Array]:
            scaled = _build_scaled_pass(kernel, data, self.chain)
            q, is_accurate = scaled.posterior()
            return (q, scaled.scores()[0]), is_accurate

        return self._run_with_density_kernel(run)

    def _run_scaled_e_step(self) -> tuple[tuple[HMMStats, Array], Array]:
        counts, stats, (initial_counts, transition_counts, log_likelihood, is_accurate) = (
            self.family.dispatch_on_missing(
                lambda data: self.family.accumulate(_run_e_step, self.emissions, data, self.chain),
                self.data,
            )
        )
        return (
            HMMStats(initial_counts, transition_counts, counts, stats),
            log_likelihood,
        ), is_accurate


def _prevent_fusion(values: Array) -> Array:
    """Return `values` behind a barrier, as fusing a transpose into a matrix product slows it."""
    return lax.optimization_barrier(values)


def _build_log_density(kernel: Kernel, chain: Chain) -> Callable[[Data], Array]:
    """Return a function from a chunk to ln p(x_t | z_t), shape ``(K, steps)``.

    The result is 0 for padding, and for non-finite entries in steps of weight 0.
    """
    log_density = kernel.build_log_joint(jnp.zeros_like(chain.initial))

    def compute_log_density(chunk: Data) -> Array:
        log_densities = apply_known_labels(log_density(kernel.compute_features(chunk)), chunk)
        if chain.log_starts is not None:
            log_densities += markov.get_start_evidence(chain.log_starts, chunk.sequence_steps).T
        is_ignored = (chunk.weights == 0)[None] & ~jnp.isfinite(log_densities)
        return jnp.where(is_ignored | (chunk.sequence_steps.position < 0)[None], 0, log_densities)

    return compute_log_density


def _sum_chunk_stats(kernel: Kernel, chunk: Data, responsibilities: Array) -> tuple[Array, PyTree]:
    initial_counts = jnp.where(chunk.sequence_steps.first[None], responsibilities, 0).sum(axis=1)
    return initial_counts, kernel.compute_sums(kernel.compute_features(chunk), responsibilities)


def _build_scaled_pass(kernel: Kernel, data: Data, chain: Chain) -> Scaled:
    return Scaled(chain, _build_log_density(kernel, chain), kernel.width, data)


def _run_e_step(kernel: Kernel, data: Data, chain: Chain) -> EStepOutput:
    result, is_accurate = _build_scaled_pass(kernel, data, chain).compute_expectations(
        partial(_sum_chunk_stats, kernel)
    )
    log_likelihood, transition_counts, (initial_counts, sums) = result
    return *kernel.compute_statistics(sums), (
        initial_counts,
        transition_counts,
        log_likelihood,
        is_accurate,
    )
