"""Parquet files for a Delta table: in its types, under names that no other run uses."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dpca.dest.formats.base import Piece
from dpca.dest.formats.columns import is_coded
from dpca.dest.formats.parquet import ParquetWriter
from dpca.errors import InputError
from dpca.extras import imported
from dpca.sources import Source
from dpca.sources.arrow import from_numpy, is_bytes, is_list, is_text, plain

_SIGNED = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.null(): pa.string(),
}


def delta_type(kind: pa.DataType) -> pa.DataType:
    """The nearest that Delta has. A `TypeError` if there is none."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else plain(kind)
    if pa.types.is_struct(kind) and len({f.name.casefold() for f in kind}) == kind.num_fields:
        return pa.struct([(field.name, delta_type(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(delta_type(kind.key_type), delta_type(kind.item_type))
    if is_list(kind):
        return pa.list_(delta_type(kind.value_type))
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if is_text(kind) or is_bytes(kind) or pa.types.is_fixed_size_binary(kind):
        return pa.string() if is_text(kind) else pa.binary()
    if pa.types.is_decimal(kind) and kind.precision <= 38:
        return pa.decimal128(kind.precision, kind.scale)
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_date)
    if any(check(kind) for check in (*checks, pa.types.is_null)):
        return _SIGNED.get(kind, kind)
    raise TypeError(kind)


@dataclass(frozen=True)
class DeltaWriter(ParquetWriter):
    FORMAT = "delta"

    def __post_init__(self) -> None:
        if len(self.keys) < len(self.partition_keys):  # one is a feature, and so no column here
            object.__setattr__(self, "partition_keys", ())

    @classmethod
    def check(cls, source: Source, vector_column: str | None) -> None:
        imported("dest.formats.delta_log:next_commit")
        super().check(source, vector_column)
        seen: dict[str, str] = {}
        for column in source.carried or ():
            if (other := seen.setdefault(column.name.casefold(), column.name)) != column.name:
                raise _unfit(column.name, f"has the name of {other!r}, but for its case")
            try:
                delta_type(column.type)
            except TypeError as error:
                if not is_coded(column):
                    raise _unfit(column.name, f"holds {error} values") from None

    def files(self, piece: Piece) -> dict[str, Piece]:
        return super().files(piece if self.partition_keys else replace(piece, partitions=()))

    def file_name(self, start: int) -> str:
        return f"part-{start:013}-{self.tag}.parquet"

    def rows_by_file(self, piece: Piece) -> dict[str, int]:
        return {name: len(rows.values[self.stem]) for name, rows in self.files(piece).items()}

    def table(self, piece: Piece) -> pa.Table:
        given = super().table(piece)
        columns = {}
        if self.row_column and self.row_column not in given.schema.names:
            columns[self.row_column] = from_numpy(piece.start + np.arange(len(given)))
        for name, cells in zip(given.schema.names, given.columns, strict=True):
            try:
                columns[name] = cells.cast(delta_type(cells.type))
            except (pa.ArrowException, TypeError) as error:
                raise _unfit(name, f"holds {cells.type} values ({error})") from None
        return pa.table(columns)


def _unfit(name: str, problem: str) -> InputError:
    return InputError(
        f"Column {name!r} {problem}, which a Delta table cannot store. Use `format='parquet'`, or "
        "choose the columns to carry with `keep`."
    )
