"""The diagnostic flags of a fit."""

from jax import Array

from jaxem.utils.struct import Struct


class Flags(Struct):
    """Diagnostics to check before using a fit. A field that does not apply to a model is None.

    Attributes:
        empty: Components that no row belongs to.
        at_bound: Components whose parameters lie on the limit of what the dtype can resolve. In a
            factor analysis, the columns whose uniqueness lies on that limit: the Heywood cases.
        spurious: Components that are both small and nearly singular, unless they hold only
            outliers.
        constant_columns: Columns of the data that never vary.
        unresolved: Columns so nearly collinear with the earlier ones that the dtype cannot resolve
            their residual.
        rank: The number of directions in which the data vary.
        integration_error: The change in an integral, in nats, under a second quadrature rule or
            other draws.
        excess_log_likelihood: The log-likelihood, in nats, that components gain from variances
            below the resolution of the data. Set only while a run is in progress; see
            `FitResult.excess_log_likelihood`.
    """

    empty: Array | None = None
    at_bound: Array | None = None
    spurious: Array | None = None
    constant_columns: Array | None = None
    unresolved: Array | None = None
    rank: Array | None = None
    integration_error: Array | None = None
    excess_log_likelihood: Array | None = None
