"""Normal-inverse-Wishart distributions over Gaussian components (Attias 2000)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.params import Params
from jaxem.families.base import Family
from jaxem.families.conjugate.base import Conjugate
from jaxem.families.covariance.base import scale_components
from jaxem.families.covariance.matrices import LOG_ROOT_2PI, Dense
from jaxem.families.gaussian.kernels import GaussianParams
from jaxem.families.gaussian.prior import GaussianPrior
from jaxem.families.gaussian.student_t import StudentT
from jaxem.families.gaussian.student_t_params import StudentTParams
from jaxem.families.user.custom import Custom
from jaxem.numerics.special import (
    compute_gamma_divergence,
    compute_log_minus_digamma,
    gamma_log_pdf_at_mean,
)


class GaussianPosterior(Params):
    """Σ ~ IW(ν, ν covariances) and μ ~ N(means, Σ / strengths), with the structure of the prior.

    Attributes:
        means: Shape ``(K, d)``.
        covariances: The inverses of E[Σ⁻¹], shaped as a Gaussian's.
        strengths: Shape ``(K,)``.
        degrees_of_freedom: ν, shape ``(K,)``.
    """

    means: Array
    covariances: Array
    strengths: Array
    degrees_of_freedom: Array


class GaussianConjugate(Conjugate):
    """Normal-inverse-Wishart distributions over Gaussian components.

    A precision matrix consists of Wishart-distributed blocks: one of size d, or d of size 1.
    """

    params_type = GaussianPosterior
    centre_type = GaussianParams

    def _prior(self, means: Array) -> GaussianPrior:
        return GaussianPrior(
            self.family.prior, self.family.structure, self.family.preconditioner, means
        )

    def _get_block_size(self, q: GaussianPosterior) -> int:
        return q.means.shape[1] if self.family.structure.algebra is Dense else 1

    def plug_in(self, q: GaussianPosterior) -> tuple[GaussianParams, Array]:
        d = q.means.shape[1]
        block_size = self._get_block_size(q)
        dof = q.degrees_of_freedom[:, None]
        dof_offsets = np.arange(block_size, dtype=dof.dtype)[None]
        logs = jnp.log1p(-dof_offsets / dof) - compute_log_minus_digamma((dof - dof_offsets) / 2)
        return self.split(q)[0], (d // block_size * logs.sum(axis=1) - d / q.strengths) / 2

    def update(self, q: GaussianPosterior, counts: Array, stats: Any) -> GaussianPosterior:
        new = self.build_posterior(
            self.family.maximize(self.split(q)[0], counts, stats, ()), counts
        )
        prior = self._prior(q.means)
        # `maximize` returns the mode, which divides the scatter by more than ν; rescale it.
        factors = 1 + (prior.copies + prior.size + 1) / new.degrees_of_freedom
        return new.replace(covariances=scale_components(factors, new.covariances))

    def build_posterior(self, centre: GaussianParams, counts: Array) -> GaussianPosterior:
        prior = self._prior(centre.means)
        pooled_counts = prior.copies * self.family.structure.pool(
            counts[:, None], jnp.ones_like(counts)
        )
        return self.join(centre, [prior.strength + counts, prior.freedom + pooled_counts[:, 0]])

    def compute_kl(self, q: GaussianPosterior) -> Array:
        prior, factor, d = self._prior(q.means), self.family.factor(q), q.means.shape[1]
        block_size = prior.size
        dof = q.degrees_of_freedom
        strength_ratio = prior.strength / q.strengths
        dof_offsets = np.arange(block_size, dtype=dof.dtype)[None]
        shapes = compute_gamma_divergence(
            (dof[:, None] - dof_offsets) / 2, (prior.freedom - dof_offsets) / 2
        )
        shapes = shapes.sum(axis=1) - block_size * (block_size - 1) / 4
        scales = factor.scales * jnp.sqrt(dof)[:, None] / prior.algebra.of(prior.scale).scales
        wishart = (
            d // block_size * shapes.sum() + prior.freedom * jnp.log(scales).sum()
        ) / prior.copies
        distances = jnp.sum(factor.diagonal(factor.whiten_matrices(prior.scatter(q.means))))
        return wishart + (d * jnp.sum(strength_ratio - 1 - jnp.log(strength_ratio)) + distances) / 2

    def predictive(self, q: GaussianPosterior) -> tuple[Family, Any]:
        dof = q.degrees_of_freedom - (self._get_block_size(q) - 1)
        structure = self.family.structure.unshared
        scales = scale_components((1 + 1 / q.strengths) * q.degrees_of_freedom / dof, q.covariances)
        params = StudentTParams(q.means, scales, dof)
        if structure == "diagonal":  # Each column has an independent precision.
            return Custom(
                _compute_t_log_pdf, (), draw=_draw_t, column_moments=_compute_t_moments
            ), params
        return StudentT(covariance=structure), params

    def sizes(self, q: GaussianPosterior) -> list[Array]:
        excess = q.degrees_of_freedom - (self._get_block_size(q) - 1)
        return [q.strengths, self.family.structure.drop_repeats(excess[:, None])[:, 0]]

    def scale_pseudo_counts(self, q: GaussianPosterior, factors: list[Array]) -> list[Array]:
        strengths, excess = super().scale_pseudo_counts(q, factors)
        return [
            strengths,
            jnp.broadcast_to(excess + (self._get_block_size(q) - 1), strengths.shape),
        ]

    def count_shape(self, centre: GaussianParams) -> tuple[int, ...]:
        return jnp.shape(centre.means)[:1]


def _compute_t_log_pdf(params: StudentTParams, x: Array) -> Array:
    half = jnp.asarray(params.degrees_of_freedom) / 2
    distances = (x - params.locations) ** 2 / (2 * params.scales)
    peak = gamma_log_pdf_at_mean(half) - gamma_log_pdf_at_mean(half + 0.5) - 0.5 - LOG_ROOT_2PI
    logs = jnp.log1p(0.5 / half) - jnp.log1p(distances / half)
    return peak - jnp.log(params.scales) / 2 + (half + 0.5) * logs


def _draw_t(params: StudentTParams, key: Array) -> Array:
    means, dof = params.locations, jnp.asarray(params.degrees_of_freedom)
    return means + jnp.sqrt(params.scales) * jax.random.t(key, dof, means.shape, means.dtype)


def _compute_t_moments(params: StudentTParams) -> tuple[Array, Array]:
    dof = jnp.asarray(params.degrees_of_freedom)
    return params.locations, params.scales * jnp.where(dof > 2, dof / (dof - 2), np.inf)
