"""Seeded draws for the tests that compare dpca with each format's own library."""

import datetime
import decimal
import math
import os

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from dpca.linalg import Sparse
from dpca.settings import FitSettings
from dpca.sources import open_source
from dpca.sources.arrays.coordinates import decoded_column

MORE = int(os.environ.get("DPCA_TEST_DRAWS", "1"))
"""So many times the usual number of draws, for a longer search."""


def draws(count):
    """Run a test with so many seeds. It takes the fixture `draw`."""
    return pytest.mark.parametrize("draw", list(map(Draw, range(count * MORE))), ids=str)


class Draw:
    def __init__(self, seed):
        self.seed = seed
        self.random = np.random.default_rng(seed)

    def __str__(self):
        return str(self.seed)

    def one(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, share=0.5):
        return bool(self.random.random() < share)

    def integer(self, low, high):
        return int(self.random.integers(low, high + 1))

    def shuffled(self, items):
        return [items[at] for at in self.random.permutation(len(items))]

    def numbers(self, shape, dtype):
        """Values of that type, of which none counts the rows, and which all formats spell alike."""
        if np.dtype(dtype).kind == "f":
            return (self.random.normal(size=shape) * 20 + 0.25).round(2).astype(dtype)
        lowest = 0 if np.dtype(dtype).kind in "ub" else -3
        values = self.random.integers(lowest, 2 if np.dtype(dtype) == bool else 100, shape)
        values.reshape(len(values), -1)[1:2] = values.reshape(len(values), -1)[:1]
        return values.astype(dtype)

    def words(self, count):
        return [self.one("oslo", "são paulo", "東京", "x y", "a,b", 'q"t') for _ in range(count)]

    def gaps(self, count):
        """A mask of a few rows, or of none."""
        return (self.random.random(count) < self.one(0, 0.2)) & (np.arange(count) > 1)

    def cells(self, kind, count):
        """An Arrow column that is no feature, of one of the `KINDS`."""
        numbers = self.random.integers(0, 20_000, count)
        day = datetime.datetime(1990, 1, 1)
        columns = {
            "text": lambda: pa.array(self.words(count)),
            "long text": lambda: pa.array(self.words(count), pa.large_string()),
            "category": lambda: pa.array(self.words(count)).dictionary_encode(),
            "flag": lambda: pa.array(numbers % 2 == 0),
            "bytes": lambda: pa.array([word.encode() for word in self.words(count)]),
            "day": lambda: pa.array(numbers.astype("M8[D]")),
            "time": lambda: pa.array([day + datetime.timedelta(0, int(n)) for n in numbers]),
            "instant": lambda: pa.array(numbers * 10**9, pa.timestamp("us", "UTC")),
            "tags": lambda: pa.array([self.words(n % 3) for n in numbers], pa.list_(pa.string())),
            "pair": lambda: pa.array([{"name": word, "on": True} for word in self.words(count)]),
        }
        return self.with_gaps(columns[kind]())

    def with_gaps(self, column):
        places = pa.array(np.arange(len(column)), mask=self.gaps(len(column)))
        return column.take(places)

    def table(self, rows, kinds=None, numbers=None, first=0):
        """A table with an id, a few features `f*` and a few other columns, in any order."""
        columns = {"id": pa.array(2**60 + first + np.arange(rows))}
        for at in range(self.integer(2, 4)):
            dtype = self.one(*(numbers or NUMBERS))
            if dtype == "decimal":
                cents = self.numbers(rows, "i8").tolist()
                values = pa.array([decimal.Decimal(n) / 100 for n in cents], pa.decimal128(9, 2))
            else:
                values = pa.array(self.numbers(rows, dtype))
            columns[f"f{at}"] = self.with_gaps(values)
        for kind in self.shuffled(kinds or KINDS)[: self.integer(0, 3)]:
            columns[f"the_{kind.replace(' ', '_')}"] = self.cells(kind, rows)
        return pa.table(dict(self.shuffled(list(columns.items()))))


KINDS = ["text", "long text", "category", "flag", "bytes", "day", "time", "instant", "tags", "pair"]
NUMBERS = ["f8", "f4", "f2", "i8", "i4", "i1", "u2", "u8", "decimal"]


class Read:
    """All that dpca reads of a source, in batches of a drawn length."""

    def __init__(self, draw, data, **options):
        source = open_source(data, FitSettings.parse(options))
        step = draw.one(1, 2, 1000) * (source.layout.chunk_rows if not source.is_table else 7)
        edges = source.layout.edges(step)
        values, tables = [], []
        for start, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
            for batch in source.reader(start, stop, step).batches(carry=True):
                rows = batch.values
                values.append(rows.matrix().toarray() if isinstance(rows, Sparse) else rows.copy())
                tables.append(batch.carried)
        self.values = np.concatenate(values).astype(float)
        self.features = source.features
        self.names = source.features.names
        self.carried = {}
        for field in source.carried or ():
            pieces = (decoded_column(field, table[field.name])[1] for table in tables)
            self.carried[field.name] = [cell for piece in pieces for cell in piece.to_pylist()]

    def assert_rows(self, expected, rtol=0):
        expected = np.asarray(expected, float)
        assert_allclose(self.values, expected.reshape(len(expected), -1), rtol, strict=True)

    def assert_carried(self, expected):
        assert self.carried.keys() == expected.keys()
        for name, cells in expected.items():
            assert plain(self.carried[name]) == plain(cells), name

    def assert_table(self, table, *, by_id=False):
        """That `table`, of which the columns `f*` are the features."""
        if by_id:
            places = {number: at for at, number in enumerate(table["id"].to_pylist())}
            assert sorted(places) == sorted(self.carried["id"])
            table = pa.concat_tables(table.slice(places[n], 1) for n in self.carried["id"])
        features = [name for name in table.schema.names if name.startswith("f")]
        assert list(self.names) == features
        cells = [[np.nan if c is None else c for c in table[n].to_pylist()] for n in features]
        self.assert_rows(np.array(cells, float).T, rtol=1e-15)
        self.assert_carried(table.drop_columns(features).to_pydict())


def plain(cells):
    """Python's values, with None for every kind of gap."""
    found = []
    for cell in cells.tolist() if hasattr(cells, "tolist") else cells:
        is_gap = cell is None or (isinstance(cell, float) and math.isnan(cell))
        is_gap = is_gap or type(cell).__name__ in ("NAType", "NaTType")
        found.append(None if is_gap else cell.decode() if isinstance(cell, bytes) else cell)
    return found
