"""The inverse-Wishart and normal-inverse-Wishart priors under each covariance structure."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from jaxem.data.container import Data
from jaxem.data.subsamples import column_moments, compute_column_scales
from jaxem.families.covariance.base import Structure, scale_components
from jaxem.families.covariance.matrices import Dense, compute_log_normalizer
from jaxem.families.gaussian.preconditioner import Preconditioner
from jaxem.priors import InverseWishart, NormalInverseWishart


class CovariancePrior:
    """An inverse-Wishart prior in preconditioned coordinates, as pseudo-data for each component.

    A variance that the structure stores several times has one prior, divided equally among the
    copies.

    Attributes:
        rows: The pseudo-count that the prior adds to each covariance.
        spread: The scatter matrix that the prior adds to each covariance.
    """

    def __init__(
        self, prior: Any, structure: Structure, preconditioner: Preconditioner | None, means: Array
    ) -> None:
        self.prior, (k, d), self.algebra = prior.like(means), means.shape, structure.algebra
        scale, self.freedom = self.prior.scale[None], self.prior.degrees_of_freedom
        if self.algebra is not Dense:
            scale = Dense.diagonal(scale) if scale.ndim == 3 else scale
        elif scale.ndim == 2:
            scale = Dense.from_diagonal(scale)
        if preconditioner is not None:
            scale = preconditioner.to_internal(jnp.zeros_like(means[:1]), scale)[1]
        self.scale = structure.pool(scale, jnp.ones(1, means.dtype))
        self.size, self.copies = d if self.algebra is Dense else 1, structure.copies(k, d)
        self.rows = (self.freedom + self.size + 1) / self.copies
        self.spread = self.scale / self.copies

    def log_covariances(self, factor: Any) -> Array:
        """Return ln p(covariances) for the factorised covariances `factor`."""
        (k, d), half_freedom = factor.scales.shape, self.freedom / 2
        log_multigamma = jnp.sum(
            gammaln(half_freedom - np.arange(self.size, dtype=half_freedom.dtype) / 2)
        )
        log_multigamma += self.size * (self.size - 1) * math.log(math.pi) / 4
        log_root = jnp.sum(jnp.log(self.algebra.of(self.scale / 2).scales))
        constant = k * (self.freedom * log_root - d // self.size * log_multigamma) / self.copies
        constant = jnp.where(self.freedom > self.size - 1, constant, jnp.nan)
        power = (self.freedom + self.size + 1) / self.copies
        scatter = jnp.broadcast_to(self.spread, (k, *self.spread.shape[1:]))
        distances = jnp.sum(factor.diagonal(factor.whiten_matrices(scatter)))
        return constant - power * jnp.sum(jnp.log(factor.scales)) - distances / 2

    def violations(self) -> dict[str, Array]:
        """Return a violation flag for each constraint that depends on the number of columns."""
        subject = f"of the {type(self.prior).__name__} prior must"
        indefinite = ~jnp.all(self.algebra.of(self.scale).scales > 0)
        return {
            f"The degrees_of_freedom {subject} exceed {self.size - 1}": (
                self.freedom <= self.size - 1
            ),
            f"The scale {subject} be positive definite": indefinite,
        }


class GaussianPrior(CovariancePrior):
    """A `CovariancePrior` with a normal prior on each mean, which adds 1 to `rows`.

    Attributes:
        mean: The prior mean, shape ``(1, d)``.
        strength: The pseudo-count that the prior adds to each mean.
    """

    def __init__(
        self,
        prior: NormalInverseWishart,
        structure: Structure,
        preconditioner: Preconditioner | None,
        means: Array,
    ) -> None:
        super().__init__(prior, structure, preconditioner, means)
        mean, self.strength = self.prior.mean[None], self.prior.strength
        self.mean = (
            mean if preconditioner is None else preconditioner.to_internal(mean, self.scale)[0]
        )
        self.rows += 1

    def scatter(self, means: Array) -> Array:
        """Return the prior's contribution to each component's scatter matrix about `means`."""
        offsets = means - self.mean
        return self.spread + scale_components(
            self.strength[None], self.algebra.outer(offsets, offsets)
        )

    def log_density(self, means: Array, factor: Any) -> Array:
        """Return ln p(means, covariances) for `means` and the factorised covariances `factor`."""
        distances = (
            self.strength * factor.compute_squared_lengths((means - self.mean)[..., None]).sum()
        )
        normal = compute_log_normalizer(factor).sum() + means.size * jnp.log(self.strength) / 2
        return self.log_covariances(factor) + normal - distances / 2


def build_weak_prior(data: Data, n_components: int) -> NormalInverseWishart:
    """Return the prior of Fraley and Raftery (2007), with a diagonal covariance of `data`."""
    mean, variance = compute_column_scales(data.x, data.row_weights)
    d = len(mean)
    return NormalInverseWishart(mean, 0.01, d + 2.0, variance / n_components ** (2 / d))


def build_weak_noise_prior(variances: Array) -> InverseWishart:
    """Return a prior on a noise covariance, with a small pseudo-count and scale `variances`/100."""
    return InverseWishart(len(variances) + 2.0, 0.01 * variances)


def compute_difference_variances(data: Data) -> Array:
    """Return the variance of each column's first differences in `data`, or if 0, of its values."""
    weights = jnp.where(data.sequence_steps.first, 0, data.row_weights)
    difference_variances = column_moments(data.x - jnp.roll(data.x, 1, axis=0), weights)[1]
    return jnp.where(
        difference_variances > 0,
        difference_variances,
        compute_column_scales(data.x, data.row_weights)[1],
    )
