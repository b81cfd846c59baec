"""Files that fit two readings, or that belong to another loader. Each doubt names the option that settles it."""

import json
import re
from collections.abc import Iterator, Sequence

from shardtool.core import urls
from shardtool.formats.base import LooseSample, Problem
from shardtool.formats.media import MEDIA
from shardtool.sources.listing import ListedFile
from shardtool.sources.sniffing import extension, without_compression
from shardtool.storage import Entry, Storage
from shardtool.storage.backend import Missing

TEXT = frozenset(("txt", "text", "raw", "tokens"))
UNSUPPORTED = frozenset("zip 7z rar xls xlsx ods avro orc h5 hdf5 mds lance db sqlite".split())  # noqa: SIM905

_ADVICE = {
    **dict.fromkeys(TEXT, "Pass --read-as lines for a sample a line, or --read-as csv if it is a table"),
    "npy": "Pass --read-as rows for a sample a row",
    "bin": "If it holds raw tokens, cut them into samples from Python, as docs/inputs.md shows under Other loaders",
    **dict.fromkeys(("npz", "pt", "pth", "pkl", "safetensors"), "Load its samples in Python and pass them to reshard"),
}
_SHARD_NAME = re.compile(r"(?i:(?<![a-z])(part|shard|chunk)[-_.]?\d)|\d-of-\d")
_LARGE_BYTES = 64 * 2**20
_FILES_OPENED = 8
_CUT_HEAD = 128  # A head that is at least this long may have been cut within a line.
_TFRECORD_NAME = re.compile(r"\.tfrec(ords?)?($|[-.])")


def container_problems(samples: Sequence[LooseSample], class_count: int, storage: Storage) -> Iterator[Problem]:
    """Report loose files that may each hold many samples.

    It is an error if they surely do: one file alone, large files, or files named like shards.
    """
    if extension(samples[0].files[0][1].url) not in _ADVICE and len(samples) > 1:
        return
    entries = [entry for sample in samples for _, entry in sample.files]
    kinds = {extension(entry.url) for entry in entries}
    first, is_known = entries[0], kinds <= _ADVICE.keys()
    if not is_known and (len(samples) > 1 or not kinds.isdisjoint(MEDIA)):
        return
    sizes = sorted(entry.size for entry in entries)
    is_sure = is_known and (
        len(samples) == 1
        or sizes[len(sizes) // 2] > _LARGE_BYTES
        or all(_SHARD_NAME.search(urls.name(entry.url)) for entry in entries)
    )
    if not is_sure and is_known:
        if len(entries) > len(samples) or (class_count > 1 and not kinds <= TEXT):
            return
        if kinds <= TEXT and not any(_has_lines(entry, storage) for entry in entries[:_FILES_OPENED]):
            return
    advice = _ADVICE.get(extension(first.url), _ADVICE["txt"])
    message = f"It may hold many samples. {advice}. If each file is one sample, pass --read-as files."
    if is_sure:
        yield Problem(first.url, f"{first.url}: {message}", code="ambiguous")
    else:
        yield Problem.note(first.url, message, "reshard makes a sample of each file.", "ambiguous")


def _has_lines(entry: Entry, storage: Storage) -> bool:
    try:
        return (
            without_compression(name := urls.name(entry.url)) != name or b"\n" in storage.read(entry, 0, 2**16).strip()
        )
    except (Missing, PermissionError):
        return False  # It is reported when it is read.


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


def prose_problem(file: ListedFile) -> Problem:
    name = file.entry.url
    message = (
        f"{name} reads like sentences, though it has delimiters. Pass --read-as lines for a sample a line, or "
        "--read-as csv if it is a table."
    )
    return Problem(name, message, code="ambiguous")


def is_tfrecord(url: str, head: bytes) -> bool:
    """Whether it is a TFRecord file, by its name or its start: a length, and a masked CRC-32C of that length."""
    if _TFRECORD_NAME.search(urls.name(url)):
        return True
    if len(head) < 16 or any(head[5:8]):
        return False
    checksum = 0xFFFFFFFF
    for byte in head[:8]:
        checksum ^= byte
        for _ in range(8):
            checksum = (checksum >> 1) ^ (0x82F63B78 if checksum & 1 else 0)
    checksum ^= 0xFFFFFFFF
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) % 2**32 == int.from_bytes(head[8:12], "little")


def tfrecord_problem(files: Sequence[ListedFile], compression: str) -> Problem:
    first = files[0].entry.url
    pattern = json.dumps(f"{urls.parent(first)}/{re.sub(r'(?<![a-zA-Z0-9])[0-9]+', '*', urls.name(first))}")
    packing = f", compression_type={json.dumps(compression)}" if compression else ""
    message = (
        f"{first} is a TFRecord file, which shardtool does not parse. Run `pip install tfrecord`, and then in Python: "
        f"import glob, shardtool, tfrecord; shardtool.reshard((record for path in sorted(glob.glob({pattern})) for "
        f"record in tfrecord.tfrecord_loader(path, None{packing})), DST, world_size=W)"
    )
    return Problem(first, message, code="unsupported")


def unsupported_problem(file: ListedFile) -> Problem:
    name = file.entry.url
    advice = {
        **_ADVICE,
        "mds": "Name the folder that holds its index.json",
        **dict.fromkeys(UNSUPPORTED - {"mds"}, "Unpack it or export it to one of those"),
    }.get(extension(name), "Pass --read-as lines if it is text with a sample a line, or export it to one of those")
    message = (
        f"{name} is not tar, Parquet, Arrow, JSON or CSV. {advice}. You can also pass its records to "
        "shardtool.reshard from Python."
    )
    return Problem(name, message, code="unsupported")
