"""Reads, listings and uploads through a proxy that breaks them."""

import itertools
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import shardtool
from shardtool.storage import Storage, backend, retries, transfer
from tests.support.proxy import (
    ACCESS_DENIED,
    INTERNAL_ERROR,
    SLOW_DOWN,
    Document,
    LostResponse,
    Reset,
    S3Error,
    ShortBody,
    Stall,
    first,
)

DATA = random.Random(0).randbytes(600_000)
LARGE = DATA * 10  # two parts


@pytest.fixture
def url(s3):
    url = s3.new_bucket() + "/data/a b+ü[1].bin"
    put(s3, url, DATA)
    return url


def put(s3, url, data):
    bucket, _, key = url.removeprefix("s3://").partition("/")
    s3.client.put_object(Bucket=bucket, Key=key, Body=data)


def is_get(request):
    return request.method == "GET"


@pytest.mark.parametrize("fault", [SLOW_DOWN, INTERNAL_ERROR, S3Error(502, "BadGateway"), LostResponse()], ids=repr)
def test_every_kind_of_request_is_retried(flaky, s3, url, fault):
    storage, folder, turn = Storage(), url.rpartition("/")[0], itertools.count()
    flaky.fault = lambda request: None if next(turn) % 2 else fault
    assert storage.read(storage.entry(url)) == DATA
    storage.write(f"{folder}/new", b"small")
    assert len(storage.walk(folder)) == 2
    storage.remove([url])
    assert s3.contents(folder) == {"new": b"small"}


@pytest.mark.parametrize("kind", [Reset, ShortBody, Stall])
def test_a_broken_download_continues_where_it_broke_off(flaky, s3, url, kind):
    """The client loses what it had buffered, which is up to about 2 MiB."""
    put(s3, url, LARGE)
    storage = Storage({"config_kwargs": {"read_timeout": 1}} if kind is Stall else None)
    entry = storage.entry(url)
    flaky.fault = first(1, kind(after=5_900_000), is_get)
    assert storage.read(entry) == LARGE
    starts = [int(each.range.removeprefix("bytes=").partition("-")[0]) for each in filter(is_get, flaky.requests)]
    assert starts[0] == 0 < starts[-1] < len(LARGE)


def test_a_download_that_keeps_making_headway_never_gives_up(flaky, s3, url, monkeypatch):
    put(s3, url, LARGE)
    monkeypatch.setenv("SHARDTOOL_ATTEMPTS", "2")
    flaky.fault = lambda request: ShortBody(after=2_900_000) if is_get(request) else None
    assert Storage().read(Storage().entry(url)) == LARGE
    assert len(list(filter(is_get, flaky.requests))) > 2


def test_ranges_fetched_side_by_side_make_the_file(flaky, url, monkeypatch):
    monkeypatch.setattr(transfer, "_RANGE_BYTES", 70_000)
    flaky.fault = first(4, ShortBody(after=999), is_get)
    copy = bytearray(len(DATA))

    def write_at(piece, offset):
        copy[offset : offset + len(piece)] = piece

    with ThreadPoolExecutor(4) as connections:
        transfer.download(Storage(), Storage().entry(url), write_at, connections)
    assert copy == DATA


def test_a_download_may_report_to_code_that_uses_the_store_itself(url):
    reports = []

    def report(count):
        reports.append((count, Storage().entry(url).size))

    with ThreadPoolExecutor(4) as connections:
        transfer.download(Storage(), Storage().entry(url), lambda *piece: None, connections, report=report)
    assert sum(count for count, _ in reports) == reports[0][1] == len(DATA)


def test_a_failed_write_ends_a_download_as_itself_and_is_not_retried(flaky, url):
    def write_at(piece, offset):
        raise ConnectionError("the disk's own fault")

    with ThreadPoolExecutor(4) as connections, pytest.raises(ConnectionError, match="disk's own"):
        transfer.download(Storage(), Storage().entry(url), write_at, connections)
    assert len(list(filter(is_get, flaky.requests))) == 1
    assert Storage().read(Storage().entry(url)) == DATA


