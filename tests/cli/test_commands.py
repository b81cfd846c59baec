import contextlib
import inspect
import json
import os
import re
import shlex
import subprocess

import pytest
import typer

import shardtool
from shardtool_cli import options
from shardtool_cli.main import app
from tests.support.command_line import SHARDTOOL, invoke, run
from tests.support.data import contents, make_source, write_table

COMMANDS = ["inspect", "reshard", "plan", "stage", "verify"]


def cli(arguments, expect=0):
    return invoke(*shlex.split(arguments), expect=expect)


@pytest.fixture
def beside_raw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_source("raw", format="tar")


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """A folder of sound and faulty sources, which no test may change."""
    folder = tmp_path_factory.mktemp("faulty")
    make_source(folder / "raw", format="tar")
    make_source(folder / "empty", [0, 0], "jsonl")
    os.truncate(make_source(folder / "cut", [20, 20], "tar") / "part-1.tar", 5000)
    write_table(make_source(folder / "mixed", [20], "tar") / "more.parquet", {"id": [1]})
    return folder


def suggestion(result):
    return result.stdout.splitlines()[-1].partition(": shardtool ")[2]


def test_each_command_suggests_the_next(beside_raw):
    reshard = suggestion(cli("inspect raw --world-size 4 --batch-size 8"))
    assert reshard == "reshard raw raw-even --nodes 1 --ranks-per-node 4"
    stage = suggestion(cli(reshard))
    assert stage == "stage raw-even/manifest.json --to DIR"
    assert "shardtool.Reader('raw-even/manifest.json', local='DIR'" in cli(stage).stdout
    assert suggestion(cli("plan raw-even -o two.json --nodes 2")) == "stage two.json --to DIR"
    assert suggestion(cli("verify raw-even")) == "stage raw-even --to DIR"
    assert "Fetched 0 B" in cli("stage raw-even --to DIR").stdout
    assert "Already done" in cli(reshard).stdout


def test_json_is_one_object_with_the_promised_fields(beside_raw):
    def result(arguments):
        return json.loads(cli(f"{arguments} --json").stdout)

    assert result("reshard raw even --nodes 2").items() >= {"samples": 1003, "shards": 2}.items()
    assert result("inspect raw").items() >= {"samples": 1003, "shards": 7, "problems": []}.items()
    assert result("verify even --against raw").items() >= {"samples": 1003, "shards": 2, "problems": []}.items()
    nodes = result("plan even -o plan.json --nodes 2")["nodes"]
    assert sorted(node["samples"] for node in nodes) == [501, 502]
    assert result("stage plan.json --to local --node 1")["fetched_bytes"] == nodes[1]["fetch_bytes"]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("reshard nowhere out --nodes 2", 1, "nowhere matches no files"),
        ("reshard empty out --nodes 2", 1, "empty has no samples"),
        ("reshard cut out --nodes 2", 1, "cut/part-1.tar cannot be read: it is cut short"),
        ("reshard mixed out --nodes 2", 1, r"mixed formats.*mixed/\*\.parquet"),
        ("reshard raw mixed --nodes 2", 1, "mixed already holds .*, which reshard did not write"),
        ("reshard raw raw/out --nodes 2", 1, "overlaps the source"),
        ("reshard raw out --nodes 4 --shards 6", 2, "--shards 6 is not a multiple of the 4 ranks. Use 4 or 8"),
        ("reshard raw out", 2, "--nodes N --ranks-per-node R"),
        ("reshard raw --nodes 2", 2, "a source and then a destination"),
        ("reshard raw out --nodes 0", 2, "--nodes must be at least 1"),
        ("reshard raw out --nodes 2 --ranks-per-node 8,8,4", 2, "lists 3 nodes, but --nodes is 2"),
        ("reshard raw out --nodes 2 --world-size 3", 2, "--world-size is 3"),
        ("reshard raw out --nodes 2 --memory lots", 2, "--memory must be a size such as 256MB"),
        ("reshard raw out --nodes 2 --format zip", 2, "tar, parquet, arrow, jsonl, not 'zip'"),
        ("reshard raw out --nodes 2 --engine spark", 2, "local, ray, not 'spark'"),
        ("reshard raw out --node 2", 2, "--nodes"),
        ("inspect raw --storage-option hunter2", 2, r"--storage-option takes KEY=VALUE\.$"),
        ("inspect raw --step 3", 2, "need a manifest"),
        ("plan -o plan.json --nodes 2", 2, "Name at least one DATASET"),
        ("plan raw -o raw/part-0.tar --nodes 2", 1, "is not a manifest, so it is not overwritten"),
        ("stage raw --to local", 1, "no manifest at .*raw"),
        ("stage raw/part-0.tar --to local", 1, "part-0.tar is damaged or is not a shardtool manifest"),
        ("verify raw", 1, "no index"),
    ],
)
def test_a_mistake_gets_a_sentence_and_changes_nothing(faulty, monkeypatch, arguments, exit_code, message):
    monkeypatch.chdir(faulty)
    before = contents(faulty), sorted(os.listdir(faulty))
    result = cli(arguments, expect=exit_code)
    assert re.search(message, result.stderr, re.MULTILINE), result.stderr
    assert not result.stdout
    assert (contents(faulty), sorted(os.listdir(faulty))) == before


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example_and_fits_80_columns(command):
    text = cli(f"{command} --help").stdout
    assert re.search(rf"Examples?:\n +shardtool {command}", text)
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_is_a_keyword_of_the_function_with_the_same_default(command):
    flags = {each.name: each.default for each in typer.main.get_command(app).commands[command].params}
    keywords = inspect.signature(getattr(shardtool, command)).parameters
    renamed = {"locations", "json", "no_shuffle", "storage_option", "csv_option"}
    assert flags.keys() - renamed <= keywords.keys()
    for name, default in flags.items():
        assert name in renamed or default is None or keywords[name].default in (default, inspect.Parameter.empty)


