"""The multivariate t family: Gaussian rows whose precision is scaled by a gamma variable u."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.flags import Flags
from jaxem.core.identification import Unidentified
from jaxem.core.params import Fixed, cast
from jaxem.data.container import Data
from jaxem.data.subsamples import compute_outlier_limits
from jaxem.families.base import (
    EStepFunction,
    EStepOutput,
    Family,
    FamilyTraits,
    Kernel,
    check_columns,
    check_shape,
    check_type,
)
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.gaussian.kernels import (
    CentredKernel,
    GaussianParams,
)
from jaxem.families.gaussian.preconditioner import Preconditioner, build_preconditioner
from jaxem.families.gaussian.student_t_kernel import StudentTFeatures, StudentTKernel, StudentTStats
from jaxem.families.gaussian.student_t_params import (
    GAUSSIAN_NAMES,
    MAX_DEGREES_OF_FREEDOM,
    StudentTGeometry,
    StudentTParams,
    from_gaussian_params,
    to_gaussian_names,
    to_gaussian_params,
)
from jaxem.families.residuals import Residuals
from jaxem.numerics.special import gamma_log_pdf_at_mean, log_ratio, safe_divide, solve_gamma_shape
from jaxem.priors import NormalInverseWishart
from jaxem.utils.control import is_traced
from jaxem.utils.struct import internal, static


class StudentT(Family):
    """Multivariate Student t components, which are robust to outliers.

    Args:
        degrees_of_freedom: ν for all the components. If None, it is estimated for each component,
            up to 200.
        covariance: The structure of the scale matrices, as for `Gaussian`.
        prior: The prior on the locations and scales. The prior on ν is flat.
    """

    degrees_of_freedom: Any = None
    covariance: str = static(default="full")
    prior: NormalInverseWishart | None = None
    preconditioner: Preconditioner | None = internal()

    traits = FamilyTraits(has_missing_value_kernel=True)

    def __post_init__(self) -> None:
        self.gaussian  # noqa: B018  Its constructor validates `covariance` and `prior`.
        if (freedom := self.degrees_of_freedom) is not None and not is_traced(freedom):
            values = np.asarray(freedom)
            if values.ndim or values.dtype.kind not in "iuf" or not 0 < values < np.inf:
                raise ValueError(
                    f"degrees_of_freedom must be a positive number or None, not {freedom!r}."
                )
            vars(self)["degrees_of_freedom"] = values.astype(float)

    @property
    def gaussian(self) -> Gaussian:
        """The Gaussian family of the rows conditional on u."""
        return Gaussian(self.covariance, self.prior).replace(preconditioner=self.preconditioner)

    @property
    def geometry(self) -> StudentTGeometry:
        return StudentTGeometry(self)

    def get_degrees_of_freedom(self, params: StudentTParams) -> Array:
        """Return ν of each component, shape ``(K,)``, from `params` or else from the family."""
        if params.degrees_of_freedom is not None:
            return params.degrees_of_freedom
        freedom = cast(self.degrees_of_freedom, params.locations.dtype)
        return jnp.broadcast_to(freedom, params.locations.shape[:1])

    def kernel(self, params: StudentTParams, data: Data) -> Kernel:
        return StudentTKernel(self._centred(params, data), self.get_degrees_of_freedom(params))

    def build_density_kernel(self, params: StudentTParams, data: Data) -> Kernel:
        gaussian = self.gaussian.build_density_kernel(to_gaussian_params(params), data)
        return StudentTKernel(gaussian, self.get_degrees_of_freedom(params))

    def _centred(self, params: StudentTParams, data: Data) -> CentredKernel:
        return self.gaussian.kernel(to_gaussian_params(params), data)

    def accumulate(
        self, e_step: EStepFunction, params: StudentTParams, data: Data, latent: Any
    ) -> EStepOutput:
        if data.missingness is not None:
            return super().accumulate(e_step, params, data, latent)

        def run_gaussian_e_step(
            kernel: Kernel, data: Data, latent: tuple[Array, Any]
        ) -> EStepOutput:
            counts, stats, model_stats = e_step(StudentTKernel(kernel, latent[0]), data, latent[1])
            return stats.mass, stats.moments, (counts, stats.spread, model_stats)

        extended_latent = self.get_degrees_of_freedom(params), latent
        mass, moments, extra_stats = self.gaussian.accumulate(
            run_gaussian_e_step, to_gaussian_params(params), data, extended_latent
        )
        return extra_stats[0], StudentTStats(moments, mass, extra_stats[1]), extra_stats[2]

    def get_block_cost(self, n_components: int, n_columns: int) -> float | None:
        return self.gaussian.get_block_cost(n_components, n_columns) and 4

    def maximize(
        self, params: StudentTParams, counts: Array, stats: StudentTStats, fixed: Fixed
    ) -> StudentTParams:
        freedom = params.degrees_of_freedom
        if freedom is not None and "degrees_of_freedom" not in fixed:
            new_freedom = jnp.minimum(
                2 * solve_gamma_shape(safe_divide(stats.spread, counts, 1.0)),
                MAX_DEGREES_OF_FREEDOM,
            )
            freedom = jnp.where(
                (counts > 0) & ~self.find_singular_components(params, fixed), new_freedom, freedom
            )
        gaussian_params = self.gaussian.maximize(
            to_gaussian_params(params),
            counts,
            stats.moments,
            to_gaussian_names(fixed),
            stats.mass,
        )
        return from_gaussian_params(gaussian_params, freedom)

    def find_singular_components(self, params: StudentTParams, fixed: Fixed = ()) -> Array:
        """Return a mask of the singular components, which keep ν since no row determines it."""
        return self.gaussian.floor.find_singular_axes(
            to_gaussian_params(params), to_gaussian_names(fixed)
        ).any(axis=1)

    def restate(
        self,
        counts: Array,
        stats: StudentTStats,
        params: StudentTParams,
        new_params: StudentTParams,
    ) -> StudentTStats:
        gaussian_params = to_gaussian_params(params), to_gaussian_params(new_params)
        return stats.replace(
            moments=self.gaussian.restate(stats.mass, stats.moments, *gaussian_params)
        )

    def expected_log_density(
        self,
        params: StudentTParams,
        old_params: StudentTParams,
        counts: Array,
        stats: StudentTStats,
    ) -> Array:
        half_freedom, d = self.get_degrees_of_freedom(params) / 2, params.locations.shape[1]
        gaussian_term = self.gaussian.expected_log_density(
            to_gaussian_params(params),
            to_gaussian_params(old_params),
            counts,
            stats.moments,
            stats.mass,
        )
        log_u = stats.mass - counts - stats.spread
        return gaussian_term + jnp.sum(
            counts * gamma_log_pdf_at_mean(half_freedom)
            - half_freedom * stats.spread
            + (d / 2 - 1) * log_u
        )

    def log_prior(self, params: StudentTParams) -> Array | float:
        return self.gaussian.log_prior(to_gaussian_params(params))

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        clipped = data.replace_unchecked(x=self.points(data))
        return self.replace(prior=self.gaussian.with_weak_prior(clipped, n_components).prior)

    def points(self, sample: Data) -> Array:
        """Return ``sample.x`` with gross outliers clipped, so they dominate no seed or scale."""
        return jnp.clip(sample.x, *compute_outlier_limits(sample))

    def start(self, sample: Data, responsibilities: Array) -> StudentTParams:
        freedom = jnp.full(len(responsibilities), 10, sample.x.dtype)
        sample = sample.replace_unchecked(x=self.points(sample))
        estimates_freedom = self.degrees_of_freedom is None
        return from_gaussian_params(
            self.gaussian.start(sample, responsibilities), freedom if estimates_freedom else None
        )

    # Using a fit

    def _posterior(self, params: StudentTParams, chunk: Data) -> StudentTFeatures:
        return StudentTKernel(
            self._centred(params, chunk), self.get_degrees_of_freedom(params)
        ).compute_features(chunk)

    def sample(
        self, params: StudentTParams, key: Array, labels: Array, conditioning_data: Data
    ) -> Array:
        noise_key, scale_key = jax.random.split(key)
        centred = GaussianParams(0 * params.locations, params.scales)
        noise = self.gaussian.sample(centred, noise_key, labels, conditioning_data)
        half_freedom = self.get_degrees_of_freedom(params)[labels] / 2
        return params.locations[labels] + noise * _sample_inverse_sqrt_gamma(
            scale_key, half_freedom, 1.0
        )

    def moments(self, params: StudentTParams, chunk: Data) -> tuple[Array, Array]:
        u = self._posterior(params, chunk)
        inflation = safe_divide(u.shape / u.mean, u.shape - 1, jnp.inf)[:, None]
        variances = u.rows.variances()
        variances = jnp.where(variances > 0, variances * inflation, 0)
        return params.locations[:, :, None] + u.rows.residuals, variances

    def draw_missing(self, params: StudentTParams, key: Array, labels: Array, chunk: Data) -> Array:
        noise_key, scale_key = jax.random.split(key)
        means, noise = self.gaussian.draw_conditional(
            to_gaussian_params(params), noise_key, labels, chunk
        )
        u, index = self._posterior(params, chunk), (labels, jnp.arange(len(labels)))
        shape = jnp.broadcast_to(u.shape, u.mean.shape)[index]
        return means + noise * _sample_inverse_sqrt_gamma(scale_key, shape, u.mean[index])

    def condition(
        self, params: StudentTParams, row: Data, kept: tuple[int, ...]
    ) -> tuple[Family, StudentTParams]:
        u, structure = self._posterior(params, row), self.gaussian.structure
        gaussian_params = self.gaussian.condition(to_gaussian_params(params), row, kept)[1]
        scales = gaussian_params.covariances / u.mean.reshape(
            -1, *[1] * (gaussian_params.covariances.ndim - 1)
        )
        # Each component's scale is multiplied by its own factor, so tied scales become unequal.
        family = StudentT(covariance=structure.unshared)
        return family, StudentTParams(gaussian_params.means, scales, 2 * u.shape[:, 0])

    def scaled_step(
        self, params: StudentTParams, new_params: StudentTParams, counts: Array
    ) -> Array:
        step = self.gaussian.scaled_step(
            to_gaussian_params(params), to_gaussian_params(new_params), counts
        )
        change = log_ratio(
            self.get_degrees_of_freedom(new_params), self.get_degrees_of_freedom(params)
        )
        return jnp.hstack([step, (jnp.sqrt(counts / 2) * change)[:, None]])

    # Checks

    def check_shapes(self, params: StudentTParams, n_components: int, data: Data | None) -> None:
        check_type(params, StudentTParams)
        check_columns("locations", params.locations, n_components, data)
        check_shape("scales", params.scales, self.gaussian.structure.shape(*params.locations.shape))
        if (params.degrees_of_freedom is None) == (self.degrees_of_freedom is None):
            raise ValueError("Give degrees_of_freedom to the StudentT or its parameters, not both.")
        if self.degrees_of_freedom is None:
            check_shape("degrees_of_freedom", params.degrees_of_freedom, (n_components,))

    def data_violations(self, data: Data) -> dict[str, Array]:
        violations = self.gaussian.data_violations(data)
        if self.degrees_of_freedom is None:
            return violations
        is_invalid = jnp.asarray(self.degrees_of_freedom) <= 0
        return violations | {"degrees_of_freedom must be positive": is_invalid}

    # Before and after a fit

    def prepare(self, data: Data, n_components: int) -> Self:
        return self.replace(
            preconditioner=build_preconditioner(
                data, n_components, self.gaussian.structure, robust=True
            )
        )

    def needs_exact_objective(self, params: StudentTParams, data: Data) -> Array | bool:
        return self.gaussian.needs_exact_objective(to_gaussian_params(params), data)

    def compute_residuals(self, params: StudentTParams, chunk: Data, fixed: Fixed) -> Residuals:
        residuals = self.gaussian.compute_residuals(
            to_gaussian_params(params), chunk, to_gaussian_names(fixed)
        )
        regular = ~residuals.singular.any(axis=1, keepdims=True)
        freedom = jnp.where(
            regular, self.get_degrees_of_freedom(params)[:, None], residuals.degrees_of_freedom
        )
        return residuals._replace(degrees_of_freedom=freedom)

    def sort_key(self, params: StudentTParams) -> Array:
        return self.gaussian.sort_key(to_gaussian_params(params))

    def flags(self, params: StudentTParams, sizes: Array, fixed: Fixed) -> Flags:
        flags = self.gaussian.flags(to_gaussian_params(params), sizes, to_gaussian_names(fixed))
        capped = self.geometry.find_active_bounds(
            self.geometry.to_internal(params)
        ).degrees_of_freedom
        return (
            flags
            if capped is None or flags.at_bound is None
            else flags.replace(at_bound=capped | flags.at_bound)
        )

    def find_unidentified(
        self, params: StudentTParams, data: Data, marginals: Array | None, fixed: Fixed
    ) -> list[Unidentified]:
        reports = self.gaussian.find_unidentified(
            to_gaussian_params(params), data, marginals, to_gaussian_names(fixed)
        )
        names = {gaussian_name: name for name, gaussian_name in GAUSSIAN_NAMES.items()}
        return [report.rename(names.__getitem__) for report in reports]


def _sample_inverse_sqrt_gamma(key: Array, shape: Array, mean: Array | float) -> Array:
    """Return a column of draws of 1 / √u, for gamma variables u with this `shape` and `mean`."""
    return jax.lax.rsqrt(jax.random.gamma(key, shape, dtype=shape.dtype) * mean / shape)[:, None]
