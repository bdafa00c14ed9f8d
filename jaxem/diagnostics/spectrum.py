"""The principal curvatures of the objective at one point."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxem.core.coordinates import LocalCoordinates
from jaxem.core.model import Model
from jaxem.core.params import Fixed
from jaxem.core.problem import Problem
from jaxem.data.container import Data
from jaxem.diagnostics.elbo import compute_penalized_q
from jaxem.numerics import linalg
from jaxem.utils.struct import PyTree


class Spectrum:
    """The curvature of the objective at one point, along its principal directions.

    Directions have unit length in the metric of the complete information or, for a model with no
    Q-function, of the diagonal of the observed information. The directions of fixed parameters,
    bounds and symmetries are excluded.

    Attributes:
        local_coordinates: The local coordinates about the point.
        bounded: A mask of the coordinates that lie on a bound or have diverged towards one.
        leaving: A mask of the diverged coordinates along which the objective increases away from
            the bound.
        directions: The principal directions, one in each column.
        information_ratios: The ratio of observed to complete information along each direction,
            which is one minus the rate of EM.
        slopes: The derivative of the objective along each direction.
        rounding_error: The magnitude below which an entry of `information_ratios` is
            indistinguishable from zero.
    """

    def __init__(self, prepared: Model, params: PyTree, data: Data, fixed: Fixed) -> None:
        problem = Problem(prepared, data, fixed)
        origin = problem.model.geometry.to_internal(params)
        self.local_coordinates = local_coordinates = LocalCoordinates(problem, origin)
        self.gradient, observed = local_coordinates.hessian(problem.objective)
        metric = linalg.from_diagonal(jnp.abs(linalg.diagonal(observed)))
        if prepared.has_q_function:
            metric = local_coordinates.hessian(
                lambda params: compute_penalized_q(problem, origin, params)
            )[1]
        eps = float(jnp.finfo(observed.dtype).eps)
        metric_diagonal = jnp.abs(linalg.diagonal(metric))

        # Near a bound, a log or a logit u has almost no information, and the objective is ±exp(u).
        observed_diagonal = linalg.diagonal(observed)
        unit_weight = jnp.minimum(data.total_weight / data.n_used, 1)
        is_near_bound = ravel_pytree(problem.model.unit_free(origin))[0] & (
            metric_diagonal < 0.01 * unit_weight
        )
        is_near_bound &= jnp.abs(
            jnp.abs(observed_diagonal) - jnp.abs(self.gradient)
        ) < 0.1 * jnp.abs(observed_diagonal)
        self.bounded = (local_coordinates.bounded | is_near_bound) & ~local_coordinates.absent
        self.leaving = is_near_bound & (observed_diagonal < -0.01 * metric_diagonal)

        # Whiten by the metric. Directions in which the metric is zero are not rescaled.
        is_interior = ~self.bounded & local_coordinates.present
        scale = jnp.where(
            is_interior, jax.lax.rsqrt(jnp.where(metric_diagonal > 0, metric_diagonal, 1)), 0
        )
        metric = scale[:, None] * metric * scale[None]
        eigenvalues, eigenvectors = linalg.eigh(metric)
        eigenvalues = jnp.where(jnp.abs(eigenvalues) > 100 * eps, jnp.abs(eigenvalues), 1)
        whitening = scale[:, None] * linalg.matmul(
            eigenvectors * jax.lax.rsqrt(eigenvalues)[None], eigenvectors.T
        )
        # Excluded coordinates get an eigenvalue below that of any other direction, and sort first.
        whitened = linalg.sandwich(whitening.T, observed)
        excluded_eigenvalue = -2 - jnp.linalg.norm(jax.lax.stop_gradient(whitened), np.inf)
        excluded_projector = linalg.from_diagonal((~is_interior).astype(metric_diagonal.dtype))
        if local_coordinates.has_symmetries:
            # At a stationary point the metric is equal along all symmetries, so whitening
            # preserves their subspace.
            interior_projector = linalg.from_diagonal(is_interior.astype(metric_diagonal.dtype))
            excluded_projector += jax.vmap(local_coordinates.along_symmetries)(interior_projector)
            whitened = linalg.sandwich(
                jnp.eye(len(interior_projector), dtype=metric_diagonal.dtype) - excluded_projector,
                whitened,
            )
        information_ratios, eigenvectors = linalg.eigh(
            whitened + excluded_eigenvalue * excluded_projector
        )
        is_included = np.arange(len(information_ratios)) > jnp.trace(excluded_projector) - 0.5
        self.information_ratios = jnp.where(is_included, information_ratios, 1)
        self.directions = jnp.where(is_included[None], linalg.matmul(whitening, eigenvectors), 0)
        self.slopes = jnp.sum(self.directions * self.gradient[:, None], axis=0)
        # Near a stationary point, a flat direction has a curvature of about the distance to it.
        distance = jnp.linalg.norm(jax.lax.stop_gradient(self.slopes)) / jnp.sqrt(data.total_weight)
        self.rounding_error = 500 * eps + jnp.minimum(4 * distance, 1e-3)
