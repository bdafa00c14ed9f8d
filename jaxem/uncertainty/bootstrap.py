"""The nonparametric and parametric bootstrap, vectorised over resamples."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.boundary import public_call
from jaxem.core.calls import (
    call_prepared,
    check_key,
    find_fit_violations,
    is_any_violated,
    raise_violations,
    validate_data,
)
from jaxem.core.captions import format_array
from jaxem.core.compilation import RunTime
from jaxem.core.fixed import FixedNames
from jaxem.core.identification import merge_masks
from jaxem.core.model import Model
from jaxem.core.params import Fixed, get_named_leaves
from jaxem.core.problem import Problem
from jaxem.data.arrays import check_count, check_level
from jaxem.data.container import Data
from jaxem.data.sequences import get_unit_weights, is_one_sequence, replace_unit_weights
from jaxem.fitting.driver import Driver, RunBatch
from jaxem.fitting.finalize import score_runs
from jaxem.fitting.fit import check_tolerance, validate_method
from jaxem.fitting.loop import describe_entries, get_batch_width, init_run
from jaxem.fitting.result import Status
from jaxem.methods.base import Method
from jaxem.utils.control import batched_map, is_traced
from jaxem.utils.struct import PyTree, Struct


class Bootstrap(Struct):
    """Fits to resampled data.

    Attributes:
        params: The parameters of each fit along a leading axis, labelled as in the original fit.
        sound: A mask of the valid fits, which alone enter the summaries. A valid fit converged
            with no spurious component, and with no empty component that was not at its bound in
            the original fit.
        unidentified: If the data may not identify some parameters, a mask of those entries. Their
            summaries are NaN.
    """

    params: PyTree
    sound: Array
    unidentified: PyTree = None

    @property
    def _numpy(self) -> Any:
        """The array namespace: NumPy for a bootstrap in float64, which JAX would round."""
        return self.sound.__array_namespace__()

    @property
    def standard_errors(self) -> PyTree:
        """The standard deviation of each parameter over the valid fits."""
        return self._summarize(partial(self._numpy.nanstd, axis=0, ddof=1))

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """Return the lower and upper limits of percentile intervals with coverage `level`."""
        check_level(level)
        low, high = (
            self._summarize(partial(self._numpy.nanquantile, q=q, axis=0))
            for q in ((1 - level) / 2, (1 + level) / 2)
        )
        return low, high

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.sound) != 1:
            return f"Bootstrap(sound={self.sound}, ...)"
        title = f"Bootstrap: {np.sum(self.sound)} of {len(self.sound)} sound; standard errors"
        errors = get_named_leaves(self.standard_errors).items()
        return "\n".join(
            [title, *(f"  {name or 'params'}: {format_array(a)}" for name, a in errors)]
        )

    def _summarize(self, statistic: Callable[[Array], Array]) -> PyTree:
        """Return `statistic` of each leaf over the valid fits; NaN for unidentified entries."""
        where = self._numpy.where

        def summarize_leaf(leaf: Array) -> Array:
            return statistic(where(self.sound.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, np.nan))

        summaries = jax.tree.map(summarize_leaf, self.params)
        if self.unidentified is None:
            return summaries
        return jax.tree.map(lambda mask, a: where(mask, np.nan, a), self.unidentified, summaries)


@public_call
def bootstrap(
    model: Model,
    params: PyTree,
    data: Any,
    key: Array,
    n_samples: int = 500,
    *,
    parametric: bool | None = None,
    method: Method | None = None,
    tol: float = 1e-3,
    max_iter: int = 2000,
    fixed: FixedNames = (),
) -> Bootstrap:
    """Refit the model to `n_samples` resamples of the data, each time starting from `params`.

    Unweighted rows, groups or sequences are drawn with replacement. Weights count as frequencies,
    and each is replaced by a Poisson draw with that mean.

    Args:
        model: The model.
        params: The fit of `model` to `data`.
        data: The data.
        key: A PRNG key.
        n_samples: The number of resamples.
        parametric: Draw the values from the model at `params` instead of resampling. This is the
            default for a single sequence.
        method: The fitting method, as for `fit`.
        tol: The stopping tolerance of each refit, in nats.
        max_iter: The maximum number of steps of each refit.
        fixed: Names of the parameters to hold fixed.

    Returns:
        A `Bootstrap` whose `params` have a leading axis of length `n_samples`.
    """
    check_key(key)
    check_tolerance(tol)
    method = validate_method(model, method)
    n_samples = check_count(n_samples, "n_samples", minimum=1)
    max_iter = check_count(max_iter, "max_iter", minimum=0)
    is_single_sequence = is_one_sequence(data := validate_data(model, data))
    if is_single_sequence and parametric is not None and not parametric:
        raise ValueError("One sequence has nothing to resample; leave parametric out.")
    if (parametric := bool(parametric or is_single_sequence)) and data.censoring is not None:
        raise ValueError("A parametric bootstrap cannot tell when new values would be censored.")
    samples, violations = call_prepared(
        _bootstrap,
        model,
        params,
        data,
        key,
        method,
        tol,
        fixed=fixed,
        may_pad=False,
        run_time=RunTime.LONG,
        parametric=parametric,
        n_samples=n_samples,
        max_iter=max_iter,
    )
    raise_violations(violations)
    return samples


def _bootstrap(
    model: Model,
    params: PyTree,
    data: Data,
    prepared: Model,
    key: Array,
    method: Method,
    tol: Array,
    parametric: bool,
    n_samples: int,
    max_iter: int,
    fixed: Fixed,
) -> tuple[Bootstrap, dict[str, Array]]:
    # Every resample uses the internal coordinates and the start of the original problem.
    original = Problem(prepared, data, fixed, model)
    start, width = prepared.geometry.to_internal(params), 2 * get_batch_width(data)

    init_params = jax.tree.map(lambda leaf: leaf[None], params)
    at_bound = prepared.flags(params, data, fixed).at_bound
    is_stochastic = model.figure == "estimate"

    def refit(key: Array) -> tuple[PyTree, Array]:
        resampled_data = model.simulate(params, key, data) if parametric else _resample(data, key)
        problem = original.replace(
            data=resampled_data, key=jax.random.fold_in(key, 1) if is_stochastic else None
        ).with_reduced_data()
        run = jax.tree.map(lambda leaf: leaf[None], init_run(problem, method, start))
        # A history of capacity 1 records no step.
        run_batch = RunBatch(run, max_iter, describe_entries(problem, run).allocate(1, jnp))
        run = Driver(method, is_concrete=False)(problem, run_batch, tol).runs
        run_scores = score_runs(problem, init_params, run, relabel=False)
        refit_params, flags = jax.tree.map(
            lambda leaf: leaf[0], (run_scores.params, run_scores.flags)
        )
        is_valid = run_scores.is_valid[0] & (run_scores.status[0] == Status.CONVERGED.value)
        if flags.empty is not None:
            # A resample may leave out all the outliers that have a component of their own.
            is_valid &= ~jnp.any(flags.empty if at_bound is None else flags.empty & ~at_bound)
        is_valid &= ~is_any_violated(find_fit_violations(model, problem.data))
        has_fixed_labels = fixed or data.labels is not None
        return refit_params if has_fixed_labels else model.align(
            refit_params, params
        ), is_valid & respects_weights

    log_likelihood, doubled_log_likelihood = (
        model.log_likelihood(params, data.replace_unchecked(weights=factor * data.row_weights))
        for factor in (1, 2)
    )
    respects_weights = parametric | ~(
        jnp.abs(doubled_log_likelihood - 2 * log_likelihood) > 0.01 * jnp.abs(log_likelihood)
    )
    fitted_params, valid_mask = batched_map(refit, jax.random.split(key, n_samples), width)
    reports = model.find_unidentified(params, data, fixed)
    samples = Bootstrap(
        fitted_params, valid_mask, merge_masks(reports, params) if reports else None
    )
    message = "The bootstrap resamples through data.row_weights, which the model's E-step ignores"
    return samples, {message: ~respects_weights}


def _resample(data: Data, key: Array) -> Data:
    weights = get_unit_weights(data)
    if data.steps.weighted if data.steps else data.weights is not None:
        counts = jax.random.poisson(key, weights)
    else:
        indices = jax.random.randint(key, weights.shape, 0, len(weights), np.int32)
        counts = jnp.bincount(indices, length=len(weights))
    return replace_unit_weights(data, counts.astype(data.x.dtype))
