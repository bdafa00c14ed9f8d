"""Independent categorical columns: a mixture of them is a latent class model."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxem import priors
from jaxem.algorithms.softmax import expectation
from jaxem.core.captions import Captions
from jaxem.core.geometry import simplex
from jaxem.core.geometry.base import Geometry
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.geometry.simplex import Simplex
from jaxem.core.identification import Unidentified
from jaxem.core.params import Fixed, Params, get_free_leaves
from jaxem.data.arrays import check_count
from jaxem.data.chunks import get_chunk_size, sum_over_rows
from jaxem.data.container import Data
from jaxem.families.base import Family, FamilyTraits, check_columns, check_shape, check_type
from jaxem.families.columnwise import is_count, smooth_responsibilities
from jaxem.families.coverage import Coverage
from jaxem.families.discrete.indicators import IndicatorKernel, encode_one_hot
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import MIN_POSITIVE, safe_divide, safe_log
from jaxem.utils.struct import internal, static


class CategoricalParams(Params):
    """Probabilities of shape ``(K, d, max categories)``, zero beyond a column's category count."""

    probabilities: Array


class Categorical(Family):
    """Components in which each column holds a category, coded from 0.

    Args:
        n_categories: The category count: one integer for all the columns, or one for each.
        prior: The prior on each column's probabilities.
    """

    n_categories: Any = static()
    prior: priors.Dirichlet | None = None
    present: Array | None = internal()

    traits = FamilyTraits(is_discrete=True)

    def __post_init__(self) -> None:
        priors.check_prior(self.prior, priors.Dirichlet, self)
        sizes = [
            check_count(n, "n_categories", minimum=2) for n in np.atleast_1d(self.n_categories)
        ]
        vars(self)["n_categories"] = tuple(sizes) if np.ndim(self.n_categories) else sizes[0]

    @property
    def geometry(self) -> TreeGeometry:
        return TreeGeometry(probabilities=_PaddedSimplexes(self))

    def sizes(self, d: int) -> tuple[int, ...]:
        """Return the category count of each of `d` columns."""
        if isinstance(self.n_categories, int):
            return (self.n_categories,) * d
        if len(self.n_categories) != d:
            raise ValueError(f"x has {d} columns but n_categories has {len(self.n_categories)}.")
        return self.n_categories

    def find_real_entries(self, d: int) -> NDArray[np.bool_]:
        """Return a mask of the entries that are not padding, shape ``(1, d, max categories)``."""
        return np.arange(max(self.sizes(d))) < self.get_category_counts(d)

    def get_category_counts(self, d: int) -> NDArray[np.integer]:
        """Return `sizes` as an array of shape ``(1, d, 1)``."""
        return np.array(self.sizes(d))[None, :, None]

    def table(self, values: Array, d: int) -> Array:
        """Convert `values` from ``(K, indicators)`` to ``(K, d, max categories)``, zero-padded."""
        is_category = self.find_real_entries(d)
        return jnp.where(
            is_category, values[:, np.cumsum(is_category).reshape(is_category.shape[1:]) - 1], 0
        )

    def kernel(self, params: CategoricalParams, data: Data) -> IndicatorKernel:
        p, d = params.probabilities, data.x.shape[1]
        return IndicatorKernel(p[:, self.find_real_entries(d)[0]], self.sizes(d))

    def maximize(
        self, params: CategoricalParams, counts: Array, stats: Array, fixed: Fixed
    ) -> CategoricalParams:
        if fixed:
            return params
        old, d = params.probabilities, params.probabilities.shape[1]
        totals = self.table(jnp.where(counts[:, None] == 0, 0, stats), d)
        totals += jnp.where(self.find_real_entries(d), priors.dirichlet_counts(self.prior, old), 0)
        new = safe_divide(totals, totals.sum(axis=-1, keepdims=True), old)
        # EM cannot leave probability zero, so only a category that never occurs may reach it.
        present = jnp.any(totals > 0, axis=0, keepdims=True)
        present |= False if self.present is None else self.present
        return CategoricalParams(
            jnp.where(present & (old > 0), jnp.maximum(new, MIN_POSITIVE), new)
        )

    def expected_log_density(
        self, params: CategoricalParams, old_params: CategoricalParams, counts: Array, stats: Array
    ) -> Array:
        p = params.probabilities
        return expectation(self.table(stats, p.shape[1]), safe_log(p))

    def log_prior(self, params: CategoricalParams) -> Array | float:
        p = params.probabilities
        return (
            0.0
            if self.prior is None
            else self.prior.log_density(p, self.find_real_entries(p.shape[1]))
        )

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        # Equivalent to one row, divided equally among the components and categories.
        category_counts = self.get_category_counts(data.x.shape[1])[0]
        return self.replace(prior=priors.Dirichlet(1 + 1 / (n_components * category_counts)))

    def points(self, sample: Data) -> Array:
        sizes = self.sizes(sample.x.shape[1])
        missing = jnp.isnan(sample.x)[:, np.repeat(np.arange(len(sizes)), sizes)]
        return jnp.where(missing, jnp.nan, encode_one_hot(sample.x, sizes).T)

    def start(self, sample: Data, responsibilities: Array) -> CategoricalParams:
        d, weights = sample.x.shape[1], smooth_responsibilities(responsibilities, sample)
        weights /= weights.sum(axis=1, keepdims=True)
        totals = self.table(matmul(weights, encode_one_hot(sample.x, self.sizes(d)).T) + 0.01, d)
        return CategoricalParams(totals / totals.sum(axis=-1, keepdims=True))

    def sample(
        self, params: CategoricalParams, key: Array, labels: Array, conditioning_data: Data
    ) -> Array:
        p = params.probabilities
        return jax.random.categorical(key, safe_log(p)[labels]).astype(p.dtype)

    def impute(
        self, params: CategoricalParams, chunk: Data, posterior: Array
    ) -> tuple[Array, Array]:
        """Return the most probable category and its error probability, as codes have no mean."""
        p = params.probabilities
        probabilities = matmul(p.reshape(len(p), -1).T, posterior).reshape(*p.shape[1:], -1)
        max_p = probabilities.max(axis=1)
        return jnp.where(
            max_p > 0, jnp.argmax(probabilities, axis=1).astype(p.dtype), jnp.nan
        ), 1 - max_p

    def condition(
        self, params: CategoricalParams, row: Data, kept: tuple[int, ...]
    ) -> tuple[Family, CategoricalParams]:
        sizes = [self.sizes(row.x.shape[1])[j] for j in kept]
        p = params.probabilities[:, np.array(kept), : max(sizes)]
        return Categorical(sizes), CategoricalParams(p)

    def scaled_step(
        self, params: CategoricalParams, new_params: CategoricalParams, counts: Array
    ) -> Array:
        step = simplex.scaled_step(params.probabilities, new_params.probabilities, counts)
        return step.reshape(len(counts), -1)

    def n_codes(self, n_columns: int) -> Sequence[int | None]:
        return self.sizes(n_columns)

    def captions(self, params: CategoricalParams, data: Data) -> Captions:
        columns = enumerate(zip(data.columns(), self.sizes(data.x.shape[1]), strict=True))
        lines = [
            (f"{column.name} = {category}", np.s_[:, j, code])
            for j, (column, size) in columns
            for code, category in enumerate(column.categories or range(size))
        ]
        return {"probabilities": lines}

    def check_shapes(self, params: CategoricalParams, n_components: int, data: Data | None) -> None:
        check_type(params, CategoricalParams)
        p = params.probabilities
        if jnp.ndim(p) != 3:
            raise ValueError(
                f"probabilities has shape {jnp.shape(p)}, but must be "
                f"({n_components}, n_columns, n_categories)."
            )
        check_columns("probabilities", p, n_components, data, ranks=(3,))
        check_shape(
            "probabilities", p, (n_components, *self.find_real_entries(p.shape[1]).shape[1:])
        )

    def data_violations(self, data: Data) -> dict[str, Array]:
        x, category_counts = data.x, self.get_category_counts(data.x.shape[1])[:, :, 0]
        message = (
            "column {column} of x has an unknown category; codes go from 0 to n_categories − 1, "
            "and other values need a data frame column with a categorical dtype"
        )
        unknown = data.reduce_any(~(is_count(x) & (x < category_counts)) & ~jnp.isnan(x))
        return {message: unknown}

    def prepare(self, data: Data, n_components: int) -> Self:
        # A subsample or a resample may lack a category, and must not set its probability to zero.
        return self.replace(present=_find_present_categories(self, data))

    def find_unidentified(
        self, params: CategoricalParams, data: Data, marginals: Array | None, fixed: Fixed
    ) -> list[Unidentified]:
        if marginals is None or self.prior is not None:
            return []
        return Coverage(data, marginals, get_free_leaves(params, fixed)).report(0)


