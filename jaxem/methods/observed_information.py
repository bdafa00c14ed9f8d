"""The observed information for Newton steps: exact on small data, and estimated on large data.

Where EM is slow, the observed information is a small difference of two large matrices, which the
Hessian of a subsample cannot resolve. The outer product of the subsample's scores has a small
relative error in every direction, so that is the estimate. Secant updates supply the remainder.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.coordinates import LocalCoordinates
from jaxem.core.problem import Problem
from jaxem.data.container import Data
from jaxem.data.subsamples import build_coreset, draw_weighted_subsample
from jaxem.numerics import linalg
from jaxem.utils.control import batched_map
from jaxem.utils.struct import PyTree

_MIN_SAMPLE_SIZE = 2048
_ROWS_PER_COORDINATE = 16
_SCORE_BATCH_WIDTH = 512


def get_sample_size(coordinate_count: int) -> int:
    """Return the number of rows from which to estimate a matrix of `coordinate_count` columns."""
    return max(_MIN_SAMPLE_SIZE, _ROWS_PER_COORDINATE * coordinate_count)


def uses_scores(problem: Problem, coordinate_count: int) -> bool:
    """Return whether the rows of `problem` are independent, and many enough to be subsampled."""
    if problem.model.traits.takes_sequences:
        return False
    is_large = problem.data.n_rows > 4 * get_sample_size(coordinate_count)
    return is_large and problem.model.get_min_search_rows(problem.fixed) is not None


def draw_information_sample(problem: Problem, coordinate_count: int) -> Data | None:
    """Return the `sample` for `estimate_information`, which is None unless `uses_scores`."""
    if not uses_scores(problem, coordinate_count):
        return None
    # Outlying rows hold most of the information about the flat directions.
    size = get_sample_size(coordinate_count)
    return build_coreset(draw_weighted_subsample(problem.data, 32 * size), size)


def estimate_information(problem: Problem, params: PyTree, sample: Data | None) -> Array:
    """Return the observed information at `params`, in their local coordinates.

    It is the outer product of the scores of `sample`, or the negative Hessian if that is None.
    """
    coordinates = LocalCoordinates(problem, params)
    if sample is None:
        return coordinates.hessian(problem.objective)[1]

    def compute_score(row: Data) -> Array:
        return coordinates.gradient(lambda new: problem.model.log_likelihood(new, row))

    rows = jax.tree.map(lambda leaf: leaf[:, None], sample.replace_unchecked(weights=None))
    scores = batched_map(compute_score, rows, _SCORE_BATCH_WIDTH)
    weights = sample.row_weights[:, None]
    scores = jnp.where((weights > 0) & jnp.isfinite(scores), jnp.sqrt(weights) * scores, 0)
    return linalg.matmul(scores.T, scores)


def fill_unobserved_coordinates(information: Array, complete: Array, is_at_bound: Array) -> Array:
    """Return the scores' `information`, raised to the `complete` one where their variance is nil.

    That happens if the sample has no row of a small component, and if residuals are far below a
    variance that `is_at_bound`. The curvature there is not small, and EM converges at once.
    """
    diagonal = jnp.abs(linalg.diagonal(complete))
    is_unobserved = linalg.diagonal(information) < jnp.where(is_at_bound, 0.03, 1e-5) * diagonal
    return information + linalg.from_diagonal(jnp.where(is_unobserved, diagonal, 0))


def update_correction(correction: Array, step: Array, target: Array, metric_step: Array) -> Array:
    """Return the symmetric `correction`, updated so that it maps `step` to `target`.

    The old matrix is first shrunk if it overstates the curvature along `step` (Dennis, Gay and
    Welsch 1981). The update is the smallest in the metric that maps `step` to `metric_step`.
    """
    image = jnp.sum(correction * step[None], axis=1)
    scale = jnp.fmin(jnp.abs(jnp.sum(step * target) / jnp.sum(step * image)), 1)
    residual, direction = target - scale * image, metric_step / jnp.sum(metric_step * step)
    half_update = jnp.outer(residual - jnp.sum(residual * step) / 2 * direction, direction)
    updated = scale * correction + half_update + half_update.T
    return jnp.where(jnp.isfinite(updated).all(), updated, 0)
