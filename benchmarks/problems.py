"""The benchmark problems: seeded data, and starting parameters that every library shares."""

from dataclasses import dataclass

import numpy as np

# Standard deviation of the true means, in units of a component's own spread.
# Overlapping means lie about 3 apart in any dimension and touching ones 7; separated ones as in
# scikit-learn's make_blobs, whose centres are uniform on (-10, 10).
SPREADS = {
    "overlapping": lambda d: 2.0 / np.sqrt(d),
    "touching": lambda d: 5.0 / np.sqrt(d),
    "separated": lambda d: 20 / np.sqrt(12),
}


@dataclass(frozen=True)
class Problem:
    """A mixture to fit by `steps` plain EM iterations from each of `restarts` starts."""

    n: int
    d: int
    k: int
    covariance: str = "full"
    clusters: str = "overlapping"
    restarts: int = 1
    steps: int = 20

    def __str__(self):
        restarts = f", {self.restarts} restarts" if self.restarts > 1 else ""
        return f"{self.n} × {self.d}, K={self.k}, {self.covariance}, {self.clusters}{restarts}"

    def draw(self, dtype):
        """Return the data, and the weights, means and covariances of each start."""
        rng = np.random.default_rng(0)
        centres = SPREADS[self.clusters](self.d) * rng.standard_normal((self.k, self.d))
        x = centres[rng.integers(self.k, size=self.n)] + rng.standard_normal((self.n, self.d))
        means = centres + 0.5 * rng.standard_normal((self.restarts, self.k, self.d))
        unit = np.eye(self.d) if self.covariance in ("full", "tied") else np.ones(self.d)
        covariances = np.broadcast_to(2 * unit, (self.restarts, self.k, *unit.shape))
        weights = np.full((self.restarts, self.k), 1 / self.k)
        return tuple(np.array(a, dtype, order="C") for a in (x, weights, means, covariances))


PROBLEMS = [
    Problem(131072, 2, 8),
    Problem(131072, 16, 16),
    Problem(32768, 64, 32, steps=10),
    Problem(131072, 64, 128, "diagonal", steps=10),
    Problem(2000, 4, 5, restarts=64, steps=30),
    Problem(100003, 2, 8, clusters="separated"),
    Problem(100003, 16, 16, clusters="separated"),
    Problem(30011, 64, 32, clusters="separated", steps=10),
    Problem(100003, 64, 128, "diagonal", "separated", steps=10),
    Problem(2000, 4, 5, clusters="separated", restarts=64, steps=30),
    Problem(4000, 300, 3, steps=10),
    Problem(5000, 500, 4, "diagonal"),
    Problem(500, 6, 3),
    Problem(30011, 50, 30, "tied", "touching"),
]
