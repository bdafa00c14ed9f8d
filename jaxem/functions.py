"""The steps of EM, and inference with fitted parameters, as pure functions.

Each works under `jit`, `vmap` and `grad`. Called eagerly, it also checks values and raises.
`data` is an array, a data frame or a `Data`.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.boundary import public_call
from jaxem.core.calls import (
    NO_DATA,
    call,
    call_method,
    call_with_q,
    check_fields,
    check_key,
    check_model_type,
    find_fit_violations,
    map_rows,
    pad_data,
    raise_for_impossible_step,
    raise_violations,
    validate_data,
    validate_params,
)
from jaxem.core.compilation import compiled, select_compile_options
from jaxem.core.fixed import FixedNames
from jaxem.core.m_step import maximize
from jaxem.core.model import Model
from jaxem.core.parameter_space import from_free_vector, to_free_vector
from jaxem.core.params import Fixed, cast
from jaxem.core.problem import Problem
from jaxem.core.protocols import Posterior, Prediction, WeakPrior, require_method
from jaxem.core.reader import Reader
from jaxem.data.arrays import check_count, get_working_dtype, select_namespace
from jaxem.data.container import Data, as_data, check_covariate_categories
from jaxem.data.sequences import flatten as flatten_sequences
from jaxem.data.sequences import get_input_layout, restore_input_layout
from jaxem.data.stream import as_stream
from jaxem.fitting.initialize import draw_start
from jaxem.utils.control import is_eager, is_traced
from jaxem.utils.static_leaves import freeze_static_leaves
from jaxem.utils.struct import PyTree


@public_call
def init(model: Model, data: Any, key: Array) -> PyTree:
    """Draw random initial parameters of `model` for `data`, with the PRNG key `key`."""
    data = validate_data(model, data)
    check_key(key)
    if is_eager(data):
        model.check_data(data)
    data = pad_data(model, data, key)
    with select_compile_options(data, (model, key)):
        params, violations = _init(Problem.prepare(model, data, ()), key)
    raise_violations(violations, data)
    return params


@public_call
def e_step(model: Model, params: PyTree, data: Any) -> tuple[PyTree, Array]:
    """Return the expected sufficient statistics and the log-likelihood of `data` at `params`.

    Both are sums over rows, so the results for separate batches can be added. `data` may be a
    stream.
    """
    return _sum_over_batches(model, params, data, Model.e_step)


def _sum_over_batches(model: Model, params: PyTree, data: Any, method: Callable[..., Any]) -> Any:
    """Return the result of the model's `method`, summed over batches if `data` is a stream."""
    check_model_type(model)
    if (stream := as_stream(data, model.traits.takes_sequences)) is None:
        return call(call_method, model, params, data, method=method)
    return jax.device_put(
        Reader(model, stream).total(
            partial(call, call_method, model, params, may_pad=False, method=method)
        )
    )


@public_call
def expected_stats(model: Model, params: PyTree, data: Any, q: Any) -> PyTree:
    """Return the expected statistics under any distribution `q` over the latent variables.

    `q` has the form that `posterior` returns. From the result, `m_step` gives the θ that maximises
    the lower bound L(q, θ).
    """
    return call_with_q(call_method, model, params, data, q, method=Posterior.expected_stats)


@public_call
def m_step(model: Model, params: PyTree, stats: PyTree, *, fixed: FixedNames = ()) -> PyTree:
    """Return the parameters that maximise Q, given the statistics `stats` taken at `params`.

    The parameters named in `fixed` keep their values.
    """
    stats = freeze_static_leaves(stats)
    params = cast(params, get_working_dtype(jnp.result_type(*jax.tree.leaves(stats))))
    return call(_m_step, model, params, NO_DATA, stats, fixed=fixed)


@public_call
def em_step(model: Model, params: PyTree, data: Any, *, fixed: FixedNames = ()) -> PyTree:
    """Return the parameters after one E-step and one M-step from `params`.

    The parameters named in `fixed` keep their values.
    """
    return call(_em_step, model, params, data, fixed=fixed)


