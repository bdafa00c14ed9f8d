"""Deterministic annealing EM (Ueda and Nakano 1998)."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxem.core.problem import Problem
from jaxem.core.user_functions import wrap_callable_fields
from jaxem.methods.base import Method, StepInfo
from jaxem.utils.struct import PyTree

# A step index at which every schedule has reached its final value.
_LAST_STEP = 2**30


class AnnealedEM(Method):
    """Take each M-step under the tempered posterior, q(z) ∝ p(x, z|θ)^β.

    A small β smooths away local maxima, and β = 1 is EM. A very small one can make components
    equal, and EM never separates them. A run converges only once β has its final value.

    Args:
        schedule: ``schedule(step)`` is the inverse temperature β > 0, for the traced step index
            from 0. An optax schedule will do.
    """

    schedule: Callable[[Array], Array]

    monotone = False
    can_pad = True

    def __post_init__(self) -> None:
        wrap_callable_fields(self, "schedule")

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, Array]:
        return params, jnp.int32(0)

    def step(
        self, problem: Problem, state: tuple[PyTree, Array]
    ) -> tuple[tuple[PyTree, Array], StepInfo]:
        params, index = state
        # The step that led to `params` must have had the final temperature too.
        indices = index, jnp.maximum(index - 1, 0), jnp.int32(_LAST_STEP)
        beta, last_beta, final_beta = (
            jnp.asarray(self.schedule(i), problem.data.x.dtype) for i in indices
        )
        temper = partial(problem.model.tempered_posterior, inverse_temperature=beta)
        is_final = jnp.abs(last_beta - final_beta) <= 1e-6
        step_info = StepInfo(params, problem.objective(params), passes=3, may_converge=is_final)
        return (problem.m_step_under(params, temper), index + 1), step_info
