"""Deciding what a list of files is: shards of one format, or loose files."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardtool.core import limits, urls
from shardtool.core.errors import BadInput
from shardtool.documents.index import Index
from shardtool.engines import in_threads
from shardtool.formats.base import DataFile, Findings, Problem
from shardtool.sources import layout, loose
from shardtool.sources.listing import Listed, Listing, list_files
from shardtool.sources.sniffing import DOCUMENT, Sniffed, extension, format_by_name, sniff
from shardtool.storage import Storage
from shardtool.storage.backend import Missing

# Not opened to tell their format: a tree may hold millions.
_MEDIA = frozenset(
    "jpg jpeg png gif bmp tif tiff webp avif heic jxl ppm pgm dcm nii exr wav mp3 flac ogg opus m4a aac "  # noqa: SIM905
    "mp4 mkv avi mov webm npy npz pt pth pdf".split()
)
_NOTES = frozenset("txt md rst log yaml yml toml py sh idx index crc md5 sha1 sha256 lock".split())  # noqa: SIM905
_UNSUPPORTED = frozenset("zip 7z rar xls xlsx ods tfrecord tfrecords avro orc h5 hdf5 mds db sqlite".split())  # noqa: SIM905
_IGNORED = "files that are not data"


@dataclass
class Source:
    """Everything that the user's locations stand for, before any sample is read."""

    format: str
    files: list[DataFile]
    root: str | None  # a folder that holds every file, if they are in one store
    listing: Listing
    findings: Findings
    classes: list[str] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(file.entry.size for file in self.files)

    @property
    def csv_options(self) -> dict[str, str]:
        return {key: value for index, _ in self.listing.indexes for key, value in index.dataset.csv_options.items()}


def sole_index(listing: Listing, locations: Sequence[str]) -> tuple[Index, str] | None:
    """The index and its root, if one indexed dataset is all that was named."""
    return listing.indexes[0] if len(locations) == len(listing.indexes) == 1 else None


def refuse_fatal(problems: Sequence[Problem]) -> None:
    fatal = [problem for problem in problems if problem.fatal]
    if fatal:
        more = f" `shardtool inspect` lists {len(fatal) - 1:,} more." if len(fatal) > 1 else ""
        raise BadInput(fatal[0].message + more)


def find(locations: Sequence[str], storage: Storage, listing: Listing | None = None) -> Source:
    listing = listing or list_files(locations, storage)
    findings = Findings(problems=[*listing.problems, *layout.table_log_problems(listing.files)])
    files = [
        file
        for file in layout.without_saved_extras(listing.files, storage, findings.problems)
        if not layout.is_clutter(file)
    ]
    files = _without_repeats(files, findings)
    root = urls.common_folder(file.root for file in files) if files else None
    groups = _by_format(files, storage, findings)
    if not groups:
        refuse_fatal(findings.problems)
        raise BadInput(f"{locations[0]} holds no data files, and so no samples. Check the path.")
    if len(groups) > 1:
        findings.problems.append(_mixture(groups))
    name, members = max(groups.items(), key=lambda group: (group[0] != "files", sum(f.entry.size for f, _ in group[1])))
    files = [file for file, _ in members]
    if ignored := len(listing.files) - sum(map(len, groups.values())):
        findings.ignored[_IGNORED] = ignored
    findings.problems += layout.split_problems(files, listing.folders, by_file_name=name != "files")
    classes = listing.indexes[0][0].classes if len(listing.indexes) == 1 else []
    if name == "files":
        if root is None:
            raise BadInput("Loose files must all lie in one store. Reshard each store by itself first.")
        bundles, classes = loose.bundle(files, root)
        return Source(name, bundles, root, listing, findings, classes)
    if len(files) > limits.SHARDS:
        raise BadInput(f"There are {len(files):,} files, over the limit of {limits.SHARDS:,}. Reshard them in parts.")
    findings.problems += layout.numbering_problems(files)
    constants = [{}] * len(files) if name == "tar" else layout.hive_constants(files)
    data_files = [
        DataFile(file.entry, name, sniffed.compression, values, file.shard.hash if file.shard else "", sniffed.fault)
        for (file, sniffed), values in zip(members, constants, strict=True)
    ]
    return Source(name, data_files, root, listing, findings, classes)


def _without_repeats(files: list[Listed], findings: Findings) -> list[Listed]:
    distinct: dict[tuple[str, str], Listed] = {}
    # Not the files' own links: a download cache keeps equal files as links to one blob.
    real_folder = functools.cache(lambda folder: urls.resolved(folder) if urls.is_local(folder) else folder)
    for file in files:
        folder, _, base = file.entry.url.rpartition("/")
        if (first := distinct.setdefault((real_folder(folder), base), file)) is not file:
            name = file.entry.url
            alias = f" (first as {first.entry.url})" * (first.entry.url != file.entry.url)
            message = f"{name} is named twice{alias}, which would repeat its samples. Name it once."
            findings.problems.append(Problem(name, message))
    return list(distinct.values())


