"""spec/order.md and spec/formats.md, followed to the letter. It shares no code with shardtool."""

import base64
import functools
import itertools
import json
import math
import struct
import zlib
from collections import namedtuple
from pathlib import Path

import xxhash

WORD = 2**64


def up(a, b):
    return -(-a // b)


def key(*parts):
    return xxhash.xxh3_64_intdigest("/".join(str(part) for part in parts).encode())


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def hash_of(k, i):
    return mix(mix((i + 0x9E3779B97F4A7C15) % WORD) ^ k)


def load(path):
    fields = json.loads(Path(path).read_bytes())
    assert fields.pop("shardtool") == "manifest" and fields.pop("version") in (1, 2, 3)
    checksum = fields.pop("checksum")
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    assert xxhash.xxh3_128_hexdigest(text.encode()) == checksum
    return fields


def samples_of(dataset, window, folder):
    """Each sample as a list of (file, row)."""
    root = folder / dataset["root"]
    rows = [(root / shard["path"], row) for shard in dataset["shards"] for row in range(shard["rows"])]
    if not window:
        return [[row] for row in rows]
    sequences = dataset.get("sequences") or [shard["rows"] for shard in dataset["shards"]]
    if dataset["arrangement"] == "grouped":
        files = (root / "groups" / f"{Path(shard['path']).stem}.json" for shard in dataset["shards"])
        sequences = [length for file in files for length in json.loads(file.read_text())]
    return [
        rows[start : start + window["length"]]
        for first, end in itertools.pairwise([0, *itertools.accumulate(sequences)])
        for start in range(first, end - window["length"] + 1, window["stride"])
    ]


def merge(lists):
    if len(lists) == 1:
        return list(lists[0])
    half = up(len(lists), 2)
    first, second = merge(lists[:half]), merge(lists[half:])
    a, n = len(first), len(first) + len(second)
    return [(first if ((i + 1) * a + n // 2) // n > (i * a + n // 2) // n else second).pop(0) for i in range(n)]


def shuffle(n, k, t):
    columns = math.isqrt(n - 1) + 1
    side = up(n, columns), columns
    while True:
        x = list(divmod(t, side[1]))
        for round_number in range(4):
            j = round_number % 2
            shift = (mix(x[1 - j] ^ hash_of(k, round_number)) >> 32) * side[j] >> 32
            x[j] = (x[j] + shift) % side[j]
        t = x[0] * side[1] + x[1]
        if t < n:
            return t


def schedule(weights):
    """Yields (dataset, its earlier draws) for ever."""
    period, margin = sum(weights), max(2, 2 * sum(w > 0 for w in weights) - 2)
    for periods in itertools.count():
        c = [0] * len(weights)
        for t in range(1, period + 1):
            ready = [d for d, w in enumerate(weights) if t * w * margin >= (c[d] * margin + 1) * period]
            d = min((((c[d] + 1) * margin - 1) * period // (weights[d] * margin), d) for d in ready)[1]
            yield d, periods * weights[d] + c[d]
            c[d] += 1


Lane = namedtuple("Lane", "start ids number first last stage")


class EndOfBlock(int):
    """The id of a block's last sample."""


class Order:
    """Which id each position of a partition stands for."""

    def __init__(self, path, is_shuffled=True):
        self.manifest = manifest = load(path)
        assert manifest["order"] == "lanes-1"
        self.is_shuffled, self.seed, self.weights = is_shuffled, manifest.get("seed", 0), manifest.get("weights")
        self.partitions, self.datasets = manifest["partitions"], range(len(manifest["datasets"]))
        by_dataset = [samples_of(each, manifest.get("window"), Path(path).parent) for each in manifest["datasets"]]
        self.samples = list(itertools.chain(*by_dataset))
        self.sizes = list(map(len, by_dataset))
        self.firsts = [0, *itertools.accumulate(self.sizes)]
        self.cells = [self.firsts[d] + cell for d in self.datasets for cell in self._cells(d, by_dataset[d])]
        rest = manifest.get("rest")
        self.rest = rest if rest and rest.get("shuffle", False) == is_shuffled else None
        self.moments = functools.cache(self._moments)

    def is_aligned(self, d):
        return self.manifest["datasets"][d]["arrangement"] == "aligned"

    def is_common(self, d):
        return bool(self.weights) and self.sizes[d] < len(self.partitions)

    def _cells(self, d, samples):
        """For each sample, the first of its cell."""
        if self.is_aligned(d):
            size = min(max(len(samples) // len(self.partitions) // 16, 16), 65_536)
            return [number // size * size for number in range(len(samples))]
        firsts = {}
        return [firsts.setdefault(rows[0][0], number) for number, rows in enumerate(samples)]

    def lanes(self, p, d, number):
        ranges = [range(self.firsts[d] + a, self.firsts[d] + b) for each, a, b in self.partitions[p] if each == d]
        cut = [list(ids) for whole in ranges for _, ids in itertools.groupby(whole, self.cells.__getitem__)]
        return [Lane(ids[0], ids, number, 0, len(ids), 0) for ids in cut]

    def carried_lanes(self, p, d):
        table = zlib.decompress(base64.b64decode(self.rest["lanes"]))
        values, count = struct.unpack(f"<{len(table) // 8}q", table), len(table) // 72
        columns = [itertools.accumulate(values[n * count : (n + 1) * count]) for n in range(9)]
        bits = "".join(f"{byte:08b}" for byte in base64.b64decode(self.rest.get("bitmaps", "")))
        for partition, stage, start, stop, number, size, first, last, bitmap in zip(*columns, strict=True):
            if partition == p and self.firsts[d] <= start < self.firsts[d + 1]:
                ids = [n for n in range(start, stop) if size == stop - start or bits[8 * bitmap + n - start] == "1"]
                assert len(ids) == size
                yield Lane(start, ids, number, first, last, stage)

    def turns(self, lane):
        if not self.is_shuffled:
            return lane.ids[lane.first : lane.last]
        k = hash_of(hash_of(key(self.seed, "samples"), lane.number), lane.start)
        return [lane.ids[shuffle(len(lane.ids), k, t)] for t in range(lane.first, lane.last)]

    def read(self, d, lanes):
        """A pass, or what a stream begins with after a change."""

        def place(i):
            if not self.is_shuffled:
                return i
            if self.is_aligned(d):
                return (i + (hash_of(key(self.seed, "rotation"), lanes[i].number) >> 1)) % len(lanes)
            return hash_of(hash_of(key(self.seed, "lanes"), lanes[i].number), self.cells[lanes[i].start])

        ids, cache = [], self.manifest.get("cache")
        for stage in sorted({lane.stage for lane in lanes}):
            ordered = [lanes[i] for i in sorted(range(len(lanes)), key=place) if lanes[i].stage == stage]
            m = len(ordered)
            k = 1 if self.is_aligned(d) or not self.is_shuffled else cache["blocks"][d] if cache else m
            for block in range(up(m, k)):
                ids += merge([self.turns(lane) for i, lane in enumerate(ordered) if i * up(m, k) // m == block])
                ids[-1] = EndOfBlock(ids[-1])
        return ids

    def length(self, p):
        return sum(stop - start for _, start, stop in self.partitions[p])

    def _moments(self, p, is_continued):
        """A function that gives the id at each moment."""
        rest = self.rest if is_continued else {}
        begun = [self.read(d, list(self.carried_lanes(p, d))) if rest else [] for d in self.datasets]

        def passes(d):
            for number in itertools.count(rest["passes"][d] if rest else 0):
                yield self.read(d, self.lanes(p, d, number))

        def stream(d):
            if self.is_common(d):
                before = rest["read"][d] if rest else 0
                for c in itertools.count():
                    yield self.firsts[d] + (before + c * len(self.partitions) + p) % self.sizes[d]
            yield from begun[d]
            for ids in passes(d):
                assert ids
                yield from ids

        def timetable():
            if self.weights:
                streams = list(map(stream, self.datasets))
                for d, _ in itertools.islice(schedule(self.weights), rest.get("turn", 0), None):
                    yield next(streams[d])
            yield from merge(begun)
            for epoch in zip(*map(passes, self.datasets), strict=True):
                yield from merge(epoch)

        known, further = [], timetable()

        def at(moment):
            known.extend(itertools.islice(further, max(0, moment + 1 - len(known))))
            return known[moment]

        return at

    def lengths(self, is_carried):
        return self.rest["lengths"] if is_carried else list(map(self.length, range(len(self.partitions))))

    def id_at(self, p, epoch, i, is_carried):
        n, own = self.lengths(is_carried)[p], self.length(p)
        if i >= n:
            if not own:
                return p % len(self.samples)
            is_narrow = "cache" in self.manifest or any(map(self.is_aligned, self.datasets))
            ends = (
                j + 1 for j in range(own) if isinstance(self._id_of_position(p, epoch, n + j, is_carried), EndOfBlock)
            )
            i = n + (i - n) % (next(ends, own) if is_narrow else own)
        return int(self._id_of_position(p, epoch, i, is_carried))

    def _id_of_position(self, p, epoch, i, is_carried):
        own = self.length(p)
        if is_carried:
            return self.moments(p, True)(i)
        if self.rest and epoch > self.rest.get("epoch", 0):
            return self.moments(p, True)(self.rest["lengths"][p] + (epoch - self.rest.get("epoch", 0) - 1) * own + i)
        return self.moments(p, False)(epoch * own + i)


class Refused(Exception):
    pass


def given_with_padding(nodes, n, consumed, global_batch, remainder):
    """For each step and the end, what each partition has given before it."""
    count = len(n)
    steps = up(count * max(n) - consumed, global_batch)
    if remainder == "drop":
        steps = (count * min(n) - consumed) // global_batch
    return [
        {
            p: up((consumed + s * global_batch) * len(node) // count - j, len(node))
            for node in nodes
            for j, p in enumerate(node)
        }
        for s in range(max(0, steps) + 1)
    ]


def paced(units, left_in, global_batch, batch_size):
    """What each unit has given before each step and at the end, and whether all are not empty, and half full."""
    count, lefts = len(left_in), [sum(left_in[p] for p in unit) for unit in units]
    spans = [up(left * count, len(unit)) for unit, left in zip(units, lefts, strict=True)]
    steps = up(max(spans), global_batch)
    given, not_empty, half_full = [], True, True
    for unit, left, span in zip(units, lefts, spans, strict=True):
        most = global_batch * len(unit) // count
        ranks = up(most, batch_size)
        least = min(max(ranks, up(most, 2)), left // steps)
        not_empty &= least >= ranks
        half_full &= least >= ranks and (steps == 1 or least >= most // 2)
        before = []
        for s in range(steps + 1):
            wanted = min(s * most, up(s * global_batch * (left + len(unit) - 1), max(spans)))
            before.append(min(max(wanted, left - (steps - s) * most), left - (steps - s) * least))
        if steps > 1:
            before[-2] = before[-3] + (left - before[-3] + (span != max(spans))) // 2
        given.append(before)
    return given, not_empty, half_full


def given_evenly(nodes, n, consumed, global_batch, batch_size, is_carried):
    """As `given_with_padding`, and whether the units are nodes."""
    begun = [up(consumed // len(n) * each, max(n) or 1) for each in n]
    left_in = [each - done for each, done in zip(n, begun, strict=True)]
    if not any(left_in):
        return [dict(enumerate(begun))], False
    units = [[p] for p in range(len(n))]
    are_nodes = global_batch % len(n) or consumed % len(n)
    if not are_nodes and global_batch != batch_size * len(n):
        are_nodes = not paced(units, left_in, global_batch, batch_size)[2]
    units = nodes if are_nodes else units
    totals, not_empty, half_full = paced(units, left_in, global_batch, batch_size)
    if not (not_empty if is_carried or consumed else half_full):
        raise Refused
    given = [dict(enumerate(begun)) for _ in totals[0]]
    for unit, before in zip(units, totals, strict=True):
        rounds = [p for turn in range(max(left_in)) for p in unit if turn < left_in[p]]
        for step, total in zip(given, before, strict=True):
            for p in rounds[:total]:
                step[p] += 1
    return given, are_nodes


def batches(order, epoch, ranks, batch_size, remainder, consumed=0, is_carried=False):
    """For each rank its batches, each a list of (id, is_padding). `ranks` is the number on each node."""
    nodes, n = [node["partitions"] for node in order.manifest["nodes"]], order.lengths(is_carried)
    global_batch = sum(ranks) * batch_size
    if remainder == "even":
        given, is_pooled = given_evenly(nodes, n, consumed, global_batch, batch_size, is_carried)
    else:
        given = given_with_padding(nodes, n, consumed, global_batch, remainder)
        is_pooled = global_batch % len(n) or consumed % len(n)

    def listed(partitions):
        return [
            [(order.id_at(p, epoch, i, is_carried), i >= n[p]) for p in partitions for i in range(before[p], after[p])]
            for before, after in itertools.pairwise(given)
        ]

    found = []
    for node, count in zip(nodes, ranks, strict=True):
        for r in range(count):
            if is_pooled or len(node) % count:
                own = [step[r * len(step) // count : (r + 1) * len(step) // count] for step in listed(node)]
            else:
                own = listed(node[r * len(node) // count : (r + 1) * len(node) // count])
            if remainder == "keep":
                own = [kept for batch in own if (kept := [each for each in batch if not each[1]])]
            found.append(own)
    return found


def position_in(state):
    """A state in the form of a manifest's `start`."""
    pairs = (each.split("=") for each in (state["pace"] or "").split())
    pace = {name: int(value) if value.isdigit() and name != "layout" else value for name, value in pairs}
    return {**state, "pace": pace, "is_carried": state["carryover"] is not None}


def batches_from(order, position, ranks, batch_size, remainder):
    """Those that follow a position, to the end of its epoch."""
    pace, consumed, done = position.get("pace", {}), position.get("consumed", 0), 0
    if pace.get("global_batch_size") == sum(ranks) * batch_size:
        consumed, done = pace["since"], pace["steps_since"]
    epoch, is_carried = position["epoch"], position.get("is_carried", False)
    found = batches(order, epoch, ranks, batch_size, remainder, consumed, is_carried)
    return [own[done:] for own in found]


def feistel(n, k, x):
    bits = (n - 1).bit_length()
    low, high = bits // 2, bits - bits // 2
    while True:
        left, right = divmod(x, 2**low)
        for round_number in range(8):
            if round_number % 2 == 0:
                left ^= mix(right ^ hash_of(k, round_number)) % 2**high
            else:
                right ^= mix(left ^ hash_of(k, round_number)) % 2**low
        x = left << low | right
        if x < n:
            return x


def permuted(items, k):
    n = len(items)
    order = sorted(range(n), key=lambda i: hash_of(k, i)) if n <= 1024 else [feistel(n, k, i) for i in range(n)]
    return [items[i] for i in order]


def reshard_order(sizes, seed):
    """(source, row) in the order that a plain reshard writes."""
    rows = [(source, row) for source, size in enumerate(sizes) for row in range(size)]
    return sorted(rows, key=lambda pair: hash_of(key(seed, "reshard"), pair[0] * 2**40 + pair[1]))


def keyed_place(text, seed):
    a, b = divmod(xxhash.xxh3_128_intdigest(text.encode()), WORD)
    return mix(mix(a ^ key(seed, "keys")) ^ b), b
