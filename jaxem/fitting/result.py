"""What `fit` returns."""

import enum
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxem.core.captions import Captions, format_array, tabulate
from jaxem.core.flags import Flags
from jaxem.core.params import get_named_leaves
from jaxem.data.schema import format_values
from jaxem.utils.control import is_traced
from jaxem.utils.static_leaves import freeze_static_leaves
from jaxem.utils.struct import PyTree, Struct, static


class Status(enum.IntEnum):
    """The termination status of a run. A run that fails keeps its last valid parameters."""

    CONVERGED = 0
    """The estimated remaining gain is below `tol`, or the dtype can resolve no further step."""
    MAX_ITER = 1
    """The run was still improving after `max_iter` steps, or stalled on a ridge in float32."""
    COLLAPSED = 2
    """A component shrank onto rows that are neither a point mass nor isolated outliers."""
    FELL = 3
    """The objective decreased by more than rounding error, which exact EM cannot do."""
    NON_FINITE = 4
    """The objective or a parameter became NaN or infinite."""
    INVALID = 5
    """Under a trace, the start or the data violate a constraint, or float32 cannot resolve them."""
    INACCURATE = 6
    """The run converged, but the error of its numerical integrals is too large to trust it."""


class FitWarning(UserWarning):
    """An eager fit ended without a converged, valid result."""


def is_valid_run(status: Any, flags: Flags) -> Array:
    """Return whether runs may be chosen: they have not failed, and have no spurious component."""
    valid = status <= Status.MAX_ITER.value
    return valid if flags.spurious is None else valid & ~flags.spurious.any(axis=-1)


class Optima(Struct):
    """The distinct optima that converged, valid runs reached. Read `table` outside a trace.

    Attributes:
        ends: Each run's final objective less its excess log-likelihood, or NaN if the run is not
            converged and valid.
        starts: The number of starts that each run represents.
        margin: The difference in objective below which two optima count as one.
    """

    ends: Array
    starts: Array
    margin: Array

    @property
    def table(self) -> list[tuple[float, int]]:
        """The objective of each optimum and how many starts reached it, best first."""
        objectives, table = np.asarray(self.ends), list[tuple[float, int]]()
        for index in np.argsort(-objectives)[: np.isfinite(objectives).sum()]:
            objective, start_count = float(objectives[index]), int(np.asarray(self.starts)[index])
            if table and table[-1][0] - objective <= float(self.margin):
                table[-1] = table[-1][0], table[-1][1] + start_count
            else:
                table.append((objective, start_count))
        return table


class FitResult(Struct):
    """The outcome of a fit; a pytree.

    Attributes:
        params: The fitted parameters, in the data's units.
        log_likelihood: ln p(x|θ) at `params`, in nats, or a bound or an estimate; see `figure`.
        objective: The log-likelihood plus the log prior.
        history: The objective at the start and after each step, then NaN; ``max_iter + 1`` long.
        passes: The cumulative passes over the data at each entry of `history`, then zeros.
        n_iter: The number of steps that led to `params`.
        n_evaluations: The number of E-steps, including rejected trials and line searches.
        status: A `Status` code.
        flags: Diagnostic flags of the components and the data.
        optima: The distinct optima among all the runs.
        restarts: With `n_restarts`, every run, as a `FitResult` with a leading axis. Above 10,000
            steps, its `history` and `passes` may be shorter than ``max_iter + 1``.
        figure: Whether `log_likelihood` and `objective` hold the ``"likelihood"``, a lower
            ``"bound"`` on it, or a Monte Carlo ``"estimate"``.
        records: With `record`, its values at each entry of `history`, along a leading axis.
    """

    params: PyTree
    log_likelihood: Array
    objective: Array
    history: Array
    passes: Array
    n_iter: Array
    n_evaluations: Array
    status: Array
    flags: Flags
    optima: Optima | None = None
    restarts: FitResult | None = None
    figure: str = static(default="likelihood")
    records: PyTree = None

    @property
    def converged(self) -> Array:
        """Whether `status` is `Status.CONVERGED`."""
        return self.status == Status.CONVERGED.value

    @property
    def excess_log_likelihood(self) -> Array | float:
        """The log-likelihood that components gain from variances below the data's resolution.

        The value is in nats. It is not a pytree leaf, so read it before the result passes through a
        JAX transformation.
        """
        return vars(self).get("_excess_log_likelihood", 0.0)

    @property
    def unidentified(self) -> list[str]:
        """The entries of `params` that the data of an eager fit do not identify."""
        return vars(self).get("_unidentified", [])

    def flagged(self, name: str) -> list[Any]:
        """Return the indices of the components or columns for which the flag `name` is set.

        Columns of a data frame are returned by name.
        """
        flag, labels = getattr(self.flags, name), self._captions.get(f"flags.{name}")
        indices = [] if flag is None else np.flatnonzero(flag).tolist()
        return [labels[j][0] for j in indices] if labels else indices

    def _attach_captions(self, captions: Captions) -> FitResult:
        """Store `captions` for printing, outside the pytree, and return this result."""
        vars(self)["_lines"] = captions
        return self

    @property
    def _captions(self) -> Captions:
        return vars(self).get("_lines", {})

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.status, jax.Array | np.ndarray | np.generic):
            return f"FitResult(status={self.status}, ...)"
        if self.status.ndim:
            return f"FitResult of shape {self.status.shape}: {_format_status_counts(self)}"
        kind = {"bound": " (lower bound)", "estimate": " (estimate)"}.get(self.figure, "")
        lines = [
            f"FitResult: {_describe_status(self.status)} after {self.n_iter} iterations",
            f"  log-likelihood{kind}: {self.log_likelihood:.6f}",
        ]
        if self.objective != self.log_likelihood and np.isfinite(float(self.objective)):
            lines.append(f"  objective{kind}: {self.objective:.6f}")
        if self.restarts is not None:
            lines.append(f"  restarts: {_format_status_counts(self.restarts)}")
        if self.optima is not None and len(self.optima.ends) > 1 and (table := self.optima.table):
            optima_text = ", ".join(
                f"{objective:.3f} ({start_count})" for objective, start_count in table[:4]
            )
            lines.append(f"  optima (starts): {optima_text}{', ...' * (len(table) > 4)}")
        for name, flag in vars(self.flags).items():
            if np.ndim(flag) and np.any(flag):
                lines.append(f"  {name.replace('_', ' ')}: {self.flagged(name)}")
        if self.unidentified:
            lines.append(f"  unidentified: {format_values(self.unidentified)}")
        if self.flags.integration_error is not None:
            lines.append(f"  integration error: {self.flags.integration_error:.1e}")
        rank, columns = self.flags.rank, self.flags.constant_columns
        if rank is not None and columns is not None and rank < len(columns):
            lines.append(f"  rank: {rank} of {len(columns)} columns")
        for name, leaf in get_named_leaves(freeze_static_leaves(self.params)).items():
            if labels := self._captions.get(name):
                lines += [f"  {name}:", *(f"    {line}" for line in tabulate(leaf, labels))]
            else:
                lines.append(f"  {name or 'params'}: {format_array(leaf)}")
        return "\n".join(lines)


def _describe_status(code: Any) -> str:
    status = Status(int(code))
    return "stopped at max_iter" if status == Status.MAX_ITER else status.name.lower()


def _format_status_counts(results: FitResult) -> str:
    codes, counts = np.unique(results.status, return_counts=True)
    return ", ".join(f"{n} {_describe_status(code)}" for code, n in zip(codes, counts, strict=True))
