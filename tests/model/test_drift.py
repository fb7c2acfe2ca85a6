import numpy as np
import pytest
from helpers import append, rows, store
from numpy.testing import assert_allclose

import dpca
from dpca.drift import profile
from dpca.drift.profile import sample_size
from dpca.linalg import Rows

D = 20
MIXING = (
    np.linalg.qr(np.random.default_rng(0).normal(size=(D, D)))[0] * 0.8 ** np.arange(D)[:, None]
)
KINDS = {
    "normal": lambda random, n: random.normal(size=(n, D)) @ MIXING,
    "t with 2 degrees": lambda random, n: random.standard_t(2, (n, D)) @ MIXING,
    "lognormal": lambda random, n: np.exp(4 * random.normal(size=(n, D)) @ MIXING),
    "sparse counts": lambda random, n: random.poisson(np.geomspace(0.002, 0.5, D), (n, D)),
}


def is_flagged(model, batch):
    model = model
    counts = profile.measured(model, Rows(batch[: sample_size(D)]), were_fitted=False).counts(
        model.profile_cuts
    )
    zeros = np.zeros(model.n_features)  # the verdict rests on the counts alone
    sums = profile.Sums(len(batch), zeros, len(batch), np.zeros(model.n_components), zeros, zeros)
    return profile.has_drifted(model, profile.Observed(sums, counts))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fitted", [300, 20_000])
def test_false_alarms_are_rare(kind, fitted):
    random, alarms = np.random.default_rng(1), []
    for _ in range(10):
        model = dpca.fit(KINDS[kind](random, fitted))
        alarms += [
            is_flagged(model, KINDS[kind](random, n)) for n in (50, 300, 2048) for _ in range(10)
        ]
    assert np.mean(alarms) < 0.01


def rotated(x):
    return x @ np.linalg.qr(np.random.default_rng(2).normal(size=(D, D)))[0]


def changed(change):
    def apply(x):
        x[:, 7] = change(x[:, 7])
        return x

    return apply


CHANGES = {
    "rotated": rotated,
    "shifted": changed(lambda column: column + 1.5 * column.std()),
    "other unit": changed(lambda column: column * 10),
    "stuck at zero": changed(lambda column: 0),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["normal", "t with 2 degrees"])
@pytest.mark.parametrize("n", [50, 5000])
def test_changes_are_detected(change, kind, n):
    random = np.random.default_rng(3)
    model = dpca.fit(KINDS[kind](random, 20_000))
    verdict = dpca.transform(CHANGES[change](KINDS[kind](random, n)), "out", model).drift
    assert verdict["drifted"]
    assert change == "rotated" or verdict["features"][0]["name"] == "7"


def test_the_figures_are_exact():
    model, x = dpca.fit(rows(1000), standardize=True, components=2), rows(5000, seed=1) * 1.1
    verdict = dpca.transform(x, "out", model).drift
    scaled = (x - model.mean) / model.scale
    scores = scaled @ model.components.T
    assert_allclose(verdict["retained"], np.sum(scores**2) / np.sum(scaled**2))
    assert_allclose(
        verdict["variance_ratios"], np.mean(scores**2, axis=0) / model.explained_variance
    )
    assert_allclose(verdict["mean_shift"], np.linalg.norm(scaled.mean(axis=0)) / np.sqrt(6))


def test_slow_drift_adds_up_over_small_batches():
    random = np.random.default_rng(4)
    dpca.reduce(store(KINDS["normal"](random, 5000), chunks=(1000, D)), "out")
    for _ in range(40):
        batch = KINDS["normal"](random, 10)
        batch[:, 3] += 0.2
        append("x.zarr", batch)
        if (verdict := dpca.reduce("x.zarr", "out", refit="never").drift)["drifted"]:
            break
    assert "over the batches since the fit. Most changed: column 3" in verdict["verdict"]


@pytest.mark.parametrize(
    ("n", "d", "k"), [(5000, 384, 16), (1000, 64, 16), (500, 2000, 3), (50, 2000, 40)]
)
def test_few_rows_per_feature(n, d, k):
    random = np.random.default_rng(5)

    def draw(axes, rows):
        return random.normal(size=(rows, k)) @ axes + 0.1 * random.normal(size=(rows, d))

    axes = random.choice([-1.0, 1.0], (k, d))
    model = dpca.fit(draw(axes, n), components=k)
    assert not dpca.transform(draw(axes, 1000), "same", model).drift["drifted"]
    turned = dpca.transform(draw(axes * random.choice([-1, 1], d), 1000), "turned", model)
    assert turned.drift["drifted"]


@pytest.mark.parametrize("vanishes", [True, False])
def test_a_feature_that_vanishes_or_appears(vanishes):
    before, after = rows(2000), rows(500, seed=1)
    (after if vanishes else before)[:, 2] = np.nan
    verdict = dpca.transform(after, "out", dpca.fit(before), missing="drop").drift
    assert f"Most changed: column 2 (missing in {100 * vanishes}% of rows" in verdict["verdict"]
