"""What `reshard` returns, and the manifest that it describes."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from shardtool.core import urls
from shardtool.documents.index import INDEX_NAME, Index, OperationRecord, Skipped
from shardtool.documents.loading import MANIFEST_NAME
from shardtool.documents.manifest import Manifest, length
from shardtool.formats.base import Findings
from shardtool.operations.log import Tokenized
from shardtool.partitioning.dealing import plain_manifest
from shardtool.resharding.options import Options
from shardtool.resharding.publication import INHERITED_FOLDER
from shardtool.schedule.advice import remainder_advice


@dataclass(frozen=True)
class Resharded:
    dataset: str
    manifest: str
    index: str
    format: str
    samples: int
    shards: int
    bytes: int
    nodes: int
    world_size: int
    padding: int  # what the smaller partitions lack of the largest. Only the remainders "pad" and "mask" fill it.
    remainder_advice: str | None  # where a Reader would refuse its default remainder
    key_digest: str | None
    renamed_keys: int
    skipped: list[Skipped]
    ignored: dict[str, int]  # things in the source that are not samples
    reused_shards: int  # finished by an earlier run
    rounds: int  # of spilling; 0 if there was nothing left to do
    warnings: list[str]
    # If there are splits, the counts are their totals, and the manifest, index and advice are the first one's.
    splits: dict[str, "Resharded"] = dataclasses.field(default_factory=dict)
    steps: list[OperationRecord] = dataclasses.field(default_factory=list)
    documents: int | None = None  # These two are given with --tokenizer or --pack.
    tokens: int | None = None
    fill: float | None = None  # the part of the packs that is not padding
    dropped_annotations: list[str] = dataclasses.field(default_factory=list)  # of the dataset that was overwritten
    tokenized: list[Tokenized] = dataclasses.field(default_factory=list)  # empty if there was nothing left to do


def manifest_of(index: Index, options: Options, stored: Manifest | None) -> Manifest:
    """`stored` is the manifest that the same job left. It keeps its order, which may be an earlier release's."""
    dataset = index.described()
    dataset.annotations = [each for each in dataset.annotations if each.folder == INHERITED_FOLDER]  # as first written
    manifest = plain_manifest(dataset, options.topology, options.seed)
    return msgspec.structs.replace(manifest, order=stored.order) if stored and not stored.cache else manifest


def result_of(index: Index, manifest: Manifest, root: str, ignored: Mapping[str, int]) -> Resharded:
    """It says that nothing was left to do. A run that wrote shards then replaces those fields."""
    made = index.resharding
    assert made
    lengths = list(map(length, manifest.partitions))
    return Resharded(
        dataset=str(root),
        manifest=str(urls.join(root, MANIFEST_NAME)),
        index=str(urls.join(root, INDEX_NAME)),
        format=index.dataset.format,
        samples=index.samples,
        shards=len(index.dataset.shards),
        bytes=sum(shard.bytes for shard in index.dataset.shards),
        nodes=len(manifest.nodes),
        world_size=len(lengths),
        padding=max(lengths) * len(lengths) - index.samples,
        remainder_advice=remainder_advice(manifest),
        key_digest=manifest.key_digest(),
        renamed_keys=made.renamed_keys,
        skipped=made.skipped,
        ignored=dict(ignored),
        reused_shards=len(index.dataset.shards),
        rounds=0,
        warnings=[],
        **_of_operations(made.steps),
    )


def _of_operations(operations: list[OperationRecord]) -> dict[str, Any]:
    """The fields of a result that come from the records of its operations."""
    fields: dict[str, Any] = {"steps": operations}
    for each in operations:
        if each.name in ("tokenize", "pack"):
            fields |= {"documents": each.documents, "tokens": each.tokens}
        if each.name == "pack":
            fields["fill"] = each.tokens / (each.samples_out * int(each.settings["length"]))
    return fields


def joined(splits: dict[str, Resharded], root: str, shared: Findings | None) -> Resharded:
    """`shared` is what concerns none of a source's own splits. It is None for --split, which has one source."""
    results = list(splits.values())
    counts = ("samples", "shards", "bytes", "padding", "renamed_keys", "reused_shards")
    totals: dict[str, Any] = {name: sum(getattr(each, name) for each in results) for name in counts}
    skipped = {msgspec.structs.astuple(one): one for each in results for one in each.skipped}
    ignored = [Counter(each.ignored) for each in results]
    all_ignored = sum(ignored, Counter(shared.ignored)) if shared else max(ignored, key=Counter.total)
    tokenized = Counter[tuple[str, str]]()
    for one in (one for each in results for one in each.tokenized):
        tokenized[one.library, one.reason] += one.documents
    return dataclasses.replace(
        results[0],
        dataset=str(root),
        key_digest=None,
        skipped=list(skipped.values()),
        ignored=dict(all_ignored),
        rounds=max(each.rounds for each in results),
        warnings=list(dict.fromkeys(warning for each in results for warning in each.warnings)),
        dropped_annotations=sorted({name for each in results for name in each.dropped_annotations}),
        tokenized=[Tokenized(*way, documents) for way, documents in sorted(tokenized.items())],
        splits=splits,
        **totals,
        **_of_operations(_summed([each.steps for each in results])),
    )


def _summed(by_split: list[list[OperationRecord]]) -> list[OperationRecord]:
    counts, summed = ("samples_in", "samples_out", "documents", "tokens"), []
    names = [operation.name for operation in by_split[0]]
    # Up to the split, each has counted the whole source.
    shared = names.index("split") if "split" in names else -1
    for number, records in enumerate(zip(*by_split, strict=True)):
        first, totals = records[0], {name: sum(getattr(each, name) for each in records) for name in counts}
        if number == shared:
            settings = {name: value for name, value in first.settings.items() if name != "name"}
            summed.append(msgspec.structs.replace(first, samples_out=totals["samples_out"], settings=settings))
        else:
            summed.append(first if number < shared else msgspec.structs.replace(first, **totals))
    return summed
