"""Gaussians whose covariance structure is a traced value, so that one program fits them all."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.flags import Flags
from jaxem.core.geometry.base import Geometry
from jaxem.core.params import Fixed, Params
from jaxem.data.container import Data
from jaxem.families.base import EStepFunction, EStepOutput, Family, FamilyTraits, Kernel
from jaxem.families.covariance.base import DiagonalCovariance
from jaxem.families.covariance.matrices import Dense
from jaxem.families.covariance.rotated import DIAGONAL_STRUCTURES, STRUCTURE_CODES
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.gaussian.floor import MAX_UNDERSHOOT
from jaxem.families.gaussian.kernels import GaussianParams, GaussianStats
from jaxem.families.gaussian.preconditioner import Preconditioner, build_preconditioner
from jaxem.families.residuals import Residuals
from jaxem.numerics import jacobi
from jaxem.numerics.jacobi import compose_from_axes, compute_axis_variances, rotate_into_axes
from jaxem.utils.struct import PyTree, internal, static


def encode_structure(covariance: str) -> tuple[int, int]:
    """Return two indices that encode the structure named `covariance`.

    The first is the index in `DIAGONAL_STRUCTURES` of the structure of the variances along the
    principal axes. The second is the index in "IEV" of the orientation.
    """
    letters = STRUCTURE_CODES[covariance]
    return list(DIAGONAL_STRUCTURES).index(letters[:2] + "I"), "IEV".index(letters[2])


class AxesParams(Params):
    """Gaussian parameters with each covariance stored as its eigendecomposition.

    Attributes:
        means: Shape ``(K, d)``.
        variances: The variances along the axes, shape ``(K, d)``.
        axes: The eigenvectors, shape ``(K, d, d)``; None if every structure is diagonal.
        form: The result of `encode_structure`, repeated in each of K rows.
    """

    means: Array
    variances: Array
    axes: Array | None
    form: Array | None

    def to_gaussian(self) -> GaussianParams:
        """Return these parameters with full covariances, or diagonal ones if there are no axes."""
        if self.axes is None:
            return GaussianParams(self.means, self.variances)
        return GaussianParams(self.means, compose_from_axes(self.axes, self.variances))


class AxesGeometry(Geometry):
    """The space of `AxesParams`: standardised means, log standard deviations and angles."""

    def __init__(self, gaussian: Gaussian) -> None:
        self._gaussian = gaussian
        self.rotated = gaussian.structure.algebra is Dense

    def to_local_coordinates(self, origin: Any, params: Any) -> AxesParams:
        means = (params.means - origin.means) * self._compute_inverse_scales(origin)
        angles = jacobi.to_cayley_coordinates(origin.axes, params.axes) if self.rotated else None
        return AxesParams(means, jnp.log(params.variances / origin.variances) / 2, angles, None)

    def from_local_coordinates(self, origin: Any, step: Any) -> AxesParams:
        return origin.replace(
            means=origin.means + step.means / self._compute_inverse_scales(origin),
            variances=origin.variances * jnp.exp(2 * step.variances),
            axes=jacobi.from_cayley_coordinates(origin.axes, step.axes) if self.rotated else None,
        )

    def _compute_inverse_scales(self, params: AxesParams) -> Array:
        axes, variances = params.axes, params.variances
        return lax.rsqrt(variances if axes is None else compute_axis_variances(axes.mT, variances))

    def is_singular(self, params: AxesParams, fixed: Fixed) -> Array:
        return ~self._variances_exceed(
            params, 2 * self._gaussian.floor.compute_collapse_threshold(params.to_gaussian())
        )

    def is_infeasible(self, params: AxesParams, fixed: Fixed) -> Array:
        noise = self._gaussian.floor.compute(params.to_gaussian())
        lowest = jnp.broadcast_to(noise.min(axis=0, keepdims=True), noise.shape)
        return ~self._variances_exceed(params, lowest / MAX_UNDERSHOOT)

    def _variances_exceed(self, params: AxesParams, bounds: Array) -> Array:
        """Return whether every variance is above `bounds`, which are given by column."""
        bounds = bounds if params.axes is None else compute_axis_variances(params.axes, bounds)
        return jnp.all(params.variances >= bounds)

    def to_internal(self, params: AxesParams) -> AxesParams:
        if (preconditioner := self._gaussian.preconditioner) is None:
            return params
        return params.replace(means=preconditioner.to_internal(params.means, params.variances)[0])

    def to_external(self, params: AxesParams) -> AxesParams:
        if (preconditioner := self._gaussian.preconditioner) is None:
            return params
        return params.replace(means=preconditioner.to_external(params.means, params.variances)[0])


class AnyStructure(Family):
    """Gaussian components whose covariance structure is selected by `AxesParams.form`.

    Each M-step rotates the axes by one Jacobi sweep and refits the variances, which increases Q.
    Every structure is linear in the log variances and the angles, so accelerated steps preserve it.

    Args:
        rotated: Whether any structure has axes other than the columns.
    """

    rotated: bool = static()
    preconditioner: Preconditioner | None = internal()

    traits = FamilyTraits(has_missing_value_kernel=True)

    @property
    def _gaussian(self) -> Gaussian:
        return Gaussian("full" if self.rotated else "diagonal").replace(
            preconditioner=self.preconditioner
        )

    @property
    def geometry(self) -> AxesGeometry:
        return AxesGeometry(self._gaussian)

    def extract_candidate_params(self, family: Gaussian, params: AxesParams) -> GaussianParams:
        """Return `params` in the shapes in which `family` stores its covariance structure."""
        if family.structure.algebra is Dense:
            return params.to_gaussian()
        return GaussianParams(params.means, family.structure.store(params.variances))

    # E-step and M-step

    def kernel(self, params: AxesParams, data: Data) -> Kernel:
        return self._gaussian.kernel(params.to_gaussian(), data)

    def accumulate(
        self, e_step: EStepFunction, params: AxesParams, data: Data, latent: PyTree
    ) -> EStepOutput:
        return self._gaussian.accumulate(e_step, params.to_gaussian(), data, latent)

    def get_block_cost(self, n_components: int, n_columns: int) -> float | None:
        return self._gaussian.get_block_cost(n_components, n_columns)

    def maximize(
        self, params: AxesParams, counts: Array, stats: GaussianStats, fixed: Fixed
    ) -> AxesParams:
        gaussian, old_params = self._gaussian, params.to_gaussian()
        means, matrices, noise = gaussian.estimate(old_params, counts, stats, False)
        matrices = gaussian.structure.keep_empty(counts == 0, old_params.covariances, matrices)
        return self._improve_axes(params.replace(means=means), matrices, counts, noise)

    def _improve_axes(
        self, params: Any, matrices: Array, counts: Array, noise: Array
    ) -> AxesParams:
        """Return `params` with axes and variances that fit the estimates `matrices` better."""
        (variance_structure, orientation), axes, estimates = params.form[0], params.axes, matrices
        if axes is not None:
            axis_weights = jnp.where(orientation > 0, counts[:, None] / params.variances, 0)
            state = axes, rotate_into_axes(axes, matrices)
            axes, rotated_matrices = jacobi.run_sweep(
                lambda _: axis_weights, orientation == 1, state
            )[0]
            estimates, noise = Dense.diagonal(rotated_matrices), compute_axis_variances(axes, noise)
        # Never raise a variance that is already below the floor.
        old = params.variances
        floor = jnp.minimum(old, noise)
        variances = [
            structure.improve(
                jnp.maximum(structure.replace_points(estimates, old, noise), floor),
                counts,
                old,
                noise,
            )
            for structure in DIAGONAL_STRUCTURES.values()
        ]
        return params.replace(
            variances=lax.select_n(variance_structure.astype(jnp.int32), *variances), axes=axes
        )

    def expected_log_density(
        self, params: AxesParams, old_params: AxesParams, counts: Array, stats: GaussianStats
    ) -> Array:
        gaussian_params = params.to_gaussian(), old_params.to_gaussian()
        return self._gaussian.expected_log_density(*gaussian_params, counts, stats)

    # Initialisation

    def start(self, sample: Data, responsibilities: Array) -> GaussianParams:
        """Return unconstrained initial parameters, on which `conform` imposes a structure."""
        return self._gaussian.start(sample, responsibilities)

    def conform(self, start: GaussianParams, counts: Array, form: Array) -> AxesParams:
        """Return approximately the closest parameters to `start` that have the structure `form`.

        Args:
            start: Unconstrained parameters from the method `start`.
            counts: The count of each component, shape ``(K,)``.
            form: The result of `encode_structure`, shape ``(2,)``.
        """
        gaussian, matrices, dtype = self._gaussian, start.covariances, start.means.dtype
        ones, noise = jnp.ones_like(start.means), gaussian.floor.compute(start)
        params = AxesParams(
            start.means,
            gaussian.structure.algebra.diagonal(matrices),
            Dense.from_diagonal(ones) if self.rotated else None,
            ones[:, :1] * form.astype(dtype)[None],
        )
        return lax.fori_loop(
            0, 4, lambda _, current: self._improve_axes(current, matrices, counts, noise), params
        )

    def scaled_step(self, params: AxesParams, new_params: AxesParams, counts: Array) -> Array:
        return self._gaussian.scaled_step(params.to_gaussian(), new_params.to_gaussian(), counts)

    # Before and after a fit

    def prepare(self, data: Data, n_components: int) -> Self:
        preconditioner = build_preconditioner(data, n_components, DiagonalCovariance())
        return self.replace(
            preconditioner=preconditioner.replace(level_floor=0 * preconditioner.level_floor)
        )

    def needs_exact_objective(self, params: AxesParams, data: Data) -> Array | bool:
        return self._gaussian.needs_exact_objective(params.to_gaussian(), data)

    def compute_residuals(self, params: AxesParams, chunk: Data, fixed: Fixed) -> Residuals:
        # A structure with a shared shape recognises the singular axes of all the others too.
        gaussian = Gaussian("VEE" if self.rotated else "VEI").replace(
            preconditioner=self.preconditioner
        )
        return gaussian.compute_residuals(params.to_gaussian(), chunk, fixed)

    def flags(self, params: AxesParams, sizes: Array, fixed: Fixed) -> Flags:
        return self._gaussian.flags(params.to_gaussian(), sizes, fixed)
