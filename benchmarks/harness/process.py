"""Running one command to its end, off the network."""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.memory import Memory, peak_until_exit

ROOT = Path(__file__).parents[2]
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing123",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "no_proxy": "127.0.0.1",
}

Command = Sequence[object]


class Failure(Exception):
    """Something could not be measured. The other contenders and jobs carry on."""


@dataclass(frozen=True)
class Run:
    seconds: float
    stdout: str
    memory: Memory | None

    @property
    def figures(self) -> dict[str, float]:
        """What the program measured itself and printed as JSON on its last line."""
        return json.loads(self.stdout.splitlines()[-1])


def shardtool(*arguments: object) -> Command:
    return [Path(sysconfig.get_path("scripts"), "shardtool"), *arguments]


def program(name: str, *arguments: object) -> Command:
    return [sys.executable, "-m", f"benchmarks.programs.{name}", *arguments]


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run(
    command: Command, environment: Mapping[str, str] | None = None, *, sync: bool = False, watch_memory: bool = False
) -> Run:
    words = [str(word) for word in command]
    # The user's profile or endpoint would send a contender to a real S3.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    variables = {**inherited, **OFFLINE, **(environment or {})}
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+", errors="replace") as stderr:
        start = time.perf_counter()
        try:
            process = subprocess.Popen(words, cwd=ROOT, env=variables, stdout=stdout, stderr=stderr)
        except FileNotFoundError:
            raise Failure(f"{words[0]} is not installed.") from None
        with process:
            memory = peak_until_exit(process) if watch_memory else None
        if sync:
            os.sync()
        seconds = time.perf_counter() - start
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise Failure(f"{shlex.join(words)} exited with {process.returncode}:\n{stderr.read()[-2000:]}")
        return Run(seconds, stdout.read(), memory)
