"""Deciding what the user's locations stand for: their splits, and how the files of each are read."""

import contextlib
import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence

from shardtool.core import limits, urls
from shardtool.core.errors import BadInput, UsageError
from shardtool.documents import codec
from shardtool.documents.index import INDEX_NAME, Index
from shardtool.formats import FORMATS, KINDS, format_named
from shardtool.formats.base import DataFile, Findings, Problem, ReadSettings
from shardtool.formats.media import media_kind
from shardtool.formats.opening import OpenFile
from shardtool.sources import meaning
from shardtool.sources.finding import archives, classes, doubts, layout, recognition, repeats, siblings, side_files
from shardtool.sources.finding.pairing import is_part_name
from shardtool.sources.finding.recognition import LOOSE, Groups
from shardtool.sources.finding.splits import Division, Split, divide
from shardtool.sources.finding.trees import read_tree
from shardtool.sources.listing import ListedFile, Listing, list_files
from shardtool.sources.source import Source, SourceChoices, refuse_fatal, settled, split_patterns
from shardtool.sources.split_names import different_splits, split_word
from shardtool.storage import Storage

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")  # of an imagefolder or audiofolder
_MAY_BE_EMPTY = ("jsonl", "csv", "lines")  # In any other format, a file of no bytes is damaged.
_HEAD_BYTES = 2**20
_LARGEST_GLANCE = 16 * 2**20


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
    finder = _Finder(listing, choices, storage)
    source = finder.source()
    if source is None:
        refuse_fatal(settled(finder.findings.problems, choices.accept))
        wanted = "table for --embed" if finder.choices.embed else "data files, and so no samples"
        raise BadInput(f"{locations[0]} holds no {wanted}. Check the path.")
    for each in (source, *source.splits.values()):
        each.accept |= choices.accept
        each.findings.problems = settled(each.findings.problems, each.accept)
    for split in source.splits.values():  # Each becomes a dataset, which records what was accepted for all.
        split.findings.problems += [each for each in source.findings.problems if each.acceptable and not each.fatal]
    return source


