"""A test case for each family: data, and an independent SciPy likelihood and prior."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special, stats

import jaxem
from jaxem import families as f
from jaxem import priors

N, WEIGHTS, MIXING_PRIOR = 160, np.array([0.4, 0.6]), 3.0


@dataclass(frozen=True)
class Case:
    """`log_density(x, extras, *leaves)` and `log_prior(*leaves)` are for one component.

    `kinds` names each leaf's domain for `maximize`, and `draw(rng, extras, *leaves)` gives N rows.
    """

    family: object
    prior: object
    truth: object
    kinds: tuple
    draw: Callable
    log_density: Callable
    log_prior: Callable
    extras: dict = field(default_factory=dict)

    @property
    def params(self):
        return jaxem.MixtureParams(WEIGHTS, self.truth)

    def model(self, prior):
        if not prior:
            return jaxem.Mixture(self.family, 2)
        family = self.prior if isinstance(self.prior, f.Family) else None
        family = family or self.family.replace(prior=self.prior)
        return jaxem.Mixture(family, 2, prior=priors.Dirichlet(MIXING_PRIOR))

    def fields(self, gaps=False, weights=False):
        """Return the keyword arguments of `Data`."""
        rng = np.random.default_rng(0)
        first, second = (self.draw(rng, self.extras, *leaves) for leaves in components(self.truth))
        x = np.where(rng.random((N, 1)) < WEIGHTS[0], first, second).astype(float)
        if gaps:
            x[rng.random(x.shape) < 0.15] = x[3] = np.nan
        return {"x": x, "weights": rng.integers(4, size=N) if weights else None, **self.extras}

    def log_joint(self, params, x):
        rows = [
            self.log_density(x, self.extras, *leaves) for leaves in components(params.components)
        ]
        return np.column_stack(rows) + np.log(params.weights)

    def objective(self, params, fields, prior):
        rows = special.logsumexp(self.log_joint(params, fields["x"]), axis=1)
        total = rows.sum() if fields["weights"] is None else fields["weights"] @ rows
        if prior:
            total += stats.beta.logpdf(params.weights[0], MIXING_PRIOR, MIXING_PRIOR)
            total += sum(
                np.sum(self.log_prior(*leaves)) for leaves in components(params.components)
            )
        return total


def components(tree):
    return list(zip(*[np.asarray(leaf, float) for leaf in jax.tree.leaves(tree)], strict=True))


def maximize(objective, start, kinds):
    """Return the maximum of `objective` by BFGS with numerical gradients.

    `kinds` names the domain of each leaf of `start`.
    """
    leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, start))

    def moved(leaf, kind, step):
        if kind == "covariance":
            root = np.linalg.cholesky(leaf) @ (np.eye(leaf.shape[-1]) + np.tril(step))
            return root @ root.mT
        if kind == "probability":
            return special.expit(special.logit(leaf) + step)
        scaled = leaf + step if kind == "real" else leaf * np.exp(step)
        return scaled / scaled.sum(axis=-1, keepdims=True) if kind == "simplex" else scaled

    def loss(vector):
        steps = np.split(0.1 * vector, np.cumsum([leaf.size for leaf in leaves])[:-1])
        rows = zip(leaves, kinds, steps, strict=True)
        params = [moved(leaf, kind, step.reshape(leaf.shape)) for leaf, kind, step in rows]
        return -objective(jax.tree.unflatten(structure, params))

    zero = np.zeros(sum(leaf.size for leaf in leaves))
    return -optimize.minimize(loss, zero, method="BFGS", options={"gtol": 1e-4}).fun


def make_independent_log_density(distribution):
    """Return a log-density that sums over independent columns and skips NaN values."""

    def log_density(x, extras, *leaves):
        return np.where(np.isnan(x), 0, distribution(np.nan_to_num(x, nan=1), *leaves)).sum(axis=1)

    return log_density


def make_marginal_log_density(distribution):
    """Return a log-density that evaluates the marginal of each row's observed values."""

    def log_density(x, extras, mean, matrix, *extra_leaves):
        log_densities, missing = np.zeros(len(x)), np.isnan(x)
        for pattern in np.unique(missing[~missing.all(axis=1)], axis=0):
            rows, is_observed = (missing == pattern).all(axis=1), ~pattern
            marginal_distribution = distribution(
                mean[is_observed], matrix[np.ix_(is_observed, is_observed)], *extra_leaves
            )
            log_densities[rows] = marginal_distribution.logpdf(x[np.ix_(rows, is_observed)])
        return log_densities

    return log_density


def compute_niw_log_prior(mean, matrix, *_):
    normal = stats.multivariate_normal.logpdf(mean, [1, 2], matrix / 0.5)
    return normal + stats.invwishart.logpdf(matrix, 5, SCALE)


