"""The bootstrap likelihood-ratio test (McLachlan 1987)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.boundary import public_call
from jaxem.core.calls import as_in_memory_data, check_key, check_values, validate_data
from jaxem.core.compilation import compiled
from jaxem.core.model import Model
from jaxem.data.arrays import check_count
from jaxem.data.container import Data
from jaxem.fitting.fit import fit
from jaxem.fitting.loop import get_batch_width
from jaxem.fitting.result import FitResult, is_valid_run
from jaxem.utils.control import batched_map, is_eager, is_traced
from jaxem.utils.struct import PyTree, Struct

# The maximum total of the integer weights, each of which is expanded into that many rows.
_MAX_ROW_COUNT = 10**7


class RatioTest(Struct):
    """Twice the log of the ratio of two models' likelihoods, and its distribution under the null.

    Attributes:
        statistic: The statistic of the observed data.
        replicates: The statistics of the data sets drawn from the fitted null model.
    """

    statistic: Array
    replicates: Array

    @property
    def p_value(self) -> Array:
        """The fraction of all statistics, `statistic` included, that are at least `statistic`."""
        smaller_count = jnp.sum(self.replicates < self.statistic[..., None], axis=-1)
        fraction = 1 - smaller_count / (self.replicates.shape[-1] + 1)
        return jnp.where(jnp.isnan(self.statistic), jnp.nan, fraction)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.statistic):
            return f"RatioTest(statistic={self.statistic}, ...)"
        summary = f"statistic {self.statistic:.3f}, p = {self.p_value:.3g}"
        return f"RatioTest: {summary} from {len(self.replicates)} samples"


@public_call
def likelihood_ratio_test(
    null: Model,
    alternative: Model,
    data: Any,
    key: Array,
    n_samples: int = 199,
    *,
    n_restarts: int = 8,
) -> RatioTest:
    """Test a model against a larger one, such as K components against K + 1.

    The data and each sample are fitted in the same way, which preserves the level of the test
    whether or not the restarts find the global maximum. If `alternative` has no valid fit, the
    statistic is 0.

    Args:
        null: The smaller model, which must support sampling.
        alternative: The larger model.
        data: The data. Weights must be counts of equal rows, and need an eager call.
        key: A PRNG key.
        n_samples: The number of data sets to draw. The minimum p-value is 1 / (1 + n_samples).
        n_restarts: The number of restarts of each fit.

    Returns:
        A `RatioTest` with the statistic, its replicates and the p-value.
    """
    check_key(key)
    n_samples = check_count(n_samples, "n_samples", minimum=1)
    n_restarts = check_count(n_restarts, "n_restarts", minimum=1)
    data = as_in_memory_data(data)
    data, alternative_data = (validate_data(model, data) for model in (null, alternative))
    if data.censoring is not None:
        raise ValueError("The test cannot tell when new values would be censored.")
    if is_eager(data) and float(data.total_weight) != float(alternative_data.total_weight):
        raise ValueError("The two models explain different steps, so they cannot be compared.")
    data, (fit_key, sample_key) = _expand_weights(data), jax.random.split(key)
    params = fit(null, data, key=fit_key, n_restarts=n_restarts).params
    if is_eager(data):
        check_values(alternative, data, fitted=True)
        alternative.check_data(data)
    keys = jax.random.split(sample_key, n_samples + 1)
    statistics = _compute_statistics(null, alternative, params, data, keys, n_restarts)
    if not is_traced(statistics) and np.isnan(float(statistics[0])):
        raise ValueError(
            "The null model has no valid fit to the data; use more restarts or a smaller one."
        )
    return RatioTest(statistics[0], statistics[1:])


def _expand_weights(data: Data) -> Data:
    """Return `data` with each row repeated by its weight, so that each copy gets its own draw."""
    if data.weights is None or (data.steps and not data.steps.weighted):
        return data
    counts = None if is_traced(data) or data.steps else np.asarray(data.weights)
    if counts is None or np.any(counts != np.round(counts)) or counts.sum() > _MAX_ROW_COUNT:
        raise ValueError(
            f"The test takes weights only as whole counts of rows, at most {_MAX_ROW_COUNT:,} in "
            "all, and in an eager call."
        )
    return data.replace_unchecked(weights=None).take(
        np.repeat(np.arange(data.n_rows), counts.astype(int))
    )


@compiled(static_argnums=5)
def _compute_statistics(
    null: Model, alternative: Model, params: PyTree, data: Data, keys: Array, n_restarts: int
) -> Array:
    """Return the statistic of `data`, then that of a simulated sample for each of `keys[1:]`."""

    def score_fit(result: FitResult) -> Array:
        score = result.log_likelihood - result.excess_log_likelihood
        return jnp.where(is_valid_run(result.status, result.flags), score, jnp.nan)

    def compute_statistic(element: tuple[Array, Array]) -> Array:
        is_observed, (sample_key, fit_key) = element[0], jax.random.split(element[1])
        simulated = null.simulate(params, sample_key, data)
        sample = jax.tree.map(
            lambda a, b: a if a is b else jnp.where(is_observed, a, b), data, simulated
        )
        null_score, alternative_score = (
            score_fit(
                fit(model, sample, key=fit_key, n_restarts=n_restarts, tol=1e-3, max_iter=300)
            )
            for model in (null, alternative)
        )
        # A sample on which the null model fails stays NaN, and so counts against rejecting it.
        return 2 * (jnp.fmax(alternative_score, null_score) - null_score)

    width = max(get_batch_width(data) // n_restarts, 1)
    return batched_map(compute_statistic, (np.arange(len(keys)) == 0, keys), width)
