"""The smallest variances of Gaussian components that exceed rounding error."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.params import Fixed
from jaxem.families.covariance.coupled import NonConjugateCovariance
from jaxem.families.covariance.matrices import Dense
from jaxem.families.covariance.rotated import STRUCTURE_CODES
from jaxem.families.gaussian.kernels import GaussianParams
from jaxem.numerics.linalg import symmetrize
from jaxem.utils.control import batch_any
lazy from jaxem.families.gaussian.family import Gaussian

# An accelerated step may take a variance below its floor by this factor. The M-step does not raise
# such a variance back to the floor.
MAX_UNDERSHOOT = 4


class VarianceFloor:
    """The lower bound on each conditional variance of a `Gaussian` family.

    `noise` always stands for the floor of each component and column, of shape ``(K, d)``.
    """

    def __init__(self, family: Gaussian) -> None:
        self.family = family
        self.structure = family.structure
        self.preconditioner = family.preconditioner

    def compute_from_moments(self, means: Array, variances: Array) -> Array:
        """Return the variance floors: the smallest variances that exceed rounding error."""
        info = jnp.finfo(means.dtype)
        eps, min_variance = float(info.eps), 1000 * float(info.tiny)
        noise = 32 * eps * variances + (2 * eps * means) ** 2 + min_variance
        return lax.stop_gradient(
            noise if self.preconditioner is None else noise + self.preconditioner.floor[None]
        )

    def compute(self, params: GaussianParams) -> Array:
        """Return the variance floor of each component and column of `params`, shape ``(K, d)``."""
        return self.compute_from_moments(
            params.means, self.structure.algebra.diagonal(self.family.matrices(params))
        )

    def compute_minimum(self, params: GaussianParams) -> Array:
        """Return the lowest floor that the M-step can give each variance, ``(K or 1, d)``."""
        noise = self.structure.pool(self.compute(params), jnp.ones_like(params.means[:, 0]))
        return (
            noise.min(axis=0, keepdims=True)
            if isinstance(self.structure, NonConjugateCovariance)
            else noise
        )

    def compute_collapse_threshold(self, params: GaussianParams) -> Array:
        """Return how far a shared shape or volume can raise the variance floors of `params`."""
        return 4 * self.compute(params) + 100 * self.compute_from_moments(
            params.means, 0 * params.means
        )

    @property
    def _level_floor(self) -> Array | None:
        """`Preconditioner.level_floor` as ``(1, d)``, unless the structure shares variances."""
        shares_variances = STRUCTURE_CODES[self.family.covariance] not in ("VVV", "VVI")
        if self.preconditioner is None or shares_variances:
            return None
        return self.preconditioner.level_floor[None]

    def apply_level_floor(self, matrices: Array, old: Array) -> Array:
        """Raise the variances in `matrices` to the level floor, or to those in `old` if lower."""
        if (level_floor := self._level_floor) is None:
            return matrices
        algebra = self.structure.algebra
        shortfall = jnp.minimum(level_floor, algebra.diagonal(old)) - algebra.diagonal(matrices)
        return matrices + algebra.from_diagonal(lax.stop_gradient(jnp.maximum(shortfall, 0)))

    def apply(self, matrices: Array, params: GaussianParams, noise: Array) -> Array:
        """Return `matrices` floored such that the step from `params` keeps EM monotone."""
        if self.structure.algebra is Dense:
            # Fused multiply-adds round the two triangles differently, and cancellation magnifies
            # the asymmetry.
            matrices = symmetrize(lax.optimization_barrier(matrices))
        matrices = self.apply_level_floor(matrices, self.family.matrices(params))
        shortfall = self._compute_shortfall(matrices, noise)
        raise_to_floor = partial(self._raise_to_floor, matrices, shortfall, params, noise)
        return lax.cond(batch_any(shortfall > 0), raise_to_floor, lambda: matrices)

    def _raise_to_floor(
        self, matrices: Array, shortfall: Array, params: GaussianParams, noise: Array
    ) -> Array:
        """Add `shortfall` to the diagonals of `matrices`, as far as that keeps EM monotone."""
        algebra = self.structure.algebra
        old, factor = self.family.matrices(params), self.family.factor(params)
        ratios = lax.stop_gradient(factor.compute_floor_ratios(noise))
        on_floor = (shortfall > 0) & (ratios > 0.5)
        # Never raise a variance that is already below the floor. A shared shape averages the
        # components' floors, so a variance may be far below its own component's floor.
        limit = np.inf if isinstance(self.structure, NonConjugateCovariance) else MAX_UNDERSHOOT
        undershoot = lax.stop_gradient(factor.scales**2 * (ratios - 1))
        undershoot = jnp.where((ratios > 1) & (ratios <= limit), undershoot, 0)
        # Through the old slopes, `undershoot` includes the floors of earlier columns. If the slopes
        # vanish, it can exceed the new floor, so keep the old ratio to the column's own floor.
        min_increment = lax.stop_gradient(
            noise / jnp.maximum(ratios, 1) - algebra.diagonal(matrices)
        )
        increment = jnp.maximum(shortfall - undershoot, jnp.clip(min_increment, 0, shortfall))
        new = matrices + algebra.from_diagonal(increment)
        if algebra is not Dense:
            return new
        # The determinant of a floored matrix has few correct digits, so a change at the level of
        # rounding could lower the likelihood by whole nats.
        scales = jnp.sqrt(128 * float(jnp.finfo(new.dtype).eps) * algebra.diagonal(old))
        unchanged = jnp.all(jnp.abs(new - old) <= algebra.outer(scales, scales), axis=(1, 2))
        unchanged &= on_floor.any(axis=1) & jnp.all(on_floor == (shortfall > 0), axis=1)
        return jnp.where(unchanged[:, None, None], lax.stop_gradient(old - new) + new, new)

    def raise_conditional_variances(self, matrices: Array, noise: Array) -> Array:
        """Raise the conditional variances of `matrices` that are below the floor `noise` to it.

        A matrix that is above the floor is returned exactly unchanged.
        """
        shortfall = self._compute_shortfall(matrices, noise)
        return matrices + self.structure.algebra.from_diagonal(shortfall)

    def _compute_shortfall(self, matrices: Array, noise: Array) -> Array:
        """Return how far each conditional variance is below the floor `noise`, as ``(K, d)``."""
        shortfall = self.structure.algebra.compute_shortfall(matrices, noise)
        # In a column where every component has zero variance, unequal floors would determine the
        # responsibilities.
        all_floored = shortfall.min(0, keepdims=True) > 0
        all_floored &= True if self.preconditioner is None else self.preconditioner.null[None]
        return jnp.where(all_floored, shortfall.max(0, keepdims=True), shortfall)

    def find_floored(self, params: GaussianParams) -> Array:
        """Return a mask of the conditional variances of `params` on their floor, ``(K, d)``."""
        noise = (
            self.compute_collapse_threshold(params)
            if isinstance(self.structure, NonConjugateCovariance)
            else self.compute(params)
        )
        noise = self.structure.pool(noise, jnp.ones_like(params.means[:, 0]))
        floored = ~(self.family.factor(params).compute_floor_ratios(noise) < 0.5)
        if (level_floor := self._level_floor) is None:
            return floored
        return floored | (
            self.structure.algebra.diagonal(self.family.matrices(params)) < 2 * level_floor
        )

    def find_singular_axes(self, params: GaussianParams, fixed: Fixed) -> Array:
        """Return a mask of the conditional variances on their floor although the data vary.

        The mask has shape ``(K, d)``, and is all False if the covariances are in `fixed`.
        """
        floored = self.find_floored(params) & ("covariances" not in fixed)
        if isinstance(structure := self.structure, NonConjugateCovariance):
            # With a shared shape, a point mass may reach the floor in only one column.
            is_point_mass = structure.find_points(
                self.family.matrices(params), self.compute_collapse_threshold(params)
            )
            floored |= (is_point_mass & floored.any(axis=1))[:, None]
        return (
            floored
            if self.preconditioner is None
            else floored & ~self.preconditioner.redundant[None]
        )
