"""Other tools' layouts, which would give wrong samples if their files were read as plain data."""

import contextlib
import fnmatch
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from shardtool.core import urls
from shardtool.core.errors import BadInput
from shardtool.formats.media import MEDIA
from shardtool.sources.count_files import ENERGON, JSON_ENDINGS, SIZES, STATS, is_wids_index, read_counts
from shardtool.sources.finding.search import Search
from shardtool.sources.finding.skipping import is_clutter, is_hidden
from shardtool.sources.listing import ListedFile, expand_braces, pattern_of
from shardtool.sources.sniffing import format_by_name
from shardtool.sources.split_names import split_word

_TABLE_LOG = re.compile(r"(^|/)(_delta_log/|\.hoodie/|metadata/.*\.metadata\.json$)")
_JOB_MARKER = re.compile(r"/_(committed|started)_(\w+)$")
_FRONT_MATTER = re.compile(rb"\s*---\s*\n(.*?)\n---", re.DOTALL)
_SHAR = re.compile(r"(\w+)\.\d{6}\.(tar|jsonl(\.gz)?)")
_LITDATA_CHUNK = re.compile(r"chunk-\d+-\d+\.(.+\.)?bin")
_ONE_SIDE = re.compile(r".*\.(\w+)-(\w+)\.(\1|\2)\.bin")  # as in fairseq's train.de-en.de.bin
_TFRECORD_NAME = re.compile(r"\.tfrec(ords?)?($|[-.])")
_LARGEST_CARD = 2**23
_MOST_LISTED = 8
_MOST_OPENED = 4


def check(search: Search) -> None:
    for each in _table_log, _databricks, _counts_alone, _energon, _hub_cards, _lhotse_shar, _litdata:
        each(search)


def _table_log(search: Search) -> None:
    logs = (file for file in search.listing.files if not file.named and _TABLE_LOG.search(file.name_path))
    if root := next((file.root for file in logs if _TABLE_LOG.search(file.path)), None):
        message = (
            f"{root} holds a Delta, Iceberg or Hudi table, whose folder also keeps rows that were deleted or "
            "replaced. Export it to plain Parquet, or name its current files."
        )
        search.refuse(root, message, "repeated")


class _Commit(msgspec.Struct):
    removed: list[str]


def _databricks(search: Search) -> None:
    """Databricks keeps the files of overwritten and of failed jobs until a vacuum removes them."""
    files, stale = search.listing.files, set[str]()
    markers = {file: match for file in files if not file.named and (match := _JOB_MARKER.search(file.name_path))}
    present = {file.name_path for file in markers}
    for marker, match in markers.items():
        folder, (state, job) = marker.folder, match.groups()
        if state == "started" and f"{folder}/_committed_{job}" not in present:
            stale.update(file.name_path for file in files if f"-tid-{job}-" in file.name_path)
        elif state == "committed" and (commit := search.parsed(marker, _Commit)):
            stale.update(f"{folder}/{name}" for name in commit.removed)
    if old := [file for file in files if file.name_path in stale]:
        jobs = (re.search(r"-tid-\d+-", file.name_path) for file in files if file.name_path not in stale)
        current = sorted({job[0] for job in jobs if job})
        choice = current[0] if len(current) == 1 else f"{{{','.join(current)}}}"
        example = f": '{old[0].root}/**/*{choice}*'" if current else ""
        message = (
            f"{old[0].entry.url} was replaced or never finished, as the _committed_ and _started_ files beside it "
            f"record ({len(old):,} in all). Run VACUUM on the folder, or name its current files{example}."
        )
        search.refuse(old[0].entry.url, message, "repeated")


def _counts_alone(search: Search) -> None:
    """By itself, a file of counts would pass for JSON data of one sample."""
    files = [file for file in search.listing.files if not (file.shard or is_clutter(file))]
    if len(files) > _MOST_OPENED or not all(file.name_path.endswith((*JSON_ENDINGS, *ENERGON)) for file in files):
        return
    for file in files:
        has_name = file.name == SIZES or file.name_path.endswith((STATS, *ENERGON))
        with contextlib.suppress(BadInput):
            is_candidate = has_name or is_wids_index(search.storage, file.entry)
            tars = [count.url for count in read_counts(search.storage, file.entry)] if is_candidate else []
            if tars and all(format_by_name(url) == "tar" for url in tars):
                message = (
                    f"It counts the samples of tars such as {tars[0]}, and holds none itself. Name the tars or their "
                    "folder instead, and give this file to --counts if it lies elsewhere."
                )
                search.doubt(file.entry.url, message, "read it as data", "ambiguous")
                return


