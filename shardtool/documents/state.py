"""A reader's position, as saved in a checkpoint."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardtool.core.errors import BadInput
from shardtool.documents.codec import Count, fingerprint, too_new

VERSION = 1


class Pace(msgspec.Struct):
    """Recorded when a step does not take equally from every partition, so that the position depends on it."""

    batch_size: Count
    global_batch_size: Count
    layout: str  # a hash of which partitions share a node


class State(msgspec.Struct, kw_only=True):
    version: int = VERSION
    data: str
    plan: str
    shuffle: bool
    epoch: Count
    consumed: Count  # by all ranks together, padding included; each partition gave an equal part
    pace: Pace | None = None
    carryover: str | None = None  # set within an epoch that was begun under another manifest

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields

    @property
    def identity(self) -> str:
        return fingerprint(self)


def parse_state(fields: Any, name: str = "The state") -> State:
    version = fields.get("version") if isinstance(fields, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise too_new(name, f"format version {version}")
    try:
        if version != VERSION:
            raise ValueError("it has no format version")
        return msgspec.convert(dict(fields), State)
    except (msgspec.ValidationError, ValueError) as error:
        raise BadInput(f"{name} is damaged or is not a reader's ({error}). Pass what state_dict() returned.") from None
