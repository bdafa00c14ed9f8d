"""The `Moments` of each built-in model and family, used to check that float32 resolves a fit.

These functions take NumPy parameters in an eager call and JAX ones under a trace. Parameters may
have leading axes.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.core.params import get_named_leaves
from jaxem.core.resolution import EPS, MIN_SPREAD_ULPS, Magnitudes, Moments, iterate_moments
from jaxem.families import (
    GLM,
    Autoregressive,
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Dirichlet,
    Exponential,
    ExponentialFamily,
    FactorAnalyzer,
    Gamma,
    Gaussian,
    LinearRegression,
    LogNormal,
    Multinomial,
    NegativeBinomial,
    Poisson,
    Product,
    StudentT,
    Submixture,
    VonMisesFisher,
    Weibull,
    ZeroInflated,
)
from jaxem.families.wrappers.submixture import merge_axes
from jaxem.models.factor.model import FactorAnalysis
from jaxem.models.hmm.model import HMM
from jaxem.models.mixture.model import Mixture
from jaxem.models.multivariate_normal import MultivariateNormal
from jaxem.models.state_space.model import LinearGaussianSSM
from jaxem.models.variational.model import VariationalMixture
from jaxem.utils.control import is_traced

# Factor models store the uniquenesses apart from the loadings, so they resolve smaller ones.
_MIN_UNIQUENESS_FRACTION = 2e-6

# Up to this size of a log-partition, float32 gives a Gaussian's variance to 1e-3.
_MAX_LOG_PARTITION = 500

register = iterate_moments.register


@register(Mixture)
def _iterate_mixture(model: Mixture, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield from iterate_moments(model.family, params.components, magnitudes)
    if model.mixing is not None:
        sizes = _select_covariates(magnitudes, model.mixing.covariates)
        yield _describe_log_odds(params.weights.coefficients, sizes)


@register(HMM)
def _iterate_hmm(model: HMM, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield from iterate_moments(model.family, params.emissions, magnitudes)
    if model.transition_model is not None:
        sizes = _select_covariates(magnitudes, model.transition_model.covariates)
        yield _describe_log_odds(merge_axes(params.transitions.coefficients), sizes)


@register(VariationalMixture)
def _iterate_variational(model: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    if isinstance(model.family, Gaussian):
        yield from iterate_moments(model.family, params.components, magnitudes)


@register(MultivariateNormal)
def _iterate_normal(model: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield _describe_gaussian(params.mean[None], params.covariance[None])


@register(FactorAnalysis)
def _iterate_factor_model(model: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield _describe_factors(params.mean[None], params.loadings[None], params.uniquenesses[None])


@register(LinearGaussianSSM)
def _iterate_state_space(model: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    """Yield the one-step prediction error's moments, as the emission noise alone may be 0."""
    xp = jax.tree.leaves(params)[0].__array_namespace__()
    known = {name: xp.asarray(value) for name, value in model.known.items() if value is not None}
    values = known | get_named_leaves(params)

    def expand_covariance(part: str, structure: str) -> Any:
        covariance = values[f"{part}.covariance"]
        if structure == "full":
            return covariance
        variances = covariance[..., None] if structure == "spherical" else covariance
        size = values[f"{part}.matrix"].shape[-2]
        return variances[..., None] * _get_identity(size, variances.ndim + 1)

    loadings = values["emissions.matrix"]
    transition_noise = expand_covariance("transitions", model.transition_noise)
    emission_noise = expand_covariance("emissions", model.emission_noise)
    errors = xp.einsum("...ij,...jk,...lk->...il", loadings, transition_noise, loadings)
    errors = xp.add(*xp.broadcast_arrays(errors, emission_noise))
    if (means := magnitudes.x) is None:
        start = values.get("initial.mean", 0 * loadings[..., 0, :])
        means = xp.einsum("...ij,...j->...i", loadings, start)
        means = abs(means) + abs(values.get("emissions.offset", 0))
    means = xp.broadcast_to(means, errors.shape[:-1])
    yield _describe_gaussian(means[None], errors[None])._replace(covariances=None)
    # A float32 fit floors these covariances, but rounding can make float64 ones indefinite.
    for covariance in (transition_noise, emission_noise, values.get("initial.covariance")):
        if covariance is not None:
            noise = _describe_gaussian(xp.zeros_like(covariance[..., 0]), covariance)
            yield noise._replace(columns=None, judges_fit=False)


