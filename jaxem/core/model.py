"""The protocol that every model implements."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.hooks import Iteration, Preparation, Reporting, Validation
from jaxem.core.parameter_space import ParameterSpace
from jaxem.core.protocols import (
    Posterior,
    Prediction,
    build_missing_method_error,
    require_method,
)
from jaxem.data.container import Data
from jaxem.data.measurement_errors import draw_errors
from jaxem.utils.struct import PyTree, Struct


class Traits(NamedTuple):
    """Static facts about a model.

    Attributes:
        data_fields: The optional fields of `Data` that the model uses. The default leaves out
            groups and error_variances.
        takes_sequences: Whether rows are time steps, so that the data can be split only between
            sequences.
        has_real_latents: Whether the latent variables are continuous, so that H(q) measures no
            label uncertainty.
        row_cost: The E-step's cost per row and parameter, relative to a mixture's. It scales the
            search.
        min_starts: The minimum number of random starts in the search, however costly a step is.
        max_starts: The maximum number, however cheap a step is.
        unsupported_features: The reason for each of ``"standard errors"``,
            ``"information criteria"`` and ``"gradients"`` that does not apply to the model.
    """

    data_fields: frozenset[str] = frozenset({"covariates", "labels", "censoring", "trials"})
    takes_sequences: bool = False
    has_real_latents: bool = False
    row_cost: int = 1
    min_starts: int = 6
    max_starts: int = 64
    unsupported_features: Mapping[str, str] = frozendict()


class Model(ParameterSpace, Validation, Iteration, Preparation, Reporting, Struct):
    """A model with latent variables. Subclasses are frozen dataclasses and pytrees.

    `e_step` and `m_step` are enough for `fit`. Each further method enables the functions that need
    it: the base classes hold those that have a default, and `jaxem.protocols` the others. Methods
    must be traceable unless their docstring says otherwise.

    These arguments have one meaning in every method:

    - `params`: The parameters θ, a pytree of arrays whose structure the model chooses.
    - `data`: A `Data`, with the observations x in `data.x`, shape ``(n, d)``.
    - `stats`: The expected sufficient statistics, a pytree as `e_step` returns it.
    - `q`: A distribution over the latent variables z, in the form that `posterior` returns.
    - `fixed`: The dotted names of the leaves of `params` that keep their values.
    - `key`: One PRNG key.
    """

    @property
    def traits(self) -> Traits:
        """Static facts about the model."""
        return Traits()

    def e_step(self, params: PyTree, data: Data) -> tuple[PyTree, Array]:
        """Return the expected sufficient statistics and the log-likelihood at `params`.

        Args:
            params: The parameters at which to take the posterior p(z|x,θ).
            data: The rows, each of which counts with its entry of `data.row_weights`.

        Returns:
            The statistics, a pytree of arrays, and the scalar ln p(x|θ). Both must be sums over
            rows, so that the results for separate batches can be added.
        """
        raise build_missing_method_error(self, "e_step")

    def m_step(self, params: PyTree, stats: PyTree) -> PyTree:
        """Return the parameters that maximise Q plus the log prior.

        Args:
            params: The parameters at which the E-step was taken.
            stats: The statistics that `e_step` returned at `params`.

        Returns:
            New parameters, with the pytree structure and shapes of `params`.
        """
        raise build_missing_method_error(self, "m_step")

    # The objective

    @property
    def figure(self) -> str:
        """Return the kind of value that `e_step` reports for ln p(x|θ).

        It is ``"likelihood"`` for the exact value, ``"bound"`` for a lower bound and ``"estimate"``
        for a Monte Carlo estimate.
        """
        return "likelihood"

    def error(self, data: Data) -> Array | float:
        """Return a rough bound on an approximate E-step's log-likelihood error per row."""
        return 0.0

    def log_prior(self, params: PyTree) -> Array | float:
        """Return ln p(θ) at `params`, which EM maximises together with the log-likelihood."""
        return 0.0

    def log_likelihood(self, params: PyTree, data: Data) -> Array:
        """Return the scalar ln p(x|θ), the weighted total over the rows of `data`.

        An implementation that is independent of `e_step` lets `verify` check the E-step's value.
        """
        return self.e_step(params, data)[1]

    def marginal(self, params: PyTree, data: Data) -> Array | None:
        """Return the exact ln p(x|θ) if `log_likelihood` is only a lower bound, or else None."""
        return None

    def q_function(self, params: PyTree, old_params: PyTree, data: Data) -> Array:
        """Return Q(θ|θ') = E[ln p(x,z|θ) | x, θ'] for θ = `params` and θ' = `old_params`."""
        if not self.has_q_function:
            raise build_missing_method_error(self, "q_function")
        q = require_method(self, Posterior.posterior)(old_params, data)
        return require_method(self, Posterior.expected_log_joint)(params, data, q)

    def build_surrogate(
        self, params: PyTree, data: Data
    ) -> tuple[Callable[[PyTree], Array], Array]:
        """Return a function with the gradient of ln p(x|θ) at `params`, and ln p(x|θ) there.

        By Fisher's identity, Q(·|params) is such a function. If it is computed from a few
        statistics, it is faster to differentiate twice than the default, `log_likelihood`.
        """
        value = self.log_likelihood(params, data)
        return lambda new_params: self.log_likelihood(new_params, data), value

    # Other distributions q, for `HardEM` and `AnnealedEM`

    def hard_posterior(self, params: PyTree, data: Data) -> PyTree:
        """Return the q that gives probability 1 to the most probable latent variables."""
        q = self._compute_label_posterior(params, data, "hard_posterior")
        return jax.nn.one_hot(jnp.argmax(q, axis=1), q.shape[1], dtype=q.dtype)

    def tempered_posterior(self, params: PyTree, data: Data, inverse_temperature: Array) -> PyTree:
        """Return the q that is proportional to p(x,z|θ) to the power `inverse_temperature`."""
        q = self._compute_label_posterior(params, data, "tempered_posterior")
        return jax.nn.softmax(inverse_temperature * jnp.log(q), axis=1)

    def _compute_label_posterior(self, params: PyTree, data: Data, caller: str) -> Array:
        """Return the posterior, or raise unless it is an ``(n, K)`` array of probabilities."""
        q = require_method(self, Posterior.posterior)(params, data)
        if self.traits.has_real_latents or not (isinstance(q, Array) and q.ndim == 2):
            raise build_missing_method_error(self, caller, "unless each row has one label")
        return q

    # Simulation

    def sample(self, params: PyTree, key: Array, n: int) -> tuple[Array, PyTree]:
        """Return `n` draws of the observed variables and of the latent variables, as ``(x, z)``."""
        if not self.defines(Prediction.sample_given):
            raise build_missing_method_error(self, "sample")
        placeholder = jnp.zeros((n, 1), jax.tree.leaves(params)[0].dtype)
        conditioning_data = Data(None).replace_unchecked(x=placeholder)
        return require_method(self, Prediction.sample_given)(params, key, conditioning_data)

    def simulate(self, params: PyTree, key: Array, data: Data) -> Data:
        """Return a data set drawn at `params`, for a parametric bootstrap.

        The result has the design (covariates, trials and sequences) and the missing values of
        `data`.
        """
        is_unconditional = data.covariates is None and data.trials is None and data.steps is None
        x, z = (
            self.sample(params, key, data.n_rows)
            if is_unconditional
            else require_method(self, Prediction.sample_given)(params, key, data)
        )
        x = x.reshape(data.x.shape).astype(data.x.dtype)
        if data.error_variances is not None:
            x += draw_errors(jax.random.fold_in(key, 1), data)
        x = jnp.where(jnp.isnan(data.x), jnp.nan, x)
        if data.labels is None:
            return data.replace_unchecked(x=x)
        return data.replace_unchecked(
            x=x, labels=jnp.where(data.labels >= 0, z.astype(x.dtype), -1)
        )

    # Introspection

    def defines(self, *methods: Callable[..., Any]) -> bool:
        """Return whether the model implements or overrides each of `methods`.

        They are methods of `Model` or of a protocol, such as `Starts.init`.
        """
        names = [method.__name__ for method in methods]
        return all(getattr(type(self), n, None) is not getattr(Model, n, None) for n in names)

    @property
    def has_coordinates(self) -> bool:
        """Whether the model defines `geometry`, or else `unconstrain` and `constrain`."""
        return self.has_geometry or self.defines(Model.unconstrain, Model.constrain)

    @property
    def has_q_function(self) -> bool:
        """Whether the model defines `q_function`, or the two methods that imply it."""
        return self.defines(Model.q_function) or self.defines(
            Posterior.posterior, Posterior.expected_log_joint
        )


def check_supported(model: Model, feature: str) -> None:
    """Raise ValueError if `feature`, a key of `Traits.unsupported_features`, does not apply."""
    reason = model.traits.unsupported_features.get(feature)
    if model.figure == "estimate" and feature in ("standard errors", "gradients"):
        reason = "its E-step is stochastic"
    if reason:
        raise ValueError(f"This {type(model).__name__} has no {feature}: {reason}.")
