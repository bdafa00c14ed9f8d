import numpy as np
import pytest
from scipy import special, stats
from support import POISSON_MIXTURE, key

import jaxem
from jaxem.families import PoissonParams


def counts(rates, n=200):
    rng = np.random.default_rng(0)
    return rng.poisson(np.asarray(rates)[rng.integers(2, size=n)])


@pytest.mark.parametrize("scale", [1, 10, 1e6])
def test_densities_match_scipy_for_counts_of_any_size(scale, dtype):
    rates = (scale + np.sqrt(scale) * np.array([[0, 2], [3, -0.5]])).astype(dtype)
    x, params = counts(rates), jaxem.MixtureParams([0.3, 0.7], PoissonParams(rates))
    joint = stats.poisson.logpmf(x[:, None], rates.astype(float)).sum(axis=2) + np.log([0.3, 0.7])
    actual = jaxem.score_samples(POISSON_MIXTURE, params, x)
    np.testing.assert_allclose(
        actual, special.logsumexp(joint, axis=1), 1e-4 if dtype == np.float32 else 1e-8
    )


def test_zero_rate_is_flagged_at_bound():
    x = counts([[0, 2], [9, 30]])
    result = jaxem.fit(POISSON_MIXTURE, x, key=key(), n_restarts=2)
    assert result.converged
    assert result.flags.at_bound.tolist() == [True, False]
    assert jaxem.classify_stationary_point(POISSON_MIXTURE, result.params, x).kind == "boundary"
    errors = jaxem.standard_errors(POISSON_MIXTURE, result.params, x).components.rates
    expected = np.sqrt(result.params.components.rates / (200 * result.params.weights[:, None]))
    np.testing.assert_allclose(errors, np.where([[1, 0], [0, 0]], np.nan, expected), 1e-3)
