"""The known Gaussian measurement errors in `Data.error_variances`."""

import jax.numpy as jnp
from jax import Array

from jaxem.data.container import Data
from jaxem.numerics import linalg
from jaxem.numerics.special import draw_normal


def get_observed_errors(data: Data) -> Array:
    """Return `data.error_variances` with zeros for the missing values."""
    is_observed = ~jnp.isnan(data.x)
    if data.error_variances.ndim == 3:
        is_observed = is_observed[:, :, None] & is_observed[:, None]
    return jnp.where(is_observed, data.error_variances, 0)


def _get_diagonals(errors: Array) -> Array:
    return errors if errors.ndim == 2 else linalg.diagonal(errors)


def has_exact_values(data: Data) -> Array:
    """Return whether an observed value of `data` has an error variance of zero."""
    return data.reduce_any((_get_diagonals(data.error_variances) == 0) & ~jnp.isnan(data.x)).any()


def _factorize_errors(errors: Array) -> Array:
    """Return Cholesky factors of covariances that may be singular; NaN if one is indefinite."""
    variances = linalg.diagonal(errors)
    jitter = 1e-5 * variances + jnp.finfo(errors).tiny ** 0.5
    return linalg.cholesky(errors + linalg.from_diagonal(jitter))[0]


def draw_errors(key: Array, data: Data) -> Array:
    """Return random measurement errors for the observed values, shaped like `data.x`."""
    errors, noise = get_observed_errors(data), draw_normal(key, data.x.shape, data.x.dtype)
    if errors.ndim == 2:
        return jnp.sqrt(errors) * noise
    return linalg.matmul(_factorize_errors(errors), noise[:, :, None])[:, :, 0]


def find_error_violations(data: Data) -> dict[str, Array]:
    """Return, by error message, whether `data.error_variances` violate each constraint."""
    if data.error_variances is None:
        return {}
    if data.censoring is not None:
        raise ValueError("The data have censoring and error_variances, which cannot be combined.")
    errors = get_observed_errors(data)
    variances = _get_diagonals(errors)
    message = "error_variances must be finite and not negative in column {column}"
    violations = {message: data.reduce_any(~(variances >= 0) | jnp.isinf(variances))}
    if errors.ndim == 3:
        scales = jnp.sqrt(variances[:, :, None] * variances[:, None])
        is_valid = (jnp.abs(errors - errors.mT) <= 1e-4 * scales) & jnp.isfinite(
            _factorize_errors(errors)
        )
        message = "each matrix in error_variances must be symmetric and positive semidefinite"
        violations[message] = data.reduce_any(~is_valid.all(axis=(1, 2)))
    return violations
