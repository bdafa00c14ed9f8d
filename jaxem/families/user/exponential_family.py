"""An exponential family defined by a user's statistics, natural parameters and log-partition."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxem.core.geometry.base import Geometry
from jaxem.core.newton.maximize import maximize_block
from jaxem.core.newton.objective import BlockQ, FreeCoordinates, RowTerms
from jaxem.core.params import Fixed, describe_shapes, get_named_leaves
from jaxem.core.user_functions import wrap_callable_fields
from jaxem.data.chunks import get_chunk_size, sum_over_rows
from jaxem.data.container import Data
from jaxem.families.base import Kernel
from jaxem.families.columnwise import smooth_responsibilities
from jaxem.families.user.base import UserFamily, substitute_entries
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide
from jaxem.utils.row_map import map_rows_last
from jaxem.utils.struct import PyTree, static

# The terms of a log-density cancel, to within the rounding error of the log-partition. A component
# whose log-density has an error above this many nats has collapsed.
_MAX_ROUNDING_ERROR = 0.01


class ExponentialKernel(Kernel):
    """The kernel whose log-densities and sums are each one matrix product with the features.

    The features of a row are (1, its log base measure, its statistics), or zeros if it is missing.
    """

    def __init__(self, family: ExponentialFamily, params: PyTree) -> None:
        self.family, self.coefficients = family, jax.vmap(family.compute_coefficients)(params)

    @property
    def width(self) -> int:
        return sum(self.coefficients.shape)

    def compute_features(self, chunk: Data) -> Array:
        return self.family.compute_features(chunk)

    def build_log_joint(self, log_weights: Array) -> Callable[[Array], Array]:
        return lambda features: log_weights[:, None] + matmul(self.coefficients, features)

    def compute_sums(self, features: Array, responsibilities: Array) -> tuple[Array, Array]:
        return responsibilities.sum(axis=1), matmul(responsibilities, features.T)


class ExponentialFamily(UserFamily):
    """Components with ln p = natural_parameters · statistics − log_partition + log_base_measure.

    The E-step is two matrix products, and the M-step is numerical but never reads the data. Each
    function receives one row of shape ``(d,)``, or the parameters of one component. A row must have
    all its values, or none.

    Args:
        statistics: ``statistics(x_row)`` returns the sufficient statistics, as any pytree.
        natural_parameters: ``natural_parameters(params)`` returns their coefficients, in the same
            structure and shapes.
        log_partition: ``log_partition(params)`` returns the log of the normalising constant.
        like: Valid parameters of one component, as any pytree. Random initialisation runs an M-step
            from these values.
        constraints: The constraints on the parameters, as for `DiscreteLatent`.
        log_base_measure: ``log_base_measure(x_row)`` returns the terms without any parameter.
        draw: ``draw(params, key)`` returns one random row, for `sample`.
        prior: ``prior(params)`` returns ln p(θ) for one component.
    """

    statistics: Callable[[Array], PyTree]
    natural_parameters: Callable[[PyTree], PyTree]
    log_partition: Callable[[PyTree], Array]
    like: Any
    constraints: Any = static(default=())
    log_base_measure: Callable[[Array], Array] | None = None
    draw: Callable[..., Array] | None = None
    prior: Callable[..., Array] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        names = "statistics", "natural_parameters", "log_partition", "log_base_measure"
        wrap_callable_fields(self, *names)

    # E-step and M-step

    def compute_coefficients(self, params: PyTree) -> Array:
        """Return the coefficient of each feature in the log-density of one component."""
        dtype = jax.tree.leaves(params)[0].dtype
        natural_parameters = ravel_pytree(self.natural_parameters(params))[0]
        return jnp.hstack(
            [-jnp.sum(self.log_partition(params)), 1, natural_parameters], dtype=dtype
        )

    def _compute_raw_features(self, x: Array) -> Array:
        def compute_row_features(row: Array) -> Array:
            base = 0 if self.log_base_measure is None else jnp.sum(self.log_base_measure(row))
            return jnp.hstack([1, base, ravel_pytree(self.statistics(row))[0]], dtype=row.dtype)

        return map_rows_last(compute_row_features, x)

    def compute_features(self, chunk: Data) -> Array:
        """Return the features of the rows of `chunk`, shape ``(2 + statistics, rows)``."""
        if chunk.missingness is None:
            features = self._compute_raw_features(chunk.x)
        else:
            is_missing = jnp.isnan(chunk.x).all(axis=1, keepdims=True)
            features = self._compute_raw_features(substitute_entries(chunk, is_missing))
            features = jnp.where(is_missing.T, 0, features)
        return jnp.where((chunk.weights == 0)[None] & ~jnp.isfinite(features), 0, features)

    def kernel(self, params: PyTree, data: Data) -> ExponentialKernel:
        return ExponentialKernel(self, params)

    def maximize(self, params: PyTree, counts: Array, stats: Array, fixed: Fixed) -> PyTree:
        def maximize_component(params: PyTree, sums: Array) -> PyTree:
            params = maximize_block(_StatisticsQ(self, sums), params, fixed)
            # On a single value, only rounding error keeps a variance above zero.
            error = jnp.finfo(sums).eps * jnp.abs(self.compute_coefficients(params)[0])
            return jax.tree.map(
                lambda a: jnp.where(error < _MAX_ROUNDING_ERROR, a, jnp.nan), params
            )

        return jax.vmap(maximize_component)(params, jnp.where(counts[:, None] > 0, stats, 0))

    def scale_m_step(
        self, params: PyTree, new_params: PyTree, counts: Array, stats: Array
    ) -> Array:
        def scale_component_step(params: PyTree, new_params: PyTree, sums: Array) -> Array:
            # Q is concave at its maximum, where its Hessian is the complete information.
            q, coordinates = (
                _StatisticsQ(self, sums),
                FreeCoordinates(self.geometry, new_params, ()),
            )
            step = coordinates.to_vector(params)

            def compute_gradient(vector: Array) -> Array:
                return jax.grad(lambda v: q.evaluate(coordinates.to_params(v)))(vector)

            hessian = jax.jacfwd(compute_gradient)(coordinates.zero)
            return -jnp.sqrt(jnp.abs(jnp.diag(hessian))) * step

        return jax.vmap(scale_component_step)(params, new_params, stats)

    def expected_log_density(
        self, params: PyTree, old_params: PyTree, counts: Array, stats: Array
    ) -> Array:
        return jnp.sum(jax.vmap(self.compute_coefficients)(params) * stats)

    def start(self, sample: Data, responsibilities: Array) -> PyTree:
        weights = smooth_responsibilities(responsibilities, sample)
        sums = matmul(weights, self.compute_features(sample).T)
        params = self.broadcast_like(len(weights), sample.x.dtype)
        return self.maximize(params, weights.sum(axis=1), sums, ())

    # Checks

    def check_data(self, data: Data) -> None:
        self._check_statistics(data)

    def check_shapes(self, params: PyTree, n_components: int, data: Data | None) -> None:
        super().check_shapes(params, n_components, data)
        if data is not None:
            self._check_statistics(data)

    def _check_statistics(self, data: Data) -> None:
        """Raise unless the statistics of a row of `data` have the natural parameters' shapes."""
        row = jax.ShapeDtypeStruct(data.x.shape[1:], data.x.dtype)
        statistics, natural = _trace_shapes.eval_shape(self, row)
        statistic_sizes, natural_sizes = (
            {name: leaf.size for name, leaf in get_named_leaves(tree).items()}
            for tree in (statistics, natural)
        )
        if statistic_sizes != natural_sizes:
            raise ValueError(
                f"statistics returns shapes {describe_shapes(statistics)} for a row of x, but "
                f"natural_parameters returns {describe_shapes(natural)}."
            )

    def data_violations(self, data: Data) -> dict[str, Array]:
        def count_invalid_rows(chunk: Data) -> Array:
            is_used = (chunk.weights > 0) & ~jnp.isnan(chunk.x).any(axis=1)
            is_finite = jnp.isfinite(self._compute_raw_features(chunk.x).sum(axis=0))
            return jnp.sum(is_used & ~is_finite, dtype=chunk.x.dtype)

        message = (
            "x has a row outside the support: its statistics or log_base_measure are not finite"
        )
        chunk_size = get_chunk_size(data.x.shape[1] ** 2)
        violations = {message: sum_over_rows(count_invalid_rows, data, chunk_size) > 0}
        if data.missingness is not None:
            message = (
                "column {column} of x is missing in a row that has other values, which an "
                "ExponentialFamily cannot take; use a Product with a family for each column"
            )
            is_missing = jnp.isnan(data.x)
            violations[message] = data.reduce_any(is_missing & ~is_missing.all(1, keepdims=True))
        return violations


@jax.jit
def _trace_shapes(family: ExponentialFamily, row: Array) -> tuple[PyTree, PyTree]:
    return family.statistics(row), family.natural_parameters(family.like)


class _StatisticsQ(BlockQ):
    """The term of Q for one component, from the `sums` of its features. They act as one row."""

    family: ExponentialFamily
    sums: Array

    @property
    def geometry(self) -> Geometry:
        return self.family.geometry

    @property
    def rows(self) -> Array:
        return self.sums[None]

    @property
    def total_weight(self) -> Array:
        return self.sums[0]

    def build_terms(self, rows: Array) -> RowTerms:
        return rows[:, 0], lambda params: safe_divide(self.evaluate(params), rows[:, 0])

    def evaluate(self, params: PyTree) -> Array:
        return jnp.sum(self.family.compute_coefficients(params) * self.sums)

    def log_prior(self, params: PyTree) -> Array | float:
        return 0.0 if self.family.prior is None else self.family.prior(params)
