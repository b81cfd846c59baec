"""The real drivers, against servers on loopback. `make test-stores` installs them and gives them their namespace."""

import os
import socket
import tempfile

import pytest

from tests.stores.hub import HUB_PORT
from tests.support.tls import make_certificate

# huggingface_hub reads its variables once, when it is imported.
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
    del os.environ[name]
os.environ.update(
    HF_ENDPOINT=f"http://127.0.0.1:{HUB_PORT}", HF_HUB_DISABLE_IMPLICIT_TOKEN="1", HF_HUB_DISABLE_TELEMETRY="1"
)

# aiohttp reads its authorities when it is imported, and gRPC on first use. A fixture would set them too late.
_CERTIFICATES = tempfile.TemporaryDirectory()
_CERTIFICATE = make_certificate(_CERTIFICATES.name)
os.environ.update(SSL_CERT_FILE=str(_CERTIFICATE), GRPC_DEFAULT_SSL_ROOTS_FILE_PATH=str(_CERTIFICATE))


def pytest_unconfigure():
    _CERTIFICATES.cleanup()


@pytest.fixture
def certificate():
    return _CERTIFICATE


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("Cloud drivers may probe metadata addresses. Run `make test-stores`, which isolates them.")
