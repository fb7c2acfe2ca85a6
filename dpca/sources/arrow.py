"""Arrow's types as PCA sees them, and its arrays as NumPy's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpca.linalg import Array

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def plain(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def is_list(kind: pa.DataType) -> bool:
    return isinstance(plain(kind), _LISTS)


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else plain(kind)
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else plain(kind)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_spark_vector(kind: pa.DataType) -> bool:
    names = {field.name for field in kind} if pa.types.is_struct(kind) else None
    return names == {"type", "size", "indices", "values"} and is_list(kind["values"].type)


def item_type(kind: pa.DataType) -> pa.DataType:
    """Give the type of the values in a vector, however deeply it is nested."""
    if is_spark_vector(kind):
        return pa.float64()
    return item_type(plain(kind).value_type) if is_list(kind) else kind


def is_numeric(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(check(item_type(kind)) for check in checks)


def can_be_feature(kind: pa.DataType) -> bool:
    return is_numeric(kind) or item_type(kind) in (pa.bool_(), pa.null())


def can_be_level(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    is_date = pa.types.is_date(kind) or pa.types.is_timestamp(kind)
    is_number = can_be_feature(kind) and item_type(kind) == kind
    return is_text(kind) or is_number or is_date or kind == pa.uuid()


def holds_numbers(kind: pa.DataType) -> bool:
    """Tell whether a type has numbers anywhere inside it, as in a struct, a map or the levels of a
    category.
    """
    inner = [plain(kind).field(index).type for index in range(plain(kind).num_fields)]
    if pa.types.is_dictionary(kind):
        inner.append(kind.value_type)
    return is_numeric(kind) or any(map(holds_numbers, inner))


def stored_index(schema: pa.Schema) -> list[str]:
    described = schema.pandas_metadata or {}
    return [name for name in described.get("index_columns", []) if isinstance(name, str)]


def numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    item = item_type(kind)
    if pa.types.is_decimal(item) or is_text(item):
        return np.dtype(np.float64)
    names = {"null": "bool", "halffloat": "float16", "float": "float32"}  # without pandas
    return np.dtype(names.get(str(item), str(item)))


def unwrapped(column: pa.Array) -> pa.Array:
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def as_text(column: pa.Array) -> pa.Array:
    return unwrapped(column).cast(pa.large_string())


def longest_cell(column: pa.Array) -> int:
    """Measure the longest cell in bytes, counting a dictionary's unused values.

    For a nested column it is a bound.
    """
    values = unwrapped(getattr(column, "dictionary", column))
    if not (is_text(values.type) or is_bytes(values.type)):
        return int(values.nbytes)
    return int(pc.max(pc.binary_length(values.cast(pa.large_binary()))).as_py() or 0)


def null_where(mask: pa.Array, column: pa.Array) -> pa.Array:
    return pc.if_else(mask, pa.nulls(1, column.type)[0], column) if mask.true_count else column


def without_empty(text: pa.Array) -> pa.Array:
    return null_where(pc.equal(text, from_texts([""]).cast(text.type)[0]), text)


def is_valid(column: pa.Array) -> Array:
    return to_numpy(column.is_valid()).view(bool)


def to_numpy(items: pa.Array) -> Array:
    """Give the values without a copy, and zero under nulls.

    Arrow's own method would import pandas.
    """
    if pa.types.is_decimal(items.type):  # the direct cast is not correctly rounded
        items = items.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_boolean(items.type) or pa.types.is_null(items.type):
        items = items.cast(pa.uint8())
    if items.null_count and pa.types.is_integer(items.type):
        items = items.fill_null(from_numpy(np.zeros(1, numpy_type(items.type)))[0])
    dtype = numpy_type(items.type)
    return np.frombuffer(
        items.buffers()[1] or b"", dtype, len(items), items.offset * dtype.itemsize
    )


def from_texts(texts: Sequence[str]) -> pa.Array:
    """Make an array of text without pandas, which Arrow imports to convert any Python value."""
    encoded = [text.encode() for text in texts]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def from_numpy(values: Array) -> pa.Array:
    """Make an array of numbers without a copy."""
    values = np.ascontiguousarray(values).reshape(-1)
    if values.dtype == bool:
        return from_numpy(values.view(np.uint8)).cast(pa.bool_())
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])
