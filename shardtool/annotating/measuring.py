"""`--measure`: the duration, width and height of each sample's media."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardtool.annotating.annotator import Pairs, ShardByShard, check_chosen
from shardtool.annotating.spill import Dealt
from shardtool.annotating.target import Target
from shardtool.annotating.work import Work
from shardtool.core.errors import BadInput
from shardtool.core.samples import FILE, KEY, ROW, Sample
from shardtool.engines import Report
from shardtool.formats.measuring import MEASURED, QUANTITIES, Unmeasurable, kind_of, measure
from shardtool.formats.media import media_kind

_NULLS_ADVICE = "Mend it, or pass --accept missing to give such samples nulls, which `plan --where` can leave out."


class _File(NamedTuple):
    data: bytes
    named: str | None  # its kind by its name
    seen: str | None  # its kind by its first bytes


@dataclass(frozen=True)
class Measurer:
    column: str | None
    columns: Pairs
    takes_missing: bool

    def identity(self, target: Target) -> Any:
        return "measure", self.column, self.columns

    def rows(self, target: Target, work: Work) -> Dealt:
        check_chosen((old for _, old in self.columns), QUANTITIES, "--measure")
        check_chosen(filter(None, [self.column]), target.names, "The dataset")
        return ShardByShard("Measuring", self._results, self.columns).rows(target, work)

    def _results(self, target: Target, shard: int, report: Report) -> Iterator[Sample | None]:
        row, seen = 0, defaultdict[str, Counter[str | None]](Counter)
        is_annotation = any(self.column in each.columns for each in target.dataset.annotations)
        for samples in target.samples(shard, report, annotated=is_annotation):
            records = samples.records()
            files = [_files_in({self.column: each.get(self.column)} if self.column else each) for each in records]
            for name, file in (pair for each in files for pair in each.items()):
                seen[name][file.seen] += 1
            usual = {name: kinds.most_common(1)[0][0] for name, kinds in seen.items()}
            for record, own in zip(records, files, strict=True):
                try:
                    yield _measured(_media_among(own, usual, self.column or ", ".join(record)))
                except Unmeasurable as error:
                    if not self.takes_missing:
                        raise BadInput(f"{_where(target, shard, row, record)}: {error}.", _NULLS_ADVICE) from None
                    yield None
                except BadInput as error:
                    raise BadInput(f"{_where(target, shard, row, record)}: {error}") from None
                row += 1


def check_images(sample: Sample) -> Sample:
    """For `reshard --map shardtool:check_images`, which then takes a sample with a damaged image for a bad one."""
    for name, file in _files_in(sample).items():
        if (file.named or file.seen) == "image":
            try:
                _measured({name: (file.data, "image")})
            except Unmeasurable as error:
                raise BadInput(str(error)) from None
    return sample


def _where(target: Target, shard: int, row: int, record: Sample) -> str:
    where = target.where(target.starts[shard] + row) + (f" ({record[KEY]!s:.200})" if KEY in record else "")
    if not target.dataset.origins:
        return where
    (origin,) = target.columns(shard, [FILE, ROW]).slice(row, 1).to_pylist()
    return f"{where}, from {origin[FILE]!s:.300} row {origin[ROW]!s:.100}"


def _files_in(sample: Sample) -> dict[str, _File]:
    files = {}
    for name, value in sample.items():
        is_struct = isinstance(value, dict) and "bytes" in value  # `datasets` stores media so.
        data, path = (value["bytes"], str(value.get("path"))) if is_struct else (value, f"_.{name}")
        if isinstance(data, bytes) and (named := media_kind(path)) in (*MEASURED, None):
            files[name] = _File(data, named, kind_of(data))
    return files


def _media_among(
    files: Mapping[str, _File], usual: Mapping[str, str | None], names: str
) -> dict[str, tuple[bytes, str]]:
    """The bytes and kind of each medium. Any bytes may begin like an MP3 by chance, so a column's usual kind counts."""
    expected = {name: kind for name, each in files.items() if (kind := each.named or usual[name])}
    if not (kinds := expected or {name: each.seen for name, each in files.items() if each.seen}):
        raise Unmeasurable(f"there is no image, audio or video that can be read in {names:.200}")
    return {name: (files[name].data, files[name].seen or kind) for name, kind in kinds.items()}


def _measured(media: Mapping[str, tuple[bytes, str]]) -> Sample:
    found: Sample = {}
    sources: dict[str, str] = {}
    for name, (data, kind) in media.items():
        try:
            measured = measure(data, kind)
        except Unmeasurable as error:
            raise Unmeasurable(f"{name!r} cannot be read as {kind} ({error})") from None
        for quantity, value in measured.items():
            if found.setdefault(quantity, value) != value:
                raise BadInput(
                    f"{sources[quantity]!r} and {name!r} differ in their {quantity}. Choose one with --media-column."
                )
            sources[quantity] = name
    return found
