"""A single Gaussian, whose only latent variables are the missing values."""

from jax import Array

from jaxem.core.model import Traits
from jaxem.core.params import Params
from jaxem.data.container import Data
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.gaussian.kernels import GaussianParams
from jaxem.families.gaussian.preconditioner import Preconditioner
from jaxem.models.labels import LabelModel
from jaxem.models.mixture.model import Mixture, MixtureParams
from jaxem.models.single import SingleComponent
from jaxem.priors import NormalInverseWishart
from jaxem.utils.struct import internal, static


class NormalParams(Params):
    """The parameters of a `MultivariateNormal`.

    Attributes:
        mean: Shape ``(d,)``.
        covariance: Shape ``(d, d)`` if full, ``(d,)`` if diagonal, or ``()`` if spherical.
    """

    mean: Array
    covariance: Array


class MultivariateNormal(SingleComponent, LabelModel):
    """A Gaussian mixture of one component, with simpler parameters.

    Args:
        covariance: ``"full"``, ``"diagonal"`` or ``"spherical"``.
        prior: The prior on the mean and covariance.
    """

    covariance: str = static(default="full")
    prior: NormalInverseWishart | None = None
    preconditioner: Preconditioner | None = internal()

    params_type = NormalParams
    component_type = GaussianParams
    traits = Traits(data_fields=frozenset(["censoring", "error_variances"]))

    @property
    def family(self) -> Gaussian:
        return Gaussian(self.covariance, self.prior).replace(preconditioner=self.preconditioner)

    def init(self, data: Data, key: Array) -> NormalParams:
        return self.with_components(None, Mixture(self.family, 1).init(data, key).components)

    def sample_given(
        self, params: NormalParams, key: Array, conditioning_data: Data
    ) -> tuple[Array, Array]:
        mixture_params = MixtureParams(self.get_weights(params), self.get_components(params))
        return Mixture(self.family, 1).sample_given(mixture_params, key, conditioning_data)

    def check_shapes(self, params: NormalParams, data: Data | None) -> None:
        structure = self.family.structure
        self._check_shapes(params, data, lambda d: ((d,), structure.shape(1, d)[1:]))

    def reduce(self, data: Data) -> tuple[Data, ...] | None:
        shifted = (
            self.preconditioner is not None
            and self.preconditioner.shift is not None
            and self.preconditioner.shift.any()
        )
        return super().reduce(data) if shifted else self._compress_patterns(data)
