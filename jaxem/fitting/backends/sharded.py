"""The backend that shards the rows and the restarts of a fit over the devices of a mesh."""

import contextlib
import pickle
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
lazy from jax.experimental.multihost_utils import process_allgather

from jaxem.core.calls import check_values, is_typed_key, validate_data
from jaxem.core.compilation import compiled
from jaxem.core.inheritance import overrides_computation
from jaxem.core.model import Model
from jaxem.core.params import Fixed
from jaxem.core.problem import Problem
from jaxem.core.reader import fingerprint
from jaxem.data.arrays import keep_on_host
from jaxem.data.batches import (
    describe_layout,
    merge_missing_specs,
    round_up_to_power_of_two,
)
from jaxem.data.container import Data, RowSharding
from jaxem.data.row_partition import join_shards, shard_traced_rows, split_rows
from jaxem.fitting.backends.coreset import build_global_coreset
from jaxem.fitting.backends.local import Backend
from jaxem.fitting.history import History
from jaxem.fitting.loop import Limits, Run, advance_runs
from jaxem.fitting.result import FitResult
from jaxem.methods.base import Method
from jaxem.utils.closures import list_constants
from jaxem.utils.control import is_eager, is_traced, stop_traced_gradients
from jaxem.utils.meshes import get_row_sharding, release_devices, with_automatic_axes
from jaxem.utils.struct import PyTree

_RESTART_AXIS = "restarts"


class Sharded(Backend):
    """The backend that shards restarts along the mesh's axis of that name, and rows along the rest.

    Each device computes the E-step of its own rows, and every device computes the M-step. Unless
    rows are sharded too, devices that have different runs do not wait for each other.

    Attributes:
        rows: How the rows are sharded, or None if every device has all of them.
        shards: The sharded rows, once `distribute` has run.
    """

    is_local = False

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.is_multiprocess = with_automatic_axes(mesh), mesh.is_multi_process
        process_count = len({device.process_index for device in mesh.devices.flat})
        if self.is_multiprocess and process_count < jax.process_count():
            raise ValueError("mesh must have devices of this process alone, or of every process.")
        self.restart_count = mesh.shape.get(_RESTART_AXIS, 1)
        axes = tuple(name for name in mesh.axis_names if name != _RESTART_AXIS)
        shards_rows = self.restart_count < mesh.size or mesh.size == 1
        self.rows = RowSharding(self.mesh, axes) if shards_rows else None
        self.shards: Data | None = None

    def allgather[T](self, value: T) -> list[T]:
        """Return a list of the `value` of each process."""
        if not self.is_multiprocess:
            return [value]
        local_bytes = np.frombuffer(pickle.dumps(value), np.uint8)
        sizes = process_allgather(np.int32(len(local_bytes)))
        padding = round_up_to_power_of_two(int(sizes.max())) - len(local_bytes)
        return [
            pickle.loads(row.tobytes())
            for row in process_allgather(np.pad(local_bytes, (0, padding)))
        ]

    def run_collectively[T](self, function: Callable[[], T]) -> T:
        """Return `function()`. If it raises in one process, raise in all, to avoid a deadlock."""
        try:
            result = function()
        except Exception as error:
            self.allgather(f"process {jax.process_index()} failed: {error}")
            raise
        if messages := [message for message in self.allgather(None) if message]:
            raise ValueError(messages[0])
        return result

    def check_same(self, name: str, value: PyTree) -> None:
        """Raise ValueError, naming the argument `name`, unless all processes have equal `value`."""
        if not self.is_multiprocess:
            return
        leaves, structure = jax.tree.flatten(value)
        arrays = [jax.random.key_data(a) if is_typed_key(a) else a for a in leaves]
        # The repr of a function includes its address, which differs between processes.
        treedef_text = re.sub(r"0x[0-9a-f]+", "", str(structure))
        if len(set(self.allgather((treedef_text, *(np.asarray(a).tobytes() for a in arrays))))) > 1:
            raise ValueError(f"Every process must give fit the same {name}.")

    def collect_result(self, result: FitResult) -> FitResult:
        return result if is_traced(result) else jax.device_put(jax.device_get(result))

    def problem(self, model: Model, data: Data, fixed: Fixed) -> Problem:
        if self.shards is None:
            return super().problem(model, data, fixed)
        return Problem.prepare(model, data, fixed).replace(
            shards=stop_traced_gradients(self.shards)
        )

    def advance(
        self,
        problem: Problem,
        method: Method,
        runs: Run,
        history: History,
        limits: Limits,
        width: int,
    ) -> tuple[Run, History]:
        if self.restart_count == 1:
            return super().advance(problem, method, runs, history, limits, width)
        return _advance_sharded_runs(self.mesh, width, problem, method, runs, history, limits)

    def distribute(self, model: Model, data: Data, rows: RowSharding) -> Data:
        """Shard this process's `data`; return a coreset of all rows, or `data` if it is traced."""
        if not is_eager(data):
            if self.is_multiprocess:
                raise ValueError("A fit across processes needs an eager call.")
            self.shards = shard_traced_rows(data, rows)
            return data
        descriptions = self.allgather(
            (describe_layout(data) + f", in {data.x.dtype}", data.missingness)
        )
        if len(layouts := {layout for layout, _ in descriptions}) > 1:
            raise ValueError(f"The processes' data differ: {'; '.join(sorted(layouts))}.")
        data = data.replace_unchecked(
            missingness=merge_missing_specs(*(spec for _, spec in descriptions))
        )
        parts = [part.copy_headers_from(data) for part in split_rows(data, rows, self.allgather)]
        used = [part for part in parts if part.weights is None or part.weights.any()]

        def check_parts() -> None:
            for part in used:
                check_values(model, part)

        self.run_collectively(check_parts)
        row_count = sum(self.allgather(sum(int(part.n_used) for part in used)))
        coreset = build_global_coreset(used, row_count, self.allgather)
        self.shards = join_shards(parts, rows)
        return coreset


