"""Passes over a stream, which overlap loading with computing and detect a source that changes."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.calls import as_in_memory_data, check_values, validate_data
from jaxem.core.model import Model
from jaxem.data.batches import (
    describe_layout,
    merge_missing_specs,
    pad_rows,
    round_up_to_power_of_two,
    to_host,
)
from jaxem.data.container import Data, MissingSpec, match_data
from jaxem.data.shards import is_per_row
from jaxem.data.stream import Stream, StreamError
from jaxem.utils.struct import PyTree

_PAGE_BYTES = 4096


class Reader:
    """An iterable of a stream's batches, as `Data` for one model.

    The first pass validates each batch. Later passes compare the `fingerprint` of the whole stream
    with that of the first pass.

    Attributes:
        n_rows: The total row count of the batches, set at the end of the first pass.
        missingness: A `MissingSpec` that covers every batch read so far.
    """

    def __init__(self, model: Model, stream: Stream) -> None:
        if stream.is_array and len(stream.source.shape) < 3 and model.traits.takes_sequences:
            raise ValueError(
                "One sequence cannot be streamed. Give an array of shape (sequences, steps, "
                "columns), or batches of whole sequences."
            )
        self.model, self.stream, self.n_rows = model, stream, 0
        self.missingness: MissingSpec | None = None
        self._first: Any = None
        self._fingerprint: tuple[int, int] | None = None

    def __iter__(self) -> Iterator[Data]:
        """Yield the batches on the device, padded so that they have few distinct shapes."""
        is_first_pass = self._fingerprint is None
        totals = np.zeros(2, int)
        latest = np.zeros(2, int)
        for index, batch in self._iterate_batches():
            try:
                data = self._validate_batch(batch, is_first_pass)
            except (ValueError, TypeError) as error:
                if is_first_pass:
                    error_type = TypeError if isinstance(error, TypeError) else ValueError
                    raise error_type(f"In batch {index}: {error}") from error
                message = f"The source changed between passes. In batch {index}: {error}"
                raise StreamError(message) from error
            # Waiting for the previous batch's fingerprint bounds the number of batches in memory.
            totals, latest = totals + np.asarray(latest), fingerprint(data)
            yield data
        row_count, checksum = (totals + np.asarray(latest)).tolist()
        if is_first_pass and not row_count:
            raise ValueError("The source gave no rows.")
        if is_first_pass:
            self.n_rows, self._fingerprint = row_count, (row_count, checksum % 2**32)
        elif (row_count, checksum % 2**32) != self._fingerprint:
            change = (
                "other values"
                if row_count == self.n_rows
                else f"{row_count} rows after {self.n_rows}"
            )
            raise StreamError(f"The source changed between passes: it gave {change}.")

    def total(self, function: Callable[[Data], PyTree]) -> PyTree:
        """Return the sum of `function(batch)` over the batches, accumulated in float64.

        JAX computes each term while the next batch loads.
        """
        total, latest = None, None

        def add_term(total: PyTree, term: PyTree) -> PyTree:
            if total is None:
                return jax.tree.map(lambda leaf: np.array(leaf, np.float64), term)
            return jax.tree.map(lambda a, b: np.add(a, np.asarray(b), out=a), total, term)

        for data in self:
            term = check_additive(function(data))
            total, latest = add_term(total, latest), term
        return jax.tree.map(lambda a, b: a.astype(b.dtype), add_term(total, latest), latest)

    def _iterate_batches(self) -> Iterator[tuple[int, Any]]:
        index = 0
        try:
            for batch in self.stream:
                if getattr(batch, "shape", ())[:1] != (0,):
                    yield index, batch
                index += 1
        except Exception as error:
            raise StreamError(f"The source failed at batch {index}: {error!r}") from error

    def _validate_batch(self, batch: Any, is_first_pass: bool) -> Data:
        first = self._first
        if not is_first_pass and self._is_bare(batch):  # The fingerprint replaces validation.
            x = np.asarray(batch, first.x.dtype).reshape(len(batch), -1)
            if isinstance(batch, np.memmap) and x.flags.c_contiguous:
                x.ravel()[:: _PAGE_BYTES // x.itemsize].max()  # Reads the pages from the disk.
            data = first.replace_unchecked(x=x, weights=None)
        else:
            data = validate_data(self.model, self._match_columns(batch))
            first = self._first = first or data
            # Updated in place, so that a stream which wraps another shares its headers.
            self.stream.headers.update(first.headers)
            if describe_layout(data) != describe_layout(first):
                raise ValueError(
                    f"it has {describe_layout(data)}, but the first has {describe_layout(first)}."
                )
            self.missingness = (
                merge_missing_specs(self.missingness, data.missingness)
                if is_first_pass
                else self.missingness
            )
        data = self._pad_batch(
            data.replace_unchecked(missingness=self.missingness)
        ).copy_headers_from(data)
        if is_first_pass:
            check_values(self.model, data)
        return data

    def _match_columns(self, batch: Any) -> Data:
        """Match a batch to the stream's schema, and then to the columns of the first batch."""
        data = as_in_memory_data(match_data(batch, self.stream.schema))
        expected = self._first.headers if self._first else {}
        # A batch with other numbers of columns is left for the layout check to report.
        widths = {name: len(header) for name, header in data.headers.items()}
        return data.match({n: h for n, h in expected.items() if len(h) == widths.get(n)})

    def _is_bare(self, batch: Any) -> bool:
        """Return whether `batch` is a NumPy array that gives the fields of the first batch."""
        first = self._first.replace_unchecked(weights=None)
        if type(batch) not in (np.ndarray, np.memmap) or len(jax.tree.leaves(first)) > 1:
            return False
        return batch.ndim in (1, 2) and batch.size == len(batch) * first.x.shape[1]

    def _pad_batch(self, data: Data) -> Data:
        first, n = self._first, data.n_rows
        shapes = [
            (batch.n_rows, batch.steps and (batch.steps.count, batch.steps.max_length))
            for batch in (data, first)
        ]
        if shapes[0] != shapes[1] and not self.stream.is_array:
            longest = round_up_to_power_of_two(data.steps.max_length) if data.steps else None
            data = pad_rows(to_host(data), 0, n, max(round_up_to_power_of_two(n), 256), longest)

        def copy_leaf(leaf: Any) -> Any:
            dtype = first.x.dtype if leaf.dtype.kind == "f" else leaf.dtype
            # Any source but a NumPy array may reuse a buffer that JAX is still reading.
            is_stable = isinstance(self.stream.source, np.ndarray)
            return np.array(leaf, dtype, copy=None if is_stable else True)

        return jax.device_put(jax.tree.map(copy_leaf, data))


