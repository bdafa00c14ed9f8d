"""The stationary distribution of the state, and whether there is one."""

import jax.numpy as jnp
from jax import Array, lax

from jaxem.models.state_space.params import Values
from jaxem.numerics import linalg
from jaxem.numerics.linalg import matmul

# The series below has 2³⁰ terms after this many doublings.
_DOUBLING_COUNT = 30


def compute_stationary_moments(values: Values) -> Values:
    """Return the mean and covariance of the state at inputs of zero; NaN if it is not stable.

    They are Σ Aʲ c and Σ Aʲ Q Aʲᵀ, whose number of terms doubles at each step.
    """
    a, covariance = values["transitions.matrix"], values["transitions.covariance"]
    if covariance.ndim < 2:
        covariance = jnp.diag(jnp.broadcast_to(covariance, len(a)))

    def double_terms(
        state: tuple[Array, Array, Array], _: None
    ) -> tuple[tuple[Array, Array, Array], None]:
        power, mean, covariance = state
        return (
            matmul(power, power),
            mean + matmul(power, mean),
            covariance + linalg.sandwich(power, covariance),
        ), None

    start = a, values.get("transitions.offset", jnp.zeros_like(a[0]))[:, None], covariance
    power, mean, covariance = lax.scan(double_terms, start, length=_DOUBLING_COUNT)[0]
    is_stable = jnp.abs(power).max() < 1e-6
    return {
        "initial.mean": mean[:, 0],
        "initial.covariance": jnp.where(is_stable, covariance, jnp.nan),
    }


def compute_log_spectral_radius(matrix: Array) -> Array:
    """Return ln ‖Aᵐ‖ / m for m = 2¹⁶, by squaring and normalising."""

    def square_matrix(power: Array, weight: Array) -> tuple[Array, Array]:
        norm = jnp.maximum(jnp.abs(power).max(), jnp.finfo(power.dtype).tiny)
        return matmul(power / norm, power / norm), weight * jnp.log(norm)

    return lax.scan(square_matrix, matrix, 0.5 ** jnp.arange(17, dtype=matrix.dtype))[1].sum()
