"""Running a function on each device's shard of the rows."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec

from jaxem.data.container import Data, RowSharding
from jaxem.utils.meshes import get_row_sharding
from jaxem.utils.struct import PyTree, Struct


class PerRow(Struct):
    """Base class for statistics with an entry for each row, which concatenate over batches."""


def is_per_row(node: Any) -> bool:
    """Return whether the pytree `node` is a `PerRow`."""
    return isinstance(node, PerRow)


def mark_sharded_rows(data: Data) -> Data:
    """Return `data` with `spread` set if they are independent rows that are already sharded."""
    if data.steps is not None or (sharding := get_row_sharding(data.x)) is None:
        return data
    axes = sharding.spec[0] if isinstance(sharding.spec[0], tuple) else (sharding.spec[0],)
    return data.replace_unchecked(spread=RowSharding(sharding.mesh, axes))


def map_over_shards[T](
    function: Callable[..., T], data: Data, *aligned: Any, rowwise: bool = False
) -> T:
    """Run `function(data, *aligned)` on each shard, and sum the outputs in one all-reduce.

    `PerRow` outputs, or all outputs if `rowwise`, remain sharded instead. Take gradients outside
    this function, where JAX sums them across shards.
    """
    if (sharding := data.spread) is None:
        return function(data, *aligned)
    row_spec = PartitionSpec(sharding.axes)
    layout: list[Any] = []

    def run_on_shard(data: Data, aligned: Any) -> tuple[list[PyTree], list[PyTree]]:
        nodes, structure = jax.tree.flatten(function(data, *aligned), is_per_row)
        layout[:] = structure, (sharded_flags := [rowwise or is_per_row(node) for node in nodes])
        sums = [
            None if is_sharded else node
            for node, is_sharded in zip(nodes, sharded_flags, strict=True)
        ]
        if not all(sharded_flags):
            vector, unravel = ravel_pytree(sums)
            sums = unravel(lax.psum(vector, sharding.axes))
        return sums, [
            node if is_sharded else None
            for node, is_sharded in zip(nodes, sharded_flags, strict=True)
        ]

    sums, sharded_nodes = jax.shard_map(
        run_on_shard,
        mesh=sharding.mesh,
        in_specs=row_spec,
        out_specs=(PartitionSpec(), row_spec),
        check_vma=False,
    )(data.replace_unchecked(spread=None), aligned)
    nodes = [
        sharded_node if is_sharded else total
        for total, sharded_node, is_sharded in zip(sums, sharded_nodes, layout[1], strict=True)
    ]
    return jax.tree.map(
        lambda node: node.replace_unchecked(spread=sharding) if isinstance(node, Data) else node,
        jax.tree.unflatten(layout[0], nodes),
        is_leaf=lambda node: isinstance(node, Data),
    )
