"""A method from one update function, which works in the data's own units."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxem.core.params import describe_shapes, restore_fixed
from jaxem.core.problem import Problem
from jaxem.core.user_functions import wrap_callable_fields
from jaxem.methods.base import Method, StepInfo
from jaxem.utils.struct import PyTree, static


class CustomMethod(Method):
    """Apply `update` until the parameters stop changing.

    Args:
        update: ``update(model, params, data, step)`` returns the next parameters. It receives the
            model that `fit` received, parameters in the data's units, a `Data` and the traced step
            index from 0, and may call any pure function, such as `em_step`. Fixed leaves are
            restored afterwards. Each new function object causes a compilation.
        monotone: Whether a decrease of the objective ends a run as `Status.FELL`.
    """

    update: Callable[..., PyTree]
    monotone: bool = static(default=False)

    def __post_init__(self) -> None:
        wrap_callable_fields(self, "update")

    def init(self, problem: Problem, params: PyTree) -> tuple[PyTree, Array]:
        return params, jnp.int32(0)

    def step(
        self, problem: Problem, state: tuple[PyTree, Array]
    ) -> tuple[tuple[PyTree, Array], StepInfo]:
        params, index = state
        user_params, data = (
            problem.to_user_params(params),
            problem.rows.replace_unchecked(spread=None),
        )
        updated = self.update(problem.user_model, user_params, data, index)
        if (actual := describe_shapes(updated)) != (expected := describe_shapes(user_params)):
            raise ValueError(
                f"update returned shapes {actual} for parameters of shapes {expected}."
            )
        new_params = restore_fixed(problem.from_user_params(updated), params, problem.fixed)
        return (new_params, index + 1), StepInfo(params, problem.objective(params), passes=2)
