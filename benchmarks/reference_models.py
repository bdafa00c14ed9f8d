"""The jaxem call for each kind of case in a file of reference fits.

A case names its data file and columns, and has the log-likelihood, the parameter count and the
standard errors that another package reports.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxem
from jaxem import families


class Call(NamedTuple):
    """The arguments of a fit. `init` supplies only the values of what is `fixed`."""

    model: Any
    data: Any
    init: Any = None
    fixed: Any = ()


def build_glm_mixture(case, table):
    columns = case["columns"]
    free, tied = columns["covariates"], columns.get("tied_covariates", [])
    names = free + tied + ([columns["offset"]] if "offset" in columns else [])
    family = families.GLM(
        case["family"],
        tied=range(len(free), len(free + tied)),
        offset=len(names) - 1 if "offset" in columns else None,
    )
    extras = {"trials": table.get(columns.get("trials")), "groups": table.get(columns.get("group"))}
    data = jaxem.Data(table[columns["response"]], covariates=table[names], **extras)
    return Call(jaxem.Mixture(family, case["K"]), data)


def build_zero_inflated(case, table):
    columns = case["columns"]
    family = families.ZeroInflated(families.GLM(case["family"]), covariates=None)
    data = jaxem.Data(table[columns["response"]], covariates=table[columns["covariates"]])
    return Call(jaxem.Mixture(family, 1), data)


def build_mixture(case, table):
    columns = case["columns"]
    x = table[columns["response"]]
    family = {
        "negative_binomial_mixture": families.NegativeBinomial,
        "von_mises_fisher_mixture": families.VonMisesFisher,
        "beta_mixture": families.Beta,
        "weibull_mixture_censored": families.Weibull,
    }.get(case["kind"], families.Gaussian)()
    if isinstance(family, families.VonMisesFisher):
        x = x / np.linalg.norm(x, axis=1, keepdims=True)
    data = jaxem.Data(
        x,
        weights=table.get(columns.get("frequency")),
        censoring=1 - table[columns["event"]] if "event" in columns else None,
        error_variances=table.get(columns.get("error_variance")),
    )
    return Call(jaxem.Mixture(family, case["K"], noise_density=case.get("noise_density")), data)


def build_hmm(case, table):
    columns = case["columns"]
    if case["kind"] == "gmm_hmm":
        family = families.Submixture(families.Gaussian(), 2)
        return Call(jaxem.HMM(family, case["K"]), table[columns["response"]])
    (emission,) = columns["emissions"]
    x = table[emission["response"]]
    if case["kind"] == "glm_hmm":
        data = jaxem.Data(x, covariates=table[emission["covariates"]])
        return Call(jaxem.HMM(families.GLM(emission["family"]), case["K"]), data)
    # In jaxem a row drives the transition into it, so one that drives the next is shifted down.
    is_source = case["covariate_row"] == "source"
    covariates = table[columns["transition_covariates"]].shift(int(is_source), fill_value=0)
    model = jaxem.HMM(
        families.Gaussian(),
        case["K"],
        transition_model=jaxem.Logistic(),
        initial_distribution="free" if "initial" in case["estimates"] else "stationary",
    )
    return Call(model, jaxem.Data(x, covariates=covariates))


def build_confirmatory_factors(case, table):
    names, factors = case["columns"]["response"], case["columns"]["factors"]
    is_free = np.array([[name in factor for factor in factors] for name in names])
    is_correlated = bool(np.tril(case["estimates"]["factor_correlation"], -1).any())
    correlations = np.eye(len(factors)) if is_correlated else None
    init = jaxem.FactorParams(
        np.zeros(len(names)), 1.0 * is_free, np.ones(len(names)), correlations
    )
    model = jaxem.FactorAnalysis(len(factors), correlated=is_correlated)
    return Call(model, table[names], init, {"loadings": ~is_free})


def build_dynamic_factor(case, table):
    x = table[case["columns"]["response"]]
    known = {"initial.mean": [0.0], "initial.covariance": [[1.0]], "emissions.offset": None}
    model = jaxem.LinearGaussianSSM(1, emission_noise="diagonal", known=known)
    emissions = jaxem.Equation(np.ones((4, 1)), np.ones(4))
    init = jaxem.SSMParams(jaxem.Initial(), jaxem.Equation([[0.5]], [[1.0]]), emissions)
    if " tied" not in case["model"]:
        return Call(model, x, init, ["transitions.covariance"])
    fixed = {
        "emissions.matrix": jaxem.Equal([[0], [1], [0], [1]], fixed=np.eye(4, 1, dtype=bool)),
        "emissions.covariance": jaxem.Equal([1, 1, 0, 1]),
    }
    return Call(model, x, init, fixed)


def compute_rating_log_probability(params, x, z, covariates):
    return jnp.log(params["confusion"][covariates[0].astype(int), z, x[0].astype(int)])


def compute_class_log_probability(params, z):
    return jnp.log(params["weights"][z])


def build_dawid_skene(case, table):
    k, columns = case["K"], case["columns"]
    raters, ratings = (table[columns[name]] - 1 for name in ("rater", "response"))
    shape = raters.max() + 1, k

    def draw_start(data, key):
        confusion = jax.random.dirichlet(key, 1 + 4 * jnp.eye(k), shape)
        return {"weights": jnp.full(k, 1 / k), "confusion": confusion}

    model = jaxem.DiscreteLatent.from_conditional(
        compute_rating_log_probability,
        compute_class_log_probability,
        k,
        {"weights": "simplex", "confusion": "simplex"},
        start=draw_start,
    )
    return Call(model, jaxem.Data(ratings, covariates=raters, groups=table[columns["item"]]))


def compute_binomial_log_conditional(params, x, z, covariates):
    """The last covariate is the number of trials."""
    log_odds = params["coefficients"][0] + covariates[:-1] @ params["coefficients"][1:] + z[0]
    return stats.binom.logpmf(x[0], covariates[-1], jax.nn.sigmoid(log_odds))


def compute_intercept_log_density(params, z):
    return stats.norm.logpdf(z[0], 0, params["sd"])


def draw_binomial_start(data, key):
    coefficients = 0.3 * jax.random.normal(key, data.covariates.shape[1:])
    return {"coefficients": coefficients, "sd": 1.0}


def build_glmm(case, table):
    columns = case["columns"]
    model = jaxem.ContinuousLatent.from_conditional(
        compute_binomial_log_conditional,
        compute_intercept_log_density,
        1,
        {"sd": "positive"},
        start=draw_binomial_start,
    )
    covariates = table[[*columns["covariates"], columns["trials"]]]
    data = jaxem.Data(
        table[columns["response"]], covariates=covariates, groups=table[columns["group"]]
    )
    return Call(model, data)


def compute_growth_log_conditional(params, x, z, covariates):
    """The first covariate has a random slope."""
    mean = params["coefficients"][0] + covariates @ params["coefficients"][1:]
    return stats.norm.logpdf(x[0], mean + z[0] + z[1] * covariates[0], params["sd"])


def compute_effects_log_density(params, z):
    return stats.multivariate_normal.logpdf(z, jnp.zeros(2), params["covariance"])


def draw_growth_start(data, key):
    coefficients = jax.random.normal(key, (1 + data.covariates.shape[1],))
    return {
        "coefficients": coefficients,
        "sd": data.x.std(),
        "covariance": data.x.var() * jnp.eye(2),
    }


def build_linear_mixed(case, table):
    columns = case["columns"]
    model = jaxem.ContinuousLatent.from_conditional(
        compute_growth_log_conditional,
        compute_effects_log_density,
        2,
        {"sd": "positive", "covariance": "covariance"},
        start=draw_growth_start,
        integrator=jaxem.Quadrature(3),  # Exact, since the posterior is Gaussian.
    )
    covariates, groups = table[columns["covariates"]], table[columns["group"]]
    return Call(model, jaxem.Data(table[columns["response"]], covariates=covariates, groups=groups))


def compute_response_log_probability(params, x, z, covariates):
    item = covariates[0].astype(int)
    log_odds = params["intercepts"][item] + params["slopes"][item] * z[0]
    return jax.nn.log_sigmoid((2 * x[0] - 1) * log_odds)


def compute_ability_log_density(params, z):
    return stats.norm.logpdf(z[0])


def build_item_response(case, table):
    responses = table[case["columns"]["response"]].to_numpy()
    people, items = np.indices(responses.shape).reshape(2, -1)
    item_count = responses.shape[1]

    def draw_start(data, key):
        slopes = 0.5 + jax.random.uniform(key, (item_count,))
        return {"intercepts": jnp.zeros(item_count), "slopes": slopes}

    model = jaxem.ContinuousLatent.from_conditional(
        compute_response_log_probability, compute_ability_log_density, 1, start=draw_start
    )
    return Call(model, jaxem.Data(responses.ravel(), covariates=items, groups=people))


BUILDERS = {
    "glm_mixture": build_glm_mixture,
    "zero_inflated": build_zero_inflated,
    "confirmatory_factor": build_confirmatory_factors,
    "state_space_constrained": build_dynamic_factor,
    "dawid_skene": build_dawid_skene,
    "glmm": build_glmm,
    "linear_mixed": build_linear_mixed,
    "item_response": build_item_response,
}


def build_call(case, table):
    """Return the `Call` for `case`, whose data are the pandas frame `table`."""
    default = build_hmm if "hmm" in case["kind"] else build_mixture
    return BUILDERS.get(case["kind"], default)(case, table)
