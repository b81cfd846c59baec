import base64

import pytest

import shardtool
from shardtool.core import urls
from shardtool.storage import Storage
from tests.support.data import FORMATS, id_of, make_source, write_table
from tests.support.journeys import journeys  # noqa: F401
from tests.support.web import web_server


@pytest.fixture
def serve(tmp_path):
    """Serves `tmp_path`. Call it with the server's habits to get its URL."""
    with web_server(tmp_path) as server:
        yield server.url


def ids(samples):
    return list(map(id_of, samples))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("habit", ["ranges", "no ranges"])
def test_every_format_is_read_with_or_without_ranges(tmp_path, serve, go, format, habit):
    make_source(tmp_path / "raw", (300, 2, 5), format)
    assert ids(go.both(f"{serve(habit)}/raw/part-{{0..2}}.{format}")) == list(range(307))


@pytest.mark.parametrize("habits", ["sizeless", "bucket", "ranges drops", "ranges aligned", "ranges flaky"])
def test_odd_servers_give_the_right_bytes(tmp_path, serve, go, habits, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    make_source(tmp_path, (900, 5))
    assert ids(go.resharded(serve(*habits.split()) + "/part-{0,1}.parquet")) == list(range(905))


@pytest.mark.parametrize("pattern", ["my data", "my%20data/", "my data/*/*.parquet", "my data/**/*.parquet"])
def test_a_folder_is_listed_through_its_index_pages(tmp_path, serve, go, pattern):
    for number in 2, 10:
        write_table(tmp_path / f"my data/p={number}/é 1.parquet", {"id": [number]})
    write_table(tmp_path / "other.parquet", {"id": [0]})
    assert go.both(f"{serve()}/{pattern}") == [{"id": 2, "p": 2}, {"id": 10, "p": 10}]


def test_no_name_in_an_index_page_is_left_out(tmp_path, serve):
    names = ["a.jsonl", "http-logs.jsonl", "it's 100%.jsonl"]
    for name in names:
        (tmp_path / name).write_text("{}")
    assert sorted(urls.name(entry.url) for entry in Storage().walk(serve())) == names


def test_an_index_page_that_is_cut_short_is_not_taken_for_all_of_it(tmp_path, serve, monkeypatch):
    monkeypatch.setenv("SHARDTOOL_ATTEMPTS", "1")
    make_source(tmp_path, [1, 1])
    with pytest.raises(shardtool.Error, match="Gave up"):
        Storage().walk(serve("cuts pages"))


@pytest.mark.parametrize(("habit", "query"), [("ranges", ""), ("bucket", ""), ("signed", "?sig=hush")])
def test_a_published_dataset_is_staged_and_read(tmp_path, serve, habit, query):
    shardtool.reshard(make_source(tmp_path / "raw", [9]), tmp_path / "even", world_size=1)
    assert shardtool.inspect(f"{serve(habit)}/even{query}").samples == 9
    manifest = f"{serve(habit)}/even/manifest.json{query}"
    shardtool.stage(manifest, to=tmp_path / "local")
    assert sorted(ids(shardtool.Reader(manifest, local=tmp_path / "local", batch_size=9).batch(0, 0))) == list(range(9))


def test_a_login_is_sent_and_never_shown(tmp_path, serve, go):
    make_source(tmp_path, [3])
    url = serve("login")
    assert ids(go.resharded(url.replace("//", "//me:hush@") + "/part-0.parquet")) == [0, 1, 2]
    assert ids(go.resharded(url.replace("//", "//me:hush@"))) == [0, 1, 2]
    header = {"Authorization": "Basic " + base64.b64encode(b"me:hush").decode()}
    assert ids(go.resharded(url + "/part-0.parquet", storage_options={"headers": header})) == [0, 1, 2]
    message = go.refusal(url.replace("//", "//me:wrong@") + "/part-0.parquet")
    assert "401" in message and "part-0.parquet" in message and "wrong" not in message


@pytest.mark.parametrize("pattern", ["", "/*/*.parquet", "/**/*.parquet"])
def test_a_folder_that_cannot_be_listed_is_not_left_out(tmp_path, serve, go, monkeypatch, pattern):
    monkeypatch.setenv("SHARDTOOL_ATTEMPTS", "1")
    for name in "ab":
        make_source(tmp_path / name, [1])
    assert "/b: HTTP Error 500" in go.refusal(serve("failing") + pattern)


def test_what_is_not_there_is_named(tmp_path, serve, go):
    make_source(tmp_path, [1])
    assert "nothing.tar matches no files" in go.refusal(serve() + "/nothing.tar")
    assert "part-1.parquet: It does not exist" in go.refusal(serve() + "/part-{0..1}.parquet")


def test_a_file_that_changes_is_noticed(tmp_path, serve):
    (tmp_path / "x").write_bytes(b"before")
    entry = Storage().entry(serve("ranges") + "/x")
    (tmp_path / "x").write_bytes(b"after!")
    with pytest.raises(shardtool.Error, match="changed while it was being read"):
        Storage().read(entry)


def test_the_web_is_no_destination(tmp_path, serve):
    with pytest.raises(shardtool.Error, match="HTTP is read-only"):
        shardtool.reshard(make_source(tmp_path / "raw", [1]), serve() + "/even", world_size=1)
