"""One small problem for each model, usable with missing values, weights or batches."""

from dataclasses import dataclass, field, replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxem
from jaxem import families
from jaxem.algorithms.seeding import draw_uniform

N, STEPS = 48, 6
rng = np.random.default_rng(0)
GROUPS = 4.0 * (np.arange(N) % 3 == 0)[:, None] + rng.standard_normal((N, 2))
FACTORS = 1.3 * rng.standard_normal((N, 1)) + rng.standard_normal((N, 3))
LEVELS = rng.standard_normal((N, STEPS, 1)).cumsum(axis=1)
REGIMES = 4.0 * (LEVELS > 0) + rng.standard_normal(LEVELS.shape)
WALKS = LEVELS + rng.standard_normal(LEVELS.shape)
IS_FIRST, INPUTS = np.arange(N) % 3 == 0, rng.standard_normal(LEVELS.shape)
COUNTS = rng.poisson(np.exp(1 + 1.5 * IS_FIRST[:, None, None] + 0.3 * INPUTS))
COUNTS = 1.0 * COUNTS * (rng.random(LEVELS.shape) < 0.7)
MODES = 16.0 * (np.arange(N) % 2)[:, None] + 1.5 * rng.standard_normal((N, 1))
MODES[:4, 0] = -20, -14, 30, 36
PATTERN = np.kron(np.eye(2), np.ones((3, 1)))
SCORES = rng.standard_normal((N, 2)) @ [[1, 0.5], [0, 1]] @ PATTERN.T
SCORES += 0.7 * rng.standard_normal((N, 6))
DIRECTIONS = rng.vonmises(2.0 * IS_FIRST, 8)
SKEWED = np.column_stack(
    [
        rng.negative_binomial(2, np.where(IS_FIRST, 0.05, 0.3)),
        rng.beta(2 + 6 * IS_FIRST, 4),
        rng.lognormal(2.0 * IS_FIRST, 0.5),
        (1 + 3 * IS_FIRST) * rng.weibull(2, N),
        [rng.dirichlet([3, 3 + 9 * is_first]) for is_first in IS_FIRST],
        np.cos(DIRECTIONS),
        np.sin(DIRECTIONS),
    ]
)
SKEWED_FAMILIES = [
    getattr(families, name)()
    for name in ("NegativeBinomial", "Beta", "LogNormal", "Weibull", "Dirichlet", "VonMisesFisher")
]


def compute_observed_log_density(x, mean, scale):
    missing = jnp.isnan(x)
    return jnp.where(missing, 0, stats.norm.logpdf(jnp.where(missing, 0, x), mean, scale)).sum()


def compute_two_means_log_joint(params, x, z):
    return compute_observed_log_density(x, params["means"][z], params["scale"]) - np.log(2)


def compute_conditional_log_density(params, x, z):
    return compute_observed_log_density(x, z, params["scale"])


def compute_effect_log_density(params, z):
    return stats.norm.logpdf(z, params["means"], 1.3).sum()


def compute_random_effect_log_joint(params, x, z):
    return compute_conditional_log_density(params, x, z) + compute_effect_log_density(params, z)


def make_initializer(size):
    def start(data, key):
        jitter = draw_uniform(key, 1, size)[0]
        return {"means": 3.0 * np.arange(size) + jitter, "scale": 2.0}

    return start


def scale_prior(params):
    return -4 * params["scale"]


def make_continuous_latent(integrator):
    options = {"start": make_initializer(1), "integrator": integrator}
    return jaxem.ContinuousLatent(
        compute_random_effect_log_joint, 1, {"scale": "positive"}, **options
    )


@dataclass(frozen=True, eq=False)
class Case:
    """A model, its N rows, sequences or groups `x`, and the name of a parameter to fix in tests.

    Attributes:
        fields: Further arguments of `Data`, shaped like `x` on its leading axes.
        is_grouped: Whether the second axis of `x` is over the rows of a group.
        masks: Entries that are fixed in every test, at their values in `init`.
    """

    model: jaxem.Model
    x: np.ndarray
    fixed_name: str
    fields: dict = field(default_factory=dict)
    is_grouped: bool = False
    masks: dict = field(default_factory=dict)
    init: object = None

    def build_data(self, weights=None, units=np.s_[:]):
        """Return the given `units` as `Data`. Groups have three different sizes."""
        fields = {name: values[units] for name, values in ({"x": self.x} | self.fields).items()}
        if not self.is_grouped:
            return jaxem.Data(**fields, weights=weights)
        groups, positions = np.indices(fields["x"].shape[:2])
        is_kept = positions < STEPS - np.arange(N)[units, None] % 3
        fields = {name: values[is_kept] for name, values in (fields | {"groups": groups}).items()}
        return jaxem.Data(**fields, weights=None if weights is None else weights[fields["groups"]])

    @property
    def with_missing_values(self):
        x = self.x.copy()
        x.reshape(-1)[::7] = np.nan
        if isinstance(getattr(self.model, "family", None), families.Product):
            x[:, -2:] += 0 * x[:, -2:].sum(axis=1, keepdims=True)  # A direction is missing whole.
        return replace(self, x=x)

    @property
    def with_prior(self):
        if hasattr(self.model, "log_joint"):
            return self.model.replace(prior=scale_prior)
        return jaxem.with_weak_prior(self.model, self.build_data())

    @property
    def start(self):
        return _start(self)


