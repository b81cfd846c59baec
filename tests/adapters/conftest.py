import pytest

from tests.adapters.job import Job


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Planned for two ranks."""
    return Job.create(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def solo(tmp_path_factory):
    """Three steps on one rank."""
    return Job.create(tmp_path_factory.mktemp("solo"), world_size=1, samples=11)
