"""The warnings of an eager fit."""

import warnings

from jaxem.core.identification import Unidentified
from jaxem.data.container import Data
from jaxem.data.inputs import INTERNAL_FILE_PREFIXES
from jaxem.fitting.findings import has_inaccurate_integrals
from jaxem.fitting.result import FitResult, FitWarning, Status

_ADVICE = {
    Status.MAX_ITER: "reached max_iter before converging; raise max_iter, or pass the "
    "result's params as init to continue",
    Status.COLLAPSED: "collapsed: a component shrank onto rows with no spread in some direction. "
    "Use more restarts, fewer components, a simpler covariance or a prior",
    Status.FELL: "lowered the objective, which EM cannot do; jaxem.verify names the step at fault",
    Status.NON_FINITE: "met a NaN or an infinity; check the start, the data and the model's steps. "
    "A numerical M-step gives NaN if the likelihood has no upper bound",
    Status.INVALID: "needs more digits than float32 has, and the processes of a mesh cannot change "
    'their dtype. Set jax.config.update("jax_enable_x64", True), and give float64 data',
}


def warn_about_fit(
    result: FitResult, data: Data, reports: list[Unidentified], exact_steps: bool
) -> None:
    """Issue a `FitWarning` that names any unidentified parameters and the most serious defect.

    Args:
        result: An eager fit.
        data: The data that were fitted.
        reports: The possible causes of unidentified parameters.
        exact_steps: Whether `tol` was 0, so that reaching `max_iter` is no defect.
    """
    messages = [report.describe(data.names()) for report in reports]
    if not any(report.is_unbounded for report in reports):  # This would explain a collapse.
        messages.append(_describe_defect(result, data, exact_steps))
    if message := " ".join(filter(None, messages)):
        warnings.warn(message, FitWarning, skip_file_prefixes=INTERNAL_FILE_PREFIXES)


def _describe_defect(result: FitResult, data: Data, exact_steps: bool) -> str | None:
    status, flags = Status(int(result.status)), result.flags
    if has_inaccurate_integrals(result, data):
        return (
            f"The fit rests on integrals that err by about {flags.integration_error:.2g} nats, so "
            "some rows' posteriors are far from Gaussian or have several modes. Use more nodes or "
            "draws, a larger stretch, or transform z."
        )
    if status in _ADVICE and not (status == Status.MAX_ITER and exact_steps):
        return f"The fit {_ADVICE[status]}."
    if columns := result.flagged("unresolved"):
        return (
            f"Columns {columns} are so nearly collinear with the earlier ones that a "
            f"{result.objective.dtype} covariance cannot hold what they add. Drop them, or replace "
            "them by their residuals."
        )
    if status == Status.CONVERGED and (components := result.flagged("spurious")):
        return (
            f"The fit is spurious: components {components} rest on a few "
            "nearly coplanar rows. Use more restarts or fewer components."
        )
    return None
