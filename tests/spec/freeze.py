"""Stores a sample of every file that this version writes: python -m tests.spec.freeze tests/spec/format-N

Run it once for each new format version, and never for one that has been released.
"""

import json
import sys
import tempfile
from pathlib import Path

import fsspec
import pyarrow as pa

import shardtool
from tests.support.data import FORMATS, make_source, write_table
from tests.support.trees import tree

# Documents record where they were written, and this place is the same on every machine.
ORIGIN = "memory://frozen"
BATCH_SIZE = 3
MASKED = "empty.json"  # It has fewer samples than ranks, which the default remainder refuses.
BUDGET = 15  # for the manifests whose names begin with "lengths"


def readers(manifest, staged, **options):
    """Every manifest here has one rank a node."""
    options = {"local": staged, "batch_size": BATCH_SIZE, "local_rank": 0, "ranks_per_node": 1, **options}
    options.setdefault("remainder", "mask" if str(manifest).endswith(MASKED) else None)
    options.setdefault("batch_budget", BUDGET if Path(manifest).name.startswith("lengths") else None)
    nodes = len(shardtool.Reader(manifest, **options).manifest.nodes)
    return [shardtool.Reader(manifest, node=node, **options) for node in range(nodes)]


def as_text(batches):
    """A line for each batch, with every value of every sample."""
    return [repr(batch) for batch in batches]


def _is_limited(reader):
    return reader.manifest.budget and any(reader.manifest.budget.max_passes)


def epochs(manifest, staged, **options):
    """For each rank, the batches of two epochs in a row, or of the one that --max-passes allows."""
    return [as_text([*each, *(() if _is_limited(each) else each)]) for each in readers(manifest, staged, **options)]


