"""Finding the published counts of a dataset's tars, and telling which tar each belongs to."""

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest

from shardtool.core import urls
from shardtool.core.errors import BadInput, Error, UsageError
from shardtool.core.flags import Locations, location_list
from shardtool.engines import in_threads
from shardtool.formats.base import Problem
from shardtool.sources.count_files import (
    ENERGON,
    ENERGON_SPLITS,
    JSON_ENDINGS,
    SIZES,
    STATS,
    USUAL_WIDS,
    Count,
    folder_of,
    read_counts,
)
from shardtool.sources.finding.skipping import counts_among, is_clutter, is_hidden
from shardtool.sources.listing import ListedFile, Listing, look_up, shared_depth
from shardtool.sources.sniffing import Sniffed, format_by_name
from shardtool.storage import Entry, Storage
from shardtool.storage.backend import GaveUp

NO_COUNTS = "none"
_REQUESTS_AT_ONCE = 32
_STATS_TRIED = 4  # A folder that cannot be listed is not asked for one file for each tar, unless these have them.
_ABSENT_TRIED = 32
_ENERGON_LEVELS = 3  # Its folder may lie above that of the tars.


@dataclass
class Counts:
    of_tars: dict[str, Count] = field(default_factory=dict)  # by the URL of each tar that needs no scan
    problems: list[Problem] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)  # sentences that say why some counts are not used


class CountFinder:
    """One command's --counts. What it names overrules what lies beside the tars, so it can correct single counts."""

    def __init__(
        self,
        given: Locations | None,
        storage: Storage,
        locations: Sequence[str] = (),
        scanned: Container[tuple[str, int]] = (),
    ) -> None:
        """`locations` are those of all the command's datasets.

        `scanned` has the names and sizes of tars that get no count, so that a repeated command makes the same plan.
        """
        self._scanned = scanned
        named = location_list("--counts", [given]) if given else []
        self.is_off = NO_COUNTS in named
        if self.is_off and len(named) > 1:
            raise UsageError(f"--counts {NO_COUNTS} has every file scanned, so it takes no other --counts.")
        self._storage = storage
        self._folders = {urls.parent(url) if format_by_name(url) else url for url in map(urls.normalize, locations)}
        files = [] if self.is_off else list(map(urls.normalize, named))
        self._named = {url: read_counts(storage, storage.entry(url)) for url in files}
        self._owners: dict[Count, str] = {}

    def of(self, listing: Listing, is_wanted: Callable[[ListedFile], bool] = bool) -> Counts:
        """The counts of one dataset. `find` will then not open the remote tars that have one."""
        tars = [file for file in listing.files if _may_be_counted(file) and is_wanted(file)]
        tars = [tar for tar in tars if (urls.name(tar.entry.url), tar.entry.size) not in self._scanned]
        if self.is_off or not tars:
            return Counts()
        counts = Counts()
        said = self._said_by_named(tars)
        unmatched = (count for each in self._named.values() for count in each if count not in self._owners)
        counts.problems += _gone(unmatched, listing, self._storage)
        if rest := [tar for tar in tars if tar not in said]:
            said |= _Beside(listing, rest, self._storage, counts).search()
        for tar, (count, *others) in said.items():
            name = tar.entry.url
            if other := next((each for each in others if each.samples != count.samples), None):
                counts.set_aside.append(f"{count.origin} and {other.origin} disagree about {name}.")
            elif stale := next((each for each in (count, *others) if each.size not in (None, tar.entry.size)), None):
                message = f"{name} has changed since {stale.origin} was written: it has {tar.entry.size:,} bytes, not "
                advice = f"Restore it, give its count with --counts FILE, or scan all files with --counts {NO_COUNTS}."
                counts.problems.append(Problem(name, f"{message}{stale.size:,}. {advice}"))
            elif count.samples:  # No node would fetch a tar of no samples, so nothing would check that count.
                counts.of_tars[name] = count
                if not urls.is_local(name):  # Copies within a store usually have one version.
                    tar.sniffed = tar.sniffed or Sniffed("tar", head_hash=xxh3_64_intdigest(tar.entry.version.encode()))
        return counts

    def refuse_unused(self) -> None:
        used = {count.origin for count in self._owners}
        for url, counts in self._named.items():
            if str(url) not in used:
                example = f" It has names such as {counts[0].name:.200}." if counts else ""
                raise BadInput(f"{url} counts none of the tars that lack an index.{example} Check --counts.")

    def _said_by_named(self, tars: list[ListedFile]) -> dict[ListedFile, list[Count]]:
        said, roots = defaultdict(list), {tar.root for tar in tars}
        for url, counts in self._named.items():
            folder = folder_of(url)
            # A file that lies with another dataset of the mix does not speak of this one's namesakes.
            is_others = folder not in roots and folder in self._folders
            for tar, count in _matched(counts, _by_place(tars), [] if is_others else tars):
                if (owner := self._owners.setdefault(count, tar.entry.url)) != tar.entry.url:
                    raise BadInput(
                        f"{url} has a count for {count.name}, which may be {owner} or {tar.entry.url}. Put the "
                        "folder before each name there."
                    )
                said[tar].append(count)
        return said


