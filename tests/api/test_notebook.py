"""Help, labels, figures and progress, as a notebook shows them."""

import inspect
import pickle
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import write_options
import xarray as xr
from helpers import columns, ocean, rows, store
from numpy.testing import assert_allclose

import dpca
from dpca.cli.flags import as_flags

X = rows(200, 6)
FRAME = pd.DataFrame(columns(X, kind=["a", "b"] * 100), pd.date_range("2026", periods=200))


def test_help_shows_the_keywords():
    parameters = inspect.signature(dpca.fit).parameters
    assert list(parameters)[:4] == ["source", "model", "threshold", "components"]
    assert (parameters["ddof"].annotation, parameters["ddof"].default) == (int, 1)
    for described in (dpca.fit, dpca.reduce, dpca.plan, dpca.PCA):
        assert "whiten: Give the scores unit variance." in described.__doc__
    assert "whiten" not in inspect.signature(dpca.transform).parameters


def test_editors_see_the_same_keywords():
    assert write_options.FILE.read_text() == write_options.source(), "run: make options"


def test_python_gets_keywords_and_the_command_line_flags(cli):
    store(np.where(X > 3, np.nan, X))
    with pytest.raises(dpca.InputError, match="^[^-]*with `missing='drop'`[^-]*$"):
        dpca.fit("x.zarr")
    assert "with --missing drop, or" in cli("fit", "x.zarr", "model.npz").err
    spelled = as_flags("`header=False` `max_loss=0.5` `delimiter=' '` `fit_rows` `dask worker`")
    assert spelled == "--no-header --max-loss 0.5 --delimiter ' ' --fit-rows `dask worker`"


def test_all_that_the_objects_show_is_explained():
    for kind in (dpca.Model, dpca.Result):
        members = [m for name, m in inspect.getmembers(kind) if not name.startswith("_")]
        assert all(member.__doc__ for member in members if hasattr(member, "__get__"))
    assert not {"expected", "inputs", "manifest", "record"} & {*dir(dpca.Model), *dir(dpca.Result)}


def test_frames_keep_their_labels():
    model = pickle.loads(pickle.dumps(dpca.fit(FRAME, components=6)))
    expected = pd.DataFrame((X - X.mean(axis=0)) @ model.components.T, FRAME.index)
    expected.columns = model.component_names
    assert type(model.transform(FRAME)) is np.ndarray
    pd.testing.assert_frame_equal(scores := model.transform(FRAME, labelled=True), expected)
    lazy = model.transform(dd.from_pandas(FRAME, 3), labelled=True)
    pd.testing.assert_frame_equal(lazy.compute(), expected, check_freq=False)
    pd.testing.assert_series_equal(
        model.transform(FRAME.iloc[3, ::-1], labelled=True), expected.iloc[3]
    )
    back = model.inverse_transform(scores, labelled=True)
    pd.testing.assert_frame_equal(back, FRAME.drop(columns="kind"))
    for table in (pl.from_pandas(FRAME), pl.from_pandas(FRAME).lazy()):
        found = model.transform(table, labelled=True)
        assert found["kind"].to_list() == list(FRAME.kind)
        assert_allclose(found.drop("kind"), expected, atol=1e-12)
    assert_allclose(
        model.transform(da.from_array(X), labelled=True).sel(component="pc2"), expected.pc2
    )


@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lat", "lon", "time")])
def test_fields_keep_their_coordinates(order):
    data = ocean()
    model = dpca.fit(data, components=11)
    for source in (data.transpose(*order), data.sst.transpose(*order)):
        scores = model.transform(source, labelled=True, sample_dim="time")
        assert scores.dims == ("time", "component")
        xr.testing.assert_allclose(model.inverse_transform(scores, labelled=True), data.sst)


