"""Columns with many numbers in a cell: lists at any depth, Spark's vectors and bracketed text."""

from __future__ import annotations

import math
import re
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpca.linalg import Array, Sparse
from dpca.sources.arrow import (
    as_text,
    from_numpy,
    is_list,
    is_spark_vector,
    is_text,
    is_valid,
    to_numpy,
    unwrapped,
    without_empty,
)

Shape = tuple[int, ...]

_OPENS = r"[\[({]"
_CLOSES = r"[\])}]"
_ITEM = r"([-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)|null|none|\.\.\.)"
# Wider than what can be read, so that a vector is refused rather than taken for a label.
_BRACKETED = re.compile(
    rf"(?!\([\d.,]*\)$)(?=.*\d){_OPENS}(?:[][(){{}},;\s]|{_ITEM}(?![-+.\w]))++",
    re.IGNORECASE | re.DOTALL,
)
_WRAPPERS = {
    r"np\.\w+\(([^()]*)\)": r"\1",
    r"(?s)^(?:array|tensor)\((.*\])[^]]*\)$": r"\1",
    r"^c\(": "(",
    r"['\"]": "",
}
"""Python, NumPy, PyTorch and R print these around the numbers."""


class Misfit(Exception):
    """The vector in `row` is not like the others. `reason` completes "the column holds"."""

    def __init__(self, row: int, reason: str) -> None:
        self.row = row
        self.reason = reason


def looks_like_vector(cell: str) -> bool:
    """Tell `[1, 2]` or `(1, 2)` from the interval `(1, 2]` and the accountant's `(1,234)`."""
    for pattern, kept in _WRAPPERS.items():
        cell = re.sub(pattern, kept, cell.strip())
    return cell[:1] + cell[-1:] in ("[]", "()", "{}") and _BRACKETED.fullmatch(cell) is not None


def _bare(cells: pa.Array) -> pa.Array:
    if pc.match_substring_regex(cells, "[('\"]").true_count:
        for pattern, kept in _WRAPPERS.items():
            cells = pc.replace_substring_regex(cells, pattern, kept)
    return cells


def text_shapes(column: pa.Array) -> Counter[Shape]:
    """Give the shapes of those among the first cells that look like vectors."""
    cells = _bare(as_text(column)[:16]).to_pylist()
    return Counter(map(_text_shape, filter(looks_like_vector, cells)))


def usual_shape(column: pa.Array) -> Shape | None:
    """Give the shape of most vectors in `column`, which has no nulls, or None if all are empty."""
    column = unwrapped(column)
    if is_text(column.type):
        return _commonest(text_shapes(column))
    if not (is_spark_vector(column.type) or is_list(column.type)):
        return ()
    lengths = _spark_sizes(column) if is_spark_vector(column.type) else _lengths(column)
    if (outer := _commonest(Counter((n,) for n in lengths.tolist() if n))) is None:
        return None
    inner = usual_shape(column.flatten().drop_null()) if is_list(column.type) else ()
    return None if inner is None else outer + inner


def _commonest(shapes: Counter[Shape]) -> Shape | None:
    return shapes.most_common(1)[0][0] if shapes else None


def without_blanks(column: pa.Array) -> pa.Array:
    """Put null for text that is empty, which is how a missing vector is often written."""
    if pa.types.is_binary_view(column.type):  # from which Arrow cannot drop the nulls
        return column.cast(pa.large_binary())
    if not is_text(column.type):
        return unwrapped(column)
    return without_empty(pc.utf8_trim_whitespace(as_text(column)))


def items_of(column: pa.Array, shape: Shape) -> pa.Array:
    """Give the values of `column`, which has no nulls, row after row."""
    if is_spark_vector(column.type):
        return _spark_items(column, math.prod(shape))
    if is_text(column.type):
        return _text_items(_bare(column), shape)
    for depth, size in enumerate(shape):
        if not is_list(column.type):
            break
        _require_length(_lengths(column), size, math.prod(shape[:depth]))
        column = unwrapped(column.flatten())
    else:
        if not is_list(column.type):
            return column
    raise Misfit(0, "lists that are nested otherwise than in other rows")


def _lengths(lists: pa.Array) -> Array:
    return to_numpy(pc.list_value_length(lists))


