"""spec/earlier-orders.md, followed to the letter. It shares no code with shardtool."""

import functools
import itertools
from collections import Counter
from pathlib import Path

from tests.spec.independent_reader import key, load, permuted, samples_of, schedule


def merged(lists):
    if len(lists) == 1:
        return list(lists[0])
    first, second = merged(lists[: len(lists) // 2]), merged(lists[len(lists) // 2 :])
    a, n = len(first), len(first) + len(second)
    return [(first if ((i + 1) * a + n // 2) // n > (i * a + n // 2) // n else second).pop(0) for i in range(n)]


def pieces_of(items, samples):
    pieces = {}
    for d, sample in items:
        pieces.setdefault((d, samples[d][sample][0][0]), []).append((d, sample))
    return list(pieces.values())


def shuffled(items, text, *more):
    return permuted(items, key(text, *more)) if text else items


def in_blocks(items, text, most, samples):
    """One pass over some items of one dataset."""
    pieces = shuffled(pieces_of(items, samples), text)
    m = len(pieces)
    count = -(-m // most)
    blocks = ([item for piece in pieces[b * m // count : (b + 1) * m // count] for item in piece] for b in range(count))
    return [item for b, block in enumerate(blocks) for item in shuffled(block, text, b)]


def items_of(plan, p):
    return [(d, sample) for d, start, stop in plan["partitions"][p] for sample in range(start, stop)]


def padding_of(plan, p, epoch, order, ordinary, samples):
    """What the positions past a partition's end stand for, again and again."""
    if "cache" not in plan:
        return order or ordinary
    (piece,) = [each for each in pieces_of(items_of(plan, p), samples) if (order or ordinary)[-1] in each]
    return permuted(piece, key(plan["seed"], "padding", epoch, p))


def whole_pass(plan, p, d, number, samples):
    items = items_of(plan, p)
    own = [item for item in items if item[0] == d]
    if "cache" in plan:
        return in_blocks(own, f"{plan['seed']}/blocks/{number}/{p}/{d}", plan["cache"]["blocks"][d], samples)
    if "weights" in plan:
        return permuted(own, key(plan["seed"], "pass", number, p, d))
    return permuted(own, key(plan["seed"], "epoch", number, p, *([d] if own != items else [])))


def partition_order(plan, p, epoch, samples=None):
    """(dataset, sample) at each position. `plan` has a seed and partitions, and perhaps weights."""
    items = items_of(plan, p)
    if "weights" not in plan:
        return merged([whole_pass(plan, p, d, epoch, samples) for d in sorted({d for d, _ in items})])
    sizes, one_pass = Counter(d for d, _ in items), functools.cache(lambda d, r: whole_pass(plan, p, d, r, samples))
    draws = itertools.islice(schedule(plan["weights"]), epoch * len(items), (epoch + 1) * len(items))
    return [one_pass(d, c // sizes[d])[c % sizes[d]] for d, c in draws]


def read_before(carryover):
    orders = (partition_order(carryover, q, carryover["epoch"]) for q in range(len(carryover["partitions"])))
    return {item for order, count in zip(orders, carryover["consumed"], strict=True) for item in order[:count]}


def strand_order(progress, strand, samples):
    shuffle = progress["shuffles"][strand["shuffle"]]
    d, text = shuffle["dataset"], shuffle.get("key")
    items = [(d, sample) for start, stop in shuffle["spans"] for sample in range(start, stop)]
    order = in_blocks(items, text, most, samples) if (most := shuffle.get("block_shards")) else shuffled(items, text)
    own = {(d, sample) for start, stop in strand["spans"] for sample in range(start, stop)}
    if shuffle.get("is_carried"):
        own -= read_before(progress["carryover"])
    return [item for item in order if item in own][-strand["left"] :]


def continued_order(plan, p, epoch, samples):
    """The rest of the interrupted epoch or, with weights, a later one."""
    progress, items = plan["progress"], items_of(plan, p)

    def queued(d):
        stages = progress["queues"][p][d].get("stages", [])
        return [item for stage in stages for item in merged([strand_order(progress, each, samples) for each in stage])]

    def stream(d):
        yield from queued(d)
        for number in itertools.count(progress["queues"][p][d].get("next_pass", 0)):
            yield from whole_pass(plan, p, d, number, samples)

    datasets = sorted({d for d, _ in items})
    if "weights" not in plan:
        return merged(list(map(queued, datasets)))
    streams, remaining, later = list(map(stream, datasets)), progress["remaining"][p], epoch - progress["epoch"]
    drawn = (next(streams[d]) for d, _ in itertools.islice(schedule(plan["weights"]), progress.get("turn", 0), None))
    first = remaining + (later - 1) * len(items) if later else 0
    return list(itertools.islice(drawn, first, first + (len(items) if later else remaining)))


def batches(path, epoch, node, local_rank, ranks, batch_size, remainder="pad", consumed=0, carried=False):
    """Each a list of (rows, is_padding)."""
    manifest = load(path)
    assert manifest["order"] == ("blocks-1" if "cache" in manifest else "feistel-1")
    samples = [samples_of(dataset, manifest.get("window"), Path(path).parent) for dataset in manifest["datasets"]]
    ordinary = orders = [partition_order(manifest, p, epoch, samples) for p in range(len(manifest["partitions"]))]
    if "progress" in manifest and (carried or ("weights" in manifest and epoch > manifest["progress"]["epoch"])):
        orders = [continued_order(manifest, p, epoch, samples) for p in range(len(orders))]
    elif carried:
        read = read_before(manifest["carryover"])
        orders = [[item for item in order if item not in read] for order in ordinary]
    if carried:
        assert list(map(len, orders)) == (manifest.get("progress") or manifest["carryover"])["remaining"]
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
