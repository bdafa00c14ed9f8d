"""Maps between the covariances of a Kalman filter or smoother, for `parallel_scan`."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.parallel_scan import is_input_negligible
from jaxem.numerics.linalg import diagonal, matmul, orthonormalize, triangularize


class RiccatiMap(NamedTuple):
    """The map P ↦ A (P⁻¹ + Z Zᵀ)⁻¹ Aᵀ + U Uᵀ between predicted covariances.

    The square-root form follows Yaghoobi, Corenflos, Hassan and Särkkä (2022).

    Attributes:
        matrix: A.
        value: The lower triangular U.
        information_root: Z, of any rank.
    """

    matrix: Array
    value: Array
    information_root: Array

    def compose(self, earlier: Self) -> RiccatiMap:
        # Condition the earlier map's noise on this map's information, as in one step of the filter.
        k, information_root = len(self.matrix), self.information_root
        identity = jnp.eye(k, dtype=self.matrix.dtype)
        basis = orthonormalize(jnp.hstack([matmul(earlier.value.T, information_root), identity]))
        filtered_root = matmul(earlier.value, basis[:, k:].T)
        explained = matmul(information_root, basis[:, :k].T)
        unexplained = jnp.pad(information_root, ((0, 0), (0, k))) - matmul(explained, basis)

        noise_rows = jnp.hstack([matmul(self.matrix, filtered_root), self.value, 0 * identity])
        information_rows = jnp.hstack(
            [matmul(earlier.matrix.T, unexplained), earlier.information_root]
        )
        roots = jax.vmap(triangularize)(jnp.stack([noise_rows, information_rows]))
        closed_loop = matmul(self.matrix, identity - matmul(filtered_root, explained.T))
        return RiccatiMap(matmul(closed_loop, earlier.matrix), roots[0], roots[1])

    def are_all_constant(self) -> Array:
        return _is_covariance_negligible(self.matrix, jnp.sum(self.value**2, axis=2))


class CongruenceMap(NamedTuple):
    """The map P ↦ G P Gᵀ + `value`, where G is `matrix`."""

    matrix: Array
    value: Array

    def compose(self, earlier: Self) -> CongruenceMap:
        propagated = matmul(matmul(self.matrix, earlier.value), self.matrix.T)
        return CongruenceMap(matmul(self.matrix, earlier.matrix), self.value + propagated)

    def are_all_constant(self) -> Array:
        return _is_covariance_negligible(self.matrix, diagonal(self.value))


def _is_covariance_negligible(matrices: Array, variances: Array) -> Array:
    # A variance changes by eps² at most, which is below rounding error in any direction that a
    # covariance of this dtype resolves.
    return is_input_negligible(matrices, jnp.sqrt(variances), jnp.finfo(variances).eps)
