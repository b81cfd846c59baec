"""The real drivers, against servers on loopback. `make test-stores` installs them and gives them their namespace."""

import os
import socket

import pytest

from tests.stores.hub import HUB_PORT

# huggingface_hub reads its variables once, when it is imported.
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
    del os.environ[name]
os.environ.update(
    HF_ENDPOINT=f"http://127.0.0.1:{HUB_PORT}", HF_HUB_DISABLE_IMPLICIT_TOKEN="1", HF_HUB_DISABLE_TELEMETRY="1"
)


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("Cloud drivers may probe metadata addresses. Run `make test-stores`, which isolates them.")
