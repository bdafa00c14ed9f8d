"""Each optional method in the manual of 0.1.0 is used by the call that the manual names.

A subclass of a built-in model overrides one method to raise an exception. The built-in models
derive many of these methods from their geometry, so a call that reads the geometry directly would
ignore the override, and the test would fail.
"""

import jax
import numpy as np
import pandas as pd
import pytest
from support import key, make_mixture_params, make_two_groups
from support.user_models import ANIMALS, THETA, Linkage

import jaxem
from jaxem.families import Gaussian

X = make_two_groups(n=40)[0]
PARAMS = make_mixture_params([[0, 0], [6, 6]])
Q = np.full((40, 2), 0.5)
INCOMPLETE_X = np.vstack([X[1:], [0.0, np.nan]])


class HookCalledError(Exception):
    pass


def override_hook(base, name, **members):
    def raise_hook_called(self, *args, **kwargs):
        raise HookCalledError(name)

    return type("Overridden", (base,), {name: raise_hook_called, **members})


def fit_from_params(model, params):
    return jaxem.fit(model, X, init=params)


def decompose(model, params):
    return jaxem.elbo_decomposition(model, params, X, Q)


def compute_standard_errors(model, params):
    return jaxem.standard_errors(model, params, X)


def update_online(model, params):
    return jaxem.online.update(model, jaxem.online.init(model, params, X), X)


TRACED_CALLS = {
    "e_step": lambda model, params: jaxem.em_step(model, params, X),
    "m_step": lambda model, params: jaxem.em_step(model, params, X),
    "init": lambda model, _: jaxem.fit(model, X, key=key()),
    "neighbour": lambda model, _: jaxem.fit(model, X, key=key()),
    "conform": lambda model, params: jaxem.fit(model, X, init=params, key=key(), fixed="weights"),
    "conditional_m_step": lambda model, params: jaxem.fit(model, X, init=params, fixed="weights"),
    "unconstrain": jaxem.flatten,
    "constrain": lambda model, params: jaxem.unflatten(model, np.zeros(11), params),
    "q_function": lambda model, params: jaxem.q_gradient(model, params, params, X),
    "posterior": lambda model, params: jaxem.icl(model, params, X),
    "log_likelihood": lambda model, params: jaxem.verify(model, params, X),
    "expected_stats": lambda model, params: jaxem.expected_stats(model, params, X, Q),
    "predict": lambda model, params: jaxem.predict(model, params, X),
    "score_samples": lambda model, params: jaxem.score_samples(model, params, X),
    "sample": lambda model, params: jaxem.sample(model, params, key(), 3),
    "sample_posterior": lambda model, params: jaxem.sample_posterior(model, params, X, key(), 3),
    "impute": lambda model, params: jaxem.impute(model, params, INCOMPLETE_X),
    "condition": lambda model, params: jaxem.condition(model, params, INCOMPLETE_X[-1], [1]),
    "with_weak_prior": lambda model, _: jaxem.with_weak_prior(model, X),
    "align": lambda model, params: jaxem.bootstrap(model, params, X, key(), 4),
    "canonical": lambda model, _: jaxem.fit(model, X, key=key(), n_restarts=1),
    "n_symmetries": jaxem.n_parameters,
    "absent": jaxem.n_parameters,
    "unit_free": compute_standard_errors,
    "restate": update_online,
    **dict.fromkeys(["expected_log_joint", "entropy", "kl", "marginal"], decompose),
    **dict.fromkeys(["check_shapes", "violations", "data_violations"], fit_from_params),
    **dict.fromkeys(["log_prior", "collapsed", "flags", "error", "summarize"], fit_from_params),
    **dict.fromkeys(["scaled_step", "vanishing", "leap"], fit_from_params),
}


@pytest.mark.parametrize("name", TRACED_CALLS)
def test_traced_call_uses_hook(name):
    model = override_hook(jaxem.Mixture, name)(Gaussian(), 2)
    with pytest.raises(HookCalledError):
        jax.eval_shape(lambda params: TRACED_CALLS[name](model, params), PARAMS)


@pytest.mark.parametrize("name", ["check_data", "reduce", "n_codes", "captions"])
def test_eager_fit_uses_hook(name):
    frame = pd.DataFrame({"phenotype": pd.Categorical(["AB", "Ab", "aB", "ab"])})
    data = jaxem.Data(frame, weights=[125, 18, 20, 34])
    with pytest.raises(HookCalledError):
        repr(jaxem.fit(override_hook(Linkage, name)(), data, init=0.5))


def test_forecast_uses_hook():
    model = override_hook(jaxem.HMM, "forecast")(Gaussian(), 2)
    params = jaxem.HMMParams(Q[0], Q[:2], PARAMS.components)
    with pytest.raises(HookCalledError):
        jaxem.forecast(model, params, X, 3)


def test_multiple_impute_uses_draw_missing():
    model = override_hook(Linkage, "draw_missing")()
    with pytest.raises(HookCalledError):
        jaxem.multiple_impute(model, THETA, ANIMALS(), key(), 2)


def test_standard_errors_use_along_symmetries():
    model = override_hook(Linkage, "along_symmetries", n_symmetries=lambda *_: 1)()
    with pytest.raises(HookCalledError):
        jaxem.standard_errors(model, THETA, ANIMALS())


@pytest.mark.parametrize("name", ["sample_stats", "start_chain"])
def test_estimated_figure_selects_stochastic_hooks(name):
    model = override_hook(Linkage, name, figure="estimate")()
    with pytest.raises(HookCalledError):
        jaxem.fit(model, ANIMALS(), init=0.5, key=key(), n_restarts=1)
