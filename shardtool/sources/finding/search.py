"""What every stage of `find` works with, and how it reports what it notices."""

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from shardtool.core.doubts import Code
from shardtool.formats.base import Findings, Problem, ReadSettings
from shardtool.sources.listing import ListedFile, Listing
from shardtool.sources.source import SourceChoices
from shardtool.storage import Storage
from shardtool.storage.backend import Missing

T = TypeVar("T")

_LARGEST_SIDE_FILE = 2**26


@dataclass
class Search:
    listing: Listing
    choices: SourceChoices
    storage: Storage
    findings: Findings
    declared_splits: frozenset[str] = frozenset()  # A side file names these, so they need no word such as "train".
    is_unsupported: bool = False  # The data is refused as another tool's, so doubts about its reading would mislead.

    def for_part(self) -> "Search":
        """The same search with findings of its own."""
        return dataclasses.replace(self, findings=Findings())

    def doubt(self, file: str, message: str, going_on: str, code: Code) -> None:
        self.findings.problems.append(Problem.doubt(file, message, going_on, code))

    def note(self, file: str, message: str, remedy: str, code: Code) -> None:
        self.findings.problems.append(Problem.note(file, message, remedy, code))

    def refuse(self, file: str, message: str, code: Code) -> None:
        """No flag settles this. The search still goes on, so that `inspect` can list every problem."""
        self.findings.problems.append(Problem(file, message, code=code))
        self.is_unsupported |= code == "unsupported"

    @property
    def reading(self) -> ReadSettings:
        return ReadSettings(self.storage, self.choices.csv_options)

    def side_files(self, *endings: str) -> list[ListedFile]:
        """The files with these endings, except those that the user named, which are data."""
        return [file for file in self.listing.files if not file.named and file.name_path.endswith(endings)]

    def head(self, file: ListedFile, size: int = _LARGEST_SIDE_FILE) -> bytes:
        """Empty if the file cannot be read. If it is data, that is reported when its samples are read."""
        try:
            return self.storage.read(file.entry, 0, size)
        except (Missing, PermissionError):
            return b""

    def parsed(self, file: ListedFile, kind: type[T]) -> T | None:
        """None if the file has another structure, and so only shares the name of a side file."""
        data = self.storage.read(file.entry, 0, _LARGEST_SIDE_FILE)
        try:
            parsed: T = (msgspec.yaml if file.extension == "yaml" else msgspec.json).decode(data, type=kind)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            return None
        return parsed
