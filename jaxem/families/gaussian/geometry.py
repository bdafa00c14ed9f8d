"""The parameter space of Gaussian components."""

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.geometry.base import Geometry
from jaxem.core.params import Fixed
from jaxem.families.covariance.matrices import Dense
from jaxem.families.gaussian.floor import MAX_UNDERSHOOT
from jaxem.families.gaussian.kernels import GaussianParams
lazy from jaxem.families.gaussian.family import Gaussian


class GaussianGeometry(Geometry):
    """Means and covariances, with coordinates in each component's own standard deviations."""

    def __init__(self, family: Gaussian) -> None:
        self.family = family
        self.structure = family.structure
        self.preconditioner = family.preconditioner
        self.floor = family.floor

    def get_origin(self, step: GaussianParams) -> GaussianParams:
        identity = self.structure.algebra.from_diagonal(jnp.ones_like(step.means))
        return GaussianParams(jnp.zeros_like(step.means), self.structure.store(identity))

    def to_local_coordinates(
        self, origin: GaussianParams, params: GaussianParams
    ) -> GaussianParams:
        means = self.family.factor(origin).whiten((params.means - origin.means)[..., None])[..., 0]
        matrix_pair = self.family.matrices(origin), self.family.matrices(params)
        return GaussianParams(
            means,
            self.structure.to_local_coordinates(*matrix_pair, self.floor.compute(origin)),
        )

    def from_local_coordinates(
        self, origin: GaussianParams, step: GaussianParams
    ) -> GaussianParams:
        means = origin.means + self.family.factor(origin).unwhiten(step.means[..., None])[..., 0]
        old = self.family.matrices(origin)
        matrices = self.structure.from_local_coordinates(
            old, step.covariances, self.floor.compute(origin)
        )
        return GaussianParams(
            means, self.structure.store(self.floor.apply_level_floor(matrices, old))
        )

    def find_violations(self, params: GaussianParams) -> dict[str, Array]:
        factor = self.family.factor(params)
        violations = self.structure.violations(params.covariances)
        violations["covariances must be positive definite"] = ~jnp.all(factor.scales > 0)
        residual = self.structure.compute_constraint_residual(self.family.matrices(params))
        if residual is not None:
            # A fit does not constrain directions of zero variance, such as a column of zeros.
            zero_columns = jnp.all(params.means == 0, axis=0, keepdims=True).astype(residual.dtype)
            noise = (
                self.floor.compute(params)
                + zero_columns * float(jnp.finfo(residual.dtype).eps) ** 2
            )
            violated = (residual > 2e-3) & (factor.compute_floor_ratios(noise).max() < 3e-4)
            violations[f"covariances must have the structure {self.family.covariance}"] = violated
        return violations

    def find_active_bounds(self, params: GaussianParams) -> GaussianParams:
        floored = self.floor.find_floored(params)
        bounds = self.structure.find_active_bounds(
            self.family.matrices(params), floored, self.floor.compute(params)
        )
        return GaussianParams(jnp.zeros_like(floored), bounds)

    def is_singular(self, params: GaussianParams, fixed: Fixed) -> Array:
        return self.floor.find_singular_axes(params, fixed).any()

    def is_infeasible(self, params: GaussianParams, fixed: Fixed) -> Array:
        if "covariances" in fixed:
            return jnp.array(False)
        noise = self.floor.compute_minimum(params)
        infeasible = ~(self.family.factor(params).compute_floor_ratios(noise) <= MAX_UNDERSHOOT)
        return jnp.any(
            infeasible
            if self.preconditioner is None
            else infeasible & ~self.preconditioner.null[None]
        )

    def to_internal(self, params: GaussianParams) -> GaussianParams:
        if self.preconditioner is None:
            return params
        params = GaussianParams(*self.preconditioner.to_internal(params.means, params.covariances))
        # A point mass from a fit with a different floor would make the objective appear to decrease
        # in the first step.
        algebra, matrices = self.structure.algebra, self.family.matrices(params)
        variances, floor = algebra.diagonal(matrices), self.floor.compute_minimum(params)
        shortfall = jnp.where(MAX_UNDERSHOOT * variances < floor, floor - variances, 0)
        stored = self.structure.store(
            matrices + algebra.from_diagonal(lax.stop_gradient(shortfall))
        )
        params = params.replace(covariances=stored)
        if self.preconditioner.shift is None and self.preconditioner.dependent is None:
            return params
        # Initial parameters below the floor of a redundant column would have that effect too.
        floor = jnp.broadcast_to(
            jnp.where(self.preconditioner.redundant, self.preconditioner.floor, 0),
            params.means.shape,
        )
        stored = self.structure.store(
            self.floor.raise_conditional_variances(self.family.matrices(params), floor)
        )
        return params.replace(covariances=stored)

    def to_external(self, params: GaussianParams) -> GaussianParams:
        if self.preconditioner is None:
            return params
        means, covariances = self.preconditioner.to_external(params.means, params.covariances)
        if self.preconditioner.matrix is None:
            return GaussianParams(means, covariances)
        # A variance that preconditioning resolves may be below rounding error in the data's
        # coordinates.
        unpreconditioned = self.family.replace(preconditioner=None)
        noise = unpreconditioned.floor.compute_from_moments(0 * means, Dense.diagonal(covariances))
        return GaussianParams(
            means, unpreconditioned.floor.raise_conditional_variances(covariances, noise)
        )
