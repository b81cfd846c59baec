"""The options that decide what `reshard` writes."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from shardtool.core import limits
from shardtool.core.arguments import Topology, one_of, whole_number
from shardtool.core.errors import BadInput, UsageError
from shardtool.documents.codec import fingerprint
from shardtool.documents.dataset import Arrangement
from shardtool.formats import SHARD_FORMATS

DEFAULT_SHARD_SIZE = "256MB"


@dataclass(frozen=True)
class Options:
    """Give every new field a default, under which `reshard` writes what it did without the field. See `job`."""

    topology: Topology
    shards: int | None
    shard_size: int | None  # None where `shards` is given
    seed: int
    shuffle: bool
    format: str | None
    align_by: str | None
    only_keys: str | None  # a hash of the keys
    group_by: str | None
    order_by: str | None
    skip_bad: bool
    csv_options: dict[str, str]
    read_as: str | None = None
    embed: tuple[str, ...] = ()
    classes: tuple[str, ...] | None = None  # unless the source's own folders give them

    def __post_init__(self) -> None:
        world = self.topology.world_size
        columns = {"--align-by": self.align_by, "--group-by": self.group_by, "--order-by": self.order_by}
        for flag, column in columns.items():
            if column is not None and not (isinstance(column, str) and column):  # such as an unset shell variable
                raise UsageError(f"{flag} takes the name of one column, not {column!r}.")
        if self.format is not None:
            one_of("--format", self.format, SHARD_FORMATS)
        if self.shards is not None and whole_number("--shards", self.shards, most=limits.SHARDS) % world:
            below, above = self.shards - self.shards % world, self.shards + -self.shards % world
            choices = f"{below} or {above}" if below else above
            raise UsageError(f"--shards {self.shards} is not a multiple of the {world} ranks. Use {choices}.")
        for senseless, reason in (
            (self.shards and self.shard_size, "--shards and --shard-size both set the number of shards. Give one."),
            (
                self.align_by and self.group_by,
                "--align-by places single samples and --group-by whole groups. Give one.",
            ),
            (self.order_by and not self.group_by, "--order-by orders the rows of a group, so it needs --group-by."),
            (self.key_column and not self.shuffle, "--align-by and --group-by always shuffle. Leave out --no-shuffle."),
        ):
            if senseless:
                raise UsageError(reason)

    def job(self, inputs: str | None, operations: Sequence[object] = ()) -> str:
        """A hash of the inputs, options and operations, by which a rerun knows its own dataset.

        A field at its default is left out, so that adding one does not change the hash of any earlier job.
        """
        fields = dataclasses.fields(self)
        chosen = {each.name: value for each in fields if (value := getattr(self, each.name)) != _default(each)}
        return fingerprint([chosen | {"steps": operations} if operations else chosen, inputs])

    @property
    def key_column(self) -> str | None:
        return self.align_by or self.group_by

    @property
    def arrangement(self) -> Arrangement:
        if self.key_column:
            return "aligned" if self.align_by else "grouped"
        return "shuffled" if self.shuffle else "sequential"

    def shard_count(self, total_bytes: int, units: int) -> int:
        """Every rank gets as many as the others, or with too few `units` each of those is a shard.

        `units` are the samples, or the groups, that cannot be divided. No shard is without one.
        """
        world = self.topology.world_size
        wanted = -(-total_bytes // (self.shard_size * world)) if self.shard_size else (self.shards or 0) // world
        count = min(units, world * max(1, min(wanted, units // world)))
        if count > limits.SHARDS:
            raise BadInput(f"That makes {count:,} shards, over the limit of {limits.SHARDS:,}. Raise --shard-size.")
        return count


def _default(field: "dataclasses.Field[object]") -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
