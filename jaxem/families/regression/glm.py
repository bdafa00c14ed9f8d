"""Generalised linear models as components."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.captions import Captions
from jaxem.core.flags import Flags
from jaxem.core.geometry.arrays import InverseDispersion, Positive
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.identification import Unidentified
from jaxem.core.inheritance import overrides_computation
from jaxem.core.params import Fixed, Params
from jaxem.data.arrays import check_count
from jaxem.data.container import Data
from jaxem.data.missing import mask_empty_rows
from jaxem.families.base import Family, FamilyTraits, check_shape, check_type
from jaxem.families.columnwise import smooth_responsibilities
from jaxem.families.dispersion import flag_narrow_components, get_max_precision
from jaxem.families.numerical.base import NumericalFamily
from jaxem.families.regression import design, separation
from jaxem.families.regression.coefficients import Coefficients
from jaxem.families.regression.kernel import fit_least_squares
from jaxem.families.regression.responses import RESPONSES, Response
from jaxem.families.regression.univariate import LinearRegression
from jaxem.numerics.linalg import matmul
from jaxem.utils.struct import internal, static

# Log odds that change by more than this for each standard deviation of the covariates may be
# those of a separated component.
_MAX_ORDINARY_SLOPE = 10


class GLMParams(Params):
    """The parameters of K generalised linear models.

    Attributes:
        coefficients: The intercept and then the slopes, shape ``(K, 1 + p)``. The column of a tied
            slope repeats one value.
        shapes: For a negative binomial or gamma response, whose variance has the term
            mean² / shape; shape ``(K,)``. Otherwise None.
    """

    coefficients: Array
    shapes: Any = None


class GLM(NumericalFamily):
    """Components in which one response has a log mean or log odds that is linear in covariates.

    Args:
        distribution: ``"poisson"``, ``"negative_binomial"`` or ``"gamma"``, with a log link; or
            ``"bernoulli"`` or ``"binomial"``, with a logit link. A binomial needs `Data.trials`.
        covariates: The indices of the covariate columns to use, or None for all but the offset.
            There is always an intercept.
        tied: The indices of the covariates whose slopes all the components share. Any that are not
            in `covariates` follow them.
        offset: The index of a covariate whose slope is 1, such as the log of an exposure.
    """

    distribution: str = static()
    covariates: Any = static(default=None)
    tied: Any = static(default=())
    offset: int | None = static(default=None)
    whitening: design.Whitening | None = internal()

    def __post_init__(self) -> None:
        if self.distribution not in RESPONSES:
            raise ValueError(
                f"distribution is {self.distribution!r}; choose one of {[*RESPONSES]}, or use "
                "LinearRegression for a Gaussian response."
            )
        tied = design.validate_covariate_indices(self.tied) or ()
        if (covariates := design.validate_covariate_indices(self.covariates)) is not None:
            covariates += tuple(j for j in tied if j not in covariates)
        vars(self).update(covariates=covariates, tied=tied)
        if self.offset is not None:
            vars(self)["offset"] = check_count(self.offset, "offset", minimum=0)
        if self.offset in (*tied, *(covariates or ())):
            raise ValueError(f"Covariate {self.offset} is the offset, so it cannot have a slope.")

    @property
    def response(self) -> Response:
        """The distribution of the response."""
        return RESPONSES[self.distribution]

    @property
    def traits(self) -> FamilyTraits:
        fields = frozenset({"covariates", "trials"} if self.response.has_trials else {"covariates"})
        return FamilyTraits(fields, is_discrete=self.response.is_discrete, needs_rows=True)

    @property
    def has_shared_parameters(self) -> bool:
        return bool(self.tied)

    @property
    def _tied_positions(self) -> list[int]:
        """The columns of `GLMParams.coefficients` that hold the tied slopes."""
        if self.covariates is not None:
            return [1 + self.covariates.index(j) for j in self.tied]
        return [1 + j - (self.offset is not None and self.offset < j) for j in self.tied]

    @property
    def geometry(self) -> TreeGeometry:
        coefficients = Coefficients(self.whitening, self._tied_positions)
        if not self.response.has_shapes:
            return TreeGeometry(coefficients=coefficients)
        shapes = Positive() if self.response.is_discrete else InverseDispersion(get_max_precision)
        return TreeGeometry(coefficients=coefficients, shapes=shapes)

    # The density

    def get_columns(self, data: Data) -> tuple[int, ...]:
        """Return the indices of the covariates of `data` that have slopes."""
        design.select_covariates(data, (*self.tied, *filter(None, [self.offset])))
        if self.covariates is not None:
            return self.covariates
        count = design.select_covariates(data, None).shape[1]
        return tuple(j for j in range(count) if j != self.offset)

    def _build_design_matrix(self, chunk: Data) -> Array:
        return design.build_design_matrix(chunk, self.get_columns(chunk), self.whitening)

    def _get_offsets(self, chunk: Data) -> Array | float:
        return 0.0 if self.offset is None else design.select_covariates(chunk, (self.offset,)).T

    def _get_trials(self, chunk: Data) -> Array:
        if not self.response.has_trials:
            return jnp.ones((1, chunk.n_rows), chunk.x.dtype)
        if chunk.trials is None:
            raise ValueError("A binomial GLM needs the number of trials, as Data(x, trials=...).")
        return chunk.trials.T

    def _get_responses(self, chunk: Data) -> tuple[Array, Array, Array]:
        """Return the responses, their trials, and which are observed; each ``(1, rows)``."""
        if chunk.x.shape[1] != 1:
            raise ValueError(
                f"A GLM takes one response, but x has {chunk.x.shape[1]} columns. Use a Product "
                "with a GLM for each."
            )
        x, trials = chunk.x.T, self._get_trials(chunk)
        is_used = chunk.row_weights[None] != 0
        is_observed = ~jnp.isnan(x) & (is_used | self.response.is_in_support(x, trials))
        return jnp.where(is_observed, x, 1), jnp.where(is_observed, trials, 1), is_observed

    def _predict(self, params: GLMParams, chunk: Data) -> tuple[Array, Array | None]:
        """Return the linear predictors, shape ``(K, rows)``, and any shapes, ``(K, 1)``."""
        predictors = matmul(params.coefficients, self._build_design_matrix(chunk))
        shapes = None if params.shapes is None else params.shapes[:, None]
        return predictors + self._get_offsets(chunk), shapes

    def tabulate(self, params: GLMParams, chunk: Data) -> Array:
        (x, trials, is_observed), (predictors, shapes) = (
            self._get_responses(chunk),
            self._predict(params, chunk),
        )
        log_densities = self.response.compute_log_density(x, predictors, trials, shapes)
        return jnp.where(is_observed, log_densities, 0)

    # Initialisation

    def _linearize(self, sample: Data) -> tuple[Array, Array, Array]:
        """Return the design matrix, the link of the responses less the offset, and the observed."""
        x, trials, is_observed = self._get_responses(sample)
        links = self.response.apply_link(x, trials) - self._get_offsets(sample)
        return self._build_design_matrix(sample), links, is_observed

    def points(self, sample: Data) -> Array:
        """Return each row's score in one regression; over several rows, it shows their slopes."""
        design_matrix, links, is_observed = self._linearize(sample)
        pooled = fit_least_squares(design_matrix, links, sample.weights[None] * is_observed)
        residuals = jnp.where(is_observed, links - matmul(pooled, design_matrix), jnp.nan)
        return (residuals * design_matrix).T

    def repartition(self, key: Array, sample: Data, labels: Array, k: int) -> Array:
        design_matrix, links, is_observed = self._linearize(sample)
        x = jnp.where(is_observed, links, jnp.nan).T
        linear = sample.replace_unchecked(x=x, covariates=design_matrix[1:].T)
        return LinearRegression().repartition(key, linear, labels, k)

    def start(self, sample: Data, responsibilities: Array) -> GLMParams:
        design_matrix, links, is_observed = self._linearize(sample)
        weights = smooth_responsibilities(responsibilities, sample) * is_observed
        coefficients = fit_least_squares(design_matrix, links, weights)
        counts = weights.sum(axis=1)
        if self.tied:
            tied = np.array(self._tied_positions)
            pooled = matmul(counts[None] / counts.sum(), coefficients[:, tied])
            coefficients = coefficients.at[:, tied].set(pooled)
        if not self.response.has_shapes:
            return GLMParams(coefficients)
        squares = (links - matmul(coefficients, design_matrix)) ** 2
        min_variance = 0.1 if self.response.is_discrete else 1e-6
        variances = jnp.maximum(jnp.sum(weights * squares, axis=1) / counts, min_variance)
        return GLMParams(coefficients, 1 / variances)

    # Sampling, imputation and conditioning

    def sample(
        self, params: GLMParams, key: Array, labels: Array, conditioning_data: Data
    ) -> Array:
        self.check_shapes(params, len(params.coefficients), conditioning_data)
        predictors, shapes = self._predict(params, conditioning_data)
        predictors = jnp.take_along_axis(predictors, labels[None], axis=0)
        shapes = None if shapes is None else shapes[labels].T
        draws = self.response.draw(key, predictors, self._get_trials(conditioning_data), shapes)
        return draws.T.astype(predictors.dtype)

    def moments(self, params: GLMParams, chunk: Data) -> tuple[Array, Array]:
        predictors, shapes = self._predict(params, chunk)
        means, variances = self.response.compute_moments(
            predictors, self._get_trials(chunk), shapes
        )
        return means[:, None], variances[:, None]

    def condition(
        self, params: GLMParams, row: Data, kept: tuple[int, ...]
    ) -> tuple[Family, GLMParams]:
        return self, params

    # Validation

    def n_codes(self, n_columns: int) -> Sequence[int | None]:
        return [2 if self.distribution == "bernoulli" else 0] * n_columns

    def check_shapes(self, params: GLMParams, n_components: int, data: Data | None) -> None:
        check_type(params, GLMParams)
        columns = None if data is None else self.get_columns(data)
        design.check_coefficients(params.coefficients, n_components, data, columns)
        if self.response.has_shapes == (params.shapes is None):
            expected = "an array" if params.shapes is None else "None"
            raise ValueError(f"shapes must be {expected} for a {self.distribution} GLM.")
        if params.shapes is not None:
            check_shape("shapes", params.shapes, (n_components,))

    def check_data(self, data: Data) -> None:
        design.check_rank(mask_empty_rows(data), self.get_columns(data))

    def data_violations(self, data: Data) -> dict[str, Array]:
        x, trials, _ = self._get_responses(data)
        message = (
            f"column {{column}} of x must hold {self.response.support} "
            f"for a {self.distribution} GLM"
        )
        return {message: data.reduce_any(~self.response.is_in_support(x, trials).T)}

    # Before and after a fit

    def prepare(self, data: Data, n_components: int) -> Self:
        columns = self.get_columns(data)
        if overrides_computation(type(self)) or not columns:
            return self
        # With the tied covariates last, their whitened slopes do not depend on the others.
        order = np.argsort([j in self.tied for j in columns], stable=True)
        whitening = design.build_whitening(data, tuple(columns[i] for i in order))
        return self.replace(whitening=design.reorder_whitening(whitening, np.argsort(order)))

    def needs_exact_objective(self, params: GLMParams, data: Data) -> Array | bool:
        return self.whitening is not None

    def sort_key(self, params: GLMParams) -> Array:
        """Return the intercept or, if the covariates have been centred, the value at their mean."""
        return self.geometry.to_internal(params).coefficients[:, 0]

    def captions(self, params: GLMParams, data: Data) -> Captions:
        return design.get_coefficient_labels(data, self.get_columns(data))

    def flags(self, params: GLMParams, sizes: Array, fixed: Fixed) -> Flags:
        flags, slope_count = super().flags(params, sizes, fixed), params.coefficients.shape[1] - 1
        if not self.response.is_discrete and "shapes" not in fixed:
            variances = 1 / params.shapes[:, None]
            return flags.replace(spurious=flag_narrow_components(variances, sizes, slope_count))
        if not self.response.is_logistic or self.whitening is None or fixed or len(sizes) == 1:
            return flags
        # A steep component is separated if few of its rows lie where its log odds change sign.
        slopes = jnp.linalg.norm(self.geometry.to_internal(params).coefficients[:, 1:], axis=1)
        return flags.replace(
            spurious=(slopes > _MAX_ORDINARY_SLOPE) & (sizes < 5 * slope_count * slopes)
        )

    def find_unidentified(
        self, params: GLMParams, data: Data, marginals: Array | None, fixed: Fixed
    ) -> list[Unidentified]:
        if "coefficients" in fixed or not self.response.is_discrete:
            return []
        (x, trials, is_observed), predictors = (
            self._get_responses(data),
            self._predict(params, data)[0],
        )
        totals = trials * is_observed * (1 if marginals is None else jnp.nan_to_num(marginals.T))
        columns = self.get_columns(data)
        own_columns = tuple(j for j in columns if j not in self.tied or len(predictors) == 1)
        if self.response.is_logistic:
            probabilities = jax.nn.sigmoid(predictors)
            is_separated = separation.find_separated_logits(
                data, own_columns, probabilities, totals
            )
        else:
            counts = jnp.sum(totals * x * data.row_weights[None], axis=1)
            variances = totals * jax.nn.sigmoid(predictors)  # The mean, where it is small.
            is_separated = separation.find_separated(data, own_columns, counts, variances)
        return [
            separation.report_separation(
                data, "coefficients", params.coefficients, is_separated, self.response.is_logistic
            )
        ]