class _PaddedSimplexes(Geometry):
    """A simplex for each column. A step omits the padding: its shape is (K, Σ (categories − 1))."""

    def __init__(self, family: Categorical) -> None:
        self.family = family

    def _get_simplex(self, p: Array) -> Simplex:
        return Simplex("each column's probabilities", self.family.get_category_counts(p.shape[1]))

    def _find_free_entries(self, p: Array) -> NDArray[np.bool_]:
        return self.family.find_real_entries(p.shape[1])[0, :, 1:]

    def get_origin(self, step: Array) -> Array:
        sizes = self.family.n_categories
        d = len(sizes) if isinstance(sizes, tuple) else step.shape[1] // (sizes - 1)
        uniform = self.family.find_real_entries(d) / self.family.get_category_counts(d)
        return jnp.repeat(uniform.astype(step.dtype), len(step), axis=0)

    def to_local_coordinates(self, origin: Array, params: Array) -> Array:
        step = self._get_simplex(origin).to_local_coordinates(origin, params)
        return step[:, self._find_free_entries(origin)]

    def from_local_coordinates(self, origin: Array, step: Array) -> Array:
        padded_step = (
            jnp.zeros_like(origin[..., 1:]).at[:, self._find_free_entries(origin)].set(step)
        )
        return self._get_simplex(origin).from_local_coordinates(origin, padded_step)

    def find_violations(self, params: Array) -> dict[str, Array]:
        has_nonzero_padding = jnp.any(
            ~self.family.find_real_entries(params.shape[1]) & (params != 0)
        )
        message = "probabilities must be zero beyond a column's n_categories"
        return self._get_simplex(params).find_violations(params) | {message: has_nonzero_padding}

    def find_active_bounds(self, params: Array) -> Array:
        bounds = self._get_simplex(params).find_active_bounds(params)
        return bounds[:, self._find_free_entries(params)]

    def get_vanishing(self, params: Array) -> list[Array]:
        return [params]


@jax.jit
def _find_present_categories(family: Categorical, data: Data) -> Array:
    """Return a mask of the categories that occur in `data`, shape ``(1, d, max categories)``."""
    sizes = family.sizes(data.x.shape[1])

    def count_categories(chunk: Data) -> Array:
        return matmul(chunk.weights[None], encode_one_hot(chunk.x, sizes).T)

    return (
        family.table(sum_over_rows(count_categories, data, get_chunk_size(sum(sizes))), len(sizes))
        > 0
    )
