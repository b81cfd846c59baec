"""Sorting a dataset's files by their formats: shards of some kind, or loose files."""

import contextlib
import dataclasses
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from shardtool.core import urls
from shardtool.core.errors import BadInput, Unreadable, UsageError
from shardtool.core.samples import printable
from shardtool.engines import in_threads
from shardtool.formats import FORMATS, KINDS, Format, format_named
from shardtool.formats.base import DataFile, Findings
from shardtool.formats.media import MEDIA, media_kind
from shardtool.formats.opening import OpenFile
from shardtool.sources.finding import other_tools, skipping
from shardtool.sources.finding.search import Search
from shardtool.sources.finding.skipping import TEXT, is_hidden, is_note
from shardtool.sources.listing import ListedFile
from shardtool.sources.sniffing import DOCUMENT, Sniffed, as_text, is_prose, sniff, without_compression
from shardtool.sources.source import LOOSE
from shardtool.storage import Entry
from shardtool.storage.backend import Denied, Missing

# How to read the samples of a file that holds many, by its extension.
ADVICE = {
    **dict.fromkeys(TEXT, "Pass --read-as lines for a sample a line, or --read-as csv if it is a table"),
    "npy": "Pass --read-as rows for a sample a row",
    "bin": "If it holds raw tokens, cut them into samples from Python, as docs/inputs.md shows under Other loaders",
    **dict.fromkeys(("npz", "pt", "pth", "pkl", "safetensors"), "Load its samples in Python and pass them to reshard"),
}
_UNSUPPORTED = {
    "mds": "Name the folder that holds its index.json",
    **dict.fromkeys(("zip", "7z", "rar", "xls", "xlsx", "ods"), "Unpack it or export it to one of those"),
    **dict.fromkeys(("avro", "orc", "h5", "hdf5", "lance", "db", "sqlite"), "Export it to one of those"),
}
_TFRECORD = "tfrecord"
_UNOPENED = Sniffed(None)
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_LARGEST_GLANCE = 16 * 2**20


@dataclass
class Group:
    """The files of one format."""

    files: list[ListedFile] = field(default_factory=list)
    shards: list[DataFile] = field(default_factory=list)  # one for each file, unless they are loose

    @property
    def format(self) -> str:
        return self.shards[0].format if self.shards else LOOSE

    def add(self, file: ListedFile, shard: DataFile) -> None:
        self.files.append(file)
        self.shards.append(shard)


def main_group(search: Search, files: list[ListedFile]) -> Group | None:
    """The files to be read, or None if none is data. Files of a second format are a problem."""
    choices = search.choices
    if choices.format == LOOSE:
        return Group(files)
    groups = {name: group for name, group in _grouped(search, files).items() if group.files}
    if not groups:
        return None
    if LOOSE in groups and search.is_unsupported:  # The other tool's index is no table, so it must not be scanned.
        groups = {LOOSE: groups[LOOSE]}
    if len(groups) > 1 and not search.is_unsupported:
        _refuse_mixture(search, list(groups.values()))
    main = max(groups.values(), key=lambda each: (each.format != LOOSE, sum(file.entry.size for file in each.files)))
    if choices.format not in (None, *groups) and not (choices.read_as == "rows" and KINDS[main.format] == "table"):
        raise UsageError(
            f"--read-as {choices.read_as} does not fit {main.files[0].entry.url}, which is read as "
            f"{FORMATS[main.format].title}. Leave it out."
        )
    if KINDS[main.format] != "tar":
        pairs = zip(main.shards, _hive_constants(main.files), strict=True)
        main.shards = [dataclasses.replace(shard, constants=constants) for shard, constants in pairs]
    return main


def _grouped(search: Search, files: list[ListedFile]) -> dict[str, Group]:
    """The files that end up in no group are counted as skipped."""
    groups = defaultdict[str, Group](Group)
    files = files if search.choices.format else _claim_accompanied(search, files, groups)
    total = len(files) + sum(len(group.files) for group in groups.values())
    chosen = _chosen(files, search.choices.format)
    unopened = None if groups or chosen else _of_loose_samples(files)
    if unopened is None and (groups or any(file.format_by_name for file in files)):
        hidden = dict.fromkeys(filter(is_hidden, files))
        files = [file for file in files if file not in hidden]
        skipping.check_hidden(search, list(hidden), files)

    def identify(file: ListedFile) -> Sniffed:
        if file not in chosen and (file.extension in MEDIA or file in (unopened or ())):
            return _UNOPENED
        return _identified(search, file, file in chosen, is_alone=len(files) == 1)

    is_remote = any(not urls.is_local(file.entry.url) for file in files[:1] + files[-1:])
    is_remote = is_remote and not all(file.sniffed for file in files)
    identified = in_threads(identify, files) if is_remote and unopened is None else map(identify, files)
    # Options that an index was not made with overrule the dialects that it stores.
    given = search.choices.csv_options.items()
    has_new_options = any(given - index.dataset.csv_options.items() for index, _ in search.listing.indexes)
    for file, found in zip(files, identified, strict=True):
        if found.format is None:
            groups[LOOSE].files.append(file)
        elif found.format != DOCUMENT:
            shard = DataFile(file.entry, found.format, found.compression, fault=found.fault, head_hash=found.head_hash)
            if file.shard:
                shard = dataclasses.replace(shard, hash=file.shard.hash, shard=None if has_new_options else file.shard)
                shard = dataclasses.replace(shard, origins=file.origins, annotations=file.annotations)
            groups[found.format].add(file, shard)
    if records := groups.get(_TFRECORD):
        other_tools.refuse_tfrecord(search, records.files[0].entry.url, records.shards[0].compression)
        return {LOOSE: Group(records.files)}
    if unopened is None and LOOSE in groups:
        _sort_out_strays(search, groups)
    skipping.count(search, total - sum(len(group.files) for group in groups.values()))
    return groups


