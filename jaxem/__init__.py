"""Maximum likelihood from incomplete data: verified, vmapped EM in JAX."""

import importlib
from types import ModuleType

from jaxem import families, geometry, online, priors, protocols
from jaxem.algorithms.gaussian_rows import Gaussians
from jaxem.algorithms.integrators import MonteCarlo, Quadrature, Variational
from jaxem.core.flags import Flags
from jaxem.core.masks import Equal
from jaxem.core.model import Model, Traits
from jaxem.core.params import Params
from jaxem.core.problem import Problem
from jaxem.data.container import Data
from jaxem.data.stream import Stream, StreamError
from jaxem.diagnostics.compare import compare
from jaxem.diagnostics.elbo import elbo_decomposition, half_steps, q_function, q_gradient
from jaxem.diagnostics.stationarity import classify_stationary_point, escape_saddle
from jaxem.diagnostics.verify import verify
from jaxem.fitting.fit import fit
from jaxem.fitting.result import FitResult, FitWarning, Status
from jaxem.functions import (
    e_step,
    em_step,
    expected_stats,
    flatten,
    forecast,
    init,
    log_likelihood,
    m_step,
    posterior,
    predict,
    sample,
    sample_posterior,
    score_samples,
    unflatten,
    with_weak_prior,
)
from jaxem.imputation.impute import condition, impute, multiple_impute
from jaxem.imputation.pooling import pool
from jaxem.io import load, save
from jaxem.methods.anderson import Anderson
from jaxem.methods.annealed_em import AnnealedEM
from jaxem.methods.base import Method, StepInfo
from jaxem.methods.custom import CustomMethod
from jaxem.methods.em import EM
from jaxem.methods.gradient import Gradient
from jaxem.methods.hard_em import HardEM
from jaxem.methods.natural_gradient import NaturalGradient
from jaxem.methods.newton import Newton
from jaxem.methods.saem import SAEM
from jaxem.methods.squarem import Squarem
from jaxem.migration import migrate_pickle
from jaxem.models import data_checks as _data_checks  # noqa: F401  It registers the built-in classes.
from jaxem.models import moments as _moments  # noqa: F401  So does this.
from jaxem.models.factor.model import FactorAnalysis
from jaxem.models.factor.params import FactorParams
from jaxem.models.factor.rotation import rotate
from jaxem.models.hmm.model import HMM, HMMParams
from jaxem.models.log_joint.continuous import ContinuousLatent
from jaxem.models.log_joint.discrete import DiscreteLatent
from jaxem.models.mixture.mixing import Logistic, LogisticParams
from jaxem.models.mixture.model import Mixture, MixtureParams
from jaxem.models.multivariate_normal import MultivariateNormal, NormalParams
from jaxem.models.sequence import SequenceModel
from jaxem.models.state_space.model import LinearGaussianSSM
from jaxem.models.state_space.params import Equation, Initial, SSMParams
from jaxem.models.variational.model import VariationalMixture, VariationalParams
from jaxem.selection.criteria import aic, bic, icl, n_parameters
from jaxem.selection.likelihood_ratio import likelihood_ratio_test
from jaxem.selection.select import select
from jaxem.uncertainty.bootstrap import bootstrap
from jaxem.uncertainty.information import convergence_rate, information, rate_spectrum
from jaxem.uncertainty.standard_errors import standard_errors
from jaxem.utils.struct import static

__all__ = [
    "EM",
    "HMM",
    "SAEM",
    "Anderson",
    "AnnealedEM",
    "ContinuousLatent",
    "CustomMethod",
    "Data",
    "DiscreteLatent",
    "Equal",
    "Equation",
    "FactorAnalysis",
    "FactorParams",
    "FitResult",
    "FitWarning",
    "Flags",
    "Gaussians",
    "Gradient",
    "HMMParams",
    "HardEM",
    "Initial",
    "LinearGaussianSSM",
    "Logistic",
    "LogisticParams",
    "Method",
    "Mixture",
    "MixtureParams",
    "Model",
    "MonteCarlo",
    "MultivariateNormal",
    "NaturalGradient",
    "Newton",
    "NormalParams",
    "Params",
    "Problem",
    "Quadrature",
    "SSMParams",
    "SequenceModel",
    "Squarem",
    "Status",
    "StepInfo",
    "Stream",
    "StreamError",
    "Traits",
    "Variational",
    "VariationalMixture",
    "VariationalParams",
    "aic",
    "bic",
    "bootstrap",
    "classify_stationary_point",
    "compare",
    "condition",
    "convergence_rate",
    "e_step",
    "elbo_decomposition",
    "em_step",
    "escape_saddle",
    "expected_stats",
    "families",
    "fit",
    "flatten",
    "forecast",
    "geometry",
    "half_steps",
    "icl",
    "impute",
    "information",
    "init",
    "likelihood_ratio_test",
    "load",
    "log_likelihood",
    "m_step",
    "migrate_pickle",
    "multiple_impute",
    "n_parameters",
    "online",
    "pool",
    "posterior",
    "predict",
    "priors",
    "protocols",
    "q_function",
    "q_gradient",
    "rate_spectrum",
    "rotate",
    "sample",
    "sample_posterior",
    "save",
    "score_samples",
    "select",
    "standard_errors",
    "static",
    "unflatten",
    "verify",
    "with_weak_prior",
]


def __getattr__(name: str) -> ModuleType:
    """Import the submodules with slow or optional dependencies on first use."""
    if name in ("plot", "sklearn", "testing"):
        return importlib.import_module(f"jaxem.{name}")
    raise AttributeError(f"module 'jaxem' has no attribute {name!r}")