@register(Product)
def _iterate_product(family: Product, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    for part, part_params, columns in zip(family.families, params, family.columns, strict=True):
        x = None if magnitudes.x is None else magnitudes.x[np.array(columns)]
        for moments in iterate_moments(part, part_params, magnitudes._replace(x=x)):
            yield moments._replace(columns=moments.columns and columns)


@register(Gaussian)
def _iterate_gaussian(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield _describe_gaussian(params.means, params.covariances)


@register(StudentT)
def _iterate_student_t(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield _describe_gaussian(params.locations, params.scales)


@register(FactorAnalyzer)
def _iterate_factor_analyzer(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield _describe_factors(params.means, params.loadings, params.uniquenesses)


@register(LinearRegression)
def _iterate_regression(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    means = _sum_terms(params.coefficients, _select_covariates(magnitudes, family.covariates))
    yield _describe_gaussian(means[..., None], params.variances)


@register(Autoregressive)
def _iterate_autoregression(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    sizes = None
    if magnitudes.x is not None:
        covariates = [] if magnitudes.covariates is None else [magnitudes.covariates]
        sizes = magnitudes.x.__array_namespace__().concat(
            [magnitudes.x] * family.order + covariates
        )
    means = _sum_terms(params.coefficients, sizes)
    yield _describe_gaussian(means, params.covariances)._replace(covariances=None)


@register(Gamma)
def _iterate_gamma(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield _describe_independent(params.means, params.means / params.rates)


@register(Exponential)
def _iterate_exponential(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    means = 1 / (params.rates + (params.rates == 0))
    yield _describe_independent(means, means**2)


@register(Poisson)
def _iterate_poisson(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield _describe_independent(params.rates, params.rates + 1)


@register(GLM)
def _iterate_glm(family: GLM, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    columns = family.covariates
    if columns is None and magnitudes.covariates is not None:
        columns = tuple(j for j in range(len(magnitudes.covariates)) if j != family.offset)
    yield _describe_log_odds(params.coefficients, _select_covariates(magnitudes, columns))


@register(ZeroInflated)
def _iterate_zero_inflated(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield from iterate_moments(family.family, params.base, magnitudes)
    yield _describe_log_odds(params.coefficients, _select_covariates(magnitudes, family.covariates))


@register(Submixture)
def _iterate_submixture(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield from iterate_moments(family.family, merge_axes(params.components), magnitudes)


@register(NegativeBinomial)
def _iterate_negative_binomial(
    family: Any, params: Any, magnitudes: Magnitudes
) -> Iterator[Moments]:
    yield _describe_independent(params.means, 1 + params.means + params.means**2 / params.shapes)


@register(LogNormal)
def _iterate_log_normal(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield _describe_independent(1 + abs(params.log_means), params.log_variances)._replace(
        columns=None
    )


@register(Weibull)
def _iterate_weibull(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield _describe_independent(params.scales, (params.scales / params.shapes) ** 2)


@register(Beta)
def _iterate_beta(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    variances = params.means * params.betas / (1 + params.alphas + params.betas) ** 2
    yield _describe_independent(params.means, variances)


@register(Dirichlet)
def _iterate_dirichlet(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield _describe_independent(params.means, params.means**2 / (1 + params.concentrations))


@register(VonMisesFisher)
def _iterate_directions(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield _describe_gaussian(params.directions, 1 / (1 + params.concentrations))


@register(Bernoulli | Binomial | Categorical | Multinomial)
def _iterate_probabilities(family: Any, params: Any, magnitudes: Magnitudes) -> Iterator[Moments]:
    yield from ()


def _describe_gaussian(means: Any, covariances: Any) -> Moments:
    """Return the `Moments` of Gaussians with full, diagonal or spherical `covariances`."""
    xp = means.__array_namespace__()
    column_count = means.shape[-1]
    columns = tuple(range(column_count))
    if covariances.ndim <= means.ndim:
        variances = covariances if covariances.ndim == means.ndim else covariances[..., None]
        variances = xp.broadcast_to(variances, means.shape)
        return Moments(columns, means, variances, variances)
    variances = xp.broadcast_to(covariances.diagonal(0, -2, -1), means.shape)
    deviations = variances**0.5
    correlations = covariances / deviations[..., None] / deviations[..., None, :]
    # The ridge keeps a singular matrix invertible, and is far below any fraction that is tested.
    ridge = 16 * float(np.finfo(correlations.dtype).eps)
    inverses = xp.linalg.inv(correlations + ridge * _get_identity(column_count, covariances.ndim))
    conditional_variances = variances / abs(inverses.diagonal(0, -2, -1))
    return Moments(columns, means, variances, conditional_variances, covariances=covariances)


def _describe_log_odds(coefficients: Any, covariate_sizes: Any) -> Moments:
    """Return the `Moments` of a linear predictor whose unit, as that of log odds, is 1."""
    sizes = _sum_terms(coefficients, covariate_sizes)[..., None]
    return _describe_gaussian(sizes, 1 + 0 * sizes)._replace(columns=None)


def _describe_independent(means: Any, variances: Any) -> Moments:
    if means.ndim == 1:
        return _describe_gaussian(means[:, None], variances[:, None])
    return _describe_gaussian(means, variances)


def _describe_factors(means: Any, loadings: Any, uniquenesses: Any) -> Moments:
    noise = _describe_gaussian(means, uniquenesses)
    variances = (loadings**2).sum(axis=-1) + noise.variances
    return noise._replace(variances=variances, min_conditional_fraction=_MIN_UNIQUENESS_FRACTION)


def _get_identity(size: int, ndim: int) -> Any:
    return np.eye(size, dtype=np.float32).reshape(*[1] * (ndim - 2), size, size)


def _select_covariates(magnitudes: Magnitudes, columns: tuple[int, ...] | None) -> Any:
    if magnitudes.covariates is None or columns is None:
        return magnitudes.covariates
    return magnitudes.covariates[np.array(columns, int)]


def _sum_terms(coefficients: Any, sizes: Any) -> Any:
    """Return |β₀| + Σ |β_j sizes_j| with the sign of the intercept β₀, the first coefficient."""
    xp = coefficients.__array_namespace__()
    intercepts, slopes = coefficients[..., 0], coefficients[..., 1:]
    if sizes is None:
        return intercepts
    terms = abs(slopes * xp.broadcast_to(sizes, slopes.shape))
    return xp.copysign(abs(intercepts) + terms.sum(axis=-1), intercepts)


@register(ExponentialFamily)
def _iterate_exponential_family(
    family: Any, params: Any, magnitudes: Magnitudes
) -> Iterator[Moments]:
    sizes = _measure_log_partitions(family, params)
    sizes = sizes if is_traced(sizes) else np.asarray(sizes, np.float64)
    # Scaled so that a unit variance counts as narrow when a log-partition is at its limit.
    means = sizes / (_MAX_LOG_PARTITION * MIN_SPREAD_ULPS * EPS)
    yield Moments(None, means, 1 + 0 * means, 1 + 0 * means, cancellation=sizes)


@jax.jit
def _measure_log_partitions(family: ExponentialFamily, params: Any) -> jax.Array:
    """Return the magnitude of each component's log-partition, shape ``(K, 1)``; large if NaN."""
    params = jax.tree.map(lambda a, like: a.reshape(-1, *np.shape(like)), params, family.like)
    sizes = jnp.abs(jax.vmap(family.compute_coefficients)(params)[:, :1])
    return jnp.where(sizes < 1e18, sizes, 1e18)
