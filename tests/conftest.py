import os

# Before anything imports Prefect or a cloud library: nothing reports home or looks for keys.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_"))]:
    del os.environ[name]
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ACCESS_KEY_ID="not-a-key",
    AWS_SECRET_ACCESS_KEY="not-a-secret",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
)

import gc  # noqa: E402
import shutil  # noqa: E402
import signal  # noqa: E402
from types import SimpleNamespace  # noqa: E402

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402
from servers import S3Server  # noqa: E402

from dpca.cli import main  # noqa: E402
from dpca.engine import sizing  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    """A block per chunk, or per four rows a feature, so that small data has many."""
    monkeypatch.setattr(sizing, "BLOCK_BYTES", 1)


@pytest.fixture
def cli(capsys):
    """The real command, in this process."""

    def run(*arguments):
        handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)}
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        gc.unfreeze()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        return SimpleNamespace(status=stopped.value.code, **capsys.readouterr()._asdict())

    return run


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if shutil.which("minio") is None:
        assert not os.environ.get("DPCA_TEST_EVERYTHING"), "minio is not on PATH"
        pytest.skip("S3 tests need `minio` on PATH (conda-forge's minio-server)")
    server = S3Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server):
    return s3_server.bucket()
