"""Files that other tools keep beside their data, and that change what the data means."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from shardtool.core import urls
from shardtool.formats.base import Problem
from shardtool.sources.finding import cards
from shardtool.sources.finding.layout import pattern_of
from shardtool.sources.listing import ListedFile
from shardtool.storage import Storage

T = TypeVar("T")

_MOST_BYTES = 2**26
_TABLE_LOG = re.compile(r"(^|/)(_delta_log/|\.hoodie/|metadata/.*\.metadata\.json$)")
_SHAR = re.compile(r"(\w+)\.\d{6}\.(tar|jsonl(\.gz)?)")


class _SavedFile(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    files: list[_SavedFile] = msgspec.field(name="_data_files")


class _SavedSplits(msgspec.Struct):
    splits: list[str]


class _Commit(msgspec.Struct):
    removed: list[str]


class _EnergonSplits(msgspec.Struct):
    split_parts: dict[str, list[str] | None]


class _LitdataIndex(msgspec.Struct):
    chunks: list[_SavedFile]


def _parsed(file: ListedFile, kind: type[T], storage: Storage) -> T | None:
    try:
        data = storage.read(file.entry, 0, _MOST_BYTES)
        return (msgspec.yaml if file.extension == "yaml" else msgspec.json).decode(data, type=kind)  # type: ignore[no-any-return]
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None


def _named(files: Sequence[ListedFile], *endings: str) -> list[ListedFile]:
    return [file for file in files if not file.named and file.name_path.endswith(endings)]


def declared_splits(files: Sequence[ListedFile], storage: Storage) -> set[str]:
    """The folders that `DatasetDict.save_to_disk` wrote, whatever their names."""
    saved = (_parsed(file, _SavedSplits, storage) for file in _named(files, "/dataset_dict.json"))
    return {name for each in saved if each and len(each.splits) > 1 for name in each.splits}


def without_extras(files: list[ListedFile], storage: Storage, problems: list[Problem]) -> list[ListedFile]:
    """Leaves out what describes the data but could be taken for it."""
    files = _without_saved_extras(files, storage, problems)
    return _without_download_logs(_without_meta_folder(files, problems))


def _without_saved_extras(files: list[ListedFile], storage: Storage, problems: list[Problem]) -> list[ListedFile]:
    """A `save_to_disk` folder lists its data in state.json. Any other Arrow file in it is a cache, or a repeat."""
    for state in _named(files, "/state.json"):
        if saved := _parsed(state, _SavedState, storage):
            folder = urls.parent(state.entry.url)
            wanted = {urls.join(folder, each.filename) for each in saved.files}
            for url in sorted(wanted - {file.entry.url for file in files}):
                message = "It is listed in state.json but is missing. Restore it."
                problems.append(Problem.doubt(url, message, "use the files that are there", "missing"))
            files = [file for file in files if file.entry.url in wanted or urls.parent(file.entry.url) != folder]
    return files


def _without_meta_folder(files: list[ListedFile], problems: list[Problem]) -> list[ListedFile]:
    """LeRobot keeps its samples in data/, and tables of tasks and episodes in meta/."""
    owners = {
        file.entry.url.rpartition("/data/")[0]
        for file in files
        if "/data/" in file.entry.url and "/data/" in f"/{file.path}" and file.format_by_name
    }
    folders = tuple(f"{owner}/{name}/" for owner in owners for name in ("meta", "metadata"))
    about = dict.fromkeys(file for file in files if not file.named and file.entry.url.startswith(folders))
    if table := next((file for file in about if file.format_by_name), None):
        message = f"Its folder describes the samples in data/ ({len(about):,} files). Name it too if it holds samples."
        problems.append(Problem.note(table.entry.url, message, "reshard leaves it out.", "left-out"))
    return [file for file in files if file not in about] if about else files


def download_logs(files: Sequence[ListedFile]) -> list[ListedFile]:
    """img2dataset writes 00000.parquet and 00000_stats.json beside the samples, in 00000/ or 00000.tar."""
    logs = [
        file for file in _named(files, ".parquet", "_stats.json") if re.search(r"/\d{5,}[._][^/]*$", file.name_path)
    ]
    counted = {file.stem.removesuffix("_stats") for file in logs if file.extension == "json"}
    shards = {file.name_path.rpartition("/")[0] for file in files if not file.format_by_name} if logs else set()
    shards |= {file.stem for file in files if file.extension == "tar" and file.stem in counted} if logs else set()
    tables = {file.stem for file in logs if file.extension == "parquet"}  # They may hold the samples themselves.
    described = {f"{stem}_stats" for stem in shards | tables} | shards
    return [file for file in logs if file.stem in described]


def _without_download_logs(files: list[ListedFile]) -> list[ListedFile]:
    logs = set(download_logs(files))
    return [file for file in files if file not in logs] if logs else files


def problems_of(files: Sequence[ListedFile], storage: Storage) -> Iterator[Problem]:
    """Report other tools' layouts that would give wrong samples if their files were read as plain data."""
    yield from _table_log(files)
    yield from _superseded(files, storage)
    yield from _energon(files, storage)
    yield from cards.problems_of(files, storage)
    yield from _shar(files)
    yield from _litdata(files, storage)


