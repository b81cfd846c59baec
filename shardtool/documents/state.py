"""A reader's position, as saved in a checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from shardtool.core.errors import BadInput
from shardtool.documents.codec import Count, fingerprint, too_new

VERSION = 2  # Version 2 writes `pace` as text. A state without one is still written as version 1.
STATE_FILE = "shardtool_state.json"  # in a checkpoint of Trainer
_PACE = re.compile(r"(\d{1,18})/(\d{1,18})/(\w+)", re.ASCII)


class BatchGeometry(msgspec.Struct):
    """The batch sizes and the nodes that a position was reached with.

    A state records them only if a step takes more from some partitions than from others, because only then does the
    position depend on them.
    """

    batch_size: Count
    global_batch_size: Count
    layout: str  # a hash of which partitions share a node


class State(msgspec.Struct, kw_only=True):
    version: int = 1  # This stays 1 whatever version was written, because manifests record a hash of the state.
    data: str
    plan: str
    shuffle: bool
    epoch: Count
    consumed: Count  # by all ranks together, padding included; each partition gave an equal part
    pace: BatchGeometry | None = None
    carryover: str | None = None  # set within an epoch that was begun under another manifest

    def to_dict(self) -> dict[str, Any]:
        """Always the same keys, with flat values, since torch.distributed.checkpoint loads into a fresh state's."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        if self.pace:
            fields.update(version=2, pace="/".join(map(str, msgspec.structs.astuple(self.pace))))
        return fields

    def binding_pace(self, partitions: int) -> BatchGeometry | None:
        """The pace that the position depends on. There is none while all partitions have given equally much."""
        return self.pace if self.consumed % partitions else None

    @property
    def identity(self) -> str:
        return fingerprint(self)


def parse_state(fields: Any, name: str = "The state") -> State:
    version = fields.get("version") if isinstance(fields, Mapping) else None
    if isinstance(version, int) and version > (VERSION if fields.get("pace") else 1):
        raise too_new(name, f"format version {version}")
    try:
        if version not in (1, 2):
            raise ValueError("it has no format version")
        pace = fields.get("pace")
        if isinstance(pace, str) and (parts := _PACE.fullmatch(pace)):
            pace = {"batch_size": int(parts[1]), "global_batch_size": int(parts[2]), "layout": parts[3]}
        return msgspec.convert({**fields, "version": 1, "pace": pace}, State)
    except (msgspec.ValidationError, ValueError) as error:
        raise BadInput(f"{name} is damaged or is not a reader's ({error}). Pass what state_dict() returned.") from None
