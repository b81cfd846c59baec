"""What the names of files and folders say: clutter, splits, Hive partitions and numbering."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

import msgspec

from shardtool.core import urls
from shardtool.formats.base import Problem
from shardtool.sources.listing import Listed
from shardtool.sources.sniffing import extension
from shardtool.storage import Storage

Constants = dict[str, int | str | None]

_CLUTTER = re.compile(
    r"(^|/)(\.|__MACOSX/|__pycache__/|_temporary/)"
    r"|(^|/)(_SUCCESS|Thumbs\.db|desktop\.ini|dataset_infos?\.json|dataset_dict\.json)$"
    r"|(^|/)(?i:(README|LICEN[CS]E|NOTICE|CITATION)(\.(md|txt|rst|cff))?)$|_\$folder\$$"
)
_SPLIT = re.compile(
    r"(?:^|[-_.])(train|training|test|testing|validation|valid|val|dev|eval)(?=$|[-_.\d])", re.IGNORECASE
)
_LAST_NUMBER = re.compile(r"(.*?)(\d+)(?:-of-(\d+))?(\D*(?:\.bz2|\.lz4)?)")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_clutter(file: Listed) -> bool:
    return not file.named and bool(_CLUTTER.search(file.path))


def is_bookkeeping(file: Listed) -> bool:
    """Spark and Hive mark their own files with an underscore, but so do cameras, hence a separate rule."""
    return not file.named and any(part.startswith("_") and "=" not in part for part in file.path.split("/"))


def hidden_shard_problems(files: Sequence[Listed]) -> Iterator[Problem]:
    """Bookkeeping that has the extension of the data may be data after all."""
    visible = {extension(file.entry.url) for file in files if not is_bookkeeping(file)} - {""}
    if hidden := [file for file in files if is_bookkeeping(file) and extension(file.entry.url) in visible]:
        message = f"Its name marks it as hidden, by an underscore ({len(hidden):,} in all). Rename it if it is data."
        yield Problem.warning(hidden[0].entry.url, message, "reshard leaves it out.")


class _SavedFile(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    files: list[_SavedFile] = msgspec.field(name="_data_files")


def without_saved_extras(files: list[Listed], storage: Storage, problems: list[Problem]) -> list[Listed]:
    """A `save_to_disk` folder lists its data in state.json. Any other Arrow file in it is a cache, or a repeat."""
    for state in [file for file in files if not file.named and file.entry.url.endswith("/state.json")]:
        try:
            saved = msgspec.json.decode(storage.read(state.entry, 0, 2**26), type=_SavedState).files
        except (msgspec.DecodeError, RecursionError):
            continue
        folder = urls.parent(state.entry.url)
        wanted = {urls.join(folder, each.filename) for each in saved}
        for url in sorted(wanted - {file.entry.url for file in files}):
            problems.append(Problem(url, f"{url} is listed in state.json but is missing. Restore it."))
        files = [file for file in files if file.entry.url in wanted or urls.parent(file.entry.url) != folder]
    return files


def table_log_problems(files: Sequence[Listed]) -> Iterator[Problem]:
    """Such tables keep replaced files, so reading the folder would repeat rows and revive deleted ones."""
    for file in files:
        if not file.named and re.search(r"(^|/)(_delta_log/|\.hoodie/|metadata/.*\.metadata\.json$)", file.path):
            root = file.root
            yield Problem(
                root,
                f"{root} holds a Delta, Iceberg or Hudi table, whose folder also keeps rows that were deleted or "
                "replaced. Export it to plain Parquet, or name its current files.",
            )
            return


def split_problems(files: Sequence[Listed], folders: Sequence[str], by_file_name: bool) -> Iterator[Problem]:
    """Merging splits would leak test data into training."""
    patterns: dict[str, dict[str, str]] = defaultdict(dict)
    whole = set(folders)
    for file in files:
        if file.named or file.root not in whole:
            continue
        *parents, name = file.path.split("/")
        depth = next((n for n, part in enumerate(parents) if _SPLIT.fullmatch(part.rstrip("0123456789"))), None)
        if depth is not None:
            patterns[file.root].setdefault(parents[depth].lower().rstrip("0123456789"), "/".join(parents[: depth + 1]))
        elif by_file_name and (match := _SPLIT.search(name)):
            patterns[file.root].setdefault(match[1].lower(), "/".join([*parents, name[: match.end()] + "*"]))
    for root, splits in patterns.items():
        if len(splits) > 1:
            choices = " or ".join(
                f"'{root}/{splits[split]}'" for split in sorted(splits, key=lambda s: s[:5] != "train")
            )
            yield Problem(root, f"{root} holds the splits {', '.join(splits)}. Pick one: {choices}.")


def numbering_problems(files: Sequence[Listed]) -> Iterator[Problem]:
    series: dict[tuple[str, str, str], dict[int, str]] = defaultdict(dict)
    for file in files:
        folder, _, name = str(file.entry.url).rpartition("/")
        if not file.named and (match := _LAST_NUMBER.fullmatch(name)):
            series[f"{folder}/{match[1]}", match[3] or "", match[4]][int(match[2])] = match[2]
    for (before, total, after), numbers in series.items():
        first, last = min(numbers), max(numbers)
        if total and len(numbers) < int(total):
            first, last = min(first, 1), max(last, int(total) - 1 + min(first, 1))
        absent = last - first + 1 - len(numbers)
        # Sparse numbers are dates or ids, not a series.
        if 0 < absent <= (int(total) if total else len(numbers)):
            gap = next(number for number in range(first, last + 1) if number not in numbers)
            name = f"{before}{gap:0{len(numbers[min(numbers)])}d}{'-of-' + total if total else ''}{after}"
            message = f"This file seems to be missing: the numbering has a gap ({absent:,} absent in all)."
            yield Problem.warning(name, message, "reshard uses the files that are there.")


def hive_constants(files: Sequence[Listed]) -> list[Constants]:
    """The columns that folders named `key=value` hold. A key whose every value is a plain integer gets integers."""
    found: list[Constants] = []
    for file in files:
        folders = file.path.encode(errors="backslashreplace").decode().split("/")[:-1]
        pairs = (part.partition("=") for part in folders if "=" in part[1:] and not file.shard)
        found.append({unquote(key): None if value == _HIVE_NULL else unquote(value) for key, _, value in pairs})
    for key in {key for constants in found for key in constants}:
        holders = [constants for constants in found if constants.get(key) is not None]
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", str(constants[key])) for constants in holders):
            for constants in holders:
                constants[key] = int(str(constants[key]))
    return [(file.shard.constants or {}) if file.shard else each for file, each in zip(files, found, strict=True)]
