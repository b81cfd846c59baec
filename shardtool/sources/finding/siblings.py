"""The classes of the splits that lie beside the one that was named.

They are found from the names of folders alone, since another split may hold millions of files.
"""

import glob

from shardtool.core import urls
from shardtool.core.samples import printable
from shardtool.documents.index import INDEX_NAME
from shardtool.sources.finding import classes, layout
from shardtool.sources.finding.classes import subfolders
from shardtool.sources.source import Source
from shardtool.sources.split_names import is_plain_split, split_word, without_word
from shardtool.storage import Entry, Storage, zips


def numbered_as_the_whole(source: Source, storage: Storage) -> Source:
    """A split that is resharded alone gets the class list that it would get together with the other splits."""
    root, named = source.root or "", source.listing.folders
    archives = {file.entry.member.archive.url for file in source.listing.files if file.entry.member}
    # In cat/val and dog/val, the splits lie within the classes.
    if all(is_plain_split(urls.name(each)) for each in named) and source.classes == _parents(named):
        others = [[printable(name) for name in subfolders(root, storage) if _holds_splits(root, name, storage)]]
    else:
        places = sorted(archives or {root, *named})
        others = [each for place in places for each in _lists_beside(place, source.classes, storage)]
    shared, unlabelled = classes.shared_classes([source.classes, *others])
    if source.classes in unlabelled:
        return classes.without_labels(source)
    return classes.relabelled(source, shared) if shared != source.classes else source


def _parents(folders: list[str]) -> list[str]:
    return sorted(printable(urls.name(urls.parent(folder))) for folder in folders)


def _holds_splits(root: str, name: str, storage: Storage) -> bool:
    return any(map(is_plain_split, subfolders(urls.join(root, name), storage)))


def _family(name: str) -> str | None:
    """What the names of one dataset's splits have in common, such as `pets` for `pets_train` and `pets_val`."""
    return without_word(name).strip("-_ 0123456789") if split_word(name) else None


def _lists_beside(place: str, own: list[str], storage: Storage) -> list[list[str]]:
    if urls.name(urls.parent(place)) == urls.name(place):  # An archive was unpacked into a folder of its own name.
        place = urls.parent(place)
    name, parent = urls.name(place).removesuffix(".zip"), urls.parent(place)
    if not split_word(name):
        return []
    siblings: dict[str, Entry | str] = {each: urls.join(parent, each) for each in subfolders(parent, storage)}
    if place.endswith(".zip") and not urls.is_web(place):
        archives = (each for each in storage.glob(urls.join(glob.escape(parent), "*.zip")) if isinstance(each, Entry))
        siblings |= {urls.name(each.url).removesuffix(".zip"): each for each in archives}
    siblings.pop(name, None)
    family = {other for other in siblings if _family(other) == _family(name)}
    if all(split_word(other) == split_word(name) for other in family):
        return []
    above = set(subfolders(place, storage)) - set(own)
    lists = {other: _classes_in(siblings[other], above, storage) for other in (family if _family(name) else siblings)}
    # Beside `train` and `val`, a folder such as `extra` is a split too if it has their classes.
    return [each for other, each in lists.items() if each and (other in family or not set(own).isdisjoint(each))]


def _classes_in(place: Entry | str, above: set[str], storage: Storage) -> list[str]:
    """`above` names folders that hold the classes and are none themselves, as `images` and `masks` may."""
    if isinstance(place, Entry):
        paths = zips.contents(storage.read, place)[0]
        folders = {path.rpartition("/")[0] for path in paths if not layout.is_clutter_path(path)}
        depth = classes.class_depth(folders)
        return sorted({printable(folder.split("/")[depth]) for folder in folders if folder} - above)
    if storage.stat(urls.join(place, INDEX_NAME)):
        return []
    names = subfolders(place, storage)
    if names and (len(names) == 1 or above.issuperset(names)):
        return _classes_in(urls.join(place, min(names)), above, storage) or sorted(set(map(printable, names)) - above)
    return sorted(map(printable, names))