def _require_length(lengths: Array, size: int, per_row: int = 1) -> None:
    odd = np.flatnonzero(lengths != size)
    if len(odd):
        reason = f"a list of {lengths[odd[0]]} values, where other rows have {size}"
        raise Misfit(int(odd[0]) // per_row, reason)


def _is_sparse(vectors: pa.Array) -> Array:
    sparse: Array = to_numpy(vectors.field("type")) == 0
    return sparse


def _spark_sizes(vectors: pa.Array) -> Array:
    stated = to_numpy(vectors.field("size"))
    stored = _lengths(vectors.field("values"))
    return np.where(_is_sparse(vectors), stated, stored)


def spark_rows(vectors: pa.Array, width: int) -> Sparse:
    """Read Spark's vectors from a column that has no nulls. An index may repeat."""
    _require_length(_spark_sizes(vectors), width)
    sparse = _is_sparse(vectors)
    items = vectors.field("values").flatten().cast(pa.float64())
    counts = _lengths(vectors.field("values"))
    indexed = _lengths(vectors.field("indices"))
    odd = np.flatnonzero(indexed != counts * sparse)
    if len(odd):
        raise Misfit(int(odd[0]), "a vector whose indices and values differ in number")
    given = to_numpy(vectors.field("indices").flatten())
    ends = np.append(0, np.cumsum(counts))
    odd = np.flatnonzero((given < 0) | (given >= width))
    if len(odd):
        row = int(np.searchsorted(np.cumsum(indexed), odd[0], "right"))
        raise Misfit(row, f"index {given[odd[0]]} in a vector of {width} values")
    indices = np.empty(len(items), np.int32)
    of_sparse = np.repeat(sparse, counts)
    indices[of_sparse] = given
    indices[~of_sparse] = np.tile(np.arange(width), np.sum(~sparse))
    values = (
        np.where(is_valid(items), to_numpy(items), np.nan) if items.null_count else to_numpy(items)
    )
    return Sparse(values, indices, ends, width)


def stored_counts(vectors: pa.Array) -> Array:
    return _lengths(vectors.field("values"))


def _spark_items(vectors: pa.Array, width: int) -> pa.Array:
    if _is_sparse(vectors).any():
        return from_numpy(spark_rows(vectors, width).matrix().toarray())
    _require_length(_spark_sizes(vectors), width)
    return vectors.field("values").flatten().cast(pa.float64())


def _text_shape(cell: str) -> Shape:
    brackets = re.sub(r"[^][(){}]", "", cell)
    depth = 0
    opened = Counter[int]()
    for bracket in brackets:
        depth += 1 if bracket in "[({" else -1
        opened[depth] += bracket in "[({"
    counts = [*filter(None, opened.values()), len(re.findall(r"[^][(){},\s]+", cell))]
    return tuple(max(inner // outer, 1) for outer, inner in pairwise(counts))


def _text_pattern(shape: Shape) -> str:
    """Give what is left of a regular vector's text when only brackets and items, as x, remain."""
    return f"[{_text_pattern(shape[1:]) * shape[0]}]" if shape else "x"


def _text_items(cells: pa.Array, shape: Shape) -> pa.Array:
    bare = pc.utf8_trim(cells, "[](){} \t\r\n")
    if len(shape) > 1:
        outline = pc.replace_substring_regex(cells, r"[^][(){},\s]+", "x")
        for pattern, mark in ((r"[,\s]", ""), (_OPENS, "["), (_CLOSES, "]")):
            outline = pc.replace_substring_regex(outline, pattern, mark)
        bare = pc.replace_substring_regex(bare, r"[][(){}]", "")
        is_regular = pc.equal(outline, _text_pattern(shape))
    else:
        is_regular = pc.match_substring_regex(cells, rf"(?s)^{_OPENS}.*{_CLOSES}$")
    if (row := pc.index(is_regular, False).as_py()) >= 0:
        problem = "which is not a dense list of numbers, closed and shaped like the others"
        raise Misfit(row, f"{cells[row].as_py()[:60]!r}, {problem}")
    has_commas = pc.any(pc.match_substring(bare, ",")).as_py()
    lists = pc.split_pattern(bare, ",") if has_commas else pc.ascii_split_whitespace(bare)
    items = pc.ascii_trim_whitespace(lists.flatten())
    with suppress(pa.ArrowInvalid):
        numbers = items.cast(pa.float64())
        _require_length(_lengths(lists), math.prod(shape))
        return numbers
    items = pc.replace_substring_regex(items, "(?i)^(null|none)$", "nan")
    is_number = pc.match_substring_regex(items, rf"(?i)^{_ITEM}$")
    if (odd := pc.index(pc.and_not(is_number, pc.equal(items, "...")), False).as_py()) >= 0:
        item = items[odd].as_py()
        cause = "so values were left out in printing" if "..." in item else "which is not a number"
        row = pc.list_parent_indices(lists)[odd].as_py()
        raise Misfit(row, f"a list with {item[:40]!r} in it, {cause}")
    _require_length(_lengths(lists), math.prod(shape))
    return items.cast(pa.float64())
