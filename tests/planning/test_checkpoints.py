"""`plan --resume` on folders that torch.distributed.checkpoint has written."""

import argparse
import collections
import itertools
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import shardtool
from shardtool.adapters.webdataset import as_pipeline
from tests.adapters.job import Job
from tests.support.data import flat, ids_of

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:torch.distributed is")]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job.create(tmp_path_factory.mktemp("job"), world_size=1, samples=24)


def loader_after(job, steps):
    loader = shardtool.Loader(job.reader())
    list(itertools.islice(loader, steps))
    return loader


def saved(folder, contents, **options):
    model = torch.nn.Linear(2, 2)
    others = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "args": argparse.Namespace(lr=1)}
    dcp.save(others | contents, checkpoint_id=folder, **options)
    return folder


def replanned(job, resume, output):
    return shardtool.plan(previous=job.manifest, output=output, resume=resume, nodes=1, ranks_per_node=3).manifest


def assert_carries_on(job, resume, folder):
    """After two steps, on three ranks."""
    manifest = replanned(job, resume, folder / "new.json")
    shardtool.stage(manifest, to=folder / "local")
    seen = flat(job.expected()[:2])
    for rank in range(3):
        reader = shardtool.Reader(manifest, local=folder / "local", batch_size=4, local_rank=rank, remainder="keep")
        reader.load_state_dict(loader_after(job, 2).state_dict())
        seen += flat(ids_of(reader))
    assert sorted(seen) == list(range(24))


NESTINGS = {
    "a loader": lambda loader: {"data": loader},
    "at the top": lambda loader: loader.state_dict(),
    "deep": lambda loader: {"app": {"epoch": 7, "a.b": [{"consumed": 1}, loader.state_dict()]}},
    "one for each rank": lambda loader: {f"rank {rank}": loader for rank in range(3)},
    "in a tuple": lambda loader: {"all": (collections.deque([1]), loader.state_dict(), torch.ones(2))},
    "pickled": lambda loader: {"data": {"rank_0": pickle.dumps(loader.state_dict())}},
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_the_state_is_found_wherever_it_lies(job, tmp_path, nesting):
    assert_carries_on(job, saved(tmp_path / "saved", NESTINGS[nesting](loader_after(job, 2))), tmp_path)


def test_a_checkpoint_that_is_not_flattened_is_read(job, tmp_path):
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    assert_carries_on(job, saved(tmp_path / "saved", {"data": loader_after(job, 2)}, planner=planner), tmp_path)


def test_one_that_was_saved_without_collectives_is_read(job, tmp_path):
    assert_carries_on(job, saved(tmp_path / "saved", {"data": loader_after(job, 2)}, use_collectives=False), tmp_path)


def test_lightnings_file_beside_it_is_read(job, tmp_path):
    lightning = pytest.importorskip("lightning")
    from tests.adapters.programs.lightning_fit import Model, make_trainer

    trainer, model = make_trainer(max_steps=2), Model()
    model.save_hyperparameters(lightning.fabric.utilities.AttributeDict(folder=tmp_path))
    trainer.fit(model, shardtool.Loader(job.reader()))
    trainer.save_checkpoint(saved(tmp_path / "saved", {}) / "meta.pt")
    assert_carries_on(job, tmp_path / "saved", tmp_path)


@pytest.mark.slow
def test_a_checkpoint_on_a_store_is_read(job, tmp_path, s3):
    url = f"{s3.new_bucket()}/step-2"
    s3.upload(saved(tmp_path / "saved", {"data": loader_after(job, 2)}), url)
    assert_carries_on(job, url, tmp_path)


def test_the_state_of_other_data_is_passed_over(job, tmp_path):
    validation = loader_after(Job.create(tmp_path / "validation", world_size=1, samples=8), 1)
    assert_carries_on(job, saved(tmp_path / "saved", {"a": validation, "b": loader_after(job, 2)}), tmp_path)


def test_a_state_of_release_1_is_read_with_its_nested_pace(tmp_path):
    from shardtool.planning import dcp as reading
    from shardtool.storage import Storage

    state = json.loads((Path(__file__).parents[1] / "spec/format-1/expected.json").read_text())["resumes"][0]["state"]
    state["pace"] = {"batch_size": 3, "global_batch_size": 3, "layout": "abc"}
    metadata = reading.find_metadata(Storage(), str(saved(tmp_path, {"data": state})))
    assert reading.saved_states(Storage(), metadata) == {"data": state}


def test_it_needs_no_torch_and_runs_no_pickled_code(job, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    saved(tmp_path / "saved", {"all": (Trap(), loader_after(job, 2).state_dict())})
    script = (
        "import sys, shardtool; sys.modules['torch'] = None; "
        "shardtool.plan(previous=sys.argv[1], output='new.json', resume='saved', nodes=1, ranks_per_node=3)"
    )
    subprocess.run([sys.executable, "-c", script, job.manifest], cwd=tmp_path, check=True)
    (earlier,) = tmp_path.glob("new.*.json")
    assert set(os.listdir(tmp_path)) == {"new.json", earlier.name, "saved"}


def test_each_refusal_names_its_cause(job, tmp_path):
    def refused(folder, cause):
        with pytest.raises(shardtool.Error, match=cause):
            replanned(job, folder, tmp_path / "new.json")

    refused(tmp_path / "absent", "absent does not exist")
    refused(saved(tmp_path / "none", {}), "none holds no reader's state. Save the Loader")
    refused(tmp_path, "has neither .* Name the folder of one checkpoint")
    two = saved(tmp_path / "two", {"a": loader_after(job, 1), "b": loader_after(job, 2)})
    refused(two, "states that differ, such as '[ab]' and '[ab]'")

    pipeline = as_pipeline(job.reader())
    samples = iter(pipeline)
    next(samples)
    refused(saved(tmp_path / "stream", {"data": pipeline.state_dict()}), "stream in mid-epoch")

    for name in "__0_0.distcp", ".metadata":
        os.truncate(two / name, 100)
        refused(two, f"two/{name} is damaged")
