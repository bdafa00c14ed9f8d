"""Gaussians N(mean, root rootᵀ) that approximate one row's posterior, from its log-density f."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.numerics.quadrature import Rule
from jaxem.utils.control import select
from jaxem.utils.struct import PyTree

LogDensity = Callable[[Array], Array]

_MAX_STEPS = 100


class Ellipse(NamedTuple):
    """A Gaussian, given by its mean and the lower Cholesky factor of its covariance."""

    mean: Array
    root: Array

    def transform_nodes(self, nodes: Any) -> Array:
        """Map the standard normal `nodes`, shape ``(m, k)``, to points of this Gaussian."""
        return self.mean[None] + matmul(jnp.asarray(nodes), self.root.T)

    @property
    def log_volume(self) -> Array:
        """Return ln |root|."""
        return jnp.log(linalg.diagonal(self.root)).sum()


def fit_laplace(f: LogDensity, start: Array) -> Ellipse:
    """Return the Laplace approximation of `f`, by Newton's method from `start`.

    No derivatives propagate through the result.
    """

    def evaluate(z: Array) -> tuple[Array, Array, Ellipse]:
        def gradient(z: Array) -> tuple[Array, tuple[Array, Array]]:
            value, slope = jax.value_and_grad(f)(z)
            return slope, (value, slope)

        hessian, (value, slope) = jax.jacfwd(gradient, has_aux=True)(z)
        root, curvatures = _compute_inverse_root(-hessian), jnp.abs(linalg.diagonal(hessian))
        # Where f is not concave, its curvature still gives each coordinate a scale.
        diagonal_root = linalg.from_diagonal(lax.rsqrt(jnp.where(curvatures > 0, curvatures, 1)))
        root = jnp.where(jnp.isfinite(root).all(), root, diagonal_root)
        whitened = matmul(slope[None], root)
        return lax.stop_gradient(
            (value, jnp.sum(whitened**2), Ellipse(matmul(whitened, root.T)[0], root))
        )

    eps = float(jnp.finfo(start.dtype).eps)
    mode, step = _ascend(evaluate, lambda z, step, step_size: z + step_size * step.mean, start, eps)
    return Ellipse(mode, step.root)


def fit_variational(f: LogDensity, start: Ellipse, rule: Rule) -> Ellipse:
    """Return the Gaussian that maximises `bound`, by natural gradient ascent from `start`.

    One step is enough if `f` is quadratic.
    """
    k, start = len(start.mean), lax.stop_gradient(start)
    identity, lower_indices = np.eye(k, dtype=start.mean.dtype), np.tril_indices(k)

    def perturb_gaussian(q: Ellipse, vector: Array) -> Ellipse:
        change = identity + jnp.zeros_like(q.root).at[lower_indices].set(vector[k:])
        return Ellipse(q.transform_nodes(vector[None, :k])[0], matmul(q.root, change))

    def differentiate_bound(q: Ellipse, vector: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(lambda vector: bound(f, perturb_gaussian(q, vector), rule))(
            vector
        )

    zero = jnp.zeros(k + len(lower_indices[0]), identity.dtype)

    def evaluate(q: Ellipse) -> tuple[Array, Array, Array]:
        value, gradient = lax.stop_gradient(differentiate_bound(q, zero))
        return value, jnp.sum(gradient**2), gradient

    def propose(q: Ellipse, gradient: Array, step_size: Array) -> Ellipse:
        root = _compute_inverse_root(identity - step_size * linalg.unpack(gradient[None, k:], k)[0])
        step = step_size * matmul(matmul(gradient[None, :k], root), root.T)
        return Ellipse(q.transform_nodes(step)[0], matmul(q.root, root))

    best = _ascend(evaluate, propose, start, 1e-9 if zero.dtype == np.float32 else 1e-20)[0]

    def compute_hessian_column(direction: Array) -> Array:
        return jax.jvp(lambda vector: differentiate_bound(best, vector)[1], (zero,), (direction,))[
            1
        ]

    hessian = lax.stop_gradient(
        lax.map(compute_hessian_column, jnp.eye(len(zero), dtype=zero.dtype))
    )
    return perturb_gaussian(best, _compute_response(differentiate_bound(best, zero)[1], -hessian))


def bound(f: LogDensity, q: Ellipse, rule: Rule) -> Array:
    """Return the ELBO, E_q[f] + H(q), with the expectation taken by `rule`."""
    entropy = q.log_volume + len(q.mean) * math.log(2 * math.pi * math.e) / 2
    return jnp.sum(rule.weights * jax.vmap(f)(q.transform_nodes(rule.nodes))) + entropy


@jax.custom_jvp
def _compute_response(gradient: Array, curvature: Array) -> Array:
    """Return zeros whose derivative is that of a maximiser, by the implicit function theorem.

    Neither argument is computed unless the derivative is.
    """
    return jnp.zeros_like(gradient)


@_compute_response.defjvp
def _compute_response_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    inverse = linalg.cholesky(primals[1][None])[1][0]
    return _compute_response(*primals), matmul(matmul(tangents[0][None], inverse.T), inverse)[0]


def _compute_inverse_root(precision: Array) -> Array:
    """Return the lower Cholesky factor of `precision`⁻¹; not finite unless positive definite."""
    return linalg.cholesky(precision[None, ::-1, ::-1])[1][0, ::-1, ::-1].T


def _ascend(
    evaluate: Callable[[Any], tuple[Array, Array, PyTree]],
    propose: Callable[[Any, PyTree, Array], Any],
    start: PyTree,
    tolerance: float,
) -> tuple[Any, PyTree]:
    """Maximise with backtracking until the gradient is small or no step improves the value.

    Args:
        evaluate: Maps a point to its value, its squared gradient norm and auxiliary data.
        propose: Maps a point, its auxiliary data and a step size in (0, 1] to the next point.
        start: The initial point.
        tolerance: The squared gradient norm at which to stop.

    Returns:
        The last accepted point and its auxiliary data.
    """

    def should_continue(state: tuple[Any, ...]) -> Array:
        _, (_, squared_norm, _), _, step_count, stall_count = state
        return (squared_norm > tolerance) & (step_count < _MAX_STEPS) & (stall_count < 4)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        point, (value, squared_norm, auxiliary), step_size, step_count, stall_count = state
        trial = select(step_count == 0, point, propose(point, auxiliary, step_size))
        evaluation = new_value, new_squared_norm, _ = evaluate(trial)
        # Once values differ only by rounding, only a decreasing gradient shows progress.
        is_tied = jnp.abs(new_value - value) <= 16 * float(jnp.finfo(value.dtype).eps) * jnp.abs(
            value
        )
        is_better = jnp.where(
            is_tied, new_squared_norm < squared_norm, new_value > value
        ) & jnp.isfinite(new_squared_norm)
        is_better = (is_better & jnp.isfinite(new_value)) | (step_count == 0)
        step_size = jnp.where(is_better, jnp.minimum(2 * step_size, 1), step_size / 4)
        stall_count = jnp.where(
            is_tied & ~is_better, stall_count + 1, jnp.where(is_better, 0, stall_count)
        )
        return (
            *select(is_better, (trial, evaluation), state[:2]),
            step_size,
            step_count + 1,
            stall_count,
        )

    evaluate = jax.jit(evaluate)
    value, squared_norm, auxiliary = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, start))
    initial_state = (
        start,
        (value, squared_norm + jnp.inf, auxiliary),
        value + 1,
        jnp.int32(0),
        jnp.int32(0),
    )
    point, evaluation, *_ = lax.stop_gradient(lax.while_loop(should_continue, step, initial_state))
    return point, evaluation[2]