def test_an_object_that_is_replaced_in_mid_download_is_not_spliced(flaky, s3, url):
    entry, answers = Storage().entry(url), iter([lambda: Reset(after=1000), lambda: put(s3, url, DATA[::-1]) and None])
    flaky.fault = lambda request: next(answers)()
    with pytest.raises(shardtool.Error, match="changed while it was being read"):
        Storage().read(entry)


def test_a_lasting_fault_ends_after_the_stated_attempts(flaky, url, monkeypatch):
    monkeypatch.setenv("SHARDTOOL_ATTEMPTS", "3")
    entry = Storage().entry(url)
    flaky.fault = lambda request: SLOW_DOWN
    with pytest.raises(shardtool.Error, match=r"\.bin: .*SlowDown.*Gave up after 3 attempts"):
        Storage().read(entry)
    assert len(list(filter(is_get, flaky.requests))) == 3


def test_waits_double_up_to_ten_seconds_and_differ_between_clients():
    def waits():
        made = []
        backoff = retries.Backoff(cancelled=SimpleNamespace(wait=made.append))
        with pytest.raises(shardtool.Error, match="Gave up after 10 attempts"):
            while True:
                backoff.wait(backend.Transient("Slow down."))
        return made

    for wait, most in zip(waits(), [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10], strict=True):
        assert most / 2 <= wait <= most
    assert waits() != waits()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (ACCESS_DENIED, "Access was denied .* Check the credentials"),
        (S3Error(403, "InvalidAccessKeyId"), "Access was denied .* Check the credentials"),
        (S3Error(400, "ExpiredToken"), "ExpiredToken.* Check the credentials"),
        (S3Error(507, "XMinioStorageFull"), "The store is full"),
    ],
)
def test_refused_credentials_and_a_full_store_fail_at_once(flaky, url, fault, message):
    entry = Storage().entry(url)
    flaky.fault = lambda request: fault
    for action in (lambda: Storage().read(entry), lambda: Storage().write(url, b""), lambda: Storage().walk(url)):
        flaky.requests.clear()
        with pytest.raises(shardtool.Error, match=message):
            action()
        assert len(flaky.requests) == 1


def test_a_listing_goes_past_its_first_page_and_a_broken_one(flaky, s3):
    bucket = s3.new_bucket()
    names = [f"{bucket}/d/{number}" for number in range(5)]
    for name in names:
        put(s3, name, b"")
    flaky.fault = first(2, ShortBody(after=100), lambda request: "continuation-token" in request.query)
    short_pages = Storage({"s3_additional_kwargs": {"MaxKeys": 3}})
    assert [entry.url for entry in short_pages.walk(f"{bucket}/d")] == names
    assert len(flaky.requests) == 4


def test_more_than_1000_objects_are_deleted_in_two_requests(flaky, s3):
    bucket = s3.new_bucket()
    names = [f"{bucket}/{number}" for number in range(1003)]
    for number in 0, 999, 1000, 1002:
        put(s3, names[number], b"")
    Storage().remove(names)
    assert s3.contents(bucket) == {} and len(flaky.requests) == 2


def test_an_object_that_may_not_be_deleted_is_named(flaky, url):
    failure = "<Error><Key>data/a</Key><Code>AccessDenied</Code><Message>Denied</Message></Error>"
    flaky.fault = lambda request: Document(f"<DeleteResult>{failure}</DeleteResult>")
    with pytest.raises(shardtool.Error, match=r"Cannot delete data/a: Denied. Allow s3:DeleteObject"):
        Storage().remove([url])


def test_a_server_that_ignores_ranges_is_refused(flaky, url):
    entry = Storage().entry(url)
    flaky.fault = lambda request: Document("<All>of the object</All>")
    for start in 0, 5:
        with pytest.raises(shardtool.Error, match="ignores byte ranges"):
            Storage().read(entry, start, start + 10)


