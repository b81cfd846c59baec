"""Printing results. They may hold a stranger's file names, so control characters are escaped."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from shardtool.core import urls
from shardtool.core.arguments import counted
from shardtool.inspection import wording

if TYPE_CHECKING:
    from shardtool.documents.index import OperationRecord
    from shardtool.inspection.results import Inspection
    from shardtool.partitioning.overview import BucketShares
    from shardtool.planning import Planned

Span = str | tuple[str, str]  # text, or text and a rich style

_COMMAND = re.compile(r": shardtool[ .]")
_DATASETS_SHOWN = 20
_PHASE_ROWS_SHOWN = 40
_CHANGES_SHOWN = 10


def quoted(location: str, *tail: str) -> str:
    """A location as the user typed it, fit to be pasted into the next command."""
    return shlex.quote("/".join([str(urls.location(location)).rstrip("/"), *tail]))


def print_json(result: Any) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(result)))


class Screen:
    """Only prose on a terminal is wrapped, so that commands can be copied and logs searched."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._console = None
        if stream.isatty():
            from rich.console import Console

            self._console = Console(file=stream, highlight=False)
        self.has_blocks = (stream.encoding or "").lower().startswith("utf")

    def line(self, *spans: Span) -> None:
        encoding = self._stream.encoding or "utf-8"
        pairs = [(span, "") if isinstance(span, str) else span for span in spans]
        pairs = [(wording.visible(text), style) for text, style in pairs]
        pairs = [(text.encode(encoding, "backslashreplace").decode(encoding), style) for text, style in pairs]
        if self._console:
            from rich.text import Text

            text = Text.assemble(*pairs)
            self._console.print(text, soft_wrap=bool(_COMMAND.search(text.plain)))
        else:
            print("".join(text for text, _ in pairs).rstrip(), file=self._stream)

    def rest(self, count: int, shown: int, noun: str = "") -> None:
        if count > shown:
            self.line((wording.rest(count - shown, noun), "dim"))

    def some(self, label: Span, messages: Sequence[str], most: int = 5) -> None:
        for message in messages[:most]:
            self.line(label, message)
        self.rest(len(messages), most)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for row in (header, *rows):
            self.line(("  ".join(map(str.rjust, row, widths)), "bold" if row is header else ""))

    def splits(self, splits: Mapping[str, Any]) -> None:
        for name, each in splits.items():
            self.line((f"  {name}: ", "bold"), f"{counted(each.samples, 'sample')} in {counted(each.shards, 'shard')}")

    def operations(self, records: "Sequence[OperationRecord]") -> None:
        for name, outcome in wording.operations(records).rows:
            self.line((f"{name}: ", "dim"), outcome)

    def mix(self, result: "Planned | Inspection") -> None:
        """A manifest's datasets and its latest changes. One dataset that has no past needs no table."""
        datasets, history = result.datasets, result.history
        if len(datasets) > 1 or any(each.read is not None for each in datasets):
            _, header, rows = wording.datasets(datasets)
            self.table(header, rows[:_DATASETS_SHOWN])
            self.rest(len(rows), _DATASETS_SHOWN, "datasets")
        if result.phases:
            _, header, rows = wording.phases(result.phases)
            self.table(header, rows[:_PHASE_ROWS_SHOWN])
            self.rest(len(rows), _PHASE_ROWS_SHOWN, "rows")
        for line in wording.selections(datasets)[:_DATASETS_SHOWN]:
            self.line(line)
        if result.buckets and result.buckets.lengths:
            self.line(wording.length_buckets(result.buckets.lengths))
        if result.buckets and result.buckets.values:
            self.line(wording.value_buckets(result.buckets.values))
        if len(history) > _CHANGES_SHOWN:
            self.line((f"{counted(len(history) - _CHANGES_SHOWN, 'earlier change')}, which --json lists.", "dim"))
        for number, when, what in wording.history(history).rows[-_CHANGES_SHOWN:]:
            self.line((f"Change {number}", "bold"), f", {when}: {what}.")

    def next_command(self, command: str, label: str = "Next") -> None:
        self.line((f"{label}: ", "bold"), (command, "cyan"))

    def next_reader(self, manifest: str, local: str, buckets: "BucketShares | None" = None, when: str = "Next") -> None:
        self.next_command(wording.reader_call(str(urls.location(manifest)), local, buckets), f"{when}, in Python")
