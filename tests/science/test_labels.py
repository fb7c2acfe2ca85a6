"""Whatever has labels is matched by them: grids, masks, weights, units and samples."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from helpers import assert_fits, columns, refused, rows
from numpy.testing import assert_allclose

import dpca

X = rows(84, 16, decay=0.8) * np.arange(1, 17)
GRID = {"lat": [-0.3, -0.1, 0.1, 0.3], "lon": [-20.0, -10.0, 0.0, 10.0]}
TIMES = pd.date_range("2019", periods=84, freq="MS")
FIELD = xr.DataArray(X.reshape(84, 4, 4), {"time": TIMES, **GRID}, name="t", attrs={"units": "K"})
SEA = xr.DataArray(np.triu(np.ones((4, 4), bool)), GRID)
SAME_GRIDS = {
    "transposed": lambda field: field.transpose(..., "lon", "lat"),
    "reversed": lambda field: field.isel(lat=slice(None, None, -1)),
    "renamed": lambda field: field.rename(lat="latitude", lon="longitude"),
    "rounded": lambda field: field.assign_coords(lat=field.lat.astype("f4")),
    "wrapped": lambda field: field.assign_coords(lon=field.lon % 360).sortby("lon"),
}
same_grids = pytest.mark.parametrize("changed", SAME_GRIDS.values(), ids=SAME_GRIDS)


@same_grids
def test_a_mask_and_weights(changed):
    assert_fits(dpca.fit(FIELD, mask=changed(SEA)), X[:, SEA.values.ravel()])
    weights = SEA * 2.0 + 1
    assert_fits(dpca.fit(FIELD, feature_weights=changed(weights)), X * weights.values.ravel())


@same_grids
def test_joining_and_projecting_follow_one_rule(changed):
    FIELD[:40].to_netcdf("a.nc")
    changed(FIELD[40:]).to_netcdf("b.nc")
    model = dpca.fit("*.nc", components=3)
    truth = assert_fits(model, X)
    for source in ("b.nc", changed(FIELD[40:])):
        assert_allclose(model.transform(source), truth.scores[40:, :3], atol=1e-9)


@pytest.mark.parametrize("refit", ["never", "on-drift"])
@pytest.mark.parametrize("setting", ["mask", "feature_weights"])
def test_the_same_labelled_values_in_any_form_keep_the_model(setting, refit):
    FIELD.to_netcdf("x.nc")
    names = dpca.fit(FIELD).feature_names
    first = dpca.reduce("x.nc", "out", **{setting: SEA.values.ravel().tolist()}).model
    for given in (SEA.T, SEA.stack(cell=["lon", "lat"]), SEA.T.to_series()):
        result = dpca.reduce("x.nc", "out", refit=refit, **{setting: given})
        assert (result.version, result.model.id) == ("v1", first.id)
    by_name = pd.Series(SEA.values.ravel(), names)[::-1]
    assert dpca.fit("x.nc", **{setting: by_name}).total_variance == pytest.approx(
        first.total_variance
    )


def test_a_weight_may_be_nan_only_under_the_mask():
    weights = (SEA * 2.0).where(SEA)
    refused("`feature_weights` has no value", FIELD, feature_weights=weights)
    assert_fits(
        dpca.fit(FIELD, mask=weights / 2, feature_weights=weights), 2 * X[:, SEA.values.ravel()]
    )


def test_a_metre_grid_that_is_shifted_by_one_cell():
    north = xr.DataArray(X, {"time": TIMES, "y": 5.4e6 + np.arange(16)}, name="t")
    north[:40].to_netcdf("a.nc")
    north[40:].assign_coords(y=north.y + 1).to_netcdf("b.nc")
    refused("not on the grid", "*.nc")


def test_a_curved_grid_that_is_upside_down():
    latitudes = np.arange(16.0).reshape(4, 4)
    curved = xr.DataArray(FIELD.values, {"lat": (("y", "x"), latitudes)}, ("time", "y", "x"), "t")
    curved.to_netcdf("a.nc")
    curved[:, ::-1].to_netcdf("b.nc")
    dpca.fit("a.nc", "model.npz")
    model = dpca.load_model("model.npz")
    assert_allclose(model.transform(curved), model.transform(X))
    for source in ("b.nc", curved[:, ::-1]):
        with pytest.raises(dpca.InputError, match="corner at latitude 12"):
            model.transform(source)
    refused("not on the grid", "*.nc")


def test_a_shifted_grid_is_another_grid():
    shifted = FIELD.assign_coords(lat=FIELD.lat + 0.01)
    with pytest.raises(dpca.InputError, match="lat"):
        dpca.fit(FIELD).transform(shifted)
    refused("lat", shifted, mask=SEA)


def test_a_mask_in_the_file_needs_no_variable():
    xr.Dataset({"t": FIELD, "sea": SEA.T.astype("i1")}).to_netcdf("x.nc")
    assert_fits(dpca.fit("x.nc", mask="sea"), X[:, SEA.values.ravel()])


def test_series_in_another_order():
    frame = pd.DataFrame(columns(X[:, :4]), pd.Index([f"row{n}" for n in range(84)]))
    weights = pd.Series([1.0, 2, 3, 4], frame.columns)
    assert_fits(dpca.fit(frame, feature_weights=weights[::-1]), X[:, :4] * weights.to_numpy())
    counts = pd.Series(np.arange(84) % 3, frame.index)
    model = dpca.PCA(2, ddof=0).fit(frame, sample_weight=counts.sort_values()).model_
    assert_fits(model, X[:, :4].repeat(counts, axis=0), ddof=0)


def test_a_model_remembers_its_units():
    celsius = (FIELD - 273.15).assign_attrs(units="degC")
    celsius.to_netcdf("celsius.nc")
    dpca.fit(FIELD, "model.npz")
    model = dpca.load_model("model.npz")
    for source in (celsius, "celsius.nc"):
        with pytest.raises(dpca.InputError, match=r"degC.*K|K.*degC"):
            model.transform(source)
    assert_allclose(model.transform(FIELD.assign_attrs(units="kelvin")), model.transform(X))


def test_overlapping_years():
    FIELD[:60].to_netcdf("a.nc")
    FIELD[24:].to_netcdf("b.nc")
    refused("36 samples.*duplicate_samples", "*.nc")
    once = dpca.reduce("*.nc", "once", duplicate_samples="first")
    assert_fits(once.model, X)
    assert list(once.to_pandas().time) == list(TIMES)
    twice = dpca.reduce("*.nc", "twice", duplicate_samples="keep")
    assert_fits(twice.model, np.vstack([X[:60], X[24:]]))
    assert list(twice.to_pandas().file) == ["a.nc"] * 60 + ["b.nc"] * 60


def test_overlaps_in_float32_times_and_in_plain_years():
    hours = FIELD.assign_coords(time=pd.date_range("2000", periods=84, freq="h"))
    hours[:60].to_netcdf(
        "a.nc", encoding={"time": {"units": "days since 2000-01-01", "dtype": "f4"}}
    )
    hours[24:].to_netcdf("b.nc")
    assert_fits(dpca.fit("*.nc", duplicate_samples="first"), X)
    years = FIELD.rename(time="year").assign_coords(year=1940 + np.arange(84))
    years[:60].to_netcdf("a.nc")
    years[24:].to_netcdf("b.nc")
    refused("36 samples", "*.nc")


def test_two_versions_of_a_reanalysis_name_their_dimension():
    final, provisional = FIELD.where(FIELD.time < TIMES[80]), FIELD.where(FIELD.time >= TIMES[80])
    both = xr.concat([final, provisional], pd.Index([1, 5], name="expver")).transpose("time", ...)
    refused("only one of expver", both)
    refused("only one of expver", both, missing="mean")


def test_rows_whose_values_lie_in_otherwise_empty_columns_have_no_scores():
    x = np.full((84, 32), np.nan)
    x[:83, :16], x[83:, 16:] = X[:83], X[83:]
    scores = dpca.reduce(x, "out", missing="mean", components=2).scores.compute()
    assert np.isfinite(scores[:83]).all()
    assert np.isnan(scores[83:]).all()


COUNTS = np.random.default_rng(0).poisson(2, (60, 30)).astype("f4")


def cells(x=COUNTS, path=None, **parts):
    with pd.option_context("future.infer_string", False):  # an older anndata needs that
        made = anndata.AnnData(scipy.sparse.csr_matrix(x), **parts)
        made.var_names = [f"g{n}" for n in range(x.shape[1])]
        if path:
            made.write_h5ad(path)
    return made


def test_barcodes_that_two_samples_share():
    cells(path="a.h5ad")
    cells(COUNTS[:20] + 1, "b.h5ad")
    assert dpca.fit("*.h5ad").n_samples == 80  # these are only numbered
    barcodes = np.array([f"AC{n}-1" for n in range(60)], object)
    cells(path="a.h5ad", obs={"obs_names": barcodes})
    cells(COUNTS[:20] + 1, "b.h5ad", obs={"obs_names": barcodes[:20]})
    refused("20 samples.*duplicate_samples", "*.h5ad")
    assert_fits(dpca.fit("*.h5ad", duplicate_samples="first"), COUNTS)
    assert dpca.fit("*.h5ad", duplicate_samples="keep").n_samples == 80


@pytest.mark.parametrize("setting", [{"log1p": True}, {"normalize_total": 1e4}])
def test_cells_that_are_not_counts(setting):
    logged = np.log1p(COUNTS / COUNTS.sum(axis=1, keepdims=True) * 1e4)
    cells(logged, "logged.h5ad", layers={"counts": COUNTS})
    refused("logged already.*variable='counts'", "logged.h5ad", **setting)
    refused("negative", cells(logged - 3), **setting)
    assert dpca.fit("logged.h5ad", variable="counts", **setting).n_samples == 60
    assert_fits(dpca.fit("logged.h5ad"), logged)


def test_a_gene_that_new_cells_lack_is_named():
    model = dpca.fit(cells(), normalize_total=100)
    with pytest.raises(dpca.InputError, match="g29"):
        model.transform(cells(COUNTS[:, :29]))


@pytest.mark.parametrize("output", ["zarr", "parquet"])
def test_a_column_named_like_a_score(output):
    refused("'pc1'.*clash", cells(obs={"pc1": np.ones(60)}), format=output)


def test_scanpy_maps_cells_onto_an_annotated_reference(monkeypatch):
    scanpy = pytest.importorskip("scanpy")
    # Its search for neighbours takes a minute to compile, and only other methods need it.
    monkeypatch.setattr(scanpy.tl.Ingest, "_init_neighbors", lambda *_: None)
    reference, query = cells(), cells(COUNTS[:10])
    result = dpca.reduce(reference, "out", components=5)
    result.annotate(reference)
    reference.uns["neighbors"] = {}
    scanpy.tl.ingest(query, reference, embedding_method="pca")
    centred = COUNTS[:10] - COUNTS[:10].mean(axis=0)  # as ingest does it
    assert_allclose(query.obsm["X_pca"], centred @ result.model.components.T, atol=1e-4)


def test_the_note_that_x_is_logged_says_nothing_of_estimated_counts():
    estimated = COUNTS % 7 + 0.5
    data = cells(np.log1p(estimated), layers={"counts": estimated})
    data.uns["log1p"] = {"base": None}
    refused("logged already", data, log1p=True)
    assert_fits(dpca.fit(data, variable="counts", log1p=True), np.log1p(estimated))


def test_a_mask_that_changes_with_time_and_a_file_without_units(cli):
    values = rows(40, 6).reshape(40, 2, 3)
    data = xr.Dataset({"sst": (("time", "y", "x"), values, {"units": "K"})})
    data.assign(ice=(data.sst > 0).astype("i1")).to_netcdf("ice.nc", engine="h5netcdf")
    refused("no mask: it lies along time", "ice.nc", variable="sst", mask="ice")
    data.to_netcdf("part1.nc", engine="h5netcdf")
    data.drop_attrs().to_netcdf("part2.nc", engine="h5netcdf")
    assert "Taken to be in 'K'" in cli("reduce", "part*.nc", "out").err
