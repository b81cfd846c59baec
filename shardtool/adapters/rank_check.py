"""Checking once that the ranks of a process group together read every sample equally often.

It goes through the group's key-value store. A collective cannot time out by itself, and one that a rank
never joins would be matched with that rank's next gradient exchange.
"""

import contextlib
import datetime
import os
from collections import Counter
from typing import Any

import msgspec
import torch.distributed as dist

from shardtool.core.arguments import whole_number
from shardtool.core.errors import Error
from shardtool.reader.reader import Reader

_TIMEOUT_SECONDS = 60
_TIMEOUT_VARIABLE = "SHARDTOOL_CHECK_SECONDS"
_OPT_OUT = "If they are meant to differ, as in rank-0-only validation or between parties, pass check_ranks=False."


class _View(msgspec.Struct):
    """What one rank is about to read."""

    settings: dict[str, str] = {}
    place: int = 0
    places: int = 0
    failure: str = ""


def _view(reader: Reader) -> _View:
    try:
        place, start = reader.place, reader.next_step()
    except Error as error:
        return _View(failure=str(error))
    settings = {
        "manifest": reader.identity[:12],
        "batch size": str(reader.batch_size),
        "remainder": reader.remainder,
        "shuffle": str(reader.shuffle),
        "number of data ranks": str(place.world_size),
        "position": "any" if reader.remainder == "keep" else f"epoch {start.epoch}, sample {start.consumed}",
    }
    return _View(settings, place.rank, place.world_size)


def _verdict(views: dict[int, _View]) -> str:
    for rank, view in views.items():
        if view.failure:
            return f"Rank {rank} cannot read: {view.failure}"
    first_rank, first = next(iter(views.items()))
    for rank, view in views.items():
        for name, value in view.settings.items():
            if value != first.settings[name]:
                return (
                    f"Ranks disagree on the {name}: rank {first_rank} has {first.settings[name]} and rank {rank} "
                    f"has {value}. {_OPT_OUT}"
                )
    readers = Counter(view.place for view in views.values())
    least, most = min(range(first.places), key=readers.__getitem__), max(readers, key=readers.__getitem__)
    if readers[least] != readers[most]:
        return (
            f"The ranks do not cover the manifest evenly: {readers[most]} of them read as data rank {most} but "
            f"{readers[least]} as data rank {least}, so samples would be lost or repeated. Correct node, local_rank "
            f"and ranks_per_node. {_OPT_OUT}"
        )
    return ""


class _Meeting:
    """The first rank of the group hears every view and gives the verdict, which is empty if all is well."""

    def __init__(self, ranks: list[int]) -> None:
        self._ranks = ranks
        self._rank = dist.get_rank()
        self._seconds = whole_number(_TIMEOUT_VARIABLE, os.environ.get(_TIMEOUT_VARIABLE) or _TIMEOUT_SECONDS)
        self._store = dist.distributed_c10d._get_default_store()
        # torchrun's store outlives a restart, and a job may have many loaders.
        series = f"shardtool/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{hash(tuple(ranks))}"
        self._name = f"{series}/{self._store.add(f'{series}/checks-by-{self._rank}', 1)}"

    def verdict(self, view: _View) -> str:
        try:
            self._store.set(self._key("view", self._rank), msgspec.json.encode(view).decode())
            return self._chair() if self._rank == self._ranks[0] else self._listen()
        except RuntimeError:  # torch's type for a timeout, and for a store that is gone with its process
            return view.failure or (
                f"Not every rank began to iterate this Loader within {self._seconds} seconds. {_OPT_OUT} "
                f"If some are merely slow, raise {_TIMEOUT_VARIABLE}."
            )

    def _chair(self) -> str:
        self._wait("view", self._ranks)
        views = {n: msgspec.json.decode(self._store.get(self._key("view", n)), type=_View) for n in self._ranks}
        verdict = _verdict(views)
        self._store.set(self._key("verdict", self._rank), msgspec.json.encode(verdict).decode())
        # The store may live in this process, which must not end before the others have heard.
        with contextlib.suppress(RuntimeError):
            self._wait("heard", self._ranks[1:])
        return verdict

    def _listen(self) -> str:
        self._wait("verdict", self._ranks[:1])
        verdict = msgspec.json.decode(self._store.get(self._key("verdict", self._ranks[0])), type=str)
        self._store.set(self._key("heard", self._rank), "yes")
        return verdict

    def _wait(self, topic: str, ranks: list[int]) -> None:
        if ranks:
            self._store.wait([self._key(topic, rank) for rank in ranks], datetime.timedelta(seconds=self._seconds))

    def _key(self, topic: str, rank: int) -> str:
        return f"{self._name}/{topic}-{rank}"


def check_ranks(reader: Reader, group: Any) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        return
    if dist.get_rank(group) < 0:
        raise Error(
            f"Rank {dist.get_rank()} is not in the process_group that its Loader was given. Pass its own group."
        )
    if verdict := _Meeting(dist.get_process_group_ranks(group or dist.group.WORLD)).verdict(_view(reader)):
        raise Error(verdict)
