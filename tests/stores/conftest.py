"""The real drivers, against servers on loopback. `make test-stores` installs them and gives them their namespace."""

import socket

import pytest


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("Cloud drivers may probe metadata addresses. Run `make test-stores`, which isolates them.")
