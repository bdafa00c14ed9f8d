"""Recursions over ordered rows, computed in parallel on consecutive segments.

A filter's dependence on its initial state decays. So each segment starts from a guess, and is then
recomputed from the end state of the previous segment, only until its states match those of the
previous round. Convergence is checked, not assumed: if the states never match, one sequential scan
runs over all the rows. These loops have no reverse-mode derivative.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.chunks import get_chunk_size, mask_padding_rows, sum_terms
from jaxem.data.container import Data
from jaxem.utils.control import batch_any, replace_if
from jaxem.utils.struct import PyTree

# Most filters converge within a hundred steps, so longer segments repeat little of their work.
# With a power of two, the rows of a chunk would compete for the same cache lines.
_MIN_LENGTH, _MIN_SEGMENTS, _MAX_SEGMENTS = 128, 32, 496

# If the states have not converged after this many rounds, one sequential scan is faster.
_MAX_ROUNDS = 4


class _Track(NamedTuple):
    """The loop state of a segmented recursion.

    Attributes:
        rounds: The number of rounds started.
        chunk: The index of the next chunk.
        state: The state of each segment before that chunk.
        old: The last states of that chunk in the previous round.
        states: The states of every chunk.
        has_matched: Whether the latest chunk's last states match those of the previous round.
    """

    rounds: Array
    chunk: Array
    state: Array
    old: Array
    states: Array
    has_matched: Array


class Segments:
    """The rows in chunks, each of which has a few consecutive steps of every segment.

    Arrays have shape ``(chunks, K, rows)``.

    Args:
        data: Sequences.
        width: The working memory that a row of a chunk needs.

    Attributes:
        continues: Whether each row has a predecessor in its sequence, with K = 1.
        linked: Whether each row has a successor in its sequence, with K = 1.
    """

    def __init__(self, data: Data, width: int) -> None:
        self.n_rows, self._is_unweighted = data.n_rows, data.weights is None
        size = get_chunk_size(width)
        count = min(self.n_rows // _MIN_LENGTH, _MAX_SEGMENTS, size) // 16 * 16
        self.count, size = (
            (count, min(size, _MAX_SEGMENTS)) if count >= _MIN_SEGMENTS else (1, size)
        )
        length = -(-self.n_rows // self.count)
        self.chunks = -(-length // (size // self.count))
        self.stride = -(-length // self.chunks)
        gridded = jax.tree.map(
            self._to_segment_layout, data.replace_unchecked(weights=data.row_weights)
        )
        position = self._to_segment_layout(data.sequence_steps.position, -1)
        self._data = gridded.replace_unchecked(
            steps=gridded.sequence_steps.replace(position=position)
        )
        self.continues = position[:, None] > 0
        self.linked = self._to_segment_layout(data.sequence_steps.linked)[:, None]

    def arrange(self, values: Array) -> Array:
        """Return `values`, shape ``(rows, K)``, in the layout of this class's arrays."""
        return self._to_segment_layout(values).mT

    def _to_segment_layout(self, leaf: Array, fill_value: int = 0) -> Array:
        size, row_shape = self.chunks * self.stride * self.count, leaf.shape[1:]
        padding = [(0, size - self.n_rows, 0)] + [(0, 0, 0)] * len(row_shape)
        padded = lax.pad(leaf, jnp.asarray(fill_value, leaf.dtype), padding)
        return (
            padded.reshape(self.count, -1, *row_shape)
            .swapaxes(0, 1)
            .reshape(self.chunks, -1, *row_shape)
        )

    def _call[T](self, function: Callable[..., T], index: Any, arrays: tuple[Array, ...]) -> T:
        chunk, arrays = _take_chunk((self._data, arrays), index)
        return function(chunk if self._is_unweighted else mask_padding_rows(chunk), *arrays)

    def map(self, function: Callable[..., PyTree], *arrays: Array) -> PyTree:
        """Return the results of `function(chunk, *array_chunks)`, stacked over the chunks."""
        compute_chunk = partial(self._call, function, arrays=arrays)
        if self.chunks == 1:
            return jax.tree.map(lambda leaf: leaf[None], compute_chunk(0))
        return lax.map(compute_chunk, jnp.arange(self.chunks))

    def rows(self, function: Callable[..., PyTree], *arrays: Array) -> PyTree:
        """Return the results of `map` in the row order of the data, shape ``(rows, K)``."""
        compute_chunk = jax.jit(partial(self._call, function, arrays=arrays))
        if self.count == 1:
            chunk_results = self.map(function, *arrays)
            return jax.tree.map(lambda a: lax.collapse(a.mT, 0, 2)[: self.n_rows], chunk_results)
        starts = self.chunks * self.stride * np.arange(self.count, dtype=np.int32)
        row_indices = (np.arange(self.stride, dtype=np.int32)[:, None] + starts[None]).ravel()

        def write(index: Array, outputs: PyTree) -> PyTree:
            rows = row_indices + index * self.stride
            options: Any = {"mode": "drop", "unique_indices": True}
            return jax.tree.map(
                lambda a, new: a.at[rows].set(new.T, **options), outputs, compute_chunk(index)
            )

        shapes = jax.eval_shape(compute_chunk, jnp.int32(0))
        outputs = jax.tree.map(lambda a: jnp.zeros((self.n_rows, len(a)), a.dtype), shapes)
        return lax.fori_loop(jnp.int32(0), jnp.int32(self.chunks), write, outputs)

    def sum[T](self, function: Callable[..., T], *arrays: Array) -> T:
        """Return the sum of `function(chunk, *array_chunks)` over the chunks."""
        return sum_terms(lambda index: self._call(function, index, arrays), self.chunks)

    def run(
        self, step: Callable[..., Array], guess: Array, *arrays: Array, reverse: bool = False
    ) -> Array:
        """Run the recursion `step`, and return the state between each row and the next.

        `step(state, *rows)` takes arrays of shape ``(K, segments)``. It must return a non-negative
        state, and discard its state between sequences. Each segment starts from `guess`.
        """

        def step_row(state: Array, rows: Any) -> tuple[Array, Array]:
            new_state = step(state, *rows)
            return new_state, state if reverse else new_state

        def scan_sequentially() -> Array:
            shape = self.chunks, -1, self.stride, self.count
            rows = [
                lax.collapse(a.reshape(shape).transpose(3, 0, 2, 1), 0, 3)[..., None]
                for a in arrays
            ]
            states = lax.scan(step_row, guess[:, None], rows, reverse=reverse)[1]
            states = states.reshape(self.count, self.chunks, self.stride, -1)
            return lax.collapse(states.transpose(1, 3, 2, 0), 2, 4)

        if self.count == 1:
            return scan_sequentially()
        track = self._scan_segments(step_row, guess, arrays, reverse)
        return replace_if(~track.has_matched, track.states, lambda _: scan_sequentially())

    def _scan_segments(
        self, scan_step: Any, guess: Array, arrays: tuple[Array, ...], reverse: bool
    ) -> _Track:
        chunks, count, info = self.chunks, self.count, jnp.finfo(guess.dtype)
        sign, last_chunk = (-1, 0) if reverse else (1, chunks - 1)
        initial_states = jnp.broadcast_to(guess[:, None], (len(guess), count))

        def scan_chunk(state: Array, arrays: tuple[Array, ...]) -> tuple[Array, Array]:
            if self.stride == 1:
                return scan_step(state, arrays)
            rows = [array.reshape(len(array), -1, count).swapaxes(0, 1) for array in arrays]
            state, states = lax.scan(scan_step, state, rows, reverse=reverse)
            return state, states.swapaxes(0, 1).reshape(len(guess), -1)

        def get_last_states(states: Array, index: Array) -> Array:
            """Return the last state of each segment in chunk `index`."""
            return (
                _take_chunk(states, index)[:, :count]
                if reverse
                else _take_chunk(states, index)[:, -count:]
            )

        def advance(track: _Track) -> _Track:
            state, chunk_states = scan_chunk(track.state, _take_chunk(arrays, track.chunk))
            states = lax.dynamic_update_index_in_dim(
                track.states, chunk_states, track.chunk, 0, allow_negative_indices=False
            )
            difference = jnp.abs(get_last_states(chunk_states[None], jnp.int32(0)) - track.old)
            has_converged = jnp.all(difference <= 64 * info.eps * track.old + info.tiny / info.eps)
            # Reading the old states before the write above would force a copy of the array.
            old_states = get_last_states(states, index := track.chunk + sign)
            return _Track(track.rounds, index, state, old_states, states, has_converged)

        def run_round(track: _Track) -> _Track:
            index = jnp.int32(chunks - 1 - last_chunk)
            boundary_states = jnp.roll(track.state, sign, axis=1)
            start = _Track(
                track.rounds + 1,
                index,
                boundary_states,
                get_last_states(track.states, index),
                track.states,
                jnp.array(False),
            )
            return lax.while_loop(
                lambda t: batch_any(~t.has_matched) & (t.chunk != last_chunk + sign), advance, start
            )

        # No state is near −1, so the first round covers every chunk.
        states = jnp.full((chunks, len(guess), self.stride * count), -1, guess.dtype)
        track = _Track(
            jnp.int32(0), jnp.int32(0), initial_states, initial_states, states, jnp.array(False)
        )
        return lax.while_loop(
            lambda t: batch_any(~t.has_matched) & (t.rounds < _MAX_ROUNDS), run_round, track
        )


def _take_chunk[T](tree: T, index: Any) -> T:
    return jax.tree.map(
        lambda leaf: lax.dynamic_index_in_dim(
            leaf, index, keepdims=False, allow_negative_indices=False
        ),
        tree,
    )
