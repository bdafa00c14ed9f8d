"""Every model on small data: what an eager call adds to a jitted one."""

import sys
from pathlib import Path

import numpy as np
from timing import best_time, in_fresh_process, table

sys.path.append(str(Path(__file__).parents[2] / "tests"))


def names():
    from support.model_cases import ARRAY_CASES

    return list(ARRAY_CASES)


def overheads(name):
    """For each call, the seconds of its eager form, its jitted one, and one of 8 vmapped."""
    import jax
    from support.model_cases import ARRAY_CASES

    import jaxem

    case, key = ARRAY_CASES[name], jax.random.key(0)
    model, params = case.model, jax.device_put(case.start)
    stats = jaxem.e_step(model, params, case.x)[0]
    plain = "e_step em_step log_likelihood posterior predict score_samples bic impute verify"
    calls = {n: lambda p, x, n=n: getattr(jaxem, n)(model, p, x) for n in plain.split()} | {
        "m_step": lambda p, x: jaxem.m_step(model, p, stats),
        "init": lambda p, x: jaxem.init(model, x, key),
        "sample": lambda p, x: jaxem.sample(model, p, key, 100),
        "standard_errors": lambda p, x: jaxem.standard_errors(model, p, x),
        "fit": lambda p, x: jaxem.fit(model, x, init=p),
    }
    data, stacked, measurements = (
        jaxem.Data(case.x),
        jax.tree.map(lambda a: np.stack([a] * 8), params),
        {},
    )
    for call, function in calls.items():
        forms = (
            (function, params, case.x),
            (jax.jit(function), params, data),
            (jax.jit(jax.vmap(function, (0, None))), jax.device_put(stacked), data),
        )
        try:
            measurements[call] = [
                best_time(lambda f=f, a=a: jax.block_until_ready(f(*a)), min_seconds=0.1)[0]
                for f, *a in forms
            ]
        except NotImplementedError, ValueError:  # The model has no such call.
            continue
    return {call: (a, b, c / 8) for call, (a, b, c) in measurements.items()}


def report_overheads(rows=None):
    """Milliseconds that an eager call on a NumPy array adds to a jitted one on a `Data`."""

    def row(name):
        measurements = in_fresh_process(overheads, name, dtype="float32")
        vmap_ratio = np.median([batched / jitted for _, jitted, batched in measurements.values()])
        added = {call: 1e3 * (eager - jitted) for call, (eager, jitted, _) in measurements.items()}
        fit, worst = added.pop("fit"), max(added, key=added.get)
        figures = f"{np.median(list(added.values())):.2f}", f"{added[worst]:.2f}, `{worst}`"
        return name, *figures, f"{fit:.2f}", f"{vmap_ratio:.2f}"

    every = in_fresh_process(names, dtype="float32")
    header = ["model", "median", "most", "`fit`", "a vmapped fit ÷ jitted"]
    table(header, (row(every[i]) for i in rows or range(len(every))))
