import json
import os
import warnings
from pathlib import Path

import dask.array as da
import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from helpers import append, assert_fits, assert_reduces, ocean, refused, rows, store
from numpy.testing import assert_allclose, assert_array_equal
from zarr import codecs

import dpca
from dpca.sources.arrays.zarr.array import ZarrArray

pytestmark = [
    pytest.mark.usefixtures("small_blocks"),
    pytest.mark.filterwarnings("ignore:.*(Zarr|zarr).*"),
]

LAYOUTS = {
    "zstd": {},
    "raw": {"compressors": None},
    "blosc and checksum": {"compressors": [codecs.BloscCodec(), codecs.Crc32cCodec()]},
    "gzip": {"compressors": codecs.GzipCodec()},
    "two compressors": {"compressors": [codecs.GzipCodec(), codecs.ZstdCodec()]},
    "big-endian": {"serializer": codecs.BytesCodec(endian="big")},
    "transposed": {"filters": codecs.TransposeCodec(order=(1, 0))},
    "v2 keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "sharded": {"shards": (100, 6)},
    "index first": {"shards": {"shape": (100, 6), "index_location": "start"}},
    "v2": {"zarr_format": 2},
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "v2 fortran": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Zlib()},
    "v2 nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "v2 filtered": {
        "zarr_format": 2,
        "filters": numcodecs.Shuffle(8),
        "compressors": numcodecs.BZ2(),
    },
}


