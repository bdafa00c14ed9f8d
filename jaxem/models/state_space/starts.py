"""Random initial parameters for a state-space model."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms.gaussian_chain import GaussianChain
from jaxem.algorithms.seeding import draw_uniform, standardize_columns
from jaxem.data.container import Data
from jaxem.data.subsamples import column_moments
from jaxem.families.covariance.base import Structure
from jaxem.families.gaussian.prior import compute_difference_variances
from jaxem.families.regression.multivariate import solve_coefficient_change
from jaxem.models.state_space.params import Values
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide


def draw_initial_values(
    key: Array, data: Data, k: int, known: Values, structures: tuple[Structure, Structure]
) -> Values:
    """Return random values for the default parameters, scaled to `data` and the `known` values.

    `k` is the state dimension, and `structures` holds the covariance structures of the transition
    and emission noise.
    """
    x, time_index, d = data.x, data.sequence_steps, data.x.shape[1]
    mean, scales = column_moments(x, data.row_weights)[0], compute_difference_variances(data)
    draws = draw_uniform(key, d + k + 2, k).astype(x.dtype)
    a = known.get("transitions.matrix")
    a = 0.8 * jnp.eye(k, dtype=x.dtype) + 0.3 * (draws[:k] - 0.5) / k if a is None else a
    c = known.get("emissions.matrix")
    c = jnp.sqrt(scales)[:, None] * (draws[k:-2] - 0.5) if c is None else c

    noise_variances = estimate_state_variances(a, c, scales) * 0.003 ** draws[-2]

    offset = known.get("emissions.offset", mean)
    start_weights = jnp.where(time_index.position == 0, data.row_weights, 0)[:, None] * ~jnp.isnan(
        x
    )
    start_mean = safe_divide(
        jnp.sum(jnp.where(start_weights > 0, start_weights * x, 0), axis=0),
        start_weights.sum(axis=0),
        mean,
    )
    weighted = c.T / scales[None]
    gram = matmul(weighted, c)
    gram += 1e-4 * linalg.from_diagonal(jnp.diag(gram)[None])[0]
    cross = matmul(weighted, (start_mean - (0 if offset is None else offset))[:, None]).T

    def to_stored_shape(structure: Structure, variances: Array) -> Array:
        variances = structure.pool(variances[None], jnp.ones(1, x.dtype))
        return structure.store(structure.algebra.from_diagonal(variances))[0]

    values = {
        "initial.mean": solve_coefficient_change(gram[None], cross[None])[0, 0],
        "transitions.matrix": a,
        "transitions.covariance": to_stored_shape(structures[0], noise_variances),
        "emissions.matrix": c,
        "emissions.offset": mean,
        "emissions.covariance": to_stored_shape(structures[1], scales * 0.5 * 0.1 ** draws[-1, 0]),
    }
    if has_many_sequences(data, k):
        values["initial.covariance"] = jnp.diag(10 * noise_variances)
    if data.covariates is not None:
        p = data.covariates.shape[1]
        values["transitions.offset"] = jnp.zeros(k, x.dtype)
        values["transitions.inputs"] = jnp.zeros((k, p), x.dtype)
        values["emissions.inputs"] = jnp.zeros((d, p), x.dtype)
    return values


def has_many_sequences(data: Data, k: int) -> bool:
    """Return whether `data` have enough sequences for an initial covariance of size `k`."""
    return data.sequence_steps.count > 4 * (k + 1)


def estimate_state_variances(a: Array, c: Array, scales: Array) -> Array:
    """Return each state's noise variance that would give the data step variances `scales`.

    `a` is the transition matrix and `c` is the emission matrix.
    """
    sensitivities, observability = jnp.zeros(len(a), a.dtype), c / jnp.sqrt(scales)[:, None]
    for _ in range(len(a)):
        sensitivities = jnp.where(
            sensitivities > 0, sensitivities, jnp.sum(observability**2, axis=0)
        )
        observability = matmul(observability, a)
    return safe_divide(1.0, sensitivities, 1.0)


def estimate_subspace_states(key: Array, sample: Data, k: int) -> GaussianChain:
    """Return an initial q from the `k` combinations of past steps that best predict future steps.

    This is canonical correlation analysis (Larimore 1983). The discount on distant steps, the
    ridge and a perturbation of the result are drawn from `key`.
    """
    (n, d), time_index, weights = sample.x.shape, sample.sequence_steps, sample.weights
    depth = max(-(-k // d), min(32 // d, 2 * k, 8))
    z = jnp.where(weights[None] > 0, standardize_columns(sample.x, weights), 0)
    draws = draw_uniform(key, k + 1, max(depth * d, 3)).astype(z.dtype)
    discount, ridge, perturbation = 0.5 ** draws[0, 0], 0.01 ** draws[0, 1], draws[0, 2] ** 2

    def whiten_window(shifts: np.ndarray) -> Array:
        index = jnp.clip(np.arange(n)[None] + shifts[:, None], 0, n - 1)
        in_sequence = time_index.position[index] == time_index.position[None] + shifts[:, None]
        decay = discount ** np.arange(depth, dtype=z.dtype)[:, None]
        rows = (z[:, index] * (in_sequence * decay)[None]).reshape(-1, n)
        return _whiten(rows, weights, ridge)

    past, future = whiten_window(-np.arange(depth)), whiten_window(1 + np.arange(depth))
    fractions = weights[None] / weights.sum()
    cross_covariance = matmul(future * fractions, past.T)
    projection = linalg.eigh(matmul(cross_covariance.T, cross_covariance))[1][:, -k:].T
    projection += perturbation * (2 * draws[1:, : depth * d] - 1) / (depth * d) ** 0.5
    means = _whiten(matmul(projection, past), weights, 1e-3).T
    covariances = jnp.broadcast_to(0.02 * jnp.eye(k, dtype=z.dtype), (n, k, k))
    return GaussianChain(
        means, covariances, means, covariances, jnp.zeros_like(covariances), covariances
    )


def _whiten(rows: Array, weights: Array, ridge: Array | float) -> Array:
    moments = matmul(rows * (weights / weights.sum())[None], rows.T)
    inverse = linalg.cholesky((moments + ridge * jnp.eye(len(rows), dtype=rows.dtype))[None])[1]
    return matmul(inverse[0], rows)
