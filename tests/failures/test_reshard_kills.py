"""`reshard` with worker processes, real signals and a real full disk."""

import os
import random
import shlex
import shutil
import signal
import subprocess
import time

import pytest

import shardtool
from tests.failures.stops import KILL, Forked, before_each_change, signal_before_publishing, stamps, tree
from tests.support.command_line import SHARDTOOL, run
from tests.support.data import make_source
from tests.support.waiting import wait_until

OPTIONS = {"world_size": 4, "shards": 24}


@pytest.fixture(scope="module", params=["tar", "parquet"])
def job(request, tmp_path_factory):
    """A source, and what an unbroken run makes of it."""
    folder = tmp_path_factory.mktemp("job")
    source = make_source(folder / "raw", format=request.param, width=300)
    shardtool.reshard(source, folder / "whole", jobs=1, **OPTIONS)
    return source, tree(folder / "whole")


@pytest.mark.slow
def test_kills_at_random_moments_with_other_jobs_and_memory_each_time(job, tmp_path):
    (source, whole), out, chance = job, tmp_path / "out", random.Random(0)
    finished, kills = {}, 0
    while True:
        jobs, memory = chance.choice([(1, "300kB"), (2, "1GB"), (3, "1GB")])

        def slowly(jobs=jobs, memory=memory):
            before_each_change(lambda name, *_: name == "replace" and time.sleep(0.004), in_workers=True)
            return shardtool.reshard(source, out, jobs=jobs, memory=memory, **OPTIONS)

        running = Forked(slowly)
        running.process.join(chance.uniform(0.5, 1) * 0.02 * 1.4**kills)
        running.process.kill()  # the driver alone: its workers must notice
        if running.outcome() != KILL:
            break
        kills += 1
        assert finished.items() <= stamps(out / "shards").items()
        finished = stamps(out / "shards")
    assert kills and tree(out) == whole
    assert finished.items() <= stamps(out / "shards").items()


def test_a_dead_worker_is_replaced_and_its_finished_shards_are_kept(job, tmp_path):
    (source, whole), out, log = job, tmp_path / "out", tmp_path / "published"

    def hook(name, _, arguments):
        if name == "replace" and "/shards/" in arguments[1]:
            if "shard-00002" in arguments[1] and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            with log.open("a") as file:
                print(arguments[1], file=file)

    def reshard():
        before_each_change(hook, in_workers=True)
        return shardtool.reshard(source, out, jobs=2, **OPTIONS)

    assert Forked(reshard).outcome().samples == 1003
    assert (tmp_path / "died").exists() and tree(out) == whole
    assert len(log.read_text().splitlines()) == 24


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_command_exits_130_and_the_rerun_finishes(tmp_path, number):
    source, out = make_source(tmp_path / "raw", format="tar"), tmp_path / "out"
    command = ["reshard", source, out, "--world-size", "200", "--jobs", "2"]
    process = subprocess.Popen([*SHARDTOOL, *command], stderr=subprocess.PIPE, text=True, start_new_session=True)
    wait_until((out / ".spill" / "job.json").exists)
    os.killpg(process.pid, number)
    message = process.communicate()[1]
    assert process.returncode == 130 and "Run the same command again" in message and "Traceback" not in message
    assert not (out / "index.json").exists()
    shardtool.reshard(source, out, world_size=200)
    assert sorted(os.listdir(out)) == ["annotations", "index.json", "manifest.json", "shards"]
    assert shardtool.verify(out, against=source).problems == []


@pytest.mark.parametrize("damage", ["zeroed", "cut short", "missing"])
def test_spill_that_a_power_cut_damaged_is_made_again(job, tmp_path, damage):
    (source, whole), out = job, tmp_path / "out"

    def killed_while_writing():
        signal_before_publishing("/shards/shard-00005")
        shardtool.reshard(source, out, jobs=1, **OPTIONS)

    assert Forked(killed_while_writing).outcome() == KILL
    for file in out.glob(".spill/*/*.run"):
        file.write_bytes(bytes(file.stat().st_size if damage == "zeroed" else 10))
        if damage == "missing":
            file.unlink()
    min(out.glob(".spill/*/*.done")).write_bytes(b"")
    finished = stamps(out / "shards")
    shardtool.reshard(source, out, jobs=1, **OPTIONS)
    assert len(finished) == 5 and finished.items() <= stamps(out / "shards").items()
    assert tree(out) == whole


def test_a_disk_that_really_fills_up(tmp_path):
    source, disk = make_source(tmp_path / "raw", format="tar"), tmp_path / "disk"
    disk.mkdir()
    private = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=1200k tmpfs {shlex.quote(str(disk))}"
    if not shutil.which("unshare") or subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("a private tmpfs cannot be mounted here")
    tool = shlex.join(SHARDTOOL)
    reshard = f"{tool} reshard raw disk/out --world-size 8 --jobs 2"
    script = f"""
        {mount}
        {reshard} 2> full.txt; echo $?; ls disk/out; ls disk/out/shards > finished.txt
        mount -o remount,size=3M disk
        {reshard} --json > again.json; cp -r disk/out copy
        {tool} stage copy --to disk/local 2> stage.txt; echo $?; ls disk/local
    """
    done = subprocess.run([*private, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["1", "annotations", "shards", "1"], done.stderr
    assert "No space left on device. Free some disk space" in (tmp_path / "full.txt").read_text()
    assert "of free space, but this node needs 2.1 MB" in (tmp_path / "stage.txt").read_text()
    finished = len((tmp_path / "finished.txt").read_text().split())
    assert f'"reused_shards": {finished}' in (tmp_path / "again.json").read_text()
    shardtool.reshard(source, tmp_path / "whole", world_size=8)
    assert tree(tmp_path / "copy") == tree(tmp_path / "whole")


def test_repeating_a_finished_command_exits_0_and_touches_nothing(tmp_path):
    source, out = make_source(tmp_path / "raw", (9, 9), "tar"), tmp_path / "out"
    shardtool.reshard(source, out, world_size=2)
    before = stamps(out, "**/*")
    run("reshard", source, out, "--world-size", 2)
    assert stamps(out, "**/*") == before
