"""The 2 GB job from and to S3, through a proxy that delays every request."""

import socket
import sys
import threading
import time
from contextlib import suppress

import measure
import minio
from measure import best, heading, row
from workloads import WORKLOADS

SERVER = ("127.0.0.1", 19000)
METHODS = (b"GET ", b"PUT ", b"HEAD", b"POST", b"DELE")


def relay(source, target, delay):
    buffer = memoryview(bytearray(2**20))
    with suppress(OSError):
        while size := source.recv_into(buffer):
            if buffer[:4] in METHODS:
                time.sleep(delay)
            target.sendall(buffer[:size])
        target.shutdown(socket.SHUT_WR)


def proxy(delay):
    listener = socket.create_server(("127.0.0.1", 0))

    def serve():
        while True:
            ends = listener.accept()[0], socket.create_connection(SERVER)
            for end in ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for arguments in ((*ends, delay), (*ends[::-1], 0)):
                threading.Thread(target=relay, args=arguments, daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return "{}:{}".format(*listener.getsockname())


heading("From S3", "Added latency", "Seconds", "Peak GB")
for name in ("256", "parquet"):
    with minio.serving("{}:{}".format(*SERVER), WORKLOADS[name].make(name)[0]):
        for delay in (0, 0.03):
            environment = minio.environment(proxy(delay))

            def job(environment=environment):
                command = [
                    "reduce",
                    "s3://lake/source",
                    f"s3://lake/{time.time_ns()}",
                    "--components",
                    32,
                ]
                return measure.process(
                    [sys.executable, "-m", "dpca", *command], environment=environment
                )

            run = best(2, job)
            row(name, f"{1000 * delay:.0f} ms", *run.cells()[:2])
