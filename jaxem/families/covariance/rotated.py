"""Structures that are diagonal in rotated axes, and the table of all fourteen structures."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families.covariance.base import (
    DiagonalCovariance,
    Spherical,
    Structure,
    Tied,
    TiedDiagonal,
    TiedSpherical,
)
from jaxem.families.covariance.coupled import (
    EqualVolume,
    EqualVolumeDiagonal,
    NonConjugateCovariance,
    Proportional,
    ProportionalDiagonal,
    attach_optimum_derivative,
)
from jaxem.families.covariance.matrices import Dense
from jaxem.numerics import jacobi
from jaxem.numerics.jacobi import (
    compose_from_axes,
    compute_axis_variances,
    compute_principal_axes,
    rotate_into_axes,
)
from jaxem.numerics.linalg import matmul
from jaxem.utils.control import iterate_to_convergence


class VariableAxes(NonConjugateCovariance):
    """Each component has its own principal axes, with the structure `variances` along them."""

    rotates = True
    _shared = False

    def __init__(self, variances: Structure) -> None:
        self.variances = variances

    @property
    def shares_volume(self) -> bool:
        return isinstance(self.variances, EqualVolume)

    def _decompose(self, matrices: Array, noise: Array) -> tuple[Array, Array, Array]:
        """Return the principal axes of `matrices`, and the variances and floors along them.

        The axes are in order of decreasing variance, and axes on the floor `noise` come last.
        """
        axes = compute_principal_axes(matrices, self._shared)
        variances = Dense.diagonal(rotate_into_axes(axes, matrices))
        noise = compute_axis_variances(axes, noise)
        keys = jnp.where(variances > 2 * noise, variances, 0)
        keys = keys.sum(axis=0, keepdims=True) if self._shared else keys
        # Rank the axes by pairwise comparison, since a sort is slow to compile and to run.
        earlier = np.tri(keys.shape[1], k=-1, dtype=bool)[None]
        precedes = jnp.where(
            earlier, keys[:, None] >= keys[:, :, None], keys[:, None] > keys[:, :, None]
        )
        permutation = precedes.sum(axis=2, keepdims=True) == np.arange(keys.shape[1])[None, None]
        variances, noise = (
            jnp.where(permutation, a[:, :, None], 0).sum(axis=1) for a in (variances, noise)
        )
        return matmul(axes, permutation.astype(axes.dtype)), variances, lax.stop_gradient(noise)

    def constrain(self, matrices: Array, counts: Array, old: Array, noise: Array) -> Array:
        axes, variances, noise = self._decompose(matrices, noise)
        pooled = self.variances.pool(variances, counts)
        return compose_from_axes(axes, self.variances.constrain(pooled, counts, pooled, noise))

    def _compute_angle_scales(self, variances: Array) -> Array:
        """Return the angle in each plane that moves an elongated component by about its width."""
        row, column = np.tril_indices(variances.shape[1], -1)
        ratios = jnp.sqrt(variances[:, row] / variances[:, column])
        units = 2 / (ratios + 1 / ratios)
        return units.min(axis=0, keepdims=True) if self._shared else units

    def to_local_coordinates(self, origin: Array, matrices: Array, noise: Array) -> Array:
        decompositions = jax.vmap(self._decompose, (0, None))(jnp.stack([origin, matrices]), noise)
        (old_axes, axes), (old, variances), (noise, _) = decompositions
        units = self._compute_angle_scales(old)
        angles = jacobi.to_cayley_coordinates(old_axes[: len(units)], axes[: len(units)]) / units
        variance_step = self.variances.to_local_coordinates(old, variances, noise)
        return jnp.concatenate([variance_step.ravel(), angles.ravel()])[None]

    def from_local_coordinates(self, origin: Array, step: Array, noise: Array) -> Array:
        axes, variances, noise = self._decompose(origin, noise)
        units = self._compute_angle_scales(variances)
        variance_step, angles = jnp.split(step[0], [step.size - units.size])
        shape = jax.eval_shape(
            self.variances.to_local_coordinates, variances, variances, noise
        ).shape
        axes = jacobi.from_cayley_coordinates(
            axes[: len(units)], angles.reshape(units.shape) * units
        )
        return compose_from_axes(
            axes,
            self.variances.from_local_coordinates(variances, variance_step.reshape(shape), noise),
        )

    def find_active_bounds(self, origin: Array, floored: Array, noise: Array) -> Array:
        _, variances, noise = self._decompose(origin, noise)
        variance_bounds = self.variances.find_active_bounds(
            variances, variances <= 2 * noise, noise
        )
        return jnp.pad(variance_bounds.ravel(), (0, self._compute_angle_scales(variances).size))[
            None
        ]

    def compute_constraint_residual(self, matrices: Array) -> Array:
        # Compare three means of the eigenvalues, which are far cheaper than the eigenvalues.
        factor = Dense.of(matrices)
        geometric = 2 * jnp.log(factor.scales).mean(axis=1)
        arithmetic = jnp.log(Dense.diagonal(matrices).mean(axis=1))
        harmonic = -jnp.log(factor.precision_diagonal.mean(axis=1))
        log_means = jnp.stack([geometric, arithmetic, harmonic])
        is_scaled = isinstance(self.variances, Proportional)
        return jnp.ptp(log_means - log_means[:1] if is_scaled else log_means, axis=1).max()


class CommonAxes(VariableAxes):
    """The components share their principal axes, with the structure `variances` along them."""

    _shared = True

    def constrain(self, matrices: Array, counts: Array, old: Array, noise: Array) -> Array:
        optimum = self._solve(*lax.stop_gradient((matrices, counts, old)), noise)
        return attach_optimum_derivative(self, optimum, matrices, counts, noise)

    def _solve(self, matrices: Array, counts: Array, old: Array, noise: Array) -> Array:
        """Return the constrained covariances for the estimates `matrices`, by Jacobi sweeps."""

        def fit_variances(axes: Array, estimates: Array) -> Array:
            return self.variances.constrain(
                estimates, counts, estimates, compute_axis_variances(axes, noise)
            )

        def compute_cost(axes: Array) -> Array:
            variances = fit_variances(axes, Dense.diagonal(rotate_into_axes(axes, matrices)))
            return jnp.sum(counts[:, None] * jnp.log(variances))

        def step(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
            return jacobi.run_sweep(
                lambda estimates: counts[:, None] / fit_variances(state[0], estimates), True, state
            )

        # There can be several minima. A start that is no worse than the old axes keeps EM monotone.
        guesses = jnp.stack([old, Tied().pool(matrices, counts)])
        starts = jax.vmap(lambda guess: compute_principal_axes(guess, True))(guesses)
        axes = starts[jnp.argmin(jax.vmap(compute_cost)(starts))]
        axes, rotated_matrices = iterate_to_convergence(
            step, (axes, rotate_into_axes(axes, matrices)), 500
        )
        return compose_from_axes(axes, fit_variances(axes, Dense.diagonal(rotated_matrices)))

    def compute_constraint_residual(self, matrices: Array) -> Array:
        # Matrices share their axes if they commute.
        pairs = matrices, jnp.roll(matrices, 1, axis=0)
        products, scales = matmul(*pairs), [jnp.sqrt(Dense.diagonal(a)) for a in pairs]
        sizes = Dense.outer(*scales) * jnp.sum(scales[0] * scales[1], axis=1)[:, None, None]
        commutator_size = jnp.max(jnp.abs(products - products.mT) / sizes)
        if self.shares_volume:
            return jnp.maximum(commutator_size, EqualVolume().compute_constraint_residual(matrices))
        return commutator_size


# The letters say whether volume, shape and orientation are Equal, Variable or the Identity's.
DIAGONAL_STRUCTURES: dict[str, Structure] = {
    "EII": TiedSpherical(),
    "VII": Spherical(),
    "EEI": TiedDiagonal(),
    "VEI": ProportionalDiagonal(),
    "EVI": EqualVolumeDiagonal(),
    "VVI": DiagonalCovariance(),
}

STRUCTURES: dict[str, Structure] = DIAGONAL_STRUCTURES | {
    "EEE": Tied(),
    "VEE": Proportional(),
    "EVE": CommonAxes(DIAGONAL_STRUCTURES["EVI"]),
    "VVE": CommonAxes(DIAGONAL_STRUCTURES["VVI"]),
    "EEV": VariableAxes(DIAGONAL_STRUCTURES["EEI"]),
    "VEV": VariableAxes(DIAGONAL_STRUCTURES["VEI"]),
    "EVV": EqualVolume(),
    "VVV": Structure(),
}

COVARIANCES = tuple(STRUCTURES)
"""The fourteen structures of Celeux and Govaert (1995), by their names in mclust."""

STRUCTURE_CODES = {"full": "VVV", "tied": "EEE", "diagonal": "VVI", "spherical": "VII"}
STRUCTURE_CODES |= {name: name for name in COVARIANCES}


def count_covariances(covariance: str, k: int, d: int) -> int:
    """Return the number of free parameters of `covariance` for `k` components, `d` columns."""
    pairs = zip(STRUCTURE_CODES[covariance], (1, d - 1, d * (d - 1) // 2), strict=True)
    return sum({"I": 0, "E": 1, "V": k}[letter] * size for letter, size in pairs)
