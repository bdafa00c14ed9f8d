"""Initialisation of a batch of runs from a PRNG key or from the user's `init`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.calls import (
    check_key,
    find_fit_violations,
    is_any_violated,
    validate_params,
    violations,
)
from jaxem.core.compilation import compiled
from jaxem.core.fixed import FixedNames, resolve_fixed
from jaxem.core.masks import get_masks
from jaxem.core.model import Model
from jaxem.core.params import Fixed, cast, get_named_leaves, restore_fixed
from jaxem.core.problem import Problem
from jaxem.core.protocols import Starts, require_method
from jaxem.data.container import Data
from jaxem.fitting.loop import Run, get_batch_width, init_run
from jaxem.methods.base import Method
from jaxem.utils.control import batched_map, is_eager, select
from jaxem.utils.struct import PyTree


def validate_init(
    model: Model, data: Data, key: Any, init: PyTree, n_restarts: int | None, fixed: FixedNames
) -> tuple[PyTree, Fixed]:
    """Return the validated `init` with a leading axis, or None, and the resolved `fixed` names."""
    if key is not None:
        check_key(key)
    if init is None:
        if key is None:
            raise ValueError(
                "Give a key, from which to draw starts, or starting parameters as init."
            )
        if fixed:
            raise ValueError("fixed needs init, which gives the values to hold.")
        return None, ()
    init = cast(init, data.x.dtype)
    stacked = all(leaf.shape[:1] == (n_restarts,) for leaf in jax.tree.leaves(init))
    stacked &= key is None or not fixed
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[stacked:], a.dtype), init)
    if isinstance(fixed, Mapping):  # Masks need the coordinates, which need valid shapes.
        model.check_shapes(shapes, data)
    fixed = resolve_fixed(model, shapes, fixed)
    if key is not None and not fixed and model.figure != "estimate":
        raise ValueError(
            "With a key, init only gives the fixed parameters; drop one or give fixed."
        )
    if stacked:
        model.check_shapes(shapes, data)
        return init, fixed
    if key is None and (n_restarts or 1) > 1:
        raise ValueError(
            f"n_restarts={n_restarts} needs a key, or an init whose leaves all have a leading "
            f"axis of {n_restarts}."
        )
    return jax.tree.map(lambda leaf: leaf[None], validate_params(model, init, data)), fixed


@compiled(static_argnames="count")
def init_runs(
    problem: Problem,
    method: Method,
    key: Array | None,
    init_params: PyTree,
    count: int,
) -> tuple[Run, dict[str, Array]]:
    """Return `count` initial runs, and the constraint violations of their starts.

    Args:
        problem: The problem to solve.
        method: The fitting method.
        key: A PRNG key from which to draw the starts, or None to start from `init_params`.
        init_params: The user's `init` with a leading axis, or None. With `key`, it supplies the
            fixed parameters.
        count: The number of runs.
    """
    model, data = problem.model, problem.data

    def init_element(
        element: tuple[Array | None, PyTree, Array | None],
    ) -> tuple[Run, dict[str, Array]]:
        key, init_params, noise_key = element
        violation_masks, params = find_fit_violations(model, data), None
        if init_params is not None:
            violation_masks = violation_masks | violations(model, init_params, None)
            params = model.geometry.to_internal(init_params)
            if get_masks(problem.fixed):  # Makes the entries of an `Equal` equal.
                params = restore_fixed(params, params, problem.fixed)
        if key is not None:
            random_params = draw_start(problem, key)
            params = (
                random_params
                if init_params is None
                else _fill_free_entries(problem, params, model.conform(random_params, params))
            )
        return init_run(
            problem.replace(key=noise_key), method, params, is_any_violated(violation_masks)
        ), violation_masks

    keys, noise_keys = (
        None if k is None else jax.random.split(k, count) for k in (key, problem.key)
    )
    runs, violation_masks = batched_map(
        init_element,
        (keys, broadcast_init(init_params, count), noise_keys),
        2 * get_batch_width(data),
    )
    return runs, violation_masks


def _fill_free_entries(problem: Problem, init_params: PyTree, random_params: PyTree) -> PyTree:
    """Return `init_params` with each entry that is not fixed taken from `random_params`.

    Either tree may lack an optional leaf.
    """

    def fill_leaves(kept_names: Fixed) -> PyTree:
        values, pairs = get_named_leaves(random_params), get_named_leaves(init_params).items()
        leaves = [leaf if name in kept_names else values.get(name, leaf) for name, leaf in pairs]
        return jax.tree.unflatten(jax.tree.structure(init_params), leaves)

    params = fill_leaves(fixed := problem.fixed)
    if not (masks := get_masks(fixed)):
        return params
    # Fixed and random entries together need not form a positive definite matrix.
    params = restore_fixed(params, init_params, fixed)
    is_invalid = is_any_violated(problem.model.violations(params))
    return select(is_invalid, fill_leaves((*fixed, *masks)), params)


def check_start(model: Model, data: Data, key: Array | None, init_params: PyTree) -> None:
    """Call `model.check_start` on a start from `key` or `init_params`, in eager calls."""
    if model.defines(Model.check_start) and is_eager((model, data, key, init_params)):
        first_start = jax.tree.map(lambda leaf: leaf[0], init_params)
        model.check_start(
            first_start if key is None else draw_start(Problem(model, data, ()), key), data
        )


@jax.jit
def draw_start(problem: Problem, key: Array) -> PyTree:
    """Return random initial parameters for `problem`, in the dtype of its data."""
    init = require_method(problem.model, Starts.init, "to start from a key")
    return cast(init(problem.data, key), problem.data.x.dtype)


def broadcast_init(init_params: PyTree, count: int) -> PyTree:
    """Broadcast the leading axis of each leaf of `init_params` to length `count`."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape[1:])), init_params)
