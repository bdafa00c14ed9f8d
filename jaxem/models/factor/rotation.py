"""Rotations of factor loadings to simple structure (Kaiser 1958; Hendrickson and White 1964)."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.boundary import public_call
from jaxem.core.calls import NO_DATA, call
from jaxem.data.arrays import check_count
from jaxem.families.factor.orientation import compute_column_signs, compute_principal_rotations
from jaxem.models.factor.model import FactorAnalysis
from jaxem.models.factor.params import FactorParams
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.numerics.stationary_point import differentiate_stationary_point
from jaxem.utils.struct import Struct

_KINDS = ("varimax", "promax")


class Rotation(Struct):
    """Rotated factors with an unchanged distribution: Σ = loadings correlations loadingsᵀ + Ψ.

    The factors are sorted by decreasing sum of squared `standardized` loadings, and signed so that
    each factor's `standardized` loadings have a positive sum.

    Attributes:
        loadings: The rotated loadings in the data's units, shape ``(d, q)``.
        standardized: The rotated loadings for columns scaled to variance 1.
        correlations: The correlation matrix of the factors; the identity for varimax.
        transform: The ``(q, q)`` matrix such that the rotated scores are ``scores @ transform``.
    """

    loadings: Array
    standardized: Array
    correlations: Array
    transform: Array


@public_call
def rotate(params: FactorParams, kind: str = "varimax", *, power: int = 4) -> Rotation:
    """Rotate a factor analysis. The result does not depend on the units of the columns.

    Args:
        params: The parameters of a `FactorAnalysis`.
        kind: ``"varimax"``, with Kaiser's normalisation, or ``"promax"``, which follows varimax
            with an oblique rotation, so that the factors may correlate.
        power: The exponent to which promax raises the varimax loadings to form its target.
    """
    if kind not in _KINDS:
        raise ValueError(f"kind is {kind!r}; choose one of {_KINDS}.")
    if not isinstance(params, FactorParams) or np.ndim(params.loadings) != 2:
        raise TypeError("params must be the FactorParams of one factor analysis.")
    if params.correlations is not None:
        raise ValueError("params have correlated factors, whose axes the fixed loadings determine.")
    noise = "diagonal" if np.ndim(params.uniquenesses) else "spherical"
    model = FactorAnalysis(np.shape(params.loadings)[1], noise)
    power = check_count(power, "power", minimum=2)
    return call(_rotate, model, params, NO_DATA, power=power if kind == "promax" else None)


def _rotate(model: FactorAnalysis, params: FactorParams, data: None, power: int | None) -> Rotation:
    scales = jnp.sqrt(params.variances)[:, None]
    loadings = params.loadings / scales
    matrix = transform = _varimax(loadings)
    if power is not None:
        rotated = matmul(loadings, matrix)
        cross_product = matmul(rotated.T, rotated * jnp.abs(rotated) ** (power - 1))
        oblique_transform = matmul(_invert_gram(matmul(rotated.T, rotated)), cross_product)
        lengths = jnp.sqrt(
            linalg.diagonal(_invert_gram(matmul(oblique_transform.T, oblique_transform)))
        )
        matrix = matmul(matrix, oblique_transform * lengths[None])
        transform = matmul(matrix, _invert_gram(matmul(matrix.T, matrix)))
    rotated = matmul(loadings, matrix)
    order = jnp.argsort(-jnp.sum(rotated**2, axis=0))
    rotated, transform = (
        (a * compute_column_signs(rotated))[:, order] for a in (rotated, transform)
    )
    return Rotation(rotated * scales, rotated, matmul(transform.T, transform), transform)


def _invert_gram(gram: Array) -> Array:
    root = linalg.cholesky(gram[None])[1][0]
    return matmul(root.T, root)


def _varimax(loadings: Array) -> Array:
    """Return the orthogonal varimax matrix for `loadings`, by sweeps of optimal plane rotations."""
    (d, q), squares = loadings.shape, jnp.sum(loadings**2, axis=1, keepdims=True)
    if q == 1:
        return jnp.ones((1, 1), loadings.dtype)
    rows = loadings * lax.rsqrt(jnp.where(squares > 0, squares, 1))

    def rotate_pair(augmented: Array, pair: Array) -> tuple[Array, Array]:
        x, y = augmented[pair]
        z = lax.complex(x[:d], y[:d]) ** 2
        moment = jnp.mean(z**2) - jnp.mean(z) ** 2
        cos, sin = jnp.cos(angle := jnp.angle(moment) / 4), jnp.sin(angle)
        rotated = jnp.stack([cos * x + sin * y, cos * y - sin * x])
        return augmented.at[pair].set(rotated), jnp.abs(angle * jnp.abs(moment))

    def run_sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        augmented, gradients = lax.scan(
            rotate_pair, state[0], jnp.stack(np.triu_indices(q, 1), axis=1)
        )
        return augmented, gradients.max(), state[2] + 1

    # Starting from the principal axes makes the result independent of the input's rotation.
    detached_rows, eps = lax.stop_gradient(rows), float(jnp.finfo(rows.dtype).eps)
    axes = compute_principal_rotations(detached_rows[None])[0]
    start = (
        jnp.vstack([matmul(detached_rows, axes), axes]).T,
        jnp.ones((), rows.dtype),
        jnp.int32(0),
    )
    matrix = lax.while_loop(lambda s: (s[1] > 4 * eps) & (s[2] < 1000), run_sweep, start)[0][
        :, d:
    ].T
    angles = differentiate_stationary_point(
        _compute_varimax_criterion, jnp.zeros(q * (q - 1) // 2, rows.dtype), matmul(rows, matrix)
    )
    return matmul(matrix, _approximate_rotation(angles, q))


def _approximate_rotation(angles: Array, q: int) -> Array:
    """Return the exponential of the skew-symmetric matrix of `angles`, to third order.

    Third order suffices for the two derivatives that are taken.
    """
    skew = jnp.zeros((q, q), angles.dtype).at[np.triu_indices(q, 1)].set(angles)
    skew, identity = skew - skew.T, np.eye(q, dtype=angles.dtype)
    return identity + matmul(skew, identity + matmul(skew, identity + skew / 3) / 2)


def _compute_varimax_criterion(angles: Array, rows: Array) -> Array:
    return jnp.var(matmul(rows, _approximate_rotation(angles, rows.shape[1])) ** 2, axis=0).sum()