def _identified(search: Search, file: ListedFile, is_chosen: bool, is_alone: bool) -> Sniffed:
    choices, url = search.choices, file.entry.url
    try:
        found = file.sniffed or sniff(search.storage, file.entry)
    except (Missing, PermissionError, Unreadable) as error:
        fault = getattr(error, "cause", None) or getattr(error, "strerror", None) or "it is gone or is a broken link"
        return Sniffed(choices.format if is_chosen else file.format_by_name, fault=fault)
    format = found.format
    if is_chosen and format in (None, "csv", "jsonl"):
        format = choices.format
    elif format is None and other_tools.is_tfrecord(file, found.head):
        format = _TFRECORD
    elif format is None and file.named and is_alone and found.is_delimited:
        is_table = choices.csv_options.keys() - {"encoding"} or not is_prose(as_text(found.head))
        format = "csv" if is_table else "lines"
        if not is_table:
            message = f"{url} reads like sentences, though it has delimiters. {ADVICE['txt']}."
            search.refuse(url, message, "ambiguous")
    return found._replace(format=format, head=b"")  # There may be too many files to keep their heads.


def _claim_accompanied(search: Search, files: list[ListedFile], groups: defaultdict[str, Group]) -> list[ListedFile]:
    """Add the data files that another file describes to their groups, and return the rest."""
    claimed: set[str] = set()
    for format in (each for each in FORMATS.values() if each.companion):
        fits = re.compile(rf"/(?:{format.companion})$").search
        companions = [file for file in files if fits(file.name_path)] or _unlisted_companions(search, files, format)
        listed = {file.entry.url: file for file in [*files, *companions]} if companions else {}
        entries = {url: file.entry for url, file in listed.items()}
        for companion in sorted(companions, key=lambda file: file.name_path.count("/")):
            if companion.entry.url in claimed or companion.shard:
                continue
            parser = format_named(format.name)
            for shard in parser.described_by(companion.entry, entries, search.storage) or ():
                claimed.update(entry.url for entry in shard.entries)
                groups[format.name].add(listed.get(shard.entry.url, companion), shard)
    return [file for file in files if file.entry.url not in claimed] if claimed else files


def _unlisted_companions(search: Search, files: list[ListedFile], format: Format) -> list[ListedFile]:
    """The companions of data files that were named alone, or picked by a pattern such as `*.bin`."""
    if format.companion_endings is None:
        return []
    ending, other = format.companion_endings
    data = [file for file in files if file.name_path.endswith(ending) and not file.entry.member]

    def beside(file: ListedFile) -> Entry | None:
        with contextlib.suppress(Denied):  # A role that may not list is denied any name that does not exist.
            return search.storage.stat(urls.join(file.entry.url, "..", file.name.removesuffix(ending) + other))
        return None

    found = in_threads(beside, data) if data and beside(data[0]) else []
    return [ListedFile(entry, file.root) for file, entry in zip(data, found, strict=False) if entry]


def _chosen(files: list[ListedFile], format: str | None) -> set[ListedFile]:
    """The files that --read-as applies to: those that the user named, and those that have no other plain meaning."""

    def fits(file: ListedFile) -> bool:
        if format == "npy":
            return file.extension == "npy"
        is_known = file.format_by_name or file.extension in MEDIA or is_note(file)
        return file.format_by_name == format or file.extension in TEXT or not is_known

    if format is None:
        return set()
    fitting = {file for file in files if file.named or fits(file)}
    return fitting or {file for file in files if format != "npy" and file.extension not in MEDIA}


def _of_loose_samples(files: list[ListedFile]) -> set[ListedFile] | None:
    """The files that belong to loose samples and need no opening, or None if the names do not show such samples.

    That includes a table such as 1.json beside 1.jpg. Other tables are left to stand out, as they often hold labels.
    """
    tables = [file for file in files if file.format_by_name]
    if any(file.format_by_name in ("tar", "parquet", "arrow") for file in tables):
        return None
    others = {file for file in files if not file.format_by_name}
    has_media = any(file.extension in MEDIA for file in files)
    if not tables:
        return others if has_media else None
    if not has_media and {file.stem for file in others}.isdisjoint(f.stem for f in tables if f.extension == "json"):
        return None
    stems = Counter(file.stem for file in files)
    # A sample's files may also lie in parallel folders, or have two extensions.
    media = {file.name.partition(".")[0] for file in others if file.extension in MEDIA}
    fields = {file for file in tables if stems[file.stem] > 1 or file.name.partition(".")[0] in media}
    if any(file.extension == "json" for file in fields):  # Then a JSON file among them has only lost its partner.
        folders = {file.folder for file in fields}
        fields.update(file for file in tables if file.extension == "json" and file.folder in folders)
    return others | fields


