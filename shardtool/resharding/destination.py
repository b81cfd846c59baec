"""Owning DST: what may be written or removed there, and in which order. docs/failures.md gives the reasons."""

import contextlib
import dataclasses
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import msgspec

from shardtool.documents import codec
from shardtool.documents.dataset import Shard
from shardtool.documents.index import INDEX_NAME, JOB_NAME, MANIFEST_NAME, WORK_FOLDER, Field, Index
from shardtool.engines import in_threads
from shardtool.errors import BadInput, Error, UsageError, redact
from shardtool.storage import Entry, Storage, urls
from shardtool.storage.backend import Bytes, Missing
from shardtool.storage.local import opened_folder, wait_for_lock

_OUTPUT = re.compile(
    rf"shards/shard-\d+\.(tar|parquet|arrow|jsonl)|groups/shard-\d+\.json|{MANIFEST_NAME}|{INDEX_NAME}"
)
_WORK_FILE = re.compile(
    r"[0-9a-f]{32}[\w.-]*\.(run|done)|\.([0-9a-f]{32}[\w.-]*|shard-\d+\.\w+|(job|index|manifest)\.json)\.partial"
)
_SPILL_FOLDER = re.compile(r"shardtool-[0-9a-f]{32}")
_LOCK_SECONDS = 3  # the workers of a killed run hold its lock for a moment longer


class Job(codec.Document):
    """Says that an unfinished run owns DST."""

    KIND: ClassVar[str] = "job"

    job: str
    owner: str
    spill: str


class Written(msgspec.Struct):
    shard: Shard
    fields: dict[str, Field]
    renamed_keys: int


@dataclass(frozen=True)
class Claim:
    """The right to write into DST, which a later run can take away. Object stores have no locks."""

    storage: Storage
    root: str
    job: str
    record_text: bytes

    def check(self) -> None:
        try:
            current = self.storage.read(Entry(urls.join(self.root, JOB_NAME), len(self.record_text)))
        except (Missing, BadInput):
            current = b""
        if current != self.record_text:
            raise Superseded(
                f"Another reshard has taken over {redact(self.root)}, so this one stops. Let that one finish."
            )

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[Callable[[Bytes], None]]:
        with self.storage.create(urls.join(self.root, path), scratch=urls.join(self.root, WORK_FOLDER)) as write:
            yield write
            self.check()

    def write(self, path: str, data: Bytes) -> None:
        with self.create(path) as write:
            write(data)

    def receipt_url(self, path: str) -> str:
        return urls.join(self.root, WORK_FOLDER, f"{self.job}.{urls.name('/' + path)}.done")

    def record(self, written: Written) -> None:
        """Called before the shard is published, so that no visible shard is ever written again."""
        self.storage.write(self.receipt_url(written.shard.path), msgspec.json.encode(written))


class Superseded(Error):
    pass


