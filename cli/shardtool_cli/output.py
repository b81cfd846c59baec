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
    from shardtool.partitioning.overview import Change, DatasetShare

Span = str | tuple[str, str]  # text, or text and a rich style

_COMMAND = re.compile(r": shardtool[ .]")
_DATASETS_SHOWN = 20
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

    def mix(self, datasets: "Sequence[DatasetShare]", history: "Sequence[Change]") -> None:
        """A manifest's datasets and its latest changes. One dataset that has no past needs no table."""
        if len(datasets) > 1 or any(each.read is not None for each in datasets):
            _, header, rows = wording.datasets(datasets)
            self.table(header, rows[:_DATASETS_SHOWN])
            self.rest(len(rows), _DATASETS_SHOWN, "datasets")
        if len(history) > _CHANGES_SHOWN:
            self.line((f"{counted(len(history) - _CHANGES_SHOWN, 'earlier change')}, which --json lists.", "dim"))
        for number, when, what in wording.history(history).rows[-_CHANGES_SHOWN:]:
            self.line((f"Change {number}", "bold"), f", {when}: {what}.")

    def next_command(self, command: str, label: str = "Next") -> None:
        self.line((f"{label}: ", "bold"), (command, "cyan"))

    def next_reader(self, manifest: str, local: str) -> None:
        call = f"shardtool.Reader({urls.location(manifest)!r}, local={local!r}, batch_size=32)"
        self.next_command(call, "Next, in Python")
