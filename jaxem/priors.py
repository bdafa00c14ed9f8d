"""Conjugate priors. Their fields are pytree leaves, so changing a value does not recompile.

Each density is normalised, and is a density of the parameters in their original units. MAP-EM
rejects hyperparameters that would put the mode at infinity. Every component of a family gets the
same prior.
"""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from jaxem.core.params import Params, cast
from jaxem.numerics.special import replace_zeros
from jaxem.utils.control import is_traced

__all__ = [
    "Beta",
    "Dirichlet",
    "Gamma",
    "InverseGamma",
    "InverseWishart",
    "NormalInverseGamma",
    "NormalInverseWishart",
    "StickBreaking",
]


class Prior(Params):
    """Hyperparameters, which are validated on construction if their values are concrete."""

    at_least_one: ClassVar[tuple[str, ...]] = ()
    above_zero: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_traced(self):
            for message, is_violated in self._violations(np, mode=False).items():
                if is_violated:
                    raise ValueError(f"{message}.")

    def _violations(self, xp: Any, mode: bool) -> dict[str, Any]:
        violations = {}
        for name, value in vars(self).items():
            value, subject = xp.asarray(value), f"The {name} of a {type(self).__name__} prior"
            violations[f"{subject} must be finite"] = ~xp.isfinite(value).all()
            if mode and name in self.at_least_one:
                violations[f"{subject} must be at least 1, or there is no mode"] = (value < 1).any()
            elif name in self.above_zero + self.at_least_one:
                violations[f"{subject} must be positive"] = (value <= 0).any()
        return violations

    def violations(self, *, mode: bool = True) -> dict[str, Array]:
        """Return ``{error message: is violated}`` for each constraint; values may be traced.

        If `mode`, include the constraints under which the density has a mode.
        """
        return self._violations(jnp, mode)

    def like(self, array: Array) -> Self:
        """Return this prior in the dtype of `array`, each field shaped like ``array[:1]``."""
        return jax.tree.map(lambda leaf: self._spread(leaf, array)[None], self)

    def _shaped(self, array: Array, *shapes: tuple[int, ...]) -> Self:
        leaves, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(
            structure, map(self._spread, leaves, [array] * len(leaves), shapes, strict=True)
        )

    def _spread(self, leaf: Any, array: Array, shape: tuple[int, ...] | None = None) -> Array:
        shape = array.shape[1:] if shape is None else shape
        actual = np.shape(leaf)
        if len(actual) > len(shape) or any(
            a not in (1, b) for a, b in zip(actual[::-1], shape[::-1], strict=False)
        ):
            raise ValueError(
                f"A field of the {type(self).__name__} prior has shape {actual}, but must be one "
                f"number or have shape {shape}."
            )
        return jnp.broadcast_to(cast(leaf, array.dtype), shape)


class Dirichlet(Prior):
    """A prior on mixing weights, and on the probabilities of `Categorical` and `Multinomial`.

    Args:
        concentration: One number, or one for each category. MAP-EM adds ``concentration − 1`` to
            each count.
    """

    concentration: Any
    at_least_one = ("concentration",)

    def log_density(self, p: Array, real: Any = True) -> Array:
        """Return the total log-density of the distributions on the last axis of `p`.

        `real` is a Boolean mask of the categories that each distribution has.
        """
        alpha = self.like(p).concentration
        terms = jnp.where(real, (alpha - 1) * jnp.log(replace_zeros(p)) - gammaln(alpha), 0)
        return terms.sum() + len(p) * gammaln(jnp.where(real, alpha, 0).sum(axis=-1)).sum()


class StickBreaking(Prior):
    """A truncated Dirichlet process prior on the weights of a `VariationalMixture`.

    Each weight is a Beta(1, concentration) fraction of the mass that the earlier weights leave. The
    process is truncated at the last component.
    """

    concentration: Any
    above_zero = ("concentration",)


class Beta(Prior):
    """A prior for `Bernoulli` and `Binomial`: a − 1 successes and b − 1 failures per column."""

    a: Any
    b: Any
    at_least_one = ("a", "b")

    def log_density(self, p: Array) -> Array:
        """Return the log-density, summed over the entries of `p`."""
        a, b = jax.tree.leaves(self.like(p))
        kernel = (a - 1) * jnp.log(replace_zeros(p)) + (b - 1) * jnp.log(replace_zeros(1 - p))
        return jnp.sum(kernel + gammaln(a + b) - gammaln(a) - gammaln(b))