def _write_manifests(raw):
    for number, format in enumerate(FORMATS):
        make_source(raw / format, [13, 10], format, first=100 * number)
    write_table(raw / "users/a.parquet", {"id": range(30), "user": [int(n**0.5) for n in range(30)]})
    kinds = {
        "flag": [True, None, False, True, False, True],
        "score": pa.array([0.5, 1, 2, None, 4, 5], pa.float32()),
        "day": pa.array(range(6), pa.date32()),
        "tokens": [[1, 2], [], None, [3, None], [4], [5]],
        "pair": pa.array([[n, -n] for n in range(6)], pa.list_(pa.int16(), 2)),
        "chat": [[{"role": "é" * n, "seen": n % 2 == 0 or None}] * (n % 3) for n in range(6)],
        "tags": pa.array([[("a", n)] for n in range(6)], pa.map_(pa.string(), pa.int8())),
        "data": pa.array([b"\xff" * n for n in range(6)], pa.large_binary()),
        "either": pa.UnionArray.from_sparse(
            pa.array([0, 1] * 3, pa.int8()), [pa.array(range(6)), pa.array(list("abcdef"))]
        ),
    }
    write_table(raw / "kinds/a.arrow", kinds)
    tree(raw / "animals", "ant/0.jpg", "ant/1.jpg", "cow/2.jpg")
    write_table(raw / "animals.jsonl", {"picture": ["animals/ant/0.jpg", "animals/cow/2.jpg"], "legs": [6, 4]})
    write_table(raw / "tokens.jsonl", {"input_ids": [[n] * (1 + n % 5) for n in range(12)], "client": [0, 1] * 6})
    for part in 0, 1, 3:
        write_table(
            raw / f"gaps/part-{part}-of-4.jsonl", {"id": [10 * part + n for n in range(4)], "label": [0, 1] * 2}
        )
    fsspec.filesystem("memory").put(f"{raw}/gaps", f"{ORIGIN}/labelled", recursive=True)
    fsspec.filesystem("memory").put(f"{raw}/tar", f"{ORIGIN}/counted", recursive=True)
    fsspec.filesystem("memory").pipe(f"{ORIGIN}/counted/sizes.json", b'{"part-0.tar": 13, "part-1.tar": 10}')
    fsspec.filesystem("memory").put(f"{raw}/jsonl", f"{ORIGIN}/growing", recursive=True)
    for year in (2024, 2025):
        (raw / f"csv/year={year}").mkdir(parents=True)
        (raw / f"csv/year={year}/a.csv").write_text("id;name\n" + "".join(f"{n};é{n}\n" for n in range(year % 10)))
    fsspec.filesystem("memory").put(f"{raw}/csv", f"{ORIGIN}/csv", recursive=True)
    dialects = {
        "blank-rows.csv": "id\n1\n\n2\n".encode("utf-16"),
        "spaced.csv": b'sep=;\n\nid; name\n3; "a; \\"b\\""\n4; c\nTotal; 7\n',
    }
    fsspec.filesystem("memory").pipe({f"{ORIGIN}/dialects/{name}": content for name, content in dialects.items()})

    def reshard(name, source, **options):
        source = source if "://" in source else raw / source
        return shardtool.reshard(source, f"{ORIGIN}/{name}", nodes=2, seed=5, **options).manifest

    def annotated(manifest):
        shardtool.annotate(manifest.removesuffix("/manifest.json"), map=lambda sample: {"third": sample["id"] % 3})
        return manifest

    def plan(name, *datasets, **options):
        sources = [f"{ORIGIN}/{dataset}" for dataset in datasets]
        return shardtool.plan(*sources, output=f"{ORIGIN}/{name}.json", **{"nodes": 2, **options}).manifest

    shardtool.inspect(f"{ORIGIN}/csv", save_index=f"{ORIGIN}/csv-index.json")
    return [
        reshard("tar", "tar"),
        reshard("parquet", "parquet", align_by="id"),
        reshard("arrow", "arrow", shuffle=False),
        annotated(reshard("jsonl", "jsonl", shards=4)),
        reshard("grouped", "users", group_by="user", order_by="id"),
        reshard("kinds", "kinds"),
        reshard("classes", "animals", read_as="files", classes=["ant", "bee", "cow"]),
        reshard("embedded", "animals.jsonl", embed="picture"),
        reshard("small-shards", "tar", shards=12),
        reshard("packed", "tokens.jsonl", map=dict, pack=8, rank_by="client"),
        reshard("doubted", "gaps", accept=["missing"]),
        reshard("repacked", f"{ORIGIN}/packed"),
        plan("labels", "labelled", accept=["missing"]),
        plan("ungrown", "growing"),
        plan("blocks", "small-shards", cache="130kB"),
        plan("pins", "csv-index.json", pin={"year=2024/*": 1}),
        plan("dialects", "dialects", csv_options={"escape": "backslash", "totals": "skip"}),
        plan("columns", "tar", columns="txt", nodes=3),
        plan("mix", "parquet", "jsonl"),
        plan("weights", "parquet", "jsonl", weights=[0.7, 0.3]),
        plan("windows", "arrow", window=4, stride=3),
        plan("group-windows", "grouped", window=3, stride=2),
        plan("empty", "classes", nodes=4),
        plan("common", "small-shards", "classes", weights=[3, 1], nodes=4),
        plan("aligned-cache", "parquet", cache="130kB"),
        plan("selected", "jsonl", where="third > 0", repeat="third * 0.7", exclude="id = 304"),
        plan("phases", "jsonl", "small-shards", samples=51, phase=["0:jsonl=1", "40%:1,3"], max_passes="jsonl=2"),
        plan("phased-buckets", "jsonl", "small-shards", samples=50, phase="50%:3,1", bucket_by="__row__ % 2"),
        plan("tokens", "packed", tokens=100),
        plan("trimmed", "packed", exclude="__row__ % 3 = 0"),
        plan("lengths", "jsonl", length="1 + id % 7", bucket_by="third", exclude="id = 304"),
        plan("lengths-mix", "parquet", "jsonl", weights=[2, 1], length="1 + id % 7", accept="unaligned"),
        plan("values-cache", "small-shards", bucket_by="__row__ % 2", cache="130kB"),
    ]


def _stop_and_finish(manifest, staged, state=None, steps=1):
    """A state from after some more steps, and each rank's batches from there to the end of the epoch."""
    ranks = readers(manifest, staged)
    for reader in ranks:
        reader.load_state_dict(state) if state else reader.set_epoch(0 if _is_limited(reader) else 1)
    running = list(map(iter, ranks))
    for batches in running * steps:
        next(batches)
    state = ranks[0].state_dict()
    return {"manifest": manifest.removeprefix(f"{ORIGIN}/"), "state": state, "batches": list(map(as_text, running))}


