"""Splitting data into equally shaped shards, and assembling these on the devices of a mesh."""

import collections
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxem.data.batches import pad_rows, to_host
from jaxem.data.container import Data, RowSharding

Allgather = Callable[[Any], list[Any]]


def split_rows(data: Data, rows: RowSharding, allgather: Allgather) -> list[Data]:
    """Return this process's shards of concrete `data`. They are on the host, or already in place.

    Args:
        data: The rows of this process.
        rows: The sharding to split them for.
        allgather: A function that takes this process's value and returns those of all processes.
    """
    sharding, replicas = _get_sharding(rows), _list_local_replicas(rows)
    is_in_place = isinstance(data.x, Array) and data.x.sharding.is_equivalent_to(
        sharding, data.x.ndim
    )
    if data.steps is not None or rows.mesh.is_multi_process or not is_in_place:
        return _split_evenly(to_host(data), len(replicas), rows, allgather)
    data = jax.tree.map(lambda leaf: jax.device_put(leaf, sharding), data)

    def get_shard(device: Any) -> Data:
        return jax.tree.map(
            lambda leaf: next(s.data for s in leaf.addressable_shards if s.device == device), data
        )

    return [get_shard(devices[0]) for devices in replicas]


def join_shards(parts: list[Data], rows: RowSharding) -> Data:
    """Return the sharded data of which this process has `parts`, a result of `split_rows`."""
    replicas = _list_local_replicas(rows)

    def join(*leaves: Any) -> Array:
        shape = _count_shards(rows) * len(leaves[0]), *leaves[0].shape[1:]
        pairs = zip(leaves, replicas, strict=True)
        arrays = [jax.device_put(leaf, device) for leaf, devices in pairs for device in devices]
        return jax.make_array_from_single_device_arrays(shape, _get_sharding(rows), arrays)

    return jax.tree.map(join, *parts).replace_unchecked(spread=rows)


def shard_traced_rows(data: Data, rows: RowSharding) -> Data:
    """Return `data` padded to equal shards, with a constraint that shards them."""
    if data.steps and not _is_aligned(data):
        raise ValueError("To shard sequences under a trace, give a padded batch.")
    data = data.replace_unchecked(weights=data.row_weights)
    if data.steps or data.n_rows % _count_shards(rows):
        parts = _split_evenly(data, _count_shards(rows), rows, lambda value: [value])
        data = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    data = jax.lax.with_sharding_constraint(data, _get_sharding(rows))
    return data.replace_unchecked(spread=rows)


def _get_sharding(rows: RowSharding) -> NamedSharding:
    return NamedSharding(rows.mesh, PartitionSpec(rows.axes))


def _count_shards(rows: RowSharding) -> int:
    return math.prod(rows.mesh.shape[name] for name in rows.axes)


def _list_local_replicas(rows: RowSharding) -> list[list[Any]]:
    """Return the devices that hold each shard of this process, in the order of the shards."""
    replicas: dict[int, list[Any]] = collections.defaultdict(list)
    for device, index in _get_sharding(rows).devices_indices_map((_count_shards(rows),)).items():
        replicas[index[0].start or 0].append(device)
    if any(len({device.process_index for device in group}) > 1 for group in replicas.values()):
        raise ValueError("If mesh shards rows too, its restarts axis must not span processes.")
    groups = (replicas[start] for start in sorted(replicas))
    return [group for group in groups if group[0].process_index == jax.process_index()]


def _split_evenly(data: Data, count: int, rows: RowSharding, allgather: Allgather) -> list[Data]:
    """Split `data` into `count` parts, shaped like those of every process. No sequence is cut."""
    steps, row_count = data.steps, data.n_rows
    block_length = steps.max_length if steps and _is_aligned(data) else 1
    edges = block_length * (np.arange(count + 1) * (row_count // block_length) // count)
    if steps and not _is_aligned(data):
        starts = np.append(np.flatnonzero(np.diff(steps.sequence_index, prepend=-1)), row_count)
        edges = starts[np.abs(starts[None] - edges[:, None]).argmin(axis=1)]
    layout = np.diff(edges).max(), steps and steps.max_length, steps and steps.count
    sizes, lengths, counts, aligned = zip(*allgather((*layout, _is_aligned(data))), strict=True)
    if steps and sum(counts) == 1 and _count_shards(rows) > 1:
        raise ValueError(
            "One sequence cannot be sharded. Give several, or shard the restarts instead by "
            "naming the mesh's axis 'restarts'."
        )
    max_length = max(lengths) if steps and not (all(aligned) and len(set(lengths)) == 1) else None
    spans = itertools.pairwise(edges.tolist())
    return [pad_rows(data, start, stop, int(max(sizes)), max_length) for start, stop in spans]


def _is_aligned(data: Data) -> bool:
    """Return whether `data` are sequences or groups that all have the same length."""
    return data.steps is not None and data.n_rows == data.steps.count * data.steps.max_length
