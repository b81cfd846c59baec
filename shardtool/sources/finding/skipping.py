"""Telling data from the files that lie among it: clutter, notes, hidden files and other tools' records."""

import dataclasses
import functools
import heapq
import itertools
import re
from collections.abc import Sequence

import msgspec

from shardtool.core import urls
from shardtool.engines import in_threads
from shardtool.formats.media import MEDIA, media_kind
from shardtool.sources.count_files import ENERGON, JSON_ENDINGS, SIZES, STATS, is_wids_index
from shardtool.sources.finding.search import Search
from shardtool.sources.listing import ListedFile
from shardtool.sources.sniffing import format_by_name
from shardtool.storage import Storage

TEXT = frozenset(("txt", "text", "raw", "tokens"))

_CLUTTER = re.compile(
    r"(^|/)(\.|__MACOSX/|__pycache__/|_temporary/)"
    r"|(^|/)(_SUCCESS|__len__|(MD5|SHA\d+)SUMS|Thumbs\.db|desktop\.ini|dataset_infos?\.json|dataset_dict\.json)$"
    r"|(^|/)(?i:(README|LICEN[CS]E|NOTICE|CITATION)(\.(md|txt|rst|cff))?)$|_\$folder\$$|/\d+\.annotation$"
)
# Browsers, Hadoop and gsutil end a file's name so until it is whole. The AWS CLI adds eight random digits of base 16.
_UNFINISHED = re.compile(r"(\.(te?mp|part(ial)?|(cr)?download|incomplete|_COPYING_|(?!\d+$)[0-9a-fA-F]{8})|_\.gstmp)$")
_NOTES = frozenset("txt md rst log yaml yml toml py sh idx index crc md5 sha1 sha256 lock".split())  # noqa: SIM905
_HEAD_BYTES = 2**16
_LEAST_CORPUS_BYTES = 1024
_MOST_INDEXES = 64  # Each JSON file among tars takes a request to tell whether it is a wids index.


