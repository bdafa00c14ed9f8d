"""The base of models defined by a log-joint: declared constraints, and a numerical M-step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.geometry.base import Geometry
from jaxem.core.geometry.constraints import Constrained, validate_constraints
from jaxem.core.inheritance import overrides_computation
from jaxem.core.model import Model, Traits
from jaxem.core.newton.maximize import maximize_block
from jaxem.core.newton.objective import BlockQ, NumericalPart, RowTerms
from jaxem.core.params import Fixed
from jaxem.core.stats import NumericalStats, RowStats, compute_linear_term
from jaxem.core.user_functions import (
    bind_covariates,
    takes_covariates,
    wrap_callable,
    wrap_callable_fields,
)
from jaxem.data.arrays import expand_like
from jaxem.data.container import Data
from jaxem.data.groups import count_once_per_group
from jaxem.utils.struct import PyTree


class JointModel(Model, ABC):
    """A model defined by `log_joint`, whose statistics are the gradient of Q, the data and q."""

    if TYPE_CHECKING:

        @property
        def log_joint(self) -> Callable[..., Array]: ...
        @property
        def constraints(self) -> Any: ...
        @property
        def start(self) -> Callable[..., PyTree] | None: ...
        @property
        def prior(self) -> Callable[..., Array] | None: ...
        @property
        def log_latent(self) -> Callable[..., Array] | None: ...

    def __post_init__(self) -> None:
        wrap_callable_fields(self, "log_joint", "start", "prior")
        vars(self)["constraints"] = validate_constraints(self.constraints)

    def _evaluate_log_joint(self, params: PyTree, row: Data, z: Array) -> Array:
        """Return the term of ln p(x, z) for `row`, as a scalar."""
        if self.log_latent is None:
            value = bind_covariates(self.log_joint, row)(params, row.x, z)
            return _as_scalar(value, "log_joint", row)
        latent_term = count_once_per_group(row, self.evaluate_log_latent(params, row, z))
        return self.evaluate_log_conditional(params, row, z) + latent_term

    def evaluate_log_conditional(self, params: PyTree, row: Data, z: Array) -> Array:
        """Return ln p(x_row | z) for a model from `from_conditional`; 0 if `row` is all missing."""
        is_missing = row.missingness is not None and jnp.isnan(row.x).all()
        value = bind_covariates(self.log_joint, row)(params, jnp.where(is_missing, 1, row.x), z)
        return jnp.where(is_missing, 0, _as_scalar(value, "log_conditional", row))

    def evaluate_log_latent(self, params: PyTree, row: Data, z: Array) -> Array:
        """Return ln p(z) for a model from `from_conditional`; `row` is the head of its group."""
        assert self.log_latent is not None
        return _as_scalar(bind_covariates(self.log_latent, row)(params, z), "log_latent", row)

    def _with_log_latent(self, log_latent: Callable[..., Array]) -> Self:
        """Return the model in which `log_joint` is conditional on z, which has `log_latent`."""
        return self.replace(log_latent=wrap_callable(log_latent, "log_latent"))

    def preprocess_data(self, data: Data) -> Data:
        if data.groups is not None and self.log_latent is None:
            raise ValueError(
                f"The data have groups; build the model by {type(self).__name__}.from_conditional."
            )
        return super().preprocess_data(data)

    @abstractmethod
    def posterior(self, params: PyTree, data: Data) -> PyTree:
        """Return p(z|x,θ), or the model's approximation to it."""

    @abstractmethod
    def expected_log_joint(self, params: PyTree, data: Data, q: PyTree) -> Array:
        """Return E_q[ln p(x,z|θ)], which the M-step maximises."""

    @abstractmethod
    def compute_expected_terms(self, params: PyTree, chunk: Data, q: PyTree) -> Array:
        """Return E_q[ln p(x_i,z|θ)] for each row of `chunk`, without its weight."""

    @abstractmethod
    def compute_score(self, params: PyTree, data: Data) -> tuple[PyTree, Array]:
        """Return the gradient of Q(·|params) at `params`, and ln p(x|θ), from one pass."""

    def e_step(self, params: PyTree, data: Data) -> tuple[NumericalStats, Array]:
        score, log_likelihood = self.compute_score(params, data)
        return NumericalStats(score, RowStats(data, self.posterior(params, data))), log_likelihood

    def expected_stats(self, params: PyTree, data: Data, q: PyTree) -> NumericalStats:
        return NumericalStats(jax.grad(self.expected_log_joint)(params, data, q), RowStats(data, q))

    def m_step(self, params: PyTree, stats: NumericalStats) -> PyTree:
        return self.conditional_m_step(params, stats, ())

    def conditional_m_step(self, params: PyTree, stats: NumericalStats, fixed: Fixed) -> PyTree:
        if stats.rows is None:
            return params
        return maximize_block(_JointQ(self, params, stats.rows.data, stats.rows.q), params, fixed)

    def solves_masks(self, fixed: Fixed) -> bool:
        return True  # The Newton steps apply `restore_fixed`.

    def get_numerical_parts(
        self, params: PyTree, stats: NumericalStats, fixed: Fixed
    ) -> list[NumericalPart]:
        if overrides_computation(type(self)):
            return []
        return [
            NumericalPart.from_block(params, stats.score, fixed, partial(_JointQ, self, params))
        ]

    def compute_q(self, params: PyTree, old_params: PyTree, stats: NumericalStats) -> Array:
        if stats.rows is None:
            return compute_linear_term(stats.score, params, old_params)
        return self.expected_log_joint(params, stats.rows.data, stats.rows.q)

    def scaled_step(
        self, params: PyTree, new_params: PyTree, stats: NumericalStats
    ) -> Array | None:
        return None if stats.rows else jnp.zeros(0, jax.tree.leaves(params)[0].dtype)

    def init(self, data: Data, key: Array) -> PyTree:
        if self.start is None:
            name = type(self).__name__
            raise ValueError(f"To fit a {name} from a key, give it `start`; or give `init`.")
        return self.start(data, key)

    def log_prior(self, params: PyTree) -> Array | float:
        return 0.0 if self.prior is None else self.prior(params)

    @property
    def geometry(self) -> Constrained:
        return Constrained(self.constraints)

    @property
    def traits(self) -> Traits:
        uses_covariates = any(
            map(takes_covariates, filter(None, (self.log_joint, self.log_latent)))
        )
        return Traits(frozenset({"groups", "covariates"} if uses_covariates else {"groups"}))


