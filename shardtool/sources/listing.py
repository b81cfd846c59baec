"""Expanding what the user named (files, folders, globs, brace patterns, indexes) into files."""

import fnmatch
import glob
import itertools
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardtool.core import limits, urls
from shardtool.core.errors import BadInput, Error, UsageError
from shardtool.documents import codec
from shardtool.documents.dataset import Annotation, Dataset, Shard
from shardtool.documents.index import INDEX_NAME, JOB_NAME, Index
from shardtool.documents.loading import MANIFEST_NAME
from shardtool.documents.manifest import Manifest
from shardtool.engines import in_threads
from shardtool.formats.base import Problem, SideFile
from shardtool.sources import sniffing
from shardtool.storage import Entry, Storage
from shardtool.storage.backend import Denied

_DIGITS = re.compile(r"([0-9]+)")
_BRACES = re.compile(r"\{[^{}]*(?:,|\.\.)[^{}]*\}")
_NUMBER_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.(-?\d+))?\}")
_SINGLE_LOOKUPS = 32  # beyond this, one listing is cheaper than a request for each file
MANY_FILES = 64  # More than so many remote files cannot each be opened in a moment.


@dataclass(eq=False, slots=True)
class ListedFile:
    """A file that the user's locations lead to, and how it was reached."""

    entry: Entry
    root: str  # the folder that was named, or the last one before a wildcard
    named: bool = False  # The user or an index named this very file, so it is never taken for clutter.
    shard: Shard | None = None  # what an index says of it
    origins: tuple[SideFile, ...] = ()
    annotations: tuple[SideFile, ...] = ()
    unpacked: str = ""  # where it would lie, if it is in an archive
    split_height: int = 0  # how many names of its path follow the folder that names its split
    is_wanted: bool = False  # An underscore does not hide it, though it was not named.
    sniffed: sniffing.Sniffed | None = None  # Its format is known or assumed, so `find` does not open it.
    # These are computed once, since there may be millions of files.
    name_path: str = field(init=False)  # its location without a signed query: for matching names, not for requests
    extension: str = field(init=False)
    format_by_name: str | None = field(init=False)

    def __post_init__(self) -> None:
        self.name_path = str(self.location)
        self.extension = sys.intern(sniffing.extension(self.entry.url))
        self.format_by_name = sniffing.FORMATS_BY_EXTENSION.get(self.extension)

    @property
    def location(self) -> str:
        return self.unpacked or self.entry.url

    @property
    def name(self) -> str:
        return self.name_path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.name_path.rpartition("/")[0]

    @property
    def stem(self) -> str:
        return self.name_path.rpartition(".")[0]

    @property
    def path(self) -> str:
        return self.path_from(self.root)

    def path_from(self, folder: str) -> str:
        # This is the quick way, for millions of files. A web location's path has to be unquoted.
        if self.name_path.startswith(folder + "/") and (folder[0] == "/" or not urls.is_web(folder)):
            return self.name_path[len(folder) + 1 :]
        return urls.relative(self.location, folder) or urls.name(self.location)

    @property
    def split_folder(self) -> str:
        """The name of the folder that names its split, if there is one."""
        return self.name_path.split("/")[-1 - self.split_height] if self.split_height else ""

    def path_in_split(self, folder: str) -> str:
        """Its path from `folder`, without the folder that names its split."""
        if not self.split_height:
            return self.path_from(folder)
        names = self.path_from(folder).split("/")
        del names[-1 - self.split_height]
        return "/".join(names)


@dataclass
class Listing:
    """All that the user's locations expand to, before any file's format is known."""

    files: list[ListedFile] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # those taken with all that is in them
    globs: list[str] = field(default_factory=list)  # without braces
    indexes: list[tuple[Index, str]] = field(default_factory=list)  # each with its dataset's root
    problems: list[Problem] = field(default_factory=list)
    archived_folders: list[str] = field(default_factory=list)  # where the folders in archives would lie
    is_for_a_look: bool = False  # `find` then reads no large remote file whole.

    def would_hold(self, url: str) -> bool:
        """Whether a folder or a wildcard would have led to this file, if it existed."""
        if str(url).startswith(tuple(f"{folder}/" for folder in self.folders)):
            return True
        names = str(url).split("/")
        return any(
            _fits(names, (each.partition("?")[0] if urls.is_web(each) else each).split("/")) for each in self.globs
        )


