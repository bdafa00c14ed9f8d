"""The M-step of any model, when some leaves or entries of its parameters are fixed."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.masks import MaskedFixed, get_masks
from jaxem.core.model import Model
from jaxem.core.newton.objective import NumericalPart
from jaxem.core.newton.summed import maximize_summed_q
from jaxem.core.params import Fixed, describe_shapes, restore_fixed
from jaxem.core.protocols import ConditionalMStep, StatisticsQ, require_method
from jaxem.core.stats import drop_rows, has_dropped_rows
from jaxem.utils.struct import PyTree

_PURPOSE = "to hold parameters fixed"


def maximize(
    model: Model,
    params: PyTree,
    stats: PyTree,
    fixed: Fixed,
    compute_q: Callable[[PyTree], Array] | None = None,
) -> PyTree:
    """Return the model's M-step, conditional if anything is `fixed`, in the dtypes of `params`.

    Args:
        model: The model.
        params: The parameters of the E-step.
        stats: Its statistics.
        fixed: The leaves and entries that keep their values.
        compute_q: Q(·|params), for the masks of a model that cannot compute it from `stats`.
    """
    is_solved = not get_masks(fixed) or model.solves_masks(fixed)
    if len(fixed) or (fixed and is_solved):
        m_step = require_method(model, ConditionalMStep.conditional_m_step, _PURPOSE)
        new_params = m_step(params, stats, fixed if is_solved else tuple(fixed))
    else:
        new_params = model.m_step(params, stats)
    actual, expected = describe_shapes(new_params), describe_shapes(params)
    if actual != expected:
        raise ValueError(
            f"The M-step returned shapes {actual} for parameters of shapes {expected}."
        )
    new_params = jax.tree.map(lambda leaf, old: jnp.asarray(leaf, old.dtype), new_params, params)
    if not get_masks(fixed):
        return new_params
    new_params = restore_fixed(new_params, params, fixed)
    if is_solved:
        return new_params
    return _maximize_under_masks(model, params, new_params, stats, fixed, compute_q)


def _maximize_under_masks(
    model: Model,
    params: PyTree,
    guess: PyTree,
    stats: PyTree,
    fixed: Fixed,
    compute_q: Callable[[PyTree], Array] | None,
) -> PyTree:
    """Return the maximum of Q under the masks in `fixed`, by Newton's method from `guess`."""
    names = set(fixed)
    if has_dropped_rows(stats):  # The fit takes its own Newton steps on these parts.
        parts = model.get_numerical_parts(params, stats, fixed)
        names.update(name for part in parts for name in part.leaf_names)
    if not (masks := [mask for name, mask in get_masks(fixed).items() if name not in names]):
        return guess
    if compute_q is None or model.defines(StatisticsQ.compute_q):
        from_stats = require_method(model, StatisticsQ.compute_q, "for an M-step with masks")
        compute_q = partial(lambda old, new: from_stats(new, old, stats), params)

    def compute_objective(new_params: PyTree) -> Array:
        return jnp.asarray(compute_q(new_params) + model.log_prior(new_params), dtype)

    dtype = jax.tree.leaves(params)[0].dtype
    fixed = MaskedFixed(tuple(sorted(names)), tuple(masks))
    # The size of Q stands in for the number of its terms, which the statistics need not hold.
    scale = jnp.abs(compute_objective(params))
    return maximize_summed_q(compute_objective, model, (params, guess), fixed, scale)


def list_numerical_parts(
    model: Model, params: PyTree, stats: PyTree, fixed: Fixed
) -> list[NumericalPart]:
    """Return the parts of `params` on which a fit takes Newton steps, under the masks in `fixed`.

    The result is empty if equal entries couple a part's blocks, so that `maximize` does the work.
    """
    parts = model.get_numerical_parts(params, stats, fixed)
    if not (masks := get_masks(fixed)):
        return parts
    tied = {name for name, mask in masks.items() if mask.sources is not None}
    if any(part.block_count > 1 and not tied.isdisjoint(part.leaf_names) for part in parts):
        return []
    return [part.apply_masks(masks) for part in parts]


def drop_unused_rows(model: Model, params: PyTree, stats: PyTree, fixed: Fixed) -> PyTree:
    """Return the `stats` at `params` without the rows that a fit's Newton steps do not need."""
    return drop_rows(stats) if list_numerical_parts(model, params, stats, fixed) else stats
