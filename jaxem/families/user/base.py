"""What the families that are built from a user's functions share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.captions import Captions
from jaxem.core.geometry.constraints import Constrained, validate_constraints
from jaxem.core.params import cast, describe_shapes
from jaxem.core.user_functions import bind_covariates, wrap_callable_fields
from jaxem.data.container import Data
from jaxem.families.base import Family
from jaxem.utils.static_leaves import freeze_static_leaves
from jaxem.utils.struct import PyTree


class UserFamily(Family):
    """A family whose functions each receive the parameters of one component."""

    if TYPE_CHECKING:

        @property
        def like(self) -> PyTree: ...
        @property
        def constraints(self) -> Any: ...
        @property
        def draw(self) -> Callable[..., Array] | None: ...
        @property
        def prior(self) -> Callable[..., Array] | None: ...

    def __post_init__(self) -> None:
        wrap_callable_fields(self, "draw", "prior")
        vars(self)["constraints"] = validate_constraints(self.constraints)
        vars(self)["like"] = freeze_static_leaves(self.like)
        self.geometry.get_leaf_constraints(self.like)

    @property
    def geometry(self) -> Constrained:
        return Constrained(self.constraints)

    def log_prior(self, params: PyTree) -> Array | float:
        return 0.0 if self.prior is None else jax.vmap(self.prior)(params).sum()

    def broadcast_like(self, component_count: int, dtype: Any) -> PyTree:
        """Return the parameters of `component_count` components that all equal `like`."""
        return jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (component_count, *leaf.shape)),
            cast(self.like, dtype),
        )

    def sample(self, params: PyTree, key: Array, labels: Array, conditioning_data: Data) -> Array:
        if (draw := self.draw) is None:
            raise ValueError(f"To sample from this {type(self).__name__}, give it `draw`.")
        rows = jax.vmap(lambda params, key, row: bind_covariates(draw, row)(params, key))(
            jax.tree.map(lambda leaf: leaf[labels], params),
            jax.random.split(key, len(labels)),
            conditioning_data,
        )
        return rows.reshape(len(labels), -1).astype(conditioning_data.x.dtype)

    def n_codes(self, n_columns: int) -> Sequence[int | None]:
        return [None] * n_columns

    def captions(self, params: PyTree, data: Data) -> Captions:
        return {}

    def check_shapes(self, params: PyTree, n_components: int, data: Data | None) -> None:
        expected = {name: (n_components, *s) for name, s in describe_shapes(self.like).items()}
        if (actual := describe_shapes(params)) != expected:
            raise ValueError(f"The components have shapes {actual}, but must have {expected}.")


def substitute_entries(chunk: Data, is_skipped: Array) -> Array:
    """Return `chunk.x` with a valid value of the same column wherever `is_skipped`.

    A skipped entry still needs a finite gradient, although its term is then discarded.
    """
    is_valid = (chunk.weights[:, None] != 0) & ~jnp.isnan(chunk.x)
    values = jnp.take_along_axis(chunk.x, jnp.argmax(is_valid, axis=0)[None], axis=0)
    return jnp.where(is_skipped, jnp.where(is_valid.any(axis=0)[None], values, 1), chunk.x)
