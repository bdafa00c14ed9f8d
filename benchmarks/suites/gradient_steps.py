"""The cost of one step of `Gradient` in EM iterations, for each built-in model, in float32."""

import numpy as np
from timing import best_time, in_fresh_process, table

from suites.sequences import chains, systems

STEP_COUNT = 40


def build_cases():
    import jaxem
    from jaxem import families

    rng = np.random.default_rng(0)
    rows = rng.standard_normal((20_000, 8)) + 2 * rng.standard_normal((5, 8))[np.arange(20_000) % 5]
    incomplete = np.where(rng.random(rows.shape) < 0.1, np.nan, rows)
    factors = rows @ rng.standard_normal((8, 50)) + rng.standard_normal((20_000, 50))
    return {
        "Gaussian mixture": (jaxem.Mixture(families.Gaussian(), 5), rows),
        "t mixture": (jaxem.Mixture(families.StudentT(), 5), rows),
        "Poisson mixture": (jaxem.Mixture(families.Poisson(), 5), rng.poisson(rows**2)),
        "`VariationalMixture`": (jaxem.VariationalMixture(families.Gaussian(), 5), rows),
        "`MultivariateNormal`, 10% missing": (jaxem.MultivariateNormal(), incomplete),
        "`FactorAnalysis`": (jaxem.FactorAnalysis(8), factors),
        "`HMM`": (jaxem.HMM(families.Gaussian("diagonal"), 4), chains(1, 20_000, 2, 4, 1)[0][0]),
        "`LinearGaussianSSM`": (jaxem.LinearGaussianSSM(4), systems(1, 5000, 8, 4, 1)[0][0]),
    }


def time_steps():
    """Return the milliseconds of one step of `EM` and of `Gradient`, by the name of the model."""
    import jax
    import optax

    import jaxem

    methods = jaxem.EM(), jaxem.Gradient(optax.adam(1e-3))

    def time_step(model, data, start, method):
        def run(step_count):
            result = jaxem.fit(model, data, init=start, method=method, tol=0, max_iter=step_count)
            assert result.n_iter == step_count

        long, short = (best_time(run, count, min_seconds=0.5)[0] for count in (STEP_COUNT + 1, 1))
        return 1e3 * (long - short) / STEP_COUNT

    times = {}
    for name, (model, x) in build_cases().items():
        start = jaxem.init(model, data := jaxem.Data(x), jax.random.key(0))
        times[name] = [time_step(model, data, start, method) for method in methods]
    return times


def report():
    times = in_fresh_process(time_steps, dtype="float32")
    rows = ([name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}"] for name, (a, b) in times.items())
    table(["model", "`EM`, ms", "`Gradient`, ms", "ratio"], rows)
