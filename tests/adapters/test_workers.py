"""Whatever way a batch takes from a worker, the loop gets what it would have made itself."""

import copy
import multiprocessing
import os
import pickle
import random
import resource
import threading
import time

import numpy as np
import pytest

import shardtool
from tests.adapters.job import Job
from tests.support import caches
from tests.support.data import flat

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

STEPS = 150
LARGE = 2**21  # bytes, from which a tensor goes into torch's shared memory


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return Job.create(tmp_path_factory.mktemp("long"), world_size=1, samples=4 * STEPS)


def uneven(samples):
    """Some batches are slow and some are large, so parcels are cut in every way, and differently in each worker."""
    if random.random() < 0.02:
        time.sleep(0.02)
    return [sample["id"] for sample in samples], random.randbytes(50) * random.choice([0, 1, 100, 40_000])


def limit_files(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 3},
        {"num_workers": 2, "prefetch_factor": 1, "persistent_workers": True},
        {"num_workers": 2, "worker_init_fn": limit_files},
        {"num_workers": 2, "pin_memory": True},
        {"pin_memory": True},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
def test_parcels_of_all_sizes_arrive_whole_and_in_order(long, options):
    alone, loader = (shardtool.Loader(long.reader(), collate_fn=uneven, **each) for each in ({}, options))
    next(iter(loader))
    same = [list(one) == list(other) for one, other in zip(alone, loader, strict=True)]
    assert same == [True] * STEPS


def tensors(samples):
    grid = torch.arange(24.0).reshape(2, 3, 4) + samples[0]["id"]
    kinds = torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.complex64
    return [
        *map(grid.to, kinds),
        *(grid.permute(2, 0, 1), grid[1], grid[0, 0, 0], grid[:0], torch.empty(0)),
        *(grid.clone().requires_grad_(), torch.nn.Parameter(grid), torch.complex(grid, grid).conj()),
        *(torch.complex(grid[0, 0, 1], grid[0, 0, 1]).conj().imag, torch.full([LARGE], samples[0]["id"])),
    ]


def test_tensors_keep_their_values_types_and_strides(solo):
    alone, sent = (list(shardtool.Loader(solo.reader(), collate_fn=tensors, num_workers=n)) for n in (0, 1))
    torch.testing.assert_close(sent, alone, rtol=0, atol=0, check_stride=True)
    assert sent[0][-1].is_shared() and not sent[0][0].is_shared()
    assert [(type(each), each.requires_grad) for each in sent[0]] == [
        (type(each), each.requires_grad) for each in alone[0]
    ]


@pytest.mark.parametrize("has_mailbox", [True, False])
def test_a_batch_may_have_thousands_of_arrays_of_any_layout(solo, monkeypatch, has_mailbox):
    def collate(samples):
        grid = np.arange(6).reshape(2, 3) + samples[0]["id"]
        return [grid.T, grid[:, ::2], grid[:0], grid.astype(">f4"), *(torch.tensor(grid + n) for n in range(1100))]

    if not has_mailbox:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    alone, sent = (list(shardtool.Loader(solo.reader(), collate_fn=collate, num_workers=n)) for n in (0, 2))
    assert [each.tolist() for each in flat(sent)] == [each.tolist() for each in flat(alone)]


def test_a_collator_may_use_its_arrays_again_and_the_loop_may_change_them(long):
    array = np.zeros(4, np.int64)

    def collate(samples):
        array[:] = [sample["id"] for sample in samples]
        return array, torch.from_numpy(array), np.frombuffer(array.tobytes(), np.int64)

    loader = shardtool.Loader(long.reader(), collate_fn=collate, num_workers=1)
    for parts, samples in zip(loader, long.reader(), strict=True):
        for part in parts:
            part += 1
            assert part.tolist() == [sample["id"] + 1 for sample in samples]


def views(samples):
    tokens = torch.arange(4 * 129).reshape(4, 129) + samples[0]["id"]
    large = torch.arange(LARGE // 4).reshape(512, -1) + samples[0]["id"]
    return tokens, tokens.numpy(), tokens[:, :-1], tokens[:, 1:], large[0], large[-1].numpy(), large, large[1]


def test_views_of_one_tensor_keep_their_values_whatever_way_each_takes(solo):
    alone, sent = (list(shardtool.Loader(solo.reader(), collate_fn=views, num_workers=n)) for n in (0, 1))
    torch.testing.assert_close(sent, alone, rtol=0, atol=0)


def test_a_collator_may_use_its_large_or_strided_tensors_again(solo):
    large, small = torch.zeros(LARGE // 8, dtype=torch.int64), torch.zeros(2, 3, dtype=torch.int64)

    def collate(samples):
        return large.fill_(samples[0]["id"]), small.fill_(samples[0]["id"]).T

    kept = list(shardtool.Loader(solo.reader(), collate_fn=collate, num_workers=1))
    assert [[each.max().item() for each in pair] for pair in kept] == [[each[0]["id"]] * 2 for each in solo.reader()]


def test_a_column_of_a_large_table_travels_without_the_table(solo):
    table = torch.arange(LARGE).reshape(4, -1)
    column = next(iter(shardtool.Loader(solo.reader(), collate_fn=lambda _: table[:, 5], num_workers=1)))
    assert column.tolist() == table[:, 5].tolist()
    sent_bytes = column.untyped_storage().nbytes()
    assert sent_bytes == 32


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_small_shared_tensors_do_not_pile_up_descriptors(long):
    loader = shardtool.Loader(long.reader(), collate_fn=lambda _: torch.ones(1, dtype=torch.bfloat16), num_workers=1)
    counts = [len(os.listdir("/proc/self/fd")) for _ in loader]
    assert max(counts) - counts[0] < 10


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [shardtool.Error, KeyError])
def test_an_error_comes_at_its_own_step_and_ends_the_workers(long, kind, workers):
    batches, before = list(long.reader()), set(multiprocessing.active_children())

    def collate(samples):
        if samples == batches[41]:
            raise kind("no good")
        return samples

    loader, given = shardtool.Loader(long.reader(), collate_fn=collate, num_workers=workers), []
    with pytest.raises(kind, match="no good"):
        given.extend(loader)
    assert given == batches[:41]
    assert set(multiprocessing.active_children()) <= before
    resumed = long.reader()
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed)) == batches[41]


