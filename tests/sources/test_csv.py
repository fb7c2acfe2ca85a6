import bz2
import gzip
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import assert_fits, assert_reduces, refused, rows, snapshot

import dpca
from dpca.sources.tables.totals import Totals


@pytest.fixture(autouse=True, params=["one chunk", "many chunks"])
def chunking(request, monkeypatch):
    if request.param == "many chunks" and "far_down" not in request.node.name:
        monkeypatch.setattr("dpca.sources.tables.csv.file.CHUNK_BYTES", 100)


X = np.round(rows(40, 3) * 700, 2)
IDS = [f"{i:04}" for i in range(40)]


def text(delimiter=",", number=str, header=("id", "a", "b", "c", "note"), quote=""):
    lines = [
        header,
        *([i, *map(number, row.tolist()), "x y"] for i, row in zip(IDS, X, strict=True)),
    ]
    return "".join(
        delimiter.join(f"{quote}{cell}{quote}" for cell in line) + "\n" for line in lines
    )


def comma(value):
    return str(value).replace(".", ",")


def write(content, name="t.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def with_cell(cell, line=8):
    lines = [line.split(",") for line in text().splitlines()]
    lines[line - 1][2] = cell
    return "\n".join(map(",".join, lines))


VARIANTS = {
    "plain": text(),
    "tabs": text("\t"),
    "pipes": text("|"),
    "semicolons": text(";"),
    "spaces after": text(", "),
    "decimal commas": text(";", comma),
    "decimal commas and tabs": text("\t", comma),
    "quoted decimal commas": text(",", comma, quote='"'),
    "thousands": text(",", "{:,.2f}".format, quote='"'),
    "continental thousands": text(";", lambda v: f"{v:,.2f}".translate(str.maketrans(",.", ".,"))),
    "exponents and signs": text(",", "{:+.8E}".format),
    "minus signs": text().replace("-", "\N{MINUS SIGN}"),
    "byte-order mark": "\ufeff" + text(),
    "windows": text().replace("\n", "\r\n"),
    "old mac": text().replace("\n", "\r"),
    "mixed endings": text().replace("\n", "\r\n", 5),
    "no last newline": text()[:-1],
    "titles": "Sales, by region\nExported 2026-01-01\n\n" + text(),
    "padded titles": "Sales;;;;\nExported:;2026-01-01;;;\n;;;;\n" + text(";", comma),
    "separator hint": "sep=;\n" + text(";"),
    "comments": "# made by a script\n" + text(),
    "blank rows": "\n" + text().replace("\n", "\n\n", 3) + ",,,,\n   \n\n",
    "trailing separators": text().replace("\n", ",\n"),
    "leading empty column": "".join(f",{line}\n" for line in text().splitlines()),
    "letters in cells": text().replace("x y", '"Dear sir,\n\nthis is my view of it.\nRegards"'),
    "aligned": text(" ", "{:12.2f}".format, quote="").replace("x y", "  z  "),
    "aligned, with quotes": "A title\n" + text("   ", "{:12.2f}".format).replace("x y", '"x, y"'),
    "a line of separators, with ids": text().replace("\n0009", "\n,,,,\n0009"),
    "line breaks in cells": text().replace("x y", '"x\ny, ""z"""'),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it(variant):
    result = dpca.reduce(write(VARIANTS[variant]), "out", components=3)
    assert result.model.feature_names == ("a", "b", "c")
    assert_reduces(result, X)
    assert result.to_pandas().id.tolist() == IDS


def test_many_files_compressed_and_in_other_orders():
    frame = pd.DataFrame(X, columns=list("abc")).assign(User_ID=2**63 + np.arange(40, dtype="u8"))
    frame.loc[:9, list("abc")] = frame.loc[:9, list("abc")].round()
    write(frame[:10].astype(dict.fromkeys("abc", int)).to_csv(index=False), "t/part1.csv")
    write(gzip.compress(frame[10:30].iloc[:, ::-1].to_csv(index=False).encode()), "t/part2.CSV.gz")
    write(
        bz2.compress(frame[30:].to_csv(index=False, sep="\t", decimal=",").encode()),
        "t/part10.tsv.bz2",
    )
    write("a,b,c,User_ID\n", "t/part11.csv")
    write("\n", "t/part12.csv")
    result = dpca.reduce("t", "whole")
    assert_reduces(result, frame[list("abc")].to_numpy())
    assert result.to_pandas().User_ID.tolist() == list(map(str, frame.User_ID))
    write("a,b,User_ID\n1,2,3\n", "t/part13.csv")
    refused("part13.csv lacks column 'c'", "t")


def test_what_pandas_and_numpy_write():
    pd.DataFrame(X).to_csv("pandas.csv")
    np.savetxt("numpy.txt", X)
    np.savetxt("column.csv", X[:, 0], header="body mass", comments="")
    result = dpca.reduce("pandas.csv", "a")
    assert_reduces(result, X)
    assert result.to_pandas()["Unnamed: 0"].tolist() == list(range(40))
    assert_reduces(dpca.reduce("numpy.txt", "b"), X)
    assert_reduces(dpca.reduce("column.csv", "c"), X[:, :1])


@pytest.mark.parametrize("cell", ["n/a", "#DIV/0!", "", "NULL", " - "])
def test_a_missing_cell_leaves_its_column_a_feature(cell):
    refused(
        "line 10 of t.csv, column 'b'.*`missing=",
        write("Title\n" + with_cell(cell).replace("\n", "\n \n", 1)),
    )
    assert_fits(dpca.fit("t.csv", missing="drop"), np.delete(X, 6, axis=0))


@pytest.mark.parametrize("cell", ["12 kg", "1.2.3", "5%", '"1,5"', "2026-01-01"])
def test_an_odd_cell_is_an_error_at_that_cell(cell):
    refused(
        "Line 8 of t.csv, column 'b', holds .*`exclude`", write(with_cell(cell)), missing="drop"
    )
    assert dpca.fit("t.csv", exclude="b").feature_names == ("a", "c")


def test_an_odd_cell_far_down():
    body = "1.5,2,x\n2.5,7,y\n" * 200_000
    refused("Line 400002 of t.csv, column 'b', holds 'oops'", write(f"a,b,c\n{body}3,oops,z\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1.234;2\n5.678;3\n9;9\n", "'1.234'.*`decimal="),
        ("400,402,404\n1,5,2\n3,1,2\n9,1,1\n", "`header=True` or `header=False`"),
        ("x\n1,5\n2,5\n3,1\n", "does not name"),
        ("a,b\n7,1,2\n4,3,4\n5,1,1\n", "does not name"),
        ("country,2019,2020\nx,0.5,1.5\ny,0.1,0.2\n", "`header=True` or `header=False`"),
        ("name,3,1\nx,0.5,1.5\ny,0.1,0.2\n", "`header=True` or `header=False`"),
        ("a,b,note\n" + "1,2,x\n" * 300 + '3,4,"oops\n' + "5,7,x\n" * 9, "quote in line 302"),
        ("a,b\n1,2\n3,5\n".encode("utf-16-le"), "NUL .*`encoding='utf-16-le'`"),
        ("a,b,\n1,2,\n3,4,5\n6,7,\n", "Line 3 .* column 3"),
        ("a,b,c\n1,2,3\n4,5\n7,8,9\n1,1,2\n", "Line 3 of t.csv has 2 cells"),
        ("a,b,c\n1,2,3\n4,5,6,7\n7,8,9\n1,1,2\n", "Line 3 of t.csv has 4 cells"),
        ("a,a\n1,2\n3,4\n", "repeats a"),
        ("n,a,b\nx,1,2\ny,3,5\nTotal,4,7\n", "Line 4 .* totals"),
        ("a,b\n5%,1\n6%,2\n", "'a' .* unit sign '%'"),
        ("a,b\n¥5,1\n¥6,2\n", "'a' .* unit sign '¥'.*`exclude`"),
        ("a,b\n23276元,1\n6.5元,2\n", "'a' .* unit sign '元'"),
        ("0,1\n1,1\n1,0\n0,0\n1,1\n", "`header=True` or `header=False`"),
        ("0,1\n0.1,0.99\n0.2,0.98\n0.3,0.95\n", "`header=True` or `header=False`"),
        ("0,1,2\n2,1,0\n1,0,2\n0,2,1\n", "`header=True` or `header=False`"),
        ("1.5,oops,-3\n2.5,1,2\n3.5,7,1\n", "`header=True` or `header=False`"),
        ('a,b,n\n1,2,"x\ny\nz"\n\n3,?!,w\n4,1,v\n', "Line 6 of t.csv, column 'b'"),
        ("10,7544\n3,0512\n7,25\n", "decimal commas"),
        ("1,5 2,25\n3,75 4,5\n1,0 7,5\n", "decimal commas"),
        ("a,b\n", "no rows"),
        ("", "empty|no rows"),
        ("a,b\nx,y\nz,w\n", "no numeric features"),
        ("a,é\n1,2\n3,5\n".encode("latin-1"), "not UTF-8"),
        ("a,b\n1,2\n3,5\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(content, message):
    refused(message, write(content))


def test_settings_decide_what_is_ambiguous():
    write("a;b\n1.234;2\n5.678;3\n9;9\n")
    assert dpca.fit("t.csv", decimal=",").mean[0] == pytest.approx((1234 + 5678 + 9) / 3)
    assert dpca.fit("t.csv", decimal=".").mean[0] == pytest.approx((1.234 + 5.678 + 9) / 3)
    write("400,402,404\n1,5,2\n3,1,2\n9,1,1\n")
    assert dpca.fit("t.csv", header=True).feature_names == ("400", "402", "404")
    assert dpca.fit("t.csv", header=False).n_samples == 4


def test_staged_files_do_not_outlive_a_run(monkeypatch):
    abandoned = Path("tmp/dpca-staged-old")
    abandoned.mkdir(parents=True)
    (abandoned / "lock").touch()
    monkeypatch.setattr("tempfile.tempdir", str(Path("tmp").resolve()))
    dpca.reduce(write(text()), "out")
    assert not list(Path("tmp").iterdir())


def test_what_r_writes_and_an_empty_column():
    lines = [f'"r{i}",{a},{b},{c},NA' for i, (a, b, c) in enumerate(X.tolist())]
    result = dpca.reduce(write("\n".join(['"a","b","c","note"', *lines])), "out")
    assert_reduces(result, X)
    assert result.run["source"]["carried"] == ["Unnamed: 0", "note"]


def test_a_file_without_evidence_takes_the_decimal_mark_of_the_others():
    write("a\tb\n1.234,5\t1\n2.100,5\t4\n", "t/1.tsv")
    write("a\tb\n1.500\t2\n2.300\t9\n", "t/2.tsv")
    assert dpca.fit("t").mean[0] == pytest.approx(1783.75)


def test_a_corrected_decimal_mark_replaces_the_scores():
    model = dpca.fit(write("a,b\n1.234,2\n2.100,5\n3.900,1\n"))
    dpca.transform("t.csv", "out", model)
    assert dpca.transform("t.csv", "out", model, decimal=",").version == "v2"


def test_a_zip_holds_one_file():
    with zipfile.ZipFile("t.csv.zip", "w") as archive:
        archive.writestr("a.csv", text())
    assert_fits(dpca.fit("t.csv.zip"), X)
    with zipfile.ZipFile("t.csv.zip", "a") as archive:
        archive.writestr("b.csv", text())
    refused("holds 2 files", "t.csv.zip")


def test_a_signed_url():
    class Signed(SimpleHTTPRequestHandler):
        def send_head(self):
            return (
                super().send_head()
                if self.path.endswith("?sig=hush/hush")
                else self.send_error(403)
            )

    write(text())
    with ThreadingHTTPServer(("127.0.0.1", 0), Signed) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = dpca.reduce(f"http://127.0.0.1:{server.server_port}/t.csv?sig=hush/hush", "out")
        server.shutdown()
    assert_reduces(result, X)
    assert not any(b"hush/hush" in data for data in snapshot("out").values())


@pytest.mark.parametrize("encoding", ["gbk", "cp1252", "utf-16", "UTF-16-BE", "utf-8-sig"])
def test_a_named_encoding(encoding, cli):
    name = "价格" if encoding == "gbk" else "coût"
    write(gzip.compress(text(header=("id", name, "b", "c", "note")).encode(encoding)), "t.csv.gz")
    if encoding != "utf-8-sig":
        refused("t.csv.gz (is not UTF-8 text|holds NUL).*`encoding`", "t.csv.gz")
    assert cli("reduce", "t.csv.gz", "out", "--encoding", encoding).status == 0
    assert dpca.load_model("out").feature_names == (name, "b", "c")
    assert_reduces(dpca.open("out"), X)
    refused("encoding is 'base64'", "t.csv.gz", "other", encoding="base64")


@pytest.mark.parametrize("label", [None, "cat", "id"])
def test_a_line_of_separators_is_a_missing_row_unless_rows_have_ids(label):
    frame = pd.DataFrame(X, columns=list("abc"))
    if label:
        frame["kind"] = ["cat"] * 40 if label == "cat" else [f"row {i}" for i in range(40)]
    frame.iloc[[0, 7, 8]] = np.nan
    write(frame.to_csv(index=False).replace("\n", "\n\n", 20) + ",,\n\n,,,\n")
    complete = np.delete(X, [0, 7, 8], axis=0)
    if label == "id":
        assert_reduces(dpca.reduce("t.csv", "out"), complete)
        return
    refused("Every value is missing .* line 3 of t.csv", "t.csv")
    result = dpca.reduce("t.csv", "out", missing="drop")
    assert_fits(result.model, complete)
    assert result.to_pandas().pc1.isna().tolist() == frame.a.isna().tolist()


def test_the_gap_that_pandas_writes_in_a_single_column():
    pd.DataFrame({"a": [1.5, None, 4, 2]}).to_csv("t.csv", index=False)
    scores = dpca.reduce("t.csv", "out", missing="drop").to_pandas().pc1
    assert scores.isna().tolist() == [False, True, False, False]


def test_the_names_that_pandas_gives_whole_numbers():
    x = np.random.default_rng(0).integers(0, 5, (30, 8))
    pd.DataFrame(x).to_csv("bare.csv", index=False)
    pd.DataFrame(x[:, :2]).to_csv("indexed.csv")
    assert_fits(dpca.fit("bare.csv"), x)
    assert_fits(dpca.fit("indexed.csv"), x[:, :2])


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("label", ["合计", "Summe", "", None])
@pytest.mark.parametrize("kind", ["signed", "rounded", "with averages", "with subtotals"])
def test_totals_are_known_by_their_numbers(first, label, kind):
    x = X - X.mean(axis=0).round() + 30 if kind == "signed" else np.abs(X)
    totals = x.sum(axis=0).round(0 if kind == "rounded" else 2)
    if kind == "with averages":
        totals[1:] = x.mean(axis=0)[1:]
    if kind == "with subtotals":
        x = np.vstack([x[:20], x[:20].sum(axis=0), x[20:], x[20:].sum(axis=0)])
    frame = pd.DataFrame(np.vstack([totals, x] if first else [x, totals]), columns=list("abc"))
    if label is not None:
        frame.insert(0, "区", [f"区{i}" for i in frame.index])
        frame.iloc[0 if first else -1, 0] = label
    frame.to_csv("t.csv", index=False)
    refused(f"Line {2 if first else len(frame) + 1} of t.csv holds the totals", "t.csv")


@pytest.mark.parametrize(
    "summary", [["mean", "sum"], ["sum", "mean"], ["sum", "count", "max"], None]
)
def test_totals_among_other_summaries_or_of_groups(summary):
    frame = pd.DataFrame(np.abs(X), [f"r{i}" for i in range(40)], list("abc"))
    parts = [frame, frame.agg(summary or [])] if summary else []
    for group in () if summary else (frame[:20], frame[20:]):
        parts += [group, group.agg(["sum"])]
    pd.concat(parts).to_csv("t.csv")
    refused(f"Line {42 + (summary or [0, 'sum']).index('sum')} .* totals", "t.csv")


def test_rows_are_not_taken_for_totals_by_chance():
    random = np.random.default_rng(0)
    tables = [[[1, 2], [2, 4], [3, 6]], [[1], [2], [3]], [[1, 0], [0, 1], [1, 1]], [[5, 2]] * 2]
    tables.append(np.outer(2 ** np.arange(12), [1, 3, 5]))
    for n, d in [(30, 1), (30, 2), (12, 3), (10, 300)]:
        for _ in range(10):
            tables += [random.integers(-3, 4, (n, d)), random.poisson(0.1, (n, d))]
            tables += [random.lognormal(0, 2, (n, d))]
    for table in map(pd.DataFrame, tables):
        totals = Totals.of(pa.record_batch(table.add_prefix("x")), range(len(table)))
        assert totals.find() is None, table


@pytest.mark.parametrize("missing", ["error", "mean"])
@pytest.mark.parametrize(
    ("line", "place"),
    [
        ("Source: the census,,,,", 42),
        ("注：数据来源,,,,", 42),  # noqa: RUF001
        ("* provisional", 42),
        ("Source: ONS,2024,,,", 42),
        ("Provisional figures", 20),
        (",kg,cm,%,", 2),
        ("unit,kg,,,", 2),
        ("(code),-,-,-,(text)", 2),
    ],
)
def test_notes_and_units_are_not_data(line, place, missing):
    lines = text().replace("\n00", "\nr").splitlines()
    lines.insert(place - 1, line)
    refused(f"Line {place} of t.csv.* not data", write("\n".join(lines)), missing=missing)


def test_a_last_row_with_a_name_and_no_values_is_a_missing_row():
    write("country,a,b\nPeru,1,2\nSri Lanka,3,1\nChad,7,7\nBosnia-Herzegovina,,\n")
    assert dpca.reduce("t.csv", "out", missing="drop").rows == 4