class _Finder:
    def __init__(self, listing: Listing, choices: SourceChoices, storage: Storage) -> None:
        self.choices = choices
        self.findings = Findings(problems=[*listing.problems, *side_files.problems_of(listing.files, storage)])
        self._listing = listing
        self._storage = storage
        self._reading = ReadSettings(storage, choices.csv_options)
        self._declared = side_files.declared_splits(listing.files, storage)

    def source(self) -> Source | None:
        listing, findings = self._listing, self.findings
        files = side_files.without_extras(listing.files, self._storage, findings.problems)
        files = layout.without_repeats([file for file in files if not layout.is_clutter(file)], findings.problems)
        if ignored := len(listing.files) - len(files):
            findings.ignore(layout.NOT_DATA, ignored)
        if self.choices.embed:
            files = self._tables_among(files)
        if not files:
            return None
        whole = set(listing.folders)
        is_whole = all(file.entry.member or (file.root in whole and not file.named) for file in files)
        division = self._divide(files, [file.path for file in files]) if is_whole else Division()
        if division.splits:
            source = self._with_splits(division)
        else:
            is_one_folder = is_whole and len({file.root for file in files} | whole) == 1
            findings.problems += division.doubts if is_one_folder else self._merging_problems(files)
            source = self._dataset(files, findings)
            if source and self.choices.classes:
                source = self._with_given_classes({"": source})[""]
            elif source and source.format == LOOSE and source.classes:
                source = siblings.numbered_as_the_whole(source, self._storage)
        if source:
            shards = [file for file in source.files if file.format not in (LOOSE, "embedded")]
            findings.problems += repeats.copy_problems(shards, self._reading)
        return source

    def _tables_among(self, files: list[ListedFile]) -> list[ListedFile]:
        """With --embed, the other files are there only to be named."""
        is_text = self.choices.format in ("lines", "csv")
        tables = [
            file
            for file in files
            if (file.named and not media_kind(file.entry.url))
            or file.format_by_name
            or (is_text and file.extension == "txt")
        ]
        if all(map(layout.is_bookkeeping, tables)):  # The underscore only sorts them before the media.
            return [dataclasses.replace(file, is_wanted=True) for file in tables]
        return tables

    def _divide(self, files: list[ListedFile], paths: list[str]) -> Division:
        unnamed = sum(not file.format_by_name and not layout.is_note(file) for file in files)
        shards = sum(bool(file.format_by_name) for file in files)
        is_loose = self.choices.format == LOOSE or (self.choices.format is None and unnamed >= shards)
        takes_text = is_loose or self.choices.format is not None
        is_data = [
            not (layout.is_note(file) or (not is_loose and layout.is_bookkeeping(file)))
            or (takes_text and file.extension == "txt")
            for file in files
        ]
        return divide(files, paths, is_data, is_loose, self._declared)

    def _merging_problems(self, files: list[ListedFile]) -> list[Problem]:
        """Files that were named, or picked by a wildcard, make one dataset even if they are of several splits."""
        by_root: dict[str, list[ListedFile]] = defaultdict(list)
        for file in files:
            by_root[file.root].append(file)
        divisions = [self._divide(own, [file.path for file in own]) for own in by_root.values()]
        names = next((list(each.splits) for each in divisions if each.splits), [])
        if len(by_root) > 1:
            together = self._divide(files, [f"{urls.name(file.root)}/{file.path}" for file in files])
            names = names or list(together.splits) or different_splits(list(by_root))
        if not names:
            return [doubt for each in divisions for doubt in each.doubts][:1]
        message = (
            f"The files that you named are of the splits {', '.join(names)}. Name their folder to get a dataset for "
            "each, or name each by itself, in a command of its own."
        )
        return [Problem.doubt(urls.common_folder(by_root) or files[0].root, message, "merge them", "splits")]

    def _with_splits(self, division: Division) -> Source | None:
        findings = self.findings
        found = {name: self._split(split) for name, split in division.splits.items()}
        splits = {name: source for name, source in found.items() if source}
        if not splits:
            return None
        splits = self._with_given_classes(splits) if self.choices.classes else classes.with_one_class_list(splits)
        first = next(iter(splits.values()))
        self._report_rest(division, splits)
        findings.problems += classes.label_problems(splits, self._reading)
        files = [file for each in splits.values() for file in each.files]
        summary = f"{len(splits):,} splits, each a dataset of its own: {', '.join(splits)}"
        all_classes = max((each.classes for each in splits.values()), key=len)
        return Source(first.format, files, first.root, self._listing, findings, summary, all_classes, splits=splits)

    def _report_rest(self, division: Division, splits: dict[str, Source]) -> None:
        """What lies beside the splits, and is no split."""
        findings, data = self.findings, [file for split in division.splits.values() for file in split.files]
        hidden = list(filter(layout.is_bookkeeping, division.rest))
        notes = dict.fromkeys([*hidden, *filter(layout.is_note, division.rest)])
        if division.rest:
            findings.ignore(layout.NOT_DATA, len(division.rest))
        findings.problems += layout.hidden_shard_problems(hidden, data)
        findings.problems += doubts.text_problems(list(notes), data, self._storage)
        if strays := [file.entry.url for file in division.rest if file not in notes]:
            message = (
                f"It belongs to none of the splits {', '.join(splits)} ({len(strays):,} in all). Move it into one, or "
                f"reshard each split by itself: {split_patterns(splits)}."
            )
            findings.problems.append(Problem.doubt(strays[0], message, "leave it out", "splits"))
        for name, split in splits.items():
            if split.format == LOOSE and is_part_name(name) and not split_word(name):
                message = (
                    "It seems to hold parts of another split's samples. If so, name the two folders and pass "
                    "--read-as pairs."
                )
                findings.problems.append(Problem.doubt(split.pattern, message, "make it a split", "ambiguous"))

    def _split(self, split: Split) -> Source | None:
        index = next((file.entry for file in split.files if file.name == INDEX_NAME), None)
        if (
            index and not index.member and codec.kind_of(self._storage, index) == "index"
        ):  # `reshard` wrote these splits
            source: Source | None = find(
                [urls.parent(index.url)], self._storage, choices=dataclasses.replace(self.choices, classes=())
            )
        else:
            source = self._dataset(split.files, Findings())
            inner = self._divide(split.files, [file.path_in_split(file.root) for file in split.files]).splits
            if source and inner:
                message = f"It holds splits of its own: {', '.join(inner)}. Reshard that folder by itself."
                source.findings.problems.append(Problem.doubt(split.pattern, message, "merge them", "splits"))
        return source and dataclasses.replace(source, pattern=split.pattern)

    def _with_given_classes(self, sources: dict[str, Source]) -> dict[str, Source]:
        labelled = {name: each for name, each in sources.items() if each.format == LOOSE and each.classes}
        if not labelled:
            first = next(iter(sources.values()))
            raise UsageError(
                f"--classes numbers class folders, but {first.root} is read as {first.summary}. Leave it out."
            )
        return sources | {name: classes.relabelled(each, self.choices.classes) for name, each in labelled.items()}

    def _dataset(self, files: list[ListedFile], findings: Findings) -> Source | None:
        tables = [file for file in files if file.name in _METADATA]
        media = [file for file in files if not file.format_by_name] if tables else []
        is_media_folder = any(media_kind(file.entry.url) for file in media) and len(tables) + len(media) == len(files)
        if self.choices.embed:
            source = self._as_it_lies(files, findings)
            return source and (self._with_media(source, []) or source)
        if is_media_folder and self.choices.format is None and any(map(self._may_name_files, tables)):
            own = Findings()
            if (source := self._as_it_lies(tables, own)) and (source := self._with_media(source, media)):
                findings.add(source.findings)
                return dataclasses.replace(source, findings=findings)
        return self._as_it_lies(files, findings)

    def _may_name_files(self, table: ListedFile) -> bool:
        if table.extension == "parquet":
            return True
        head = self._storage.read(table.entry, 0, _HEAD_BYTES)
        return "file_name" in head.decode(json.detect_encoding(head), "replace")

    def _with_media(self, tables: Source, media: list[ListedFile]) -> Source | None:
        from shardtool.sources.finding.embedding import with_media

        if KINDS[tables.format] == "tar":
            raise UsageError(f"--embed needs a table, but {tables.root} is read as {tables.summary}. Leave it out.")
        try:
            return with_media(tables, media, self._listing.files, self.choices, self._storage)
        except BadInput as error:
            if not any(problem.fatal for problem in tables.findings.problems):
                tables.findings.problems.append(Problem(tables.files[0].name, str(error)))
            return tables

    def _as_it_lies(self, files: list[ListedFile], findings: Findings) -> Source | None:
        choices, listing = self.choices, self._listing
        groups = recognition.by_format(files, choices, self._storage, findings)
        if not groups:
            return None
        if LOOSE in groups and any(problem.code == "unsupported" for problem in self.findings.problems):
            groups = {LOOSE: groups[LOOSE]}  # The other loader's index is no table, and scanning it would only mislead.
        if len(groups) > 1 and not any(problem.code == "unsupported" for problem in self.findings.problems):
            findings.problems.append(recognition.mixture(groups, self._embedding_advice(groups)))
        name = max(groups, key=lambda name: (name != LOOSE, sum(each.listed.entry.size for each in groups[name])))
        if choices.format not in (None, *groups) and not (choices.read_as == "rows" and KINDS[name] == "table"):
            raise UsageError(
                f"--read-as {choices.read_as} does not fit {groups[name][0].file.name}, which is read as "
                f"{FORMATS[name].title}. Leave it out."
            )
        root = urls.common_folder(file.root for file in files)
        listed = [each.listed for each in groups[name]]
        if name == LOOSE:
            if root is None:
                raise BadInput("Loose files must all lie in one store. Reshard each store by itself first.")
            return read_tree(listed, root, listing, findings, choices, self._storage)
        if len(listed) > limits.SHARDS:
            raise BadInput(
                f"There are {len(listed):,} files, over the limit of {limits.SHARDS:,}. Reshard them in parts."
            )
        findings.problems += [
            *repeats.twin_problems(listed),
            *(repeats.empty_file_problems(listed, self._storage) if name in _MAY_BE_EMPTY else ()),
            *repeats.gap_problems(listed, self._storage),
            *layout.parallel_side_problems(listed),
        ]
        data = [each.file for each in groups[name]] if name == "tar" else recognition.with_constants(groups[name])
        indexes = meaning.indexes_of(listing, self._storage)
        findings.problems += meaning.meaning_problems(
            [meaning.Part.of(folder, index, folder) for index, folder in indexes]
        )
        made = [index for index, _ in indexes]
        return Source(
            name, data, root, listing, findings, FORMATS[name].summary, meaning.shared_classes(made), indexes=made
        )

    def _embedding_advice(self, groups: Groups) -> str:
        """The start of the advice for a table beside media."""
        tables = [members[0].file for name, members in groups.items() if KINDS[name] != "tar"]
        if len(tables) != 1 or not any(media_kind(each.listed.name) for each in groups.get(LOOSE, ())):
            return ""
        column = self._column_of_paths(tables[0])
        wish = f"To read {tables[0].name} with the files that it names" if column else "If the table names the media"
        return f"{wish}, pass --embed {column or 'with its column of paths'}. Or pick"

    def _column_of_paths(self, table: DataFile) -> str | None:
        found = Findings(tolerant=True)
        if table.entry.size <= _LARGEST_GLANCE:
            with contextlib.suppress(BadInput), OpenFile(table, self._reading) as file:
                format_named(table.format).describe(file, found)
        return next(iter(found.path_columns), None)