def test_a_batch_that_cannot_be_pickled_is_an_error_and_no_hang(solo):
    with pytest.raises(TypeError, match="cannot pickle"):
        list(shardtool.Loader(solo.reader(), collate_fn=lambda _: threading.Lock(), num_workers=1))


def test_a_quick_worker_does_not_run_away_from_a_slow_one(long):
    made = multiprocessing.Value("i", 0)

    def collate(samples):
        if torch.utils.data.get_worker_info().id:
            made.value += 1
            return bytes(2**20)
        return bytes(2**22)  # Each of these travels alone.

    loader = shardtool.Loader(long.reader(), collate_fn=collate, num_workers=2)
    assert max(made.value - step // 2 for step, _ in enumerate(loader)) <= 20


def test_two_iterations_keep_their_own_workers(long):
    loader, expected = shardtool.Loader(long.reader(), collate_fn=list, num_workers=1), long.reader()
    first = iter(loader)
    batches = [next(first), next(first), next(first)]
    loader.set_epoch(1)
    assert [*loader, *batches, *first] == [expected.batch(epoch, step) for epoch in (1, 0) for step in range(STEPS)]


def test_an_iteration_that_has_lost_its_persistent_workers_says_so(long):
    loader = shardtool.Loader(long.reader(), num_workers=1, persistent_workers=True)
    first = iter(loader)
    next(first), next(first), next(iter(loader))
    with pytest.raises(shardtool.Error, match="has taken its persistent workers"):
        next(first)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_loader_can_be_copied_after_a_look_at_its_first_batch(solo, clone):
    loader = shardtool.Loader(solo.reader(), collate_fn=list, num_workers=1)
    next(iter(loader))
    assert list(clone(loader)) == list(solo.reader())


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_the_generators_are_restored_at_every_position(bits):
    from shardtool.adapters.torch.seeding import random_states_kept, seed_all

    original, twin = np.random.get_bit_generator(), np.random.RandomState(bits(7))
    np.random.set_bit_generator(bits(7))
    random.seed(7)
    python_twin = random.Random(7)
    try:
        for turn in range(2000):
            with random_states_kept():
                seed_all(1)
                np.random.randn(turn % 3), random.gauss(0, 1)
            assert (np.random.randn(), np.random.bytes(1)) == (twin.randn(), twin.bytes(1))
            assert (random.gauss(0, 1), random.randbytes(1)) == (python_twin.gauss(0, 1), python_twin.randbytes(1))
    finally:
        np.random.set_bit_generator(original)


class Pinnable(list):
    def pin_memory(self):
        return "pinned", *self


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="needs torch.accelerator")
@pytest.mark.parametrize("workers", [0, 2])
def test_every_batch_is_pinned_where_there_is_an_accelerator(long, monkeypatch, workers):
    answers = {"is_available": True, "current_accelerator": None, "current_device_index": 0, "set_device_index": None}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, answer=answer, **__: answer)
    loader = shardtool.Loader(long.reader(), collate_fn=Pinnable, num_workers=workers, pin_memory=True)
    assert list(loader) == [("pinned", *samples) for samples in long.reader()]


@pytest.mark.slow
def test_workers_stay_so_close_to_the_loop_that_a_cache_fetches_little_again(tmp_path):
    plan = caches.planned(tmp_path, caches.resharded(tmp_path, 48, per_shard=64), share=0.4)
    (reader,) = caches.readers(plan, tmp_path, 4)
    made = multiprocessing.Value("i", 0)

    def collate(samples):
        with made.get_lock():
            made.value += 1
        return samples

    loader = shardtool.Loader(reader, collate_fn=collate, num_workers=2)
    lead = max(made.value - step for step, _ in enumerate(loader))
    assert lead * 4 < plan.block_shards[0] * 64
    assert 0 < loader.stats()["fetched_bytes"] < 1.3 * plan.nodes[0].fetch_bytes
