"""Any model with a continuous latent vector for each row, from its joint density alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.algorithms.gaussian_fit import LogDensity, fit_laplace
from jaxem.algorithms.gaussian_rows import Gaussians, check_gaussians
from jaxem.algorithms.integrators import (
    Integrator,
    MonteCarlo,
    Particles,
    Quadrature,
    as_particles,
)
from jaxem.algorithms.modes import estimate_missed_mass
from jaxem.algorithms.softmax import expectation
from jaxem.core.flags import Flags
from jaxem.core.model import Traits
from jaxem.core.params import Fixed, cast
from jaxem.core.stats import NumericalStats
from jaxem.core.user_functions import bind_covariates, wrap_callable_fields
from jaxem.data.arrays import check_count
from jaxem.data.chunks import get_chunk_size, map_over_rows, sum_over_rows
from jaxem.data.container import Data
from jaxem.data.groups import copy_from_heads, divide_by_group_size, weight_heads
from jaxem.data.sequences import as_rows
from jaxem.models.log_joint.base import JointModel, replace_unused_rows
from jaxem.models.log_joint.groups import GroupTable
from jaxem.utils.struct import PyTree, internal, static

# The maximum number of array elements stored for the Monte Carlo draws of all rows.
_MAX_STORED_ELEMENTS = 2**28

# The number of burn-in steps that a sampler discards when it is called outside a fit.
_BURN_IN_STEPS = 100

Q = Particles | Gaussians


class ContinuousLatent(JointModel):
    """A model with an E-step by numerical integration, and a numerical M-step that never lowers Q.

    Its posterior is a `Particles`, or under `Variational` a `Gaussians`. A q may be either, and
    both have `means` and `covariances`. `predict` gives the means.

    Args:
        log_joint: ``log_joint(params, x_row, z)`` is ln p(x_row, z) for a z of shape ``(n_dims,)``
            that may take any real values. It must be smooth in z, and finite at zero. If it has an
            argument ``covariates``, it receives the row's covariates, as do `draw` and a sampler.
        n_dims: The length of z.
        constraints: As for `DiscreteLatent`.
        start: ``start(data, key)`` draws initial parameters; required to fit from a PRNG key.
        prior: ``prior(params)`` is ln p(θ), for MAP-EM.
        integrator: `Quadrature()`, `Variational()` or `MonteCarlo()`.
        draw: ``draw(params, key)`` returns one row and its z, for `sample`.
    """

    log_joint: Callable[..., Array]
    n_dims: int = static()
    constraints: Any = static(default=())
    start: Callable[..., PyTree] | None = None
    prior: Callable[..., Array] | None = None
    integrator: Integrator = Quadrature()
    draw: Callable[..., tuple[Array, Array]] | None = None
    log_latent: Callable[..., Array] | None = internal()

    @classmethod
    def from_conditional(
        cls,
        log_conditional: Callable[..., Array],
        log_latent: Callable[..., Array],
        n_dims: int,
        constraints: Any = (),
        *args: Any,
        **options: Any,
    ) -> Self:
        """Return a model in which the rows of each of `Data.groups` share one z.

        Without groups, each row has its own. A row whose values are all missing is skipped.

        Args:
            log_conditional: ``log_conditional(params, x_row, z)`` is ln p(x_row | z). If it has an
                argument ``covariates``, it receives the row's covariates.
            log_latent: ``log_latent(params, z)`` is ln p(z), which counts once for each group. It
                may likewise take ``covariates``, which must be equal within a group.
            n_dims: As for the constructor.
            constraints: As for the constructor.
            *args: Further arguments of the constructor.
            **options: Further arguments of the constructor, such as `start`.
        """
        return cls(log_conditional, n_dims, constraints, *args, **options)._with_log_latent(
            log_latent
        )

    @property
    def traits(self) -> Traits:
        return super().traits._replace(has_real_latents=True, row_cost=10_000, min_starts=4)

    def __post_init__(self) -> None:
        super().__post_init__()
        wrap_callable_fields(self, "draw")
        vars(self)["n_dims"] = check_count(self.n_dims, "n_dims", minimum=1)
        if not isinstance(self.integrator, Integrator):
            raise TypeError(
                f"integrator is {self.integrator!r}; give one such as jaxem.Quadrature()."
            )
        self.integrator.size(self.n_dims)

    def _map_rows(
        self,
        function: Callable[..., PyTree],
        params: PyTree,
        data: Data,
        *aligned: Any,
        total: bool = False,
    ) -> PyTree:
        """Return `function(f, row, *aligned_rows)` for each row, where f is the row's log-joint.

        If `total` is true, return the weighted sum over the rows instead.
        """
        first_used_row = data.replace_unchecked(weights=data.row_weights).take(
            jnp.argmax(data.row_weights > 0)
        )

        def map_chunk(chunk: Data, *aligned: Any) -> PyTree:
            if data.weights is not None:
                # A row of weight 0 may lie outside the support and still make the gradients NaN.
                values = jax.vmap(partial(self._evaluate_log_joint, params), (0, None))(
                    chunk, self._get_latent_origin(data)
                )
                chunk = replace_unused_rows(
                    chunk, (chunk.weights != 0) | jnp.isfinite(values), first_used_row
                )
            results = jax.vmap(
                lambda row, *aligned_rows: function(
                    partial(self._evaluate_log_joint, params, row), row, *aligned_rows
                )
            )(chunk, *aligned)
            return expectation(chunk.weights, results) if total else results

        combine_rows = sum_over_rows if total else map_over_rows
        return combine_rows(map_chunk, data, self._get_chunk_size(data), *aligned)

    def _map_units(
        self,
        function: Callable[..., PyTree],
        params: PyTree,
        data: Data,
        *aligned: Any,
        total: bool = False,
    ) -> PyTree:
        """Implement `_map_rows` for the units that have one z: the groups, or else the rows.

        `function` receives a group's log-joint and its head, and each of its rows has the result.
        """
        if not data.is_grouped:
            return self._map_rows(function, params, data, *aligned, total=total)
        table = GroupTable(self, data)

        def map_chunk(heads: Data, starts: Array, sizes: Array, *aligned: Any) -> PyTree:
            results = jax.vmap(
                lambda head, start, size, *rest: function(
                    table.build_log_joint(params, start, size), head, *rest
                )
            )(heads, starts, sizes, *aligned)
            return expectation(heads.weights, results) if total else results

        aligned = jax.tree.map(lambda leaf: leaf[table.starts], aligned)
        arguments = (
            table.skip_surplus(map_chunk),
            table.heads,
            self._get_chunk_size(data, table),
        )
        if total:
            return sum_over_rows(*arguments, *table.mask_unused(), *aligned)
        return table.expand_to_rows(map_over_rows(*arguments, table.starts, table.sizes, *aligned))

    def _compute_group_score(self, params: PyTree, data: Data) -> tuple[PyTree, Array]:
        """Implement `compute_score` for groups, with a deterministic integrator."""
        table, zero = GroupTable(self, data), self._get_latent_origin(data)

        def sum_chunk(heads: Data, starts: Array, sizes: Array) -> tuple[PyTree, Array]:
            def integrate(params: PyTree, start: Array, size: Array) -> Array:
                log_joint = table.build_log_joint(params, start, size)
                return self.integrator.compute_log_integral(log_joint, zero, None)

            def compute_total(params: PyTree) -> Array:
                return expectation(
                    heads.weights, jax.vmap(partial(integrate, params))(starts, sizes)
                )

            return jax.value_and_grad(compute_total)(params)[::-1]

        chunk_size = self._get_chunk_size(data, table)
        return sum_over_rows(
            table.skip_surplus(sum_chunk), table.heads, chunk_size, *table.mask_unused()
        )

    def _get_chunk_size(self, data: Data, table: GroupTable | None = None) -> int:
        """Return the number of rows in a chunk, or of groups if their `table` is given."""
        point_count = self.integrator.size(self.n_dims) * (16 if self.figure == "estimate" else 1)
        row_count = table.block_size if table else 1
        size = get_chunk_size(4 * point_count * (row_count * data.x.shape[1] + self.n_dims))
        return table.limit_chunk_size(size) if table else size

    def _get_latent_origin(self, data: Data) -> Array:
        return jnp.zeros(self.n_dims, data.x.dtype)

    def _split_row_keys(self, data: Data, key: Array | None = None) -> Any:
        """Return a PRNG key for each row, or None unless the integrator is `MonteCarlo`."""
        if not isinstance(self.integrator, MonteCarlo):
            return None
        key = jax.random.key(self.integrator.seed) if key is None else key
        return jax.random.split(key, data.n_rows)

    def _compute_log_integrals(self, params: PyTree, data: Data, *, total: bool) -> Array:
        def integrate_row(f: LogDensity, row: Data, key: Array) -> Array:
            return self.integrator.compute_log_integral(f, self._get_latent_origin(data), key)

        return self._map_units(integrate_row, params, data, self._split_row_keys(data), total=total)

    def _to_particles(self, q: Q, integrator: Integrator | None = None) -> Particles:
        """Return one row's `q` as `Particles`, discretising a Gaussian by the integrator's rule."""
        if isinstance(q, Particles):
            return q
        return as_particles(
            q, (integrator or self.integrator).get_quadrature_rule(self.n_dims, q.means.dtype)
        )

    # The E-step

    def posterior(self, params: PyTree, data: Data) -> Q:
        return self._posterior(params, data, self._split_row_keys(data), None)

    def _posterior(self, params: PyTree, data: Data, keys: Any, chain: Array | None) -> Q:
        integrator, zero = self.integrator, self._get_latent_origin(data)

        def compute_row_posterior(f: LogDensity, row: Data, key: Array, z: Array | None) -> Q:
            if not isinstance(integrator, MonteCarlo) or (sampler := integrator.sampler) is None:
                return integrator.posterior(f, zero, key)
            z, burn_in = (fit_laplace(f, zero).mean, _BURN_IN_STEPS) if z is None else (z, 0)
            points = integrator.run_chain(
                partial(bind_covariates(sampler, row), params, row.x), z, key, burn_in
            )
            values = jax.vmap(f)(points) - integrator.compute_log_integral(f, zero, key)
            return Particles(points, jnp.full_like(values, 1 / len(points)), values)

        return self._map_units(compute_row_posterior, params, data, keys, chain)

    def start_chain(self, params: PyTree, data: Data) -> Array | None:
        if getattr(self.integrator, "sampler", None) is None:
            return None
        return self._map_rows(
            lambda f, _: fit_laplace(f, self._get_latent_origin(data)).mean, params, data
        )

    def sample_stats(
        self, params: PyTree, data: Data, key: Array, chain: Array | None
    ) -> tuple[NumericalStats, Array | None]:
        q: Any = self._posterior(params, data, self._split_row_keys(data, key), chain)
        return self.expected_stats(params, data, q), None if chain is None else q.points[:, -1]

    # The objective and its decomposition

    @property
    def figure(self) -> str:
        return self.integrator.figure

    def error(self, data: Data) -> Array | float:
        weights = data.row_weights
        return self.integrator.error(weights.sum() ** 2 / jnp.sum(weights**2))

    def log_likelihood(self, params: PyTree, data: Data) -> Array:
        return self._compute_log_integrals(params, data, total=True)

    @property
    def _exact_model(self) -> ContinuousLatent | None:
        """Return a model whose `log_likelihood` is ln p(x), not a bound; None if infeasible."""
        if self.figure != "bound":
            return self
        return self.replace(integrator=Quadrature()) if self.n_dims <= 5 else None

    def marginal(self, params: PyTree, data: Data) -> Array | None:
        if (exact := self._exact_model) is self:
            return None
        return exact.log_likelihood(params, data) if exact else jnp.array(np.nan, data.x.dtype)

    def expected_log_joint(self, params: PyTree, data: Data, q: Q) -> Array:
        return self._map_rows(self._compute_expectation, params, data, q, total=True)

    def compute_expected_terms(self, params: PyTree, chunk: Data, q: Q) -> Array:
        return self._map_rows(self._compute_expectation, params, chunk, q)

    def _compute_expectation(self, f: LogDensity, row: Data, q: Q) -> Array:
        q = self._to_particles(q)
        return expectation(q.weights, jax.vmap(f)(q.points))

    def compute_score(self, params: PyTree, data: Data) -> tuple[PyTree, Array]:
        compute_q = jax.value_and_grad(self.expected_log_joint)
        if self.figure == "estimate":  # The likelihood has more draws than the posterior.
            score = compute_q(params, data, self.posterior(params, data))[1]
            return score, self.log_likelihood(params, data)
        if data.is_grouped:
            return self._compute_group_score(params, data)

        def term(chunk: Data) -> tuple[PyTree, Array]:
            # At the integrator's own q, the lower bound equals its value of ln p.
            value, score = compute_q(params, chunk, q := self.posterior(params, chunk))
            return score, value + self.entropy(chunk, q)

        return sum_over_rows(term, data, self._get_chunk_size(data))

    def entropy(self, data: Data, q: Q) -> Array:
        entropies = (
            q.compute_entropies()
            if isinstance(q, Gaussians)
            else -jnp.sum(q.weights * q.log_density, 1)
        )
        return expectation(weight_heads(data).row_weights, entropies)

    def kl(self, params: PyTree, data: Data, q: Q) -> Array:
        if (exact := self._exact_model) is None:
            return jnp.array(np.nan, data.x.dtype)

        def term(f: LogDensity, row: Data, q: Q, key: Array) -> Array:
            # Discretise a Gaussian q on other points than the lower bound does, so that the two
            # integration errors do not cancel.
            q = self._to_particles(q, self.integrator.build_reference_integrator(self.n_dims))
            log_posterior = jax.vmap(f)(q.points) - exact.integrator.compute_log_integral(
                f, self._get_latent_origin(data), key
            )
            return expectation(q.weights, q.log_density - log_posterior)

        return exact._map_units(term, params, data, q, self._split_row_keys(data), total=True)

    # Inference with fitted parameters

    def score_samples(self, params: PyTree, data: Data) -> Array:
        unweighted = data.replace_unchecked(weights=None)
        return divide_by_group_size(
            data, self._compute_log_integrals(params, unweighted, total=False)
        )

    def predict(self, params: PyTree, data: Data) -> Array:
        return self.posterior(params, data.replace_unchecked(weights=None)).means

    def sample_posterior(self, params: PyTree, data: Data, keys: Array) -> Array:
        data = data.replace_unchecked(weights=None)
        if self.figure == "bound":
            q: Any = self.posterior(params, data)
            return jax.vmap(partial(copy_from_heads, data))(q.draw(keys))
        model = self if self.figure == "estimate" else self.replace(integrator=MonteCarlo(256))

        def resample(key: Array) -> Array:
            point_key, index_key = jax.random.split(key)
            q: Any = model._posterior(params, data, model._split_row_keys(data, point_key), None)
            indices = jax.random.categorical(index_key, jnp.log(q.weights))
            return copy_from_heads(data, q.points[np.arange(data.n_rows), indices])

        return lax.map(resample, keys)

    def sample_given(self, params: PyTree, key: Array, rows: Data) -> tuple[Array, Array]:
        if (draw := self.draw) is None:
            raise ValueError("To sample from a ContinuousLatent, give it `draw`.")
        if rows.is_grouped:
            raise ValueError("`draw` gives each row its own z, so it cannot simulate groups.")
        keys = jax.random.split(key, rows.n_rows)
        x, z = jax.vmap(lambda key, row: bind_covariates(draw, row)(params, key))(keys, rows)
        return x.reshape(len(x), -1).astype(rows.x.dtype), z.reshape(len(z), -1)

    # Checks

    def preprocess_data(self, data: Data) -> Data:
        if data.groups is not None and getattr(self.integrator, "sampler", None) is not None:
            raise ValueError("A sampler sees one row, so it cannot serve groups; leave it out.")
        return super().preprocess_data(data)

    def check_data(self, data: Data) -> None:
        point_count = self.integrator.size(self.n_dims)
        stored_count = data.n_rows * point_count * (self.n_dims + 1)
        if self.figure == "estimate" and stored_count > _MAX_STORED_ELEMENTS:
            raise ValueError(
                f"{data.n_rows} rows with {point_count} points each are more than an E-step can "
                f"keep ({_MAX_STORED_ELEMENTS} numbers); use fewer points, or count equal rows by "
                "weights."
            )

    def check_start(self, params: PyTree, data: Data) -> None:
        bad_values, bad_gradients = (
            np.asarray(mask) & (np.asarray(data.row_weights) > 0)
            for mask in _find_nonfinite_rows(self, params, data)
        )
        if bad_values.any():
            raise ValueError(
                f"log_joint is not finite at z = 0 for row {bad_values.argmax()}. It must allow "
                "for missing values, and for any real z: write a positive variable as exp(z)."
            )
        if bad_gradients.any():
            raise ValueError(
                f"log_joint has no finite gradient at z = 0 for row {bad_gradients.argmax()}. If "
                "that row has missing values, replace them by numbers before you mask their terms."
            )

    def check_q(self, q: Any, data: Data) -> Q:
        if not isinstance(q, Particles):
            return as_rows(data, check_gaussians(q, data, self.n_dims))
        if np.shape(q.points)[::2] != (data.n_rows, self.n_dims):
            raise ValueError(
                f"q has points of shape {np.shape(q.points)}, but the data have {data.n_rows} rows "
                f"and z has {self.n_dims} dimensions."
            )
        return as_rows(data, cast(q, data.x.dtype))

    def flags(self, params: PyTree, data: Data, fixed: Fixed) -> Flags:
        def estimate_row_error(f: LogDensity, row: Data, key: Array | None) -> Array:
            other_integrator = self.integrator.build_reference_integrator(self.n_dims)
            zero = self._get_latent_origin(data)
            other_key = None if key is None else jax.random.fold_in(key, 1)
            integral = self.integrator.compute_log_integral(f, zero, key)
            difference = other_integrator.compute_log_integral(f, zero, other_key) - integral
            missed_mass = estimate_missed_mass(f, zero, integral)
            return jnp.where(missed_mass > 0, jnp.maximum(difference, missed_mass), difference)

        total = self._map_units(
            estimate_row_error, params, data, self._split_row_keys(data), total=True
        )
        return Flags(integration_error=jnp.abs(total))


@jax.jit
def _find_nonfinite_rows(
    model: ContinuousLatent, params: PyTree, data: Data
) -> tuple[Array, Array]:
    """Return masks of the rows whose log-joint, and whose gradient, is not finite at z = 0."""

    def check(f: LogDensity, row: Data) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(f)(model._get_latent_origin(data))
        return ~jnp.isfinite(value), ~jnp.isfinite(gradient).all()

    return model._map_rows(check, params, data)
