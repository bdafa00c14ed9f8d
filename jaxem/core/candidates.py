"""One model with several candidate models as special cases, so that they share a compilation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from jax import Array

from jaxem.data.container import Data
from jaxem.utils.struct import PyTree, Struct
lazy from jaxem.core.model import Model


class CandidateBatch(Struct, ABC):
    """Candidate models that are special cases of `model`, each identified by a traced `code`.

    EM under `model` keeps the parameters within the candidate in which they started.
    """

    model: Model

    @abstractmethod
    def code(self, candidate: Model) -> tuple[int, ...]:
        """Return the code of `candidate`: its component count, then other settings."""

    @abstractmethod
    def seed(self, code: Array, data: Data, key: Array) -> PyTree:
        """Return random initial parameters within the candidate that `code` identifies."""

    @abstractmethod
    def build_warm_start(
        self, code: Array, data: Data, key: Array, parent: PyTree, move: Array
    ) -> PyTree:
        """Return initial parameters for the candidate `code` from `parent`, another fit.

        They have the partition of `parent` or, if `move`, a perturbation of that partition. If
        `move`, `parent` may have one component fewer.
        """

    @abstractmethod
    def n_parameters(self, candidate: Model, data: Data) -> int:
        """Return the number of free parameters of `candidate`."""

    @abstractmethod
    def extract_candidate_params(self, params: PyTree, candidate: Model) -> PyTree:
        """Convert `params` of `model` to the parameters of `candidate`."""


@runtime_checkable
class SupportsBatching(Protocol):
    """A model class whose instances `select` can fit in shared programs."""

    def batch_candidates(
        self, models: Sequence[Any], data: Data
    ) -> list[tuple[CandidateBatch, list[int]]]:
        """Return each `CandidateBatch` among `models`, with the indices of its candidates."""
