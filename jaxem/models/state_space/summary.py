"""Many short sequences, replaced by a few that have the same mean and covariance.

For complete sequences of one length, the smoothed states are affine in a sequence's values and
covariates. The statistics and the log-likelihood are thus quadratic in them, and depend only on
their first two moments over the sequences. For p values in each, p + 1 sequences reproduce those.
"""

from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray
lazy from scipy import fft

from jaxem.core.model import Model
from jaxem.core.stats import Summary
from jaxem.data.container import Data
from jaxem.models.state_space.system import can_share_covariances
from jaxem.utils.struct import PyTree, static

# With more values in a sequence, their covariance costs as much as several E-steps.
_MAX_VALUE_COUNT = 1024

# The minimum factor by which a summary must reduce the number of sequences.
_MIN_REDUCTION = 3

# The largest shift in the estimates, in standard errors, that rounding the summary may cause.
_MAX_ROUNDING_ERROR = 0.02

_SEQUENCES_PER_CHUNK = 2048


class EquivalentSequences(Summary):
    """The sequences `data`, each of which stands for `weight` of the original ones."""

    model: Model
    data: Data
    weight: float = static()

    @property
    def n_rows(self) -> int:
        return self.data.n_rows

    def e_step(self, params: PyTree) -> tuple[PyTree, Array]:
        return jax.tree.map(lambda total: self.weight * total, self.model.e_step(params, self.data))


def can_summarize(data: Data) -> bool:
    """Return whether `data` have the shape that `summarize_sequences` needs."""
    if not can_share_covariances(data):
        return False
    count = data.sequence_steps.count
    value_count = sum(a.size for a in (data.x, data.covariates) if a is not None) // count
    return value_count <= _MAX_VALUE_COUNT and count >= _MIN_REDUCTION * (value_count + 1)


def summarize_sequences(model: Model, data: Data) -> EquivalentSequences | None:
    """Return a summary of concrete `data`, or None if their dtype cannot hold it accurately."""
    steps, host = data.sequence_steps, jax.device_get(data)
    columns = np.hstack(host.list_numeric_columns())
    if (sequences := _match_moments(columns.reshape(steps.count, -1))) is None:
        return None
    rows, column_count = sequences.reshape(-1, columns.shape[1]), data.x.shape[1]
    head = host.take(np.s_[: len(rows)])
    head = head.replace_unchecked(
        x=rows[:, :column_count],
        covariates=None if data.covariates is None else rows[:, column_count:],
        steps=head.sequence_steps.replace(count=len(sequences)),
    )
    return EquivalentSequences(model, jax.device_put(head), steps.count / len(sequences))


def _match_moments(vectors: NDArray[Any]) -> NDArray[Any] | None:
    """Return p + 1 vectors with the mean and covariance of the rows of `vectors`, shape (n, p)."""
    count, size = vectors.shape
    mean, covariance = vectors.mean(axis=0, dtype=float), np.zeros((size, size))
    for start in range(0, count, _SEQUENCES_PER_CHUNK):
        centred = vectors[start : start + _SEQUENCES_PER_CHUNK] - mean
        covariance += centred.T @ centred / count
    # A covariate such as the time is the same in every sequence.
    varies = (vectors != vectors[0]).any(axis=0)
    try:
        root = np.linalg.cholesky(covariance[np.ix_(varies, varies)])
    except np.linalg.LinAlgError:
        return None
    variances, residual_deviations = np.diag(covariance)[varies], np.diag(root)
    rounding = np.finfo(vectors.dtype).eps * np.sqrt(mean[varies] ** 2 + variances)
    rounding += np.finfo(float).eps * variances / residual_deviations
    if np.any(rounding * (count / (size + 1)) ** 0.5 > _MAX_ROUNDING_ERROR * residual_deviations):
        return None
    # These columns have mean 0 and variance 1, and are uncorrelated.
    scores = fft.dct(np.eye(size + 1), norm="ortho")[:, 1 : len(root) + 1] * (size + 1) ** 0.5
    matched = np.tile(vectors[0], (size + 1, 1))
    matched[:, varies] = mean[varies] + scores @ root.T
    return matched
