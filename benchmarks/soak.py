"""Night after night on S3, with all that can go wrong, while a reader checks what it sees.

The source is a Delta table. Each format has its DEST, and the nights go round them.
"""

import argparse
import itertools
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake
from measure import heading, row

import dpca
from dpca.dest import locks
from dpca.result import version_of

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from crashing import killed_at, stalled_at
from servers import S3Server

FORMATS = ("delta", "parquet", "zarr")
FEATURES = 6
NIGHT_ROWS = 200
WINDOW = 6
MIXING = np.random.default_rng(0).normal(size=(FEATURES, FEATURES)) / np.arange(1, 7)[:, None]
BAD = 10**9
"""The ids of bad rows begin here."""
locks.BEAT_SECONDS = 0.1
locks.LEASE_SECONDS = 0.2


def values(ids):
    """Give the rows of those ids.

    A row follows from its id, so that a reader can check any score.
    """
    days = {
        day: np.random.default_rng(day).normal(size=(NIGHT_ROWS, FEATURES)) @ MIXING
        for day in np.unique(ids // NIGHT_ROWS).tolist()
    }
    return np.array([days[n // NIGHT_ROWS][n % NIGHT_ROWS] for n in ids.tolist()])


def ids_of(table):
    return np.sort(pa.table(table.scan())["id"].to_numpy())


def fault_in(frame, model, source, version):
    """Say what is wrong with scores that should be those of a `version` of the source."""
    frame = frame.sort_values("id")
    ids = frame["id"].to_numpy()
    if ids.max() >= BAD:
        return "a bad row was published"
    if not any(np.array_equal(ids, ids_of(DeltaTable(source, v))) for v in version):
        return "the ids are not those of the source"
    scores = frame[list(model.component_names)].to_numpy()
    return "" if np.allclose(scores, model.transform(values(ids))) else "wrong scores"


def look(source, dest, access):
    result = dpca.open(dest, storage_options=access)
    # While an append is committed, run.json may be a step ahead of the rows.
    last = version_of(result).record.source.version
    is_behind = result.rows < version_of(result).record.scores.rows
    versions = range(last, -1, -1) if is_behind else [last]
    return fault_in(result.to_pandas(), result.model, source, versions)


def look_through_deltalake(source, dest, access):
    names = {"access_key_id": "key", "secret_access_key": "secret", "endpoint_url": "endpoint_url"}
    theirs = {f"aws_{name}": access[option] for name, option in names.items()}
    table = DeltaTable(
        f"{dest}/scores.delta",
        storage_options=theirs | {"allow_http": "true", "aws_region": "us-east-1"},
    )
    about = table.schema().fields[1].metadata
    frame = pa.table(table.scan()).to_pandas()
    model = dpca.load_model(f"{dest}/{about['dpca.version']}/model.npz", access)
    return fault_in(frame, model, source, range(DeltaTable(source).version(), -1, -1))


def read(source, url, access, stop, found):
    seen = Counter()
    looks = [*((look, name) for name in FORMATS), (look_through_deltalake, "delta")]
    for how, name in itertools.cycle(looks):
        if stop.wait(0.3):
            break
        for attempt in range(3):
            try:
                seen[f"reads: {how(source, f'{url}/{name}', access) or 'whole'}"] += 1
                break
            except Exception as error:
                # A version may be pruned under a reader, who then gets an error and opens it anew.
                seen["reads: an error, then again" if attempt < 2 else f"reads: {error}"] += 1
    found.put(seen)


class Nights:
    """This changes the source, and runs one night after another."""

    def __init__(self, source, url, access, seed):
        self.source = source
        self.url = url
        self.access = access
        self.random = random.Random(seed)
        self.days = itertools.count()
        self.count = Counter()
        self.live = []
        self.is_bad = False

    def write(self, day, ids, x):
        table = pa.table(
            {"id": ids, "day": [day] * len(ids), **{f"f{j}": c for j, c in enumerate(x.T)}}
        )
        write_deltalake(self.source, table, mode="append", partition_by="day")

    def append(self):
        day = next(self.days)
        self.live.append(day)
        ids = np.arange(day * NIGHT_ROWS, (day + 1) * NIGHT_ROWS)
        self.write(day, ids, values(ids))
        if len(self.live) > WINDOW:
            DeltaTable(self.source).delete(f"day = {self.live.pop(0)}")

    def delete(self):
        DeltaTable(self.source).delete(
            f"day = {self.random.choice(self.live)} AND id % 19 = {self.random.randrange(19)}"
        )

    def bad_batch(self):
        ids = np.arange(NIGHT_ROWS)
        x = values(ids)
        self.write(
            -1, BAD + ids, self.random.choice([0 * x, 0 * x + 1000, x * [1, 1, 10, 1, 1, 1]])
        )
        self.is_bad = True

    def mend(self):
        DeltaTable(self.source).delete("day = -1")
        self.is_bad = False

    def night(self, name):
        changes = [self.append, self.delete, self.bad_batch, self.mend]
        change = self.random.choices(changes, [3, 1, 0, 6] if self.is_bad else [12, 4, 1, 0])[0]
        change()
        dest = f"{self.url}/{name}"
        access = {"storage_options": self.access}
        refit = self.random.choice(["always", "on-drift", "never"])
        options = {
            "format": name,
            "refit": refit,
            "keep_versions": 3,
            "hold_on_drift": True,
            **access,
        }
        event = self.random.choices(
            ["calm", "kill", "stall", "rollback", "unpin"], [70, 14, 6, 4, 6]
        )[0]
        step = self.random.randrange(45)
        if event == "kill":
            event = "kill" if killed_at(step, self.source, dest, **options) else "calm"
        elif event == "rollback":
            if self.is_bad:
                event = "calm"
            else:
                self.roll_back(dest, options, step // 3)
        elif event == "unpin":
            dpca.unpin(dest, **access)
        if event == "stall":
            with stalled_at(step, self.source, dest, **options) as wake:
                self.run(dest, options)
                if wake is None:
                    event = "calm"
                else:
                    wake()
        self.run(dest, options)
        self.count.update([f"nights: {event}", f"source: {change.__name__}"])

    def roll_back(self, dest, options, step):
        """Publish tonight's rows twice, and go back to the first. Older rows would be refused."""
        access = {"storage_options": self.access}
        self.run(dest, options)
        to = dpca.open(dest, **access).version
        dpca.unpin(dest, **access)
        dpca.reduce(self.source, dest, **options | {"refit": "always", "whiten": True})
        self.count["kills in a rollback"] += killed_at(step, dest, to, command="rollback", **access)
        assert dpca.rollback(dest, to, **access).version == to

    def run(self, dest, options):
        before = dpca.open(dest, storage_options=self.access)
        try:
            result = dpca.reduce(self.source, dest, **options)
        except dpca.HeldError:
            self.count["runs held" if self.is_bad else "false alarms"] += 1
            if self.is_bad:
                return
            result = dpca.reduce(self.source, dest, **options | {"hold_on_drift": False})
        version = [DeltaTable(self.source).version()]
        fault = fault_in(result.to_pandas(), result.model, self.source, version)
        if before.pinned and before.pinned == result.pinned and before.model.id != result.model.id:
            fault = "a pinned model was replaced"
        self.count[f"runs: {fault or 'right'}"] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp())
    (folder / "s3").mkdir()
    server = S3Server(folder / "s3")
    server.start()
    context = multiprocessing.get_context("spawn")
    began = time.monotonic()
    stop = context.Event()
    found = context.Queue()
    try:
        s3 = server.bucket()
        source = str(folder / "source")
        nights = Nights(source, s3.url, s3.options, arguments.seed)
        for _ in range(WINDOW):
            nights.append()
        for name in FORMATS:
            dpca.reduce(source, f"{s3.url}/{name}", format=name, storage_options=s3.options)
        context.Process(
            target=read, args=(source, s3.url, s3.options, stop, found), daemon=True
        ).start()
        for number in range(arguments.nights):
            nights.night(FORMATS[number % len(FORMATS)])
            if number % 100 == 99:
                print(
                    f"{number + 1} nights, {time.monotonic() - began:.0f} s: {nights.count}",
                    file=sys.stderr,
                )
        stop.set()
        count = nights.count + found.get(timeout=60)
        count["files that verify"] = sum(dpca.verify(f"{s3.url}/{n}", s3.options) for n in FORMATS)
    finally:
        server.stop()
        shutil.rmtree(folder)
    heading(f"{arguments.nights:,} nights", "Count")
    for what, times in sorted(count.items()):
        row(what, f"{times:,}")


if __name__ == "__main__":
    main()
