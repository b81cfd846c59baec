"""Choosing the samples that `--show` prints and that `--html` draws."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from shardtool.core import urls
from shardtool.core.errors import Error
from shardtool.core.samples import Sample
from shardtool.documents.dataset import Dataset, Shard
from shardtool.formats.base import DataFile, Problem, ReadSettings
from shardtool.formats.tar.headers import BLOCK, packing_of
from shardtool.inspection import media
from shardtool.inspection.estimating import Tally, identified
from shardtool.inspection.results import ShownSample, StepSample
from shardtool.inspection.shortening import blobs_in, shortened_fields
from shardtool.inspection.texts import Decode, decoder_of, texts_of, with_only
from shardtool.sources.listing import side_files
from shardtool.sources.meaning import index_in
from shardtool.sources.source import LOOSE, Source
from shardtool.storage import Entry, Storage

MOST_DRAWN = 96
_MOST_FAILURES = 3
_MOST_FETCHED = 32 * 2**20  # A larger tar is taken to be regular, where any of its samples will do.


def portions(count: int, sizes: Sequence[int]) -> list[int]:
    """Share `count` among parts of these sizes, as evenly as the sizes allow."""
    shares = [0] * len(sizes)
    for done, part in enumerate(sorted(range(len(sizes)), key=lambda part: (sizes[part], -part))):
        shares[part] = min(sizes[part], count // (len(sizes) - done))
        count -= shares[part]
    return shares


def _name_in(source: Source, url: str) -> str:
    return str((source.root and urls.relative(url, source.root)) or urls.name(url))


class Sampler:
    """Collects samples in their short form. A file that cannot be read becomes a problem."""

    def __init__(self, count: int, storage: Storage, with_thumbnails: bool, with_texts: bool) -> None:
        self.count = count
        self.found: list[tuple[ShownSample, media.Thumbnail | None]] = []
        self.caption = ""  # says which samples these are
        self.problems: list[Problem] = []
        self.notes: list[Problem] = []
        self.files: list[DataFile] = []  # those that the samples are from
        self._storage = storage
        self._with_thumbnails = with_thumbnails
        self._with_texts = with_texts

    def of_files(self, source: Source, tally: Tally, reading: ReadSettings, count: int, split: str = "") -> None:
        """The first samples. Loose files are taken from all over, since the first would all be of one class."""
        if tally.coverage:
            return self._of_uncounted(source, reading, count, split)
        source, surveyed = tally.opened, tally.survey
        reading = dataclasses.replace(reading, schema=surveyed.schema, dialects=surveyed.dialects, thorough=False)
        odd = {problem.file for problem in surveyed.findings.problems}
        spread = source.format == LOOSE
        total = sum(len(file.loose) for file in source.files) if spread else surveyed.rows
        count = min(count, total)
        wanted = [n * total // count if spread else n for n in range(count)]
        first = 0
        for file, description in zip(source.files, surveyed.descriptions, strict=True):
            if not wanted or first > wanted[-1]:
                break
            stop = first + (len(file.loose) or (description.rows if description else 0))
            rows = [row - first for row in wanted if first <= row < stop]
            # Checking a hash would read the whole file.
            found = self._read(dataclasses.replace(file, hash=""), reading, rows, file.name not in odd)
            for row, sample in found.items():
                url = file.loose[row].files[0][1].url if spread else file.entry.url
                place = None if spread else row + (file.details.first_row if file.format == "embedded" else 0)
                self._add(sample, source.classes, file=_name_in(source, url), row=place, split=split or None)
            first = stop
        return None

    def _of_uncounted(self, source: Source, reading: ReadSettings, count: int, split: str) -> None:
        """A tar is taken to be regular, since only all of it could tell otherwise."""
        for file in source.files:
            if count <= 0 or len(self.problems) >= _MOST_FAILURES:
                break
            file = dataclasses.replace(identified(self._storage, file), hash="")
            found = self._read(file, reading, range(count), is_regular=True)
            for row, sample in found.items():
                self._add(sample, source.classes, file=_name_in(source, file.entry.url), row=row, split=split or None)
            count -= len(found)

    def of_dataset(
        self, dataset: Dataset, /, root: str, count: int, classes: Sequence[str] = (), **origin: Any
    ) -> None:
        """The first samples."""
        decode = self._decoder(dataset, root) if count else None
        for shard in dataset.shards:
            if count <= 0:
                break
            is_dear = shard.bytes > _MOST_FETCHED and not urls.is_local(root)
            found = self._read_shard(dataset, root, shard, range(min(count, shard.rows)), seems_regular=is_dear)
            for row, sample in found.items():
                self._add(sample, classes, file=shard.path, row=row, texts=texts_of(sample, decode), **origin)
            count -= len(found)

    def of_step(self, datasets: Sequence[Dataset], url: str, samples: Sequence[StepSample]) -> None:
        """The samples are read shard by shard, and then put back in the order of the step."""
        places: dict[tuple[int, str], list[int]] = defaultdict(list)
        for place, each in enumerate(samples):
            places[each.dataset, each.shard].append(place)
        found = {}
        for number in sorted({each.dataset for each in samples}):
            dataset = datasets[number]
            root = dataset.locate(self._storage, url)
            decode, index = self._decoder(dataset, root), index_in(root, self._storage)
            # Another shuffle of samples of one size gives shards of the same names and sizes.
            hashes = {shard.path: shard.hash for shard in index.dataset.shards} if index and index.resharding else {}
            for shard in dataset.shards:
                own = {place: samples[place] for place in places.get((number, shard.path), ())}
                is_rewritten = hashes.get(shard.path, shard.hash) != shard.hash
                read = self._read_shard(dataset, root, shard, [each.row for each in own.values()], is_rewritten)
                for place, each in own.items():
                    if each.row in read:
                        sample = with_only(read[each.row], each.origins)
                        facts = {name: getattr(each, name) for name in ("row", "rank", "dataset", "padding", "origins")}
                        facts |= {"file": each.shard, "texts": texts_of(sample, decode)}
                        found[place] = self._shortened(sample, (), place, **facts)
        self.found += [found[place] for place in sorted(found)]

    def _decoder(self, dataset: Dataset, root: str) -> Decode | None:
        try:
            return decoder_of(dataset, root, self._storage) if self._with_texts else None
        except Error as error:
            self.notes.append(Problem.note(root, error.fault, "Its tokens are not shown as text."))
            return None

    def _add(self, sample: Sample, classes: Sequence[str], **origin: Any) -> None:
        self.found.append(self._shortened(sample, classes, len(self.found), **origin))

    def _shortened(
        self, sample: Sample, classes: Sequence[str], place: int, **origin: Any
    ) -> tuple[ShownSample, media.Thumbnail | None]:
        blobs = blobs_in(sample) if self._with_thumbnails and place < MOST_DRAWN else iter(())
        thumbnail = next(filter(None, map(media.thumbnail, blobs)), None)
        return ShownSample(fields=shortened_fields(sample, classes), **origin), thumbnail

    def _read_shard(
        self,
        dataset: Dataset,
        root: str,
        shard: Shard,
        rows: Sequence[int],
        is_rewritten: bool = False,
        seems_regular: bool = False,
    ) -> dict[int, Sample]:
        from shardtool.formats.tables.schemas import decode_schema

        if not rows or len(self.problems) >= _MOST_FAILURES:
            return {}
        url = urls.join(root, shard.path)
        entry = self._storage.stat(url)
        if entry is None or entry.size != shard.bytes or is_rewritten:
            fault = "has changed" if entry else "is missing"
            self.problems.append(Problem(url, f"{url} {fault}.", "Its samples are not shown.", code="missing"))
            return {}
        packing = packing_of(self._storage.read(entry, 0, BLOCK))
        file = DataFile(entry, dataset.format, packing, shard.constants or {}, shard=shard)
        schema = decode_schema(dataset.schema) if dataset.schema else None
        # Only the tars that `reshard` wrote are known to be regular.
        is_regular = seems_regular or dataset.arrangement != "source"
        found = self._read(file, ReadSettings(self._storage, dataset.csv_options, schema), rows, is_regular)
        if dataset.columns is not None:
            kept = {*dataset.columns, "__key__"}
            found = {row: {name: each[name] for name in each if name in kept} for row, each in found.items()}
        for side in side_files(dataset.annotations, root, dataset.shards.index(shard)):
            beside = DataFile(self._storage.stat(side.url) or Entry(side.url, 1), "parquet")
            for row, values in self._read(beside, ReadSettings(self._storage), list(found), True).items():
                found[row] |= {name: values[name] for name in side.columns}
        return found

    def _read(self, file: DataFile, reading: ReadSettings, rows: Sequence[int], is_regular: bool) -> dict[int, Sample]:
        from shardtool.inspection.peeking import read_rows  # It loads pyarrow, which a plain `inspect` may not need.

        self.files += [file] if rows else []
        try:
            return read_rows(file, reading, rows, is_regular) if rows and len(self.problems) < _MOST_FAILURES else {}
        except Error as error:
            self.problems.append(Problem(file.name, error.fault, "Its samples are not shown.", code="damaged"))
            return {}
