"""Importing a framework, and refusing one that an adapter would silently fail on."""

import functools
import re
import sys
from types import ModuleType
from typing import Any

from shardtool.core.errors import Error, require

# The oldest releases that the adapters work with. The extras in pyproject.toml name the same.
FLOORS = {
    "accelerate": "1.13",
    "datasets": "4.8",
    "lightning": "2.4",
    "pytorch_lightning": "2.4",
    "torch": "2.2",
    "transformers": "5.25",
    "trl": "1.17.1",
}


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)[:2]))


def is_older(module: ModuleType, version: str) -> bool:
    return _numbers(module.__version__) < _numbers(version)


def framework(name: str, *hooks: str) -> ModuleType:
    """`hooks` are what an adapter overrides or relies on, as dotted paths within the framework."""
    floor, package = FLOORS[name], name.replace("_", "-")
    module = require(name, f'"{package}>={floor}"')
    found = module.__version__
    if is_older(module, floor):
        raise Error(
            f"shardtool needs {package} {floor} or later, but {found} is installed. "
            f'Run: pip install --upgrade "{package}>={floor}"'
        )
    for hook in hooks:
        try:
            functools.reduce(getattr, hook.split("."), module)
        except AttributeError:
            raise Error(
                f"{package} {found} has no {hook}, which shardtool needs in order to read each sample once. "
                f"Upgrade shardtool, or install a release of {package} that has it, such as {floor}."
            ) from None
    return module


def parallelism_config() -> Any:
    """accelerate's, or None if the program has not set one up."""
    state = sys.modules.get("accelerate.state")
    if not (state and state.is_initialized()):
        return None
    return getattr(state.AcceleratorState(), "parallelism_config", None)


def accelerate_peers() -> int:
    """How many processes need the same batches under that configuration."""
    config = parallelism_config()
    return int(config.tp_size * config.cp_size) if config else 1