def _fits(names: list[str], pattern: list[str]) -> bool:
    if pattern[:1] == ["**"]:
        return any(_fits(names[skipped:], pattern[1:]) for skipped in range(len(names) + 1))
    if not names or not pattern:
        return names == pattern
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _fits(names[1:], pattern[1:])


def natural_key(text: str) -> list[Any]:
    """Puts 2 before 10."""
    parts: list[Any] = _DIGITS.split(text)
    parts[1::2] = [(int(digits), digits) for digits in parts[1::2]]
    return parts


def shared_depth(folders: Iterable[str]) -> int:
    """How many names all of these relative paths begin with."""
    levels = zip(*(folder.split("/") if folder else [] for folder in folders), strict=False)
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))


def pattern_of(folder: str, paths: Sequence[str]) -> str:
    return f"{folder}/{paths[0]}" if len(paths) == 1 else f"{folder}/{{{','.join(paths)}}}"


def look_up(storage: Storage, files: Sequence[str]) -> list[Entry | None]:
    if not files or urls.is_local(files[0]):
        return list(map(storage.stat, files))
    if len(files) > _SINGLE_LOOKUPS and not urls.is_web(files[0]):
        folders = dict.fromkeys(map(urls.parent, files))
        if len(folders) == 1:
            try:
                present = {entry.url: entry for entry in storage.walk(*folders)}
                return [present.get(url) for url in files]
            except Error:
                pass  # A role may be allowed to read but not to list.
    return in_threads(storage.stat, files)


def shard_entries(storage: Storage, dataset: Dataset, root: str, problems: list[Problem]) -> list[Entry | None]:
    """The files of an indexed dataset. One that is missing or has another size is None, and a problem."""
    files = [urls.join(root, shard.path) for shard in dataset.shards]
    entries = look_up(storage, files)
    for number, (url, shard, entry) in enumerate(zip(files, dataset.shards, entries, strict=True)):
        if entry is None or entry.size != shard.bytes:
            fault = "is missing" if entry is None else f"has changed: it has {entry.size:,} bytes, not {shard.bytes:,}"
            problems.append(Problem(url, f"{url} {fault}. Restore it, or write the index again.", code="missing"))
            entries[number] = None
    return entries


def side_file_problems(storage: Storage, dataset: Dataset, root: str, *, hashing: bool = False) -> list[Problem]:
    """The files of origins and annotations that are missing or have another size, or with `hashing` other bytes."""

    def problem_of(file: tuple[str, Entry | None, int, str]) -> Problem | None:
        url, entry, size, expected = file
        if entry and entry.size == size and not (hashing and storage.checksum(entry) != expected):
            return None
        advice = "Restore it, or run the command that wrote it again."
        if entry is None:
            return Problem(url, f"{url} is missing. {advice}", "", code="missing")
        return Problem(url, f"{url} has changed or been damaged. {advice}", "", code="damaged")

    files: list[tuple[str, Entry | None, int, str]] = []
    for each in filter(None, [dataset.origins, *dataset.annotations]):
        names = [urls.join(each.located(root), each.file_name(shard)) for shard in range(len(each.sizes))]
        files += zip(names, look_up(storage, names), each.sizes, each.hashes, strict=True)
    return list(filter(None, in_threads(problem_of, files) if hashing else map(problem_of, files)))


def manifest_at(storage: Storage, url: str) -> Manifest | None:
    entry = storage.stat(url) if _may_be_document(url) else None
    if entry and (urls.name(url) == MANIFEST_NAME or codec.kind_of(storage, entry) == "manifest"):
        return codec.read(storage, entry, Manifest)
    return None


