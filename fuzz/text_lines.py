"""A text is refused, or gives the lines that decoding it at once gives."""

import json

from fuzz import tables
from shardtool.formats.base import DataFile


def seeds():
    text = "one\r\n\ntwo\u2028é\f\r and 한\n\ufeff" + "long " * 30 + "\n\n😀 last"
    yield from (text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"))
    yield b"good\ncaf\xe9\n\xed\xa0\x80\n"


def check(data):
    with tables.written({"a.txt": data}) as entries:
        table = tables.read_or_none(DataFile(entries["a.txt"], "lines"))
    try:
        text = data.decode(json.detect_encoding(data[:4]))
    except UnicodeError:
        assert table is None
        return
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
    if len(lines) == 1 and lines[0].count("\r") > 1:
        assert table is None
    else:
        assert table["text"].to_pylist() == lines
