"""flexmix, depmixS4 and lme4, each timed inside one R process."""

import subprocess
import tempfile
from pathlib import Path

# Each script defines run(tolerance), which returns the log-likelihood.
_SCRIPTS = {
    "flexmix": """
        suppressMessages(library(flexmix))
        start <- as.matrix(d[grep("^q", names(d))])
        run <- function(tolerance) flexmix(
            y ~ u0 + u1 + u2, data = d, cluster = start, model = FLXMRglm(family = "poisson"),
            control = list(minprior = 0, tolerance = tolerance, iter.max = 5000))@logLik
    """,
    "depmixS4": """
        suppressMessages(library(depmixS4))
        model <- depmix(y ~ 1, data = d, nstates = 3, transition = ~ u0 + u1,
                        respstart = c(-2, 1.5, 0.5, 1.5, 2, 1.5))
        run <- function(tolerance) {
            control <- em.control(tol = tolerance, maxit = 5000, random.start = FALSE)
            capture.output(fitted <- fit(model, emcontrol = control))
            as.numeric(logLik(fitted))
        }
    """,
    "lme4": """
        suppressMessages(library(lme4))
        run <- function(tolerance) as.numeric(logLik(glmer(
            y ~ u0 + u1 + u2 + (1 | group), data = d, family = binomial, nAGQ = 9,
            control = glmerControl(optimizer = "nloptwrap", calc.derivs = FALSE,
                                   optCtrl = list(ftol_rel = tolerance)))))
    """,
}

_SEARCH = """
    for (tolerance in 10^-(6:11)) {
        seconds <- system.time(value <- run(tolerance))[["elapsed"]]
        if (value >= target) break
    }
    cat(seconds, format(value, digits = 15))
"""


def time_r_package(package, table, target):
    """Return the seconds and the log-likelihood at the loosest tolerance that reaches `target`."""
    with tempfile.TemporaryDirectory() as directory:
        table.to_csv(Path(directory, "data.csv"), index=False)
        header = f'd <- read.csv("data.csv"); target <- {target!r}\n'
        Path(directory, "run.R").write_text(header + _SCRIPTS[package] + _SEARCH)
        command = ["Rscript", "run.R"]
        output = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    return tuple(map(float, output.stdout.split()))
