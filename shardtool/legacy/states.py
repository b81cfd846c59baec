"""Reader states of version 1."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardtool.documents.state import BatchGeometry


def upgraded(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The same state in version 2, whose `pace` is text and not an object."""
    pace = fields.get("pace")
    text = msgspec.convert(pace, BatchGeometry).to_text() if isinstance(pace, Mapping) else pace
    return {**fields, "version": 2, "pace": text}
