"""What a format is given to work with, and what it reports."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from shardtool.core import limits
from shardtool.core.doubts import Code
from shardtool.core.errors import BadInput, Unreadable
from shardtool.core.samples import printable
from shardtool.documents.dataset import CsvDialect, Shard
from shardtool.documents.index import Field, Skipped
from shardtool.documents.staged_shards import Arrays
from shardtool.formats.labels import LabelCounts, add_labels
from shardtool.storage import Entry, Storage
from shardtool.storage.backend import Bytes

if TYPE_CHECKING:
    import pyarrow as pa

    from shardtool.formats.copies import Copies

T = TypeVar("T")
Write = Callable[[Bytes], None]

# Batches are cut by this size and never by --memory, so that the output cannot depend on --memory.
BATCH_BYTES = 4 * 2**20
_BATCH_ROWS = 16_384
_MOST_KINDS = 64
# In a bundle, a file counts for at least this much. A tiny one still takes a request, so their number is limited too.
LEAST_BUNDLED_BYTES = 16_384
RECEIPT_BYTES = 400  # roughly, the head of a staged shard's offsets


class Damaged(Exception):
    """A parser raises this with words that can follow "cannot be read:". The `OpenFile` adds the file's name."""


@dataclass(frozen=True, slots=True)
class LooseSample:
    key: str
    files: tuple[tuple[str, Entry], ...]  # by field
    label: int | None


@dataclass(frozen=True)
class SideFile:
    """One shard's file of an annotation."""

    url: str
    hash: str
    staged_size: int
    schema: str
    columns: list[str]


@dataclass(frozen=True)
class DataFile:
    entry: Entry
    format: str
    compression: str = ""
    constants: Mapping[str, int | str | None] = field(default_factory=dict)
    hash: str = ""  # checked, where an index gave one
    shard: Shard | None = None  # its entry in an index or a manifest
    fault: str = ""  # why it cannot be read, where its first bytes already told
    row_groups: range | None = None  # read only these parts, as its description numbered them
    first_row: int = 0
    loose: tuple[LooseSample, ...] = ()  # a bundle of small files that stands in for one shard
    companions: tuple[Entry, ...] = ()  # other files that its samples are read from, or described by
    head_hash: int | None = 0  # of its first bytes, if they were read. None if its format is only assumed.
    details: Any = None  # whatever else its format needs to read it
    origins: tuple[SideFile, ...] = ()  # These two lie beside an indexed shard.
    annotations: tuple[SideFile, ...] = ()

    @property
    def name(self) -> str:
        return str(self.entry.url)

    @property
    def is_packed(self) -> bool:
        """Whether its bytes can be read only from the start."""
        return bool(self.compression or self.entry.member)

    @property
    def entries(self) -> list[Entry]:
        """Every file that its samples depend on."""
        return [entry for sample in self.loose for _, entry in sample.files] or [self.entry, *self.companions]


@dataclass(frozen=True)
class ReadSettings:
    """How to read every file of a job."""

    storage: Storage
    csv_options: Mapping[str, str] = field(default_factory=dict)
    schema: pa.Schema | None = None  # what a CSV file's cells become
    columns: list[str] | None = None
    scratch: str | None = None  # for copies of remote and compressed files
    copies: Copies | None = None  # where remote files stay between two readings
    dialects: Mapping[str, CsvDialect] = field(default_factory=dict)  # of surveyed CSV files, by their names
    thorough: bool = False  # decode everything, even where a footer tells the count
    references: bool = False  # samples may be left where they are, in a local file that allows it


SKIP_ADVICE = "Mend it, or leave it out with `reshard --skip-bad`."


@dataclass(frozen=True)
class Problem:
    file: str
    message: str
    remedy: str = "reshard refuses it."  # what `reshard` will do about it
    fatal: bool = True
    code: Code = "invalid"  # Programs test this, since the sentences may change.
    acceptable: bool = False  # `--accept CODE` settles it, and it is then no longer fatal.

    def __post_init__(self) -> None:
        object.__setattr__(self, "file", str(self.file))  # It is part of a result, so a URL loses its secrets.

    @classmethod
    def doubt(cls, file: str, message: str, going_on: str, code: Code) -> Problem:
        """The default reading may be wrong. `going_on` says what it is, such as "use the files that are there"."""
        return cls(file, f"{file}: {message} Pass --accept {code} to {going_on}.", code=code, acceptable=True)

    @classmethod
    def note(cls, file: str, message: str, remedy: str, code: Code = "oddity") -> Problem:
        """The result is right all the same, so only `inspect` mentions it."""
        return cls(file, f"{file}: {message}", remedy, fatal=False, code=code)

    @classmethod
    def damage(cls, file: str, message: str) -> Problem:
        return cls(file, message, "reshard refuses it, or leaves it out with --skip-bad.", code="damaged")


