"""Checks after the loop, for invalid data, unidentified parameters and inaccurate integrals."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.compilation import RunTime, compiled
from jaxem.core.data_checks import is_refused
from jaxem.core.identification import Unidentified, set_unidentified_columns
from jaxem.core.model import Model
from jaxem.core.params import Fixed
from jaxem.data.container import Data
from jaxem.fitting.result import FitResult, Optima, Status
from jaxem.fitting.traced_resolution import is_unresolved

# The integration error per row above which a fit is `Status.INACCURATE`.
_MAX_INTEGRATION_ERROR = {"likelihood": 3e-4, "bound": 1e-2, "estimate": 1e-2}


class Findings(NamedTuple):
    """Data that a result stores outside its leaves, whose count is part of the file format."""

    reports: list[Unidentified]
    excess_log_likelihood: Array | None


def examine_result(
    model: Model, result: FitResult, data: Data, fixed: Fixed, checks_validity: bool
) -> tuple[FitResult, Findings]:
    """Return `result` with its final statuses, and its `Findings`.

    Args:
        model: The model that was fitted.
        result: Its fit.
        data: The data.
        fixed: The names of the fixed parameters.
        checks_validity: Whether the fit can neither raise nor change its dtype, as under a trace.
            It is then `Status.INVALID` where an eager fit would do either.
    """
    reports, statuses, optima = _compute_statuses(model, result, data, fixed, checks_validity)
    findings = Findings(reports, result.flags.excess_log_likelihood)

    def update_run(run: FitResult, status: Array) -> FitResult:
        # These flags are no longer needed, and would add leaves to a stored result.
        unresolved = None if model.traits.has_real_latents else run.flags.unresolved
        flags = run.flags.replace(excess_log_likelihood=None, unresolved=unresolved)
        return run.replace(status=status, flags=flags)

    restarts = result.restarts and update_run(result.restarts, statuses[1])
    return update_run(result, statuses[0]).replace(restarts=restarts, optima=optima), findings


@compiled(static_argnums=(3, 4), run_time=RunTime.NEGLIGIBLE)
def _compute_statuses(
    model: Model, result: FitResult, data: Data, fixed: Fixed, checks_validity: bool
) -> tuple[list[Unidentified], list[Array], Optima | None]:
    reports = model.find_unidentified(result.params, data, fixed)
    is_unbounded = jnp.array([False, *(report.is_unbounded for report in reports)]).any()
    is_invalid = checks_validity and (
        is_refused(model, data) | is_unresolved(model, result.params, result.flags, data)
    )

    def compute_status(run: FitResult) -> Array:
        status = run.status
        for condition, code in (  # Later entries take precedence.
            (run.converged & has_inaccurate_integrals(run, data), Status.INACCURATE),
            (is_unbounded & (run.status <= Status.FELL.value), Status.COLLAPSED),
            (is_invalid & (run.status <= Status.MAX_ITER.value), Status.INVALID),
        ):
            status = jnp.where(condition, code.value, status)
        return status

    optima = result.optima
    optima = optima and optima.replace(ends=jnp.where(is_invalid, jnp.nan, optima.ends))
    return reports, [compute_status(run) for run in (result, result.restarts) if run], optima


def has_inaccurate_integrals(result: FitResult, data: Data) -> Array | bool:
    """Return whether `flags.integration_error` is too large for the parameters to be trusted."""
    if (error := result.flags.integration_error) is None:
        return False
    return error > _MAX_INTEGRATION_ERROR[result.figure] * (100 + data.total_weight)


def attach_findings(result: FitResult, findings: Findings, is_concrete: bool) -> FitResult:
    """Store `findings` with `result` and return it. Reports need concrete values."""
    if findings.excess_log_likelihood is not None:
        vars(result)["_excess_log_likelihood"] = findings.excess_log_likelihood
    if is_concrete and findings.reports:
        entries = (entry for report in findings.reports for entry in report.list_entries())
        vars(result)["_unidentified"] = list(dict.fromkeys(entries))
        columns = np.any([report.columns for report in findings.reports], axis=0)
        set_unidentified_columns(result.params, columns)
    return result
