"""Checking that the ranks of a process group together read every sample equally often.

It goes through the group's key-value store. A collective cannot time out by itself, and one that a rank
never joins would be matched with that rank's next gradient exchange.
"""

import os
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import torch.distributed as dist

from shardtool.adapters.frameworks import accelerate_peers
from shardtool.core.arguments import whole_number
from shardtool.core.errors import Error
from shardtool.documents.codec import fingerprint
from shardtool.reader.reader import Reader

_TIMEOUT_SECONDS = 60
_TIMEOUT_VARIABLE = "SHARDTOOL_CHECK_SECONDS"
_PEER_SECONDS = 3  # for ranks that may never come, such as a pipeline's middle stages
_LONGEST_PAUSE = 0.2
_OPT_OUT = "If they are meant to differ, as in rank-0-only validation, pass check_ranks=False."


class _View(msgspec.Struct):
    """What one rank is about to read."""

    rank: int  # in the whole job
    settings: dict[str, str] = {}
    place: int = 0
    places: int = 0
    failure: str = ""


def _view(reader: Reader) -> _View:
    try:
        place, start = reader.place, reader.next_step()
    except Error as error:
        return _View(dist.get_rank(), failure=str(error))
    # Aligned parties in one job each have a manifest of their own, and name their ranks.
    shared_keys = reader.manifest.key_digest() if reader.given.counts_ranks else None
    settings = {
        "manifest": (shared_keys or reader.identity)[:12],
        "batch size": str(reader.batch_size),
        "batch budget": str(reader.batch_budget),
        "remainder": reader.remainder,
        "shuffle": str(reader.shuffle),
        "number of data ranks": str(place.world_size),
        "position": "any" if reader.remainder == "keep" else f"epoch {start.epoch}, sample {start.consumed}",
    }
    return _View(dist.get_rank(), settings, place.rank, place.world_size)


def _disagreement(views: list[_View]) -> str:
    for view in views:
        if view.failure:
            return f"Rank {view.rank} cannot read: {view.failure}"
    first = views[0]
    for view in views:
        for name, value in view.settings.items():
            if value != first.settings[name]:
                return (
                    f"Ranks disagree on the {name}: rank {first.rank} has {first.settings[name]} and rank {view.rank} "
                    f"has {value}. {_OPT_OUT}"
                )
    return ""


def _unevenness(views: list[_View]) -> str:
    readers = Counter(view.place for view in views)
    least, most = min(range(views[0].places), key=readers.__getitem__), max(readers, key=readers.__getitem__)
    if readers[least] == readers[most]:
        return ""
    return (
        f"The ranks do not cover the manifest evenly: {readers[most]} of them read as data rank {most} but "
        f"{readers[least]} as data rank {least}, so samples would be lost or repeated. Correct the Reader's rank and "
        f"world_size, or the launcher's variables. {_OPT_OUT}"
    )


class _Meeting:
    """Each rank that arrives opens a new round, and the ranks that are waiting move to it. The last to arrive hears
    every view and gives the verdict, which is empty if all is well.

    So only living processes take part. That matters because torchrun's store outlives a restart, and nothing in it
    or in the environment tells the ranks of one attempt from those of another.
    """

    def __init__(self, ranks: list[int], view: _View) -> None:
        self._size = len(ranks)
        self._view = view
        self._seconds = whole_number(_TIMEOUT_VARIABLE, os.environ.get(_TIMEOUT_VARIABLE) or _TIMEOUT_SECONDS)
        store = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore(f"shardtool/{fingerprint(ranks)}", store)  # type: ignore[attr-defined]
        # A Reader has fewer data ranks than the job has processes only if it was told so.
        self._has_peers = 0 < view.places < len(ranks)
        self._passed = f"passed/{fingerprint(view.settings)}"
        self._round = 0
        self._views: list[_View] = []

    def verdict(self) -> str:
        try:
            verdict = self._meet()
        except RuntimeError:  # torch's type for a store that is gone with its process
            verdict = None
        if verdict is not None:
            return verdict
        return self._view.failure or (
            f"Not every rank began to iterate this Loader within {self._seconds} seconds. {_OPT_OUT} "
            f"If some are merely slow, raise {_TIMEOUT_VARIABLE}."
        )

    def _meet(self) -> str | None:
        own_round = self._store.add("rounds", 1)
        self._join(own_round)
        for waited in _polling(self._seconds):
            newest = self._count("rounds")  # before the verdict, since those who hear it may open another round
            if self._count(f"{self._round}/judged"):
                return self._hear()
            stops_waiting = self._has_peers and waited >= min(_PEER_SECONDS, self._seconds / 2)
            if newest != self._round:
                self._join(newest)
            elif self._round == own_round and self._judge(stops_waiting):
                return self._hear()
            elif stops_waiting and self._count(self._passed):
                return ""  # this rank came late, and its peers have gone on with the same settings
        return None

    def _join(self, number: int) -> None:
        self._round = number
        seat = self._store.add(f"{number}/seats", 1)
        self._store.set(f"{number}/view-{seat}", msgspec.json.encode(self._view).decode())

    def _judge(self, will_do_without_peers: bool) -> bool:
        """Whether it has given a verdict."""
        seats = self._count(f"{self._round}/seats")
        if seats < self._size and not will_do_without_peers:
            return False
        for seat in range(len(self._views) + 1, seats + 1):
            self._views.append(msgspec.json.decode(self._store.get(f"{self._round}/view-{seat}"), type=_View))
        views = sorted(self._views, key=lambda view: view.rank)
        verdict = _disagreement(views)
        if seats == self._size:
            verdict = verdict or _unevenness(views)
        elif not verdict and len({view.place for view in views}) < self._view.places:
            return False
        if not verdict:
            self._store.add(self._passed, 1)
        self._store.set(f"{self._round}/verdict", msgspec.json.encode(verdict).decode())
        self._store.add(f"{self._round}/judged", 1)
        return True

    def _hear(self) -> str:
        verdict = msgspec.json.decode(self._store.get(f"{self._round}/verdict"), type=str)
        self._store.add(f"{self._round}/heard", 1)
        if self._view.rank == 0:  # The store may live in this process, which must not end before all have heard.
            for _ in _polling(_PEER_SECONDS):
                if self._count(f"{self._round}/heard") >= self._count(f"{self._round}/seats"):
                    break
        return verdict

    def _count(self, key: str) -> int:
        return self._store.add(key, 0)


def _polling(seconds: float) -> Iterator[float]:
    """The seconds waited so far, with pauses that grow."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        yield waited
        time.sleep(min(_LONGEST_PAUSE, 0.001 + waited / 8))


def refuse_unnamed_peers(reader: Reader) -> None:
    """accelerate hands a Loader back unchanged, and so never tells it which processes share a model's work."""
    peers = accelerate_peers()
    if peers > 1 and not reader.given.counts_ranks and reader.place.world_size > 1:
        raise Error(
            f"accelerate's ParallelismConfig has groups of {peers} processes that need the same batches. Give the "
            f"Reader rank=accelerator.process_index // {peers} and world_size=accelerator.num_processes // {peers}."
        )


def check_ranks(reader: Reader, group: Any) -> bool:
    """Whether there was a process group to check."""
    if not (dist.is_available() and dist.is_initialized()):
        return False
    if dist.get_rank(group) < 0:
        raise Error(
            f"Rank {dist.get_rank()} is not in the process_group that its Loader was given. Pass its own group."
        )
    if verdict := _Meeting(dist.get_process_group_ranks(group or dist.group.WORLD), _view(reader)).verdict():
        raise Error(verdict)
    return True
