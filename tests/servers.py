"""Real servers on loopback."""

import os
import socket
import subprocess
import time
import urllib.request
import uuid
from types import SimpleNamespace

KEY, SECRET = "dpca-test-key", "dpca-test-secret-4471"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def answers(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=2):
            return True
    except OSError:
        return False


class S3Server:
    def __init__(self, folder, host="127.0.0.1"):
        self.folder, self.address = folder, f"{host}:{free_port()}"
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://{self.address}"}

    def start(self):
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        keys = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        self.process = subprocess.Popen(
            ["minio", "server", "--quiet", "--address", self.address, self.folder / "data"],
            env={**os.environ, **quiet, **keys, "HOME": str(self.folder), "MINIO_CI_CD": "on"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_for(lambda: answers(f"http://{self.address}/minio/health/cluster"))

    def stop(self):
        self.process.kill()
        self.process.wait()

    def bucket(self, name=None):
        import s3fs

        fs = s3fs.S3FileSystem(**self.options, use_listings_cache=False)
        fs.mkdir(name := name or f"b{uuid.uuid4().hex}")
        return SimpleNamespace(url=f"s3://{name}", options=self.options, fs=fs, server=self)
