"""huggingface_hub's driver, against a mock of the Hub."""

import multiprocessing
from types import SimpleNamespace

import pytest

import shardtool
from shardtool.storage import Storage, hub
from tests.stores.common import ids_on_two_nodes
from tests.stores.hub import DROPPED, PAGE_ENTRIES, Repository, hub_server
from tests.support.data import FORMATS, contents, id_of, make_source, write_tar
from tests.support.journeys import journeys  # noqa: F401
from tests.support.outages import Gate


@pytest.fixture(scope="module")
def repositories():
    with hub_server(served := {}):
        yield served


@pytest.fixture
def repository(repositories):
    made = Repository()
    repositories[made.name] = made
    return made


def line(number):
    return b'{"id": %d}\n' % number


@pytest.mark.parametrize("format", FORMATS)
def test_the_whole_journey(repository, tmp_path, go, format):
    make_source(tmp_path / "files/data", (7, 7), format)
    repository.commit({**contents(tmp_path / "files"), "README.md": b"# Data", ".gitattributes": b"* lfs"})
    assert list(map(id_of, go.both(f"{repository.url}/data"))) == list(range(14))
    for source in "", f"/*/*.{format}", f"/**/*.{format}", f"/data/part-{{0,1}}.{format}":
        assert len(go.resharded(repository.url + source, jobs=2 if format == "tar" and not source else 1)) == 14

    shardtool.reshard(f"{repository.url}/data", tmp_path / "files/even", nodes=2, jobs=1)
    repository.commit(contents(tmp_path / "files"))
    assert ids_on_two_nodes(f"{repository.url}/even/manifest.json", tmp_path) == list(range(14))
    assert not shardtool.verify(f"{repository.url}/even", against=f"{repository.url}/data", jobs=1).problems


def test_a_branch_or_a_commit_can_be_named(repository, go):
    first = repository.commit({"data/x.jsonl": line(1)})
    repository.commit({"data/x.jsonl": line(2)})
    repository.commit({"data/x.jsonl": line(3)}, "refs/convert/parquet")
    for revision, number in (f"@{first}", 1), ("", 2), ("@main", 2), ("@refs/convert/parquet", 3):
        assert go.both(f"{repository.url}{revision}/data") == [{"id": number}]


def test_what_is_not_there_is_named(repository, go):
    repository.commit({"data/x.jsonl": line(1)})
    for source in "/other", "/other/*.jsonl", "@other/data", "-other/data", "-other/*.jsonl":
        assert f"{repository.url}{source} matches no files" in go.refusal(repository.url + source)


def test_a_large_file_is_fetched_once_in_few_requests(repository, tmp_path):
    data = write_tar(tmp_path / "x.tar", [(f"{n}.bin", bytes(2**20)) for n in range(70)]).read_bytes()
    repository.commit({"x.tar": data})
    assert shardtool.reshard(f"{repository.url}/x.tar", tmp_path / "even", world_size=1, jobs=1).samples == 70
    assert len(data) <= sum(repository.downloads) < len(data) + 2**16
    assert len(repository.downloads) <= 4  # a look at its head, and three ranges


def test_many_files_take_no_more_calls_to_the_api_than_a_few(repository, tmp_path):
    make_source(tmp_path / "files/data", [1] * 60)
    repository.commit(contents(tmp_path / "files"))
    assert shardtool.reshard(f"{repository.url}/data", tmp_path / "even", world_size=1, jobs=1).samples == 60
    assert len(repository.api_calls) <= 10
    assert len(repository.downloads) <= 3 * 60


def test_a_commit_between_two_reads_gives_no_mixed_bytes(repository, go, monkeypatch):
    monkeypatch.setattr(hub.HubBackend, "_read_bytes", len(line(1)))
    repository.commit({"x.jsonl": line(1) * 4})

    def commit_in_mid_file():
        if len(repository.downloads) == 6:
            repository.commit({"x.jsonl": line(2) * 4})

    repository.after_download = commit_in_mid_file
    assert go.resharded(f"{repository.url}/x.jsonl") == [{"id": 1}] * 4
    assert len(repository.commits) == 2


def test_a_process_that_starts_after_a_commit_reads_only_the_files_that_are_the_same(repository):
    repository.commit({"kept": b"same", "replaced": b"before"})
    kept, replaced = sorted(Storage().walk(repository.url))
    repository.commit({"replaced": b"after!"})
    worker = Storage({"token": False})  # other options, so it shares nothing with the first
    assert worker.read(kept) == b"same"
    with pytest.raises(shardtool.Error, match="replaced changed while it was being read"):
        worker.read(replaced)


@pytest.mark.parametrize("source", ["", "/*.jsonl", "/x.jsonl"])
def test_a_later_command_in_the_same_process_sees_a_new_commit(repository, go, source):
    for number in 1, 2:
        repository.commit({"x.jsonl": line(number)})
        assert go.resharded(repository.url + source) == [{"id": number}]


@pytest.mark.parametrize("fault", [(429, {}), (503, {}), DROPPED], ids=str)
@pytest.mark.parametrize("source", ["/data", "/*/*.jsonl", "/data/x.jsonl"])
def test_any_call_to_the_api_may_fail_once(repository, go, fault, source):
    repository.commit({"data/x.jsonl": line(1)})
    repository.fault = lambda path: repository.api_calls.count(path) == 1 and fault
    assert go.resharded(repository.url + source) == [{"id": 1}]


def test_a_listing_that_breaks_off_loses_no_file(repository):
    repository.commit({f"data/{number}": b"x" for number in range(PAGE_ENTRIES + 5)})
    repository.fault = lambda path: "cursor" in path and repository.api_calls.count(path) == 1 and (507, {})
    assert len(Storage().glob(f"{repository.url}/data/*")) == PAGE_ENTRIES + 5


@pytest.mark.parametrize("headers", [{"Retry-After": "42"}, {"RateLimit": '"api";r=0;t=42'}], ids=str)
def test_the_wait_that_the_hub_asks_for_is_kept(repository, headers):
    repository.commit({"x": b"data"})
    repository.fault, waits = lambda path: len(repository.api_calls) == 1 and (429, headers), []
    assert Storage().until(SimpleNamespace(wait=waits.append)).stat(f"{repository.url}/x")
    assert waits == [42]


def test_refused_credentials_and_a_wrong_address_are_soon_told(repository):
    repository.fault = lambda path: (403, {})
    with pytest.raises(shardtool.Error, match="Check the credentials"):
        Storage().patient().stat(f"{repository.url}/x")
    assert len(repository.api_calls) == 1
    with Gate() as shut, pytest.raises(shardtool.Error, match=r"after 6 attempts\. Check the server"):
        Storage({"endpoint": shut.endpoint}).patient().until(SimpleNamespace(wait=[].append)).stat(
            f"{repository.url}/x"
        )


def test_a_run_and_its_successive_workers_resolve_a_branch_once(repository):
    repository.commit({"data/x": b"first"})
    storage, url = Storage().patient(), f"{repository.url}@main/data/x"

    def work():
        assert storage.read(storage.entry(url)) == b"first"
        assert storage.stat(f"{url}-absent") is None

    asked = []
    for _ in range(2):
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        assert worker.exitcode == 0
        asked.append([path for path in repository.api_calls if "/main" in path])
        repository.commit({"data/x": b"later"})
    assert asked[0] == asked[1]
    assert sum("expand=sha" in path for path in asked[1]) == 1
