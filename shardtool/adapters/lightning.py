"""The callback that makes Lightning resume exactly. Trainers get it by themselves once shardtool is imported."""

import importlib.util
from typing import Any

from shardtool.adapters.lightning_resume import check_lightning, new_callback

check_lightning("lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning")


def lightning_callback() -> Any:
    return new_callback("lightning.pytorch")


def pytorch_lightning_callback() -> Any:
    return new_callback("pytorch_lightning")
