"""Sorting files by their formats: shards of some kind, or loose files."""

import contextlib
import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

from shardtool.core import urls
from shardtool.core.errors import Unreadable
from shardtool.engines import in_threads
from shardtool.formats import FORMATS, Format, format_named
from shardtool.formats.base import DataFile, Findings, Problem
from shardtool.formats.media import MEDIA
from shardtool.formats.protocols import Accompanied
from shardtool.sources.finding import doubts, layout
from shardtool.sources.listing import ListedFile
from shardtool.sources.sniffing import DOCUMENT, Sniffed, extension, sniff
from shardtool.sources.source import SourceChoices
from shardtool.storage import Entry, Storage
from shardtool.storage.backend import Denied, Missing

LOOSE = "files"
_TFRECORD = "tfrecord"
_UNOPENED = Sniffed(None)


class RecognisedFile(NamedTuple):
    listed: ListedFile
    found: Sniffed | DataFile

    @property
    def file(self) -> DataFile:
        """The data file. It is built on demand, because loose files need none and there may be millions."""
        listed, found = self
        if isinstance(found, DataFile):
            return found
        content_hash = listed.shard.hash if listed.shard else ""
        name, packing, fault = found.format or LOOSE, found.compression, found.fault
        return DataFile(listed.entry, name, packing, hash=content_hash, fault=fault, head_hash=found.head_hash)


Groups = dict[str, list[RecognisedFile]]


def by_format(files: list[ListedFile], choices: SourceChoices, storage: Storage, findings: Findings) -> Groups:
    """Files that are in no group are not data, and are counted as ignored."""
    if choices.format == LOOSE:
        return {LOOSE: [RecognisedFile(file, _UNOPENED) for file in files]} if files else {}
    groups: Groups = defaultdict(list)
    files = files if choices.format else _claim_accompanied(files, storage, groups)
    total = len(files) + sum(map(len, groups.values()))
    kinds = [file.extension for file in files]
    named = [file.format_by_name for file in files]
    chosen = _chosen(files, choices.format)
    fields = _fields_of_loose(files, named, kinds) if not (groups or chosen) else None
    if fields is None and (groups or any(named)):
        hidden = dict.fromkeys(filter(layout.is_bookkeeping, files))
        files = [file for file in files if file not in hidden]
        findings.problems += layout.hidden_shard_problems(list(hidden), files)

    def identify(file: ListedFile) -> Sniffed:
        url, kind, usual = file.entry.url, file.extension, file.format_by_name
        is_field = fields is not None and (not usual or url in fields)
        if file not in chosen and (kind in MEDIA or is_field):
            return _UNOPENED
        try:
            sniffed = sniff(storage, file.entry)
        except (Missing, PermissionError, Unreadable) as error:
            fault = (
                getattr(error, "cause", None) or getattr(error, "strerror", None) or "it is gone or is a broken link"
            )
            return Sniffed(choices.format if file in chosen else usual, fault=fault)
        if file in chosen and sniffed.format in (None, "csv", "jsonl"):
            return sniffed._replace(format=choices.format)
        if sniffed.format is None and doubts.is_tfrecord(url, sniffed.head):
            return sniffed._replace(format=_TFRECORD)
        if sniffed.format is None and file.named and sniffed.is_delimited and len(files) == 1:
            if not choices.csv_options.keys() - {"encoding"} and doubts.is_prose(sniffed.text):
                findings.problems.append(doubts.prose_problem(file))
                return sniffed._replace(format="lines")
            return sniffed._replace(format="csv")
        return sniffed._replace(head=b"")

    remote = any(not urls.is_local(file.entry.url) for file in files[:1] + files[-1:])
    identified = in_threads(identify, files) if remote and fields is None else map(identify, files)
    for file, sniffed in zip(files, identified, strict=True):
        if sniffed.format != DOCUMENT:
            groups[sniffed.format or LOOSE].append(RecognisedFile(file, sniffed))
    if records := groups.pop(_TFRECORD, None):
        findings.problems.append(
            doubts.tfrecord_problem([each.listed for each in records], records[0].file.compression)
        )
        return {LOOSE: records}
    if fields is None and LOOSE in groups:
        _sort_out_strays(groups, findings, storage)
    if ignored := total - sum(map(len, groups.values())):
        findings.ignore(layout.NOT_DATA, ignored)
    return {name: members for name, members in groups.items() if members}


def _claim_accompanied(files: list[ListedFile], storage: Storage, groups: Groups) -> list[ListedFile]:
    """Adds the data files that another file describes to their groups, and returns the rest."""
    claimed: set[str] = set()
    for each in (each for each in FORMATS.values() if each.companion):
        fits = re.compile(rf"/(?:{each.companion})$").search
        companions = [file for file in files if fits(file.name_path)] or _unlisted_companions(files, each, storage)
        listed = {file.entry.url: file for file in [*files, *companions]} if companions else {}
        entries = {url: file.entry for url, file in listed.items()}
        for companion in sorted(companions, key=lambda file: file.name_path.count("/")):
            if companion.entry.url in claimed or companion.shard:
                continue
            for file in (
                cast(Accompanied, format_named(each.name)).described_by(companion.entry, entries, storage) or ()
            ):
                claimed.update(entry.url for entry in file.entries)
                groups[each.name].append(RecognisedFile(listed.get(file.entry.url, companion), file))
    return [file for file in files if file.entry.url not in claimed] if claimed else files


