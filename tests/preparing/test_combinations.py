"""Any combination of the options gives what NumPy gives, through every face."""

import pickle
import tempfile

import numpy as np
import pytest
from helpers import Midway, bits
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from raw_tables import CATEGORIES, NUMBERS, assert_agrees, by_numpy, files, table

import dpca
from dpca.monitor import watched_by

pytestmark = pytest.mark.usefixtures("small_blocks")

OPTIONS = st.fixed_dictionaries(
    {
        "missing": st.sampled_from(["error", "drop", "mean"]),
        "log1p": st.booleans(),
        "categorical": st.sampled_from([(), ("country",), CATEGORIES]),
        "weights": st.sampled_from([None, "w"]),
        "center": st.booleans(),
        "standardize": st.booleans(),
        "feature_weights": st.sampled_from([None, {"f1": 0.5, "f3": 3}, {"f0": 0}]),
        "ddof": st.sampled_from([0, 1]),
    }
)
EVERYTHING = {
    "missing": "mean",
    "log1p": True,
    "categorical": CATEGORIES,
    "weights": "w",
    "standardize": True,
    "feature_weights": {"country": 2},
}
WHERE = "event_ts < '2026-01-14' AND tier <> 2"


def meets(frame):
    return (frame.event_ts < "2026-01-14") & (frame.tier != 2)


@settings(max_examples=40)
@given(
    OPTIONS,
    st.booleans(),
    st.sampled_from(["covariance", "tsqr", "gram", "randomized"]),
    st.sampled_from(["f8", "f4"]),
    st.integers(0, 9),
)
def test_every_solver(options, is_filtered, solver, dtype, seed):
    frame = table(seed=seed, gaps=0.05 * (options["missing"] != "error"), dtype=dtype)
    frame = frame.sort_values("country", ignore_index=True) if seed % 2 else frame
    truth = by_numpy(frame, meets(frame) if is_filtered else True, **options)
    options |= {"fit_where": WHERE if is_filtered else None, "solver": solver, "components": 2}
    with tempfile.TemporaryDirectory() as folder:
        source = files(frame, 3, f"{folder}/t", row_group_size=70)
        result = dpca.reduce(source, f"{folder}/out", columns=NUMBERS, anomaly=True, **options)
        model, stored = result.model, result.to_pandas()
    rtol = 1e-4 if solver == "randomized" and dtype == "f4" else 1e-6 if dtype == "f4" else 1e-9
    assert_agrees(model, stored[["pc1", "pc2"]], truth, rtol)
    assert_agrees(model, model.transform(frame), truth, rtol)
    scores, z, stored = (rows[truth.is_complete] for rows in (truth.scores[:, :2], truth.z, stored))
    close = {"rtol": 1000 * rtol, "atol": 100 * rtol * truth.variances.sum()}
    assert_allclose(stored.spe, np.sum(z**2, axis=1) - np.sum(scores**2, axis=1), **close)
    assert_allclose(stored.t2, scores**2 @ (1 / truth.variances[:2]), **close)


@settings(max_examples=20)
@given(OPTIONS, st.integers(0, 9))
def test_the_estimator_and_plain_scikit_learn(options, seed):
    frame = table(seed=seed, gaps=0.05 * (options["missing"] == "mean"))
    frame = frame.sort_values("country", ignore_index=True)
    truth, x = by_numpy(frame, **options), frame[[*options["categorical"], *NUMBERS]]
    weights = frame.w if options.pop("weights") else np.ones(len(x))
    pca, in_batches = dpca.PCA(2, **options), dpca.PCA(2, **options)
    assert_agrees(pca.fit(x, sample_weight=weights).model_, pca.transform(x), truth)
    for rows in (slice(0, 1), slice(1, 150), slice(150, None)):
        if weights[rows].any():
            in_batches.partial_fit(x[rows], sample_weight=weights[rows])
        in_batches = pickle.loads(pickle.dumps(in_batches))
    assert_agrees(in_batches.model_, in_batches.transform(x), truth)
    saved = pickle.dumps(pca.to_sklearn())
    assert b"dpca" not in saved
    assert_agrees(pca.model_, pickle.loads(saved).transform(x), truth)


def test_a_refit_reads_only_the_new_rows_whatever_they_bring():
    old, new = table(4000), table(300, first=4000, gaps=0.1, countries=("AT", "FR"))
    old.loc[::7, "f2"] = np.nan
    first = dpca.reduce(files(old, 1), "out", components=3, **EVERYTHING)
    result = dpca.reduce(files(new, 1, first=1), "out", components=3, **EVERYTHING)
    assert (first.run["passes"], result.run["rows_read"]["fit"]) == (2, 300)
    both = old.merge(new, "outer")
    assert_agrees(result.model, result.scores.compute(), by_numpy(both, **EVERYTHING))
    assert result.model.categories["country"] == ["AT", "DE", "FR", "NA", "xx", "(missing)"]
    assert max(result.run["change"]["degrees_turned"][:1]) < 45


@pytest.mark.parametrize("refit", ["never", "on-drift"])
def test_a_kept_model_hands_on_its_preparation(refit):
    first = dpca.reduce(files(table(gaps=0.05)), "out", fit_where=WHERE, **EVERYTHING)
    files(new := table(20, seed=1, gaps=0.05), 1, first=9)
    result = dpca.reduce("t", "out", refit=refit)
    assert (result.version, result.run["action"]) == ("v1", "append")
    assert_allclose(result.scores[400:], first.model.transform(new), atol=1e-12)
    files(table(300, first=90_000, gaps=0.05), 1, first=10)
    assert dpca.reduce("t", "out", refit=refit).model.options == first.model.options


def test_an_option_that_is_left_out_refits():
    frame = table()
    options = {"columns": NUMBERS, "components": 2}
    dpca.reduce(files(frame), "out", fit_where=WHERE, weights="w", categorical="tier", **options)
    for rest in ({"weights": "w", "categorical": ["tier"]}, {"weights": "w"}, {}):
        result = dpca.reduce("t", "out", **options, **rest)
        assert_agrees(result.model, result.scores.compute(), by_numpy(frame, **rest))


def test_the_same_bits_after_a_stop_and_on_a_cluster():
    def stop():
        raise KeyboardInterrupt

    options = EVERYTHING | {"fit_where": WHERE, "fit_rows": 150, "anomaly": True}
    here = dpca.reduce(files(table(gaps=0.05), row_group_size=20), "here", **options)
    with pytest.raises(KeyboardInterrupt), watched_by(Midway(Projecting=stop)):
        dpca.reduce("t", "resumed", **options)
    resumed = dpca.reduce("t", "resumed", **options)
    assert (bits(resumed), resumed.run["rows_read"]["fit"]) == (bits(here), 0)
    assert bits(dpca.reduce("t", "there", scheduler="processes", **options)) == bits(here)