def check_additive(outputs: PyTree) -> PyTree:
    """Return an E-step's `outputs`, or raise if they hold per-row values and not sums."""
    if any(map(is_per_row, jax.tree.leaves(outputs, is_leaf=is_per_row))):
        raise ValueError(
            "This model's exact M-step needs all the rows at once, so this call cannot take them "
            "in batches. Give the data in memory."
        )
    return outputs


@jax.jit
def fingerprint(data: Data) -> Array:
    """Return the number of rows of positive weight in `data`, and a hash of these rows.

    The hash is a sum over rows modulo 2³², so it does not depend on their order or batching.
    """

    def hash_leaf(leaf: Array, salt: int) -> Array:
        words = lax.bitcast_convert_type(leaf, np.uint32).reshape(data.n_rows, -1)
        odd_multipliers = (
            np.random.default_rng(salt).integers(2**31, size=(1, words.shape[1]), dtype=np.uint32)
            * 2
            + 1
        )
        return jnp.sum((words ^ (words >> 15)) * odd_multipliers, axis=1, dtype=np.uint32)

    weights = data.row_weights
    leaves = [
        weights,
        data.steps and data.steps.position,
        data.replace_unchecked(weights=None, steps=None),
    ]
    row_hashes = sum(map(hash_leaf, jax.tree.leaves(leaves), range(8), strict=False), jnp.uint32(0))
    terms = jnp.ones_like(row_hashes), row_hashes ^ (row_hashes >> 13)
    return jnp.stack([jnp.sum(term, where=weights > 0, dtype=np.uint32) for term in terms])
