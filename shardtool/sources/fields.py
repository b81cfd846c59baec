"""What shows only once the fields of all files are known."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from shardtool.core.errors import BadInput
from shardtool.formats import format_named
from shardtool.formats.base import Findings, Problem, ReadSettings, RecordKind
from shardtool.formats.media import MEDIA
from shardtool.formats.opening import OpenFile
from shardtool.sources.source import Source

_COLUMNS_LISTED = 3
_IDENTIFIER = re.compile(r"(?i)(^|_)(id|key)(_|$)")  # Records of any kind have one.


def field_problems(source: Source, findings: Findings) -> Iterator[Problem]:
    yield from sorted(findings.path_columns.values(), key=lambda problem: not problem.fatal)[:_COLUMNS_LISTED]
    if source.format != "files":
        yield from itertools.islice(_kind_problems(source, findings.kinds), 1)
    if source.format == "tar" and not source.files[0].hash:
        yield from _dotted_name_problems(source, findings)


def _kind_problems(source: Source, kinds: list[RecordKind]) -> Iterator[Problem]:
    """Two files hold different kinds of record if they share few fields, and each always has some of its own."""

    def sorts(fields: frozenset[str]) -> set[str]:
        """In a tar, `png` is the same field as `jpg`."""
        return {MEDIA.get(name, name) for name in fields} if source.format == "tar" else set(fields)

    for first, second in itertools.combinations(sorted(kinds, key=lambda kind: kind.file), 2):
        ours, theirs = sorts(first.fields), sorts(second.fields)
        have_own = sorts(first.required) - theirs and sorts(second.required) - ours
        shared = [name for name in ours & theirs if not _IDENTIFIER.search(name)]
        if have_own and 3 * len(shared) < len(ours | theirs):
            fields = [", ".join(sorted(each.required)) for each in (second, first)]
            header = " If the files have no header, pass --csv-option header=false." if source.format == "csv" else ""
            message = (
                f"Its records have the fields {fields[0]:.200}, but those of {first.file} have {fields[1]:.200}. "
                f"Name the files of one kind, or join the two first.{header}"
            )
            yield Problem.doubt(second.file, message, "mix them", "mixed")


def _dotted_name_problems(source: Source, findings: Findings) -> Iterator[Problem]:
    counts = {name: field.samples for name, field in findings.fields.items()}
    dotted = [name for name in counts if "." in name]
    # Fields that are really parts of keys are more than the samples that have any one of them.
    unique = [name for name in dotted if counts[name] == 1 or (name[0].isdigit() and len(dotted) > counts[name])]
    if len(unique) > 2 and len(unique) > 0.8 * len(counts):
        message = (
            f"Nearly every field name is unique, or is in few samples, such as {unique[0]!r}. A key ends at the first "
            "dot, so files with dots in their names have merged into one sample. Unpack the tar and reshard the folder."
        )
        yield Problem.doubt(source.files[0].name, message, "keep webdataset's grouping", "ambiguous")


def label_problems(splits: Mapping[str, Source], reading: ReadSettings) -> Iterator[Problem]:
    """Splits whose tables give a number different class names. Within a split, the survey refuses that."""
    seen: dict[str, tuple[str, Any]] = {}
    for file in (split.files[0] for split in splits.values() if split.format in ("parquet", "arrow")):
        from shardtool.formats.tables.labels import features_of, label_lists

        features = {}
        with contextlib.suppress(BadInput), OpenFile(file, reading) as source:  # The survey reports any damage.
            features = features_of(format_named(file.format).schema_of(source))  # type: ignore[attr-defined]
        for column, names in label_lists(features):
            other, known = seen.setdefault(column, (file.name, names))
            if known != names:
                message = (
                    f"The column {column!r} has the labels {names!s:.80}, but {known!s:.80} in {other}, so one number "
                    "would mean two classes. Rewrite one of them to match."
                )
                yield Problem.doubt(file.name, message, "keep each split's own", "classes")
