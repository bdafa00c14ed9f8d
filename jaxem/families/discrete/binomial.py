"""Independent counts of successes."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem import priors
from jaxem.core.geometry.arrays import Probability
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.params import Fixed, Params
from jaxem.data.arrays import check_count
from jaxem.data.container import Data
from jaxem.families.base import FamilyTraits
from jaxem.families.columnwise import (
    ColumnStats,
    Columnwise,
    ObservedValues,
    compute_mean_trials,
    is_count,
    reshape_to_columns,
)
from jaxem.numerics.special import (
    compute_poisson_deviance,
    log_ratio,
    poisson_log_pmf_at_mean,
    replace_zeros,
    safe_divide,
)
from jaxem.utils.struct import internal, static


class BinomialParams(Params):
    """The success probabilities of K components: shape ``(K, d)``, or ``(K,)`` for one column."""

    probabilities: Array


class Binomial(Columnwise):
    """Components in which each column counts the successes in a known number of trials.

    Args:
        n_trials: The number of trials, if the data do not give it as ``Data(x, trials=...)``.
        prior: The prior on the probabilities.
    """

    n_trials: int | None = static(default=None)
    prior: priors.Beta | None = None
    mean_trials: Array | None = internal()

    params_type = BinomialParams
    support = "whole numbers from zero to a whole number of trials"
    geometry = TreeGeometry(probabilities=Probability())

    def __post_init__(self) -> None:
        priors.check_prior(self.prior, priors.Beta, self)
        if self.n_trials is not None:
            vars(self)["n_trials"] = check_count(self.n_trials, "n_trials", minimum=1)

    @property
    def traits(self) -> FamilyTraits:
        return FamilyTraits(
            data_fields=frozenset(["trials"] if self.n_trials is None else []), is_discrete=True
        )

    def trials(self, data: Data) -> Array:
        """Return the number of trials, as an array that broadcasts against `data.x`."""
        if self.n_trials is not None:
            return jnp.full((1, 1), self.n_trials, data.x.dtype)
        if data.trials is None:
            raise ValueError("A Binomial needs n_trials, or the data's own as trials=.")
        return data.trials

    def is_in_support(self, data: Data) -> Array:
        return is_count(data.x) & is_count(self.trials(data) - data.x)

    def _count_failures(self, observations: ObservedValues) -> Array:
        return jnp.where(
            observations.is_observed, self.trials(observations.chunk).T[None] - observations.x, 0
        )

    def compute_terms(
        self, params: BinomialParams, observations: ObservedValues
    ) -> tuple[Array, tuple[Array, ...]]:
        """Return the log-densities, and the counts of successes and failures.

        The density is written as two Poisson counts conditional on their total, which avoids
        cancellation for many trials.
        """
        p, x, y = params.probabilities, observations.x, self._count_failures(observations)
        deviance = compute_poisson_deviance(x, (x + y) * p) + compute_poisson_deviance(
            y, (x + y) * (1 - p)
        )
        return poisson_log_pmf_at_mean(x) + poisson_log_pmf_at_mean(y) - poisson_log_pmf_at_mean(
            x + y
        ) - deviance, (x, y)

    def update(self, params: BinomialParams, stats: ColumnStats, fixed: Fixed) -> BinomialParams:
        successes, failures = stats.sums
        if self.prior is not None:
            prior = self.prior.like(successes)
            successes, failures = successes + (prior.a - 1), failures + (prior.b - 1)
        return _clip_probabilities(
            safe_divide(successes, successes + failures, params.probabilities)
        )

    def compute_gain(
        self, params: BinomialParams, old: BinomialParams, stats: ColumnStats
    ) -> Array:
        pairs = zip(stats.sums, _list_outcomes(params), _list_outcomes(old), strict=True)
        return jnp.stack([n * log_ratio(replace_zeros(p), replace_zeros(q)) for n, p, q in pairs])

    def log_prior(self, params: BinomialParams) -> Array | float:
        prior = self.prior
        return 0.0 if prior is None else prior.log_density(reshape_to_columns(params.probabilities))

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        return self.replace(prior=priors.Beta(*[1 + 0.5 / n_components] * 2))

    def points(self, sample: Data) -> Array:
        return (sample.x + 0.5) / (self.trials(sample) + 1)

    def estimate_start(
        self, observations: ObservedValues, average: Callable[[Array], Array]
    ) -> BinomialParams:
        successes = average(observations.x)
        return _clip_probabilities(
            safe_divide(successes, successes + average(self._count_failures(observations)), 0.5)
        )

    def draw(self, params: BinomialParams, key: Array, conditioning_data: Data) -> Array:
        p = params.probabilities
        return jax.random.binomial(key, self.trials(conditioning_data), p, dtype=p.dtype)

    def compute_moments(self, params: BinomialParams, chunk: Data) -> tuple[Array, Array]:
        means = params.probabilities * self.trials(chunk).T[None]
        return means, means * (1 - params.probabilities)

    def measure_step(self, params: BinomialParams, new_params: BinomialParams) -> list[Array]:
        scale = 2 if self.mean_trials is None else 2 * jnp.sqrt(self.mean_trials)
        pairs = zip(_list_outcomes(new_params), _list_outcomes(params), strict=True)
        return [scale * (jnp.sqrt(new) - jnp.sqrt(old)) for new, old in pairs]

    def prepare(self, data: Data, n_components: int) -> Self:
        return self.replace(mean_trials=compute_mean_trials(self.trials(data), data))


def _list_outcomes(params: BinomialParams) -> list[Array]:
    """Return the probabilities of success and of failure."""
    return [params.probabilities, 1 - params.probabilities]


def _clip_probabilities(p: Array) -> BinomialParams:
    return BinomialParams(Probability.clip(p))