def multinomial(x, extras, p):
    """Return the multinomial log-density of each row's observed counts.

    If `extras` has the trial counts, the missing categories are pooled into one; otherwise the
    density is conditional on the observed categories.
    """
    missing, counts = np.isnan(x), np.nan_to_num(x)
    total, missing_probability = counts.sum(axis=1), missing @ p
    kernel = counts @ np.log(p) - special.gammaln(counts + 1).sum(axis=1)
    if "trials" not in extras:
        return kernel + special.gammaln(total + 1) - special.xlogy(total, ~missing @ p)
    missing_count = extras["trials"] - total
    pooled = special.xlogy(missing_count, missing_probability) - special.gammaln(missing_count + 1)
    return kernel + special.gammaln(extras["trials"] + 1) + pooled


def compute_censored_log_density(x, side, distribution):
    log_terms = [distribution.logsf(x), distribution.logcdf(x)], distribution.logpdf(x)
    return np.nansum(np.select([side > 0, side < 0], *log_terms), axis=1)


def logistic_density(params, x):
    return jax.scipy.stats.logistic.logpdf(x, params["centres"], params["scales"])


def logistic_prior(params):
    return jax.scipy.stats.gamma.logpdf(params["scales"], 3.0).sum()


def logistic_draw(params, key):
    return params["centres"] + params["scales"] * jax.random.logistic(key, (2,))


def logistic_moments(params):
    return params["centres"], (jnp.pi * params["scales"]) ** 2 / 3


_rng = np.random.default_rng(1)
MEANS, SCALE = np.array([[0.0, 0], [5, 3]]), np.array([[2, 0.5], [0.5, 1]])
MATRICES = np.array([[[1, 0.6], [0.6, 1]], [[2, -0.5], [-0.5, 1]]])
NIW, GAMMA = priors.NormalInverseWishart([1, 2], 0.5, 5, SCALE), priors.Gamma(2.0, 0.5)
TRIALS, COVARIATES = _rng.integers(5, 15, N), _rng.standard_normal((N, 2)) + np.array([0, 3])
CENSORING = _rng.choice([-1, 0, 1], (N, 2), p=[0.1, 0.7, 0.2])
CATEGORY_PROBABILITIES = np.array(
    [
        [[0.7, 0.2, 0.1], [0.8, 0.2, 0], [0.6, 0.2, 0.2], [0.75, 0.25, 0]],
        [[0.15, 0.25, 0.6], [0.25, 0.75, 0], [0.2, 0.2, 0.6], [0.2, 0.8, 0]],
    ]
)


def gamma_prior(*leaves):
    return stats.gamma.logpdf(leaves[-1], 2, scale=2)


def compute_linear_predictor(coefficients):
    return (coefficients[0] + COVARIATES @ coefficients[1:])[:, None]


