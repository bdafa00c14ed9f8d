"""Conformance checks for user-defined models."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import functions
from jaxem.core.calls import validate_data, validate_params
from jaxem.core.fixed import FixedNames, resolve_fixed
from jaxem.core.model import Model
from jaxem.core.params import restore_fixed
from jaxem.data.container import Data
from jaxem.data.sequences import get_unit_weights, replace_unit_weights
from jaxem.data.shards import is_per_row
from jaxem.diagnostics.verify import verify
from jaxem.utils.struct import PyTree

__all__ = ["check_model"]


def check_model(
    model: Model,
    data: Any,
    key: Array | None = None,
    *,
    init: PyTree = None,
    n_starts: int = 3,
    fixed: FixedNames = (),
) -> None:
    """Check that `model` follows the `Model` protocol, at random initial parameters.

    At each start, every check of `verify` must pass, except the fixed-point check. The E-step and
    the M-step must give equal results eagerly, under `jit` and under `vmap`. The E-step's outputs
    must be additive over rows or sequences, and linear in their weights. A second fit must
    be able to reuse the compilation of the first.

    Args:
        model: The model, with the methods that `verify` needs.
        data: A small data set that `model` can fit.
        key: A PRNG key for the starts; by default, a constant key.
        init: Parameters to perturb for the starts, instead of calling `model.init`.
        n_starts: The number of starts.
        fixed: Names of parameters to keep fixed, in order to check the conditional M-step.

    Raises:
        AssertionError: A check failed. The message names the check.
    """
    data = validate_data(model, data)
    keys = jax.random.split(jax.random.key(0) if key is None else key, n_starts)
    if init is None:
        starts = [functions.init(model, data, key) for key in keys]
    else:
        init = validate_params(model, init, data)
        starts = [
            restore_fixed(
                _perturb_params(model, init, key), init, resolve_fixed(model, init, fixed)
            )
            for key in keys
        ]
    for index, params in enumerate(starts):
        report = verify(model, params, data, fixed=fixed)
        if not report.steps_ok:
            raise AssertionError(f"At start {index}, where the fixed point may fail:\n{report}")

    chex.assert_trees_all_equal_structs(
        model.prepare(data),
        model.prepare(data),
        custom_message="Each call of prepare gives other static fields, so each fit would compile",
    )

    def run_steps(params: PyTree) -> PyTree:
        stats, log_likelihood = functions.e_step(model, params, data)
        return stats, log_likelihood, functions.m_step(model, params, stats, fixed=fixed)

    jit_outputs = [run_steps(params) for params in starts]
    stats, log_likelihood = model.e_step(starts[0], data)
    _assert_close("The E-step differs under jit", (stats, log_likelihood), jit_outputs[0][:2])
    if not fixed:
        _assert_close(
            "The M-step differs under jit", model.m_step(starts[0], stats), jit_outputs[0][2]
        )
    _assert_close(
        "The steps differ under vmap", jax.vmap(run_steps)(_stack(starts)), _stack(jit_outputs)
    )
    # Sequence steps and random draws depend on the row index, so split such data by reweighting.
    keep_row_indices = data.steps is not None or model.figure == "estimate"
    _check_rows(
        lambda part: _get_additive_outputs(functions.e_step(model, starts[0], part)),
        data,
        keep_row_indices,
    )


def _get_additive_outputs(outputs: PyTree) -> PyTree:
    """Return the leaves of `outputs` that are not per-row values."""
    parts = jax.tree.leaves(outputs, is_leaf=is_per_row)
    return [part for part in parts if not is_per_row(part)]


def _check_rows(e_step: Callable[[Data], PyTree], data: Data, keep_row_indices: bool) -> None:
    """Assert that `e_step` is additive over the halves of `data`, and linear in the weights."""
    weights = get_unit_weights(data)
    if not (in_first_half := np.arange(len(weights)) < len(weights) // 2).any():
        return
    full_outputs = e_step(data)
    halves = [
        replace_unit_weights(data, weights * mask) if keep_row_indices else data.take(mask)
        for mask in (in_first_half, ~in_first_half)
    ]
    half_outputs = [e_step(half) for half in halves]
    _assert_close(
        "The E-step does not add over rows", jax.tree.map(jnp.add, *half_outputs), full_outputs
    )
    _assert_close(
        "The E-step does not count each row by its weight",
        e_step(replace_unit_weights(data, 2 * weights * in_first_half)),
        jax.tree.map(lambda a: 2 * a, half_outputs[0]),
    )


@jax.jit
def _perturb_params(model: Model, params: PyTree, key: Array) -> PyTree:
    """Return `params` moved by Gaussian noise of standard deviation 0.3 in each coordinate."""
    leaves, structure = jax.tree.flatten(model.geometry.to_local_coordinates(params, params))
    pairs = zip(jax.random.split(key, len(leaves)), leaves, strict=True)
    step = [0.3 * jax.random.normal(key, leaf.shape, leaf.dtype) for key, leaf in pairs]
    return model.geometry.from_local_coordinates(params, jax.tree.unflatten(structure, step))


def _stack(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _assert_close(message: str, actual: PyTree, expected: PyTree) -> None:
    """Assert that `actual` matches `expected`, relative to each leaf's largest finite entry."""
    chex.assert_trees_all_equal_shapes(actual, expected, custom_message=message)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        relative_tolerance = 1e-3 if b.dtype == np.float32 else 1e-8
        # The constant allows for sums that cancel, such as the first moments about a mean.
        tolerance = relative_tolerance * (np.abs(b[np.isfinite(b)]).max(initial=0) + 1)
        chex.assert_trees_all_close(a, b, rtol=0, atol=tolerance, custom_message=message)
