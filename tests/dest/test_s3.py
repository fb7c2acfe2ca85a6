"""The whole job against a real S3 server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import s3fs
import zarr
from crashing import STRIDE, killed_at
from deltalake import DeltaTable, write_deltalake
from helpers import Midway, append, assert_reduces, bits, columns, parquet, projection, rows, store
from lakes import batch
from numpy.testing import assert_allclose, assert_array_equal
from servers import KEY, SECRET, proxy

import dpca
from dpca.dest import locks
from dpca.dest.destination import Destination
from dpca.errors import BusyError, StorageError
from dpca.fs import locate, remote
from dpca.monitor import watched_by

pytestmark = [pytest.mark.usefixtures("small_blocks"), pytest.mark.xdist_group("s3")]


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)


def upload(s3, path):
    s3.fs.put(path, f"{s3.url}/{path}", recursive=Path(path).is_dir())
    return f"{s3.url}/{path}"


@pytest.mark.parametrize("layout", [{}, {"shards": (100, 6)}, {"zarr_format": 2}])
def test_zarr(s3, layout):
    x, options = rows(), {"storage_options": s3.options}
    source = upload(s3, store(x, **layout))
    result = dpca.reduce(source, f"{s3.url}/out", **options)
    assert_reduces(result, x)
    assert bits(result) == bits(dpca.reduce("x.zarr", "local"))
    assert dpca.verify(f"{s3.url}/out", **options)
    assert_array_equal(
        zarr.open_group(f"{s3.url}/out/v1/scores.zarr", mode="r", **options)["scores"],
        result.scores,
    )
    dpca.fit(zarr.open_array(source, mode="r", **options), f"{s3.url}/m.npz", **options)
    again = dpca.transform(source, "again", f"{s3.url}/m.npz", **options)
    assert projection(again) == projection(result)
    for name in s3.fs.find(s3.url):
        assert not any(secret.encode() in s3.fs.cat_file(name) for secret in (KEY, SECRET))
    s3.fs.pipe_file(f"{source}/{'1.0' if 'zarr_format' in layout else 'c/1/0'}", b"")
    with pytest.raises(dpca.InputError, match="1.0 of s3://.* is absent or empty"):
        dpca.fit(source, **options)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.npy", "t.parquet"])
def test_single_files(s3, name):
    x = rows()
    frame = pd.DataFrame(columns(x))
    frame.to_csv("t.csv.gz"), frame.to_parquet("t.parquet"), np.save("t.npy", x)
    assert_reduces(
        dpca.reduce(upload(s3, name), f"{s3.url}/out", storage_options={s3.url: s3.options}), x
    )


def test_on_worker_processes(s3):
    source, options = upload(s3, store(rows())), {"scheduler": "processes", "workers": 1}
    assert_reduces(
        dpca.reduce(source, f"{s3.url}/out", storage_options=s3.options, **options), rows()
    )


def test_more_than_a_thousand_objects(s3):
    x, files = rows(2100, 2), {}
    for part in range(1050):
        parquet("part", columns(x[2 * part : 2 * part + 2]))
        files[f"{s3.url}/t/part.{part}.parquet"] = Path("part").read_bytes()
    s3.fs.pipe(files)
    assert_reduces(dpca.reduce(f"{s3.url}/t", "out", storage_options=s3.options), x)


@pytest.mark.parametrize("kind", ["zarr", "parquet"])
def test_night_after_night(s3, kind):
    x, options, source, dest = (
        rows(400),
        {"storage_options": s3.options},
        f"{s3.url}/src",
        f"{s3.url}/out",
    )

    def add(start, stop):
        if kind == "parquet":
            s3.fs.put_file(
                parquet("part", columns(x[start:stop])), f"{source}/day={start}/p.parquet"
            )
        else:
            append(source, x[start:stop], **options) if start else store(
                x[:stop], source, **options
            )

    add(0, 270)
    model = dpca.reduce(source, dest, **options).model
    assert not dpca.reduce(source, dest, **options).is_new
    add(270, 400)
    result = dpca.reduce(source, dest, refit="never", **options)
    assert (result.version, result.run["action"]) == ("v1", "append")
    assert_allclose(result.scores, model.transform(x), atol=1e-12)
    assert dpca.verify(dest, **options)
    result = dpca.reduce(source, dest, keep_versions=1, **options)
    assert_reduces(result, x)
    assert not s3.fs.find(f"{dest}/v1")


def test_a_missing_bucket_wrong_keys_and_foreign_files(s3):
    source = upload(s3, store(rows()))
    for places, message in [
        (("s3://no-such-bucket/x.zarr", "out"), "nothing at s3://no-such-bucket/x.zarr.*bucket"),
        ((source, "s3://no-such-bucket/out"), "bucket does not exist"),
        ((source, s3.url), "overlaps"),
        (("x.zarr", s3.url), "did not write: x.zarr"),
    ]:
        with pytest.raises(dpca.InputError, match=message):
            dpca.reduce(*places, storage_options=s3.options)
    for places in [(source, "out"), ("x.zarr", f"{s3.url}/out")]:
        with pytest.raises(dpca.InputError, match="Check the credentials") as failure:
            dpca.reduce(*places, storage_options={**s3.options, "secret": "wrong-secret"})
        assert "wrong-secret" not in str(failure.value)
        assert failure.value.__context__ is None


@pytest.mark.parametrize("label", ["Summarizing", "Projecting"])
def test_a_server_that_goes_away_for_a_while(s3, label):
    source = upload(s3, store(rows(3000)))
    comeback = threading.Timer(3, s3.server.start)

    with watched_by(Midway(**{label: lambda: (s3.server.stop(), comeback.start())})):
        result = dpca.reduce(source, f"{s3.url}/out", storage_options=s3.options)
    comeback.join()
    assert bits(result) == bits(dpca.reduce("x.zarr", "local"))
    assert dpca.verify(f"{s3.url}/out", storage_options=s3.options)


def test_a_server_that_stays_away(s3, monkeypatch, short_lease):
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0.1)
    source = upload(s3, store(rows(3000)))
    with (
        watched_by(Midway(Projecting=s3.server.stop)),
        pytest.raises(StorageError, match="server is up"),
    ):
        dpca.reduce(source, f"{s3.url}/out", storage_options=s3.options)
    s3.server.start()
    result = dpca.reduce(source, f"{s3.url}/out", storage_options=s3.options)
    assert bits(result) == bits(dpca.reduce("x.zarr", "local"))


@pytest.mark.parametrize("refit", ["always", "never"])
def test_killed_throughout(s3, short_lease, refit):
    x, options = rows(170), {"storage_options": s3.options, "refit": refit}
    store(x[:70])
    steps = range(0, 100, 6 + 2 * STRIDE)
    for dest in [*steps, "unbroken"]:
        old = dpca.reduce("x.zarr", f"{s3.url}/{dest}", **options).scores.compute()
    append("x.zarr", x[70:])
    unbroken = dpca.reduce("x.zarr", f"{s3.url}/unbroken", **options)
    for step in steps:
        dest = f"{s3.url}/{step}"
        if not killed_at(step, "x.zarr", dest, **options):
            break
        seen = dpca.open(dest, storage_options=s3.options)
        assert_array_equal(seen.scores, old if seen.rows == 70 else unbroken.scores)
        result = dpca.reduce("x.zarr", dest, **options)
        assert (result.version, bits(result)) == (unbroken.version, bits(unbroken))
        assert dpca.verify(dest, storage_options=s3.options)
    else:
        pytest.fail("the last step did not reach the end of the run")


def test_of_racing_runs_one_proceeds(s3):
    barrier, place = threading.Barrier(6, timeout=60), locate(f"{s3.url}/out", s3.options)

    def contend(_):
        barrier.wait()
        try:
            with Destination(place).held():
                barrier.wait()
                return True
        except BusyError:
            barrier.wait()
            return False

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(contend, range(6))) == 1
    with Destination(place).held(), pytest.raises(BusyError, match="Another dpca run"):
        dpca.reduce(rows(), f"{s3.url}/out", storage_options=s3.options)


def test_a_run_that_lost_its_hold_publishes_nothing(s3):
    usurp = Midway(Projecting=lambda: s3.fs.pipe_file(f"{s3.url}/out/.dpca/lock/2", b"{}"))
    with watched_by(usurp), pytest.raises(BusyError, match="took over"):
        dpca.reduce(rows(), f"{s3.url}/out", storage_options=s3.options)
    assert not s3.fs.exists(f"{s3.url}/out/latest.json")


@pytest.mark.parametrize(
    ("status", "failures", "outcome"),
    [(503, 7, None), (503, 10**6, StorageError), (403, 1, dpca.InputError)],
)
@pytest.mark.parametrize("how", ["entry", "children", "files"])
def test_a_listing_that_fails_is_never_taken_for_empty(
    s3, monkeypatch, how, status, failures, outcome
):
    s3.fs.pipe_file(f"{s3.url}/t/day=2/p", b"rows")
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0.1 if outcome else 60)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    left = iter(range(failures))
    code = {503: "ServiceUnavailable", 403: "AccessDenied"}[status]

    def fault(request):
        if "list-type" in request.path and next(left, None) is not None:
            return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        return None

    with proxy(s3.server.address, fault) as front:
        once = {"retries": {"total_max_attempts": 1}}
        options = {**s3.options, "endpoint_url": front.url, "config_kwargs": once}
        listing = getattr(locate(f"{s3.url}/t/day=2", options), how)
        if outcome:
            with pytest.raises(outcome, match=f"Cannot list s3://.*/day=2: .*{code}"):
                listing()
        else:
            assert listing().is_folder if how == "entry" else [e.name for e in listing()] == ["p"]


def test_the_listings_that_the_users_own_code_has_cached(s3):
    theirs, dest = s3fs.S3FileSystem(**s3.options), f"{s3.url}/out"
    s3.fs.pipe_file(f"{dest}/.DS_Store", b"")
    assert len(theirs.ls(dest)) == 1
    dpca.reduce(rows(), dest, storage_options={**s3.options, "anon": False})  # as if elsewhere
    assert len(theirs.ls(dest)) == 1
    assert dpca.open(dest, storage_options=s3.options).rows == 300
    dpca.reduce(rows(400), dest, storage_options=s3.options)
    assert theirs.exists(f"{dest}/v2")


def test_a_read_is_one_request(s3):
    s3.fs.pipe_file(f"{s3.url}/file", b"0123456789")
    with proxy(s3.server.address) as front:
        file = locate(f"{s3.url}/file", {**s3.options, "endpoint_url": front.url})
        assert [file.read(), file.read(-3), file.read(20, 30)] == [b"0123456789", b"789", b""]
    assert front.methods == ["GET"] * 3


def test_options_for_one_bucket_do_not_reach_its_namesake(s3):
    other = s3.server.bucket(f"{s3.url.removeprefix('s3://')}-other")
    other.fs.pipe_file(f"{other.url}/file", b"rows")
    with proxy(s3.server.address) as front:
        options = {**s3.options, s3.url: {"endpoint_url": front.url}}
        assert locate(f"{other.url}/file", options).read() == b"rows"
        assert not front.methods
        assert locate(s3.url, options).entry().is_folder
        assert front.methods


def test_a_store_that_overwrites_despite_the_condition_is_no_dest(s3):
    def forget_the_condition(request):
        del request.headers["If-None-Match"]

    everyone = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": ["s3:*"]}
    bucket = s3.url.removeprefix("s3://")
    everyone["Resource"] = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [everyone]})
    s3.fs.call_s3("put_bucket_policy", Bucket=bucket, Policy=policy)
    with proxy(s3.server.address, forget_the_condition) as old:
        options = {"anon": True, "endpoint_url": old.url}
        with pytest.raises(dpca.InputError, match="create-only"):
            dpca.reduce(rows(), f"{s3.url}/out", storage_options=options)
    assert not s3.fs.exists(f"{s3.url}/out/latest.json")


def delta_options(s3):
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    return keys | {"AWS_ENDPOINT_URL": s3.options["endpoint_url"], "AWS_ALLOW_HTTP": "true"}


def test_a_checkpoint_that_someone_else_wrote_first(s3):
    def scores():
        return DeltaTable(f"{s3.url}/out/scores.delta", storage_options=delta_options(s3))

    for start in (0, 20):
        write_deltalake("t", batch(start, start + 20), mode="append")
        dpca.reduce("t", f"{s3.url}/out", refit="never", storage_options=s3.options)
        while scores().version() < 15:
            scores().alter.set_table_description(str(scores().version()))
        if not start:
            scores().create_checkpoint()
    pointer = s3.fs.cat(f"{s3.url}/out/scores.delta/_delta_log/_last_checkpoint")
    assert json.loads(pointer)["version"] >= 15
    assert len(pa.table(scores().scan())) == 40


def test_a_second_call_uses_its_own_credentials(s3):
    write_deltalake(f"{s3.url}/t", batch(0, 50), storage_options=delta_options(s3))
    expired = []
    with proxy(s3.server.address, lambda _: expired and (403, "ExpiredToken")) as first:
        options = s3.options | {"endpoint_url": first.url}
        dpca.fit(f"{s3.url}/t", storage_options=options)
        expired.append(True)
        assert dpca.fit(f"{s3.url}/t", storage_options=s3.options).n_samples == 50
