"""Integration over a continuous latent vector that the rows of a group share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.container import Data
from jaxem.data.groups import get_head_indices
from jaxem.models.log_joint.base import JointModel
from jaxem.utils.control import batch_any
from jaxem.utils.struct import PyTree

_MIN_BLOCK_SIZE = 8
# Groups of unequal sizes are split into this many chunks, if each still has `_MIN_CHUNK_SIZE`.
_MIN_CHUNK_COUNT = 16
_MIN_CHUNK_SIZE = 256


class GroupTable:
    """The groups of `data`, as the rows of another `Data`.

    A group's rows are evaluated in blocks of one size. Groups come in order of size, and a block
    that no group of a chunk reaches is skipped, so a few large groups do not slow the others.

    Attributes:
        heads: The first row of each group, with its weight. Surplus entries have weight 0.
        starts: The index in `data` of each of `heads`.
        sizes: The number of rows in each group.
        block_size: The number of rows in a block.
    """

    def __init__(self, model: JointModel, data: Data) -> None:
        self._model, self._data = model, data.replace_unchecked(weights=data.row_weights)
        steps = data.sequence_steps
        is_head = steps.position == 0
        self._group_indices = jnp.maximum(jnp.cumsum(is_head, dtype=np.int32) - 1, 0)
        exists = np.arange(steps.count) < is_head.sum()
        self.starts = jnp.flatnonzero(is_head, size=steps.count).astype(np.int32)
        sizes = jnp.bincount(get_head_indices(data), length=data.n_rows)
        self.sizes = jnp.where(exists, sizes[self.starts], 0).astype(np.int32)
        heads = self._data.take(self.starts)
        self.heads = heads.replace_unchecked(
            weights=jnp.where(exists, heads.weights, 0), steps=None
        )
        typical_size = max(-(-data.n_rows // steps.count), _MIN_BLOCK_SIZE)
        self.block_size = steps.max_length if steps.max_length <= 2 * typical_size else typical_size
        self._block_count = -(-steps.max_length // self.block_size)
        self._may_have_surplus = steps.count == data.n_rows

    def limit_chunk_size(self, chunk_size: int) -> int:
        """Return at most `chunk_size`, so that the groups of a chunk need similar block counts."""
        if self._block_count == 1:
            return chunk_size
        return min(chunk_size, max(len(self.sizes) // _MIN_CHUNK_COUNT, _MIN_CHUNK_SIZE))

    def expand_to_rows(self, values: PyTree) -> PyTree:
        """Return, for each row of the data, its group's entry of `values`."""
        return jax.tree.map(lambda leaf: leaf[self._group_indices], values)

    def mask_unused(self) -> tuple[Array, Array]:
        """Return `starts` and `sizes` with no rows in groups of weight 0, which may be invalid."""
        is_used = self.heads.weights != 0
        starts = jnp.where(is_used, self.starts, self.starts[jnp.argmax(is_used)])
        return starts, is_used * self.sizes

    def build_log_joint(
        self, params: PyTree, start: Array, size: Array
    ) -> Callable[[Array], Array]:
        """Return z ↦ ln p(x, z) for the group of `size` rows from index `start`."""

        def take_block(offset: Array | int) -> tuple[Data, Array]:
            positions = offset + jnp.arange(self.block_size, dtype=np.int32)
            is_inside = positions < size
            return self._data.take(start + jnp.where(is_inside, positions, 0)), is_inside

        def sum_block(z: Array, rows: Data, is_inside: Array) -> Array:
            evaluate = partial(self._model.evaluate_log_conditional, params, z=z)
            return jnp.sum(jnp.where(is_inside, jax.vmap(evaluate)(rows), 0))

        @partial(jax.checkpoint, prevent_cse=False)
        def sum_later_block(z: Array, offset: Array) -> Array:
            return lax.cond(
                batch_any(offset < size),
                lambda: sum_block(z, *take_block(offset)),
                lambda: jnp.zeros((), z.dtype),
            )

        def compute_log_joint(z: Array) -> Array:
            total = sum_block(z, *first_block) + self._model.evaluate_log_latent(params, head, z)
            if self._block_count == 1:
                return total
            offsets = self.block_size * np.arange(1, self._block_count, dtype=np.int32)
            return lax.scan(
                lambda total, offset: (total + sum_later_block(z, offset), None), total, offsets
            )[0]

        first_block, head = take_block(0), self._data.take(start)
        return compute_log_joint

    def skip_surplus[T](self, function: Callable[..., T]) -> Callable[..., T]:
        """Return `function(heads, starts, sizes, ...)`, but zeros for a chunk with no group."""
        if not self._may_have_surplus:
            return function
        function = jax.jit(function)

        def run(heads: Data, starts: Array, sizes: Array, *aligned: Any) -> T:
            arguments = heads, starts, sizes, *aligned
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))
            return lax.cond(batch_any(sizes > 0), lambda: function(*arguments), lambda: zeros)

        return run
