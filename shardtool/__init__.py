"""Even, shuffled shards assigned to nodes, for multi-node training."""

import importlib
from typing import TYPE_CHECKING, Any

from shardtool.core.errors import Error

if TYPE_CHECKING:
    from shardtool.adapters.arrays import packed_arrays
    from shardtool.adapters.torch import Loader
    from shardtool.adapters.torch.packs import collate_packed, packed_collator
    from shardtool.adapters.webdataset.decoding import decode
    from shardtool.annotating import annotate
    from shardtool.annotating.measuring import check_images
    from shardtool.inspection.command import inspect
    from shardtool.planning import plan
    from shardtool.reader.reader import Reader
    from shardtool.resharding import reshard
    from shardtool.staging import stage
    from shardtool.verification import verify

__version__ = "0.3.0"
__all__ = [
    "Error",
    "Loader",
    "Reader",
    "annotate",
    "check_images",
    "collate_packed",
    "decode",
    "inspect",
    "packed_arrays",
    "packed_collator",
    "plan",
    "reshard",
    "stage",
    "verify",
]

# Imported on first use, so that `import shardtool` costs no torch, pyarrow or fsspec.
_HOMES = {
    "Loader": "shardtool.adapters.torch",
    "Reader": "shardtool.reader.reader",
    "annotate": "shardtool.annotating",
    "check_images": "shardtool.annotating.measuring",
    "collate_packed": "shardtool.adapters.torch.packs",
    "decode": "shardtool.adapters.webdataset.decoding",
    "inspect": "shardtool.inspection.command",
    "packed_arrays": "shardtool.adapters.arrays",
    "packed_collator": "shardtool.adapters.torch.packs",
    "plan": "shardtool.planning",
    "reshard": "shardtool.resharding",
    "stage": "shardtool.staging",
    "verify": "shardtool.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardtool' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
