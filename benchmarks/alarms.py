"""How often the drift verdict is raised, on rows that have not changed and on rows that have."""

import shutil

import numpy as np
import zarr
from measure import OUT, heading, row
from workloads import DATA

import dpca
from dpca.drift import profile
from dpca.drift.profile import sample_size
from dpca.linalg import Rows
from dpca.result import version_of

D = 40
MODELS = 20
BATCHES = 25
SIZES = (50, 500, 2048)
random = np.random.default_rng(0)


def rotation():
    return np.linalg.qr(random.normal(size=(D, D)))[0]


MIXING = rotation() * np.arange(1, D + 1)[:, None] ** -0.7
KINDS = {
    "normal": lambda n: random.normal(size=(n, D)) @ MIXING,
    "Student's t, 2 degrees": lambda n: random.standard_t(2, (n, D)) @ MIXING,
    "lognormal": lambda n: np.exp(6 * random.normal(size=(n, D)) @ MIXING),
    "sparse counts": lambda n: random.poisson(np.geomspace(0.002, 0.5, D), (n, D)),
}
ONE = np.arange(D) == 7
CHANGES = {
    "rotated subspace": lambda x: x @ rotation(),
    "a feature shifted by 1 sd": lambda x: x + ONE * np.linalg.norm(MIXING[:, 7]),
    "a feature's unit times 10": lambda x: x * np.where(ONE, 10, 1),
    "a feature stuck at zero": lambda x: x * ~ONE,
}


def is_flagged(model, batch):
    rows = Rows(batch.astype(float))
    counts = profile.measured(model, rows, were_fitted=False).counts(model.profile_cuts)
    zeros = np.zeros(model.n_features)  # the verdict rests on the counts alone
    sums = profile.Sums(len(batch), zeros, len(batch), np.zeros(model.n_components), zeros, zeros)
    return profile.has_drifted(model, profile.Observed(sums, counts))


def rates(draw, fitted=20_000, change=lambda x: x, batches=BATCHES):
    models = [dpca.fit(draw(fitted)) for _ in range(MODELS)]
    flags = [
        [is_flagged(m, change(draw(n))) for m in models for _ in range(batches)] for n in SIZES
    ]
    return [f"{np.mean(flagged):.1%}" for flagged in flags]


# A batch is judged by a uniform sample of it, so all larger ones behave as the last size does.
assert SIZES[-1] == sample_size(D)
heading("Flagged", "50 rows", "500 rows", "2,048 rows or more")
for kind, draw in KINDS.items():
    row(f"unchanged, {kind}", *rates(draw))
row("unchanged, normal, fitted on 400 rows", *rates(KINDS["normal"], 400))
for name, change in CHANGES.items():
    row(name, *rates(KINDS["normal"], change=change, batches=5))


def night(draw, change, chunks, name):
    """Tell for five nights whether each is held, when `change` befalls one of its chunks of 300
    rows.
    """
    store = DATA / "alarms"
    array = zarr.create_array(store, data=draw(20_100), chunks=(300, D), overwrite=True)
    dpca.reduce(store, name)
    verdicts = []
    for _ in range(5):
        new = draw(300 * chunks)
        new[600:900] = change(new[600:900])
        array.append(new)
        try:
            dpca.reduce(store, name, refit="never", hold_on_drift=True)
            verdicts.append(False)
        except dpca.HeldError:
            verdicts.append(True)
            array.resize((array.shape[0] - len(new), D))
    shutil.rmtree(name)
    shutil.rmtree(store)
    return verdicts


heading("Held: one of 50 new chunks of 300 rows", "Nights", "Share")
cases = [(f"unchanged, {kind}", draw, lambda x: x, 10) for kind, draw in KINDS.items()]
cases += [(name, KINDS["normal"], change, 4) for name, change in CHANGES.items()]
for name, draw, change, fits in cases:
    held = [flag for _ in range(fits) for flag in night(draw, change, 50, OUT)]
    row(name, len(held), f"{np.mean(held):.1%}")

flags = []
for index, draw in enumerate(2 * list(KINDS.values())):
    result = dpca.transform(draw(1_000_000), f"memory://alarms/{index}", dpca.fit(draw(20_000)))
    flags.append(result.drift["drifted"])
    version_of(result).location.remove()
print(
    f"\nThrough dpca.transform, on 1,000,000 unchanged rows: {sum(flags)} of {len(flags)} flagged"
)
