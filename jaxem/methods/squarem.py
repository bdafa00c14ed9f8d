"""SQUAREM, scheme S3 with a monotonicity safeguard (Varadhan and Roland 2008)."""

import jax.numpy as jnp
from jax import Array

from jaxem.core.coordinates import LocalCoordinates
from jaxem.core.problem import Problem
from jaxem.methods.accelerated import Accelerated, Proposal
from jaxem.methods.em import EMStep
from jaxem.utils.control import select
from jaxem.utils.struct import PyTree, Struct


class SquaremMemory(Struct):
    """The memory of `Squarem`.

    Attributes:
        previous: The last accepted point.
        limit: The upper bound on α.
        limited: Whether the α of the last extrapolation reached its bound.
    """

    previous: PyTree
    limit: Array
    limited: Array


class Squarem(Accelerated):
    """Extrapolate two EM steps r and r + v from θ to θ + 2αr + α²v, with α = |r| / |v|.

    One more EM step follows the extrapolation before the objective is tested, so a cycle takes
    three E-steps. The bound on α grows fourfold when it is active, and shrinks when an
    extrapolation is rejected.
    """

    def init_memory(self, problem: Problem, start: EMStep) -> SquaremMemory:
        return SquaremMemory(start.params, jnp.full_like(start.objective, 4), jnp.array(False))

    def propose(
        self, problem: Problem, made: Proposal, last: EMStep, step: EMStep, accepted: Array
    ) -> Proposal:
        cycle = made.memory
        is_tested = made.trial & ~made.probe
        has_two_steps = ~made.trial & jnp.isfinite(last.objective)
        max_alpha = cycle.limit * jnp.where(is_tested & cycle.limited & accepted, 4, 1)
        max_alpha = jnp.where(is_tested & ~accepted, jnp.maximum(max_alpha / 4, 2), max_alpha)

        gap = jnp.sqrt(jnp.sum((step.vector - last.vector) ** 2) / last.size)
        alpha = jnp.clip(1 / gap, 1, max_alpha)
        # Relative to the middle point, the first is at −r and the third at r + v.
        local_coordinates = LocalCoordinates(problem, made.params)
        first = local_coordinates.coordinates(cycle.previous)
        third = local_coordinates.coordinates(step.params)
        extrapolated = local_coordinates.params((1 - alpha) ** 2 * first + alpha**2 * third)
        extrapolates = has_two_steps & (alpha > 1.01)
        return Proposal(
            params=select(extrapolates, extrapolated, step.params),
            trial=extrapolates | made.probe,
            probe=extrapolates,
            gap=jnp.where(has_two_steps, gap, jnp.inf),
            memory=SquaremMemory(
                select(accepted, made.params, cycle.previous),
                max_alpha,
                jnp.where(extrapolates, alpha == max_alpha, cycle.limited),
            ),
        )
