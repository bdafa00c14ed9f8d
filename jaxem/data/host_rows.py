"""Rows of the user's data as NumPy arrays, at their input precision."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxem.data import arrays
from jaxem.data.container import Data
from jaxem.data.inputs import read_field
from jaxem.data.stream import Stream
from jaxem.utils.control import is_traced
from jaxem.utils.hardware import is_on_accelerator

# A sample has up to this many rows, and fewer if they would hold more than this many values.
_MAX_SAMPLE_ROWS = 512
_MAX_SAMPLE_VALUES = 2**15
_MIN_SAMPLE_ROWS = 64

# The maximum number of sequences of a list, or batches of a stream, that are sampled.
_MAX_SAMPLED_PARTS = 64


class HostRows(NamedTuple):
    """The rows of positive weight of `x` and `covariates`, each of shape ``(rows, columns)``.

    Attributes:
        x: In the dtype of the source.
        covariates: None if the data have none.
    """

    x: NDArray[Any]
    covariates: NDArray[Any] | None = None

    @property
    def is_narrow(self) -> bool:
        """Whether `x` was given in float32 or half precision."""
        return self.x.dtype.kind not in "iub" and self.x.dtype.itemsize <= 4

    def stack_columns(self) -> NDArray[np.float64]:
        """Return the columns of `x` and then those of `covariates`, in float64."""
        if self.covariates is None:
            return self.x.astype(np.float64)
        return np.hstack([self.x, self.covariates], dtype=np.float64)


def sample_rows(value: Any, takes_sequences: bool, size_factor: int = 1) -> HostRows | None:
    """Return `read_rows` for a few hundred rows, or for `size_factor` times as many."""
    max_rows, max_values = size_factor * _MAX_SAMPLE_ROWS, size_factor * _MAX_SAMPLE_VALUES
    return read_rows(value, takes_sequences, max_rows, max_values)


def read_rows(
    value: Any, takes_sequences: bool, max_rows: int = 2**62, max_values: int = 2**62
) -> HostRows | None:
    """Return evenly spaced rows of a public function's `data` argument, by default all of them.

    Args:
        value: The argument.
        takes_sequences: Whether the model takes a list of vectors as sequences, not as rows.
        max_rows: The maximum number of rows to return.
        max_values: The maximum number of values to return, unless that leaves very few rows.

    Returns:
        None for a stream, for traced data and for invalid data, which the public function reports.
    """
    if isinstance(value, RecordedStream):
        return _concatenate(value.samples)
    try:
        if isinstance(value, Data):
            return _read_data(value, takes_sequences, max_rows, max_values)
        if isinstance(value, np.ndarray | jax.Array):
            return None if is_traced(value) else _read_fields({"x": value}, max_rows, max_values)
        if takes_sequences and arrays.get_list_lengths(value):
            parts = value[_get_stride(len(value), _MAX_SAMPLED_PARTS)]
            quota = max_rows // len(parts)
            return _concatenate([_read_table(part, quota, max_values) for part in parts])
        if isinstance(value, list | tuple) or hasattr(value, "__array__"):
            return _read_table(value, max_rows, max_values)
    except TypeError, ValueError, IndexError:
        pass
    return None


def _read_table(value: Any, max_rows: int, max_values: int) -> HostRows:
    """Read a frame, a series or nested lists, converting only the rows that are returned."""
    rows = getattr(value, "iloc", value)[_get_stride(len(value), max_rows)]
    return _read_fields({"x": read_field(rows, "x")[0]}, max_rows, max_values)


def _read_data(data: Data, takes_sequences: bool, max_rows: int, max_values: int) -> HostRows:
    inputs = data.get_inputs()
    fields, listed = dict(inputs.fields), inputs.list_lengths
    x: Any = fields.get("x")
    lengths = fields.get("lengths")
    if listed is not None and len(set(listed)) > 1:
        lengths = listed
    elif listed is not None and takes_sequences and np.ndim(x) == 2:
        fields["x"] = x = np.asarray(x)[..., None]
    if lengths is not None and np.ndim(x) < 3 and "weights" in fields:
        fields["weights"] = np.repeat(np.asarray(fields["weights"]) > 0, np.asarray(lengths, int))
    return _read_fields(fields, max_rows, max_values)


def _read_fields(fields: dict[str, Any], max_rows: int, max_values: int) -> HostRows:
    """Read rows or a batch of sequences, and leave out padding and rows of weight 0."""
    shape = np.shape(fields["x"])
    is_batch = len(shape) == 3
    if len(shape) > 1:
        max_rows = min(max_rows, max(max_values // max(shape[-1], 1), _MIN_SAMPLE_ROWS))
    rows = _get_stride(shape[0], max_rows // 8 if is_batch else max_rows)
    x = read_slice(fields["x"], rows)
    steps = _get_stride(shape[1], max_rows // max(len(x), 1)) if is_batch else slice(None)
    is_used = np.ones(x.shape[: 1 + is_batch], bool)
    if "weights" in fields and np.shape(fields["weights"]) == shape[:1]:
        is_used.T[...] = read_slice(fields["weights"], rows) > 0
    if is_batch and "lengths" in fields:
        is_used &= np.arange(shape[1]) < read_slice(fields["lengths"], rows)[:, None]
    is_used = is_used[..., steps]

    def flatten_rows(values: NDArray[Any]) -> NDArray[Any]:
        values = (values[:, steps] if is_batch else values).reshape(is_used.size, -1)
        return values if is_used.all() else values[is_used.ravel()]

    if (covariates := fields.get("covariates")) is None:
        return HostRows(flatten_rows(x))
    covariates = covariates.reshape(*shape[: 1 + is_batch], -1)
    return HostRows(flatten_rows(x), flatten_rows(read_slice(covariates, rows)))


def _get_stride(length: int, max_count: int) -> slice:
    """Return a slice of at most `max_count` indices. An odd step avoids even periods."""
    return slice(None, None, -(-length // max(max_count, 1)) | 1)


def read_slice(values: Any, rows: slice) -> NDArray[Any]:
    """Return `values[rows]` as a NumPy array, copying no other row from an accelerator."""
    if isinstance(values, jax.Array) and not is_on_accelerator(values):
        values = np.asarray(values)  # A view, whereas slicing would compile a program.
    if type(values) is np.ndarray and values.dtype.kind in "fiub":
        return values[rows]
    return np.asarray(arrays.as_numbers(values[rows], "x"))


def _concatenate(parts: list[HostRows]) -> HostRows | None:
    if not parts:
        return None
    covariates = [part.covariates for part in parts if part.covariates is not None]
    x = np.concatenate([part.x for part in parts])
    return HostRows(x, np.concatenate(covariates) if len(covariates) == len(parts) else None)


class StreamView(Stream):
    """A stream that shares the attributes of another stream, and yields that stream's batches."""

    __slots__ = ("stream",)

    def __init__(self, stream: Stream) -> None:
        self.__dict__ = vars(stream)
        self.stream = stream


class RecordedStream(StreamView):
    """A stream that samples the first batches of its first pass, to avoid an extra pass."""

    __slots__ = ("samples", "takes_sequences")

    def __init__(self, stream: Stream, takes_sequences: bool) -> None:
        super().__init__(stream)
        self.samples: list[HostRows] = []
        self.takes_sequences = takes_sequences

    def __iter__(self) -> Iterator[Any]:
        is_first_pass = not self.samples
        for batch in self.stream:
            is_recorded = is_first_pass and len(self.samples) < _MAX_SAMPLED_PARTS
            if is_recorded and (sample := sample_rows(batch, self.takes_sequences)) is not None:
                # The source may reuse its buffer.
                self.samples.append(jax.tree.map(np.copy, sample))
            yield batch