def _stem(file: Listed) -> str:
    return file.entry.url.rpartition(".")[0]


def _by_format(files: list[Listed], storage: Storage, findings: Findings) -> dict[str, list[tuple[Listed, Sniffed]]]:
    named = {format_by_name(file.entry.url) for file in files}
    stems = Counter(map(_stem, files))
    paired = {file.entry.url for file in files if extension(file.entry.url) == "json" and stems[_stem(file)] > 1}
    is_loose = named.isdisjoint(("tar", "parquet", "arrow")) and (
        any(extension(file.entry.url) in _MEDIA for file in files)
        or any(not format_by_name(file.entry.url) and f"{_stem(file)}.json" in paired for file in files)
    )
    if not is_loose and named != {None}:
        findings.problems += layout.hidden_shard_problems(files)
        files = [file for file in files if not layout.is_bookkeeping(file)]

    def identify(file: Listed) -> Sniffed:
        url = file.entry.url
        # Among loose files, only a table that belongs to no sample stands out: it usually holds the labels.
        belongs = not format_by_name(url) or stems[_stem(file)] > 1 or (bool(paired) and extension(url) == "json")
        if extension(url) in _MEDIA or (is_loose and belongs):
            return Sniffed(None)
        try:
            sniffed = sniff(storage, file.entry)
        except (Missing, PermissionError) as error:
            fault = getattr(error, "strerror", None) or "it is gone or is a broken link"
            return Sniffed(format_by_name(url), fault=fault)
        if sniffed.format is None and file.named and sniffed.is_delimited and len(files) == 1:
            return sniffed._replace(format="csv")
        return sniffed

    remote = any(not urls.is_local(file.entry.url) for file in files[:1] + files[-1:])
    groups: dict[str, list[tuple[Listed, Sniffed]]] = defaultdict(list)
    for file, sniffed in zip(
        files, in_threads(identify, files) if remote and not is_loose else map(identify, files), strict=True
    ):
        if sniffed.format != DOCUMENT:
            groups[sniffed.format or "files"].append((file, sniffed))
    if not is_loose and "files" in groups:
        _sort_out_strays(groups, findings)
    return {name: members for name, members in groups.items() if members}


def _sort_out_strays(groups: dict[str, list[tuple[Listed, Sniffed]]], findings: Findings) -> None:
    strays = [file for file, _ in groups["files"]]
    for file in strays:
        if extension(file.entry.url) in _UNSUPPORTED or (file.named and len(strays) == len(groups) == 1):
            name = file.entry.url
            message = (
                f"{name} is not tar, Parquet, Arrow, JSON or CSV. Unpack it or export it to one of those, or pass its "
                "records to shardtool.reshard from Python."
            )
            findings.problems.append(Problem(name, message))
            groups["files"] = [member for member in groups["files"] if member[0] is not file]
    strays = [file for file, _ in groups["files"]]
    if len(groups) > 1:
        shards = sum(map(len, groups.values())) - len(strays)
        notes = {
            f.entry for f in strays if layout.is_bookkeeping(f) or (not f.named and extension(f.entry.url) in _NOTES)
        }
        texts = [file for file in strays if file.entry in notes and extension(file.entry.url) == "txt"]
        if len(texts) <= shards:
            groups["files"] = [member for member in groups["files"] if member[0].entry not in notes]
            for file in texts:
                problem = Problem.warning(file.entry.url, "It is not a shard.", "reshard leaves it out.")
                findings.problems.append(problem)


def _mixture(groups: dict[str, list[tuple[Listed, Sniffed]]]) -> Problem:
    choices = []
    for name, members in groups.items():
        file = members[0][0]
        suffix = "".join(
            "." + part for part in urls.name(file.entry.url).split(".")[1:][-2 if members[0][1].compression else -1 :]
        )
        folder = "**/" if any("/" in each.path for each, _ in members) else ""
        others = (each for other, group in groups.items() if other != name for each, _ in group)
        unique = suffix and not any(each.entry.url.endswith(suffix) for each in others)
        example = f"'{file.root}/{folder}*{suffix}'" if unique else f"name them, such as {file.entry.url}"
        choices.append(f"{len(members):,} {'loose' if name == 'files' else name} ({example})")
    odd_one = min(groups.values(), key=len)[0][0].entry.url
    return Problem(odd_one, f"The files have mixed formats, {odd_one} among them. Pick one kind: {'; '.join(choices)}.")
