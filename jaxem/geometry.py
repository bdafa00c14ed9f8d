"""Parameter spaces, from which to build the `geometry` of your own model or family."""

from jaxem.core.geometry.arrays import InverseDispersion, NonNegative, Positive, Probability, Real
from jaxem.core.geometry.base import Geometry
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.geometry.constraints import Constrained
from jaxem.core.geometry.simplex import Simplex

__all__ = [
    "Constrained",
    "Geometry",
    "InverseDispersion",
    "NonNegative",
    "Positive",
    "Probability",
    "Real",
    "Simplex",
    "TreeGeometry",
]