def assume_formats(listing: Listing, storage: Storage) -> None:
    """Of many remote tars or JSON files with one ending, open the first, and take the others to be like it."""
    listing.is_for_a_look, alike = True, defaultdict(list)
    for file in listing.files:
        if file.format_by_name in ("tar", "jsonl") and file.entry.size and not urls.is_local(file.entry.url):
            alike[file.extension, file.name.rpartition(".")[2]].append(file)
    for files in (each for each in alike.values() if len(each) > MANY_FILES):
        found = sniffing.sniff(storage, files[0].entry)
        for file in files if found.format == files[0].format_by_name and not found.fault else ():
            file.sniffed = sniffing.Sniffed(found.format, found.compression, head_hash=None)


def list_files(locations: Sequence[str], storage: Storage, ignored_index: str | None = None) -> Listing:
    """A folder stands for the shards in its index, unless that is `ignored_index`."""
    listing = Listing()
    for location in map(urls.normalize, locations):
        # A bucket behind HTTP answers 403, not 404, to the pattern taken as a name.
        surely_pattern = urls.is_web(location) and _BRACES.search(location.partition("?")[0])
        try:
            found = not surely_pattern and _add_literal(listing, location, storage, ignored_index)
        except Denied:
            # S3 also answers 403 for a name that does not exist, if the role may not list the bucket.
            if not _BRACES.search(location):
                raise
            found = False
        if not found and not _add_pattern(listing, location, storage):
            raise Error(f"{location} matches no files. Check the path.")
    return listing


def _add_literal(listing: Listing, url: str, storage: Storage, ignored_index: str | None) -> bool:
    if entry := storage.stat(url):
        kind = codec.kind_of(storage, entry) if _may_be_document(url) else None
        if kind == "manifest":
            raise UsageError(f"{url} is a manifest, not data. Name its dataset, or use `plan --from`.")
        if kind == "index":
            _add_index(listing, entry, storage)
        else:
            listing.files.append(ListedFile(entry, urls.parent(url), named=True))
        return True
    index_url = urls.join(url, INDEX_NAME)
    is_ignored = ignored_index and urls.resolved(ignored_index) == urls.resolved(index_url)
    entry = None if is_ignored else storage.stat(index_url)
    # A damaged index no longer says what it is, but a manifest beside it does.
    if entry and (codec.kind_of(storage, entry) == "index" or storage.stat(urls.join(url, MANIFEST_NAME))):
        listing.folders.append(url)
        _add_index(listing, entry, storage)
        return True
    entries = storage.walk(url)
    _add_folder(listing, url, entries, url)
    if entries and urls.name(url) == "shards" and storage.stat(urls.join(urls.parent(url), JOB_NAME)):
        raise _unfinished(urls.parent(url))
    return bool(entries)


def _may_be_document(url: str) -> bool:
    return not re.search(r"\.(tar|parquet|arrow|jsonl|csv|gz|jpg|png)$", urls.name(url))


def _unfinished(folder: str) -> BadInput:
    return BadInput(f"{folder} holds an unfinished reshard. Run that `shardtool reshard` again to complete it.")


def _add_index(listing: Listing, entry: Entry, storage: Storage) -> None:
    index = codec.read(storage, entry, Index)
    root = index.dataset.locate(storage, entry.url)
    listing.indexes.append((index, root))
    entries = shard_entries(storage, index.dataset, root, listing.problems)
    for number, (shard, found) in enumerate(zip(index.dataset.shards, entries, strict=True)):
        if found:
            origins = side_files([index.dataset.origins], root, number)
            annotations = side_files(index.dataset.annotations, root, number)
            listing.files.append(ListedFile(found, root, True, shard, origins, annotations))


def side_files(annotations: Iterable[Annotation | None], root: str, shard: int) -> tuple[SideFile, ...]:
    return tuple(
        SideFile(
            urls.join(each.located(root), each.file_name(shard)),
            each.hashes[shard],
            each.staged_sizes[shard],
            each.schema,
            each.columns,
        )
        for each in annotations
        if each
    )


