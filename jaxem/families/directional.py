"""Von Mises-Fisher components, for rows of unit length."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.flags import Flags
from jaxem.core.geometry.arrays import InverseDispersion
from jaxem.core.geometry.base import Geometry
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.params import Fixed, Params
from jaxem.data.container import Data
from jaxem.families.base import Family, Kernel, check_columns, check_shape, check_type
from jaxem.families.columnwise import smooth_responsibilities
from jaxem.families.dispersion import flag_narrow_components, get_max_precision
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import log_ratio, safe_divide
from jaxem.numerics.sphere import draw_gaps, integrate_sphere, solve_concentration
from jaxem.utils.struct import Struct

# The amount by which a row's length may differ from 1, as that of rounded data does.
_LENGTH_TOLERANCE = 1e-3

# Up to this many columns, distances come from differences, which resolve any concentration.
_MAX_CENTRED_COLUMNS = 16

# A mean resultant length below this gives the concentration of an almost uniform component.
_MIN_RESULTANT = 1e-5


class VonMisesFisherParams(Params):
    """The unit mean `directions`, shape ``(K, d)``, and the `concentrations` κ, shape ``(K,)``."""

    directions: Array
    concentrations: Array


class DirectionStats(Struct):
    """Weighted sums over the observed rows, about the directions μ of the E-step.

    Attributes:
        counts: Their total weight, shape ``(K,)``.
        offsets: Σ r (x − μ), shape ``(K, d)``.
        gaps: Σ r |x − μ|² / 2, shape ``(K,)``.
    """

    counts: Array
    offsets: Array
    gaps: Array

    def recenter(self, change: Array) -> DirectionStats:
        """Return the sums about the directions μ + `change`."""
        offsets = self.offsets - self.counts[:, None] * change
        gaps = self.gaps - jnp.sum(change * (self.offsets + offsets), axis=1) / 2
        return DirectionStats(self.counts, offsets, gaps)


class _Sphere(Geometry):
    """Unit vectors, whose coordinates are a stereographic projection, shape ``(K, 1, d − 1)``."""

    @staticmethod
    def _reflect(origin: Array, vectors: Array) -> Array:
        """Apply the reflection that exchanges `origin` with the first axis to `vectors`."""
        sign = jnp.where(origin[:, :1] < 0, -1, 1).astype(origin.dtype)
        normal = origin + sign * np.eye(1, origin.shape[1], dtype=origin.dtype)
        projection = jnp.sum(normal * vectors, axis=1, keepdims=True) / (sign * normal[:, :1])
        return sign * (normal * projection - vectors)

    def get_origin(self, step: Array) -> Array:
        return jnp.zeros((len(step), step.shape[2] + 1), step.dtype).at[:, 0].set(1)

    def to_local_coordinates(self, origin: Array, params: Array) -> Array:
        change = self._reflect(origin, params - origin)
        return (2 * change[:, 1:] / (2 + change[:, :1]))[:, None]

    def from_local_coordinates(self, origin: Array, step: Array) -> Array:
        squares = jnp.sum(step[:, 0] ** 2, axis=1, keepdims=True)
        change = jnp.hstack([-2 * squares, 4 * step[:, 0]]) / (4 + squares)
        return _normalize(origin + self._reflect(origin, change))

    def find_dimensionless(self, params: Array) -> Array:
        return self.fill_mask(params, False)

    def find_violations(self, params: Array) -> dict[str, Array]:
        errors = jnp.abs(jnp.linalg.norm(params, axis=1) - 1)
        return {"{name} must have unit length": jnp.any(errors > 1e-4)}


def _normalize(vectors: Array) -> Array:
    return vectors * lax.rsqrt(jnp.sum(vectors**2, axis=1, keepdims=True))


def _get_unit_rows(chunk: Data) -> tuple[Array, Array]:
    """Return the rows scaled to length 1, or 0 if they are missing, and which are observed."""
    is_observed = jnp.sum(chunk.x**2, axis=1, keepdims=True) > 0
    rows = _normalize(jnp.where(is_observed, chunk.x, 1))
    return jnp.where(is_observed, rows, 0), is_observed.T


class _DirectionKernel(Kernel):
    """The kernel whose features are the rows, which are observed, and their gaps."""

    def __init__(self, params: VonMisesFisherParams) -> None:
        self.directions, self.concentrations = params.directions, params.concentrations
        self.is_centred = self.directions.shape[1] <= _MAX_CENTRED_COLUMNS

    @property
    def width(self) -> int:
        k, d = self.directions.shape
        return 2 * k * d if self.is_centred else k + d

    def compute_features(self, chunk: Data) -> tuple[Array, Array, Array]:
        rows, is_observed = _get_unit_rows(chunk)
        if not self.is_centred:
            return rows, is_observed, 1 - matmul(self.directions, rows.T)
        differences = lax.optimization_barrier(rows.T)[None] - self.directions[:, :, None]
        return differences, is_observed, jnp.sum(differences**2, axis=1) / 2

    def build_log_joint(self, log_weights: Array) -> Callable[[tuple[Array, ...]], Array]:
        log_integrals = integrate_sphere(self.concentrations, self.directions.shape[1])[0]
        return lambda features: (
            log_weights[:, None]
            - jnp.where(
                features[1], log_integrals[:, None] + self.concentrations[:, None] * features[2], 0
            )
        )

    def compute_sums(
        self, features: tuple[Array, ...], responsibilities: Array
    ) -> tuple[Array, DirectionStats]:
        rows, is_observed, gaps = features
        weights = jnp.where(is_observed, responsibilities, 0)
        counts = weights.sum(axis=1)
        if self.is_centred:
            offsets = jnp.sum(rows * weights[:, None], axis=2)
        else:
            offsets = matmul(weights, rows) - counts[:, None] * self.directions
        stats = DirectionStats(counts, offsets, jnp.sum(weights * gaps, axis=1))
        return responsibilities.sum(axis=1), stats


def _get_max_concentration(d: int, like: Array) -> float:
    """Return the concentration beyond which the kernel for `d` columns loses the gaps."""
    if d <= _MAX_CENTRED_COLUMNS:
        return get_max_precision(like)
    return 0.01 / float(jnp.finfo(like.dtype).eps) * d**0.5


class _DirectionGeometry(TreeGeometry):
    """The space of `VonMisesFisherParams`, whose limit on κ depends on the number of columns."""

    def __init__(self) -> None:
        super().__init__(directions=_Sphere(), concentrations=InverseDispersion(get_max_precision))

    def find_active_bounds(self, params: VonMisesFisherParams) -> VonMisesFisherParams:
        limit = _get_max_concentration(params.directions.shape[1], params.concentrations)
        bounds = super().find_active_bounds(params)
        return bounds.replace(concentrations=params.concentrations > limit)

    def is_singular(self, params: VonMisesFisherParams, fixed: Fixed) -> Array:
        return self.find_active_bounds(params).concentrations.any() & (
            "concentrations" not in fixed
        )


class VonMisesFisher(Family):
    """Components for rows of unit length, with a density proportional to exp(κ direction · x).

    The density is with respect to the area of the sphere. A row must have all its values, or none.
    """

    geometry = _DirectionGeometry()

    def kernel(self, params: VonMisesFisherParams, data: Data) -> Kernel:
        return _DirectionKernel(params)

    def maximize(
        self, params: VonMisesFisherParams, counts: Array, stats: DirectionStats, fixed: Fixed
    ) -> VonMisesFisherParams:
        has_rows, directions = (counts > 0) & (stats.counts > 0), params.directions
        if "directions" not in fixed:
            resultants = directions + safe_divide(stats.offsets, stats.counts[:, None])
            can_move = has_rows & resultants.any(axis=1)
            directions = _normalize(jnp.where(can_move[:, None], resultants, directions))
        if "concentrations" in fixed:
            return params.replace(directions=directions)
        d, gaps = directions.shape[1], stats.recenter(directions - params.directions).gaps
        min_gap = (d - 1) / (4 * _get_max_concentration(d, gaps))
        mean_gaps = jnp.clip(safe_divide(gaps, stats.counts, 0.5), min_gap, 1 - _MIN_RESULTANT)
        concentrations = jnp.where(
            has_rows, solve_concentration(mean_gaps, d), params.concentrations
        )
        return VonMisesFisherParams(directions, concentrations)

    def restate(
        self,
        counts: Array,
        stats: DirectionStats,
        params: VonMisesFisherParams,
        new_params: VonMisesFisherParams,
    ) -> DirectionStats:
        return stats.recenter(new_params.directions - params.directions)

    def expected_log_density(
        self,
        params: VonMisesFisherParams,
        old_params: VonMisesFisherParams,
        counts: Array,
        stats: DirectionStats,
    ) -> Array:
        gaps = self.restate(counts, stats, old_params, params).gaps
        log_integrals = integrate_sphere(params.concentrations, params.directions.shape[1])[0]
        return -jnp.sum(stats.counts * log_integrals + params.concentrations * gaps)

    def scaled_step(
        self, params: VonMisesFisherParams, new_params: VonMisesFisherParams, counts: Array
    ) -> Array:
        kappa = params.concentrations
        _, mean_gaps, variances = integrate_sphere(kappa, params.directions.shape[1])
        turn = jnp.sqrt(kappa * jnp.abs(1 - mean_gaps))[:, None] * (
            new_params.directions - params.directions
        )
        growth = kappa * jnp.sqrt(variances) * log_ratio(new_params.concentrations, kappa)
        return jnp.sqrt(counts)[:, None] * jnp.hstack([turn, growth[:, None]])

    def start(self, sample: Data, responsibilities: Array) -> VonMisesFisherParams:
        weights = smooth_responsibilities(responsibilities, sample)
        resultants = matmul(weights, _get_unit_rows(sample)[0])
        directions = _normalize(jnp.where(resultants.any(axis=1, keepdims=True), resultants, 1))
        kernel = self.kernel(params := VonMisesFisherParams(directions, weights[:, 0]), sample)
        counts, stats = kernel.compute_sums(kernel.compute_features(sample), weights)
        return self.maximize(params, counts, stats, ())

    def sample(
        self, params: VonMisesFisherParams, key: Array, labels: Array, conditioning_data: Data
    ) -> Array:
        (gap_key, tangent_key), directions = jax.random.split(key), params.directions[labels]
        gaps = draw_gaps(gap_key, params.concentrations[labels], directions.shape[1])[:, None]
        noise = jax.random.normal(tangent_key, directions.shape, directions.dtype)
        tangents = _normalize(noise - directions * jnp.sum(noise * directions, 1, keepdims=True))
        return _normalize((1 - gaps) * directions + jnp.sqrt(gaps * jnp.abs(2 - gaps)) * tangents)

    def moments(self, params: VonMisesFisherParams, chunk: Data) -> tuple[Array, Array]:
        _, mean_gaps, variances = integrate_sphere(
            params.concentrations, params.directions.shape[1]
        )
        lengths, squares = (1 - mean_gaps)[:, None], params.directions**2
        variances = variances[:, None] * squares + lengths / params.concentrations[:, None] * (
            1 - squares
        )
        return (lengths * params.directions)[:, :, None], variances[:, :, None]

    def check_shapes(
        self, params: VonMisesFisherParams, n_components: int, data: Data | None
    ) -> None:
        check_type(params, VonMisesFisherParams)
        check_columns("directions", params.directions, n_components, data)
        check_shape("concentrations", params.concentrations, (n_components,))

    def data_violations(self, data: Data) -> dict[str, Array]:
        if data.x.shape[1] < 2:
            raise ValueError(
                "VonMisesFisher needs two or more columns; give an angle as its cosine and sine."
            )
        is_missing, lengths = jnp.isnan(data.x), jnp.linalg.norm(data.x, axis=1)
        return {
            "each row of x must have unit length for VonMisesFisher; "
            "divide it by its norm": data.reduce_any(jnp.abs(lengths - 1) > _LENGTH_TOLERANCE),
            "column {column} of x is missing in a row that has other values, "
            "which VonMisesFisher cannot take": data.reduce_any(
                is_missing & ~is_missing.all(axis=1, keepdims=True)
            ),
        }

    def flags(self, params: VonMisesFisherParams, sizes: Array, fixed: Fixed) -> Flags:
        is_narrow = flag_narrow_components(1 / params.concentrations[:, None], sizes)
        return super().flags(params, sizes, fixed).replace(spurious=is_narrow & (not fixed))
