"""The ways a user's files reach a reader, each in a fresh folder."""

import re
import tempfile
from pathlib import Path

import pytest

import shardtool
from tests.support.cluster import read_back


class Journeys:
    def __init__(self, folder):
        self._folder = folder
        self.result = None  # of the last reshard

    def fresh(self):
        return Path(tempfile.mkdtemp(dir=self._folder))

    def reshard(self, *sources, **options):
        """The folder of a one-rank dataset, in the source's order unless told otherwise."""
        output = self.fresh() / "even"
        self.result = shardtool.reshard(*sources, output, **{"world_size": 1, "shuffle": False, "jobs": 1, **options})
        return output

    def resharded(self, *sources, **options):
        """The samples that a reader gets after reshard and stage."""
        return read_back(self.reshard(*sources, **options) / "manifest.json", self.fresh())

    def planned(self, source, **options):
        """The samples that a reader gets after plan and stage, with the shards in the order dealt."""
        manifest = self.fresh() / "manifest.json"
        shardtool.plan(source, output=manifest, world_size=1, **options)
        return read_back(manifest, self.fresh())

    def both(self, source, **options):
        """The samples, having checked that every command agrees on them."""
        samples = self.resharded(source, **options)
        assert sorted(map(repr, self.planned(source, **options))) == sorted(map(repr, samples))
        assert shardtool.inspect(source, **options).samples == len(samples)
        assert not shardtool.verify(self.result.dataset, against=source).problems
        return samples

    def refusal(self, *sources, **options):
        """The message of a reshard that must fail and publish nothing."""
        output = self.fresh() / "even"
        with pytest.raises(shardtool.Error) as caught:
            shardtool.reshard(*sources, output, **{"world_size": 1, "jobs": 1, **options})
        assert not [path for path in output.rglob("*") if path.is_file()]
        return str(caught.value)

    def refused(self, source, **options):
        """The message of a refusal that `inspect` foretells and `plan` repeats."""
        message = self.refusal(source, **options)
        fatal = [problem for problem in shardtool.inspect(source, **options).problems if problem.fatal]
        assert fatal and fatal[0].message[:60] == message[:60]
        with pytest.raises(shardtool.Error):
            self.planned(source, **options)
        return message


def accept_flags(message):
    """The codes that a refusal offers."""
    return re.findall(r"--accept ([\w-]+)", str(message))


def problems_of(*sources, **options):
    """All that `inspect` has to say against the sources."""
    return "\n".join(f"{each.message} {each.remedy}" for each in shardtool.inspect(*sources, **options).problems)


@pytest.fixture(name="go")
def journeys(tmp_path_factory):
    # `mktemp` would list the folders of all earlier tests to find its number.
    return Journeys(tempfile.mkdtemp(prefix="journeys", dir=tmp_path_factory.getbasetemp()))
