"""Distributions for the components of a mixture and the states of a hidden Markov model."""

from jaxem.families.base import Family, FamilyTraits, Kernel
from jaxem.families.conjugate.counts import CategoricalPosterior, PoissonPosterior
from jaxem.families.conjugate.gaussian import GaussianPosterior
from jaxem.families.covariance.rotated import COVARIANCES
from jaxem.families.directional import VonMisesFisher, VonMisesFisherParams
from jaxem.families.discrete.bernoulli import Bernoulli
from jaxem.families.discrete.binomial import Binomial, BinomialParams
from jaxem.families.discrete.categorical import Categorical, CategoricalParams
from jaxem.families.discrete.multinomial import Multinomial, MultinomialParams
from jaxem.families.exponential.exponential import Exponential, ExponentialParams
from jaxem.families.exponential.gamma import Gamma, GammaParams
from jaxem.families.exponential.poisson import Poisson, PoissonParams
from jaxem.families.factor.family import FactorAnalyzer
from jaxem.families.factor.params import FactorAnalyzerParams
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.gaussian.kernels import GaussianParams, GaussianStats
from jaxem.families.gaussian.student_t import StudentT
from jaxem.families.gaussian.student_t_params import StudentTParams
from jaxem.families.numerical.lifetimes import LogNormal, LogNormalParams, Weibull, WeibullParams
from jaxem.families.numerical.negative_binomial import NegativeBinomial, NegativeBinomialParams
from jaxem.families.numerical.proportions import Beta, BetaParams, Dirichlet, DirichletParams
from jaxem.families.product import Product
from jaxem.families.regression.autoregressive import Autoregressive
from jaxem.families.regression.glm import GLM, GLMParams
from jaxem.families.regression.multivariate import LinearParams
from jaxem.families.regression.univariate import LinearRegression
from jaxem.families.regression.univariate_params import RegressionParams
from jaxem.families.user.custom import Custom
from jaxem.families.user.exponential_family import ExponentialFamily
from jaxem.families.wrappers.submixture import Submixture, SubmixtureParams
from jaxem.families.wrappers.zero_inflated import ZeroInflated, ZeroInflatedParams

__all__ = [
    "COVARIANCES",
    "GLM",
    "Autoregressive",
    "Bernoulli",
    "Beta",
    "BetaParams",
    "Binomial",
    "BinomialParams",
    "Categorical",
    "CategoricalParams",
    "CategoricalPosterior",
    "Custom",
    "Dirichlet",
    "DirichletParams",
    "Exponential",
    "ExponentialFamily",
    "ExponentialParams",
    "FactorAnalyzer",
    "FactorAnalyzerParams",
    "Family",
    "FamilyTraits",
    "GLMParams",
    "Gamma",
    "GammaParams",
    "Gaussian",
    "GaussianParams",
    "GaussianPosterior",
    "GaussianStats",
    "Kernel",
    "LinearParams",
    "LinearRegression",
    "LogNormal",
    "LogNormalParams",
    "Multinomial",
    "MultinomialParams",
    "NegativeBinomial",
    "NegativeBinomialParams",
    "Poisson",
    "PoissonParams",
    "PoissonPosterior",
    "Product",
    "RegressionParams",
    "StudentT",
    "StudentTParams",
    "Submixture",
    "SubmixtureParams",
    "VonMisesFisher",
    "VonMisesFisherParams",
    "Weibull",
    "WeibullParams",
    "ZeroInflated",
    "ZeroInflatedParams",
]
