"""Forward-backward with scaled probabilities, and a check that proves the result accurate.

Scaling would lose any probability below the dtype's smallest number. Here an underflow floor δ of
that size is added to each possible state at every step, so both passes are upper bounds. The
fraction of ln p(x) and of the posterior that is due to the floor is at most δ / z per step, where z
is the inner product of the two passes. So the result is accurate if z stays far above δ / eps.

The filter alone must also be accurate for states that the rest of the sequence rules out. The floor
is at most a fraction δ / (c a) of any state's next predicted probability, for the minimum scale
factor c and minimum transition probability a. This bound needs no backward pass, but fails at any
structural zero.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms.markov import Chain, MarkovChain, compute_log_transitions_by_column
from jaxem.algorithms.segmented_scan import Segments
from jaxem.data.container import Data
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import log

# The vectorised logarithm has only the range of float32.
_MIN_LOG_ARGUMENT = 1e-36


def can_filter(chain: Chain) -> Array:
    """Return whether the transitions are large enough to ignore filter values too small to log."""
    return chain.bound_min_transition() > 1e-20


class _Smoothed(NamedTuple):
    """The smoothing results for one chunk.

    Attributes:
        marginals: p(z_t | x).
        scales: The scale factors of the forward pass.
        backward_factor: The backward pass's factor in the pairwise marginals of z_t and z_t+1.
        safe: Whether each step passes the accuracy check.
    """

    marginals: Array
    scales: Array
    backward_factor: Array
    safe: Array


class Scaled:
    """The scaled forward pass, and the backward pass on demand.

    Each public method returns its result, and whether the result passed the accuracy check.

    Args:
        chain: The initial and transition probabilities.
        log_density: Maps a chunk to ln p(x_t | z_t), shape ``(K, rows)``.
        width: The working memory that `log_density` needs per row.
        data: The sequences.
    """

    def __init__(
        self, chain: Chain, log_density: Callable[[Data], Array], width: int, data: Data
    ) -> None:
        def scale_likelihoods(chunk: Data) -> tuple[Array, Array]:
            max_log = (logs := log_density(chunk)).max(axis=0, keepdims=True)
            return jnp.where(
                logs == -np.inf, 0, jnp.exp(logs - max_log) + self.underflow_floor
            ), max_log

        info = jnp.finfo(chain.initial.dtype)
        self.underflow_floor = len(chain.initial) * float(info.tiny)
        self.floor = 1000 * self.underflow_floor / float(info.eps)
        self.chain, self.steps, self.segments = chain, data.sequence_steps, Segments(data, width)
        self.likelihoods, self.max_log_densities = self.segments.map(scale_likelihoods)
        self.min_transition = chain.bound_min_transition()
        self.joint = self._run_data_pass(chain.initial, reverse=False)

    def _arrange_inputs(self, reverse: bool) -> list[Array]:
        """Return the inputs of the transition into each step, or out of it; none if constant."""
        inputs = self.chain.next_inputs if reverse else self.chain.inputs
        return [] if inputs is None else [self.segments.arrange(inputs)]

    def _build_transition_step(self, reverse: bool) -> Callable[..., tuple[Array, Array]]:
        """Return a function from states and any inputs to the next states, and the column sums.

        The next states are normalised by those sums. With `reverse`, they are the previous ones.
        """
        if self.chain.inputs is not None:
            return partial(self._propagate_with_inputs, reverse)
        matrix = self.chain.transitions if reverse else self.chain.transitions.T
        augmented = jnp.vstack([matrix, jnp.ones_like(matrix[:1])])

        def propagate_states(states: Array) -> tuple[Array, Array]:
            if states.shape[1] == 1:
                propagated, totals = (
                    jnp.sum(matrix.T * states, axis=0)[:, None],
                    _sum_states(states),
                )
            else:
                # `matmul` would unroll this for few states, and each consumer would recompute it.
                product = jnp.matmul(augmented, states, precision="highest")
                propagated, totals = product[:-1], product[-1:]
            return (propagated + self.underflow_floor) * (1 / totals), totals

        return propagate_states

    def _propagate_with_inputs(
        self, reverse: bool, states: Array, inputs: Array
    ) -> tuple[Array, Array]:
        matrices = jnp.exp(compute_log_transitions_by_column(self.chain.transitions, inputs))
        matrices = matrices.swapaxes(0, 1) if reverse else matrices
        propagated, totals = jnp.sum(matrices * states[:, None], axis=0), _sum_states(states)
        return (propagated + self.underflow_floor) * (1 / totals), totals

    def _run_data_pass(self, start: Array, reverse: bool) -> Array:
        """Return the unnormalised forward messages of every step, or the backward if `reverse`.

        Each message includes the likelihood of its own step.
        """
        carry = self._build_transition_step(reverse)

        def step(previous: Array, likelihoods: Array, continues: Array, *inputs: Array) -> Array:
            predicted = jnp.where(continues, carry(previous, *inputs)[0], start[:, None])
            is_possible = jnp.minimum(predicted, likelihoods) != 0
            return jnp.where(is_possible, predicted * likelihoods + self.underflow_floor, 0)

        arrays = self.likelihoods, self.segments.linked if reverse else self.segments.continues
        return self.segments.run(
            step, jnp.ones_like(start), *arrays, *self._arrange_inputs(reverse), reverse=reverse
        )

    def _run_backward_pass(self) -> tuple[Array, ...]:
        """Run the backward pass, and return the arguments of `_smooth`."""
        ones = jnp.ones_like(self.chain.initial)
        messages = self._run_data_pass(ones, reverse=True)
        return self.joint, messages, self.segments.linked, *self._arrange_inputs(reverse=True)

    def _smooth(self, joint: Array, messages: Array, linked: Array, *inputs: Array) -> _Smoothed:
        (propagated, totals) = self._build_transition_step(reverse=True)(messages, *inputs)
        scales = _sum_states(joint)
        unscaled = joint * jnp.where(linked, propagated, 1)
        normalizer = 1 / (overlap := _sum_states(unscaled))
        is_accurate = (overlap * jnp.where(linked, totals, 1) > self.floor) & (
            scales > _MIN_LOG_ARGUMENT
        )
        onward = messages * jnp.where(linked, normalizer / totals, 0)
        return _Smoothed(unscaled * normalizer, scales, onward, is_accurate)

    def _is_filter_accurate(self, scales: Array) -> Array:
        return (scales * self.min_transition > self.floor) & (scales > _MIN_LOG_ARGUMENT)

    def scores(self) -> tuple[Array, Array]:
        """Return ln p(x_t | x_1, …, x_t−1) for each step. Requires `can_filter(chain)`."""

        def score_chunk(_: Data, joint: Array, max_logs: Array) -> Array:
            return jnp.where(
                self._is_filter_accurate(scales := _sum_states(joint)),
                max_logs + log(scales),
                jnp.nan,
            )

        scores = self.segments.rows(score_chunk, self.joint, self.max_log_densities)[:, 0]
        return scores, ~jnp.isnan(scores.sum())

    def posterior(self) -> tuple[MarkovChain, Array]:
        """Return p(z | x). Requires `can_filter(chain)`."""

        def smooth_chunk(chunk: Data, joint: Array, *arrays: Array) -> tuple[Array, ...]:
            smoothed = self._smooth(joint, *arrays)
            filtered = joint * (1 / smoothed.scales)
            is_accurate = smoothed.safe & self._is_filter_accurate(smoothed.scales)
            # A positive marginal with a filter probability of zero would give infinite entropy.
            is_kept = filtered > _MIN_LOG_ARGUMENT
            marginals = jnp.where(
                is_kept & (chunk.sequence_steps.position[None] >= 0), smoothed.marginals, 0
            )
            return marginals, log(jnp.where(is_kept, filtered, 0)), is_accurate

        marginals, log_filtered, is_accurate = self.segments.rows(
            smooth_chunk, *self._run_backward_pass()
        )
        q = MarkovChain(
            marginals,
            log_filtered,
            self.steps.linked,
            self.chain.transitions,
            self.chain.next_inputs,
        )
        return q, is_accurate.all()

    def compute_expectations[T](
        self, function: Callable[[Data, Array], T]
    ) -> tuple[tuple[Array, Array, T], Array]:
        """Return ln p(x), the expected transition counts, and `function` summed over chunks.

        `function` receives a chunk and its weighted marginals, shape ``(K, rows)``. The
        transitions must be constant.
        """

        def term(chunk: Data, max_logs: Array, joint: Array, *arrays: Array) -> tuple[Any, ...]:
            smoothed, weights = self._smooth(joint, *arrays), chunk.weights[None]
            total = jnp.sum(
                jnp.where(smoothed.safe, weights * (max_logs + log(smoothed.scales)), jnp.nan)
            )
            pairs = matmul(joint, (smoothed.backward_factor * weights).T)
            return total, pairs, function(chunk, smoothed.marginals * weights)

        total, pairs, sums = self.segments.sum(
            term, self.max_log_densities, *self._run_backward_pass()
        )
        is_accurate = jnp.isfinite(total + pairs.sum())
        return (total, pairs * self.chain.transitions, sums), is_accurate


def _sum_states(values: Array) -> Array:
    return values.sum(axis=0, keepdims=True)