@dataclass(frozen=True)
class RecordKind:
    """The fields of one file's samples."""

    file: str
    required: frozenset[str]  # Every sample has these.
    fields: frozenset[str]


@dataclass
class Findings:
    """What reading turned up besides samples."""

    tolerant: bool = False
    skipped: list[Skipped] = field(default_factory=list)
    ignored: dict[str, int] = field(default_factory=dict)  # things that are not samples, by kind
    problems: list[Problem] = field(default_factory=list)
    fields: dict[str, Field] = field(default_factory=dict)
    labels: LabelCounts = field(default_factory=dict)
    renamed_keys: int = 0
    path_columns: dict[str, Problem] = field(default_factory=dict)  # those that name media, each with its problem
    kinds: list[RecordKind] = field(default_factory=list)  # of the first files that differ in them
    gaps: list[int] = field(default_factory=list)  # the rows of one file's bad samples, in order. `add` drops them.

    def bad_sample(self, file: DataFile, place: str, reason: str, row: int | None = None) -> None:
        self.bad_place(file.name, place, reason)
        self.gaps += [] if row is None else [row]

    def bad_place(self, name: str, place: str, reason: str, advice: str = SKIP_ADVICE) -> None:
        if not self.tolerant:
            raise BadInput(f"{name}, {place}: {reason}.", advice)
        if len(self.skipped) >= limits.BAD_SAMPLES:
            raise Unreadable(name, f"over {limits.BAD_SAMPLES:,} of its samples are bad ({place}: {reason})")
        self.skipped.append(Skipped(file=name, place=place, reason=reason))

    def doubt(self, file: DataFile, message: str, going_on: str, code: Code = "ambiguous") -> None:
        self.problems.append(Problem.doubt(file.name, message, going_on, code))

    def note(self, file: DataFile, message: str, remedy: str, code: Code = "oddity") -> None:
        self.problems.append(Problem.note(file.name, message, remedy, code))

    def ignore(self, kind: str, count: int = 1) -> None:
        self.ignored[kind] = self.ignored.get(kind, 0) + count

    def count_field(self, name: str, samples: int, size: int) -> None:
        counts = self.fields.setdefault(name, Field())
        counts.samples += samples
        counts.bytes += size

    def add_kind(self, file: DataFile, samples: int, counts: Mapping[str, int]) -> None:
        """`counts` says how many of the file's samples have each field."""
        required = frozenset(name for name, count in counts.items() if count >= samples)
        if samples and required:
            self.add(Findings(kinds=[RecordKind(printable(file.name), required, frozenset(counts))]))

    def add(self, other: Findings) -> None:
        for new in other.kinds:
            if len(self.kinds) < _MOST_KINDS and all(new.required != each.required for each in self.kinds):
                self.kinds.append(new)
        self.skipped += other.skipped
        for kind, count in other.ignored.items():
            self.ignore(kind, count)
        self.problems += other.problems
        self.renamed_keys += other.renamed_keys
        for column, problem in other.path_columns.items():
            if problem.fatal > self.path_columns.setdefault(column, problem).fatal:
                self.path_columns[column] = problem
        for name, counts in other.fields.items():
            self.count_field(name, counts.samples, counts.bytes)
        for column, values in other.labels.items():
            add_labels(self.labels, column, values)


@dataclass
class Description:
    rows: int
    staged_bytes: int
    schema: pa.Schema | None = None
    row_groups: list[tuple[int, int]] = field(default_factory=list)  # rows and bytes of parts that can be read alone
    held_bytes: int = 0  # about what reading it holds in memory besides a batch
    dialect: CsvDialect | None = None
    hash: str = ""
    version: str = ""  # only if it was not read, as in `Shard`
    labels: bytes | None = None  # a sample of them, if the reading is thorough
    key_sketch: list[int] = field(default_factory=list)  # a few hashes that equal keys in two files would share
    scan: bytes = b""  # all that was found in it, for a saved index to keep


@dataclass
class Seekable:
    """A shard made ready for random access."""

    rows: int
    rewritten: bool  # otherwise the fetched file serves as it is
    arrays: Arrays
    fields: list[bytes] = field(default_factory=list)


@dataclass(frozen=True)
class ShardSchema:
    """What a table's writer must know before its first row."""

    schema: pa.Schema | None
    categories: Mapping[str, pa.Array]
    giant_columns: frozenset[str]  # those with a value that fills a row group alone


def batched(items: Iterable[T], size_of: Callable[[T], int], enough: int = BATCH_BYTES) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= enough or len(batch) == _BATCH_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
