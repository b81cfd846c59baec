"""A training run whose nodes change, and datasets of every kind to run it on."""

import itertools
import json
import tempfile
from pathlib import Path

from hypothesis import strategies as st

import shardtool
from tests.support.data import flat, make_source, write_table

SAMPLES = 210
GROUP_OF = [group for group in range(60) for _ in range(1 + group % 6)]  # by id

topologies = st.lists(st.integers(1, 3), min_size=1, max_size=4)


@st.composite
def changes(draw):
    """The old ranks per node, the new ones, and the nodes that were lost."""
    old = draw(topologies)
    return old, draw(topologies), draw(st.lists(st.integers(0, len(old) - 1), unique=True, max_size=2))


def make_datasets(folder):
    """The arguments of `plan` for each kind of data. Each holds the ids below SAMPLES."""
    raw = make_source(folder / "raw", (61, 3, 30, 19, 32, 57, 8))
    shardtool.reshard(raw, folder / "even", world_size=12, jobs=1)
    write_table(folder / "users.parquet", {"id": range(SAMPLES), "user": GROUP_OF})
    shardtool.reshard(folder / "users.parquet", folder / "grouped", world_size=4, group_by="user", jobs=1)
    shardtool.reshard(raw, folder / "aligned", world_size=5, align_by="id", jobs=1)
    shardtool.reshard(make_source(folder / "first", (130,), "tar"), folder / "tars", world_size=6, jobs=1)
    second = make_source(folder / "second", (50, 30), "jsonl", first=130)
    kinds = {name: [folder / name] for name in ("raw", "even", "grouped", "aligned")}
    return {**kinds, "several": [folder / "tars", second]}


class Run:
    """One manifest, and the folders of the machines that its nodes run on."""

    def __init__(self, root, planned, folders):
        self.root, self.planned, self.folders = root, planned, folders
        self.manifest = planned.manifest
        self.ranks = [node.ranks for node in planned.nodes]
        self.staged = [shardtool.stage(self.manifest, to=to, node=node) for node, to in enumerate(folders)]

    @classmethod
    def start(cls, parent, datasets, ranks, **options):
        root = Path(tempfile.mkdtemp(dir=parent))
        planned = shardtool.plan(*datasets, output=root / "0.json", nodes=len(ranks), ranks_per_node=ranks, **options)
        return cls(root, planned, [tempfile.mkdtemp(dir=root) for _ in ranks])

    def replan(self, ranks, **options):
        """Survivors keep their folders, and added nodes start with empty ones."""
        output = Path(tempfile.mkdtemp(dir=self.root), "manifest.json")
        planned = shardtool.plan(
            previous=self.manifest, output=output, nodes=len(ranks), ranks_per_node=ranks, **options
        )
        was = [node.previous_node for node in planned.nodes]
        return Run(self.root, planned, [tempfile.mkdtemp(dir=self.root) if n is None else self.folders[n] for n in was])

    def readers(self, batch_size, state=None, ranks=None, remainder="mask", **options):
        readers = [
            shardtool.Reader(
                self.manifest,
                local=self.folders[node],
                batch_size=batch_size,
                remainder=remainder,
                node=node,
                local_rank=local_rank,
                ranks_per_node=count,
                **options,
            )
            for node, count in enumerate(ranks or self.ranks)
            for local_rank in range(count)
        ]
        for reader in readers if state else ():
            reader.load_state_dict(state)
        return readers

    def ids_by_node(self):
        """What each node reads in an ordinary epoch."""
        read = iter(train(self.readers(64)))
        return [set(trained(itertools.islice(read, ranks))) for ranks in self.ranks]


def train(readers, steps=None):
    """Each rank's next batches."""
    return [list(itertools.islice(reader, steps)) for reader in readers]


def trained(batches_by_rank):
    """The ids of the samples that are not marked as padding, sorted."""
    return sorted(int(sample["id"]) for sample in flat(flat(batches_by_rank)) if not sample.get("__padding__"))


def saved(readers):
    """The state as it comes back from a checkpoint. Every rank must have the same."""
    (text,) = {json.dumps(reader.state_dict()) for reader in readers}
    return json.loads(text)
