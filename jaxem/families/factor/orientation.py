"""Rotations of K loading matrices, each ``(d, q)`` and in noise standard deviations."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide


def compute_principal_rotations(loadings: Array) -> Array:
    """Return the rotations that make the columns of `loadings` orthogonal, longest first."""
    return jax.vmap(linalg.eigh)(matmul(loadings.mT, loadings))[1][:, :, ::-1]


def compute_column_signs(loadings: Array) -> Array:
    """Return, for each column of `loadings`, the sign that makes its sum positive."""
    return jnp.where(loadings.sum(axis=-2, keepdims=True) < 0, -1, 1).astype(loadings.dtype)


def solve_procrustes(loadings: Array, target: Array) -> Array:
    """Return the orthogonal matrices that bring `loadings` closest to `target`."""
    return jax.vmap(linalg.find_nearest_orthogonal)(matmul(loadings.mT, target))


def project_onto_rotations(loadings: Array, step: Array) -> Array:
    """Return the projection of `step` onto the infinitesimal rotations of `loadings`.

    For loadings A and step Δ, the projection is A Ω with Ωᵀ = −Ω, where GΩ + ΩG = AᵀΔ − ΔᵀA and G =
    AᵀA.
    """
    eigenvalues, axes = jax.vmap(linalg.eigh)(matmul(loadings.mT, loadings))
    loadings = matmul(loadings, axes)
    cross_product = matmul(loadings.mT, matmul(step, axes))
    angles = safe_divide(
        cross_product - cross_product.mT, eigenvalues[:, None] + eigenvalues[:, :, None]
    )
    return matmul(loadings, matmul(angles, axes.mT))
