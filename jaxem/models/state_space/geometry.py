"""The parameter space of a state-space model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.geometry.base import Geometry
from jaxem.core.params import get_named_leaves
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.regression.multivariate import LinearGeometry, LinearParams
from jaxem.models.state_space import params as ssm_params
from jaxem.models.state_space.params import (
    PARTS,
    SSMParams,
    Values,
    build_regression,
    split_regression,
)
lazy from jaxem.models.state_space.base import StateSpace


class StateSpaceGeometry(Geometry):
    """The space of `SSMParams`.

    Each coefficient is measured in standard deviations of its equation's noise, per typical change
    in its regressor.
    """

    def __init__(self, model: StateSpace) -> None:
        self.model = model

    def _map_parts(
        self, function: Callable[..., LinearParams], template: Any, *trees: Values
    ) -> SSMParams:
        """Map `function(noise, units, *regressions)` over the parts, shaped like `template`."""
        origin, results = trees[0], Values()
        noises = self.model.get_noise_models(origin)
        transition_covariance = noises["transitions"].matrices(
            build_regression(origin, "transitions").noise
        )
        state_scales = jnp.sqrt(
            noises["transitions"].structure.algebra.diagonal(transition_covariance)[0]
        )
        block_scales = {"matrix": state_scales} | (
            {} if self.model.covariate_scales is None else {"inputs": self.model.covariate_scales}
        )
        for part in PARTS:
            units = ssm_params.broadcast_over_blocks(
                origin,
                part,
                lambda name: block_scales.get(
                    name.partition(".")[2], jnp.ones_like(state_scales[0])
                ),
            )
            regressions = (build_regression(values, part) for values in trees)
            results |= split_regression(
                origin, part, function(noises[part], units[None, None], *regressions)
            )
        return SSMParams.of({name: results[name] for name in get_named_leaves(template)})

    def _compute_local_coordinates(
        self, template: Any, origin: Values, values: Values
    ) -> SSMParams:
        def compute_part_step(
            noise: Gaussian, units: Array, *regressions: LinearParams
        ) -> LinearParams:
            step = LinearGeometry(noise).to_local_coordinates(*regressions)
            return step.replace(coefficients=step.coefficients * units)

        return self._map_parts(compute_part_step, template, origin, values)

    def _apply_local_step(self, origin: Values, step: SSMParams) -> SSMParams:
        def apply_part_step(
            noise: Gaussian, units: Array, regression: LinearParams, step: LinearParams
        ) -> LinearParams:
            return LinearGeometry(noise).from_local_coordinates(
                regression, step.replace(coefficients=step.coefficients / units)
            )

        step_shapes = jax.eval_shape(
            self._compute_local_coordinates, SSMParams.of(origin), origin, origin
        )
        return self._map_parts(
            apply_part_step,
            step,
            origin,
            jax.tree.map(jnp.zeros_like, get_named_leaves(step_shapes)) | get_named_leaves(step),
        )

    def _get_origin_params(self, template: SSMParams) -> Values:
        """Return the origin of unconstrained coordinates: zero coefficients, unit covariances."""
        values = self.model.get_values(template)
        noises, standard = self.model.get_noise_models(values), Values()
        for part in PARTS:
            standard |= split_regression(
                values,
                part,
                LinearGeometry(noises[part]).get_origin(build_regression(values, part)),
            )
        return {name: standard[name] for name in values}

    def unconstrain(self, params: SSMParams) -> SSMParams:
        return self._compute_local_coordinates(
            params, self._get_origin_params(params), self.model.get_values(params)
        )

    def constrain(self, coordinates: SSMParams) -> SSMParams:
        return self._apply_local_step(self._get_origin_params(coordinates), coordinates)

    def to_local_coordinates(self, origin: SSMParams, params: SSMParams) -> SSMParams:
        return self._compute_local_coordinates(
            origin, self.model.get_values(origin), self.model.get_values(params)
        )

    def from_local_coordinates(self, origin: SSMParams, step: SSMParams) -> SSMParams:
        return self._apply_local_step(self.model.get_values(origin), step)

    def find_active_bounds(self, params: SSMParams) -> SSMParams:
        return self._map_parts(
            lambda noise, _, regression: LinearGeometry(noise).find_active_bounds(regression),
            params,
            self.model.get_values(params),
        )

    def find_dimensionless(self, params: SSMParams) -> SSMParams:
        bounds = get_named_leaves(self.find_active_bounds(params))
        return SSMParams.of({n: jnp.full(b.shape, "covariance" in n) for n, b in bounds.items()})

    def to_internal(self, params: SSMParams) -> SSMParams:
        return SSMParams.of(
            self.model.convert_emissions(get_named_leaves(params), to_internal=True)
        )

    def to_external(self, params: SSMParams) -> SSMParams:
        return SSMParams.of(
            self.model.convert_emissions(get_named_leaves(params), to_internal=False)
        )

    def find_violations(self, params: SSMParams) -> dict[str, Array]:
        values = self.model.get_values(params)
        return {
            message.replace("covariances", f"{part}.covariance"): violated
            for part, noise in self.model.get_noise_models(values).items()
            for message, violated in noise.geometry.find_violations(
                build_regression(values, part).noise
            ).items()
            if f"{part}.covariance" in values
        }
