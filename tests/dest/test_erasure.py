"""Once rows are deleted, one run with `keep_versions=1` leaves nothing of them."""

import io
from contextlib import suppress
from pathlib import Path

import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from crashing import killed_at
from deltalake import DeltaTable, write_deltalake
from helpers import columns, parquet, rows, snapshot

import dpca

pytestmark = pytest.mark.usefixtures("small_blocks")


def people(day):
    """The first five are the ones to forget. They fit worst, so that reports quote them."""
    x = rows(400, 4, seed=day)
    x[:5] *= 9
    ids = [f"{'gone' if n < 5 else 'kept'}-{day}-{n}" for n in range(400)]
    return pa.table(columns(x, user_id=ids))


def decoded(name, data):
    if name.endswith(".parquet"):
        return str(pq.read_table(io.BytesIO(data)).to_pydict()).encode()
    with suppress(RuntimeError, ValueError):
        return numcodecs.Blosc().decode(data[:-4]) if "/c/" in name else b""
    return b""


def traces(numbers):
    """The files that hold one of the ids or of the `numbers`, as bytes or as text."""
    wanted = [
        b"gone-",
        *(n.tobytes() for n in numbers),
        *(f"{n:.15f}"[:11].encode() for n in numbers),
    ]
    contents = {
        name: data + decoded(name, data) for name, data in snapshot("out", history=True).items()
    }
    return [name for name, data in contents.items() if any(each in data for each in wanted)]


@pytest.mark.parametrize("refit", ["always", "on-drift", "never"])
@pytest.mark.parametrize("output", ["zarr", "parquet", "delta"])
def test_no_byte_is_left(refit, output):
    def add(day):
        write_deltalake("t", people(day), mode="append")

    options, numbers = {"refit": refit, "format": output}, []
    for day in range(2):
        add(day)
        frame = dpca.reduce("t", "out", **options).to_pandas()
        numbers += [*frame[frame.user_id.str.startswith("gone")].pc1.to_numpy()]
        numbers += [*people(day)["f0"].to_numpy()[:5]]
    add(2)
    assert killed_at(9, "t", "out", **options)
    assert {"run.json", "history.npz", "report.html"} <= {Path(n).name for n in traces(numbers)}
    DeltaTable("t").delete("user_id LIKE 'gone%'")
    assert dpca.reduce("t", "out", keep_versions=1, **options).rows == 3 * 395
    assert traces(numbers) == []


def test_also_if_that_run_has_nothing_new():
    parquet("t/a.parquet", people(0)), parquet("t/b.parquet", people(1)[5:])
    dpca.reduce("t", "out")
    parquet("t/a.parquet", people(0)[5:])
    dpca.reduce("t", "out")
    parquet("t/c.parquet", people(2))
    for step in range(30):  # until it leaves a draft
        assert killed_at(step, "t", "out", refit="never")
        if any(".dpca/drafts" in name for name in traces([])):
            break
    Path("t/c.parquet").unlink()
    result = dpca.reduce("t", "out", keep_versions=1)
    assert (result.is_new, result.versions, traces(np.zeros(0))) == (False, ("v2",), [])


def test_what_an_optimize_wrote_is_erased_too():
    for day in range(2):
        write_deltalake("t", people(day), mode="append")
        dpca.reduce("t", "out", components=2, refit="never")
    DeltaTable("out/scores.delta").optimize.compact()
    DeltaTable("t").delete("user_id LIKE 'gone%'")
    dpca.reduce("t", "out", components=2, keep_versions=1)
    assert traces([]) == []
    assert len(DeltaTable("out/scores.delta").to_pandas()) == 790


@pytest.mark.parametrize("refit", ["always", "never"])
def test_an_erased_level_is_in_a_kept_model_alone(refit):
    def write(name, seed, owners):
        parquet(f"t/{name}.parquet", columns(rows(len(owners), 3, seed=seed), owner=owners))

    options = {"categorical": "owner", "components": 2}
    write("a", 0, ["x", "y"] * 150)
    write("b", 1, ["gone-owner"] * 10)
    dpca.reduce("t", "out", **options)
    write("c", 2, ["gone-owner"] * 100)
    assert "gone-owner" in dpca.reduce("t", "out", refit="never").drift["verdict"]
    for name in "bc":
        Path(f"t/{name}.parquet").unlink()
    model = dpca.reduce("t", "out", refit=refit, keep_versions=1, **options).model
    assert [name for name in traces([]) if not name.endswith("model.npz")] == []
    assert ("gone-owner" in model.categories["owner"]) == (refit == "never")
