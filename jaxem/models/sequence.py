"""The base class of models whose rows are the time steps of sequences."""

import numpy as np

from jaxem.core.model import Model, Traits
from jaxem.core.params import Fixed
from jaxem.data.arrays import check_count
from jaxem.data.container import Data, as_data
from jaxem.data.sequences import flatten


class SequenceModel(Model):
    """A model whose methods receive all sequences concatenated as rows, indexed by `data.steps`.

    Each row has the weight of its sequence, and padding has weight zero. A subclass that overrides
    `traits` must keep `takes_sequences` true.
    """

    @property
    def traits(self) -> Traits:
        return Traits(takes_sequences=True)

    def preprocess_data(self, data: Data) -> Data:
        return as_data(flatten(data))

    def get_min_search_rows(self, fixed: Fixed) -> int | None:
        return None


def as_sequence(conditioning_data: Data) -> Data:
    """Return the rows of `conditioning_data` as one sequence, unless it has a sequence index."""
    if conditioning_data.steps is not None:
        return conditioning_data
    return flatten(
        conditioning_data.replace_unchecked(
            lengths=np.array([check_count(conditioning_data.n_rows, "n", minimum=1)])
        )
    )


def with_unit_weights(data: Data) -> Data:
    """Return `data` with weight 1 on every step that is not padding."""
    if data.weights is None:
        return data
    return data.replace_unchecked(weights=(data.sequence_steps.position >= 0).astype(data.x.dtype))


def is_stationary(initial_distribution: str) -> bool:
    """Return whether `initial_distribution` is "stationary"; raise unless it is valid."""
    if initial_distribution not in (choices := ("free", "stationary")):
        raise ValueError(
            f"initial_distribution is {initial_distribution!r}; choose one of {choices}."
        )
    return initial_distribution == "stationary"
