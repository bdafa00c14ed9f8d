"""The structure of a state-space model: its known values and its preconditioning."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.inheritance import overrides_computation
from jaxem.core.model import Traits
from jaxem.core.params import cast, get_named_leaves
from jaxem.data.arrays import as_numbers, check_count
from jaxem.data.container import Data
from jaxem.data.subsamples import column_moments
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.gaussian.kernels import GaussianParams
from jaxem.families.gaussian.preconditioner import Preconditioner
from jaxem.families.regression import multivariate
from jaxem.families.regression.multivariate import LinearParams
from jaxem.models.sequence import SequenceModel, is_stationary
from jaxem.models.state_space.geometry import StateSpaceGeometry
from jaxem.models.state_space.params import (
    NAMES,
    PARTS,
    REQUIRED,
    SSMParams,
    Values,
    build_regression,
)
from jaxem.models.state_space.stationary import compute_stationary_moments
from jaxem.models.state_space.summary import EquivalentSequences, can_summarize, summarize_sequences
from jaxem.numerics.linalg import matmul
from jaxem.priors import InverseWishart, check_prior
from jaxem.utils.control import is_eager
from jaxem.utils.struct import internal, static

_STRUCTURES = ("full", "diagonal", "spherical")


class StateSpace(SequenceModel):
    """The fields of `LinearGaussianSSM`, and its methods that need no filtering or smoothing."""

    state_dim: int = static()
    transition_noise: str = static(default="full")
    emission_noise: str = static(default="full")
    known: Any = None
    transition_prior: InverseWishart | None = None
    emission_prior: InverseWishart | None = None
    initial_distribution: str = static(default="free")
    preconditioner: Preconditioner | None = internal()
    centre: Array | None = internal()
    covariate_scales: Array | None = internal()

    traits = Traits(
        data_fields=frozenset(["covariates"]),
        takes_sequences=True,
        has_real_latents=True,
        row_cost=16,
    )

    def __post_init__(self) -> None:
        vars(self)["state_dim"] = check_count(self.state_dim, "state_dim", minimum=1)
        for name in ("transition_noise", "emission_noise"):
            if (structure := getattr(self, name)) not in _STRUCTURES:
                raise ValueError(f"{name} is {structure!r}; choose one of {_STRUCTURES}.")
        for prior in self._priors.values():
            check_prior(prior, InverseWishart, self)
        if not isinstance(known := {} if self.known is None else self.known, Mapping):
            raise TypeError('known must map names to values, as in {"transitions.matrix": A}.')
        for name, value in known.items():
            if name not in NAMES or (value is None and name in REQUIRED):
                raise ValueError(f"known has {name!r}: {value}; give arrays for any of {NAMES}.")
        if self.is_stationary and (names := [name for name in known if name.startswith("initial")]):
            raise ValueError(
                f"The initial distribution is stationary; leave {names[0]} out of known."
            )
        vars(self)["known"] = {n: v if v is None else as_numbers(v, n) for n, v in known.items()}
        for name, value in self.known.items():
            if isinstance(value, np.ndarray) and not np.isfinite(value).all():
                raise ValueError(
                    f"known[{name!r}] has a NaN or an infinite entry. A known parameter is known "
                    "whole; to hold some of its entries, give fit a mask as fixed."
                )

    @property
    def is_stationary(self) -> bool:
        """Whether the first state has the stationary distribution of the transitions."""
        return is_stationary(self.initial_distribution)

    @property
    def geometry(self) -> StateSpaceGeometry:
        return StateSpaceGeometry(self)

    @property
    def _priors(self) -> dict[str, InverseWishart | None]:
        return dict(zip(PARTS, (None, self.transition_prior, self.emission_prior), strict=True))

    def get_values(self, params: SSMParams) -> Values:
        """Return `params` merged with the known values, by dotted name.

        A stationary initial distribution is a placeholder here; `compute_values` derives it.
        """
        values = jax.tree.map(jnp.asarray, get_named_leaves(params))
        dtype, k = jax.tree.leaves(values)[0].dtype, self.state_dim
        if self.is_stationary:
            values |= {
                "initial.mean": jnp.zeros(k, dtype),
                "initial.covariance": jnp.eye(k, dtype=dtype),
            }
        return self._get_known_values(dtype) | values

    def compute_values(self, params: SSMParams) -> Values:
        """Return `get_values` with the initial distribution that the model implies."""
        values = self.get_values(params)
        return values | compute_stationary_moments(values) if self.is_stationary else values

    def _get_known_values(self, dtype: Any) -> Values:
        """Return the known values in `dtype` and in preconditioned coordinates.

        If the preconditioner shifts the data, an omitted emission offset is converted as a zero.
        """
        known = {name: value for name, value in self.known.items() if value is not None}
        known = jax.tree.map(jnp.asarray, cast(known, dtype))
        if self.preconditioner is not None and (shift := self.preconditioner.shift) is not None:
            known = {"emissions.offset": jnp.zeros_like(shift)} | known
        return self.convert_emissions(known, to_internal=True)

    def convert_emissions(self, values: Values, *, to_internal: bool) -> Values:
        """Convert the emission `values` to the preconditioned coordinates, or else from them."""
        if (preconditioner := self.preconditioner) is None or preconditioner.shift is None:
            return values
        geometry = self.get_noise_models(values)["emissions"].geometry
        standard = geometry.get_origin(
            GaussianParams(preconditioner.shift[None], preconditioner.shift[None])
        )
        offset = jnp.asarray(values.get("emissions.offset", standard.means[0]))
        covariance = jnp.asarray(values.get("emissions.covariance", standard.covariances[0]))
        convert = geometry.to_internal if to_internal else geometry.to_external
        converted_noise = convert(GaussianParams(offset[None], covariance[None]))
        converted = {
            "emissions.offset": converted_noise.means[0],
            "emissions.covariance": converted_noise.covariances[0],
        }
        if (
            transform := preconditioner.matrix if to_internal else preconditioner.inverse_matrix
        ) is not None:
            for name in values.keys() & {"emissions.matrix", "emissions.inputs"}:
                converted[name] = matmul(transform, values[name])
        return {name: converted.get(name, value) for name, value in values.items()}

    def get_noise_models(self, values: Values) -> dict[str, Gaussian]:
        """Return the Gaussian family of the noise of each part, for the structure of `values`."""
        transitions = Gaussian(self.transition_noise)
        emissions = Gaussian(self.emission_noise).replace(preconditioner=self.preconditioner)
        initial = Gaussian() if "initial.covariance" in values else transitions
        return dict(zip(PARTS, (initial, transitions, emissions), strict=True))

    def _to_centre(self, values: Values, part: str, coefficients: Array) -> Array:
        """Return the `coefficients` of `part` for the centred covariates of the statistics."""
        if self.centre is None or f"{part}.inputs" not in values:
            return coefficients
        centre = self.centre
        intercept_shift = matmul(coefficients[..., -len(centre) :], centre[None, :, None])
        return coefficients.at[..., :1].add(intercept_shift)

    def _centred(self, values: Values, part: str) -> LinearParams:
        regression = build_regression(values, part)
        return regression.replace(
            coefficients=self._to_centre(values, part, regression.coefficients)
        )

    # Preconditioning

    def prepare(self, data: Data) -> Self:
        preconditioner = multivariate.build_response_preconditioner(
            data, 1, Gaussian(self.emission_noise).structure
        )
        if data.covariates is None:
            return self.replace(preconditioner=preconditioner)
        centre, variance = jax.jit(column_moments)(data.covariates, data.row_weights)
        covariate_scales = jnp.sqrt(jnp.where(variance > 0, variance, 1))
        return self.replace(
            preconditioner=preconditioner, centre=centre, covariate_scales=covariate_scales
        )

    def needs_exact_objective(self, params: SSMParams, data: Data) -> Array | bool:
        return can_summarize(data) or (
            self.preconditioner is not None and self.preconditioner.moves
        )

    def summarize(self, data: Data) -> EquivalentSequences | None:
        if not (can_summarize(data) and is_eager((self, data))) or overrides_computation(
            type(self)
        ):
            return None
        return summarize_sequences(self, data)
