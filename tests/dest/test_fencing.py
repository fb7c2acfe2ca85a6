"""A run that has lost its lease on S3 changes nothing that readers see, wherever it stood."""

import itertools
import json

import numpy as np
import pytest
from crashing import STRIDE, stalled_at
from helpers import append, rows, store
from numpy.testing import assert_allclose

import dpca
from dpca.dest import locks

pytestmark = [pytest.mark.usefixtures("small_blocks"), pytest.mark.xdist_group("s3")]


@pytest.mark.parametrize("stalled_run", ["first fit", "append"])
def test_a_stalled_run_wakes_after_two_others(s3, monkeypatch, stalled_run):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.05)
    x, access = rows(90, 2), {"storage_options": s3.options}
    options = {**access, "refit": "never", "components": 1, "workers": 1}
    outcomes = set()
    for step in itertools.count(0, STRIDE):
        source, dest = store(x[:60], f"{step}.zarr"), f"{s3.url}/{step}"
        if stalled_run == "append":
            dpca.reduce(source, dest, **options)
        append(source, x[60:70])
        with stalled_at(step, source, dest, **options) as wake:
            if wake is None:
                break
            was_published = not dpca.reduce(source, dest, **options).is_new
            append(source, x[70:])  # which rewrites the last chunk, and every record
            result = dpca.reduce(source, dest, **options)
            assert (result.version, result.run["action"]) == ("v1", "append")
            before = visible(s3, dest)
            says_it_published_nothing = wake()
        assert visible(s3, dest) == before, step
        assert not (says_it_published_nothing and was_published), step
        outcomes.add(was_published)
        # Nor does it leave anything for the next run to complete.
        assert not dpca.reduce(source, dest, **options).is_new
        assert visible(s3, dest) == before, step
    assert outcomes == {False, True}
    assert dpca.verify(result.path, **access)
    assert_allclose(np.asarray(result.scores), result.model.transform(x), atol=1e-12)


def test_a_run_stalls_while_it_finishes_the_commit_of_an_earlier_release(s3, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.05)
    source, options = store(rows(40, 3)), {"storage_options": s3.options, "keep_versions": 1}
    commit = {"format": 1, "version": "v1", "rows": 40, "versions": ["v1"]}
    left = {
        "journal.json": {"moves": [], "commit": commit, "prune": []},
        "drafts.json": {"drafts": {"a": {"version": "v2", "folder": "v2"}}},
    }
    for step in range(0, 8, min(STRIDE, 2)):
        dpca.reduce(source, dest := f"{s3.url}/{step}", components=1, **options)
        s3.fs.pipe_file(f"{dest}/v2/model.npz", b"unfinished")
        for name, record in left.items():
            s3.fs.pipe_file(f"{dest}/.dpca/{name}", json.dumps({"format": 1, **record}).encode())
        with stalled_at(step, source, dest, components=2, **options) as wake:
            assert dpca.reduce(source, dest, components=3, **options).versions == ("v3",)
            before = visible(s3, dest)
            wake()
        assert not dpca.reduce(source, dest, components=3, **options).is_new
        assert visible(s3, dest) == {k: v for k, v in before.items() if "/v2/" not in k}, step


def visible(s3, dest):
    s3.fs.invalidate_cache()
    found = s3.fs.find(dest, detail=True)
    return {name: info["ETag"] for name, info in found.items() if "/.dpca/" not in name}
