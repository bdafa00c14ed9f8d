"""The conditional distribution of missing values under full covariances.

With Λ the precision, the missing values M have covariance C = (Λ_MM)⁻¹ and mean −C Λ_MO (x_O −
μ_O), so only the small matrix Λ_MM is inverted. It is inverted once for each block of consecutive
rows that have one missingness pattern.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.container import MissingSpec
from jaxem.families.covariance.matrices import LOG_ROOT_2PI, Dense
from jaxem.numerics.linalg import MAX_UNROLLED_DIMENSION, dot
from jaxem.numerics.special import log

_IN_BOUNDS = "promise_in_bounds"


class PatternBlocks:
    """The blocks of rows in a chunk, each with its missing columns listed in fixed-size slots.

    Shapes are written with the axes k (components), a and b (slots), j (columns), t (blocks) and i
    (the rows of a block). Axis i is omitted if blocks are single rows, since a trailing axis of
    length 1 is slow.

    Attributes:
        missing: A mask of the missing columns; axes j t.
        blank: A mask of the blocks with every value missing, which use no slot; axis t.
        column: The column index in each slot, arbitrary for an unused slot; axes a t.
        covariance: C, with zeros for unused slots; axes k a b t.
        correction: The log-density of the observed values minus that of the completed row; axes k
            t.
    """

    def __init__(self, factor: Dense, x: Array, missingness: MissingSpec) -> None:
        k, self.d, self.run = len(factor.root), x.shape[1], missingness.run
        slots = np.arange(max(min(missingness.max_missing_count, self.d - 1), 1), dtype=np.int32)[
            :, None
        ]
        self.missing = jnp.isnan(x[:: missingness.run]).T
        self.all_missing = self.missing.all(axis=0)
        self.rank = jnp.cumsum(self.missing & ~self.all_missing[None], axis=0, dtype=np.int32)
        self.column = jnp.sum(self.rank[None, :-1] <= slots[:, None], axis=1, dtype=np.int32)
        self.pair, missing_count = self.column[:, None] * self.d + self.column[None], self.rank[-1:]
        pair_used = (np.maximum(slots[:, None], slots[None]) < missing_count[None])[None]

        # Scaling to a unit diagonal keeps the pivots in the range of the vectorised logarithm.
        scales = lax.stop_gradient(lax.rsqrt(factor.precision_diagonal))
        scaled = (scales[:, :, None] * factor.precision * scales[:, None]).reshape(k, -1)
        submatrix = scaled.at[:, self.pair].get(mode=_IN_BOUNDS)
        identity = np.eye(len(slots), dtype=x.dtype)[None, :, :, None]
        inverse, log_determinant = _invert(jnp.where(pair_used, submatrix, identity))
        slot_scales = jnp.where(
            (slots < missing_count)[None], scales.at[:, self.column].get(mode=_IN_BOUNDS), 0
        )
        self.covariance = slot_scales[:, :, None] * inverse * slot_scales[:, None]
        log_normalizers = (jnp.log(scales) + LOG_ROOT_2PI).at[:, self.column].get(mode=_IN_BOUNDS)
        correction = (
            jnp.where((slots < missing_count)[None], log_normalizers, 0).sum(axis=1)
            - log_determinant / 2
        )
        self.correction = jnp.where(missing_count > len(slots), jnp.nan, correction)

    def split(self, rows: Array) -> Array:
        """Reshape the last axis of `rows` to the axes t i."""
        return rows if self.run == 1 else rows.reshape(*rows.shape[:-1], -1, self.run)

    def each(self, values: Array) -> Array:
        """Return `values`, whose last axis is t, shaped to broadcast against the axes t i."""
        return values if self.run == 1 else values[..., None]

    def total(self, values: Array) -> Array:
        """Sum `values`, whose last axes are t i, over the rows i of each block."""
        return values if self.run == 1 else values.sum(axis=-1)

    def to_slots(self, values: Array) -> Array:
        """Gather the missing columns of `values`, from the axes k j t i to k a t i."""
        return jnp.take_along_axis(values, self.each(self.column)[None], 1, mode=_IN_BOUNDS)

    def to_columns(self, values: Array) -> Array:
        """Expand `values` from the axes k a t i to k j t i, with zeros in the observed columns."""
        index = self.each(jnp.clip(self.rank - 1, 0, len(self.column) - 1))[None]
        gathered = jnp.take_along_axis(values, index, 1, mode=_IN_BOUNDS)
        return jnp.where(self.each(self.missing)[None], gathered, 0)

    def means(self, pulls: Array) -> Array:
        """Return the conditional means −C g, where g is `pulls`, with the axes k a t i."""
        return -dot(self.each(self.covariance), pulls[:, None], 2, MAX_UNROLLED_DIMENSION)

    def scatter(self, blocks: Array) -> Array:
        """Scatter-add `blocks`, with the axes k a b t, into matrices of shape ``(K, d, d)``."""
        k, d = len(blocks), self.d
        accumulator = jnp.zeros((d * d, k), blocks.dtype).at[self.pair.ravel()]
        return accumulator.add(blocks.reshape(k, -1).T, mode=_IN_BOUNDS).T.reshape(k, d, d)


def _invert(block: Array) -> tuple[Array, Array]:
    """Return the inverses and log-determinants of `block` on axes 1 and 2, by Gauss-Jordan."""
    size = block.shape[1]
    if size == 1:  # The diagonal equals 1, but its derivative is not zero.
        return 1 / block, log(block[:, 0, 0])
    indices = np.arange(size)[None, :, None]

    def sweep_pivot(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        work, log_determinant = state
        row = lax.dynamic_index_in_dim(work, j, axis=1, keepdims=False)
        pivot, is_pivot = lax.dynamic_index_in_dim(row, j, axis=1), indices == j
        row = jnp.where(is_pivot, -1, row)
        work = jnp.where(is_pivot[:, :, None] | is_pivot[:, None], 0, work)
        return work - (row / pivot)[:, :, None] * row[:, None], log_determinant + log(pivot[:, 0])

    work, log_determinant = lax.fori_loop(
        0, size, sweep_pivot, (block, jnp.zeros_like(block[:, 0, 0]))
    )
    return -work, log_determinant
