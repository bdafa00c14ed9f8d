"""References for the sequence models: enumeration, textbook recursions and the dense Gaussian."""

import itertools
import json

import numpy as np
from scipy import linalg, special, stats

import jaxem
from jaxem.families import Gaussian, GaussianParams
from support import ROOT

REFERENCE = json.loads((ROOT / "data/sequences.json").read_text())


def hmm(k, covariance="diagonal", **options):
    return jaxem.HMM(Gaussian(covariance), k, **options)


def hmm_params(initial, transitions, means, variance=1.0):
    means = np.asarray(means, float).reshape(len(initial), -1)
    emissions = GaussianParams(means, variance * np.ones_like(means))
    return jaxem.HMMParams(np.asarray(initial, float), np.asarray(transitions, float), emissions)


def random_hmm(seed, k=3, d=2):
    rng = np.random.default_rng(seed)
    rows = rng.dirichlet(np.ones(k), k + 1)
    return hmm_params(rows[0], rows[1:], rng.standard_normal((k, d)), rng.uniform(0.5, 2, (k, d)))


def simulate_regimes(seed=0, n=600, k=2, apart=6.0):
    """Return unit-variance groups in 2-d that follow a persistent Markov chain, and its path."""
    rng = np.random.default_rng(seed)
    path = np.cumsum((rng.random(n) > 0.9) * rng.integers(1, k, n)) % k
    return apart * path[:, None] + rng.standard_normal((n, 2)), path


def compute_emission_log_densities(params, x):
    means, variances = (np.asarray(leaf, float) for leaf in vars(params.emissions).values())
    return np.nansum(stats.norm.logpdf(np.asarray(x, float)[:, None], means, variances**0.5), 2)


def _compute_log_probabilities(params):
    with np.errstate(divide="ignore"):
        return [np.log(np.asarray(p, float)) for p in (params.initial, params.transitions)]


def path_log_joint(params, logs, paths):
    initial, transitions = _compute_log_probabilities(params)
    transition_terms = transitions[paths[:, :-1], paths[:, 1:]].sum(axis=1)
    return initial[paths[:, 0]] + transition_terms + logs[np.arange(len(logs)), paths].sum(axis=1)


def enumerate_paths(params, logs):
    """Return all K^T paths, and ln p(x, z) for each."""
    paths = np.array(list(itertools.product(range(logs.shape[1]), repeat=len(logs))))
    return paths, path_log_joint(params, logs, paths)


def forward_backward(params, logs):
    """Return ln p(x), the marginals and the expected transition counts, in float64 log space."""
    initial, transitions = _compute_log_probabilities(params)
    alpha, beta = np.empty_like(logs), np.zeros_like(logs)
    alpha[0] = initial + logs[0]
    for t in range(1, len(logs)):
        alpha[t] = np.logaddexp.reduce(alpha[t - 1][:, None] + transitions) + logs[t]
        beta[-t - 1] = np.logaddexp.reduce(transitions + logs[-t] + beta[-t], axis=1)
    total = special.logsumexp(alpha[-1])
    pairs = alpha[:-1, :, None] + transitions + (logs + beta)[1:, None] - total
    return total, np.exp(alpha + beta - total), np.exp(pairs).sum(axis=0)


def compute_viterbi_path(params, logs):
    """Return the most probable path, given the emission log-densities `logs`."""
    initial, transitions = _compute_log_probabilities(params)
    scores = [initial + logs[0]]
    for row in logs[1:]:
        scores.append((scores[-1][:, None] + transitions).max(axis=0) + row)
    path = [scores.pop().argmax()]
    for row in reversed(scores):
        path.append((row + transitions[:, path[-1]]).argmax())
    return np.array(path[::-1])


def random_system(seed, k=2, d=3, p=1):
    rng = np.random.default_rng(seed)

    def covariance(size):
        root = rng.standard_normal((size, size))
        return root @ root.T / size + 0.3 * np.eye(size)

    def equation(matrix):
        size = len(matrix)
        inputs = rng.standard_normal((size, p)) if p else None
        return jaxem.Equation(matrix, covariance(size), rng.standard_normal(size), inputs)

    a = 0.9 * np.linalg.qr(rng.standard_normal((k, k)))[0]
    initial = jaxem.Initial(rng.standard_normal(k), covariance(k))
    return jaxem.SSMParams(initial, equation(a), equation(rng.standard_normal((d, k))))


class DenseGaussian:
    """The joint Gaussian of a sequence's states and observations, given the observed values."""

    def __init__(self, params, x, u=None):
        def parts(equation):
            shift = np.zeros((len(x), len(equation.matrix)))
            shift += 0 if equation.offset is None else np.asarray(equation.offset)
            shift += 0 if equation.inputs is None else u @ np.asarray(equation.inputs).T
            noise = np.asarray(equation.covariance, float)
            noise = noise if noise.ndim == 2 else noise * np.eye(shift.shape[1])
            return np.asarray(equation.matrix, float), noise, shift

        (a, q, drift), (c, r, shift), n = parts(params.transitions), parts(params.emissions), len(x)
        drift[0], initial_covariance = params.initial.mean, params.initial.covariance
        noise_to_states = np.linalg.inv(np.eye(n * len(a)) - np.kron(np.eye(n, k=-1), a))
        noise = linalg.block_diag(
            q if initial_covariance is None else initial_covariance, *[q] * (n - 1)
        )
        noise_to_joint = np.vstack([noise_to_states, np.kron(np.eye(n), c) @ noise_to_states])
        mean = noise_to_joint @ drift.ravel() + np.r_[0 * drift.ravel(), shift.ravel()]
        covariance = noise_to_joint @ noise @ noise_to_joint.T + linalg.block_diag(
            0 * noise, *[r] * n
        )
        values = np.r_[np.full(drift.size, np.nan), np.ravel(x)]
        observed, self.k, self.n, self.size = ~np.isnan(values), len(a), n, drift.size
        block = covariance[np.ix_(observed, observed)]
        root = stats.Covariance.from_cholesky(np.linalg.cholesky(block))
        self.log_likelihood = stats.multivariate_normal(mean[observed], root).logpdf(
            values[observed]
        )
        gain = np.linalg.solve(block, covariance[observed]).T
        self.mean = mean + gain @ (values - mean)[observed]
        self.covariance = covariance - gain @ covariance[observed]

    @property
    def states(self):
        return self.mean[: self.size], self.covariance[: self.size, : self.size]

    def blocks(self, lag=0):
        """Return Cov(z_t, z_t+lag) for each t."""
        grid, t = self.states[1].reshape(self.n, self.k, self.n, self.k), np.arange(self.n - lag)
        return grid[t, :, t + lag]

    @property
    def imputations(self):
        """The conditional mean and variance of each entry of `x`."""
        moments = self.mean, np.diag(self.covariance)
        return [moment[self.size :].reshape(self.n, -1) for moment in moments]
