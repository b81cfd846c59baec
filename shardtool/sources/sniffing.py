"""Telling a file's format by its content. Its name decides only where content cannot."""

import json
import re
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from shardtool.core import urls
from shardtool.documents.dataset import Dataset, Shard
from shardtool.formats import FORMATS
from shardtool.formats.base import DataFile
from shardtool.formats.compression import PACKED_HEAD_BYTES, unpacked_head
from shardtool.formats.tar.headers import BLOCK, is_header, packing_of
from shardtool.storage import Entry, Storage

DOCUMENT = "document"  # a manifest or index of our own

FORMATS_BY_EXTENSION = {extension: each.name for each in FORMATS.values() for extension in each.extensions}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2|lz4)$")
_CUT_HEAD = 128  # A head of this many characters may have been cut within a line.
_MARKUP = re.compile(r"\s*<(!doctype|html|\?xml)", re.IGNORECASE)


class Sniffed(NamedTuple):
    format: str | None
    compression: str = ""
    is_delimited: bool = False  # text whose first line has a comma, tab, semicolon or bar
    fault: str = ""
    head: bytes = b""  # only of a file that its content does not explain
    head_hash: int | None = 0  # None if the format is only assumed


def without_compression(name: str) -> str:
    return _COMPRESSED.sub("", name)


def extension(url: str) -> str:
    """In lower case, and without that of a compression."""
    _, dot, last = _COMPRESSED.sub("", urls.name(url).lower()).rpartition(".")
    return last if dot else ""


def format_by_name(url: str) -> str | None:
    return FORMATS_BY_EXTENSION.get(extension(url))


def as_text(head: bytes) -> str:
    return head.decode(json.detect_encoding(head), "replace")


def sniff(storage: Storage, entry: Entry) -> Sniffed:
    head = storage.read(entry, 0, BLOCK)
    if compression := packing_of(head):
        packed, most = head, min(entry.size, PACKED_HEAD_BYTES)
        while len(head := unpacked_head(packed, compression, BLOCK) or b"") < BLOCK and len(packed) < most:
            packed += storage.read(entry, len(packed), 16 * len(packed))
    text = as_text(head)
    is_text = not re.search(r"[\0-\x08\x0e-\x1a]", text)
    named = format_by_name(entry.url)
    if found := _format_by_content(head, text if is_text else None, named):
        return Sniffed(found, compression, head_hash=xxh3_64_intdigest(head))
    is_delimited = is_text and bool(re.match(r"\s*[^\n]*[,\t;|]", text))
    fault = _impostor(head, text if is_text else "", named) if named else ""
    return Sniffed(named, compression, is_delimited, fault, head, xxh3_64_intdigest(head))


def shard_file(storage: Storage, dataset: Dataset, shard: Shard, entry: Entry, *, checked: bool = False) -> DataFile:
    """A dataset's shard, ready to be opened. If it is `checked`, reading it whole compares its hash."""
    compression = packing_of(storage.read(entry, 0, BLOCK)) if dataset.arrangement == "source" else ""
    return DataFile(entry, dataset.format, compression, shard.constants or {}, shard.checksum if checked else "", shard)


def _impostor(head: bytes, text: str, named: str) -> str:
    """Why a file is not of the format that its name says, as after a failed download. Empty if it may be."""
    if text.startswith("version https://git-lfs"):
        return "it is a git-lfs pointer, not the data (run `git lfs pull`)"
    if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        return "it is a zip archive or an Excel workbook (unpack or export it)"
    if text and (named not in ("csv", "jsonl") or _MARKUP.match(text)):
        return f"it is not {FORMATS[named].title}, but text that begins {text.strip()[:40]!r}"
    return ""


def _format_by_content(head: bytes, text: str | None, named: str | None) -> str | None:
    if is_header(head):
        return "tar"
    if text is None:
        return next((each.name for each in FORMATS.values() if each.magic and re.match(each.magic, head)), None)
    if re.match(r'\s*\{\s*"shardtool":\s*"(index|manifest)",\s*"version"', text):
        return DOCUMENT
    if re.match(r'\s*(\[\s*)?\{\s*("|\})', text):
        return "jsonl"
    return "csv" if named not in (None, "csv") and _looks_like_table(text) else None


def _looks_like_table(text: str) -> bool:
    lines = text.splitlines()[:-1][:3]
    counts = ({line.count(delimiter) for line in lines} for delimiter in ",\t;|")
    return (
        len(lines) > 1 and text.lstrip()[:1] not in "<[{" and any(len(each) == 1 and 0 not in each for each in counts)
    )


def is_prose(head: str) -> bool:
    """Whether text whose first line has a delimiter is sentences, and not the rows of a table."""
    whole = head.rpartition("\n")[0] if len(head) >= _CUT_HEAD else head
    lines = [line for line in (whole.strip() or head).splitlines() if line.strip()]
    delimiter = max("\t|;,", key=lambda each: min((line.count(each) for line in lines), default=0))
    if '"' not in head and not any(len({line.count(each) for line in lines}) == 1 for each in "\t|;," if each in head):
        return True
    cells = [cell for line in lines for cell in line.split(delimiter)]
    is_punctuation = delimiter in ",;" and head.count(delimiter + " ") >= head.count(delimiter) - 1
    has_numbers = any(re.fullmatch(r"\s*-?[\d.]+\s*", cell) for cell in cells)
    return is_punctuation and not has_numbers and any(" " in cell.strip() for cell in lines[0].split(delimiter))
