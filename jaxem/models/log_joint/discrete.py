"""Any model with a discrete latent variable for each row, from its joint density alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify

from jaxem.algorithms.softmax import expectation, normalize
from jaxem.core.model import Traits
from jaxem.data.arrays import check_count
from jaxem.data.chunks import get_chunk_size, sum_over_rows
from jaxem.data.container import Data
from jaxem.models.labels import LabelModel, apply_known_labels
from jaxem.models.log_joint.base import JointModel, replace_unused_rows
from jaxem.utils.control import batch_any
from jaxem.utils.row_map import map_rows_last
from jaxem.utils.struct import PyTree, internal, static


class DiscreteLatent(LabelModel, JointModel):
    """A model with an exact E-step by enumeration, and a numerical M-step that never lowers Q.

    Wrap a function in `jax.tree_util.Partial` to make its bound arguments leaves of the model,
    which can then be varied without recompilation, and differentiated.

    Args:
        log_joint: ``log_joint(params, x_row, z)`` is ln p(x_row, z) for a row of shape ``(d,)``
            and a traced integer z. The parameters may be any pytree. If it has an argument
            ``covariates``, it receives the row's covariates.
        n_states: The number of values of z, which ranges from 0 to ``n_states - 1``.
        constraints: A mapping from the dotted name of each constrained leaf to ``"positive"``,
            ``"probability"``, ``"simplex"`` (on the last axis) or ``"covariance"`` (on the last
            two). If the parameters are one array, pass the constraint itself.
        start: ``start(data, key)`` draws initial parameters; required to fit from a PRNG key.
        prior: ``prior(params)`` is ln p(θ), for MAP-EM.
    """

    log_joint: Callable[..., Array]
    n_states: int = static()
    constraints: Any = static(default=())
    start: Callable[..., PyTree] | None = None
    prior: Callable[..., Array] | None = None
    log_latent: Callable[..., Array] | None = internal()

    @classmethod
    def from_conditional(
        cls,
        log_conditional: Callable[..., Array],
        log_latent: Callable[..., Array],
        n_states: int,
        constraints: Any = (),
        *args: Any,
        **options: Any,
    ) -> Self:
        """Return a model in which the rows of each of `Data.groups` share one z.

        Without groups, each row has its own. A row whose values are all missing is skipped.

        Args:
            log_conditional: ``log_conditional(params, x_row, z)`` is ln p(x_row | z). If it has an
                argument ``covariates``, it receives the row's covariates.
            log_latent: ``log_latent(params, z)`` is ln p(z), which counts once for each group. It
                may likewise take ``covariates``, which must be equal within a group.
            n_states: As for the constructor.
            constraints: As for the constructor.
            *args: Further arguments of the constructor.
            **options: Further arguments of the constructor, such as `start`.
        """
        return cls(log_conditional, n_states, constraints, *args, **options)._with_log_latent(
            log_latent
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["n_states"] = check_count(self.n_states, "n_states", minimum=1)

    @property
    def n_labels(self) -> int:
        return self.n_states

    def _log_joint(self, params: PyTree, data: Data) -> tuple[Callable[[Data], Array], int]:
        def log_joint(chunk: Data) -> Array:
            # A row of weight 0 may lie outside the support and still make the gradients NaN.
            used, states = chunk.weights != 0, jnp.arange(self.n_states)

            @partial(jax.vmap, in_axes=(None, 0))
            def tabulate(chunk: Data, z: Array) -> Array:
                return map_rows_last(lambda row: self._evaluate_log_joint(params, row, z), chunk)

            def find_finite_entries() -> Array:
                return jnp.isfinite(jax.lax.stop_gradient(tabulate(chunk, states))).all(axis=0)

            usable = used | jax.lax.cond(batch_any(~used), find_finite_entries, lambda: used)
            return tabulate(
                replace_unused_rows(chunk, usable, chunk.take(jnp.argmax(used))), states
            )

        parameter_count = sum(leaf.size for leaf in jax.tree.leaves(params))
        return log_joint, get_chunk_size(self.n_states + parameter_count)

    def compute_expected_terms(self, params: PyTree, chunk: Data, q: Array) -> Array:
        log_joint = self._log_joint(params, chunk)[0](chunk)
        q = jnp.where(chunk.weights[None] == 0, 0, q.T)
        return jnp.sum(q * jnp.where(q == 0, 0, log_joint), axis=0)

    def compute_score(self, params: PyTree, data: Data) -> tuple[PyTree, Array]:
        if data.is_grouped:
            return jax.value_and_grad(self.log_likelihood)(params, data)[::-1]

        def term(chunk: Data) -> tuple[PyTree, Array]:
            log_joint, pull_back = jax.vjp(lambda p: self._log_joint(p, data)[0](chunk), params)
            posterior, log_density = normalize(apply_known_labels(log_joint, chunk), chunk.weights)
            return pull_back(posterior)[0], expectation(chunk.weights, log_density)

        return sum_over_rows(term, data, self._log_joint(params, data)[1])

    @property
    def traits(self) -> Traits:
        return Traits(data_fields=super().traits.data_fields | {"labels"})

    def check_start(self, params: PyTree, data: Data) -> None:
        row = jax.device_get(data).take(np.argmax(np.asarray(data.row_weights) > 0))
        if not np.isnan(row.x).any() and _find_index_error(self, params, row).get():
            raise ValueError(
                f"log_joint indexes past the end of an array at z = {self.n_states - 1}, which JAX "
                "would let pass; check n_states against the shapes of the parameters."
            )


@jax.jit
def _find_index_error(model: DiscreteLatent, params: PyTree, row: Data) -> Any:
    checked = checkify.checkify(model._evaluate_log_joint, errors=checkify.index_checks)
    return checked(params, row, jnp.asarray(model.n_states - 1))[0]
