"""Owning DST: what may be written or removed there, and in which order. CONTRIBUTING.md gives the reasons."""

import contextlib
import dataclasses
import itertools
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from shardtool.core import urls
from shardtool.core.errors import BadInput, Error, UsageError
from shardtool.documents import codec
from shardtool.documents.index import INDEX_NAME, JOB_NAME, WORK_FOLDER, Index
from shardtool.documents.loading import MANIFEST_NAME
from shardtool.documents.manifest import Manifest
from shardtool.engines import in_threads
from shardtool.resharding.publication import (
    ASIDE,
    OUTPUT,
    RECEIPT,
    Claim,
    Superseded,
    files_in,
    intact_shards,
    is_published,
    remove_output,
)
from shardtool.storage import Entry, Storage
from shardtool.storage.backend import Missing
from shardtool.storage.local import opened_folder, wait_for_lock

_WORK_FILE = re.compile(
    r"[0-9a-f]{32}[\w.-]*\.(run|done|new|copy)"
    r"|\.([0-9a-f]{32}[\w.-]*|shard-\d+\.\w+|\d+\.annotation|(job|index|manifest)\.json)\.partial"
)
_OWN_FILE = re.compile(rf"([^/]+/)?({OUTPUT.pattern}|{re.escape(JOB_NAME)})")
_OUTPUT_FOLDERS = ("shards", "groups", "annotations")
_LOCK_SECONDS = 3  # the forked workers of a killed run hold its lock for a moment longer


def _is_work(path: str) -> bool:
    return bool(_WORK_FILE.fullmatch(path.rpartition("/")[2]))


def replaceable_files(storage: Storage, root: str) -> list[str]:
    """What an earlier command has written to a local DST, or to the splits in it."""
    files = files_in(storage, root) if urls.is_local(root) else {}
    return [entry.url for path, entry in files.items() if _OWN_FILE.fullmatch(path)]


class Job(codec.Document):
    """Says that an unfinished run owns DST."""

    KIND: ClassVar[str] = "job"
    VERSION: ClassVar[int] = 1

    job: str
    owner: str
    spill: str
    replacing: bool = False  # --overwrite of the same job, so the index in DST may be the old one


