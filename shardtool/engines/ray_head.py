"""A Ray cluster on this machine. A helper process starts it, so that its settings never touch the caller's HOME."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from shardtool.core.errors import Error

# The cluster ends when the helper's input does, which also happens when the caller is killed.
_HELPER = """
import logging, sys, ray
context = ray.init(
    address="local", include_dashboard=False, num_gpus=0, resources={"TPU": 0},
    logging_level=logging.ERROR, log_to_driver=False,
)
print("address", context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
_TOKEN = secrets.token_hex(32)  # There is one for the whole process, because Ray remembers the first that it reads.


@contextlib.contextmanager
def local_head(settings: Mapping[str, str]) -> Iterator[str]:
    """Starts the cluster with these variables added to the caller's, and gives its address."""
    with tempfile.TemporaryDirectory(prefix="shardtool-") as home:
        environment = {**os.environ, **settings, **_private_home(Path(home))}
        errors = Path(home, "errors")
        # In a session of its own it gets no Ctrl-C, and so outlives the tasks that the caller still has to stop.
        with (
            errors.open("wb") as log,
            subprocess.Popen(
                [sys.executable, "-c", _HELPER],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            ) as helper,
        ):
            announced = next((line for line in helper.stdout or () if line.startswith("address ")), None)
            if announced is None:
                cause = errors.read_text(errors="replace").strip().rpartition("\n")[2].rstrip(".:")
                raise Error(f"Cannot start Ray on this machine ({cause or 'it gave no reason'}). Use --engine local.")
            yield announced.split()[1]


def token_settings() -> dict[str, str]:
    """The variables with which the cluster and the caller find the same token, though their HOMEs differ."""
    if os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        return {}
    users = os.path.expanduser("~/.ray/auth_token")
    return {"RAY_AUTH_TOKEN_PATH": users} if os.path.exists(users) else {"RAY_AUTH_TOKEN": _TOKEN}


def _private_home(home: Path) -> dict[str, str]:
    # Even with usage statistics off, Ray probes cloud metadata servers unless it finds this file in HOME.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local"),  # for pip's --user
        "RAY_USAGE_STATS_ENABLED": "0",
    }
