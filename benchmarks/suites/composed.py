"""GLM mixtures, input-driven HMMs, mixed models and dynamic factors, beside their usual packages.

Both sides fit the same simulated data in float64, from the same start wherever the peer takes one.
"""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from peers.r_packages import time_r_package
from scipy import special, stats
from timing import best_time, in_fresh_process, table

from suites.iteration import PEER_PYTHON

# A peer has finished when it is within this many nats of jaxem.
MARGIN = 0.05


def simulate_states(rng, transitions):
    """Return a path whose step t follows `transitions[t]`, shape ``(steps, K, K)``."""
    thresholds, draws = transitions.cumsum(axis=2), rng.random(len(transitions))
    path = np.zeros(len(transitions), int)
    for t in range(1, len(path)):
        path[t] = np.searchsorted(thresholds[t, path[t - 1], :-1], draws[t])
    return path


def build_frame(y, covariates, **columns):
    return pd.DataFrame({"y": y, **{f"u{j}": u for j, u in enumerate(covariates.T)}, **columns})


def find_first_time(log_likelihoods, seconds, target):
    """Return the share of a run's `seconds` in which it reached `target`, and its value there."""
    reached = np.flatnonzero(np.asarray(log_likelihoods) >= target)
    count = reached[0] if len(reached) else len(log_likelihoods) - 1
    return seconds * count / len(log_likelihoods), float(log_likelihoods[count])


class GLMMixture:
    title, peer = "Poisson GLM mixture, 50000 rows, 3 covariates, K=3", "flexmix"

    def __init__(self):
        rng = np.random.default_rng(0)
        self.covariates = rng.standard_normal((50000, 3))
        self.design = np.column_stack([np.ones(50000), self.covariates])
        truth = np.array([[0.5, 0.6, -0.3, 0], [1.5, -0.4, 0.3, 0.2], [2.5, 0.1, 0, -0.4]])
        self.y = rng.poisson(np.exp(np.sum(truth[rng.integers(3, size=50000)] * self.design, 1)))
        self.start = truth + 0.2 * rng.standard_normal(truth.shape)

    def build_call(self, jaxem):
        model = jaxem.Mixture(jaxem.families.GLM("poisson"), 3)
        start = jaxem.MixtureParams(np.full(3, 1 / 3), jaxem.families.GLMParams(self.start))
        return model, jaxem.Data(self.y, covariates=self.covariates), start, ()

    def time_peer(self, target):
        log_densities = stats.poisson.logpmf(self.y, np.exp(self.start @ self.design.T))
        posterior = {f"q{k}": q for k, q in enumerate(special.softmax(log_densities, axis=0))}
        return time_r_package("flexmix", build_frame(self.y, self.covariates, **posterior), target)


class InputDrivenHMM:
    title, peer = "HMM with logistic transitions, 20000 steps, 2 covariates, K=3", "depmixS4"

    def __init__(self):
        rng = np.random.default_rng(0)
        self.covariates = rng.standard_normal((20000, 2))
        log_odds = 2.5 * np.eye(3) + np.inner(self.covariates, 0.7 * rng.normal(size=(3, 3, 2)))
        path = simulate_states(rng, special.softmax(log_odds, axis=2))
        self.y = 2.5 * (path - 1) + rng.standard_normal(20000)

    def build_call(self, jaxem):
        model = jaxem.HMM(
            jaxem.families.Gaussian("spherical"), 3, transition_model=jaxem.Logistic()
        )
        emissions = jaxem.families.GaussianParams([[-2], [0.5], [2]], np.full(3, 1.5**2))
        start = jaxem.HMMParams(
            np.full(3, 1 / 3), jaxem.LogisticParams(np.zeros((3, 3, 3))), emissions
        )
        return model, jaxem.Data(self.y, covariates=self.covariates), start, ()

    def time_peer(self, target):
        frame = build_frame(self.y, np.roll(self.covariates, -1, axis=0))
        return time_r_package("depmixS4", frame, target)


