"""No damaged byte is delivered: the reader notices it, fetches the shard again, and gives the same batches."""

import functools
import itertools
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from shardtool.documents.staged_shards import MOST_COPIES, StagedShard
from shardtool.folder.fetching import Fetcher
from shardtool.reader.shelf import Shelf
from shardtool.storage import Storage
from shardtool.storage.local import LocalUpload
from tests.spec import freeze
from tests.support import caches
from tests.support.cases import sampled
from tests.support.data import contents, files_in, flat, make_source, text_of, write_table
from tests.support.series import write_series

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

ROWS = 3200  # Smaller offsets files are verified whole when they are opened.
NUMBERS = np.arange(ROWS)
TABLES = {
    "numbers": {"id": NUMBERS, "x": NUMBERS / 7, "odd": NUMBERS % 2 == 1},
    "nulls": {"id": NUMBERS, "x": pa.array(NUMBERS, mask=NUMBERS % 3 == 0)},
    "tokens": {"ids": pa.FixedSizeListArray.from_arrays(np.arange(ROWS * 300, dtype="i4"), 300)},
    "nested": {
        "txt": [text_of(n) if n % 5 else None for n in range(ROWS)],
        "ids": [[n] * (n % 4) for n in range(ROWS)],
    },
    "union": {"u": pa.UnionArray.from_sparse(pa.array([0, 1] * 20, pa.int8()), [pa.array(range(40))] * 2)},
}
KINDS = [
    "tar",
    "jsonl",
    "numbers",
    "nulls",
    "tokens",
    "nested",
    "groups",
    "linked nested",
    "linked union",
    "linked tar",
]


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("shardtool.storage.retries._FIRST_DELAY", 0.001)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def staged(folder, kind):
    name, source, options = kind.removeprefix("linked "), folder / "raw", {}
    if name == "groups":
        write_series(folder / "series", [3, 5] * 400, "parquet")
        source = shardtool.reshard(folder / "series", source, nodes=1, shards=1, group_by="user", jobs=1).dataset
        options = {"window": 2}
    elif name in TABLES:
        write_table(source / "a.arrow", TABLES[name], batch_rows=1000)
    else:
        make_source(source, [ROWS // 2], name)
    shardtool.plan(source, output=folder / "plan.json", nodes=1, **options)
    result = shardtool.stage(folder / "plan.json", to=folder / "local", link=name != kind)
    assert result.linked_shards == (name != kind)
    return functools.partial(shardtool.Reader, folder / "plan.json", local=folder / "local", batch_size=800)


def plain(batches):
    """Arrays cannot be compared within lists, and their text is cut short."""

    def unpacked(value):
        if isinstance(value, np.ndarray):
            return value.tolist()
        if isinstance(value, dict):
            return {name: unpacked(each) for name, each in value.items()}
        return list(map(unpacked, value)) if isinstance(value, list) else value

    return [unpacked(batch) if isinstance(batch, dict) else batch for batch in batches]


def flip(path, bit):
    """As a disk would do it: in place, and with no change to the file's time."""
    before = os.stat(path)
    with open(path, "r+b", buffering=0) as file:
        (byte,) = os.pread(file.fileno(), 1, bit // 8)
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit % 8]), bit // 8)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def spoil(path):
    flip(path, 8 * Path(path).read_bytes().index(b"sample"))


def repairs(caplog):
    return [record.message for record in caplog.records if "is replacing" in record.message]


@sampled("seed", range(8), one_in=8)
@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_bit_anywhere_changes_no_batch(tmp_path, kind, seed):
    new_reader, chance = staged(tmp_path, kind), random.Random(f"{kind} {seed}")
    formats = ["numpy"] if kind in ("tokens", "groups") else ["samples", "numpy"]
    expected = {each: plain(new_reader(batch_format=each)) for each in formats}
    whole, noticed = contents(tmp_path / "local/shards"), 0
    for name, batch_format in itertools.islice(zip(itertools.cycle(whole), itertools.cycle(sorted(formats * 2))), 8):
        victim, bit = tmp_path / "local/shards" / name, chance.randrange(8 * len(whole[name]))
        reader = new_reader(batch_format=batch_format)
        if chance.random() < 0.5:
            len(reader)  # which opens the files
        flip(victim, bit)
        source = victim.resolve()
        try:
            assert plain(reader) == expected[batch_format], (name, bit)
        except shardtool.Error as error:
            assert source != victim and f"{source} has changed or been damaged" in str(error)
            noticed += 1
        noticed += reader.stats()["repaired"]
        if not reader.stats()["repaired"]:  # It hit padding, a tar's header, or the original of a link.
            flip(source, bit)
        shardtool.stage(tmp_path / "plan.json", to=tmp_path / "local", link=kind.startswith("linked"))
        assert contents(tmp_path / "local/shards") == whole
    assert noticed


@pytest.mark.parametrize("kind", ["tar", "jsonl", "nulls", "groups"])
def test_every_array_of_the_offsets_is_covered(tmp_path, kind):
    """Low bits, because they give offsets that are wrong but possible."""
    new_reader = staged(tmp_path, kind)
    expected = plain(new_reader(batch_format="numpy", with_origin=True))
    (offsets,) = tmp_path.glob("local/shards/*.idx")
    (data,) = set(offsets.parent.iterdir()) - {offsets}
    rows = ROWS // 2 if kind in ("tar", "jsonl") else ROWS
    shard = StagedShard(str(offsets.with_suffix("")), (data.suffix[1:],), rows).open()
    for name in shard.receipt.arrays:
        for item in range(48, 51 if name == "members" else 49):
            if name == "groups":
                swap_two_lengths(offsets, *shard.array(name))  # They still add up.
            else:
                flip(offsets, 8 * (shard.array(name)[0] + (0 if name == "schema" else 8 * item)))
            reader = new_reader(batch_format="numpy", with_origin=True)
            assert (plain(reader), reader.stats()["repaired"]) == (expected, 1), name


def swap_two_lengths(path, start, size):
    lengths = np.memmap(path, "<i8", "r+", start, size // 8)
    places = [lengths.argmin(), lengths.argmax()]
    lengths[places] = lengths[places[::-1]]


def test_large_batches_of_numbers_are_checked(tmp_path):
    """A helper thread collects these."""
    write_table(tmp_path / "raw/a.arrow", {f"c{n}": np.arange(20_000.0) + n for n in range(40)}, 20_000)
    manifest = shardtool.plan(tmp_path / "raw", output=tmp_path / "plan.json", nodes=1).manifest
    shardtool.stage(manifest, to=tmp_path / "local")
    flip(next(tmp_path.glob("local/shards/*.rows")), 8 * 3_000_001)
    reader = shardtool.Reader(manifest, local=tmp_path / "local", batch_size=5000, batch_format="numpy")
    assert all((batch[f"c{n}"] == batch["c0"] + n).all() for batch in reader for n in range(40))
    assert (reader.stats()["samples"], reader.stats()["repaired"]) == (20_000, 1)


HARMS = {
    "flipped": spoil,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "cut within its last page": lambda path: os.truncate(path, path.stat().st_size - 20),
    "missing": os.unlink,
}


@pytest.fixture(params=["staged", "cached"])
def job(request, tmp_path):
    """Two ranks that share a folder, with every shard in it."""
    dataset = caches.resharded(tmp_path, 4, per_shard=40, width=100)
    cache = {"cache": "5MB"} if request.param == "cached" else {}
    plan = shardtool.plan(dataset, output=tmp_path / "plan.json", nodes=1, ranks_per_node=2, **cache)
    shardtool.stage(plan.manifest, to=tmp_path / "node-0")
    yield functools.partial(caches.readers, plan, tmp_path, 4)
    caches.settle()


def data_files(tmp_path):
    return [path for path in files_in(tmp_path / "node-0") if path.suffix == ".jsonl"]


@pytest.mark.parametrize("harm", HARMS)
def test_a_repair_is_logged_once_and_counted(job, tmp_path, caplog, harm):
    expected, whole, victim = list(map(list, job())), contents(tmp_path / "node-0"), data_files(tmp_path)[0]
    HARMS[harm](victim)
    ranks = job()
    assert list(map(list, ranks)) == expected
    assert sum(reader.stats()["repaired"] for reader in ranks) == 1
    (line,) = repairs(caplog)
    assert str(victim) in line and "copy of shards/shard-0000" in line
    assert victim.read_bytes() == whole[str(victim.relative_to(tmp_path / "node-0"))]


@pytest.mark.parametrize("harm", list(HARMS)[:3])
def test_damage_in_mid_epoch_is_mended_once_for_all_who_have_the_file_open(job, tmp_path, caplog, harm):
    ranks = job() + job()
    expected = list(map(list, ranks))
    for reader in ranks:
        reader.set_epoch(0)
    running = list(map(iter, ranks))
    firsts = list(map(next, running))
    for victim in data_files(tmp_path):
        HARMS[harm](victim)
    assert [[first, *rest] for first, rest in zip(firsts, running, strict=True)] == expected
    assert list(map(len, map(flat, ranks))) == [80] * 4  # The next epoch meets whatever had been read already.
    assert sum(reader.stats()["repaired"] for reader in ranks) == len(repairs(caplog)) == 4


def _read_at_once(job, rank, barrier, results):
    reader = job()[rank]
    barrier.wait()
    results.put((rank, list(reader), reader.stats()["repaired"]))


def test_processes_that_meet_the_same_damage_all_go_on(job, tmp_path):
    expected, context = list(map(list, job())), multiprocessing.get_context("fork")
    caches.settle()
    for victim, harm in zip(data_files(tmp_path), HARMS.values(), strict=True):
        harm(victim)
    barrier, results = context.Barrier(4), context.Queue()
    processes = [context.Process(target=_read_at_once, args=(job, n % 2, barrier, results)) for n in range(4)]
    for process in processes:
        process.start()
    outcomes = [results.get(timeout=60) for _ in processes]
    for process in processes:
        process.join()
    assert all(batches == expected[rank] for rank, batches, _ in outcomes)
    assert sum(repaired for _, _, repaired in outcomes) == 4


@pytest.mark.frameworks
def test_the_repairs_of_workers_reach_the_stats(job, tmp_path):
    expected = list(map(list, job()))
    for victim, harm in zip(data_files(tmp_path), HARMS.values(), strict=True):
        harm(victim)
    loaders = [shardtool.Loader(reader, num_workers=2, collate_fn=list) for reader in job()]
    assert list(map(list, loaders)) == expected
    assert sum(loader.stats()["repaired"] for loader in loaders) == 4


@pytest.mark.parametrize("store", ["changed", "gone"])
def test_a_store_without_a_sound_copy_ends_in_the_file_and_the_command(job, tmp_path, store):
    list(map(list, job()))
    spoil(victim := data_files(tmp_path)[0])
    for original in tmp_path.glob("even-0/shards/*"):
        (spoil if store == "changed" else os.unlink)(original)
    cause = "has changed or been damaged" if store == "changed" else "is missing"
    with pytest.raises(shardtool.Error, match=f"{victim} is damaged.*shard-0000.*{cause}.*shardtool stage .* --verify"):
        list(map(list, job()))


@pytest.mark.parametrize("harm", ["flipped", "cut"])
def test_a_disk_that_damages_every_copy_ends_in_an_error(job, tmp_path, monkeypatch, harm):
    list(map(list, job()))
    victim, fetch_one, copies = data_files(tmp_path)[0], Fetcher.fetch_one, []

    def on_a_bad_disk(*arguments):
        copies.append(fetch_one(*arguments))
        HARMS[harm](victim)
        return copies[-1]

    HARMS[harm](victim)
    monkeypatch.setattr(Fetcher, "fetch_one", on_a_bad_disk)
    with pytest.raises(shardtool.Error, match=f"{victim} .*after {MOST_COPIES} repairs, so check the disk"):
        list(map(list, job()))
    assert len(copies) == MOST_COPIES


def test_a_download_that_is_damaged_on_its_way_is_repeated(job, tmp_path, monkeypatch):
    expected, fill, downloads = list(map(list, job())), Fetcher._fill, []

    def over_a_bad_cable(fetcher, raw, *arguments):
        fill(fetcher, raw, *arguments)
        downloads.append(raw.temporary)
        if len(downloads) < MOST_COPIES:
            spoil(raw.temporary)

    spoil(data_files(tmp_path)[0])
    monkeypatch.setattr(Fetcher, "_fill", over_a_bad_cable)
    assert (list(map(list, job())), len(downloads)) == (expected, MOST_COPIES)


def test_a_cleaner_that_deletes_every_copy_is_named(tmp_path, monkeypatch):
    new_reader, fetch_one = staged(tmp_path, "jsonl"), Fetcher.fetch_one
    (victim,) = tmp_path.glob("local/shards/*.jsonl")
    victim.unlink()
    monkeypatch.setattr(Fetcher, "fetch_one", lambda *arguments: (fetch_one(*arguments), victim.unlink())[0])
    with pytest.raises(shardtool.Error, match=f"{victim} is missing.*a cleaner.*shardtool stage .* --verify"):
        list(new_reader())


@pytest.mark.parametrize("losses", [4 * MOST_COPIES, 1000])
def test_files_that_others_have_put_back_use_up_no_repairs(tmp_path, monkeypatch, losses):
    new_reader, open_shard, opened = staged(tmp_path, "jsonl"), Shelf._open, itertools.count()
    expected, (victim,) = list(new_reader()), tmp_path.glob("local/shards/*.jsonl")

    def while_it_is_away(shelf, number):
        if (count := next(opened)) > losses:
            return open_shard(shelf, number)
        victim.rename(tmp_path / "away")
        try:
            return open_shard(shelf, number)
        finally:
            if count < losses:
                (tmp_path / "away").rename(victim)

    monkeypatch.setattr(Shelf, "_open", while_it_is_away)
    if losses == 1000:
        with pytest.raises(shardtool.Error, match=f"{victim} cannot be read.*a cleaner.*shardtool stage .* --verify"):
            list(new_reader())
    else:
        reader = new_reader()
        assert (list(reader), reader.stats()["repaired"]) == (expected, 1)


@pytest.mark.parametrize("request_name", ["stat", "receive"])
def test_an_answer_of_the_wrong_length_is_asked_for_again(job, tmp_path, monkeypatch, request_name):
    expected, ask, answers = list(map(list, job())), getattr(Storage, request_name), []

    def during_maintenance(storage, target, *arguments, **options):
        path = Path(getattr(target, "url", target))
        if not path.match("shard-*.jsonl") or len(answers) == MOST_COPIES - 1:
            return ask(storage, target, *arguments, **options)
        answers.append(path.rename(tmp_path / "away"))
        path.write_text("maintenance")
        try:
            return ask(storage, target, *arguments, **options)
        finally:
            answers[-1].replace(path)

    spoil(data_files(tmp_path)[0])
    monkeypatch.setattr(Storage, request_name, during_maintenance)
    assert (list(map(list, job())), len(answers)) == (expected, MOST_COPIES - 1)


@pytest.mark.parametrize("step", ["_source", "_fill"])
@pytest.mark.parametrize("is_suspended", [True, False])
def test_only_a_suspended_repair_is_taken_over(tmp_path, monkeypatch, caplog, step, is_suspended):
    new_reader, context = staged(tmp_path, "jsonl"), multiprocessing.get_context("fork")
    expected, whole, has_begun = list(new_reader()), contents(tmp_path / "local"), context.Event()
    (victim,) = tmp_path.glob("local/shards/*.jsonl")
    spoil(victim)
    monkeypatch.setattr("shardtool.folder.turns.BEAT_SECONDS", 0.01)
    monkeypatch.setattr("shardtool.folder.turns.TAKEOVER_SECONDS", 0.5)

    def first_job():
        proceed = getattr(Fetcher, step)

        def held_up(*arguments):
            setattr(Fetcher, step, proceed)
            has_begun.set()
            signal.raise_signal(signal.SIGSTOP) if is_suspended else time.sleep(1)
            return proceed(*arguments)

        setattr(Fetcher, step, held_up)
        assert list(new_reader()) == expected

    (first := context.Process(target=first_job, daemon=True)).start()
    try:
        assert has_begun.wait(60) and list(new_reader()) == expected
        os.link(victim, tmp_path / "mended")
    finally:
        os.kill(first.pid, signal.SIGCONT)
        first.join(60)
    assert first.exitcode == 0 and ("takes over" in caplog.text) == is_suspended
    assert victim.samefile(tmp_path / "mended") and contents(tmp_path / "local") == whole


def test_damage_while_a_table_is_written_gets_no_checks(tmp_path, monkeypatch):
    manifest = shardtool.plan(make_source(tmp_path / "raw", [9]), output=tmp_path / "plan.json", nodes=1).manifest
    write = LocalUpload.write
    monkeypatch.setattr(LocalUpload, "write", lambda self, data: write(self, bytes(data).replace(b"sam", b"sim")))
    with pytest.raises(shardtool.Error, match=r"\.rows was damaged while it was being written"):
        shardtool.stage(manifest, to=tmp_path / "local")


def test_a_share_that_was_never_staged_is_not_fetched(tmp_path):
    """The second manifest shares the marker of the first, but not its files."""
    (tmp_path / "a.csv").write_bytes("id,name\n1,é\n2,é\n".encode())
    for name, options in ("a.json", {}), ("b.json", {"encoding": "latin-1"}):
        shardtool.plan(tmp_path / "a.csv", output=tmp_path / name, nodes=1, csv_options=options)
    with pytest.raises(shardtool.Error, match="is not staged"):
        list(shardtool.Reader(tmp_path / "a.json", local=tmp_path / "local", batch_size=1))
    shardtool.stage(tmp_path / "a.json", to=tmp_path / "local")
    with pytest.raises(shardtool.Error, match=r"\.idx is missing.* Run: shardtool stage"):
        list(shardtool.Reader(tmp_path / "b.json", local=tmp_path / "local", batch_size=1))


@pytest.mark.thorough
def test_a_repair_uses_the_readers_storage_options(tmp_path, s3_server):
    url = s3_server.new_bucket()
    s3_server.upload(caches.resharded(tmp_path, 2), url)
    key, secret = (s3_server.environment[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    options = {"key": key, "secret": secret, "endpoint_url": s3_server.endpoint}
    shardtool.stage(url, to=tmp_path / "node-0", storage_options=options)
    reader = shardtool.Reader(url, local=tmp_path / "node-0", batch_size=4, storage_options=options)
    copy, expected = pickle.loads(pickle.dumps(reader)), list(reader)
    spoil(data_files(tmp_path)[0])
    assert (list(copy), copy.stats()["repaired"]) == (expected, 1)


def test_only_a_repair_loads_the_stores_and_the_parsers(tmp_path):
    staged(tmp_path, "jsonl")
    program = """
import glob, os, sys, shardtool
reader = shardtool.Reader("plan.json", local="local", batch_size=800)
loaded = lambda: {"shardtool.storage", "shardtool.formats", "shardtool.folder"} & set(sys.modules)
assert list(reader) and not loaded()
os.truncate(*glob.glob("local/shards/*.jsonl"), 0)
assert list(reader) and len(loaded()) == 3
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and len(done.stderr.splitlines()) == 1, done.stderr


class TestFoldersOfEarlierReleases:
    @pytest.fixture
    def old(self, request, tmp_path):
        shutil.copytree(Path(__file__).parents[1] / "spec" / request.param, tmp_path / "old")
        return tmp_path / "old"

    @staticmethod
    def read(old, manifest):
        readers = freeze.readers(old / manifest, old / "staged")
        return list(map(freeze.as_text, readers)), sum(reader.stats()["repaired"] for reader in readers)

    @staticmethod
    def stage(old, manifest, **options):
        nodes = range(len(freeze.readers(old / manifest, old / "staged")))
        return [shardtool.stage(old / manifest, to=old / "staged", node=node, **options) for node in nodes]

    @staticmethod
    def harm_all_data(old):
        """Every byte, so that no sample is spared. The sizes stay."""
        for path in old.glob("staged/**/*-staged.*"):
            if path.suffix in (".tar", ".jsonl", ".rows", ".arrow"):
                path.write_bytes((np.fromfile(path, np.uint8) ^ 1).tobytes())

    CASES = pytest.mark.parametrize(
        ("old", "manifest"),
        [("format-1", "parquet"), ("format-2", "tar"), ("format-3", "grouped"), ("format-3", "blocks.json")],
        indirect=["old"],
    )

    @CASES
    def test_stage_adds_checks_without_fetching(self, old, manifest, caplog):
        expected, _ = self.read(old, manifest)
        caches.settle()
        assert manifest == "blocks.json" or "To add checksums, run: shardtool stage" in caplog.text
        before = contents(old)
        assert not any(each.damaged for each in self.stage(old, manifest, dry_run=True)) and contents(old) == before
        assert not any(each.fetched_bytes or each.warnings for each in self.stage(old, manifest))
        caplog.clear()
        assert self.read(old, manifest) == (expected, 0) and not caplog.text
        self.harm_all_data(old)
        batches, repaired = self.read(old, manifest)
        assert batches == expected and repaired

    @CASES
    def test_stage_fetches_what_is_damaged_already(self, old, manifest):
        expected, _ = self.read(old, manifest)
        caches.settle()
        self.harm_all_data(old)
        assert all(each.damaged and each.fetched_bytes for each in self.stage(old, manifest)[:1])
        assert self.read(old, manifest) == (expected, 0)

    @pytest.mark.parametrize("old", ["format-3"], indirect=True)
    def test_offsets_are_not_replaced_under_a_running_job(self, old):
        job, before = freeze.readers(old / "tar", old / "staged"), contents(old / "staged/shards")
        assert all(map(len, job))
        assert all("To get checksums, run the command again" in each.warnings[0] for each in self.stage(old, "tar"))
        assert contents(old / "staged/shards") == before

    @pytest.mark.parametrize("old", ["format-3"], indirect=True)
    def test_a_cut_is_mended_even_without_checks(self, old):
        expected, _ = self.read(old, "jsonl")
        job = freeze.readers(old / "jsonl", old / "staged")
        assert all(map(len, job))
        for path in old.glob("staged/shards/*.jsonl"):
            os.truncate(path, path.stat().st_size - 5)
        assert list(map(freeze.as_text, job)) == expected and all(each.stats()["repaired"] for each in job)
