"""Building the index of files that were never resharded."""

from typing import TYPE_CHECKING

import msgspec

from shardtool.core import urls
from shardtool.core.errors import BadInput
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.index import Field, Index
from shardtool.formats import FORMATS
from shardtool.formats.base import Findings
from shardtool.formats.labels import complete
from shardtool.sources.label_samples import bytes_for_each_label, thinned
from shardtool.sources.scans import schema_text
from shardtool.sources.source import Source, accepted_among, refuse_fatal, split_patterns
from shardtool.sources.survey import Survey

if TYPE_CHECKING:
    import pyarrow as pa


def check_indexable(source: Source) -> str:
    """Refuse a source that cannot be planned as it is. Returns the dataset's root."""
    if source.splits:
        patterns = split_patterns(source.splits)
        raise BadInput(f"{source.root} holds the splits {', '.join(source.splits)}. Pick one: {patterns}.")
    if member := next((file.entry.member for file in source.files if file.entry.member), None):
        raise BadInput(
            f"{member.archive.url} is a zip archive, not a shard. Unpack it, or use `shardtool reshard` first."
        )
    if not FORMATS[source.format].is_stageable:
        title = FORMATS[source.format].title
        raise BadInput(f"{source.root or ''} holds {title}, not shards. Pack them with `shardtool reshard` first.")
    if source.root is None:
        raise BadInput("The files of one dataset must lie in one store. Join them with `shardtool reshard` first.")
    return source.root


def fields_of(findings: Findings, schema: "pa.Schema | None", rows: int) -> dict[str, Field]:
    if schema is None:
        return dict(sorted(findings.fields.items()))
    # A file's footer does not count the values of each column, so every row is then taken to have one.
    return {
        column.name: msgspec.structs.replace(
            findings.fields.get(column.name, Field(samples=0 if findings.fields else rows)), type=str(column.type)
        )
        for column in schema
    }


def index_of(source: Source, surveyed: Survey, csv_options: dict[str, str]) -> Index:
    """Build the index from a thorough survey. Its dataset's root is absolute."""
    root = check_indexable(source)
    refuse_fatal(surveyed.findings.problems)
    shards, spacing = [], bytes_for_each_label(len(source.files), source.bytes)
    for file, description in zip(source.files, surveyed.descriptions, strict=True):
        path = urls.reference(file.entry.url, root) or ""
        if path.encode(errors="replace").decode() != path:
            raise BadInput(f"The name of {file.name!r} is not UTF-8. Rename the file, or use `shardtool reshard`.")
        if description and description.rows:
            shards.append(
                Shard(
                    path=path,
                    bytes=file.entry.size,
                    rows=description.rows,
                    hash=description.hash,
                    version=description.version,
                    staged_bytes=description.staged_bytes,
                    labels=description.labels and thinned(description.labels, file.entry.size / spacing),
                    constants=dict(file.constants) or None,
                    dialect=description.dialect,
                )
            )
    dataset = Dataset(
        root=str(root),
        format=source.format,  # type: ignore[arg-type]
        arrangement="source",
        schema=schema_text(surveyed.schema),
        csv_options=csv_options if source.format == "csv" else {},
        shards=shards,
    )
    return Index(
        samples=dataset.rows,
        fields=fields_of(surveyed.findings, surveyed.schema, dataset.rows),
        labels=complete(surveyed.findings.labels, dataset.rows),
        accepted=accepted_among(surveyed.findings.problems),
        dataset=dataset,
    )
