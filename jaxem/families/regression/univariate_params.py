"""The parameters of regressions of one column, and their space."""

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.geometry.base import Geometry
from jaxem.core.params import Fixed, Params
from jaxem.families.gaussian.floor import MAX_UNDERSHOOT
lazy from jaxem.families.regression.univariate import LinearRegression


class RegressionParams(Params):
    """The parameters of K regressions.

    Attributes:
        coefficients: Shape ``(K, 1 + p)``, the intercept first.
        variances: The residual variances, shape ``(K,)``.
    """

    coefficients: Array
    variances: Array


class RegressionGeometry(Geometry):
    """The coordinates are ln σ and the coefficients over σ, the residual standard deviation."""

    def __init__(self, family: LinearRegression) -> None:
        self.family = family

    def _drop_repeats(self, values: Array) -> Array:
        return values[:1] if self.family.tied else values

    def get_origin(self, step: RegressionParams) -> RegressionParams:
        zeros = jnp.zeros_like(step.coefficients)
        return RegressionParams(zeros, zeros[:, 0] + 1)

    def to_local_coordinates(
        self, origin: RegressionParams, params: RegressionParams
    ) -> RegressionParams:
        change = (params.coefficients - origin.coefficients) * lax.rsqrt(origin.variances)[:, None]
        log_scale_change = jnp.log(params.variances / origin.variances) / 2
        return RegressionParams(change, self._drop_repeats(log_scale_change))

    def from_local_coordinates(
        self, origin: RegressionParams, step: RegressionParams
    ) -> RegressionParams:
        change = step.coefficients * jnp.sqrt(origin.variances)[:, None]
        variances = origin.variances * jnp.exp(2 * step.variances)
        return RegressionParams(origin.coefficients + change, variances)

    def find_violations(self, params: RegressionParams) -> dict[str, Array]:
        variances = params.variances
        is_tie_violated = self.family.tied & jnp.any(
            jnp.abs(variances - variances[0]) > 1e-3 * variances
        )
        return {
            "variances must be positive": jnp.any(variances <= 0),
            "tied variances must all be equal": is_tie_violated,
        }

    def find_active_bounds(self, params: RegressionParams) -> RegressionParams:
        coefficient_mask = jnp.zeros(params.coefficients.shape, bool)
        return RegressionParams(
            coefficient_mask, self._drop_repeats(self.family.find_floored(params))
        )

    def is_singular(self, params: RegressionParams, fixed: Fixed) -> Array:
        return self.family.find_floored(params).any() & ("variances" not in fixed)

    def is_infeasible(self, params: RegressionParams, fixed: Fixed) -> Array:
        feasible = (
            params.variances >= self.family.compute_floor(params.coefficients) / MAX_UNDERSHOOT
        )
        return ~feasible.all() & ("variances" not in fixed)

    def to_internal(self, params: RegressionParams) -> RegressionParams:
        if (preconditioner := self.family.preconditioner) is None:
            return params
        coefficients = params.coefficients.at[:, 0].add(-preconditioner.mean)
        return params.replace(
            coefficients=preconditioner.whitening.to_internal(coefficients)
            if preconditioner.whitening
            else coefficients
        )

    def to_external(self, params: RegressionParams) -> RegressionParams:
        if (preconditioner := self.family.preconditioner) is None:
            return params
        coefficients = (
            preconditioner.whitening.to_external(params.coefficients)
            if preconditioner.whitening
            else params.coefficients
        )
        return params.replace(coefficients=coefficients.at[:, 0].add(preconditioner.mean))
