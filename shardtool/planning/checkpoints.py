"""Finding the reader's state in what was given to --resume."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardtool.core import urls
from shardtool.core.arguments import Location
from shardtool.core.errors import BadInput
from shardtool.documents.manifest import Manifest
from shardtool.documents.state import STATE_FILE, State
from shardtool.planning import dcp
from shardtool.schedule.states import parse_state
from shardtool.storage import Entry, Storage

_LARGEST_STATE = 2**20


def read_state(storage: Storage, resume: Location | Mapping[str, Any], manifest: Manifest) -> tuple[State, str]:
    """Also returns what to call the state in messages. `manifest` tells the run's state from those of other readers."""
    if isinstance(resume, Mapping):
        return parse_state(resume), "The state"
    url = urls.normalize(resume)
    if entry := storage.stat(url) or storage.stat(urls.join(url, STATE_FILE)):
        return _from_json(storage, entry), str(entry.url)
    if metadata := dcp.find_metadata(storage, url):
        return _chosen(dcp.saved_states(storage, metadata), url, manifest), f"The state in {url}"
    if storage.walk(url):
        raise BadInput(
            f"{url} has neither the {STATE_FILE} of Trainer nor the .metadata of a finished "
            f"torch.distributed.checkpoint. Name the folder of one checkpoint, or a JSON file with the state."
        )
    raise BadInput(f"{url} does not exist, or is empty. Check the path.")


def _from_json(storage: Storage, entry: Entry) -> State:
    try:
        fields = msgspec.json.decode(storage.read(entry, 0, _LARGEST_STATE))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise BadInput(f"{entry.url} is not JSON. Write the reader's state_dict() to it with json.dump.") from None
    return parse_state(fields, entry.url)


def _chosen(saved: dict[str, Any], url: str, manifest: Manifest) -> State:
    states = {key: parse_state(fields, f"The state {key!r} in {url}") for key, fields in saved.items()}
    if not states:
        raise BadInput(
            f"{url} holds no reader's state. Save the Loader with the model, as in "
            'dcp.save({"model": model, "data": loader}, ...).'
        )
    plans = [manifest.summary(url), *manifest.history]
    own = {key: state for key, state in states.items() if any(plan.could_have_saved(state) for plan in plans)}
    (first_key, first), *others = (own or states).items()
    if differing := [key for key, state in others if state != first]:
        raise BadInput(
            f"{url} holds states that differ, such as {first_key!r} and {differing[0]!r}. Write the training reader's "
            "state_dict() to a file with json.dump, and give that to --resume."
        )
    return first
