"""The parameters of a factor analysis."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.core.params import Params


class FactorParams(Params):
    """The parameters of N(mean, Λ Φ Λᵀ + diag(uniquenesses)), in the data's units.

    Attributes:
        mean: Shape ``(d,)``.
        loadings: Λ, shape ``(d, q)``.
        uniquenesses: The variances of the noise, shape ``(d,)``, or ``()`` if spherical.
        correlations: Φ, the correlation matrix of the factors; None if they are independent.
    """

    mean: Array
    loadings: Array
    uniquenesses: Array
    correlations: Any = None

    @property
    def variances(self) -> Array:
        """Return the variance of each column under the model, shape ``(d,)``."""
        weighted = self.loadings
        if self.correlations is not None:
            weighted = jnp.matmul(weighted, self.correlations, precision="highest")
        common = jnp.sum(jnp.multiply(weighted, self.loadings), axis=-1)
        noise = jnp.reshape(self.uniquenesses, (*common.shape[:-1], -1))
        return common + noise
