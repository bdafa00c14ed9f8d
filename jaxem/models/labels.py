"""The base class of models with one discrete latent label per row, given their joint density."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms.softmax import expectation, normalize, weight_posterior
from jaxem.core.model import Model
from jaxem.data.arrays import as_numbers
from jaxem.data.chunks import get_chunk_size, map_over_rows, sum_over_rows
from jaxem.data.container import Data
from jaxem.data.groups import (
    copy_from_heads,
    divide_by_group_size,
    get_head_indices,
    sum_within_groups,
    weight_heads,
)
from jaxem.data.sequences import as_rows
from jaxem.numerics.special import safe_log
from jaxem.utils.control import is_traced
from jaxem.utils.struct import PyTree


class LabelSumModel(Model, ABC):
    """A model whose density is the sum of a joint density over K labels."""

    @property
    @abstractmethod
    def n_labels(self) -> int:
        """Return K, the number of values that a label takes."""

    @abstractmethod
    def _log_joint(self, params: PyTree, data: Data) -> tuple[Callable[[Data], Array], int]:
        """Return a function from a chunk to ln p(x_i, k), shape ``(K, rows)``, and a chunk size.

        With groups, only the head of each group has the term ln p(k).
        """

    def _dispatch_on_missing[T](self, function: Callable[[Data], T], data: Data) -> T:
        """Return `function(data)`. An override may first branch on missing values in `data`."""
        return function(data)

    def _run_data_pass[T](
        self, row_combinator: Any, term: Callable[..., T], params: PyTree, data: Data, *q: Array
    ) -> T:
        """Sum or map `term(log_joint, chunk, *q_chunk)` over rows, conditional on known labels.

        With groups, a row has the log-joint of its whole group, and a sum counts each group once.
        """
        if data.is_grouped:
            totals = self._compute_group_log_joints(params, data)
            units = weight_heads(data) if row_combinator is sum_over_rows else data
            return row_combinator(
                lambda c, t, *q: term(t.T, c, *q),
                units,
                get_chunk_size(totals.shape[1]),
                totals,
                *q,
            )

        def run(data: Data) -> T:
            log_joint, chunk_size = self._log_joint(params, data)
            return row_combinator(
                lambda c, *q: term(apply_known_labels(log_joint(c), c), c, *q), data, chunk_size, *q
            )

        return self._dispatch_on_missing(run, data)

    def _compute_group_log_joints(self, params: PyTree, data: Data) -> Array:
        """Return ln p(x, k) for the group of each row, shape ``(n, K)``."""

        def run(data: Data) -> Array:
            log_joint, chunk_size = self._log_joint(params, data)
            return map_over_rows(lambda c: apply_known_labels(log_joint(c), c).T, data, chunk_size)

        return sum_within_groups(data, self._dispatch_on_missing(run, data))

    def log_likelihood(self, params: PyTree, data: Data) -> Array:
        def term(log_joint: Array, chunk: Data) -> Array:
            return expectation(chunk.weights, normalize(log_joint, chunk.weights)[1])

        return self._run_data_pass(sum_over_rows, term, params, data)

    def score_samples(self, params: PyTree, data: Data) -> Array:
        def term(log_joint: Array, chunk: Data) -> Array:
            return normalize(log_joint, chunk.weights)[1]

        unweighted = data.replace_unchecked(weights=None)
        return divide_by_group_size(
            data, self._run_data_pass(map_over_rows, term, params, unweighted)
        )


class LabelModel(LabelSumModel):
    """A model whose q is an ``(n, K)`` array with rows that sum to 1."""

    def posterior(self, params: PyTree, data: Data) -> Array:
        def term(log_joint: Array, chunk: Data) -> Array:
            return normalize(log_joint, jnp.ones_like(chunk.weights), chunk.weights == 0)[0].T

        return self._run_data_pass(map_over_rows, term, params, data)

    def tempered_posterior(self, params: PyTree, data: Data, inverse_temperature: Array) -> Array:
        # A probability that underflows may be far from zero once it is tempered.
        def term(log_joint: Array, chunk: Data) -> Array:
            ones, is_unused = jnp.ones_like(chunk.weights), chunk.weights == 0
            return normalize(inverse_temperature * log_joint, ones, is_unused)[0].T

        return self._run_data_pass(map_over_rows, term, params, data)

    def expected_log_joint(self, params: PyTree, data: Data, q: Array) -> Array:
        def term(log_joint: Array, chunk: Data, q: Array) -> Array:
            return expectation(weight_posterior(q, chunk), log_joint)

        return self._run_data_pass(sum_over_rows, term, params, data, q)

    def entropy(self, data: Data, q: Array) -> Array:
        def term(chunk: Data, q: Array) -> Array:
            return -expectation(weight_posterior(q, chunk), safe_log(q.T))

        return sum_over_rows(term, weight_heads(data), get_chunk_size(self.n_labels), q)

    def kl(self, params: PyTree, data: Data, q: Array) -> Array:
        def term(log_joint: Array, chunk: Data, q: Array) -> Array:
            # The log-posterior stays finite where the posterior probability would underflow.
            log_posterior = jax.nn.log_softmax(log_joint, axis=0)
            return expectation(
                weight_posterior(q, chunk), jnp.where(q.T > 0, safe_log(q.T), 0) - log_posterior
            )

        return self._run_data_pass(sum_over_rows, term, params, data, q)

    def predict(self, params: PyTree, data: Data) -> Array:
        def term(log_joint: Array, chunk: Data) -> Array:
            return jnp.where(log_joint.max(axis=0) > -np.inf, jnp.argmax(log_joint, axis=0), -1)

        return self._run_data_pass(map_over_rows, term, params, data)

    def sample_posterior(self, params: PyTree, data: Data, keys: Array) -> Array:
        log_posterior = safe_log(self.posterior(params, data))
        labels = jax.lax.map(lambda key: jax.random.categorical(key, log_posterior), keys)
        labels = copy_from_heads(data, labels.T).T
        return jnp.where(jnp.isnan(log_posterior).any(axis=1)[None], -1, labels)

    def data_violations(self, data: Data) -> dict[str, Array]:
        return find_label_violations(data, self.n_labels)

    def check_q(self, q: Any, data: Data) -> Any:
        return check_probabilities(q, data, self.n_labels)


def find_label_violations(data: Data, k: int) -> dict[str, Array]:
    """Return, by error message, whether `data.labels` has a value other than −1, 0, …, k − 1."""
    if data.labels is None:
        return {}
    labels = jnp.nan_to_num(data.labels, nan=-1)
    valid = (labels >= -1) & (labels < k) & (labels == jnp.round(labels))
    violations = {f"labels must be whole numbers from 0 to {k - 1}, or −1": data.reduce_any(~valid)}
    if data.is_grouped:
        largest = jnp.full_like(labels, -1).at[heads := get_head_indices(data)].max(labels)[heads]
        is_conflicting = (labels >= 0) & (labels != largest)
        violations["the known labels must be equal within each group"] = data.reduce_any(
            is_conflicting
        )
    return violations


def check_probabilities(q: Any, data: Data, k: int) -> Any:
    """Return `q` in the dtype of `data`; raise unless each row is a distribution on `k` labels."""
    q, shape = as_numbers(q, "q"), (data.n_rows, k)
    if q.shape != shape:
        raise ValueError(f"q has shape {q.shape}, but must be {shape}: a row for each row of x.")
    q = as_rows(data, q) if data.is_grouped else q
    if not is_traced((q, data.weights, data.steps)):
        if data.is_grouped and np.any(np.abs(copy_from_heads(data, q) - q) > 1e-4):
            raise ValueError("q must be the same for all the rows of a group.")
        valid = (q >= 0).all(axis=1) & (np.abs(q.sum(axis=1) - 1) < 1e-4)
        if data.weights is not None:
            valid |= np.asarray(data.weights) == 0
        if not valid.all():
            row = valid.argmin()
            raise ValueError(f"row {row} of q is {q[row]}, not probabilities that sum to 1.")
    return q.astype(data.x.dtype)


def apply_known_labels(log_joint: Array, chunk: Data) -> Array:
    """Return `log_joint` with −inf for every label that contradicts a known label in `chunk`."""
    if chunk.labels is None:
        return log_joint
    labels, label_values = chunk.labels[None], np.arange(len(log_joint), dtype=np.float32)[:, None]
    return jnp.where((labels >= 0) & (labels != label_values), -jnp.inf, log_joint)