@compiled(static_argnums=(0, 1))
def _advance_sharded_runs(
    mesh: Mesh,
    width: int,
    problem: Problem,
    method: Method,
    runs: Run,
    history: History,
    limits: Limits,
) -> tuple[Run, History]:
    # Assign the runs to devices round-robin, padded with inactive copies to equal counts.
    run_count, size = len(runs.status), mesh.shape[_RESTART_AXIS]
    run_indices = np.arange(-(-run_count // size) * size).reshape(-1, size).T.ravel()
    runs, history, first_steps, last_steps = jax.tree.map(
        lambda leaf: leaf[run_indices % run_count],
        (runs, history, limits.first_steps, limits.last_steps),
    )
    limits = limits.replace(
        first_steps=first_steps, last_steps=jnp.where(run_indices < run_count, last_steps, -1)
    )
    advance, sharded, replicated = (
        partial(advance_runs, width=width),
        PartitionSpec(_RESTART_AXIS),
        PartitionSpec(),
    )
    if problem.shards is None:
        limit_specs = Limits(replicated, replicated, replicated, sharded, sharded)
        outputs = jax.shard_map(
            advance,
            mesh=mesh,
            in_specs=(replicated, replicated, sharded, sharded, limit_specs),
            out_specs=sharded,
            check_vma=False,
        )(problem, method, runs, history, limits)
    else:
        # The E-step has a `shard_map` of its own, to whose specifications `vmap` adds the axis.
        def advance_group(runs: Run, history: History, first: Array, last: Array) -> Any:
            group_limits = limits.replace(first_steps=first, last_steps=last)
            return advance(problem, method, runs, history, group_limits)

        groups = jax.tree.map(
            lambda leaf: leaf.reshape(size, len(leaf) // size, *leaf.shape[1:]),
            (runs, history, limits.first_steps, limits.last_steps),
        )
        outputs = jax.vmap(advance_group, spmd_axis_name=_RESTART_AXIS)(*groups)
        outputs = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), outputs)
    outputs = jax.lax.with_sharding_constraint(outputs, NamedSharding(mesh, replicated))
    return jax.tree.map(lambda leaf: leaf[np.argsort(run_indices)[:run_count]], outputs)


def shard_data(
    model: Model, value: Any, mesh: Any, settings: PyTree, options: Any
) -> tuple[Data, Sharded]:
    """Return the data in `value`, or a coreset of them, and the backend for `mesh`.

    Every process must pass equal `model` and `settings`, and `options` that are equal in every
    constant, including those that their functions capture.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f'mesh is {mesh!r}; give one such as jax.make_mesh((4,), ("rows",)).')
    backend = Sharded(mesh)
    with contextlib.nullcontext() if backend.rows is None else keep_on_host():
        data = backend.run_collectively(lambda: validate_data(model, value))
    backend.check_same("model, key, init and options", (model, settings))
    backend.check_same("method and fixed", backend.is_multiprocess and list_constants(options))
    if backend.rows is not None:
        return backend.distribute(model, data, backend.rows), backend
    data = release_devices(data)
    backend.run_collectively(lambda: check_values(model, data))
    backend.check_same("data, to shard restarts", backend.is_multiprocess and fingerprint(data))
    return data, backend


def find_data_mesh(model: Model, value: Any) -> Mesh | None:
    """Return the mesh over which the rows, or the sequences of a batch, in `value` are sharded.

    The result is None for a user's own E-step, whose statistics might not add over the shards.
    """
    x = value.x if isinstance(value, Data) else value
    sharding = get_row_sharding(x) if isinstance(x, Array) else None
    if sharding is None or (model.traits.takes_sequences and x.ndim < 3):
        return None
    return None if overrides_computation(type(model)) else sharding.mesh
