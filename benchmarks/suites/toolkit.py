"""Acceleration, the default search, gradients through a fit and the bootstrap, in float64."""

import time
import warnings

import numpy as np
from slow_problems import gaussians, load, problems
from timing import best_time, in_fresh_process, table


def acceleration():
    """For each problem, the median E-steps to come within 1e-6, and the default's relative time."""
    import jax

    import jaxem

    methods = {"EM": jaxem.EM(), "SQUAREM": jaxem.Squarem(), "Anderson": jaxem.Anderson()}
    rows, savings = [], []
    for name, slow, model, data in problems():
        runs = jaxem.compare(model, data, methods, key=jax.random.key(0), n_starts=5)
        passes = {
            method: np.array(
                [t.passes[np.argmax(t.objective > t.objective[-1] - 1e-6)] for t in traces]
            )
            for method, traces in runs.items()
        }
        saving = np.median(passes["EM"] / passes["Anderson"])
        pairs = zip(runs["EM"], runs["Anderson"], strict=True)
        relative = np.median([fast.seconds[-1] / plain.seconds[-1] for plain, fast in pairs])
        size = jaxem.n_parameters(model, runs["EM"][0].result.params)
        medians = [f"{np.median(counts):.0f}" for counts in passes.values()]
        rows.append([name, size, *medians, f"{saving:.1f}", f"{relative:.2f}"])
        savings += [saving] * slow
    return [*rows, ["median of the slow ones", *[""] * 4, f"{np.median(savings):.1f}", ""]]


def bootstrap(library, accuracy=None):
    """Seconds for 500 refits of Old Faithful from its maximum, their error, and the `tol` used.

    The error is the root mean square distance of the means from those of tightly converged refits,
    in standard errors. scikit-learn gets the loosest `tol` whose error is at most twice `accuracy`.
    """
    import jax

    import jaxem

    x, key = load("faithful"), jax.random.key(0)
    model = jaxem.Mixture(jaxem.families.Gaussian(), 2)
    params = jaxem.fit(model, x, key=key).params

    def ours(tol):
        samples = jaxem.bootstrap(model, params, x, key, 500, tol=tol)
        return np.asarray(samples.params.components.means)

    def theirs(tol):
        from sklearn.mixture import GaussianMixture

        weights, means, covariances = map(np.asarray, jax.tree.leaves(params))
        start = {
            "weights_init": weights,
            "means_init": means,
            "precisions_init": np.linalg.inv(covariances),
        }
        peer = GaussianMixture(2, tol=tol, reg_covar=0, init_params="random_from_data", **start)
        draws = np.random.default_rng(0).integers(len(x), size=(500, len(x)))
        return np.stack([peer.fit(x[rows]).means_ for rows in draws])

    run = ours if library == "jaxem" else theirs
    exact = run(1e-13)
    for tol in 0.1 ** np.arange(3, 13):
        error = np.sqrt(np.mean(((run(tol) - exact) / exact.std(axis=0)) ** 2))
        if accuracy is None or error <= 2 * accuracy:
            break
    return best_time(run, tol)[0], error, tol


def gradients():
    """The time of a jitted fit from one start, and of it with its gradient in the weights."""
    import jax

    import jaxem

    deaths, days = load("death_notices").T
    cases = {
        "death notices": (jaxem.Mixture(jaxem.families.Poisson(), 2), deaths),
        "Old Faithful, K=3": (jaxem.Mixture(jaxem.families.Gaussian(), 3), load("faithful")),
        "10000 × 5, K=3": gaussians(10000, 5, 3, 2.5),
        "200000 × 8, K=6": gaussians(200_000, 8, 6, 5.0),
    }
    rows = []
    for name, (model, x) in cases.items():
        start = jaxem.init(model, x, jax.random.key(0))
        weights = days if x is deaths else np.ones(len(x))

        def share(weights, x, start, model=model):
            return jaxem.fit(model, jaxem.Data(x, weights=weights), init=start).params.weights[0]

        arguments = jax.device_put((weights, x, start))
        fit, both = (
            best_time(lambda f=f, a=arguments: jax.block_until_ready(f(*a)))[0]
            for f in (jax.jit(share), jax.jit(jax.grad(share)))
        )
        rows.append([name, f"{1e3 * fit:.2f}", f"{1e3 * both:.2f}", f"{both / fit:.1f}"])
    return rows


def _once(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def _quietly(function, *args):
    warnings.simplefilter("ignore")
    return function(*args)


def _run(function, *args):
    return in_fresh_process(_quietly, function, *args, dtype="float64")


def report_acceleration():
    header = ["problem", "parameters", "EM", "SQUAREM", "Anderson", "saving", "time ÷ EM's"]
    table(header, _run(acceleration))


def report_bootstrap():
    ours = _run(bootstrap, "jaxem")
    runs = {"jaxem": ours, "scikit-learn": _run(bootstrap, "scikit-learn", ours[1])}
    rows = [
        [name, f"{tol:.0e}", f"{error:.1e}", f"{seconds:.3f}", f"{seconds / ours[0]:.0f}"]
        for name, (seconds, error, tol) in runs.items()
    ]
    table(["500 refits", "tol", "error, in standard errors", "seconds", "÷ jaxem's"], rows)


def report_gradients():
    table(["problem", "fit, ms", "fit and gradient, ms", "ratio"], _run(gradients))
