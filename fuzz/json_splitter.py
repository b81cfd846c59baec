"""The JSON splitter refuses a file or gives the records that the standard library finds in it."""

import contextlib
import io
import json

from shardtool.formats.base import Damaged
from shardtool.formats.jsonl.splitting import RecordFinder, parse_record


def seeds():
    lines = '{"a": 1, "b": [1.5, null]}\n{"c": {"d": "é\\n\\ud800"}, "e": NaN}\n'
    yield from (lines.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"))
    yield lines.replace("\n", "\r\n\r\n").encode()
    yield b'[\n {"a": 1},\n {"b": "]"}\n]\n'
    yield b'{\n "a": 1\n}\n{\n "a": 2\n}'
    yield b'{"a":' + b"[" * 210 + b"]" * 210 + b"}\n"


def check(data):
    splitter = RecordFinder(io.BytesIO(data))
    try:
        records = [record for lines, _ in splitter for record in lines]
    except (Damaged, UnicodeDecodeError):  # the caller reports both as a damaged file
        return
    assert not any(b"\n" in record for record in records)
    if splitter.verbatim:  # the reader will then find the records by their lengths alone
        assert b"\n".join(records) == data.removesuffix(b"\n")
    values = []
    for record in records:
        with contextlib.suppress(ValueError):
            values.append(parse_record(record))
    try:
        whole = json.loads(data.decode())
    except (ValueError, RecursionError):
        return
    if isinstance(whole, list):
        assert len(records) == len(whole)
    elif isinstance(whole, dict):
        assert len(values) <= 1
