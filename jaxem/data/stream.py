"""Data that are read a batch at a time."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxem.data.arrays import check_count
from jaxem.data.container import Data
from jaxem.data.schema import Schema
from jaxem.utils.struct import PyTree

_DEFAULT_BATCH_VALUES = 2**22

# A memory map of up to this many bytes is loaded into memory instead of streamed.
_MAX_LOADED_BYTES = 2**28


class StreamError(RuntimeError):
    """A source of batches failed, or changed between passes.

    Attributes:
        params: The last valid parameters, to pass as `init`; None if the fit had not started.
    """

    params: PyTree = None


class Stream:
    """Data too large for memory, read in batches by `fit`, `e_step` and `log_likelihood`.

    Args:
        source: An array to slice along its first axis, such as a memory map; an iterable that
            yields the same batches on every pass, in any order; or a function that returns an
            iterator of batches. A batch is anything that the model accepts as data.
        batch_size: For an array, the number of rows or sequences per batch. By default a batch
            holds about 2²² values.
    """

    def __init__(self, source: Any, batch_size: int | None = None) -> None:
        self.source, self.is_array = source, hasattr(source, "shape")
        # `schema` is what batches are matched to; `headers` is set from the first batch.
        self.schema: Schema = {}
        self.headers: Schema = {}
        if isinstance(source, Iterator):
            raise TypeError(
                "source is an iterator, which gives its batches only once. EM needs many passes, "
                "so give a function that makes the iterator; or see jaxem.online."
            )
        has_batches = self.is_array or isinstance(source, Iterable) or callable(source)
        if not has_batches or isinstance(source, str | bytes):
            raise TypeError(
                f"source is a {type(source).__name__}; give an array, or a list of batches or a "
                "function that yields them. Each batch may be a Data."
            )
        if batch_size is not None and not self.is_array:
            raise ValueError("batch_size applies only to an array; other sources set their own.")
        values_per_row = math.prod(getattr(source, "shape", ())[1:])
        default_size = max(_DEFAULT_BATCH_VALUES // max(values_per_row, 1), 1)
        # Batches aligned to cache lines let JAX use a memory map's pages without copying them.
        default_size -= default_size % 16 * (default_size > 16)
        self.batch_size = (
            default_size if batch_size is None else check_count(batch_size, "batch_size", minimum=1)
        )

    def with_schema(self, schema: Schema) -> Stream:
        """Return a copy whose batches are matched to `schema` as they are read."""
        stream = copy.copy(self)
        stream.schema = schema
        stream.headers = {}
        return stream

    def __iter__(self) -> Iterator[Any]:
        source, size = self.source, self.batch_size
        if self.is_array:
            return (source[start : start + size] for start in range(0, source.shape[0], size))
        return iter(source if isinstance(source, Iterable) else source())


def as_stream(value: Any, takes_sequences: bool) -> Stream | None:
    """Return `value` as a `Stream`, or None if it should be treated as in-memory data.

    Large memory maps are streamed, as are callables and iterables that are not in-memory
    containers. If `takes_sequences`, a memory map is streamed only if it is a batch of sequences.
    """
    if isinstance(value, Stream):
        return value
    if isinstance(value, np.memmap):
        can_split = value.ndim == 3 or not takes_sequences
        return Stream(value) if value.nbytes > _MAX_LOADED_BYTES and can_split else None
    as_in_memory_data = isinstance(value, Data | list | tuple | range | str | bytes | dict)
    if as_in_memory_data or hasattr(value, "shape") or hasattr(value, "__array__"):
        return None
    return Stream(value) if isinstance(value, Iterable) or callable(value) else None
