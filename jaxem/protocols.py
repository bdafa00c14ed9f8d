"""The signatures of the optional methods of a `Model` that have no default."""

from jaxem.core.protocols import (
    ComponentEvidence,
    ConditionalMStep,
    Degeneracy,
    Imputation,
    Posterior,
    Prediction,
    Starts,
    StochasticEStep,
    WeakPrior,
)

__all__ = [
    "ComponentEvidence",
    "ConditionalMStep",
    "Degeneracy",
    "Imputation",
    "Posterior",
    "Prediction",
    "Starts",
    "StochasticEStep",
    "WeakPrior",
]
