"""Structures that share the volume of a covariance and not its shape, or the reverse.

A column is *live* if some component's variance in it is above the floor. The structure is imposed
on the live columns, and the other columns stay on their floor.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families.covariance.base import (
    DiagonalCovariance,
    Structure,
    average_components,
    scale_components,
)
from jaxem.families.covariance.matrices import compute_log_normalizer
from jaxem.numerics.stationary_point import differentiate_stationary_point
from jaxem.utils.control import iterate_to_convergence


class NonConjugateCovariance(Structure):
    """A structure whose M-step is not an average, and which has no conjugate prior.

    The local coordinates of all the components form a single row.
    """

    @property
    def shares_volume(self) -> bool:
        """Whether the components have one determinant, but each its own shape."""
        return False

    def find_varying_columns(self, matrices: Array, noise: Array) -> Array:
        """Return a mask of the columns where some variance exceeds ``2 * noise``, as ``(1, d)``."""
        return jnp.any(self.algebra.diagonal(matrices) > 2 * noise, axis=0, keepdims=True)

    def replace_points(self, matrices: Array, old: Array, noise: Array) -> Array:
        """Replace each point mass in `matrices` by its matrix in `old`, shrunk to the floor.

        A point mass would otherwise distort a shared shape.
        """
        live = self.find_varying_columns(matrices, noise)
        is_point = jnp.all(self.algebra.diagonal(matrices) <= 2 * noise, axis=1) & live.any()
        ratios = 2 * jnp.max(
            jnp.where(live, self.algebra.of(old).compute_floor_ratios(noise), 0), axis=1
        )
        # A volume that tracked small changes of the floor would decrease the likelihood.
        shrunk = scale_components(lax.stop_gradient(jnp.where(ratios < 0.25, ratios, 1)), old)
        return jnp.where(is_point.reshape(-1, *[1] * (old.ndim - 1)), shrunk, matrices)

    def find_points(self, matrices: Array, noise: Array) -> Array:
        """Return a mask of the components whose variance is negligible in every live column.

        A variance in `matrices` is negligible if it is below 1e-4 of the largest in its column.
        """
        variances = self.algebra.diagonal(matrices)
        live = self.find_varying_columns(matrices, noise)
        negligible = variances < 1e-4 * variances.max(axis=0, keepdims=True)
        return jnp.all(negligible | ~live, axis=1) & live.any()

    def _scale_covariances(self, matrices: Array, log_scales: Array, live: Array) -> Array:
        """Return `matrices` with the `live` standard deviations multiplied by exp(`log_scales`)."""
        factors = jnp.where(live, jnp.exp(log_scales)[:, None], 1)
        return matrices * self.algebra.outer(factors, factors)

    def _find_pivot_index(self, live: Array) -> Array:
        """Return the packed index of the first `live` variance, which parametrises the volume."""
        (diagonal_indices,) = np.nonzero(np.equal(*self.algebra.entries(live.shape[1])))
        return jnp.asarray(diagonal_indices)[jnp.argmax(live)]


class EqualVolume(NonConjugateCovariance):
    """Covariances of one determinant."""

    @property
    def shares_volume(self) -> bool:
        return True

    def constrain(self, matrices: Array, counts: Array, old: Array, noise: Array) -> Array:
        factor, live = self.algebra.of(matrices), self.find_varying_columns(matrices, noise)
        log_scales = _average_live_columns(
            jnp.log(factor.scales / lax.stop_gradient(factor.scales[:1])), live
        )
        common_log_scale = jnp.log(average_components(jnp.exp(2 * log_scales), counts)) / 2
        # A singular estimate has no optimal shape. It stays on its floor, to be detected as a
        # collapse.
        singular = jnp.any(live & (factor.compute_floor_ratios(noise) > 0.5), axis=1)
        singular &= ~self.find_points(matrices, noise)
        return self._scale_covariances(
            matrices, jnp.where(singular, 0, common_log_scale - log_scales), live
        )

    def _order(self, live: Array) -> Array:
        """Return the permutation of the packed entries that swaps the pivot with entry 0."""
        pivot, size = self._find_pivot_index(live), len(self.algebra.entries(live.shape[1])[0])
        return jnp.arange(size).at[pivot].set(0).at[0].set(pivot)

    def _select_free_entries(self, entries: Array, origin: Array, noise: Array) -> Array:
        entries = entries[:, self._order(self.find_varying_columns(origin, noise))]
        return jnp.concatenate([entries[0, :1], entries[:, 1:].ravel()])[None]

    def from_local_coordinates(self, origin: Array, step: Array, noise: Array) -> Array:
        algebra, live, k = self.algebra, self.find_varying_columns(origin, noise), len(origin)
        order = self._order(live)
        is_live_variance = algebra.pack(algebra.from_diagonal(live.astype(step.dtype)))[
            :, order[1:]
        ]
        non_pivot_steps = step[0, 1:].reshape(k, len(order) - 1)
        log_scale_sums = jnp.sum(is_live_variance * non_pivot_steps, axis=1, keepdims=True)
        entries = jnp.hstack([step[:, :1] + (log_scale_sums[:1] - log_scale_sums), non_pivot_steps])
        return algebra.of(origin).from_local_coordinates(entries[:, order])

    def compute_constraint_residual(self, matrices: Array) -> Array:
        return jnp.ptp(jnp.log(self.algebra.of(matrices).scales).mean(axis=1))


class Proportional(NonConjugateCovariance):
    """Multiples of one matrix."""

    def improve(self, matrices: Array, counts: Array, old: Array, noise: Array) -> Array:
        """Return one coordinate-ascent step from `old`: optimal volumes, then the optimal shape."""
        algebra, live = self.algebra, self.find_varying_columns(matrices, noise)
        log_scales = (
            jnp.log(
                _average_live_columns(
                    algebra.diagonal(algebra.of(old[:1]).whiten_matrices(matrices)), live
                )
            )
            / 2
        )
        shape = average_components(self._scale_covariances(matrices, -log_scales, live), counts)
        return self._scale_covariances(shape, log_scales, live)

    def constrain(self, matrices: Array, counts: Array, old: Array, noise: Array) -> Array:
        inputs = lax.stop_gradient((matrices, counts))

        def step(old: Array) -> tuple[Array, Array]:
            new = self.improve(*inputs, old, noise)
            scales = jnp.sqrt(self.algebra.diagonal(new))
            return new, jnp.max(jnp.abs(new - old) / self.algebra.outer(scales, scales))

        optimum = iterate_to_convergence(step, lax.stop_gradient(old), 300)
        return attach_optimum_derivative(self, optimum, matrices, counts, noise)

    def _select_free_entries(self, entries: Array, origin: Array, noise: Array) -> Array:
        pivot = self._find_pivot_index(self.find_varying_columns(origin, noise))
        return jnp.concatenate([entries[0], entries[1:, pivot]])[None]

    def from_local_coordinates(self, origin: Array, step: Array, noise: Array) -> Array:
        live, size = self.find_varying_columns(origin, noise), step.size - (len(origin) - 1)
        log_scales = jnp.pad(step[0, size:] - step[0, self._find_pivot_index(live)], (1, 0))
        return self._scale_covariances(
            super().from_local_coordinates(origin, step[:, :size], noise), log_scales, live
        )

    def compute_constraint_residual(self, matrices: Array) -> Array:
        relative = self.algebra.of(matrices[:1]).whiten_matrices(matrices)
        diagonal = self.algebra.diagonal(relative)
        log_scales = -jnp.log(diagonal.mean(axis=1)) / 2
        identity = self.algebra.from_diagonal(jnp.ones_like(diagonal))
        return jnp.abs(self._scale_covariances(relative, log_scales, diagonal > 0) - identity).max()


class EqualVolumeDiagonal(EqualVolume, DiagonalCovariance):
    """Diagonal covariances of one determinant."""


class ProportionalDiagonal(Proportional, DiagonalCovariance):
    """Multiples of one diagonal matrix."""


def _average_live_columns(values: Array, live: Array) -> Array:
    """Return the mean of each row of `values` over the `live` columns, or all if none is live."""
    return jnp.mean(values, axis=1, where=live | ~live.any())


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_optimum_derivative(
    structure: Structure, best: Array, matrices: Array, counts: Array, noise: Array
) -> Array:
    """Return the solution `best`, implicitly differentiable in `matrices` and `counts`."""
    return best


@attach_optimum_derivative.defjvp
def _implicit_derivative_jvp(
    structure: Structure, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    optimum, noise = attach_optimum_derivative(structure, *primals), primals[3]
    zero = jnp.zeros_like(jax.eval_shape(structure.to_local_coordinates, optimum, optimum, noise))[
        0
    ]

    def apply_step(*inputs: Array) -> Array:
        step = differentiate_stationary_point(
            partial(_compute_mean_q, structure), zero, (optimum, noise, *inputs)
        )
        return structure.from_local_coordinates(optimum, step[None], noise)

    return optimum, jax.jvp(apply_step, primals[1:3], tangents[1:3])[1]


def _compute_mean_q(structure: Structure, step: Array, inputs: tuple[Array, ...]) -> Array:
    """Return Q per row for the covariances at the local coordinates `step` about the optimum."""
    optimum, noise, matrices, counts = inputs
    factor = structure.algebra.of(structure.from_local_coordinates(optimum, step[None], noise))
    distances = factor.diagonal(factor.whiten_matrices(matrices)).sum(axis=1)
    return average_components(compute_log_normalizer(factor) - distances / 2, counts)[0]
