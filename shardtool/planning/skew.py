"""Whether a plan of unshuffled data gives its ranks, or its cache's blocks, very different labels."""

import math

import msgspec
import numpy as np

from shardtool.core import urls
from shardtool.core.hashing import hash_numbers
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.core.runs import Indices, find_runs
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.manifest import Manifest, Numbering, Window, entry_starts
from shardtool.engines import in_threads
from shardtool.engines.machine import cores
from shardtool.formats import KINDS
from shardtool.formats.base import Problem, ReadSettings
from shardtool.formats.opening import OpenFile
from shardtool.planning.datasets import LocatedDataset
from shardtool.planning.unread import Labels
from shardtool.sources import label_samples
from shardtool.sources.sniffing import shard_file


def datasets_at_risk(manifest: Manifest, cache: int | None, old: Manifest | None) -> list[int]:
    """The unshuffled ones. A change that mixes them no worse than before is not questioned, so a restart never is."""
    is_worse = False
    if old and "skewed" not in old.accepted:
        is_worse = _ranks(manifest) > _ranks(old) or (cache or math.inf) < (old.cache.bytes if old.cache else math.inf)
    first = len(old.datasets) if old and not is_worse else 0
    grown = {n for n in range(first) if old and len(old.datasets[n].shards) < len(manifest.datasets[n].shards)}
    grown = set() if old and "skewed" in old.accepted else grown
    return [
        number
        for number, dataset in enumerate(manifest.datasets)
        if (number >= first or number in grown)
        and dataset.arrangement in ("source", "sequential")
        and (cache or _ranks(manifest) > 1)
    ]


def _ranks(manifest: Manifest) -> int:
    """Those that share the data out, unless the user has chosen their shards."""
    return 1 if manifest.pins else len(set(_readers(manifest).tolist()))


def add_labels(located: LocatedDataset, progress: ProgressCallback | None) -> None:
    """Read the labels that its index lacks. The manifest then keeps them."""
    _add_unread_labels(located)
    dataset, storage, schema = located.dataset, located.storage, None
    if all(shard.labels is not None for shard in dataset.shards):
        return
    if KINDS[dataset.format] == "table":
        from shardtool.formats.tables.schemas import decode_schema

        schema = decode_schema(dataset.schema)
    total = sum(shard.bytes for shard in dataset.shards)
    meter = Meter(progress, "Reading labels", total)
    spacing = label_samples.bytes_for_each_label(len(dataset.shards), total)

    def read(shard: Shard) -> bytes:
        if shard.version or shard.labels is not None:
            return shard.labels or b""
        entry = storage.entry(urls.join(located.root, shard.path))
        file = shard_file(storage, dataset, shard, entry)
        with OpenFile(file, ReadSettings(storage, dataset.csv_options), meter.advance) as source:
            pool = label_samples.sample_labels(source, schema, shard.rows, label_samples.pool_size(len(dataset.shards)))
        return label_samples.thinned(pool, shard.bytes / spacing)

    if first := read(dataset.shards[0]):
        found = zip(dataset.shards, [first, *in_threads(read, dataset.shards[1:], cores())], strict=True)
        shards = [msgspec.structs.replace(shard, labels=each) for shard, each in found]
        located.dataset = msgspec.structs.replace(dataset, shards=shards)
    meter.finish()


def _add_unread_labels(located: LocatedDataset) -> None:
    dataset = located.dataset
    if unread := [shard for shard in dataset.shards if shard.version and shard.labels is None]:
        labels = Labels(unread, located.root, located.storage).of_shards()
        found = dict(zip((each.path for each in unread), labels, strict=True))
        shards = [msgspec.structs.replace(each, labels=found.get(each.path, each.labels)) for each in dataset.shards]
        located.dataset = msgspec.structs.replace(dataset, shards=shards)


def problems(manifest: Manifest, number: int, root: str) -> list[Problem]:
    ids, shards, hashes = _labelled_samples(manifest.datasets[number], manifest.window)
    if not len(ids):
        return []
    ranges = sorted((start, p) for p, own in enumerate(manifest.partitions) for d, start, _ in own if d == number)
    starts, owners = np.array(ranges).T
    partitions = owners[starts.searchsorted(ids, side="right") - 1]
    if not manifest.pins and label_samples.is_skewed(_readers(manifest)[partitions], hashes):
        victims = "each rank would see a very different mix of them for the whole run"
    elif manifest.cache and label_samples.is_skewed(_blocks(partitions, shards, manifest.cache.blocks[number]), hashes):
        victims = "with this --cache, each stretch of batches would have a very different mix of them"
    else:
        return []
    advice = f"Shuffle it with `shardtool reshard{' --group-by' if manifest.window else ''}`, and plan the result."
    message = f"It was never shuffled, and its labels show that {victims}. {advice}"
    return [Problem.doubt(root, message, "plan it as it is", "skewed")]


def _labelled_samples(dataset: Dataset, window: Window | None) -> tuple[Indices, Indices, Indices]:
    """For each label that was sampled: the id of a sample at its row, its shard, and its hash."""
    numbering, shards = Numbering(dataset, window), dataset.shards
    hashes = [np.frombuffer(shard.labels or b"", label_samples.LABEL_HASH)[: shard.rows] for shard in shards]
    numbers = np.repeat(np.arange(len(shards)), list(map(len, hashes)))
    places = [
        label_samples.sampled_rows(shard.rows, len(each))
        for shard, each in zip(shards, hashes, strict=True)
        if len(each)
    ]
    rows = numbering.row_starts[numbers] + np.concatenate([np.zeros(0, np.int64), *places])
    segments, offsets = find_runs(numbering.segment_row_starts, rows)
    ids = numbering.segment_sample_starts[segments] + offsets // (window.stride if window else 1)
    kept = ids < numbering.segment_sample_starts[segments + 1]  # No window starts in a sequence's last rows.
    if dataset.selection:  # The selection is not read, so each label stands for the entry as far into its shard.
        samples, entries = numbering.shard_starts(), entry_starts(dataset, window)
        counts = np.diff(entries)[numbers]
        kept &= counts > 0
        ids = entries[numbers] + (ids - samples[numbers]).clip(0) * counts // np.diff(samples).clip(1)[numbers]
    return ids[kept], numbers[kept], np.concatenate(hashes).astype(np.int64)[kept]


def _readers(manifest: Manifest) -> Indices:
    """A number for each partition. The ranks of a node with more partitions than ranks draw from all of them."""
    readers = np.arange(len(manifest.partitions))
    for node in manifest.nodes:
        if len(node.partitions) > node.ranks:
            readers[node.partitions] = node.partitions[0]
    return readers


def _blocks(partitions: Indices, shards: Indices, most: int) -> Indices:
    """A number for each sample's block, if each partition's shards are grouped at random as in an epoch."""
    pieces, piece_of = np.unique(partitions << 32 | shards, return_inverse=True)
    owners = pieces >> 32
    firsts, counts = owners.searchsorted(owners), np.bincount(owners)[owners]
    places = np.lexsort((hash_numbers(0, pieces), owners)).argsort() - firsts
    blocks: Indices = firsts + places * -(-counts // most) // counts
    return blocks[piece_of]
