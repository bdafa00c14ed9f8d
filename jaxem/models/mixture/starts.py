"""Random partitions of a subsample, from which a mixture is initialised."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms.seeding import build_assignment_weights, draw_uniform
from jaxem.data.container import Data
from jaxem.data.groups import copy_from_heads
from jaxem.data.host_rows import read_slice
from jaxem.data.missing import mask_empty_rows
from jaxem.data.subsamples import draw_weighted_subsample, subsample_windows


def start_sample(data: Data, k: int) -> Data:
    """Return a weighted subsample of `data` to partition into `k` clusters."""
    draw = subsample_windows if data.is_grouped else draw_weighted_subsample
    return mask_empty_rows(draw(data, max(8192, 64 * k)))


def build_assignments(sample: Data, labels: Array, k: int, key: Array) -> Array:
    """Return each row's weight in each cluster, ``(K, rows)``; known labels override `labels`."""
    if sample.labels is not None:
        labels = jnp.where(sample.labels >= 0, sample.labels.astype(labels.dtype), labels)
    labels, weights = copy_from_heads(sample, labels), sample.weights
    if k == 1 and sample.missingness is not None:
        # Missing values can give even one component several maxima, with a saddle between them.
        jitter = 0.01 - jnp.log1p(-draw_uniform(key, 1, sample.n_rows)[0]).astype(weights.dtype)
        weights *= jnp.where(jnp.isnan(sample.x).any(), jitter, 1)
    assignments = build_assignment_weights(labels, weights, k)
    # An empty cluster gets 1% of the weight of every row.
    return jnp.where(assignments.any(axis=1, keepdims=True), assignments, 0.01 * weights[None])


def check_distinct_rows(data: Data, k: int, name: str = "components") -> None:
    """Raise ValueError if `data` has fewer than `k` distinct rows; `name` is what `k` counts."""
    fields = [data.x, data.covariates, data.censoring, data.trials, data.labels]
    # The first block is small, as it usually contains K distinct rows already.
    edges, seen = [0, *range(4 * k, data.n_rows, 65536), data.n_rows], set()
    for block in map(slice, edges[:-1], edges[1:], strict=True):
        columns = [read_slice(field, block) for field in fields if field is not None]
        rows = np.nan_to_num(np.hstack([a.reshape(len(a), -1) for a in columns]) + 0.0, nan=np.inf)
        used = ~np.isnan(columns[0]).all(axis=1)
        if data.weights is not None:
            used &= read_slice(data.weights, block) > 0
        seen |= {row.tobytes() for row in np.unique(rows[used], axis=0)[:k]}
        if len(seen) >= k:
            return
    if seen:  # Otherwise a column has no observed value, which another check reports.
        raise ValueError(
            f"x has {len(seen)} distinct rows but n_{name} is {k}; use at most {len(seen)} {name}."
        )
