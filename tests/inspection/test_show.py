import gzip
import importlib.util
import io
import json
import os
import re
import wave
import zipfile

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from shardtool.inspection.shortening import shortened_fields
from tests.inspection.pictures import picture
from tests.inspection.screens import screen_of
from tests.support.cluster import Cluster
from tests.support.command_line import invoke_json
from tests.support.data import FORMATS, make_source, read_shards, write_table, write_tar


def values(result, name="id"):
    return [sample.fields[name] for sample in result.shown]


def described(value):
    return shortened_fields({"value": value}, ())["value"]


@pytest.mark.parametrize("format", FORMATS)
def test_it_shows_the_first_samples_of_files_and_of_a_dataset(tmp_path, format):
    source = make_source(tmp_path / "raw", [2, 9], format)
    result = shardtool.inspect(source, show=3)
    assert values(result) == ["0", "1", "2"]
    assert f"part-1.{format} row 0\n" in screen_of(result) and "  txt: sample 2\n" in screen_of(result)
    assert shardtool.inspect(source).shown is None
    shardtool.reshard(source, tmp_path / "even", world_size=2)
    stored = [str(int(sample["id"])) for shard in read_shards(tmp_path / "even") for sample in shard]
    assert values(shardtool.inspect(tmp_path / "even", show=99)) == stored


@pytest.mark.parametrize("format", ["tar", "jsonl", "parquet"])
def test_compressed_and_zipped_files(tmp_path, format):
    (path,) = make_source(tmp_path / "raw", [5], format).iterdir()
    (tmp_path / f"a.{format}.gz").write_bytes(gzip.compress(path.read_bytes()))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path, path.name)
    for name in (f"a.{format}.gz", "a.zip"):
        assert values(shardtool.inspect(tmp_path / name, show=9)) == list("01234")


def test_csv_lines_and_arrays(tmp_path):
    (tmp_path / "a.csv").write_text("id,name\n1,one\n2,two\n")
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    np.save(tmp_path / "a.npy", np.arange(200).reshape(2, 100))
    assert values(shardtool.inspect(tmp_path / "a.csv", show=2), "name") == ["one", "two"]
    assert values(shardtool.inspect(tmp_path / "a.txt", read_as="lines", show=1), "text") == ["one"]
    (sample,) = shardtool.inspect(tmp_path / "a.npy", read_as="rows", show=1).shown
    assert list(sample.fields.values()) == ["[0, 1, 2, 3, 4, 5, 6, 7, ... 100 items in all]"]


def test_every_split_and_class_of_loose_files_gets_its_turn(tmp_path):
    for name in (f"raw/{split}/{kind}/{n}.jpg" for split in ("train", "val") for kind in ("cat", "dog") for n in "123"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name.replace(".jpg", f"{name[4]}{name[-9]}.jpg")).write_bytes(picture())
    result = shardtool.inspect(tmp_path / "raw", show=4)
    assert [each.split for each in result.shown] == ["train", "train", "val", "val"]
    assert values(result, "cls") == ["0 (cat)", "1 (dog)"] * 2
    shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=1)
    assert [each.split for each in shardtool.inspect(tmp_path / "even", show=3).shown] == ["train", "train", "val"]


def test_embedded_media_are_described(tmp_path):
    write_table(tmp_path / "metadata.jsonl", {"file_name": ["a.png"], "text": ["A square."]})
    (tmp_path / "a.png").write_bytes(picture("PNG"))
    assert re.search(r"PNG image, 64x48, \d+ B \(a.png\)", screen_of(shardtool.inspect(tmp_path, show=1)))