class GLMHMM:
    title, peer = "Bernoulli GLM-HMM, 50000 steps, 3 covariates, K=3", "dynamax"

    def __init__(self):
        rng = np.random.default_rng(0)
        self.covariates = rng.standard_normal((50000, 3))
        truth = np.array([[0, 3, 0.2, 0], [-1.5, 0.5, 0, 1], [1.5, 0.5, -1, 0]])
        path = simulate_states(rng, np.broadcast_to(0.01 + 0.97 * np.eye(3), (50000, 3, 3)))
        log_odds = truth[path, 0] + np.sum(truth[path, 1:] * self.covariates, axis=1)
        self.y = 1.0 * (rng.random(50000) < special.expit(log_odds))
        self.start = np.full(3, 1 / 3), 0.05 + 0.85 * np.eye(3), truth / 2

    def build_call(self, jaxem):
        model = jaxem.HMM(jaxem.families.GLM("bernoulli"), 3)
        start = jaxem.HMMParams(*self.start[:2], jaxem.families.GLMParams(self.start[2]))
        return model, jaxem.Data(self.y, covariates=self.covariates), start, ()

    def time_peer(self, target):
        import jax
        from dynamax.hidden_markov_model import LogisticRegressionHMM

        flat = 1 + 1e-9  # Concentrations that add no prior.
        model = LogisticRegressionHMM(3, 3, flat, flat)
        initial, transitions, coefficients = map(jax.numpy.asarray, self.start)
        params, properties = model.initialize(
            jax.random.key(0),
            initial_probs=initial,
            transition_matrix=transitions,
            emission_weights=coefficients[:, 1:],
            emission_biases=coefficients[:, 0],
        )

        @jax.jit
        def run(params, y, inputs):
            return model.fit_em(params, properties, y, inputs, num_iters=40, verbose=False)[1]

        arguments = params, self.y, self.covariates
        program = run.lower(*arguments).compile()
        start = time.perf_counter()
        objectives = np.asarray(program(*arguments))
        return find_first_time(
            objectives - model.log_prior(params), time.perf_counter() - start, target
        )


class GMMHMM:
    title, peer = "GMM-HMM, 50000 × 4, K=3, 3 diagonal components each", "hmmlearn"

    def __init__(self):
        rng = np.random.default_rng(0)
        means = 2 * rng.standard_normal((3, 3, 4))
        path = simulate_states(rng, np.broadcast_to(0.03 + 0.91 * np.eye(3), (50000, 3, 3)))
        self.x = means[path, rng.integers(3, size=50000)] + rng.standard_normal((50000, 4))
        chain = np.full(3, 1 / 3), 0.1 + 0.7 * np.eye(3), np.full((3, 3), 1 / 3)
        self.start = (
            *chain,
            means + 0.7 * rng.standard_normal(means.shape),
            np.full(means.shape, 2.0),
        )

    def build_call(self, jaxem):
        families, (initial, transitions, weights, *moments) = jaxem.families, self.start
        model = jaxem.HMM(families.Submixture(families.Gaussian("diagonal"), 3), 3)
        emissions = families.SubmixtureParams(weights, families.GaussianParams(*moments))
        return model, jaxem.Data(self.x), jaxem.HMMParams(initial, transitions, emissions), ()

    def time_peer(self, target):
        from hmmlearn import hmm

        options = {"n_iter": 60, "tol": 1e-3, "init_params": "", "implementation": "scaling"}
        peer = hmm.GMMHMM(3, 3, min_covar=0, covars_prior=-1.5, covars_weight=0, **options)
        names = "startprob_", "transmat_", "weights_", "means_", "covars_"
        vars(peer).update(zip(names, map(np.copy, self.start), strict=True))
        start = time.perf_counter()
        peer.fit(self.x)
        return find_first_time(list(peer.monitor_.history), time.perf_counter() - start, target)


def compute_log_conditional(params, x, z, covariates):
    import jax

    log_odds = params["intercept"] + covariates @ params["slopes"] + z[0]
    return jax.nn.log_sigmoid((2 * x[0] - 1) * log_odds)


def compute_log_latent(params, z):
    import jax

    return jax.scipy.stats.norm.logpdf(z[0], 0, params["sd"])


def draw_mixed_start(data, key):
    import jax

    return {"intercept": 0.0, "slopes": 0.1 * jax.random.normal(key, (3,)), "sd": 1.0}


class MixedLogit:
    title, peer = "Logit with random intercepts, 50000 rows, 5000 groups, 9 nodes", "lme4"

    def __init__(self):
        rng = np.random.default_rng(0)
        self.covariates = rng.standard_normal((50000, 3))
        self.groups = rng.choice(5000, 50000, p=rng.dirichlet(np.full(5000, 3)))
        effects = 0.8 * rng.standard_normal(5000)[self.groups]
        log_odds = self.covariates @ [0.8, -0.5, 0.2] - 0.5 + effects
        self.y = 1 * (rng.random(50000) < special.expit(log_odds))

    def build_call(self, jaxem):
        model = jaxem.ContinuousLatent.from_conditional(
            compute_log_conditional,
            compute_log_latent,
            1,
            {"sd": "positive"},
            start=draw_mixed_start,
            integrator=jaxem.Quadrature(9),
        )
        start = {"intercept": 0.0, "slopes": np.zeros(3), "sd": 1.0}
        return model, jaxem.Data(self.y, covariates=self.covariates, groups=self.groups), start, ()

    def time_peer(self, target):
        return time_r_package(
            "lme4", build_frame(self.y, self.covariates, group=self.groups), target
        )


