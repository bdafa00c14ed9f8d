"""The protocol for a family of component distributions.

In shapes, K is the number of components, d the number of columns, and `rows` the number of rows in
a chunk of the data.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.captions import Captions, label_columns
from jaxem.core.flags import Flags
from jaxem.core.geometry.base import Geometry, check_geometry_member
from jaxem.core.identification import Unidentified
from jaxem.core.newton.objective import NumericalPart
from jaxem.core.params import Fixed, get_named_leaves
from jaxem.core.stats import RowStats
from jaxem.data.container import Data
from jaxem.data.missing import branch_on_missing
from jaxem.families.residuals import Residuals
from jaxem.utils.struct import PyTree, Struct


class Kernel(ABC):
    """A family's E-step computations on one chunk of rows, at fixed parameters.

    The constructor precomputes everything that depends only on the parameters. For each chunk, a
    model calls `compute_features`, turns the log-joint into responsibilities, and calls
    `compute_sums`. It then passes the total over all chunks to `compute_statistics`.
    """

    @property
    @abstractmethod
    def width(self) -> int:
        """The working memory for one row, in array elements. It determines the chunk size."""

    @abstractmethod
    def compute_features(self, chunk: Data) -> Any:
        """Return the arrays of `chunk` that the other methods need, with the row axis last."""

    @abstractmethod
    def build_log_joint(self, log_weights: Array) -> Callable[[Any], Array]:
        """Return a function from features to log_weights_k + ln p(x_i | k), shape ``(K, rows)``.

        Args:
            log_weights: The term to add to each component's log-density, shape ``(K,)``.
        """

    @abstractmethod
    def compute_sums(self, features: Any, responsibilities: Array) -> PyTree:
        """Return responsibility-weighted sums over the rows, as a pytree that adds over chunks.

        Unless `compute_statistics` is overridden, they are the pair ``(counts, stats)``.

        Args:
            features: The result of `compute_features` for one chunk.
            responsibilities: The weight of each row in each component, shape ``(K, rows)``.
        """

    def compute_statistics(self, sums: PyTree) -> tuple[Array, PyTree]:
        """Return the expected counts, shape ``(K,)``, and the statistics for the M-step.

        Args:
            sums: The results of `compute_sums`, added over all chunks. The default returns them
                unchanged, so they must then be a pair of counts and statistics.
        """
        return sums


# The expected counts, the family's statistics, and any further output of the model.
EStepOutput = tuple[Array, PyTree, Any]

# A model's E-step, as a function of a kernel, the data and the latent variables' parameters.
EStepFunction = Callable[[Kernel, Data, PyTree], EStepOutput]


class FamilyTraits(NamedTuple):
    """Static facts about a family.

    Attributes:
        data_fields: The optional `Data` fields that the family uses, such as ``"covariates"``.
        is_discrete: Whether the densities are probabilities, so that no component can collapse.
        needs_rows: Whether the M-step has no fixed-size statistics, and needs `add_row_stats`.
        has_missing_value_kernel: Whether data with missing values need a much slower kernel.
        has_subcomponents: Whether one component has latent labels, and so several maxima.
    """

    data_fields: frozenset[str] = frozenset()
    is_discrete: bool = False
    needs_rows: bool = False
    has_missing_value_kernel: bool = False
    has_subcomponents: bool = False


class Family(Struct, ABC):
    """K distributions of one kind: the components of a mixture, or the emissions of an HMM.

    A subclass must implement `kernel`, `maximize`, `expected_log_density`, `start` and `geometry`.
    To supply only a log-density, use `Custom`. A method with the name of a `Model` method computes
    the components' part of that method, from the arguments that it lists here.

    These arguments have one meaning in every method:

    - `params`: The components' parameters, a pytree whose leaves have the component axis first.
    - `counts`: The expected number of rows in each component, shape ``(K,)``.
    - `stats`: The expected statistics, from `Kernel.compute_statistics`.
    - `fixed`: The names, within `params`, of the leaves that must keep their values.
    - `chunk`: A `Data` with some of the rows.
    """

    def __init_subclass__(cls) -> None:
        check_geometry_member(cls)
        super().__init_subclass__()

    @property
    def order(self) -> int:
        """The number of earlier steps of a sequence on which a step's density depends."""
        return 0

    @property
    def traits(self) -> FamilyTraits:
        """Static facts about the family."""
        return FamilyTraits()

    @property
    @abstractmethod
    def geometry(self) -> Geometry:
        """The space of `params`, such as ``TreeGeometry(means=Real(), scales=Positive())``."""

    # E-step and M-step

    @abstractmethod
    def kernel(self, params: PyTree, data: Data) -> Kernel:
        """Return a `Kernel` at `params` that is accurate for any parameter values.

        The kernel may be specialised to the layout of `data`.
        """

    def build_density_kernel(self, params: PyTree, data: Data) -> Kernel:
        """Return a kernel like `kernel`, for callers that need log-densities but no sums."""
        return self.kernel(params, data)

    def accumulate(
        self, e_step: EStepFunction, params: PyTree, data: Data, latent: PyTree
    ) -> EStepOutput:
        """Run a model's E-step with the fastest kernel that is accurate enough at `params`.

        Args:
            e_step: The model's E-step, called as ``e_step(kernel, data, latent)``.
            params: The components' parameters.
            data: The data.
            latent: The parameters of the latent variables, such as the mixture weights.

        Returns:
            The result of `e_step`.
        """
        return e_step(self.kernel(params, data), data, latent)

    def add_row_stats(self, stats: PyTree, rows: RowStats) -> PyTree:
        """Return `stats`, combined with `rows` (the data and q) if the M-step needs them."""
        return stats

    def dispatch_on_missing[T](self, function: Callable[[Data], T], data: Data) -> T:
        """Return `function(data)`, using the complete-data kernel if traced `data` have no NaN."""
        return (
            branch_on_missing(function, data)
            if self.traits.has_missing_value_kernel
            else function(data)
        )

    def get_block_cost(self, n_components: int, n_columns: int) -> float | None:
        """Return the relative cost, from 1 to 4, of a row in a block with one missingness pattern.

        None means that grouping the rows by pattern saves no time.
        """
        return None

    @abstractmethod
    def maximize(self, params: PyTree, counts: Array, stats: PyTree, fixed: Fixed) -> PyTree:
        """Return the parameters that maximise Q plus the log prior: the M-step.

        Args:
            params: The parameters at which the E-step was evaluated.
            counts: The expected counts, shape ``(K,)``. Without a prior, a component whose count is
                zero must keep its parameters.
            stats: The expected statistics at `params`.
            fixed: The names of the leaves that must keep their values.
        """

    def leap(
        self, params: PyTree, new_params: PyTree, counts: Array, stats: PyTree, fixed: Fixed
    ) -> tuple[PyTree, Array] | None:
        """Return an accelerated update (such as PX-EM) with the M-step's fixed points, or None.

        `new_params` is the result of `maximize` from `params`. The update is a pair: the
        accelerated parameters, and a vector whose squared length is the further gain in the
        objective.
        """
        return None

    def scaled_step(self, params: PyTree, new_params: PyTree, counts: Array) -> Array | None:
        """Return the step Δ from `params` to `new_params`, scaled to squared length Δᵀ I Δ.

        I is the complete-data information for `counts` rows, and the result has a row for each
        component. With None, the stopping rule calibrates the step against the objective's gain.
        """
        return None

    def scale_m_step(
        self, params: PyTree, new_params: PyTree, counts: Array, stats: PyTree
    ) -> Array | None:
        """Return `scaled_step` for the M-step from `stats`. Override it if I depends on `stats`."""
        return self.scaled_step(params, new_params, counts)

    def get_numerical_parts(
        self, params: PyTree, counts: Array, stats: PyTree, fixed: Fixed
    ) -> list[NumericalPart]:
        """Return the parts of `params` that a fit updates by Newton steps, from their scores."""
        return []

    def restate(self, counts: Array, stats: PyTree, params: PyTree, new_params: PyTree) -> PyTree:
        """Return `stats`, computed at `params`, re-centred for an M-step from `new_params`.

        Online EM needs an override if the statistics are moments about the parameters.
        """
        return stats

    @abstractmethod
    def expected_log_density(
        self, params: PyTree, old_params: PyTree, counts: Array, stats: PyTree
    ) -> Array:
        """Return the components' part of Q(params | old_params), Σ_ik r_ik E[ln p(x_i | k)].

        `counts` and `stats` come from the E-step at `old_params`, whose responsibilities are r_ik.
        The result is a scalar.
        """

    def log_prior(self, params: PyTree) -> Array | float:
        """Return the log prior density of `params`, summed over the components."""
        return 0.0

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        """Return a copy with a weak prior that is scaled to `data`. The default adds no prior."""
        return self

    # Initialisation

    def points(self, sample: Data) -> Array:
        """Return the rows of `sample` as points for distance-based clustering, one in each row.

        Similar rows must give nearby points. A coordinate that is missing is NaN.
        """
        return sample.x

    def repartition(self, key: Array, sample: Data, labels: Array, k: int) -> Array:
        """Return the component labels for a random initialisation. The default keeps `labels`.

        Args:
            key: A PRNG key.
            sample: A subsample of the data, with n rows.
            labels: The index of the nearest seed among the `points` for each row, shape ``(n,)``.
            k: The number of components.
        """
        return labels

    @abstractmethod
    def start(self, sample: Data, responsibilities: Array) -> PyTree:
        """Return initial parameters from a partition of `sample`.

        Args:
            sample: A weighted subsample of the data, with n rows.
            responsibilities: The weight of each row in each cluster, shape ``(K, n)``. The result
                must be valid however small a cluster is.
        """

    def draw_start(self, key: Array, sample: Data, responsibilities: Array) -> PyTree:
        """Return `start`. Override it if the partition leaves something to draw with `key`."""
        return self.start(sample, responsibilities)

    # Sampling, imputation and conditioning

    def sample(self, params: PyTree, key: Array, labels: Array, conditioning_data: Data) -> Array:
        """Draw one row from the component that each label selects; return shape ``(n, d)``.

        Args:
            params: The components' parameters.
            key: A PRNG key.
            labels: Component indices, shape ``(n,)``.
            conditioning_data: The covariates and trials of the n rows. `conditioning_data.x` is a
                placeholder.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `sample` for this call.")

    def moments(self, params: PyTree, chunk: Data) -> tuple[Array, Array]:
        """Return each component's means and variances of the missing values of `chunk`.

        The moments are conditional on the row's observed values. Both arrays must broadcast to
        ``(K, d, rows)``.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `moments` to impute.")

    def impute(self, params: PyTree, chunk: Data, posterior: Array) -> tuple[Array, Array]:
        """Return the means and variances of the missing values, marginalised over the components.

        Args:
            params: The components' parameters.
            chunk: The rows to impute.
            posterior: The component probabilities of each row, shape ``(K, rows)``.

        Returns:
            The means and the variances, each of shape ``(d, rows)``.
        """
        means, variances = self.moments(params, chunk)
        responsibilities = posterior[:, None]
        mean = jnp.sum(responsibilities * means, axis=0)
        squared_errors = jnp.where(responsibilities > 0, variances + (means - mean[None]) ** 2, 0)
        return mean, jnp.sum(responsibilities * squared_errors, axis=0)

    def draw_missing(self, params: PyTree, key: Array, labels: Array, chunk: Data) -> Array:
        """Draw the missing values of `chunk` given its observed values and component `labels`.

        The result has shape ``(rows, d)``. The default calls `sample`, which is correct only if the
        columns are independent within a component.
        """
        return self.sample(params, key, labels, chunk)

    def condition(self, params: PyTree, row: Data, kept: tuple[int, ...]) -> tuple[Family, PyTree]:
        """Return the family and parameters of the `kept` columns, conditional on `row`.

        `row` is a single row in which exactly the columns with indices `kept` are missing.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `condition` for this call.")

    # Validation

    def n_codes(self, n_columns: int) -> Sequence[int | None]:
        """Return each column's category count: 0 if it is numeric, or None to accept any."""
        return [0] * n_columns

    def takes_censoring(self, n_columns: int) -> bool:
        """Return whether the kernel supports censored values in data with `n_columns` columns."""
        return False

    def check_shapes(self, params: PyTree, n_components: int, data: Data | None) -> None:
        """Raise unless `params` suit `n_components` and any `data`.

        The default checks only the component axis, so override it to check the column count.
        """
        for name, leaf in get_named_leaves(params).items():
            check_shape(name, leaf, (n_components, *jnp.shape(leaf)[1:]))

    def check_data(self, data: Data) -> None:
        """Raise if `data` cannot be fitted. It is called only with concrete, untraced values."""
        return None

    def data_violations(self, data: Data) -> dict[str, Array]:
        """Map the error message of each constraint on `data` to whether it is violated.

        A message that contains ``{column}`` maps to one flag for each column.
        """
        return {}

    # Before and after a fit

    def prepare(self, data: Data, n_components: int) -> Self:
        """Return the family to iterate with on `data`, which may use preconditioned parameters."""
        return self

    def needs_exact_objective(self, params: PyTree, data: Data) -> Array | bool:
        """Return whether the prepared family's E-step gives ln p at `params` imprecisely."""
        return False

    def compute_residuals(self, params: PyTree, chunk: Data, fixed: Fixed) -> Residuals | None:
        """Return the residuals of `chunk` for the test of whether singular components are valid.

        With None, every component for which `Geometry.is_singular` holds is rejected.
        """
        return None

    def sort_key(self, params: PyTree) -> Array:
        """Return the values by which to sort the components, shape ``(K,)``."""
        return get_first_varying_entry(jax.tree.leaves(params)[0])

    def captions(self, params: PyTree, data: Data) -> Captions:
        """Return labels, from the column names of `data`, for printing the leaves of `params`."""
        return label_columns(params, data.names(), axis=1)

    def flags(self, params: PyTree, sizes: Array, fixed: Fixed) -> Flags:
        """Return diagnostics of the user's `params`, such as the components at a bound.

        `sizes` is the number of rows in each component, shape ``(K,)``.
        """
        bounds = jax.tree.leaves(self.geometry.find_active_bounds(params))
        return Flags(at_bound=jnp.hstack([b.reshape(len(b), -1) for b in bounds]).any(axis=1))

    def find_unidentified(
        self, params: PyTree, data: Data, marginals: Array | None, fixed: Fixed
    ) -> list[Unidentified]:
        """Return a report for each cause that may leave `params` unidentified by `data`.

        `marginals` holds the posterior component probabilities, shape ``(n, K)``, or is None.
        Models pass them only if `data` are known to have missing values, or with `needs_rows`.
        """
        return []


