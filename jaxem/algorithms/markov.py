"""Markov chains of labels, computed in log space and so unaffected by underflow.

`evidence` is ln p(x_t | z_t = k), shape ``(steps, K)``, for concatenated sequences.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.algorithms.label_maps import FilterMap, LabelTable, StochasticMap
from jaxem.algorithms.parallel_scan import run_recursion
from jaxem.algorithms.softmax import expectation
from jaxem.data.chunks import get_chunk_size, map_over_rows, sum_over_rows
from jaxem.data.container import Data
from jaxem.data.segments import Steps
from jaxem.data.sequences import PerStep
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import MIN_POSITIVE, replace_log_zeros, safe_divide, safe_log
from jaxem.utils.struct import Struct, static


class Chain(Struct):
    """The distribution of the first state, and of each later state given the previous one.

    Attributes:
        initial: Shape ``(K,)``.
        transitions: Probabilities, shape ``(K, K)``; or with `inputs`, the coefficients of their
            log odds, shape ``(K, K, p)``.
        inputs: For each step, the regressors of the transition into it, shape ``(steps, p)``.
        log_starts: The log of a factor on `initial` for each sequence, ``(sequences, K)``. The
            caller adds it to the evidence of the first step.
    """

    initial: Array
    transitions: Array
    inputs: Array | None = None
    log_starts: Array | None = None

    @property
    def next_inputs(self) -> Array | None:
        """For each step, the regressors of the transition out of it."""
        return None if self.inputs is None else jnp.roll(self.inputs, -1, axis=0)

    def bound_min_transition(self) -> Array:
        """Return a lower bound on the transition probabilities of all the steps."""
        if self.inputs is None:
            return self.transitions.min()
        slopes = self.transitions[:, :, None] - self.transitions[:, None]
        log_odds = jnp.sum(jnp.abs(slopes) * jnp.abs(self.inputs).max(axis=0)[None, None, None], 3)
        return jnp.exp(-log_odds.max()) / len(self.initial)


def compute_log_transitions(transitions: Array, inputs: Array | None, rank: int = 0) -> Array:
    """Return the log transition probabilities, ``(..., K, K)``, for `inputs` of shape ``(..., p)``.

    Without `inputs`, the result has `rank` leading axes of length 1.
    """
    if inputs is None:
        return lax.expand_dims(safe_log(transitions), range(rank))
    logs = compute_log_transitions_by_column(transitions, inputs.reshape(-1, inputs.shape[-1]).T)
    return jnp.moveaxis(logs, 2, 0).reshape(*inputs.shape[:-1], *logs.shape[:2])


def compute_log_transitions_by_column(coefficients: Array, inputs: Array) -> Array:
    """Return the log transition probabilities, ``(K, K, rows)``, for `inputs`, ``(p, rows)``."""
    log_odds = matmul(lax.collapse(coefficients, 0, 2), inputs)
    return jax.nn.log_softmax(log_odds.reshape(*coefficients.shape[:2], -1), axis=1)


def compute_stationary_distribution(transitions: Array) -> Array:
    """Return the stationary distribution by GTH elimination (Grassmann, Taksar and Heyman 1985).

    It subtracts nothing, so it is accurate however rarely the states switch. Each closed class of
    a reducible chain gets some of the probability.
    """
    index = np.arange(len(transitions))

    def eliminate(matrix: Array, state: Any) -> tuple[Array, tuple[Array, Array]]:
        exits = jnp.where(index < state, matrix[state], 0)
        entries = jnp.where(index < state, matrix[:, state], 0)
        return matrix + entries[:, None] * (exits / exits.sum())[None], (entries, exits.sum())

    def add_state(p: Array, row: Any) -> tuple[Array, None]:
        state, entries, exit_probability = row
        p = jnp.where(index == state, jnp.sum(p * entries), p * exit_probability)
        return p / p.sum(), None

    rows = lax.scan(eliminate, transitions + MIN_POSITIVE, index[1:], reverse=True)[1]
    first = jnp.asarray(index == 0, transitions.dtype)
    return lax.scan(add_state, first, (index[1:], *rows))[0]


class MarkovChain(PerStep):
    """A distribution over paths, in which q(z_t = i | z_t+1 = j) ∝ filtered_ti transitions_ij.

    Attributes:
        marginals: q(z_t), shape ``(steps, K)``: for a posterior, given the whole sequence.
        log_filtered: For a posterior, ln p(z_t) given the sequence up to step t.
        linked: Whether each step has a next one in its sequence.
        transitions: Shape ``(K, K)``; or with `inputs`, the coefficients of their log odds.
        inputs: If the transitions depend on covariates, the regressors of the one out of each step.
    """

    marginals: Array
    log_filtered: Array
    linked: Array
    transitions: Array
    inputs: Array | None = None

    shared = ("transitions",)

    @property
    def filtered(self) -> Array:
        """Return p(z_t | x_1, …, x_t), with zeros in the padding."""
        is_valid = self.marginals.sum(axis=-1, keepdims=True) != 0
        return jnp.where(is_valid, jnp.exp(self.log_filtered), 0)

    @property
    def pairwise(self) -> Array:
        """Return q(z_t = i, z_t+1 = j), shape ``(steps − 1, K, K)``; 0 where a sequence ends."""
        logs = _compute_backward_logs(self.log_filtered, self.transitions, self.inputs)
        backward = jnp.exp(logs[..., :-1, :, :])
        pairs = backward * self.marginals[..., 1:, None, :]
        return jnp.where(self.linked[..., :-1, None, None], pairs, 0)


def log_sum(logs: Array, axis: int) -> Array:
    """Return ln Σ exp(logs) along `axis`, with finite derivatives where every term is −∞."""
    max_log = replace_log_zeros(lax.stop_gradient(logs.max(axis, keepdims=True)))
    return max_log.squeeze(axis) + safe_log(jnp.exp(logs - max_log).sum(axis))


def _compute_backward_logs(log_filtered: Array, transitions: Array, inputs: Array | None) -> Array:
    """Return ln q(z_t = i | z_t+1 = j)."""
    joint = log_filtered[..., None] + compute_log_transitions(
        transitions, inputs, log_filtered.ndim - 1
    )
    return joint - replace_log_zeros(log_sum(joint, -2))[..., None, :]


# Recomputing a step keeps its K × K terms out of the memory of a gradient.
_recompute_for_gradients = partial(jax.checkpoint, prevent_cse=False)


# One step's scores, a flag of its place in the sequence, and the inputs of its transition or None.
_Row = tuple[Array, Array, Array | None]


def _get_weights(chain: Chain) -> Array:
    """Return what `_get_step_logs` takes: constant transitions have their logarithm taken once."""
    return safe_log(chain.transitions) if chain.inputs is None else chain.transitions


def _get_step_logs(weights: Array, inputs: Array | None) -> Array:
    return weights if inputs is None else compute_log_transitions(weights, inputs)


class _Filter(Struct):
    """The recursion of `forward`. A row is the evidence, whether it is first, and any inputs.

    `weights` holds the log transition probabilities, or their coefficients if there are inputs.
    """

    log_initial: Array
    weights: Array
    combine: Callable[..., Array] = static()

    @_recompute_for_gradients
    def step(self, previous: Array, row: _Row) -> tuple[Array, tuple[Array, Array]]:
        evidence, is_first, inputs = row
        predicted = self.combine(previous[:, None] + _get_step_logs(self.weights, inputs), 0)
        joint = jnp.where(is_first, self.log_initial, predicted) + evidence
        total = self.combine(joint, 0)
        return (filtered := joint - replace_log_zeros(total)), (filtered, total)

    def build_map(self, row: _Row) -> FilterMap:
        evidence, is_first, inputs = row
        predicted = jnp.where(
            is_first, self.log_initial[None], _get_step_logs(self.weights, inputs)
        )
        return FilterMap.from_log_joint(predicted + evidence[None], self.combine)


def forward(
    chain: Chain, evidence: Array, steps: Steps, combine: Callable[..., Array] = log_sum
) -> tuple[Array, Array]:
    """Return ln p(z_t | x_1, …, x_t) and ln p(x_t | x_1, …, x_t−1) for each step.

    If `combine` takes the maximum instead, the first result holds the Viterbi scores.
    """
    recursion = _Filter(safe_log(chain.initial), _get_weights(chain), combine)
    rows = evidence, steps.first, chain.inputs
    return run_recursion(recursion, recursion.log_initial, rows, steps, len(chain.initial))


class _Smoother(NamedTuple):
    """The recursion of `smooth`. A row is the log filter, whether it is linked, and inputs."""

    transitions: Array

    @_recompute_for_gradients
    def step(self, next_marginal: Array, row: _Row) -> tuple[Array, Array]:
        log_filtered, linked, inputs = row
        backward = jnp.exp(_compute_backward_logs(log_filtered, self.transitions, inputs))
        unnormalized = jnp.sum(backward * next_marginal[None], axis=1)
        unnormalized = jnp.where(linked, unnormalized, jnp.exp(log_filtered))
        return (marginal := safe_divide(unnormalized, unnormalized.sum())), marginal

    def build_map(self, row: _Row) -> StochasticMap:
        log_filtered, linked, inputs = row
        backward = _compute_backward_logs(log_filtered, self.transitions, inputs)
        return StochasticMap(jnp.exp(jnp.where(linked, backward, log_filtered[:, None])))


def smooth(log_filtered: Array, chain: Chain, steps: Steps) -> MarkovChain:
    """Return the posterior given `log_filtered`, with zero marginals in an impossible sequence."""
    start, rows = jnp.zeros_like(log_filtered[0]), (log_filtered, steps.linked, chain.next_inputs)
    marginals = run_recursion(
        _Smoother(chain.transitions), start, rows, steps, len(start), reverse=True
    )
    return MarkovChain(marginals, log_filtered, steps.linked, chain.transitions, chain.next_inputs)


class _PathRecursion(Struct):
    """The recursion that takes the label of highest score, given the label of the previous step.

    A row is the step's own scores, whether it continues a path, and any inputs. A step with no
    possible label gets −1, as does the rest of its path.

    Attributes:
        weights: The log transition probabilities or, with inputs, their coefficients.
        is_reversed: Whether the previous label is the state that a transition enters.
    """

    weights: Array
    is_reversed: bool = static()

    def step(self, previous: Array, row: _Row) -> tuple[Array, Array]:
        scores, continues, inputs = row
        logs = _get_step_logs(self.weights, inputs)
        pair_scores = logs.T if self.is_reversed else logs
        scores += jnp.where(continues, pair_scores[jnp.maximum(previous, 0)], 0)
        is_possible = jnp.where(continues, previous >= 0, scores.max() > -np.inf)
        return (label := jnp.where(is_possible, lax.argmax(scores, 0, np.int32), -1)), label

    def build_map(self, row: _Row) -> LabelTable:
        return LabelTable.tabulate(lambda label: self.step(label, row)[0], len(self.weights))


def backtrack(scores: Array, chain: Chain, steps: Steps) -> Array:
    """Return the path that, from the last step, takes the best state given the next state.

    If `scores` are Viterbi scores, the result is the most probable path. If they are the log filter
    plus Gumbel noise, it is a draw from the posterior. A step with no possible state gets −1.
    """
    recursion, rows = (
        _PathRecursion(_get_weights(chain), True),
        (scores, steps.linked, chain.next_inputs),
    )
    path = run_recursion(recursion, jnp.int32(0), rows, steps, len(chain.initial), reverse=True)
    return jnp.where(steps.position < 0, -1, path)


def draw_path(chain: Chain, key: Array, steps: Steps) -> Array:
    """Draw a path from `chain`, without conditioning on observations."""
    state_count, dtype = len(chain.initial), chain.initial.dtype
    noise = jax.random.gumbel(key, (len(steps.position), state_count), dtype)
    scores = noise + jnp.where(steps.first[:, None], safe_log(chain.initial)[None], 0)
    if chain.log_starts is not None:
        scores += get_start_evidence(chain.log_starts, steps)
    recursion, rows = (
        _PathRecursion(_get_weights(chain), False),
        (scores, ~steps.first, chain.inputs),
    )
    return run_recursion(recursion, jnp.int32(0), rows, steps, state_count)


def forecast(chain: Chain, marginals: Array, step_count: int) -> Array:
    """Return the state probabilities of `step_count` steps after each row of `marginals`.

    The result, like any inputs of `chain`, has the steps of one sequence after those of another.
    """

    def step(states: Array, inputs: Array | None) -> tuple[Array, Array]:
        matrices = jnp.exp(compute_log_transitions(chain.transitions, inputs, 1))
        return (states := jnp.sum(states[:, :, None] * matrices, axis=1)), states

    inputs = chain.inputs
    inputs = (
        None if inputs is None else inputs.reshape(len(marginals), step_count, -1).swapaxes(0, 1)
    )
    return lax.collapse(lax.scan(step, marginals, inputs, step_count)[1].swapaxes(0, 1), 0, 2)


def temper(chain: Chain, evidence: Array, power: Array, data: Data) -> tuple[Chain, Array]:
    """Return a chain and evidence under which each path has its probability raised to `power`."""
    if chain.inputs is None:
        return Chain(chain.initial**power, chain.transitions**power), power * evidence

    def compute_log_totals(_: Data, inputs: Array) -> Array:
        return log_sum(power * compute_log_transitions(chain.transitions, inputs), -1)

    # Scaled log odds give normalised rows, so the total of each row goes to the state that is left.
    chunk_size = get_chunk_size(4 * len(chain.initial) ** 2)
    totals = map_over_rows(compute_log_totals, data, chunk_size, chain.next_inputs)
    tempered = Chain(chain.initial**power, power * chain.transitions, chain.inputs)
    return tempered, power * evidence + jnp.where(data.sequence_steps.linked[:, None], totals, 0)


def get_start_evidence(log_starts: Array, steps: Steps) -> Array:
    """Return `Chain.log_starts` at the first step of each sequence, and zeros at the others."""
    return jnp.where((steps.position == 0)[:, None], log_starts[steps.sequence_index], 0)


def _sum_over_pairs(term: Callable[..., Array], data: Data, q: MarkovChain, *rows: Any) -> Array:
    """Sum `term(pairs, ln q(z_t | z_t+1), *rows)`, for the weighted pairwise marginals `pairs`."""

    def compute_chunk_term(
        chunk: Data, log_filtered: Array, next_marginals: Array, inputs: Array | None, *rows: Array
    ) -> Array:
        backward, weights = (
            _compute_backward_logs(log_filtered, q.transitions, inputs),
            chunk.weights[:, None],
        )
        pairs = jnp.exp(backward) * jnp.where(weights == 0, 0, weights * next_marginals)[:, None]
        return term(pairs, backward, *rows)

    next_marginals = jnp.where(q.linked[:, None], jnp.roll(q.marginals, -1, axis=0), 0)
    chunk_size = get_chunk_size(4 * len(q.transitions) ** 2)
    return sum_over_rows(
        compute_chunk_term, data, chunk_size, q.log_filtered, next_marginals, q.inputs, *rows
    )


def compute_expected_pairs(q: MarkovChain, data: Data) -> Array:
    """Return the expected count of each transition under `q`, shape ``(K, K)``."""
    return _sum_over_pairs(lambda pairs, _: pairs.sum(axis=0), data, q)


def compute_expected_log_transitions(q: MarkovChain, chain: Chain, data: Data) -> Array:
    """Return the expectation under `q` of the log-probability of the transitions of `chain`."""

    def term(pairs: Array, _: Array, inputs: Array | None) -> Array:
        return expectation(pairs, compute_log_transitions(chain.transitions, inputs, 1))

    return _sum_over_pairs(term, data, q, chain.next_inputs)


def _sum_over_last_steps(q: MarkovChain, data: Data, values: Array) -> Array:
    weights = jnp.where(q.linked, 0, data.row_weights)[:, None]
    return expectation(jnp.where(weights == 0, 0, weights * q.marginals), values)


def entropy(q: MarkovChain, data: Data) -> Array:
    """Return H(q), by the chain rule from the end of each sequence."""
    return -_sum_over_pairs(expectation, data, q) - _sum_over_last_steps(q, data, q.log_filtered)


def kl(q: MarkovChain, log_filtered: Array, chain: Chain, data: Data) -> Array:
    """Return KL(q ‖ p) by the chain rule, for the p given by `log_filtered` and `chain`."""

    def term(pairs: Array, backward: Array, p_log_filtered: Array, inputs: Array | None) -> Array:
        return expectation(
            pairs,
            replace_log_zeros(backward)
            - _compute_backward_logs(p_log_filtered, chain.transitions, inputs),
        )

    last_step_terms = _sum_over_last_steps(
        q, data, replace_log_zeros(q.log_filtered) - log_filtered
    )
    return _sum_over_pairs(term, data, q, log_filtered, chain.next_inputs) + last_step_terms
