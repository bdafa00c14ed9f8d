"""The E-step of the Student t family, as a wrapper of a Gaussian kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.container import Data
from jaxem.families.base import (
    Kernel,
)
from jaxem.families.covariance.matrices import compute_log_normalizer
from jaxem.families.gaussian.kernels import (
    CentredKernel,
    GaussianStats,
)
from jaxem.numerics.special import compute_log_minus_digamma, gamma_log_pdf_at_mean, log
from jaxem.utils.struct import Struct


class StudentTStats(Struct):
    """Sums weighted by the responsibilities, where u is a row's latent precision multiplier.

    Attributes:
        moments: The Gaussian moments, with each row also weighted by u.
        mass: Σ E[u].
        spread: Σ E[u − 1 − ln u].
    """

    moments: GaussianStats
    mass: Array
    spread: Array


class StudentTFeatures(NamedTuple):
    """Gaussian features, and the gamma posterior of each row's precision multiplier u.

    Attributes:
        rows: The features of the Gaussian kernel.
        shape: The posterior shape parameter.
        mean: E[u].
        log_mean: ln E[u].
        peak: The terms of ln p, other than the Gaussian normaliser, that do not involve `mean`.
        spread: The terms of E[u − 1 − ln u] that depend only on `shape`.
    """

    rows: Any
    shape: Array
    mean: Array
    log_mean: Array
    peak: Array
    spread: Array


class StudentTKernel(Kernel):
    """A Student t kernel that wraps a Gaussian one: a `CentredKernel` if values are missing.

    A row with p observed values has ν + p in place of ν + d.
    """

    def __init__(self, gaussian: Any, freedom: Array) -> None:
        self.gaussian, self.half = gaussian, freedom[:, None] / 2
        self.normalizer = compute_log_normalizer(gaussian.factor)
        half_dimensions = (
            np.arange(gaussian.factor.scales.shape[1] + 1, dtype=freedom.dtype)[None] / 2
        )
        shapes = self.half + half_dimensions
        log_constants = (
            gamma_log_pdf_at_mean(self.half) - gamma_log_pdf_at_mean(shapes) - half_dimensions
        )
        self.tables = shapes, log_constants, compute_log_minus_digamma(shapes)
        self.centred = isinstance(gaussian, CentredKernel)
        self.exponent = None if self.centred else gaussian.build_log_joint(-self.normalizer)

    @property
    def width(self) -> int:
        return self.gaussian.width

    def compute_features(self, chunk: Data) -> StudentTFeatures:
        gaussian_features = self.gaussian.compute_features(chunk)
        observed_counts = (
            np.array([-1]) if chunk.missingness is None else jnp.sum(~jnp.isnan(chunk.x), axis=1)
        )
        shape, log_constant, log_minus_digamma = (
            table[:, observed_counts] for table in self.tables
        )
        if self.exponent is None:
            half_squared_distances = (
                self.gaussian.factor.compute_squared_lengths(gaussian_features.residuals) / 2
            )
            log_constant += gaussian_features.correction
        else:
            half_squared_distances = -self.exponent(gaussian_features)
        mean = shape / (self.half + half_squared_distances)
        # The vectorised logarithm has only the range of float32.
        return StudentTFeatures(
            gaussian_features,
            shape,
            mean,
            log(jnp.maximum(mean, 1e-37)),
            log_constant,
            log_minus_digamma,
        )

    def build_log_joint(self, log_weights: Array) -> Callable[[StudentTFeatures], Array]:
        constant = (self.normalizer + log_weights)[:, None]
        return lambda u: constant + (u.peak + u.shape * u.log_mean)

    def compute_sums(
        self, features: StudentTFeatures, responsibilities: Array
    ) -> tuple[Array, Any, Array]:
        u, weights = features, responsibilities * features.mean
        if self.centred:
            moments = weights.sum(axis=1), self.gaussian.moments(u.rows, weights, responsibilities)
        else:
            moments = self.gaussian.compute_sums(u.rows, weights)
        gamma_statistic = jnp.sum(responsibilities * (u.mean - 1 - u.log_mean + u.spread), axis=1)
        return responsibilities.sum(axis=1), moments, gamma_statistic

    def compute_statistics(self, sums: tuple[Array, Any, Array]) -> tuple[Array, StudentTStats]:
        mass, moments = self.gaussian.compute_statistics(sums[1])
        return sums[0], StudentTStats(moments, mass, sums[2])