def _unlisted_companions(files: list[ListedFile], format: Format, storage: Storage) -> list[ListedFile]:
    """Find the companions of data files that were named alone, or picked by a pattern such as `*.bin`."""
    if format.companion_endings is None:
        return []
    ending, other = format.companion_endings
    data = [file for file in files if file.name_path.endswith(ending) and not file.entry.member]

    def beside(file: ListedFile) -> Entry | None:
        with contextlib.suppress(Denied):  # A role that may not list is told so of any name that does not exist.
            return storage.stat(urls.join(urls.parent(file.entry.url), file.name.removesuffix(ending) + other))
        return None

    found = in_threads(beside, data) if data and beside(data[0]) else []
    return [ListedFile(entry, file.root) for file, entry in zip(data, found, strict=False) if entry]


def _chosen(files: list[ListedFile], name: str | None) -> set[ListedFile]:
    """The files that --read-as speaks of: those that the user named, and those that have no other plain meaning."""
    if name is None:
        return set()

    def fits(file: ListedFile) -> bool:
        kind, usual = file.extension, file.format_by_name
        if name == "npy":
            return kind == "npy"
        return usual == name or kind in doubts.TEXT or not (usual or kind in MEDIA or layout.is_note(file))

    fitting = {file for file in files if file.named or fits(file)}
    return fitting or {file for file in files if name != "npy" and file.extension not in MEDIA}


def _fields_of_loose(files: list[ListedFile], named: list[str | None], kinds: list[str]) -> set[str] | None:
    """The URLs of the tables that are fields of loose samples, as 1.json is beside 1.jpg. None among shards.

    Any other table among loose files stands out, since it usually holds the labels.
    """
    if not set(named).isdisjoint(("tar", "parquet", "arrow")):
        return None
    tables = [file for file, name in zip(files, named, strict=True) if name]
    has_media = any(kind in MEDIA for kind in kinds)
    if not tables:
        return set() if has_media else None
    stems = Counter(file.stem for file in files)
    plain = {file.stem for file, name in zip(files, named, strict=True) if not name}
    if not has_media and not any(file.stem in plain and file.extension == "json" for file in tables):
        return None
    # A sample's files may also lie in parallel folders, or have two extensions.
    media = {_first_word(file) for file, kind in zip(files, kinds, strict=True) if kind in MEDIA}
    fields = {file.entry.url for file in tables if stems[file.stem] > 1 or _first_word(file) in media}
    paired = {extension(url) for url in fields} & {"json"}
    folders = {url.rpartition("/")[0] for url in fields}
    return fields | {
        file.entry.url for file in tables if file.extension in paired and file.name_path.rpartition("/")[0] in folders
    }


def _first_word(file: ListedFile) -> str:
    return file.name.partition(".")[0]


def _sort_out_strays(groups: Groups, findings: Findings, storage: Storage) -> None:
    strays = [each.listed for each in groups[LOOSE]]
    is_alone = len(strays) == len(groups) == 1 and strays[0].named
    refused = {file for file in strays if is_alone or file.extension in doubts.UNSUPPORTED}
    findings.problems += [doubts.unsupported_problem(file) for file in strays if file in refused]
    if len(groups) > 1:
        shards = [each.listed for name, members in groups.items() if name != LOOSE for each in members]
        notes = {file for file in strays if layout.is_bookkeeping(file) or layout.is_note(file)}
        texts = [file for file in strays if file in notes and file.extension == "txt"]
        left_out = refused | notes if len(texts) <= len(shards) else refused
        groups[LOOSE] = [each for each in groups[LOOSE] if each.listed not in left_out]
        findings.problems += doubts.text_problems([file for file in texts if file in left_out], shards, storage)


def with_constants(members: Sequence[RecognisedFile]) -> list[DataFile]:
    constants = layout.hive_constants([each.listed for each in members])
    return [dataclasses.replace(each.file, constants=values) for each, values in zip(members, constants, strict=True)]


def mixture(groups: Groups, advice: str = "") -> Problem:
    choices = []
    for name, members in groups.items():
        others = [each.listed for other, group in groups.items() if other != name for each in group]
        example = _pattern(members, others) or f"name them, such as {members[0].listed.entry.url}"
        choices.append(f"{len(members):,} {'loose' if name == LOOSE else name} ({example})")
    odd_one = min(groups.values(), key=len)[0].listed.entry.url
    message = f"The files have mixed formats, {odd_one} among them. {advice or 'Pick'} one kind: {'; '.join(choices)}."
    return Problem(odd_one, message, code="mixed")


def _pattern(members: list[RecognisedFile], others: list[ListedFile]) -> str | None:
    """A pattern that matches all of these files and none of the others, if there is a simple one."""
    endings = sorted(
        {
            ".".join(urls.name(each.listed.entry.url).split(".")[1:][-2 if each.file.compression else -1 :])
            for each in members
        }
    )
    if "" in endings or len(endings) > 8 or members[0].listed.entry.member:
        return None
    rivals = [file for file in others if file.name_path.endswith(tuple(f".{each}" for each in endings))]
    depths = {each.listed.path.count("/") for each in members}
    if rivals and (len(depths) > 1 or any(file.path.count("/") in depths for file in rivals)):
        return None
    folder = "*/" * max(depths) if rivals else "**/" if any(depths) else ""
    ending = endings[0] if len(endings) == 1 else f"{{{','.join(endings)}}}"
    return f"'{members[0].listed.root}/{folder}*.{ending}'"
