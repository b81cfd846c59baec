"""Counting the samples of each class."""

from collections.abc import Mapping
from typing import Any

from shardtool.core.samples import printable

LABEL = "cls"
LABEL_NAMES = (LABEL, "label")

LabelCounts = dict[str, dict[str, int]]  # by column, and then by value as text. Null is the empty text.

_MOST_TEXTS, _LONGEST_TEXT, _LONGEST_NUMBER = 1000, 100, 5


def add_labels(totals: LabelCounts, column: str, values: Mapping[Any, int]) -> None:
    """Values that are no classes, such as captions or scores, are left out. So they take little memory."""
    known = totals.setdefault(column, {})
    for value, count in values.items():
        if isinstance(value, bytes | str | int | None):
            text = "" if value is None else value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            text = printable(text.strip())
            if text in known or _is_number(text) or (len(known) < _MOST_TEXTS and len(text) <= _LONGEST_TEXT):
                known[text] = known.get(text, 0) + count


def _is_number(text: str) -> bool:
    return len(text) <= _LONGEST_NUMBER and not text.strip("-0123456789")


def complete(totals: LabelCounts, samples: int) -> LabelCounts:
    """The columns that have values, and all of them counted. The result does not depend on the order of counting."""
    return {
        column: dict(sorted(counts.items()))
        for column, counts in sorted(totals.items())
        if sum(counts.values()) == samples
        and any(counts)
        and (len(counts) <= _MOST_TEXTS or all(map(_is_number, counts)))
    }
