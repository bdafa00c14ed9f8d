"""Gamma distributions over Poisson components, and Dirichlet ones over categorical components."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.params import Params
from jaxem.families.base import Family
from jaxem.families.columnwise import ColumnStats, reshape_to_columns
from jaxem.families.conjugate.base import Conjugate
from jaxem.families.discrete.categorical import Categorical, CategoricalParams
from jaxem.families.exponential.poisson import PoissonParams
from jaxem.families.user.custom import Custom
from jaxem.numerics.special import (
    MIN_POSITIVE,
    compute_dirichlet_divergence,
    compute_dirichlet_expected_log,
    compute_gamma_divergence,
    compute_log_minus_digamma,
    compute_poisson_deviance,
    gamma_log_pdf_at_mean,
    poisson_log_pmf_at_mean,
)


class PoissonPosterior(Params):
    """λ ~ Gamma(shape = rates × exposures, rate = exposures), whose mean is `rates`."""

    rates: Array
    exposures: Array


class PoissonConjugate(Conjugate):
    """Gamma distributions over Poisson rates. The predictive distribution is negative binomial."""

    params_type = PoissonPosterior
    centre_type = PoissonParams

    def plug_in(self, q: PoissonPosterior) -> tuple[PoissonParams, Array]:
        log_minus_digamma = compute_log_minus_digamma(q.rates * q.exposures)
        rates = jnp.maximum(q.rates * jnp.exp(-log_minus_digamma), MIN_POSITIVE)
        return PoissonParams(rates), reshape_to_columns(q.rates * jnp.expm1(-log_minus_digamma))

    def update(self, q: PoissonPosterior, counts: Array, stats: ColumnStats) -> PoissonPosterior:
        prior = self.family.prior.like(stats.counts)
        events = stats.sums[0] + stats.counts * reshape_to_columns(self.plug_in(q)[0].rates)
        exposures = (prior.rate + stats.counts).reshape(q.rates.shape)
        shapes = (prior.shape + jnp.maximum(events, 0)).reshape(q.rates.shape)
        return PoissonPosterior(shapes / exposures, exposures)

    def build_posterior(self, centre: PoissonParams, counts: Array) -> PoissonPosterior:
        rates = reshape_to_columns(centre.rates)
        prior = self.family.prior.like(rates)
        exposures = prior.rate + counts[:, None]
        leaves = (prior.shape + counts[:, None] * rates) / exposures, exposures
        return PoissonPosterior(*(leaf.reshape(centre.rates.shape) for leaf in leaves))

    def compute_kl(self, q: PoissonPosterior) -> Array:
        rates, exposures = reshape_to_columns(q.rates), reshape_to_columns(q.exposures)
        prior = self.family.prior.like(rates)
        shapes = compute_gamma_divergence(rates * exposures, prior.shape)
        return jnp.sum(shapes + prior.shape * jnp.log(exposures / prior.rate) + prior.rate * rates)

    def predictive(self, q: PoissonPosterior) -> tuple[Family, PoissonPosterior]:
        family = Custom(
            _compute_negative_binomial_log_pmf,
            (),
            draw=_draw_negative_binomial,
            column_moments=_compute_negative_binomial_moments,
        )
        return family, jax.tree.map(reshape_to_columns, q)

    def count_shape(self, centre: PoissonParams) -> tuple[int, ...]:
        return jnp.shape(centre.rates)


def _compute_negative_binomial_log_pmf(q: PoissonPosterior, x: Array) -> Array:
    """Return the predictive log-density of the counts `x` under `q`.

    It applies Bayes's rule at the posterior mean rate given `x`, which avoids cancellation.
    """
    shape = q.rates * q.exposures
    rate = (shape + x) / (q.exposures + 1)
    deviances = compute_poisson_deviance(x, rate) + compute_poisson_deviance(
        shape, q.exposures * rate
    )
    return (
        poisson_log_pmf_at_mean(x)
        + gamma_log_pdf_at_mean(shape)
        - gamma_log_pdf_at_mean(shape + x)
        - deviances
    )


def _draw_negative_binomial(q: PoissonPosterior, key: Array) -> Array:
    rate_key, count_key = jax.random.split(key)
    shapes = q.rates * q.exposures
    return jax.random.poisson(
        count_key, jax.random.gamma(rate_key, shapes, dtype=shapes.dtype) / q.exposures
    )


def _compute_negative_binomial_moments(q: PoissonPosterior) -> tuple[Array, Array]:
    return q.rates, q.rates * (1 + 1 / q.exposures)


class CategoricalPosterior(Params):
    """Dirichlet(strengths × probabilities), for strengths of shape ``(K, d)``."""

    probabilities: Array
    strengths: Array


class CategoricalConjugate(Conjugate):
    """Dirichlet distributions over probabilities p. θ̃ is exp E[ln p], with a sum below 1."""

    params_type = CategoricalPosterior
    centre_type = CategoricalParams

    def _prior(self, p: Array) -> Array:
        return jnp.where(
            self.family.find_real_entries(p.shape[1]), self.family.prior.like(p).concentration, 0
        )

    def _build_from_pseudo_counts(self, counts: Array) -> CategoricalPosterior:
        alpha = self._prior(counts) + counts
        return CategoricalPosterior(alpha / alpha.sum(axis=2, keepdims=True), alpha.sum(axis=2))

    def plug_in(self, q: CategoricalPosterior) -> tuple[CategoricalParams, Array]:
        logs = compute_dirichlet_expected_log(q.probabilities * q.strengths[:, :, None])
        p = jnp.where(q.probabilities > 0, jnp.maximum(jnp.exp(logs), MIN_POSITIVE**2), 0)
        return CategoricalParams(p), jnp.zeros_like(q.strengths[:, 0])

    def update(self, q: CategoricalPosterior, counts: Array, stats: Any) -> CategoricalPosterior:
        return self._build_from_pseudo_counts(self.family.table(stats, q.strengths.shape[1]))

    def build_posterior(self, centre: CategoricalParams, counts: Array) -> CategoricalPosterior:
        return self._build_from_pseudo_counts(counts[:, None, None] * centre.probabilities)

    def compute_kl(self, q: CategoricalPosterior) -> Array:
        alpha = q.probabilities * q.strengths[:, :, None]
        return compute_dirichlet_divergence(alpha, self._prior(alpha))

    def predictive(self, q: CategoricalPosterior) -> tuple[Family, CategoricalParams]:
        return Categorical(self.family.n_categories), self.split(q)[0]

    def count_shape(self, centre: CategoricalParams) -> tuple[int, ...]:
        return jnp.shape(centre.probabilities)[:2]
