"""The design's promises about reading, checked on any manifest."""

import contextlib
import json
import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import strategies as st

import shardtool
from tests.support.cluster import Cluster, epoch_of, real
from tests.support.data import FORMATS, flat, id_of

formats = st.sampled_from(FORMATS)
seeds = st.integers(-5, 2**40)
batch_sizes = st.integers(1, 7)
node_lists = st.lists(st.integers(1, 3), min_size=1, max_size=3)  # ranks on each node


@contextlib.contextmanager
def fresh_folder():
    """One for each Hypothesis example, which pytest's fixtures cannot give."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def has_steps(reader):
    """With remainder="drop", a reader is refused if its epochs would be empty."""
    try:
        assert len(reader)
    except shardtool.Error as error:
        assert "every epoch would be empty" in str(error)
        return False
    return True


def is_even(reader):
    """With remainder="even", a reader is refused if some batches would be empty or under half full."""
    try:
        assert len(reader)
    except shardtool.Error as error:
        assert all(f'"{other}"' in str(error) for other in ("mask", "pad", "drop", "keep")), error
        return False
    return True


def can_be_even(lengths, batch_size):
    """Whether ranks with so many samples can take equal steps, in batches that are at least half full."""
    steps = -(-max(lengths) // batch_size)
    return min(lengths) >= (steps * max(1, batch_size // 2) if steps > 1 else 1)


def check_even_sizes(batches_by_rank, batch_size):
    """The ranks take equal steps, and a batch is under half full only if it is its rank's whole epoch."""
    (steps,) = set(map(len, batches_by_rank))
    least = max(1, batch_size // 2) if steps > 1 else 1
    assert all(least <= len(batch) <= batch_size for batch in flat(batches_by_rank))


def spread(counts):
    counts = list(counts)
    return max(counts) - min(counts)


def on_disk(folder):
    """Of the shards and their offsets files, without the copy of the manifest."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return sum(path.stat().st_size for path in files if path.suffix != ".json")


def check_reading(planned, folder, batch_size, expected, name=id_of):
    """Checks Once, No hang, Pinned, Resumable and the plan's own report. Returns each rank's samples of epoch 0.

    `planned` is the result of `plan`, and `expected` lists what `name` gives for every sample.
    """
    cluster = Cluster(planned.manifest, folder)
    readers = cluster.readers(batch_size, remainder="mask")
    first, second = ([epoch_of(reader, epoch) for reader in readers] for epoch in (0, 1))
    held = [list(map(name, real(batches))) for batches in first]

    assert Counter(flat(held)) == Counter(expected)
    longest = max(map(len, held))
    for batches in first + second:
        assert list(map(len, batches)) == [batch_size] * -(-longest // batch_size)
    dropping = cluster.readers(batch_size, remainder="drop")
    assert {len(list(reader)) for reader in dropping if has_steps(reader)} == (
        {min(map(len, held)) // batch_size} - {0}
    )
    for before, batches in zip(held, second, strict=True):
        after = list(map(name, real(batches)))
        assert Counter(after) == Counter(before)
        assert after != before or len(before) < 10
    check_resuming(cluster, batch_size, [one + two for one, two in zip(first, second, strict=True)], remainder="mask")

    readers = cluster.readers(batch_size)
    assert set(map(is_even, readers)) == {can_be_even(list(map(len, held)), batch_size)}
    if is_even(readers[0]):
        even = [list(reader) for reader in readers]
        check_even_sizes(even, batch_size)
        assert [list(map(name, flat(batches))) for batches in even] == held
        check_resuming(cluster, batch_size, [[*own, *reader] for own, reader in zip(even, readers, strict=True)])

    counts = iter(map(len, held))
    assert [node.samples for node in planned.nodes] == [sum(next(counts) for _ in range(n)) for n in cluster.ranks]
    assert [node.fetch_bytes for node in planned.nodes] == [each.fetched_bytes for each in cluster.staged]
    assert (planned.samples, planned.padding) == (len(expected), longest * len(held) - len(expected))
    return [real(batches) for batches in first]


def check_resuming(cluster, batch_size, unbroken, **options):
    """One rank's state from the middle of epoch 0 carries every rank through `unbroken`, its epochs 0 and 1."""
    saver = cluster.readers(batch_size, **options)[0]
    steps = len(saver) // 2
    for _ in zip(range(steps), saver, strict=False):
        pass
    state = json.loads(json.dumps(saver.state_dict()))
    for reader, batches in zip(cluster.readers(batch_size, **options), unbroken, strict=True):
        reader.load_state_dict(state)
        assert [*reader, *reader] == batches[steps:]
