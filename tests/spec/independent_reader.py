"""spec/order.md and spec/formats.md, followed to the letter. It shares no code with shardtool."""

import base64
import functools
import itertools
import json
import math
import struct
import zlib
from collections import Counter, namedtuple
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


def piece(part, number, folder):
    sizes = part["sizes"]
    name = xxhash.xxh3_128_hexdigest(json.dumps([part["hash"], sizes], separators=(",", ":")).encode())
    if not sizes[number]:
        return b""
    data = base64.b64decode(part["data"]) if "data" in part else (folder / "plan-parts" / f"{name}.part").read_bytes()
    stored = data[sum(sizes[:number]) :][: sizes[number]]
    assert stored[:8] == xxhash.xxh3_64_digest(stored[8:])
    return zlib.decompress(stored[8:])


def bits_of(data):
    return [byte >> 7 - place & 1 for byte in data for place in range(8)]


def selected(data, samples, number):
    """The sample of each of a shard's entries in a pass."""
    kept = [sample for sample, bit in zip(samples, bits_of(data), strict=False) if bit]
    if not (data := data[up(len(samples), 8) :]):
        return kept
    repeats = struct.unpack_from(f"<{len(kept)}q", data)
    arcs = (start for (start,) in struct.iter_unpack("<I", data[8 * len(kept) :]))
    counts = [
        whole
        + bool(fraction and (sum((number >> bit & 1) << 31 - bit for bit in range(32)) - next(arcs)) % 2**32 < fraction)
        for whole, fraction in (divmod(each, 2**32) for each in repeats)
    ]
    return [sample for sample, count in zip(kept, counts, strict=True) for _ in range(count)]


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


class EndOfPool(EndOfBlock):
    """The same, where buckets make no batch across it."""


