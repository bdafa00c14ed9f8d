"""Every matrix factorisation in the library.

Small matrices are factorised by elimination with array operations, which is up to 15 times as fast
as LAPACK on a batch. Larger ones go to LAPACK, on a CPU one at a time, because XLA has deadlocked
on two concurrent batched calls. The derivatives need only matrix products.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxem.utils.control import differentiate_as, fallback_if
from jaxem.utils.hardware import get_hardware

_PANEL_SIZE = 8

# Up to this dimension, elimination is faster than LAPACK.
_MAX_ELIMINATION_DIMENSION = 48

# Up to this inner dimension, an unrolled sum of outer products is faster than `jnp.matmul`.
MAX_UNROLLED_DIMENSION = 4

# Up to this dimension, a product would fill little of the tile of a GPU's matrix kernel.
_MAX_FUSED_DIMENSION = 16


# On an accelerator, loops of up to this many steps are unrolled.
_MAX_UNROLLED_STEPS = 8


def matmul(a: Array, b: Array) -> Array:
    """Return `a @ b` for two matrices or two batches of matrices, at the dtype's full precision."""
    if a.shape[-1] <= MAX_UNROLLED_DIMENSION:
        return _unrolled_matmul(a, b)
    if get_hardware().is_accelerator and max(*a.shape[-2:], b.shape[-1]) <= _MAX_FUSED_DIMENSION:
        return jnp.sum(a[..., None] * b[..., None, :, :], axis=-2)
    return _library_matmul(a, b)


# The default precision rounds float32 products to 10 bits on recent GPUs.
_library_matmul = functools.partial(jnp.matmul, precision="highest")


def _add_outer_products(a: Array, b: Array) -> Array:
    terms = [a[..., j : j + 1] * b[..., j : j + 1, :] for j in range(a.shape[-1])]
    return sum(terms[1:], terms[0])


# Reverse mode would compile a reduction for each term; a matrix product needs no compilation.
_unrolled_matmul = differentiate_as(_add_outer_products, _library_matmul)


def dot(a: Array, b: Array, axis: int, longest: int = 16) -> Array:
    """Return the sum of `a * b` over `axis`.

    A sum of at most `longest` terms is unrolled, so that XLA fuses it with adjacent operations.
    """
    if a.shape[axis] > longest:
        return jnp.sum(a * b, axis=axis)
    pairs = zip(jnp.unstack(a, axis=axis), jnp.unstack(b, axis=axis), strict=True)
    return functools.reduce(jnp.add, (left * right for left, right in pairs))


def matmul_transposed(a: Array, b: Array) -> Array:
    """Return `a @ b.T` computed as `(b @ a.T).T`, which is 20% faster for some thin matrices.

    The optimisation barrier stops XLA from undoing the transposition.
    """
    return lax.optimization_barrier(matmul(b, a.T)).T


def _loop[T](step_count: int, body: Callable[[Any, T], T], state: T) -> T:
    """Return `lax.fori_loop` from 0, unrolled if its overhead would dominate on an accelerator."""
    if not (get_hardware().is_accelerator and step_count <= _MAX_UNROLLED_STEPS):
        return lax.fori_loop(0, step_count, body, state)
    for index in range(step_count):
        # XLA would recompute a residual for each use, with a different rounding error each time.
        state = lax.optimization_barrier(body(index, state))
    return state


def diagonal(a: Array) -> Array:
    """Return the diagonal of each matrix in the batch `a`."""
    d = a.shape[-1]
    return lax.slice_in_dim(a.reshape(*a.shape[:-2], d * d), 0, d * d, d + 1, axis=-1)


def from_diagonal(v: Array) -> Array:
    """Return a batch of diagonal matrices whose diagonals are `v`."""
    return jnp.where(np.eye(v.shape[-1], dtype=bool), v[..., None], 0)


def symmetrize(a: Array) -> Array:
    """Return the symmetric part (A + Aᵀ) / 2 of each matrix A in `a`."""
    return (a + a.mT) / 2


def sandwich(outer: Array, inner: Array) -> Array:
    """Return A B Aᵀ, made exactly symmetric, where A is `outer` and B is the symmetric `inner`."""
    return symmetrize(matmul(matmul(outer, inner), outer.mT))