def check_family(family: Family) -> None:
    """Raise TypeError unless `family` is a `Family`."""
    if not isinstance(family, Family):
        raise TypeError(f"family is {family!r}; give one such as families.Gaussian().")


def find_data_violations(family: Family, data: Data) -> dict[str, Array]:
    """Return `family.data_violations`, and any censoring that the family would ignore."""
    violations = family.data_violations(data)
    if data.censoring is None or family.takes_censoring(data.x.shape[1]):
        return violations
    message = (
        "column {column} of x is censored, which needs an Exponential, Weibull, LogNormal or "
        "LinearRegression, a Gaussian with one column or a diagonal covariance, or a family that "
        "`takes_censoring`"
    )
    return violations | {message: data.reduce_any((data.censoring != 0) & ~jnp.isnan(data.x))}


def get_first_varying_entry(leaf: Array) -> Array:
    """Return the first entry of `leaf` that differs clearly between components, shape ``(K,)``."""
    entries = leaf.reshape(len(leaf), -1)
    ranges = jnp.ptp(entries, axis=0)
    return entries[
        :, jnp.argmax(ranges > 1e-3 * jnp.abs(entries).max(axis=0) + 1e-6 * ranges.max())
    ]


def check_type(params: PyTree, kind: type) -> None:
    """Raise a TypeError unless `params` is an instance of `kind`."""
    if not isinstance(params, kind):
        raise TypeError(f"components must be {kind.__name__}, not {type(params).__name__}.")


def check_shape(name: str, leaf: Any, expected: tuple[int, ...]) -> None:
    """Raise a ValueError unless `leaf`, the parameter called `name`, has shape `expected`."""
    if jnp.shape(leaf) != expected:
        raise ValueError(f"{name} has shape {jnp.shape(leaf)}, but must be {expected}.")


def check_columns(
    name: str, leaf: Any, n_components: int, data: Data | None, ranks: tuple[int, ...] = (2,)
) -> None:
    """Raise unless `leaf` has a rank in `ranks`, `n_components` rows and the columns of `data`."""
    shape = jnp.shape(leaf)
    if len(shape) not in ranks or shape[0] != n_components:
        raise ValueError(f"{name} has shape {shape}, but must be ({n_components}, n_columns).")
    if data is not None and data.x.shape[1] != (column_count := (*shape, 1)[1]):
        raise ValueError(f"x has {data.x.shape[1]} columns but the {name} have {column_count}.")
