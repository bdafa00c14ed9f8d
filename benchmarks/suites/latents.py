"""Factor analysis and variational Bayes beside scikit-learn."""

import warnings

import numpy as np
from problems import Problem
from timing import best_time, in_fresh_process, table

DTYPES = ["float64", "float32"]

# Rows, columns, factors, and the spread of the loadings in units of the noise.
FACTORS = [
    (50_000, 100, 10, 1.0),
    (50_000, 100, 10, 0.3),
    (200, 20_000, 10, 1.0),
    (5000, 600, 20, 0.3),
    (60, 5000, 3, 0.3),
    (300, 12, 3, 1.0),
]

MIXTURES = [
    Problem(131072, 16, 16, steps=11),
    Problem(100003, 2, 8, clusters="separated", steps=11),
    Problem(20011, 40, 24, steps=11),
    Problem(500, 6, 3, steps=41),
]


def factor_data(n, d, q, signal, dtype):
    rng = np.random.default_rng(0)
    common = rng.standard_normal((n, q)) @ rng.normal(0, signal, (q, d))
    return (common + rng.uniform(0.5, 1.5, d) * rng.standard_normal((n, d))).astype(dtype)


def height(x, mean, loadings, noise):
    """The log-likelihood in float64, by Woodbury's identity, for either library."""
    x, mean, loadings, noise = (np.asarray(a, float) for a in (x, mean, loadings, noise))
    y, a = (x - mean) / np.sqrt(noise), loadings / np.sqrt(noise)[:, None]
    root = np.linalg.cholesky(np.eye(a.shape[1]) + a.T @ a)
    distances = np.sum(y**2) - np.sum(np.linalg.solve(root, a.T @ y.T) ** 2)
    logs = np.log(2 * np.pi * noise).sum() + 2 * np.log(np.diag(root)).sum()
    return -(distances + len(x) * logs) / 2


def our_factors(problem, dtype):
    import jax

    import jaxem

    x = factor_data(*problem, dtype)
    model = jaxem.FactorAnalysis(problem[2])
    key = jax.random.key(0)
    seconds, result = best_time(lambda: jax.block_until_ready(jaxem.fit(model, x, key=key)))
    return seconds, height(x, *jax.tree.leaves(result.params))


def their_factors(problem, dtype, svd):
    from sklearn.decomposition import FactorAnalysis

    warnings.simplefilter("ignore")
    x = factor_data(*problem, dtype)
    seconds, fitted = best_time(FactorAnalysis(problem[2], svd_method=svd).fit, x)
    return seconds, height(x, fitted.mean_, fitted.components_.T, fitted.noise_variance_)


def report_factors(rows=None):
    """Whole fits with each library's defaults, and scikit-learn's other SVD."""

    def row(problem, dtype):
        ours, top = in_fresh_process(our_factors, problem, dtype, dtype=dtype)
        theirs = [
            in_fresh_process(their_factors, problem, dtype, svd, dtype=dtype)
            for svd in ("randomized", "lapack")
        ]
        return [
            "{} × {}, q={}, loadings {}".format(*problem),
            dtype,
            f"{1e3 * ours:.1f}",
            *(f"{1e3 * seconds:.0f} ({seconds / ours:.1f}×)" for seconds, _ in theirs),
            f"{top - max(own for _, own in theirs):+.1e}",
        ]

    header = ["problem", "dtype", "jaxem", "scikit-learn, default", "with LAPACK", "nats higher"]
    problems = [FACTORS[i] for i in rows] if rows else FACTORS
    table(header, (row(problem, dtype) for problem in problems for dtype in DTYPES))


def their_mixture(problem, dtype):
    """Seconds for an iteration, q after the first, and the means after the last."""
    from sklearn.mixture import BayesianGaussianMixture

    warnings.simplefilter("ignore")
    x, d, full = problem.draw(dtype)[0], problem.d, problem.covariance == "full"

    def run(steps):
        return BayesianGaussianMixture(
            n_components=problem.k,
            covariance_type="full" if full else "diag",
            weight_concentration_prior_type="dirichlet_distribution",
            mean_prior=np.zeros(d, dtype),
            covariance_prior=np.eye(d, dtype=dtype) if full else np.ones(d, dtype),
            init_params="k-means++",
            reg_covar=0,
            tol=0,
            max_iter=steps,
            random_state=0,
        ).fit(x)

    (short, first), (long, last) = best_time(run, 1), best_time(run, problem.steps)
    q = first.means_, first.covariances_, first.mean_precision_, first.degrees_of_freedom_
    return (long - short) / (problem.steps - 1), (first.weight_concentration_, q), last.means_


def our_mixture(problem, dtype, start):
    import jaxem

    x = problem.draw(dtype)[0]
    prior = jaxem.priors.NormalInverseWishart(0.0, 1.0, problem.d + 0.0, 1.0)
    model = jaxem.VariationalMixture(jaxem.families.Gaussian(problem.covariance, prior), problem.k)
    init = jaxem.VariationalParams(start[0], jaxem.families.GaussianPosterior(*start[1]))

    def run(steps):
        result = jaxem.fit(model, x, init=init, method=jaxem.EM(), tol=0, max_iter=steps)
        return np.asarray(result.params.components.means)

    long, means = best_time(run, problem.steps - 1)
    return (long - best_time(run, 1)[0]) / (problem.steps - 2), means


def report_variational(rows=None):
    """Milliseconds for one iteration, from the same q and under the same priors."""

    def row(problem, dtype):
        theirs, start, expected = in_fresh_process(their_mixture, problem, dtype, dtype=dtype)
        ours, means = in_fresh_process(our_mixture, problem, dtype, start, dtype=dtype)
        times = f"{1e3 * ours:.2f}", f"{1e3 * theirs:.2f}", f"{theirs / ours:.1f}"
        return problem, dtype, *times, f"{np.abs(means - expected).max():.0e}"

    header = ["problem", "dtype", "jaxem", "scikit-learn", "× scikit-learn", "means differ by"]
    problems = [MIXTURES[i] for i in rows] if rows else MIXTURES
    table(header, (row(problem, dtype) for problem in problems for dtype in DTYPES))
