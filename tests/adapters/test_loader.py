import itertools
import random

import numpy as np
import pytest

import shardtool
from tests.support.cases import sampled
from tests.support.data import flat

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def augment(sample):
    if sample["id"] == 5:
        return None
    return {"id": sample["id"], "noise": torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])}


def run(loader, state=None):
    """Each batch up to the end of epoch 1, and the state after it."""
    if state:
        loader.load_state_dict(state)
    steps = []
    for epoch in range(loader.epoch, 2):
        loader.set_epoch(epoch)
        steps += [((batch["id"].tolist(), batch["noise"].tolist()), loader.state_dict()) for batch in loader]
    return steps


@pytest.fixture(scope="module")
def unbroken(solo):
    return run(shardtool.Loader(solo.reader(transform=augment)))


@sampled(
    "options",
    [
        {},
        {"num_workers": 4, "prefetch_factor": 3},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "forkserver"},
    ],
    one_in=2,
    ids=str,
)
def test_batches_augmentations_and_states_repeat_from_every_step(solo, unbroken, options):
    assert [ids for (ids, _), _ in unbroken] == solo.expected(transform=augment)
    reader = solo.reader(transform=augment)
    reader.batch(0, 0)  # its files are open by the time workers start
    loader = shardtool.Loader(reader, **options)
    assert run(loader) == unbroken
    for done, (_, state) in enumerate(unbroken, 1):
        assert run(loader, state) == unbroken[done:]


def test_a_new_loader_resumes_with_workers(solo, unbroken):
    assert run(shardtool.Loader(solo.reader(transform=augment), num_workers=2), unbroken[0][1]) == unbroken[1:]


def test_persistent_workers_forget_an_abandoned_iteration(solo, unbroken):
    loader = shardtool.Loader(solo.reader(transform=augment), num_workers=2, persistent_workers=True)
    next(iter(loader))
    assert run(loader) == unbroken


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_seeking_gives_the_batches_augmentations_and_states_of_an_unbroken_run(solo, unbroken, options):
    loader = shardtool.Loader(solo.reader(transform=augment), **options)
    next(iter(loader))
    for done in 4, 0, 5, 2:
        loader.seek(*divmod(done, len(loader)))
        assert run(loader) == unbroken[done:]


def test_augmentations_differ_by_step_epoch_rank_and_generator(job):
    steps = flat(run(shardtool.Loader(job.reader(local_rank=rank, transform=augment))) for rank in range(2))
    noise = flat(flat(noise for (_, noise), _ in steps))
    assert len(set(noise)) == len(noise)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_models_random_streams_are_untouched(solo, workers):
    def draws(steps):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        return [(random.gauss(0, 1), np.random.randn(), torch.randn(()).item()) for _ in steps]

    assert draws(shardtool.Loader(solo.reader(transform=augment), num_workers=workers)) == draws(range(3))


def test_epochs_follow_one_another_without_set_epoch(solo):
    loader = shardtool.Loader(solo.reader(), num_workers=1, persistent_workers=True)
    assert [batch["id"].tolist() for batch in itertools.chain(loader, loader)] == solo.expected()
    assert (len(loader), loader.epoch) == (3, 1)


def test_a_collator_may_return_anything(solo):
    assert list(shardtool.Loader(solo.reader(), collate_fn=lambda samples: None)) == [None] * 3


def test_a_collator_cannot_end_the_epoch_by_accident(solo):
    with pytest.raises(RuntimeError, match=r"StopIteration \(in collate_fn\)"):
        list(shardtool.Loader(solo.reader(), collate_fn=lambda samples: next(iter([]))))


def test_a_refusal_in_a_worker_arrives_without_a_traceback(solo):
    with pytest.raises(shardtool.Error, match=r"^The transform returned None for every sample"):
        list(shardtool.Loader(solo.reader(transform=lambda sample: None), num_workers=1))


def test_an_exception_in_a_worker_keeps_its_type_and_place(solo):
    with pytest.raises(ZeroDivisionError, match=r"on row \d+ of \S*shard-00000.parquet, rank 0"):
        list(shardtool.Loader(solo.reader(transform=lambda sample: 1 / 0), num_workers=1))


@pytest.mark.parametrize("name", ["batch_size", "shuffle", "sampler", "drop_last", "in_order"])
def test_options_that_would_change_the_order_are_refused(solo, name):
    with pytest.raises(shardtool.Error, match=f"Loader takes no {name}"):
        shardtool.Loader(solo.reader(), **{name: 1})


def test_only_a_reader_is_taken():
    with pytest.raises(shardtool.Error, match=r"Loader takes a shardtool\.Reader, not a list"):
        shardtool.Loader([])


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def read_plainly(dataset, workers):
    return list(torch.utils.data.DataLoader(dataset, num_workers=workers))


@pytest.mark.parametrize("wrap", [lambda reader: reader, shardtool.Loader], ids=["Reader", "Loader"])
def test_a_plain_dataloader_is_refused(solo, wrap):
    for workers in 0, 2:
        with pytest.raises(shardtool.Error, match="already split by rank and batched"):
            read_plainly(wrap(solo.reader()), workers)
    with pytest.raises(shardtool.Error, match="Every DataLoader worker would repeat"):
        read_plainly(Wrapper(wrap(solo.reader())), 2)


def test_processes_that_share_a_models_work_under_accelerate_must_name_their_rank(job, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    monkeypatch.setattr(accelerate.state.AcceleratorState, "_shared_state", {})
    config = accelerate.ParallelismConfig(tp_size=2)
    accelerate.state.AcceleratorState(
        cpu=True, parallelism_config=config, dynamo_plugin=accelerate.utils.TorchDynamoPlugin(), _from_accelerator=True
    )
    for name, value in {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    options = {"local": job.local, "batch_size": 2}
    with pytest.raises(shardtool.Error, match=r"rank=accelerator.process_index // 2 and world_size="):
        next(iter(shardtool.Loader(shardtool.Reader(job.manifest, **options))))
    assert len(next(iter(shardtool.Loader(shardtool.Reader(job.manifest, rank=0, world_size=1, **options))))["id"]) == 2
