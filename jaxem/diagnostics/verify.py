"""`verify`: numerical checks of the identities that a correct EM implementation satisfies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.core.boundary import public_call
from jaxem.core.calls import call_prepared
from jaxem.core.coordinates import LocalCoordinates
from jaxem.core.fixed import FixedNames
from jaxem.core.model import Model
from jaxem.core.params import Fixed, get_named_leaves
from jaxem.core.problem import Problem
from jaxem.core.protocols import Posterior, require_method
from jaxem.data.container import Data
from jaxem.data.schema import format_values
from jaxem.diagnostics.elbo import compute_penalized_q, decompose
from jaxem.utils.control import is_traced, stack_trees
from jaxem.utils.struct import PyTree, Struct

_MAX_KRYLOV_STEPS = 12

# For each check: its title, and what a failure means.
_CHECK_DESCRIPTIONS = {
    "q_gradient": ("Q-gradient", "the M-step does not maximise Q"),
    "fisher_identity": ("Fisher's identity", "the E-step's statistics are not the posterior's"),
    "decomposition": ("ln p = L + KL", "the E-step's likelihood, posterior or entropy is wrong"),
    "monotonicity": ("monotonicity", "an EM step lowers the objective"),
    "fixed_point": ("fixed point", "these parameters have not converged"),
}


class Report(Struct):
    """One residual for each check, independent of units and of sample size. Zero is exact.

    Attributes:
        q_gradient: The norm of ∇Q at the M-step's output.
        fisher_identity: The distance between ∇Q(θ|θ) and ∇ln p(x|θ).
        decomposition: The maximum of the residual of ln p = L + KL and of KL at the posterior.
            None for a model that has no posterior, entropy or KL.
        monotonicity: The decrease of the objective in one EM step.
        fixed_point: The length of one EM step.
        tolerances: The maximum residual with which each check passes, by name.
        non_finite: For each leaf of the coordinates, a mask of those that are not finite or, if all
            are, that have no finite derivative. Checks that need them do not pass.
    """

    q_gradient: Array
    fisher_identity: Array
    decomposition: Array | None
    monotonicity: Array
    fixed_point: Array
    tolerances: dict[str, Array]
    non_finite: dict[str, Array]

    @property
    def passed(self) -> dict[str, Array]:
        """The outcome of each check that was run."""
        names = [name for name in _CHECK_DESCRIPTIONS if getattr(self, name) is not None]
        return {name: getattr(self, name) <= self.tolerances[name] for name in names}

    @property
    def ok(self) -> Array:
        """Whether every check passed: the steps are correct and the parameters have converged."""
        return self.steps_ok & self.passed["fixed_point"]

    @property
    def steps_ok(self) -> Array:
        """Whether every check but `fixed_point` passed: the E-step and M-step are correct."""
        return jnp.stack([ok for name, ok in self.passed.items() if name != "fixed_point"]).all(0)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.q_gradient):
            return f"Report(ok={self.ok}, ...)"
        passed, non_finite = self.passed, self._list_non_finite()
        unchecked = [name for name in passed if non_finite and np.isnan(getattr(self, name))]
        has_failed = not all(ok or name in unchecked for name, ok in passed.items())
        lines = [f"verify: {'ok' if self.ok else 'FAILED' if has_failed else 'INCONCLUSIVE'}"]
        for name, (title, meaning) in _CHECK_DESCRIPTIONS.items():
            if name not in passed:
                lines.append(
                    f"  {title:<18} not run: needs posterior, expected_log_joint, entropy, kl"
                )
                continue
            if name in unchecked:
                lines.append(f"  {title:<18} not run: needs finite coordinates")
                continue
            residual_text = f"{getattr(self, name):8.1e}  (limit {self.tolerances[name]:.0e})"
            lines.append(
                f"  {title:<18} {residual_text}  {'ok' if passed[name] else f'FAILED: {meaning}'}"
            )
        if unchecked:
            lines.append(
                f"  The coordinates {format_values(non_finite)} are non-finite, or have a "
                "non-finite derivative, as on a boundary of the parameter space. Verify at an "
                "interior point, or give the model a geometry with bounds."
            )
        return "\n".join(lines)

    def _list_non_finite(self) -> list[str]:
        return [
            f"{name}{index.tolist() or ''}"
            for name, mask in self.non_finite.items()
            for index in np.argwhere(mask)
        ]


@public_call
def verify(model: Model, params: PyTree, data: Any, *, fixed: FixedNames = ()) -> Report:
    """Check, by autodiff, the model's E-step and M-step at `params`, and that `params` converged.

    Args:
        model: A model that defines free coordinates, and `q_function` or the methods from which
            `q_function` is built.
        params: The parameters at which to run the checks.
        data: The data.
        fixed: Names of the parameters to hold fixed.

    Returns:
        A `Report` with the residual and the tolerance of each check.
    """
    return call_prepared(_verify, model, params, data, fixed=fixed)


def _verify(model: Model, params: PyTree, data: Data, prepared: Model, fixed: Fixed) -> Report:
    problem = Problem(prepared, data, fixed)
    model, n = prepared, data.total_weight
    external_params, params = params, model.geometry.to_internal(params)
    reported_objective, _, new_params = problem.em_step(params)
    q = partial(compute_penalized_q, problem, params)
    old_coordinates = LocalCoordinates(problem, params)
    new_coordinates = LocalCoordinates(problem, new_params)

    # One vmapped VJP of the coordinate map serves both gradients, so that it compiles once.
    pull_back = jax.vjp(old_coordinates.params, old_coordinates.zero)[1]
    old_objective, objective_gradient = jax.value_and_grad(problem.objective)(params)
    (gradients,) = jax.vmap(pull_back)(stack_trees([objective_gradient, jax.grad(q)(params)]))
    new_objective = problem.objective(new_params)
    q_gradient, information = new_coordinates.curvature(q)
    boundary_gradient = (
        jnp.linalg.norm(
            jnp.where(new_coordinates.bounded, new_coordinates.project_gradient(q_gradient), 0)
        )
        / n
    )

    step = new_coordinates.coordinates(params)
    # The rounding of the user's parameters limits how exactly a fixed point can be stored.
    rounding_step = old_coordinates.coordinates(
        model.geometry.to_internal(jax.tree.map(_perturb_last_digits, external_params))
    )

    # Q is concave around its maximum, so its curvature there is a metric for gradients and steps.
    vectors = jnp.stack(
        [q_gradient, gradients[1] - gradients[0], gradients[0], step, rounding_step]
    )
    vectors = jnp.where((old_coordinates.bounded | new_coordinates.bounded)[None], 0, vectors)
    is_gradient = np.arange(len(vectors)) < 3
    lengths = lax.map(lambda pair: _compute_length(information, *pair), (vectors, is_gradient))
    m_step_error, fisher_error, slope, distance, resolution = lengths / jnp.sqrt(n)

    decomposition = None
    if model.defines(
        Posterior.posterior, Posterior.expected_log_joint, Posterior.entropy, Posterior.kl
    ):
        # Away from the posterior, KL is large enough for an error in KL to be detectable.
        perturbed_params = old_coordinates.params(
            0.3 * jnp.cos(jnp.arange(len(step), dtype=step.dtype))
        )
        residuals = lax.map(
            partial(
                _compute_decomposition_residuals,
                problem,
                params,
                reported_objective - model.log_prior(params),
            ),
            stack_trees([params, perturbed_params]),
        )
        decomposition = jnp.maximum(residuals[0].max(), residuals[1][0]) / n

    rounding = problem.compute_rounding_tolerance(old_objective) / n
    precision = jnp.asarray(1e-3 if data.x.dtype == np.float32 else 1e-7, data.x.dtype)
    integration_error = model.error(data) if model.figure == "estimate" else 0
    suspects = jnp.where(jnp.isfinite(step).all(), gradients.sum(axis=0) + q_gradient, step)
    # An M-step that returns NaN is wrong, wherever the parameters lie.
    suspects = jnp.where(jnp.isfinite(ravel_pytree(new_params)[0]).all(), suspects, 0)
    return Report(
        q_gradient=(m_step_error + boundary_gradient) / (1 + slope),
        fisher_identity=fisher_error / (1 + slope),
        decomposition=decomposition,
        monotonicity=jnp.maximum(old_objective - new_objective, 0) / n,
        fixed_point=jnp.where(
            jnp.any(new_coordinates.bounded & ~old_coordinates.bounded), jnp.inf, distance
        ),
        tolerances={
            "q_gradient": precision + jnp.nan_to_num(resolution),
            "fisher_identity": precision + integration_error,
            "decomposition": rounding,
            "monotonicity": rounding + jnp.nan_to_num(resolution) ** 2,
            "fixed_point": 10 * precision + integration_error + jnp.nan_to_num(resolution),
        },
        non_finite={
            name: ~jnp.isfinite(leaf)
            for name, leaf in get_named_leaves(old_coordinates.unravel(suspects)).items()
        },
    )


def _perturb_last_digits(leaf: Array) -> Array:
    pattern = np.cos(np.arange(leaf.size) ** 2.0).reshape(leaf.shape)
    return leaf + leaf * (2 * jnp.finfo(leaf.dtype).eps * pattern).astype(leaf.dtype)


def _compute_decomposition_residuals(
    problem: Problem, params: PyTree, reported_value: Array, q_params: PyTree
) -> tuple[Array, Array]:
    """Return the residual of ln p = L + KL at `params`, and the excess of KL over its minimum.

    q is the posterior at `q_params`, and `reported_value` is the E-step's log-likelihood.
    """
    model, data = problem.model, problem.data
    terms = decompose(
        model, params, data, require_method(model, Posterior.posterior)(q_params, data)
    )
    if model.marginal(params, data) is None:
        residual = jnp.abs(
            jnp.stack([reported_value, terms.log_likelihood]) - terms.elbo - terms.kl
        ).max()
        kl, excess = terms.kl, terms.kl
    else:  # The E-step reports L at the optimal q, and ln p may be intractable.
        residual, kl = jnp.nan_to_num(
            jnp.stack([terms.log_likelihood - terms.elbo - terms.kl, terms.kl])
        )
        excess = reported_value - terms.elbo
    # Scale by KL, since large terms that cancel leave a proportional rounding error.
    return jnp.abs(residual) / (1 + jnp.abs(kl) / data.total_weight), jnp.abs(excess)


def _compute_length(
    information: Callable[[Array], Array], vector: Array, is_gradient: Array
) -> Array:
    """Return √(vᵀ I⁻¹ v) if `is_gradient`, else √(vᵀ I v), where v is `vector`.

    Both norms are independent of the coordinates. One loop computes either, since the product
    `information` with I is slow to compile: vᵀ I v is the curvature in the first iteration of
    conjugate gradients. Each iteration adds a positive term, so stopping early, or where I is not
    positive, gives a lower bound that is zero only if v is zero.
    """
    scale = jnp.abs(vector).max()
    vector = vector / jnp.where(scale > 0, scale, 1)

    def step(state: Any) -> tuple[Array, Array, Array, Array, Array]:
        _, count, total, residual, direction = state
        product, squared_norm = information(direction), jnp.sum(residual**2)
        curvature = jnp.sum(direction * product)
        step_size = jnp.where(curvature == 0, 0, squared_norm / jnp.abs(curvature))
        total += jnp.where(is_gradient, step_size * squared_norm, jnp.abs(curvature))
        residual -= step_size * product
        new_squared_norm = jnp.sum(residual**2)
        is_active = is_gradient & (curvature > 0) & (new_squared_norm > 1e-6 * jnp.sum(vector**2))
        is_active &= count < min(len(vector), _MAX_KRYLOV_STEPS)
        return (
            is_active,
            count + 1,
            total,
            residual,
            residual + new_squared_norm / squared_norm * direction,
        )

    start = jnp.array(True), jnp.int32(1), jnp.zeros_like(scale), vector, vector
    return scale * jnp.sqrt(lax.while_loop(lambda state: state[0], step, start)[2])
