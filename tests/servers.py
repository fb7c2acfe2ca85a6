"""Real servers on loopback."""

import asyncio
import base64
import http.client
import os
import select
import socket
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from contextlib import closing, contextmanager
from email.policy import HTTP
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

KEY, SECRET = "dpca-test-key", "dpca-test-secret-4471"
FRAMING = ("content-length", "transfer-encoding")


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


@contextmanager
def web_server(handler):
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    crowd = {"request_queue_size": 128, "handle_error": lambda *_: None}
    with type("Server", (ThreadingHTTPServer,), crowd)(("127.0.0.1", 0), quiet) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def proxy(address, fault=lambda request: None):
    """Passes requests on to `address`, but for those to which `fault` gives a status and a body."""
    methods = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def tunnel(self):
            self.close_connection = True
            with socket.create_connection(address.split(":")) as behind:
                behind.sendall(
                    self.raw_requestline
                    + self.headers.as_bytes(policy=HTTP.clone(max_line_length=0))
                )
                other = {behind: self.connection, self.connection: behind}
                while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                    other[ready].sendall(data)

        def relay(self):
            if "Upgrade" in self.headers:  # Prefect's events
                self.tunnel()
                return
            methods.append(self.command)
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if answer := fault(self):
                status, body = answer[0], answer[1].encode()
                headers = {"Content-Length": len(body), **dict(*answer[2:])}.items()
            else:
                with closing(http.client.HTTPConnection(address)) as behind:
                    behind.request(self.command, self.path, sent, dict(self.headers))
                    reply = behind.getresponse()
                    status, body = reply.status, reply.read()
                length = reply.getheader("Content-Length", len(body))
                headers = [pair for pair in reply.getheaders() if pair[0].lower() not in FRAMING]
                headers.append(("Content-Length", length))
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = relay

    with web_server(Handler) as url:
        yield SimpleNamespace(url=url, methods=methods)


@contextmanager
def sftp_server(folder):
    """It serves `folder`, and will not list one that is named locked."""
    import asyncssh

    connections = []

    class Login(asyncssh.SSHServer):
        def connection_made(self, connection):
            connections.append(connection)

        def password_auth_supported(self):
            return True

        def validate_password(self, user, password):
            return (user, password) == (KEY, SECRET)

    class Files(asyncssh.SFTPServer):
        async def scandir(self, path):
            if path.endswith(b"locked"):
                raise asyncssh.SFTPPermissionDenied("Permission denied")
            async for name in super().scandir(path):
                yield name

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Login,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: Files(channel, chroot=os.fsencode(folder)),
            gss_host=None,
        )

    def hang_up():
        while connections:
            loop.call_soon_threadsafe(connections.pop().abort)

    def serve():
        with runner:  # which ends every task that is left
            loop.run_forever()

    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    server = loop.run_until_complete(listen())
    (thread := threading.Thread(target=serve, daemon=True)).start()
    try:
        yield SimpleNamespace(
            url=f"sftp://{KEY}:{SECRET}@127.0.0.1:{server.get_port()}",
            options={"look_for_keys": False, "allow_agent": False},
            hang_up=hang_up,
        )
    finally:
        hang_up()
        loop.call_soon_threadsafe(server.close)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


FTP = """
import os, sys
from pyftpdlib import authorizers, handlers, servers
user, password, port = sys.argv[1:]
users = handlers.FTPHandler.authorizer = authorizers.DummyAuthorizer()
users.add_user(user, password, os.getcwd(), "elradfmw")
allows = users.has_perm
users.has_perm = lambda user, what, path="": "locked" not in path and allows(user, what, path)
servers.FTPServer(("127.0.0.1", int(port)), handlers.FTPHandler).serve_forever()
"""


@contextmanager
def ftp_server(folder):
    """Likewise. A process of its own, since it changes its working folder."""
    port = free_port()
    with listening([sys.executable, "-c", FTP, KEY, SECRET, str(port)], port, cwd=folder):
        yield SimpleNamespace(url=f"ftp://{KEY}:{SECRET}@127.0.0.1:{port}", options={})


@contextmanager
def azure_server():
    """Azurite, Microsoft's emulator of Blob Storage."""
    port, key = free_port(), base64.b64encode(SECRET.encode()).decode()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]

    def options(url, key=key):
        account = f"AccountName=dpca;AccountKey={key};BlobEndpoint={url}/dpca"
        return {"connection_string": f"DefaultEndpointsProtocol=http;{account}"}

    with listening(command, port, env={**os.environ, "AZURITE_ACCOUNTS": f"dpca:{key}"}):
        yield SimpleNamespace(address=f"127.0.0.1:{port}", options=options)


@contextmanager
def listening(command, port, **options):
    def is_up():
        assert process.poll() is None, f"{command[0]} has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet, **options) as process:
        try:
            wait_for(is_up)
            yield
        finally:
            process.kill()
