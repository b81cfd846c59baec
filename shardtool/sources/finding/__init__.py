"""Deciding what the user's locations stand for. `find` takes their listing through these modules in turn:

    archives      replaces each zip archive by its files
    other_tools   refuses layouts that would give wrong samples if they were read as plain files
    skipping      drops the files that are not data
    splits        divides the rest into splits, each of which then goes on alone
    recognition   sorts the files by their formats
    loose         makes samples of loose files, with `grouping` and `classes`
    embedding     joins tables to the media that they name
    repeats       looks for shards that are missing or doubled

Each reports its doubts through a `Search`, and goes on with the likeliest reading.
"""

import dataclasses
from collections.abc import Sequence

from shardtool.core import limits, urls
from shardtool.core.errors import BadInput, UsageError
from shardtool.documents import codec
from shardtool.documents.dataset import shared_classes
from shardtool.documents.index import INDEX_NAME, Index
from shardtool.formats import FORMATS, KINDS
from shardtool.formats.base import Findings
from shardtool.formats.media import media_kind
from shardtool.sources import meaning
from shardtool.sources.finding import archives, classes, loose, other_tools, recognition, repeats, skipping, splits
from shardtool.sources.finding.search import Search
from shardtool.sources.listing import ListedFile, Listing, list_files
from shardtool.sources.sniffing import as_text
from shardtool.sources.source import LOOSE, Source, SourceChoices, refuse_fatal, settled
from shardtool.storage import Storage

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")  # of an imagefolder or audiofolder
_HEAD_BYTES = 2**20


def sole_index(listing: Listing, locations: Sequence[str]) -> tuple[Index, str] | None:
    """The index and its root, if one indexed dataset is all that was named."""
    return listing.indexes[0] if len(locations) == len(listing.indexes) == 1 else None


def find(
    locations: Sequence[str], storage: Storage, listing: Listing | None = None, choices: SourceChoices | None = None
) -> Source:
    listing = archives.unpacked(listing or list_files(locations, storage), storage)
    choices = choices or SourceChoices()
    if indexed := sole_index(listing, locations):
        choices = dataclasses.replace(choices, accept=choices.accept.union(indexed[0].accepted))
    search = Search(listing, choices, storage, Findings(problems=list(listing.problems)))
    other_tools.check(search)
    search.declared_splits = splits.declared(search)
    files = skipping.data_files(search)
    source = _divided(search, files) if files else None
    if source is None:
        refuse_fatal(settled(search.findings.problems, choices.accept))
        wanted = "table for --embed" if choices.embed else "data files, and so no samples"
        raise BadInput(f"{locations[0]} holds no {wanted}. Check the path.")
    repeats.check_copies(search, [file for file in source.files if file.format not in (LOOSE, "embedded")])
    for each in (source, *source.splits.values()):
        each.accept |= choices.accept
        each.findings.problems = settled(each.findings.problems, each.accept)
    for split in source.splits.values():  # Each becomes a dataset, which records what was accepted for all.
        split.findings.problems += [each for each in source.findings.problems if each.acceptable and not each.fatal]
    return source


def _divided(search: Search, files: list[ListedFile]) -> Source | None:
    division = splits.of_source(search, files)
    if not division.splits:
        source = _dataset(search, files)
        return source and classes.with_one_list(search, {"": source})[""]
    found = {name: source for name, split in division.splits.items() if (source := _split(search, split))}
    if not found:
        return None
    found = classes.with_one_list(search, found)
    splits.check_rest(search, division, found)
    classes.check_label_names(search, found)
    first, data = next(iter(found.values())), [file for each in found.values() for file in each.files]
    summary = f"{len(found):,} splits, each a dataset of its own: {', '.join(found)}"
    names = max((each.classes for each in found.values()), key=len)
    return Source(first.format, data, first.root, search.listing, search.findings, summary, names, splits=found)


def _split(whole: Search, split: splits.Split) -> Source | None:
    index = next((file.entry for file in split.files if file.name == INDEX_NAME), None)
    if index and not index.member and codec.kind_of(whole.storage, index) == "index":  # `reshard` wrote this split.
        dataset = find([urls.parent(index.url)], whole.storage, choices=dataclasses.replace(whole.choices, classes=()))
        return dataclasses.replace(dataset, pattern=split.pattern)
    source = _dataset(search := whole.for_part(), split.files)
    splits.check_nesting(search, split)
    return source and dataclasses.replace(source, pattern=split.pattern)


def _dataset(search: Search, files: list[ListedFile]) -> Source | None:
    """Tables are joined to their media for --embed, and in a folder of media that has a metadata file."""
    if search.choices.embed:
        source = _by_format(search, files)
        return source and (_with_media(search, source, []) or source)
    tables = [file for file in files if file.name in _METADATA]
    media = [file for file in files if not file.format_by_name] if tables else []
    is_media_folder = any(media_kind(file.entry.url) for file in media) and len(tables) + len(media) == len(files)
    if is_media_folder and search.choices.format is None and any(_may_name_files(search, each) for each in tables):
        trial = search.for_part()  # Its findings do not count if the tables turn out to name no files.
        if (source := _by_format(trial, tables)) and (source := _with_media(trial, source, media)):
            search.findings.add(trial.findings)
            return dataclasses.replace(source, findings=search.findings)
    return _by_format(search, files)


def _may_name_files(search: Search, table: ListedFile) -> bool:
    return table.extension == "parquet" or "file_name" in as_text(search.storage.read(table.entry, 0, _HEAD_BYTES))


def _with_media(search: Search, tables: Source, media: list[ListedFile]) -> Source | None:
    from shardtool.sources.finding.embedding import with_media  # It loads pyarrow.

    if KINDS[tables.format] == "tar":
        raise UsageError(f"--embed needs a table, but {tables.root} is read as {tables.summary}. Leave it out.")
    try:
        return with_media(search, tables, media)
    except BadInput as error:
        # An earlier problem may be its cause. One that is accepted stops nothing, though, so it does not count.
        if not any(problem.fatal for problem in settled(search.findings.problems, search.choices.accept)):
            search.refuse(tables.files[0].name, str(error), "invalid")
        return tables


def _by_format(search: Search, files: list[ListedFile]) -> Source | None:
    if not (group := recognition.main_group(search, files)):
        return None
    root = urls.common_folder(file.root for file in files)
    if group.format == LOOSE:
        if root is None:
            raise BadInput("Loose files must all lie in one store. Reshard each store by itself first.")
        return loose.source_of(search, group.files, root)
    if (count := len(group.files)) > limits.SHARDS:
        raise BadInput(f"There are {count:,} files, over the limit of {limits.SHARDS:,}. Reshard them in parts.")
    repeats.check_names(search, group.files, group.format)
    other_tools.check_sides(search, group.files)
    located = meaning.indexes_of(search.listing, search.storage)
    search.findings.problems += meaning.meaning_problems([meaning.Part.of(at, index, at) for index, at in located])
    indexes = [index for index, _ in located]
    summary, names = FORMATS[group.format].summary, shared_classes([index.classes for index in indexes])
    return Source(group.format, group.shards, root, search.listing, search.findings, summary, names, indexes=indexes)