@public_call
def log_likelihood(model: Model, params: PyTree, data: Any) -> Array:
    """Return ln p(x|θ), the weighted total over rows, in nats and with every constant.

    `data` may be a stream.
    """
    return _sum_over_batches(model, params, data, Model.log_likelihood)


@public_call
def posterior(model: Model, params: PyTree, data: Any) -> PyTree:
    """Return p(z|x,θ): ``(n, K)`` responsibilities, a `MarkovChain` or a `GaussianChain`."""
    data = validate_data(model, data)
    q = map_rows(Posterior.posterior, model, params, data)
    if data.steps is not None and not is_traced(q):
        first_leaf = jax.tree.leaves(q)[0]
        if np.isnan(select_namespace(first_leaf).asarray(first_leaf).sum()):
            raise_for_impossible_step(model, params, data)
    return restore_input_layout(data, q)


@public_call
def predict(model: Model, params: PyTree, data: Any) -> Array:
    """Return the most probable label of each row, or path of each sequence.

    Padding and rows of probability zero get the label −1. For a sequence of probability zero, a
    traced call returns −1 and an eager call raises.
    """
    data = validate_data(model, data)
    return _restore_labels(model, params, data, map_rows(Prediction.predict, model, params, data))


@public_call
def sample_posterior(model: Model, params: PyTree, data: Any, key: Array, n: int) -> Any:
    """Draw the latent variables jointly from p(z|x,θ) `n` times, each shaped as by `predict`."""
    check_key(key)
    data, keys = validate_data(model, data), jax.random.split(key, check_count(n, "n", minimum=1))
    draws = call(
        call_method, model, params, data, keys, may_pad=False, method=Prediction.sample_posterior
    )
    labels = _restore_labels(model, params, data, jnp.moveaxis(draws, 0, 1))
    layout = get_input_layout(data)
    axis = 1 if layout is None or layout.listed else len(layout.shape)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, 0), labels)


def _restore_labels(model: Model, params: PyTree, data: Data, values: Array) -> Any:
    is_integer = jnp.issubdtype(values.dtype, jnp.integer)
    if is_integer and data.steps is not None and not is_traced((values, data)):
        is_unlabelled = np.asarray(values).reshape(data.n_rows, -1)[:, 0] < 0
        if np.any(is_unlabelled & (np.asarray(data.steps.position) >= 0)):
            raise_for_impossible_step(model, params, data)
    return restore_input_layout(data, values, -1 if is_integer else 0)


@public_call
def forecast(
    model: Model,
    params: PyTree,
    data: Any,
    n_steps: int,
    *,
    covariates: Any = None,
    trials: Any = None,
) -> PyTree:
    """Return predictions for the `n_steps` steps that follow each sequence of `data`.

    `covariates` and `trials` describe the new steps. These arguments and the returned arrays have
    shape ``(n_steps, ...)`` for one sequence, and ``(sequences, n_steps, ...)`` for a list, a batch
    or data with `lengths`.
    """
    data, n_steps = validate_data(model, data), check_count(n_steps, "n_steps", minimum=1)
    sequence_count, layout = data.sequence_steps.count, get_input_layout(data)
    shape = (sequence_count, n_steps) if layout is None or layout.has_sequence_axis else (n_steps,)
    all_missing = np.full((*shape, data.x.shape[1]), np.nan, data.x.dtype)
    future = as_data(flatten_sequences(Data(all_missing, covariates=covariates, trials=trials)))
    check_covariate_categories(future.headers)
    for name in ("covariates", "trials"):
        past_shape, future_shape = (np.shape(getattr(part, name))[1:] for part in (data, future))
        if past_shape != future_shape and (
            name == "covariates" or not (past_shape and future_shape)
        ):
            raise ValueError(
                f"Give {name}= with the columns that the data have, for each new step."
            )
    may_pad = sequence_count == 1  # Padding would add empty sequences to several.
    predictions = call(
        call_method, model, params, data, future, may_pad=may_pad, method=Prediction.forecast
    )
    if not is_traced(predictions):
        nan_counts = sum(
            np.isnan(leaf).reshape(sequence_count, -1).any(axis=1)
            for leaf in jax.tree.leaves(predictions)
        )
        if np.any(nan_counts):
            raise_for_impossible_step(model, params, data)
            raise ValueError(
                f"sequence {np.flatnonzero(nan_counts)[0]} has nothing to forecast from: it has no "
                "steps to explain, or an autoregression has a missing value in its last steps."
            )
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), predictions)


