"""Files of arrays that the draws do not reach: links, neighbours, and what only looks like data."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import ml_dtypes
import netCDF4
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
import xarray as xr
from helpers import assert_fits, columns, ocean, parquet, refused, rows

import dpca

X = rows(50, 5)


def test_an_external_link_is_a_candidate_beside_another_matrix():
    with h5py.File("raw.h5", "w") as file:
        file["data"] = X
    with h5py.File("x.h5", "w") as file:
        file["data"] = h5py.ExternalLink("raw.h5", "data")
        file["calibration"] = np.eye(5)
    refused("calibration.*data", "x.h5")
    assert_fits(dpca.fit("x.h5", variable="data"), X)
    Path("raw.h5").unlink()
    refused("calibration.*data", "x.h5")
    refused("raw.h5", "x.h5", variable="data")


def test_a_rewritten_target_of_a_link_is_a_change():
    for x in (X, X[::-1] * 2):
        with h5py.File("raw.h5", "w") as file:
            file["data"] = x
        if not Path("x.h5").exists():
            with h5py.File("x.h5", "w") as file:
                file["data"] = h5py.ExternalLink("raw.h5", "data")
        assert_fits(dpca.reduce("x.h5", "out").model, x)


@pytest.mark.parametrize("variable", [None, "entry/soft", "/entry/hard", "detector/data"])
def test_every_name_of_one_dataset(variable):
    with h5py.File("x.h5", "w") as file:
        file["detector/data"] = X
        file["entry/soft"] = h5py.SoftLink("/detector/data")
        file["entry/hard"] = file["detector/data"]
    assert_fits(dpca.fit("x.h5", variable=variable), X)


def test_the_scales_beside_an_fp8_matrix_are_not_taken_for_it():
    tensors = {"embeddings": X.astype(ml_dtypes.float8_e4m3fn), "scales": X[:, :2].copy()}
    safetensors.numpy.save_file(tensors, "x.safetensors")
    refused("embeddings", "x.safetensors")
    refused("F8_E4M3", "x.safetensors", variable="embeddings")


def test_saturated_pixels_are_values_even_with_dimension_scales():
    pixels = np.random.default_rng(0).integers(65_000, 65_536, (400, 4)).astype("u2")
    pixels[3] = 65_535
    with h5py.File("x.h5", "w") as file:
        file["image"], file["frame"] = pixels, np.arange(400)
        file["frame"].make_scale()
        file["image"].dims[0].attach_scale(file["frame"])
    assert_fits(dpca.fit("x.h5"), pixels)


def test_a_scale_along_the_features_alone_names_them():
    for path, order in (("x.h5", slice(None)), ("reversed.h5", slice(None, None, -1))):
        with h5py.File(path, "w") as file:
            file["x"], file["genes"] = X[:, order], np.array(list("abcde"), "S1")[order]
            file["x"].attrs["units"] = [b"one for", b"each"]
            file["genes"].make_scale()
            file["x"].dims[1].attach_scale(file["genes"])
    model = dpca.fit("x.h5")
    np.testing.assert_allclose(model.transform("reversed.h5"), model.transform(X))


def test_text_coordinates_of_netcdf3_match_new_rows():
    field = xr.DataArray(X, {"time": range(50), "site": list("abcde")}, name="v")
    field.to_netcdf("x.nc", engine="scipy")
    field.isel(site=slice(None, None, -1)).to_netcdf("reversed.nc", engine="scipy")
    model = dpca.fit("x.nc")
    np.testing.assert_allclose(model.transform("reversed.nc"), model.transform(X))


def test_a_grid_in_a_parent_group_is_joined_by_its_labels():
    latitudes = np.arange(-60, 61, 30)
    for first, order in ((0, slice(None)), (25, slice(None, None, -1))):
        with netCDF4.Dataset(f"{first:02}.nc", "w") as root:
            root.createDimension("time", 25)
            root.createDimension("lat", 5)
            root.createVariable("time", "i4", "time")[:] = first + np.arange(25)
            root.createVariable("lat", "f4", "lat")[:] = latitudes[order]
            sst = root.createGroup("ocean").createVariable("sst", "f8", ("time", "lat"))
            sst[:] = X[first : first + 25, order]
    weighted = X * np.sqrt(np.cos(np.radians(latitudes)))
    assert_fits(dpca.fit("*.nc", feature_weights="coslat"), weighted, rtol=1e-6)


def test_times_that_xarray_warns_about_are_read_in_silence(recwarn):
    time = xr.Variable("time", np.arange(50.0), {"units": "days since 1-1-1 00:00:0.0"})
    xr.DataArray(X, {"time": time}, ("time", "x"), "v").to_netcdf("x.nc")
    recwarn.clear()
    assert len(dpca.reduce("x.nc", "out").to_pandas()) == 50
    assert [str(warning.message) for warning in recwarn] == []


def test_a_list_of_stations_is_not_taken_for_the_fields_beside_it():
    Path("d").mkdir()
    ocean().to_netcdf("d/sst.nc")
    pd.DataFrame({"lat": [1.5, 2.5, 7.0], "lon": [3.5, 9.0, 4.5]}).to_csv("d/stations.csv")
    refused("stations.csv.*sst.nc|sst.nc.*stations.csv", "d")
    assert dpca.fit("d/*.nc").n_samples == 60


def test_the_lists_of_a_10x_folder_are_not_taken_for_its_matrix():
    Path("d").mkdir()
    scipy.io.mmwrite("d/matrix.mtx", scipy.sparse.coo_array(X))
    Path("d/features.tsv").write_text("G1\t1.5\t2.5\nG2\t3.5\t0.5\nG3\t0.5\t7.5\n")
    refused("Matrix Market.*matrix.mtx", "d")


def test_a_model_beside_the_data_is_skipped():
    parquet("d/t.parquet", columns(X))
    dpca.fit(X, "d/model.npz")
    assert_fits(dpca.fit("d"), X)


def test_fill_absent_is_only_for_zarr():
    refused("`fill_absent`", parquet("t.parquet", columns(X)), fill_absent="f0")
    np.savez("x.npz", x=X, label=np.zeros(50))
    refused("`fill_absent`", "x.npz", fill_absent="label")


def test_npz_files_are_opened_on_many_threads():
    for number in range(40):
        np.savez(f"{number}.npz", x=X)
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda _: dpca.fit("*.npz"), range(4)))
    assert [model.n_samples for model in models] == [2000] * 4
