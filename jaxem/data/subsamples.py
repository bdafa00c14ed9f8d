"""Deterministic subsamples, for computations that do not need every row."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.arrays import expand_like
from jaxem.data.chunks import get_chunk_size, map_over_rows
from jaxem.data.container import Data
from jaxem.data.missing import sum_weights_by_missingness
from jaxem.data.segments import compute_sequence_indices
from jaxem.numerics.special import safe_divide

# Long enough to detect a weakly separated regime, and short enough to sample many windows.
WINDOW_LENGTH = 256


def subsample(data: Data, size: int) -> Data:
    """Return at most `size` rows of `data`, evenly spaced among the rows of positive weight.

    Any rows of weight 0 in the result are filled with zeros.
    """
    if data.n_rows > size:
        # Both branches round alike, so that rows of weight 0 do not change the selection.
        positions = _get_strata_positions(size).astype(np.float32)
        if data.weights is None:
            indices = (np.float32(data.n_rows) * positions).astype(np.int32)
            data = data.take(jnp.asarray(np.minimum(indices, data.n_rows - 1)))
            return data.replace_unchecked(weights=data.row_weights)
        rank = jnp.cumsum(data.weights > 0, dtype=jnp.int32)
        spaced_rank = (rank[-1].astype(np.float32) * positions).astype(jnp.int32)
        target_rank = jnp.where(rank[-1] <= size, np.arange(size, dtype=np.int32), spaced_rank)
        index = jnp.searchsorted(rank, jnp.minimum(target_rank + 1, rank[-1]))
        repeated, data = jnp.diff(index, prepend=-1) == 0, data.take(index)
        data = data.replace_unchecked(weights=jnp.where(repeated, 0, data.weights))
    used = data.row_weights > 0
    data = jax.tree.map(lambda a: jnp.where(expand_like(used, a), a, 0) if a.ndim > 1 else a, data)
    return data.replace_unchecked(weights=data.row_weights)


def draw_weighted_subsample(data: Data, size: int) -> Data:
    """Return at most `size` rows, drawn by weight, whose weighted sums estimate those of `data`."""
    if data.n_rows <= size:
        return subsample(data, size)
    if data.weights is None and data.labels is None and not _has_static_missingness(data):
        return subsample(data, size).replace_unchecked(
            weights=jnp.full(size, data.total_weight / size)
        )
    return _draw_rows(data, size, _compute_probabilities(data))


@partial(jax.jit, static_argnums=1)
def build_coreset(data: Data, size: int) -> Data:
    """Return a weighted subsample of `size` rows of `data` that retains small, distant clusters.

    Half of the rows are drawn as in `draw_weighted_subsample`, and half in proportion to their
    squared distance from the mean on standardised columns; importance weights correct for this.
    Sequences are sampled in windows of `WINDOW_LENGTH` steps, each of which becomes a sequence.
    """
    return draw_coreset(data, size, compute_coreset_probabilities(data))


def compute_coreset_probabilities(data: Data) -> Array:
    """Return the relative probability with which `build_coreset` draws each row of `data`."""
    pilot = draw_weighted_subsample(data, 512)
    mean, variance = column_moments(pilot.x, pilot.weights)
    floored_variance = variance + (1e-6 * mean) ** 2
    scale = jnp.where(floored_variance > 0, jax.lax.rsqrt(floored_variance), 0)

    def compute_distances(chunk: Data) -> Array:
        squares = jnp.minimum(jnp.nansum(((chunk.x - mean[None]) * scale[None]) ** 2, 1), 1e12)
        return (squares * chunk.weights / data.total_weight).astype(np.float32)

    distance_scores = map_over_rows(compute_distances, data, get_chunk_size(data.x.shape[1]))
    return mix_probabilities(data, distance_scores)


def mix_probabilities(data: Data, scores: Array) -> Array:
    """Return relative sampling probabilities: half by weight, and half by `scores`."""
    return _compute_probabilities(data) + (scores / jnp.maximum(scores.sum(), 1e-30)).astype(
        np.float32
    )


def draw_coreset(data: Data, size: int, probabilities: Array) -> Data:
    """Return `size` rows of `data`, drawn with `probabilities` and given importance weights."""
    draw = _draw_rows if data.steps is None else _draw_windows
    return draw(data, size, probabilities)


def subsample_windows(data: Data, size: int) -> Data:
    """Return at most `size` steps of the sequences in `data`: all, or else contiguous windows."""
    return build_coreset(data, size) if data.n_rows > size else subsample(data, size)


def column_moments(x: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted mean and variance of each column of `x`, ignoring NaN; 0 if all NaN."""
    is_observed = ~jnp.isnan(x) & (weights[:, None] > 0)
    normalized_weights = jnp.where(is_observed, weights[:, None], 0)
    normalized_weights /= jnp.where(is_observed.any(axis=0), normalized_weights.sum(axis=0), 1)[
        None
    ]
    # Averaging differences from one observed value makes the mean of a constant column exact.
    origin = jnp.take_along_axis(
        jnp.where(is_observed, x, 0), jnp.argmax(is_observed, axis=0)[None], axis=0
    )
    mean = origin + jnp.sum(
        normalized_weights * jnp.where(is_observed, x - origin, 0), axis=0, keepdims=True
    )
    return mean[0], jnp.sum(normalized_weights * jnp.where(is_observed, x - mean, 0) ** 2, axis=0)


