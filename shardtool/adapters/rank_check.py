"""Checking once that the ranks of a process group together read every sample equally often.

It goes through the group's key-value store. A collective cannot time out by itself, and one that a rank
never joins would be matched with that rank's next gradient exchange.
"""

import datetime
import os
from collections import Counter
from typing import Any

import msgspec
import torch.distributed as dist

from shardtool.errors import Error
from shardtool.runtime.reader import Reader

_TIMEOUT_SECONDS = 60
_OPT_OUT = "If they are meant to differ, as in rank-0-only validation or between parties, pass check_ranks=False."


class _View(msgspec.Struct):
    """What one rank is about to read."""

    settings: dict[str, str] = {}
    place: int = 0
    places: int = 0
    failure: str = ""


def _view(reader: Reader) -> _View:
    try:
        place = reader.place
    except Error as error:
        return _View(failure=str(error))
    start = reader.next_step()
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
            "and "
            f"ranks_per_node. {_OPT_OUT}"
        )
    return ""


def check_ranks(reader: Reader, group: Any) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        return
    rank, ranks = dist.get_rank(), dist.get_process_group_ranks(group or dist.group.WORLD)
    if rank not in ranks:
        raise Error(f"Rank {rank} is not in the process_group that its Loader was given. Pass the group it belongs to.")
    store = dist.distributed_c10d._get_default_store()
    name = f"shardtool/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{hash(tuple(ranks))}"
    name += f"/{store.add(f'{name}/checks-by-{rank}', 1)}"
    seconds = float(os.environ.get("SHARDTOOL_CHECK_SECONDS") or _TIMEOUT_SECONDS)
    store.set(f"{name}/{rank}", msgspec.json.encode(_view(reader)).decode())
    try:
        if rank == ranks[0]:
            keys = [f"{name}/{each}" for each in ranks]
            store.wait(keys, datetime.timedelta(seconds=seconds))
            views = (msgspec.json.decode(store.get(key), type=_View) for key in keys)
            verdict = _verdict(dict(zip(ranks, views, strict=True)))
            store.set(f"{name}/verdict", verdict or "ok")
            # The store may live in this process, so it must not end before the others have heard.
            store.wait(
                [f"{name}/heard-by-{each}" for each in ranks[1:]], datetime.timedelta(seconds=seconds)
            ) if verdict else None
        else:
            store.wait([f"{name}/verdict"], datetime.timedelta(seconds=seconds))
            verdict = store.get(f"{name}/verdict").decode().removeprefix("ok")
            store.set(f"{name}/heard-by-{rank}", "")
    except RuntimeError as error:
        raise Error(f"Not every rank began to iterate this Loader within {seconds:g} seconds. {_OPT_OUT}") from error
    if verdict:
        raise Error(verdict)