def _table_log(files: Sequence[ListedFile]) -> Iterator[Problem]:
    for file in files:
        if not file.named and _TABLE_LOG.search(file.name_path) and _TABLE_LOG.search(file.path):
            message = (
                f"{file.root} holds a Delta, Iceberg or Hudi table, whose folder also keeps rows that were deleted or "
                "replaced. Export it to plain Parquet, or name its current files."
            )
            yield Problem(file.root, message, code="repeated")
            return


def _superseded(files: Sequence[ListedFile], storage: Storage) -> Iterator[Problem]:
    """Databricks leaves the files of overwritten and of failed jobs, until a vacuum removes them."""
    markers = [file for file in files if not file.named and re.search(r"/_(committed|started)_\w+$", file.name_path)]
    if not markers:
        return
    stale: set[str] = set()
    present = {file.name_path for file in markers}
    for marker in markers:
        folder, _, name = marker.name_path.rpartition("/")
        _, state, job = name.split("_", 2)
        if state == "committed":
            commit = _parsed(marker, _Commit, storage)
            stale.update(f"{folder}/{each}" for each in (commit.removed if commit else ()))
        elif f"{folder}/_committed_{job}" not in present:
            stale.update(file.name_path for file in files if f"-tid-{job}-" in file.name_path)
    if old := [file for file in files if file.name_path in stale]:
        jobs = {file.name_path: re.search(r"-tid-\d+-", file.name_path) for file in files}
        current = sorted({job[0] for path, job in jobs.items() if job and path not in stale})
        choice = current[0] if len(current) == 1 else f"{{{','.join(current)}}}"
        example = f": '{old[0].root}/**/*{choice}*'" if current else ""
        message = (
            f"{old[0].entry.url} was replaced or never finished, as the _committed_ and _started_ files beside it "
            f"record ({len(old):,} in all). Run VACUUM on the folder, or name its current files{example}."
        )
        yield Problem(old[0].entry.url, message, code="repeated")


def _energon(files: Sequence[ListedFile], storage: Storage) -> Iterator[Problem]:
    for file in _named(files, "/.nv-meta/split.yaml", "/.nv-meta/split.json"):
        parsed = _parsed(file, _EnergonSplits, storage)
        parts = {name: shards for name, shards in parsed.split_parts.items() if shards} if parsed else {}
        if len(parts) != 1:
            folder = urls.parent(urls.parent(file.entry.url))
            choices = "; ".join(f"{name}: {_some_of(folder, shards)}" for name, shards in parts.items())
            listed = f" ({choices})" if choices else ""
            message = f"It divides the shards into splits. Reshard each by naming its shards{listed}."
            yield Problem.doubt(file.entry.url, message, "merge them", "splits")


def _some_of(folder: str, shards: list[str]) -> str:
    if len(shards) > 8:
        return f"the {len(shards):,} that it lists, from {shards[0]} to {shards[-1]}"
    return f"'{pattern_of(folder, shards)}'"


def _shar(files: Sequence[ListedFile]) -> Iterator[Problem]:
    fields: dict[str, dict[str, ListedFile]] = defaultdict(dict)
    for file in files:
        folder, _, name = file.name_path.rpartition("/")
        if match := _SHAR.fullmatch(name):
            fields[folder].setdefault(match[1], file)
    for found in fields.values():
        if len(found) > 1 and not found.keys().isdisjoint(("cuts", "recording")):
            folder = urls.parent(next(iter(found.values())).entry.url)
            message = (
                f"{folder} is a Lhotse Shar folder, which spreads each sample over the files {', '.join(found)}. Join "
                "them in Python and pass the samples to shardtool.reshard, as docs/inputs.md shows under Other loaders."
            )
            yield Problem(folder, message, code="unsupported")
            return


def _litdata(files: Sequence[ListedFile], storage: Storage) -> Iterator[Problem]:
    chunks = (file for file in files if "/chunk-" in file.name_path and file.extension == "bin")
    folders = {file.name_path.rpartition("/")[0] for file in chunks}
    for file in _named(files, "/index.json") if folders else ():
        if file.name_path.rpartition("/")[0] in folders and _parsed(file, _LitdataIndex, storage) is not None:
            folder = urls.parent(file.entry.url)
            message = (
                f"{folder} is a litdata folder, whose chunks each hold many samples and may need unpickling. Read it "
                f"from Python: import litdata, shardtool; shardtool.reshard(litdata.StreamingDataset({folder!r}), DST, "
                "world_size=W)"
            )
            yield Problem(folder, message, code="unsupported")
