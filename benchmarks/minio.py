"""A real S3 server: `minio` must be on PATH."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

from workloads import DATA

KEYS = {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": "benchmark-secret"}
FOLDER = DATA / "minio"
_UPLOAD = """
import s3fs, sys, time
for attempt in range(60):
    try:
        (fs := s3fs.S3FileSystem()).mkdir("lake")
        break
    except Exception:
        time.sleep(1)
fs.put(sys.argv[1], "lake/source", recursive=True, batch_size=4)
"""


def environment(address):
    endpoint = {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_DEFAULT_REGION": "us-east-1"}
    return {**os.environ, **KEYS, **endpoint, "AWS_EC2_METADATA_DISABLED": "true"}


@contextmanager
def serving(address, source, prefix=()):
    """`source` as s3://lake/source. `prefix` runs a command on the server's host."""
    shutil.rmtree(FOLDER, ignore_errors=True)
    settings = {
        "MINIO_ROOT_USER": KEYS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": KEYS["AWS_SECRET_ACCESS_KEY"],
    }
    settings |= {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CI_CD": "on",
        "HOME": str(FOLDER),
    }
    command = [*prefix, "minio", "server", "--quiet", "--address", address, FOLDER / "data"]
    server = subprocess.Popen(
        command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        subprocess.run(
            [*prefix, sys.executable, "-c", _UPLOAD, source], env=environment(address), check=True
        )
        yield
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(FOLDER, ignore_errors=True)