class Destination:
    def __init__(self, storage: Storage, root: str, spill: str | None, overwrite: bool) -> None:
        self.root = root
        self._storage = storage
        self._work = urls.join(root, WORK_FOLDER)
        self._spill_parent = spill or self._work
        self._overwrite = overwrite
        self.name = redact(root)

    def refuse_overlap(self, folders: Sequence[str], files: Sequence[str]) -> None:
        for place, role in ((self.root, "DST"), (self._spill_parent, "--spill")):
            target = urls.resolved(place)
            around = [folder for folder in folders if urls.contains(urls.resolved(folder), target)]
            for source in around or (
                [] if role == "--spill" else (f for f in files if urls.contains(target, urls.resolved(f)))
            ):
                raise BadInput(
                    f"{role} {redact(place)} overlaps the source {redact(source)}. Choose a separate folder."
                )
        if any(urls.contains(urls.join(self.root, name), self._spill_parent) for name in ("shards", "groups")):
            raise UsageError(f"--spill may not lie among the shards of {self.name}. Choose another folder.")

    def spill_folder(self, job: str) -> str:
        return urls.join(self._spill_parent, f"shardtool-{codec.fingerprint([job, os.fsencode(self.name)])}")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if urls.is_web(self.root):
            raise UsageError(f"Cannot write to {self.name}: HTTP is read-only. Choose a folder or an object store.")
        if self._storage.stat(self.root):
            raise BadInput(f"{self.name} is a file, but DST must be a folder. Put a new folder last.")
        if not urls.is_local(self.root):
            yield
            return
        deadline = time.monotonic() + _LOCK_SECONDS

        def give_up_in_time() -> None:
            if time.monotonic() > deadline:
                raise Error(f"Another reshard is writing to {self.name}. Wait for it to finish.")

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
        return {urls.relative(entry.url, self.root) or "": entry for entry in self._storage.walk(self.root)}

    def _read(self, entry: Entry | None, kind: type[codec.D]) -> codec.D | None:
        with contextlib.suppress(BadInput, Missing):
            return codec.read(self._storage, entry, kind) if entry else None
        return None

    def examine(self, job: str | None, pending: str, *, restarted: bool = True) -> Index | None:
        """The index, if `job` has finished here. Refuses if DST holds anything that it may not replace.

        `job` is None while it is not yet known. `pending` is what its record says. That record is an earlier
        run's if `restarted`, and then --overwrite has done its work already.
        """
        files = self._files()
        record, index = self._read(files.get(JOB_NAME), Job), self._read(files.get(INDEX_NAME), Index)
        unfinished = record is not None and record.job == pending
        if (
            index
            and index.resharding
            and index.resharding.job == job
            and ((unfinished and restarted) or not self._overwrite)
        ):
            sizes = {path: entry.size for path, entry in files.items()}
            shards = index.dataset.shards
            if MANIFEST_NAME in files and all(
                sizes.get(s.path) == s.bytes and (not s.groups_hash or s.groups_path in files) for s in shards
            ):
                return index
            return None
        has_dataset = INDEX_NAME in files and (
            index.resharding is not None if index else codec.kind_of(self._storage, files[INDEX_NAME]) == "index"
        )
        is_ours = has_dataset or JOB_NAME in files
        for path in files:
            if path == JOB_NAME or _WORK_FILE.fullmatch(urls.name("/" + path)) or (is_ours and _OUTPUT.fullmatch(path)):
                continue
            if _OUTPUT.fullmatch(path) or not (self._overwrite or is_ours):
                raise BadInput(
                    f"{self.name} already holds {path}, which reshard did not write. Choose a new or empty folder."
                )
        if not self._overwrite and ((has_dataset and job) or (JOB_NAME in files and not unfinished)):
            state = "a dataset made" if has_dataset else "an unfinished reshard"
            raise BadInput(
                f"{self.name} holds {state} from other inputs or options. Choose another folder, or pass --overwrite."
            )
        return None

    def claim(self, job: str) -> Claim:
        before = self._read(self._storage.stat(urls.join(self.root, JOB_NAME)), Job)
        spill = self.spill_folder(job)
        if before and before.spill != self._recorded(spill):
            with contextlib.suppress(Error):
                self._remove_spill_of(before)
        text = codec.encode(Job(job=job, owner=secrets.token_hex(16), spill=self._recorded(spill)))
        self._storage.write(urls.join(self.root, JOB_NAME), text)
        return Claim(self._storage, self.root, job, text)

    def _recorded(self, spill: str) -> str:
        path = urls.relative(spill, self.root) if urls.contains(self.root, spill) else redact(spill)
        return (path or "").encode(errors="replace").decode()

    def _remove_spill_of(self, record: Job) -> None:
        folder = record.spill if urls.scheme(record.spill) else urls.join(self.root, record.spill)
        if _SPILL_FOLDER.fullmatch(urls.name(folder)) and "\0" not in folder:
            self.remove_work_in(folder)

    def remove_work_in(self, folder: str) -> None:
        self._storage.remove([e.url for e in self._storage.walk(folder) if _WORK_FILE.fullmatch(urls.name(e.url))])
        self._storage.tidy(folder)

    def finished_shards(self, claim: Claim, paths: Sequence[str]) -> dict[str, Written]:
        """The shards that this job has already written. Whatever else an earlier run published goes, index first."""
        files = self._files()

        def receipt(path: str) -> Written | None:
            entry = files.get(urls.relative(claim.receipt_url(path), self.root) or "")
            with contextlib.suppress(msgspec.DecodeError):
                if (
                    entry
                    and (written := msgspec.json.decode(self._storage.read(entry), type=Written)).shard.bytes
                    == files[path].size
                ):
                    return written
            return None

        done = {
            each.shard.path: each for each in in_threads(receipt, [path for path in paths if path in files]) if each
        }
        keep = {*done, *(each.shard.groups_path for each in done.values() if each.shard.groups_hash)}
        stale = [path for path in files if _OUTPUT.fullmatch(path) and path not in keep]
        stale += [
            path
            for path in files
            if re.fullmatch(rf"{WORK_FOLDER}/(?!{claim.job})[0-9a-f]{{32}}\.shard-.*\.done", path)
        ]
        claim.check()
        self._storage.remove([files[path].url for path in stale if path == INDEX_NAME])
        self._storage.remove([files[path].url for path in stale if path != INDEX_NAME])
        return done

    def publish(self, claim: Claim, index: Index, manifest: bytes) -> None:
        sizes = {path: entry.size for path, entry in self._files().items()}
        for shard in index.dataset.shards:
            if sizes.get(shard.path) != shard.bytes:
                claim.check()
                raise Error(
                    f"{self.name}/{shard.path} is not as it was written. If workers ran on other machines, DST must be "
                    "a store that all of them share. Run the command again."
                )
        claim.write(MANIFEST_NAME, manifest)
        claim.write(INDEX_NAME, codec.encode(index))

    def abandon(self, claim: Claim, *, for_good: bool) -> None:
        """After a failure. What a rerun can use stays, unless no rerun can succeed with it."""
        hurried = Destination(self._storage.impatient(), self.root, self._spill_parent, self._overwrite)
        dataclasses.replace(claim, storage=hurried._storage).check()
        if for_good:
            files = hurried._files()
            if INDEX_NAME not in files:
                hurried._storage.remove([entry.url for path, entry in files.items() if _OUTPUT.fullmatch(path)])
            hurried.clean_up(claim.job)
        for folder in (self.root, self.spill_folder(claim.job)):
            if not urls.is_local(folder):
                hurried._storage.tidy(folder)  # an unfinished upload is billed until it is aborted

    def clean_up(self, job: str) -> None:
        """The record goes last, so that a run killed in here still knows what to remove."""
        entry = self._storage.stat(urls.join(self.root, JOB_NAME))
        record = self._read(entry, Job)
        if record and record.job != job:
            return
        if record:
            self._remove_spill_of(record)
        self.remove_work_in(self._work)
        for folder in ("shards", "groups") if urls.is_local(self.root) else (".",):
            self._storage.tidy(urls.join(self.root, folder))
        self._storage.remove([entry.url] if entry else [])
        self._storage.tidy(self._work)
