"""Scores and loadings as CSV for a spreadsheet, in which text stays text."""

from __future__ import annotations

import io
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from dpca.errors import InputError
from dpca.model import Model
from dpca.result import Result, holding

_MOST_ROWS = 2**20 - 1
_MOST_COLUMNS = 2**14
_MOST_CELLS = 50_000_000
# Also after a semicolon, a tab or a line break, at which some spreadsheets start a new cell.
_FORMULA = r"(^|[;\t\r\n])([\s\"]*[-+=@])"


def of_scores(result: Result) -> bytes:
    """Give a result's carried columns and scores as the bytes of a CSV file."""
    source = holding(result, "scores").values_source()
    _check_size(source.rows, len(source.features) + len(source.carried_names), "scores")
    frame = result.to_pandas()
    is_plain = frame.index.names == [None] and frame.index.equals(pd.RangeIndex(len(frame)))
    return _to_bytes(frame if is_plain else frame.reset_index(allow_duplicates=True))


def of_loadings(model: Model) -> bytes:
    """Give a model's loadings as the bytes of a CSV file."""
    _check_size(model.n_features, model.n_components + 1, "loadings")
    frame = model.loadings()
    title = model.schema.features.title
    frame.insert(0, "feature", list(map(title, range(model.n_features))))
    return _to_bytes(frame)


def _check_size(rows: int, columns: int, what: str) -> None:
    if rows > _MOST_ROWS or columns > _MOST_COLUMNS or rows * columns > _MOST_CELLS:
        raise InputError(
            f"The {what} have {rows:,} rows of {columns:,} columns, and a spreadsheet takes "
            f"{_MOST_ROWS:,} rows, {_MOST_COLUMNS:,} columns and about {_MOST_CELLS:,} cells. Open "
            "them in Python with dpca.open."
        )


def _to_bytes(frame: Any) -> bytes:
    names = _as_text(pd.Series(frame.columns)).tolist()
    table = pa.table([_cells(column) for _, column in frame.items()], names)
    file = io.BytesIO()
    file.write("\N{BYTE ORDER MARK}".encode())  # without which Excel does not read UTF-8
    pyarrow.csv.write_csv(table, file)
    return file.getvalue()


def _cells(column: Any) -> Any:
    """Give a column as numbers if it holds those, and else as text that is no formula."""
    if column.dtype == "float16":
        column = column.astype("float32")
    kind = pd.api.types.infer_dtype(column.cat.categories if column.dtype == "category" else column)
    if kind in ("integer", "floating", "boolean", "decimal"):
        return pa.array(column.astype(object) if column.dtype == "category" else column)
    return pa.array(_as_text(column))


def _as_text(cells: Any) -> Any:
    """Spell cells as text, with an apostrophe before whatever would start a formula."""
    if cells.dtype.kind == "O":
        cells = cells.astype(object).map(
            lambda cell: cell.hex() if isinstance(cell, bytes) else cell
        )
    text = cells.astype(str).astype("string").mask(cells.isna())
    return text.str.replace(_FORMULA, r"\1'\2", regex=True)
