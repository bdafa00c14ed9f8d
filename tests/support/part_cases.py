"""GLMs, wrappers and the other composable families, each with an independent SciPy density."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy import special, stats

import jaxem
from jaxem import families as f

N = 96
rng = np.random.default_rng(0)
COVARIATES = np.column_stack([rng.normal([0, 3], 1, (N, 2)), rng.uniform(-0.5, 0.5, N)])
TRIALS = rng.integers(1, 12, N)
# Groups of 1 to about 30 rows, in no order.
GROUPS = np.minimum(rng.geometric(0.3, N), 4) * rng.integers(1, 8, N)
GROUP_WEIGHTS = (1 + GROUPS % 3).astype(float)
LABELS = GROUPS // 2 % 2


class Part(NamedTuple):
    """A family, the parameters of two components, and a frozen SciPy distribution of a component.

    `build_distribution(*leaves)` may return any object with `rvs` and `logpdf` or `logpmf`.
    """

    family: f.Family
    params: object
    build_distribution: Callable

    def get_distributions(self, params):
        leaves = [np.asarray(leaf, float) for leaf in jax.tree.leaves(params)]
        return [self.build_distribution(*row) for row in zip(*leaves, strict=True)]

    def draw(self, labels=LABELS, seed=1):
        """Return a row from the component of each label, shape ``(N, d)``."""
        rng = np.random.default_rng(seed)
        draws = [d.rvs(size=N, random_state=rng) for d in self.get_distributions(self.params)]
        return np.where(labels[:, None] == 0, *(np.reshape(a, (N, -1)) for a in draws)).astype(
            float
        )

    def compute_log_densities(self, params, x):
        """Return the log-density of each row of `x` under each component; 0 if it is missing."""
        is_missing = np.isnan(x).all(axis=1)
        x = np.where(is_missing[:, None], self.draw(), x).squeeze()

        def evaluate(distribution):
            if isinstance(distribution, stats.dirichlet([1, 1]).__class__):
                return distribution.logpdf(x.T)
            return (getattr(distribution, "logpmf", None) or distribution.logpdf)(x)

        log_densities = np.column_stack([evaluate(d) for d in self.get_distributions(params)])
        return np.where(is_missing[:, None], 0, log_densities)

    def get_fields(self, x):
        """Return the arguments of `Data` that the family needs beside `x`."""
        fields = {"covariates": COVARIATES, "trials": TRIALS}
        return {"x": x} | {n: a for n, a in fields.items() if n in self.family.traits.data_fields}


class _Mixed(NamedTuple):
    """A mixture of two distributions, of which the first has the given `probability`."""

    probability: object
    first: object
    second: object

    def rvs(self, size, random_state):
        draws = (d.rvs(size=size, random_state=random_state) for d in (self.first, self.second))
        return np.where(random_state.random(size) < self.probability, *draws)

    def logpdf(self, x):
        first, second = (d.logpmf(x) if hasattr(d.dist, "pmf") else d.logpdf(x) for d in self[1:])
        if hasattr(self.first.dist, "pmf") and not hasattr(self.second.dist, "pmf"):
            second = np.where(x == 0, -np.inf, second)  # A point mass outweighs any density.
        return np.logaddexp(np.log(self.probability) + first, np.log1p(-self.probability) + second)


def predict(coefficients):
    """Return the linear predictor, whose offset is the last covariate."""
    return coefficients[0] + COVARIATES[:, :2] @ coefficients[1:] + COVARIATES[:, 2]


def build_negative_binomial(mean, shape):
    return stats.nbinom(shape, shape / (shape + mean))


def build_glm(distribution, build_distribution, shapes=None, **options):
    coefficients = np.array([[-1.2, 0.6, 0.2], [0.9, -0.5, 0.2]])
    family = f.GLM(distribution, offset=2, **options)
    return Part(family, f.GLMParams(coefficients, shapes), build_distribution)


def inflate(part, covariates=()):
    """Return `part` with extra zeros, whose log odds depend on the given `covariates`."""
    coefficients = np.array([[-1.0, 0.5], [-0.4, -0.6]])[:, : 1 + len(covariates)]

    def build_distribution(*leaves):
        log_odds = leaves[-1][0] + COVARIATES[:, list(covariates)] @ leaves[-1][1:]
        base = part.build_distribution(*leaves[:-1])
        return _Mixed(special.expit(log_odds), stats.randint(0, 1), base)

    params = f.ZeroInflatedParams(part.params, coefficients)
    return Part(f.ZeroInflated(part.family, covariates), params, build_distribution)


def nest(part, components):
    """Return a `Submixture` of the family of `part`, with the given `components`."""

    def build_distribution(weights, *leaves):
        pair = [part.build_distribution(*(leaf[m] for leaf in leaves)) for m in range(2)]
        return _Mixed(weights[0], *pair)

    params = f.SubmixtureParams([[0.3, 0.7], [0.55, 0.45]], components)
    return Part(f.Submixture(part.family, 2), params, build_distribution)


PARTS = {
    "negative binomial": Part(
        f.NegativeBinomial(), f.NegativeBinomialParams([2.0, 30], [1.5, 6]), build_negative_binomial
    ),
    "beta": Part(f.Beta(), f.BetaParams([2.0, 14], [9.0, 4]), stats.beta),
    "dirichlet": Part(f.Dirichlet(), f.DirichletParams([[2.0, 9, 4], [12, 3, 3]]), stats.dirichlet),
    "log-normal": Part(
        f.LogNormal(),
        f.LogNormalParams([0.0, 2.5], [0.3, 0.5]),
        lambda mean, variance: stats.lognorm(variance**0.5, scale=np.exp(mean)),
    ),
    "weibull": Part(
        f.Weibull(), f.WeibullParams([1.0, 9], [1.5, 4]), lambda a, k: stats.weibull_min(k, scale=a)
    ),
    "von mises-fisher": Part(
        f.VonMisesFisher(),
        f.VonMisesFisherParams([[-0.6, 0.8, 0], [0, 0.6, 0.8]], [8.0, 25]),
        lambda direction, kappa: stats.vonmises_fisher(
            direction / np.linalg.norm(direction), kappa
        ),
    ),
    "poisson glm": build_glm("poisson", lambda b: stats.poisson(np.exp(predict(b))), tied=[1]),
    "bernoulli glm": build_glm("bernoulli", lambda b: stats.bernoulli(special.expit(predict(b)))),
    "binomial glm": build_glm("binomial", lambda b: stats.binom(TRIALS, special.expit(predict(b)))),
    "negative binomial glm": build_glm(
        "negative_binomial", lambda b, a: build_negative_binomial(np.exp(predict(b)), a), [1.0, 3]
    ),
    "gamma glm": build_glm(
        "gamma", lambda b, a: stats.gamma(a, scale=np.exp(predict(b)) / a), [3.0, 8]
    ),
}
_POISSON = Part(f.Poisson(), f.PoissonParams([3.0, 12]), stats.poisson)
_GAUSSIAN = Part(f.Gaussian("spherical"), None, lambda mean, v: stats.norm(mean[0], v**0.5))
PARTS |= {
    "zero-inflated poisson": inflate(_POISSON),
    "zero-inflated glm": inflate(PARTS["poisson glm"], [0]),
    "zero-inflated log-normal": inflate(PARTS["log-normal"]),
    "gaussian submixture": nest(
        _GAUSSIAN, f.GaussianParams([[[0.0], [4]], [[9], [14]]], [[0.5, 1], [1, 0.7]])
    ),
    "weibull submixture": nest(
        PARTS["weibull"], f.WeibullParams([[1.0, 5], [12, 30]], [[3.0, 6], [8, 7]])
    ),
}


def remove_rows(x):
    """Return `x` with every ninth row missing."""
    return np.where(np.arange(len(x))[:, None] % 9 == 0, np.nan, x)


def sum_mixture(log_densities, weights, groups=None, row_weights=1):
    """Return the log-likelihood of a mixture whose component the rows of each group share."""
    groups = np.arange(len(log_densities)) if groups is None else groups
    row_weights = np.broadcast_to(row_weights, len(groups))
    return sum(
        row_weights[groups == group][0]
        * special.logsumexp(log_densities[groups == group].sum(axis=0), b=weights)
        for group in np.unique(groups)
    )


def build_mixture(part, **options):
    return jaxem.Mixture(part.family, 2, **options), jaxem.MixtureParams([0.4, 0.6], part.params)
