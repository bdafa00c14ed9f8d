"""User-defined models beside the built-in ones and beside gradient methods, in float32."""

from functools import partial

import numpy as np
from timing import best_time, in_fresh_process, table

LEARNING_RATES = [0.01, 0.03, 0.1, 0.3, 1.0]
MAX_STEPS = 3000
TOLERANCE = 1e-6  # About 10 ulps of the log-likelihood.
FORMS = ["built_in", "exponential", "custom", "log_joint"]


def get_problems():
    from log_joints import PROBLEMS

    return PROBLEMS


def time_fit(name, form, tolerance=None):
    """Return the seconds, the log-likelihood and the passes of a default fit from the start.

    With a relative `tolerance`, the fit stops at the first step that is so near to its maximum.
    """
    import jax

    import jaxem

    problem = get_problems()[name]()
    (model, start), data = getattr(problem, f"build_{form}_model")(), problem.data
    fit = partial(jaxem.fit, model, data, init=start)
    maximum = float((result := fit()).log_likelihood)
    if tolerance:
        step_count = int(np.argmax(result.history >= maximum - tolerance * abs(maximum)))
        fit = partial(fit, tol=0, max_iter=step_count)
    seconds, result = best_time(lambda: jax.block_until_ready(fit()))
    return seconds, maximum, int(result.n_evaluations)


def time_gradient_methods(name, target):
    """Return the seconds and steps that L-BFGS, and Adam at its best rate, take to reach `target`.

    Each runs in one compiled loop, which stops at `target` without a convergence test.
    """
    import jax
    import jax.numpy as jnp
    import optax

    problem = get_problems()[name]()
    (model, start), data = problem.build_log_joint_model(), problem.data
    origin = model.unconstrain(jax.tree.map(jnp.float32, start))

    @partial(jax.jit, static_argnums=0)
    def minimize(uses_lbfgs, learning_rate, data):
        def loss(coordinates):
            return -problem.compute_marginal(model.constrain(coordinates), data) / data.n_rows

        optimizer = optax.lbfgs() if uses_lbfgs else optax.adam(learning_rate)

        def advance(carry):
            point, state, _, count = carry
            if uses_lbfgs:
                value, gradient = optax.value_and_grad_from_state(loss)(point, state=state)
                options = {"value": value, "grad": gradient, "value_fn": loss}
                update, state = optimizer.update(gradient, state, point, **options)
                value = optax.tree.get(state, "value")
            else:
                value, gradient = jax.value_and_grad(loss)(point)
                update, state = optimizer.update(gradient, state)
            return optax.apply_updates(point, update), state, -value * data.n_rows, count + 1

        return jax.lax.while_loop(
            lambda carry: (carry[2] < target) & (carry[3] < MAX_STEPS),
            advance,
            (origin, optimizer.init(origin), -jnp.inf, 0),
        )[2:]

    def count_steps(*options):
        value, count = minimize(*options, data)
        return int(count) if value >= target else np.inf

    def time_method(*options):
        if (count := count_steps(*options)) == np.inf:
            return np.inf, count
        return best_time(lambda: jax.block_until_ready(minimize(*options, data)))[0], count

    best_rate = min(LEARNING_RATES, key=partial(count_steps, False))
    return time_method(True, 0.0), time_method(False, best_rate)


def select_names(names, rows):
    return [names[row] for row in rows] if rows else names


def report_forms(rows=None):
    def build_row(name):
        fits = [in_fresh_process(time_fit, name, form, dtype="float32") for form in FORMS]
        cells = [f"{1e3 * s:.0f} ({s / fits[0][0]:.1f}×), {passes}" for s, _, passes in fits]
        return name, *cells, f"{np.ptp([fit[1] for fit in fits]):.2f}"

    header = [
        "ms (ratio), passes",
        "built in",
        "`ExponentialFamily`",
        "`Custom`",
        "`DiscreteLatent`",
    ]
    names = select_names(list(get_problems())[:3], rows)
    table([*header, "log-likelihoods differ by"], map(build_row, names))


def report_gradient_methods(rows=None):
    def build_row(name):
        ours, maximum, passes = in_fresh_process(
            time_fit, name, "log_joint", TOLERANCE, dtype="float32"
        )
        target = maximum - TOLERANCE * abs(maximum)
        peers = in_fresh_process(time_gradient_methods, name, target, dtype="float32")
        cells = [
            f"{1e3 * s:.0f} ({s / ours:.1f}×), {steps}" if s < np.inf else "does not reach it"
            for s, steps in peers
        ]
        return name, f"{1e3 * ours:.0f}, {passes}", *cells

    header = ["ms (ratio), steps", "jaxem", "`optax.lbfgs`", "Adam"]
    table(header, map(build_row, select_names(list(get_problems()), rows)))
