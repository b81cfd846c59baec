"""A reader's position, as saved in a checkpoint."""

from typing import Any, Literal

import msgspec

from shardtool.documents.codec import Count, Positive, fingerprint

VERSION = 3
STATE_FILE = "shardtool_state.json"  # in a checkpoint of Trainer
LARGEST_BATCH = 2**16  # with buckets, and so the batch size of a reader that has only a budget

Remainder = Literal["even", "pad", "mask", "drop", "keep"]


class Pace(msgspec.Struct, kw_only=True, frozen=True):
    """The steps by which a position was reached."""

    step: Count  # the number of the next one
    batch_size: Positive
    global_batch_size: Positive
    remainder: Remainder
    since: Count = 0  # the position from which these settings have held
    steps_since: Count = 0
    layout: str = ""  # a hash of which partitions share a node, if the steps depend on that
    is_bound: bool = False  # Partitions have given other parts than `consumed` alone would tell.
    batch_budget: float = 0.0

    def to_text(self) -> str:
        fields = msgspec.structs.asdict(self)
        return " ".join(f"{name}={value}" for name, value in fields.items() if value or name != "batch_budget")

    @classmethod
    def from_text(cls, text: object) -> "Pace":
        if not isinstance(text, str):
            raise ValueError(f"its pace is {text!r:.60}")
        return msgspec.convert(dict(each.partition("=")[::2] for each in text.split()), cls, strict=False)


class State(msgspec.Struct, kw_only=True, frozen=True):
    data: str
    plan: str
    shuffle: bool
    epoch: Count
    consumed: Count  # by all ranks together, as if every partition were as long as the longest
    pace: Pace | None = None
    carryover: str | None = None  # set within an epoch that was begun under another manifest

    def to_dict(self) -> dict[str, Any]:
        """Flat, and with the same keys in every release, since torch.distributed.checkpoint loads into a fresh one."""
        return {"version": VERSION, **msgspec.structs.asdict(self), "pace": self.pace and self.pace.to_text()}

    def is_bound(self, partitions: int) -> bool:
        """Whether the position means anything only at its own pace."""
        return bool(self.pace and (self.pace.is_bound or self.consumed % partitions))

    def fits_a_step(self, partitions: int) -> bool:
        """Only steps that depend on the nodes can end between two multiples of the partition count."""
        return self.consumed % partitions == 0 or bool(self.pace and self.pace.layout)

    @property
    def identity(self) -> str:
        """Manifests record this hash, so it must stay the same whichever version the state is written in."""
        pace, fields = self.pace, {"version": 1, **msgspec.structs.asdict(self), "pace": None}
        if pace and pace.layout:
            fields["pace"] = {name: getattr(pace, name) for name in ("batch_size", "global_batch_size", "layout")}
        if pace and pace.remainder == "even" and self.consumed:
            fields["even"] = [pace.since, pace.global_batch_size] if pace.is_bound else True
        return fingerprint(fields | ({"budget": pace.batch_budget} if pace and pace.batch_budget else {}))
