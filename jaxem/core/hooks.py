"""Optional methods that have a neutral default, in groups that `Model` inherits.

`Model` describes the arguments that they share.
"""

from collections.abc import Sequence
from typing import Any, Self

from jax import Array

from jaxem.core.captions import Captions
from jaxem.core.flags import Flags
from jaxem.core.identification import Unidentified
from jaxem.core.masks import get_masks
from jaxem.core.newton.objective import NumericalPart
from jaxem.core.params import Fixed
from jaxem.core.stats import Summary
from jaxem.data.container import Data, as_data
from jaxem.utils.struct import PyTree


class Validation:
    """Checks that turn bad input into clear errors."""

    def preprocess_data(self, data: Data) -> Data:
        """Return `data` in the layout that the other methods take. This must be idempotent."""
        return as_data(data)

    def n_codes(self, n_columns: int) -> Sequence[int | None]:
        """Return the category count of each of `n_columns` columns.

        An entry is 0 for a numeric column, and None if the model accepts any column there.
        """
        return [None] * n_columns

    def check_shapes(self, params: PyTree, data: Data | None) -> None:
        """Raise if the shapes of `params` are incompatible with the model or with `data`."""

    def check_data(self, data: Data) -> None:
        """Raise if `data` cannot be fitted. Called only with concrete values, never tracers."""

    def check_start(self, params: PyTree, data: Data) -> None:
        """Raise if `params` are an invalid start for `data`. Called only with concrete values."""

    def data_violations(self, data: Data) -> dict[str, Array]:
        """Return ``{error message: is violated}`` for each constraint on `data`.

        A message that contains ``{column}`` has one flag for each column.
        """
        return {}

    def check_q(self, q: Any, data: Data) -> PyTree:
        """Return a user's `q` in the form that `posterior` returns, or raise if it is invalid."""
        return q


class Iteration:
    """Information with which a fit starts better, steps further and stops more precisely."""

    def conform(self, start: PyTree, like: PyTree) -> PyTree:
        """Return the random `start` with the structural zeros of the user's parameters `like`."""
        return start

    def with_defaults(self, params: PyTree, data: Data) -> PyTree:
        """Return `params` with their data-dependent defaults recomputed from `data`.

        These are the leaves that a start derives from the data and EM does not update, such as the
        default prior of a `VariationalMixture`.
        """
        return params

    def get_min_search_rows(self, fixed: Fixed) -> int | None:
        """Return the minimum subsample size on which to rank starts; None to require all rows."""
        return 4096

    def leap(
        self, params: PyTree, new_params: PyTree, stats: PyTree, fixed: Fixed
    ) -> tuple[PyTree, Array] | None:
        """Return an accelerated M-step (such as PX-EM) with the fixed points of `m_step`, or None.

        Accelerators use it in place of `new_params`, unless it lowers the objective.

        Args:
            params: The parameters at which the E-step was taken.
            new_params: The result of the ordinary M-step.
            stats: The statistics at `params`.
            fixed: The names of the leaves that must keep their values.

        Returns:
            The accelerated parameters, and a vector to append to `scaled_step` whose squared norm
            is the additional gain. None if the model has no accelerated M-step.
        """
        return None

    def scaled_step(self, params: PyTree, new_params: PyTree, stats: PyTree) -> Array | None:
        """Return the EM step Δ from `params` to `new_params` as a vector of squared norm Δᵀ I Δ.

        I is the complete-data information, computed from `stats`. If the result is None, the
        stopping rule calibrates the step against the gain in the objective.
        """
        return None

    def solves_masks(self, fixed: Fixed) -> bool:
        """Return whether `conditional_m_step` and `restore_fixed` maximise Q under `fixed`'s masks.

        Otherwise Newton's method continues from their result.
        """
        return False

    def get_numerical_parts(
        self, params: PyTree, stats: PyTree, fixed: Fixed
    ) -> list[NumericalPart]:
        """Return the parts of `params` that a fit updates by Newton steps, from their scores.

        If there are any, the fit applies `drop_rows` to `stats`, and `m_step` must then leave those
        parts unchanged.
        """
        return []

    def restate(self, stats: PyTree, params: PyTree, new_params: PyTree) -> PyTree:
        """Return `stats`, taken at `params`, re-centred for an M-step from `new_params`.

        Online EM needs this method if the statistics are moments about the parameters.
        """
        return stats

    def start_chain(self, params: PyTree, data: Data) -> PyTree:
        """Return the initial sampler state, which is the first `chain` of `sample_stats`."""
        return None


class Preparation:
    """Work that a fit does once, to make its steps cheaper or better conditioned."""

    def prepare(self, data: Data) -> Self:
        """Return the prepared model, with which EM iterates on `data`.

        It may use other coordinates for the parameters; see `Geometry.to_internal`. An
        eager `fit` calls this method outside `jit`, so it may inspect the values that are not
        traced.
        """
        return self

    def can_prepare(self, fixed: Fixed) -> bool:
        """Return whether `prepare` keeps the meaning of the entries that `fixed` masks."""
        return not get_masks(fixed)

    def can_pad(self, data: Data) -> bool:
        """Return whether an eager call may append rows of weight 0 to `data`, to reuse a program.

        Every method must then ignore such rows, and the E-step's statistics must add over rows.
        """
        return False

    def reduce(self, data: Data) -> tuple[Data, ...] | None:
        """Return data sets whose E-steps sum to the E-step of `data` at less cost, or None.

        Called only with concrete values.
        """
        return None

    def summarize(self, data: Data) -> Summary | None:
        """Return a `Summary` of `data`, or None. It is used only if no value is missing.

        Unlike `reduce`, this method is also called under a trace.
        """
        return None

    def needs_exact_objective(self, params: PyTree, data: Data) -> Array | bool:
        """Return whether this prepared model's `e_step` loses precision in ln p at `params`."""
        return False


class Reporting:
    """Diagnostics and labels for the result of a fit."""

    def is_singular(self, params: PyTree, fixed: Fixed) -> Array | None:
        """Return whether a variance in `params` is at its floor; None if that is impossible.

        The run may continue, but counts as collapsed unless `examine_degeneracy` accepts it.
        """
        return None

    def captions(self, params: PyTree, data: Data) -> Captions:
        """Return the column names with which to print each leaf of `params`; see `Captions`.

        The key ``"flags.at_bound"`` names the entries of that flag.
        """
        return {}

    def flags(self, params: PyTree, data: Data, fixed: Fixed) -> Flags:
        """Return the diagnostics of the user's `params`. Called on the prepared model."""
        return Flags()

    def find_unidentified(self, params: PyTree, data: Data, fixed: Fixed) -> list[Unidentified]:
        """Return a report for each cause that may leave parameters unidentified by the data."""
        return []
