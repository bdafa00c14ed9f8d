"""Natural gradient ascent (Amari 1998) in the metric of the complete data."""

import numpy as np
from jax import Array

from jaxem.core.problem import Problem
from jaxem.methods.base import Method, StepInfo
from jaxem.utils.control import is_traced
from jaxem.utils.struct import PyTree


class NaturalGradient(Method):
    """Step by `learning_rate` times I⁻¹ ∇, where I is the complete-data information, −∇²Q.

    The step has no units. With a learning rate of 1 it is one Newton step on Q, and converges at
    the rate of EM (Lange 1995). A learning rate of 2 or more diverges.

    Args:
        learning_rate: A positive number, which may be traced.
    """

    learning_rate: float | Array

    monotone = False
    can_pad = True

    def __post_init__(self) -> None:
        rate = self.learning_rate
        if not (
            is_traced(rate) or (np.ndim(rate) == 0 and not callable(rate) and 0 < rate < np.inf)
        ):
            raise ValueError(f"learning_rate must be a positive number, but is {rate!r}.")

    def init(self, problem: Problem, params: PyTree) -> PyTree:
        return params

    def step(self, problem: Problem, params: PyTree) -> tuple[PyTree, StepInfo]:
        objective, direction = problem.compute_natural_gradient(params)
        vector = (self.learning_rate * direction).astype(direction.dtype)
        return problem.displace(params, vector), StepInfo(params, objective)