def test_help_loads_no_data_library():
    imported = run("reshard", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "typer" in imported
    assert not re.search(r"\| +(numpy|pyarrow|fsspec|torch|webdataset)$", imported, re.MULTILINE)


def test_version():
    assert cli("--version").stdout == f"shardtool {shardtool.__version__}\n"


@pytest.mark.parametrize(("words", "offered"), [("shardtool re", ["reshard"]), ("shardtool stage --pr", ["--prune"])])
def test_the_shell_completes_commands_and_flags(words, offered):
    asking = {"_SHARDTOOL_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    assert run(env=asking).stdout.split() == offered


def test_storage_options_are_typed_and_nested_but_keys_stay_text():
    given = ["anon=true", "key=123", "client_kwargs.region_name=eu-west-1", 'config_kwargs={"read_timeout": 5}']
    assert options.storage_options(given) == {
        "anon": True,
        "key": "123",
        "client_kwargs": {"region_name": "eu-west-1"},
        "config_kwargs": {"read_timeout": 5},
    }


def test_a_log_gets_plain_lines_of_progress(tmp_path):
    done = run("reshard", make_source(tmp_path / "raw", format="tar"), tmp_path / "even", "--nodes", 2)
    assert [line.split()[0] for line in done.stderr.splitlines()] == ["Reading", "Writing"]
    assert "\x1b" not in done.stdout + done.stderr


def test_a_terminal_gets_bars_with_bytes_rate_and_time_left(tmp_path):
    ours, theirs = os.openpty()
    command = [*SHARDTOOL, "reshard", make_source(tmp_path / "raw", format="tar"), tmp_path / "even", "--nodes", "2"]
    process = subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "80"}
    )
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # Linux ends a terminal with EIO
        while piece := terminal.read(4096):
            shown += piece
    assert process.wait() == 0
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.decode())
    assert re.search(r"Writing \S+ +2\.1/2\.1 MB +[\d.]+ [kMG]B/s +0:00:00", text), text
    assert "Wrote 1,003 samples in 2 tar shards" in text
