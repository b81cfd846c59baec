import sys

import pytest

from tests.adapters.job import Job

WORKER_ITERATORS = {
    "torch.utils.data.dataloader": "_MultiProcessingDataLoaderIter",
    "torchdata.stateful_dataloader.stateful_dataloader": "_StatefulMultiProcessingDataLoaderIter",
}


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