@dataclass(frozen=True)
class Destination:
    storage: Storage
    root: str
    spill: str | None
    overwrite: bool
    trusts_work: bool  # Otherwise what the same job did earlier may be stale, as no hash sees all that --map reads.

    @property
    def _work(self) -> str:
        return urls.join(self.root, WORK_FOLDER)

    @contextlib.contextmanager
    def held(self, names: list[str]) -> Iterator[tuple[dict[str, "Destination"], list["Destination"]]]:
        """Lock and yield a folder for each name, and the earlier splits that --overwrite is to remove.

        A dataset without splits has the empty name, and this folder itself.
        """
        with self._locked(), contextlib.ExitStack() as locks:
            if not any(names):
                yield {"": self}, []
                return
            folders = [*names, *self._other_splits(names)]
            places = {name: dataclasses.replace(self, root=urls.join(self.root, name)) for name in folders}
            for place in places.values():
                locks.enter_context(place._locked())
            yield places, [places[name] for name in folders[len(names) :]]
            self.storage.tidy(self.root)  # This run, or a killed one, may have left the folders of removed splits.

    def _other_splits(self, names: list[str]) -> list[str]:
        """Refuses if this folder holds anything besides the splits in `names` that it may not replace."""
        files = self._files()
        if is_published(files) or JOB_NAME in files:
            raise BadInput(
                f"{self.root} holds one dataset, and this command writes the splits {', '.join(names)}. Choose another "
                "folder, or remove that dataset."
            )
        others = {name: is_split for name, is_split in self._inner_datasets(files).items() if name not in names}
        for name, is_split in others.items():
            if not (is_split and self.overwrite):
                advice = "pass --overwrite to replace all the splits" if is_split else "move that dataset away"
                raise BadInput(
                    f"{self.root}/{name} is from an earlier command, and may share samples with these splits. Choose "
                    f"another folder, or {advice}."
                )
        for path in sorted(files):
            if path.partition("/")[0] not in names and not (self.overwrite or _is_work(path)):
                raise BadInput(
                    f"{self.root} already holds {path}, which belongs to none of the splits. Choose a new or "
                    "empty folder."
                )
        return list(others)

    def _inner_datasets(self, files: dict[str, Entry]) -> dict[str, bool]:
        """The folders here that `reshard` has written to, and whether each is a split or is unfinished."""
        found = {}
        for name in sorted({path.partition("/")[0] for path in files}):
            index = self._read(files.get(f"{name}/{INDEX_NAME}"), Index)
            if index and (made := index.resharding):
                found[name] = bool(made.split) or any(operation.name == "split" for operation in made.steps)
            elif f"{name}/{JOB_NAME}" in files:
                found[name] = True
        return found

    def remove_dataset(self) -> None:
        """It is claimed first, so that after a kill its shards are still known to be ours."""
        claim = self.claim(codec.fingerprint("removal"))
        remove_output(self.storage, self._files())
        self.clean_up(claim.job)

    def spill_folder(self, job: str) -> str:
        return urls.join(self.spill or self._work, self._spill_name(job))

    def _spill_name(self, job: str) -> str:
        return f"shardtool-{codec.fingerprint([job, os.fsencode(str(self.root))])}"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if urls.is_web(self.root):
            raise UsageError(f"Cannot write to {self.root}: HTTP is read-only. Choose a folder or an object store.")
        if self.storage.stat(self.root):
            raise BadInput(f"{self.root} is a file, but DST must be a folder. Put a new folder last.")
        if not urls.is_local(self.root):
            yield
            return
        deadline = time.monotonic() + _LOCK_SECONDS

        def give_up_in_time() -> None:
            if time.monotonic() > deadline:
                raise Error(f"Another reshard is writing to {self.root}. Wait for it to finish.")

        existed = os.path.isdir(self.root)
        os.makedirs(self.root, exist_ok=True)
        with opened_folder(self.root) as descriptor:
            wait_for_lock(descriptor, give_up_in_time)
            try:
                yield
            finally:
                if not existed:
                    with contextlib.suppress(OSError):
                        os.rmdir(self.root)  # only if a refusal left it empty

    def _files(self) -> dict[str, Entry]:
        return files_in(self.storage, self.root)

    def _read(self, entry: Entry | None, kind: type[codec.D]) -> codec.D | None:
        with contextlib.suppress(BadInput, Missing):
            return codec.read(self.storage, entry, kind) if entry else None
        return None

    def examine(self, job: str | None, pending: str, *, restarted: bool = True) -> Index | None:
        """The index, if `job` has finished here. Refuses if DST holds anything that it may not replace.

        A Python source's job is None until its samples have been drawn, so a claim goes by the hash `pending`.
        With `restarted`, this run has no claim yet. A claim of `pending` is then a killed run's, and --overwrite
        keeps an index that this killed run wrote.
        """
        files = self._files()
        record, index = self._read(files.get(JOB_NAME), Job), self._read(files.get(INDEX_NAME), Index)
        unfinished = record is not None and record.job == pending
        is_same = index and index.resharding and index.resharding.job == job
        if not (self.trusts_work or self.overwrite) and (is_same or (unfinished and restarted)):
            raise BadInput(
                f"{self.root} holds the results of an earlier run of this --map, but the function, or something that "
                "it reads, may have changed since. Pass --overwrite to start afresh, or --accept same-map to keep them."
            )
        if index and is_same and self.trusts_work:
            # Receipts are written only once the old index is gone.
            is_new = record and (not record.replacing or any(map(RECEIPT.fullmatch, files)))
            if not self.overwrite or (unfinished and restarted and is_new):
                return index if self._is_whole(index, files) else None
        has_dataset = self._has_dataset(files, index)
        is_ours = has_dataset or JOB_NAME in files
        for path in sorted(files):
            if path == JOB_NAME or _is_work(path) or (is_ours and OUTPUT.fullmatch(path)):
                continue
            if OUTPUT.fullmatch(path) or not (self.overwrite or is_ours):
                raise BadInput(
                    f"{self.root} already holds {path}, which reshard did not write. Choose a new or empty folder."
                )
        if not is_ours and (splits := [name for name, is_split in self._inner_datasets(files).items() if is_split]):
            raise BadInput(
                f"{self.root} holds the splits {', '.join(splits)}, and this command writes one dataset. Choose "
                "another folder, or remove them."
            )
        if self.overwrite:
            return None
        if JOB_NAME in files and not unfinished:
            state = "an unfinished reshard from other inputs or options"
        elif has_dataset and index and job:
            state = "a dataset made from other inputs or options"
        elif has_dataset and not index and JOB_NAME not in files:
            state = f"a dataset whose {INDEX_NAME} is missing, damaged or from a newer shardtool"
        else:
            return None
        raise BadInput(f"{self.root} holds {state}. Choose another folder, or pass --overwrite.")

    def _is_whole(self, index: Index, files: dict[str, Entry]) -> bool:
        intact = intact_shards(self.storage, index.dataset, files)
        return MANIFEST_NAME in files and len(intact) == len(index.dataset.shards)

    def _has_dataset(self, files: dict[str, Entry], index: Index | None) -> bool:
        """Whether DST holds what `reshard` made, even if its index has been damaged."""
        if index:
            return index.resharding is not None
        if manifest := self._read(files.get(MANIFEST_NAME), Manifest):
            return any(each.root == "." and each.arrangement != "source" for each in manifest.datasets)
        return INDEX_NAME in files and codec.kind_of(self.storage, files[INDEX_NAME]) == "index"

    def _record(self) -> Job | None:
        entry = self.storage.stat(urls.join(self.root, JOB_NAME))
        return self._read(entry and entry._replace(version=""), Job)

    def _index(self) -> Index | None:
        return self._read(self.storage.stat(urls.join(self.root, INDEX_NAME)), Index)

    def manifest(self) -> Manifest | None:
        return self._read(self.storage.stat(urls.join(self.root, MANIFEST_NAME)), Manifest)

    def forget_doubtful_work(self, job: str) -> None:
        if not self.trusts_work:
            self.remove_work_in(self._work)
            self.remove_work_in(self.spill_folder(job))

    def claim(self, job: str) -> Claim:
        before, spill = self._record(), self._recorded(self.spill_folder(job))
        if before and before.spill != spill:
            self._remove_spill_of(before)
        index = self._index()
        replacing = bool(index and index.resharding and index.resharding.job == job)
        text = codec.encode(Job(job=job, owner=secrets.token_hex(16), spill=spill, replacing=replacing))
        self.storage.write(urls.join(self.root, JOB_NAME), text)
        return Claim(self.storage, self.root, job, text)

    def _recorded(self, spill: str) -> str:
        path = urls.relative(spill, self.root) if urls.contains(self.root, spill) else str(spill)
        return (path or "").encode(errors="replace").decode()

    def _remove_spill_of(self, record: Job) -> None:
        if record.spill == self._recorded(own := self.spill_folder(record.job)):
            self.remove_work_in(own)  # This URL has the login, which the record leaves out.
            return
        folder = urls.location(record.spill) if urls.scheme(record.spill) else urls.join(self.root, record.spill)
        # The name ties the folder to this DST, so a planted record cannot aim at another job's spill.
        if urls.name(folder) == self._spill_name(record.job) and "\0" not in folder:
            with contextlib.suppress(Error, OSError):  # it may lie on another machine
                self.remove_work_in(folder)

    def remove_work_in(self, folder: str) -> None:
        self._remove_work(entry.url for entry in self.storage.walk(folder))
        self.storage.abort_uploads(folder, _is_work)
        self.storage.tidy(folder)

    def _remove_work(self, files: Iterable[str]) -> None:
        """A store takes many names at once. A disk takes one, and is slow to free a large file."""
        work = [url for url in files if _is_work(urls.name(url))]
        in_threads(self.storage.remove, [[url] for url in work] if all(map(urls.is_local, work)) else [work], 4)

    def repairable(self, job: str) -> Index | None:
        """This job's own index, whose intact shards are to be kept."""
        index = None if self.overwrite else self._index()
        return index if index and index.resharding and index.resharding.job == job else None

    def annotated_columns(self) -> set[str]:
        """Those of the dataset that --overwrite is to replace."""
        index = self._index() if self.overwrite else None
        return {name for each in index.dataset.annotations for name in each.columns} if index else set()

    def abandon(self, claim: Claim, *, discard_work: bool) -> None:
        """After a failure. What a rerun can use stays, unless no rerun can succeed with it.

        Raises Superseded if another run has taken over, which then explains the failure.
        """
        hurried = dataclasses.replace(self, storage=self.storage.impatient())
        try:
            dataclasses.replace(claim, storage=hurried.storage).check()
            hurried._leave(claim.job, discard_work)
        except Superseded:
            with contextlib.suppress(Error, OSError):
                hurried._withdraw(claim.job)
            raise
        except (Error, OSError):
            pass  # the first failure is the one to report, and a rerun cleans up

    def _leave(self, job: str, discard_work: bool) -> None:
        files, spill = self._files(), self.spill_folder(job)
        if not is_published(files) and any(map(ASIDE.fullmatch, files)):
            discard_work = False  # The old dataset has gone, and the new one only has to be moved in.
        progress = itertools.chain(files, (entry.url for entry in self.storage.walk(spill)))
        if discard_work or not any(path.endswith(".done") for path in progress):
            if not is_published(files):
                remove_output(self.storage, files)
            self.clean_up(job)
            return
        self._abort_uploads()  # they are billed until then
        self.storage.abort_uploads(spill, _is_work)

    def _withdraw(self, job: str) -> None:
        """Remove what was spilled after the takeover, unless the successor has a use for it."""
        record, spill = self._record(), self.spill_folder(job)
        if record is None:
            self.remove_work_in(self._work)
        if record is None or record.spill != self._recorded(spill):
            self.remove_work_in(spill)

    def _abort_uploads(self) -> None:
        self.storage.abort_uploads(self.root, lambda path: OUTPUT.fullmatch(path) or _is_work(path))

    def clean_up(self, job: str) -> None:
        """The record goes last, so that a run killed in here still knows what to remove."""
        record = self._record()
        if record and record.job != job:
            return
        if record and not urls.contains(self._work, urls.join(self.root, record.spill)):
            self._remove_spill_of(record)
        self._abort_uploads()
        work = {entry.url for entry in self.storage.walk(self._work)}
        self._remove_work(work)
        for folder in _OUTPUT_FOLDERS:
            self.storage.tidy(urls.join(self.root, folder))
        self.storage.remove(list(work & {urls.join(self.root, JOB_NAME)}))
        self.storage.tidy(self._work)


