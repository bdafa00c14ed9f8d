"""The E-step for Gaussians that are observed with known errors (Bovy, Hogg and Roweis 2011).

A row is its true value plus an error of covariance S, so its covariance is T = Σ + S. The
statistics are the expected moments of the true values.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.container import Data
from jaxem.data.measurement_errors import get_observed_errors
from jaxem.families.base import Kernel
from jaxem.families.covariance.matrices import LOG_ROOT_2PI, Dense
from jaxem.families.gaussian.kernels import GaussianStats
from jaxem.numerics import linalg


class Deconvolution(NamedTuple):
    """The posterior of the true values of a chunk under each component.

    Attributes:
        log_densities: The log-density of the observed values, shape ``(K, rows)``.
        residuals: The means of the true values less the component's mean, ``(K, d, rows)``.
        covariances: Their covariances, ``(K, d, d, rows)``, or their variances, ``(K, d, rows)``.
    """

    log_densities: Array
    residuals: Array
    covariances: Array

    def variances(self) -> Array:
        """Return the variances of the true values, shape ``(K, d, rows)``."""
        if self.covariances.ndim == 3:
            return self.covariances
        return self.covariances.diagonal(0, 1, 2).mT


class DeconvolutionKernel(Kernel):
    """A kernel that factorises T for each component and row, unless T is diagonal.

    Args:
        means: The means, shape ``(K, d)``.
        matrices: Σ, shape ``(K, d, d)`` or, if diagonal, ``(K, d)``.
        factor: The factorisation of `matrices`.
        data: Data with `error_variances`.
    """

    def __init__(self, means: Array, matrices: Array, factor: Any, data: Data) -> None:
        self.means, self.matrices, self.factor = means, matrices, factor
        self.is_diagonal = matrices.ndim == data.error_variances.ndim == 2 or means.shape[1] == 1

    @property
    def width(self) -> int:
        return 4 * self.means.size * (1 if self.is_diagonal else self.means.shape[1])

    def compute_features(self, chunk: Data) -> Deconvolution:
        is_observed, errors = ~jnp.isnan(chunk.x), get_observed_errors(chunk)
        errors = jnp.where(errors >= 0, errors, 0) if errors.ndim == 2 else errors
        x = jnp.where(is_observed, chunk.x, 0)
        residuals = jnp.where(is_observed[None], x[None] - self.means[:, None], 0)
        if self.is_diagonal:
            return self._deconvolve_columns(
                residuals.mT, errors.reshape(x.shape).T[None], is_observed.T[None]
            )
        return self._deconvolve_rows(residuals, errors, is_observed)

    def _deconvolve_columns(
        self, residuals: Array, errors: Array, is_observed: Array
    ) -> Deconvolution:
        variances = self.matrices.reshape(self.means.shape)[:, :, None]
        totals = variances + errors
        terms = -(residuals**2 / totals + jnp.log(totals)) / 2 - LOG_ROOT_2PI
        return Deconvolution(
            jnp.sum(jnp.where(is_observed, terms, 0), axis=1),
            variances / totals * residuals,
            variances * jnp.where(is_observed, errors / totals, 1),
        )

    def _deconvolve_rows(
        self, residuals: Array, errors: Array, is_observed: Array
    ) -> Deconvolution:
        d = residuals.shape[2]
        matrices, errors = (
            a if a.ndim == 3 else linalg.from_diagonal(a) for a in (self.matrices, errors)
        )
        is_pair_observed = (is_observed[:, :, None] & is_observed[:, None])[None]
        identity = np.eye(d, dtype=residuals.dtype)[None, None]
        totals = jnp.where(is_pair_observed, matrices[:, None] + errors[None], identity)
        root, inverse = (a.reshape(totals.shape) for a in linalg.cholesky(totals.reshape(-1, d, d)))
        whitened = jnp.sum(inverse * residuals[:, :, None], axis=3)
        gains = linalg.matmul(inverse, matrices[:, None] * is_observed[None, :, :, None])
        terms = -(whitened**2) / 2 - jnp.log(root.diagonal(0, 2, 3)) - LOG_ROOT_2PI
        covariances = jnp.moveaxis(matrices[:, None] - linalg.matmul(gains.mT, gains), 1, -1)
        return Deconvolution(
            jnp.sum(jnp.where(is_observed[None], terms, 0), axis=2),
            jnp.sum(gains * whitened[:, :, :, None], axis=2).mT,
            covariances,
        )

    def build_log_joint(self, log_weights: Array) -> Callable[[Deconvolution], Array]:
        return lambda rows: log_weights[:, None] + rows.log_densities

    def compute_sums(
        self, features: Deconvolution, responsibilities: Array
    ) -> tuple[Array, GaussianStats]:
        if isinstance(self.factor, Dense) and not self.is_diagonal:
            spread = jnp.sum(features.covariances * responsibilities[:, None, None], axis=3)
        else:
            spread = jnp.sum(features.variances() * responsibilities[:, None], axis=2)
        scatter = self.factor.scatter(features.residuals, responsibilities)
        first = jnp.sum(features.residuals * responsibilities[:, None], axis=2)
        second = self.factor.average_tied_entries(scatter + spread.reshape(scatter.shape))
        return responsibilities.sum(axis=1), GaussianStats(first, second)