class DynamicFactors:
    title, peer = "Dynamic factors, 5000 × 12, 2 factors, half the loadings zero", "statsmodels"

    def __init__(self):
        rng = np.random.default_rng(0)
        self.pattern = np.kron(np.eye(2), np.ones((6, 1)))
        factors, transitions = rng.standard_normal((5000, 2)), np.array([[0.7, 0.2], [-0.1, 0.5]])
        for t in range(1, 5000):
            factors[t] += transitions @ factors[t - 1]
        loadings = self.pattern * rng.uniform(0.5, 1.5, (12, 2))
        self.x = factors @ loadings.T + rng.standard_normal((5000, 12))

    def build_call(self, jaxem):
        model = jaxem.LinearGaussianSSM(
            2,
            emission_noise="diagonal",
            known={"transitions.covariance": np.eye(2), "emissions.offset": None},
            initial_distribution="stationary",
        )
        equations = jaxem.Equation(0.3 * np.eye(2)), jaxem.Equation(self.pattern, np.full(12, 2.0))
        start = jaxem.SSMParams(jaxem.Initial(), *equations)
        return model, jaxem.Data(self.x), start, {"emissions.matrix": self.pattern == 0}

    def time_peer(self, target):
        from statsmodels.tsa.statespace.dynamic_factor import DynamicFactor

        warnings.simplefilter("ignore")
        peer = DynamicFactor(self.x, k_factors=2, factor_order=1)
        values = np.concatenate([self.pattern.ravel(), np.full(12, 2.0), [0.3, 0, 0, 0.3]])
        is_free = np.append(self.pattern.ravel() != 0, np.ones(16, bool))
        for factor in 10.0 ** np.arange(10, 3, -1):
            start = time.perf_counter()
            with peer.fix_params(dict.fromkeys(np.array(peer.param_names)[~is_free], 0)):
                params = peer.fit(
                    values[is_free], maxiter=1000, factr=factor, disp=False, return_params=True
                )
                seconds = time.perf_counter() - start
                if (value := peer.loglike(params, includes_fixed=True)) >= target:
                    break
        return seconds, value


PROBLEMS = [GLMMixture, InputDrivenHMM, GLMHMM, GMMHMM, MixedLogit, DynamicFactors]


def time_fit(problem):
    """Return the seconds of a first fit and of a warm one, and the log-likelihood."""
    import jaxem

    model, data, init, fixed = problem().build_call(jaxem)

    def run():
        return float(jaxem.fit(model, data, init=init, fixed=fixed, tol=MARGIN / 10).log_likelihood)

    start = time.perf_counter()
    run()
    return time.perf_counter() - start, *best_time(run)


def time_peer(problem, target):
    return problem().time_peer(target)


def report_peers(rows=None):
    def measure_row(problem):
        first, warm, value = in_fresh_process(time_fit, problem, dtype="float64")
        python = PEER_PYTHON if problem.peer == "dynamax" else sys.executable
        seconds, peer_value = in_fresh_process(
            time_peer, problem, value - MARGIN, dtype="float64", python=python
        )
        prefix = "> " if peer_value < value - MARGIN else ""
        times = f"{first:.0f}", f"{warm:.3f}", problem.peer, f"{prefix}{seconds:.2f}"
        return problem.title, *times, f"{prefix}{seconds / warm:.1f}", f"{value - peer_value:+.3f}"

    header = ["problem", "first fit, s", "warm, s", "peer", "peer, s", "× peer", "nats higher"]
    table(header, (measure_row(PROBLEMS[index]) for index in rows or range(len(PROBLEMS))))


def time_reference_case(case, directory):
    """Return the seconds of a first and a warm fit from a key, and its excess log-likelihood."""
    import jax
    from reference_models import build_call

    import jaxem

    model, data, init, fixed = build_call(case, pd.read_csv(directory / case["data"]))
    seconds = []
    for seed in range(2):
        start = time.perf_counter()
        result = jaxem.fit(model, data, key=jax.random.key(seed), init=init, fixed=fixed)
        excess = float(result.log_likelihood) - case["loglik"]
        seconds.append(time.perf_counter() - start)
    return *seconds, excess


def report_reference(rows=None):
    def measure_row(name):
        first, warm, excess = in_fresh_process(
            time_reference_case, cases[name], path.parent, dtype="float32"
        )
        return (
            name.replace("_", " "),
            cases[name]["n"],
            f"{first:.0f}",
            f"{warm:.2f}",
            f"{excess:+.3f}",
        )

    if "REFERENCE_FITS" not in os.environ:
        print(
            "Set REFERENCE_FITS to a JSON file of reference fits, as reference_models.py reads.\n"
        )
        return
    cases = json.loads((path := Path(os.environ["REFERENCE_FITS"])).read_text())
    names = [list(cases)[index] for index in rows] if rows else cases
    table(["case", "rows", "first fit, s", "warm, s", "nats higher"], map(measure_row, names))