def refuse_overlap(root: str, spill: str | None, folders: Sequence[str], files: Sequence[str]) -> None:
    """Keep what is written and removed apart from what is read: `folders` with all that is in them, and `files`."""
    # A folder of DST may be a link into the source.
    places = [root, *(urls.join(root, name) for name in (*_OUTPUT_FOLDERS, WORK_FOLDER))]
    targets = list(dict.fromkeys(map(urls.resolved, places)))
    for folder in folders:
        if any(urls.contains(urls.resolved(folder), target) for target in targets):
            raise _overlap("DST", root, folder)
        if spill and urls.contains(urls.resolved(folder), urls.resolved(spill)):
            raise _overlap("--spill", spill, folder)
    prefixes = tuple(target.rstrip("/") + "/" for target in targets)
    parents: dict[str, str] = {}
    for file in files:
        parent, _, name = file.rpartition("/")
        if parent not in parents:
            parents[parent] = urls.resolved(parent or "/").rstrip("/")
        # Both a link and what it leads to are the user's.
        spellings = [f"{parents[parent]}/{name}", *([urls.resolved(file)] if os.path.islink(file) else [])]
        if any(f"{spelling}/".startswith(prefixes) for spelling in spellings):
            raise _overlap("DST", root, file)
    if spill and any(urls.contains(urls.join(root, name), spill) for name in _OUTPUT_FOLDERS):
        raise UsageError(f"--spill may not lie among the shards of {root}. Choose another folder.")


def _overlap(role: str, place: str, source: str) -> BadInput:
    return BadInput(f"{role} {place} overlaps the source {source}. Choose a separate folder.")
