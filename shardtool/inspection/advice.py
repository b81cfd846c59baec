"""The commands that `inspect` suggests for files."""

import itertools
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardtool.core.arguments import Topology
from shardtool.formats.base import Problem
from shardtool.sources.destinations import folder_beside
from shardtool.sources.label_samples import LABEL_HASH, is_skewed

ANY_TOPOLOGY = "--nodes N --ranks-per-node R"
_MOST_NAMED = 8
_SWITCHES = ("anon", "requester_pays")  # Other storage options may be secrets.
_SORTED = "The samples seem to be sorted by their labels, so they need the shuffle of `reshard`."
_CHOICE = (
    "`plan` writes no second copy, and {reading}. Choose `reshard` to change the samples, or if the files are sorted "
    "by anything, such as source or date."
)


@dataclass(frozen=True)
class Adviser:
    locations: Sequence[str]
    topology: Topology | None
    storage_options: Mapping[str, Any]

    def _command(self, name: str, words: Sequence[str]) -> str:
        options = [f" --storage-option {key}=true" for key in _SWITCHES if self.storage_options.get(key) is True]
        topology = self.topology.flags if self.topology else ANY_TOPOLOGY
        return f"shardtool {name} {shlex.join(words)} {topology}{''.join(options)}"

    @property
    def _names(self) -> list[str]:
        return [str(location).rstrip("/") or "/" for location in self.locations]

    def reshard(self, problems: Sequence[Problem], flags: Sequence[str]) -> str | None:
        if any(problem.fatal and problem.code != "damaged" for problem in problems):
            return None
        names = self._names
        words = [*_shortened(names), folder_beside(names), *flags]
        return self._command("reshard", words) + " --skip-bad" * any(problem.fatal for problem in problems)

    def plan(
        self, rows: Sequence[int], labels: Sequence[bytes | None], flags: Sequence[str], reading: str, index: str = ""
    ) -> tuple[str | None, str]:
        """The command for sound shards if it suits them, and a sentence that says when to use it or why not.

        `rows` are those of every file, and `labels` those of some. `reading` says what `plan` will read.
        """
        names, files = [index] if index else self._names, sum(map(bool, rows))
        nodes, ranks = (len(self.topology.ranks), self.topology.world_size) if self.topology else (1, 1)
        # With fewer files than nodes, each node would fetch far more than its share.
        if files < nodes or sum(rows) < max(ranks, 2 * files):
            return None, ""
        if (known := list(filter(None, labels))) and _are_sorted(known):
            return None, _SORTED
        outputs = (f"manifest{f'-{number}' * (number > 1)}.json" for number in itertools.count(1))
        output = next(name for name in outputs if not os.path.lexists(name))
        return self._command("plan", [*_shortened(names), "-o", output, *flags]), _CHOICE.format(reading=reading)


def _shortened(names: Sequence[str]) -> Sequence[str]:
    return names if len(names) <= _MOST_NAMED else [*names[:2], "..."]


def _are_sorted(labels: Sequence[bytes]) -> bool:
    """Whether labels differ between files or between the parts of one. Some topology would then be refused."""
    own = [np.frombuffer(each, LABEL_HASH) for each in labels]
    hashes, files = np.concatenate(own).astype(np.int64), np.repeat(np.arange(len(own)), list(map(len, own)))
    places = np.concatenate([np.arange(len(each)) / max(1, len(each)) for each in own])
    groupings = [files * parts + (places * parts).astype(np.int64) for parts in (1, 2, 8)]
    groupings += [np.arange(len(hashes)) * parts // max(1, len(hashes)) for parts in (2, 8)]
    return any(is_skewed(groups, hashes) for groups in groupings)
