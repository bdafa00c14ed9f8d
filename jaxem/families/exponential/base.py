"""What the Poisson, exponential and gamma families share."""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem import priors
from jaxem.core.params import Fixed
from jaxem.data.container import Data
from jaxem.data.subsamples import compute_column_quantiles, subsample
from jaxem.families.columnwise import Columnwise, add_row_axis, reshape_to_columns
from jaxem.families.covariance.matrices import Diagonal
from jaxem.families.residuals import Residuals, build_residuals


class RateFamily(Columnwise):
    """A family whose parameters include `rates`, which may have a gamma prior."""

    prior: priors.Gamma | None = None

    def __post_init__(self) -> None:
        priors.check_prior(self.prior, priors.Gamma, self)

    def log_prior(self, params: Any) -> Array | float:
        if self.prior is None:
            return 0.0
        return self.prior.log_density(reshape_to_columns(params.rates))


class Deviances(NamedTuple):
    """Residuals with nearly Gaussian tails, however skewed a component is.

    Attributes:
        centres: The value on which each component can become a point mass, ``(K, d, 1)``.
        scales: The standard deviation of the Gaussian with the component's peak density.
        residuals: The deviance residuals, in units of `scales`; shape ``(K, d, rows)``.
    """

    centres: Array
    scales: Array
    residuals: Array


class ContinuousRateFamily(RateFamily):
    """A continuous family whose first parameter diverges on a point mass."""

    @abstractmethod
    def compute_deviances(self, params: Any, x: Array) -> Deviances:
        """Return the `Deviances` of `x`, of shape ``(1, d, rows)``."""

    def compute_residuals(self, params: Any, chunk: Data, fixed: Fixed) -> Residuals:
        name, at_bound = next(iter(vars(self.geometry.find_active_bounds(params)).items()))
        is_singular = reshape_to_columns(at_bound) & (name not in fixed)
        x = self.get_observed_values(chunk).x
        centres, scales, residuals = self.compute_deviances(add_row_axis(params), x)
        differences = jnp.where(is_singular[:, :, None], x - centres, scales * residuals)
        return build_residuals(differences, Diagonal(scales[:, :, 0]), is_singular, chunk)


def compute_lower_quantiles(data: Data) -> Array:
    """Return the 5% quantile of each column's positive values in `data`.

    A prior on this scale does not dominate any component.
    """
    sample = subsample(data, 4096)
    values = compute_column_quantiles(
        jnp.where(sample.x > 0, sample.x, jnp.nan), sample.weights, 0.05
    )
    return jnp.nan_to_num(values, nan=1)