def _add_folder(listing: Listing, folder: str, entries: list[Entry], root: str) -> None:
    for entry in entries:
        if entry.url.endswith("/" + JOB_NAME):
            raise _unfinished(urls.parent(urls.parent(entry.url)))
    if entries:
        listing.folders.append(folder)
        listing.files += [
            ListedFile(entry, root) for entry in sorted(entries, key=lambda entry: natural_key(entry.url))
        ]


def _existing_start(pattern: str) -> str:
    """The folders at the start of a local pattern that exist, and so are literal whatever their names hold."""
    folder = os.path.dirname(pattern) if urls.is_local(pattern) else ""
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder


def _add_pattern(listing: Listing, pattern: str, storage: Storage) -> bool:
    wildcard = r"[*\[]" if urls.is_web(pattern) else r"[*?\[]"
    start = _existing_start(pattern)
    rest = pattern[len(start) :]
    special = re.search(rf"{wildcard}|\{{", rest)
    if not special:
        return False
    root = urls.location(pattern[: len(start) + special.start()].rpartition("/")[0] or "/")
    before = len(listing.files)
    if re.search(wildcard, rest):
        for name in expand_braces(rest):
            listing.globs.append(glob.escape(start) + name)
            _add_glob(listing, listing.globs[-1], root, storage)
        return len(listing.files) > before
    names = [urls.location(start + name) for name in expand_braces(rest)]
    missing = []
    for name, entry in zip(names, look_up(storage, names), strict=True):
        if entry:
            listing.files.append(ListedFile(entry, root, named=True))
        elif entries := [] if "." in urls.name(name) else storage.walk(name):
            _add_folder(listing, name, entries, root)
        else:
            missing.append(name)
    if missing:
        more = f", nor do {len(missing) - 1:,} more" if len(missing) > 1 else ""
        message = f"It does not exist{more}. Restore it, or narrow the pattern {pattern}."
        listing.problems.append(Problem.doubt(missing[0], message, "use the files that are there", "missing"))
    return len(listing.files) > before


def _add_glob(listing: Listing, pattern: str, root: str, storage: Storage) -> None:
    matches = storage.glob(re.sub(r"\*\*(?=[^/*])", "**/*", pattern))
    if "**" in pattern:
        listing.folders.append(root)
    seen: set[str] = set()
    for match in sorted(matches, key=lambda match: natural_key(match if isinstance(match, str) else match.url)):
        entries = storage.walk(match) if isinstance(match, str) else [match]
        # `**` matches a folder and also each file in it.
        entries = [entry for entry in entries if entry.url not in seen]
        seen.update(entry.url for entry in entries)
        if isinstance(match, str):
            _add_folder(listing, match, entries, root)
        else:
            listing.files += [ListedFile(entry, root) for entry in entries]


def expand_braces(pattern: str) -> list[str]:
    import braceexpand

    if not _BRACES.search(pattern):
        return [pattern]
    # Counted first, because the library builds each range as a list.
    ranges = [(match[1][:30], match[2][:30], (match[3] or "1")[:30]) for match in _NUMBER_RANGE.finditer(pattern)]
    count = math.prod(abs(int(last) - int(first)) // max(1, abs(int(step))) + 1 for first, last, step in ranges)
    count *= math.prod(group.count(",") + 1 for group in re.findall(r"\{[^{}]*\}", pattern))
    try:
        expanded = braceexpand.braceexpand(pattern, escape=False) if count <= limits.BRACE_NAMES else ()
        names = list(itertools.islice(expanded, limits.BRACE_NAMES + 1))
    except (ValueError, RecursionError):
        raise UsageError(f"The braces in {pattern} do not pair up. Write them as in x-{{000..099}}.tar.") from None
    if max(count, len(names)) > limits.BRACE_NAMES:
        raise BadInput(f"{pattern} names more than the limit of {limits.BRACE_NAMES:,} files. Narrow it.")
    return names
