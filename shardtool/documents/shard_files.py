"""The files that a node stages for one shard: the shard itself, and its file of each annotation."""

from typing import NamedTuple

from msgspec.structs import replace

from shardtool.core import urls
from shardtool.documents.dataset import Annotation, Dataset, Shard


class ShardFile(NamedTuple):
    """Each is staged like a shard of its own. The first of a shard's files takes its groups and origins along."""

    dataset: Dataset  # with this file's format, schema and columns, and with origins only if it takes them along
    shard: Shard  # with this file's path, sizes and hash
    number: int  # of the shard in its dataset
    annotation: Annotation | None = None
    is_first: bool = True

    def url(self, root: str) -> str:
        if self.annotation:
            return urls.join(self.annotation.located(root), Annotation.file_name(self.number))
        return urls.join(root, self.shard.path)

    @property
    def origins_bytes(self) -> int:
        return self.dataset.origins.sizes[self.number] if self.dataset.origins else 0

    @property
    def fetched_bytes(self) -> int:
        return self.shard.bytes + self.origins_bytes

    @property
    def disk_bytes(self) -> int:
        return self.shard.disk_bytes + self.origins_bytes


def files_of(dataset: Dataset, number: int) -> list[ShardFile]:
    shard = dataset.shards[number]
    files = [ShardFile(dataset, shard, number)] if _is_read(dataset) else []
    for annotation in dataset.annotations:
        table = replace(dataset, format="parquet", schema=annotation.schema, csv_options={}, columns=annotation.columns)
        own = Shard(
            path=f"{urls.location(annotation.folder)}/{annotation.file_name(number)}",
            bytes=annotation.sizes[number],
            rows=shard.rows,
            hash=annotation.hashes[number],
            staged_bytes=annotation.staged_sizes[number],
            groups_hash="" if files else shard.groups_hash,
        )
        files.append(ShardFile(replace(table, origins=None) if files else table, own, number, annotation, not files))
    return files


def fetched_sizes(dataset: Dataset) -> list[int]:
    """What a node fetches for each shard: the sum over `files_of`, which would be slow for very many."""
    sizes = [each.sizes for each in filter(None, [dataset.origins, *dataset.annotations])]
    own = [shard.bytes if _is_read(dataset) else 0 for shard in dataset.shards]
    return list(map(sum, zip(own, *sizes, strict=True)))


def disk_sizes(dataset: Dataset) -> list[int]:
    """About what each shard takes on a node's disk, with all its files."""
    checks = [4 * shard.rows * len(dataset.annotations) for shard in dataset.shards]
    sizes = [each.staged_sizes for each in dataset.annotations] + ([dataset.origins.sizes] if dataset.origins else [])
    own = [shard.disk_bytes if _is_read(dataset) else 0 for shard in dataset.shards]
    return list(map(sum, zip(own, checks, *sizes, strict=True)))


def _is_read(dataset: Dataset) -> bool:
    """The shards themselves are left out if the plan keeps only annotations."""
    return not (dataset.annotations and dataset.columns == [])
