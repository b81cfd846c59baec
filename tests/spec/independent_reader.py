"""docs/order.md and docs/formats.md, followed to the letter. It shares no code with shardtool."""

import itertools
import json
from pathlib import Path

import xxhash

WORD = 2**64


def key(*parts):
    return xxhash.xxh3_64_intdigest("/".join(str(part) for part in parts).encode())


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % WORD
    return x ^ x >> 31


def hash_of(k, i):
    return mix(mix((i + 0x9E3779B97F4A7C15) % WORD) ^ k)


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


def load(path):
    fields = json.loads(Path(path).read_bytes())
    version = 2 if "cache" in fields or "cache" in fields.get("carryover", {}) else 1
    order = "blocks-1" if "cache" in fields else "feistel-1"
    assert (fields.pop("shardtool"), fields.pop("version"), fields["order"]) == ("manifest", version, order)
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


def schedule(weights):
    """Yields (dataset, its earlier draws) for ever."""
    period, margin = sum(weights), max(2, 2 * len(weights) - 2)
    for periods in itertools.count():
        c = [0] * len(weights)
        for t in range(1, period + 1):
            ready = [d for d, w in enumerate(weights) if t * w * margin >= (c[d] * margin + 1) * period]
            d = min((((c[d] + 1) * margin - 1) * period // (weights[d] * margin), d) for d in ready)[1]
            yield d, periods * weights[d] + c[d]
            c[d] += 1


def merged(lists):
    if len(lists) == 1:
        return lists[0]
    first, second = merged(lists[: len(lists) // 2]), merged(lists[len(lists) // 2 :])
    a, n = len(first), len(first) + len(second)
    return [(first if ((i + 1) * a + n // 2) // n > (i * a + n // 2) // n else second).pop(0) for i in range(n)]


def pieces_of(items, samples):
    pieces = {}
    for d, sample in items:
        pieces.setdefault((d, samples[d][sample][0][0]), []).append((d, sample))
    return list(pieces.values())


def in_blocks(plan, p, number, items, samples):
    """One pass over a partition's items of one dataset."""
    d = items[0][0]
    pieces = permuted(pieces_of(items, samples), key(plan["seed"], "blocks", number, p, d))
    m = len(pieces)
    count = -(-m // plan["cache"]["blocks"][d])
    blocks = ([item for piece in pieces[b * m // count : (b + 1) * m // count] for item in piece] for b in range(count))
    return [
        item for b, block in enumerate(blocks) for item in permuted(block, key(plan["seed"], "blocks", number, p, d, b))
    ]


def items_of(plan, p):
    return [(d, sample) for d, start, stop in plan["partitions"][p] for sample in range(start, stop)]


def padding_of(plan, p, epoch, order, ordinary, samples):
    """What the positions past a partition's end stand for, again and again."""
    if "cache" not in plan:
        return order or ordinary
    (piece,) = [each for each in pieces_of(items_of(plan, p), samples) if (order or ordinary)[-1] in each]
    return permuted(piece, key(plan["seed"], "padding", epoch, p))


def partition_order(plan, p, epoch, samples=None):
    """(dataset, sample) at each position. `plan` has a seed and partitions, and perhaps weights."""
    items = items_of(plan, p)
    datasets = sorted({d for d, _ in items})
    if "cache" in plan and not plan.get("weights"):
        return merged([in_blocks(plan, p, epoch, [item for item in items if item[0] == d], samples) for d in datasets])
    if len(datasets) == 1 and not plan.get("weights"):
        return permuted(items, key(plan["seed"], "epoch", epoch, p))
    if not plan.get("weights"):
        return merged(
            [
                permuted([item for item in items if item[0] == d], key(plan["seed"], "epoch", epoch, p, d))
                for d in datasets
            ]
        )
    order = []
    for d, c in itertools.islice(schedule(plan["weights"]), epoch * len(items), (epoch + 1) * len(items)):
        own = [item for item in items if item[0] == d]
        if "cache" in plan:
            order.append(in_blocks(plan, p, c // len(own), own, samples)[c % len(own)])
        else:
            order.append(permuted(own, key(plan["seed"], "pass", c // len(own), p, d))[c % len(own)])
    return order


def batches(path, epoch, node, local_rank, ranks, batch_size, remainder="pad", consumed=0, carried=False):
    """Each a list of (rows, is_padding)."""
    manifest = load(path)
    samples = [samples_of(dataset, manifest.get("window"), Path(path).parent) for dataset in manifest["datasets"]]
    ordinary = orders = [partition_order(manifest, p, epoch, samples) for p in range(len(manifest["partitions"]))]
    if carried:
        old = manifest["carryover"]
        read = {
            item for q, count in enumerate(old["consumed"]) for item in partition_order(old, q, epoch, samples)[:count]
        }
        orders = [[item for item in order if item not in read] for order in ordinary]
        assert list(map(len, orders)) == old["remaining"]
    q = manifest["nodes"][node]["partitions"]
    k, per_step = len(q), ranks * batch_size
    end = k * max(map(len, orders)) if remainder != "drop" else k * min(map(len, orders)) - per_step + 1
    for first in range(consumed * k // len(orders), end, per_step):
        turns = sorted(range(first, first + per_step), key=lambda t: (t % k, t))
        batch = []
        for t in turns[local_rank * batch_size :][:batch_size]:
            p, i = q[t % k], t // k
            if i >= len(order := orders[p]):
                i, order = i - len(order), padding_of(manifest, p, epoch, order, ordinary[p], samples)
            dataset, sample = order[i % len(order)]
            batch.append((samples[dataset][sample], t // k >= len(orders[q[t % k]])))
        if batch := [each for each in batch if not (remainder == "keep" and each[1])]:
            yield batch


def reshard_order(sizes, seed):
    """(source, row) in the order that a plain reshard writes."""
    rows = [(source, row) for source, size in enumerate(sizes) for row in range(size)]
    return sorted(rows, key=lambda pair: hash_of(key(seed, "reshard"), pair[0] * 2**40 + pair[1]))


def keyed_place(text, seed):
    a, b = divmod(xxhash.xxh3_128_intdigest(text.encode()), WORD)
    return mix(mix(a ^ key(seed, "keys")) ^ b), b
