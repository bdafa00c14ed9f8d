"""Classification EM (Celeux and Govaert 1992), which is Viterbi training for an HMM."""

from jaxem.core.problem import Problem
from jaxem.methods.base import Method, StepInfo
from jaxem.utils.struct import PyTree


class HardEM(Method):
    """Give each row or sequence its most probable labels, and take the M-step for those labels.

    The steps never lower the complete-data likelihood, and end when the labels repeat. The reported
    objective is still that of the observed data, which may decrease, and is not at its maximum.
    """

    monotone = False
    can_pad = True

    def init(self, problem: Problem, params: PyTree) -> PyTree:
        return params

    def step(self, problem: Problem, params: PyTree) -> tuple[PyTree, StepInfo]:
        new_params = problem.m_step_under(params, problem.model.hard_posterior)
        return new_params, StepInfo(params, problem.objective(params), passes=3)
