"""Tables of many small files, or of many long columns, give what any other table does."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import assert_fits, assert_reduces, bits, columns, lists, parquet, refused, rows
from hypothesis import given
from hypothesis import strategies as st

import dpca
from dpca.sources import Layout, rank_of

X = rows(1200, 4)


@pytest.fixture(autouse=True)
def however_few(monkeypatch):
    monkeypatch.setattr("dpca.sources.layout._FEWEST_BLOCKS", 1)


def small_files(x=X, folder=lambda number: f"day={number // 20}"):
    for number, ids in enumerate(np.split(np.arange(len(x)), len(x) // 20)):
        parquet(f"t/{folder(number)}/{number}.parquet", columns(x[ids], id=ids))
    return "t"


def test_a_block_of_small_files_becomes_one_a_partition():
    result = dpca.reduce(small_files(), "out")
    assert_reduces(result, X)
    blocks = dpca.plan("t")["blocks"]
    assert len(list(Path("out/v1/scores.parquet").glob("day=*/*"))) <= blocks + 2 < 12
    stored = pd.read_parquet("out/v1/scores.parquet")
    assert stored.id.tolist() == list(range(1200))
    assert stored.day.tolist() == [row // 400 for row in range(1200)]


@pytest.mark.parametrize("output", ["parquet", "zarr"])
def test_blocks_of_small_files_night_after_night(monkeypatch, output):
    monkeypatch.setattr("dpca.engine.sizing.BLOCK_BYTES", 2**12)
    dpca.reduce(small_files(X[:700]), "out", format=output)
    assert 5 < dpca.plan(small_files())["blocks"] < 40
    appended = dpca.reduce("t", "out", format=output, refit="never")
    np.testing.assert_allclose(appended.scores, appended.model.transform(X), atol=1e-12)
    assert appended.to_pandas().id.tolist() == list(range(1200))
    fresh = [dpca.reduce("t", f"{n}", format=output, workers=n) for n in (1, 3)]
    assert bits(fresh[0]) == bits(fresh[1])


@pytest.mark.parametrize("output", ["parquet", "zarr"])
@pytest.mark.parametrize("folder", ["", "day={}"])
@pytest.mark.parametrize("ordered", [False, True])
def test_each_small_file_may_have_its_own_categories(folder, output, ordered):
    shops = [f"s{row}" for row in range(400)]
    for at in range(0, 400, 50):
        frame = pd.DataFrame(
            columns(X[at : at + 50], shop=pd.Categorical(shops[at : at + 50], ordered=ordered))
        )
        parquet(f"t/{folder.format(at)}/{at}.parquet", frame)
    result = dpca.reduce("t", "out", format=output)
    assert result.to_pandas().shop.tolist() == shops
    if output == "parquet":
        assert sorted(pd.read_parquet("out/v1/scores.parquet").shop) == sorted(shops)


def test_a_bad_value_is_placed_in_its_own_file():
    x = X.copy()
    x[47, 2] = np.inf
    refused("row 7 of t/day=0/2.parquet", small_files(x))


@pytest.mark.parametrize("vectors", [False, True])
def test_files_of_one_block_may_differ_in_type(vectors):
    x = np.random.default_rng(0).integers(-99, 99, (60, 3))
    for number, kind in enumerate(["i1", "i8", "f4"]):
        part = x[20 * number :][:20].astype(kind)
        parquet(f"t/{number}.parquet", {"v": lists(part)} if vectors else columns(part))
    assert_fits(dpca.fit("t"), x)


def test_a_null_and_a_long_integer_late_in_a_block():
    x = np.random.default_rng(0).integers(-99, 99, (60, 2)) + [2**60, 0]
    parquet("t/0.parquet", {"a": x[:30, 0], "b": x[:30, 1].astype("i2")})
    parquet("t/1.parquet", {"a": [*x[30:, 0].tolist(), None], "b": [*x[30:, 1].tolist(), 1]})
    assert_fits(dpca.fit("t", missing="drop"), x - [2**60, 0])


@given(st.lists(st.integers(1, 40), min_size=2, max_size=60), st.integers(1, 100))
def test_a_new_file_moves_no_edge_but_those_of_the_last_block(lengths, batch_rows):
    def edges(lengths):
        groups = list(pairwise([0, *np.cumsum(lengths).tolist()]))
        ranks = [rank_of(str(number)) for number in range(len(lengths))]
        return Layout(sum(lengths), 1, 8, groups=groups, ranks=ranks).edges(batch_rows)

    before, after = edges(lengths[:-1]), edges(lengths)
    assert max(np.diff(after)) <= max(batch_rows, *lengths)
    if len(lengths).bit_count() > 1:  # else blocks may now have twice as many files
        assert set(before[:-1]) <= set(after)
    assert all(edge >= sum(lengths[:-1]) - batch_rows for edge in set(after) - set(before))


@pytest.mark.parametrize("has_room", [True, False])
def test_many_long_columns_are_read_a_few_at_a_time(monkeypatch, small_blocks, has_room):
    from dpca.sources.tables import parquet as reader

    counts, by_runs = [], reader.by_runs
    monkeypatch.setattr(reader, "_SMALL_BYTES", 0)
    monkeypatch.setattr(reader, "_HELD_BYTES", 2**15)
    monkeypatch.setattr(reader, "has_room", lambda _: has_room)
    monkeypatch.setattr(reader, "by_runs", lambda runs: counts.append(1) or by_runs(runs))
    x, kinds = rows(3000, 20), pa.array(list("abc") * 1000).dictionary_encode()
    frame = pa.table(columns(x, kind=kinds)).to_pandas().set_axis(pd.RangeIndex(5, 3005, name="id"))
    frame.to_parquet("x.parquet", row_group_size=1700)
    result = dpca.reduce("x.parquet", "out")
    assert bool(counts) == has_room
    assert_reduces(result, x)
    assert result.to_pandas().kind.to_dict() == frame.kind.to_dict()
