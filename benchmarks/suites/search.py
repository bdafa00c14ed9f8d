"""How often the default search finds the best maximum. Nothing here is timed."""

import itertools
import warnings

import numpy as np
from timing import in_fresh_process, table

MAX_REAL_ROW_COUNT = 256
STATSMODELS_COLUMNS = {
    "ccard": ["AVGEXP", "AGE", "INCOME", "INCOMESQ"],
    "danish_data": ["lrm", "lry", "lpy", "ibo"],
    "elnino": ["JAN", "APR", "JUL", "OCT"],
    "fertility": ["1970", "1980", "1990", "2000"],
    "grunfeld": ["invest", "value", "capital", "year"],
    "macrodata": ["tbilrate", "unemp", "infl", "m1"],
    "modechoice": ["invc", "invt", "gc", "hinc"],
    "star98": ["LOWINC", "PERASIAN", "PERBLACK", "PERHISP"],
    "statecrime": ["violent", "murder", "hs_grad", "poverty"],
}
# Components, columns, rows and covariance.
MANY_CLUSTERS = [(64, 2, 8000, "full"), (128, 8, 16000, "diagonal"), (256, 2, 30000, "spherical")]
GRID = list(itertools.product(["mixture", "HMM"], [500, 5000, 100_000]))


def load_real_data():
    """Return twelve data sets of four columns, none of which the search was tuned on."""
    from sklearn import datasets
    from statsmodels import datasets as statsmodels_datasets

    arrays = {
        "wine": datasets.load_wine().data[:, :4],
        "breast cancer": datasets.load_breast_cancer().data[:, [0, 1, 4, 5]],
        "diabetes": datasets.load_diabetes().data[:, 2:6],
    }
    for name, columns in STATSMODELS_COLUMNS.items():
        frame = getattr(statsmodels_datasets, name).load_pandas().data
        arrays[name] = frame[columns].dropna().to_numpy(float)
    return {name: x[:MAX_REAL_ROW_COUNT] for name, x in arrays.items()}


def fit_from_seed(model, data, seed, **options):
    import jax

    import jaxem

    with warnings.catch_warnings(action="ignore", category=jaxem.FitWarning):
        return jaxem.fit(model, data, key=jax.random.key(seed), **options)


def get_score(result):
    """Return the objective by which valid fits are ranked, or −∞ if `result` is not valid."""
    is_valid = result.converged and not result.flags.spurious.any()
    return float(result.objective - result.excess_log_likelihood) if is_valid else -np.inf


def compare_with_restarts(component_count, seed_count=2):
    """Return the default's scores less the best of 2,000 restarts, by data set and seed."""
    import jaxem

    warnings.simplefilter("ignore")
    model, differences = jaxem.Mixture(jaxem.families.Gaussian(), component_count), []
    for x in load_real_data().values():
        weights = np.arange(MAX_REAL_ROW_COUNT) < len(x)
        data = jaxem.Data(np.resize(x, (MAX_REAL_ROW_COUNT, 4)), weights=1.0 * weights)
        best = fit_from_seed(model, data, 99, n_restarts=2000, max_iter=300, tol=0.003)
        reference = get_score(jaxem.fit(model, data, init=best.params))
        differences.append(
            [get_score(fit_from_seed(model, data, seed)) - reference for seed in range(seed_count)]
        )
    return np.array(differences)


def report_real_data(rows=None):
    def measure_row(component_count):
        differences = in_fresh_process(compare_with_restarts, component_count, dtype="float32")
        counts = np.sum(differences > -0.01), np.sum(differences > 0.01)
        return component_count, differences.size, *counts, f"{-differences.min():.1f}"

    header = ["K", "fits", "as high as 2,000 restarts", "higher", "worst shortfall, nats"]
    table(header, (measure_row(3 + index) for index in rows or range(4)))


def count_missed_clusters(shape, seed_count=7):
    """Return the missed clusters of each fit. They lie on a grid, 12 standard deviations apart."""
    import jaxem

    k, d, n, covariance = shape
    model, counts = jaxem.Mixture(jaxem.families.Gaussian(covariance), k), []
    for seed in range(seed_count):
        rng, side = np.random.default_rng(seed), int(np.ceil(k ** (1 / d)))
        cells = np.unravel_index(rng.choice(side**d, k, replace=False), (side,) * d)
        centres = 12 * np.transpose(cells) + rng.uniform(-1, 1, (k, d))
        weights = rng.lognormal(size=k)
        labels = np.r_[np.arange(20 * k) % k, rng.choice(k, n - 20 * k, p=weights / weights.sum())]
        x = centres[labels] + rng.standard_normal((n, d))
        means = np.asarray(fit_from_seed(model, x, seed).params.components.means)
        distances = np.linalg.norm(centres[:, None] - means[None], axis=2)
        counts.append(int(np.sum(distances.min(axis=1) > 3)))
    return counts


def report_many_clusters(rows=None):
    def measure_row(shape):
        counts = in_fresh_process(count_missed_clusters, shape, dtype="float32")
        return "K={}, {} columns, {} rows, {}".format(*shape), len(counts), counts.count(0)

    shapes = [MANY_CLUSTERS[index] for index in rows or range(len(MANY_CLUSTERS))]
    table(["problem", "fits", "with every cluster"], map(measure_row, shapes))


def simulate(kind, row_count, distance, weights, rng):
    """Return a model of three Gaussians about `distance` apart, data, and the true parameters."""
    import jaxem

    means = distance * (np.array([[0, 0], [1, 0], [0.5, 0.87]]) + rng.normal(0, 0.15, (3, 2)))
    components = jaxem.families.GaussianParams(means, np.tile(np.eye(2), (3, 1, 1)))
    labels, family = rng.choice(3, row_count, p=weights), jaxem.families.Gaussian()
    if kind == "mixture":
        model, params = jaxem.Mixture(family, 3), jaxem.MixtureParams(weights, components)
    else:
        labels = labels[np.cumsum(rng.random(row_count) < 0.05)]
        transitions = 0.95 * np.eye(3) + 0.05 * weights[None]
        model, params = jaxem.HMM(family, 3), jaxem.HMMParams(weights, transitions, components)
    return model, means[labels] + rng.standard_normal((row_count, 2)), params


def compare_with_truth(kind, row_count, seed_count=2):
    """Return the default's log-likelihood less that from the true parameters, and the peer's."""
    from hmmlearn.hmm import GaussianHMM
    from sklearn.mixture import GaussianMixture

    import jaxem

    warnings.simplefilter("ignore")
    differences, all_weights = [], np.array([[1, 1, 1], [24, 5, 1]]) / np.array([[3], [30]])
    for distance, weights, seed in itertools.product([1, 2, 4], all_weights, range(seed_count)):
        model, x, params = simulate(kind, row_count, distance, weights, np.random.default_rng(seed))
        from_truth = get_score(jaxem.fit(model, x, init=params))
        if kind == "mixture":
            peer = row_count * GaussianMixture(3, random_state=seed).fit(x).score(x)
        else:
            peer = GaussianHMM(3, "full", random_state=seed).fit(x).score(x)
        differences.append(get_score(fit_from_seed(model, x, seed)) - np.array([from_truth, peer]))
    return np.array(differences)


def report_grid(rows=None):
    def measure_row(case):
        differences = in_fresh_process(compare_with_truth, *case, dtype="float32")
        return *case, len(differences), *np.sum(~(differences > np.array([[-1, -0.05]])), axis=0)

    header = ["model", "rows", "fits", "over 1 nat below the true start", "below the peer"]
    table(header, (measure_row(GRID[index]) for index in rows or range(len(GRID))))
