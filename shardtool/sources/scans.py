"""What a thorough survey found in each file. A saved index keeps it, so that a file that is unchanged is read once.

A scan is only ever a saving: a file whose scan is absent, or cannot be used, is read again.
"""

import contextlib
import os
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec

from shardtool.core import limits, urls
from shardtool.documents.codec import fingerprint
from shardtool.documents.dataset import CsvDialect
from shardtool.formats.base import DataFile, Description, Findings
from shardtool.sources.label_samples import LABEL_HASH, thinned
from shardtool.sources.listing import Listing
from shardtool.sources.sniffing import Sniffed
from shardtool.sources.source import SourceChoices
from shardtool.storage import Entry

if TYPE_CHECKING:
    import pyarrow as pa

_RULES = 1  # It must rise whenever a parser would find something else in the same file.
_MOST_BYTES = limits.DOCUMENT_BYTES // 4  # of all the scans of an index


class _Scan(msgspec.Struct, array_like=True):
    format: str
    compression: str
    head_hash: int | None
    constants: dict[str, int | str | None]
    rows: int
    staged_bytes: int
    schema: str
    dialect: CsvDialect | None
    hash: str
    labels: bytes
    key_sketch: list[int]
    findings: Findings


def schema_text(schema: "pa.Schema | None") -> str:
    if schema is None:
        return ""
    from shardtool.formats.tables.schemas import encode_schema

    return encode_schema(schema)


def key_of(entry: Entry, choices: SourceChoices) -> str:
    """Names one version of a file as it is read with these options. It is empty if the store tells no version."""
    place = os.fsencode(urls.resolved(str(entry.url)))
    key = [_RULES, place, entry.size, entry.version, choices.read_as, dict(choices.csv_options)]
    return fingerprint(key) if entry.version else ""


def recall(listing: Listing, scans: Mapping[str, bytes], choices: SourceChoices) -> dict[str, bytes]:
    """The scans of the listed files that have not changed, by their names. `find` will not open those files."""
    known = {}
    for file in listing.files if scans else ():
        if scan := _decoded(data := scans.get(key_of(file.entry, choices), b"")):
            file.sniffed = Sniffed(scan.format, scan.compression, head_hash=scan.head_hash)
            known[str(file.entry.url)] = data
    return known


def within_limit(scans: Mapping[str, bytes]) -> dict[str, bytes]:
    """As many as an index has room for."""
    kept, room = {}, _MOST_BYTES
    for key, scan in scans.items():
        if key and scan and (room := room - len(scan)) >= 0:
            kept[key] = scan
    return kept


def stored(file: DataFile, description: Description, findings: Findings) -> bytes:
    scan = _Scan(
        file.format,
        file.compression,
        file.head_hash,
        dict(file.constants),
        description.rows,
        description.staged_bytes,
        schema_text(description.schema),
        description.dialect,
        description.hash,
        description.labels or b"",
        description.key_sketch,
        findings,
    )
    with contextlib.suppress(UnicodeEncodeError):
        return zlib.compress(msgspec.msgpack.encode(scan, order="deterministic"))
    return b""


def restored(data: bytes, file: DataFile, pooled: int, findings: Findings) -> Description | None:
    """Does what describing the file would do. None if other files have changed what must be known of this one."""
    scan = _decoded(data)
    if not scan or scan.constants != file.constants:
        return None
    if 0 < len(scan.labels) // LABEL_HASH.itemsize < min(scan.rows, pooled):
        return None
    findings.add(scan.findings)
    description = Description(scan.rows, scan.staged_bytes, None, dialect=scan.dialect, hash=scan.hash)
    description.labels, description.key_sketch = thinned(scan.labels, pooled), scan.key_sketch
    if scan.schema:
        from shardtool.formats.tables.schemas import decode_schema

        description.schema = decode_schema(scan.schema)
    return description


def _decoded(data: bytes) -> _Scan | None:
    with contextlib.suppress(zlib.error, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.msgpack.decode(zlib.decompressobj().decompress(data, _MOST_BYTES), type=_Scan)
    return None
