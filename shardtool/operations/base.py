"""What an operation that rewrites samples provides, and where it reports."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from shardtool.core.samples import KEY
from shardtool.formats.base import Findings

Row = tuple[int, dict[str, Any]]  # a sample, with the row of the source file that it came from


@dataclass(frozen=True)
class Log:
    """For one operation on samples of one file."""

    file: str
    counts: Counter[str]
    findings: Findings

    def bad_sample(self, row: Row, reason: str) -> None:
        """Raises, unless bad samples are to be left out."""
        key = row[1].get(KEY)
        self.findings.bad_place(self.file, f"row {row[0]}" + (f" ({key:.200})" if isinstance(key, str) else ""), reason)


class Operation(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def settings(self) -> dict[str, str]:
        """What the index says of it."""

    @property
    def identity(self) -> object:
        """It differs whenever the operation's results might."""

    def apply(self, rows: Iterator[Row], log: Log) -> Iterator[Row]:
        """The results keep the order of `rows`, and each depends on its own sample alone."""
