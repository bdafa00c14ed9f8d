"""Online, or stepwise, EM (Cappé and Moulines 2009), as two pure functions.

Each `update` adds one batch's statistics to a running mean, and runs an M-step on that mean.
Batches must come in random order.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.boundary import public_call
from jaxem.core.calls import call, data_violations, is_any_violated
from jaxem.core.fixed import FixedNames
from jaxem.core.m_step import maximize
from jaxem.core.model import Model
from jaxem.core.params import Fixed, cast
from jaxem.core.reader import check_additive
from jaxem.data.container import Data
from jaxem.numerics.special import MIN_POSITIVE
from jaxem.utils.control import is_traced, select, stack_trees
from jaxem.utils.struct import PyTree, Struct

__all__ = ["OnlineState", "init", "update"]

# The minimum number of rows in the running mean, per scalar parameter.
_MIN_ROWS_PER_PARAMETER = 4


class OnlineState(Struct):
    """The complete state of an online EM run, as a pytree of arrays.

    Attributes:
        params: The estimate, from `overall`.
        iterate: The noisier parameters, from `recent`, at which the next E-step is evaluated.
        recent: The running means of the batches' statistics (centred on `iterate`), total weights
            and row counts.
        overall: Running means like `recent`, over all the batches, with more weight on later ones.
        log_likelihood: The last batch's log-likelihood before its update, per unit of weight.
        seen: The total weight of the batches so far.
        n_updates: The number of batches so far, excluding skipped batches.
        n_skipped: The number of batches that were invalid or gave a non-finite update. An eager
            update raises instead of skipping.
    """

    params: PyTree
    iterate: PyTree
    recent: PyTree
    overall: PyTree
    log_likelihood: Array
    seen: Array
    n_updates: Array
    n_skipped: Array


@public_call
def init(model: Model, params: PyTree, batch: Any) -> OnlineState:
    """Return the initial state at `params`. `batch` supplies only the shapes and the dtype."""
    return call(_init, model, params, batch)


@public_call
def update(
    model: Model,
    state: OnlineState,
    batch: Any,
    *,
    decay: float | Array = 0.6,
    total_weight: float | Array | None = None,
    fixed: FixedNames = (),
) -> OnlineState:
    """Return `state` updated with `batch`.

    Args:
        model: The model.
        state: The result of `init` or of the previous `update`.
        batch: Rows, or complete sequences.
        decay: Batch t has step size t^−decay in the running mean. It must be in (0.5, 1]; smaller
            values reduce the influence of poor initial parameters faster.
        total_weight: The number of rows that a prior is weighed against; by default, the total
            weight so far. Set it if you pass over the data more than once.
        fixed: The names of the parameters that keep their values.
    """
    if not isinstance(state, OnlineState):
        raise TypeError(f"state must come from jaxem.online.init, not be a {type(state).__name__}.")
    if not (is_traced(decay) or 0.5 < decay <= 1):
        raise ValueError(f"decay must be above 0.5 and at most 1, but is {decay}.")
    if not (total_weight is None or is_traced(total_weight) or 0 < total_weight < float("inf")):
        raise ValueError(f"total_weight must be a positive number, but is {total_weight}.")
    new_state = call(_update, model, state.iterate, batch, state, decay, total_weight, fixed=fixed)
    if not is_traced(new_state) and int(new_state.n_skipped) > int(state.n_skipped):
        raise ValueError(
            "The update is not finite: the batch has a row that the parameters rule out, or a "
            "component has collapsed. The state that you gave is still good."
        )
    return new_state


def _init(model: Model, params: PyTree, data: Data) -> OnlineState:
    stats = check_additive(jax.eval_shape(model.e_step, params, data)[0])
    zero, zero_count = jnp.zeros((), data.x.dtype), jnp.int32(0)
    means = jax.tree.map(jnp.zeros_like, stats), zero, zero
    return OnlineState(params, params, means, means, zero + jnp.nan, zero, zero_count, zero_count)


def _update(
    model: Model,
    iterate: PyTree,
    data: Data,
    state: OnlineState,
    decay: Array,
    total_weight: Array | None,
    fixed: Fixed,
) -> OnlineState:
    dtype = state.seen.dtype
    stats, log_likelihood = model.e_step(iterate, data)
    batch_totals = cast((stats, data.total_weight, data.n_used), dtype)
    iterate = cast(iterate, dtype)
    t, cumulative_weight = (state.n_updates + 1).astype(dtype), state.seen + batch_totals[1]
    min_row_count = _MIN_ROWS_PER_PARAMETER * sum(leaf.size for leaf in jax.tree.leaves(iterate))

    def update_average(means: PyTree, step_size: Array) -> PyTree:
        # Limit the step size, since a component could collapse in a mean over too few rows.
        step_size = jnp.clip(
            batch_totals[2] / min_row_count, 1 / t, jnp.maximum(step_size, 1 / t)
        ).astype(dtype)
        return jax.tree.map(lambda old, new: old + step_size * (new - old), means, batch_totals)

    def maximize_average(means: PyTree) -> PyTree:
        factor = (cumulative_weight if total_weight is None else total_weight) / means[1]
        new_params = maximize(
            model, iterate, jax.tree.map(lambda leaf: factor * leaf, means[0]), fixed
        )
        # Keep categories that are not yet observed positive: EM cannot leave probability zero.
        new_params = jax.tree.map(
            lambda value, old: jnp.where((value == 0) & (old > 0), MIN_POSITIVE, value),
            new_params,
            iterate,
        )
        return select(t * means[2] >= min_row_count, new_params, iterate)

    step_size = t**-decay
    stacked_means = jax.vmap(update_average)(
        stack_trees([state.recent, state.overall]),
        jnp.stack([step_size, jnp.minimum(step_size, 6 / (t + 5))]),
    )
    stacked_params = jax.vmap(maximize_average)(stacked_means)
    next_iterate, params = (jax.tree.map(lambda leaf, i=i: leaf[i], stacked_params) for i in (0, 1))
    stacked_means = (
        jax.vmap(lambda stats: model.restate(stats, iterate, next_iterate))(stacked_means[0]),
        *stacked_means[1:],
    )
    recent, overall = (jax.tree.map(lambda leaf, i=i: leaf[i], stacked_means) for i in (0, 1))
    new = OnlineState(
        params,
        next_iterate,
        recent,
        overall,
        (log_likelihood / batch_totals[1]).astype(dtype),
        cumulative_weight,
        state.n_updates + 1,
        state.n_skipped,
    )
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(new)]).all()
    valid = finite & ~is_any_violated(data_violations(model, data))
    return select(valid, new, state.replace(n_skipped=state.n_skipped + 1))