def a_chunk_file(path="x.zarr"):
    files = [p for p in Path(path).rglob("*") if p.is_file() and p.name[0].isdigit()]
    return sorted(files)[1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_read_and_its_damage_named(layout):
    x = rows(270)
    assert_reduces(dpca.reduce(store(x, **LAYOUTS[layout]), "whole"), x)
    file = a_chunk_file()
    name, data = file.relative_to("x.zarr"), file.read_bytes()
    file.write_bytes(data[: len(data) // 2])
    refused(f"{name} of x.zarr is damaged", "x.zarr")
    file.write_bytes(b"")
    refused(f"{name} of x.zarr is absent.*`absent_chunks=", "x.zarr")
    file.unlink()
    refused(f"{name} of x.zarr is absent.*`absent_chunks=", "x.zarr")


def test_a_valid_chunk_that_is_too_short():
    store(rows())
    a_chunk_file().write_bytes(numcodecs.Zstd().encode(rows(10)))
    refused("c/1/0 of x.zarr is damaged: it holds too few values", "x.zarr")


@pytest.mark.parametrize("layout", [{}, {"shards": (100, 6)}, {"zarr_format": 2}])
@pytest.mark.parametrize("dtype", ["f8", "i2"])
def test_chunks_that_were_left_out(layout, dtype):
    x = (rows() * 100).astype(dtype)
    x[50:100] = 0
    refused("absent", store(x, **layout))
    assert_reduces(dpca.reduce("x.zarr", "filled", absent_chunks="fill"), x)
    result = dpca.reduce("x.zarr", "dropped", absent_chunks="drop")
    assert_fits(result.model, np.delete(x, range(50, 100), axis=0))
    assert np.flatnonzero(np.isnan(result.scores[:, 0].compute())).tolist() == list(range(50, 100))
    assert result.run["missing"]["absent_chunks"] == 1
    assert result.run["missing"]["rows_dropped"] == 50


def test_a_column_whose_chunks_were_never_written(cli):
    x = rows()
    x[:, 2] = np.nan
    run = cli("reduce", store(x, chunks=(50, 1), fill_value=np.nan), "out")
    assert "No values, so left out: column 2." in run.err
    assert_reduces(dpca.open("out"), np.delete(x, 2, axis=1))


def test_each_chunk_is_decoded_once_a_pass(monkeypatch):
    decoded, decode = [], ZarrArray._decode
    monkeypatch.setattr(
        ZarrArray, "_decode", lambda s, i, *a: decoded.append(i) or decode(s, i, *a)
    )
    dpca.reduce(store(rows(280), chunks=(7, 4), shards=(70, 8)), "out")
    assert sorted(decoded) == sorted(2 * [(i, j) for i in range(40) for j in range(2)])


def test_columns_taller_than_the_budget(monkeypatch):
    x = rows(60_000, 20, decay=0.9)
    store(x, chunks=(60_000, 1))
    plan = dpca.plan("x.zarr", memory="8MB", components=2)
    assert plan["restaged"]
    assert plan["worker_bytes"] <= 8e6
    assert_reduces(dpca.reduce("x.zarr", "out", memory="8MB", components=2), x)
    refused("needs .* per worker.*`memory=", "x.zarr", "none", memory="100kB")


@pytest.mark.parametrize("version", [2, 3])
def test_consolidated_then_appended(version):
    x = rows(230)
    group = zarr.create_group("g.zarr", zarr_format=version)
    group.create_array("x", data=x[:120], chunks=(50, 6))
    zarr.consolidate_metadata("g.zarr")
    append("g.zarr/x", x[120:])
    assert_reduces(dpca.reduce("g.zarr", "out"), x)


def test_zeros_under_a_fill_value_of_zero():
    x = np.maximum(rows() - 1.5, 0)
    store(x, zarr_format=2, fill_value=0, attributes={"_ARRAY_DIMENSIONS": ["row", "feature"]})
    assert_reduces(dpca.reduce("x.zarr", "out"), x)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"_FillValue": -9999.0},
        {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280, "_FillValue": -32768},
    ],
)
def test_what_xarray_wrote(version, encoding):
    ocean().to_zarr(
        "g.zarr", zarr_format=version, encoding={"sst": {**encoding, "chunks": (25, 1, 1)}}
    )
    written = xr.open_zarr("g.zarr").load()
    result = dpca.reduce("g.zarr", "out", components=3)
    assert_reduces(result, np.delete(written.sst.values.reshape(60, 12), 1, axis=1))
    assert result.run["missing"]["empty_columns"] == ["lat=10.0,lon=2"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scores = xr.open_zarr("out/latest/scores.zarr").load()
    assert scores.scores.dims == ("time", "component")
    assert_array_equal(scores.time, written.time)
    assert list(scores.ship.values) == list(written.ship.values)
    assert_array_equal(scores.scores.sel(component="pc2"), result.scores[:, 1])

    dpca.reduce("g.zarr", "table", components=3, format="parquet")
    table = pd.read_parquet("table/v1/scores.parquet")
    assert_array_equal(table.time, written.time)
    assert_array_equal(table.pc2, result.scores[:, 1])


def test_grids_are_matched_by_coordinates():
    data = ocean()
    model = dpca.fit(data, components=3)
    turned = data.transpose("lon", "time", "lat").isel(lat=slice(None, None, -1))
    turned.to_zarr("g.zarr")
    result = dpca.transform("g.zarr", "out", model, sample_dim="time")
    assert_allclose(result.scores, model.transform(data), atol=1e-12)
    with pytest.raises(dpca.InputError, match="lacks 4 features.*lat=30.0,lon=1"):
        model.transform(data.isel(lat=[0, 1]))


def test_the_variable_is_chosen_or_the_candidates_listed():
    data = ocean()
    data["salt"] = data.sst * 2
    data.to_zarr("g.zarr")
    refused(r"salt \(60, 3, 4\), sst \(60, 3, 4\).*`variable`", "g.zarr")
    refused("Did you mean 'salt'", "g.zarr", variable="sallt")
    refused("`sample_dim` names 'day'", "g.zarr", variable="sst", sample_dim="day")
    salt, sst = dpca.fit("g.zarr", variable="SALT"), dpca.fit(data.sst.chunk(time=7))
    assert_allclose(salt.explained_variance, 4 * sst.explained_variance)


def test_coordinates_of_another_length():
    ocean().to_zarr("g.zarr")
    append("g.zarr/sst", np.ones((1, 3, 4)))
    refused("61 rows, but ship, time beside it has 60", "g.zarr")


def test_columns_of_an_array():
    x = rows()
    assert_reduces(dpca.reduce(store(x), "out", columns="4,0,2"), x[:, [4, 0, 2]])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_npy(order, axis):
    x = rows(200, 6, "f4").reshape(200, 2, 3)
    np.save("x.npy", np.array(np.moveaxis(x, 0, axis), order=order))
    assert_reduces(dpca.reduce("x.npy", "whole", sample_dim=axis), x)
    os.truncate("x.npy", 2000)
    refused("x.npy is cut short", "x.npy", sample_dim=axis)


def test_objects():
    x = rows()
    lazy = da.from_array(x, (70, 4))
    in_memory = zarr.create_array({}, data=x, chunks=(50, 6))
    for index, source in enumerate(
        [x.tolist(), zarr.open_array(store(x)), in_memory, lazy[lazy[:, 0] > -99]]
    ):
        assert_reduces(dpca.reduce(source, f"out{index}"), x)
    refused("row 3 of the array, column 1", np.ma.masked_equal(x, x[3, 1]))
    a_chunk_file().unlink()
    refused("c/1/0 .* is absent", zarr.open_array("x.zarr"))


def test_a_dask_chunk_is_computed_once():
    calls = []
    lazy = da.from_array(rows(), (50, 3)).map_blocks(
        lambda b: calls.append(1) or b, meta=np.zeros((0, 0))
    )
    dpca.reduce(lazy, "out")
    assert len(calls) == 12


def test_unusable_metadata():
    store(rows(), zarr_format=2)
    file = Path("x.zarr/.zarray")
    metadata = json.loads(file.read_text())
    file.write_text(json.dumps(metadata | {"filters": [{"id": "pickle"}]}))
    refused("pickle", "x.zarr")
    file.write_text(json.dumps(metadata | {"compressor": {"id": "unheard-of"}}))
    refused("x.zarr.*unheard-of", "x.zarr")
    file.write_text("{")
    refused(".zarray is damaged", "x.zarr")


def test_awkward_coordinates():
    data = ocean(40).expand_dims(level=[0], axis=1)
    data.to_zarr("g.zarr")
    assert dpca.fit("g.zarr").feature_shape == (1, 3, 4)
    data = data.assign_coords(ship=("time", np.array([None, "a"] * 20, object)))
    stacked = data.sst.stack(sample=("time", "level")).transpose("sample", ...)
    assert dpca.reduce(stacked, "out", format="parquet").to_pandas().ship.isna().tolist()[:2] == [
        True,
        False,
    ]


def test_another_calendar():
    attributes = {"units": "days since 2000-01-01", "calendar": "360_day"}
    ocean(40).assign_coords(time=("time", np.arange(31, 71), attributes)).to_zarr("g.zarr")
    dpca.reduce("g.zarr", "out")
    assert zarr.open_group("out/v1/scores.zarr")["time"].attrs.asdict() == attributes
    assert dpca.open("out").to_pandas().time[28].startswith("2000-02-30")