class _EnergonSplits(msgspec.Struct):
    split_parts: dict[str, list[str] | None] = {}
    exclude: list[str] | None = None  # shards, or samples as SHARD/KEY


def _energon(search: Search) -> None:
    for file in search.side_files("/.nv-meta/split.yaml", "/.nv-meta/split.json"):
        parsed, folder = search.parsed(file, _EnergonSplits) or _EnergonSplits(), urls.join(file.entry.url, "..", "..")
        tars = {each.path_from(folder) for each in search.listing.files if each.format_by_name == "tar"}
        splits = {name: shards for name, shards in parsed.split_parts.items() if shards}
        if len(splits) != 1 and not any(tars and tars <= set(_expanded(shards)) for shards in splits.values()):
            choices = [
                f"{name}: the {len(shards):,} that it lists, from {shards[0]} to {shards[-1]}"
                if len(shards) > _MOST_LISTED
                else f"{name}: '{pattern_of(folder, shards)}'"
                for name, shards in splits.items()
            ]
            listed = f" ({'; '.join(choices)})" if choices else ""
            message = f"It divides the shards into splits. Take each by itself, by naming its shards{listed}."
            search.doubt(file.entry.url, message, "merge them", "splits")
        names = _expanded(parsed.exclude or [])
        if len(splits) == 1 and (rest := tars.difference(_expanded(*splits.values()), names)) and rest != tars:
            message = (
                f"None of its splits has {min(rest)} ({len(rest):,} in all), so Energon would not read that. Name "
                "the other shards."
            )
            search.doubt(file.entry.url, message, "read them too", "mixed")
        if excluded := [name for name in names if not tars.isdisjoint(_with_folders(name))]:
            message = (
                f"It excludes {excluded[0]} ({len(excluded):,} in all), which only Energon heeds. Name the other "
                "shards, or leave these out with `plan --where`."
            )
            search.doubt(file.entry.url, message, "read them too", "mixed")


def _expanded(patterns: list[str]) -> list[str]:
    return [name.removeprefix("./") for pattern in patterns for name in expand_braces(pattern)]


def _with_folders(path: str) -> Iterator[str]:
    return itertools.accumulate(path.split("/"), "{}/{}".format)


class _CardSplit(msgspec.Struct):
    split: str
    path: str | list[str]


class _CardConfig(msgspec.Struct):
    config_name: Any = "default"
    data_dir: str = ""
    data_files: str | list[str | _CardSplit] = "**"

    def patterns(self) -> dict[str, list[str]]:
        """The patterns of each split, relative to the repository."""
        found: dict[str, list[str]] = defaultdict(list)
        for each in [self.data_files] if isinstance(self.data_files, str) else self.data_files:
            split, paths = ("train", each) if isinstance(each, str) else (each.split, each.path)
            for path in [paths] if isinstance(paths, str) else paths:
                found[split].append(f"{self.data_dir.strip('/')}/{path}".lstrip("/").removeprefix("./"))
        return found


class _Card(msgspec.Struct):
    configs: list[_CardConfig]


def _hub_cards(search: Search) -> None:
    """The README.md of a Hugging Face repository may divide its files into configs, and those into splits."""
    for card in search.side_files("/README.md"):
        if (match := _FRONT_MATTER.match(search.head(card, _LARGEST_CARD))) and b"configs:" in match[1]:
            try:
                configs = msgspec.yaml.decode(match[1], type=_Card).configs
            except (msgspec.DecodeError, RecursionError):
                continue
            _check_configs(search, card, configs)


def _check_configs(search: Search, card: ListedFile, configs: list[_CardConfig]) -> None:
    """All is well if one config has all the files, and their names tell its splits apart."""
    folder = card.name_path.removesuffix("README.md")
    paths = [
        file.name_path.removeprefix(folder)
        for file in search.listing.files
        if file.name_path.startswith(folder)
        and (file.format_by_name or file.extension in MEDIA)
        and not (is_clutter(file) or is_hidden(file) or file.name.startswith("metadata."))
    ]
    choices, complete = [], ""
    for config in configs:
        patterns = config.patterns()
        splits = {split: found for split, each in patterns.items() if (found := _matching(each, paths))}
        choice = ", ".join(f"{name} '{pattern_of(folder[:-1], patterns[name])}'" for name in splits)
        choices += [f"{config.config_name}: {choice}"] if splits else []
        if splits and len(set().union(*splits.values())) == len(paths):
            if len(splits) == 1 or all(_names_split(path, name) for name, found in splits.items() for path in found):
                return
            complete = choice
    if complete:
        message = f"It divides the files into splits. Reshard each by itself: {complete}."
        search.doubt(card.entry.url, message, "merge them", "splits")
    elif choices:
        more = f"; and {len(choices) - _MOST_LISTED:,} more" if len(choices) > _MOST_LISTED else ""
        message = (
            "None of its configs has all the files, and they may repeat each other. Name the files of one: "
            f"{'; '.join(choices[:_MOST_LISTED])}{more}."
        )
        search.doubt(card.entry.url, message, "read all the files", "mixed")


