"""Adapters for the sequence benchmarks.

Each takes a batch of shape ``(sequences, steps, d)`` and a start. Those that fit return
``run(steps)``, which gives the fitted means or emission matrix.
"""

import functools
import logging

import numpy as np


def our_hmm(start):
    import jaxem
    from jaxem.families import Gaussian, GaussianParams

    initial, transitions, means, variances = start
    model = jaxem.HMM(Gaussian("diagonal"), initial.shape[-1])
    return model, jaxem.HMMParams(initial, transitions, GaussianParams(means, variances))


def our_baum_welch(x, starts):
    import jaxem

    model, init = our_hmm(starts)
    options = {"n_restarts": len(starts[0]), "method": jaxem.EM(), "tol": 0}
    return lambda steps: np.asarray(
        jaxem.fit(model, x, init=init, max_iter=steps, **options).restarts.params.emissions.means
    )


def their_hmm(start, implementation, steps=1):
    from hmmlearn.hmm import GaussianHMM

    logging.disable(logging.WARNING)
    options = {"covars_prior": 0, "covars_weight": 0, "init_params": "", "tol": -np.inf}
    model = GaussianHMM(len(start[0]), n_iter=steps, implementation=implementation, **options)
    model.startprob_, model.transmat_, model.means_, model.covars_ = start
    return model


def _end_to_end(x):
    return x.reshape(-1, x.shape[2]), [x.shape[1]] * len(x)


def hmmlearn_baum_welch(x, starts, implementation):
    return lambda steps: np.stack(
        [
            their_hmm(start, implementation, steps).fit(*_end_to_end(x)).means_
            for start in zip(*starts, strict=True)
        ]
    )


def _jitted_em(model, properties):
    import jax

    @functools.partial(jax.jit, static_argnums=2)
    def fit(params, x, steps):
        return model.fit_em(params, properties, x, num_iters=steps, verbose=False)[0]

    return fit


def dynamax_baum_welch(x, starts):
    import jax
    from dynamax.hidden_markov_model import DiagonalGaussianHMM

    model = DiagonalGaussianHMM(*starts[2].shape[1:])

    def initialize(initial, transitions, means, variances):
        names = "initial_probs", "transition_matrix", "emission_means", "emission_scale_diags"
        given = map(jax.numpy.asarray, (initial, transitions, means, variances**0.5))
        return model.initialize(jax.random.key(0), **dict(zip(names, given, strict=True)))

    params, properties = zip(*map(initialize, *starts, strict=True), strict=True)
    fit, x = _jitted_em(model, properties[0]), jax.device_put(x)
    if len(params) == 1:
        return lambda steps: np.asarray(fit(params[0], x, steps).emissions.means)[None]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *params)
    each = jax.jit(jax.vmap(fit, (0, None, None)), static_argnums=2)
    return lambda steps: np.asarray(each(stacked, x, steps).emissions.means)


def our_decoders(x, start):
    import jaxem

    model, params = our_hmm(start)
    return {
        "Viterbi": lambda: np.asarray(jaxem.predict(model, params, x)),
        "smoothing": lambda: np.asarray(jaxem.posterior(model, params, x).marginals),
        "likelihood": lambda: np.asarray(jaxem.log_likelihood(model, params, x)),
    }


def hmmlearn_decoders(x, start):
    model, data = their_hmm(start, "scaling"), _end_to_end(x)
    return {
        "Viterbi": lambda: model.predict(*data),
        "smoothing": lambda: model.predict_proba(*data),
        "likelihood": lambda: model.score(*data),
    }


def our_ssm(start):
    import jaxem

    a, c = start
    state, column = np.eye(len(a)), np.eye(len(c))
    init = jaxem.SSMParams(
        jaxem.Initial(np.zeros(len(a)), state),
        jaxem.Equation(a, state),
        jaxem.Equation(c, column, np.zeros(len(c))),
    )
    return jaxem.LinearGaussianSSM(len(a)), init


def our_kalman(x, start):
    import jaxem

    (model, init), options = our_ssm(start), {"method": jaxem.EM(), "tol": 0}
    return lambda steps: np.asarray(
        jaxem.fit(model, x, init=init, max_iter=steps, **options).params.emissions.matrix
    )


def dynamax_kalman(x, start):
    import jax
    import jax.numpy as jnp
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    a, c = map(jnp.asarray, start)
    model = LinearGaussianSSM(len(a), len(c), has_dynamics_bias=False)
    params, properties = model.initialize(
        jax.random.key(0),
        dynamics_weights=a,
        dynamics_covariance=jnp.eye(len(a)),
        emission_weights=c,
        emission_covariance=jnp.eye(len(c)),
    )
    fit, x = _jitted_em(model, properties), jax.device_put(x)
    return lambda steps: np.asarray(fit(params, x, steps).emissions.weights)
