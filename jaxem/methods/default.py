"""The default method, which is chosen for each problem from its size."""

from jaxem.core.coordinates import LocalCoordinates
from jaxem.core.problem import Problem
from jaxem.core.protocols import StatisticsQ
from jaxem.methods.anderson import Anderson
from jaxem.methods.base import Method, StepInfo
from jaxem.methods.em import EMStep
from jaxem.methods.newton import Newton, NewtonState
from jaxem.methods.observed_information import get_sample_size, uses_scores
from jaxem.utils.struct import PyTree

# `Newton` needs about a tenth of the passes of `Anderson` where EM is slow.
_MAX_PASSES_PER_MATRIX = 4


class DefaultMethod(Method):
    """`Newton` where its information matrix costs no more than a few passes, or else `Anderson`."""

    can_pad = True

    def init(self, problem: Problem, params: PyTree) -> PyTree:
        return (Newton() if _is_newton_cheap(problem, params) else Anderson()).init(problem, params)

    def next_point(self, state: PyTree) -> PyTree:
        return _get_method(state).next_point(state)

    def get_last_em_step(self, state: PyTree) -> EMStep:
        return _get_method(state).get_last_em_step(state)

    def step(self, problem: Problem, state: PyTree) -> tuple[PyTree, StepInfo]:
        return _get_method(state).step(problem, state)


def _get_method(state: PyTree) -> Newton | Anderson:
    return Newton() if isinstance(state, NewtonState) else Anderson()


def _is_newton_cheap(problem: Problem, params: PyTree) -> bool:
    size = len(LocalCoordinates(problem, params).zero)
    if not (uses_scores(problem, size) and problem.model.defines(StatisticsQ.compute_q)):
        return False
    # An accelerated or a numerical M-step already takes a second-order step.
    step = EMStep.build_placeholder(problem, params, use_accelerated_m_step=True)
    if step.safe is not None or step.newton is not None:
        return False
    row_count = problem.n_rows if problem.shards is None else problem.shards.n_rows
    row_count = sum(part.n_rows for part in problem.parts) if problem.parts else row_count
    # In rows of a pass: the scores, their outer product, and two eigendecompositions.
    matrix_cost = get_sample_size(size) * (96 + size / 8) + 8 * size**2
    return problem.streamed or matrix_cost <= _MAX_PASSES_PER_MATRIX * row_count
