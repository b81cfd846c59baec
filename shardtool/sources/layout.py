"""What the names of files and folders say: clutter, copies, Hive partitions and numbering."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote

from shardtool.core import urls
from shardtool.core.samples import printable
from shardtool.formats.base import Problem
from shardtool.sources.listing import ListedFile
from shardtool.sources.sniffing import without_compression

Constants = dict[str, int | str | None]

NOT_DATA = "files that are not data"

_CLUTTER = re.compile(
    r"(^|/)(\.|__MACOSX/|__pycache__/|_temporary/)"
    r"|(^|/)(_SUCCESS|Thumbs\.db|desktop\.ini|dataset_infos?\.json|dataset_dict\.json)$"
    r"|(^|/)(?i:(README|LICEN[CS]E|NOTICE|CITATION)(\.(md|txt|rst|cff))?)$|_\$folder\$$"
)
_NOTES = frozenset("txt md rst log yaml yml toml py sh idx index crc md5 sha1 sha256 lock".split())  # noqa: SIM905
_COPY = re.compile(r"( ?\(\d+\)| - Copy| copy( \d+)?)(?=\.[^/]*$)")
_LAST_NUMBER = re.compile(r"(.*?)(\d+)(?:-of-(\d+))?(\D*(?:\.bz2|\.lz4)?)")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_clutter(file: ListedFile) -> bool:
    return not file.named and is_clutter_path(file.path)


def is_clutter_path(path: str) -> bool:
    return bool(_CLUTTER.search(path))


def shared_depth(folders: Iterable[str]) -> int:
    """How many names all of these relative paths begin with."""
    levels = zip(*(folder.split("/") if folder else [] for folder in folders), strict=False)
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))


def pattern_of(folder: str, paths: Sequence[str]) -> str:
    return f"{folder}/{paths[0]}" if len(paths) == 1 else f"{folder}/{{{','.join(paths)}}}"


def is_note(file: ListedFile) -> bool:
    """Beside shards, such a file is not data."""
    return not file.named and file.extension in _NOTES


def is_bookkeeping(file: ListedFile) -> bool:
    """Whether a name in its path begins with an underscore, as Spark and Hive mark their own files.

    Cameras name photos so too, which is why this is not part of `is_clutter`.
    """
    return not file.named and any(part.startswith("_") and "=" not in part for part in file.path.split("/"))


def hidden_shard_problems(files: Sequence[ListedFile]) -> Iterator[Problem]:
    """Warn of files that are hidden by an underscore but have the data's extension, since they may be data."""
    visible = {file.extension for file in files if not is_bookkeeping(file)} - {""}
    if hidden := [file for file in files if is_bookkeeping(file) and file.extension in visible]:
        message = f"Its name marks it as hidden, by an underscore ({len(hidden):,} in all). Rename it if it is data."
        yield Problem.note(hidden[0].entry.url, message, "reshard leaves it out.", "left-out")


def without_repeats(files: list[ListedFile], problems: list[Problem]) -> list[ListedFile]:
    distinct: dict[tuple[str, str], ListedFile] = {}
    # Only links to folders are resolved. A download cache keeps equal files as links to one blob, and those are not
    # repeats.
    real_folder = functools.cache(lambda folder: urls.resolved(folder) if urls.is_local(folder) else folder)
    for file in files:
        folder, _, base = file.entry.url.rpartition("/")
        if (first := distinct.setdefault((real_folder(folder), base), file)) is not file:
            name = file.entry.url
            alias = f" (first as {first.entry.url})" if first.entry.url != name else ""
            message = f"{name} is named twice{alias}, which would repeat its samples. Name it once."
            problems.append(Problem(name, message, code="repeated"))
    return list(distinct.values())


def twin_problems(files: Sequence[ListedFile]) -> Iterator[Problem]:
    """A shard beside its compressed form, or beside a copy that a browser or file manager has named."""
    originals: dict[tuple[str, int | None], ListedFile] = {}
    for file in sorted(files, key=lambda file: len(file.name_path)):
        path = file.name_path
        unpacked = re.sub(r"\.t(gz|zst|xz|bz2)$", ".tar", without_compression(path))
        twin = originals.get((unpacked, None)) or originals.get((_COPY.sub("", path), file.entry.size))
        originals[unpacked, None] = originals[path, file.entry.size] = file
        if not twin or file.shard:
            continue
        message = f"It seems to be a copy of {twin.entry.url}, which would repeat its samples."
        if file.named:
            yield Problem.note(file.entry.url, message, "reshard reads both.", "repeated")
        else:
            ending = path.rpartition(".")[2]
            pattern = f", as '{file.root}/**/*.{ending}' does" if not twin.name_path.endswith(ending) else ""
            advice = f"Remove one of them, or name the files that you want{pattern}."
            yield Problem(file.entry.url, f"{file.entry.url}: {message} {advice}", code="repeated")
        return


def numbering_problems(files: Sequence[ListedFile]) -> Iterator[Problem]:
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
            yield Problem.note(name, message, "reshard uses the files that are there.", "missing")


def hive_constants(files: Sequence[ListedFile]) -> list[Constants]:
    """The columns that folders named `key=value` hold. A key whose every value is a plain integer gets integers."""
    found: list[Constants] = []
    for file in files:
        folders = printable(file.path).split("/")[:-1]
        pairs = (part.partition("=") for part in folders if "=" in part[1:] and not file.shard)
        found.append({unquote(key): None if value == _HIVE_NULL else unquote(value) for key, _, value in pairs})
    for key in {key for constants in found for key in constants}:
        holders = [constants for constants in found if constants.get(key) is not None]
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", str(constants[key])) for constants in holders):
            for constants in holders:
                constants[key] = int(str(constants[key]))
    return [(file.shard.constants or {}) if file.shard else each for file, each in zip(files, found, strict=True)]