CASES = {
    "gaussian": Case(
        f.Gaussian(),
        NIW,
        f.GaussianParams(MEANS, MATRICES),
        ("real", "covariance"),
        lambda rng, _, mean, matrix: rng.multivariate_normal(mean, matrix, N),
        make_marginal_log_density(stats.multivariate_normal),
        compute_niw_log_prior,
    ),
    "censored gaussian": Case(
        f.Gaussian("diagonal"),
        NIW,
        f.GaussianParams(MEANS, np.array([[1.0, 1], [2, 1]])),
        ("real", "positive"),
        lambda rng, _, mean, variance: rng.normal(mean, variance**0.5, (N, 2)),
        lambda x, _, mean, variance: compute_censored_log_density(
            x, CENSORING, stats.norm(mean, variance**0.5)
        ),
        lambda mean, variance: (
            stats.norm.logpdf(mean, [1, 2], (variance / 0.5) ** 0.5)
            + stats.invgamma.logpdf(variance, 2.5, scale=np.diag(SCALE) / 2)
        ),
        {"censoring": CENSORING},
    ),
    "t": Case(
        f.StudentT(),
        NIW,
        f.StudentTParams(2 * MEANS, MATRICES, np.array([3.0, 3])),
        ("real", "covariance", "positive"),
        lambda rng, _, *own: stats.multivariate_t(*own).rvs(N, rng),
        make_marginal_log_density(stats.multivariate_t),
        compute_niw_log_prior,
    ),
    "poisson": Case(
        f.Poisson(),
        GAMMA,
        f.PoissonParams(np.array([[1.0, 20], [6, 30]])),
        ("positive",),
        lambda rng, _, rates: rng.poisson(rates, (N, 2)),
        make_independent_log_density(stats.poisson.logpmf),
        gamma_prior,
    ),
    "censored exponential": Case(
        f.Exponential(),
        GAMMA,
        f.ExponentialParams(np.array([[4.0, 3], [0.2, 0.3]])),
        ("positive",),
        lambda rng, _, rates: rng.exponential(1 / rates, (N, 2)),
        lambda x, _, rates: compute_censored_log_density(
            x, CENSORING, stats.expon(scale=1 / rates)
        ),
        gamma_prior,
        {"censoring": CENSORING},
    ),
    "gamma": Case(
        f.Gamma(),
        GAMMA,
        f.GammaParams(np.array([[0.7, 3], [20, 8]]), np.array([[1.0, 2], [3, 1]])),
        ("positive", "positive"),
        lambda rng, _, shapes, rates: rng.gamma(shapes, 1 / rates, (N, 2)),
        make_independent_log_density(
            lambda x, shapes, rates: stats.gamma.logpdf(x, shapes, scale=1 / rates)
        ),
        gamma_prior,
    ),
    "bernoulli": Case(
        f.Bernoulli(),
        priors.Beta(2.0, 3.0),
        f.BinomialParams(np.array([[0.2, 0.3, 0.2, 0.7, 0.25], [0.8, 0.75, 0.7, 0.2, 0.8]])),
        ("probability",),
        lambda rng, _, p: rng.random((N, 5)) < p,
        make_independent_log_density(stats.bernoulli.logpmf),
        lambda p: stats.beta.logpdf(p, 2, 3),
    ),
    "binomial": Case(
        f.Binomial(),
        priors.Beta([2.0, 1.5], 3.0),
        f.BinomialParams(np.array([[0.2, 0.5], [0.7, 0.9]])),
        ("probability",),
        lambda rng, _, p: rng.binomial(TRIALS[:, None], p),
        make_independent_log_density(lambda x, p: stats.binom.logpmf(x, TRIALS[:, None], p)),
        lambda p: stats.beta.logpdf(p, [2, 1.5], 3),
        {"trials": TRIALS},
    ),
    "categorical": Case(
        f.Categorical([3, 2, 3, 2]),
        priors.Dirichlet(2.0),
        f.CategoricalParams(CATEGORY_PROBABILITIES),
        ("simplex",),
        lambda rng, _, table: np.column_stack([rng.choice(3, N, p=p) for p in table]),
        make_independent_log_density(lambda x, table: np.log(table[np.arange(4), x.astype(int)])),
        lambda table: [stats.dirichlet.logpdf(p[p > 0], 2 + 0 * p[p > 0]) for p in table],
    ),
    "multinomial": Case(
        f.Multinomial(),
        priors.Dirichlet([2.0, 3, 1.5]),
        f.MultinomialParams(np.array([[0.6, 0.3, 0.1], [0.15, 0.25, 0.6]])),
        ("simplex",),
        lambda rng, _, p: rng.multinomial(TRIALS, p),
        multinomial,
        lambda p: stats.dirichlet.logpdf(p, [2, 3, 1.5]),
    ),
    "censored regression": Case(
        f.LinearRegression(),
        priors.NormalInverseGamma([1, 0, 0], [0.1, 0.5, 0.5], 2.0, 1.0),
        f.RegressionParams(np.array([[0.0, -2, 1], [4, 2, 1]]), np.array([0.5, 1])),
        ("real", "positive"),
        lambda rng, _, beta, variance: rng.normal(compute_linear_predictor(beta), variance**0.5),
        lambda x, _, beta, variance: compute_censored_log_density(
            x, CENSORING[:, :1], stats.norm(compute_linear_predictor(beta), variance**0.5)
        ),
        lambda beta, variance: (
            stats.norm.logpdf(beta, [1, 0, 0], (variance / np.array([0.1, 0.5, 0.5])) ** 0.5).sum()
            + stats.invgamma.logpdf(variance, 2, scale=1)
        ),
        {"covariates": COVARIATES, "censoring": CENSORING[:, 0]},
    ),
    "custom": Case(
        f.Custom(
            logistic_density,
            {"centres": np.zeros(2), "scales": np.ones(2)},
            {"scales": "positive"},
            draw=logistic_draw,
            column_moments=logistic_moments,
        ),
        logistic_prior,
        {"centres": MEANS, "scales": np.array([[0.5, 1], [1, 0.5]])},
        ("real", "positive"),
        lambda rng, _, centres, scales: rng.logistic(centres, scales, (N, 2)),
        make_independent_log_density(stats.logistic.logpdf),
        lambda centres, scales: stats.gamma.logpdf(scales, 3),
    ),
}
CASES["multinomial with trials"] = replace(CASES["multinomial"], extras={"trials": TRIALS})

# One family for each form of statistics and each extra field of the data.
REPRESENTATIVE_NAMES = ["binomial", "censored regression", "custom", "product"]

_normal, _counts = CASES["gaussian"], CASES["poisson"]
CASES["product"] = Case(
    f.Product([f.Gaussian(), f.Poisson()], [[3, 0], [1, 2]]),
    f.Product([f.Gaussian(prior=NIW), f.Poisson(GAMMA)], [[3, 0], [1, 2]]),
    (_normal.truth, _counts.truth),
    ("real", "covariance", "positive"),
    lambda rng, _, mean, matrix, rates: np.hstack(
        [_normal.draw(rng, _, mean, matrix), _counts.draw(rng, _, rates)]
    )[:, [1, 2, 3, 0]],
    lambda x, _, mean, matrix, rates: (
        _normal.log_density(x[:, [3, 0]], _, mean, matrix)
        + _counts.log_density(x[:, 1:3], _, rates)
    ),
    lambda mean, matrix, rates: compute_niw_log_prior(mean, matrix) + gamma_prior(rates).sum(),
)
