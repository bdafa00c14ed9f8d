"""Problems on which plain EM is slow, and easy ones, each with starts that all methods share."""

from pathlib import Path

import numpy as np

DATA = Path(__file__).parents[1] / "data"


def load(name, columns=None):
    return np.loadtxt(DATA / f"{name}.csv", delimiter=",", skiprows=1, usecols=columns)


def gaussians(n, d, k, distance, covariance="full", seed=0):
    """Unit Gaussians whose means lie about `distance` apart."""
    import jaxem

    rng = np.random.default_rng(seed)
    means = np.linalg.qr(rng.standard_normal((max(d, k), k)))[0].T[:, :d] * distance / np.sqrt(2)
    means = distance * np.arange(k)[:, None] if d == 1 else means * np.sqrt(max(k / d, 1))
    x = means[rng.choice(k, n, p=rng.dirichlet(np.full(k, 10)))] + rng.standard_normal((n, d))
    return jaxem.Mixture(jaxem.families.Gaussian(covariance), k), x


def problems():
    """Yield a name, whether the problem is slow, a model and data."""
    import jaxem
    from jaxem.families import Gaussian, Poisson

    deaths, days = load("death_notices").T
    faithful, iris, rng = load("faithful"), load("iris", range(4)), np.random.default_rng(0)
    plateau = 2.2 * (rng.random(3000) < 0.15) + rng.standard_normal(3000)
    counts = rng.poisson(np.array([[2, 3], [3, 5], [5, 4]])[rng.integers(3, size=2000)])
    yield "death notices", True, jaxem.Mixture(Poisson(), 2), jaxem.Data(deaths, weights=days)
    yield "three Poissons", True, jaxem.Mixture(Poisson(), 3), counts
    yield "plateau", True, jaxem.Mixture(Gaussian(), 2), plateau
    yield "Old Faithful, K=3, tied", True, jaxem.Mixture(Gaussian("tied"), 3), faithful
    yield "2000 × 1, K=3", True, *gaussians(2000, 1, 3, 2.2)
    yield "2000 × 2, K=3", True, *gaussians(2000, 2, 3, 2.0)
    yield "4000 × 3, K=4, spherical", True, *gaussians(4000, 3, 4, 1.8, "spherical")
    yield "10000 × 5, K=3", True, *gaussians(10000, 5, 3, 2.0)
    yield "10000 × 8, K=4, diagonal", True, *gaussians(10000, 8, 4, 1.8, "diagonal")
    yield "10000 × 8, K=4, tied", True, *gaussians(10000, 8, 4, 2.0, "tied")
    yield "Old Faithful, K=2", False, jaxem.Mixture(Gaussian(), 2), faithful
    yield "iris, K=3", False, jaxem.Mixture(Gaussian(), 3), iris
    yield "20000 × 8, K=6", False, *gaussians(20000, 8, 6, 7.0)
