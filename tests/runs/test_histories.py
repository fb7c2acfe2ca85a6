"""Any order of nights, settings, kills and damage ends in right scores or in a refusal."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from crashing import killed_at
from helpers import assert_reduces, columns, parquet, rows, snapshot
from numpy.testing import assert_allclose

import dpca

pytestmark = pytest.mark.usefixtures("small_blocks")


class Store:
    """A source, and what it should hold."""

    def __init__(self, kind, random):
        self.kind, self.random, self.days = kind, random, {}
        self.append()

    @property
    def rows(self):
        return np.vstack(list(self.days.values()))

    def append(self):
        self._put(max(self.days, default=0) + 1, self.random.integers(20, 90))

    def rewrite(self):
        day = self.random.choice(list(self.days))
        self._put(day, len(self.days[day]))

    def delete(self):
        if len(self.days) > 1:
            day = self.random.choice(list(self.days)) if self.kind == "parquet" else max(self.days)
            del self.days[day]
            shutil.rmtree(f"src/day={day}") if self.kind == "parquet" else self._array()

    def nothing(self):
        pass

    def _put(self, day, count):
        self.days[day] = x = rows(count, 4, seed=self.random.integers(10**6))
        if self.kind == "parquet":
            parquet(f"src/day={day}/p.parquet", columns(x), row_group_size=32)
        else:
            start = sum(len(x) for other, x in self.days.items() if other < day)
            self._array()[start : start + count] = x

    def _array(self):
        array = zarr.open_array("src", mode="a", shape=(0, 4), chunks=(32, 4), dtype="f8")
        array.resize(self.rows.shape)
        return array


def assert_damage_is_refused(random, version):
    file = Path("out", random.choice(["latest.json", f"{version}/run.json"]))
    whole = file.read_text()
    record = json.loads(whole)
    key = random.choice(["rows", "version"] if file.name == "latest.json" else ["model", "passes"])
    record[key] += "1" if isinstance(record[key], str) else 1
    file.write_text(json.dumps(record))
    before = snapshot("out")
    with pytest.raises(dpca.InputError, match=file.name):
        dpca.reduce("src", "out", refit="never")
    assert snapshot("out") == before
    file.write_text(whole)


@pytest.mark.parametrize("kind", ["zarr", "parquet"])
@pytest.mark.parametrize("seed", range(3))
def test_any_history(kind, seed):
    random = np.random.default_rng(seed)
    source, kept = Store(kind, random), None
    for _ in range(20):
        getattr(source, random.choice(["append", "append", "rewrite", "delete", "nothing"]))()
        asked = {"components": int(random.integers(1, 4)), "whiten": bool(random.integers(2))}
        refit = str(random.choice(["always", "never", "on-drift", "transform"]))
        given = asked if refit == "always" or not kept or random.random() < 0.3 else {}
        options = {**given, "refit": refit, "keep_versions": 2, "max_loss": 1}
        if refit == "transform":
            result = dpca.transform("src", "out", dpca.fit("src", **asked), max_loss=1)
        elif refit == "never" and kept and given not in ({}, kept):
            with pytest.raises(dpca.InputError, match="`refit='never'` keeps it"):
                dpca.reduce("src", "out", **options)
            continue
        else:
            if random.random() < 0.4:
                killed_at(random.integers(30), "src", "out", **options)
            result = dpca.reduce("src", "out", **options)
        kept, model, x = asked if given or refit == "transform" else kept, result.model, source.rows
        assert {"components": model.n_components, "whiten": model.whiten} == kept
        expected = (
            (x - model.mean)
            @ model.components.T
            / (np.sqrt(model.explained_variance) ** model.whiten)
        )
        assert_allclose(result.scores, expected, atol=1e-11)
        if refit == "always" and not model.whiten:
            assert_reduces(result, x)
        assert dpca.verify("out")
        if random.random() < 0.2:
            assert_damage_is_refused(random, result.version)