def freeze(folder):
    folder.mkdir()
    staged = folder / "staged"

    def stage(manifest):
        for node in range(len(readers(manifest, staged))):
            shardtool.stage(manifest, to=staged, node=node)
        return manifest

    with tempfile.TemporaryDirectory() as raw:
        manifests = list(map(stage, _write_manifests(Path(raw))))
    stopped = _stop_and_finish(f"{ORIGIN}/tar/manifest.json", staged)
    replan = {"previous": f"{ORIGIN}/tar/manifest.json", "nodes": 3, "resume": stopped["state"]}
    manifests.append(stage(shardtool.plan(output=f"{ORIGIN}/carried.json", **replan).manifest))
    shared = shardtool.plan(f"{ORIGIN}/tar", output=f"{ORIGIN}/four.json", nodes=4).manifest
    # Two ranks with batches of 3 cannot draw equally from four partitions, so this state has a pace.
    manifests.append(stage(shardtool.plan(previous=shared, output=f"{ORIGIN}/shared.json", nodes=2).manifest))
    changed, latest = [_stop_and_finish(f"{ORIGIN}/weights.json", staged)], f"{ORIGIN}/weights.json"
    annealing = {"add": f"{ORIGIN}/small-shards", "weights": [0, 1, 2], "cache": "400kB", "accept": "unaligned"}
    for name, change in ("grown", {"nodes": 3}), ("annealed", {"nodes": 2, "lost": 0, **annealing}):
        state = changed[-1]["state"]
        latest = stage(shardtool.plan(previous=latest, output=f"{ORIGIN}/{name}.json", resume=state, **change).manifest)
        changed.append(_stop_and_finish(latest, staged, state))
    further = [_stop_and_finish(f"{ORIGIN}/jsonl/manifest.json", staged, steps=3)]  # between the steps that share
    further.append(_stop_and_finish(f"{ORIGIN}/lengths.json", staged, steps=2))
    fsspec.filesystem("memory").pipe(
        f"{ORIGIN}/growing/part-2.jsonl", b'{"id": 1, "txt": "a"}\n{"id": 2, "txt": "b"}\n'
    )
    changes = {
        "refreshed": ("ungrown.json", {"refresh": True}),
        "cut-groups": ("grouped/manifest.json", {"nodes": 3}),
        "skipped": ("mix.json", {"skip_steps": 2}),
        "common-grown": ("common.json", {"nodes": 5, "skip_steps": 1}),
        "aligned-grown": ("aligned-cache.json", {"nodes": 3}),
        "lengthened": ("phases.json", {"nodes": 3, "samples": 60, "weights": "jsonl=1,small-shards=1"}),
        "reselected": ("selected.json", {"where": "third < 2", "repeat": "1"}),
        "lengths-grown": ("lengths.json", {"nodes": 3}),
    }
    for name, (earlier, change) in changes.items():
        state = _stop_and_finish(f"{ORIGIN}/{earlier}", staged)["state"]
        planned = shardtool.plan(previous=f"{ORIGIN}/{earlier}", output=f"{ORIGIN}/{name}.json", resume=state, **change)
        further.append(_stop_and_finish(stage(planned.manifest), staged, state, steps=0) | {"state": state})
    # A copy of these tars has another version, so this manifest can be read but never staged again.
    unread = stage(shardtool.plan(f"{ORIGIN}/counted", output=f"{ORIGIN}/unread.json", nodes=2).manifest)
    expected = {
        "unread": epochs(unread, staged),
        "epochs": {manifest.removeprefix(f"{ORIGIN}/"): epochs(manifest, staged) for manifest in [*manifests, latest]},
        "resumes": [
            stopped,
            _stop_and_finish(manifests[-2], staged, stopped["state"]),
            _stop_and_finish(manifests[-1], staged),
            *changed,
            *further,
        ],
    }
    fsspec.filesystem("memory").get(f"{ORIGIN}/", f"{folder}/", recursive=True)
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    freeze(Path(sys.argv[1]).resolve())
