"""A text file is parsed once, and not again while it stays as it is and its rows are not needed."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_reduces, refused, rows, snapshot

import dpca
from dpca.sources.tables.csv import cells, part, survey

X = np.round(rows(900, 3) * 700, 4)


@pytest.fixture
def parsed(monkeypatch):
    """The name of the file for each chunk that is parsed."""
    names = []
    real_parse = cells.parse_as_written

    def parse(chunk, file):
        names.append(file.entry.name)
        return real_parse(chunk, file)

    monkeypatch.setattr("dpca.sources.tables.csv.file.CHUNK_BYTES", 4000)
    monkeypatch.setattr("dpca.engine.sizing.BLOCK_BYTES", 2**12)
    for module in (cells, survey):
        monkeypatch.setattr(module, "parse_as_written", parse)
    return names


def day(number, suffix="csv", **options):
    ids = np.arange(300 * number, 300 * number + 300)
    frame = pd.DataFrame(X[ids], columns=list("abc")).assign(id=ids, note=[f"n{i}z" for i in ids])
    Path("t").mkdir(exist_ok=True)
    frame.to_csv(f"t/{number}.{suffix}", index=False, **options)


@pytest.mark.parametrize(
    "written", [{}, {"suffix": "csv.gz"}, {"sep": ";", "decimal": ","}, {"encoding": "utf-16"}]
)
def test_only_new_files_are_parsed(parsed, written):
    options = {"components": 3, "encoding": written.get("encoding")}
    day(0, **written), day(1, **written)
    dpca.reduce("t", "out", **options)
    first = len(parsed)
    assert not dpca.reduce("t", "out", **options).is_new
    assert len(parsed) == first
    day(2, **written)
    appended = dpca.reduce("t", "out", refit="never", **options)
    assert {name[0] for name in parsed[first:]} == {"2"}
    np.testing.assert_allclose(appended.scores, appended.model.transform(X), atol=1e-9)
    refitted = dpca.reduce("t", "out", **options)
    assert_reduces(refitted, X)
    assert refitted.to_pandas().note.tolist() == [f"n{i}z" for i in range(900)]


def test_each_chunk_is_parsed_once_in_a_first_run(parsed):
    day(0)
    dpca.reduce("t", "out")
    assert len(parsed) <= Path("t/0.csv").stat().st_size // 4000 + 1


def test_no_cell_is_remembered(parsed):
    day(0)
    dpca.reduce("t", "out")
    (memo,) = snapshot("out/.dpca/source").values()
    assert b"note" in memo
    assert b"n0z" not in memo
    assert not any(str(value).encode() in memo for value in X[:300].ravel().tolist())


def test_what_is_remembered_yields_to_other_settings_and_to_damage(parsed):
    day(0)
    dpca.reduce("t", "out")
    assert_reduces(result := dpca.reduce("t", "out", exclude="b"), X[:300, ::2])
    assert result.to_pandas().b.tolist() == X[:300, 1].tolist()
    refused("Line 3 .* not a number with ','", "t", "other", exclude="b", decimal=",")
    next(Path("out/.dpca/source").iterdir()).write_bytes(b"damaged")
    assert not dpca.reduce("t", "out", exclude="b").is_new


def test_a_column_that_only_begins_with_numbers_keeps_its_text(parsed):
    codes = ["1.50"] * 210 + ["none yet"] * 690
    pd.DataFrame(X, columns=list("abc")).assign(code=codes).to_csv("t.csv", index=False)
    result = dpca.reduce("t.csv", "out")
    assert_reduces(result, X)
    assert result.to_pandas().code.tolist() == codes


def test_whole_numbers_that_later_have_decimals_or_look_hexadecimal(parsed):
    x = np.vstack([X[:600].round(), X[600:]])
    np.savetxt("t.csv", x, "%.10g", ",", header="a,b,c", comments="")
    assert_reduces(dpca.reduce("t.csv", "out"), x)
    Path("u.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n3,7\n" * 900 + b"0x1F,2\n5,5\n"))
    refused("Line 1802 .* '0x1F'", "u.csv.gz", "other")


def test_workers_that_do_not_see_the_staged_cells_parse_the_file(parsed, monkeypatch):
    day(0)
    monkeypatch.setattr(part, "exists", lambda _: False)
    assert_reduces(dpca.reduce("t", "out"), X[:300])
    assert len(parsed) > 8


def test_a_first_file_with_few_rows_or_other_ones_decides_nothing_for_the_next():
    Path("t").mkdir()
    Path("t/0.csv").write_text("shop,a,b\nx,1.5,2\n")
    Path("t/1.csv").write_text("shop,a,b\nx,2.5,7\n,,\nx,1,1\nx,9,4\n")
    assert dpca.reduce("t", "out", missing="drop").rows == 5
    pd.DataFrame(X[:30], columns=list("abc")).to_csv("t/0.csv", index=False)
    named = pd.DataFrame(X[30:60], [f"r{row}" for row in range(30)], list("abc"))
    named.to_csv("t/1.csv", index_label=False)
    assert_reduces(dpca.reduce("t", "named"), X[:60])