class Order:
    """Which id each position of a partition stands for."""

    def __init__(self, path, is_shuffled=True):
        self.manifest = manifest = load(path)
        assert manifest["order"] == "lanes-1"
        self.is_shuffled, self.seed, self.weights = is_shuffled, manifest.get("seed", 0), manifest.get("weights")
        self.partitions, self.datasets = manifest["partitions"], range(len(manifest["datasets"]))
        by_dataset = [samples_of(each, manifest.get("window"), Path(path).parent) for each in manifest["datasets"]]
        self.samples = list(itertools.chain(*by_dataset))
        self.folder, self.excluded, self.sample_of = Path(path).parent, set(), functools.cache(self._samples_of)
        self.entries = [[] for _ in self.datasets]  # each as its shard, and its number in that
        self.in_shard = {}  # the ids of the samples that begin in each
        self.value_and_grade = {}  # by id
        for d, dataset in enumerate(manifest["datasets"]):
            before = sum(map(len, by_dataset[:d]))
            for s, shard in enumerate(dataset["shards"]):
                file = self.folder / dataset["root"] / shard["path"]
                own = self.in_shard[d, s] = [before + n for n, rows in enumerate(by_dataset[d]) if rows[0][0] == file]
                count = dataset["selection"]["entries"][s] if "selection" in dataset else len(own)
                self.entries[d] += [((d, s), n) for n in range(count)]
                if "excluded" in dataset:
                    pairs = struct.iter_unpack("<2q", piece(dataset["excluded"]["part"], s, self.folder))
                    self.excluded |= {own[sample] for sample, document in pairs if document == -1}
                if "kinds" in dataset and count:
                    numbers = struct.iter_unpack("<I", piece(dataset["kinds"], s, self.folder))
                    self.value_and_grade |= {n: divmod(each, 2**16) for n, (each,) in zip(own, numbers, strict=True)}
        self.sizes = list(map(len, self.entries))
        self.firsts = [0, *itertools.accumulate(self.sizes)]
        self.cells = [self.firsts[d] + cell for d in self.datasets for cell in self._cells(d, self.entries[d])]
        self.entries = list(itertools.chain(*self.entries))
        rest = manifest.get("rest")
        self.rest = rest if rest and rest.get("shuffle", False) == is_shuffled else None
        self.moments = functools.cache(self._moments)

    def _samples_of(self, shard, number):
        if not (selection := self.manifest["datasets"][shard[0]].get("selection")):
            return self.in_shard[shard]
        data = piece(selection["part"], shard[1], self.folder)
        return selected(data, self.in_shard[shard], number)

    def sample(self, entry, number):
        shard, place = self.entries[entry]
        return self.sample_of(shard, number)[place]

    def is_aligned(self, d):
        return self.manifest["datasets"][d]["arrangement"] == "aligned"

    def is_common(self, d):
        budget = self.manifest.get("budget")
        is_weighted = budget["max_passes"][d] is None if budget else bool(self.weights)
        return is_weighted and 0 < self.sizes[d] < len(self.partitions)

    def phases(self, quotas, p):
        """For each phase, the dataset of each of a partition's moments."""
        data, count = zlib.decompress(base64.b64decode(quotas["dealt"])), len(self.datasets)
        dealt = list(struct.iter_unpack(f"<{count}q", data))
        ends = [[sum(row[d] for row in dealt[:q]) for q in (p, p + 1, len(dealt))] for d in self.datasets]
        for samples in quotas["samples"]:
            lists = []
            for d, (low, high, left) in enumerate(ends):
                taken = [(x * samples[d] + left * d // count) // max(1, left) for x in (low, high)]
                lists.append([d] * (taken[1] - taken[0]))
                ends[d] = low - taken[0], high - taken[1], left - samples[d]
            yield merge(lists)

    def _cells(self, d, entries):
        """For each entry, the first of its cell."""
        if self.is_aligned(d):
            size = min(max(len(entries) // len(self.partitions) // 16, 16), 65_536)
            return [number // size * size for number in range(len(entries))]
        return [number - place for number, (_, place) in enumerate(entries)]

    def lanes(self, p, d, number):
        ranges = [range(self.firsts[d] + a, self.firsts[d] + b) for each, a, b in self.partitions[p] if each == d]
        cut = [list(ids) for whole in ranges for _, ids in itertools.groupby(whole, self.cells.__getitem__)]
        return [Lane(ids[0], ids, number, 0, len(ids), 0) for ids in cut]

    def carried_lanes(self, p, d):
        table = zlib.decompress(base64.b64decode(self.rest["lanes"]))
        values, count = struct.unpack(f"<{len(table) // 8}q", table), len(table) // 72
        columns = [itertools.accumulate(values[n * count : (n + 1) * count]) for n in range(9)]
        for partition, stage, start, stop, number, size, first, last, bitmap in zip(*columns, strict=True):
            if partition == p and self.firsts[d] <= start < self.firsts[d + 1]:
                bits = bits_of(piece(self.rest["bitmaps"], bitmap, self.folder)) if size < stop - start else [1] * size
                ids = [n for n in range(start, stop) if bits[n - start]]
                assert len(ids) == size
                yield Lane(start, ids, number, first, last, stage)

    def turns(self, lane):
        k = hash_of(hash_of(key(self.seed, "samples"), lane.number), lane.start)
        places = (shuffle(len(lane.ids), k, t) if self.is_shuffled else t for t in range(lane.first, lane.last))
        return [self.sample(lane.ids[place], lane.number) for place in places]

    def read(self, d, lanes, is_carried=False):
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
            most = 1 if self.is_aligned(d) else cache and cache["blocks"][d]
            ends_pools = most and (is_carried or m > 2 * most)
            for block in range(up(m, k)):
                ids += merge([self.turns(lane) for i, lane in enumerate(ordered) if i * up(m, k) // m == block])
                ids[-1] = (EndOfPool if ends_pools else EndOfBlock)(ids[-1])
        return ids

    def length(self, p):
        if "quotas" in self.manifest:
            return sum(map(len, self.phases(self.manifest["quotas"], p)))
        return sum(stop - start for _, start, stop in self.partitions[p])

    def _moments(self, p, is_continued):
        """A function that gives the id at each moment."""
        rest = self.rest if is_continued else {}
        begun = [self.read(d, list(self.carried_lanes(p, d)), True) if rest else [] for d in self.datasets]

        def passes(d):
            for number in itertools.count(rest["passes"][d] if rest else 0):
                yield self.read(d, self.lanes(p, d, number))

        def stream(d):
            if self.is_common(d):
                before = rest["read"][d] if rest else 0
                for c in itertools.count():
                    number, place = divmod(before + c * len(self.partitions) + p, self.sizes[d])
                    yield self.sample(self.firsts[d] + place, number)
            yield from begun[d]
            for ids in passes(d):
                assert ids
                yield from ids

        def timetable():
            if "quotas" in self.manifest:
                streams, whole = list(map(stream, self.datasets)), self.phases(self.manifest["quotas"], p)
                for phase in itertools.chain(self.phases(rest["quotas"], p) if rest else (), itertools.cycle(whole)):
                    yield from (next(streams[d]) for d in phase)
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
        if i >= n and "quotas" in self.manifest:
            i = n - 1 - (i - n) % n if n else 0
        elif i >= n:
            if not own:
                return self.sample(p % len(self.entries), 0)
            is_narrow = "cache" in self.manifest or any(map(self.is_aligned, self.datasets))
            ends = (
                j + 1 for j in range(own) if isinstance(self.id_of_position(p, epoch, n + j, is_carried), EndOfBlock)
            )
            i = n + (i - n) % (next(ends, own) if is_narrow else own)
        return int(self.id_of_position(p, epoch, i, is_carried))

    def stand_in(self, p, epoch, i, is_carried):
        for within in is_carried, False:
            n = max(1, self.lengths(within)[p])
            for j in range(n):
                if (sample := self.id_at(p, epoch, (i + j) % n, within)) not in self.excluded:
                    return sample
        raise Refused

    def id_of_position(self, p, epoch, i, is_carried):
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


def cut(items, m):
    return [items[len(items) * j // m : len(items) * (j + 1) // m] for j in range(m)]


def spread(a, rooms):
    given = [a * together // (sum(rooms) or 1) for together in itertools.accumulate(rooms, initial=0)]
    return [after - before for before, after in itertools.pairwise(given)]


class Buckets:
    """An epoch of a manifest with buckets."""

    def __init__(self, order, epoch, is_carried, batch_size, budget):
        self.order, self.epoch, self.is_carried, self.n = order, epoch, is_carried, order.lengths(is_carried)
        self.fields = order.manifest["buckets"]
        self.tally = self.fields["rest" if is_carried else "epoch"]
        self.edges, most = self.fields["edges"][::-1], min(batch_size or 65_536, 65_536)
        self.sizes = [
            max((size for size in range(1, most + 1) if size * edge <= budget), default=1) if budget else most
            for edge in self.edges
        ]
        if budget and budget < self.fields.get("longest", 0):
            raise Refused
        table = piece(self.tally["part"], 0, order.folder)
        self.tallied = [Counter() for _ in self.n]
        for p, kind, count in zip(*cut(struct.unpack(f"<{len(table) // 8}q", table), 3), strict=True):
            self.tallied[p][divmod(kind, len(self.edges))] += count

    def kind(self, sample):
        value, grade = self.order.value_and_grade[sample]
        grades = [int.from_bytes(struct.pack(">f", edge)[:2], "big") for edge in self.edges]
        return value, max(bucket for bucket, edge in enumerate(grades) if edge >= grade)

    def fill(self, items):
        """Each item begins with its value and bucket."""
        filled = []
        for item in sorted(items, key=lambda item: item[:2]):
            if not filled or filled[-1][0][0] != item[0] or len(filled[-1]) == self.sizes[filled[-1][0][1]]:
                filled.append([])
            filled[-1].append(item)
        return filled

    def most_needed(self, p):
        unit, tallied, pools = 2**30, self.tallied[p], self.tally["pools"]
        costs = [up(unit, size) for size in self.sizes]
        waste = unit - unit // self.sizes[-1] + sum(unit - unit * a // b for a, b in itertools.pairwise(self.sizes))
        if not self.tally.get("varies"):
            if pools == 1:
                return len(self.fill(tallied.elements()))
            by_value = itertools.groupby(sorted(tallied.elements()), lambda kind: kind[0])
            each_value = [[costs[bucket] for _, bucket in kinds] for _, kinds in by_value]
            return sum(min(len(own), (sum(own) + pools * waste) // unit) for own in each_value)
        manifest, longest, c = self.order.manifest, max(self.n), self.n[p] * costs[0]
        arrangements = {each["arrangement"] for each in manifest["datasets"]}
        is_narrow = "cache" in manifest or ("rest" in manifest and ("weights" in manifest or "budget" in manifest))
        repeats = [each["selection"].get("most", 1) if "selection" in each else 1 for each in manifest["datasets"]]
        q = math.ceil(max(repeats)) if is_narrow else 1
        if self.order.is_shuffled and "aligned" not in arrangements and (not is_narrow or arrangements == {"shuffled"}):
            x = [costs[bucket] for each in self.tallied for _, bucket in each.elements()]
            deviation = math.isqrt(
                q * longest * (len(x) * sum(each**2 for each in x) - sum(x) ** 2) // (len(x) ** 2 or 1)
            )
            own = sum(costs[bucket] for _, bucket in tallied.elements())
            c = min(c, own + 10 * deviation + 20 * min(q, longest) * (costs[0] - costs[-1]))
        return min(self.n[p], (c + min(pools * len(self.fields["values"]), longest) * waste) // unit)

    def steps(self, remainder):
        steps = max(map(self.most_needed, range(len(self.n))))
        if remainder == "even":
            steps = min(steps, *self.n)
        if remainder == "drop" or any(len(self.fill(each.elements())) > steps for each in self.tallied):
            raise Refused
        return steps

    def pools(self, p, t):
        """Each a list of (value, bucket, position)."""
        ids = [self.order.id_of_position(p, self.epoch, i, self.is_carried) for i in range(self.n[p])]
        items = [(*self.kind(sample), i) for i, sample in enumerate(ids)]
        quotas = (self.order.rest if self.is_carried else self.order.manifest).get("quotas")
        ends = itertools.accumulate(map(len, self.order.phases(quotas, p) if quotas else ()), initial=0)
        ends = sorted({*ends, len(ids), *(i + 1 for i, sample in enumerate(ids) if isinstance(sample, EndOfPool))})
        pools = [each for a, b in itertools.pairwise(ends) for each in cut(items[a:b], up(b - a, 65_536))]
        return [list(itertools.chain(*each)) for each in cut(pools, min(len(pools), t))]

    def batches_of(self, pool, steps):
        batches = []
        for _, (*own, last) in itertools.groupby(self.fill(pool), lambda batch: batch[0][0]):
            if own and len(last) < len(own[-1]):
                both = own.pop() + last
                own, last = [*own, both[: up(len(both), 2)]], both[up(len(both), 2) :]
            batches += [*own, last]
        lacking = steps - len(batches)
        full = [int(len(batch) == self.sizes[batch[0][1]] > 1) for batch in batches]
        rooms = full if sum(full) >= lacking else [len(batch) - 1 for batch in batches]
        cuts = zip(batches, spread(lacking, rooms), strict=True)
        return sorted((each for batch, more in cuts for each in cut(batch, 1 + more)), key=lambda batch: batch[0][1])

    def positions(self, p, steps):
        """Those of each step."""
        t, found = self.tally["pools"], {}
        while True:
            pools = self.pools(p, t)
            needs = [len(self.fill(pool)) for pool in pools]
            if (spare := min(steps, self.n[p]) - sum(needs)) >= 0:
                break
            if not (t := len(pools) // 2):
                raise Refused
        rooms = [len(pool) - need for pool, need in zip(pools, needs, strict=True)]
        k = key(self.order.seed, "steps", self.epoch if self.order.is_shuffled else 0)
        for pool, need, more in zip(pools, needs, spread(spare, rooms), strict=True):
            own = sorted(range(len(found), len(found) + need + more), key=lambda s: hash_of(k, s))
            found |= zip(own, self.batches_of(pool, need + more), strict=True)
        return [[i for *_, i in found[s]] if s in found else [s] for s in range(steps)]


def without_excluded(order, batch, remainder, stand_in):
    left = [each for each in batch if each[0] not in order.excluded]
    if remainder == "keep":
        return [each for each in left if not each[1]]
    if left and remainder != "mask":
        return left
    other = left[0][0] if left else stand_in()
    return [
        (other, True) if each[0] in order.excluded else each for each in batch[: None if remainder == "mask" else 1]
    ]


def bucketed_batches(order, epoch, batch_size, budget, remainder, is_carried):
    buckets = Buckets(order, epoch, is_carried, batch_size, budget)
    steps = buckets.steps(remainder)

    def read(p, positions):
        batch = [(order.id_at(p, epoch, i, is_carried), i >= buckets.n[p]) for i in positions]
        if remainder in ("pad", "mask") and not budget:
            batch += [(batch[j % len(batch)][0], True) for j in range(batch_size - len(batch))]
        stand_in = functools.partial(order.stand_in, p, epoch, positions[0], is_carried)
        return without_excluded(order, batch, "even" if budget and remainder == "mask" else remainder, stand_in)

    partitions = [p for node in order.manifest["nodes"] for p in node["partitions"]]
    return [list(filter(None, (read(p, each) for each in buckets.positions(p, steps)))) for p in partitions]


def batches(order, epoch, ranks, batch_size, remainder, consumed=0, is_carried=False, budget=None):
    """For each rank its batches, each a list of (id, is_padding). `ranks` is the number on each node."""
    if "buckets" in order.manifest:
        if consumed or sum(ranks) != len(order.partitions):
            raise Refused
        return bucketed_batches(order, epoch, batch_size, budget, remainder, is_carried)
    nodes, n = [node["partitions"] for node in order.manifest["nodes"]], order.lengths(is_carried)
    global_batch = sum(ranks) * batch_size
    if remainder == "even":
        given, is_pooled = given_evenly(nodes, n, consumed, global_batch, batch_size, is_carried)
    else:
        given = given_with_padding(nodes, n, consumed, global_batch, remainder)
        is_pooled = global_batch % len(n) or consumed % len(n)

    def listed(partitions):
        return [
            [(p, i) for p in partitions for i in range(before[p], after[p])]
            for before, after in itertools.pairwise(given)
        ]

    def read(positions):
        batch = [(order.id_at(p, epoch, i, is_carried), i >= n[p]) for p, i in positions]
        return without_excluded(
            order, batch, remainder, lambda: order.stand_in(positions[0][0], epoch, positions[0][1], is_carried)
        )

    found = []
    for node, count in zip(nodes, ranks, strict=True):
        for r in range(count):
            if is_pooled or len(node) % count:
                own = [step[r * len(step) // count : (r + 1) * len(step) // count] for step in listed(node)]
            else:
                own = listed(node[r * len(node) // count : (r + 1) * len(node) // count])
            found.append(list(filter(None, map(read, own))))
    return found


def position_in(state):
    """A state in the form of a manifest's `start`."""
    pairs = (each.split("=") for each in (state["pace"] or "").split())
    pace = {name: int(value) if value.isdigit() and name != "layout" else value for name, value in pairs}
    return {**state, "pace": pace, "is_carried": state["carryover"] is not None}


def batches_from(order, position, ranks, batch_size, remainder, budget=None):
    """Those that follow a position, to the end of its epoch."""
    pace, consumed, done = position.get("pace", {}), position.get("consumed", 0), 0
    if pace.get("global_batch_size") == sum(ranks) * (batch_size or 65_536):
        consumed, done = pace["since"], pace["steps_since"]
    epoch, is_carried = position["epoch"], position.get("is_carried", False)
    found = batches(order, epoch, ranks, batch_size, remainder, consumed, is_carried, budget)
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
