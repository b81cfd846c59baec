import base64
import functools
import io
import os
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import shardtool
from shardtool.core import urls
from shardtool.storage import Storage
from tests.support.data import FORMATS, id_of, make_source, write_table
from tests.support.journeys import journeys  # noqa: F401


class Handler(SimpleHTTPRequestHandler):
    """Python's own file server, with the habits of others that `server.habits` names."""

    def log_message(self, *arguments):
        pass

    def send_head(self):
        habits, path = self.server.habits, self.translate_path(self.path)
        self.server.requests.append(self.path)
        if "login" in habits and self.headers["Authorization"] != "Basic " + base64.b64encode(b"me:hush").decode():
            return self.send_error(401)
        if "bucket" in habits and not os.path.isfile(path):
            return self.send_error(403)
        if "signed" in habits and not self.path.endswith("?sig=hush"):
            return self.send_error(403)
        if "failing" in habits and self.path.endswith("/b/"):
            return self.send_error(500)
        if "flaky" in habits and len(self.server.requests) % 3 == 0:
            return self.send_error(503)
        if "cuts pages" in habits and os.path.isdir(path):
            return io.BytesIO(super().send_head().read().partition(b"part-1")[0])
        if not os.path.isfile(path) or not habits & {"ranges", "sizeless"}:
            return super().send_head()
        with open(path, "rb") as file:
            data = file.read()
        if "sizeless" in habits:
            self.send_response(200)
            self.end_headers()
            return io.BytesIO(data)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"] or f"0-{len(data)}"))
        if first >= len(data):
            return self.send_error(416)
        first -= first % 1000 if "aligned" in habits else 0
        body = data[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", str(hash(data)))
        self.end_headers()
        return io.BytesIO(body[:3000] if "drops" in habits else body)


@pytest.fixture
def serve(tmp_path):
    """Serves `tmp_path`. Call it with the server's habits to get its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.requests = []
        server.handle_error = lambda *_: None  # clients hang up once they have their bytes
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def url(*habits):
            server.habits = set(habits)
            return f"http://127.0.0.1:{server.server_port}"

        yield url
        server.shutdown()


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
