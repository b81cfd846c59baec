"""What the names of files and folders say: clutter, hidden files and Hive partitions."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote

from shardtool.core import urls
from shardtool.core.samples import printable
from shardtool.formats.base import Problem
from shardtool.sources.listing import ListedFile

Constants = dict[str, int | str | None]

NOT_DATA = "files that are not data"

_CLUTTER = re.compile(
    r"(^|/)(\.|__MACOSX/|__pycache__/|_temporary/)"
    r"|(^|/)(_SUCCESS|Thumbs\.db|desktop\.ini|dataset_infos?\.json|dataset_dict\.json)$"
    r"|(^|/)(?i:(README|LICEN[CS]E|NOTICE|CITATION)(\.(md|txt|rst|cff))?)$|_\$folder\$$"
)
_NOTES = frozenset("txt md rst log yaml yml toml py sh idx index crc md5 sha1 sha256 lock".split())  # noqa: SIM905
_ONE_SIDE = re.compile(r".*\.(\w+)-(\w+)\.(\1|\2)\.bin")  # as in fairseq's train.de-en.de.bin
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
    is_hidden = any(part.startswith("_") and "=" not in part for part in file.path.split("/"))
    return is_hidden and not (file.named or file.is_wanted)


def hidden_shard_problems(hidden: Sequence[ListedFile], data: Sequence[ListedFile]) -> Iterator[Problem]:
    """Files that an underscore hides, though they look like shards. Other tools keep their notes in `.json` files."""
    endings = {file.extension for file in data} - {""}
    if shards := [f for f in hidden if f.extension in endings or (f.format_by_name and f.extension != "json")]:
        message = (
            f"Its name marks it as hidden, by an underscore ({len(shards):,} in all). If it is data, rename it or "
            "name it too."
        )
        yield Problem.doubt(shards[0].entry.url, message, "leave it out", "left-out")


def parallel_side_problems(files: Sequence[ListedFile]) -> Iterator[Problem]:
    sides = {match[3]: file for file in files if (match := _ONE_SIDE.fullmatch(file.name))}
    if len(sides) > 1:
        patterns = " or ".join(f"'{urls.parent(file.entry.url)}/*.{side}.bin'" for side, file in sides.items())
        message = f"It is one side of a parallel corpus, and the sides are not paired. Name one: {patterns}."
        yield Problem.doubt(next(iter(sides.values())).entry.url, message, "mix them", "ambiguous")


def without_repeats(files: list[ListedFile], problems: list[Problem]) -> list[ListedFile]:
    distinct: dict[tuple[str, str], ListedFile] = {}
    # Only links to folders are resolved. A download cache keeps equal files as links to one blob, and those are not
    # repeats.
    real_folder = functools.cache(lambda folder: urls.resolved(folder) if urls.is_local(folder) else folder)
    for file in files:
        folder, _, base = file.entry.url.rpartition("/")
        first = distinct.setdefault(place := (real_folder(folder), base), file)
        if first is not file and (is_bookkeeping(first) or is_bookkeeping(file)):
            distinct[place] = file if file.named else first
        elif first is not file:
            name = file.entry.url
            alias = f" (first as {first.entry.url})" if first.entry.url != name else ""
            message = f"{name} is named twice{alias}, which would repeat its samples. Name it once."
            problems.append(Problem(name, message, code="repeated"))
    return list(distinct.values())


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