@jax.custom_jvp
@jax.jit
def cholesky(a: Array) -> tuple[Array, Array]:
    """Return the lower factor L of A = L Lᵀ, and L⁻¹, for each A in `a`, shape ``(K, d, d)``.

    If A is not positive definite, the diagonal of L is not all positive.
    """
    a = symmetrize(a)
    if a.shape[-1] <= _MAX_ELIMINATION_DIMENSION:
        return _factorize_by_elimination(a)
    one_at_a_time = jax.vmap(sequential_vmap(_lapack_cholesky))
    root, inverse = lax.platform_dependent(a, cpu=one_at_a_time, default=jax.vmap(_lapack_cholesky))
    # A pivot on its floor is positive only in the order of operations that raised it there.
    rounding = 256 * float(jnp.finfo(a.dtype).eps) * diagonal(a)
    is_resolved = _are_pivots_above_floor(inverse, rounding)
    return fallback_if(~is_resolved, (root, inverse), _factorize_by_elimination, a)


def _are_pivots_above_floor(inverse: Array, noise: Array) -> Array:
    return jnp.all(jnp.sum(inverse**2 * noise[:, None], axis=-1) <= 1)


def _factorize_by_elimination(a: Array) -> tuple[Array, Array]:
    work, d = _eliminate(a, None)[0], a.shape[-1]
    scale = lax.rsqrt(diagonal(work))[..., None]
    below, identity = np.tri(d, k=-1, dtype=bool)[None], np.eye(d, dtype=a.dtype)[None]
    return jnp.where(below, 0, scale * work).mT, scale * jnp.where(below, work, identity)


@cholesky.defjvp
def _cholesky_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    root, inverse = cholesky(*primals)
    d = root.shape[-1]
    lower_half = jnp.asarray(np.tri(d) - np.eye(d) / 2, root.dtype)
    whitened = _library_matmul(_library_matmul(inverse, symmetrize(tangents[0])), inverse.mT)
    relative = lower_half[None] * whitened
    return (root, inverse), (_library_matmul(root, relative), -_library_matmul(relative, inverse))


@jax.jit
def compute_pivot_increments(a: Array, noise: Array) -> Array:
    """Return the increments to the diagonal of `a` that raise each pivot above rounding error.

    For a matrix A in `a`, pivot j is the variance of column j given the earlier columns, u A uᵀ for
    a row vector u with u_j = 1. If `noise[i]` bounds the error in A_ii, the pivot's floor is Σ_i
    u_i² noise[i]. The result is exactly zero where no pivot is below its floor, and has no
    derivative.
    """
    a, noise = lax.stop_gradient((a, noise))
    if a.shape[-1] <= _MAX_ELIMINATION_DIMENSION:
        return _compute_increments(a, noise)
    above_floor = _are_pivots_above_floor(cholesky(a)[1], noise)
    return fallback_if(~above_floor, jnp.zeros_like(noise), _compute_increments, a, noise)


def _compute_increments(a: Array, noise: Array) -> Array:
    return _eliminate(a, noise)[1]


def _lapack_cholesky(a: Array) -> tuple[Array, Array]:
    root = lax.linalg.cholesky(a, symmetrize_input=False)
    identity = jnp.eye(len(a), dtype=a.dtype)
    return root, lax.linalg.triangular_solve(root, identity, left_side=True, lower=True)


def invert_unit_lower(a: Array) -> Array:
    """Return the inverse of one unit lower triangular matrix `a`, by forward substitution."""
    identity = jnp.eye(len(a), dtype=a.dtype)

    def solve_row(j: Array, inverse: Array) -> Array:
        return inverse.at[j].add(-jnp.sum((a - identity)[j][:, None] * inverse, axis=0))

    return lax.fori_loop(1, len(a), solve_row, identity)


