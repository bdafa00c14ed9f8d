"""Parameter spaces, and the documented methods of a model that override them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from support import approx, assert_trees_close, make_mixture_params
from support.user_models import ANIMALS, Linkage

import jaxem
from jaxem.geometry import (
    Constrained,
    NonNegative,
    Positive,
    Probability,
    Real,
    Simplex,
    TreeGeometry,
)

GEOMETRY = TreeGeometry(
    mean=Real(),
    scale=Positive(),
    weights=Simplex(),
    counts=TreeGeometry(rate=NonNegative(), zero=Probability()),
    covariance=Constrained("covariance"),
)
PARAMS = {
    "mean": np.array([-3.0]),
    "scale": np.array([0.5]),
    "weights": np.array([0.2, 0.3, 0.5]),
    "counts": {"rate": np.array([4.0]), "zero": np.array([0.1])},
    "covariance": np.array([[4.0]]),
}


class TreeModel(jaxem.Model):
    geometry = GEOMETRY


def test_absolute_coordinates_are_logs_and_logits():
    expected = {
        "mean": np.array([-3.0]),
        "scale": np.log([0.5]),
        "weights": np.log([0.3 / 0.2, 0.5 / 0.2]),
        "counts": {"rate": np.log([4.0]), "zero": special.logit([0.1])},
        "covariance": np.log([2.0]),
    }
    vector = jaxem.flatten(TreeModel(), PARAMS)
    np.testing.assert_allclose(vector, np.concatenate(jax.tree.leaves(expected)))
    assert_trees_close(jaxem.unflatten(TreeModel(), vector, PARAMS), PARAMS, 1e-12)
    assert jaxem.n_parameters(TreeModel(), PARAMS, fixed="counts.rate") == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": np.zeros(1)}, "scale must be positive"),
        ({"weights": np.ones(3)}, "weights must sum to 1"),
        (
            {"counts": {"rate": -np.ones(1), "zero": np.zeros(1)}},
            "counts.rate must not be negative",
        ),
        ({"counts": {"rate": np.zeros(1), "zero": np.full(1, 2.0)}}, "zero must lie between"),
        ({"covariance": -np.ones((1, 1))}, "covariance must be symmetric and positive definite"),
    ],
)
def test_violation_names_its_field(change, message):
    with pytest.raises(ValueError, match=message):
        jaxem.flatten(TreeModel(), PARAMS | change)


def test_fields_of_one_name_are_checked_separately():
    class TwoRates(jaxem.Model):
        geometry = TreeGeometry(a=TreeGeometry(rate=Positive()), b=TreeGeometry(rate=Positive()))

    with pytest.raises(ValueError, match=r"a\.rate must be positive"):
        jaxem.flatten(TwoRates(), {"a": {"rate": -1.0}, "b": {"rate": 1.0}})


@pytest.mark.parametrize(
    ("namespace", "message"),
    [
        ({"geometry": Positive}, "give an instance"),
        ({"geometry": lambda self: Positive()}, "@property"),
        ({"geometry": Positive(), "__annotations__": {"geometry": object}}, "is annotated"),
    ],
)
@pytest.mark.parametrize("base", [jaxem.Model, jaxem.families.Family])
def test_misdeclared_geometry_is_refused(base, namespace, message):
    with pytest.raises(TypeError, match=message):
        type("Misdeclared", (base,), namespace)


def test_censoring_is_refused_by_a_family_with_its_own_data_checks():
    class UncheckedPoisson(jaxem.families.Poisson):
        def data_violations(self, data):
            return {}

    params = jaxem.MixtureParams([1.0], jaxem.families.PoissonParams([2.0]))
    with pytest.raises(ValueError, match="is censored"):
        jaxem.log_likelihood(
            jaxem.Mixture(UncheckedPoisson(), 1), params, jaxem.Data([1, 2], censoring=[0, 1])
        )


def test_field_without_a_geometry_is_refused():
    with pytest.raises(ValueError, match=r"TreeGeometry has the fields .* but the parameters have"):
        jaxem.flatten(TreeModel(), PARAMS | {"extra": np.ones(1)})


def test_overridden_methods_take_precedence_over_the_geometry():
    class RestrictedMixture(jaxem.Mixture):
        def n_symmetries(self, params, fixed):
            return 1

        def absent(self, params):
            return super().absent(params).replace(weights=np.array([True]))

        def violations(self, params):
            return {"means must be positive": jnp.any(params.components.means <= 0)}

    model, params = RestrictedMixture(jaxem.families.Gaussian(), 2), make_mixture_params([[0], [1]])
    assert jaxem.n_parameters(model, params) == 5 - 2
    with pytest.raises(ValueError, match="means must be positive"):
        jaxem.flatten(model, params)


def test_collapsed_and_canonical_affect_the_result():
    class StoppedLinkage(Linkage):
        def collapsed(self, theta, fixed):
            return theta > 0.55

        def init(self, data, key):
            return 0.5

        def canonical(self, theta):
            return 1 - theta / 2

    with pytest.warns(jaxem.FitWarning, match="collapsed"):
        result = jaxem.fit(StoppedLinkage(), ANIMALS(), key=jax.random.key(0), n_restarts=1)
    assert result.params == approx(0.75)
