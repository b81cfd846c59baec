"""Replacing each zip archive by the files that it holds."""

import dataclasses
from collections import Counter
from dataclasses import dataclass

from shardtool.core import urls
from shardtool.core.errors import Unreadable
from shardtool.engines import in_threads
from shardtool.formats.base import Problem
from shardtool.sources.finding import layout
from shardtool.sources.listing import ListedFile, Listing, natural_key
from shardtool.sources.split_names import split_word
from shardtool.storage import Entry, Storage, zips

_ENDING = ".zip"


@dataclass
class _Archive:
    file: ListedFile
    members: dict[str, Entry]
    folders: list[str]
    fault: Unreadable | None = None

    @property
    def beside(self) -> str:
        return urls.parent(self.file.entry.url)

    @property
    def stem(self) -> str:
        return urls.name(self.file.entry.url)[: -len(_ENDING)]

    @property
    def data(self) -> list[str]:
        return [path for path in self.members if not layout.is_clutter_path(path)]


def unpacked(listing: Listing, storage: Storage) -> Listing:
    """The listing as it would be once the archives were unpacked."""
    files = [file for file in listing.files if file.extension == "zip" and file.name.lower().endswith(_ENDING)]
    if not files:
        return listing
    archived = {file.entry.url for file in files}
    others = [file for file in listing.files if file.entry.url not in archived]
    # Like any file that shares its stem with a loose one, such an archive is a field of that sample.
    stems = {file.stem for file in others if not file.format_by_name and not layout.is_note(file)}
    wanted = dict.fromkeys(file for file in files if file.stem not in stems and not layout.is_clutter(file))
    archives = {each.file: each for each in in_threads(lambda file: _opened(file, storage), wanted)}
    result = dataclasses.replace(listing, files=[], problems=list(listing.problems), archived_folders=[])
    places = _places(list(archives.values()))
    present = {file.entry.url for file in others}
    for file in listing.files:
        if archive := archives.get(file):
            _add(result, archive, places[file], present)
        else:
            result.files.append(file)
    return result


def _opened(file: ListedFile, storage: Storage) -> _Archive:
    try:
        return _Archive(file, *zips.contents(storage.read, file.entry))
    except Unreadable as error:
        return _Archive(file, {}, [], error)


def _places(archives: list[_Archive]) -> dict[ListedFile, str]:
    """The folder that each archive counts as unpacked in: its own, or a subfolder if its name tells it from others."""
    neighbours = Counter(each.beside for each in archives)
    paths = Counter((folder, path) for each in archives for folder in [each.beside] for path in each.data)
    places = {}
    for each in archives:
        folder = each.beside
        is_telling = neighbours[folder] > 1 and (
            split_word(each.stem) or any("/" not in path or paths[folder, path] > 1 for path in each.data)
        )
        places[each.file] = urls.join(folder, each.stem) if is_telling else folder
    return places


def _add(listing: Listing, archive: _Archive, place: str, present: set[str]) -> None:
    name = archive.file.entry.url
    if archive.fault:
        listing.problems.append(Problem(name, f"{archive.fault.fault} Replace the file, or move it away."))
    folders = (archive.beside, urls.join(archive.beside, archive.stem)) if present else ()
    copies = (urls.join(folder, path) for folder in folders for path in archive.data)
    if copy := next(filter(present.__contains__, copies), None):
        message = (
            f"It seems to be unpacked beside itself, as {copy}, which would repeat its samples. Name the archive "
            "alone, or move it away."
        )
        listing.problems.append(Problem.doubt(name, message, "read only what is unpacked", "repeated"))
        return
    for path in sorted(archive.members, key=natural_key):
        listing.files.append(ListedFile(archive.members[path], archive.file.root, unpacked=urls.join(place, path)))
    listing.archived_folders += [urls.join(place, path) for path in archive.folders]
