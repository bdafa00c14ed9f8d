"""Classification of stationary points, and escape from saddle points."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.boundary import public_call
from jaxem.core.calls import call_prepared
from jaxem.core.fixed import FixedNames
from jaxem.core.model import Model
from jaxem.core.params import Fixed, restore_fixed
from jaxem.data.container import Data
from jaxem.diagnostics.spectrum import Spectrum
from jaxem.utils.control import is_traced, select
from jaxem.utils.struct import PyTree, Struct

KINDS = ("maximum", "flat", "boundary", "saddle", "not stationary")


class Classification(Struct):
    """The result of the second-order test at one point.

    Attributes:
        code: 0 for a maximum, 1 flat, 2 boundary, 3 saddle, 4 not stationary.
        gradient: The dimensionless norm of the gradient, per observation.
        least_share: The minimum ratio of observed to complete information along any direction.
        n_rising: The number of directions in which the objective has positive curvature.
        n_flat: The number of directions that the data do not identify.
        n_bounded: The number of coordinates on a bound.
    """

    code: Array
    gradient: Array
    least_share: Array
    n_rising: Array
    n_flat: Array
    n_bounded: Array

    @property
    def kind(self) -> str:
        """The name of `code`, such as ``"saddle"``. Under a trace, use `code`."""
        return KINDS[int(self.code)]

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.code):
            return f"Classification(code={self.code}, ...)"
        return (
            f"{self.kind}: gradient {self.gradient:.1e}, least share {self.least_share:.3g}; "
            f"{self.n_rising} rising, {self.n_flat} flat and {self.n_bounded} bounded directions"
        )


@public_call
def classify_stationary_point(
    model: Model, params: PyTree, data: Any, *, fixed: FixedNames = ()
) -> Classification:
    """Classify `params` as a maximum, a flat, boundary or saddle point, or not stationary.

    Args:
        model: The model.
        params: The point to test, usually the result of a fit.
        data: The data.
        fixed: Names of the parameters that the fit held fixed.
    """
    return call_prepared(_classify, model, params, data, fixed=fixed)


@public_call
def escape_saddle(model: Model, params: PyTree, data: Any, *, fixed: FixedNames = ()) -> PyTree:
    """Return the best point of a line search along the direction of greatest positive curvature.

    Args:
        model: The model.
        params: The point to leave, usually a saddle point at which a fit has stopped.
        data: The data.
        fixed: Names of the parameters to hold fixed.

    Returns:
        Parameters from which to fit again. At a maximum, these are `params`.
    """
    return call_prepared(_escape, model, params, data, fixed=fixed)


def _classify(
    model: Model, params: PyTree, data: Data, prepared: Model, fixed: Fixed
) -> Classification:
    spectrum, n = Spectrum(prepared, params, data, fixed), data.total_weight
    local_coordinates = spectrum.local_coordinates
    information_ratios = spectrum.information_ratios
    slopes = spectrum.slopes
    flat_threshold = spectrum.rounding_error
    bounded = spectrum.bounded & local_coordinates.free
    boundary_gradient = (
        jnp.linalg.norm(
            jnp.where(bounded, local_coordinates.project_gradient(spectrum.gradient), 0)
        )
        / n
    )
    gradient = jnp.linalg.norm(slopes) / jnp.sqrt(n) + boundary_gradient
    # On a plateau the gradient is small although a Newton step would still gain much.
    gain = (
        jnp.sum(jnp.where(information_ratios > flat_threshold, slopes**2 / information_ratios, 0))
        / 2
    )
    rounding = float(jnp.finfo(gain.dtype).eps) * n
    is_nonstationary = ~((gradient < 5e-3) & (gain < 0.01 + rounding)) | spectrum.leaving.any()
    counts = (
        jnp.sum(information_ratios < -flat_threshold),
        jnp.sum(jnp.abs(information_ratios) <= flat_threshold),
        jnp.sum(bounded),
    )
    code = jnp.select(
        [is_nonstationary, counts[0] > 0, counts[2] > 0, counts[1] > 0], [4, 3, 2, 1], 0
    )
    return Classification(code, gradient, information_ratios.min(), *counts)


def _escape(model: Model, params: PyTree, data: Data, prepared: Model, fixed: Fixed) -> PyTree:
    spectrum = Spectrum(prepared, params, data, fixed)
    local_coordinates, problem = spectrum.local_coordinates, spectrum.local_coordinates.problem
    direction = spectrum.directions[:, jnp.argmin(spectrum.information_ratios)] * jnp.sqrt(
        data.total_weight
    )
    step_lengths = jnp.asarray(
        np.r_[0, np.outer([1, -1], 0.5 ** np.arange(-1, 9)).ravel()], direction.dtype
    )
    objectives = jax.lax.map(
        lambda length: problem.objective(local_coordinates.params(length * direction)), step_lengths
    )
    best_index = jnp.nanargmax(objectives)
    new_params = restore_fixed(
        problem.model.geometry.to_external(
            local_coordinates.params(step_lengths[best_index] * direction)
        ),
        params,
        fixed,
    )
    has_improved = objectives[best_index] > objectives[0] + problem.compute_ulp_tolerance(
        objectives[0]
    )
    return select(has_improved, new_params, params)
