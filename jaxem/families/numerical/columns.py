"""The base of families of independent columns that supply only the log-density of one value."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.flags import Flags
from jaxem.core.params import Fixed
from jaxem.data.container import Data
from jaxem.families.base import FamilyTraits
from jaxem.families.columnwise import (
    IndependentColumns,
    ObservedValues,
    add_row_axis,
    reshape_to_columns,
)
from jaxem.families.dispersion import flag_narrow_components
from jaxem.families.numerical.base import NumericalFamily
from jaxem.utils.struct import PyTree


class NumericalColumns(IndependentColumns, NumericalFamily):
    """Independent columns with a numerical M-step."""

    traits = FamilyTraits(needs_rows=True)

    @abstractmethod
    def compute_log_density(self, params: Any, observations: ObservedValues) -> Array:
        """Return the log-density of each value. The leaves of `params` have shape ``(K, d, 1)``."""

    def measure_dispersion(self, params: Any) -> Array | None:
        """Return a variance without units, shape ``(K, d)``; None if no component can collapse."""
        return None

    def tabulate(self, params: PyTree, chunk: Data) -> Array:
        observations = self.get_observed_values(chunk)
        log_densities = self.compute_log_density(add_row_axis(params), observations)
        return jnp.sum(jnp.where(observations.is_observed, log_densities, 0), axis=1)

    def flags(self, params: PyTree, sizes: Array, fixed: Fixed) -> Flags:
        flags = super().flags(params, sizes, fixed)
        dispersions = self.measure_dispersion(jax.tree.map(reshape_to_columns, params))
        if dispersions is None or fixed:
            return flags
        return flags.replace(spurious=flag_narrow_components(dispersions, sizes))


def apply_censoring(
    observations: ObservedValues, log_density: Array, log_cdf: Array, log_survival: Array
) -> Array:
    """Return, for each value, the one of the three terms that its censoring selects."""
    if observations.chunk.censoring is None:
        return log_density
    censoring = observations.chunk.censoring.T[None]
    return jnp.where(censoring > 0, log_survival, jnp.where(censoring < 0, log_cdf, log_density))
