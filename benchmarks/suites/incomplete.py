"""Milliseconds per plain EM iteration for the other families and for missing values, in float64.

Each adapter takes the data and a start, and returns ``run(steps)``, which gives fitted parameters.
"""

import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
from problems import SPREADS
from timing import best_time, in_fresh_process, table

N, STEPS = 50_000, 41


def classes(categories):
    rng = np.random.default_rng(0)
    truth, start = rng.dirichlet(np.full(categories, 2.0), (2, 6, 20))
    ladder = truth.cumsum(axis=-1)[rng.integers(6, size=N)]
    return (rng.random((N, 20, 1)) > ladder).sum(axis=-1).astype(float), start


def clusters(d, k, missing=0.0, freedom=None, n=N):
    rng = np.random.default_rng(1)
    centres = SPREADS["touching"](d) * rng.standard_normal((k, d))
    noise = rng.standard_normal((n, d))
    if freedom:
        noise /= np.sqrt(rng.gamma(freedom / 2, 2 / freedom, (n, 1)))
    x = np.where(rng.random((n, d)) < missing, np.nan, centres[rng.integers(k, size=n)] + noise)
    return x, (centres + 0.5 * rng.standard_normal((k, d)), np.tile(2 * np.eye(d), (k, 1, 1)))


def _ours(model, x, start, result):
    import jaxem

    def run(steps):
        fitted = jaxem.fit(model, x, init=start, method=jaxem.EM(), tol=0, max_iter=steps)
        return np.asarray(result(fitted.params))

    return run


def _mixture(family, components, k, x, result):
    import jaxem

    start = jaxem.MixtureParams(np.full(k, 1 / k), components)
    return _ours(jaxem.Mixture(family, k), x, start, lambda params: result(params.components))


def our_classes(x, start):
    from jaxem.families import Bernoulli, BinomialParams, Categorical, CategoricalParams

    if start.shape[-1] == 2:
        family, components = Bernoulli(), BinomialParams(start[..., 1])
    else:
        family, components = Categorical(start.shape[-1]), CategoricalParams(start)
    return _mixture(family, components, 6, x, lambda c: c.probabilities.reshape(6, -1))


def our_t(x, start):
    from jaxem.families import StudentT, StudentTParams

    return _mixture(StudentT(4), StudentTParams(*start), 8, x, lambda c: c.locations)


def our_normal(x, start):
    import jaxem

    start = jaxem.NormalParams(start[0][0], start[1][0])
    return _ours(jaxem.MultivariateNormal(), x, start, lambda params: params.mean)


def our_gaussians(x, start):
    from jaxem.families import Gaussian, GaussianParams

    return _mixture(Gaussian(), GaussianParams(*start), len(start[0]), x, lambda c: c.means)


def our_complete(x, start):
    return our_gaussians(np.nan_to_num(x), start)


def stepmix(x, start, codes=False):
    """Its two steps alone. It is fastest on one-hot data, and by default takes integer codes."""
    from stepmix.stepmix import StepMix

    categories, options = start.shape[-1], {"measurement": "binary"}
    if codes:
        options = {"measurement": "categorical"}
    elif categories > 2:
        x = np.eye(categories)[x.astype(int)].reshape(len(x), -1)
        sizes = {"max_n_outcomes": categories, "total_outcomes": x.shape[1]}
        own = {"integer_codes": False, **sizes}
        options = {"measurement": "categorical", "measurement_params": own}
    peer = StepMix(6, max_iter=1, progress_bar=0, verbose=0, **options).fit(x)
    weights = np.ones(len(x))

    def run(steps):
        peer.weights_ = np.full(6, 1 / 6)
        peer._mm.parameters["pis"] = (start if categories > 2 else start[..., 1]).reshape(6, -1)
        for _ in range(steps):
            peer._m_step(x, np.exp(peer._e_step(x, sample_weight=weights)[1]), None, weights)
        return peer._mm.parameters["pis"]

    return run


