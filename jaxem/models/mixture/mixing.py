"""The mixing weights: proportions that all rows share, or a logistic function of covariates."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.softmax import expectation, weight_posterior
from jaxem.core.geometry import simplex
from jaxem.core.geometry.base import Geometry
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.geometry.simplex import Simplex
from jaxem.core.identification import Unidentified
from jaxem.core.newton.maximize import maximize_block
from jaxem.core.newton.objective import BlockQ, NumericalPart, RowTerms
from jaxem.core.params import Fixed, Params
from jaxem.core.stats import NumericalStats, compute_linear_term
from jaxem.data.chunks import get_chunk_size, mask_padding_rows, sum_over_rows
from jaxem.data.container import Data
from jaxem.data.groups import weight_heads
from jaxem.families.regression import design, separation
from jaxem.families.regression.coefficients import LogOdds
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_log
from jaxem.priors import Dirichlet, dirichlet_counts
from jaxem.utils.struct import PyTree, Struct, internal, static


class Proportions(Struct):
    """Mixing weights of shape ``(K,)`` that are common to all rows.

    A method without a docstring implements the weights' part of the corresponding `Model` method.
    """

    prior: Dirichlet | None = None

    needs_rows = False
    geometry = Simplex("mixing weights")

    def constant(self, weights: Array) -> Array:
        """Return the term of the log weights that is common to all rows, shape ``(K,)``."""
        return safe_log(weights)

    def add_by_row(self, weights: Array, log_joint: Array, chunk: Data) -> Array:
        """Return `log_joint` plus the row-dependent term of the log weights, which is 0 here."""
        return log_joint

    def compute_score(self, weights: Array, chunk: Data, responsibilities: Array) -> None:
        """Return the gradient of Q on `chunk`, if the M-step is numerical."""

    def maximize(self, weights: Array, counts: Array, stats: None) -> Array:
        totals = counts[None] + dirichlet_counts(self.prior, counts[None])
        return totals[0] / totals.sum()

    def expected_log(self, weights: Array, old: Array, counts: Array, stats: None) -> Array:
        """Return the term of Q that depends on `weights`, for an E-step at `old`."""
        return expectation(counts, safe_log(weights))

    def log_prior(self, weights: Array) -> Array | float:
        return 0.0 if self.prior is None else self.prior.log_density(weights[None])

    def start(self, proportions: Array, sample: Data) -> Array:
        """Return the parameters that give every row the mixing weights `proportions`."""
        return proportions

    def reorder(self, weights: Array, order: Array) -> Array:
        return weights[order]

    def scaled_step(self, weights: Array, new: Array, counts: Array, stats: None) -> Array:
        return simplex.scaled_step(weights, new, counts.sum())

    def check_shapes(self, weights: Array, n_components: int, data: Data | None) -> None:
        if (shape := jnp.shape(weights)) != (n_components,):
            raise ValueError(
                f"weights has shape {shape} but the model has {n_components} components."
            )


class LogisticParams(Params):
    """The `coefficients` of the log odds against component 0: shape ``(K, 1 + p)``, row 0 zero.

    The transitions of an HMM have these for each state that is left: shape ``(K, K, 1 + p)``.
    """

    coefficients: Array


class Logistic(Struct):
    """Mixing weights or transitions in proportion to exp(intercept + slopes · covariates).

    For a mixture, this class has the same interface as `Proportions`.

    Args:
        covariates: The indices of the covariate columns to use, or None for all.
    """

    covariates: Any = static(default=None)
    whitening: design.Whitening | None = internal()

    needs_rows = True

    def __post_init__(self) -> None:
        vars(self)["covariates"] = design.validate_covariate_indices(self.covariates)

    @property
    def geometry(self) -> Geometry:
        return TreeGeometry(coefficients=LogOdds(self.whitening))

    def log_weights(self, weights: LogisticParams, chunk: Data) -> Array:
        """Return the log mixing weights of each row of `chunk`, shape ``(K, rows)``."""
        design_matrix = design.build_design_matrix(chunk, self.covariates, self.whitening)
        return jax.nn.log_softmax(matmul(weights.coefficients, design_matrix), axis=0)

    def constant(self, weights: LogisticParams) -> Array:
        return jnp.zeros_like(weights.coefficients[:, 0])

    def add_by_row(self, weights: LogisticParams, log_joint: Array, chunk: Data) -> Array:
        return log_joint + self.log_weights(weights, chunk)

    def compute_score(
        self, weights: LogisticParams, chunk: Data, responsibilities: Array
    ) -> LogisticParams:
        expected = jnp.exp(self.log_weights(weights, chunk)) * responsibilities.sum(axis=0)[None]
        design_matrix = design.build_design_matrix(chunk, self.covariates, self.whitening)
        return LogisticParams(matmul(responsibilities - expected, design_matrix.T))

    def get_numerical_part(
        self, weights: LogisticParams, stats: NumericalStats, fixed: Fixed
    ) -> NumericalPart:
        """Return `weights` as a part that a fit updates by Newton steps."""
        is_constant = fixed or len(weights.coefficients) == 1
        names = ("coefficients",) if is_constant else ()
        return NumericalPart.from_block(
            weights, stats.score, names, lambda data: _GateQ(self, weights, weight_heads(data))
        )

    def maximize(self, weights: LogisticParams, counts: Array, stats: NumericalStats) -> PyTree:
        if len(counts) == 1 or stats.rows is None:
            return weights
        return maximize_block(_GateQ(self, weights, stats.rows.data, stats.rows.q), weights, ())

    def expected_log(
        self, weights: LogisticParams, old: LogisticParams, counts: Array, stats: NumericalStats
    ) -> Array:
        if stats.rows is None:
            return compute_linear_term(stats.score, weights, old)
        return _GateQ(self, old, stats.rows.data, stats.rows.q).evaluate(weights)

    def log_prior(self, weights: LogisticParams) -> float:
        return 0.0

    def start(self, proportions: Array, sample: Data) -> LogisticParams:
        log_weights = jnp.log(jnp.maximum(proportions, 1e-6))
        p = design.select_covariates(sample, self.covariates).shape[1]
        return LogisticParams(jnp.pad((log_weights - log_weights[0])[:, None], ((0, 0), (0, p))))

    def reorder(self, weights: LogisticParams, order: Array) -> LogisticParams:
        coefficients = weights.coefficients[order]
        return LogisticParams(coefficients - coefficients[:1])

    def scaled_step(
        self, weights: LogisticParams, new: LogisticParams, counts: Array, stats: NumericalStats
    ) -> Array | None:
        return None if stats.rows else jnp.zeros(0, counts.dtype)

    def check_shapes(self, weights: LogisticParams, n_components: int, data: Data | None) -> None:
        if not isinstance(weights, LogisticParams):
            raise TypeError(f"weights must be LogisticParams, not {type(weights).__name__}.")
        design.check_coefficients(weights.coefficients, n_components, data, self.covariates)

    def find_separation(self, weights: LogisticParams, data: Data, totals: Array) -> Unidentified:
        """Return the report of categories that the covariates predict perfectly.

        `totals` is each row's weight in each regression of `weights`, shape ``(regressions, n)``.
        """

        def find_categories(coefficients: Array, totals: Array) -> Array:
            probabilities = jnp.exp(self.log_weights(LogisticParams(coefficients), data))
            is_separated = separation.find_separated_logits(
                data, self.covariates, probabilities, totals[None]
            )
            return (is_separated | is_separated[0]).at[0].set(False)

        shape = weights.coefficients.shape
        is_separated = jax.vmap(find_categories)(
            weights.coefficients.reshape(-1, *shape[-2:]), totals
        )
        return separation.report_separation(
            data, "coefficients", weights.coefficients, is_separated.reshape(shape[:-1])
        )

    def prepare(self, data: Data) -> Self:
        if data.covariates is None:
            raise ValueError("Logistic probabilities need Data(x, covariates=...).")
        return self.replace(whitening=design.build_whitening(data, self.covariates))


class _GateQ(BlockQ):
    """The term of Q for logistic weights. Its curvature does not depend on `q`."""

    mixing: Logistic
    old_weights: LogisticParams
    data: Data
    q: Any = None

    @property
    def geometry(self) -> Geometry:
        return self.mixing.geometry

    @property
    def rows(self) -> Data:
        return self.data.as_weighted_rows()

    @property
    def total_weight(self) -> Array:
        return self.data.total_weight

    def build_terms(self, rows: Data) -> RowTerms:
        chunk = mask_padding_rows(rows)
        q = jnp.exp(self.mixing.log_weights(self.old_weights, chunk))
        return chunk.weights, lambda params: jnp.sum(q * self.mixing.log_weights(params, chunk), 0)

    def evaluate(self, params: LogisticParams) -> Array:
        def term(chunk: Data, q: Array) -> Array:
            return expectation(weight_posterior(q, chunk), self.mixing.log_weights(params, chunk))

        return sum_over_rows(term, self.data, get_chunk_size(params.coefficients.size), self.q)
