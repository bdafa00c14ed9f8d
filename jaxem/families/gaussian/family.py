"""The multivariate Gaussian family."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.flags import Flags
from jaxem.core.identification import Unidentified
from jaxem.core.inheritance import overrides_computation
from jaxem.core.params import Fixed, get_free_leaves
from jaxem.data.container import Data
from jaxem.data.measurement_errors import draw_errors, find_error_violations
from jaxem.families.base import (
    EStepFunction,
    EStepOutput,
    Family,
    FamilyTraits,
    Kernel,
    check_columns,
    check_type,
)
from jaxem.families.covariance.base import Spherical, Structure, Tied, average_components
from jaxem.families.covariance.coupled import NonConjugateCovariance
from jaxem.families.covariance.matrices import Dense, Shared, compute_log_normalizer
from jaxem.families.covariance.rotated import STRUCTURE_CODES, STRUCTURES
from jaxem.families.coverage import Coverage
from jaxem.families.gaussian.deconvolution import DeconvolutionKernel
from jaxem.families.gaussian.density import DensityKernel, is_density_accurate
from jaxem.families.gaussian.floor import VarianceFloor
from jaxem.families.gaussian.geometry import GaussianGeometry
from jaxem.families.gaussian.guard import (
    has_few_wide_components,
    run_centred_e_step,
    run_guarded_e_step,
    should_use_feature_kernel,
)
from jaxem.families.gaussian.kernels import (
    CentredKernel,
    GaussianParams,
    GaussianStats,
    precondition_chunk,
    recenter_moments,
)
from jaxem.families.gaussian.preconditioner import Preconditioner, build_preconditioner
from jaxem.families.gaussian.prior import GaussianPrior, build_weak_prior
from jaxem.families.gaussian.starts import compute_cluster_moments
from jaxem.families.residuals import Residuals, build_residuals
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import draw_normal, safe_divide
from jaxem.priors import NormalInverseWishart, check_prior
from jaxem.utils.struct import PyTree, internal, static


class Gaussian(Family):
    """Gaussian components.

    Args:
        covariance: ``"full"``, ``"tied"`` (one full matrix for all components), ``"diagonal"``,
            ``"spherical"`` (one variance for each component), or one of the `COVARIANCES`: three
            letters such as ``"VEV"``, for a volume, shape and orientation that are equal across the
            components, variable, or those of the identity.
        prior: The prior on the means and covariances, or None for maximum likelihood.
    """

    covariance: str = static(default="full")
    prior: NormalInverseWishart | None = None
    preconditioner: Preconditioner | None = internal()

    traits = FamilyTraits(frozenset(["error_variances"]), has_missing_value_kernel=True)

    def __post_init__(self) -> None:
        check_prior(self.prior, NormalInverseWishart, self)
        if self.covariance not in STRUCTURE_CODES:
            choices = ", ".join(map(repr, STRUCTURE_CODES))
            raise ValueError(f"covariance is {self.covariance!r}; choose one of {choices}.")

    @property
    def structure(self) -> Structure:
        return STRUCTURES[STRUCTURE_CODES[self.covariance]]

    @property
    def floor(self) -> VarianceFloor:
        """The lower bound on the variances."""
        return VarianceFloor(self)

    @property
    def geometry(self) -> GaussianGeometry:
        return GaussianGeometry(self)

    def matrices(self, params: GaussianParams) -> Array:
        """Return the covariances of `params` as ``(K, d, d)`` if dense, or else as ``(K, d)``."""
        return self.structure.expand(params.covariances, params.means.shape[1])

    def factor(self, params: GaussianParams) -> Any:
        """Return the Cholesky factorisation of the covariances of `params`."""
        return self.structure.factor(self.matrices(params))

    # E-step

    def kernel(self, params: GaussianParams, data: Data) -> Any:
        if data.error_variances is not None:
            return DeconvolutionKernel(
                params.means, self.matrices(params), self.factor(params), data
            )
        return CentredKernel(params.means, self.factor(params), self.preconditioner, data)

    def build_density_kernel(self, params: GaussianParams, data: Data) -> Kernel:
        if (
            self.preconditioner is None
            and data.missingness is None
            and should_use_feature_kernel(self, params, data)
        ):
            return DensityKernel(params.means, self.matrices(params), self.factor(params), data)
        return self.kernel(params, data)

    def get_block_cost(self, n_components: int, n_columns: int) -> float | None:
        if self.structure.algebra is not Dense:
            return None
        return 4 if has_few_wide_components(n_components, n_columns) else 1

    def accumulate(
        self, e_step: EStepFunction, params: GaussianParams, data: Data, latent: PyTree
    ) -> EStepOutput:
        run_e_step = (
            run_guarded_e_step
            if should_use_feature_kernel(self, params, data)
            else run_centred_e_step
        )
        return run_e_step(e_step, self, params, data, latent)

    def restate(
        self,
        counts: Array,
        stats: GaussianStats,
        params: GaussianParams,
        new_params: GaussianParams,
    ) -> GaussianStats:
        return recenter_moments(
            new_params.means - params.means, counts, stats, self.structure.algebra
        )

    def expected_log_density(
        self,
        params: GaussianParams,
        old_params: GaussianParams,
        counts: Array,
        stats: GaussianStats,
        mass: Array | None = None,
    ) -> Array:
        factor, mass = self.factor(params), counts if mass is None else mass
        scatter = recenter_moments(params.means - old_params.means, mass, stats, factor).second
        distances = jnp.sum(factor.diagonal(factor.whiten_matrices(scatter)))
        return jnp.sum(counts * compute_log_normalizer(factor)) - distances / 2

    # The prior

    def _prior(self, means: Array) -> GaussianPrior | None:
        prior = self.prior
        return (
            None
            if prior is None
            else GaussianPrior(prior, self.structure, self.preconditioner, means)
        )

    def log_prior(self, params: GaussianParams) -> Array | float:
        prior = self._prior(params.means)
        return 0.0 if prior is None else prior.log_density(params.means, self.factor(params))

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        return self.replace(prior=build_weak_prior(data, n_components))

    # M-step

    def maximize(
        self,
        params: GaussianParams,
        counts: Array,
        stats: GaussianStats,
        fixed: Fixed,
        mass: Array | None = None,
    ) -> GaussianParams:
        """Return the means and covariances after the M-step.

        Args:
            params: The parameters at which `stats` were computed.
            counts: The expected count of each component, shape ``(K,)``.
            stats: The moments about ``params.means``.
            fixed: The names of the parameters to keep unchanged.
            mass: The total row weight in `stats`, shape ``(K,)``, if it differs from `counts`.
        """
        means, matrices, noise = self.estimate(params, counts, stats, "means" in fixed, mass)
        if "covariances" in fixed:
            return GaussianParams(means, params.covariances)
        structure, old, prior = self.structure, self.matrices(params), self._prior(means)
        empty, counts = (counts == 0) & (prior is None), counts + (prior.rows if prior else 0)
        matrices = self.floor.apply(structure.replace_points(matrices, old, noise), params, noise)
        new = structure.constrain(structure.keep_empty(empty, old, matrices), counts, old, noise)
        return GaussianParams(means, structure.store(new))

    def estimate(
        self,
        params: GaussianParams,
        counts: Array,
        stats: GaussianStats,
        fix_means: bool,
        mass: Array | None = None,
    ) -> tuple[Array, Array, Array]:
        """Return the M-step's estimates before any floor or non-linear constraint is applied.

        Args:
            params: The parameters at which `stats` were computed.
            counts: The expected count of each component, shape ``(K,)``.
            stats: The moments about ``params.means``.
            fix_means: Whether the means are fixed.
            mass: The total row weight in `stats`, shape ``(K,)``, if it differs from `counts`.

        Returns:
            The means, the pooled covariance matrices, and their variance floors of shape
                ``(K, d)``.
        """
        structure, prior = self.structure, self._prior(params.means)
        mass = counts if mass is None else jnp.where(counts == 0, 0, mass)
        numerator, denominator = stats.first, mass
        if prior is not None:
            numerator += prior.strength * (prior.mean - params.means)
            denominator, counts = mass + prior.strength, counts + prior.rows
        means = (
            params.means
            if fix_means
            else params.means + safe_divide(numerator, denominator[:, None])
        )
        scatter = recenter_moments(means - params.means, mass, stats, structure.algebra).second
        scatter += 0 if prior is None else prior.scatter(means)
        matrices = structure.pool(structure.per_row(scatter, counts), counts)
        # The scatter inherits the rounding error of the moments about the old means.
        squares = structure.per_row(structure.algebra.diagonal(stats.second), counts)
        noise = self.floor.compute_from_moments(means, squares)
        return means, matrices, structure.pool(noise, counts)

    def start(self, sample: Data, responsibilities: Array) -> GaussianParams:
        structure, counts = self.structure, responsibilities.sum(axis=1)
        means, matrices = compute_cluster_moments(
            sample,
            responsibilities,
            structure.algebra,
            self.preconditioner,
            self.floor.compute_from_moments,
        )
        matrices = structure.pool(matrices, counts)
        noise = structure.pool(
            self.floor.compute_from_moments(means, structure.algebra.diagonal(matrices)), counts
        )
        matrices = self.floor.apply_level_floor(matrices, jnp.full_like(matrices, jnp.inf))
        matrices = self.floor.raise_conditional_variances(matrices, noise)
        constrained = structure.constrain(matrices, counts, matrices, noise)
        return GaussianParams(means, structure.store(constrained))

    def scaled_step(
        self, params: GaussianParams, new_params: GaussianParams, counts: Array
    ) -> Array:
        factor, k = self.factor(params), len(counts)
        mean_step = factor.whiten((new_params.means - params.means)[..., None])[..., 0]
        covariance_step = (
            factor.whiten_matrices(self.matrices(new_params) - self.matrices(params)) * 0.5**0.5
        )
        return jnp.sqrt(counts)[:, None] * jnp.hstack([mean_step, covariance_step.reshape(k, -1)])

    # Checks

    def takes_censoring(self, n_columns: int) -> bool:
        return n_columns == 1 or self.structure.algebra is not Dense

    def data_violations(self, data: Data) -> dict[str, Array]:
        prior = self._prior(data.x[:1])
        return find_error_violations(data) | ({} if prior is None else prior.violations())

    def check_shapes(self, params: GaussianParams, n_components: int, data: Data | None) -> None:
        check_type(params, GaussianParams)
        check_columns("means", params.means, n_components, data)
        if (actual := jnp.shape(params.covariances)) != (
            expected := self.structure.shape(*jnp.shape(params.means))
        ):
            raise ValueError(
                f"covariances has shape {actual}, but {self.covariance} ones must be {expected}."
            )

    # Before and after a fit

    def prepare(self, data: Data, n_components: int) -> Self:
        if overrides_computation(type(self)) or data.error_variances is not None:
            return self
        return self.replace(preconditioner=build_preconditioner(data, n_components, self.structure))

    def needs_exact_objective(self, params: GaussianParams, data: Data) -> Array | bool:
        uses_feature_kernel = should_use_feature_kernel(self, params, data)
        if self.preconditioner is None:
            return uses_feature_kernel
        is_transformed = self.preconditioner.moves
        if not uses_feature_kernel:
            return is_transformed
        offsets = params.means - self.preconditioner.centre[None]
        return is_transformed | ~is_density_accurate(
            offsets, self.matrices(params), self.factor(params)
        )

    def compute_residuals(self, params: GaussianParams, chunk: Data, fixed: Fixed) -> Residuals:
        differences = (
            precondition_chunk(chunk, self.preconditioner)[None] - params.means[:, :, None]
        )
        return self.decorrelate(differences, params, chunk, fixed)

    def decorrelate(
        self,
        differences: Array,
        params: GaussianParams,
        chunk: Data,
        fixed: Fixed,
        slope_count: int = 0,
    ) -> Residuals:
        """Return `build_residuals` of `differences` under the covariances of `params`."""
        singular = self.floor.find_singular_axes(params, fixed)
        residuals = build_residuals(differences, self.factor(params), singular, chunk, slope_count)
        if not (
            isinstance(structure := self.structure, NonConjugateCovariance)
            and structure.shares_volume
        ):
            return residuals
        # A component with zero variance in a column where another has positive variance violates
        # the structure, so no row counts as evidence for it.
        violated = singular & structure.find_varying_columns(
            self.matrices(params), self.floor.compute_collapse_threshold(params)
        )
        return residuals._replace(observed=residuals.observed & ~violated[:, :, None])

    def sort_key(self, params: GaussianParams) -> Array:
        return params.means[
            :, 0 if self.preconditioner is None else jnp.argmin(self.preconditioner.constant)
        ]

    def flags(self, params: GaussianParams, sizes: Array, fixed: Fixed) -> Flags:
        matrices, d = self.matrices(params), params.means.shape[1]
        # Positive definite exactly if every eigenvalue relative to the pooled matrix exceeds 0.01.
        margin = self.structure.algebra.of(matrices - 0.01 * average_components(matrices, sizes))
        is_narrow = ~jnp.all(margin.scales > 0, axis=1) & ("covariances" not in fixed)
        is_floored = self.floor.find_floored(self.geometry.to_internal(params))
        at_bound = is_floored.any(axis=1)
        if self.preconditioner is None:
            return Flags(at_bound=at_bound, spurious=is_narrow & (sizes < 2 * (d + 1)))
        unresolved = self.preconditioner.unresolved
        if self.preconditioner.matrix is not None:
            # `to_external` may have floored a residual variance that the preconditioner resolved.
            floored_in_data_coordinates = self.replace(preconditioner=None).floor.find_floored(
                params.replace(means=0 * params.means)
            )
            at_bound |= floored_in_data_coordinates.any(axis=1)
            residual_columns = ~self.preconditioner.null & jnp.tril(
                self.preconditioner.matrix, -1
            ).any(axis=1)
            unresolved |= floored_in_data_coordinates.any(axis=0) & residual_columns
        variances = self.structure.algebra.diagonal(matrices)
        excesses = sizes[:, None] * _compute_grid_excess(variances, self.preconditioner.grid_steps)
        return Flags(
            at_bound=at_bound,
            # The excess of a variance on its floor is left to `examine_degeneracy`.
            excess_log_likelihood=jnp.sum(excesses, where=~is_floored),
            spurious=is_narrow & (sizes < 2 * (self.preconditioner.rank.astype(sizes.dtype) + 1)),
            constant_columns=self.preconditioner.constant,
            unresolved=unresolved,
            rank=self.preconditioner.rank,
        )

    # Using a fit

    def moments(self, params: GaussianParams, chunk: Data) -> tuple[Array, Array]:
        completion = self.kernel(params, chunk).compute_features(chunk)
        return params.means[:, :, None] + completion.residuals, completion.variances()

    def draw_missing(self, params: GaussianParams, key: Array, labels: Array, chunk: Data) -> Array:
        means, deviations = self.draw_conditional(params, key, labels, chunk)
        return means + deviations

    def draw_conditional(
        self, params: GaussianParams, key: Array, labels: Array, chunk: Data
    ) -> tuple[Array, Array]:
        """Return conditional means of the rows of `chunk`, and random deviations from them.

        A deviation is a complete zero-mean draw minus its conditional mean given its entries in the
        observed columns.

        Args:
            params: The parameters of the components.
            key: A random key.
            labels: The component of each row, shape ``(rows,)``.
            chunk: Rows with NaN for the missing values.

        Returns:
            The means and the deviations, each of shape ``(rows, d)``.
        """
        noise = self.sample(params.replace(means=0 * params.means), key, labels, chunk)

        def select_component_means(params: GaussianParams, x: Array) -> Array:
            means = self.moments(params, chunk.replace_unchecked(x=x, censoring=None))[0]
            return means[labels, :, jnp.arange(len(labels))]

        masked_noise = jnp.where(jnp.isnan(chunk.x), jnp.nan, noise)
        if chunk.error_variances is not None:
            masked_noise += draw_errors(jax.random.fold_in(key, 1), chunk)
        return select_component_means(params, chunk.x), noise - select_component_means(
            params.replace(means=0 * params.means), masked_noise
        )

    def condition(
        self, params: GaussianParams, row: Data, kept: tuple[int, ...]
    ) -> tuple[Gaussian, GaussianParams]:
        index, completion = np.array(kept), self.kernel(params, row).compute_features(row)
        matrices = jnp.asarray(completion.scatter(jnp.ones_like(params.means[:, :1])))[:, index]
        matrices = matrices[:, :, index] if matrices.ndim == 3 else matrices
        means = (params.means + completion.residuals[:, :, 0])[:, index]
        covariance = (
            self.structure.unshared
            if isinstance(self.structure, NonConjugateCovariance)
            else self.covariance
        )
        return Gaussian(covariance), GaussianParams(means, self.structure.store(matrices))

    def sample(
        self, params: GaussianParams, key: Array, labels: Array, conditioning_data: Data
    ) -> Array:
        factor, d = self.factor(params), params.means.shape[1]
        noise = draw_normal(key, (len(labels), d), params.means.dtype)

        def fill_component_rows(rows: Array, k: Array) -> tuple[Array, None]:
            coloured = matmul(noise, factor.root[k].T)
            return jnp.where(labels[:, None] == k, params.means[k][None] + coloured, rows), None

        if isinstance(factor, Shared):
            return params.means[labels] + matmul(noise, factor.root[0].T)

        # One matrix product per component over all rows can be faster than gathering a matrix for
        # each row.
        if isinstance(factor, Dense) and 4 * len(params.means) <= d:
            return lax.scan(fill_component_rows, noise, jnp.arange(len(params.means)))[0]

        def draw(row: tuple[Array, Array]) -> Array:
            label, z = row
            component_factor = jax.tree.map(lambda leaf: leaf[label], factor)
            return params.means[label] + component_factor.unwhiten(z[:, None])[:, 0]

        return lax.map(draw, (labels, noise), batch_size=max(2**18 // d**2, 1))

    def find_unidentified(
        self, params: GaussianParams, data: Data, marginals: Array | None, fixed: Fixed
    ) -> list[Unidentified]:
        if data.missingness is None or self.prior is not None:
            return []
        matrix_name = "covariances" if self.structure.algebra is Dense else None
        coverage = Coverage(data, marginals, get_free_leaves(params, fixed), matrix_name)
        is_shared = isinstance(self.structure, Tied | Spherical) or "covariances" in fixed
        has_free_variances = (
            not isinstance(self.structure, Spherical) and "covariances" not in fixed
        )
        return coverage.report(int(has_free_variances), is_shared=is_shared)


def _compute_grid_excess(variances: Array, grid_steps: Array) -> Array:
    """Return how far each log peak density exceeds ln(1 / step), or 0; shape ``(K, d)``.

    On a grid, a higher density would give one value a probability above 1.
    """
    return jnp.log(jnp.maximum(grid_steps[None] ** 2 / (2 * np.pi * variances), 1)) / 2
