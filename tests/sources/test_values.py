"""What stored numbers stand for, against xarray's decoding and the CF conventions."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from helpers import assert_fits, columns, parquet, refused, rows, store
from numpy.testing import assert_allclose, assert_array_equal

import dpca

pytestmark = pytest.mark.filterwarnings("ignore:.*(Zarr|zarr).*")
X = rows(40, 4)
WHOLE = np.round(X * 20).astype(int) - 30


@pytest.mark.parametrize("by_spark", [False, True])
@pytest.mark.parametrize("as_dataset", [False, True])
def test_int96_time_stamps_keep_their_instants(by_spark, as_dataset):
    stamps = [datetime(9999, 12, 31), datetime(1, 1, 1), datetime(2026, 1, 1, 1, 2, 3, 4), None]
    table = pa.table(columns(X, valid_to=pa.array(stamps * 10, pa.timestamp("us"))))
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    with pq.ParquetWriter("t.parquet", table.schema, **options) as file:
        file.write_table(table)
        file.add_key_value_metadata({"org.apache.spark.version": "4.0.0"} if by_spark else {})
    dpca.reduce(ds.dataset("t.parquet") if as_dataset else "t.parquet", "out")
    carried = pq.read_table("out/v1/scores.parquet")["valid_to"]
    assert carried.type == pa.timestamp("us", "UTC" if by_spark else None)
    zone = UTC if by_spark else None
    assert carried.to_pylist()[:4] == [stamp and stamp.replace(tzinfo=zone) for stamp in stamps]


def test_far_dates_of_an_array_reach_parquet_in_microseconds():
    time = ("time", np.arange(40) * 70_000, {"units": "days since 1970-01-01"})
    data = xr.Dataset({"v": (("time", "f"), X)}, {"time": time})
    data.time.attrs["calendar"] = "proleptic_gregorian"
    dpca.reduce(data, "out", format="parquet")
    carried = pq.read_table("out/v1/scores.parquet")["time"]
    assert carried.type == pa.timestamp("us")
    assert_array_equal(carried, np.datetime64("1970-01-01") + time[1])


def with_gaps(x, where):
    return np.where(where, np.nan, x)


UNSIGNED = WHOLE + 150
CASES = {
    "signed in unsigned": (WHOLE.astype("u1"), {"_Unsigned": "false"}, WHOLE),
    "unsigned in signed": (UNSIGNED.astype("i1"), {"_Unsigned": "true"}, UNSIGNED),
    "unsigned, with its mark": (
        UNSIGNED.astype("i1"),
        {"_Unsigned": "true", "missing_value": int(UNSIGNED.max())},
        with_gaps(UNSIGNED, UNSIGNED.max() == UNSIGNED),
    ),
    "unsigned, with a range as stored": (
        UNSIGNED.astype("i1"),
        {"_Unsigned": "true", "valid_range": [0, 175 - 256]},
        with_gaps(UNSIGNED, UNSIGNED > 175),
    ),
    "a mark that no byte has": ((WHOLE % 9 + 20).astype("u1"), {"missing_value": -999}, WHOLE % 9),
    "a mark that no integer has": (WHOLE.astype("i2"), {"missing_value": [1.5, 1e20]}, WHOLE),
    "a mark beyond float16": (WHOLE.astype("f2"), {"missing_value": 1e20}, WHOLE),
    "valid_min": (X, {"valid_min": 0.2}, with_gaps(X, X < 0.2)),
    "valid_max": (WHOLE, {"valid_max": 25}, with_gaps(WHOLE, WHOLE > 25)),
    "a packed range": (
        WHOLE.astype("i2"),
        {"scale_factor": -0.1, "add_offset": 280.0, "valid_range": [-25, 25]},
        with_gaps(280 - 0.1 * WHOLE, abs(WHOLE) > 25),
    ),
    "an unpacked range": (
        WHOLE.astype("i2"),
        {"scale_factor": 0.1, "add_offset": 280.0, "valid_range": [277.5, 282.5]},
        with_gaps(280 + 0.1 * WHOLE, abs(WHOLE) > 25),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_variable_is_decoded_alike_by_every_way_in(case):
    stored, attributes, meant = CASES[case]
    options = {"data": stored, "attributes": attributes, "dimension_names": ("t", "f")}
    zarr.create_group("g.zarr").create_array("v", **options)
    in_memory = zarr.create_group({})
    with zarr.storage.ZipStore("g.zip", mode="w") as archive:
        zarr.create_array(archive, **options)
    zipped = zarr.open_array(zarr.storage.ZipStore("g.zip"), mode="r")
    sources = ["g.zarr", "g.zip", zipped, in_memory.create_array("v", **options), in_memory]
    sources.append(xr.open_zarr("g.zarr", consolidated=False, mask_and_scale=False))
    if "mark" not in case:
        sources.append(xr.open_zarr("g.zarr", consolidated=False))
    complete = meant[~np.isnan(meant).any(axis=1)]
    for source in sources:
        assert_fits(dpca.fit(source, missing="drop"), complete, rtol=1e-9)


def test_a_valid_range_that_arithmetic_has_left_behind():
    kelvin = xr.DataArray(X + 280, dims=("time", "x"), attrs={"valid_min": 0.0})
    anomaly = (kelvin - kelvin.mean("time")).assign_attrs(kelvin.attrs)
    refused("lie outside the valid range.*drop_attrs", anomaly, missing="mean")
    kelvin[3, 1] = -1
    refused(r"row 3 of .* \(NaN outside its valid range\), column 1", kelvin)


def spectra(start, **encoding):
    coords = {"when": pd.date_range(start, periods=4, freq="D")}
    if encoding:
        coords = {"when": ("when", start + np.arange(4) / 2, {"units": "nm"})}
    data = xr.Dataset({"v": (("row", "when"), X)}, coords)
    data.to_zarr(path := f"{start}.zarr", consolidated=False, encoding={"when": encoding})
    return data, path


@pytest.mark.parametrize(
    ("starts", "encoding", "name"),
    [
        (("2001-01-01", "2015-01-01"), {}, "2001-01-02"),
        ((400, 500), {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}, "400.5"),
    ],
)
def test_a_coded_coordinate_along_the_features(starts, encoding, name):
    data, path = spectra(starts[0], **encoding)
    for index, source in enumerate([path, data]):
        model = dpca.reduce(source, f"out{index}", components=4).model
        assert model.feature_names[1] == name
        assert_allclose(model.transform(path), model.transform(data))
        with pytest.raises(dpca.InputError, match="lacks 4 features"):
            model.transform(spectra(starts[1], **encoding)[1] if not index else f"{starts[1]}.zarr")
        back = dpca.reconstruct(f"out{index}", f"back{index}", f"out{index}")
        restored = xr.open_zarr(f"{back.path}/reconstructed.zarr").when
        assert_array_equal(restored, data.when)
        assert restored.attrs == data.when.attrs


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("solver", ["covariance", "tsqr", "gram", "randomized"])
def test_a_row_with_no_values_is_not_filled(solver):
    x = rows(120, 4)
    x[[0, 77]] = x[50:60] = x[5, 1] = np.nan
    result = dpca.reduce(
        store(np.c_[x, x[:, 0] * np.nan], chunks=(10, 5)), "out", missing="mean", solver=solver
    )
    blank = np.isnan(x).all(axis=1)
    assert_fits(result.model, np.where(np.isnan(x), np.nanmean(x, axis=0), x)[~blank])
    assert_array_equal(np.isnan(result.scores).any(axis=1), blank)
    assert result.run["missing"]["rows_dropped"] == 12


def test_a_fit_that_would_drop_most_rows_is_refused(cli):
    x = rows(600, 30)
    x[np.random.default_rng(0).random(x.shape) < 0.05] = np.nan
    complete = x[~np.isnan(x).any(axis=1)]
    run = cli("reduce", parquet("t.parquet", columns(x)), "out", "--missing", "drop")
    assert run.status == 2
    assert f"lose {600 - len(complete)} of the 600 rows" in run.err
    assert "--missing mean" in run.err
    accepted = run.err.rpartition("--max-loss ")[2].rstrip(".\n")
    assert_fits(dpca.fit(x, missing="drop", max_loss=accepted), complete)
    with pytest.raises(ValueError, match="max_loss"):
        dpca.PCA(missing="drop").fit(x)
    assert_fits(dpca.PCA(missing="drop", max_loss=1).fit(x).model_, complete)
    x[:400] = 0
    refused("lose 400 of", store(np.nan_to_num(x)), absent_chunks="drop")