@cache
def _start(case):
    return case.init or jax.device_get(jaxem.init(case.model, case.build_data(), jax.random.key(0)))


CASES = {
    "Mixture": Case(jaxem.Mixture(families.Gaussian(), 2), GROUPS, "weights"),
    "MultivariateNormal": Case(jaxem.MultivariateNormal(), GROUPS, "mean"),
    "FactorAnalysis": Case(jaxem.FactorAnalysis(1), FACTORS, "mean"),
    "VariationalMixture": Case(
        jaxem.VariationalMixture(families.Gaussian(), 2), GROUPS, "concentrations"
    ),
    "HMM": Case(jaxem.HMM(families.Gaussian(), 2), REGIMES, "initial"),
    "LinearGaussianSSM": Case(
        jaxem.LinearGaussianSSM.local_level(0.0, 1.0), WALKS, "emissions.covariance"
    ),
    "DiscreteLatent": Case(
        jaxem.DiscreteLatent(
            compute_two_means_log_joint, 2, {"scale": "positive"}, make_initializer(2)
        ),
        GROUPS,
        "scale",
    ),
    "ContinuousLatent, Quadrature, with groups": Case(
        jaxem.ContinuousLatent.from_conditional(
            compute_conditional_log_density,
            compute_effect_log_density,
            1,
            {"scale": "positive"},
            make_initializer(1),
            integrator=jaxem.Quadrature(5),
        ),
        WALKS,
        "scale",
        is_grouped=True,
    ),
    "ContinuousLatent, Variational": Case(
        make_continuous_latent(jaxem.Variational()), FACTORS, "scale"
    ),
    "ContinuousLatent, MonteCarlo": Case(
        make_continuous_latent(jaxem.MonteCarlo()), FACTORS, "scale"
    ),
    "GLM, ZeroInflated, groups in a Mixture": Case(
        jaxem.Mixture(families.ZeroInflated(families.GLM("poisson", tied=[0])), 2),
        COUNTS,
        "weights",
        {"covariates": INPUTS},
        is_grouped=True,
    ),
    "NegativeBinomial, Beta, LogNormal, Weibull, Dirichlet, VonMisesFisher": Case(
        jaxem.Mixture(families.Product(SKEWED_FAMILIES, [0, 1, 2, 3, [4, 5], [6, 7]]), 2),
        SKEWED,
        "weights",
    ),
    "Submixture, noise_density, error_variances": Case(
        jaxem.Mixture(families.Submixture(families.Gaussian("EII"), 2), 1, noise_density=0.01),
        MODES,
        "components.weights",
        {"error_variances": rng.uniform(0.1, 0.6, (N, 1))},
        init=jaxem.MixtureParams(
            np.array([0.9, 0.1]),
            families.SubmixtureParams(
                np.full((1, 2), 0.5),
                families.GaussianParams(np.array([[[0.0], [16]]]), np.ones((1, 2))),
            ),
        ),
    ),
    "HMM, Logistic transitions, stationary": Case(
        jaxem.HMM(
            families.Gaussian(),
            2,
            transition_model=jaxem.Logistic(),
            initial_distribution="stationary",
        ),
        REGIMES,
        "emissions.means",
        {"covariates": INPUTS},
        init=jaxem.HMMParams(
            None,
            jaxem.LogisticParams(np.zeros((2, 2, 2))),
            families.GaussianParams(np.array([[0.0], [4]]), np.ones((2, 1, 1))),
        ),
    ),
    "FactorAnalysis, correlated, with a mask": Case(
        jaxem.FactorAnalysis(2, correlated=True),
        SCORES,
        "mean",
        masks={"loadings": PATTERN == 0},
        init=jaxem.FactorParams(np.zeros(6), PATTERN, np.ones(6), np.eye(2)),
    ),
}


# The cases that need no more than the array `x`.
ARRAY_CASES = {
    name: case for name, case in CASES.items() if not (case.fields or case.is_grouped or case.masks)
} | {
    "ContinuousLatent, Quadrature": Case(
        make_continuous_latent(jaxem.Quadrature()), FACTORS, "scale"
    )
}