def _as_scalar(value: Any, name: str, row: Data) -> Array:
    """Return the `value` of the user's function `name` as a scalar in the dtype of `row`."""
    value = jnp.asarray(value, row.x.dtype)
    if value.size != 1:
        raise ValueError(f"{name} must return one number, not shape {value.shape}.")
    return value.reshape(())


def replace_unused_rows(chunk: Data, usable: Array, row: Data) -> Data:
    """Return `chunk` with the values of `row` substituted where the mask `usable` is False."""

    def replace_rows(values: Array, replacement: Array) -> Array:
        if values.ndim == 1:
            return values
        return jnp.where(expand_like(usable, values), values, replacement[None])

    return jax.tree.map(replace_rows, chunk, row)


class _JointQ(BlockQ):
    """Q for all the parameters of a log-joint model, under `q` or the posterior at `old_params`."""

    model: JointModel
    old_params: PyTree
    data: Data
    q: PyTree = None

    @property
    def geometry(self) -> Geometry:
        return self.model.geometry

    @property
    def rows(self) -> tuple[Data, PyTree]:
        return self.data.as_weighted_rows(), self.q

    @property
    def total_weight(self) -> Array:
        return self.data.total_weight

    def build_terms(self, rows: tuple[Data, PyTree]) -> RowTerms:
        chunk, q = rows
        if q is None:  # For a curvature, a sampled row may stand for a group of its own.
            q = self.model.posterior(self.old_params, chunk.replace_unchecked(steps=None))
        return chunk.weights, lambda params: self.model.compute_expected_terms(params, chunk, q)

    def evaluate(self, params: PyTree) -> Array:
        return self.model.expected_log_joint(params, self.data, self.q)

    def log_prior(self, params: PyTree) -> Array | float:
        return self.model.log_prior(params)
