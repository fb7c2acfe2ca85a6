"""A block of an array as rows: flattened, unpacked, and with what lies beside them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dpca.linalg import Array, Sparse, row_sums
from dpca.sources.arrays.cf import Packing
from dpca.sources.arrays.coordinates import decoded_column, to_arrow
from dpca.sources.arrays.sparse.checks import pieces_of
from dpca.sources.arrays.stored import absence_of
from dpca.sources.source import Batch, Reader, taken_columns

if TYPE_CHECKING:
    import pyarrow as pa


class RowTotals(NamedTuple):
    """This says how each row is summed, which happens before the mask."""

    columns: list[int] | None
    """These columns are summed. None stands for all."""


@dataclass(frozen=True)
class ArrayReader(Reader):
    label: str
    start: int
    read: Callable[[], Array]
    packing: Packing | None
    take: list[int] | None
    carried: pa.Schema | None
    auxiliary: pa.Schema | None
    beside: Mapping[str, Callable[[], Array]]
    inner: Mapping[str, int]
    is_sparse: bool
    totals: RowTotals | None

    def holding(self, values: Array) -> ArrayReader:
        return replace(self, read=lambda: values)

    def batches(self, *, carry: bool) -> Iterator[Batch]:
        carried = self.carried if carry else None
        wanted = {field.name for schema in (carried, self.auxiliary) for field in schema or ()}
        # Before the rows, which share a buffer with them.
        columns = {name: to_arrow(read()) for name, read in self.beside.items() if name in wanted}
        inner = {name: at for name, at in self.inner.items() if name in wanted}
        parts = [self._split(piece, list(inner.values())) for piece in self._pieces()]
        rows, sums, cells = zip(*parts, strict=True)
        values = Sparse.joined(rows) if self.is_sparse else rows[0]
        columns |= zip(inner, map(to_arrow, np.concatenate(cells).T), strict=True)
        absent, dropped = absence_of(self.read)
        yield Batch(
            self.start,
            values,
            carried=carried and _table(carried, columns),
            absent_chunks=absent,
            dropped=dropped,
            auxiliary=self.auxiliary and self._auxiliary_table(columns),
            totals=np.concatenate(sums) if self.totals else None,
        )

    def _pieces(self) -> Iterable[Any]:
        values = self.read()
        if self.is_sparse:
            return pieces_of(values)
        if np.ma.is_masked(values):
            values = np.ma.filled(values.astype(np.result_type(values, np.float32)), np.nan)
        return [np.asarray(values).reshape(len(values), math.prod(values.shape[1:]))]

    def _split(self, piece: Any, inner: Sequence[int]) -> tuple[Any, Array | None, Array]:
        """Split some rows into their features, their totals, and the columns `inner`."""

        def part(columns: Sequence[int] | None) -> Any:
            return self._decoded(piece if columns is None else taken_columns(piece, columns))

        cells = part(inner) if inner else np.zeros((0, 0))
        cells = cells.matrix().toarray() if isinstance(cells, Sparse) else cells
        return part(self.take), row_sums(part(self.totals.columns)) if self.totals else None, cells

    def _decoded(self, values: Array) -> Array:
        return values if self.packing is None else self.packing.decode(values)

    def _auxiliary_table(self, columns: Mapping[str, pa.Array]) -> pa.Table:
        import pyarrow as pa

        fields = self.auxiliary or ()
        return pa.table({f.name: decoded_column(f, columns[f.name])[1] for f in fields})

    def describe_row(self, row: int) -> str:
        if self.packing is not None and self.packing.valid is not None:
            return f"row {row} of {self.label} (NaN outside its valid range)"
        return f"row {row} of {self.label}"


def _table(schema: pa.Schema, columns: Mapping[str, pa.Array]) -> pa.Table:
    import pyarrow as pa

    return pa.table([columns[name] for name in schema.names], schema=schema)
