"""Finite-difference checks of a model's steps, which compile far less than `verify` does."""

import jax
import numpy as np

import jaxem
from jaxem.core.calls import validate_data, validate_params
from jaxem.core.params import get_named_leaves

log_prior = jax.jit(lambda model, params: model.log_prior(params))
move = jax.jit(lambda model, params, step: model.geometry.from_local_coordinates(params, step))


class LocalCoordinates:
    """Local coordinates: a map from a flat vector to parameters near `params`."""

    def __init__(self, model, params, fixed=()):
        shapes = jax.eval_shape(model.geometry.to_local_coordinates, params, params)
        self.zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes)
        masks = fixed if isinstance(fixed, dict) else dict.fromkeys(fixed, True)
        unused = get_named_leaves(model.geometry.find_unused(self.zeros))
        self.free = {name: ~(mask | masks.get(name, False)) for name, mask in unused.items()}
        self.size = sum(mask.sum() for mask in self.free.values())
        self.model, self.params = model, params

    def at(self, vector):
        step = jax.tree.map(np.copy, self.zeros)
        for leaf, mask in zip(jax.tree.leaves(step), self.free.values(), strict=True):
            leaf[mask], vector = vector[: mask.sum()], vector[mask.sum() :]
        return move(self.model, self.params, step)


def compute_slopes(function, model, params, fixed=()):
    """Return the central differences of `function` plus the log prior in each free coordinate."""
    coordinates = LocalCoordinates(model, params, fixed)

    def evaluate(step):
        perturbed = coordinates.at(step)
        return float(function(perturbed)) + float(log_prior(model, perturbed))

    steps = 1e-5 * np.eye(coordinates.size)
    return np.array([evaluate(step) - evaluate(-step) for step in steps]) / 2e-5


def assert_step_maximizes_q(model, params, data, fixed=()):
    """Assert Fisher's identity at `params`, and that a float64 EM step maximises Q.

    The tolerance on each slope is that of `verify`, 1e-7 for each row.
    """
    rows = validate_data(model, data)
    params, tolerance = validate_params(model, params, rows), 1e-7 * rows.n_rows
    new_params = jaxem.em_step(model, params, data, fixed=fixed)

    def compute_q(trial_params):
        return jaxem.q_function(model, trial_params, params, data)

    def compute_log_likelihood(trial_params):
        return jaxem.log_likelihood(model, trial_params, data)

    expected = compute_slopes(compute_log_likelihood, model, params, fixed)
    assert np.abs(expected).max() > 1e4 * tolerance
    actual = compute_slopes(compute_q, model, params, fixed)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
    actual = compute_slopes(compute_q, model, new_params, fixed)
    np.testing.assert_allclose(actual, 0, atol=tolerance)
    old_objective, new_objective = (
        float(compute_log_likelihood(p)) + float(log_prior(model, p)) for p in (params, new_params)
    )
    assert new_objective > old_objective
    for name in fixed:
        np.testing.assert_array_equal(*(get_named_leaves(p)[name] for p in (new_params, params)))