def _matching(patterns: list[str], paths: list[str]) -> set[str]:
    """A wildcard stays within one folder, except for `**`."""
    return {
        path
        for pattern in patterns
        for path in fnmatch.filter(paths, pattern.replace("**/", "*"))
        if "**" in pattern or path.count("/") == pattern.count("/")
    }


def _names_split(path: str, split: str) -> bool:
    return split in path or (bool(split_word(split)) and split_word(split) in map(split_word, path.split("/")))


def _lhotse_shar(search: Search) -> None:
    fields: dict[str, dict[str, ListedFile]] = defaultdict(dict)
    for file in search.listing.files:
        if match := _SHAR.fullmatch(file.name):
            fields[file.folder].setdefault(match[1], file)
    if found := next((each for each in fields.values() if len(each) > 1 and each.keys() & {"cuts", "recording"}), None):
        folder = urls.parent(next(iter(found.values())).entry.url)
        message = (
            f"{folder} is a Lhotse Shar folder, which spreads each sample over the files {', '.join(found)}. Join "
            "them in Python and pass the samples to shardtool.reshard, as docs/inputs.md shows under Other loaders."
        )
        search.refuse(folder, message, "unsupported")


def _litdata(search: Search) -> None:
    folders = {file.folder for file in search.side_files("/index.json")}
    chunks = (file for file in search.listing.files if file.folder in folders and _LITDATA_CHUNK.fullmatch(file.name))
    if folder := next((urls.parent(file.entry.url) for file in chunks), None):
        message = (
            f"{folder} is a litdata folder, whose chunks each hold many samples and may need unpickling. Read it from "
            f"Python: import litdata, shardtool; shardtool.reshard(litdata.StreamingDataset({folder!r}), DST, "
            "world_size=W)"
        )
        search.refuse(folder, message, "unsupported")


def check_sides(search: Search, shards: Sequence[ListedFile]) -> None:
    """fairseq keeps each language of a parallel corpus in a file of its own."""
    sides = {match[3]: file.entry.url for file in shards if (match := _ONE_SIDE.fullmatch(file.name))}
    if len(sides) > 1:
        patterns = " or ".join(f"'{urls.parent(url)}/*.{side}.bin'" for side, url in sides.items())
        message = f"It is one side of a parallel corpus, and the sides are not paired. Name one: {patterns}."
        search.doubt(next(iter(sides.values())), message, "mix them", "ambiguous")


def is_tfrecord(file: ListedFile, head: bytes) -> bool:
    """Judges by its name, or by its start, which is a length followed by the masked CRC-32C of that length."""
    if _TFRECORD_NAME.search(file.name):
        return True
    if len(head) < 16 or any(head[5:8]):
        return False
    checksum = 0xFFFFFFFF
    for byte in head[:8]:
        checksum ^= byte
        for _ in range(8):
            checksum = (checksum >> 1) ^ (0x82F63B78 if checksum & 1 else 0)
    checksum ^= 0xFFFFFFFF
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) % 2**32 == int.from_bytes(head[8:12], "little")


def refuse_tfrecord(search: Search, url: str, compression: str) -> None:
    pattern = json.dumps(f"{urls.parent(url)}/{re.sub(r'(?<![a-zA-Z0-9])[0-9]+', '*', urls.name(url))}")
    packing = f", compression_type={json.dumps(compression)}" if compression else ""
    message = (
        f"{url} is a TFRecord file, which shardtool does not parse. Run `pip install tfrecord`, and then in Python: "
        f"import glob, shardtool, tfrecord; shardtool.reshard((record for path in sorted(glob.glob({pattern})) for "
        f"record in tfrecord.tfrecord_loader(path, None{packing})), DST, world_size=W)"
    )
    search.refuse(url, message, "unsupported")
