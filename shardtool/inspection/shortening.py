"""A sample's values as short text."""

import codecs
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardtool.core.arguments import format_size
from shardtool.core.samples import Sample
from shardtool.formats.labels import LABEL
from shardtool.formats.measuring import media_type
from shardtool.inspection import media
from shardtool.inspection.wording import cut

_LONGEST = 200  # characters of one value
_LONGEST_NAME = 60
_MOST_FIELDS = 40
_MOST_ITEMS = 8
_DEEPEST = 3
_BINARY = re.compile("[\0-\x08\x0e-\x1a]")


def shortened_fields(sample: Sample, classes: Sequence[str]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for name, value in itertools.islice(sample.items(), _MOST_FIELDS):
        text = _shortened(value, 0)
        if name == LABEL and text.isascii() and text.isdigit() and int(text) < len(classes):
            text += f" ({cut(classes[int(text)], _LONGEST_NAME)})"
        label = cut(name, _LONGEST_NAME)
        fields[f"{label}{len(fields)}" if label in fields else label] = text
    if len(sample) > _MOST_FIELDS:
        fields["..."] = f"{len(sample) - _MOST_FIELDS:,} more fields"
    return fields


def blobs_in(value: Any, depth: int = 0) -> Iterator[bytes]:
    """The bytes that may be a sample's pictures."""
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, dict | list) and depth <= _DEEPEST:
        for item in itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_FIELDS):
            yield from blobs_in(item, depth + 1)


def _shortened(value: Any, depth: int) -> str:
    if isinstance(value, bytes):
        return _of_bytes(value)
    if isinstance(value, str):
        if depth:
            return f'"{cut(value, _LONGEST // 2)}"'
        return value if len(value) <= _LONGEST else f"{value[:_LONGEST]}... ({len(value):,} characters)"
    if isinstance(value, Mapping):
        if value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes):  # `datasets` stores media so.
            return _of_bytes(value["bytes"]) + (f" ({cut(str(value['path']), _LONGEST_NAME)})" if value["path"] else "")
        pairs = (f"{cut(str(key), _LONGEST_NAME)}: {_shortened(item, depth + 1)}" for key, item in value.items())
        return f"{{{_joined(pairs, len(value), 'fields', depth)}}}"
    if isinstance(value, list | tuple):
        return f"[{_joined((_shortened(item, depth + 1) for item in value), len(value), 'items', depth)}]"
    if isinstance(value, float):
        return f"{value:.6g}" if depth else repr(value)
    return "null" if value is None else cut(str(value), _LONGEST)


def _joined(items: Iterator[str], count: int, noun: str, depth: int) -> str:
    shown: list[str] = []
    while len(shown) < min(count, _MOST_ITEMS) and depth < _DEEPEST and sum(map(len, shown)) < _LONGEST // (1 + depth):
        shown.append(next(items))
    return ", ".join([*shown, *([f"... {count:,} {noun} in all"] if len(shown) < count else [])])


def _of_bytes(data: bytes) -> str:
    """A tar holds its text as bytes too."""
    if kind := media_type(data):
        return media.described(data, kind)
    head = data[: 4 * _LONGEST + 4]
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head, final=len(head) == len(data))
    except UnicodeDecodeError:
        text = "\0"
    if _BINARY.search(text):
        return f"binary data, {format_size(len(data))}"
    return text.rstrip("\r\n") if len(text) <= _LONGEST else f"{text[:_LONGEST]}... ({format_size(len(data))})"
