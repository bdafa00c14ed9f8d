"""The response distributions of a generalised linear model, each with its link.

`predictor` is the linear predictor, with the offset. It broadcasts against the responses `x`, the
`trials` (1 unless binomial) and the `shapes` (None unless the distribution has them).
"""

from abc import ABC, abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.families.columnwise import is_count
from jaxem.families.numerical.negative_binomial import draw_negative_binomial
from jaxem.numerics import log_densities
from jaxem.numerics.log_densities import compute_exp


class Response(ABC):
    """A response distribution; by default one of counts, with a log link."""

    support = "whole numbers of zero or more"
    is_discrete, is_logistic, has_shapes, has_trials = True, False, False, False

    def is_in_support(self, x: Array, trials: Array) -> Array:
        """Return which responses are possible."""
        return is_count(x)

    def apply_link(self, x: Array, trials: Array) -> Array:
        """Return the link of the responses, shifted off its poles, for a least-squares start."""
        return jnp.log(x + 0.5)

    @abstractmethod
    def compute_log_density(self, x: Array, predictor: Array, trials: Array, shapes: Any) -> Array:
        """Return the log-density of the responses."""

    @abstractmethod
    def compute_moments(self, predictor: Array, trials: Array, shapes: Any) -> tuple[Array, Array]:
        """Return the means and the variances."""

    @abstractmethod
    def draw(self, key: Array, predictor: Array, trials: Array, shapes: Any) -> Array:
        """Return a random response for each entry of `predictor`."""


class _Poisson(Response):
    def compute_log_density(self, x: Array, predictor: Array, trials: Array, shapes: Any) -> Array:
        return log_densities.compute_poisson_log_pmf(x, predictor)

    def compute_moments(self, predictor: Array, trials: Array, shapes: Any) -> tuple[Array, Array]:
        return compute_exp(predictor), compute_exp(predictor)

    def draw(self, key: Array, predictor: Array, trials: Array, shapes: Any) -> Array:
        return jax.random.poisson(key, jnp.exp(predictor))


class _NegativeBinomial(Response):
    has_shapes = True

    def compute_log_density(self, x: Array, predictor: Array, trials: Array, shapes: Any) -> Array:
        return log_densities.compute_negative_binomial_log_pmf(x, predictor, shapes)

    def compute_moments(self, predictor: Array, trials: Array, shapes: Any) -> tuple[Array, Array]:
        means = compute_exp(predictor)
        return means, means + means**2 / shapes

    def draw(self, key: Array, predictor: Array, trials: Array, shapes: Any) -> Array:
        return draw_negative_binomial(key, jnp.exp(predictor), shapes)


class _Gamma(Response):
    support = "positive values"
    is_discrete, has_shapes = False, True

    def is_in_support(self, x: Array, trials: Array) -> Array:
        return x > 0

    def apply_link(self, x: Array, trials: Array) -> Array:
        return jnp.log(x)

    def compute_log_density(self, x: Array, predictor: Array, trials: Array, shapes: Any) -> Array:
        return log_densities.compute_gamma_log_pdf(x, predictor, shapes)

    def compute_moments(self, predictor: Array, trials: Array, shapes: Any) -> tuple[Array, Array]:
        return jnp.exp(predictor), jnp.exp(2 * predictor) / shapes

    def draw(self, key: Array, predictor: Array, trials: Array, shapes: Any) -> Array:
        draws = jax.random.gamma(key, shapes, dtype=shapes.dtype) * jnp.exp(predictor) / shapes
        return jnp.maximum(draws, jnp.finfo(draws.dtype).tiny)


class _Binomial(Response):
    support = "whole numbers from zero to a whole number of trials"
    is_logistic, has_trials = True, True

    def is_in_support(self, x: Array, trials: Array) -> Array:
        return is_count(x) & is_count(trials - x)

    def apply_link(self, x: Array, trials: Array) -> Array:
        return jnp.log((x + 0.2) / (trials - x + 0.2))

    def compute_log_density(self, x: Array, predictor: Array, trials: Array, shapes: Any) -> Array:
        return log_densities.compute_binomial_log_pmf(x, trials - x, predictor)

    def compute_moments(self, predictor: Array, trials: Array, shapes: Any) -> tuple[Array, Array]:
        means = trials * jax.nn.sigmoid(predictor)
        return means, means * jax.nn.sigmoid(-predictor)

    def draw(self, key: Array, predictor: Array, trials: Array, shapes: Any) -> Array:
        return jax.random.binomial(key, trials, jax.nn.sigmoid(predictor))


class _Bernoulli(_Binomial):
    support = "only 0 and 1"
    has_trials = False

    def compute_log_density(self, x: Array, predictor: Array, trials: Array, shapes: Any) -> Array:
        return jax.nn.log_sigmoid((2 * x - 1) * predictor)


RESPONSES: dict[str, Response] = {
    "poisson": _Poisson(),
    "bernoulli": _Bernoulli(),
    "binomial": _Binomial(),
    "negative_binomial": _NegativeBinomial(),
    "gamma": _Gamma(),
}
