"""Monte Carlo EM with stochastic approximation (Delyon, Lavielle and Moulines 1999)."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxem.core.m_step import maximize
from jaxem.core.problem import Problem
from jaxem.core.protocols import StochasticEStep, require_method
from jaxem.data.arrays import check_count
from jaxem.methods.base import Method, StepInfo
from jaxem.utils.struct import PyTree, Struct, static


class SAEMState(Struct):
    """The state of one SAEM run.

    Attributes:
        key: The PRNG key from which the key of each step is derived.
        chain: The state of the model's sampler.
        count: The number of steps taken.
        params: The stochastic iterate.
        average: A weighted average of the iterates, in which later ones have more weight.
        checkpoint_objectives: The objective at `average` when `count` reached each of its last
            three powers of two.
    """

    key: Array
    chain: PyTree
    count: Array
    params: PyTree
    average: PyTree
    checkpoint_objectives: Array


class SAEM(Method):
    """Move a fraction γ of the way to the M-step from new draws, and report the averaged iterate.

    SAEM maximises a running mean of Q-functions, (1 − γ) Q + γ Q̂. A log-joint has no finite
    sufficient statistics to average, so each Q is represented by its maximiser, which is exact to
    second order. After `burn_in` steps, γ decays from 1 as k^−0.6 in the step count k.

    The objective is estimated with the same draws at every step, and may decrease. The remaining
    gain is the larger of its changes over the last two doublings of k, or their geometric tail.

    Args:
        burn_in: The number of initial steps with γ = 1, which are Monte Carlo EM.
    """

    burn_in: int = static(default=100)
    monotone = False

    def __post_init__(self) -> None:
        check_count(self.burn_in, "burn_in", minimum=1)

    def tolerance(self, dtype: DTypeLike) -> float:
        return 0.01

    def init(self, problem: Problem, params: PyTree) -> SAEMState:
        assert problem.key is not None
        chain = problem.model.start_chain(params, problem.rows)
        checkpoint_objectives = jnp.full(3, jnp.nan)
        return SAEMState(
            problem.key,
            chain,
            jnp.int32(0),
            params,
            params,
            checkpoint_objectives.astype(problem.data.x.dtype),
        )

    def step(self, problem: Problem, state: SAEMState) -> tuple[SAEMState, StepInfo]:
        model, count, dtype = problem.model, state.count, state.checkpoint_objectives.dtype

        def interpolate_params(origin: PyTree, target: PyTree, fraction: Array) -> PyTree:
            step = model.geometry.to_local_coordinates(origin, target)
            return problem.from_local_coordinates(
                origin, jax.tree.map(lambda leaf: fraction * leaf, step)
            )

        key, k = jax.random.fold_in(state.key, count), (count + 1).astype(dtype)
        sample_stats = require_method(model, StochasticEStep.sample_stats, "for SAEM")
        stats, chain = sample_stats(state.params, problem.rows, key, state.chain)
        maximizer = maximize(model, state.params, stats, problem.fixed)
        params = interpolate_params(
            state.params, maximizer, jnp.minimum((self.burn_in / k) ** 0.6, 1)
        )
        average = interpolate_params(state.average, params, 4 / (k + 3))

        objective = jnp.asarray(problem.objective(state.average), dtype)
        is_checkpoint = (count >= 16) & (count & (count - 1) == 0)
        checkpoint_objectives = jnp.where(
            is_checkpoint,
            jnp.append(state.checkpoint_objectives[1:], objective),
            state.checkpoint_objectives,
        )
        gains = jnp.diff(checkpoint_objectives)
        earlier_gain, later_gain = jnp.sign(gains) * jnp.maximum(
            jnp.abs(gains) - problem.compute_ulp_tolerance(objective), 0
        )
        tail = jnp.where(
            later_gain < earlier_gain, later_gain**2 / (earlier_gain - later_gain), jnp.inf
        )
        remaining = jnp.maximum(jnp.abs(earlier_gain), jnp.abs(later_gain))
        remaining = jnp.maximum(
            remaining, jnp.where((earlier_gain > 0) & (later_gain > 0), tail, 0)
        )
        step_info = StepInfo(
            state.average,
            objective,
            model.collapsed(state.average, problem.fixed),
            jnp.nan_to_num(remaining, nan=jnp.inf),
            passes=2,
        )
        return SAEMState(
            state.key, chain, count + 1, params, average, checkpoint_objectives
        ), step_info
