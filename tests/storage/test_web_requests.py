"""Redirects, waits, certificates and proxies."""

import base64
import functools
import gzip
import io
import threading
from contextlib import ExitStack, contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

import shardtool
from shardtool.storage import Storage, backend
from tests.support.data import make_source
from tests.support.journeys import journeys  # noqa: F401
from tests.support.outages import Gate
from tests.support.tls import https_front, make_certificate

LOGIN = "Basic " + base64.b64encode(b"me:hush").decode()


class Handler(SimpleHTTPRequestHandler):
    """Sends files, unless `server.rule(request)` gives a status, headers and perhaps a body to answer with."""

    def log_message(self, *arguments):
        pass

    def translate_path(self, path):
        return super().translate_path(urlsplit(path).path)  # a proxy is sent the whole URL

    def send_head(self):
        self.server.seen.append(self.headers)
        if not (answer := self.server.rule(self)):
            return super().send_head()
        status, headers, body = (*answer, b"")[:3]
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        return io.BytesIO(body)


@contextmanager
def serving(folder, rule=lambda request: None):
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        server.rule, server.seen, server.url = rule, [], f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # clients hang up once they have their bytes
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def serve(tmp_path):
    """Starts a server that has 3 samples in `part-0.parquet`."""
    with ExitStack() as servers:
        folder = make_source(tmp_path / "raw", [3])
        yield lambda *rule: servers.enter_context(serving(folder, *rule))


class Waits(list):
    """Takes the place of the event that a retry waits on, and notes the seconds."""

    def wait(self, seconds):
        self.append(seconds)

    def __bool__(self):
        return True


def test_a_login_follows_a_redirect_within_the_site(serve, go):
    def rule(request):
        if request.headers["Authorization"] != LOGIN:
            return 401, {}
        return request.path == "/latest.parquet" and (302, {"Location": "/part-0.parquet"})

    url = serve(rule).url + "/latest.parquet"
    assert len(go.resharded(url.replace("//", "//me:hush@"))) == 3
    assert len(go.resharded(url, storage_options={"headers": {"Authorization": LOGIN}})) == 3


def test_a_login_does_not_follow_a_redirect_to_another_site(serve, go):
    cdn = serve()
    origin = serve(lambda request: (307, {"Location": cdn.url + request.path}))
    url = origin.url.replace("//", "//me:hush@") + "/part-0.parquet"
    assert len(go.resharded(url, storage_options={"headers": {"X-Token": "secret"}})) == 3
    assert {(each["Authorization"], each["X-Token"]) for each in origin.seen} == {(LOGIN, "secret")}
    assert {(each["Authorization"], each["X-Token"]) for each in cdn.seen} == {(None, None)}


def test_a_signed_redirect_keeps_its_escapes(serve):
    paths = []
    cdn = serve(lambda request: paths.append(request.path))
    origin = serve(lambda request: (302, {"Location": f"{cdn.url}/part-0.parquet?name=a b&sig=%2F%3A~+="}))
    assert Storage().stat(origin.url + "/latest")
    assert paths == ["/part-0.parquet?name=a%20b&sig=%2F%3A~+="]


def test_a_file_that_is_sent_as_compressed_keeps_its_bytes(serve):
    server = serve(lambda request: (200, {"Content-Encoding": "gzip"}, gzip.compress(b"data")))
    assert gzip.decompress(Storage().read(Storage().entry(server.url + "/a.gz"))) == b"data"


def test_endless_redirects_are_refused(serve, go):
    server = serve(lambda request: (302, {"Location": request.path}))
    assert "HTTP Error 302" in go.refusal(server.url + "/part-0.parquet")


@pytest.mark.parametrize(
    ("asked", "waited"), [("7", 7), ("3600", 60), ("Tue, 01 Jan 2999 00:00:00 GMT", 60), ("soon", 0)]
)
def test_retry_after_is_honoured_up_to_a_minute(serve, asked, waited):
    server, waits = serve(lambda request: len(server.seen) == 1 and (429, {"Retry-After": asked})), Waits()
    assert Storage().until(waits).stat(server.url + "/part-0.parquet")
    assert list(map(round, waits)) == [waited]


def test_a_server_that_has_answered_gets_more_attempts_than_a_wrong_address(tmp_path):
    (tmp_path / "x").write_bytes(b"data")
    with serving(tmp_path) as server:
        entry = Storage().entry(server.url + "/x")
    with pytest.raises(backend.GaveUp, match="after 10 attempts"):
        Storage().until(waits := Waits()).read(entry)
    assert sum(waits) > 16
    with Gate() as shut, pytest.raises(backend.GaveUp, match="after 6 attempts"):
        Storage().until(Waits()).stat(f"{shut.endpoint}/x")


def test_a_failed_connection_does_not_show_the_query():
    with Gate() as shut, pytest.raises(backend.GaveUp) as failure:
        Storage().until(Waits()).stat(f"{shut.endpoint}/x?hunter2")
    assert "hunter2" not in str(failure.value)


def test_a_cdn_that_blocks_pythons_agents_is_read(serve, go):
    server = serve(lambda request: "python" in request.headers.get("User-Agent", "python").lower() and (403, {}))
    assert len(go.resharded(server.url + "/part-0.parquet")) == 3


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_private_authority_is_trusted_once_it_is_named(serve, go, tmp_path, monkeypatch, variable):
    for name in "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE":
        monkeypatch.delenv(name, raising=False)
    certificate = make_certificate(tmp_path)
    with https_front(serve().url, certificate) as url:
        assert "name its authority in REQUESTS_CA_BUNDLE" in go.refusal(url + "/part-0.parquet")
        monkeypatch.setenv(variable, str(certificate))
        assert len(go.resharded(url + "/part-0.parquet")) == 3


def test_a_proxy_is_used_with_its_login_except_for_no_proxy(serve, monkeypatch):
    origin, proxy = serve(), serve(lambda request: request.headers["Proxy-Authorization"] != LOGIN and (407, {}))
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:hush@"))
    monkeypatch.setenv("no_proxy", "")
    assert shardtool.inspect(origin.url + "/part-0.parquet").samples == 3
    assert proxy.seen and not origin.seen
    proxy.seen.clear()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert shardtool.inspect(origin.url + "/part-0.parquet").samples == 3
    assert origin.seen and not proxy.seen
