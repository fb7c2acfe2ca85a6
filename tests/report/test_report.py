import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import columns, ocean, parquet, rows
from numpy.testing import assert_allclose
from sklearn.decomposition._factor_analysis import _ortho_rotation

import dpca
from dpca.flows.demo import write_digits

pytestmark = pytest.mark.usefixtures("small_blocks")
HOSTILE = [
    "</script><script>document.title='x'</script>",
    "<img src=//127.0.0.1:9/a>",
    "<a href='http://127.0.0.1:9'>a</a>",
    "<b>%{x}</b> &amp; {{ 1 }}",
]


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        assert not os.environ.get("DPCA_TEST_EVERYTHING"), "chromium is not on PATH"
        pytest.skip("the report's tests need `chromium` on PATH")
    from playwright.sync_api import sync_playwright

    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--enable-unsafe-swiftshader",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


def opened(browser, result, width=1280):
    page, faults = browser.new_page(viewport={"width": width, "height": 800}), []
    url = Path(result.path, "report.html").as_uri()
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url == url or faults.append(request.url))
    page.goto(url)
    page.wait_for_selector("body[data-drawn]", timeout=60_000)
    assert not faults
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.xdist_group("browser")
class TestInABrowser:
    def test_the_digits(self, browser):
        write_digits(Path("digits.zarr"))
        page = opened(browser, dpca.reduce("digits.zarr", "out"))
        assert "described by 21 components. In the 1,797 rows, they keep 90.3%" in page.inner_text(
            ".answer"
        )
        assert "80%\t13\n90%\t21\n95%\t29\n99%\t41" in page.inner_text("body")
        assert page.locator("#flat .legendtext").all_text_contents() == list("0123456789")
        assert page.locator("#flat .scatterlayer .point").count() == 1797
        assert page.locator("#pictures .heatmaplayer image").count() == 12
        assert page.locator("#deep canvas").count()

    @pytest.mark.parametrize("width", [390, 800])
    def test_a_small_table_has_names_that_can_be_read(self, browser, width):
        names = [f"a long name of a feature {number}" for number in range(12)]
        frame = pd.DataFrame(rows(30, 12, decay=0.5), columns=names)
        frame["town"] = [f"New Town {number}" for number in range(30)]
        page = opened(browser, result := dpca.reduce(frame, "out", standardize=True), width)
        for figure, least in (("flat", 20), ("biplot", 12)):
            labels = page.locator(f"#{figure} .annotation-text").all()
            boxes = np.array([list(label.bounding_box().values()) for label in labels])
            low, high = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
            assert np.all((low[:, None] < high) & (low < high[:, None]), axis=2).sum() == len(boxes)
            assert len(boxes) >= least
        correlation = np.corrcoef(frame[names[0]], result.scores[:, 0].compute())[0, 1]
        assert f"{names[0]}\t{correlation:+.2f}" in page.inner_text("#loadings")

    def test_a_field_has_maps_and_series(self, browser):
        page = opened(browser, dpca.reduce(ocean(), "out", components=4), width=390)
        assert page.locator("#series .scatterlayer .trace").count() == 4
        assert page.locator("#pictures .heatmaplayer image").count() == 4
        assert page.locator("#pictures .colorbar").count() == 1
        assert not page.locator("#flat, #loadings").count()

    def test_vectors_have_recall_and_no_loadings(self, browser):
        page = opened(browser, dpca.reduce(rows(900, 40, decay=0.9), "out", recall=0.8), width=390)
        assert "of the ten nearest neighbours" in page.inner_text(".answer")
        assert not page.locator("#biplot, #loadings").count()

    def test_cells_have_their_types_and_genes(self, browser):
        anndata = pytest.importorskip("anndata")
        kinds = ["CD8-positive, alpha-beta cytotoxic T cell", "B cell"] * 100
        obs = pd.DataFrame(columns(rows(200, 12)), index=[f"c{i}" for i in range(200)])
        obs = obs.assign(
            batch=pd.Categorical(["a"] * 100 + ["b"] * 100), kind=pd.Categorical(kinds)
        )
        x = rows(200, 40)
        x[::2, 7] += 30
        cells = anndata.AnnData(x, obs, pd.DataFrame(index=[f"GENE{j}" for j in range(40)]))
        page = opened(browser, dpca.reduce(cells, "out", components=3), width=390)
        assert page.locator("#flat .legendtext").all_text_contents() == sorted(kinds[:2])
        assert page.locator(".chip").first.inner_text() == "GENE7"

    def test_names_stay_text(self, browser):
        frame = pd.DataFrame(rows(100, 4), columns=HOSTILE).assign(
            **{HOSTILE[1] + "!": [name[:32] for name in HOSTILE] * 25}
        )
        page = opened(browser, dpca.reduce(frame, "out", components=3))
        assert page.title().startswith("Principal components")
        assert all(name in page.inner_text("body") for name in HOSTILE)
        assert HOSTILE[3] in page.locator("#flat .legendtext").all_text_contents()
        assert HOSTILE[3] in page.locator("#biplot .annotation-text").all_text_contents()
        assert not page.locator("body a, body img").count()

    def test_drift_change_maps_and_a_single_component(self, browser):
        data = ocean(400)
        dpca.reduce(data.isel(time=slice(300)), "out", components=1)
        data.sst[300:] += 9
        page = opened(browser, dpca.reduce(data, "out", components=1, refit="on-drift"))
        text = page.inner_text("body")
        assert "Drift in rows " in text
        assert "Degrees turned since: pc1" in text
        assert "2026-" in text
        page = opened(browser, dpca.reduce(rows(), "one", components=1))
        page.select_option("#colouring", "row number")
        assert page.locator("#flat .colorbar").count() == 1


