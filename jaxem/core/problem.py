"""An objective to maximise: a model, its data and the parameters held fixed."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.core.coordinates import LocalCoordinates
from jaxem.core.m_step import drop_unused_rows, maximize
from jaxem.core.model import Model
from jaxem.core.params import Fixed, cast, restore_fixed
from jaxem.core.protocols import Posterior, StatisticsQ, require_method
from jaxem.core.stats import PrecomputedSummary, Summary
from jaxem.data.container import Data
from jaxem.data.missing import assume_missing_values, has_missing_values
from jaxem.data.shards import map_over_shards
from jaxem.numerics.newton import solve_information
from jaxem.utils.control import batch_any, is_eager, stop_traced_gradients
from jaxem.utils.struct import PyTree, Struct, static


class Problem(Struct):
    """An objective to maximise, as a `Method` receives it.

    A method works with the parameters of the prepared `model`, which may be shifted or whitened;
    `to_user_params` and `from_user_params` convert them. A *vector* is a step from such parameters
    in flat, unconstrained coordinates.

    Attributes:
        model: The prepared model.
        data: The data, or a weighted sample of them if they are streamed or sharded.
        fixed: The names of the leaves that must keep their values.
        user_model: The model that `fit` received.
        recorder: What to record at each step, or None.
        parts: The result of `Model.reduce`, on which to take EM steps.
        summary: The result of `Model.summarize`, used for EM steps if no value is missing.
        has_missing: Whether any value is missing, for traced data that have a summary.
        key: The PRNG key for a stochastic method's draws.
        shards: All the rows, on several devices. `data` is then only a substitute for them.
        streamed: Whether the rows are on the host, which supplies `summary` for each step.
        covariance_error: The relative error of ill-conditioned covariances, if it is known.
    """

    model: Model
    data: Data
    fixed: Fixed = static()
    user_model: Model | None = None
    recorder: Any = None
    parts: tuple[Data, ...] | None = None
    summary: Summary | None = None
    has_missing: Array | None = None
    key: Array | None = None
    shards: Data | None = None
    streamed: bool = static(default=False)
    covariance_error: Array | None = None

    @classmethod
    def prepare(cls, model: Model, data: Data, fixed: Fixed) -> Self:
        """Return the problem for `model.prepare(data)`, in that model's coordinates."""
        return cls(prepare_model(model, data, fixed), data, fixed, model)

    def with_reduced_data(self) -> Self:
        """Return this problem with `summary` set, or else `parts` if the data are concrete."""
        missingness = self.data.missingness
        if not (missingness and missingness.is_static) and (
            summary := self.model.summarize(self.data)
        ):
            return self.replace(
                summary=summary, has_missing=missingness and has_missing_values(self.data)
            )
        return self.replace(parts=self.model.reduce(self.data)) if is_eager(self) else self

    @property
    def n_rows(self) -> int:
        """Return the number of rows that an E-step may have to process."""
        return (
            self.summary.n_rows if self.summary and self.has_missing is None else self.data.n_rows
        )

    @property
    def rows(self) -> Data:
        """Return `shards` if set, or else `data`: all the rows, unless they are streamed."""
        return self.shards or self.data

    def objective(self, params: PyTree) -> Array:
        """Return ln p(x|θ) + ln p(θ) at `params`."""
        total = map_over_shards(partial(self.model.log_likelihood, params), self.rows)
        return total + self.model.log_prior(params)

    def e_step(self, params: PyTree) -> tuple[Array, PyTree]:
        """Return the objective and the expected statistics at `params`."""
        stats, log_likelihood = self._e_step(params)
        if jnp.shape(log_likelihood) != ():
            raise ValueError(
                f"e_step returned a log-likelihood of shape {jnp.shape(log_likelihood)}; "
                "it must be the total over rows."
            )
        return jnp.asarray(log_likelihood + self.model.log_prior(params), self.data.x.dtype), stats

    def cache_e_step(self, params: PyTree) -> Self:
        """Return a copy of this problem, valid only at `params`, that reuses one E-step there."""
        return self.replace(summary=PrecomputedSummary(self._e_step(params)), has_missing=None)

    def m_step(self, params: PyTree, stats: PyTree) -> PyTree:
        """Return the M-step from the `stats` at `params`, in which `fixed` leaves do not change."""
        return maximize(self.model, params, stats, self.fixed, partial(self._compute_q, params))

    def _compute_q(self, params: PyTree, new_params: PyTree) -> Array:
        return map_over_shards(partial(self.model.q_function, new_params, params), self.rows)

    def em_step(self, params: PyTree) -> tuple[Array, PyTree, PyTree]:
        """Return the objective and the statistics at `params`, and the next parameters."""
        objective, stats = self.e_step(params)
        return objective, stats, self.m_step(params, stats)

    def _e_step(self, params: PyTree) -> tuple[PyTree, Array]:
        if (summary := self.summary) is None:
            terms = [
                map_over_shards(partial(self.model.e_step, params), part)
                for part in self.parts or [self.rows]
            ]
            return jax.tree.map(lambda first, *rest: sum(rest, first), *terms)
        if self.has_missing is None or self.data.missingness is None:
            return summary.e_step(params)
        data = assume_missing_values(self.data)
        return lax.cond(
            batch_any(self.has_missing),
            lambda theta: self.model.e_step(theta, data),
            summary.e_step,
            params,
        )

    def m_step_under(self, params: PyTree, compute_q: Callable[[PyTree, Data], PyTree]) -> PyTree:
        """Return the M-step from `params` if the posterior were ``compute_q(params, data)``."""
        expected_stats = require_method(self.model, Posterior.expected_stats)
        stats = map_over_shards(
            lambda rows: expected_stats(params, rows, compute_q(params, rows)), self.rows
        )
        return self.m_step(params, stats)

    def build_q(
        self, params: PyTree, *, is_first_order: bool
    ) -> tuple[Array, Callable[[PyTree], Array]]:
        """Return the objective at `params`, and Q(·|params) plus the log prior.

        If `is_first_order`, only the gradient of the function at `params` needs to be correct.
        """
        model = self.model
        if model.defines(StatisticsQ.compute_q):
            objective, stats = self.e_step(params)
            stats = drop_unused_rows(model, params, stats, ()) if is_first_order else stats
            compute_q = require_method(model, StatisticsQ.compute_q)
            return objective, lambda new: compute_q(new, params, stats) + model.log_prior(new)

        def compute_penalized_q(new_params: PyTree) -> Array:
            return self._compute_q(params, new_params) + model.log_prior(new_params)

        uses_likelihood = is_first_order and not model.has_q_function
        objective = jnp.asarray(self.objective(params), self.data.x.dtype)
        return objective, self.objective if uses_likelihood else compute_penalized_q

    def compute_gradient(self, params: PyTree) -> tuple[Array, Array]:
        """Return the objective at `params`, and its gradient as a vector.

        By Fisher's identity this is the gradient of Q, so it costs about one E-step.
        """
        objective, compute_q = self.build_q(params, is_first_order=True)
        return objective, LocalCoordinates(self, params).gradient(compute_q)

    def compute_natural_gradient(self, params: PyTree) -> tuple[Array, Array]:
        """Return the objective at `params`, and the inverse information times its gradient.

        The information is that of the complete data, −∇²Q, made positive definite.
        """
        objective, compute_q = self.build_q(params, is_first_order=False)
        coordinates = LocalCoordinates(self, params)
        is_dimensionless = ravel_pytree(self.model.unit_free(params))[0]
        gradient, multiply = coordinates.curvature(compute_q)
        is_free = coordinates.present & (~coordinates.bounded | (gradient > 0))
        return objective, solve_information(multiply, gradient, is_free, is_dimensionless)

    def displace(self, params: PyTree, vector: Array) -> PyTree:
        """Return the valid parameters at `vector` from `params`, keeping the fixed leaves."""
        return LocalCoordinates(self, params).params(vector)

    def to_user_params(self, params: PyTree) -> PyTree:
        """Return `params` as parameters of `user_model`, in the data's units."""
        return self.model.geometry.to_external(params)

    def from_user_params(self, params: PyTree) -> PyTree:
        """Return the parameters of `model` for those of `user_model`."""
        return self.model.geometry.to_internal(cast(params, self.data.x.dtype))

    def from_local_coordinates(self, origin: PyTree, step: PyTree) -> PyTree:
        """Return the parameters at displacement `step` from `origin`, keeping the fixed leaves."""
        return restore_fixed(
            self.model.geometry.from_local_coordinates(origin, step), origin, self.fixed
        )

    @staticmethod
    def compute_ulp_tolerance(objective: Array) -> Array:
        """Return a few ulps (units in the last place) of `objective`."""
        return 4 * float(jnp.finfo(objective.dtype).eps) * jnp.abs(objective)

    def compute_rounding_tolerance(self, objective: Array) -> Array:
        """Return the largest decrease in `objective` that rounding or integration can cause."""
        eps = float(jnp.finfo(objective.dtype).eps)
        # A fast E-step may lose a few thousand ulps of each row's log-density.
        per_row = (1e-3 if eps > 1e-10 else 1e-9) + self.model.error(self.data)
        if self.covariance_error is not None:
            per_row += self.covariance_error
        return 64 * eps * jnp.abs(objective) + self.data.total_weight * per_row


def prepare_model(model: Model, data: Data, fixed: Fixed) -> Model:
    """Return `model.prepare(data)`, or `model` if that would mix the entries that `fixed` masks."""
    return model.prepare(stop_traced_gradients(data)) if model.can_prepare(fixed) else model


@jax.custom_jvp
def compute_objective_by_e_step(problem: Problem, params: PyTree) -> Array:
    """Return the objective at `params`, with a first derivative in them from Fisher's identity."""
    return problem.e_step(params)[0]


@compute_objective_by_e_step.defjvp
def _objective_jvp(primals: tuple[Problem, PyTree], tangents: Any) -> tuple[Array, Array]:
    problem, params = primals
    objective, compute_q = problem.build_q(params, is_first_order=True)
    return objective, jax.jvp(compute_q, (params,), (tangents[1],))[1].astype(objective.dtype)
