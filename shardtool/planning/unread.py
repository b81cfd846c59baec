"""What `plan` learns of tars that it does not scan, from their published counts and from a few of their samples."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from shardtool.core import urls
from shardtool.core.runs import Indices, find_runs, running_totals
from shardtool.core.samples import KEY
from shardtool.documents.codec import fingerprint
from shardtool.documents.dataset import Shard
from shardtool.engines import in_threads
from shardtool.formats.base import RECEIPT_BYTES, DataFile, Description, Findings, Problem
from shardtool.formats.tar import offsets_bytes
from shardtool.formats.tar.glimpses import Glimpse, glimpse
from shardtool.formats.tar.headers import BLOCK
from shardtool.formats.tar.samples import Oddity
from shardtool.planning.footprint import Footprint, MeasuredRows
from shardtool.sources.label_samples import LABEL_HASH, hashed_labels, may_hold_label, sampled_rows
from shardtool.sources.sniffing import sniff
from shardtool.sources.source import Source
from shardtool.storage import Storage

T = TypeVar("T")

# How many tars are glimpsed, and how many samples of each.
_USUALLY, _FOR_SIZES, _FOR_RARE_FIELDS = (2, 3), (8, 4), (32, 16)
_NEIGHBOURS = 4
_FEWEST_RUNS, _MOST_RUNS, _ROWS_FOR_A_RUN = 3, 16, 256
_LABELLED_SHARDS, _IN_A_SHARD, _IN_A_DATASET = 128, 16, 256
# By how much more often labels agree within a run or a shard than across them.
_RUNS_ARE_SORTED, _SHARDS_DIFFER = 0.2, 0.03
_RECOUNT = "Fetch it again, correct the count with --counts FILE, or scan all files with --counts none."


def described(
    source: Source, files: list[DataFile], storage: Storage, columns: list[str] | None, findings: Findings
) -> dict[str, Description]:
    """By the files' URLs. The sizes on disk are estimates, and the `findings` are only those of a few samples."""
    rows = {file.entry.url: source.counts[file.entry.url].samples for file in files}
    by_ending: dict[str, list[DataFile]] = defaultdict(list)  # which tells the compressed ones from the others
    for file in files:
        by_ending[file.name.rpartition(".")[2]].append(file)
    descriptions = {}
    for alike in by_ending.values():
        for tars, samples in [_FOR_SIZES, _FOR_RARE_FIELDS] if columns else [_USUALLY]:
            chosen, found = _spread(alike, tars), Findings()
            glimpses = _glimpsed(chosen, rows, samples, storage, found)
            if found.fields.keys() >= set(columns or ()) - {KEY}:
                break
        findings.add(found)
        seen, members = sum(len(each.sizes) for each in glimpses), sum(each.samples for each in found.fields.values())
        tar_bytes = sum(each.tar_bytes for each in glimpses)
        offsets = offsets_bytes(seen, members, sum(each.key_bytes for each in glimpses)) - RECEIPT_BYTES
        measured = MeasuredRows("tar", None, found.fields, seen, tar_bytes + offsets, tar_bytes)
        footprint = Footprint(measured, columns) if columns and seen else None
        unpacking = max(each.unpacking for each in glimpses)
        versions = _versions(alike, storage)
        for file, version in zip(alike, versions, strict=True):
            url, size = file.entry.url, file.entry.size
            # The start of a compressed tar gives two estimates, and either may be low.
            unpacked = max(size * unpacking, rows[url] * tar_bytes / max(1, seen)) if unpacking else size
            staged = round(unpacked + RECEIPT_BYTES + rows[url] * offsets / max(1, seen))
            # Two files may well have one size and one time of change, so the hash needs the location too.
            descriptions[url] = Description(
                rows[url],
                footprint.of(rows[url], staged) if footprint else staged,
                hash=fingerprint([ascii(urls.resolved(url)), size, version]),
                version=version,
            )
        crammed = [] if unpacking else [file for file in alike if rows[file.entry.url] * BLOCK > file.entry.size]
        for file in (file for file in crammed[:1] if not sniff(storage, file.entry).compression):
            count = source.counts[file.entry.url]
            message = f"{file.name} has {file.entry.size:,} bytes, too few for the {count.samples:,} samples that "
            findings.problems.append(Problem(file.name, f"{message}{count.origin} gives it. {_RECOUNT}"))
    return descriptions


def _versions(files: list[DataFile], storage: Storage) -> list[str]:
    entries = [file.entry for file in files]
    is_told = all(entry.version for entry in entries)  # Otherwise each takes a request.
    return list(map(storage.version, entries)) if is_told else in_threads(storage.version, entries)


