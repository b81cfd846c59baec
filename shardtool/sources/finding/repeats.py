"""Shards that seem to be missing, or to be there twice."""

import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import xxhash

from shardtool.core import urls
from shardtool.core.errors import BadInput, Error
from shardtool.engines import in_threads
from shardtool.formats import format_named
from shardtool.formats.base import DataFile, Findings
from shardtool.formats.opening import OpenFile
from shardtool.sources.finding.search import Search
from shardtool.sources.listing import ListedFile, look_up
from shardtool.sources.sniffing import without_compression

_NUMBER_OF_TOTAL = re.compile(r"(.*?)(\d+)-of-(\d{1,7})(?!\d)(.*)")
_LAST_NUMBER = re.compile(r"(.*?)(\d+)()(\D*(?:\.bz2|\.lz4)?)")
_DATE = re.compile(r"(?<!\d)(19|20)\d\d([-_.]?[01]\d([-_.]?[0-3]\d)?)?$")
_UPLOAD_HASH = re.compile(r"-of-\d+-[0-9a-f]{16}\.")  # `datasets` used to put one after the total.
_GAPS_LOOKED_UP = 32
_HEAD_BYTES, _PROBE_BYTES = 2**11, 2**16


def check_names(search: Search, files: Sequence[ListedFile], format: str) -> None:
    """The checks that need only the shards' names and sizes."""
    _check_twins(search, files)
    if format in ("jsonl", "csv", "lines"):  # In any other format, a file of no bytes is simply damaged.
        _check_empty_files(search, files)
    if len(files) > 1 or not files[0].named:
        _check_numbering(search, files)


def _check_numbering(search: Search, files: Sequence[ListedFile]) -> None:
    """Doubt a gap in the numbers, unless its file exists and so was left out on purpose."""
    series: dict[tuple[str, str, str, str], dict[int, tuple[ListedFile, re.Match[str]]]] = defaultdict(dict)
    for file in files:
        match = None if file.shard else _NUMBER_OF_TOTAL.fullmatch(file.name) or _LAST_NUMBER.fullmatch(file.name)
        # Gaps are usual between dates, and in a Hive folder, which has only the parts that hold its own rows.
        if match and (match[3] or not (_DATE.search(match[1] + match[2]) or "=" in file.path)):
            label = "" if match[3] else match[4].partition(".")[0]
            numbers = series[file.folder, match[1], label, match[3]]
            earlier, _ = numbers.setdefault(int(match[2]), (file, match))
            if earlier is not file and (_UPLOAD_HASH.search(earlier.name) or _UPLOAD_HASH.search(file.name)):
                message = f"It has the same number as {earlier.name}, so they seem to be two versions. Remove one."
                search.doubt(file.entry.url, message, "read both", "repeated")
    totals: dict[tuple[str, str], ListedFile] = {}
    for (folder, before, _, total), numbers in series.items():
        first, last = min(numbers), max(numbers)
        file, match = numbers[first]
        if total and (other := totals.setdefault((folder, before), file)) is not file:
            message = f"It and {other.name} count different totals, so they seem to be two versions of the same data."
            search.doubt(file.entry.url, f"{message} Remove the older files.", "read both", "repeated")
        if total and len(numbers) < int(total):
            first, last = min(first, 1), max(last, int(total) - 1 + min(first, 1))
        absent = last - first + 1 - len(numbers)
        if not 0 < absent <= (int(total) if total else len(numbers)):  # Sparse numbers are ids, not a series.
            continue
        gaps = itertools.islice((each for each in range(first, last + 1) if each not in numbers), _GAPS_LOOKED_UP)
        names = (f"{before}{gap:0{len(match[2])}d}{file.name[match.end(2) :]}" for gap in gaps)
        wanted = [urls.join(urls.parent(file.entry.url), name) for name in names]
        with contextlib.suppress(Error):  # A role that may not list is refused any name that does not exist.
            wanted = [url for url, entry in zip(wanted, look_up(search.storage, wanted), strict=True) if not entry]
        if wanted:
            message = f"This file seems to be missing: the numbering has a gap ({absent:,} absent in all). Restore it."
            search.doubt(wanted[0], message, "use the files that are there", "missing")


