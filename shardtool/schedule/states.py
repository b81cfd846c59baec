"""Reading a saved state, and relating it to a manifest."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardtool.core.errors import BadInput
from shardtool.documents.codec import fingerprint, too_new
from shardtool.documents.manifest import Manifest
from shardtool.documents.state import VERSION, BatchGeometry, State


def parse_state(fields: Any, name: str = "The state") -> State:
    version = fields.get("version") if isinstance(fields, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise too_new(name, f"format version {version}")
    try:
        if version not in range(1, VERSION + 1):
            raise ValueError("it has no format version")
        if version != VERSION:
            from shardtool.legacy.states import upgraded

            fields = upgraded(fields)
        pace = None if fields.get("pace") is None else BatchGeometry.from_text(fields["pace"])
        return msgspec.convert({**fields, "pace": pace}, State)
    except (msgspec.ValidationError, ValueError) as error:
        raise BadInput(f"{name} is damaged or is not a reader's ({error}). Pass what state_dict() returned.") from None


def layout_of(manifest: Manifest) -> str:
    """Which partitions share a node, however the nodes are numbered."""
    return fingerprint(sorted(node.partitions for node in manifest.nodes))[:16]


def carried_into(manifest: Manifest, state: State) -> State:
    """The state that the manifest was planned with stands for the start of the rest of its epoch."""
    interrupted = manifest.interrupted
    if not interrupted or state.identity != interrupted.state:
        return state
    identities = {"data": manifest.data_identity(), "plan": manifest.plan_identity(), "carryover": interrupted.name}
    return msgspec.structs.replace(state, consumed=0, pace=None, **identities)
