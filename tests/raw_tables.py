"""A feature table as they come, and its preparation done plainly in NumPy."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
from helpers import columns, rows
from numpy.testing import assert_allclose

NUMBERS = ["f0", "f1", "f2", "f3"]
CATEGORIES = ["country", "tier"]


def table(n=400, seed=0, gaps=0.0, first=0, dtype="f8", countries=("DE", "FR", "NA", "xx")):
    """A row an hour from 2026 on. The numbers move with the time, the country and the tier."""
    random, ids = np.random.default_rng([seed, first]), np.arange(first, first + n)
    country, tier = random.integers(len(countries), size=n), random.choice([1, 2, 10], n)
    x = rows(n, 4, seed=seed + first) * [1, 3, 10, 2] + np.c_[country, tier, ids / 100, 0 * ids]
    x[random.random(x.shape) < gaps] = np.nan
    frame = pd.DataFrame(columns(x.astype(dtype), id=ids))
    return frame.assign(
        event_ts=pd.Timestamp("2026-01-01") + pd.to_timedelta(ids, "h"),
        country=pd.Series(np.array(countries)[country]).mask(random.random(n) < gaps),
        tier=tier,
        w=random.choice([0, 0.5, 1, 3], n),
    )


def files(frame, count=4, folder="t", first=0, **options):
    Path(folder).mkdir(exist_ok=True)
    for number, places in enumerate(np.array_split(np.arange(len(frame)), count), first):
        frame.iloc[places].to_parquet(f"{folder}/{number:03}.parquet", index=False, **options)
    return folder


def by_numpy(
    frame,
    chosen=True,
    *,
    missing="error",
    log1p=False,
    categorical=(),
    weights=None,
    center=True,
    standardize=False,
    feature_weights=None,
    ddof=1,
    numbers=NUMBERS,
):
    x, names = frame[numbers].to_numpy(float), list(numbers)
    x = np.sign(x) * np.log1p(np.abs(x)) if log1p else x
    absent = frame[[*numbers, *categorical]].isna().to_numpy()
    scored = ~(absent.all(axis=1) if missing == "mean" else absent.any(axis=1))
    w = frame[weights].to_numpy(float) if weights else np.ones(len(x))
    fitted = scored & np.asarray(chosen) & (w > 0)
    w, present = w[fitted], ~np.isnan(x[fitted])
    x = np.where(np.isnan(x), w @ np.nan_to_num(x[fitted]) / (w @ present), x)
    for name in categorical:
        cells = frame[name].astype(object).where(frame[name].notna(), "(missing)").astype(str)
        for level in sorted(set(cells[fitted])):
            x, names = np.c_[x, cells == level], [*names, f"{name}={level}"]

    divisor = w.sum() - ddof * (w @ w) / w.sum()
    mean = w @ x[fitted] / w.sum()
    variance = w @ (x[fitted] - mean) ** 2 / divisor
    variance[len(numbers) :] = (mean * w.sum() / divisor)[len(numbers) :]
    z = (x - mean * center) / (np.sqrt(variance) if standardize else 1)
    z *= [(feature_weights or {}).get(name.partition("=")[0], 1) for name in names]
    _, singular, axes = np.linalg.svd(z[fitted] * np.sqrt(w)[:, None], full_matrices=False)
    z[~scored] = np.nan
    gaps = np.zeros(z.shape, bool)
    gaps[:, : len(numbers)] = absent[:, : len(numbers)]
    return SimpleNamespace(
        variances=singular**2 / divisor,
        z=z,
        scores=z @ axes.T,
        axes=axes,
        gaps=gaps,
        is_complete=~absent.any(axis=1),
        fitted=fitted,
        names=names,
    )


def assert_agrees(model, scores, truth, rtol=1e-9):
    assert sorted(model.feature_names) == sorted(truth.names)
    assert model.n_samples == truth.fitted.sum()
    assert_allclose(model.explained_variance, truth.variances[: model.n_components], rtol=rtol)
    assert_allclose(model.total_variance, truth.variances.sum(), rtol=rtol)
    expected = truth.scores[:, : model.n_components]
    # A row has no scores if it has under a hundredth of what the components use of a usual row.
    used = ~truth.gaps @ np.sum(truth.axes[: model.n_components] ** 2, axis=0)
    expected = np.where((used > 0.01 * used[truth.fitted].mean())[:, None], expected, np.nan)
    expected = expected * np.sign(np.nansum(expected * np.asarray(scores), axis=0))
    assert_allclose(scores, expected, atol=300 * rtol * np.nanmax(np.abs(expected)))