def _eliminate(a: Array, noise: Array | None) -> tuple[Array, Array]:
    """Factorise each A in `a` as U⁻¹ D U⁻ᵀ, with U unit lower triangular, by Gaussian elimination.

    Large matrices are processed one panel of rows at a time, so that most of the work is a matrix
    product.

    Returns:
        Matrices with U below the diagonal and D U⁻ᵀ on and above it, and the increments that raise
        the pivots D to the floor set by `noise` (see `compute_pivot_increments`).
    """
    d = a.shape[-1]
    if d <= 2 * _PANEL_SIZE:
        return _eliminate_panel(a, 0, noise)
    size = _PANEL_SIZE * (1 + d // 128)
    padding = -d % size
    index = np.arange(d + padding)
    work = (
        jnp.pad(a, ((0, 0), (0, padding), (0, padding))) + np.diag(index >= d).astype(a.dtype)[None]
    )
    noise = None if noise is None else jnp.pad(noise, ((0, 0), (0, padding)))

    def clear_panel(work: Array, start: Array) -> tuple[Array, Array]:
        panel = lax.dynamic_slice_in_dim(work, start, size, axis=1)
        panel, added = _eliminate_panel(panel, start, noise)
        pivots = diagonal(lax.dynamic_slice_in_dim(panel, start, size, axis=2)) + added
        panel_rows = (start + np.arange(size, dtype=np.int32))[None, :, None]
        columns = index[None, None]
        is_after_panel = columns >= start + size
        multipliers = jnp.where(is_after_panel, panel / pivots[..., None], 0)
        rows = jnp.where(
            is_after_panel | (columns < panel_rows), panel, (columns == panel_rows).astype(a.dtype)
        )
        work = jnp.where(is_after_panel.mT & (columns >= start) & ~is_after_panel, 0, work)
        work = lax.dynamic_update_slice_in_dim(work, panel, start, axis=1)
        return work - matmul(multipliers.mT, rows), added

    work, added = lax.scan(clear_panel, work, jnp.arange(0, len(index), size, np.int32))
    return work[:, :d, :d], jnp.moveaxis(added, 0, 1).reshape(len(a), -1)[:, :d]


def _eliminate_panel(panel: Array, start: Array | int, noise: Array | None) -> tuple[Array, Array]:
    """Eliminate within `panel`, the consecutive rows of a matrix that begin at row `start`."""
    count = panel.shape[1]
    rows, columns = np.arange(count)[None], np.arange(panel.shape[2])[None]

    def clear_column(i: Array | int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (work, added), j = state, start + i
        row = lax.dynamic_index_in_dim(work, i, axis=1, keepdims=False)
        pivot = lax.dynamic_index_in_dim(row, j, axis=1)
        row = jnp.where(columns == j, 1, row)
        if noise is not None:
            floor = jnp.sum(jnp.where(columns <= j, row**2 * noise, 0), axis=1, keepdims=True)
            added = jnp.where(rows == i, jnp.maximum(floor - pivot, 0), added)
            pivot = jnp.maximum(pivot, floor)
        multipliers = jnp.where(rows > i, lax.dynamic_slice_in_dim(row, start, count, 1) / pivot, 0)
        work = jnp.where((rows > i)[:, :, None] & (columns == j)[:, None], 0, work)
        return work - multipliers[:, :, None] * row[:, None], added

    state = panel, jnp.zeros(panel.shape[:2], panel.dtype)
    if count > 2:
        return _loop(count, clear_column, state)
    for i in range(count):  # Compiles faster than a loop.
        state = clear_column(i, state)
    return state


def regress(columns: Array, rounding: Array) -> tuple[Array, Array]:
    """Regress each variable in `columns`, shape ``(d, m)``, on the earlier variables.

    Modified Gram-Schmidt on the m observations resolves a relative residual down to eps, whereas a
    covariance matrix resolves only √eps. A residual within the error bounds `rounding`, shape
    ``(d,)``, is not used as a regressor.

    Returns:
        The unit lower triangular map from variables to residuals, and the residual sums of squares.
    """
    d, m = columns.shape

    def remove_regressor(j: Array, work: Array) -> Array:
        row = work[j]
        products = jnp.sum(work[:, :m] * row[None, :m], axis=1)
        above_rounding = products[j] > jnp.sum(jnp.abs(row[m:]) * rounding) ** 2 / 16
        slopes = jnp.where(above_rounding & (jnp.arange(d) > j), products / products[j], 0)
        return work - slopes[:, None] * row[None]

    work = lax.fori_loop(
        0, d, remove_regressor, jnp.hstack([columns, jnp.eye(d, dtype=columns.dtype)])
    )
    return work[:, m:], jnp.sum(work[:, :m] ** 2, axis=1)


def orthonormalize(rows: Array) -> Array:
    """Return L⁻¹ A by Gram-Schmidt, where A holds the independent `rows` and A Aᵀ = L Lᵀ.

    Each projection is applied twice. The second pass removes the rounding error of the first, so
    the norms of `rows` may differ by any factor.
    """

    def project_out_row(j: Array | int, basis: Array) -> Array:
        row = rows[j]
        for _ in range(2):
            row -= jnp.sum(jnp.sum(basis * row[None], axis=1)[:, None] * basis, axis=0)
        row *= lax.rsqrt(jnp.sum(row**2))
        return jnp.where(np.arange(len(rows))[:, None] == j, row[None], basis)

    if len(rows) == 1:
        return rows * lax.rsqrt(jnp.sum(rows**2))
    return _loop(len(rows), project_out_row, jnp.zeros_like(rows))


def triangularize(rows: Array) -> Array:
    """Return a lower triangular L with L Lᵀ = A Aᵀ, for the matrix A = `rows` of any rank.

    Modified Gram-Schmidt gives a backward stable L without a second projection.
    """
    index = jnp.arange(len(rows))

    def project_out_row(j: Array | int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        work, root = state
        products = jnp.sum(work * work[j][None], axis=1)
        slopes = jnp.where((index >= j) & (products[j] > 0), products / products[j], 0)
        root = jnp.where(index[None] == j, (slopes * jnp.sqrt(products[j]))[:, None], root)
        return work - slopes[:, None] * work[j][None], root

    return _loop(len(rows), project_out_row, (rows, jnp.zeros((len(rows),) * 2, rows.dtype)))[1]


def pack(matrices: Array) -> Array:
    """Return the lower triangle of each of `matrices`, flattened in row-major order."""
    return matrices[:, *np.tril_indices(matrices.shape[-1])]


def unpack(entries: Array, d: int) -> Array:
    """Return the symmetric `d` × `d` matrices with lower triangles `entries`; inverts `pack`."""
    low, high = np.sort(np.indices((d, d)), axis=0)
    return entries[:, high * (high + 1) // 2 + low]


@jax.custom_jvp
def eigh(a: Array) -> tuple[Array, Array]:
    """Return the ascending eigenvalues and the eigenvectors of one symmetric matrix `a`."""
    values, vectors = sequential_vmap(lambda a: jnp.linalg.eigh(a))(a)
    return values, vectors


@eigh.defjvp
def _eigh_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    values, vectors = eigh(*primals)
    rotated_tangent = sandwich(vectors.T, tangents[0])
    eigenvalue_gaps = values[None] - values[:, None]
    rotation = rotated_tangent * jnp.where(
        eigenvalue_gaps == 0, 0, 1 / jnp.where(eigenvalue_gaps == 0, 1, eigenvalue_gaps)
    )
    return (values, vectors), (diagonal(rotated_tangent), matmul(vectors, rotation))


@sequential_vmap
def find_nearest_orthogonal(a: Array) -> Array:
    """Return U Vᵀ, where U S Vᵀ is the singular value decomposition of one square matrix `a`."""
    left, _, right = jnp.linalg.svd(a)
    return matmul(left, right)


@sequential_vmap
def compute_eigenvalue_moduli(a: Array) -> Array:
    """Return the absolute values of the eigenvalues of one square matrix `a`."""
    return jnp.abs(jnp.linalg.eigvals(a))


def count_null_directions(function: Callable[[Array], Array], zero: Array) -> Array:
    """Return the dimension of the null space of a linear `function` of vectors like `zero`."""
    with jax.default_matmul_precision("highest"):
        jacobian = jax.jacfwd(function)(zero)
    norms = jnp.linalg.norm(jacobian, axis=1, keepdims=True)
    jacobian /= jnp.where(norms > 0, norms, 1)
    return jnp.sum(eigh(matmul(jacobian.T, jacobian))[0] < 100 * jnp.finfo(zero.dtype).eps)
