"""Factor analysers: Gaussians whose covariance is of low rank plus diagonal."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.flags import Flags
from jaxem.core.identification import Unidentified
from jaxem.core.inheritance import overrides_computation
from jaxem.core.params import Fixed, get_free_leaves
from jaxem.data.arrays import check_count
from jaxem.data.container import Data
from jaxem.data.subsamples import compute_column_scales
from jaxem.families.base import Family, FamilyTraits, check_columns, check_shape, check_type
from jaxem.families.covariance.base import (
    DiagonalCovariance,
    Spherical,
    Structure,
    TiedDiagonal,
    average_components,
)
from jaxem.families.covariance.matrices import LOG_ROOT_2PI, Diagonal
from jaxem.families.coverage import Coverage
from jaxem.families.factor import updates
from jaxem.families.factor.geometry import FactorGeometry
from jaxem.families.factor.kernels import FactorKernel, FactorStats
from jaxem.families.factor.params import FactorAnalyzerParams
from jaxem.families.factor.preconditioner import ShiftPreconditioner, build_shift_preconditioner
from jaxem.families.factor.starts import draw_initial_params
from jaxem.families.parameter_counts import report_excess_factors
from jaxem.families.residuals import Residuals, build_residuals
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import draw_normal, safe_divide
from jaxem.priors import InverseGamma, check_prior
from jaxem.utils.struct import internal, static

_NOISE_STRUCTURES = {
    "diagonal": DiagonalCovariance(),
    "spherical": Spherical(),
    "tied": TiedDiagonal(),
}

# The minimum ratio of a uniqueness to its column's variance given the other columns. The gradient
# of the likelihood there has an error of eps divided by this ratio. Keys are the dtype's size in
# bytes.
_MIN_UNIQUENESS_FRACTION = {4: 3e-4, 8: 1e-6}

# The minimum ratio of a uniqueness to its communality. It does not depend on the other columns, so
# that all runs on collinear data end on the same floors, and their likelihoods are comparable.
_MIN_NOISE_TO_SIGNAL = {4: 1e-8, 8: 1e-12}


class FactorAnalyzer(Family):
    """Components that each have their own q factors. No d × d matrix is ever formed.

    Args:
        n_factors: The number of factors q.
        noise: ``"diagonal"``, ``"spherical"`` (probabilistic PCA) or ``"tied"`` (one diagonal for
            all the components).
        prior: The prior on each distinct uniqueness, or None for maximum likelihood.
    """

    n_factors: int = static()
    noise: str = static(default="diagonal")
    prior: InverseGamma | None = None
    preconditioner: ShiftPreconditioner | None = internal()

    traits = FamilyTraits(has_missing_value_kernel=True)

    def __post_init__(self) -> None:
        vars(self)["n_factors"] = check_count(self.n_factors, "n_factors", minimum=1)
        check_prior(self.prior, InverseGamma, self)
        if self.noise not in _NOISE_STRUCTURES:
            raise ValueError(f"noise is {self.noise!r}; choose one of {[*_NOISE_STRUCTURES]}.")

    @property
    def structure(self) -> Structure:
        return _NOISE_STRUCTURES[self.noise]

    @property
    def geometry(self) -> FactorGeometry:
        return FactorGeometry(self)

    def variances(self, params: FactorAnalyzerParams) -> Array:
        """Return the uniquenesses of `params`, expanded to shape ``(K, d)``."""
        return self.structure.expand(params.uniquenesses, params.means.shape[1])

    def _pool(self, values: Array) -> Array:
        return self.structure.pool(values, jnp.ones_like(values[:, 0]))

    # E-step and M-step

    def kernel(self, params: FactorAnalyzerParams, data: Data | None) -> FactorKernel:
        has_missing = data is not None and data.missingness is not None
        shift = None if self.preconditioner is None else self.preconditioner.shift
        return FactorKernel(
            params.means, params.loadings, self.variances(params), shift, has_missing
        )

    def maximize(
        self, params: FactorAnalyzerParams, counts: Array, stats: FactorStats, fixed: Fixed
    ) -> FactorAnalyzerParams:
        change, old = updates.solve_regression(counts, stats, fixed), self.variances(params)
        unscaled_change = change * jnp.sqrt(old)[:, None]
        new_params = params.replace(
            means=params.means + unscaled_change[:, 0],
            loadings=params.loadings + unscaled_change[:, 1:].mT,
        )
        if "uniquenesses" in fixed:
            return new_params
        row_counts, prior_squares = self._compute_prior_counts(old)
        excess = jnp.where(counts[:, None] > 0, updates.compute_updated_excess(change, stats), 0)
        totals = (counts[:, None] + excess) * old + prior_squares
        row_counts = counts[:, None] + row_counts
        variances = self.structure.pool(safe_divide(totals, row_counts, old), row_counts[:, 0])
        # The new residuals inherit the rounding error of the old residuals.
        rounding_error = (
            8
            * float(jnp.finfo(old.dtype).eps)
            * old
            * safe_divide(stats.excess + row_counts, row_counts)
        )
        floor = jnp.maximum(
            self.compute_min_uniquenesses(params), self._pool(lax.stop_gradient(rounding_error))
        )
        return new_params.replace(uniquenesses=self.structure.store(jnp.maximum(variances, floor)))

    def leap(
        self,
        params: FactorAnalyzerParams,
        new_params: FactorAnalyzerParams,
        counts: Array,
        stats: FactorStats,
        fixed: Fixed,
    ) -> tuple[FactorAnalyzerParams, Array]:
        # Imputed values shrink the step towards the old parameters. Extrapolate to undo that, if
        # enough values are observed.
        retained_missing = safe_divide(stats.missing, counts[:, None]) * 2 * (self.n_factors + 1)
        extrapolation = jnp.maximum(
            safe_divide(
                stats.missing - retained_missing, counts[:, None] - stats.missing + retained_missing
            ),
            0,
        )
        means = new_params.means + extrapolation * (new_params.means - params.means)
        loadings = new_params.loadings + extrapolation[:, :, None] * (
            new_params.loadings - params.loadings
        )
        means, loadings, expansion_step = updates.apply_parameter_expansion(
            means, loadings, counts, stats, fixed
        )
        if "uniquenesses" in fixed:
            return FactorAnalyzerParams(means, loadings, params.uniquenesses), expansion_step
        old, new = self.variances(params), self.variances(new_params)
        prior_counts = self._compute_prior_counts(old)[0]
        step_fraction = safe_divide(
            updates.estimate_step_fraction(counts, stats) + prior_counts,
            counts[:, None] + prior_counts,
            1.0,
        )
        eps = float(jnp.finfo(old.dtype).eps)
        step_fraction = jnp.clip(self.structure.pool(step_fraction, counts), eps**2, 1)
        # Only the part of the change that exceeds rounding error is magnified.
        resolved_change = new - jnp.clip(new, (1 - 8 * eps) * old, (1 + 8 * eps) * old)
        lower_bound = jnp.minimum(new, jnp.maximum(old / 10, self.compute_min_uniquenesses(params)))
        upper_bound = new + self._pool(jnp.sum(loadings**2, axis=2)) / 2
        accelerated = jnp.clip(
            new + resolved_change * (1 / step_fraction - 1), lower_bound, upper_bound
        )
        variance_step = jnp.sqrt(counts[:, None] * step_fraction / 2) * (accelerated - new) / old
        params = FactorAnalyzerParams(means, loadings, self.structure.store(accelerated))
        return params, jnp.concatenate([expansion_step, variance_step.ravel()])

    def _compute_scaled_change(
        self, params: FactorAnalyzerParams, new_params: FactorAnalyzerParams
    ) -> Array:
        """Return the change in (μ, Λ) from `params` to `new_params`, in units of the noise."""
        step = self.geometry.to_local_coordinates(params, new_params)
        return jnp.concatenate([step.means[:, None], step.loadings.mT], axis=1)

    def restate(
        self,
        counts: Array,
        stats: FactorStats,
        params: FactorAnalyzerParams,
        new_params: FactorAnalyzerParams,
    ) -> FactorStats:
        change, n = self._compute_scaled_change(params, new_params), counts[:, None]
        variance_ratio = self.variances(params) / self.variances(new_params)
        return stats.replace(
            cross=(stats.cross - matmul(stats.factors, change)) * jnp.sqrt(variance_ratio)[:, None],
            excess=updates.compute_updated_excess(change, stats) * variance_ratio
            + n * (variance_ratio - 1),
        )

    def expected_log_density(
        self,
        params: FactorAnalyzerParams,
        old_params: FactorAnalyzerParams,
        counts: Array,
        stats: FactorStats,
    ) -> Array:
        old, new, n = self.variances(old_params), self.variances(params), counts[:, None]
        change = self._compute_scaled_change(old_params, params)
        squares = (n + updates.compute_updated_excess(change, stats)) * old / new + n * jnp.log(new)
        factors = linalg.diagonal(stats.factors)[:, 1:]
        constant = counts.sum() * (old.shape[1] + self.n_factors) * LOG_ROOT_2PI
        return -(squares.sum() + factors.sum()) / 2 - constant

    # The prior

    def _compute_prior_counts(self, variances: Array) -> tuple[Array | float, Array | float]:
        """Return the pseudo-count and sum of squares that the prior adds to each of `variances`.

        Both are divided equally among the copies of a shared variance.
        """
        if self.prior is None:
            return 0.0, 0.0
        copies = self.structure.copies(*variances.shape)
        prior = self.prior.like(self.structure.drop_repeats(variances))
        return 2 * (prior.shape + 1) / copies, 2 * prior.scale / copies

    def log_prior(self, params: FactorAnalyzerParams) -> Array | float:
        variances = self.structure.drop_repeats(self.variances(params))
        return 0.0 if self.prior is None else self.prior.log_density(variances)

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        # Equivalent to one row whose noise variance is a tenth of the column's variance.
        variance = compute_column_scales(data.x, data.row_weights)[1]
        variance = self.structure.drop_repeats(self._pool(variance[None]))[0]
        return self.replace(prior=InverseGamma(0.5, 0.05 * variance))

    # Floors

    def _compute_floors(self, params: FactorAnalyzerParams) -> tuple[Array, Array]:
        """Return two floors on the uniquenesses: for a singular covariance and a Heywood case."""
        params = lax.stop_gradient(params)
        info, basis = jnp.finfo(params.means.dtype), self.kernel(params, None).basis
        eps, communalities = float(info.eps), jnp.sum(params.loadings**2, axis=2)
        singular = _MIN_NOISE_TO_SIGNAL[info.bits // 8] * communalities
        singular += (2 * eps * params.means) ** 2 + 1000 * float(info.tiny)
        if self.preconditioner is not None:
            # Quantise the floor, or a fit on it could increase the likelihood indefinitely by
            # lowering the floor slightly at each step.
            unit = jnp.where(self.preconditioner.constant, 1, self.preconditioner.variances)[None]
            quantised = unit * jnp.exp(jnp.ceil(jnp.log(singular / unit)))
            singular = jnp.where(self.preconditioner.constant[None], singular, quantised)
            singular += self.preconditioner.floor[None]
        odds = self._pool(basis.leverage) / self._pool(basis.uniqueness_fraction)
        return self._pool(singular), _MIN_UNIQUENESS_FRACTION[
            info.bits // 8
        ] * odds * self.variances(params)

    def compute_min_uniquenesses(self, params: FactorAnalyzerParams) -> Array:
        """Return the lower bound on the uniquenesses after a step from `params`.

        It never exceeds the current uniquenesses, since raising one would decrease the likelihood.
        """
        return jnp.minimum(jnp.maximum(*self._compute_floors(params)), self.variances(params))

    def find_floored(self, params: FactorAnalyzerParams) -> Array:
        """Return a mask of the uniquenesses of `params` that are on their floor, ``(K, d)``."""
        return self.variances(params) < 2 * jnp.maximum(*self._compute_floors(params))

    # Initialisation

    def start(self, sample: Data, responsibilities: Array, key: Any = None) -> FactorAnalyzerParams:
        key = jax.random.key(0, impl="threefry2x32") if key is None else key
        x = sample.x if self.preconditioner is None else sample.x - self.preconditioner.shift[None]
        means, loadings, variances = draw_initial_params(
            key, sample.replace_unchecked(x=x), responsibilities, self.n_factors
        )
        if self.noise == "spherical":  # Noise above a factor's variance would shrink it to zero.
            min_variance = jnp.min(variances, axis=1, where=variances > 0, initial=np.inf)[:, None]
            variances = jnp.minimum(variances, min_variance)
        if self.preconditioner is not None:  # A sparse column may be constant in the sample alone.
            variances = jnp.where(variances > 0, variances, self.preconditioner.variances[None] / 2)
        communalities = jnp.sum(loadings**2, axis=2)
        floor = 1e-4 * communalities + (
            1e-30 if self.preconditioner is None else self.preconditioner.floor[None]
        )
        stored = self.structure.store(self._pool(jnp.maximum(variances, floor)))
        return FactorAnalyzerParams(means, loadings, stored)

    # Using a fit

    def moments(self, params: FactorAnalyzerParams, chunk: Data) -> tuple[Array, Array]:
        scores, loadings = self.kernel(params, chunk).compute_features(chunk), params.loadings
        roots = matmul(scores.basis.root, loadings.mT[:, None])
        variances = self.variances(params)[:, :, None] + linalg.dot(roots, roots, axis=2).mT
        return params.means[:, :, None] + matmul(loadings, scores.means), variances

    def sample(
        self, params: FactorAnalyzerParams, key: Array, labels: Array, conditioning_data: Data
    ) -> Array:
        return self.sample_with_factors(params, key, labels)[0]

    def sample_with_factors(
        self, params: FactorAnalyzerParams, key: Array, labels: Array
    ) -> tuple[Array, Array]:
        """Draw one row from each of the components in `labels`, with the random key `key`.

        Returns:
            The rows, shape ``(n, d)``, and their factors, shape ``(n, q)``.
        """
        _, d, q = params.loadings.shape
        draws = draw_normal(key, (len(labels), q + d), params.means.dtype)
        rows = params.means[labels] + jnp.sqrt(self.variances(params))[labels] * draws[:, q:]
        for j in range(q):
            rows += params.loadings[labels, :, j] * draws[:, j : j + 1]
        return rows, draws[:, :q]

    def draw_missing(
        self, params: FactorAnalyzerParams, key: Array, labels: Array, chunk: Data
    ) -> Array:
        # A conditional draw is an unconditional draw plus the conditional mean of its difference
        # from the row, given the observed values.
        rows = self.sample(params, key, labels, chunk)
        centred = params.replace(means=0 * params.means)
        shifts = self.moments(centred, chunk.replace_unchecked(x=chunk.x - rows))[0]
        return rows + shifts[labels, :, jnp.arange(len(labels))]

    def condition(
        self, params: FactorAnalyzerParams, row: Data, kept: tuple[int, ...]
    ) -> tuple[FactorAnalyzer, FactorAnalyzerParams]:
        scores, index = self.kernel(params, row).compute_features(row), np.array(kept)
        loadings = params.loadings[:, index]
        return FactorAnalyzer(self.n_factors, self.noise), FactorAnalyzerParams(
            params.means[:, index] + matmul(loadings, scores.means)[:, :, 0],
            matmul(loadings, scores.basis.root[:, 0].mT),
            self.structure.store(self.variances(params)[:, index]),
        )

    def scaled_step(
        self, params: FactorAnalyzerParams, new_params: FactorAnalyzerParams, counts: Array
    ) -> Array:
        step = self.geometry.to_local_coordinates(params, new_params)
        noise = jnp.broadcast_to(2**0.5 * step.uniquenesses, step.means.shape)
        parts = [step.means, lax.collapse(step.loadings, 1), noise]
        return jnp.sqrt(counts)[:, None] * jnp.hstack(parts)

    # Checks

    def check_shapes(
        self, params: FactorAnalyzerParams, n_components: int, data: Data | None
    ) -> None:
        check_type(params, FactorAnalyzerParams)
        check_columns("means", params.means, n_components, data)
        k, d = jnp.shape(params.means)
        check_shape("loadings", params.loadings, (k, d, self.n_factors))
        check_shape("uniquenesses", params.uniquenesses, self.structure.shape(k, d))

    def check_data(self, data: Data) -> None:
        row_count = data.n_rows if data.weights is None else np.count_nonzero(data.weights)
        if self.n_factors > (max_factors := min(data.x.shape[1] - 1, row_count - 2)):
            raise ValueError(
                f"n_factors is {self.n_factors}, but {row_count} rows of {data.x.shape[1]} columns "
                f"leave no noise with more than {max(max_factors, 0)}."
            )

    # Before and after a fit

    def prepare(self, data: Data, n_components: int) -> Self:
        if overrides_computation(type(self)):
            return self
        return self.replace(preconditioner=build_shift_preconditioner(data, self.structure))

    def needs_exact_objective(self, params: FactorAnalyzerParams, data: Data) -> Array | bool:
        eps = float(jnp.finfo(params.means.dtype).eps)
        threshold = eps * self.geometry.to_external(params).means ** 2 + 1e-6 * jnp.sum(
            params.loadings**2, axis=2
        )
        return jnp.any(threshold > self.variances(params))

    def find_singular_columns(self, params: FactorAnalyzerParams, fixed: Fixed) -> Array:
        """Return a mask of the columns with zero noise in a component but not in the data."""
        if "uniquenesses" in fixed or len(params.means) == 1:
            return jnp.zeros(params.means.shape, bool)
        floors, variances = self._compute_floors(params)[0], self.variances(params)
        singular = variances < 2 * floors
        constant = jnp.sum(params.loadings**2, axis=2) < 2 * floors
        # Columns that are collinear in every component are collinear in the data.
        singular &= constant | ~singular.all(axis=0, keepdims=True)
        return singular & (
            True if self.preconditioner is None else ~self.preconditioner.constant[None]
        )

    def compute_residuals(
        self, params: FactorAnalyzerParams, chunk: Data, fixed: Fixed
    ) -> Residuals:
        """Return per-column residuals of `chunk`, exact only where a component is constant."""
        x = (
            chunk.x.T
            if self.preconditioner is None
            else chunk.x.T - self.preconditioner.shift[:, None]
        )
        singular, noise = self.find_singular_columns(params, fixed), self.variances(params)
        communalities = jnp.sum(params.loadings**2, axis=2)
        # This bounds the correlation matrix's eigenvalues, so that no distance is overstated.
        inflation = 1 + jnp.sum(communalities / (communalities + noise), axis=1, keepdims=True)
        factor = Diagonal.of(jnp.where(singular, noise, inflation * (communalities + noise)))
        return build_residuals(x[None] - params.means[:, :, None], factor, singular, chunk)

    def flags(self, params: FactorAnalyzerParams, sizes: Array, fixed: Fixed) -> Flags:
        unexplained = self.variances(params) / self.kernel(params, None).basis.uniqueness_fraction
        is_narrow = jnp.any(unexplained < 0.01 * average_components(unexplained, sizes), axis=1)
        return Flags(
            at_bound=self.find_floored(self.geometry.to_internal(params)).any(axis=1),
            spurious=is_narrow & (sizes < 2 * (self.n_factors + 2)) & ("uniquenesses" not in fixed),
            constant_columns=None if self.preconditioner is None else self.preconditioner.constant,
        )

    def find_unidentified(
        self, params: FactorAnalyzerParams, data: Data, marginals: Array | None, fixed: Fixed
    ) -> list[Unidentified]:
        if self.prior is not None or {"loadings", "uniquenesses"} & set(fixed):
            return []
        reports = report_excess_factors(params, self.n_factors, self.noise)
        if data.missingness is not None:
            reports += Coverage(data, marginals, get_free_leaves(params, fixed)).report(
                self.n_factors + 1
            )
        return reports
