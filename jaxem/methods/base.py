"""The protocol for a fitting method."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxem.core.problem import Problem
from jaxem.utils.struct import PyTree, Struct


class StepInfo(Struct):
    """The point that one step of a method evaluated.

    Attributes:
        params: The point.
        objective: The objective at `params`.
        collapsed: Whether `params` lies on a singularity of the likelihood. If None, the fit asks
            the model.
        remaining: The estimated gain from `params` to convergence, in nats; infinite if unknown. If
            None, the fit estimates it from the rate at which the steps shrink.
        accepted: False for a trial that the method rejects, of which only `passes` is counted.
        passes: The number of passes over the data that the step took.
        may_converge: False while the run must go on however short its steps, as during a schedule.
    """

    params: PyTree
    objective: Array
    collapsed: Array | None = None
    remaining: Array | None = None
    accepted: Array | bool = True
    passes: Array | int = 1
    may_converge: Array | bool = True


class Method(Struct, ABC):
    """An iterative method, defined by the pure functions `init` and `step`.

    A subclass is a frozen dataclass and a pytree, like a `Model`: annotated fields are leaves,
    which can be traced, and `jaxem.static()` marks the others.
    """

    monotone = True
    """Whether a decrease of the objective ends a run as a failure."""

    can_pad = False
    """Whether an eager fit may append rows of weight 0 to the data, to reuse a compiled program."""

    def tolerance(self, dtype: DTypeLike) -> float:
        """Return the default `tol`, in nats, for data of type `dtype`."""
        return 1e-4 if dtype == np.float32 else 1e-11

    def next_point(self, state: PyTree) -> PyTree:
        """Return the parameters at which the step from `state` takes its E-step.

        Raises:
            ValueError: The method needs more of the data than one E-step, so it cannot stream.
        """
        raise ValueError(
            f"{type(self).__name__} needs all the rows at once; EM and its accelerators can stream."
        )

    def get_last_em_step(self, state: PyTree) -> Any:
        """Return the last accepted `EMStep` in `state`, or None if the method keeps none."""
        return None

    @abstractmethod
    def init(self, problem: Problem, params: PyTree) -> PyTree:
        """Return the initial state for `problem`, from which the first step evaluates `params`."""

    @abstractmethod
    def step(self, problem: Problem, state: PyTree) -> tuple[PyTree, StepInfo]:
        """Evaluate one point and choose the next.

        Args:
            problem: The problem to solve.
            state: The state from `init` or from the previous step.

        Returns:
            The new state, and a `StepInfo` for the point that was evaluated.
        """
