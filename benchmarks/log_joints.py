"""Problems for user-defined models: data, a start, and each way to write the model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats

import jaxem
from jaxem import families

NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(41)


class MixtureProblem(NamedTuple):
    """A mixture whose `log_density` broadcasts over rows and components, with columns last."""

    x: Any
    components: dict
    constraints: dict
    log_density: Callable
    covariates: Any = None
    built_in: Any = None
    exponential_form: dict | None = None

    @property
    def weights(self):
        count = len(next(iter(self.components.values())))
        return np.full(count, 1 / count)

    @property
    def data(self):
        return jaxem.Data(self.x, covariates=self.covariates)

    def build_log_joint_model(self):
        def log_joint(params, x, z, covariates=None):
            component = {name: leaf[z] for name, leaf in params.items()}
            log_density = self.log_density(component, x, covariates).sum()
            return jnp.log(component["weights"]) + log_density

        constraints = self.constraints | {"weights": "simplex"}
        start = self.components | {"weights": self.weights}
        return jaxem.DiscreteLatent(log_joint, len(self.weights), constraints), start

    def _build_mixture(self, family, components=None):
        start = jaxem.MixtureParams(self.weights, components or self.components)
        return jaxem.Mixture(family, len(self.weights)), start

    @property
    def _like(self):
        return {name: leaf[0] for name, leaf in self.components.items()}

    def build_custom_model(self):
        log_density = lambda params, x: self.log_density(params, x, None)  # noqa: E731
        return self._build_mixture(families.Custom(log_density, self._like, self.constraints))

    def build_exponential_model(self):
        options = self.exponential_form | {"like": self._like, "constraints": self.constraints}
        return self._build_mixture(families.ExponentialFamily(**options))

    def build_built_in_model(self):
        family, params_type = self.built_in
        return self._build_mixture(family, params_type(*self.components.values()))

    def compute_marginal(self, params, data):
        """Return the log-likelihood as it would be written by hand, for all rows at once."""
        covariates = None if data.covariates is None else data.covariates[:, None]
        expanded = {name: leaf[None] for name, leaf in params.items()}
        log_densities = self.log_density(expanded, data.x[:, None], covariates).sum(axis=-1)
        return special.logsumexp(jnp.log(expanded["weights"]) + log_densities, axis=1).sum()


def draw_gaussians(n=50_000, d=4, k=5):
    rng = np.random.default_rng(0)
    means, scales = 1.5 * rng.standard_normal((k, d)), rng.uniform(0.7, 1.4, (k, d))
    labels = rng.integers(k, size=n)
    return MixtureProblem(
        rng.normal(means[labels], scales[labels]),
        {"means": means + 0.5 * rng.standard_normal((k, d)), "variances": np.full((k, d), 2.0)},
        {"variances": "positive"},
        lambda p, x, _: stats.norm.logpdf(x, p["means"], jnp.sqrt(p["variances"])),
        built_in=(families.Gaussian("diagonal"), families.GaussianParams),
        exponential_form={
            "statistics": lambda x: (x, x**2),
            "natural_parameters": lambda p: (p["means"] / p["variances"], -0.5 / p["variances"]),
            "log_partition": lambda p: (
                jnp.sum(p["means"] ** 2 / p["variances"] + jnp.log(2 * np.pi * p["variances"])) / 2
            ),
        },
    )


def draw_counts(n=20_000, d=10, k=4):
    rng = np.random.default_rng(1)
    rates = 4 * np.exp(0.3 * rng.standard_normal((k, d)))
    return MixtureProblem(
        rng.poisson(rates[rng.integers(k, size=n)]).astype(float),
        {"rates": rates * np.exp(0.3 * rng.standard_normal((k, d)))},
        {"rates": "positive"},
        lambda p, x, _: x * jnp.log(p["rates"]) - p["rates"] - special.gammaln(x + 1),
        built_in=(families.Poisson(), families.PoissonParams),
        exponential_form={
            "statistics": lambda x: x,
            "natural_parameters": lambda p: jnp.log(p["rates"]),
            "log_partition": lambda p: p["rates"].sum(),
            "log_base_measure": lambda x: -special.gammaln(x + 1).sum(),
        },
    )


def draw_answers(n=30_000, d=24, k=6):
    rng = np.random.default_rng(2)
    probabilities = rng.uniform(0.15, 0.85, (k, d))
    return MixtureProblem(
        (rng.random((n, d)) < probabilities[rng.integers(k, size=n)]).astype(float),
        {"p": 0.5 * probabilities + 0.5 * rng.random((k, d))},
        {"p": "probability"},
        lambda p, x, _: x * jnp.log(p["p"]) + (1 - x) * jnp.log1p(-p["p"]),
        built_in=(families.Bernoulli(), families.BinomialParams),
        exponential_form={
            "statistics": lambda x: x,
            "natural_parameters": lambda p: special.logit(p["p"]),
            "log_partition": lambda p: -jnp.log1p(-p["p"]).sum(),
        },
    )


def draw_regressions(n=30_000, p=8, k=3):
    rng = np.random.default_rng(3)
    covariates = np.c_[np.ones(n), rng.standard_normal((n, p - 1)) + rng.standard_normal((n, 1))]
    slopes, labels = rng.standard_normal((k, p)), rng.integers(k, size=n)
    y = rng.normal(np.sum(covariates * slopes[labels], axis=1), 0.5 + 0.5 * labels)
    return MixtureProblem(
        y[:, None],
        {"slopes": slopes + 0.5 * rng.standard_normal((k, p)), "scales": np.full((k, 1), 2.0)},
        {"scales": "positive"},
        lambda p, y, u: stats.norm.logpdf(y, jnp.sum(u * p["slopes"], -1)[..., None], p["scales"]),
        covariates,
    )


def draw_heavy_tails(n=30_000, d=3, k=4):
    rng = np.random.default_rng(4)
    centres, units = 2.5 * rng.standard_normal((k, d)), np.geomspace(1, 10, d)[None]
    return MixtureProblem(
        units * (centres[rng.integers(k, size=n)] + rng.standard_t(4, (n, d))),
        {"centres": units * (centres + rng.standard_normal((k, d))), "scales": units.repeat(k, 0)},
        {"scales": "positive"},
        lambda p, x, _: stats.t.logpdf(x, 4, p["centres"], p["scales"]),
    )


class ItemResponseProblem(NamedTuple):
    """The two-parameter logistic model, with one standard normal ability for each row."""

    data: Any

    @staticmethod
    def compute_log_conditional(params, x, z):
        logits = z[..., None] * params["slopes"] + params["intercepts"]
        return jnp.sum(x * logits - jax.nn.softplus(logits), axis=-1)

    def build_log_joint_model(self):
        def log_joint(params, x, z):
            return self.compute_log_conditional(params, x, z[0]) + stats.norm.logpdf(z[0])

        d = self.data.x.shape[1]
        return jaxem.ContinuousLatent(log_joint, 1), {
            "slopes": np.ones(d),
            "intercepts": np.zeros(d),
        }

    def compute_marginal(self, params, data):
        """Return the log-likelihood by Gauss-Hermite quadrature on nodes that all rows share."""
        terms = self.compute_log_conditional(params, data.x[:, None], NODES)
        return special.logsumexp(terms + np.log(NODE_WEIGHTS / NODE_WEIGHTS.sum()), axis=1).sum()


def draw_item_responses(n=3000, d=12):
    rng = np.random.default_rng(5)
    logits = rng.standard_normal((n, 1)) * rng.uniform(0.5, 2.5, d) + rng.standard_normal(d)
    return ItemResponseProblem(jaxem.Data(1.0 * (logits + rng.logistic(size=(n, d)) > 0)))


PROBLEMS = {
    "Diagonal Gaussians, 50000 × 4, K=5": draw_gaussians,
    "Poisson, 20000 × 10, K=4": draw_counts,
    "Bernoulli, 30000 × 24, K=6": draw_answers,
    "Regressions, 30000 × 8 covariates, K=3": draw_regressions,
    "Student's t in mixed units, 30000 × 3, K=4": draw_heavy_tails,
    "Item responses, 3000 × 12": draw_item_responses,
}
