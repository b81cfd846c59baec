"""The card of a Hugging Face repository, whose README.md may divide the files into several datasets."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from shardtool.formats.base import Problem
from shardtool.formats.media import MEDIA
from shardtool.sources.finding import layout
from shardtool.sources.listing import ListedFile
from shardtool.sources.sniffing import head_of
from shardtool.sources.split_names import split_word
from shardtool.storage import Storage

_MOST_BYTES = 2**23
_SHOWN = 8
_FRONT_MATTER = re.compile(rb"\s*---\s*\n(.*?)\n---", re.DOTALL)


class _Split(msgspec.Struct):
    split: str
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: Any = "default"
    data_dir: str = ""
    data_files: str | list[str | _Split] = "**"

    def patterns(self) -> dict[str, list[str]]:
        """By split, and relative to the repository."""
        found: dict[str, list[str]] = {}
        for each in [self.data_files] if isinstance(self.data_files, str) else self.data_files:
            split, paths = ("train", each) if isinstance(each, str) else (each.split, each.path)
            for path in [paths] if isinstance(paths, str) else paths:
                found.setdefault(split, []).append(f"{self.data_dir.strip('/')}/{path}".lstrip("/").removeprefix("./"))
        return found


class _Card(msgspec.Struct):
    configs: list[_Config]


def problems_of(files: Sequence[ListedFile], storage: Storage) -> Iterator[Problem]:
    for card in (file for file in files if file.name_path.endswith("/README.md") and not file.named):
        if configs := _configs(head_of(card.entry, storage, _MOST_BYTES)):
            yield from _problems(card, configs, files)


def _configs(card: bytes) -> list[_Config]:
    if not (match := _FRONT_MATTER.match(card)) or b"configs:" not in match[1]:
        return []
    try:
        return msgspec.yaml.decode(match[1], type=_Card).configs
    except (msgspec.DecodeError, RecursionError):
        return []


def _problems(card: ListedFile, configs: list[_Config], files: Sequence[ListedFile]) -> Iterator[Problem]:
    folder = card.name_path.removesuffix("README.md")
    paths = [
        file.name_path.removeprefix(folder)
        for file in files
        if file.name_path.startswith(folder)
        and (file.format_by_name or file.extension in MEDIA)
        and not (layout.is_clutter(file) or layout.is_bookkeeping(file) or file.name.startswith("metadata."))
    ]
    choices, splits_named = [], ""
    for config in configs:
        patterns = config.patterns()
        splits = {split: found for split, each in patterns.items() if (found := _matching(each, paths))}
        choice = ", ".join(f"{name} '{layout.pattern_of(folder[:-1], patterns[name])}'" for name in splits)
        choices += [f"{config.config_name}: {choice}"] if splits else []
        if splits and len(set().union(*splits.values())) == len(paths):
            # Splits whose files are named after them are told apart anyway.
            if len(splits) == 1 or all(_names(path, name) for name, found in splits.items() for path in found):
                return
            splits_named = choice
    if splits_named:
        message = f"It divides the files into splits. Reshard each by itself: {splits_named}."
        yield Problem.doubt(card.entry.url, message, "merge them", "splits")
    elif choices:
        listed = "; ".join(choices[:_SHOWN]) + (f"; and {len(choices) - _SHOWN:,} more" if choices[_SHOWN:] else "")
        message = (
            f"None of its configs has all the files, and they may repeat each other. Name the files of one: {listed}."
        )
        yield Problem.doubt(card.entry.url, message, "read all the files", "mixed")


def _matching(patterns: list[str], paths: list[str]) -> set[str]:
    """A wildcard stays within one folder, except for `**`."""
    return {
        path
        for pattern in patterns
        for path in fnmatch.filter(paths, pattern.replace("**/", "*"))
        if "**" in pattern or path.count("/") == pattern.count("/")
    }


def _names(path: str, split: str) -> bool:
    return split in path or (bool(split_word(split)) and split_word(split) in map(split_word, path.split("/")))
