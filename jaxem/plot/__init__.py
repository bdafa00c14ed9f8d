"""Plots. Each function draws on `ax`, by default the current matplotlib axes, and returns it.

Install the `plot` extra.
"""

from jaxem.plot.fits import density, ellipses, loadings, states
from jaxem.plot.runs import comparison, convergence, decomposition, optima, selection

__all__ = [
    "comparison",
    "convergence",
    "decomposition",
    "density",
    "ellipses",
    "loadings",
    "optima",
    "selection",
    "states",
]
