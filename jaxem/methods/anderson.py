"""Damped Anderson acceleration with restarts (Anderson 1965; Henderson and Varadhan 2019)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.coordinates import LocalCoordinates
from jaxem.core.problem import Problem
from jaxem.data.arrays import check_count
from jaxem.methods.accelerated import Accelerated, Proposal
from jaxem.methods.em import EMStep
from jaxem.numerics import linalg
from jaxem.utils.control import replace_if, select, stack_trees
from jaxem.utils.struct import Struct, static

# With more parameters than this, each secant costs as much as an E-step on 100 rows.
_MAX_CHEAP_PARAM_COUNT = 2**15


class Secants(Struct):
    """Differences of the EM map between the last few points, newest first.

    Attributes:
        steps: The differences of consecutive `EMStep.vector` values, one in each row.
        images: The differences of consecutive outputs of the map, in the model's coordinates.
        last_step: The last accepted step, in the model's coordinates.
        ridge: The ridge penalty, relative to the squared norm of each row of `steps`.
    """

    steps: Array
    images: Array
    last_step: Array
    ridge: Array


class Anderson(Accelerated):
    """Combine the last few EM steps so that, if the EM map were linear, the next would be zero.

    The coefficients solve a ridge regression in the metric of the complete information. The
    penalty shrinks while trials are accepted and grows when one is rejected, which damps the method
    towards unaccelerated EM. A rejection also truncates the memory to its two newest entries.

    Args:
        memory: The number of steps to combine. It is reduced for a model with very many parameters
            and few rows.
    """

    memory: int = static(default=8)

    def __post_init__(self) -> None:
        check_count(self.memory, "memory", minimum=1)

    def init_memory(self, problem: Problem, start: EMStep) -> Secants:
        zero = LocalCoordinates(problem, start.params).zero
        secant_count = min(self.memory, len(zero))
        if len(zero) > _MAX_CHEAP_PARAM_COUNT:
            secant_count = min(secant_count, max(problem.n_rows // 100, 2))
        return Secants(
            jnp.zeros((secant_count, len(start.vector)), zero.dtype),
            jnp.zeros((secant_count, len(zero)), zero.dtype),
            zero,
            jnp.full((), 0.1, zero.dtype),
        )

    def propose(
        self, problem: Problem, made: Proposal, last: EMStep, step: EMStep, accepted: Array
    ) -> Proposal:
        if len(made.memory.last_step) <= _MAX_CHEAP_PARAM_COUNT:
            return self._extrapolate(problem, made, last, step, accepted)
        # While EM steps shrink tenfold, even storing the secants would cost more than it saves.
        false, is_slow = jnp.array(False), made.trial | ~(step.size < 0.01 * last.size)
        is_slow &= jnp.isfinite(last.objective)

        def extrapolate(em_proposal: Proposal) -> Proposal:
            evaluated = made.replace(memory=em_proposal.memory)
            return select(
                is_slow, self._extrapolate(problem, evaluated, last, step, accepted), em_proposal
            )

        em_proposal = Proposal(
            step.params, false, false, jnp.full_like(made.gap, jnp.inf), made.memory
        )
        return replace_if(is_slow, em_proposal, extrapolate)

    def _extrapolate(
        self, problem: Problem, evaluated: Proposal, last: EMStep, step: EMStep, accepted: Array
    ) -> Proposal:
        secants, local_coordinates = evaluated.memory, LocalCoordinates(problem, step.params)
        # Local coordinates about nearby points agree to first order, so old secants stay valid.
        image, em_step = -jax.vmap(local_coordinates.coordinates)(
            stack_trees([last.params, evaluated.params])
        )
        has_secant = accepted & jnp.isfinite(last.objective)

        def push_row(row: Array, rows: Array) -> Array:
            restarted = jnp.where(np.arange(len(rows))[:, None] < 2, rows, 0)
            return jnp.where(has_secant, jnp.vstack([row[None], rows[:-1]]), restarted)

        steps = push_row(step.vector - last.vector, secants.steps)
        images = push_row(image, secants.images)
        ridge = secants.ridge * jnp.where(accepted, jnp.where(evaluated.trial, 0.3, 1), 10)
        ridge = jnp.clip(ridge, 10 * float(jnp.finfo(ridge.dtype).eps), 1)
        extrapolation = -linalg.dot(
            _solve_ridge_regression(step.vector, steps, ridge)[:, None], images, axis=0
        )
        # Where steps grow, the extrapolation points back to a saddle point, so reverse it.
        extrapolation = jnp.where(
            jnp.sum((extrapolation + em_step) * em_step) < 0, -extrapolation, extrapolation
        )

        change = em_step - secants.last_step
        gap = jnp.sqrt(jnp.sum(change**2) / jnp.sum((image - change) ** 2))
        return Proposal(
            params=local_coordinates.params(extrapolation),
            # EM steps that shrink threefold need no extrapolation.
            trial=has_secant & (evaluated.trial | (step.size > 0.1 * last.size)),
            probe=jnp.array(False),
            gap=jnp.where(has_secant, gap, jnp.inf),
            memory=Secants(steps, images, jnp.where(accepted, em_step, secants.last_step), ridge),
        )


def _solve_ridge_regression(target: Array, rows: Array, ridge: Array) -> Array:
    """Return the ridge regression coefficients of `target` on `rows`; 0 for a row of zeros."""
    products = linalg.matmul(rows, jnp.vstack([rows, target[None]]).T)
    gram, squared_norms = products[:, :-1], linalg.diagonal(products[:, :-1])
    damped = gram + linalg.from_diagonal(jnp.where(squared_norms > 0, ridge * squared_norms, 1))
    inverse = linalg.cholesky(damped[None])[1][0]
    return jnp.sum(inverse * jnp.sum(inverse * products[None, :, -1], axis=1)[:, None], axis=0)
