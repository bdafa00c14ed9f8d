"""Rubin's rules: one inference from the analyses of several imputations."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
lazy from scipy.special import stdtrit

from jaxem.core.captions import format_array
from jaxem.data.arrays import as_numbers, check_level
from jaxem.numerics.special import safe_divide
from jaxem.utils.control import is_traced
from jaxem.utils.struct import Struct


class Pooled(Struct):
    """The pooled result of m imputations. Each field has the shape of one estimate.

    Attributes:
        estimate: The mean over the imputations.
        standard_error: The square root of the within-imputation variance plus (1 + 1/m) times the
            between-imputation variance.
        degrees_of_freedom: The degrees of freedom of the estimate's t distribution (Barnard and
            Rubin 1999).
        missing_information: The fraction of information that is lost to the missing values.
    """

    estimate: Array
    standard_error: Array
    degrees_of_freedom: Array
    missing_information: Array

    def interval(self, level: float = 0.95) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the lower and upper confidence limits with coverage `level`. Eager only."""
        check_level(level)
        quantile = stdtrit(np.asarray(self.degrees_of_freedom, float), (1 + level) / 2)
        centre, half_width = np.asarray(self.estimate), quantile * np.asarray(self.standard_error)
        return centre - half_width, centre + half_width

    def __repr__(self) -> str:
        if is_traced(self) or not hasattr(self.estimate, "size"):
            return f"Pooled(estimate={self.estimate}, ...)"
        lines = (f"  {name.replace('_', ' ')}: {format_array(a)}" for name, a in vars(self).items())
        return "\n".join(["Pooled:", *lines])


def pool(estimates: Any, variances: Any, *, degrees_of_freedom: float = np.inf) -> Pooled:
    """Combine the analyses of m imputations (Rubin 1987).

    Args:
        estimates: The estimates from each imputation, along the first axis.
        variances: The squared standard errors, in the shape of `estimates`.
        degrees_of_freedom: The degrees of freedom of the analysis with complete data.
    """
    estimates, variances = as_numbers(estimates, "estimates"), as_numbers(variances, "variances")
    if estimates.shape != variances.shape or estimates.ndim == 0 or len(estimates) < 2:
        raise ValueError(
            f"estimates has shape {estimates.shape} and variances {variances.shape}; give both "
            "the same shape, with at least 2 imputations on the first axis."
        )
    if not is_traced(variances) and (variances < 0).any():
        raise ValueError("variances must not be negative.")
    if not is_traced(degrees_of_freedom) and not np.all(np.asarray(degrees_of_freedom) > 0):
        raise ValueError(f"degrees_of_freedom must be positive, but is {degrees_of_freedom}.")
    m, within = len(estimates), jnp.asarray(variances.mean(axis=0))
    between = jnp.asarray((1 + 1 / m) * estimates.var(axis=0, ddof=1))
    between_fraction = safe_divide(between, within + between)
    inverse_complete_df = 1 / degrees_of_freedom
    inverse_observed_df = (
        inverse_complete_df * (1 + 3 * inverse_complete_df) / (1 + inverse_complete_df)
    )
    pooled_df = 1 / (
        between_fraction**2 / (m - 1)
        + jnp.where(inverse_complete_df > 0, inverse_observed_df / (1 - between_fraction), 0)
    )
    missing_information = between_fraction + (1 - between_fraction) * 2 / (pooled_df + 3)
    # The estimate stays on the host, so that float64 input is not rounded to JAX's dtype.
    return Pooled(
        estimates.mean(axis=0), jnp.sqrt(within + between), pooled_df, missing_information
    )
