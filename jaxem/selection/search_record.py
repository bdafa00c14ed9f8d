"""What the search of `select` did for one candidate, to be reported with its final fit."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from numpy.typing import NDArray

from jaxem.fitting.result import FitResult


@dataclass(frozen=True)
class RunTrace:
    """The objective and the cumulative E-step count at the start of a run and after each step."""

    objectives: NDArray[np.floating]
    passes: NDArray[np.integer]

    def extend(self, later: RunTrace) -> RunTrace:
        """Return this trace followed by `later`, which starts where this one ends."""
        # The two may differ by a constant, the log-determinant of a preconditioner.
        earlier = self.objectives[:-1] - self.objectives[-1] + later.objectives[0]
        return RunTrace(
            np.concatenate([earlier, later.objectives]),
            np.concatenate([self.passes[:-1], self.passes[-1] + later.passes]),
        )


def attach_search_record(
    result: FitResult, trace: RunTrace, other_optima: Sequence[float], margin: float
) -> FitResult:
    """Return the final fit `result`, with the earlier steps of its run and the other runs' optima.

    Args:
        result: The fit that finished the candidate's best run.
        trace: That run in the search.
        other_optima: The scores of the candidate's other converged, valid runs.
        margin: The difference in nats below which two of those count as one optimum.
    """
    history, passes = np.array(result.history), np.array(result.passes)
    end = int(result.n_iter) + 1
    joined = trace.extend(RunTrace(history[:end], passes[:end]))
    length = min(len(joined.objectives), len(history))
    history[:length], passes[:length] = joined.objectives[-length:], joined.passes[-length:]
    assert result.optima is not None
    ends = np.append(result.optima.ends, other_optima).astype(history.dtype)
    fields = {
        "history": history,
        "passes": passes,
        "n_iter": np.int32(length - 1),
        "n_evaluations": np.int32(int(result.n_evaluations) + trace.passes[-1]),
        "optima": result.optima.replace(
            ends=ends, starts=np.ones(len(ends), np.int32), margin=history.dtype.type(margin)
        ),
    }
    is_on_device = isinstance(result.history, jax.Array)
    result = copy.copy(result)  # Unlike `replace`, this keeps the reports outside the pytree.
    vars(result).update(jax.device_put(fields) if is_on_device else fields)
    return result