def _spread(items: Sequence[T], most: int) -> list[T]:
    """Evenly, with the first and the last."""
    return [items[place] for place in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def _glimpsed(
    files: list[DataFile], rows: dict[str, int], count: int, storage: Storage, findings: Findings
) -> list[Glimpse]:
    glimpses = in_threads(lambda file: glimpse(storage, file.entry, rows[file.entry.url], count), files)
    for file, seen in zip(files, glimpses, strict=True):
        own = Findings()
        for name, size in itertools.chain(*(sample.items() for sample in seen.sizes)):
            own.count_field(name, 1, size)
        own.add_kind(file, len(seen.sizes), {name: each.samples for name, each in own.fields.items()})
        if seen.unclaimed:
            message, outcome = Oddity.NO_EXTENSION.value
            own.doubt(file, message.replace("{:,}", f"at least {seen.unclaimed:,}"), outcome, "left-out")
        if not seen.sizes and (fault := sniff(storage, file.entry).fault):
            own.problems.append(Problem(file.name, f"{file.name} cannot be read: {fault}. Replace the file."))
        findings.add(own)
    return glimpses


class Labels:
    """Samples the labels of unread shards. That takes a request for each, so it is done only if they seem sorted."""

    def __init__(self, shards: list[Shard], root: str, storage: Storage) -> None:
        self._shards, self._root, self._storage = shards, root, storage
        self._starts = running_totals(np.array([shard.rows for shard in shards]))
        self._entries: dict[str, urls.Entry] = {}

    def of_shards(self) -> list[bytes]:
        shards, total = self._shards, int(self._starts[-1])
        if not hashed_labels(self._glimpse(shards[0], _NEIGHBOURS, 0).values):
            return [b""] * len(shards)
        runs = min(max(_FEWEST_RUNS, total // _ROWS_FOR_A_RUN), _MOST_RUNS)
        # Few runs can seem sorted by chance, so more must confirm it.
        if not all(_clustering(self._runs(count)) > _RUNS_ARE_SORTED for count in (runs, 4 * runs)):
            return [b""] * len(shards)
        chosen = _spread(range(len(shards)), _LABELLED_SHARDS)
        count = max(_IN_A_SHARD, _IN_A_DATASET // len(chosen))
        found = in_threads(lambda number: self._of_shard(shards[number], count), chosen)
        if len(chosen) < len(shards) and _clustering(found) > _SHARDS_DIFFER:
            # Sorted shards are like their neighbours. A few shards alone would make any ranks seem to differ.
            return [found[round(number * (len(chosen) - 1) / (len(shards) - 1))] for number in range(len(shards))]
        own = dict(zip(chosen, found, strict=True))
        return [own.get(number, b"") for number in range(len(shards))]

    def _runs(self, count: int) -> list[bytes]:
        """The labels of some neighbours, at evenly spread places."""
        numbers, rows = find_runs(self._starts, np.linspace(0, self._starts[-1] - 1, count).astype(np.int64))
        places = zip(numbers.tolist(), rows.tolist(), strict=True)
        seen = in_threads(lambda place: self._glimpse(self._shards[place[0]], _NEIGHBOURS, place[1]), places)
        # Where only the start of a tar can be reached, several places give the same samples.
        distinct = {(number, each.start): each for number, each in zip(numbers.tolist(), seen, strict=True)}
        return [hashed_labels(each.values) for each in distinct.values()]

    def _of_shard(self, shard: Shard, count: int) -> bytes:
        rows = sampled_rows(shard.rows, min(count, max(_NEIGHBOURS, shard.rows // 4), shard.rows)).tolist()
        last = self._glimpse(shard, 1, rows[-1])
        if not last.start:
            return hashed_labels(self._glimpse(shard, len(rows), 0).values)
        seen = [*(self._glimpse(shard, 1, row) for row in rows[:-1]), last]
        return hashed_labels(sample for each in seen for sample in each.values)

    def _glimpse(self, shard: Shard, count: int, row: int) -> Glimpse:
        if shard.path not in self._entries:
            self._entries[shard.path] = self._storage.entry(urls.join(self._root, shard.path))
        return glimpse(self._storage, self._entries[shard.path], shard.rows, count, row, may_hold_label)


def _clustering(groups: list[bytes]) -> float:
    """How much more often two labels of one group are equal than two of different groups."""

    def pairs(labels: bytes) -> Indices:
        """Those that are equal, and all."""
        counts = np.unique(np.frombuffer(labels, LABEL_HASH), return_counts=True)[1]
        return np.array([(counts * (counts - 1)).sum(), counts.sum() * (counts.sum() - 1)])

    within = sum(map(pairs, groups), np.zeros(2))
    across = pairs(b"".join(groups)) - within
    return float(within[0] / within[1] - across[0] / across[1]) if within[1] and across[1] else 0