@pytest.mark.parametrize("standardize", [False, True])
def test_the_worst_rows_of_the_whole_store(standardize, cli):
    x = rows(900)
    parquet("t/a.parquet", columns(x[:600], id=[f"r{i}" for i in range(600)]), row_group_size=50)
    model = dpca.reduce("t", "out", components=2, standardize=standardize, whiten=True).model
    parquet("t/b.parquet", columns(x[600:], id=[f"r{i}" for i in range(600, 900)]))
    worst = dpca.reduce("t", "out", refit="never").run["worst_rows"]
    scores = model.transform(x)
    errors = np.sum(((x - model.inverse_transform(scores)) / model.scale) ** 2, axis=1)
    for key, values in (("squared_error", errors), ("t_squared", np.sum(scores**2, axis=1))):
        expected = np.argsort(-values)[:10]
        assert [row["carried"]["id"] for row in worst[key]] == [f"r{i}" for i in expected]
        assert_allclose([row[key] for row in worst[key]], values[expected])
        assert f"r{expected[0]}" in cli("inspect", "out").out


def test_the_tables_as_data_frames():
    frame = pd.DataFrame(columns(rows() * [1, 3, 9, 1, 1, 1]))
    model = dpca.fit(frame, components=3)
    correlations = np.corrcoef(frame.T, model.transform(frame).T)[:6, 6:]
    assert_allclose(model.loadings(), correlations)
    assert list(model.loadings().index) == list(frame)
    assert_allclose(
        model.contribution_table().loc["pc3", "cumulative"],
        model.explained_variance.sum() / frame.var().sum(),
    )
    factors, lengths = model.factors(), np.linalg.norm(correlations, axis=1, keepdims=True)
    assert_allclose(factors.pop("communality"), lengths[:, 0] ** 2)
    theirs = _ortho_rotation(correlations / lengths, tol=1e-12, max_iter=999).T * lengths
    assert_allclose(np.sort(np.abs(factors), axis=1), np.sort(np.abs(theirs), axis=1), atol=1e-3)


def test_it_stays_small_for_many_features():
    x = np.random.default_rng(0).normal(size=(20, 320, 320)).astype("f4")
    assert Path(dpca.reduce(x, "out", components=15).path, "report.html").stat().st_size < 7e6


def test_leading_features_are_ranked_by_the_correlation_that_is_shown():
    cause, noise = np.random.default_rng(0).normal(size=(2, 500, 9))
    x = np.c_[100 * cause[:, :1], 0.01 * cause[:, :1] + 0.005 * noise[:, :1], 20 * noise[:, 1:]]
    model = dpca.fit(x, components=1)
    correlations = np.corrcoef(x.T, model.transform(x).T)[-1, :-1]
    leading = dpca.inspect(model)["components"][0]["leading"]
    assert list(map(int, leading)) == np.argsort(-np.abs(correlations))[:5].tolist()


@pytest.mark.parametrize("order", ["lat lon", "level lat lon", "lon level lat", "depth lat lon"])
@pytest.mark.parametrize("step", [1, -1])
def test_north_is_up(order, step):
    coords = {"lat": [10, 20, 30], "lon": [1, 2, 3, 4], "level": [0], "depth": np.arange(5)}
    pattern = xr.DataArray(coords["lat"], {"lat": coords["lat"]})[::step]
    data = xr.DataArray(rows(30, 1)[:, 0], dims="time") * pattern
    data = data.expand_dims({dim: coords[dim] for dim in order.split() if dim != "lat"})
    figure = (
        dpca.fit(data.transpose("time", *order.split()), components=1).plot.patterns().to_dict()
    )
    assert figure["data"][0]["y"] == [30, 20, 10]
    assert figure["layout"]["yaxis"]["autorange"] is True
    assert_allclose(figure["data"][0]["z"], np.outer([1, 0.67, 0.33], np.ones(4)))
