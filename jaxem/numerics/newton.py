"""Damped Newton directions, from a dense matrix or from products with it.

The matrix is an information matrix: the negative Hessian of a function to maximise.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.numerics import linalg
from jaxem.utils.control import apply_if, batch_any, batched_map

# Above this many coordinates, conjugate gradients replace the dense matrix.
MAX_DENSE_SIZE = 256

_MAX_CONJUGATE_GRADIENT_STEPS = 25


def replace_unusable_scales(diagonal: Array) -> Array:
    """Return the magnitudes of `diagonal`, with 1 in place of zero and non-finite entries."""
    return jnp.where((diagonal != 0) & jnp.isfinite(diagonal), jnp.abs(diagonal), 1)


def make_positive_definite(matrix: Array) -> Array:
    """Return the symmetric `matrix` with each eigenvalue replaced by its magnitude.

    A Newton step with the result ascends, and leaves a saddle point (Dauphin et al. 2014). The
    eigenvalues are those of the matrix scaled to a unit diagonal, so the units do not matter.
    """
    scaled, scales = _scale_to_unit_diagonal(matrix)

    def reflect_eigenvalues(scaled: Array) -> Array:
        values, vectors = linalg.eigh(scaled)
        floor = _get_min_eigenvalue(matrix) * jnp.abs(values).max(initial=1)
        return linalg.matmul(vectors * jnp.maximum(jnp.abs(values), floor)[None], vectors.T)

    scaled = apply_if(~_is_well_conditioned(scaled), reflect_eigenvalues, scaled)
    return scales[:, None] * scaled * scales[None]


def has_unresolved_direction(matrix: Array, scores: Array) -> Array:
    """Return whether the objective varies along a direction that rounding hides from `matrix`.

    Newton steps along it are far too short. The scores resolve eigenvalues down to eps², not eps,
    so they tell such a direction from one in which nothing varies.

    Args:
        matrix: An information matrix.
        scores: Gradients, one in each column, whose outer products add up to about `matrix`.
    """
    scaled, scales = _scale_to_unit_diagonal(matrix)
    floor, eps = _get_min_eigenvalue(matrix), float(jnp.finfo(matrix).eps)

    def examine_eigenvectors(_: Array) -> Array:
        values, vectors = linalg.eigh(scaled)
        unit_scores = scores / scales[:, None]
        is_weak = jnp.abs(values) < floor
        # The error of a weak eigenvector mixes in the scores along the others.
        residuals = _regress_on_rows(linalg.matmul(vectors.T, unit_scores), ~is_weak)
        # The scores may differ in size from `scales`, so compare them with each other.
        reference = jnp.sum(vectors**2 * jnp.sum(unit_scores**2, axis=1)[:, None], axis=0)
        ratios = jnp.sum(residuals**2, axis=1) / reference
        return jnp.any(is_weak & (ratios > max((12 * eps) ** 2, 1e-20)) & (ratios < floor / 16))

    return apply_if(~_is_well_conditioned(scaled), examine_eigenvectors, jnp.array(False))


def diagonalize_pair(matrix: Array, metric: Array) -> tuple[Array, Array]:
    """Return the values r and columns V with Vᵀ `matrix` V = diag(r) and Vᵀ |`metric`| V = I.

    Directions in which `metric` vanishes are left out, and give columns of zeros.
    """
    scaled, scales = _scale_to_unit_diagonal(metric)
    values, vectors = linalg.eigh(scaled)
    is_resolved = jnp.abs(values) > _get_min_eigenvalue(metric) * jnp.abs(values).max(initial=1)
    inverse_roots = jnp.where(is_resolved, lax.rsqrt(jnp.abs(values)), 0)
    basis = vectors * inverse_roots[None] / scales[:, None]
    reduced = linalg.sandwich(basis.T, matrix)
    # A distinct value keeps the omitted directions from mixing with flat ones.
    ratios, rotation = linalg.eigh(reduced + jnp.diag(jnp.where(is_resolved, 0, 2)))
    return ratios, linalg.matmul(basis, rotation)


def _regress_on_rows(rows: Array, is_predictor: Array) -> Array:
    """Return the residuals of a slightly ridged regression of `rows` on those that are marked."""
    norms = jnp.sqrt(replace_unusable_scales(jnp.sum(rows**2, axis=1)))
    predictors = jnp.where(is_predictor[:, None], rows / norms[:, None], 0)
    gram = linalg.matmul(predictors, predictors.T) + 1e-3 * jnp.eye(len(rows), dtype=rows.dtype)
    basis = linalg.matmul(linalg.cholesky(gram[None])[1][0], predictors)
    return rows - linalg.matmul(linalg.matmul(rows, basis.T), basis)


def _scale_to_unit_diagonal(matrix: Array) -> tuple[Array, Array]:
    scales = jnp.sqrt(replace_unusable_scales(jnp.diag(matrix)))
    scaled = linalg.symmetrize(matrix / scales[:, None] / scales[None])
    return jnp.where(jnp.isfinite(scaled), scaled, jnp.eye(len(matrix), dtype=matrix.dtype)), scales


def _get_min_eigenvalue(matrix: Array) -> float:
    return max(32 * float(jnp.finfo(matrix).eps), 1e-12)


def _is_well_conditioned(scaled: Array) -> Array:
    # The squared norm of L⁻¹ bounds the reciprocal of the smallest eigenvalue.
    return jnp.sum(linalg.cholesky(scaled[None])[1] ** 2) * _get_min_eigenvalue(scaled) < 1


def limit_dimensionless(gradient: Array, is_dimensionless: Any) -> Array:
    """Return a diagonal to add to the matrix, so that no dimensionless coordinate moves beyond 3.

    A logarithm with almost no curvature would overshoot. With this term, the step for the
    logarithm of a probability is close to the exact one, and it vanishes at a maximum.
    """
    return jnp.where(is_dimensionless, jnp.abs(gradient) / 3, 0)


def solve_dense(matrix: Array, gradient: Array) -> tuple[Array, Array]:
    """Return the Newton step for the positive definite `matrix`, and its Cholesky factor."""
    root, inverse = (factor[0] for factor in linalg.cholesky(matrix[None]))
    whitened = jnp.sum(inverse * gradient[None], axis=1)
    return jnp.sum(inverse * whitened[:, None], axis=0), root


def solve_truncated(multiply: Callable[[Array], Array], gradient: Array, diagonal: Array) -> Array:
    """Return an approximate Newton step that ascends, by a few steps of conjugate gradients.

    Args:
        multiply: Returns the product of the matrix with a vector. The matrix may be indefinite.
        gradient: The gradient.
        diagonal: A positive approximation to the matrix's diagonal, as a preconditioner.
    """

    def compute_squared_norm(residual: Array) -> Array:
        return jnp.sum(residual**2 / diagonal)

    def advance(state: Any) -> Any:
        count, is_active, step, residual, direction = state
        image, squared_norm = multiply(direction), compute_squared_norm(residual)
        curvature = jnp.sum(direction * image)
        # Where the function is not concave, the preconditioner limits the last step.
        length = squared_norm / jnp.where(
            curvature > 0, curvature, jnp.sum(diagonal * direction**2) - curvature
        )
        step += jnp.where(is_active, length * direction, 0)
        residual -= length * image
        new_squared_norm = compute_squared_norm(residual)
        is_active &= (curvature > 0) & (new_squared_norm > 1e-3 * compute_squared_norm(gradient))
        direction = residual / diagonal + new_squared_norm / squared_norm * direction
        return count + 1, is_active, step, residual, direction

    def should_continue(state: tuple[Array, ...]) -> Array:
        return batch_any(state[1]) & (state[0] < _MAX_CONJUGATE_GRADIENT_STEPS)

    is_nonzero = compute_squared_norm(gradient) != 0
    start = jnp.int32(0), is_nonzero, jnp.zeros_like(gradient), gradient, gradient / diagonal
    return lax.while_loop(should_continue, advance, start)[2]


def solve_information(
    multiply: Callable[[Array], Array], gradient: Array, is_free: Array, is_dimensionless: Array
) -> Array:
    """Return an ascending Newton step in the coordinates that are `is_free`, and 0 in the others.

    Args:
        multiply: Returns the product of the matrix with a vector. The matrix may be indefinite.
        gradient: The gradient.
        is_free: A mask of the coordinates that may change.
        is_dimensionless: A mask of the coordinates for `limit_dimensionless`.
    """
    size, gradient = len(gradient), jnp.where(is_free, gradient, 0)
    added = limit_dimensionless(gradient, is_dimensionless)

    def multiply_free(vector: Array) -> Array:
        return jnp.where(is_free, multiply(jnp.where(is_free, vector, 0)), vector)

    # Beyond the dense size, coordinates share a probe, so that the diagonal is approximate.
    probe_count = size if size <= MAX_DENSE_SIZE else 31
    probes = np.arange(size)[None] % probe_count == np.arange(probe_count)[:, None]
    products = batched_map(multiply_free, probes.astype(gradient.dtype), 32)
    if size <= MAX_DENSE_SIZE:
        return solve_dense(make_positive_definite(products) + jnp.diag(added), gradient)[0]
    diagonal = replace_unusable_scales(jnp.sum(jnp.where(probes, products, 0), axis=0))
    return solve_truncated(lambda v: multiply_free(v) + added * v, gradient, diagonal + added)
