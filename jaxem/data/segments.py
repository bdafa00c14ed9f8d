"""The index of rows within concatenated sequences, and scans over all sequences in parallel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.utils.struct import PyTree, Struct, static

# With fewer segments than this, one sequential scan is faster than a vectorised scan.
MIN_SEGMENTS = 8


class Steps(Struct):
    """The sequence index of rows that hold concatenated sequences.

    Attributes:
        position: Each row's time step within its sequence, from 0; −1 for padding.
        sequence_index: The index of each row's sequence.
        count: The number of sequences.
        max_length: An upper bound on the number of rows in one sequence.
        weighted: Whether the sequences were given weights.
        lags: For an autoregression, the values preceding each row, most recent first.
        is_grouped: Whether the sequences are groups of rows that share a latent variable.
    """

    position: Any
    sequence_index: Any
    count: int = static()
    max_length: int = static()
    weighted: bool = static(default=False)
    lags: Array | None = None
    is_grouped: bool = static(default=False)

    @property
    def first(self) -> Array:
        """A mask of the rows that start a sequence. Each padding row counts as a sequence."""
        return self.position <= 0

    @property
    def linked(self) -> Array:
        """A mask of the rows whose next row continues the same sequence."""
        return jnp.roll(self.position, -1) > 0

    @property
    def ends(self) -> Array:
        """The index of the last row of each sequence, or −1 for an empty sequence."""
        rows = jnp.where(self.position >= 0, jnp.arange(len(self.position), dtype=np.int32), -1)
        return jnp.full(self.count, -1, np.int32).at[self.sequence_index].max(rows)

    def scan[C](
        self, step: Callable[[C, Any], tuple[C, Any]], start: C, rows: PyTree, reverse: bool = False
    ) -> PyTree:
        """Return the outputs of `lax.scan(step, start, rows)`, vectorised over sequences.

        `step` must reset its carry at the sequence boundaries, which `first` and `linked` mark.
        """
        n, longest = len(self.position), self.max_length
        has_equal_lengths = n == self.count * longest
        stride = longest if has_equal_lengths else 3 * longest
        if (segment_count := -(-n // stride)) < MIN_SEGMENTS:
            return lax.scan(step, start, rows, reverse=reverse)[1]
        # A segment processes the sequences that begin within its stride, through to their last row.
        index = np.arange(stride + longest, dtype=np.int32)[:, None]

        def split_leaf(leaf: Array) -> Array:
            if has_equal_lengths:
                return leaf.reshape(segment_count, longest, *leaf.shape[1:]).swapaxes(0, 1)
            return leaf[jnp.minimum(index + stride * jnp.arange(segment_count)[None], n - 1)]

        def merge_leaf(leaf: Array) -> Array:
            if has_equal_lengths:
                return lax.collapse(leaf.swapaxes(0, 1), 0, 2)
            row = jnp.arange(n, dtype=np.int32)
            segment = (row - jnp.maximum(self.position, 0)) // stride
            return leaf[row - stride * segment, segment]

        starts = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (segment_count, *leaf.shape)), start
        )
        outputs = lax.scan(jax.vmap(step), starts, jax.tree.map(split_leaf, rows), reverse=reverse)[
            1
        ]
        return jax.tree.map(merge_leaf, outputs)


def compute_sequence_indices(shape: tuple[int, ...], lengths: Any) -> tuple[Any, Any]:
    """Return `Steps.position` and `Steps.sequence_index` for sequences of the given `lengths`.

    `shape` is ``(steps,)`` for concatenated sequences, or ``(sequences, steps)`` for a batch.
    """
    xp: Any = np if isinstance(lengths, np.ndarray) else jnp
    lengths = lengths.astype(np.int32)
    if len(shape) == 2:
        sequence_index, position = xp.indices(shape, np.int32)
        return xp.where(
            position < lengths[:, None], position, np.int32(-1)
        ).ravel(), sequence_index.ravel()
    rows, index = (xp.arange(size, dtype=np.int32) for size in (shape[0], len(lengths)))
    if xp is np:
        sequence_index = np.repeat(index, lengths)
    else:
        sequence_index = jnp.repeat(index, lengths, total_repeat_length=shape[0])
    position = rows - (xp.cumsum(lengths, dtype=np.int32) - lengths)[sequence_index]
    return position if xp is np else jnp.where(
        position < lengths[sequence_index], position, -1
    ), sequence_index


def check_lengths(shape: tuple[int, ...], lengths: Any, weights: Any) -> None:
    """Raise unless `lengths` and `weights` match `shape`, ``(steps,)`` or ``(sequences, steps)``.

    The values of `lengths` are checked only if it is a NumPy array.
    """
    if lengths.ndim != 1 or (len(shape) == 2 and len(lengths) != shape[0]):
        raise ValueError(f"lengths has shape {lengths.shape}; give one number for each sequence.")
    if weights is not None and weights.shape != lengths.shape:
        raise ValueError(
            f"weights has shape {weights.shape} but x has {len(lengths)} "
            f"sequence{'s' * (len(lengths) != 1)}; give one for each sequence."
        )
    if not isinstance(lengths, np.ndarray):
        return
    if (invalid := ~(lengths >= 0) | (lengths != np.round(lengths))).any():
        raise ValueError(f"lengths must be whole numbers, zero or more, not {lengths[invalid][0]}.")
    if len(shape) == 1 and lengths.sum() != shape[0]:
        raise ValueError(
            f"lengths add up to {lengths.sum()} but x has {shape[0]} rows. A padded batch must "
            "have shape (sequences, steps, columns)."
        )
    if not 0 < lengths.max() <= shape[-1]:
        raise ValueError(f"The longest of the lengths is {lengths.max()}; x has {shape[-1]} steps.")
