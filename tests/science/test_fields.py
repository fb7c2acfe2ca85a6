"""NetCDF and HDF5, against xarray's reading and the EOFs of eofs."""

from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from eofs.standard import Eof
from helpers import assert_fits, assert_reduces, refused, rows
from numpy.testing import assert_allclose, assert_array_equal

import dpca

DIMS = ("time", "lat", "lon")
FORMATS = ["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA"]


def year(number=2001, days=40):
    sst = (rows(days, 15, seed=number, decay=0.8) + 280).reshape(days, 3, 5)
    sst[:, 0, 1] = np.nan
    times = pd.date_range(f"{number}-01-01", periods=days)
    coords = {"time": times, "lat": [10.0, 40.0, 70.0], "lon": np.arange(5.0)}
    return xr.Dataset({"sst": (DIMS, sst, {"units": "K"})}, coords)


def sea(values):
    values = np.asarray(values, float).reshape(len(values), -1)
    return values[:, ~np.isnan(values[0])]


def packed(offset=280):
    return {"dtype": "i2", "scale_factor": 0.001, "add_offset": float(offset), "_FillValue": -32768}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("unlimited", [[], ["time"]])
def test_every_kind_of_netcdf(form, unlimited):
    coding = packed() | ({"zlib": True, "fletcher32": True} if "4" in form[:7] else {})
    year().to_netcdf(
        "a.nc", format=form, unlimited_dims=unlimited, encoding={"sst": coding}, engine="netcdf4"
    )
    stored = xr.load_dataset("a.nc", engine="netcdf4")
    assert_reduces(result := dpca.reduce("a.nc", "out", components=3), sea(stored.sst))
    assert_array_equal(result.to_pandas().time, stored.time)
    by_lon = dpca.fit("a.nc", sample_dim="lon", missing="drop", components=2)
    assert_fits(by_lon, np.delete(stored.sst.transpose("lon", ...).to_numpy(), 1, 0))


def test_years_weighted_by_latitude(cli):
    for number in (2001, 2002, 2003):
        coding = {"sst": packed(number - 1720) | {"zlib": True}}
        year(number).to_netcdf(f"sst_{number}.nc", encoding=coding)
    assert not cli(
        *["reduce", "sst_*.nc", "out", "--feature-weights", "coslat", "--components", "3"]
    ).status
    whole = xr.concat(map(xr.load_dataset, sorted(Path().glob("*.nc"))), "time")
    truth = Eof(whole.sst.to_numpy(), np.sqrt(np.cos(np.radians(whole.lat.to_numpy())))[:, None])
    result = dpca.open("out")
    assert_allclose(result.model.explained_variance, truth.eigenvalues(3))
    patterns = result.model.patterns()
    assert_allclose(np.abs(patterns), np.abs(truth.eofs(neofs=3)), atol=1e-9)
    assert patterns.dims == ("component", "lat", "lon")
    assert_array_equal(patterns.lat, whole.lat)
    assert_array_equal(result.to_pandas().time, whole.time)


def test_a_new_year_is_an_append():
    for number in (2001, 2002):
        year(number, 300).to_netcdf(f"sst_{number}.nc")
    first = dpca.reduce("sst_*.nc", "out", components=3)
    year(2003, 300).to_netcdf("sst_2003.nc", format="NETCDF3_64BIT", engine="netcdf4")
    grown = dpca.reduce("sst_*.nc", "out", components=3, refit="never", scheduler="processes")
    assert (grown.run["action"], grown.run["scores"]["rows_added"]) == ("append", 300)
    assert_allclose(grown.scores[600:], first.model.transform(year(2003, 300)), atol=1e-9)
    assert grown.to_pandas().time.iloc[-300] == pd.Timestamp("2003-01-01")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda d: d.assign_coords(lat=d.lat + 1),
            "b.nc lacks lat=10.0, and so is not on the grid",
        ),
        (lambda d: d.isel(lon=slice(4)), r"b.nc has the shape \(40, 3, 4\)"),
        (lambda d: d.assign(sst=d.sst.assign_attrs(units="degC")), "b.nc is in 'degC'"),
        (lambda d: d.convert_calendar("360_day", align_on="date"), "time of .*b.nc is in"),
        (lambda d: d.rename(sst="tos"), "b.nc lacks sst"),
    ],
)
def test_a_file_that_does_not_belong(change, message):
    year().to_netcdf("a.nc")
    change(year(2002)).to_netcdf("b.nc")
    refused(message, "*.nc")


def test_files_as_models_write_them():
    for number in (1, 2):
        grid = year().rename(lat="y", lon="x")
        grid.assign_coords(lat=(grid.y + grid.x) * number).to_netcdf(f"curved{number}.nc")
        year().isel(time=number).to_netcdf(f"day{number}.nc")
    refused("curved2.nc has lat=20.0 in place of 10.0", "curved*.nc")
    refused("single time.*`sample_dim='lat'`", "day*.nc")
    months = ("time", np.arange(40), {"units": "months since 2000-01-01"})
    year().assign_coords(time=months).to_netcdf("months.nc")
    assert_array_equal(dpca.reduce("months.nc", "out").to_pandas().time, np.arange(40))


