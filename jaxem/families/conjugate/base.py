"""The protocol for a distribution q(θ) over a family's parameters, in the form of its prior."""

from abc import abstractmethod
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.geometry.base import Geometry
from jaxem.data.container import Data
from jaxem.families.base import Family, check_shape, check_type
from jaxem.numerics.special import log_ratio
from jaxem.utils.struct import PyTree


class Conjugate(Geometry):
    """The space of conjugate distributions q(θ) over the components' parameters.

    The fields of q are its centre (the family's parameters, of `centre_type`), followed by its
    pseudo-counts.

    Args:
        family: The family, with its prior.
    """

    params_type: ClassVar[Any]
    centre_type: ClassVar[Any]

    def __init__(self, family: Any) -> None:
        self.family = family

    @abstractmethod
    def plug_in(self, q: Any) -> tuple[PyTree, Array]:
        """Return θ̃ and c such that E_q[ln p(x|θ)] = ln p(x|θ̃) + c for each component.

        c has shape ``(K,)``, or ``(K, d)`` if a column's term is omitted where its value is
        missing.
        """

    @abstractmethod
    def update(self, q: Any, counts: Array, stats: Any) -> PyTree:
        """Return the optimal q, from the family's `counts` and `stats` at the θ̃ of `q`."""

    @abstractmethod
    def build_posterior(self, centre: Any, counts: Array) -> PyTree:
        """Return a q about `centre`, as if estimated from `counts` rows, shape ``(K,)``."""

    @abstractmethod
    def compute_kl(self, q: Any) -> Array:
        """Return KL(q ‖ prior), summed over the components."""

    @abstractmethod
    def predictive(self, q: Any) -> tuple[Family, PyTree]:
        """Return the family and parameters of the predictive distribution E_q[p(x|θ)]."""

    def split(self, q: Any) -> tuple[PyTree, list[Array]]:
        """Return the centre of `q` and the list of its pseudo-counts."""
        fields = [getattr(q, name) for name in q.__match_args__]
        centre_field_count = len(self.centre_type.__match_args__)
        return self.centre_type(*fields[:centre_field_count]), fields[centre_field_count:]

    def join(self, centre: PyTree, pseudo_counts: Any) -> PyTree:
        """Build q from `centre` and `pseudo_counts`; invert `split`."""
        return self.params_type(*jax.tree.leaves(centre), *pseudo_counts)

    def sizes(self, q: Any) -> list[Array]:
        """Return the pseudo-counts of `q` as free parameters that need only be positive."""
        return self.split(q)[1]

    def scale_pseudo_counts(self, q: Any, factors: list[Array]) -> list[Array]:
        """Return the pseudo-counts of `q` after its `sizes` are multiplied by `factors`."""
        return [size * factor for size, factor in zip(self.sizes(q), factors, strict=True)]

    def to_local_coordinates(self, origin: Any, q: Any) -> PyTree:
        """Return the coordinates of `q` about `origin`, with log ratios for the `sizes`."""
        centre = self.family.geometry.to_local_coordinates(self.split(origin)[0], self.split(q)[0])
        return self.join(centre, map(log_ratio, self.sizes(q), self.sizes(origin), strict=True))

    def from_local_coordinates(self, origin: Any, step: Any) -> PyTree:
        """Return the q with the local coordinates `step` about `origin`."""
        centre, logs = self.split(step)
        centre = self.family.geometry.from_local_coordinates(self.split(origin)[0], centre)
        return self.join(centre, self.scale_pseudo_counts(origin, [jnp.exp(log) for log in logs]))

    def to_internal(self, q: Any) -> PyTree:
        centre, pseudo_counts = self.split(q)
        return self.join(self.family.geometry.to_internal(centre), pseudo_counts)

    def to_external(self, q: Any) -> PyTree:
        centre, pseudo_counts = self.split(q)
        return self.join(self.family.geometry.to_external(centre), pseudo_counts)

    def check_shapes(self, q: Any, n_components: int, data: Data | None) -> None:
        """Raise unless the type and shapes of `q` match `n_components` and any `data`."""
        check_type(q, self.params_type)
        centre, pseudo_counts = self.split(q)
        self.family.check_shapes(centre, n_components, data)
        names = q.__match_args__[-len(pseudo_counts) :]
        for name, leaf in zip(names, pseudo_counts, strict=True):
            check_shape(name, leaf, self.count_shape(centre))

    @abstractmethod
    def count_shape(self, centre: Any) -> tuple[int, ...]:
        """Return the shape of each pseudo-count array of a q with this `centre`."""

    def find_violations(self, q: Any) -> dict[str, Array]:
        """Map the error message of each constraint on `q` to whether it is violated."""
        names, sizes = q.__match_args__, self.sizes(q)
        pairs = zip(names[-len(sizes) :], sizes, strict=True)
        violations = {
            f"{name} are too small for a proper q": jnp.any(size <= 0) for name, size in pairs
        }
        return self.family.geometry.find_violations(self.split(q)[0]) | violations
