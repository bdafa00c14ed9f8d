"""Moves on a partition, and the evidence for each component, on data with known clusters."""

import jax
import numpy as np
from scipy import special
from support import approx

from jaxem.algorithms.local_moves import compute_component_evidence
from jaxem.algorithms.merge_split import apply_ranked_moves, compute_separation


def compute_log_joint(x, means):
    return -np.sum((x[None] - means[:, None]) ** 2, axis=2) / 2


def test_ranked_moves_repair_three_errors_at_once():
    rng = np.random.default_rng(0)
    centres = 12.0 * np.indices((4, 3)).reshape(2, -1).T
    groups = np.repeat(np.arange(12), [200, 10, *[60] * 10])
    x = centres[groups] + rng.standard_normal((len(groups), 2))
    # Clusters 1, 4 and 7 have no component, and clusters 9 to 11 have two each.
    means = centres.copy()
    means[[0, 3, 6], 1] += 6
    means[[1, 4, 7]] = centres[9:] + 0.5
    arguments = x, np.ones(len(x)), compute_log_joint(x, means), np.ones(12, bool)
    labels, move_count = jax.jit(apply_ranked_moves)(rng.gumbel(size=len(x)), *arguments)
    assert move_count == 3
    assert len(set(zip(labels.tolist(), groups, strict=True))) == len(set(labels.tolist())) == 12


def test_separation_is_the_classification_likelihood_ratio():
    z = np.random.default_rng(0).standard_normal(20000)
    is_second = np.arange(len(z)) < 2000
    z += 8 * is_second
    sides = np.array([is_second, z > z.mean()], float)
    separations = jax.jit(compute_separation)(z[None], 1 - sides, sides)
    within = np.average([z[is_second].var(), z[~is_second].var()], weights=[1, 9])
    expected = len(z) * (np.log(z.var() / within) / 2 - special.entr([0.1, 0.9]).sum())
    assert separations[0] == approx(expected, rel=1e-3)


def test_evidence_is_negative_only_for_overlapping_components():
    rng = np.random.default_rng(0)
    means = np.array([[0.0], [1.0], [8.0]])
    x = np.repeat(means, 500, axis=0) + rng.standard_normal((1500, 1))
    evidence = jax.jit(compute_component_evidence)(compute_log_joint(x, means), np.ones(1500))
    np.testing.assert_array_equal(np.sign(evidence), [-1, -1, 1])
