"""Files that fit two readings, or that belong to another loader. Each doubt names the option that settles it."""

import json
import re
from collections.abc import Iterator, Sequence

from shardtool.core import urls
from shardtool.formats.base import LooseSample, Problem
from shardtool.formats.media import MEDIA
from shardtool.sources.listing import ListedFile
from shardtool.sources.sniffing import extension, head_of, without_compression
from shardtool.storage import Entry, Storage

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
_HEAD_BYTES = 2**16
_SHORT_DOCUMENT, _LONG_DOCUMENT = 8, 200  # lines
_PACKED_LINE_BYTES = 20
_LEAST_CORPUS_BYTES = 1024
_CUT_HEAD = 128  # A head that is at least this long may have been cut within a line.
_TFRECORD_NAME = re.compile(r"\.tfrec(ords?)?($|[-.])")


def container_problems(samples: Sequence[LooseSample], class_count: int, storage: Storage) -> Iterator[Problem]:
    """Loose files that may each hold many samples."""
    if extension(samples[0].files[0][1].url) not in _ADVICE and len(samples) > 1:
        return
    entries = [entry for sample in samples for _, entry in sample.files]
    kinds = {extension(entry.url) for entry in entries}
    first, is_known = entries[0], kinds <= _ADVICE.keys()
    if not is_known and (len(samples) > 1 or not kinds.isdisjoint(MEDIA)):
        return
    sizes = sorted(entry.size for entry in entries)
    look_like_shards = (
        len(samples) == 1
        or sizes[len(sizes) // 2] > _LARGE_BYTES
        or all(_SHARD_NAME.search(urls.name(entry.url)) for entry in entries)
    )
    if not look_like_shards:
        if len(entries) > len(samples) or (class_count > 1 and not kinds <= TEXT):
            return
        if kinds <= TEXT and _are_documents(entries, storage):
            return
    advice = _ADVICE.get(extension(first.url), _ADVICE["txt"])
    message = f"It may hold many samples. {advice}. If it is one, pass --read-as files."
    yield Problem.doubt(first.url, message, "make a sample of each file too", "ambiguous")


def _are_documents(entries: Sequence[Entry], storage: Storage) -> bool:
    """Documents are many and short. The files of a corpus are fewer than the lines of each."""
    opened = entries[:: -(-len(entries) // _FILES_OPENED)]
    lines = sum(_count_lines(entry, storage) for entry in opened) / len(opened)
    return lines <= min(max(len(entries), _SHORT_DOCUMENT), _LONG_DOCUMENT)


def _count_lines(entry: Entry, storage: Storage) -> int:
    """An estimate, from the file's start."""
    if without_compression(name := urls.name(entry.url)) != name:
        return entry.size // _PACKED_LINE_BYTES
    head = head_of(entry, storage, _HEAD_BYTES)
    return sum(map(bool, map(bytes.strip, head.splitlines()))) * entry.size // max(1, len(head))


def text_problems(notes: Sequence[ListedFile], data: Sequence[ListedFile], storage: Storage) -> Iterator[Problem]:
    """Text files that are left out as notes. One may be data if it lists the media, or is like the shards."""
    if not (texts := [file for file in notes if file.extension == "txt"]):
        return
    media = {file.name for file in data if file.extension in MEDIA}
    is_text = all(file.extension in TEXT for file in data)
    large = 0 if is_text else max(_LEAST_CORPUS_BYTES, sum(file.entry.size for file in data) // (10 * len(data)))
    for file in texts:
        head = head_of(file.entry, storage, _HEAD_BYTES).decode(errors="replace") if media else ""
        if not media.isdisjoint(re.findall(r"[\w.-]+", head)):
            message = "It names the media, so it may hold their labels. If so, name it with --read-as csv and --embed."
            yield Problem.doubt(file.entry.url, message, "leave it out", "left-out")
        elif not media and file.entry.size >= large:
            message = "It may be more than a note. If it is data, reshard it by itself, with --read-as lines."
            yield Problem.doubt(file.entry.url, message, "leave it out", "left-out")
        else:
            yield Problem.note(file.entry.url, "It belongs to no sample.", "reshard leaves it out.", "left-out")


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
