"""Reader states of versions 1 and 2."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardtool.documents.state import Pace

_PACE_FIELDS = "batch_size", "global_batch_size", "layout"


def pace_of(fields: Mapping[str, Any]) -> Pace | None:
    """They have a pace only if the steps depended on it: in version 1 as an object, and in version 2 as text."""
    if (pace := fields.get("pace")) is None:
        return None
    if not isinstance(pace, Mapping):
        pace = dict(zip(_PACE_FIELDS, str(pace).split("/"), strict=True))
    known = msgspec.convert({**pace, "step": 0, "remainder": "pad"}, Pace, strict=False)
    steps, since = divmod(msgspec.convert(fields.get("consumed"), int), known.global_batch_size)
    return msgspec.structs.replace(known, step=steps, steps_since=steps, since=since)
