"""The entry points that every Lightning Trainer calls.

They live outside the package `shardtool`, so that they can tell whether the program itself has imported it.
"""

import sys
from typing import Any


def _callbacks(package: str) -> list[Any]:
    if "shardtool" not in sys.modules:
        return []
    from shardtool.adapters.lightning_resume import new_callback

    return [new_callback(package)]


def lightning_callbacks() -> list[Any]:
    return _callbacks("lightning.pytorch")


def pytorch_lightning_callbacks() -> list[Any]:
    return _callbacks("pytorch_lightning")