def _check_empty_files(search: Search, files: Sequence[ListedFile]) -> None:
    """A failed download leaves a file of no bytes. So does Spark for an empty part, but it then writes _SUCCESS."""
    empty = [file for file in files if not file.entry.size]
    folders = {folder for file in empty for folder in (file.root, urls.parent(file.entry.url))}
    finished = set()
    with contextlib.suppress(Error):
        finished = {folder for folder in folders if search.storage.stat(urls.join(folder, "_SUCCESS"))}
    lost = [
        file
        for file in empty
        if without_compression(file.name) != file.name or finished.isdisjoint((file.root, urls.parent(file.entry.url)))
    ]
    if lost and len(empty) < len(files):
        message = f"It has 0 bytes, as after a failed download ({len(lost):,} in all). Fetch it again."
        search.doubt(lost[0].entry.url, message, "go on without it", "missing")


def _check_twins(search: Search, files: Sequence[ListedFile]) -> None:
    """Doubt a shard that lies beside its compressed form."""
    forms: dict[str, list[ListedFile]] = defaultdict(list)
    for file in dict.fromkeys(files):  # One index stands in for each of its shards that is missing.
        if not file.shard:
            forms[re.sub(r"\.t(gz|zst|xz|bz2)$", ".tar", without_compression(file.name_path))].append(file)
    if twins := next((sorted(each, key=lambda file: len(file.name)) for each in forms.values() if len(each) > 1), None):
        ending = twins[1].name.rpartition(".")[2]
        picks_all = all(
            sum(file.name.endswith(f".{ending}") and file.root == twins[1].root for file in each) == 1
            for each in forms.values()
        )
        pattern = f", or name '{twins[1].root}/**/*.{ending}'" if picks_all and not twins[1].named else ""
        message = f"It seems to be a copy of {twins[0].entry.url}, which would repeat its samples. Remove one{pattern}."
        search.doubt(twins[1].entry.url, message, "read both", "repeated")


def check_copies(search: Search, files: Sequence[DataFile]) -> None:
    """Doubt shards with the same bytes. Files are compared by their heads, then their middles, and only then whole."""

    def head(file: DataFile) -> Hashable:
        return file.hash or search.storage.read(file.entry, 0, _HEAD_BYTES)

    def middle(file: DataFile) -> Hashable:
        start = max(0, file.entry.size - _PROBE_BYTES) // 2
        return file.hash or xxhash.xxh3_128_digest(search.storage.read(file.entry, start, start + _PROBE_BYTES))

    def whole(file: DataFile) -> Hashable:
        digest = xxhash.xxh3_128()
        start = (
            max(0, file.entry.size - _PROBE_BYTES) if search.listing.is_for_a_look and not file.entry.is_on_disk else 0
        )
        search.storage.receive(file.entry, *((0, 0) if file.hash else (start, file.entry.size)), digest.update)
        return digest.digest()

    sound = [file for file in files if file.entry.size and not file.fault and file.head_hash is not None]
    marks = [(file.entry.size, file.hash or file.head_hash, *file.constants.items()) for file in sound]
    groups: Iterable[list[DataFile]] = _equals(sound, marks)
    for test in head, middle, whole:
        groups = itertools.chain.from_iterable(map(functools.partial(_alike_in, test), groups))
    for first, *others in groups:
        # Equal shards within one indexed dataset only mean that it has equal samples.
        copies = [file for file in others if not file.hash or urls.parent(file.name) != urls.parent(first.name)]
        if copies and _is_worth_doubting(search, first):
            message = f"It is a copy of {first.name}, which would repeat its samples. Remove one."
            search.doubt(copies[0].name, message, "read both", "repeated")
            return


def _alike_in(test: Callable[[DataFile], Hashable], files: Sequence[DataFile]) -> list[list[DataFile]]:
    return _equals(files, list(map(test, files)) if files[0].entry.is_on_disk else in_threads(test, files))


def _equals(files: Sequence[DataFile], marks: Sequence[Hashable]) -> list[list[DataFile]]:
    groups: dict[Hashable, list[DataFile]] = defaultdict(list)
    for file, mark in zip(files, marks, strict=True):
        groups[mark].append(file)
    return [group for group in groups.values() if len(group) > 1]


def _is_worth_doubting(search: Search, file: DataFile) -> bool:
    """Empty parts are all alike, and files of one record each may be so by chance."""
    if file.entry.size > _PROBE_BYTES:
        return True
    try:
        with OpenFile(file, search.reading) as source:
            rows = format_named(file.format).describe(source, Findings(tolerant=True)).rows
    except BadInput:  # It is reported when it is read.
        return False
    return rows > (1 if file.name.endswith(".json") else 0)
