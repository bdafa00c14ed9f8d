"""The parameter space of factor analysers."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.geometry.base import Geometry
from jaxem.core.params import Fixed
from jaxem.families.factor import orientation
from jaxem.families.factor.params import FactorAnalyzerParams
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
lazy from jaxem.families.factor.family import FactorAnalyzer


class FactorGeometry(Geometry):
    """Coordinates in standard deviations of the noise. Rotations are symmetries."""

    def __init__(self, family: FactorAnalyzer) -> None:
        self.family = family

    def get_origin(self, step: FactorAnalyzerParams) -> FactorAnalyzerParams:
        ones = self.family.structure.store(jnp.ones_like(step.means))
        return jax.tree.map(jnp.zeros_like, step).replace(uniquenesses=ones)

    def to_local_coordinates(
        self, origin: FactorAnalyzerParams, params: FactorAnalyzerParams
    ) -> FactorAnalyzerParams:
        old = self.family.variances(origin)
        return FactorAnalyzerParams(
            (params.means - origin.means) * lax.rsqrt(old),
            self._divide_by_noise(params.loadings - origin.loadings, origin),
            self.family.structure.drop_repeats(jnp.log(self.family.variances(params) / old) / 2),
        )

    def from_local_coordinates(
        self, origin: FactorAnalyzerParams, step: FactorAnalyzerParams
    ) -> FactorAnalyzerParams:
        old = self.family.variances(origin)
        min_variances = self.family.compute_min_uniquenesses(origin)
        scales, variances = jnp.sqrt(old), old * jnp.exp(2 * step.uniquenesses)
        return FactorAnalyzerParams(
            origin.means + scales * step.means,
            origin.loadings + scales[:, :, None] * step.loadings,
            self.family.structure.store(
                jnp.where(variances < min_variances, min_variances, variances)
            ),
        )

    def find_violations(self, params: FactorAnalyzerParams) -> dict[str, Array]:
        violations = self.family.structure.violations(params.uniquenesses)
        return violations | {"uniquenesses must be positive": jnp.any(params.uniquenesses <= 0)}

    def find_active_bounds(self, params: FactorAnalyzerParams) -> FactorAnalyzerParams:
        floored = self.family.structure.drop_repeats(self.family.find_floored(params))
        return super().find_active_bounds(params).replace(uniquenesses=floored)

    def get_vanishing(self, params: FactorAnalyzerParams) -> list[Array]:
        columns = self.family.kernel(params, None).basis.columns
        return [linalg.diagonal(linalg.cholesky(matmul(columns, columns.mT))[0]) ** 2]

    def is_singular(self, params: FactorAnalyzerParams, fixed: Fixed) -> Array:
        return jnp.any(self.family.find_singular_columns(params, fixed))

    def is_infeasible(self, params: FactorAnalyzerParams, fixed: Fixed) -> Array:
        return jnp.array(False)  # `from_local_coordinates` and the M-step enforce the floor.

    def count_symmetries(self, params: FactorAnalyzerParams, fixed: Fixed) -> int:
        k, _, q = params.loadings.shape
        return 0 if "loadings" in fixed else k * q * (q - 1) // 2

    def project_onto_symmetries(
        self, params: FactorAnalyzerParams, step: FactorAnalyzerParams
    ) -> FactorAnalyzerParams:
        rotation = orientation.project_onto_rotations(
            self._divide_by_noise(params.loadings, params), step.loadings
        )
        return super().project_onto_symmetries(params, step).replace(loadings=rotation)

    def canonicalize(self, params: FactorAnalyzerParams) -> FactorAnalyzerParams:
        loadings = params.loadings
        loadings = matmul(
            loadings,
            orientation.compute_principal_rotations(self._divide_by_noise(loadings, params)),
        )
        standard_deviations = jnp.sqrt(jnp.sum(loadings**2, axis=2) + self.family.variances(params))
        return params.replace(
            loadings=loadings
            * orientation.compute_column_signs(loadings / standard_deviations[:, :, None])
        )

    def align(
        self, params: FactorAnalyzerParams, reference: FactorAnalyzerParams
    ) -> FactorAnalyzerParams:
        scaled_loadings = (
            self._divide_by_noise(source.loadings, reference) for source in (params, reference)
        )
        return params.replace(
            loadings=matmul(params.loadings, orientation.solve_procrustes(*scaled_loadings))
        )

    def _divide_by_noise(self, loadings: Array, params: FactorAnalyzerParams) -> Array:
        """Return `loadings` divided by the noise standard deviations of `params`."""
        return loadings * lax.rsqrt(self.family.variances(params))[:, :, None]

    def to_internal(self, params: FactorAnalyzerParams) -> FactorAnalyzerParams:
        if (preconditioner := self.family.preconditioner) is None:
            return params
        return params.replace(means=params.means - preconditioner.shift[None])

    def to_external(self, params: FactorAnalyzerParams) -> FactorAnalyzerParams:
        if (preconditioner := self.family.preconditioner) is None:
            return params
        return params.replace(means=params.means + preconditioner.shift[None])
