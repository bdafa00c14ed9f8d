"""Each injected fault fails the corresponding check of `verify`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FAITHFUL, approx, key, mixture
from support.user_models import ANIMALS, THETA, Linkage, MinimalLinkage

import jaxem
from jaxem.families import Gaussian
from jaxem.testing import check_model

FAULTS = ["unbiased covariance", "ignores mixing weights", "constant dropped", "entropy in bits"]


class FaultyMixture(jaxem.Mixture):
    """A mixture whose fault is a leaf, an index into `FAULTS`, so that all share one program."""

    fault_index: float = -1.0

    def inject_fault(self, name, faulty_value, value):
        return jnp.where(self.fault_index == FAULTS.index(name), faulty_value, value)

    def m_step(self, params, stats):
        new = super().m_step(params, stats)
        factor = self.inject_fault("unbiased covariance", stats.counts / (stats.counts - 1), 1)
        covariances = factor[:, None, None] * new.components.covariances
        return new.replace(components=new.components.replace(covariances=covariances))

    def e_step(self, params, data):
        weights = self.inject_fault("ignores mixing weights", 1 / self.n_components, params.weights)
        stats = super().e_step(params.replace(weights=weights), data)[0]
        constant = self.inject_fault("constant dropped", data.total_weight * np.log(2 * np.pi), 0)
        return stats, super().e_step(params, data)[1] + constant

    def entropy(self, data, q):
        entropy = super().entropy(data, q)
        return self.inject_fault("entropy in bits", entropy / np.log(2), entropy)


def build_faulty_mixture(fault):
    return FaultyMixture(Gaussian(), 3, fault_index=float(FAULTS.index(fault)))


@pytest.mark.parametrize(
    ("fault", "check", "step"),
    [
        ("unbiased covariance", "q_gradient", "M-step"),
        ("ignores mixing weights", "fisher_identity", "E-step"),
        ("constant dropped", "decomposition", "E-step"),
        ("entropy in bits", "decomposition", "entropy"),
    ],
)
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_verify_identifies_injected_fault(fault, check, step, dtype):
    params = jaxem.fit(mixture(3), FAITHFUL, key=key()).params
    assert jaxem.verify(FaultyMixture(Gaussian(), 3), params, FAITHFUL).ok
    report = jaxem.verify(build_faulty_mixture(fault), params, FAITHFUL)
    assert not report.ok
    steps = ("q_gradient", "fisher_identity", "decomposition")
    assert [name for name in steps if not report.passed[name]] == [check]
    assert any("FAILED:" in line and step in line for line in str(report).splitlines())
    with pytest.raises(AssertionError, match=step):
        check_model(build_faulty_mixture(fault), FAITHFUL)


@pytest.mark.slow
def test_residuals_are_invariant_to_units_and_sample_size():
    model = build_faulty_mixture("unbiased covariance")
    params = jaxem.init(model, FAITHFUL, key())
    report = jaxem.verify(model, params, FAITHFUL)
    scaled = FAITHFUL * [1e5, 1e-3] + [0, 7]
    rescaled_report = jaxem.verify(model, jaxem.init(model, scaled, key()), scaled)
    assert rescaled_report.q_gradient == approx(float(report.q_gradient), rel=1e-6)
    assert rescaled_report.fixed_point == approx(float(report.fixed_point), rel=1e-6)
    unscaled_report, upweighted_report = (
        jaxem.verify(Linkage(), 0.5, jaxem.Data(np.arange(4), weights=factor * ANIMALS().weights))
        for factor in (1, 1e4)
    )
    assert upweighted_report.fixed_point == approx(float(unscaled_report.fixed_point), rel=1e-6)
    assert unscaled_report.steps_ok
    assert not unscaled_report.ok


def test_user_model_passes_verify_only_at_maximum(dtype):
    check_model(Linkage(), ANIMALS(), init=0.5)
    assert jaxem.verify(Linkage(), THETA, ANIMALS()).ok
    assert not jaxem.verify(Linkage(), 0.6, ANIMALS()).ok
    assert jaxem.n_parameters(Linkage(), THETA) == 1


def test_check_model_detects_a_prepared_model_that_always_recompiles():
    class Recompiling(Linkage):
        transform: object = jaxem.static(default=None)

        def prepare(self, data):
            return self.replace(transform=lambda x: x)

    with pytest.raises(AssertionError, match="each fit would compile"):
        check_model(Recompiling(), ANIMALS(), init=0.5, n_starts=1)


def test_missing_method_is_reported_by_name():
    with pytest.raises(NotImplementedError, match="MinimalLinkage must define `unconstrain`"):
        jaxem.verify(MinimalLinkage(), THETA, ANIMALS())
    with pytest.raises(NotImplementedError, match="`init`"):
        jaxem.fit(Linkage(), ANIMALS(), key=key())
    with pytest.raises(NotImplementedError, match="`conditional_m_step`"):
        jaxem.fit(Linkage(), ANIMALS(), init=0.5, fixed="")


class NonAdditiveLinkage(Linkage):
    def e_step(self, theta, data):
        stats, total = super().e_step(theta, data)
        return stats, total + (data.n_rows != len(ANIMALS().x)) * 10


class Unweighted(Linkage):
    def e_step(self, theta, data):
        return super().e_step(theta, data.replace(weights=None))


@pytest.mark.slow
def test_check_model_detects_non_additive_rows_and_ignored_weights():
    with pytest.raises(AssertionError, match="does not add over rows"):
        check_model(NonAdditiveLinkage(), ANIMALS(), init=0.5)
    with pytest.raises(AssertionError, match="by its weight"):
        check_model(Unweighted(), np.repeat(np.arange(4), 9), init=0.5)


class Abundance(jaxem.Model):
    """Three sources of two symbols. The third source emits neither, so its estimate is 0."""

    def e_step(self, theta, data):
        matrix = jnp.array([[0.7, 0.2, 0], [0.3, 0.8, 0]])
        totals = matrix @ theta
        return theta * (matrix.T @ (data.row_weights / totals)), data.row_weights @ jnp.log(totals)

    def m_step(self, theta, counts):
        return counts / counts.sum()

    def q_function(self, theta, old_theta, data):
        return jax.scipy.special.xlogy(self.e_step(old_theta, data)[0], theta).sum()

    def unconstrain(self, theta):
        return {"log_ratios": jnp.log(theta[1:] / theta[0])}

    def constrain(self, coordinates):
        return jax.nn.softmax(jnp.append(0, coordinates["log_ratios"]))


def test_non_finite_coordinate_is_named_and_no_step_is_blamed():
    report = jaxem.verify(Abundance(), np.array([0.6, 0.4, 0]), jaxem.Data([0, 1], weights=[5, 5]))
    assert not report.ok and report.non_finite["log_ratios"].tolist() == [False, True]
    assert "log_ratios[1]" in repr(report) and "FAILED" not in repr(report)
