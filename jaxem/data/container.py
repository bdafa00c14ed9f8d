"""The observations that a model is fitted to."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import NDArray

from jaxem.data import arrays, dataframes
from jaxem.data.inputs import ENTRY_FIELDS, Inputs, align_arguments, match_inputs, read_inputs
from jaxem.data.schema import DECLARE_CATEGORIES_ADVICE, Column, Header, Schema
from jaxem.data.segments import Steps, check_lengths, compute_sequence_indices
from jaxem.utils.control import is_traced
from jaxem.utils.hardware import get_hardware
from jaxem.utils.struct import Struct, internal, static

# The optional fields that a model must support explicitly; ignoring one would give wrong results.
OPTIONAL_FIELDS = ("covariates", "labels", "censoring", "trials", "groups", "error_variances")


class MissingSpec(Struct):
    """A static description of the missing values of x, available at trace time.

    Attributes:
        max_missing_count: An upper bound on the missing values per row, excluding rows that are all
            missing.
        run: The size of the blocks of consecutive rows that share a missingness pattern.
        is_static: Whether x is known to have missing values. False for traced data, which may be
            complete.
    """

    max_missing_count: int = static()
    run: int = static(default=1)
    is_static: bool = static(default=True)


class ListLayout(Struct):
    """Marks data passed as a list of arrays, which a sequence model treats as sequences."""

    lengths: tuple[int, ...] = static()


class GroupSpec(Struct):
    """Static upper bounds on the number of groups, and on the number of rows in one."""

    count: int = static()
    max_size: int = static()


class RowSharding(Struct):
    """Marks data whose rows are sharded equally along the given `axes` of `mesh`."""

    mesh: Mesh = static()
    axes: tuple[str, ...] = static()


class ValidRows(Struct):
    """Marks data in which the rows of weight 0 hold values as valid as those of the others."""


class Data(Struct):
    """Observations, with optional weights, covariates and labels, validated on construction.

    A `Data` shares no memory with the NumPy arrays or data frames that are passed to it. pandas
    arguments are aligned with the index of `x`.

    Args:
        x: An array, nested lists or a data frame of shape ``(n, d)``; ``(n,)`` is one column. NaN,
            masked and null values are missing. For a sequence model, rows are time steps; pass
            several sequences as a list of arrays or a batch of shape ``(sequences, steps, d)``.
        weights: The frequency weight of each row, shape ``(n,)``. A row of weight 0 is ignored
            whatever its values, so such rows can pad data sets to a common size. For a sequence
            model, one weight per sequence.
        lengths: The length of each sequence, if `x` holds concatenated sequences or a padded batch.
        covariates: Columns to condition on, with no missing values, shape ``(n, p)`` or ``(n,)``.
            For your own functions, each row's may have any shape.
        labels: Each row's known component, from 0; −1 or missing if unknown.
        censoring: Shaped like `x`: 0 for an exact value, 1 or True if the true value is greater,
            and −1 if it is less.
        trials: The number of trials: a scalar, one per row, or one per entry of `x`.
        groups: Each row's group, as numbers or text in any order. The rows of a group share one
            latent variable, and one weight unless theirs is 0. The field holds integer codes.
        error_variances: The known variances of Gaussian measurement errors, shaped like `x`; or
            their covariances, shape ``(n, d, d)``.
        missingness: The description of the missing values, derived from `x`; None if `x` is
            complete.
        listed: The sequence lengths if `x` is a list of arrays, derived from `x`.
        steps: The sequence index, set by a sequence model, whose methods receive all the sequences
            as concatenated rows.
        spread: The row sharding, set by `fit` when it shards the rows across devices.
    """

    x: Any
    weights: Any = None
    lengths: Any = None
    covariates: Any = None
    labels: Any = None
    censoring: Any = None
    trials: Any = None
    groups: Any = None
    error_variances: Any = None
    missingness: MissingSpec | None = None
    listed: ListLayout | None = None
    steps: Steps | None = None
    spread: RowSharding | None = None
    validity: ValidRows | None = internal()
    group_spec: GroupSpec | None = internal()

    def __post_init__(self) -> None:
        if self.x is None or type(self.x) is int:
            return  # The `in_axes` of a vmap, such as Data(None, weights=0).
        arguments = {
            name: getattr(self, name) for name in ("x", "weights", "lengths", *OPTIONAL_FIELDS)
        }
        arguments = {name: value for name, value in arguments.items() if value is not None}
        self._load(read_inputs(arguments, None, copy=True))

    @classmethod
    def from_inputs(cls, inputs: Inputs) -> Self:
        """Construct data from converted arguments, in the current dtype."""
        data = cls(None)
        data._load(inputs)
        return data

    @classmethod
    def from_shared_memory(cls, x: Any, expected: Header | None = None) -> Self:
        """Construct data that may share memory with `x`, and so must not outlive the current call.

        Args:
            x: As for the constructor.
            expected: The columns to take from `x`, if it has names; None for all its columns.
        """
        if x is None or type(x) is int:
            return cls(x)
        return cls.from_inputs(read_inputs({"x": x}, expected, copy=False))

    def _load(self, inputs: Inputs) -> None:
        """Check `inputs`, and set the fields to their values in the working dtype."""
        headers, listed = inputs.headers, inputs.list_lengths
        if listed is not None:
            vars(self)["listed"] = ListLayout(listed)
        ragged = self.listed is not None and len(set(self.listed.lengths)) > 1
        # A covariate with one category is valid once it is matched to a fit that has two.
        check_covariate_categories(headers, min_count=1)
        fields = {
            name: arrays.view_for_checks(value, name)
            if name in ("x", "covariates")
            else arrays.as_numbers(value, name)
            for name, value in inputs.fields.items()
        }
        vars(self)["lengths"] = fields.pop("lengths", None)
        x = fields["x"]
        if (groups := fields.pop("groups", None)) is not None:
            if groups.shape != x.shape[:1]:
                raise _build_shape_error("groups", x, groups)
            vars(self).update(groups=arrays.to_device(groups), group_spec=_describe_groups(groups))
        if x.ndim == 0 or x.size == 0:
            raise ValueError(f"x is empty (shape {x.shape}); give at least one row and column.")
        if "trials" in fields and fields["trials"].ndim == 0:
            axes = 2 if listed and not ragged else max(x.ndim - 1, 1)
            fields["trials"] = fields["trials"] + np.zeros(x.shape[:axes], np.int8)
        lengths = np.array(self.listed.lengths) if self.listed and ragged else self.lengths
        check = _check_rows if lengths is None else partial(_check_sequences, lengths=lengths)
        try:
            missingness = check(fields, headers)
        except arrays.PrecisionError as error:
            # Deferred to the call that receives these data, which may compute in float64.
            with jax.enable_x64(True):
                missingness = check(fields, headers)
            vars(self)["_precision_error"] = error

        dtype = arrays.get_working_dtype(x.dtype)
        for name, value in fields.items():
            source = inputs.fields[name]
            on_device = isinstance(source, jax.Array) and source.ndim
            vars(self)[name] = _to_device(source if on_device else value, dtype)
        vars(self).update(missingness=missingness, _headers=headers, _inputs=inputs)

    def rebuild(self) -> Data:
        """Construct these data again from their full-precision values, in the current dtype."""
        return Data.from_inputs(self.get_inputs()) if "_inputs" in vars(self) else self

    def get_inputs(self) -> Inputs:
        """Return the converted arguments, or the current fields if a transformation lost them."""
        if inputs := vars(self).get("_inputs"):
            return inputs._replace(headers=self.headers)
        fields = {
            name: getattr(self, name) for name in ("x", "weights", "lengths", *OPTIONAL_FIELDS)
        }
        fields = {name: value for name, value in fields.items() if value is not None}
        list_lengths = None if self.listed is None else self.listed.lengths
        return Inputs(fields, self.headers, list_lengths, None)

    def match(self, schema: Schema) -> Data:
        """Return these data with the columns and codes of `schema` in the fields with headers."""
        if all(schema.get(name, header) == header for name, header in self.headers.items()):
            return self
        inputs = self.get_inputs()
        matched = match_inputs(inputs, schema)
        if all(matched.fields[name] is inputs.fields[name] for name in self.headers):
            return self.replace_unchecked(_headers=matched.headers)
        return Data.from_inputs(matched)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced.

        The other fields keep their column names and their full-precision values.
        """
        if "x" not in changes:
            has_sequences = self.lengths is not None or self.listed is not None
            changes = align_arguments({"x": self.template} | changes, has_sequences)
            del changes["x"]
        data = super().replace(**changes)
        vars(data)["group_spec"] = None if data.groups is None else _describe_groups(data.groups)
        if "_inputs" not in vars(self) or "_inputs" not in vars(data):
            return data
        old, new = self.get_inputs(), data.get_inputs()
        unchanged = [name for name in old.fields if name not in changes]
        fields = {n: old.fields[n] for n in unchanged if old.fields[n].shape == new.fields[n].shape}
        headers = new.headers | {
            name: old.headers[name] for name in unchanged if name in old.headers
        }
        x_inputs = new if "x" in changes else old
        inputs = Inputs(new.fields | fields, headers, x_inputs.list_lengths, x_inputs.template)
        return data.replace_unchecked(_headers=headers, _inputs=inputs)

    @property
    def source(self) -> Any:
        """`x` as one array at its input precision, unless a JAX transformation dropped it."""
        return self.get_inputs().fields.get("x")

    @property
    def template(self) -> Any:
        """The `Inputs.template`, or None if a transformation lost it."""
        return self.get_inputs().template

    @property
    def is_nested_list(self) -> bool:
        """Whether `x` was given as Python lists of equal length."""
        return self.get_inputs().is_nested_list

    @property
    def headers(self) -> Schema:
        """The headers of the fields that were frames or series. JAX transformations drop them."""
        return vars(self).get("_headers", {})

    def copy_headers_from(self, other: Data) -> Self:
        """Return a copy of these data with the `headers` of `other`."""
        return self.replace_unchecked(_headers=other.headers)

    def columns(self, field: str = "x") -> Header:
        """Return the header of `field`, with column indices as names unless it was a data frame."""
        width = 0 if (values := getattr(self, field)) is None else values.shape[1]
        header = self.headers.get(field) or tuple(map(Column, range(width)))
        return (header[0]._replace(name=0),) if header and header[0].name is None else header

    def names(self, field: str = "x") -> list[Any]:
        """Return the column names of `field`."""
        return [column.name for column in self.columns(field)]

    def name(self, column: int | np.integer[Any], field: str = "x") -> str:
        """Return the name of the column of `field` at index `column`, formatted for a message."""
        return repr(self.names(field)[column])

    def replace_unchecked(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied, without validation or transfer to the device."""
        data = object.__new__(type(self))
        vars(data).update(vars(self), **changes)
        return data

    def as_weighted_rows(self) -> Self:
        """Return these data with explicit weights, and without the sharding marker `spread`."""
        return self.replace_unchecked(weights=self.row_weights, spread=None)

    def take(self, index: Any) -> Self:
        """Return the rows at `index`, without the sharding marker `spread`."""
        return jax.tree.map(lambda leaf: leaf[index], self.replace_unchecked(spread=None))

    def select(self, columns: Sequence[int]) -> Self:
        """Return the data with only the `columns` (indices) of `x` and of fields like it."""
        fields = {name: getattr(self, name) for name in ("x", *ENTRY_FIELDS)}
        changes = {
            name: value[:, np.asarray(columns)]
            for name, value in fields.items()
            if value is not None and value.shape == self.x.shape
        }
        if np.ndim(self.error_variances) == 3:
            changes["error_variances"] = self.error_variances[:, *np.ix_(columns, columns)]
        header = self.columns()
        return self.replace_unchecked(
            **changes, _headers=self.headers | {"x": tuple(header[j] for j in columns)}
        )

    @property
    def sequence_steps(self) -> Steps:
        """`steps`, for code that requires sequences. Raises `ValueError` for independent rows."""
        if self.steps is None:
            raise ValueError("These data are independent rows; sequences need an HMM or the like.")
        return self.steps

    @property
    def is_grouped(self) -> bool:
        """Whether the rows have been sorted into groups, which `steps` indexes."""
        return self.steps is not None and self.steps.is_grouped

    @property
    def n_rows(self) -> int:
        """The number of rows, padding included."""
        return self.x.shape[0]

    @property
    def row_weights(self) -> Array:
        """The weights, or ones if there are none."""
        return jnp.ones(self.n_rows, self.x.dtype) if self.weights is None else self.weights

    @property
    def total_weight(self) -> Array:
        """The sum of the weights."""
        return (
            jnp.asarray(self.n_rows, self.x.dtype) if self.weights is None else self.weights.sum()
        )

    @property
    def n_used(self) -> Array:
        """The number of rows of positive weight."""
        if self.weights is None:
            return self.total_weight
        return jnp.sum(self.weights > 0, dtype=self.x.dtype)

    def list_numeric_columns(self) -> list[Any]:
        """Return `x` and any covariates, each of shape ``(n, columns)``."""
        return [a.reshape(self.n_rows, -1) for a in (self.x, self.covariates) if a is not None]

    def reduce_any(self, mask: Array) -> Array:
        """Return, per column, whether `mask` is true in any row of positive weight."""
        used = self.row_weights > 0
        return jnp.any(mask & used.reshape(-1, *[1] * (mask.ndim - 1)), axis=0)

    def violations(self) -> dict[str, Array]:
        """Return a flag per error message, for checks that construction may have skipped.

        A flag is true if the check fails. It has one entry per column if the message has a
        ``{column}`` placeholder.
        """
        violations, total = {}, self.total_weight
        if self.weights is not None:
            valid = jnp.all(self.weights >= 0) & (total > 0) & (total < np.inf)
            message = "weights must be finite, not negative and not all zero"
            if self.steps:
                message += (
                    ", and equal within each group"
                    if self.is_grouped
                    else ", and some sequence must have a step"
                )
            violations[message] = ~valid
        if self.censoring is not None:
            valid = (self.censoring == 0) | (jnp.abs(self.censoring) == 1) | jnp.isnan(self.x)
            violations["censoring must be 0, 1 or −1 in column {column}"] = self.reduce_any(~valid)
        return violations


def match_data(value: Any, schema: Schema) -> Any:
    """Return frames or a `Data` with the columns and codes of `schema`; arrays are unchanged."""
    if isinstance(value, Data):
        return value.match(schema)
    parts = value if isinstance(value, list | tuple) else [value]
    if "x" in schema and any(dataframes.wrap(part) is not None for part in parts):
        return Data.from_shared_memory(value, schema["x"])
    return value


def check_covariate_categories(headers: Schema, min_count: int = 2) -> None:
    """Raise unless each categorical covariate has from `min_count` to two categories."""
    for column in headers.get("covariates", ()):
        count = len(column.categories)
        if count and not min_count <= count <= 2:
            advice = "make indicators of them" if count > 2 else DECLARE_CATEGORIES_ADVICE
            raise ValueError(
                f"column {column.name!r} of covariates has {count} categories; only two can be one "
                f"column of 0 and 1, so {advice}."
            )


def as_data(value: Any) -> Data:
    """Convert `value` to a `Data` of independent rows, and validate the shapes of its fields."""
    data = value if isinstance(value, Data) else Data.from_shared_memory(value)
    if data.lengths is not None or (data.listed and len(set(data.listed.lengths)) > 1):
        raise ValueError(
            "The data are sequences, but this model takes independent rows of equal length. "
            "If they are batches of rows, wrap them in jaxem.Stream."
        )
    if data.listed:
        data = data.replace_unchecked(listed=None)
    if getattr(data.x, "ndim", 0) not in (1, 2):
        hint = " If it holds batches of rows, wrap them in jaxem.Stream." * (np.ndim(data.x) == 3)
        raise ValueError(
            f"x must have shape (n, d) or (n,), but has shape {np.shape(data.x)}.{hint}"
        )
    n, d, changes = data.n_rows, data.x.size // data.n_rows, {}
    widths = {
        "x": [d],
        "covariates": None,
        "censoring": [d],
        "trials": [1, d],
        "error_variances": [d],
    }
    for name in ("x", "weights", *OPTIONAL_FIELDS):
        if (field := getattr(data, name)) is None:
            continue
        max_rank = field.ndim if name == "covariates" else 2 if name in widths else 1
        max_rank += name == "error_variances" and field.shape[1:] == (d, d)
        if field.shape[:1] != (n,) or field.ndim > max_rank:
            raise _build_shape_error(name, data.x, field)
        if name in widths and field.ndim == 1:
            changes[name] = field = arrays.reshape(field, (n, 1))
        if (allowed := widths.get(name)) and field.shape[1] not in allowed:
            raise ValueError(f"{name} has {field.shape[1]} columns but x has {d}.")
    return data.replace_unchecked(**changes) if changes else data


def _check_rows(fields: dict[str, Any], names: dict[str, Any]) -> MissingSpec | None:
    """Validate the concrete values in `fields`, and return the `MissingSpec` of x or None."""
    x, weights = fields["x"], fields.get("weights")
    if isinstance(weights, np.ndarray):
        if weights.ndim == 0 or weights.shape[-1] not in x.shape:
            raise _build_shape_error("weights", x, weights)
        arrays.check_weights(weights)
    if x.ndim > 2 or is_traced(weights):
        return _describe_missingness(x, None)
    if weights is not None and weights.shape[-1] != len(x):
        if weights.ndim == 1:
            raise _build_shape_error("weights", x, weights)
        return _describe_missingness(x, None)
    used = None if weights is None else np.asarray(np.atleast_2d(weights).any(axis=0))
    all_in_range = {}
    for name in ("x", "covariates"):
        values = fields.get(name)
        if values is None or is_traced(values):
            continue
        if values.shape[:1] == x.shape[:1] and values.size:
            dtype = arrays.get_working_dtype(x.dtype)
            all_in_range[name] = arrays.check_values(values, name, dtype, used, names.get(name))
    return None if all_in_range.get("x") else _describe_missingness(x, used)


def _check_sequences(
    fields: dict[str, Any], names: dict[str, Any], lengths: Any
) -> MissingSpec | None:
    """Apply `_check_rows` to `fields` that hold sequences of the given `lengths`."""
    x, weights = fields["x"], fields.get("weights")
    if x.ndim > 3 or lengths.ndim > 1 or is_traced((lengths, weights)):
        return _describe_missingness(x, None)
    check_lengths(shape := x.shape[: max(x.ndim - 1, 1)], lengths, weights)
    position, sequence_index = compute_sequence_indices(shape, lengths)
    if weights is not None:
        arrays.check_weights(weights)
    rows = {
        name: value.reshape(len(position), -1)
        for name, value in fields.items()
        if name in ("x", "covariates") and value.shape[: len(shape)] == shape
    }
    used = (position >= 0) & (True if weights is None else weights[sequence_index] > 0)
    return _check_rows(rows | {"weights": used}, names)


def _describe_missingness(x: Any, used: NDArray[np.bool_] | None) -> MissingSpec | None:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    d = x.shape[-1] if x.ndim > 1 else 1
    if is_traced(x):
        return MissingSpec(d - 1, is_static=False)
    if not np.isnan(x.min()):
        return None
    counts = np.asarray(x.__array_namespace__().isnan(x).reshape(-1, d).sum(axis=1))
    if used is not None and not counts[used].any():
        return None
    # Round the bound up, so that similar data share a compiled program.
    max_missing = int(counts[counts < d].max(initial=0))
    granularity = max(2 ** (max_missing.bit_length() - 3), 4)
    return MissingSpec(min(-(-max(max_missing, 1) // granularity) * granularity, d - 1))


def _describe_groups(codes: Any) -> GroupSpec:
    if is_traced(codes):
        return GroupSpec(len(codes), len(codes))
    sizes = np.bincount(np.asarray(codes))
    return GroupSpec(len(sizes), int(sizes.max()))


def _to_device(array: Any, dtype: np.dtype[Any]) -> Array:
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype else array.astype(dtype)
    is_ready = array.dtype == dtype and array.flags.c_contiguous and array.ctypes.data % 64 == 0
    with np.errstate(over="ignore"):  # Only rows of weight zero can overflow.
        if is_ready or array.size < 2**19 or get_hardware().is_accelerator:
            return arrays.to_device(np.asarray(array, dtype))
        return arrays.to_device(arrays.copy_aligned(array, dtype))


def _build_shape_error(name: str, x: Any, field: Any) -> ValueError:
    return ValueError(f"{name} has shape {field.shape} but x has {len(x)} rows; give one each.")