def _sort_out_strays(search: Search, groups: dict[str, Group]) -> None:
    """Refuse the files of known formats that cannot be read, and drop the notes that lie beside shards."""
    strays = groups[LOOSE].files
    is_alone = len(strays) == len(groups) == 1 and strays[0].named
    refused = [file for file in strays if is_alone or file.extension in _UNSUPPORTED]
    for file in refused:
        usual = "Pass --read-as lines if it is text with a sample a line, or export it to one of those"
        message = (
            f"{file.entry.url} is not tar, Parquet, Arrow, JSON or CSV. "
            f"{(ADVICE | _UNSUPPORTED).get(file.extension, usual)}. You can also pass its records to "
            "shardtool.reshard from Python."
        )
        search.refuse(file.entry.url, message, "unsupported")
    if shards := [file for name, group in groups.items() if name != LOOSE for file in group.files]:
        notes = [file for file in strays if is_hidden(file) or is_note(file)]
        if sum(file.extension == "txt" for file in notes) > len(shards):  # So many may be the real data.
            notes = []
        # wget saves a folder's listing beside its tars. Anywhere else, a file of that name may be a saved page.
        of_tars = {file.folder for file in groups.get("tar", Group()).files}
        notes += [file for file in strays if file.name == "index.html" and file.folder in of_tars and not file.named]
        left_out = {*refused, *notes}
        groups[LOOSE].files = [file for file in strays if file not in left_out]
        skipping.check_notes(search, notes, shards)


def _hive_constants(files: list[ListedFile]) -> list[dict[str, Any]]:
    """The columns that folders named `key=value` hold. A key whose every value is a plain integer gets integers."""
    found: list[dict[str, Any]] = []
    for file in files:
        folders = printable(file.path).split("/")[:-1]
        pairs = (part.partition("=") for part in folders if "=" in part[1:] and not file.shard)
        found.append({unquote(key): None if value == _HIVE_NULL else unquote(value) for key, _, value in pairs})
    for key in {key for constants in found for key in constants}:
        holders = [constants for constants in found if constants.get(key) is not None]
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", constants[key]) for constants in holders):
            for constants in holders:
                constants[key] = int(constants[key])
    return [(file.shard.constants or {}) if file.shard else each for file, each in zip(files, found, strict=True)]


def _refuse_mixture(search: Search, groups: list[Group]) -> None:
    choices = []
    for group in groups:
        others = [file for other in groups if other is not group for file in other.files]
        example = _pattern(group.files, others) or f"name them, such as {group.files[0].entry.url}"
        choices.append(f"{len(group.files):,} {'loose' if group.format == LOOSE else group.format} ({example})")
    tables = [group.shards[0] for group in groups if KINDS[group.format] != "tar"]
    loose = (file for group in groups if group.format == LOOSE for file in group.files)
    advice = "Pick"
    if len(tables) == 1 and any(media_kind(file.name) for file in loose):
        column = _column_of_paths(search, tables[0])
        wish = f"To read {tables[0].name} with the files that it names" if column else "If the table names the media"
        advice = f"{wish}, pass --embed {column or 'with its column of paths'}. Or pick"
    odd_one = min((group.files for group in groups), key=len)[0].entry.url
    message = f"The files have mixed formats, {odd_one} among them. {advice} one kind: {'; '.join(choices)}."
    search.refuse(odd_one, message, "mixed")


def _column_of_paths(search: Search, table: DataFile) -> str | None:
    found = Findings(tolerant=True)
    if table.entry.size <= _LARGEST_GLANCE:
        with contextlib.suppress(BadInput), OpenFile(table, search.reading) as file:
            format_named(table.format).describe(file, found)
    return next(iter(found.path_columns), None)


def _pattern(files: list[ListedFile], others: list[ListedFile]) -> str | None:
    """A pattern that matches all of these files and none of the others, if there is a simple one."""
    lengths = {file.name: 1 if without_compression(file.name) == file.name else 2 for file in files}
    endings = sorted({".".join(name.split(".")[1:][-length:]) for name, length in lengths.items()})
    if "" in endings or len(endings) > 8 or files[0].entry.member:
        return None
    rivals = [file for file in others if file.name_path.endswith(tuple(f".{each}" for each in endings))]
    depths = {file.path.count("/") for file in files}
    if rivals and (len(depths) > 1 or any(file.path.count("/") in depths for file in rivals)):
        return None
    folder = "*/" * max(depths) if rivals else "**/" if any(depths) else ""
    ending = endings[0] if len(endings) == 1 else f"{{{','.join(endings)}}}"
    return f"'{files[0].root}/{folder}*.{ending}'"
