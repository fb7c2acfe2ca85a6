"""Embeddings as people have them: safetensors, .npz, Arrow IPC, bfloat16, and others' arrays."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_fits, assert_reduces, lists, parquet, refused, rows
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

import dpca

SAVERS = {
    "safetensors": lambda path, **arrays: save_file(arrays, path, {"format": "pt"}),
    "npz": np.savez,
    "compressed.npz": np.savez_compressed,
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("kind", SAVERS)
def test_a_file_or_a_growing_folder(kind):
    x, ids = rows(1500, dtype="f4"), np.arange(1500)
    SAVERS[kind](f"one.{kind}", embedding=x[:300], id=ids[:300], scale=np.ones(1))
    assert_reduces(dpca.reduce(f"one.{kind}", "one"), x[:300])
    Path("t").mkdir()
    for number, span in enumerate(
        [slice(0, 700), slice(700, 700), slice(700, 1300), slice(1300, None)]
    ):
        SAVERS[kind](f"t/{number}.{kind}", embedding=x[span], id=ids[span])
        if number >= 2:
            result = dpca.reduce("t", "out", refit="never", memory="20MB")
    assert (result.version, result.run["rows_read"]["scores"] < 400) == ("v1", True)
    assert_fits(result.model, x[:1300])
    assert_allclose(result.scores, result.model.transform(x), atol=1e-6)
    assert list(result.to_pandas().id) == list(ids)
    SAVERS[kind](f"t/9.{kind}", embedding=x)
    refused(f"9.{kind} lacks id", "t", "new")


def test_a_large_compressed_array_is_read_in_stretches_and_checked():
    x, names = rows(60_000, 20), np.array([f"doc {n}" for n in range(60_000)])
    np.savez_compressed("x.npz", x=x, turned=x.T, id=names, notes=names.astype(object))
    refused("several arrays: x .*`variable`", "x.npz")
    result = dpca.reduce("x.npz", "out", variable="x", memory="12MB")
    assert_reduces(result, x)
    assert list(result.to_pandas().columns[:2]) == ["id", "pc1"]
    assert list(result.to_pandas().id) == list(names)
    assert_fits(dpca.fit("x.npz", variable="turned", features_in_rows=True), x)
    data = bytearray(Path("x.npz").read_bytes())
    data[3_000_000] ^= 1
    Path("x.npz").write_bytes(data)
    refused("Cannot read x.npz", "x.npz", "new", variable="x")


def test_bfloat16():
    x = rows().astype(ml_dtypes.bfloat16)
    save_file({"x": x}, "x.safetensors")
    for dest, source in (("a", "x.safetensors"), ("b", x)):
        assert_reduces(result := dpca.reduce(source, dest), x.astype("f4"))
    assert_allclose(result.model.transform(x[0]), result.scores[0], atol=1e-6)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b[:-9], "cut short"),
        (lambda b: b[:20], "header is damaged"),
        (lambda b: b"\xff" * 8 + b[8:], "damaged"),
    ],
)
def test_damaged_safetensors(damage, message):
    save_file({"x": rows()}, "x.safetensors")
    Path("x.safetensors").write_bytes(damage(Path("x.safetensors").read_bytes()))
    refused(message, "x.safetensors")


def test_a_model_beside_the_data_is_passed_over():
    parquet("t/a.parquet", {"e": lists(x := rows())})
    dpca.fit(x).save("t/model.npz")
    assert_fits(dpca.fit("t"), x)


class Tensor:
    """As PyTorch has it, with gradients and in bfloat16."""

    def __init__(self, values, dtype="torch.bfloat16", has_gradient=True):
        self.values, self.dtype, self.has_gradient = values, dtype, has_gradient

    def detach(self):
        return Tensor(self.values, self.dtype, False)

    def cpu(self):
        return self

    def float(self):
        return Tensor(self.values, "torch.float32", self.has_gradient)

    def __array__(self, dtype=None, copy=None):
        assert (self.dtype, self.has_gradient) == ("torch.float32", False)
        return self.values


def offering(protocol, x):
    methods = {name: lambda _, *a, n=name, **k: getattr(x, n)(*a, **k) for name in protocol}
    return type("Other", (), methods)()


def test_whatever_is_an_array_in_memory():
    x = rows(dtype="f4")
    interface = type("Other", (), {"__array_interface__": x.__array_interface__})()
    dlpack = offering(["__dlpack__", "__dlpack_device__"], x)
    for source in (Tensor(x), offering(["__array__"], x), dlpack, interface, memoryview(x)):
        assert_fits(model := dpca.fit(source), x)
        assert_allclose(model.transform(source), model.transform(x), atol=1e-6)
    assert_allclose(model.transform(Tensor(x[0])), model.transform(x[0]))


def stream(path, table, rows=70, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)


def documents(x, first=0):
    return pa.table({"id": [f"d{first + n}" for n in range(len(x))], "embedding": lists(x)})


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("writer", ["stream", "zstd", "pandas", "polars"])
def test_arrow(writer):
    x, kinds = rows(dtype="f4"), np.repeat(["a", "b", "c"], 100)
    table = documents(x).append_column("kind", pa.array(kinds).dictionary_encode())
    if writer == "pandas":
        table.to_pandas().to_feather("x.arrow", chunksize=64)
    elif writer == "polars":
        pl.from_arrow(table).write_ipc("x.arrow")
    else:  # each part has its own dictionary
        parts = [table[n : n + 100].to_pandas().astype({"kind": str}) for n in (0, 100, 200)]
        table = pa.concat_tables(
            pa.Table.from_pandas(p.astype({"kind": "category"})) for p in parts
        )
        stream("x.arrow", table, compression="zstd" if writer == "zstd" else None)
    assert_reduces(result := dpca.reduce("x.arrow", "out"), x)
    assert list(result.to_pandas().kind) == list(kinds)
    Path("x.arrow").write_bytes(Path("x.arrow").read_bytes()[:-700])
    refused("Cannot read x.arrow", "x.arrow", "new")


def test_a_saved_dataset():
    x = rows(dtype="f4")
    for split in ("train", "test"):
        names = [f"data-0000{number}-of-00002.arrow" for number in range(2)]
        for name, first in zip(names, (0, 150), strict=True):
            stream(f"d/{split}/{name}", documents(x[first : first + 150], first))
        stream(f"d/{split}/cache-1f2e.arrow", documents(x))
        state = {"_data_files": [{"filename": name} for name in names]}
        Path(f"d/{split}/state.json").write_text(json.dumps(state))
    Path("d/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert_reduces(dpca.reduce("d/train", "out"), x)
    refused("splits train, test", "d", "new")
    assert dpca.fit("d/*").n_samples == 600
    Path("d/dataset_dict.json").write_text('{"splits": ["train"]}')
    assert dpca.fit("d").n_samples == 300
    (last := Path("d/train", names[1])).write_bytes(last.read_bytes()[:-20])
    refused("Cannot read", "d/train", "new")
    last.unlink()
    for source in ("d/train", "d/*"):
        refused("00001-of-00002.arrow is missing", source, "new")
