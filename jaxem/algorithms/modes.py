"""A search for modes of one row's posterior that its integrator has missed."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxem.algorithms.gaussian_fit import Ellipse, LogDensity, fit_laplace
from jaxem.numerics.linalg import matmul
from jaxem.utils.control import batch_any

# The distances from the first mode, in its standard deviations, at which Newton's method restarts.
_START_DISTANCES = np.array([6, 20, 70])
# The distances at which the log-density is tested for concavity: the starts, and points between.
_PROBE_DISTANCES = np.array([3, 6, 12, 20, 40, 70])
# The nats by which the log-density must fall between two modes for them to be distinct.
_MIN_DIP = 0.1
# The number of axes to search along. It bounds the cost in many dimensions.
_MAX_AXIS_COUNT = 5


def estimate_missed_mass(f: LogDensity, zero: Array, integral: Array) -> Array:
    """Return the nats by which two modes' Laplace mass exceeds `integral`; 0 for one mode.

    The search costs as much as ten E-steps, so it is skipped where `f` is found to be concave.

    Args:
        f: The log-joint of one row, as a function of z.
        zero: The origin of z.
        integral: The integrator's value for ln ∫ exp f.
    """
    first = fit_laplace(f, zero)
    probes = jnp.vstack([_build_points(first, _PROBE_DISTANCES), first.mean[None], zero[None]])
    return lax.cond(
        batch_any(~_is_concave_at(f, probes)),
        lambda: _search_for_mass(f, first, integral),
        lambda: jnp.zeros_like(integral),
    )


def _build_points(mode: Ellipse, distances: NDArray[np.int_]) -> Array:
    """Return the points at `distances` from `mode` along each axis, and the mode's reflection."""
    axes = np.eye(len(mode.mean))[:_MAX_AXIS_COUNT]
    offsets = np.kron(np.r_[distances, -distances][:, None], axes).astype(mode.mean.dtype)
    # The reflection finds the second mode of a latent variable whose sign is not identified.
    return jnp.vstack([mode.transform_nodes(offsets), -mode.mean[None]])


def _is_concave_at(f: LogDensity, points: Array) -> Array:
    """Return whether the tangent plane of `f` at each of `points` is above `f` at the others."""
    values, slopes = jax.vmap(jax.value_and_grad(f))(points)
    rises = jnp.sum(slopes[:, None] * (points[None] - points[:, None]), axis=2)
    return jnp.all(values[:, None] + rises >= values[None] - _MIN_DIP)


def _search_for_mass(f: LogDensity, first: Ellipse, integral: Array) -> Array:
    """Implement `estimate_missed_mass` by Newton's method from points far from the `first` mode."""

    def compute_log_mass(q: Ellipse) -> Array:
        return f(q.mean) + q.log_volume + len(q.mean) * math.log(2 * math.pi) / 2

    def search_from(start: Array) -> Array:
        other = fit_laplace(f, start)
        slope = matmul(jax.grad(f)(other.mean)[None], other.root)
        # Between two distinct modes the density falls below both.
        midpoint_value = f((first.mean + other.mean) / 2)
        is_distinct = midpoint_value < jnp.minimum(f(first.mean), f(other.mean)) - _MIN_DIP
        log_mass = compute_log_mass(other)
        is_mode = (jnp.sum(slope**2) < 0.01) & jnp.isfinite(log_mass)
        return jnp.where(is_distinct & is_mode, log_mass, -jnp.inf)

    first_mass, starts = compute_log_mass(first), _build_points(first, _START_DISTANCES)
    total_mass = jnp.logaddexp(first_mass, jax.vmap(search_from)(starts).max())
    return jnp.maximum(total_mass - jnp.maximum(integral, first_mass), 0)
