"""Models that are a mixture of one component, with simpler parameters."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.captions import Captions, label_columns
from jaxem.core.geometry.base import Geometry
from jaxem.core.geometry.composite import CompositeGeometry
from jaxem.core.identification import Unidentified
from jaxem.core.params import Fixed, get_named_leaves
from jaxem.data.container import Data
from jaxem.data.patterns import compress_patterns
from jaxem.models.mixture.base import MixtureBase
from jaxem.utils.struct import PyTree


class SingleComponent(MixtureBase):
    """A mixture of one component, whose parameters have no weights and no component axis.

    The fields of `params_type`, the first of which is `mean`, correspond in order to those of
    `component_type`, the class of the family's parameters. A subclass builds its `family` from its
    own fields, which include `prior` and `preconditioner`.
    """

    params_type: ClassVar[Any]
    component_type: ClassVar[Any]

    def __post_init__(self) -> None:
        self.family  # noqa: B018  Building the family validates the fields.

    @property
    def n_labels(self) -> int:
        return 1

    @property
    def geometry(self) -> Geometry:
        return _SingleGeometry(self)

    @property
    def _component_names(self) -> dict[str, str]:
        """The family's name for each field of the parameters."""
        names = self.params_type.__match_args__, self.component_type.__match_args__
        return dict(zip(*names, strict=True))

    def get_weights(self, params: PyTree) -> Array:
        return jnp.ones(1, params.mean.dtype)

    def get_components(self, params: PyTree) -> PyTree:
        return self.component_type(*(jnp.asarray(leaf)[None] for leaf in jax.tree.leaves(params)))

    def with_components(self, params: PyTree, components: PyTree) -> PyTree:
        return self.params_type(*(leaf[0] for leaf in jax.tree.leaves(components)))

    def get_component_fixed(self, fixed: Fixed) -> Fixed:
        return tuple(self._component_names[name] for name in fixed)

    def with_family(self, family: Any) -> Self:
        return self.replace(prior=family.prior, preconditioner=family.preconditioner)

    def _check_shapes(
        self, params: PyTree, data: Data | None, shapes: Callable[[int], Any]
    ) -> None:
        """Raise unless the leaves of `params` have the shapes `shapes(d)` for d columns."""
        if not isinstance(params, expected_type := self.params_type):
            raise TypeError(
                f"The parameters must be {expected_type.__name__}, not {type(params).__name__}."
            )
        leaves = get_named_leaves(params)
        actual = tuple(map(jnp.shape, leaves.values()))
        d = jnp.size(params.mean) if data is None else data.x.shape[1]
        if actual != shapes(d):
            names = " and ".join(", ".join(leaves).rsplit(", ", 1))
            raise ValueError(f"{names} have shapes {actual}; {d} columns need {shapes(d)}.")

    def _compress_patterns(self, data: Data) -> tuple[Data, ...] | None:
        """Implement `reduce` for a Gaussian by compressing each missingness pattern to a few rows.

        Do not use this for data far from zero, where rounding the compressed rows loses accuracy.
        """
        is_exact = data.censoring is None and data.error_variances is None
        if data.missingness is None or not is_exact or data.n_rows < 1000:
            return super().reduce(data)
        data = compress_patterns(data)
        return super().reduce(data) or (data,)

    def condition(self, params: PyTree, row: Data, kept: tuple[int, ...]) -> tuple[Self, PyTree]:
        family, components = self.family.condition(self.get_components(params), row, kept)
        return self.with_family(family), self.with_components(params, components)

    def captions(self, params: PyTree, data: Data) -> Captions:
        return label_columns(params, data.names(), axis=0)

    def _compute_proportions(self, params: PyTree, data: Data, fixed: Fixed) -> Array:
        return self.get_weights(params)

    def _compute_marginals(self, params: PyTree, data: Data) -> None:
        return None

    def _adopt_reports(self, reports: list[Unidentified]) -> list[Unidentified]:
        names = {family_name: name for name, family_name in self._component_names.items()}
        return [report.rename(names.__getitem__).drop_component_axis() for report in reports]


class _SingleGeometry(CompositeGeometry):
    """The family's space, without its component axis."""

    def __init__(self, model: SingleComponent) -> None:
        super().__init__([model.family.geometry])
        self.model = model

    def split(self, tree: PyTree) -> list[PyTree]:
        return [self.model.get_components(tree)]

    def join(self, template: PyTree, subtrees: Sequence[PyTree]) -> PyTree:
        return self.model.with_components(template, *subtrees)

    def find_unused(self, step: PyTree) -> PyTree:
        return Geometry.find_unused(self, step)  # `split` would make JAX arrays.

    def split_fixed(self, fixed: Fixed) -> list[Fixed]:
        return [self.model.get_component_fixed(fixed)]
