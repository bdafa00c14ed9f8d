"""Correlated factors z = L u, for independent factors u and the Cholesky factor L of Φ.

The E-step is that of the independent factors, with loadings Λ L. Its statistics are converted to z,
on which the M-step regresses the data. Without correlations, each function returns its argument.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms.gaussian_rows import Gaussians
from jaxem.core.geometry.base import Chart
from jaxem.core.masks import get_masks
from jaxem.core.newton.summed import GeometrySpace, maximize_summed_q
from jaxem.core.params import Fixed
from jaxem.models.factor.params import FactorParams
from jaxem.models.mixture.base import MixtureStats
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul


def factorize(correlations: Array) -> tuple[Array, Array]:
    """Return L and L⁻¹."""
    root, inverse = linalg.cholesky(jnp.asarray(correlations)[None])
    return root[0], inverse[0]


class Correlations(Chart):
    """Correlation matrices. The coordinates are the entries of L, relative to its diagonal."""

    def __init__(self) -> None:
        super().__init__(self._to_ratios, self._from_ratios)

    @staticmethod
    def _to_ratios(correlations: Array) -> Array:
        root = factorize(correlations)[0]
        return (root / jnp.diag(root)[:, None])[np.tril_indices(len(root), -1)]

    @staticmethod
    def _from_ratios(ratios: Array) -> Array:
        identity = jnp.eye(size := int((2 * len(ratios)) ** 0.5) + 1, dtype=ratios.dtype)
        root = identity.at[np.tril_indices(size, -1)].set(ratios)
        root /= jnp.linalg.norm(root, axis=1, keepdims=True)
        return jnp.where(identity == 1, 1, matmul(root, root.T))

    def find_violations(self, params: Array) -> dict[str, Array]:
        is_valid = jnp.abs(self.constrain(self.unconstrain(params)) - params).max() < 1e-4
        return {"{name} must be symmetric and positive definite, with a diagonal of 1": ~is_valid}


def decorrelate(params: FactorParams) -> FactorParams:
    """Return the parameters with independent factors that give the same distribution."""
    if params.correlations is None:
        return params
    loadings = matmul(jnp.asarray(params.loadings), factorize(params.correlations)[0])
    return params.replace(loadings=loadings, correlations=None)


def correlate_stats(params: FactorParams, stats: MixtureStats) -> MixtureStats:
    """Return the `stats` of an E-step at ``decorrelate(params)`` as moments of z."""
    if params.correlations is None:
        return stats
    transform = jnp.pad(factorize(params.correlations)[0], (1, 0)).at[0, 0].set(1)[None]
    moments = stats.components
    moments = moments.replace(
        factors=linalg.sandwich(transform, moments.factors), cross=matmul(transform, moments.cross)
    )
    return stats.replace(components=moments)


def transform_factors(params: FactorParams, q: Gaussians, *, to_independent: bool) -> Gaussians:
    """Return the distribution `q` of z as that of u if `to_independent`, or else the reverse."""
    if params.correlations is None:
        return q
    matrix = factorize(params.correlations)[to_independent]
    return Gaussians(matmul(q.means, matrix.T), linalg.sandwich(matrix[None], q.covariances))


def correlate_scores(params: FactorParams, scores: Array) -> Array:
    """Return the values `scores` of u, shape ``(n, q)``, as values of z."""
    if params.correlations is None:
        return scores
    return matmul(scores, factorize(params.correlations)[0].T)


def compute_log_determinant(params: FactorParams) -> Array | float:
    """Return ln |L|."""
    if params.correlations is None:
        return 0.0
    return jnp.log(jnp.diag(factorize(params.correlations)[0])).sum()


def compute_correlation_q(params: FactorParams, stats: MixtureStats) -> Array | float:
    """Return E[ln N(z; 0, Φ) − ln N(z; 0, I)], summed over the rows."""
    if params.correlations is None:
        return 0.0
    moments = stats.components.factors[0, 1:, 1:]
    whitened = linalg.sandwich(factorize(params.correlations)[1], moments)
    return jnp.trace(moments - whitened) / 2 - stats.counts[0] * compute_log_determinant(params)


def maximize_correlations(params: FactorParams, stats: MixtureStats) -> Array:
    """Return the M-step's Φ, which has no closed form because its diagonal is 1."""
    moments = stats.components.factors[0, 1:, 1:]
    scales = jax.lax.rsqrt(jnp.diag(moments))
    return maximize_summed_q(
        lambda correlations: jnp.asarray(
            compute_correlation_q(params.replace(correlations=correlations), stats)
        ),
        GeometrySpace(Correlations()),
        (params.correlations, scales[:, None] * moments * scales[None]),
        (),
        stats.counts[0],
    )


def count_factor_transforms(params: FactorParams, fixed: Fixed) -> Array:
    """Return the dimension of the changes of basis of z that respect the constraints in `fixed`."""
    masks, size = get_masks(fixed), params.loadings.shape[1]
    identity = jnp.eye(size, dtype=params.loadings.dtype)
    correlations = identity if params.correlations is None else params.correlations

    def compute_violations(vector: Array) -> Array:
        x = vector.reshape(size, size)
        changes = {
            "loadings": params.loadings @ x,
            "correlations": linalg.symmetrize(x @ correlations),
        }
        is_fixed = {
            "loadings": "loadings" in fixed,
            "correlations": params.correlations is None or "correlations" in fixed,
        }
        violations = [jnp.diag(changes["correlations"])]
        violations += [change for name, change in changes.items() if is_fixed[name]]
        violations += [
            masks[n].measure_violation(change) for n, change in changes.items() if n in masks
        ]
        return jnp.concatenate([violation.ravel() for violation in violations])

    return linalg.count_null_directions(compute_violations, jnp.zeros_like(identity).ravel())
