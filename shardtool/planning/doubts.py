"""What would make a plan wrong although each of its datasets is sound."""

from collections.abc import Iterator, Mapping, Sequence

from shardtool.core import urls
from shardtool.documents.dataset import Shard
from shardtool.documents.manifest import Manifest
from shardtool.formats.base import Problem
from shardtool.planning.datasets import LocatedDataset
from shardtool.sources.meaning import Part, meaning_problems
from shardtool.sources.split_names import is_plain_split

_PROBE_BYTES, _MOST_PROBES = 2**14, 8


def of_datasets(located: Sequence[LocatedDataset], old: Manifest | None, is_weighted: bool) -> Iterator[Problem]:
    """What the `old` manifest has settled is not asked again."""
    settled = len(old.datasets) if old else 0
    for each in located[settled:]:
        parent = each.resharded_parent
        if parent and each.index and (kind := each.index.dataset.arrangement) in ("aligned", "grouped", "assigned"):
            message = f"Its samples are {kind}, which only their index tells. Plan {parent} to keep them so."
            yield Problem.doubt(each.root, message, "take the shards as plain files", "ambiguous")
    if len(located) <= max(1, settled):
        return
    if not is_weighted:  # Weights repeat samples on purpose.
        yield from _copies(located[settled:])  # --add has refused any copy of an old dataset already.
    yield from _unread_copies(located, settled, is_weighted)
    yield from meaning_problems(list(map(_part, located)), settled)


def of_new_shards(
    located: Sequence[LocatedDataset], tails: Sequence[LocatedDataset], is_weighted: bool
) -> Iterator[Problem]:
    """Each of the `tails` has only the shards that a dataset has gained."""
    owners = {shard.hash: each for each in located for shard in each.dataset.shards}
    for each in tails:
        for shard in (shard for shard in each.dataset.shards if shard.hash in owners):
            yield _copy(urls.join(each.root, shard.path), owners[shard.hash])
    if not is_weighted:
        yield from _copies(tails)
    yield from _unread_copies([*located, *tails], len(located), is_weighted)


def of_expressions(located: Sequence[LocatedDataset], sql: Mapping[str, str]) -> Iterator[Problem]:
    for each in located if any(sql.values()) else ():
        if each.dataset.arrangement == "aligned":
            message = (
                "It is aligned, so the other parties must choose the very same keys. The key digest shows if they do."
            )
            yield Problem.doubt(each.root, message, "choose among its samples", "unaligned")


def _copies(located: Sequence[LocatedDataset]) -> Iterator[Problem]:
    owners: dict[str, LocatedDataset] = {}
    for each in located:
        for shard in each.dataset.shards:
            if (owner := owners.setdefault(shard.hash, each)) is not each:
                yield _copy(urls.join(each.root, shard.path), owner)


def _unread_copies(located: Sequence[LocatedDataset], settled: int, is_weighted: bool) -> Iterator[Problem]:
    """An unread shard has no hash to compare. So a few with one name, size and count are compared in their middles."""

    def middle(dataset: LocatedDataset, shard: Shard) -> bytes | None:
        entry, start = (
            dataset.storage.stat(urls.join(dataset.root, shard.path)),
            max(0, shard.bytes - _PROBE_BYTES) // 2,
        )
        return entry and dataset.storage.read(entry, start, start + _PROBE_BYTES)

    firsts: dict[tuple[str, int, int], tuple[int, Shard]] = {}
    suspects = []
    for number, each in enumerate(located):
        for shard in each.dataset.shards:
            owner, first = firsts.setdefault((shard.path.rpartition("/")[2], shard.bytes, shard.rows), (number, shard))
            is_asked = owner < settled <= number or (settled <= owner < number and not is_weighted)
            if is_asked and (shard.version or first.version):
                suspects.append((located[owner], first, each, shard))
    for other, first, each, shard in suspects[:: len(suspects) // _MOST_PROBES + 1]:
        if middle(each, shard) == middle(other, first):
            yield _copy(urls.join(each.root, shard.path), other)
            return


def _copy(url: str, owner: LocatedDataset) -> Problem:
    message = f"It is a copy of a shard of {owner.root}, which would repeat its samples. Name only one."
    return Problem.doubt(url, message, "read both", "repeated")


def _part(located: LocatedDataset) -> Part:
    part = Part.of(located.root, located.index, _location(located))
    if not located.dataset.schema:
        return part
    from shardtool.formats.tables.labels import features_of, label_lists
    from shardtool.formats.tables.schemas import decode_schema

    declared = label_lists(features_of(decode_schema(located.dataset.schema)))
    return part._replace(classes={**part.classes, **{column: names for column, names in declared if names}})


def _location(located: LocatedDataset) -> str:
    """Plain files may share a folder, and then only their own names tell their split."""
    is_named = located.dataset.arrangement != "source" or is_plain_split(urls.name(located.root))
    return located.root if is_named else urls.join(located.root, located.dataset.shards[0].path)
