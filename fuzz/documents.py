"""A document is refused with an Error, or is sound enough to be staged and ordered."""

import contextlib
import json
import random

import msgspec
import numpy as np

from shardtool.core import urls
from shardtool.core.errors import Error
from shardtool.documents import codec
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.history import Rest, Start
from shardtool.documents.holdings import Holdings
from shardtool.documents.index import Index
from shardtool.documents.manifest import Manifest, Node, Window
from shardtool.documents.shard_files import ShardFile
from shardtool.documents.staged import StagedFolder
from shardtool.documents.staged_shards import StagedShard
from shardtool.documents.state import State
from shardtool.legacy.orders.progress import Carryover, PassProgress, Queue, Shuffle, Strand
from shardtool.order.standing import Remnant, tabled
from shardtool.partitioning.overview import changes_of
from shardtool.schedule.orders import order_of, rest_of_epoch
from shardtool.schedule.states import parse_state

FOLDER = StagedFolder("/staged")  # only its names are worked out
NOT_A_DOCUMENT = msgspec.DecodeError, ValueError, RecursionError
EXTREMES = [0, 1, -1, 2, 12, 2**31, 2**61, 2**62 - 1, 2**62, 2**63, 10**30, None, True, [], {}, "", ".", "..", "/"]
EXTREMES += ["a/../..", "//a", "a\0", "s3://", "https://[", "dask://a", "grouped", "source", "csv", "\x1b[2J"]


def seeds():
    shards = [Shard(path=f"shards/{n}.tar", bytes=9, rows=6, hash=f"{n}" * 32, staged_bytes=9) for n in range(2)]
    dataset = Dataset(root=".", format="tar", arrangement="sequential", sequences=[5, 7], shards=shards)
    halves = [[(0, 0, 6)], [(0, 6, 12)]]
    nodes = [Node(ranks=1, partitions=[0]), Node(ranks=1, partitions=[1])]
    plain = Manifest(order="feistel-1", seed=0, nodes=nodes, partitions=halves, datasets=[dataset])
    carried = Carryover(state="", epoch=1, seed=0, shuffle=True, partitions=halves, consumed=[1, 1], remaining=[5, 5])
    mixed = [[(0, 0, 6), (1, 0, 6)], [(0, 6, 12), (1, 6, 12)]]
    shuffles = [Shuffle(dataset=0, number=1, spans=[(0, 12)], key="k", is_carried=True)]
    queues = [[Queue(stages=[[Strand(shuffle=0, spans=[(n, n + 6)], left=2)]], next_pass=2)] for n in (0, 6)]
    stopped = {"name": "n", "state": "s", "epoch": 1, "shuffle": True, "remaining": [2, 2], "read": [20]}
    progress = PassProgress(**stopped, shuffles=shuffles, queues=queues, carryover=carried)
    table, bitmaps = tabled([Remnant(0, 2, 0, 6, 1, 6, 4, 6), Remnant(1, 2, 6, 12, 1, 3, 1, 3, b"\xa8")])
    rest = Rest(epoch=2, shuffle=True, lengths=[2, 2], passes=[3], read=[32], lanes=table.packed(), bitmaps=bitmaps)
    start = Start(given="s", plan=0, stopped_epoch=2, shuffle=True, epoch=2, is_carried=True)
    lanes = {"order": "lanes-1", "lineage": "n", "start": start, "rest": rest}
    for changes in (
        {**lanes, "history": [plain.summary("old.json")]},
        {**lanes, "weights": [1]},
        {"order": "lanes-1", "weights": [3, 1], "partitions": mixed, "datasets": [dataset, dataset]},
        {"progress": progress, "history": [plain.summary("old.json")]},
        {"progress": progress, "weights": [1]},
        {},
        {"carryover": carried, "pins": {"a*": 1}},
        {"window": Window(length=2, stride=1), "partitions": [[(0, 0, 5)], [(0, 5, 10)]]},
        {"weights": [3, 1], "partitions": mixed, "datasets": [dataset, dataset]},
    ):
        yield msgspec.json.encode(msgspec.structs.replace(plain, **changes))
    yield codec.encode(plain)
    yield msgspec.json.encode(Index(samples=12, dataset=dataset))
    yield msgspec.json.encode(State(data="a", plan="b", shuffle=True, epoch=1, consumed=2))


def mutate(data, seed):
    """Change one value and keep the JSON whole, which changes to bytes seldom do. None if it is not JSON."""
    chance = random.Random(seed)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return None
    places, unvisited = [], [document]
    while unvisited:
        holder = unvisited.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder) if isinstance(holder, list) else 0):
            places.append((holder, key))
            unvisited.append(holder[key])
    if not places:
        return None
    (holder, key), (other, other_key) = chance.choices(places, k=2)
    holder[key] = json.loads(json.dumps(chance.choice([chance.choice(EXTREMES), other[other_key]])))
    return json.dumps(document, separators=(",", ":")).encode()


def check(data):
    for kind in (Manifest, Index):
        texts = [data]
        # A stranger can compute the checksum too.
        with contextlib.suppress(*NOT_A_DOCUMENT):
            texts.append(codec.encode(msgspec.json.decode(data, type=kind)))
        for text in texts:
            with contextlib.suppress(Error):
                _use(codec.decode(text, kind, "fuzzed.json"))
    try:
        fields = msgspec.json.decode(data)
    except NOT_A_DOCUMENT:
        return
    with contextlib.suppress(Error):
        parse_state(fields).to_dict()


def _use(document):
    for dataset in document.datasets if isinstance(document, Manifest) else [document.dataset]:
        for shard in dataset.shards:
            for root in ("/data", "s3://bucket/data"):
                assert urls.join(root, shard.path).startswith(root + "/")
                assert urls.join(root, shard.groups_path).startswith(root + "/")
            for path in StagedShard.of(FOLDER, ShardFile(dataset, shard, 0)).data_paths:
                assert FOLDER.OWN_NAME.fullmatch(path.removeprefix(FOLDER.shards + "/"))
    if isinstance(document, Manifest):
        FOLDER.identity(document)
        shares = Holdings(document)
        for node in range(len(document.nodes)):
            assert all(0 <= shard < len(document.datasets[d].shards) for d, shard in shares.of_node(node))
        changes_of(document, {}, [""] * len(document.datasets))
        for order in [
            order_of(document, shuffle=True),
            *([rest_of_epoch(document)] if document.rest_name is not None else []),
        ]:
            ids = order.ids(0, 2, np.arange(4))
            assert 0 <= ids.min() <= ids.max() < shares.first_ids[-1]
