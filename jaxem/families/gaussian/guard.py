"""Selection of `FeatureKernel` (fast) or `CentredKernel`, by problem size and cancellation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.container import Data
from jaxem.data.subsamples import column_moments, subsample
from jaxem.families.base import EStepFunction, EStepOutput
from jaxem.families.covariance.base import Tied
from jaxem.families.covariance.matrices import Dense
from jaxem.families.gaussian.kernels import (
    GaussianParams,
    compute_cancellation,
)
from jaxem.families.gaussian.missing_kernels import build_feature_kernel
from jaxem.utils.control import batch_any, dispatch_kernels, sparse_jvp
from jaxem.utils.struct import PyTree
lazy from jaxem.families.gaussian.family import Gaussian

# The cancellation up to which the fast kernel keeps covariances within 1e-3 of the centred
# kernel's in float32, and 1e-9 in float64. Keys are the dtype's size in bytes. Measured errors
# reach 14 eps per unit of cancellation at d = 1 and 7 eps at d = 64, so the limit grows as d^0.2.
_MAX_CANCELLATION = {4: 500, 8: 1e5}

# Below this many rows × components × columns, the fast kernel saves less time than it takes to
# compile.
_MIN_FEATURE_KERNEL_WORK = 20_000


def has_few_wide_components(k: int, d: int) -> bool:
    """Return whether `k` full covariances are too few to amortise the products of `d` columns."""
    return d > 8 * k


def should_use_feature_kernel(family: Gaussian, params: GaussianParams, data: Data) -> bool:
    """Return whether `FeatureKernel` supports `data` and is the faster kernel at these sizes."""
    (k, d), missing_spec = params.means.shape, data.missingness
    is_exact = data.censoring is None and data.error_variances is None
    if data.n_rows * k * d < _MIN_FEATURE_KERNEL_WORK or not is_exact:
        return False
    if missing_spec is None and k > 1 and isinstance(family.structure, Tied):
        return True
    lacks_pattern_blocks = (
        missing_spec is not None and missing_spec.is_static and (missing_spec.run == 1 or d == 1)
    )
    return family.structure.algebra is not Dense or not (
        lacks_pattern_blocks or has_few_wide_components(k, d)
    )


def run_centred_e_step(
    e_step_fn: EStepFunction, family: Gaussian, params: GaussianParams, data: Data, latent: PyTree
) -> EStepOutput:
    """Run `e_step_fn` with `CentredKernel`."""
    return e_step_fn(family.kernel(params, data), data, latent)


def run_guarded_e_step(
    e_step_fn: EStepFunction, family: Gaussian, params: GaussianParams, data: Data, latent: PyTree
) -> EStepOutput:
    """Run `e_step_fn` with `FeatureKernel`, or `CentredKernel` if that is inaccurate."""
    if family.preconditioner is None:
        sample = subsample(data, 512)
        centre = lax.stop_gradient(column_moments(sample.x, sample.weights)[0])
    else:
        centre = family.preconditioner.centre
    return _dispatch_e_step(e_step_fn, centre, family, params, data, latent)[0]


def _run_expanded_e_step(
    e_step_fn: EStepFunction,
    centre: Array,
    family: Gaussian,
    params: GaussianParams,
    data: Data,
    latent: PyTree,
) -> EStepOutput:
    """Run `e_step_fn` with a `FeatureKernel` about `centre`, with no accuracy check."""
    kernel = build_feature_kernel(
        params.means, family.factor(params), family.preconditioner, centre, data
    )
    return e_step_fn(kernel, data, latent)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _dispatch_e_step(
    e_step_fn: EStepFunction,
    centre: Array,
    family: Gaussian,
    params: GaussianParams,
    data: Data,
    latent: PyTree,
) -> tuple[EStepOutput, Array]:
    """Return the output of `e_step_fn`, and whether it fell back to `CentredKernel`."""
    limit = _MAX_CANCELLATION[centre.dtype.itemsize] * len(centre) ** 0.2
    factor = family.factor(params)
    old_cancellation = compute_cancellation(
        params.means - centre[None], family.matrices(params), factor
    )
    precheck_ok = jnp.all(old_cancellation < limit)

    def run_fast_kernel(
        family: Gaussian, params: GaussianParams, data: Data, latent: PyTree
    ) -> tuple[EStepOutput, Array]:
        kernel = build_feature_kernel(params.means, factor, family.preconditioner, centre, data)
        counts, stats, model_stats = e_step_fn(kernel, data, latent)
        # The densities were accurate, but the moments may describe a component of far smaller
        # variance. A component that shrinks fast also has many rows of small responsibility, whose
        # rounding errors do not average out.
        means, matrices, noise = family.estimate(params, counts, stats, False)
        matrices += factor.from_diagonal(noise)
        new_cancellation = jnp.where(
            counts == 0,
            0,
            compute_cancellation(means - centre[None], matrices, factor.of(matrices)),
        )
        return (counts, stats, model_stats), jnp.all(
            new_cancellation * jnp.clip(new_cancellation / old_cancellation / 4, 1, 32) < limit
        )

    run_exact_kernel = partial(run_centred_e_step, e_step_fn)
    operands = family, params, data, latent
    return dispatch_kernels(run_fast_kernel, run_exact_kernel, precheck_ok, *operands)


@partial(_dispatch_e_step.defjvp, symbolic_zeros=True)
def _dispatch_e_step_jvp(
    e_step_fn: EStepFunction, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> Any:
    """Differentiate the kernel that computed the result, so that derivatives are fast too."""
    result, needs_fallback = _dispatch_e_step(e_step_fn, *primals)

    def bind_jvp(run_e_step: Callable[..., EStepOutput]) -> Callable[[], EStepOutput]:
        return lambda: sparse_jvp(run_e_step, primals[1:], tangents[1:])[1]

    centred_e_step = partial(run_centred_e_step, e_step_fn)
    expanded_e_step = partial(_run_expanded_e_step, e_step_fn, primals[0])
    tangent = lax.cond(
        batch_any(needs_fallback), bind_jvp(centred_e_step), bind_jvp(expanded_e_step)
    )
    return (result, needs_fallback), (tangent, np.zeros((), jax.dtypes.float0))
