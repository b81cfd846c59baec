"""What the user's locations stand for, and the options that say how to read them."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardtool.core.arguments import one_of
from shardtool.core.doubts import Accepted, accepted_codes
from shardtool.core.errors import BadInput, UsageError
from shardtool.documents.codec import fingerprint
from shardtool.documents.index import Index
from shardtool.formats import FORMATS
from shardtool.formats.base import DataFile, Findings, Problem
from shardtool.sources.count_files import Count
from shardtool.sources.listing import Listing

LOOSE = "files"  # the format of loose files
PAIRS = "pairs"
_FORMATS_BY_CHOICE = {each.read_as: each.name for each in FORMATS.values() if each.read_as} | {PAIRS: LOOSE}


@dataclass(frozen=True)
class SourceChoices:
    """What the user has settled. Everything else is recognised, or reported as a doubt."""

    read_as: str | None = None
    embed: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    csv_options: Mapping[str, str] = field(default_factory=dict)
    accept: Accepted = frozenset()

    @classmethod
    def checked(cls, read_as: str | None, embed: Any, csv_options: Mapping[str, str], accept: Any) -> "SourceChoices":
        if read_as is not None:
            one_of("--read-as", read_as, sorted(_FORMATS_BY_CHOICE))
        columns = list(embed) if isinstance(embed, list | tuple) else [] if embed is None else [embed]
        for column in columns:
            if not (isinstance(column, str) and column):
                raise UsageError(f"--embed takes the name of a column, not {column!r}.")
        choices = cls(read_as, tuple(sorted(set(columns))), csv_options=csv_options, accept=accepted_codes(accept))
        if columns and choices.format == LOOSE:
            raise UsageError(f"--embed needs a table, and --read-as {read_as} reads loose files. Give one.")
        return choices

    @property
    def format(self) -> str | None:
        return _FORMATS_BY_CHOICE.get(self.read_as or "")

    @property
    def words(self) -> list[str]:
        """As on the command line, without --classes."""
        pairs = [("--read-as", self.read_as)] if self.read_as else []
        pairs += [("--embed", column) for column in self.embed]
        pairs += [("--csv-option", f"{key}={value}") for key, value in self.csv_options.items()]
        pairs += [("--accept", code) for code in sorted(self.accept)]
        return [word for pair in pairs for word in pair]


@dataclass
class Source:
    """Everything that the user's locations stand for, before any sample is read."""

    format: str
    files: list[DataFile]
    root: str | None  # a folder that holds every file, if they are in one store
    listing: Listing
    findings: Findings
    summary: str  # how it is read, in one line
    classes: list[str] = field(default_factory=list)
    classes_given: bool = False  # by --classes or by the other splits, and not by its own folders alone
    table_format: str = ""  # of the tables whose media are embedded
    splits: dict[str, "Source"] = field(default_factory=dict)  # If there are any, only they may be read.
    pattern: str = ""  # the location that picks this split alone
    grouping: str = ""  # a hash of the keys, fields and labels of loose files, unless their paths alone decide those
    indexes: list[Index] = field(default_factory=list)  # of the datasets that its files are the shards of
    accept: Accepted = frozenset()  # in this command, or when the dataset was made
    counts: Mapping[str, Count] = field(default_factory=dict)  # the published ones, by the URLs of their tars
    unused_counts: Sequence[str] = ()  # sentences that say why

    @property
    def bytes(self) -> int:
        return sum(file.entry.size for file in self.files)

    @property
    def identity(self) -> str:
        """A hash of its files' names and versions."""
        listed = (entry for file in self.files for entry in file.entries)
        files = fingerprint([(os.fsencode(str(entry.url)), entry.size, entry.version) for entry in listed])
        return fingerprint([files, self.grouping]) if self.grouping else files

    @property
    def csv_options(self) -> dict[str, str]:
        return {key: value for index, _ in self.listing.indexes for key, value in index.dataset.csv_options.items()}

    @property
    def problems(self) -> list[Problem]:
        """Its own, and those of its splits."""
        return [*self.findings.problems, *(problem for each in self.splits.values() for problem in each.problems)]


def settled(problems: Iterable[Problem], accept: Accepted) -> list[Problem]:
    return [
        dataclasses.replace(each, remedy="It is accepted.", fatal=False)
        if each.acceptable and each.code in accept
        else each
        for each in problems
    ]


def accepted_among(problems: Iterable[Problem]) -> list[str]:
    """The codes to record. One that was passed and never needed is not among them."""
    return sorted({each.code for each in problems if each.acceptable and not each.fatal})


def first_of_each_code(problems: Iterable[Problem]) -> list[Problem]:
    found: dict[str, Problem] = {}
    for problem in problems:
        found.setdefault(problem.code, problem)
    return list(found.values())


def refuse_fatal(problems: Sequence[Problem]) -> None:
    fatal = [problem for problem in problems if problem.fatal]
    if fatal:
        more = f" `shardtool inspect` lists {len(fatal) - 1:,} more." if len(fatal) > 1 else ""
        raise BadInput(fatal[0].message + more)


def split_patterns(splits: Mapping[str, Source]) -> str:
    """The locations that each pick one split, for a message."""
    return " or ".join(f"'{each.pattern}'" for each in splits.values())
