"""A real S3 server: `minio` must be on PATH."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

from workloads import DATA

KEYS = {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": "benchmark-secret"}
FOLDER = DATA / "minio"
METHODS = (b"GET ", b"PUT ", b"HEAD", b"POST", b"DELE")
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
    endpoint |= {"AWS_REGION": "us-east-1", "AWS_ALLOW_HTTP": "true"}  # for polars
    return {**os.environ, **KEYS, **endpoint, "AWS_EC2_METADATA_DISABLED": "true"}


@contextmanager
def serving(address, source, prefix=()):
    """Serve `source` as s3://lake/source. `prefix` runs a command on the server's host."""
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


def relay(source, target, delay):
    buffer = memoryview(bytearray(2**20))
    with suppress(OSError):
        while size := source.recv_into(buffer):
            if buffer[:4] in METHODS:
                time.sleep(delay)
            target.sendall(buffer[:size])
        target.shutdown(socket.SHUT_WR)


def proxy(server, delay):
    listener = socket.create_server(("127.0.0.1", 0))

    def serve():
        while True:
            ends = listener.accept()[0], socket.create_connection(server)
            for end in ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for arguments in ((*ends, delay), (*ends[::-1], 0)):
                threading.Thread(target=relay, args=arguments, daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return "{}:{}".format(*listener.getsockname())


@contextmanager
def behind_latency(source, seconds):
    """Give the environment in which s3://lake/source is `source`, with each request delayed."""
    if seconds is None:
        yield None
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = free.getsockname()
    with serving("{}:{}".format(*server), source):
        yield environment(proxy(server, seconds))
