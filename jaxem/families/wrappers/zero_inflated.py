"""Components with extra zeros."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.captions import Captions, nest_captions
from jaxem.core.flags import Flags
from jaxem.core.geometry.composite import TreeGeometry
from jaxem.core.identification import Unidentified, nest_reports
from jaxem.core.inheritance import overrides_computation
from jaxem.core.params import Fixed, Params, get_nested_fixed
from jaxem.data.container import Data, MissingSpec
from jaxem.data.missing import mask_empty_rows
from jaxem.families.base import Family, FamilyTraits, check_family, check_type
from jaxem.families.columnwise import smooth_responsibilities
from jaxem.families.numerical.base import NumericalFamily
from jaxem.families.regression import design, separation
from jaxem.families.regression.coefficients import Coefficients
from jaxem.numerics.linalg import matmul
from jaxem.numerics.special import safe_divide
from jaxem.utils.struct import internal, static


class ZeroInflatedParams(Params):
    """The parameters of K zero-inflated components.

    Attributes:
        base: The parameters of the wrapped family.
        coefficients: The intercept and slopes of the log odds of an extra zero, ``(K, 1 + p)``.
    """

    base: Any
    coefficients: Array

    nested = ("base",)


class ZeroInflated(NumericalFamily):
    """Components for one column that is zero with a logistic probability, or else from `family`.

    If `family` is continuous, every zero is an extra one, as in a hurdle model.

    Args:
        family: The distribution of the other values, such as ``Poisson()`` or a `GLM`.
        covariates: The indices of the covariates of the probability, or None for all.
    """

    family: Family
    covariates: Any = static(default=())
    whitening: design.Whitening | None = internal()

    def __post_init__(self) -> None:
        check_family(self.family)
        if self.family.order:
            raise ValueError("ZeroInflated cannot hold an autoregression.")
        vars(self)["covariates"] = design.validate_covariate_indices(self.covariates)

    @property
    def traits(self) -> FamilyTraits:
        fields = self.family.traits.data_fields - {"error_variances"}
        fields |= set() if self.covariates == () else {"covariates"}
        return self.family.traits._replace(
            data_fields=fields, needs_rows=True, has_missing_value_kernel=False
        )

    @property
    def geometry(self) -> TreeGeometry:
        return TreeGeometry(base=self.family.geometry, coefficients=Coefficients(self.whitening))

    @property
    def has_shared_parameters(self) -> bool:
        return True  # The wrapped family's geometry needs the component axis.

    def get_base_data(self, data: Data) -> Data:
        """Return the data of the wrapped family, in which zeros are missing if it is continuous."""
        if data.x.shape[1] != 1:
            raise ValueError(
                f"ZeroInflated takes one column, but x has {data.x.shape[1]}. Use a Product with "
                "a ZeroInflated for each."
            )
        if self.family.traits.is_discrete:
            return data
        x = jnp.where(data.x == 0, jnp.nan, data.x)
        return data.replace_unchecked(x=x, missingness=MissingSpec(0))

    def _compute_log_odds(self, params: ZeroInflatedParams, chunk: Data) -> Array:
        design_matrix = design.build_design_matrix(chunk, self.covariates, self.whitening)
        return matmul(params.coefficients, design_matrix)

    def tabulate(self, params: ZeroInflatedParams, chunk: Data) -> Array:
        base_data, log_odds = self.get_base_data(chunk), self._compute_log_odds(params, chunk)
        kernel = self.family.build_density_kernel(params.base, base_data)
        compute_log_density = kernel.build_log_joint(jnp.zeros_like(log_odds[:, 0]))
        base = compute_log_density(kernel.compute_features(base_data))
        at_zero = jnp.logaddexp(log_odds, base) if self.family.traits.is_discrete else log_odds
        log_density = jnp.where(chunk.x.T == 0, at_zero, base) + jax.nn.log_sigmoid(-log_odds)
        return jnp.where(jnp.isnan(chunk.x.T), 0, log_density)

    def log_prior(self, params: ZeroInflatedParams) -> Array | float:
        return self.family.log_prior(params.base)

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        return self.replace(
            family=self.family.with_weak_prior(self.get_base_data(data), n_components)
        )

    # Initialisation

    def points(self, sample: Data) -> Array:
        """Return the wrapped family's points. A zero says little about its component."""
        return jnp.where(sample.x == 0, jnp.nan, self.family.points(self.get_base_data(sample)))

    def repartition(self, key: Array, sample: Data, labels: Array, k: int) -> Array:
        labels = self.family.repartition(key, self.get_base_data(sample), labels, k)
        return jnp.where(
            sample.x[:, 0] == 0, jnp.arange(sample.n_rows, dtype=labels.dtype) % k, labels
        )

    def start(self, sample: Data, responsibilities: Array) -> ZeroInflatedParams:
        weights, is_zero = smooth_responsibilities(responsibilities, sample), sample.x.T == 0
        fractions = safe_divide(jnp.sum(weights * is_zero, axis=1), weights.sum(axis=1))
        share = 0.5 if self.family.traits.is_discrete else 1  # Of the zeros that are extra.
        log_odds = jax.scipy.special.logit(jnp.clip(share * fractions, 0.02, 0.98))
        slope_count = design.select_covariates(sample, self.covariates).shape[1]
        base = self.family.start(
            self.get_base_data(sample), responsibilities * (1 - share * is_zero)
        )
        return ZeroInflatedParams(base, jnp.pad(log_odds[:, None], ((0, 0), (0, slope_count))))

    # Sampling and imputation

    def sample(
        self, params: ZeroInflatedParams, key: Array, labels: Array, conditioning_data: Data
    ) -> Array:
        design.check_coefficients(
            params.coefficients, len(params.coefficients), conditioning_data, self.covariates
        )
        zero_key, base_key = jax.random.split(key)
        log_odds = jnp.take_along_axis(
            self._compute_log_odds(params, conditioning_data), labels[None], 0
        )
        is_zero = jax.random.bernoulli(zero_key, jax.nn.sigmoid(log_odds.T))
        return jnp.where(
            is_zero, 0, self.family.sample(params.base, base_key, labels, conditioning_data)
        )

    def moments(self, params: ZeroInflatedParams, chunk: Data) -> tuple[Array, Array]:
        means, variances = self.family.moments(params.base, self.get_base_data(chunk))
        zero = jax.nn.sigmoid(self._compute_log_odds(params, chunk))[:, None]
        return (1 - zero) * means, (1 - zero) * (variances + zero * means**2)

    def condition(
        self, params: ZeroInflatedParams, row: Data, kept: tuple[int, ...]
    ) -> tuple[Family, ZeroInflatedParams]:
        return self, params

    # Validation

    def check_shapes(
        self, params: ZeroInflatedParams, n_components: int, data: Data | None
    ) -> None:
        check_type(params, ZeroInflatedParams)
        design.check_coefficients(params.coefficients, n_components, data, self.covariates)
        self.family.check_shapes(params.base, n_components, data)

    def check_data(self, data: Data) -> None:
        self.family.check_data(self.get_base_data(data))
        design.check_rank(mask_empty_rows(data), self.covariates)

    def data_violations(self, data: Data) -> dict[str, Array]:
        return self.family.data_violations(self.get_base_data(data))

    # Before and after a fit

    def prepare(self, data: Data, n_components: int) -> Self:
        if overrides_computation(type(self)):
            return self
        family = self.family.prepare(self.get_base_data(data), n_components)
        return self.replace(family=family, whitening=design.build_whitening(data, self.covariates))

    def needs_exact_objective(self, params: ZeroInflatedParams, data: Data) -> Array | bool:
        return True

    def sort_key(self, params: ZeroInflatedParams) -> Array:
        return self.family.sort_key(params.base)

    def captions(self, params: ZeroInflatedParams, data: Data) -> Captions:
        captions = nest_captions("base", self.family.captions(params.base, data))
        return captions | design.get_coefficient_labels(data, self.covariates)

    def flags(self, params: ZeroInflatedParams, sizes: Array, fixed: Fixed) -> Flags:
        return self.family.flags(params.base, sizes, get_nested_fixed(fixed, "base"))

    def find_unidentified(
        self, params: ZeroInflatedParams, data: Data, marginals: Array | None, fixed: Fixed
    ) -> list[Unidentified]:
        base_fixed = get_nested_fixed(fixed, "base")
        reports = self.family.find_unidentified(
            params.base, self.get_base_data(data), marginals, base_fixed
        )
        if self.covariates == () or "coefficients" in fixed:
            return nest_reports("base", reports)
        totals = ~jnp.isnan(data.x.T) * (1.0 if marginals is None else jnp.nan_to_num(marginals.T))
        probabilities = jax.nn.sigmoid(self._compute_log_odds(params, data))
        is_separated = separation.find_separated_logits(
            data, self.covariates, probabilities, totals
        )
        report = separation.report_separation(
            data, "coefficients", params.coefficients, is_separated
        )
        return [*nest_reports("base", reports), report]
