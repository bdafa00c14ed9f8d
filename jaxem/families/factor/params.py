"""The parameters of factor analysers."""

from jax import Array

from jaxem.core.params import Params


class FactorAnalyzerParams(Params):
    """The parameters of K factor analysers, whose covariances are Λ Λᵀ + diag(uniquenesses).

    Attributes:
        means: Shape ``(K, d)``.
        loadings: Λ, shape ``(K, d, q)``.
        uniquenesses: The variances of the noise, shape ``(K, d)``, or ``(K,)`` if spherical.
    """

    means: Array
    loadings: Array
    uniquenesses: Array
