"""Independent overdispersed counts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.geometry.arrays import Positive
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.params import Params
from jaxem.data.container import Data
from jaxem.families.base import FamilyTraits
from jaxem.families.columnwise import ObservedValues, is_count
from jaxem.families.numerical.columns import NumericalColumns
from jaxem.numerics.log_densities import (
    compute_negative_binomial_log_pmf,
)


class NegativeBinomialParams(Params):
    """The means and shapes θ of K components: ``(K, d)``, or ``(K,)`` for one column."""

    means: Array
    shapes: Array


class NegativeBinomial(NumericalColumns):
    """Components in which each column is a count with variance mean + mean² / shape.

    For counts that vary no more than Poisson ones, the shape grows until the gain is negligible.
    """

    params_type = NegativeBinomialParams
    support = "whole numbers of zero or more"
    traits = FamilyTraits(is_discrete=True, needs_rows=True)
    geometry = TreeGeometry(means=Positive(), shapes=Positive())

    def is_in_support(self, data: Data) -> Array:
        return is_count(data.x)

    def compute_log_density(
        self, params: NegativeBinomialParams, observations: ObservedValues
    ) -> Array:
        return compute_negative_binomial_log_pmf(
            observations.x, jnp.log(params.means), params.shapes
        )

    def points(self, sample: Data) -> Array:
        return jnp.log1p(sample.x)

    def estimate_start(
        self, observations: ObservedValues, average: Callable[[Array], Array]
    ) -> NegativeBinomialParams:
        means = jnp.maximum(average(observations.x), 1e-3)
        return NegativeBinomialParams(means, estimate_shapes(means, average(observations.x**2)))

    def draw(self, params: NegativeBinomialParams, key: Array, conditioning_data: Data) -> Array:
        return draw_negative_binomial(key, params.means, params.shapes)

    def compute_moments(self, params: NegativeBinomialParams, chunk: Data) -> tuple[Array, Array]:
        return params.means, params.means + params.means**2 / params.shapes


def estimate_shapes(means: Array, mean_squares: Array) -> Array:
    """Return moment estimates of the shapes, at most 10, since a cluster understates the spread."""
    return 1 / jnp.maximum((mean_squares - means) / means**2 - 1, 0.1)


def draw_negative_binomial(key: Array, means: Array, shapes: Array) -> Array:
    """Return a count for each of `means`, from a Poisson whose rate is a gamma variable."""
    rate_key, count_key = jax.random.split(key)
    rates = jax.random.gamma(rate_key, shapes, means.shape, means.dtype) * means / shapes
    return jax.random.poisson(count_key, rates).astype(means.dtype)
