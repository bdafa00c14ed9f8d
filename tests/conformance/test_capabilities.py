"""Every model against every capability. Each test is a cell of the table in the manual."""

import jax
import pytest
from support.capabilities import CHECKS, MONTE_CARLO_MODEL, ONES, UNSUPPORTED
from support.model_cases import CASES

import jaxem


@pytest.mark.slow
@pytest.mark.parametrize("capability", CHECKS)
@pytest.mark.parametrize("name", CASES)
def test_model_supports_or_rejects_capability(name, capability):
    if (name, capability) not in UNSUPPORTED:
        return CHECKS[capability](CASES[name])
    with pytest.raises(ValueError, match=UNSUPPORTED[name, capability][1]):
        CHECKS[capability](CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["FactorAnalysis", "LinearGaussianSSM", "DiscreteLatent", MONTE_CARLO_MODEL]
)
def test_each_kind_of_model_passes_check_model(name):
    """`check_model` treats sums over rows, sequences, per-row statistics and draws differently.

    For every model, the restarts, weights and streaming cells cover what it adds to `verify`.
    """
    jaxem.testing.check_model(CASES[name].model, CASES[name].build_data(ONES), n_starts=2)


@pytest.mark.parametrize("name", ["HMM", "LinearGaussianSSM"])
def test_single_sequence_rejects_sharding_and_streaming(name):
    case, mesh = CASES[name], jax.sharding.Mesh(jax.devices("cpu")[:2], ("rows",))
    with pytest.raises(ValueError, match="One sequence cannot be sharded"):
        jaxem.fit(case.model, case.x[0], key=jax.random.key(0), mesh=mesh)
    with pytest.raises(ValueError, match="One sequence cannot be streamed"):
        jaxem.fit(case.model, jaxem.Stream(case.x[0]), key=jax.random.key(0))
