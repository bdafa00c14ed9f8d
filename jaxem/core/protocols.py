"""Optional methods that have no default. A model defines those that it supports.

A model does not inherit from these classes; they give the signatures. `Model` describes the
arguments that they share.
"""

from collections.abc import Callable
from typing import Any, Concatenate, Protocol, Self

from jax import Array

from jaxem.core.flags import Flags
from jaxem.core.params import Fixed
from jaxem.data.container import Data
from jaxem.utils.struct import PyTree
lazy from jaxem.core.model import Model


def require_method[**P, T](
    model: object, method: Callable[Concatenate[Any, P], T], purpose: str = "for this call"
) -> Callable[P, T]:
    """Return the model's implementation of a protocol's `method`, or raise an error naming it."""
    if (bound_method := getattr(model, method.__name__, None)) is None:
        raise build_missing_method_error(model, method.__name__, purpose)
    return bound_method


def build_missing_method_error(
    model: object, name: str, purpose: str = "for this call"
) -> NotImplementedError:
    """Return the error for a call that needs the method `name`, which `model` lacks."""
    return NotImplementedError(f"{type(model).__name__} must define `{name}` {purpose}.")


class Starts(Protocol):
    """Random starts, for a fit from a key."""

    def init(self, data: Data, key: Array) -> PyTree:
        """Return random initial parameters for `data`, drawn with `key`."""

    def neighbour(self, params: PyTree, data: Data, key: Array) -> PyTree:
        """Return a random perturbation of `params`, from which to escape a local maximum.

        The search uses the result as a start, so it should keep most of `params`.
        """


class ComponentEvidence(Protocol):
    """A measure by which the search tells whether a subsample is large enough."""

    def measure_evidence(self, params: PyTree, sample: Data) -> Array:
        """Return roughly the nats that a refit without each component would lose on `sample`."""


class ConditionalMStep(Protocol):
    """An M-step over some of the parameters, for ``fixed=``."""

    def conditional_m_step(self, params: PyTree, stats: PyTree, fixed: Fixed) -> PyTree:
        """Return the result of `m_step` when the leaves named in `fixed` keep their values."""


class StatisticsQ(Protocol):
    """Q from the E-step's statistics, which gives a gradient for the cost of one E-step."""

    def compute_q(self, params: PyTree, old_params: PyTree, stats: PyTree) -> Array:
        """Return Q(params | old_params), given the `stats` of an E-step at `old_params`.

        After `drop_rows`, only the gradient at `old_params` needs to be correct.
        """


class StochasticEStep(Protocol):
    """A simulated E-step, for `SAEM`."""

    def sample_stats(
        self, params: PyTree, data: Data, key: Array, chain: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Return the statistics of new draws of the latent variables, for `SAEM`.

        Args:
            params: The parameters of the posterior to draw from.
            data: The rows.
            key: The PRNG key for the draws.
            chain: The sampler's state, from `start_chain` or the previous call.

        Returns:
            The statistics, and the sampler's state after the draws.
        """


class Posterior(Protocol):
    """The distribution q of the latent variables, and the terms of ln p = L(q, θ) + KL."""

    def posterior(self, params: PyTree, data: Data) -> PyTree:
        """Return p(z|x,θ), in the form that the model's other methods take as `q`."""

    def expected_stats(self, params: PyTree, data: Data, q: PyTree) -> PyTree:
        """Return the statistics that `e_step` would return if the posterior were `q`."""

    def expected_log_joint(self, params: PyTree, data: Data, q: PyTree) -> Array:
        """Return the scalar E_q[ln p(x,z|θ)], the weighted total over the rows of `data`."""

    def entropy(self, data: Data, q: PyTree) -> Array:
        """Return the scalar entropy H(q), the weighted total over the rows of `data`."""

    def kl(self, params: PyTree, data: Data, q: PyTree) -> Array:
        """Return the scalar KL(q ‖ p(z|x,θ)), the weighted total over the rows of `data`."""


class Prediction(Protocol):
    """The uses of fitted parameters."""

    def score_samples(self, params: PyTree, data: Data) -> Array:
        """Return ln p(x_i|θ) for each row of `data`, shape ``(n,)``, ignoring the row weights."""

    def predict(self, params: PyTree, data: Data) -> Array:
        """Return the most probable value of the latent variables, shape ``(n, ...)``."""

    def sample_posterior(self, params: PyTree, data: Data, keys: Array) -> Array:
        """Return one joint draw from p(z|x,θ) for each of `keys`, shape ``(keys, n, ...)``."""

    def forecast(self, params: PyTree, data: Data, future: Data) -> PyTree:
        """Return the predictions for the steps that follow each sequence of `data`.

        Args:
            params: The parameters.
            data: The observed sequences.
            future: One continuation for each sequence, all of equal length, with any covariates and
                trials. Every value of `future.x` is NaN.

        Returns:
            A pytree of arrays whose first axis has one entry for each row of `future`.
        """

    def sample_given(
        self, params: PyTree, key: Array, conditioning_data: Data
    ) -> tuple[Array, PyTree]:
        """Return draws ``(x, z)`` as `sample` does, one for each row of `conditioning_data`.

        `conditioning_data` holds the covariates or trials to condition on. `conditioning_data.x` is
        a placeholder.
        """


class Imputation(Protocol):
    """The distribution of missing values given the observed ones."""

    def impute(self, params: PyTree, data: Data) -> tuple[Array, Array]:
        """Return the conditional mean and variance of each missing value given its row.

        Both arrays have the shape of `data.x`.
        """

    def draw_missing(self, params: PyTree, data: Data, key: Array) -> Array:
        """Return a joint draw of the missing values given the observed, shaped like `data.x`."""

    def condition(self, params: PyTree, row: Data, kept: tuple[int, ...]) -> tuple[Model, PyTree]:
        """Return the model and parameters of the `kept` columns, conditional on the others.

        Args:
            params: The parameters of the joint distribution.
            row: One row, with missing values in exactly the `kept` columns.
            kept: The indices of the columns that the returned model describes.
        """


class WeakPrior(Protocol):
    """A default prior."""

    def with_weak_prior(self, data: Data) -> Self:
        """Return this model with a weak prior that is scaled to `data`."""


class Degeneracy(Protocol):
    """The examination of runs that end singular. A model that defines `is_singular` needs it."""

    def examine_degeneracy(
        self, params: PyTree, data: Data, fixed: Fixed, flags: Flags
    ) -> tuple[Array, Flags]:
        """Decide whether singular or spurious components are real point masses or outliers.

        Args:
            params: The user's parameters, given to the prepared model.
            data: The data.
            fixed: The names of the fixed parameters.
            flags: The `Flags` of `params`.

        Returns:
            Whether there are singular components and the data justify them all; and `flags`, with
            `spurious` cleared for the justified components and `excess_log_likelihood` set.
        """