@public_call
def score_samples(model: Model, params: PyTree, data: Any) -> Array:
    """Return the unweighted log-density of each row, or of each step given the earlier steps."""
    data = validate_data(model, data)
    return restore_input_layout(data, map_rows(Prediction.score_samples, model, params, data))


@public_call
def sample(
    model: Model, params: PyTree, key: Array, n: int, *, covariates: Any = None, trials: Any = None
) -> tuple[Array, PyTree]:
    """Draw `n` rows or steps and their latent variables, given any `covariates` and `trials`."""
    check_key(key)
    n = check_count(n, "n", minimum=0)
    if covariates is None and trials is None:
        return call(_sample, model, params, NO_DATA, key, n=n)
    dtype = jax.tree.leaves(validate_params(model, params, None))[0].dtype
    placeholder = np.zeros((n, *np.shape(trials)[1:]), dtype)
    check_fields(
        model, conditioning_data := as_data(Data(placeholder, covariates=covariates, trials=trials))
    )
    return call(_sample_given, model, params, NO_DATA, key, conditioning_data)


@public_call
def with_weak_prior(model: Model, data: Any) -> Model:
    """Return `model` with weak conjugate priors, scaled to `data`, replacing any existing ones."""
    data = pad_data(model, validate_data(model, data))
    # Copy, so that the column names are set on a new object. Block, so that no computation on the
    # caller's array is pending.
    model_with_prior = require_method(model, WeakPrior.with_weak_prior)(data)
    return copy.copy(jax.block_until_ready(model_with_prior))


@public_call
def flatten(model: Model, params: PyTree, *, fixed: FixedNames = ()) -> Array:
    """Return the `params` not in `fixed` as one unconstrained vector.

    The vector is intended for external optimisers and samplers.
    """
    return call(_flatten, model, params, NO_DATA, fixed=fixed)


@public_call
def unflatten(model: Model, vector: Any, like: PyTree, *, fixed: FixedNames = ()) -> PyTree:
    """Return the parameters at `vector`; the inverse of `flatten`.

    `like` gives the shapes, and the values of the parameters named in `fixed`.
    """
    return call(_unflatten, model, like, NO_DATA, jnp.asarray(vector), fixed=fixed)


def _flatten(model: Model, params: PyTree, data: None, fixed: Fixed) -> Array:
    return to_free_vector(model, params, fixed)


def _unflatten(model: Model, like: PyTree, data: None, vector: Array, fixed: Fixed) -> PyTree:
    return from_free_vector(model, like, vector, fixed)


@compiled()
def _init(problem: Problem, key: Array) -> tuple[PyTree, dict[str, Array]]:
    return problem.model.geometry.to_external(draw_start(problem, key)), find_fit_violations(
        problem.model, problem.data
    )


def _m_step(model: Model, params: PyTree, data: None, stats: PyTree, fixed: Fixed) -> PyTree:
    return maximize(model, params, stats, fixed)


def _em_step(model: Model, params: PyTree, data: Data, fixed: Fixed) -> PyTree:
    return Problem(model, data, fixed).em_step(params)[2]


def _sample(model: Model, params: PyTree, data: None, key: Array, n: int) -> tuple[Array, PyTree]:
    return model.sample(params, key, n)


def _sample_given(
    model: Model, params: PyTree, data: None, key: Array, conditioning_data: Data
) -> tuple[Array, PyTree]:
    purpose = "to sample with covariates or trials"
    return require_method(model, Prediction.sample_given, purpose)(params, key, conditioning_data)