def test_labelled_scores_go_back_by_their_names():
    model = dpca.fit(data := ocean(), components=3)
    scores = model.transform(data.isel(time=slice(3)), labelled=True)
    expected = model.inverse_transform(scores.values)
    assert_allclose(model.inverse_transform(scores[:, ::-1].T), expected)
    one = model.transform(data.sst.isel(time=1), labelled=True)
    assert_allclose(model.inverse_transform(one[::-1]), expected[1])
    with pytest.raises(dpca.InputError, match="scores on factors"):
        model.inverse_transform(model.factor_scores(np.nan_to_num(data.sst), labelled=True))
    for rows_given in (data, data.sst.isel(time=1)):
        with pytest.raises(dpca.InputError, match="scores on factors"):
            model.inverse_transform(model.factor_scores(rows_given, labelled=True))


def test_odd_columns_are_carried_and_exported():
    frame = FRAME.assign(band=pd.cut(FRAME.f0, 3), key=b"\xff\x00", lead_time="long")
    result = dpca.reduce(frame.reset_index(drop=True), "out")
    dpca.export(result, "downloading.csv")
    found = pd.read_csv("downloading.csv")
    assert list(found.band) == list(map(str, frame.band))
    assert set(found.key) == {"ff00"}
    assert list(result.plot.series().data[0].x) == list(range(200))


def test_the_objects_show_themselves_and_names_stay_text():
    result = dpca.reduce(FRAME.rename(columns={"f0": "<b>"}) * 1, "out", components=6)
    for html in (result._repr_html_(), result.model._repr_html_()):
        assert f"{result.model.explained_variance_ratio[0]:.1%}" in html
        assert "&lt;b&gt;" in html


@pytest.mark.parametrize("options", [{}, {"format": "zarr"}, {"dtype": "int8"}])
def test_the_figures_one_at_a_time(options):
    frame = FRAME.assign(f0=FRAME.f0.where(FRAME.index != "2026-01-01"))
    result = dpca.reduce(frame, "out", components=3, missing="drop", **options)
    plot, scores = result.plot, result.model.transform(frame, dtype="float64")
    assert_allclose(plot.scree().data[0].y[:3], result.model.explained_variance_ratio, rtol=1e-3)
    first, second = plot.scores(1, 3, color="KIND").data
    assert (first.name, len(first.x), second.name) == ("a", 99, "b")
    assert_allclose([second.x, second.y], scores[1::2, ::2].T, atol=0.03)
    arrows = {trace.hovertext: trace.x[1] for trace in result.model.plot.biplot().data}
    assert_allclose([arrows[f"f{j}"] for j in range(6)], result.model.loadings().pc1)
    assert [len(f().data) for f in (plot.biplot, plot.patterns, plot.series)] == [7, 3, 3]
    with pytest.raises(dpca.InputError, match="choose from 1 to 3"):
        plot.scores(1, 4)


def test_many_rows_are_drawn_from_all_over():
    x = np.sort(rows(1_200_000, 2), axis=0)
    (trace,) = (result := dpca.reduce(x, "out", components=2)).plot.scores().data
    assert 1500 < len(trace.x) < 2500
    assert_allclose(np.std(trace.x), np.sqrt(result.model.explained_variance[0]), rtol=0.1)


def test_long_work_shows_progress_in_a_kernel(monkeypatch):
    manager = pytest.importorskip("jupyter_client.manager")
    monkeypatch.setenv("IPYTHONDIR", "ipython")
    kernel, client = manager.start_new_kernel()  # on loopback
    code = f"""
import dpca, dpca.monitor, dpca.engine.sizing, sys
assert sys.prefix == {sys.prefix!r}
dpca.monitor._NOTEBOOK_SECONDS, dpca.engine.sizing.BLOCK_BYTES = 0, 1
dpca.fit({store(X)!r})
"""
    try:
        client.execute_interactive(code, output_hook=(messages := []).append, timeout=120)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    *bars, model = [m["content"]["data"]["text/html"] for m in messages if "data" in m["content"]]
    assert "rows/s" in bars[0]
    assert '<progress value="1.000"></progress> Summarizing: 200 rows' in bars[-1]
    assert "<table>" in model