def _may_be_counted(file: ListedFile) -> bool:
    return file.format_by_name == "tar" and not (file.shard or file.entry.member or is_clutter(file) or is_hidden(file))


def _by_place(files: Iterable[ListedFile]) -> dict[str, ListedFile]:
    return {file.name_path: file for file in files}


def _matched(
    counts: list[Count], places: dict[str, ListedFile], moved: Sequence[ListedFile]
) -> Iterator[tuple[ListedFile, Count]]:
    """A name that leads to none of the `places` may still mean one of the `moved` tars, if their paths end alike."""
    unplaced, placed = defaultdict(list), set()
    for count in counts:
        if tar := places.get(str(count.url)):
            placed.add(tar)
            yield tar, count
        else:
            unplaced[urls.name(count.url)].append(count)
    for tar in moved if unplaced else ():
        if tar not in placed:
            fits = {count: _likeness(count, tar) for count in unplaced.get(urls.name(tar.entry.url), ())}
            yield from ((tar, count) for count, likeness in fits.items() if likeness == max(1, *fits.values()))


def _likeness(count: Count, tar: ListedFile) -> int:
    """How many names both paths end with. A relative path must fit whole."""
    is_absolute = count.name.startswith("/") or urls.scheme(count.name)
    written = (str(count.url) if is_absolute else os.path.normpath(count.name)).split("/")[::-1]
    shared = shared_depth(["/".join(written), "/".join(tar.name_path.split("/")[::-1])])
    return shared if is_absolute or shared == len(written) else 0


def _gone(unmatched: Iterable[Count], listing: Listing, storage: Storage) -> Iterator[Problem]:
    """Doubt a tar that is counted but absent, if the user's folder or wildcard stands for it."""
    tars = (count for count in unmatched if count.samples and format_by_name(count.url) == "tar")
    absent = [count for count in tars if listing.would_hold(count.url)][:_ABSENT_TRIED]
    for count, entry in zip(absent, look_up(storage, [count.url for count in absent]), strict=True):
        if not entry:
            message = f"It is listed in {count.origin}, with {count.samples:,} samples, but is missing. Restore it."
            yield Problem.doubt(count.url, message, "use the files that are there", "missing")
            return