class _SavedFile(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    files: list[_SavedFile] = msgspec.field(name="_data_files")


def is_clutter_path(path: str) -> bool:
    return bool(_CLUTTER.search(path))


def is_clutter(file: ListedFile) -> bool:
    """Such a file is never data."""
    return not file.named and is_clutter_path(file.path)


def is_note(file: ListedFile) -> bool:
    """Such a file is not data beside shards. Among loose files it may be a caption."""
    return not file.named and file.extension in _NOTES


def is_hidden(file: ListedFile) -> bool:
    """Spark and Hive mark their own files with an underscore. Cameras name photos so too, so these are not clutter."""
    has_underscore = any(part.startswith("_") and "=" not in part for part in file.path.split("/"))
    return has_underscore and not (file.named or file.is_wanted)


def count(search: Search, skipped: int) -> None:
    if skipped:
        search.findings.ignore("files that are not data", skipped)


def data_files(search: Search) -> list[ListedFile]:
    """The listed files that may be data, whatever its format turns out to be."""
    files = _without_meta_folder(search, _without_saved_extras(search))
    logs = {*download_logs(files), *counts_among(files, search.storage)}
    files = _without_repeats(search, [file for file in files if file not in logs and not is_clutter(file)])
    files = _without_unfinished(search, files)
    count(search, len(search.listing.files) - len(files))
    return _tables_among(search, files) if search.choices.embed else files


def _without_unfinished(search: Search, files: list[ListedFile]) -> list[ListedFile]:
    """A shard under a temporary name may lack its end, and will soon come again under its own name."""
    marked = (file for file in files if not (file.named or file.format_by_name) and _UNFINISHED.search(file.name))
    unfinished = dict.fromkeys(file for file in marked if format_by_name(_UNFINISHED.sub("", file.name)))
    if first := next(iter(unfinished), None):
        message = (
            f"Its name says that it is still being written ({len(unfinished):,} in all). Wait for it, or rename it if "
            "it is whole."
        )
        search.doubt(first.entry.url, message, "leave it out", "left-out")
    return [file for file in files if file not in unfinished]


def _without_saved_extras(search: Search) -> list[ListedFile]:
    """A `save_to_disk` folder lists its data in state.json. Any other Arrow file in it is a cache or a repeat."""
    files = search.listing.files
    for state in search.side_files("/state.json"):
        if saved := search.parsed(state, _SavedState):
            folder = urls.parent(state.entry.url)
            wanted = {urls.join(folder, each.filename) for each in saved.files}
            for url in sorted(wanted - {file.entry.url for file in files}):
                message = "It is listed in state.json but is missing. Restore it."
                search.doubt(url, message, "use the files that are there", "missing")
            files = [file for file in files if file.entry.url in wanted or urls.parent(file.entry.url) != folder]
    return files


def _without_meta_folder(search: Search, files: list[ListedFile]) -> list[ListedFile]:
    """LeRobot keeps its samples in data/, and tables of tasks and episodes in meta/."""
    tables = (file for file in files if file.format_by_name and "/data/" in f"/{file.path}")
    owners = {file.entry.url.rpartition("/data/")[0] for file in tables if "/data/" in file.entry.url}
    folders = tuple(f"{owner}/{name}/" for owner in owners for name in ("meta", "metadata"))
    about = dict.fromkeys(file for file in files if not file.named and file.entry.url.startswith(folders))
    if table := next((file for file in about if file.format_by_name), None):
        message = f"Its folder describes the samples in data/ ({len(about):,} files). Name it too if it holds samples."
        search.note(table.entry.url, message, "reshard leaves it out.", "left-out")
    return [file for file in files if file not in about]


def download_logs(files: Sequence[ListedFile]) -> list[ListedFile]:
    """img2dataset writes 00000.parquet and 00000_stats.json beside the samples, which are in 00000/ or 00000.tar."""
    candidates = (file for file in files if not file.named and file.name_path.endswith((".parquet", "_stats.json")))
    if not (logs := [file for file in candidates if re.search(r"/\d{5,}[._][^/]*$", file.name_path)]):
        return []
    with_stats = {file.stem.removesuffix("_stats") for file in logs if file.extension == "json"}
    shards = {file.folder for file in files if not file.format_by_name}
    shards |= {file.stem for file in files if file.extension == "tar" and file.stem in with_stats}
    tables = {file.stem for file in logs if file.extension == "parquet"}  # Without a shard, these hold the samples.
    stems = shards | {f"{stem}_stats" for stem in shards | tables}
    return [file for file in logs if file.stem in stems]


def counts_among(files: Sequence[ListedFile], storage: Storage) -> list[ListedFile]:
    """The files that say how many samples the tars beside them have."""
    if not (tars := {file.name_path for file in files if file.format_by_name == "tar"}):
        return []
    found, others = [], []
    folders = {tar.rpartition("/")[0] for tar in tars}
    for file in (file for file in files if not file.named and file.name_path.endswith((*JSON_ENDINGS, *ENERGON))):
        is_stats = file.name_path.endswith(STATS) and file.folder in folders
        if is_stats or file.name == SIZES or file.name_path.endswith(ENERGON):
            found.append(file)
        elif not is_clutter(file):
            others.append(file)
    largest = heapq.nlargest(_MOST_INDEXES, others, key=lambda file: file.entry.size)
    return found + list(itertools.compress(largest, in_threads(lambda f: is_wids_index(storage, f.entry), largest)))


def _without_repeats(search: Search, files: list[ListedFile]) -> list[ListedFile]:
    # Links to files are not resolved, since a download cache keeps equal files as links to one blob.
    real_folder = functools.cache(lambda folder: urls.resolved(folder) if urls.is_local(folder) else folder)
    distinct: dict[tuple[str, str], ListedFile] = {}
    for file in files:
        url = file.entry.url
        folder, _, name = url.rpartition("/")
        first = distinct.setdefault(place := (real_folder(folder), name), file)
        if first is not file and (is_hidden(first) or is_hidden(file)):  # It is named beside its folder to keep it.
            distinct[place] = file if file.named else first
        elif first is not file:
            alias = f" (first as {first.entry.url})" if first.entry.url != url else ""
            message = f"{url} is named twice{alias}, which would repeat its samples. Name it once."
            search.refuse(url, message, "repeated")
    return list(distinct.values())


def _tables_among(search: Search, files: list[ListedFile]) -> list[ListedFile]:
    """With --embed, only the tables hold samples. The other files are the media that they name."""
    takes_text = search.choices.format in ("lines", "csv")
    tables = [
        file
        for file in files
        if (file.named and not media_kind(file.entry.url))
        or file.format_by_name
        or (takes_text and file.extension == "txt")
    ]
    if all(map(is_hidden, tables)):  # Then the underscore is only there to sort them before the media.
        return [dataclasses.replace(file, is_wanted=True) for file in tables]
    return tables


def check_hidden(search: Search, hidden: Sequence[ListedFile], data: Sequence[ListedFile]) -> None:
    """Doubt hidden files that look like shards. A hidden `.json` is usually another tool's note."""
    endings = {file.extension for file in data} - {""}
    if shards := [f for f in hidden if f.extension in endings or (f.format_by_name and f.extension != "json")]:
        message = (
            f"Its name marks it as hidden, by an underscore ({len(shards):,} in all). If it is data, rename it or "
            "name it too."
        )
        search.doubt(shards[0].entry.url, message, "leave it out", "left-out")


def check_notes(search: Search, notes: Sequence[ListedFile], data: Sequence[ListedFile]) -> None:
    """Doubt a text file that is left out if it names the media, or if it is large beside the shards."""
    if not (texts := [file for file in notes if file.extension == "txt"]):
        return
    media = {file.name for file in data if file.extension in MEDIA}
    is_text = all(file.extension in TEXT for file in data)
    large = 0 if is_text else max(_LEAST_CORPUS_BYTES, sum(file.entry.size for file in data) // (10 * len(data)))
    for file in texts:
        head = search.head(file, _HEAD_BYTES).decode(errors="replace") if media else ""
        if not media.isdisjoint(re.findall(r"[\w.-]+", head)):
            message = "It names the media, so it may hold their labels. If so, name it with --read-as csv and --embed."
            search.doubt(file.entry.url, message, "leave it out", "left-out")
        elif not media and file.entry.size >= large:
            message = "It may be more than a note. If it is data, reshard it by itself, with --read-as lines."
            search.doubt(file.entry.url, message, "leave it out", "left-out")
        else:
            search.note(file.entry.url, "It belongs to no sample.", "reshard leaves it out.", "left-out")
