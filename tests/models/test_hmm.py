"""Hidden Markov models against enumeration, hmmlearn and reference maxima."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from support import assert_trees_close, family_cases, key, load, load_undistributed
from support.sequences import (
    REFERENCE,
    compute_emission_log_densities,
    enumerate_paths,
    forward_backward,
    hmm,
    hmm_params,
    path_log_joint,
    random_hmm,
    simulate_regimes,
)
from support.steps import assert_step_maximizes_q

import jaxem
from jaxem import families, priors
from jaxem.models.hmm.starts import estimate_chain

MODEL, SHORT_SEQUENCE = hmm(3), np.random.default_rng(0).standard_normal((6, 2))
SHORT_SEQUENCE[2], SHORT_SEQUENCE[4, 1] = np.nan, np.nan
BANDED = [[0.7, 0.3, 0], [0, 0.6, 0.4], [0.2, 0, 0.8]]
PARAMS = {
    "dense": random_hmm(1),
    "zeros": random_hmm(1).replace(initial=[0, 1, 0], transitions=BANDED),
}


@pytest.mark.parametrize("params", PARAMS.values(), ids=PARAMS)
def test_short_chains_equal_enumeration(params):
    log_densities = compute_emission_log_densities(params, SHORT_SEQUENCE)
    paths, joint = enumerate_paths(params, log_densities)
    total = special.logsumexp(joint)
    probabilities = special.softmax(joint)
    states = np.eye(3)[paths]
    assert_allclose(jaxem.log_likelihood(MODEL, params, SHORT_SEQUENCE), total, rtol=1e-13)
    assert_array_equal(jaxem.predict(MODEL, params, SHORT_SEQUENCE), paths[joint.argmax()])

    q = jaxem.posterior(MODEL, params, SHORT_SEQUENCE)
    pairs = np.einsum("p,pti,ptj->tij", probabilities, states[:, :-1], states[:, 1:])
    assert_allclose(q.marginals, np.einsum("p,ptk->tk", probabilities, states), atol=1e-13)
    assert_allclose(q.pairwise, pairs, atol=1e-13)
    assert_allclose(
        jaxem.e_step(MODEL, params, SHORT_SEQUENCE)[0].transitions, pairs.sum(0), atol=1e-13
    )
    scores = jaxem.score_samples(MODEL, params, SHORT_SEQUENCE).cumsum()
    for t in range(6):
        prefix_paths, joint = enumerate_paths(params, log_densities[: t + 1])
        assert_allclose(
            q.filtered[t], special.softmax(joint) @ np.eye(3)[prefix_paths[:, -1]], atol=1e-13
        )
        assert_allclose(scores[t], special.logsumexp(joint), rtol=1e-13)


@pytest.mark.parametrize("source", [*PARAMS, "independent", "one path"])
def test_decomposition_equals_enumeration(source):
    params = random_hmm(2)
    paths, joint = enumerate_paths(params, compute_emission_log_densities(params, SHORT_SEQUENCE))
    if source in PARAMS:
        q = jaxem.posterior(MODEL, PARAMS[source], SHORT_SEQUENCE)
        probabilities = special.softmax(
            enumerate_paths(
                PARAMS[source], compute_emission_log_densities(PARAMS[source], SHORT_SEQUENCE)
            )[1]
        )
    else:
        q = np.random.default_rng(0).dirichlet(np.ones(3), 6)
        q = q if source == "independent" else np.eye(3)[q.argmax(axis=1)]
        probabilities = q[np.arange(6), paths].prod(axis=1)
    parts = jaxem.elbo_decomposition(MODEL, params, SHORT_SEQUENCE, q)
    assert_allclose(parts.elbo, probabilities @ joint + stats.entropy(probabilities), rtol=1e-12)
    assert_allclose(parts.kl, stats.entropy(probabilities, special.softmax(joint)), rtol=1e-12)


def test_state_of_negligible_probability_adds_no_entropy():
    params = hmm_params(np.full(3, 1 / 3), np.full((3, 3), 1 / 3), [[0, 0], [0, 1], [20, 0]])
    parts = jaxem.elbo_decomposition(
        MODEL, params, SHORT_SEQUENCE, jaxem.posterior(MODEL, params, SHORT_SEQUENCE)
    )
    total = special.logsumexp(
        enumerate_paths(params, compute_emission_log_densities(params, SHORT_SEQUENCE))[1]
    )
    assert_allclose([parts.elbo, parts.kl], [total, 0], atol=1e-10)


def test_criteria_count_observed_steps_and_the_entropy_of_paths():
    params = PARAMS["zeros"]
    joint = enumerate_paths(params, compute_emission_log_densities(params, SHORT_SEQUENCE))[1]
    bic = (3 + 12) * np.log(5) - 2 * special.logsumexp(joint)
    assert_allclose(jaxem.bic(MODEL, params, SHORT_SEQUENCE), bic)
    assert_allclose(
        jaxem.icl(MODEL, params, SHORT_SEQUENCE), bic + 2 * stats.entropy(special.softmax(joint))
    )


def test_posterior_draws_match_path_probabilities():
    params = PARAMS["zeros"]
    probabilities = special.softmax(
        enumerate_paths(params, compute_emission_log_densities(params, SHORT_SEQUENCE))[1]
    )
    draws = jaxem.sample_posterior(MODEL, params, SHORT_SEQUENCE, key(), 40_000)
    counts = np.bincount(np.asarray(draws) @ 3 ** np.arange(6)[::-1], minlength=3**6)
    assert not counts[probabilities == 0].any()
    assert_allclose(counts / 40_000, probabilities, atol=0.008)


def test_forecasts_and_imputations_equal_enumeration():
    params, longer = PARAMS["dense"], np.vstack([SHORT_SEQUENCE, np.full((2, 2), np.nan)])
    paths, joint = enumerate_paths(params, compute_emission_log_densities(params, longer))
    states = np.einsum("p,ptk->tk", special.softmax(joint), np.eye(3)[paths])
    means, variances = params.emissions.means, params.emissions.covariances
    mean = states @ means
    variance = states @ (variances + means**2) - mean**2
    assert_trees_close(
        jaxem.forecast(MODEL, params, SHORT_SEQUENCE, 2),
        (states[6:], mean[6:], variance[6:]),
        1e-12,
    )
    assert_allclose(
        jaxem.impute(MODEL, params, SHORT_SEQUENCE),
        np.where(np.isnan(SHORT_SEQUENCE), mean[:6], SHORT_SEQUENCE),
    )


def test_samples_follow_the_chain():
    params = PARAMS["zeros"]
    x, path = map(np.asarray, jaxem.sample(MODEL, params, key(), 30_000))
    counts = np.eye(3)[path[:-1]].T @ np.eye(3)[path[1:]]
    assert path[0] == 1
    assert_allclose(counts / counts.sum(axis=1, keepdims=True), BANDED, atol=0.02)
    assert_allclose(
        [x[path == k].mean(axis=0) for k in range(3)], params.emissions.means, atol=0.05
    )


@pytest.mark.parametrize(
    ("covariance", "lengths"),
    [("diagonal", [150, 1, 49]), pytest.param("full", [4000, 1, 999], marks=pytest.mark.slow)],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:hmmlearn")
def test_ten_iterations_match_hmmlearn(covariance, lengths):
    x, start = simulate_regimes(n=sum(lengths), k=3, apart=1.5)[0], random_hmm(3)
    if covariance == "full":
        matrices = start.emissions.covariances[:, None] * np.eye(2)
        start = start.replace(emissions=start.emissions.replace(covariances=matrices))
    peer_options = {"covars_prior": 0, "covars_weight": 0, "init_params": "", "tol": -np.inf}
    peer = GaussianHMM(3, covariance[:4], n_iter=10, **peer_options)
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = jax.tree.leaves(start)
    peer.fit(x, lengths)
    data, options = jaxem.Data(x, lengths=lengths), {"method": jaxem.EM(), "tol": 0, "max_iter": 10}
    result = jaxem.fit(hmm(3, covariance), data, init=start, **options)
    assert_trees_close(
        result.params, (peer.startprob_, peer.transmat_, peer.means_, peer._covars_), 1e-8
    )
    assert_allclose(result.history[:10], peer.monitor_.history, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("geyser_waiting_hmm3", np.float32),
        pytest.param("earthquakes_hmm3", np.float64, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
@pytest.mark.optimized
def test_default_search_reaches_reference_maximum(name, dtype):
    expected, is_count_data = REFERENCE[name], "earthquakes" in name
    x = load_undistributed("earthquakes")["count"] if is_count_data else load("geyser", 0)
    model = jaxem.HMM(families.Poisson() if is_count_data else families.Gaussian(), int(name[-1]))
    results = [jaxem.fit(model, x, key=key(seed)) for seed in range(20)]
    tolerance = 1e-6 if dtype == np.float64 else 1e-3
    reached = [
        r for r in results if r.converged and abs(r.log_likelihood - expected["loglik"]) < tolerance
    ]
    assert len(reached) >= 19
    params = reached[0].params
    assert_allclose(params.transitions, expected["transition"], atol=3e-3)
    leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(params.emissions)]
    assert_allclose(leaves[0], np.ravel(expected["rates" if is_count_data else "means"]), rtol=1e-3)
    log_densities = (
        stats.poisson.logpmf(x[:, None], *leaves)
        if is_count_data
        else stats.norm.logpdf(x[:, None], leaves[0], leaves[1] ** 0.5)
    )
    best = path_log_joint(params, log_densities, np.asarray(jaxem.predict(model, params, x))[None])
    assert_allclose(best, expected["viterbi_log_probability"], atol=100 * tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["censored regression"])
def test_families_match_reference_with_missing_values_weights_and_priors(name):
    case, lengths, weights = family_cases.CASES[name], [100, 60], [2, 0.5]
    fields, family = case.fields(gaps=True) | {"weights": weights}, case.model(prior=True).family
    model = jaxem.HMM(family, 2, priors.Dirichlet(2.0), priors.Dirichlet([[3, 1], [1, 3]]))
    params = jaxem.HMMParams([0.3, 0.7], [[0.6, 0.4], [0.2, 0.8]], case.truth)
    data = jaxem.Data(**fields, lengths=lengths)
    log_densities = case.log_joint(case.params, fields["x"]) - np.log(case.params.weights)
    log_likelihoods = [forward_backward(params, part)[0] for part in np.split(log_densities, [100])]
    assert_allclose(
        jaxem.log_likelihood(model, params, data), np.dot(weights, log_likelihoods), rtol=1e-10
    )
    assert_step_maximizes_q(model, params, data)


def test_prior_pseudocounts_skip_structural_zeros():
    sticky = 1 + 5 * np.eye(3) + 0.5
    model, params = hmm(3, transition_prior=priors.Dirichlet(sticky)), PARAMS["zeros"]
    counts = forward_backward(params, compute_emission_log_densities(params, SHORT_SEQUENCE))[2] + (
        sticky - 1
    ) * (params.transitions > 0)
    assert_allclose(
        jaxem.em_step(model, params, SHORT_SEQUENCE).transitions, counts / counts.sum(1)[:, None]
    )
    rows = zip(params.transitions, sticky, strict=True)
    density = sum(stats.dirichlet.logpdf(p[p > 0], alpha[p > 0]) for p, alpha in rows)
    assert_allclose(model.log_prior(jax.tree.map(jax.numpy.asarray, params)), density)


def test_known_states_restrict_likelihood_to_consistent_paths():
    params, labels = PARAMS["dense"], np.array([-1, 2, 0, -1, -1, 1])
    paths, joint = enumerate_paths(params, compute_emission_log_densities(params, SHORT_SEQUENCE))
    allowed = ((paths == labels) | (labels < 0)).all(axis=1)
    actual = jaxem.log_likelihood(MODEL, params, jaxem.Data(SHORT_SEQUENCE, labels=labels))
    assert_allclose(actual, special.logsumexp(joint[allowed]))


def test_flat_vectors_keep_structural_zeros():
    params = PARAMS["zeros"]
    restored = jaxem.unflatten(MODEL, jaxem.flatten(MODEL, params), params)
    assert_trees_close(restored, params, 1e-12)
    assert_array_equal(restored.transitions == 0, params.transitions == 0)


@pytest.mark.parametrize(
    ("means", "scales", "stay"), [([0, 0, 0], [1, 1.5, 2.5], 250), ([0, 0.3, 0.6], [1, 1, 1], 2500)]
)
@pytest.mark.slow
@pytest.mark.optimized
def test_search_finds_persistent_regimes_with_overlapping_emissions(means, scales, stay):
    rng, path = np.random.default_rng(0), np.arange(40_000) // stay % 3
    x = np.take(means, path) + np.take(scales, path) * rng.standard_normal(40_000)
    transitions = np.eye(3) * (1 - 1 / stay) + np.roll(np.eye(3), 1, axis=1) / stay
    truth = hmm_params([1, 0, 0], transitions, means, np.square(scales)[:, None])
    actual = jaxem.fit(MODEL, x, key=key()).log_likelihood
    assert actual > forward_backward(truth, compute_emission_log_densities(truth, x[:, None]))[0]


@pytest.mark.parametrize("run_length", [2, 500])
def test_initial_transitions_match_run_length_of_partition(run_length):
    """A weakly separated regime is detectable only by its persistence, so a start must keep it."""
    assignments = np.eye(2)[np.arange(2000) // run_length % 2].T
    transitions = jax.jit(estimate_chain)(
        key(), assignments, MODEL.preprocess_data(jaxem.Data(np.zeros(2000)))
    ).transitions
    assert_allclose(1 - np.diag(transitions), 1 / run_length, rtol=0.8)


@pytest.mark.slow
def test_random_starts_keep_the_zeros_of_init():
    order = np.array([3, 0, 4, 1, 5, 2])
    x = np.repeat(4.0 * order, 30) + np.random.default_rng(0).standard_normal(180)
    transitions = 0.5 * (np.eye(6) + np.eye(6, k=1)) + np.diag([0] * 5 + [0.5])
    start = hmm_params(np.eye(6)[0], transitions, np.zeros(6))
    params = jaxem.fit(hmm(6), x, key=key(), init=start, fixed="initial").params
    assert_array_equal(params.transitions == 0, transitions == 0)
    assert_allclose(params.emissions.means[:, 0], 4 * order, atol=0.6)


@pytest.mark.slow
class TestFittingAndInference:
    model, lengths = hmm(2), np.tile([6, 10], 20)
    x = simulate_regimes(n=320, apart=2.0)[0]
    start = hmm_params([0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]], [[0, 0], [2, 2]])

    def fitted(self, **options):
        data = jaxem.Data(self.x, lengths=self.lengths)
        return data, jaxem.fit(self.model, data, init=self.start, **options)

    def scores(self, vector):
        """Return each sequence's log-likelihood; `vector` holds untransformed parameters."""
        first, stay, back = vector[:3]
        params = hmm_params(
            [first, 1 - first],
            [[stay, 1 - stay], [back, 1 - back]],
            vector[3:7],
            vector[7:].reshape(2, 2),
        )
        parts = np.split(
            compute_emission_log_densities(params, self.x), np.cumsum(self.lengths)[:-1]
        )
        return np.array([forward_backward(params, log_densities)[0] for log_densities in parts])

    @staticmethod
    def vector(params):
        return np.r_[
            params.initial[0], params.transitions[:, 0], np.ravel(jax.tree.leaves(params.emissions))
        ]

    def test_em_and_lbfgs_reach_the_default_maximum(self):
        default_result = self.fitted()[1]
        em_result = self.fitted(method=jaxem.EM())[1]
        assert default_result.n_evaluations < em_result.n_evaluations
        for result in (em_result, self.fitted(method=jaxem.Gradient(optax.lbfgs()))[1]):
            assert result.converged
            assert_trees_close(result.params, default_result.params, 1e-5)

    def test_sandwich_and_bootstrap_errors_match_finite_differences(self):
        data, result = self.fitted()
        point, steps = self.vector(result.params), 1e-4 * np.eye(11)

        def slopes(point):
            return np.array([self.scores(point + h) - self.scores(point - h) for h in steps]) / 2e-4

        inverse = np.linalg.inv(
            [(slopes(point - h) - slopes(point + h)).sum(1) / 2e-4 for h in steps]
        )
        influence = inverse @ slopes(point)
        errors = jaxem.standard_errors(self.model, result.params, data, sandwich=True)
        assert_allclose(self.vector(errors), np.linalg.norm(influence, axis=1), rtol=1e-4)
        bootstrap_errors = jaxem.bootstrap(
            self.model, result.params, data, key(), 300, method=jaxem.EM()
        ).standard_errors
        assert_allclose(self.vector(bootstrap_errors), self.vector(errors), rtol=0.3)

    def test_one_sequence_has_no_sandwich_and_no_resampling(self):
        """`families/test_autoregressive.py` tests the parametric bootstrap of one sequence."""
        with pytest.raises(ValueError, match="one sequence"):
            jaxem.standard_errors(self.model, self.start, self.x, sandwich=True)
        with pytest.raises(ValueError, match="nothing to resample"):
            jaxem.bootstrap(self.model, self.start, self.x, key(), parametric=False)

    def test_fit_gradient_on_padded_batch_matches_finite_differences(self):
        batch, lengths = self.x.reshape(20, 16, 2), np.tile([16, 11], 10)
        batch = np.where(np.arange(16)[:, None] < lengths[:, None, None], batch, np.nan)

        @jax.jit
        @partial(jax.value_and_grad, argnums=(0, 1))
        def stay(x, weights):
            data = jaxem.Data(x, weights, lengths)
            result = jaxem.fit(self.model, data, init=self.start, method=jaxem.EM())
            return result.params.transitions[0, 0]

        point = batch, np.ones(20)
        direction = [np.random.default_rng(0).standard_normal(np.shape(a)) for a in point]
        gradients = stay(*point)[1]
        up, down = (
            stay(*(a + h * b for a, b in zip(point, direction, strict=True)))[0]
            for h in (1e-3, -1e-3)
        )
        assert_allclose(
            sum(map(np.vdot, gradients, direction, strict=True)), (up - down) / 2e-3, rtol=1e-2
        )
