"""Text tables of parameters, labelled with the names of the data columns that they describe."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxem.core.params import get_named_leaves
from jaxem.utils.struct import PyTree

# For some leaves, by dotted name: the rows of a table, each a caption and an index into the leaf.
Captions = dict[str, list[tuple[str, Any]]]

_MAX_LINES, _MAX_ENTRIES_PER_LINE = 24, 8


def label_axis(axis: int, names: Iterable[Any]) -> list[tuple[str, Any]]:
    """Return a table row, ``(caption, index)``, for each of `names` along `axis` of a leaf."""
    return [(str(name), (*[slice(None)] * axis, j)) for j, name in enumerate(names)]


def label_columns(tree: PyTree, names: list[Any], axis: int) -> Captions:
    """Return captions for each leaf of at most 2 axes whose `axis` has one entry per name."""
    leaves, lines = get_named_leaves(tree).items(), label_axis(axis, names)
    return {
        name: lines
        for name, leaf in leaves
        if leaf.ndim <= 2 and leaf.shape[axis:][:1] == (len(names),)
    }


def nest_captions(parent: Any, captions: Captions) -> Captions:
    """Return `captions` with `parent` prefixed to the name of each leaf."""
    return {f"{parent}.{name}".rstrip("."): lines for name, lines in captions.items()}


def tabulate(leaf: Any, lines: list[tuple[str, Any]]) -> list[str]:
    """Format `leaf` as a table with the rows `lines`, truncated if it is long or wide."""
    leaf, rows = np.asarray(leaf), []
    for caption, index in lines[:_MAX_LINES]:
        values = np.ravel(leaf[index])
        ellipsis = ["..."] * (len(values) > _MAX_ENTRIES_PER_LINE)
        rows.append([caption, *map("{:.5g}".format, values[:_MAX_ENTRIES_PER_LINE]), *ellipsis])
    hidden_count = len(lines) - len(rows)
    return align_columns(rows) + [f"... and {hidden_count} more"] * (hidden_count > 0)


def align_columns(rows: list[list[str]]) -> list[str]:
    """Format `rows` as lines of text, the first column left-aligned and the rest right-aligned."""
    caption_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([row[0].ljust(caption_width), *map(str.rjust, row[1:], widths, strict=True)])
        for row in rows
    ]


def format_array(leaf: Any) -> str:
    """Format the array `leaf` on one line, or only its shape if it has over 16 entries."""
    if leaf.size > 16:
        return f"shape {leaf.shape}"
    text = np.array2string(np.asarray(leaf), separator=", ", formatter={"all": "{:.5g}".format})
    return " ".join(text.split())
