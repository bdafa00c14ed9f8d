"""An exact M-step for a Q that is cheap to differentiate, as one from summed statistics is."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.core.coordinates import Coordinates
from jaxem.core.geometry.base import Geometry
from jaxem.core.parameter_space import ParameterSpace
from jaxem.core.params import Fixed, restore_fixed
from jaxem.numerics.krylov import solve_symmetric
from jaxem.numerics.newton import solve_information
from jaxem.utils.control import batch_any, select
from jaxem.utils.struct import PyTree

_MAX_STEPS, _MIN_STEP_LENGTH = 100, 1e-6


class GeometrySpace(ParameterSpace):
    """The space of a part of some model's parameters, which has the given geometry."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry

    @property
    def geometry(self) -> Geometry:
        return self._geometry


class _Iterate(NamedTuple):
    params: PyTree
    value: Array
    is_done: Array


def maximize_summed_q(
    compute_q: Callable[[PyTree], Array],
    space: ParameterSpace,
    starts: tuple[PyTree, PyTree],
    fixed: Fixed,
    total_weight: Array,
) -> PyTree:
    """Return the parameters that maximise `compute_q`, by Newton's method with a line search.

    Args:
        compute_q: The objective. It may be NaN outside its domain.
        space: The model or `GeometrySpace` that gives the coordinates.
        starts: The parameters of the E-step and a guess at the maximum. The better is the start.
        fixed: The leaves and entries that keep their values in `starts`.
        total_weight: The number of terms that `compute_q` adds up, which scales the tolerance.
    """
    compute_q = jax.jit(compute_q)
    old_value, guess_value = map(compute_q, starts)
    min_gain = float(jnp.finfo(old_value).eps) * lax.stop_gradient(total_weight)

    def take_step(old: _Iterate) -> _Iterate:
        coordinates = Coordinates(space, old.params, fixed)
        gradient, multiply = coordinates.curvature(compute_q)
        is_free = coordinates.present & (~coordinates.bounded | (gradient > 0))
        is_dimensionless = ravel_pytree(space.unit_free(old.params))[0]
        direction = solve_information(multiply, gradient, is_free, is_dimensionless)
        gain = jnp.sum(gradient * direction)

        def try_length(carry: tuple[Array, _Iterate]) -> tuple[Array, _Iterate]:
            length, best = carry
            value = compute_q(params := coordinates.params(length * direction))
            # The rounding error of the objective may exceed a small gain.
            is_better = jnp.isfinite(value) & ((value >= old.value) | (gain < 1e3 * min_gain))
            return length / 4, select(
                best.is_done | ~is_better, best, _Iterate(params, value, is_better)
            )

        new = lax.while_loop(
            lambda carry: batch_any(~carry[1].is_done & (carry[0] > _MIN_STEP_LENGTH)),
            try_length,
            (jnp.ones_like(gain), old),
        )[1]
        return new._replace(is_done=old.is_done | ~new.is_done | (gain <= min_gain))

    is_guess_better = ~(old_value > guess_value) & jnp.isfinite(guess_value)
    start = select(is_guess_better, starts[1], starts[0])
    first = _Iterate(start, jnp.where(is_guess_better, guess_value, old_value), jnp.array(False))
    last = lax.while_loop(
        lambda carry: batch_any(~carry[1].is_done) & (carry[0] < _MAX_STEPS),
        lambda carry: (carry[0] + 1, take_step(carry[1])),
        (jnp.int32(0), lax.stop_gradient(first)),
    )[1]
    best = restore_fixed(lax.stop_gradient(last.params), starts[1], fixed)
    return _attach_derivative(compute_q, Coordinates(space, best, fixed))


def _attach_derivative(compute_q: Callable[[PyTree], Array], coordinates: Coordinates) -> PyTree:
    """Return the origin of `coordinates`, a maximum of `compute_q`, with implicit derivatives."""
    is_interior = coordinates.interior

    def to_params(vector: Array) -> PyTree:
        return coordinates.params(jnp.where(is_interior, vector, 0))

    return to_params(
        lax.custom_root(
            jax.grad(lambda vector: compute_q(to_params(vector))),
            coordinates.zero,
            lambda _, zero: zero,
            lambda multiply, rhs: solve_symmetric(lambda vector: -multiply(vector), -rhs),
        )
    )
