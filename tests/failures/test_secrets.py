"""Passwords, signed queries and storage options reach no file, result or message."""

import functools
import pickle
import threading
import traceback
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import shardtool
from shardtool.core import urls
from shardtool.core.errors import redact
from tests.failures.stops import KILL, Forked, signal_before_publishing
from tests.support.command_line import run
from tests.support.data import contents, make_source
from tests.support.proxy import ACCESS_DENIED, SLOW_DOWN
from tests.support.s3 import ACCESS_KEY, SECRET_KEY


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://user:hunter2@host/a.tar", "https://host/a.tar"),
        ("HTTPS://token@host/a.tar", "HTTPS://host/a.tar"),
        ("ftp://user:hun@ter@host/a", "ftp://host/a"),
        ("s3://KEY:hun/ter+2@bucket/a", "s3://bucket/a"),
        ("https://host/a.tar?X-Amz-Signature=a%2F&b=c", "https://host/a.tar"),
        ("https://host/a b.tar?sig=hunter2", "https://host/a b.tar"),
        ("https://host/a.tar?hunter2", "https://host/a.tar"),
        ("Cannot use 'az://c/a?sv=1&sig=2': no. See http://u:p@h/b?t=1.", "Cannot use 'az://c/a': no. See http://h/b."),
        ("Cannot use 'https://host/a?n=it's&sig=hunter2': no.", "Cannot use 'https://host/a': no."),
        ('az://c/a?n="x"&sig=hunter2', "az://c/a"),
        ("abfs://container@account.example/a", None),
        ("hf://datasets/name@revision/a", None),
        ("http://host:8080/a@b.tar", None),
        ("http://[::1]:8080/a@b.tar", None),
        ("s3://bucket/part-?.tar", None),
        ("/data/a?b=c.tar", None),
    ],
)
def test_only_the_secret_parts_of_a_url_are_removed(text, expected):
    assert redact(text) == (expected or text)


def test_a_url_hides_its_secrets_as_text_and_keeps_them_for_the_store():
    url = urls.join(urls.normalize("https://user:hunter2@host/raw?sig=hunter2"), "a.tar")
    copies = [pickle.loads(pickle.dumps(url, protocol)) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)]
    for each in [url, urls.location(url), urls.normalize(url), *copies]:
        assert (str(each), f"{each:.14}", repr([each])) == (
            "https://host/raw/a.tar",
            "https://host/r",
            "['https://host/raw/a.tar']",
        )
        assert urls.exact(each) == "https://user:hunter2@host/raw/a.tar?sig=hunter2"
    assert len({urls.normalize("https://host/get?file=a"), urls.normalize("https://host/get?file=b")}) == 2


@pytest.mark.parametrize("secret", ["o'hunter2", 'o"hunter2', "o hunter2", "hunter2'"])
def test_no_character_ends_a_secret_early(secret):
    url = urls.normalize(f"https://user:{secret}@host/a.tar?sig={secret}")
    assert str(url) == "https://host/a.tar"
    assert_absent("hunter2", shardtool.Error(f"Cannot read {urls.exact(url)}: no."))


def assert_absent(secret, *things):
    for thing in things:
        text = "".join(traceback.format_exception(thing)) if isinstance(thing, Exception) else repr(thing)
        assert secret not in text
        if not isinstance(thing, Exception):
            assert secret.encode() not in pickle.dumps(thing)  # A `Url` hides its secrets from `repr` alone.


def every_command(source, dataset, folder, **options):
    """The results of a whole job."""
    yield shardtool.inspect(source, save_index=folder / "saved.json", **options)
    yield shardtool.plan(source, output=folder / "plan.json", nodes=1, **options)
    yield shardtool.reshard(source, dataset, world_size=1, jobs=1, **options)
    yield shardtool.verify(dataset, against=source, jobs=1, **options)
    yield shardtool.stage(dataset, to=folder / "local", **options)
    yield shardtool.verify(dataset, local=folder / "local", **options)
    yield shardtool.Reader(dataset, local=folder / "local", batch_size=1, **options).state_dict()


@pytest.fixture
def site(tmp_path):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    (tmp_path / "site").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://user:hunter2@127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_a_signed_url_with_a_password_is_in_no_file_or_result(site, tmp_path, format):
    make_source(tmp_path / "site", (9,), format)
    results = list(every_command(f"{site}/part-0.{format}?name=it's a&sig=hunter2", tmp_path / "even", tmp_path))
    assert_absent("hunter2", results, contents(tmp_path))


@pytest.mark.parametrize("pattern", ["/a.jsonl?sig=hunter2", "/loose/{0,1}.jpg?sig=hunter2", "/loose"])
def test_nor_in_the_spill_or_the_list_of_skipped_samples(site, tmp_path, pattern):
    (tmp_path / "site" / "a.jsonl").write_text('{"a": 1}\nbroken\n')
    (tmp_path / "site" / "loose").mkdir()
    for name in ("0.jpg", "1.jpg"):
        (tmp_path / "site" / "loose" / name).write_text("picture")

    def reshard():
        return shardtool.reshard(site + pattern, tmp_path / "even", world_size=1, jobs=1, skip_bad=True)

    assert Forked(lambda: (signal_before_publishing("/index.json"), reshard())).outcome() == KILL
    assert_absent("hunter2", contents(tmp_path))
    assert_absent("hunter2", reshard(), contents(tmp_path))


