"""Beta and Dirichlet distributions, for proportions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.flags import Flags
from jaxem.core.geometry.arrays import InverseDispersion
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.params import Fixed, Params
from jaxem.data.container import Data
from jaxem.families.base import FamilyTraits, check_columns, check_type, get_first_varying_entry
from jaxem.families.columnwise import ObservedValues, smooth_responsibilities
from jaxem.families.dispersion import flag_narrow_components, get_max_precision
from jaxem.families.numerical.base import NumericalFamily
from jaxem.families.numerical.columns import NumericalColumns
from jaxem.numerics.linalg import matmul
from jaxem.numerics.log_densities import (
    compute_dirichlet_term,
)
from jaxem.numerics.special import (
    gamma_log_pdf_at_mean,
    safe_divide,
)

# The amount by which the parts of a row may differ from a total of 1, as rounded data do.
_SUM_TOLERANCE = 1e-3


def _estimate_total(means: Array, mean_squares: Array) -> Array:
    """Return the moment estimate of the total concentration from each part."""
    variances = jnp.maximum(mean_squares - means**2, 1e-5 * mean_squares)
    return jnp.maximum(means * (1 - means) / variances - 1, 0.1)


class BetaParams(Params):
    """The two shapes of K components: ``(K, d)``, or ``(K,)`` for one column."""

    alphas: Array
    betas: Array

    @property
    def means(self) -> Array:
        """The means α / (α + β)."""
        return self.alphas / (self.alphas + self.betas)


class Beta(NumericalColumns):
    """Components in which each column has a density proportional to x^(α − 1) (1 − x)^(β − 1)."""

    params_type = BetaParams
    support = "values strictly between 0 and 1"
    placeholder = 0.5
    geometry = TreeGeometry(
        alphas=InverseDispersion(get_max_precision), betas=InverseDispersion(get_max_precision)
    )

    def is_in_support(self, data: Data) -> Array:
        return (data.x > 0) & (data.x < 1)

    def compute_log_density(self, params: BetaParams, observations: ObservedValues) -> Array:
        total = params.alphas + params.betas
        return (
            compute_dirichlet_term(observations.x, params.alphas, total)
            + compute_dirichlet_term(1 - observations.x, params.betas, total)
            - gamma_log_pdf_at_mean(total)
        )

    def points(self, sample: Data) -> Array:
        return jnp.arcsin(jnp.sqrt(jnp.clip(sample.x, 0, 1)))

    def estimate_start(
        self, observations: ObservedValues, average: Callable[[Array], Array]
    ) -> BetaParams:
        means = average(observations.x)
        total = _estimate_total(means, average(observations.x**2))
        return BetaParams(means * total, average(1 - observations.x) * total)

    def draw(self, params: BetaParams, key: Array, conditioning_data: Data) -> Array:
        draws = jax.random.beta(key, params.alphas, params.betas, dtype=params.alphas.dtype)
        info = jnp.finfo(draws.dtype)
        return jnp.clip(draws, info.tiny, 1 - info.epsneg)

    def compute_moments(self, params: BetaParams, chunk: Data) -> tuple[Array, Array]:
        total = params.alphas + params.betas
        return params.means, params.means * params.betas / (total * (total + 1))

    def measure_dispersion(self, params: BetaParams) -> Array:
        return 1 / params.alphas + 1 / params.betas  # About the variance of the log odds.

    def sort_key(self, params: BetaParams) -> Array:
        return get_first_varying_entry(params.means)


class DirichletParams(Params):
    """The concentrations of K components, shape ``(K, d)``."""

    concentrations: Array

    @property
    def means(self) -> Array:
        """The mean of each part."""
        return self.concentrations / self.concentrations.sum(axis=-1, keepdims=True)


class Dirichlet(NumericalFamily):
    """Components for rows of positive parts that add up to 1.

    The missing parts of a row together have what its observed parts leave.
    """

    traits = FamilyTraits(needs_rows=True)
    geometry = TreeGeometry(concentrations=InverseDispersion(get_max_precision))

    @staticmethod
    def _split_rows(chunk: Data) -> tuple[Array, Array, Array]:
        """Return the parts, ``(d, rows)``, which of them are missing, and each row's remainder."""
        is_unusable = (chunk.row_weights == 0) & ~_is_composition(chunk.x)
        is_missing = (jnp.isnan(chunk.x) | is_unusable[:, None]).T
        parts = jnp.where(is_missing, 0, chunk.x.T)
        remainders = jnp.where(is_missing.any(axis=0), 1 - parts.sum(axis=0), 0)
        return parts / (parts.sum(axis=0) + remainders)[None], is_missing, remainders

    def tabulate(self, params: DirichletParams, chunk: Data) -> Array:
        parts, is_missing, remainders = self._split_rows(chunk)
        concentrations = params.concentrations[:, :, None]
        total = concentrations.sum(axis=1)
        terms = compute_dirichlet_term(
            jnp.where(is_missing, 1, parts)[None], concentrations, total[:, None]
        )
        log_density = jnp.sum(
            jnp.where(is_missing[None], 0, terms), axis=1
        ) - gamma_log_pdf_at_mean(total)
        if chunk.missingness is not None:
            has_missing = is_missing.any(axis=0)[None]
            merged = jnp.where(has_missing, jnp.sum(concentrations * is_missing[None], axis=1), 1)
            term = compute_dirichlet_term(
                jnp.where(has_missing, remainders[None], 1), merged, total
            )
            log_density += jnp.where(has_missing, term, 0)
        return jnp.where(is_missing.all(axis=0)[None], 0, log_density)

    def points(self, sample: Data) -> Array:
        return jnp.sqrt(jnp.abs(sample.x))

    def start(self, sample: Data, responsibilities: Array) -> DirichletParams:
        parts, is_missing, _ = self._split_rows(sample)
        weights = smooth_responsibilities(responsibilities, sample)
        counts = matmul(weights, (~is_missing).T.astype(weights.dtype))
        means, squares = (safe_divide(matmul(weights, parts.T**n), counts, 0.5) for n in (1, 2))
        total = 1 / jnp.mean(1 / _estimate_total(means, squares), axis=1, keepdims=True)
        return DirichletParams(means * total)

    def sample(
        self, params: DirichletParams, key: Array, labels: Array, conditioning_data: Data
    ) -> Array:
        concentrations = params.concentrations[labels]
        draws = jax.random.dirichlet(key, concentrations, dtype=concentrations.dtype)
        return jnp.maximum(draws, jnp.finfo(draws.dtype).tiny)

    def moments(self, params: DirichletParams, chunk: Data) -> tuple[Array, Array]:
        _, is_missing, remainders = self._split_rows(chunk)
        concentrations = params.concentrations[:, :, None] * is_missing[None]
        total, remainders = concentrations.sum(axis=1, keepdims=True), remainders[None, None]
        fractions = safe_divide(concentrations, total)
        return remainders * fractions, remainders**2 * fractions * (1 - fractions) / (total + 1)

    def draw_missing(
        self, params: DirichletParams, key: Array, labels: Array, chunk: Data
    ) -> Array:
        _, is_missing, remainders = self._split_rows(chunk)
        draws = jnp.where(is_missing.T, self.sample(params, key, labels, chunk), 0)
        return remainders[:, None] * safe_divide(draws, draws.sum(axis=1, keepdims=True))

    def check_shapes(self, params: DirichletParams, n_components: int, data: Data | None) -> None:
        check_type(params, DirichletParams)
        check_columns("concentrations", params.concentrations, n_components, data)

    def data_violations(self, data: Data) -> dict[str, Array]:
        if data.x.shape[1] < 2:
            raise ValueError("A Dirichlet needs a column for each of two or more parts; use Beta.")
        return {
            "column {column} of x must hold positive values for Dirichlet": data.reduce_any(
                data.x <= 0
            ),
            "each row of x must add up to 1 for Dirichlet, or to less if it "
            "has missing values": data.reduce_any(~_is_composition(data.x)),
        }

    def sort_key(self, params: DirichletParams) -> Array:
        return get_first_varying_entry(params.means)

    def flags(self, params: DirichletParams, sizes: Array, fixed: Fixed) -> Flags:
        is_narrow = flag_narrow_components(1 / params.concentrations, sizes) & (not fixed)
        return super().flags(params, sizes, fixed).replace(spurious=is_narrow)


def _is_composition(x: Array) -> Array:
    """Return which rows of `x` have positive parts with a valid total."""
    totals = jnp.nansum(x, axis=1)
    is_valid = jnp.where(jnp.isnan(x).any(axis=1), totals < 1, jnp.abs(totals - 1) < _SUM_TOLERANCE)
    return is_valid & ~jnp.any(x <= 0, axis=1)
