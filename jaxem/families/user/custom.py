"""A family defined by a user's log-density function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms.seeding import draw_uniform
from jaxem.algorithms.softmax import weight_posterior
from jaxem.core.params import Fixed, cast
from jaxem.core.stats import RowStats
from jaxem.core.user_functions import bind_covariates, takes_covariates, wrap_callable_fields
from jaxem.data.chunks import mask_padding_rows
from jaxem.data.container import Data
from jaxem.families.base import FamilyTraits
from jaxem.families.columnwise import smooth_responsibilities
from jaxem.families.numerical.base import NumericalFamily, ScoreKernel
from jaxem.families.user.base import UserFamily, substitute_entries
from jaxem.utils.control import batch_any, select
from jaxem.utils.row_map import map_rows_last
from jaxem.utils.struct import PyTree, static

# The gain for each row at which the M-step of a start stops.
_START_TOLERANCE = 1e-3


class Custom(UserFamily, NumericalFamily):
    """Components with a user-defined density. The M-step is numerical unless `update` is given.

    Each function receives the parameters of one component; a mixture's parameters have a leading
    axis of length K. A function that has an argument ``covariates`` receives those of its rows.

    Args:
        log_density: ``log_density(params, x_row)`` for a row of shape ``(d,)``. If the columns are
            independent, return a term for each column; the terms of missing values are then
            omitted. A function that returns a scalar must handle NaN itself, except in rows with
            every value missing.
        like: Valid parameters of one component, as any pytree. Random initialisation runs an M-step
            from these values.
        constraints: The constraints on the parameters, as for `DiscreteLatent`.
        update: ``update(params, x, weights)`` returns the parameters that maximise the weighted
            log-density plus the log prior.
        draw: ``draw(params, key)`` returns one random row, for `sample` and for the multiple
            imputation of independent columns.
        column_moments: ``column_moments(params)`` returns the means and variances of independent
            columns, for `impute`.
        prior: ``prior(params)`` returns ln p(θ) for one component.
    """

    log_density: Callable[..., Array]
    like: Any
    constraints: Any = static(default=())
    update: Callable[..., PyTree] | None = None
    draw: Callable[..., Array] | None = None
    column_moments: Callable[..., tuple[Array, Array]] | None = None
    prior: Callable[..., Array] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        wrap_callable_fields(self, "log_density", "update", "column_moments")

    @property
    def traits(self) -> FamilyTraits:
        fields = frozenset({"covariates"} if takes_covariates(self.log_density) else ())
        return FamilyTraits(data_fields=fields, needs_rows=True)

    # E-step and M-step

    def _compute_terms(self, params: PyTree, chunk: Data) -> Array:
        """Return `log_density` for each component and row, ``(K, rows)`` or ``(K, d, rows)``."""

        def evaluate_row(params: PyTree, row: Data) -> Array:
            log_density = bind_covariates(self.log_density, row)(params, row.x)
            if (shape := jnp.shape(log_density)) not in ((), row.x.shape):
                raise ValueError(
                    f"log_density must return a number, or one for each column, not shape {shape}."
                )
            return jnp.asarray(log_density, row.x.dtype)

        return jax.vmap(lambda params: map_rows_last(partial(evaluate_row, params), chunk))(params)

    def tabulate(self, params: PyTree, chunk: Data) -> Array:
        """Return the log-density of each row of `chunk` under each component, ``(K, rows)``.

        It is 0 for a row of weight 0 that lies outside the support of any component.
        """
        has_column_terms = jax.eval_shape(self._compute_terms, params, chunk).ndim == 3
        is_unused, is_skipped = chunk.weights == 0, jnp.isnan(chunk.x)
        is_skipped = is_skipped if has_column_terms else is_skipped.all(axis=1, keepdims=True)

        def compute_terms(params: PyTree, is_skipped: Array) -> Array:
            x = substitute_entries(chunk, is_skipped)
            terms = self._compute_terms(params, chunk.replace_unchecked(x=x))
            return jnp.where(is_skipped.T[None], 0, terms if has_column_terms else terms[:, None])

        def find_invalid_rows() -> Array:
            terms = compute_terms(lax.stop_gradient(params), is_skipped)
            return is_unused & ~jnp.isfinite(terms).all(axis=(0, 1))

        is_invalid = lax.cond(batch_any(is_unused), find_invalid_rows, lambda: is_unused)
        return compute_terms(params, is_skipped | is_invalid[:, None]).sum(axis=1)

    def kernel(self, params: PyTree, data: Data) -> ScoreKernel:
        if self.update is None:
            return super().kernel(params, data)
        return self.build_density_kernel(params, data)

    def maximize_on_rows(
        self, params: PyTree, counts: Array, rows: RowStats, fixed: Fixed, tolerance: float
    ) -> PyTree:
        if (update := self.update) is None or fixed:
            return super().maximize_on_rows(params, counts, rows, fixed, tolerance)
        data = rows.data.replace_unchecked(weights=rows.data.row_weights)

        def update_component(params: PyTree, count: Array, q: Array) -> PyTree:
            # Fit an empty component to all the rows, and then discard the result.
            weights = weight_posterior(jnp.where(count == 0, 1, q)[:, None], data)[0]
            x = jnp.where(data.weights[:, None] > 0, data.x, 0)
            new_params = bind_covariates(update, mask_padding_rows(data))(params, x, weights)
            return select(count == 0, params, cast(new_params, x.dtype))

        return jax.vmap(update_component, (0, 0, 1))(params, counts, rows.q)

    # Initialisation

    def points(self, sample: Data) -> Array:
        uses_covariates = takes_covariates(self.log_density)
        return jnp.hstack(sample.list_numeric_columns()) if uses_covariates else sample.x

    def repartition(self, key: Array, sample: Data, labels: Array, k: int) -> Array:
        """With covariates, label the rows at random with probability 1/2; else return `labels`.

        Components that differ in their response to the covariates need not form clusters.
        """
        if not takes_covariates(self.log_density):
            return labels
        draws = draw_uniform(key, 1, sample.n_rows + 1)[0]
        random_labels = jnp.minimum(k * draws[1:], k - 1).astype(labels.dtype)
        return jnp.where(draws[0] < 0.5, random_labels, labels)

    def start(self, sample: Data, responsibilities: Array) -> PyTree:
        weights = smooth_responsibilities(responsibilities, sample)
        params = self.broadcast_like(len(responsibilities), sample.x.dtype)
        q = (weights / jnp.where(sample.weights > 0, sample.weights, 1)[None]).T
        return self.maximize_on_rows(
            params, weights.sum(axis=1), RowStats(sample, q), (), _START_TOLERANCE
        )

    # Imputation

    def _check_independent(self, params: PyTree, chunk: Data) -> None:
        terms = jax.eval_shape(self._compute_terms, params, chunk)
        if terms.ndim == 2 and chunk.x.shape[1] > 1:
            raise ValueError("To impute, log_density must return a term for each column.")

    def draw_missing(self, params: PyTree, key: Array, labels: Array, chunk: Data) -> Array:
        self._check_independent(params, chunk)
        return self.sample(params, key, labels, chunk)

    def moments(self, params: PyTree, chunk: Data) -> tuple[Array, Array]:
        if (column_moments := self.column_moments) is None:
            raise ValueError("To impute with a Custom family, give it `column_moments`.")
        self._check_independent(params, chunk)

        def compute_row_moments(row: Data) -> tuple[Array, ...]:
            moments = jax.vmap(bind_covariates(column_moments, row))(params)
            return tuple(moment.reshape(len(moment), -1) for moment in moments)

        means, variances = jax.vmap(compute_row_moments, out_axes=-1)(chunk)
        return means, variances