def stepmix_on_codes(x, start):
    return stepmix(x, start, codes=True)


def studenttmixture(x, start):
    from studenttmixture import EMStudentMixture

    scales = np.ascontiguousarray(start[1].transpose(1, 2, 0))

    def run(steps):
        peer = EMStudentMixture(8, tol=1e-300, reg_covar=0, max_iter=steps, df=4.0)
        peer.initialize_params = lambda *_: (start[0], scales, np.full(8, 1 / 8), np.sqrt(scales))
        return peer.fitting_restart(x, 0)[2]

    return run


_NORM = """
suppressMessages(library(norm))
x <- as.matrix(read.csv("x.csv", header = FALSE)); steps <- {steps}
whole <- function(steps) em.norm(prelim.norm(x), showits = FALSE, maxits = steps, criterion = -1)
best <- function(steps) min(replicate(7, system.time(whole(steps))[["elapsed"]]))
cat(best(1), best(steps), getparam.norm(prelim.norm(x), whole(steps))$mu)
"""


def r_norm(x):
    """As `measure`, for R's norm::em.norm."""
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(Path(directory) / "x.csv", x, delimiter=",")
        command = ["Rscript", "-e", _NORM.format(steps=STEPS).strip().replace("\n", "; ")]
        output = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    one, whole, *mean = map(float, output.stdout.split())
    return 1e3 * (whole - one) / (STEPS - 1), 1e3 * whole, np.array(mean)


def measure(adapter, x, start):
    """The time of an iteration and of the whole call, in ms, and the fitted parameters."""
    warnings.simplefilter("ignore")
    run = adapter(x, start)
    seconds, fitted = best_time(run, STEPS)
    return 1e3 * (seconds - best_time(run, 1)[0]) / (STEPS - 1), 1e3 * seconds, fitted


CASES = [
    ("latent classes, 50000 × 20 of 4 categories, K=6", lambda: classes(4), our_classes, stepmix),
    ("the same", lambda: classes(4), our_classes, stepmix_on_codes),
    ("latent classes, 50000 × 20 binary, K=6", lambda: classes(2), our_classes, stepmix),
    ("t mixture, 50000 × 8, K=8", lambda: clusters(8, 8, freedom=4), our_t, studenttmixture),
    ("normal, 50000 × 12, 10% missing", lambda: clusters(12, 1, 0.1), our_normal, r_norm),
    ("mixture, 50000 × 12, K=8, 10% missing", lambda: clusters(12, 8, 0.1), our_gaussians, None),
    ("normal, 20000 × 25, 30% missing", lambda: clusters(25, 1, 0.3, n=20000), our_normal, r_norm),
    (
        "mixture, 20000 × 40, K=4, 20% missing",
        lambda: clusters(40, 4, 0.2, n=20000),
        our_gaussians,
        None,
    ),
]


def _row(name, draw, ours, peer):
    x, start = draw()
    step, call, fitted = in_fresh_process(measure, ours, x, start, dtype="float64")
    if peer is r_norm and not shutil.which("Rscript"):
        return [name, f"{step:.2f}", "R is not installed", "", "", "", ""]
    if peer is r_norm:
        their_step, their_call, theirs = r_norm(x)
    else:
        arguments = peer or our_complete, x, start
        their_step, their_call, theirs = in_fresh_process(measure, *arguments, dtype="float64")
    return [
        name,
        f"{step:.2f}",
        peer.__name__ if peer else "jaxem, complete",
        f"{their_step:.2f}",
        f"{their_step / step:.2f}",
        f"{their_call / call:.2f}",
        f"{np.abs(fitted - theirs).max():.0e}" if peer else "",
    ]


def report(rows=None):
    header = [
        "problem",
        "jaxem",
        "peer",
        "its time",
        "× peer",
        "the same, whole call",
        "answers differ by",
    ]
    table(header, (_row(*CASES[row]) for row in rows or range(len(CASES))))
