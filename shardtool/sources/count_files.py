"""The files in which other tools say how many samples each tar has.

open_clip     sizes.json                          {"00000.tar": 9412}
img2dataset   00000_stats.json                    {"count": 10000, "successes": 9412}
wids          any name, maybe compressed          {"shardlist": [{"url": "00000.tar", "nsamples": 9412}]}
Energon       .nv-meta/.info.json or .info.yaml   {"shard_counts": {"00000.tar": 9412}}
"""

import re
from typing import Annotated, Any, NamedTuple

import msgspec

from shardtool.core import limits, urls
from shardtool.core.errors import BadInput
from shardtool.formats.compression import compression_of, unpacked_head
from shardtool.storage import Entry, Storage
from shardtool.storage.backend import Missing

SIZES = "sizes.json"
STATS = "_stats.json"
ENERGON = (".nv-meta/.info.json", ".nv-meta/.info.yaml")
ENERGON_SPLITS = ("split.yaml", "split.json")
JSON_ENDINGS = (".json", ".json.gz")
USUAL_WIDS = ("index.json", "shardindex.json", "wids-meta.json")  # for a folder that cannot be listed

_HEAD_BYTES = 4096
_WIDS_WORDS = re.compile(rb'"(wids_version|shardlist|wids-shard-index-v1)"')
_Number = Annotated[int, msgspec.Meta(ge=0, le=2**48)]


class Count(NamedTuple):
    """What a file of counts says of one tar."""

    name: str  # as it is written there
    url: str  # where that name leads
    samples: int
    origin: str  # the file of counts
    size: int | None = None


class _WidsShard(msgspec.Struct):
    url: str
    nsamples: _Number
    filesize: _Number | None = None


class _Wids(msgspec.Struct):
    shardlist: list[_WidsShard] = []
    base: str | None = None
    datasets: "list[_Wids]" = []  # One that is only a link to another index says nothing here.


def is_wids_index(storage: Storage, entry: Entry) -> bool:
    try:
        head = storage.read(entry, 0, _HEAD_BYTES)
    except (BadInput, Missing, PermissionError):  # If it is data, that is reported when its samples are read.
        return False
    if compression := compression_of(head):
        head = unpacked_head(head, compression, _HEAD_BYTES // 4) or b""
    return bool(_WIDS_WORDS.search(head))


def folder_of(url: str) -> str:
    """The folder that the names in this file of counts start from."""
    folder = urls.parent(url)
    return urls.parent(folder) if urls.name(folder) == ".nv-meta" else folder


def read_counts(storage: Storage, entry: Entry) -> list[Count]:
    """The content tells whose file it is, so a copy may have any name."""
    url, advice = entry.url, 'Write it as {"00000.tar": 9412, ...}, or name another.'
    if entry.size > limits.DOCUMENT_BYTES:
        raise BadInput(f"{url} is too large for a file of counts.", advice)
    data = storage.read(entry)
    if compression := compression_of(data):
        data = unpacked_head(data, compression, limits.DOCUMENT_BYTES) or b""
    try:
        decoder = msgspec.yaml if urls.name(url).endswith((".yaml", ".yml")) else msgspec.json
        return _counts(decoder.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any]), url)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise BadInput(f"{url} cannot be read as counts ({error!s:.200}).", advice) from None


def _counts(document: dict[str, Any], url: str) -> list[Count]:
    folder, origin = folder_of(url), str(url)
    if "shardlist" in document or "wids_version" in document:
        return _wids_counts(msgspec.convert(document, _Wids, strict=False), folder, origin)
    if "successes" in document:  # Its "count" includes the downloads that failed.
        document = {urls.name(url).removesuffix(STATS) + ".tar": document["successes"]}
    counts = msgspec.convert(document.get("shard_counts", document), dict[str, _Number], strict=False)
    return [Count(name, _located(name, folder), samples, origin) for name, samples in counts.items()]


def _wids_counts(index: _Wids, folder: str, origin: str) -> list[Count]:
    base = _located(index.base, folder) if index.base else folder
    own = [Count(each.url, _located(each.url, base), each.nsamples, origin, each.filesize) for each in index.shardlist]
    return own + [count for each in index.datasets for count in _wids_counts(each, base, origin)]


def _located(name: str, folder: str) -> str:
    return urls.normalize(name) if urls.scheme(name) else urls.join(folder, name)
