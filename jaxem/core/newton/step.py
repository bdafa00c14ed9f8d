"""One damped Newton step on a block's Q. The caller evaluates it, and may reject it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.newton.curvature import Estimate, SampledCurvature
from jaxem.core.newton.objective import BlockQ, FreeCoordinates
from jaxem.numerics.newton import MAX_DENSE_SIZE, limit_dimensionless, solve_dense, solve_truncated
from jaxem.utils.control import apply_if, select
from jaxem.utils.struct import PyTree, Struct

# The curvature is estimated again after a dimensionless coordinate has moved this far, or after
# the parameters have moved by this squared distance in the information of one row.
_MAX_DIMENSIONLESS_DRIFT, _MAX_SQUARED_DRIFT = 0.25, 0.05

_MAX_SAMPLE_FACTOR = 8

# A coordinate with less information than this for each row stops before its parameter underflows.
_MIN_INFORMATION = 1e-14

# A gain for each row that is too large to come from a kink in a log-density.
_MAX_KINK_GAIN = 4e-4

# Above this damping, a shorter step would not help: the point is on a kink or at a singularity.
_MAX_KINK_DAMPING = 1e4


class NewtonState(Struct):
    """What a sequence of Newton steps on one block carries from each step to the next.

    Attributes:
        anchor: The parameters at which the curvature was estimated.
        estimate: The curvature.
        sample_factor: The factor by which to increase the minimum sample size.
        is_stale: Whether the next step must estimate the curvature again.
        is_short: Whether the last step was so short that only the sample can explain a rejection.
        is_on_kink: Whether the last step was zero, because steps of every length had failed.
        damping: The Levenberg-Marquardt factor, relative to the diagonal of the curvature.
        kink_damping: An addition to `damping` for each coordinate in which Q is piecewise linear.
        gradient: The gradient from which the last step was taken.
    """

    anchor: PyTree
    estimate: Estimate
    sample_factor: Array
    is_stale: Array
    is_short: Array
    is_on_kink: Array
    damping: Array
    kink_damping: Array
    gradient: Array

    @classmethod
    def create(cls, coordinates: FreeCoordinates) -> NewtonState:
        """Return the state before the first step from the origin of `coordinates`."""
        zero = coordinates.zero
        size, dtype = len(zero), zero.dtype
        curvature = jnp.zeros((size, size) if size <= MAX_DENSE_SIZE else size, dtype)
        false = jnp.array(False)
        estimate = Estimate(curvature, jnp.int32(0), false, jnp.zeros(size, bool))
        return cls(
            anchor=coordinates.origin,
            estimate=estimate,
            sample_factor=jnp.int32(1),
            is_stale=jnp.array(True),
            is_short=false,
            is_on_kink=false,
            damping=jnp.zeros((), dtype),
            kink_damping=zero,
            gradient=zero,
        )

    def adapt_damping(self, is_rejected: Array) -> NewtonState:
        """Return the state after a step that was accepted or `is_rejected`."""
        decreased = jnp.where(self.is_on_kink, self.damping, self.damping / 4)
        damping = jnp.where(is_rejected, 10 * self.damping + 0.01, decreased)
        return self.replace(damping=damping).enlarge_sample(is_rejected & self.is_short)

    def adapt_kink_damping(self, gradient: Array) -> NewtonState:
        """Return the state for a step along `gradient`.

        A change of sign in the gradient, or a rejected step, suggests that a piecewise linear
        coordinate has crossed its maximum. Damping it alone locates the kink, as bisection would,
        while the other coordinates take full steps.
        """
        is_retry = (gradient == self.gradient).all() & ~self.is_on_kink
        is_reversed = jnp.sign(gradient) * jnp.sign(self.gradient) < 0
        may_have_crossed = self.estimate.is_flat & (is_reversed | is_retry)
        increased = jnp.minimum(4 * self.kink_damping + 1, 1 / jnp.finfo(gradient).eps)
        damping = jnp.where(may_have_crossed, increased, self.kink_damping / 2)
        return self.replace(kink_damping=damping, gradient=gradient)

    def enlarge_sample(self, condition: Array) -> NewtonState:
        """Return a state whose next step samples twice the rows if `condition`, within limits."""
        condition &= self.sample_factor < _MAX_SAMPLE_FACTOR
        factor = jnp.where(condition, 2 * self.sample_factor, self.sample_factor)
        return self.replace(sample_factor=factor, is_stale=self.is_stale | condition)


class NewtonStep(NamedTuple):
    """A proposed step.

    Attributes:
        params: The parameters after the step; NaN if the objective appears to have no maximum.
        vector: The step in local coordinates.
        scaled: The step, scaled so that its squared length is about twice the predicted gain.
        is_overdamped: Whether damping hides a large gain, so that a short step is no convergence.
    """

    params: PyTree
    vector: Array
    scaled: Array
    is_overdamped: Array


def propose_step(
    q: BlockQ,
    coordinates: FreeCoordinates,
    gradient: Array,
    state: NewtonState,
    may_refresh: Array | bool = True,
) -> tuple[NewtonState, NewtonStep]:
    """Return the new state, and the step from the origin of `coordinates`.

    Args:
        q: The block's objective.
        coordinates: The coordinates about the current parameters.
        gradient: The gradient of Q plus the log prior, in those coordinates.
        state: The state from the previous step.
        may_refresh: False to reuse the curvature, for a step that is likely to be discarded.
    """
    sampled, weight = SampledCurvature(q, coordinates), q.total_weight

    def refresh_curvature(state: NewtonState) -> NewtonState:
        estimate = sampled.estimate(gradient, state.sample_factor)
        return state.replace(
            anchor=coordinates.origin, estimate=estimate, is_stale=jnp.array(False)
        )

    needs_refresh = state.is_stale | (may_refresh & _has_drifted(coordinates, state, weight))
    state = apply_if(needs_refresh, refresh_curvature, state).adapt_kink_damping(gradient)
    curvature, batch_count = state.estimate.curvature, state.estimate.batch_count
    diagonal = jnp.diag(curvature) if sampled.is_dense else curvature
    is_at_bound = coordinates.is_dimensionless & (gradient < 0)
    is_at_bound &= jnp.maximum(diagonal, -gradient) < _MIN_INFORMATION * weight
    gradient = jnp.where(is_at_bound, 0, gradient)
    damping = state.damping + state.kink_damping
    added = damping * diagonal + limit_dimensionless(gradient, coordinates.is_dimensionless)

    if sampled.is_dense:
        vector, root = solve_dense(curvature + jnp.diag(added), gradient)
    else:
        vector = solve_truncated(
            lambda v: sampled.multiply(v, batch_count) + added * v, gradient, diagonal + added
        )
    gain = jnp.sum(gradient * vector)
    is_overdamped = jnp.sum(damping * gradient * vector) > _MAX_KINK_GAIN * weight
    # At a maximum on a kink, steps of every length fail.
    is_on_kink = (state.damping > _MAX_KINK_DAMPING) & ~is_overdamped
    params = select(is_on_kink, coordinates.origin, coordinates.to_params(vector))
    # A bound or rounding may shorten the step.
    vector = coordinates.to_vector(params)
    if sampled.is_dense:
        scaled = jnp.sum(root * vector[:, None], axis=0)
    else:
        scaled = jnp.sqrt(diagonal) * vector
        squared_length = jnp.sum(scaled**2)
        scaled *= jnp.sqrt(jnp.where(squared_length > 0, gain / squared_length, 0))

    # No progress despite a large gradient, as at a singularity, must not count as convergence.
    is_stalled = (
        is_overdamped & (state.damping > _MAX_KINK_DAMPING) & (gain < jnp.finfo(gain).eps * weight)
    )
    params = jax.tree.map(lambda leaf: jnp.where(is_stalled, jnp.nan, leaf), params)
    state = state.replace(is_short=gain < _MAX_SQUARED_DRIFT * weight, is_on_kink=is_on_kink)
    return state, NewtonStep(params, vector, scaled, is_overdamped)


def _has_drifted(coordinates: FreeCoordinates, state: NewtonState, weight: Array) -> Array:
    """Return whether the parameters have moved too far from those of the stored curvature."""
    drift = coordinates.to_vector(state.anchor)
    curvature = state.estimate.curvature
    image = jnp.sum(curvature * drift[None], axis=1) if curvature.ndim == 2 else curvature * drift
    is_near = jnp.sum(drift * image) <= _MAX_SQUARED_DRIFT * weight
    dimensionless_drift = jnp.where(coordinates.is_dimensionless, jnp.abs(drift), 0)
    return ~(is_near & (dimensionless_drift.max() <= _MAX_DIMENSIONLESS_DRIFT))