def compute_column_scales(x: Array, weights: Array) -> tuple[Array, Array]:
    """Return `column_moments(x, weights)` with each zero variance replaced by a positive scale.

    The replacement is the squared mean, or 1 if the mean is 0.
    """
    mean, variance = column_moments(x, weights)
    return mean, jnp.where(variance > 0, variance, jnp.where(mean == 0, 1, mean**2))


def compute_column_quantiles(x: Array, weights: Array, q: float) -> Array:
    """Return the `q` quantile of each column of `x`, over observed values with positive `weights`.

    Between two values, the one nearer to the median is returned.
    """
    values = jnp.where(weights[:, None] > 0, x, jnp.nan)
    return jnp.nanquantile(values, q, axis=0, method="higher" if q < 0.5 else "lower")


def compute_outlier_limits(data: Data) -> tuple[Array, Array]:
    """Return lower and upper outlier limits for each column of `data.x`, shape ``(1, d)``.

    The limits lie 5 interquantile ranges beyond the 5% and 95% quantiles of a subsample, and are
    infinite if those quantiles are equal.
    """
    sample = subsample(data, 512)
    low, high = (compute_column_quantiles(sample.x, sample.weights, q)[None] for q in (0.05, 0.95))
    margin = jnp.where(high > low, 5 * (high - low), jnp.inf)
    return jnp.nan_to_num(low) - margin, jnp.nan_to_num(high) + margin


def _compute_probabilities(data: Data) -> Array:
    """Return each row's sampling probability, from its fraction of the total weight of `data`.

    The probability is increased for labelled rows and for rows that have a rarely observed column.
    """
    weights = data.row_weights
    parts = [weights / data.total_weight]
    if _has_static_missingness(data):
        inverse_observed_weight = safe_divide(1.0, sum_weights_by_missingness(data)[0])[None]

        def compute_rarity(chunk: Data) -> Array:
            return chunk.weights * jnp.where(jnp.isnan(chunk.x), 0, inverse_observed_weight).mean(
                axis=1
            )

        parts.append(map_over_rows(compute_rarity, data, get_chunk_size(data.x.shape[1])))
    if data.labels is not None:
        labelled_weights = jnp.where(data.labels >= 0, weights, 0)
        parts.append(safe_divide(labelled_weights, labelled_weights.sum()))
    return (sum(parts[1:], parts[0]) / len(parts)).astype(np.float32)


def _has_static_missingness(data: Data) -> bool:
    return data.missingness is not None and data.missingness.is_static


def _draw_rows(data: Data, size: int, probabilities: Array) -> Data:
    index = _draw_systematic_indices(probabilities, size)
    return _take_reweighted_rows(data, index, probabilities[index])


def _draw_windows(data: Data, size: int, probabilities: Array) -> Data:
    count, offsets = size // WINDOW_LENGTH, np.arange(WINDOW_LENGTH, dtype=np.int32)[None]
    probabilities = (
        jnp.pad(probabilities, (0, -data.n_rows % WINDOW_LENGTH))
        .reshape(-1, WINDOW_LENGTH)
        .sum(axis=1)
    )
    window_indices = _draw_systematic_indices(probabilities, count)
    index = (
        jnp.minimum(window_indices * WINDOW_LENGTH, data.n_rows - WINDOW_LENGTH)[:, None] + offsets
    ).ravel()
    sample = _take_reweighted_rows(
        data, index, jnp.repeat(probabilities[window_indices], WINDOW_LENGTH)
    )
    position, sequence_index = compute_sequence_indices(
        (count, WINDOW_LENGTH), np.full(count, WINDOW_LENGTH)
    )
    position = jnp.minimum(sample.sequence_steps.position, position)
    steps = sample.sequence_steps.replace(
        position=position, sequence_index=sequence_index, count=count, max_length=WINDOW_LENGTH
    )
    if data.is_grouped:  # A window holds many groups, the first and last of them in part.
        sequence_index = jnp.cumsum(position <= 0, dtype=np.int32) - 1
        max_length = min(data.sequence_steps.max_length, WINDOW_LENGTH)
        steps = steps.replace(
            sequence_index=sequence_index, count=len(index), max_length=max_length
        )
    return sample.replace_unchecked(steps=steps)


def _draw_systematic_indices(probabilities: Array, size: int) -> Array:
    """Return `size` indices drawn by systematic sampling in proportion to `probabilities`."""
    # With equal probabilities the sums are exact, and select the rows that `subsample` does.
    cumulative = jnp.cumsum(probabilities / probabilities.max())
    index = jnp.searchsorted(
        cumulative,
        _get_strata_positions(size).astype(cumulative.dtype) * cumulative[-1],
        side="right",
    )
    return jnp.minimum(index, len(probabilities) - 1)


def _take_reweighted_rows(data: Data, index: Array, probabilities: Array) -> Data:
    """Return the rows at `index`, with importance weights that sum to the total of `data`."""
    # Rounding error in the cumulative sum can select a row of probability 0.
    row_probabilities = probabilities.astype(data.x.dtype)
    weights = jnp.where(row_probabilities > 0, data.row_weights[index] / row_probabilities, 0)
    weights *= data.total_weight / weights.sum()
    return subsample(data.take(index).replace_unchecked(weights=weights), len(index))


def _get_strata_positions(size: int) -> np.ndarray:
    """Return one point in each of `size` equal strata of (0, 1).

    Golden-ratio offsets avoid aliasing with periodic data.
    """
    return (np.arange(size) + np.arange(size) * 0.6180339887498949 % 1) / size
