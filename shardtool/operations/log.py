"""Where operations report what they have counted and left out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardtool.core.samples import KEY
from shardtool.formats.base import SKIP_ADVICE, Findings
from shardtool.sources.samples import Samples

Row = tuple[int, dict[str, Any]]  # a sample, with the row of the source file that it came from


class BadSample(Exception):
    """It takes the reason why the sample is bad, and advice if --skip-bad would probably leave no sample."""


@dataclass(frozen=True)
class Tokenized:
    """The documents that one library has encoded, and why that one."""

    library: str
    reason: str
    documents: int


def tokenized_in(counts: Mapping[str, int]) -> list[Tokenized]:
    named = ((name.split("\t", 2), count) for name, count in sorted(counts.items()))
    return [Tokenized(words[1], words[2], count) for words, count in named if words[0] == "library"]


@dataclass(frozen=True)
class Log:
    findings: Findings
    counts: Counter[str] = field(default_factory=Counter)  # under names such as "map in" and "pack tokens"
    file: str = ""  # that the current samples are from
    source: int = 0  # that file's number

    def about(self, samples: Samples) -> "Log":
        """The same log, for these samples."""
        return replace(self, file=samples.file, source=samples.source)

    def tokenized(self, library: str, reason: str, documents: int) -> None:
        self.counts[f"library\t{library}\t{reason}"] += documents

    def bad_sample(self, row: Row, reason: str, advice: str = SKIP_ADVICE) -> None:
        """Raises, unless bad samples are to be left out."""
        key = row[1].get(KEY)
        place = f"row {row[0]}" + (f" ({key:.200})" if isinstance(key, str) else "")
        self.findings.bad_place(self.file, place, reason, advice)
