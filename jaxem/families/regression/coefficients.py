"""The parameter spaces of regression coefficients, which a fit holds for whitened covariates."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxem.core.geometry.arrays import Real
from jaxem.families.regression.design import Whitening


class Coefficients(Real):
    """An intercept and slopes on the last axis.

    Args:
        whitening: The whitening of the covariates in a prepared model, or None.
        tied: The indices of the coefficients that all the components share. The first component
            holds their coordinates.
    """

    def __init__(self, whitening: Whitening | None, tied: Sequence[int] = ()) -> None:
        self.whitening, self.tied = whitening, np.array(tied, int)

    def _tie(self, values: Array) -> Array:
        if not self.tied.size:
            return values
        return jnp.where(self.find_unused(values), values[:1], values)

    def to_local_coordinates(self, origin: Array, params: Array) -> Array:
        return jnp.where(self.find_unused(params), 0, params - origin)

    def from_local_coordinates(self, origin: Array, step: Array) -> Array:
        return origin + self._tie(step)

    def find_unused(self, step: Array) -> NDArray[np.bool_]:
        is_copy = np.zeros(step.shape, bool)
        if self.tied.size:
            is_copy[1:, self.tied] = True
        return is_copy

    def find_violations(self, params: Array) -> dict[str, Array]:
        if not self.tied.size:
            return {}
        is_tied = jnp.isclose(params, self._tie(params), 1e-5, 0).all()
        return {"each tied slope in {name} must be equal in all the components": ~is_tied}

    def to_internal(self, params: Array) -> Array:
        return (
            params if self.whitening is None else self._convert(self.whitening.to_internal, params)
        )

    def to_external(self, params: Array) -> Array:
        return (
            params if self.whitening is None else self._convert(self.whitening.to_external, params)
        )

    def _convert(self, convert: Callable[[Array], Array], params: Array) -> Array:
        return self._tie(convert(params.reshape(-1, params.shape[-1])).reshape(params.shape))


class LogOdds(Coefficients):
    """The coefficients of each category, on the last two axes. Those of category 0 are zero."""

    @staticmethod
    def _prepend_reference(step: Array) -> Array:
        return jnp.pad(step, [(0, 0)] * (step.ndim - 2) + [(1, 0), (0, 0)])

    def get_origin(self, step: Array) -> Array:
        return self._prepend_reference(jnp.zeros_like(step))

    def to_local_coordinates(self, origin: Array, params: Array) -> Array:
        return (params - origin)[..., 1:, :]

    def from_local_coordinates(self, origin: Array, step: Array) -> Array:
        return origin + self._prepend_reference(step)

    def find_violations(self, params: Array) -> dict[str, Array]:
        message = "{name} must be zero for the reference, component 0"
        return {message: jnp.any(params[..., 0, :] != 0)}
