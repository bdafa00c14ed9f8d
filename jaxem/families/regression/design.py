"""Covariates as a design matrix with an intercept, whitened for the duration of a fit."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxem.core.captions import Captions, label_axis
from jaxem.core.compilation import compiled
from jaxem.data.arrays import check_count
from jaxem.data.container import Data
from jaxem.data.subsamples import column_moments, subsample
from jaxem.numerics import linalg
from jaxem.utils.struct import Struct

Columns = tuple[int, ...] | None


class Whitening(Struct):
    """The map from covariates c to W (c − centre), which are uncorrelated with unit variance."""

    centre: Array
    matrix: Array
    inverse: Array

    def to_internal(self, coefficients: Array) -> Array:
        """Convert `coefficients`, shape ``(K, 1 + p)``, to apply to the whitened covariates."""
        slopes = coefficients[:, 1:]
        intercepts = coefficients[:, :1] + linalg.matmul(slopes, self.centre[:, None])
        return jnp.hstack([intercepts, linalg.matmul(slopes, self.inverse)])

    def to_external(self, coefficients: Array) -> Array:
        """Convert `coefficients` to apply to the original covariates; invert `to_internal`."""
        slopes = linalg.matmul(coefficients[:, 1:], self.matrix)
        intercepts = coefficients[:, :1] - linalg.matmul(slopes, self.centre[:, None])
        return jnp.hstack([intercepts, slopes])


def validate_covariate_indices(columns: Sequence[int] | None) -> Columns:
    """Validate the covariate indices `columns`, and return them as a tuple; None selects all."""
    if columns is None:
        return None
    return tuple(
        check_count(j, "each of the covariates", minimum=0) for j in np.atleast_1d(columns)
    )


def check_covariate_rank(data: Data) -> None:
    """Raise unless each row of `data` has a vector of covariates, or none."""
    if np.ndim(data.covariates) > 2:
        raise ValueError(
            f"Each row has covariates of shape {data.covariates.shape[1:]}, but a built-in "
            "regression takes a vector; reshape them to (rows, columns)."
        )


def select_covariates(data: Data, columns: Columns) -> Array:
    """Return the covariates of `data` that `columns` selects, shape ``(rows, p)``."""
    values = (
        jnp.zeros((data.n_rows, 0), data.x.dtype) if data.covariates is None else data.covariates
    )
    check_covariate_rank(data)
    if columns and max(columns) >= values.shape[1]:
        raise ValueError(
            f"The model uses covariate {max(columns)}, but the data have {values.shape[1]} of them."
        )
    return values if columns is None else values[:, np.array(columns, int)]


def get_coefficient_labels(data: Data, columns: Columns) -> Captions:
    """Return the labels of ``coefficients``: the intercept and the selected covariates' names."""
    names = data.names("covariates")
    selected_names = names if columns is None else [names[j] for j in columns]
    return {"coefficients": label_axis(1, ["intercept", *selected_names])}


def build_design_matrix(data: Data, columns: Columns, whitening: Whitening | None) -> Array:
    """Return the design matrix of `data`, shape ``(1 + p, rows)``, with a first row of ones."""
    covariates = select_covariates(data, columns).T
    if whitening is not None:
        covariates = linalg.matmul(whitening.matrix, covariates - whitening.centre[:, None])
    return jnp.vstack([jnp.ones((1, data.n_rows), covariates.dtype), covariates])


def check_coefficients(leaf: Array, n_components: int, data: Data | None, columns: Columns) -> None:
    """Raise unless `leaf` has an intercept and a slope per covariate for each component."""
    shape = jnp.shape(leaf)
    if len(shape) != 2 or shape[0] != n_components:
        raise ValueError(
            f"coefficients has shape {shape}, but must be ({n_components}, 1 + n_covariates)."
        )
    if data is not None and (p := select_covariates(data, columns).shape[1]) != shape[1] - 1:
        raise ValueError(f"The data have {p} covariates but the coefficients need {shape[1] - 1}.")


def find_redundant_covariate(data: Data, columns: Columns) -> int | None:
    """Return the index of the first redundant covariate among `columns`, or None.

    A covariate is redundant if it is a linear combination of the intercept and earlier covariates.
    """
    values = np.asarray(select_covariates(data, columns), np.float64)[
        np.asarray(data.row_weights) > 0
    ]
    design_matrix, size = np.column_stack([np.ones(len(values)), values]), values.shape[1] + 1
    root = np.linalg.qr(np.vstack([design_matrix, np.zeros((size, size))]), mode="r")
    rounding = max(4 * float(np.finfo(data.x.dtype).eps), 1e-13) * np.linalg.norm(
        design_matrix, axis=0
    )
    redundant = np.abs(np.diag(root)) <= rounding
    return int(redundant.argmax()) - 1 if redundant.any() else None


def check_rank(data: Data, columns: Columns) -> None:
    """Raise if a covariate that `columns` selects is redundant; see `find_redundant_covariate`."""
    if (j := find_redundant_covariate(data, columns)) is not None:
        raise ValueError(
            f"column {data.name(j if columns is None else columns[j], 'covariates')} of covariates "
            f"is constant, or a combination of the earlier ones to within {data.x.dtype}; drop it. "
            "The model has an intercept of its own."
        )


@compiled(static_argnums=1)
def build_whitening(data: Data, columns: Columns) -> Whitening | None:
    """Return the `Whitening` of the covariates that `columns` selects; None if there are none."""
    values = select_covariates(data, columns)
    if not (p := values.shape[1]):
        return None
    centre, variance = column_moments(values, data.row_weights)
    sample = subsample(data, max(512, 4 * p))
    centred = jnp.where(
        sample.weights[:, None] > 0, select_covariates(sample, columns) - centre[None], 0
    ).T
    rounding = 4 * float(jnp.finfo(values.dtype).eps) * (jnp.sqrt(variance) + jnp.abs(centre))
    # A covariate that varies rarely may be constant in the subsample; it is then only scaled.
    varies = jnp.ptp(centred, axis=1) > 0
    decorrelation, residual_variance = linalg.regress(
        varies[:, None] * centred * lax.rsqrt(sample.n_used), rounding
    )
    resolved = residual_variance > jnp.sum(jnp.abs(decorrelation) * rounding[None], axis=1) ** 2
    scale = jnp.sqrt(jnp.where(resolved, residual_variance, jnp.where(variance > 0, variance, 1)))
    return Whitening(
        centre,
        decorrelation / scale[:, None],
        linalg.invert_unit_lower(decorrelation) * scale[None],
    )


def reorder_whitening(whitening: Any, order: NDArray[np.intp]) -> Whitening:
    """Return `whitening` for its covariates taken in `order`."""
    if np.all(order == np.arange(len(order))):
        return whitening
    entries = np.ix_(order, order)
    return Whitening(whitening.centre[order], whitening.matrix[entries], whitening.inverse[entries])