def test_a_glob_loses_no_folder_whose_listing_fails(flaky, s3):
    bucket = s3.new_bucket()
    for name in ("a/x.tar", "a/x.txt", "b[1]/y.tar", "b[1]/deep/z.tar", "top.tar"):
        put(s3, f"{bucket}/d/{name}", b"1")
    turn = itertools.count()
    flaky.fault = lambda request: None if next(turn) % 2 else INTERNAL_ERROR
    for pattern, expected in {
        "d/*/*.tar": ["a/x.tar", "b[1]/y.tar"],
        "d/**/*.tar": ["a/x.tar", "b[1]/deep/z.tar", "b[1]/y.tar", "top.tar"],
        "d/*": ["a", "b[1]", "top.tar"],
        "?/[ab]/x.t?r": ["a/x.tar"],
    }.items():
        found = (getattr(each, "url", each) for each in Storage().glob(f"{bucket}/{pattern}"))
        assert sorted(found) == [f"{bucket}/d/{name}" for name in expected]


@pytest.mark.parametrize("data", [DATA, LARGE], ids=["one request", "multipart"])
def test_an_interrupted_write_publishes_nothing_and_leaves_no_upload(flaky, s3, url, data):
    with pytest.raises(KeyboardInterrupt), Storage().create(url) as write:
        write(data[::-1])
        raise KeyboardInterrupt
    assert list(s3.contents(url.rpartition("/")[0]).values()) == [DATA]
    assert s3.open_uploads(url) == []


@pytest.mark.parametrize("fault", [SLOW_DOWN, LostResponse()], ids=repr)
def test_each_request_of_a_multipart_upload_is_retried(flaky, s3, fault):
    bucket, seen = s3.new_bucket(), set()

    def once_each(request):
        is_new = (request.method, request.query) not in seen
        seen.add((request.method, request.query))
        return fault if is_new else None

    flaky.fault = once_each
    with Storage().create(f"{bucket}/d/large", fence=lambda: None) as write:
        write(LARGE)
    assert s3.contents(bucket) == {"d/large": LARGE}
    Storage().abort_uploads(f"{bucket}/d", lambda path: path == "large")  # the one whose id was lost
    assert s3.open_uploads(bucket) == []


@pytest.mark.parametrize("data", [b"new", LARGE], ids=["one request", "multipart"])
def test_a_fenced_write_replaces_an_object_only_after_a_second_look(flaky, s3, url, data):
    def fence_that_holds(times):
        passes = itertools.count()

        def fence():
            if next(passes) == times:
                raise shardtool.Error("Taken over.")

        return fence

    with pytest.raises(shardtool.Error, match="Taken over"), Storage().create(url, fence=fence_that_holds(1)) as write:
        write(data)
    assert list(s3.contents(url.rpartition("/")[0]).values()) == [DATA]
    with Storage().create(url, fence=fence_that_holds(2)) as write:
        write(data)
    assert list(s3.contents(url.rpartition("/")[0]).values()) == [data]


def test_a_server_that_stops_reading_an_upload_does_not_hang_it(monkeypatch):
    monkeypatch.setenv("SHARDTOOL_ATTEMPTS", "1")
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:

        def read_only_the_head():
            connection, _ = server.accept()
            connection.recv(4096)
            connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
            return connection

        accepted = pool.submit(read_only_the_head)
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        options = {"endpoint_url": endpoint, "config_kwargs": {"connect_timeout": 1}}
        with pytest.raises(shardtool.Error, match="s3://bucket/a: the upload stalled"):
            Storage(options).write("s3://bucket/a", bytes(8_000_000))
        accepted.result().close()


def test_a_store_without_conditional_writes_is_still_written(flaky, s3):
    bucket = s3.new_bucket()
    flaky.fault = first(1, S3Error(501, "NotImplemented"))
    with Storage().create(f"{bucket}/a", fence=lambda: None) as write:
        write(b"data")
    assert s3.contents(bucket) == {"a": b"data"}
