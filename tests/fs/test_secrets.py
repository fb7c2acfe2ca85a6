"""No message repeats a credential, however it was given."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import rows, store

import dpca
from dpca.config import Config
from dpca.fs.urls import options_for
from dpca.monitor import monitor
from dpca.secrets import redact_url


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("ftp://me:hunter2@host/x", "ftp://host/x"),
        ("ftp://me:hun/ter@2@host:21/x", "ftp://host:21/x"),
        ("ftp://me:hun@ter/2@host/x", "ftp://host/x"),
        ("ftp://me:123/abc@host/x", "ftp://host/x"),
        ("ftp://4471:123/abc@host/x", "ftp://host/x"),
        ("ftp://me:two words@host/x", "ftp://host/x"),
        ("ftp://me@corp:a?b#c@host", "ftp://host"),
        ("https://TOKEN@host/x", "https://host/x"),
        ("/home/me/s3:/KEY:SEC/RET@b/x", "/home/me/s3:/b/x"),
        ("at 'me:hunter2@host:8786'", "at 'host:8786'"),
        ("https://host/x.parquet?sig=abc&se=1", "https://host/x.parquet"),
        ("https://host:8443/x?id=a@b&sig=abc", "https://host:8443/x"),
        ("https:/host/x.csv?TOKEN", "https:/host/x.csv"),
        ("zip://a::sftp://me:pw@host/x.zip", "zip://a::sftp://host/x.zip"),
        ("ftp://a:b@one/x overlaps ftp://c:d@two/x", "ftp://one/x overlaps ftp://two/x"),
    ],
)
def test_urls_are_shown_without_credentials(text, shown):
    assert redact_url(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "abfs://lake@account.example/x",
        "http://127.0.0.1:8080/a@b/x",
        "http://[::1]:8080/a@b/x",
        "s3://bucket/part-?.parquet",
        "s3://bucket/at=12:00/a@b",
        "memory:///a@b/x",
        "Cannot list gs://lake: job@example.com has no access",
        "tcp://host:8786 refused me@example.com",
        "Column 'recall:top@10' of /data/a@b.csv",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact_url(text) == text


@pytest.mark.parametrize(
    "url",
    [
        "ftp://me:hush/hush@127.0.0.1:9/x",
        "http://me:hush#hush@127.0.0.1:9/x",
        "s3:/KEY:hush@bucket/x",
        "nonesuch://me:hush@127.0.0.1:9/x",
    ],
)
@pytest.mark.parametrize(
    "line",
    [
        "{}",
        "run {}",
        "schedule {} --interval 1h",
        "reduce {} out",
        "reduce x.zarr {}",
        "reduce x.zarr out {}",
        "reduce x.zarr out --memory {}",
        "reduce x.zarr out --sample-dim={}",
        "fit x.zarr {}",
        "inspect {}",
    ],
)
def test_wherever_a_url_is_given(cli, url, line):
    store(rows())
    run = cli(*line.format(url).split())
    assert run.status == 2
    assert "hush" not in run.out + run.err
    assert [path.name for path in Path().iterdir()] == ["x.zarr"]


def test_a_url_that_went_through_a_path():
    with pytest.raises(dpca.InputError, match=r"one slash.*: s3://lake/out$"):
        dpca.reduce(rows(), Path("s3://KEY:hush@lake/out"))
    Path("job.toml").write_text('source = "x.zarr"\ndest = "s3:/KEY:hush@lake/out"\n')
    assert Config.load(Path("job.toml").absolute()).dest.startswith("s3:/")


def test_notes_and_unforeseen_faults(caplog):
    with caplog.at_level(logging.INFO, "dpca"):
        monitor().note("Reading ftp://me:hush@host/x")
    assert caplog.messages == ["Reading ftp://host/x"]
    crash = "import dpca.cli; dpca.verify = lambda url: {}[url]; dpca.cli.main()"
    command = [sys.executable, "-c", crash, "verify", "ftp://me:hush@host/x"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.stderr.endswith("KeyError: 'ftp://host/x'\n")


@pytest.mark.parametrize(
    ("prefix", "url", "applies"),
    [
        ("s3://lake", "s3://lake", True),
        ("s3://lake/", "s3://lake", True),
        ("s3://lake", "s3://lake/x", True),
        ("s3://", "s3://lake/x", True),
        ("https://host/x.csv", "https://host/x.csv?v=2", True),
        ("s3://lake", "s3://lake-other/x", False),
        ("s3://lake/team", "s3://lake/team2/x", False),
        ("https://host", "https://host.example/x", False),
        ("https://host", "https://host:8443/x", False),
        ("https://host", "https://host@other/x", False),
    ],
)
def test_options_are_matched_at_a_path_boundary(prefix, url, applies):
    assert options_for(url, {prefix: {"key": "k"}}) == ({"key": "k"} if applies else {})
