"""Differentiable matrix-free linear solvers, which return NaN if they do not converge."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import gmres

Product = Callable[[Array], Array]


def solve_symmetric(product: Product, target: Array) -> Array:
    """Solve A x = `target` by conjugate gradients, where `product(x)` is A x and A is symmetric.

    Entries of x that correspond to zero rows of A are 0.
    """
    return lax.custom_linear_solve(product, target, _conjugate_gradients, symmetric=True)


def solve(product: Product, target: Array) -> Array:
    """Solve A x = `target` by GMRES, where `product(x)` is A x."""
    return lax.custom_linear_solve(product, target, _gmres, _gmres)


def _get_tolerance(target: Array) -> float:
    return 1e-5 if target.dtype == np.float32 else 1e-8


def _conjugate_gradients(product: Product, target: Array) -> Array:
    """Solve A x = `target` in one loop that traces `product` once, as it is slow to compile.

    The first iterations multiply A by probe vectors of random signs. The root mean square of the
    products estimates the norm of each row of A, which is used as a diagonal preconditioner.
    """
    size, n_probes = len(target), 2
    # Magnitudes that differ slightly from 1 prevent exact cancellation in a row of equal entries.
    rng, shape = np.random.default_rng(0), (n_probes, size)
    probes = jnp.asarray(rng.choice([-1, 1], shape) * rng.uniform(0.9, 1.1, shape), target.dtype)
    scale = jnp.abs(target).max()
    target = target / jnp.where(scale > 0, scale, 1)

    def invert_scales(squares: Array) -> Array:
        # The floor keeps a row whose probe products nearly cancelled from dominating.
        geometric_mean = jnp.exp(jnp.mean(jnp.log(squares), where=squares > 0))
        return jnp.where(squares > 0, lax.rsqrt(jnp.maximum(squares, 1e-4 * geometric_mean)), 0)

    def compute_scaled_norm(residual: Array, squares: Array) -> Array:
        return jnp.sum(residual**2 * invert_scales(squares))

    def should_continue(state: tuple[Array, ...]) -> Array:
        count, squares, _, residual, _ = state
        above_tolerance = compute_scaled_norm(residual, squares) > _get_tolerance(
            target
        ) ** 2 * compute_scaled_norm(target, squares)
        return (scale != 0) & ((count < n_probes) | (above_tolerance & (count < 5 * size + 50)))

    def step(state: tuple[Array, ...]) -> Any:
        count, squares, x, residual, direction = state
        probing = count < n_probes
        image = product(jnp.where(probing, probes[count % n_probes], direction))
        previous_norm = compute_scaled_norm(residual, squares)
        step_size = jnp.where(probing, 0, previous_norm / jnp.sum(direction * image))
        squares = jnp.where(probing, squares + image**2, squares)
        x, residual = x + step_size * direction, residual - step_size * image
        beta = jnp.where(probing, 0, compute_scaled_norm(residual, squares) / previous_norm)
        return count + 1, squares, x, residual, invert_scales(squares) * residual + beta * direction

    zeros = jnp.zeros_like(target)
    _, squares, x, residual, _ = lax.while_loop(
        should_continue, step, (jnp.int32(0), zeros, zeros, target, zeros)
    )
    solved = compute_scaled_norm(residual, squares) <= (
        100 * _get_tolerance(target)
    ) ** 2 * compute_scaled_norm(target, squares)
    return jnp.where(solved, scale * x, jnp.nan)


def _gmres(product: Product, target: Array) -> Array:
    scale = jnp.abs(target).max()
    target = target / jnp.where(scale > 0, scale, 1)
    solver = partial(gmres, restart=min(len(target), 50), maxiter=20, solve_method="incremental")
    x = solver(jax.jit(product), target, tol=_get_tolerance(target))[0]
    error = jnp.linalg.norm(product(x) - target)
    return jnp.where(
        error <= 100 * _get_tolerance(target) * jnp.linalg.norm(target), scale * x, jnp.nan
    )