@pytest.mark.parametrize("form", ["pattern", "file", "zarr", "object"])
def test_several_variables(form):
    both = year(days=80).assign(wind=(DIMS, rows(80, 15).reshape(80, 3, 5).astype("f4")))
    both["sea"] = (DIMS[1:], np.arange(15).reshape(3, 5) > 3)
    both.to_netcdf("both.nc")
    both.to_zarr("both.zarr", consolidated=False)
    for half in (0, 1):
        both.isel(time=slice(40 * half, 40 * half + 40)).to_netcdf(f"half{half}.nc")
    source = {"pattern": "half*.nc", "file": "both.nc", "zarr": "both.zarr", "object": both}[form]
    result = dpca.reduce(source, "out", variable="sst,wind", feature_weights="wind=2", components=3)
    assert_reduces(result, np.hstack([sea(both.sst), 2 * sea(both.wind)]))
    assert list(result.model.patterns()["variable"]) == ["sst", "wind"]
    assert_allclose(result.model.transform(source), result.scores, atol=1e-9)
    masked = dpca.fit(source, variable="sst,wind", mask="sea")
    assert_fits(masked, np.hstack([sea(both[n].where(both.sea)) for n in ("sst", "wind")]))
    refused("several arrays", source, "new")
    refused("sea.*same grid", source, "new", variable="sst,sea")


def test_chunks_that_run_along_time(small_blocks):
    x = rows(6000, 400, decay=0.5)
    for half in (0, 1):
        with h5py.File(f"x{half}.h5", "w") as file:
            file.create_dataset("x", data=x[3000 * half :][:3000], chunks=(3000, 7), compression=1)
    assert_reduces(dpca.reduce("x*.h5", "out", components=3, memory="40MB"), x)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (7, 4)},
        {"compression": "lzf"},
        {"shuffle": True, "compression": 4, "fletcher32": True, "dtype": ">f8"},
    ],
)
@pytest.mark.parametrize("user_block", [0, 512])
def test_hdf5(options, user_block):
    with h5py.File("x.h5", "w", userblock_size=user_block) as file:
        file.create_dataset("group/x", data=(x := rows()), **options)
        file["group/name"] = [f"n{row}" for row in range(len(x))]
    assert_reduces(result := dpca.reduce("x.h5", "out"), x)
    assert result.to_pandas().name.iloc[-1] == "n299"


@pytest.mark.parametrize(
    ("form", "dtype"),
    [("NETCDF3_CLASSIC", "f4"), *(("NETCDF4", t) for t in ("f8", "u2", "i8", "u8"))],
)
def test_what_was_never_written_is_missing(form, dtype):
    with netCDF4.Dataset("a.nc", "w", format=form) as file:
        for name, size in (("time", None), ("x", 6)):
            file.createDimension(name, size)
        values = file.createVariable("v", dtype, ("time", "x"))
        values[:20], values[21:40] = np.split(x := (100 * rows(39) ** 2).astype(dtype), [20])
    refused("missing.*row 20", "a.nc")
    assert_fits(dpca.fit("a.nc", missing="drop"), x)


def test_damage():
    with h5py.File("x.h5", "w") as file:
        values = file.create_dataset("x", (300, 6), "f8", chunks=(50, 6), compression=1)
        values[:250] = rows(250)
        start = values.id.get_chunk_info(2).byte_offset
    refused("Chunk 5.0 of x of x.h5 was never written", "x.h5")
    assert_fits(dpca.fit("x.h5", absent_chunks="drop"), rows(250))
    (data := bytearray(Path("x.h5").read_bytes()))[start + 99] ^= 1
    Path("x.h5").write_bytes(data)
    refused("Chunk 2.0 of x of x.h5 is damaged", "x.h5", absent_chunks="drop")
    for form in ("NETCDF4", "NETCDF3_CLASSIC"):
        year().to_netcdf("a.nc", format=form, unlimited_dims=["time"], engine="netcdf4")
        for size in (-100, 60):
            Path("cut.nc").write_bytes(Path("a.nc").read_bytes()[:size])
            refused("cut.nc.*(truncated|cut short)", "cut.nc")


def test_on_s3(s3):
    year().to_netcdf("a.nc", encoding={"sst": {"zlib": True}})
    s3.fs.put("a.nc", f"{s3.url}/a.nc")
    assert_fits(dpca.fit(f"{s3.url}/*.nc", storage_options=s3.options), sea(year().sst))


@pytest.mark.parametrize("missing", ["error", "mean"])
@pytest.mark.parametrize("joined", ["variables", "files"])
def test_absent_chunks_are_dropped_from_joined_arrays(joined, missing):
    x, options = rows(200, 8), {"absent_chunks": "drop", "missing": missing}
    if joined == "variables":
        group, source, options["variable"] = zarr.create_group("g.zarr"), "g.zarr", "a,b"
        group.create_array("a", data=x[:, :4], chunks=(20, 4))
        group.create_array("b", data=x[:, 4:], chunks=(20, 4))
        Path("g.zarr/a/c/6/0").unlink()
    else:
        source = "*.h5"
        for at, part in enumerate(np.split(x, 2)):
            with h5py.File(f"{at}.h5", "w") as file:
                stored = file.create_dataset("x", part.shape, "f8", chunks=(20, 8))
                for start in {0, 20, 40, 60, 80} - {20 if at else None}:
                    stored[start : start + 20] = part[start : start + 20]
    result = dpca.reduce(source, "out", **options)
    assert_fits(result.model, np.delete(x, slice(120, 140), axis=0))
    assert result.run["missing"]["absent_chunks"] == 1
    assert np.isnan(result.scores[120:140].compute()).all()