class Gamma(Prior):
    """A prior on the rates of `Poisson`, `Exponential` and `Gamma`.

    `shape` and `rate` are each one number, or one for each column.
    """

    shape: Any
    rate: Any
    at_least_one = ("shape",)
    above_zero = ("rate",)

    def log_density(self, rates: Array) -> Array:
        """Return the log-density, summed over the entries of `rates`."""
        shape, rate = jax.tree.leaves(self.like(rates))
        kernel = (shape - 1) * jnp.log(replace_zeros(rates) * rate) - rate * rates
        return jnp.sum(kernel + jnp.log(rate) - gammaln(shape))


class InverseGamma(Prior):
    """A prior on the uniquenesses of factor models, which keeps them away from zero.

    Args:
        shape: Half the number of pseudo-observations; one number, or one for each column.
        scale: Half their sum of squares; one number, or one for each column.
    """

    shape: Any
    scale: Any
    above_zero = ("shape", "scale")

    def log_density(self, variances: Array) -> Array:
        """Return the log-density, summed over the entries of `variances`."""
        shape, scale = jax.tree.leaves(self.like(variances))
        kernel = shape * jnp.log(scale / variances) - scale / variances
        return jnp.sum(kernel - jnp.log(variances) - gammaln(shape))


class InverseWishart(Prior):
    """A prior on the noise covariance of a state-space model or an autoregression.

    The model's coefficients have a flat prior. The arguments, and the forms for other covariance
    structures, are as in `NormalInverseWishart`.
    """

    degrees_of_freedom: Any
    scale: Any

    above_zero = ("degrees_of_freedom",)

    def like(self, array: Array) -> Self:
        """Broadcast this prior for means `array`, ``(K, d)``. A diagonal `scale` is ``(d,)``."""
        return self._shaped(array, (), (array.shape[1],) * max(np.ndim(self.scale), 1))


class NormalInverseWishart(Prior):
    """A prior on the means μ and covariances Σ of `Gaussian` and `StudentT`.

    Σ ~ IW(degrees_of_freedom, scale) and μ ~ N(mean, Σ / strength). A tied Σ is drawn once. Each
    diagonal variance is a separate one-dimensional draw, with its entry of the diagonal of `scale`;
    a spherical variance uses the mean of that diagonal.

    Args:
        mean: One number, or shape ``(d,)``.
        strength: The number of pseudo-observations for the mean.
        degrees_of_freedom: Above d − 1 for full and tied covariances.
        scale: Shape ``(d, d)``, or a diagonal as ``(d,)`` or one number.
    """

    mean: Any
    strength: Any
    degrees_of_freedom: Any
    scale: Any
    above_zero = ("strength", "degrees_of_freedom")

    def like(self, array: Array) -> Self:
        """Broadcast this prior for means `array`, ``(K, d)``. A diagonal `scale` is ``(d,)``."""
        d = array.shape[1]
        return self._shaped(array, (d,), (), (), (d, d) if np.ndim(self.scale) == 2 else (d,))


class NormalInverseGamma(Prior):
    """A prior for `LinearRegression`: σ² ~ IG(shape, scale), and β ~ N(mean, σ² / precision).

    Args:
        mean: One number, or one for each coefficient, the intercept first.
        precision: A matrix, or its diagonal, or one number.
        shape: Half the number of pseudo-observations for the variance.
        scale: Half their sum of squares.
        centre: The covariates at which β's intercept is taken; one number, or one for each.
    """

    mean: Any
    precision: Any
    shape: Any
    scale: Any
    centre: Any = 0.0
    above_zero = ("shape", "scale")

    def like(self, array: Array) -> Self:
        """Broadcast this prior for coefficients `array`, ``(K, p)``, with a matrix `precision`."""
        p, dense = array.shape[1], np.ndim(self.precision) == 2
        prior = self._shaped(array, (p,), (p, p) if dense else (p,), (), (), (p - 1,))
        if not dense:
            vars(prior)["precision"] = jnp.diag(prior.precision)
        return prior


def gamma_counts(prior: Gamma | None, rates: Array) -> tuple[Array | float, Array | float]:
    """Return the events and the exposure that `prior` adds to each of `rates`; zeros for None."""
    if prior is None:
        return 0.0, 0.0
    prior = prior.like(rates)
    return prior.shape - 1, prior.rate


def dirichlet_counts(prior: Dirichlet | None, p: Array) -> Array | float:
    """Return the pseudo-count that `prior` adds to each category of `p`; zero for None."""
    return 0.0 if prior is None else prior.like(p).concentration - 1


def check_prior(prior: Any, kind: type[Prior], owner: object) -> None:
    """Raise TypeError unless `prior` is None or a `kind`, the conjugate prior of `owner`."""
    if prior is not None and not isinstance(prior, kind):
        raise TypeError(
            f"The prior of a {type(owner).__name__} must be a jaxem.priors.{kind.__name__}, "
            f"not {prior!r}."
        )
