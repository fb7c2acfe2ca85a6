"""What dpca keeps holds no row of the source, and no free text."""

import copy
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import append, assert_fits, columns, parquet, rows, rows_in, snapshot, store

import dpca
from dpca.drift.profile import Sampler
from dpca.linalg import Rows
from dpca.monitor import Monitor, watched_by

pytestmark = pytest.mark.usefixtures("small_blocks")


class Searcher(Monitor):
    """Looks through the DEST before every stage, as a kill would leave it."""

    def __init__(self, x):
        self.x, self.found = x, 0

    def stage(self, name, work):
        self.found += rows_in("out", self.x)
        return work()


@pytest.mark.parametrize(
    ("solver", "missing"),
    [("covariance", "error"), ("tsqr", "drop"), ("gram", "error"), ("randomized", "mean")],
)
def test_no_row_is_ever_under_a_dest(solver, missing):
    x = rows(602 if solver == "gram" else 3002, 3)
    block = len(x) // 3
    x[:block] = np.sort(x[:block], axis=0)  # so that the middle of each column is one row
    options = {"solver": solver, "missing": missing, "components": 2}
    store(x[: -block - 1], chunks=(block, 3))
    with watched_by(searcher := Searcher(x)):
        dpca.reduce("x.zarr", "out", **options)
        for refit, span in (("never", slice(-block - 1, -1)), ("always", slice(-1, None))):
            append("x.zarr", x[span])
            dpca.reduce("x.zarr", "out", refit=refit, **options)
    assert searcher.found == rows_in("out", x) == 0


def test_a_file_of_one_row_leaves_no_summary_of_it():
    x = rows(5001, 3)
    parquet("t/a.parquet", columns(x[:-1])), parquet("t/b.parquet", columns(x[-1:]))
    dpca.reduce("t", "out")
    assert snapshot("out/.dpca/summaries")
    assert rows_in("out", x) == 0


def test_the_sample_of_the_scoring_pass_cannot_be_put_together_again():
    x = rows(1000, 30)
    model = dpca.fit(x)
    samples = (Sampler(0.001, True).of(model, Rows(x), np.arange(1000), seed) for seed in range(20))
    lone = next(s.values[:30, 0] for s in samples if s and s.values.shape[1] == 1)
    is_from = np.isclose((x - model.mean) / x.std(axis=0, ddof=1), lone, rtol=1e-6, atol=0)
    assert is_from.any(axis=0).all()
    assert is_from.sum(axis=1).max() < 15


def test_a_staged_copy_goes_when_a_run_fails():
    class Interrupts(Monitor):
        def stage(self, name, work):
            if name == "Check":
                assert snapshot("out/.dpca/staged")
                raise KeyboardInterrupt
            return work()

    store(rows(60_000, 20), chunks=(60_000, 1))
    with watched_by(Interrupts()), pytest.raises(KeyboardInterrupt):
        dpca.reduce("x.zarr", "out", memory="8MB", components=2)
    assert not snapshot("out/.dpca/staged")


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_pickled_estimator_holds_no_row_and_fits_on(method):
    x = np.sort(rows(500), axis=0)
    pca = getattr(dpca.PCA(1), method)(x[:400])
    assert rows_in(pickle.dumps(pca), x) == rows_in(pickle.dumps(pca.model_), x) == 0
    if method == "partial_fit":
        assert_fits(copy.deepcopy(pca).partial_fit(x[400:]).model_, x)
    else:
        with pytest.raises(dpca.InputError, match="Give the first rows to partial_fit too"):
            copy.deepcopy(pca).partial_fit(x[400:])
    assert pca.partial_fit(x[400:]).model_.profile_rows == 500


@pytest.mark.parametrize(
    "secret", ["Patient reports chest pain and asks for a call, case {}", "see {}", "me{}@mail.org"]
)
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_records_and_the_report_hold_ids_and_short_labels_only(secret, suffix):
    def write(name, n, note):
        cells = {"id": [f"{name} {i}" for i in range(n)], "city": ["New York", "Oslo"] * (n // 2)}
        path = parquet(
            f"t/{name}.parquet", columns(rows(n), **cells, note=list(map(note, range(n))))
        )
        if suffix == "csv":
            pd.read_parquet(path).to_csv(f"t/{name}.csv", index=False)
            Path(path).unlink()

    write("a", 100, secret.format)
    dpca.reduce("t", "out")
    shutil.copytree("out/v1", "first")
    write("b", 2, lambda _: "Hidden")
    result = dpca.reduce("t", "out", refit="never")
    for name in ("run.json", "history.npz", "report.html"):
        kept = Path("first", name).read_text("latin1") + Path("out/v1", name).read_text("latin1")
        assert not any(f'{secret.format(i)}"' in kept for i in range(100))
        assert '"Hidden"' not in kept
    assert list(result.run["worst_rows"]["t_squared"][0]["carried"]) == ["id", "city"]
    assert result.to_pandas().note[7] == secret.format(7)


@pytest.mark.parametrize(
    "note", ["Patient {} disclosed a status to the doctor", "患者{}向医生透露了自己的病情"]
)
@pytest.mark.parametrize("name", ["id", "note"])
def test_a_sentence_is_neither_an_id_nor_a_word(note, name):
    frame = pd.DataFrame(columns(rows(), **{name: list(map(note.format, range(300)))}))
    assert dpca.reduce(frame, "out").run["worst_rows"]["t_squared"][0]["carried"] == {}


def test_a_feature_that_is_also_carried_stays_out_of_the_records():
    result = dpca.reduce(parquet("t.parquet", columns(rows())), "out", columns="f*", keep="f*")
    assert result.run["worst_rows"]["t_squared"][0]["carried"] == {}
