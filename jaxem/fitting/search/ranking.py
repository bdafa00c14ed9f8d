"""Comparisons between the runs of a search."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.fitting.finalize import RunScores
from jaxem.fitting.result import Status


class Tolerances(NamedTuple):
    """The tolerances of a search on one set of rows, in nats.

    Attributes:
        tol: The stopping tolerance.
        margin: The difference below which two optima count as one.
        min_gain: The least improvement that prolongs the search.
    """

    tol: Array
    margin: Array
    min_gain: Array


def get_valid_scores(run_scores: RunScores) -> Array:
    """Return the score of each valid run, and −∞ for the others."""
    return jnp.where(run_scores.is_valid, run_scores.score, -jnp.inf)


def is_winner_invalid(run_scores: RunScores) -> Array:
    """Return whether the data or the fixed parameters violated a constraint at the start."""
    return run_scores.status[run_scores.winner] == Status.INVALID.value


def compute_ranks(scores: Array) -> Array:
    """Return the rank of each entry of `scores`, 0 for the highest, with ties ordered by index."""
    is_earlier = np.tri(len(scores), k=-1, dtype=bool)
    is_ahead = (scores[None] > scores[:, None]) | (is_earlier & (scores[None] == scores[:, None]))
    return jnp.sum(is_ahead, axis=1, dtype=np.int32)


def merge_duplicates(scores: Array, start_counts: Array, margin: Array) -> Array:
    """Return `start_counts`, with each run's count moved to the best run within `margin` of it.

    A run whose score is −∞ keeps its count.
    """
    index = np.arange(len(scores))
    is_same = (jnp.abs(scores[:, None] - scores[None]) <= margin) | (index[:, None] == index[None])
    targets = jnp.argmin(jnp.where(is_same, compute_ranks(scores)[None], len(scores)), axis=1)
    moved_counts = jnp.where(targets[None] == index[:, None], start_counts[None], 0)
    return jnp.sum(moved_counts, axis=1, dtype=np.int32)


def find_best_unperturbed(scores: Array, is_perturbed: Array, count: int) -> Array:
    """Return a mask of the `count` best runs of finite score that did not start from a move."""
    scores = jnp.where(is_perturbed, -jnp.inf, scores)
    return jnp.isfinite(scores) & (compute_ranks(scores) < count)


def find_near_best(scores: Array, tolerances: Tolerances) -> Array:
    """Return a mask of the `scores` that a subsample cannot rank below the highest."""
    return scores > scores.max() - 40 * tolerances.margin - 2 * tolerances.min_gain
