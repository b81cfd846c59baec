"""Entering annotations in the index without losing what another command enters at the same time."""

import contextlib
import dataclasses
import functools
import random
import time
from collections.abc import Iterator, Sequence

from shardtool.annotating.target import WORK, Target
from shardtool.core import urls
from shardtool.core.errors import BadInput, Error
from shardtool.documents import codec
from shardtool.documents.dataset import Annotation
from shardtool.documents.index import Index
from shardtool.storage import Entry, Storage

TURNS = "turns"
_DEAD_AFTER_SECONDS = 15


class _Overtaken(Error):
    """The index has changed since it was read."""


def publish(target: Target, annotations: Sequence[Annotation], damaged: Sequence[Annotation], job: str) -> None:
    storage, url = target.storage, target.index_url
    while True:
        with contextlib.suppress(_Overtaken), _turn(storage, target.folder(WORK, TURNS), job):
            entry = storage.entry(url)
            now = dataclasses.replace(target, index=codec.read(storage, entry, Index))
            if not now.index.has_shards_of(target.dataset):
                raise BadInput(f"{url} was replaced by another dataset's index meanwhile. Run the command again.")
            now = functools.reduce(Target.with_annotation, annotations, now.without(damaged))

            def check_unchanged(read: Entry = entry) -> None:
                if storage.stat(url) != read:  # This process stood still for so long that it lost its turn.
                    raise _Overtaken(url)

            with storage.create(url, scratch=target.folder(WORK, job), fence=check_unchanged) as write:
                write(codec.encode(now.index))
            return


@contextlib.contextmanager
def _turn(storage: Storage, folder: str, job: str) -> Iterator[None]:
    """Object stores have no locks. So each command leaves a mark, and has the turn if it then sees no other.

    A mark is named by its job, so the rerun of a killed command does not wait for its own.
    """
    mark, first_seen = urls.join(folder, job), dict[Entry, float]()
    try:
        while True:
            storage.write(mark, str(time.time()).encode(), scratch=urls.join(folder, "..", job), durable=False)
            if not (others := [each for each in storage.walk(folder) if urls.name(each.url) != job]):
                break
            now = time.monotonic()
            dead = [each.url for each in others if now - first_seen.setdefault(each, now) > _DEAD_AFTER_SECONDS]
            storage.remove([mark, *dead])
            time.sleep(random.SystemRandom().uniform(0.05, 0.5))
        yield
    finally:
        storage.impatient().remove([mark])
