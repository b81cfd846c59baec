"""Where operations report what they have counted and left out."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from shardtool.core.samples import KEY
from shardtool.formats.base import Findings

Row = tuple[int, dict[str, Any]]  # a sample, with the row of the source file that it came from


class BadSample(Exception):
    """The message is the reason why the sample is bad."""


@dataclass(frozen=True)
class Log:
    findings: Findings
    counts: Counter[str] = field(default_factory=Counter)  # under names such as "map in" and "pack tokens"
    file: str = ""  # that the current samples are from

    def bad_sample(self, row: Row, reason: str) -> None:
        """Raises, unless bad samples are to be left out."""
        key = row[1].get(KEY)
        self.findings.bad_place(self.file, f"row {row[0]}" + (f" ({key:.200})" if isinstance(key, str) else ""), reason)