@pytest.mark.parametrize("name", ["absent.tar", "cut.tar", "bad.jsonl", "manifest.json", "{0..3}.tar", "a b.tar"])
def test_nor_in_any_refusal(site, tmp_path, name):
    (part,) = make_source(tmp_path / "raw", (9,), "tar").iterdir()
    (tmp_path / "site" / "cut.tar").write_bytes(part.read_bytes()[:2000])
    (tmp_path / "site" / "bad.jsonl").write_text('{"a": 1}\nbroken\n')
    (tmp_path / "site" / "manifest.json").write_text('{"shardtool": "manifest"')
    url = f"{site}/{name}?sig=hunter2"
    for command in (
        lambda: shardtool.reshard(url, tmp_path / "even", world_size=1),
        lambda: shardtool.reshard(part, url, world_size=1),
        lambda: shardtool.plan(url, output=tmp_path / "plan.json", nodes=1),
        lambda: shardtool.stage(url, to=tmp_path / "local"),
        lambda: shardtool.verify(url),
    ):
        with pytest.raises(shardtool.Error) as refusal:
            command()
        assert_absent("hunter2", refusal.value)


@pytest.mark.parametrize(
    ("names", "patterns", "complaint"),
    [
        (["a.jsonl", "b.csv"], [""], "mixed formats"),
        (["a.jsonl", "b.csv"], ["/*"], "mixed formats"),
        (["train/a.jsonl", "test/a.jsonl", "more.jsonl"], [""], "none of the splits"),
        (["train/a.jsonl", "test/a.jsonl"], ["/train", "/test"], "are of the splits"),
        (["0.jsonl"], ["/{0,1}.jsonl"], "does not exist"),
        (["a.jsonl"], ["/a.jsonl", "/a.jsonl"], "named twice"),
        (["a.jsonl", "_b.jsonl"], [""], "hidden"),
        (["a.jsonl", "notes.txt"], [""], "belongs to no sample"),
        (["a.jsonl", "_delta_log/0.json"], [""], "Delta"),
    ],
)
def test_nor_in_the_problems_that_inspect_finds(site, tmp_path, names, patterns, complaint):
    for name in names:
        path = tmp_path / "site" / "raw" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"a": 1}\n{"a": 2}\n' if "json" in name else "a,b\n1,2\n")
    result = shardtool.inspect(*(f"{site}/raw{pattern}?sig=hunter2" for pattern in patterns))
    assert complaint in repr(result.problems)
    assert_absent("hunter2", result)


@pytest.mark.slow
def test_s3_keys_are_in_no_file_result_or_refusal(flaky, s3, tmp_path, monkeypatch):
    bucket = s3.new_bucket()
    s3.upload(make_source(tmp_path / "raw", (9,), "tar"), f"{bucket}/raw")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "overridden")
    options = {"storage_options": {"key": ACCESS_KEY, "secret": SECRET_KEY}}
    url = bucket.replace("://", f"://{ACCESS_KEY}:{SECRET_KEY}/more@")
    results = list(every_command(f"{url}/raw", f"{url}/even", tmp_path, **options))
    assert_absent(SECRET_KEY, results, contents(tmp_path), s3.contents(bucket))
    monkeypatch.setenv("SHARDTOOL_ATTEMPTS", "1")
    for fault in (ACCESS_DENIED, SLOW_DOWN):
        flaky.fault = lambda request, fault=fault: fault
        with pytest.raises(shardtool.Error, match=f"{bucket}/raw") as refusal:
            shardtool.inspect(f"{url}/raw", **options)
        assert_absent(SECRET_KEY, refusal.value)


@pytest.mark.parametrize(
    "options",
    [{"endpoint_url": "http://user:hunter2@127.0.0.1:9"}, {"misspelt": "hunter2"}, {"endpoint_url": "hunter2"}],
    ids=str,
)
def test_a_storage_option_that_is_wrong_is_not_quoted(options, monkeypatch):
    monkeypatch.setenv("SHARDTOOL_ATTEMPTS", "1")
    with pytest.raises(shardtool.Error) as refusal:
        shardtool.inspect("s3://bucket/raw", storage_options=options)
    assert_absent("hunter2", refusal.value)


def test_the_command_line_prints_none_in_its_next_command(site, tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw", (9,), "tar"), tmp_path / "site" / "even", world_size=1)
    done = run("stage", f"{site}/even/manifest.json?sig=hunter2", "--to", tmp_path / "local")
    assert "even/manifest.json" in done.stdout
    assert_absent("hunter2", done.stdout, done.stderr, contents(tmp_path))
