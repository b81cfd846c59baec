import shlex

from typer.testing import CliRunner

import shardtool
from shardtool_cli.main import app
from tests.support.data import make_source


def test_too_few_shards_get_a_command_that_mends_it(tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw", [600]), tmp_path / "even", world_size=4)
    options = {"output": tmp_path / "plan.json", "nodes": 3}
    (warning,) = shardtool.plan(tmp_path / "even", **options).warnings
    assert "has 4 shards for 3 nodes" in warning and "1.5 times its size" in warning
    words = shlex.split(warning.partition(": shardtool ")[2])
    assert CliRunner().invoke(app, words).exit_code == 0
    mended = shardtool.plan(words[2], overwrite=True, **options)
    assert (mended.samples, mended.shared_bytes, mended.warnings) == (600, 0, [])


def test_a_little_sharing_is_no_cause_for_a_warning(tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw", [600]), tmp_path / "even", world_size=4, shards=16)
    planned = shardtool.plan(tmp_path / "even", output=tmp_path / "plan.json", nodes=3)
    assert planned.shared_bytes and not planned.warnings


def test_groups_are_not_sent_through_a_plain_reshard(tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw", [600]), tmp_path / "even", world_size=4, group_by="id")
    (warning,) = shardtool.plan(tmp_path / "even", output=tmp_path / "plan.json", nodes=3).warnings
    assert warning.endswith("the options that keep its order or groups, and --nodes 3 --ranks-per-node 1.")


def test_some_files_of_a_folder_are_not_mistaken_for_all_of_it(tmp_path):
    source = make_source(tmp_path / "raw", [30] * 6, "jsonl")
    warnings = shardtool.plan(source / "part-{0..3}.jsonl", output=tmp_path / "plan.json", nodes=3).warnings
    assert warnings[-1].endswith("reshard these files with --nodes 3 --ranks-per-node 1.")
