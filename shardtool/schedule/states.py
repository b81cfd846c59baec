"""Reading a saved state, and relating it to a manifest."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardtool.core.errors import BadInput
from shardtool.documents.codec import too_new
from shardtool.documents.history import EarlierPlan, Start
from shardtool.documents.state import VERSION, Pace, State


def parse_state(fields: Any, name: str = "The state") -> State:
    version = fields.get("version") if isinstance(fields, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise too_new(name, f"format version {version}")
    try:
        if version not in range(1, VERSION + 1):
            raise ValueError("it has no format version")
        if version == VERSION:
            pace = None if fields.get("pace") is None else Pace.from_text(fields["pace"])
        else:
            from shardtool.legacy.states import pace_of

            pace = pace_of(fields)
        return msgspec.convert({**fields, "pace": pace}, State)
    except (msgspec.ValidationError, ValueError) as error:
        raise BadInput(f"{name} is damaged or is not a reader's ({error}). Pass what state_dict() returned.") from None


def first_state(plan: EarlierPlan, start: Start) -> State:
    """What the state that the plan was made with stands for."""
    return State(
        data=plan.data,
        plan=plan.plan,
        shuffle=start.shuffle,
        epoch=start.epoch,
        consumed=start.consumed,
        pace=start.pace,
        carryover=plan.carryover if start.is_carried else None,
    )


def carried_into(plan: EarlierPlan, start: Start | None, state: State) -> State:
    return first_state(plan, start) if start and state.identity == start.given else state
