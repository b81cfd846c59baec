"""Printing text that may hold a stranger's file names."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any, TextIO

import msgspec

from shardtool.core import urls

Span = str | tuple[str, str]  # text, or text and a rich style

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COMMAND = re.compile(r": shardtool[ .]")
_SHOWN = 5


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def quoted(location: str, *tail: str) -> str:
    """A location as the user typed it, fit to be pasted into the next command."""
    return shlex.quote("/".join([str(urls.location(location)).rstrip("/"), *tail]))


def print_json(result: Any) -> None:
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
        pairs = [
            (printable(text).encode(encoding, "backslashreplace").decode(encoding), style) for text, style in pairs
        ]
        if self._console:
            from rich.text import Text

            text = Text.assemble(*pairs)
            self._console.print(text, soft_wrap=bool(_COMMAND.search(text.plain)))
        else:
            print("".join(text for text, _ in pairs).rstrip(), file=self._stream)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for row in (header, *rows):
            self.line(("  ".join(map(str.rjust, row, widths)), "bold" if row is header else ""))

    def some(self, label: Span, messages: Sequence[str], most: int = _SHOWN) -> None:
        for message in messages[:most]:
            self.line(label, message)
        if len(messages) > most:
            self.line((f"... and {len(messages) - most:,} more, which --json lists.", "dim"))

    def warnings(self, messages: Sequence[str]) -> None:
        self.some(("Warning: ", "yellow"), messages)

    def next_command(self, command: str, label: str = "Next") -> None:
        self.line((f"{label}: ", "bold"), (command, "cyan"))

    def next_reader(self, manifest: str, local: str) -> None:
        call = f"shardtool.Reader({urls.location(manifest)!r}, local={local!r}, batch_size=32)"
        self.next_command(call, "Next, in Python")
