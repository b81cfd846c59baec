import functools
import importlib.metadata
import sys
import traceback
import uuid

import pytest

from tests.adapters.fork_server import starting_quickly
from tests.adapters.job import Job

WORKER_ITERATORS = {
    "torch.utils.data.dataloader": "_MultiProcessingDataLoaderIter",
    "torchdata.stateful_dataloader.stateful_dataloader": "_StatefulMultiProcessingDataLoaderIter",
}
_metadata = functools.cache(importlib.metadata.metadata)
_entry_points = functools.cache(importlib.metadata.entry_points)


@pytest.fixture(autouse=True)
def _stopped_workers(monkeypatch):
    """An error from a worker leaves its DataLoader in a cycle. Collecting that would wait for torch's timeout."""
    failed = []

    def noting_failures(next_data):
        def next_or_note(iterator):
            try:
                return next_data(iterator)
            except Exception as error:
                if not isinstance(error, StopIteration):
                    failed.append(iterator)
                raise

        return next_or_note

    for module, name in WORKER_ITERATORS.items():
        if module in sys.modules:
            kind = getattr(sys.modules[module], name)
            monkeypatch.setattr(kind, "_next_data", noting_failures(kind._next_data))
    yield
    for iterator in failed:
        iterator._shutdown_workers()


@pytest.fixture(autouse=True)
def _quick_frameworks(monkeypatch):
    """Spares the frameworks work that they repeat for every Trainer or worker, and that has no bearing on the data."""
    monkeypatch.setenv("PYTHONPATH", starting_quickly()["PYTHONPATH"])  # for spawned workers
    # As torch is seeded, it formats pytest's deep stack for each accelerator that is absent.
    monkeypatch.setattr(traceback, "format_stack", lambda *_, **__: [])
    monkeypatch.setattr(importlib.metadata, "metadata", _metadata)
    if registry := sys.modules.get("lightning.fabric.utilities.registry"):
        monkeypatch.setattr(registry, "entry_points", _entry_points, raising=False)
    if arrow_dataset := sys.modules.get("datasets.arrow_dataset"):  # It pickles each function, to name a cache file.
        monkeypatch.setattr(arrow_dataset, "update_fingerprint", lambda *_: uuid.uuid4().hex)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Planned for two ranks."""
    return Job.create(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def solo(tmp_path_factory):
    """Three steps on one rank."""
    return Job.create(tmp_path_factory.mktemp("solo"), world_size=1, samples=11)


@pytest.fixture(scope="session")
def loose(tmp_path_factory):
    """Tokenized samples with masks."""
    from tests.adapters.language import DOCUMENTS, staged  # It imports transformers.

    return staged(tmp_path_factory.mktemp("loose"), DOCUMENTS)


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    """The same in packs."""
    from tests.adapters.language import DOCUMENTS, staged

    return staged(tmp_path_factory.mktemp("packed"), DOCUMENTS, pack=32)
