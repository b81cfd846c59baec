"""Replacing each zip archive by the files that it holds."""

import dataclasses
from collections import Counter

from shardtool.core import urls
from shardtool.core.errors import Unreadable
from shardtool.engines import in_threads
from shardtool.formats.base import Problem
from shardtool.sources.finding.skipping import is_clutter, is_clutter_path, is_note
from shardtool.sources.listing import ListedFile, Listing, natural_key
from shardtool.sources.split_names import split_word
from shardtool.storage import Storage, zips

_ENDING = ".zip"


class _Archive:
    def __init__(self, file: ListedFile, storage: Storage) -> None:
        self.file, self.fault = file, ""
        self.beside, self.stem = urls.parent(file.entry.url), file.name[: -len(_ENDING)]
        try:
            self.members, self.folders = zips.contents(storage.read, file.entry)
        except Unreadable as error:
            self.members, self.folders, self.fault = {}, [], error.fault
        self.data = [path for path in self.members if not is_clutter_path(path)]


def unpacked(listing: Listing, storage: Storage) -> Listing:
    """The listing as it would be once the archives were unpacked."""
    files = [file for file in listing.files if file.extension == "zip" and file.name.lower().endswith(_ENDING)]
    if not files:
        return listing
    archived = {file.entry.url for file in files}
    others = [file for file in listing.files if file.entry.url not in archived]
    # An archive that shares its stem with a loose file is a field of that sample, and stays packed.
    stems = {file.stem for file in others if not file.format_by_name and not is_note(file)}
    wanted = dict.fromkeys(file for file in files if file.stem not in stems and not is_clutter(file))
    archives = {each.file: each for each in in_threads(lambda file: _Archive(file, storage), wanted)}
    result = dataclasses.replace(listing, files=[], problems=list(listing.problems), archived_folders=[])
    places = _places(list(archives.values()))
    present = {file.entry.url for file in others}
    for file in listing.files:
        if archive := archives.get(file):
            _add(result, archive, places[file], present)
        else:
            result.files.append(file)
    return result


def _places(archives: list[_Archive]) -> dict[ListedFile, str]:
    """The folder that each archive counts as unpacked in.

    Of several archives in one folder, each gets a subfolder of its name if that name is a split's, or if its files
    would otherwise be mixed up with the others'.
    """
    neighbours = Counter(each.beside for each in archives)
    paths = Counter((each.beside, path) for each in archives for path in each.data)
    places = {}
    for each in archives:
        would_mix = any("/" not in path or paths[each.beside, path] > 1 for path in each.data)
        stays_apart = neighbours[each.beside] > 1 and (split_word(each.stem) or would_mix)
        places[each.file] = urls.join(each.beside, each.stem) if stays_apart else each.beside
    return places


def _add(listing: Listing, archive: _Archive, place: str, present: set[str]) -> None:
    name = archive.file.entry.url
    if archive.fault:
        listing.problems.append(Problem(name, f"{archive.fault} Replace the file, or move it away."))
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
