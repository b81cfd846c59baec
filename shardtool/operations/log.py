"""Where operations report what they have counted and left out."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from shardtool.core.samples import KEY
from shardtool.formats.base import SKIP_ADVICE, Findings

Row = tuple[int, dict[str, Any]]  # a sample, with the row of the source file that it came from


class BadSample(Exception):
    """It takes the reason why the sample is bad, and advice if --skip-bad would probably leave no sample."""


@dataclass(frozen=True)
class Log:
    findings: Findings
    counts: Counter[str] = field(default_factory=Counter)  # under names such as "map in" and "pack tokens"
    file: str = ""  # that the current samples are from

    def bad_sample(self, row: Row, reason: str, advice: str = SKIP_ADVICE) -> None:
        """Raises, unless bad samples are to be left out."""
        key = row[1].get(KEY)
        place = f"row {row[0]}" + (f" ({key:.200})" if isinstance(key, str) else "")
        self.findings.bad_place(self.file, place, reason, advice)
