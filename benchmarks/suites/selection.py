"""Choosing among 14 covariance structures and K = 1 to 9, beside R's mclust."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import best_time, in_fresh_process, table

DATA = Path(__file__).parents[2] / "data"

_MCLUST = """
suppressMessages(library(mclust)); set.seed(0); x <- as.matrix(read.csv("x.csv", header = FALSE))
seconds <- system.time(fit <- Mclust(x, verbose = FALSE))[["elapsed"]]
cat(seconds, -fit$bic, fit$modelName, fit$G)
"""


def clusters(n, d, k, spread, seed=0):
    """Groups with their own sizes, shapes and axes."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(k, n, p=rng.dirichlet(np.full(k, 8)))
    roots = np.eye(d) + rng.normal(0, 0.7 / d**0.5, (k, d, d))
    noise = np.einsum("nij,nj->ni", roots[labels], rng.standard_normal((n, d)))
    return rng.normal(0, spread, (k, d))[labels] + noise


PROBLEMS = {
    "Old Faithful": lambda: np.loadtxt(DATA / "faithful.csv", delimiter=",", skiprows=1),
    "iris": lambda: np.loadtxt(DATA / "iris.csv", delimiter=",", skiprows=1, usecols=range(4)),
    "5000 × 6, 4 groups apart": lambda: clusters(5000, 6, 4, 3.0),
    "5000 × 6, 6 groups that overlap": lambda: clusters(5000, 6, 6, 1.2, seed=1),
    "1500 × 14, 3 groups": lambda: clusters(1500, 14, 3, 1.0, seed=2),
    "40000 × 3, 5 groups": lambda: clusters(40000, 3, 5, 3.0, seed=3),
}


def ours(x):
    import jax

    import jaxem
    from jaxem.families import COVARIANCES, Gaussian

    models = [jaxem.Mixture(Gaussian(name), k) for name in COVARIANCES for k in range(1, 10)]

    def run():
        return jaxem.select(models, x, key=jax.random.key(0))

    start = time.perf_counter()
    model, _, rows = run()
    first = time.perf_counter() - start
    return first, best_time(run)[0], rows[0].score, model.family.covariance, model.n_components


def mclust(x):
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(Path(directory) / "x.csv", x, delimiter=",")
        command = ["Rscript", "-e", _MCLUST.strip().replace("\n", "; ")]
        output = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    seconds, bic, name, k = output.stdout.split()
    return float(seconds), float(bic), name, k


def report(rows=None):
    """Seconds in float64, with each library's defaults."""

    def row(name):
        first, warm, *choice = in_fresh_process(ours, x := PROBLEMS[name](), dtype="float64")
        cells = [name, f"{first:.1f}", f"{warm:.2f}", "{1} {2}, {0:.2f}".format(*choice)]
        if not shutil.which("Rscript"):
            return [*cells, "R is not installed", "", ""]
        seconds, *choice = mclust(x)
        return [
            *cells,
            f"{seconds:.2f}",
            "{1} {2}, {0:.2f}".format(*choice),
            f"{seconds / warm:.1f}",
        ]

    header = ["data", "first call", "warm", "choice, BIC", "Mclust", "its choice, BIC", "× Mclust"]
    names = list(PROBLEMS)
    table(header, map(row, [names[i] for i in rows] if rows else names))
