"""Finding the reader's state in what was given to --resume."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardtool.core import urls
from shardtool.core.arguments import Location
from shardtool.core.errors import BadInput
from shardtool.documents.state import STATE_FILE, State
from shardtool.schedule.states import parse_state
from shardtool.storage import Storage

_LARGEST_STATE = 2**20


def read_state(storage: Storage, resume: Location | Mapping[str, Any]) -> tuple[State, str]:
    """A checkpoint's folder stands for the state that Trainer saves in it."""
    if isinstance(resume, Mapping):
        return parse_state(resume), "The state"
    url = urls.normalize(resume)
    entry = storage.stat(url) or storage.stat(urls.join(url, STATE_FILE)) or storage.entry(url)
    try:
        fields = msgspec.json.decode(storage.read(entry, 0, _LARGEST_STATE))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise BadInput(f"{entry.url} is not JSON. Write the reader's state_dict() to it with json.dump.") from None
    return parse_state(fields, entry.url), str(entry.url)
