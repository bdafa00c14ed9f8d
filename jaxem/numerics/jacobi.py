"""Orthogonal axes for batches of symmetric matrices, computed by Jacobi rotations.

Unlike LAPACK's method, Jacobi rotations preserve the relative precision of small variances when
columns have different units, and extend to axes that several matrices share (Flury and Gautschi
1986). Axes are the columns of K matrices, shape ``(K, d, d)``; shared axes are K equal matrices.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide
from jaxem.utils.control import iterate_to_convergence

# Above this dimension, initialising with LAPACK's eigenvectors saves most of the sweeps.
_MAX_IDENTITY_INIT_DIMENSION = 16


def rotate_into_axes(axes: Array, matrices: Array) -> Array:
    """Return Dᵀ A D, where D is `axes` and A is `matrices`."""
    return linalg.sandwich(axes.mT, matrices)


def compose_from_axes(axes: Array, variances: Array) -> Array:
    """Return D diag(`variances`) Dᵀ, where D is `axes`."""
    return linalg.symmetrize(matmul(axes * variances[:, None], axes.mT))


def compute_axis_variances(axes: Array, variances: Array) -> Array:
    """Return the diagonal of Dᵀ diag(`variances`) D: the variances along the `axes` D."""
    return jnp.sum(axes**2 * variances[:, :, None], axis=1)


def run_sweep(
    pulls: Callable[[Array], Array], shared: Any, state: tuple[Array, Array]
) -> tuple[tuple[Array, Array], Array]:
    """Run one Jacobi sweep: rotate each coordinate plane to minimise Σ_kj w_kj C_kjj.

    Args:
        pulls: Maps the diagonals of C, shape ``(K, d)``, to the weights w.
        shared: Whether the K matrices have common axes.
        state: The axes, and the matrices C in the basis of the axes.

    Returns:
        The new state, and the size of the largest rotation, scaled by its effect on the objective.
    """
    d, eps = state[0].shape[-1], float(jnp.finfo(state[0].dtype).eps)
    index = jnp.arange(d, dtype=np.int32)

    def rotate_pairs(
        state: tuple[Array, Array], index_sum: Array
    ) -> tuple[tuple[Array, Array], Array]:
        # Planes whose indices add up to `index_sum` modulo d are disjoint, so rotate them together.
        (axes, matrices), partner = state, (index_sum - index) % d

        def take_partner(a: Array, axis: int = -1) -> Array:
            return jnp.take(a, partner, axis, mode="clip")

        diagonal, is_lower_index = linalg.diagonal(matrices), (index < partner)[None]
        weights = pulls(diagonal)
        partner_sign = jnp.sign(partner - index).astype(diagonal.dtype)[None]
        weight_differences = take_partner(weights) - weights
        # Break ties, because equal weights are a saddle point.
        weight_differences = jnp.where(
            weight_differences == 0, eps * partner_sign * weights, weight_differences
        )
        off_diagonal = jnp.sum(
            jnp.where((index[:, None] == partner[None])[None], matrices, 0), axis=1
        )
        sums = jnp.stack(
            [
                weight_differences * off_diagonal,
                weight_differences * (diagonal - take_partner(diagonal)) / 2,
                weights * diagonal,
            ]
        )
        numerator, denominator, normalizer = jnp.where(
            shared, sums.sum(axis=1, keepdims=True), sums
        )
        radius = jnp.hypot(numerator, denominator)
        tangent = safe_divide(numerator, radius + jnp.abs(denominator))
        tangent = jnp.where(is_lower_index, tangent, -take_partner(tangent))
        # For angles above 45 degrees, `tangent` holds the cotangent.
        is_cotangent = jnp.where(is_lower_index, denominator < 0, take_partner(denominator < 0))
        inverse_norm = lax.rsqrt(1 + tangent**2)
        sign = jnp.where(tangent == 0, partner_sign, jnp.sign(tangent))
        cos = jnp.where(is_cotangent, jnp.abs(tangent), 1) * inverse_norm
        sin = jnp.where(is_cotangent, sign, tangent) * inverse_norm

        def rotate_columns(a: Array) -> Array:
            return a * cos[:, None] + take_partner(a) * sin[:, None]

        half_rotated = rotate_columns(matrices)
        matrices = half_rotated * cos[:, :, None] + take_partner(half_rotated, -2) * sin[:, :, None]
        scaled_sines = jnp.where(
            is_lower_index, jnp.abs(sin) * jnp.sqrt(safe_divide(radius, normalizer)), 0
        )
        return (rotate_columns(axes), matrices), scaled_sines.max()

    state, rotation_sizes = lax.scan(rotate_pairs, state, index)
    return state, rotation_sizes.max()


@partial(jax.custom_jvp, nondiff_argnums=(1,))
@partial(jax.jit, static_argnums=1)
def compute_principal_axes(matrices: Array, shared: bool) -> Array:
    """Return the eigenvectors of positive definite `matrices`, which must commute if `shared`."""
    k, d, _ = matrices.shape
    axes = jnp.broadcast_to(jnp.eye(d, dtype=matrices.dtype), matrices.shape)
    if d > _MAX_IDENTITY_INIT_DIMENSION:
        # Unequal weights make ties unlikely between eigenvalues that differ in any one matrix.
        weights = (1 + np.cos(np.arange(k)) / 2).astype(matrices.dtype)[:, None, None]
        combined = jnp.sum(weights * matrices, axis=0, keepdims=True) if shared else matrices
        axes = jnp.broadcast_to(jax.vmap(linalg.eigh)(combined)[1], matrices.shape)
    step = partial(run_sweep, jnp.reciprocal, shared)
    axes = iterate_to_convergence(step, (axes, rotate_into_axes(axes, matrices)), 30)[0]
    # Fix each sign by the projection on a constant vector, so nearby matrices get nearby axes.
    projection = jnp.sum(
        axes * np.sqrt(np.arange(2, d + 2, dtype=axes.dtype))[None, :, None], axis=1
    )
    return jnp.where(projection[:, None] < 0, -axes, axes)


@compute_principal_axes.defjvp
def _principal_axes_jvp(shared: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    axes = compute_principal_axes(*primals, shared)
    variances = linalg.diagonal(rotate_into_axes(axes, *primals))
    variance_sums = variances[:, None] + variances[:, :, None]
    relative_gaps = (variances[:, None] - variances[:, :, None]) / variance_sums
    numerator = relative_gaps * rotate_into_axes(axes, *tangents) / variance_sums
    denominator = relative_gaps**2
    if shared:
        numerator, denominator = numerator.sum(0, keepdims=True), denominator.sum(0, keepdims=True)
    tied = denominator < (16 * float(jnp.finfo(axes.dtype).eps)) ** 2
    return axes, matmul(axes, numerator * jnp.where(tied, 0, 1 / jnp.where(tied, 1, denominator)))


def to_cayley_coordinates(origin: Array, axes: Array) -> Array:
    """Return the Cayley coordinates of `axes` about `origin`, shape ``(K, d(d − 1)/2)``.

    The sign of each axis is chosen to bring it close to `origin`.
    """
    inverse, signs = _invert_shifted(matmul(origin.mT, axes), signed=True)
    return (-4 * signs[:, :, None] * inverse)[:, *np.tril_indices(axes.shape[-1], -1)]


def from_cayley_coordinates(origin: Array, angles: Array) -> Array:
    """Return the axes with Cayley coordinates `angles` about `origin`; the inverse of `angles`."""
    tril = np.tril_indices(origin.shape[-1], -1)
    half = jnp.zeros((len(angles), *origin.shape[1:]), angles.dtype).at[:, *tril].set(angles / 2)
    skew = half - half.mT
    return origin + 2 * matmul(origin, matmul(_invert_shifted(-skew, signed=False)[0], skew))


def _invert_shifted(a: Array, signed: bool) -> tuple[Array, Array]:
    """Return (`a` + S)⁻¹ and the diagonal of the diagonal matrix S.

    S is the identity or, if `signed`, holds the signs that make each pivot at least 1 in magnitude.
    """
    index = np.arange(a.shape[-1])[None]

    def eliminate_column(work: Array, j: Array) -> tuple[Array, Array]:
        row, column = (lax.dynamic_index_in_dim(work, j, axis, False) for axis in (1, 2))
        pivot = lax.dynamic_index_in_dim(row, j, 1)
        sign = jnp.where(signed & (pivot < 0), -1, 1).astype(a.dtype)
        row, is_pivot = jnp.where(index == j, 1, row) / (pivot + sign), index == j
        other_rows = jnp.where(is_pivot[:, None], 0, work) - column[:, :, None] * row[:, None]
        return jnp.where(is_pivot[:, :, None], row[:, None], other_rows), sign[:, 0]

    inverse, signs = lax.scan(eliminate_column, a, jnp.asarray(index[0]))
    return inverse, signs.T
