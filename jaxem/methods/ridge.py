"""A stricter float32 stopping rule for models whose likelihood has flat ridges.

Where a noise variance of a model with continuous latent variables tends to zero, the rate of EM
tends to 1, and faster directions hide that rate. With g nats left to gain over n rows, a step there
has a squared length of about 2 g² / n, which bounds g without knowing the rate.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.model import Model
from jaxem.core.problem import Problem

# With the default float32 `tol` of 1e-4, the bound is then 0.001 nats. The margin is wide because
# a ridge can steepen again.
_TOLERANCE_PER_NAT = 1 / 10

# The squared step for each row that float32 rounding causes in a well-conditioned fit.
_ROUNDING_PER_ROW = 1e-10


def has_ridges(problem: Problem) -> bool:
    """Return whether the fit is in float32 and its model can have ridges that the rule bounds."""
    model = problem.model
    is_float32 = problem.data.x.dtype == np.float32
    # An accelerated M-step, such as that of factor analysis, reaches a zero variance quickly.
    is_slow = model.traits.has_real_latents and not model.defines(Model.leap)
    return is_float32 and is_slow and model.defines(Model.scaled_step)


def bound_ridge_gain(problem: Problem, squared_step: Array) -> Array:
    """Return a bound on the gain along a ridge for `squared_step`, scaled as `tol`; 0 if none."""
    if not has_ridges(problem):
        return jnp.zeros_like(squared_step)
    total_weight = problem.data.total_weight
    gain = jnp.sqrt(total_weight * squared_step / 2)
    return jnp.where(squared_step > _ROUNDING_PER_ROW * total_weight, _TOLERANCE_PER_NAT * gain, 0)
