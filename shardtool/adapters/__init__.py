"""Bridges to training frameworks. Each imports its framework, so none is imported until it is used."""

import importlib
from types import ModuleType

_ADAPTERS = ("datasets", "lightning", "torch", "transformers", "trl", "webdataset")


def __getattr__(name: str) -> ModuleType:
    if name not in _ADAPTERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
