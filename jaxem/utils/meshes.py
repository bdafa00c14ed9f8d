"""Calls on sharded arrays, and inside `jax.set_mesh` or `jax.shard_map`.

The library's code states no shardings, so it runs with every mesh axis in automatic mode.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxem.utils.control import is_traced, is_transformed
from jaxem.utils.manual_axes import run_on_manual_axes
from jaxem.utils.struct import list_arrays, map_arrays


def adapt_to_mesh[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` so that it can be called on explicit or manual mesh axes."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        def run(arguments: Any) -> T:
            return function(*arguments[0], **arguments[1])

        context, arrays = jax.sharding.get_abstract_mesh(), list_arrays((*args, *kwargs.values()))
        if context.manual_axes:
            return run_on_manual_axes(run, (args, kwargs))
        explicit = next((array for array in arrays if has_explicit_axes(array)), None)
        if explicit is None and context.empty:
            return function(*args, **kwargs)
        if not is_transformed():
            return _run_eagerly(run, (args, kwargs), explicit)
        return _run_traced(run, (args, kwargs), explicit)

    return call


def has_explicit_axes(array: Array) -> bool:
    """Return whether `array` lies on a mesh that has explicit axes."""
    return bool(jax.typeof(array).sharding.mesh.explicit_axes)


def with_automatic_axes(mesh: Mesh) -> Mesh:
    """Return `mesh` with all its axes in automatic mode."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def get_row_sharding(array: Any) -> Any:
    """Return the `NamedSharding` of a concrete `array` if it splits only the first axis."""
    sharding = None if is_traced(array) else getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    shape = sharding.shard_shape(array.shape)
    return sharding if shape[:1] < array.shape[:1] and shape[1:] == array.shape[1:] else None


def release_devices[T](tree: T) -> T:
    """Return `tree` with uncommitted copies of its committed arrays, so that any mesh takes it."""

    def release(array: Array) -> Array:
        if is_traced(array) or not array.committed:
            return array
        if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            return jax.device_put(jax.device_get(array))
        words = release(jax.random.key_data(array))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))

    return map_arrays(release, tree)


def _run_eagerly[T](run: Callable[[Any], T], arguments: Any, explicit: Array | None) -> T:
    """Return `run(arguments)` with no mesh in context. `explicit` is an argument to convert."""
    mesh = getattr(getattr(explicit, "sharding", None), "mesh", None) or jax.sharding.get_mesh()
    automatic = with_automatic_axes(mesh)

    def move(array: Array, source: Mesh, target: Mesh) -> Array:
        sharding = array.sharding
        if not isinstance(sharding, NamedSharding) or sharding.mesh != source:
            return array
        return jax.device_put(array, NamedSharding(target, sharding.spec))

    with jax.set_mesh(None):
        result = run(map_arrays(lambda array: move(array, mesh, automatic), arguments))
        return map_arrays(lambda array: move(array, automatic, mesh), result)


def _run_traced[T](run: Callable[[Any], T], arguments: Any, explicit: Array | None) -> T:
    """Return `run(arguments)`, traced in automatic mode. Results for each row stay sharded."""
    mesh = jax.sharding.get_abstract_mesh()
    mesh = mesh if explicit is None else jax.typeof(explicit).sharding.mesh
    if not mesh.explicit_axes:
        return run(arguments)
    row_specs: dict[tuple[int, ...], PartitionSpec] = {}

    def enter(array: Array) -> Array:
        if not has_explicit_axes(array):
            return array
        if array.ndim and (axes := jax.typeof(array).sharding.spec[0]):
            row_specs[array.shape[:1]] = PartitionSpec(axes)
        return jax.reshard(array, PartitionSpec())

    def leave(array: Array) -> Array:
        return jax.reshard(array, row_specs.get(array.shape[:1], PartitionSpec()))

    with jax.sharding.use_abstract_mesh(_make_automatic(mesh)):
        result = run(map_arrays(enter, arguments))
    with jax.sharding.use_abstract_mesh(mesh):
        return map_arrays(leave, result)


def _make_automatic(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
