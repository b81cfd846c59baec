"""Settings and fixtures for every test. Nothing here or in any test talks to more than loopback."""

import gc
import os
import re
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.cases import USUAL_EXAMPLES
from tests.support.proxy import Proxy
from tests.support.s3 import S3Server, minio_server, moto_server
from tests.support.tls import make_certificate

_LAUNCHER_VARIABLE = re.compile(
    r"(SLURM|OMPI|PMI|MPI|SM|PET|CROSS|AWS|RAY)_.*|((LOCAL|GROUP|NODE)_)?(RANK|(WORLD_)?SIZE)|JOB_COMPLETION_INDEX"
)
for name in list(filter(_LAUNCHER_VARIABLE.fullmatch, os.environ)):
    del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process that a test starts would compile shardtool again
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing123",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",  # so that a stray s3:// URL cannot leave the machine
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)

# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

# `--hypothesis-profile explore` looks for new failures. The other two always run the same examples.
settings.register_profile(
    "explore", deadline=None, database=None, max_examples=400, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("explore"), derandomize=True, max_examples=USUAL_EXAMPLES)
settings.register_profile("quick", settings.get_profile("thorough"), max_examples=6)
settings.load_profile("quick")


_CLUSTER_FIXTURES = {"reports", "head"}  # They launch a job of several ranks, or Ray, for a whole module.


@pytest.hookimpl(tryfirst=True)  # so that `-m` sees these marks
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3_server" in item.fixturenames:
            item.add_marker(pytest.mark.s3)
        if not _CLUSTER_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    gc.freeze()  # The frameworks are imported by now, and each collection would walk all of their objects.
    gc.set_threshold(50_000)


@pytest.fixture(params=[pytest.param(False, id="quick"), pytest.param(True, id="thorough", marks=pytest.mark.thorough)])
def thorough(request):
    """For a test that loops over cases itself, and tries only some of them in `make test`."""
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _one_certificate_authority(tmp_path_factory):
    """Each S3 client would otherwise load all the world's authorities, even for plain HTTP."""
    os.environ["AWS_CA_BUNDLE"] = str(make_certificate(tmp_path_factory.mktemp("authority")))


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """moto's server, or with SHARDTOOL_TEST_S3=minio the `minio` on PATH."""
    real = os.environ.get("SHARDTOOL_TEST_S3") == "minio"
    with minio_server(tmp_path_factory.mktemp("minio")) if real else moto_server() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The server, with this process and its children pointed at it."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture(scope="session")
def _running_proxy(s3_server):
    """One address serves all the tests, since shardtool takes 0.15 s to make a client for a new one."""
    with Proxy(s3_server.endpoint) as running:
        yield running


@pytest.fixture
def proxy(s3, _running_proxy, monkeypatch):
    """Sees, and can break, every request that shardtool makes. The helpers of `s3` go around it."""
    for name, value in S3Server(_running_proxy.endpoint).environment.items():
        monkeypatch.setenv(name, value)
    _running_proxy.requests, _running_proxy.fault = [], None
    yield _running_proxy
    _running_proxy.hang_up()


@pytest.fixture(scope="session")
def public():
    """Other projects' sample files, which are not part of this one."""
    folder = Path(os.environ.get("SHARDTOOL_PUBLIC_FILES", Path(__file__).parents[2] / "shared" / "public"))
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder
