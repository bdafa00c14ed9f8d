"""A summary of complete data, computed once, on which factor analysis runs its E-steps."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.compilation import compiled
from jaxem.core.stats import Summary
from jaxem.data.chunks import get_chunk_size, mask_padding_rows, sum_over_rows
from jaxem.data.container import Data
from jaxem.data.subsamples import draw_weighted_subsample
from jaxem.families.factor.kernels import Basis, FactorKernel
from jaxem.models.factor.correlation import correlate_stats, decorrelate
from jaxem.models.mixture.base import MixtureStats
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.utils.control import run_with_fallback

# The maximum factor by which `_sum_by_expansion` may amplify rounding errors, by dtype itemsize.
_MAX_CANCELLATION = {4: 32, 8: 1e5}

# Σ u uᵀ, Σ u ẽᵀ and Σ ẽ².
Sums = tuple[Array, Array, Array]


class Scatter(Summary):
    """The total weight and mean of the data, and a root R of their centred scatter matrix RᵀR.

    R is a Cholesky factor for tall data, and the centred rows for wide data. `squares` is the
    diagonal of RᵀR.
    """

    total: Array
    mean: Array
    root: Array
    squares: Array

    @property
    def n_rows(self) -> int:
        return len(self.root)

    def e_step(self, params: Any) -> tuple[MixtureStats, Array]:
        stats, log_likelihood = self._run_e_step(decorrelate(params))
        return correlate_stats(params, stats), log_likelihood

    def _run_e_step(self, params: Any) -> tuple[MixtureStats, Array]:
        variances = jnp.broadcast_to(params.uniquenesses, self.mean.shape)[None]
        kernel = FactorKernel(params.mean[None], params.loadings[None], variances, None, False)
        inverse, root = 1 / kernel.scales, kernel.basis.root[0]
        centre = kernel.project(((self.mean - params.mean)[None] * inverse)[:, :, None])
        counts, stats = kernel.compute_sums(centre, self.total[None, None])
        factors, cross, squares = self._sum_about_mean(kernel.basis, inverse)
        factors = linalg.sandwich(root.T, factors)
        stats = stats.replace(
            factors=stats.factors.at[0, 1:, 1:].add(factors),
            cross=stats.cross.at[0, 1:].add(matmul(root.T, cross)),
            excess=stats.excess + squares[None],
        )
        at_mean = kernel.build_log_joint(jnp.zeros_like(counts))(centre)[0, 0]
        distances = squares.sum() + jnp.trace(factors)
        return MixtureStats(counts, stats), self.total * at_mean - distances / 2

    def _sum_about_mean(self, basis: Basis, inverse: Array) -> Sums:
        """Return the `Sums` over the rows of R, where u = B y and `inverse` is Ψ^−½."""
        operands = self, basis.columns[0], inverse
        if self.root.size < 2**16:
            return _sum_by_residuals(*operands)
        amplification = self.squares[None] * inverse**2 / (self.total * basis.uniqueness_fraction)
        precheck_ok = jnp.mean(amplification**2) < _MAX_CANCELLATION[self.root.dtype.itemsize] ** 2
        return run_with_fallback(_sum_by_expansion, _sum_by_residuals, precheck_ok, *operands)


def _sum_by_residuals(scatter: Scatter, columns: Array, inverse: Array) -> Sums:
    y = scatter.root * inverse
    u = matmul(y, columns.T)
    residuals = y - matmul(u, columns)
    return matmul(u.T, u), matmul(u.T, residuals), jnp.sum(residuals**2, axis=0)


def _sum_by_expansion(scatter: Scatter, columns: Array, inverse: Array) -> tuple[Sums, Array]:
    """Return the sums of `_sum_by_residuals` six times as fast, by two products on the stored R."""
    u = matmul(columns * inverse, scatter.root.T)
    factors, products = matmul(u, u.T), matmul(u, scatter.root) * inverse
    cross = products - matmul(factors, columns)
    squares = scatter.squares * inverse[0] ** 2 - linalg.dot(columns, products + cross, axis=0)
    return (factors, cross, squares), jnp.array(True)


@compiled(static_argnums=2)
def summarize(data: Data, shift: Array, q: int) -> Scatter:
    """Return the `Scatter` of `data.x - shift` for `q` factors; `shift` must be near the mean."""
    (n, d), total = data.x.shape, data.total_weight
    data = data.replace_unchecked(missingness=None)

    def scale_rows(chunk: Data, mean: Array | float = 0.0) -> Array:
        return jnp.sqrt(chunk.weights)[:, None] * (chunk.x - shift[None] - mean)

    def sum_term(term: Callable[[Data], Any]) -> Any:
        return sum_over_rows(term, data, get_chunk_size(d))

    weighted_sum = sum_term(lambda chunk: matmul(jnp.sqrt(chunk.weights)[None], scale_rows(chunk)))
    mean = weighted_sum / total
    # A Cholesky factor costs as much as d / q E-steps on the rows, and must halve each one's cost.
    if n <= 2 * d or d > 500 * q:
        root = scale_rows(mask_padding_rows(data), mean)
    elif data.x.dtype == np.float32:
        # Rounding a float32 scatter would lose small noise variances, so whiten the rows first.
        pilot = _compute_gram(scale_rows(draw_weighted_subsample(data, max(512, 2 * d)), mean))
        is_constant = linalg.diagonal(pilot) == 0
        colour, whiten = _compute_floored_cholesky(
            pilot + linalg.from_diagonal(is_constant.astype(pilot.dtype)), 1e-5
        )
        whitened_gram = sum_term(
            lambda chunk: _compute_gram(matmul(scale_rows(chunk, mean), whiten.T))
        )
        root = matmul(colour, _compute_floored_cholesky(whitened_gram, 1e-6)[0]).T
    else:
        root = _compute_floored_cholesky(
            sum_term(lambda chunk: _compute_gram(scale_rows(chunk, mean))), 1e-15
        )[0].T
    return Scatter(total, mean[0], root, matmul(jnp.ones_like(root[:, 0])[None], root**2)[0])


def _compute_gram(rows: Array) -> Array:
    return matmul(rows.T, rows)


def _compute_floored_cholesky(gram: Array, min_fraction: float) -> tuple[Array, Array]:
    """Return the Cholesky factor L of `gram`, and L⁻¹. Zero rows of `gram` stay zero in L.

    Each pivot is raised to at least `min_fraction` times its diagonal entry.
    """
    diagonal = linalg.diagonal(gram)
    floor = jnp.where(diagonal > 0, min_fraction * diagonal, 1)[None]
    root, inverse = linalg.cholesky(
        gram[None] + linalg.from_diagonal(linalg.compute_pivot_increments(gram[None], floor))
    )
    return jnp.where(diagonal[:, None] > 0, root[0], 0), inverse[0]