def test_a_tar_whose_samples_lie_apart_is_shown_as_it_is_read(tmp_path):
    write_tar(tmp_path / "a.tar", [("a.id", b"0"), ("b.id", b"1"), ("a.txt", b"x"), ("b.txt", b"y")])
    assert values(shardtool.inspect(tmp_path / "a.tar", show=2), "txt") == ["x", "y"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_step_shows_what_the_readers_get(tmp_path, format):
    shardtool.reshard(make_source(tmp_path / "raw", [300], format), tmp_path / "even", world_size=2)
    manifest = tmp_path / "even/manifest.json"
    readers = Cluster(manifest, tmp_path).readers(3)

    def read(epoch, step):
        return [str(int(sample["id"])) for reader in readers for sample in reader.batch(epoch, step)]

    result = shardtool.inspect(manifest, show=5, batch_size=3, epoch=1, step=7)
    assert values(result) == read(1, 7)[:5]
    assert "rank 1, shards/shard-" in screen_of(result)
    assert values(shardtool.inspect(manifest, show=6)) == read(0, 0)
    assert values(shardtool.inspect(manifest, show=99, batch_size=3)) == read(0, 0)


def test_a_step_of_a_mix_spans_row_groups_and_keeps_to_its_columns(tmp_path):
    sources = make_source(tmp_path / "a", [350]), make_source(tmp_path / "b", [90], first=1000)
    manifest = shardtool.plan(*sources, output=tmp_path / "plan.json", nodes=1, columns="id").manifest
    shown = shardtool.inspect(manifest, show=40).shown
    assert [each.fields for each in shown] == [{"id": str(1000 * each.dataset + each.row)} for each in shown]
    assert len(shown) == 40


def test_a_lost_or_damaged_shard_is_a_problem(tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw", [9]), tmp_path / "even", world_size=3)
    first, second, _ = sorted((tmp_path / "even/shards").iterdir())
    first.unlink()
    second.write_bytes(bytes(second.stat().st_size))
    for target in ("even", "even/manifest.json"):
        result = shardtool.inspect(tmp_path / target, show=9)
        assert {each.file for each in result.problems} == {str(first), str(second)}
        assert (len(result.problems), len(result.shown), result.next_command) == (2, 3, None)


@pytest.mark.parametrize("format", ["tar", "parquet", "arrow"])
def test_it_fetches_little_of_a_remote_dataset(tmp_path, s3, proxy, format):
    noise = [os.urandom(10_000) for _ in range(3000)]
    write_table(tmp_path / "raw/a.arrow", {"bin": noise})
    shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=1, shards=1, format=format, jobs=1)
    url = s3.new_bucket() + "/even"
    s3.upload(tmp_path / "even", url)
    assert values(shardtool.inspect(url, show=2), "bin") == ["binary data, 10.0 kB"] * 2
    # The shard has 30 MB. Arrow is read by whole record batches, and `reshard` makes those 16 MiB.
    most = {"tar": 10**5, "parquet": 12 * 10**6, "arrow": 17 * 2**20}[format]
    assert sum(request.response_bytes for request in proxy.requests) < most


@pytest.mark.parametrize(
    ("format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("GIF", {}), ("BMP", {}), ("WebP", {})]
    + [("WebP", option) for option in ({"lossless": True}, {"exif": b"Exif\0\0II*\0"})],
)
def test_images_are_measured_from_their_headers(format, options):
    data = picture(format, (512, 384), **options)
    assert re.fullmatch(rf"{format} image, 512x384, [\d.]+ k?B", described(data))
    assert all(described(data[:length]) for length in range(1, 40))


def test_other_values_are_shortened():
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(bytes(48_000))
    seconds = "1.5 s, " if importlib.util.find_spec("av") else ""
    assert described(sound.getvalue()) == f"WAV audio, {seconds}48.0 kB"
    assert described("é" * 5000).endswith("é... (5,000 characters)")
    assert described("é".encode() * 5000).endswith("é... (10.0 kB)")
    assert described([{"role": "user", "score": 0.5}, None]) == '[{role: "user", score: 0.5}, null]'
    assert len(described([[["word" * 99] * 99] * 99] * 99)) < 600


def test_a_time_that_python_cannot_hold_spoils_only_its_column(tmp_path):
    write_table(tmp_path / "a.arrow", {"id": [1], "time": pa.array([2**62], pa.timestamp("s"))})
    assert values(shardtool.inspect(tmp_path / "a.arrow", show=1)) == ["1"]


def test_control_characters_do_not_reach_the_terminal(tmp_path):
    text = "\x1b[2J\x07\x9b\r\n\u202e"
    (tmp_path / "a.jsonl").write_text(json.dumps({text: text, "odd": "\ud800"}) + "\n")
    screen = screen_of(shardtool.inspect(tmp_path / "a.jsonl", show=1))
    assert r"\x1b[2J" in screen and screen.replace("\n", "").isprintable()
    assert invoke_json("inspect", tmp_path / "a.jsonl", "--show", 1)["shown"][0]["fields"][text] == text


def test_a_wrong_count_is_refused(tmp_path):
    with pytest.raises(shardtool.Error, match="--show must be at least 0, not -1"):
        shardtool.inspect(tmp_path, show=-1)


def test_a_step_is_not_shown_from_shards_that_were_rewritten_at_the_same_size(tmp_path):
    write_tar(tmp_path / "raw/a.tar", [(f"{n:02}.txt", b"%02d" % n) for n in range(20)])
    shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=1, jobs=1)
    run = shardtool.plan(tmp_path / "even", output=tmp_path / "run.json", world_size=1).manifest
    assert len(shardtool.inspect(run, step=0, batch_size=2, show=2).shown) == 2
    shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=1, jobs=1, seed=1, overwrite=True)
    result = shardtool.inspect(run, step=0, batch_size=2, show=2)
    assert result.shown == []
    assert any("shard-00000.tar has changed" in each.message for each in result.problems)