class _Beside:
    """The search for counts beside one dataset's tars. It stops as soon as each has one."""

    def __init__(self, listing: Listing, tars: list[ListedFile], storage: Storage, counts: Counts) -> None:
        self._listing, self._storage, self._counts = listing, storage, counts
        self._places, self._wanted = _by_place(listing.files), _by_place(tars)
        self._folders = _by_folder(tars)
        self._seen: set[str] = set()
        self._said: dict[ListedFile, list[Count]] = defaultdict(list)

    def search(self) -> dict[ListedFile, list[Count]]:
        self._take([file.entry for file in counts_among(self._listing.files, self._storage)])
        if folders := list(_by_folder(self._wanted.values()).values()):  # A pattern lists only its matches.
            self._take([*self._energon(folders), *itertools.chain(*in_threads(self._in_folder, folders))])
        for tars in _by_folder(self._wanted.values()).values():
            self._take(self._unlisted_stats(tars))
        return self._said

    def _take(self, entries: list[Entry]) -> None:
        """Files that count many tars come first, since img2dataset's take a request for each tar."""
        new = {str(entry.url): entry for entry in entries if entry.url not in self._seen}
        self._seen.update(entry.url for entry in entries)
        stats = {name.removesuffix(STATS) + ".tar": entry for name, entry in new.items() if name.endswith(STATS)}
        self._read([entry for name, entry in new.items() if not name.endswith(STATS)], self._folders)
        self._read([entry for tar, entry in stats.items() if tar in self._wanted or self._is_lost(tar)], {})

    def _is_lost(self, tar: str) -> bool:
        return tar not in self._places and self._listing.would_hold(tar)

    def _read(self, entries: list[Entry], movable: dict[str, list[ListedFile]]) -> None:
        def read(entry: Entry) -> list[Count]:
            try:
                return read_counts(self._storage, entry)
            except BadInput as error:
                self._counts.set_aside.append(error.fault)
                return []

        unmatched: dict[Count, None] = {}
        for entry, counts in zip(entries, in_threads(read, entries, _REQUESTS_AT_ONCE), strict=True):
            unmatched |= dict.fromkeys(counts)
            for tar, count in _matched(counts, self._places, movable.get(str(folder_of(entry.url)), [])):
                unmatched.pop(count, None)
                if tar.name_path in self._wanted:
                    self._said[tar].append(count)
        self._wanted = {name: tar for name, tar in self._wanted.items() if tar not in self._said}
        self._counts.problems += _gone(unmatched, self._listing, self._storage)

    def _in_folder(self, tars: list[ListedFile]) -> list[Entry]:
        folder, entries = urls.parent(tars[0].entry.url), []
        with _unless_refused():
            entries = self._storage.files_in(folder, lambda name: name.endswith(JSON_ENDINGS))
        if not entries and not urls.is_local(folder):  # Perhaps it cannot be listed.
            entries = self._present(urls.join(folder, name) for name in (SIZES, *USUAL_WIDS))
        files = [ListedFile(entry, folder) for entry in entries]
        return [file.entry for file in counts_among([*tars, *files], self._storage)]

    def _energon(self, folders: list[list[ListedFile]]) -> list[Entry]:
        """Its file of splits joins the listing, since that may exclude some of these tars."""
        own = [urls.parent(tars[0].entry.url) for tars in folders]
        above = {urls.join(folder, *[".."] * level) for folder in own for level in range(_ENERGON_LEVELS)}
        found = self._present(urls.join(folder, name) for folder in sorted(above) for name in ENERGON)
        for split in self._present(urls.join(each.url, "..", name) for each in found for name in ENERGON_SPLITS):
            if str(split.url) not in self._places:
                self._places[str(split.url)] = file = ListedFile(split, folder_of(split.url))
                self._listing.files.append(file)
        return found

    def _unlisted_stats(self, tars: list[ListedFile]) -> list[Entry]:
        names = [urls.join(each.entry.url, "..", urls.name(each.entry.url)[: -len(".tar")] + STATS) for each in tars]
        names = [name for name in names if name not in self._seen and not urls.is_local(name)]
        tried = names[:: len(names) // _STATS_TRIED + 1]
        return self._present(names) if self._present(tried) else []

    def _present(self, files: Iterable[str]) -> list[Entry]:
        def look(url: str) -> Entry | None:
            with _unless_refused():
                return self._storage.stat(url)
            return None

        return list(filter(None, in_threads(look, files, _REQUESTS_AT_ONCE)))


def _by_folder(tars: Iterable[ListedFile]) -> dict[str, list[ListedFile]]:
    folders = defaultdict(list)
    for tar in tars:
        folders[tar.folder].append(tar)
    return folders


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """A store may refuse any name that it lacks. An outage is no reason to scan everything, so that is raised."""
    try:
        yield
    except GaveUp:
        raise
    except (Error, PermissionError):
        pass
