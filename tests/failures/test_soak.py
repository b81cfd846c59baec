"""Ranks with workers train while bits flip, files vanish and the store comes and goes."""

import contextlib
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

import shardtool
from tests.support import caches
from tests.support.outages import Gate
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.frameworks]

EPOCHS = 6
OUTAGE_SECONDS = 0.5


def disturb(folder, gate, chance):
    """Unfinished files are not spared."""
    if chance.random() < 0.02:
        gate.shut()
        time.sleep(OUTAGE_SECONDS)
        gate.open()
        return
    with contextlib.suppress(OSError, IndexError, ValueError):
        path = chance.choice(sorted(each for each in folder.rglob("*-staged.*") if each.parent.name != "manifests"))
        if chance.random() < 0.25:
            path.unlink()
            return
        with open(path, "r+b", buffering=0) as file:
            at = chance.randrange(os.fstat(file.fileno()).st_size)
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1 << chance.randrange(8)]), at)


@pytest.mark.parametrize(("seed", "format", "is_cached"), [(1, "parquet", True), (2, "jsonl", False)])
def test_the_batches_are_those_of_an_undisturbed_run(tmp_path, s3, seed, format, is_cached):
    dataset = caches.resharded(tmp_path, 24, format=format, dst=f"{s3.new_bucket()}/even", world_size=2)
    shardtool.annotate(dataset, map=lambda sample: {"latent": [sample["id"]] * 50}, jobs=1)
    plan, local = caches.planned(tmp_path, dataset, 0.7, nodes=1, ranks_per_node=2), tmp_path / "local"
    if not is_cached:
        plan = shardtool.plan(dataset, output=tmp_path / "whole.json", nodes=1, ranks_per_node=2)
        for folder in local, tmp_path / "node-0":
            shardtool.stage(plan.manifest, to=folder)
    expected = [[list(reader) for _ in range(EPOCHS)] for reader in caches.readers(plan, tmp_path, 4, with_origin=True)]
    outputs, chance = [tmp_path / f"{rank}.out" for rank in range(2)], random.Random(seed)
    with Gate(s3.endpoint) as gate, contextlib.ExitStack() as running:
        gate.open()
        ranks, environment = [], {**os.environ, "AWS_ENDPOINT_URL": gate.endpoint}
        for rank, output in enumerate(outputs):
            command = [sys.executable, Path(__file__).with_name("soak_rank.py"), plan.manifest, local, rank, EPOCHS]
            file = running.enter_context(open(output, "w"))
            ranks.append(running.enter_context(subprocess.Popen(map(str, command), stdout=file, env=environment)))
            running.callback(ranks[-1].kill)
        wait_until(lambda: any(each.stat().st_size for each in outputs) or any(each.poll() for each in ranks))
        while any(each.poll() is None for each in ranks):
            disturb(local, gate, chance)
            time.sleep(0.1)
    assert [each.returncode for each in ranks] == [0, 0]
    printed = [list(map(json.loads, each.read_text().splitlines())) for each in outputs]
    assert [lines[:-1] for lines in printed] == expected
    assert sum(lines[-1] for lines in printed), "something was repaired"
