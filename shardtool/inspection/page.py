"""The page that `inspect --html` writes: one file, with no script and nothing to fetch."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources

from shardtool.core import urls
from shardtool.core.arguments import counted, format_size
from shardtool.core.errors import BadInput
from shardtool.inspection import charts, wording
from shardtool.inspection.markup import Markup, note, rest, section, table, tag
from shardtool.inspection.media import Thumbnail
from shardtool.inspection.results import Inspection, ShownSample
from shardtool.inspection.sampling import MOST_DRAWN
from shardtool.sources.listing import Listing
from shardtool.storage import Storage

_START = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="shardtool">'
_MOST_PROBLEMS = 30


def check_target(url: str, storage: Storage) -> None:
    """Only an earlier page is replaced."""
    entry = storage.stat(url)
    if entry and entry.size and storage.read(entry, 0, len(_START)) != _START.encode():
        raise BadInput(f"{url} exists and is not a page of `inspect`, so it is not overwritten. Choose another --html.")


def check_apart(url: str, listing: Listing) -> None:
    """A page among the source's files would be taken for one of them. A dataset's index says which are its own."""
    target, indexed = urls.resolved(url), {root for _, root in listing.indexes}
    is_inside = any(urls.contains(urls.resolved(each), target) for each in listing.folders if each not in indexed)
    name = urls.name(target)
    if is_inside or any(urls.resolved(file.entry.url) == target for file in listing.files if file.name == name):
        raise BadInput(f"--html {url} lies within the source, which is never changed. Choose a place outside it.")


def page_of(result: Inspection, title: str, caption: str, thumbnails: Sequence[Thumbnail | None]) -> bytes:
    """`caption` says which samples are shown."""
    style = resources.files("shardtool.inspection").joinpath("page.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    body = tag(
        "body",
        tag("header", note("shardtool inspect"), tag("h1", title), note(_subtitle(result))),
        _tiles(result),
        tag("div", _sizes(result), _steps(result), style="row"),
        tag("div", _problems(result), _next(result), style="row"),
        *_staging(result),
        *_manifest(result),
        _samples(result, caption, thumbnails),
        *_contents(result),
    )
    return (
        f'{_START}\n<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{tag('title', f'{title} - shardtool inspect')}<style>{style}</style></head>\n{body}</html>\n"
    ).encode()


def _subtitle(result: Inspection) -> str:
    if result.kind == "staging":
        return "A staging folder"
    if result.kind == "files":
        return f"Read as: {result.read_as}"
    planned = f", planned for {result.topology}" if result.kind == "manifest" else ""
    return f"A {result.kind} of {result.format} shards{wording.arrangement(result)}{planned}"


def _tiles(result: Inspection) -> str:
    def tile(label: str, value: str, style: str = "") -> str:
        return tag("div", tag("span", label), tag("b", value, style=style), style="tile")

    tiles = [] if result.staging else [tile("Samples", f"{result.samples:,}")]
    tiles += [] if result.format == "files" else [tile("Shards", f"{result.shards:,}")]
    tiles.append(tile("Size", format_size(result.bytes)))
    if result.classes:
        tiles.append(tile("Classes", f"{len(result.classes):,}"))
    if staging := result.staging:
        tiles.append(tile("In use", format_size(staging.in_use_bytes)))
        tiles.append(tile("Could be freed", format_size(staging.freeable_bytes)))
    if steps := result.steps:
        verdict = ("Would hang", "bad") if steps.hangs else ("No hang", "good")
        tiles.append(tile(f"DDP on {counted(len(steps.per_rank), 'rank')}", *verdict))
    severity = "bad" if any(each.fatal for each in result.problems) else "warn" if result.problems else "good"
    return tag("div", *tiles, tile("Problems", f"{len(result.problems):,}", severity), style="tiles")


def _sizes(result: Inspection) -> str:
    counts, sizes = result.shard_samples, result.shard_bytes
    title = "Sample sizes" if result.format == "files" else "Shard sizes"
    facts = f"The median is {format_size(sizes.median)}."
    if result.format != "files" and not result.staging:
        spread = " to ".join(dict.fromkeys((f"{counts.least:,}", f"{counts.most:,}")))
        facts += f" A shard holds {spread} samples."
    return section(title, Markup(charts.histogram(sizes, format_size, title)), note(facts))


def _steps(result: Inspection) -> str:
    if not (steps := result.steps):
        flags = "--batch-size" if result.kind == "manifest" else "--nodes, --ranks-per-node and --batch-size"
        return "" if result.staging else section("Steps for each rank", note(f"To see them, pass {flags}."))
    verdict, reason = wording.verdict(steps)
    split = f" of {next(iter(result.splits))}" if result.splits else ""
    how = "with a manifest" if steps.planned else "if whole files are dealt out"
    return section(
        f"Steps{split} for each rank at batch size {steps.batch_size:,}, {how}",
        Markup(charts.steps_chart(steps)),
        tag("p", tag("b", verdict, style="bad" if steps.hangs else "good"), reason),
    )


def _problems(result: Inspection) -> str:
    lines = [
        tag(
            "p",
            tag("b", "Problem: ", style="bad") if each.fatal else tag("b", "Note: ", style="warn"),
            each.message,
            tag("span", f" {each.remedy}", style="faint"),
        )
        for each in result.problems[:_MOST_PROBLEMS]
    ]
    return section("Problems", *(lines or [note("None were found.")]), rest(len(result.problems), _MOST_PROBLEMS))


def _next(result: Inspection) -> str:
    if result.next_command:
        freeing = note(wording.freeing(result.staging)) if result.staging else ""
        return section("Next", freeing, tag("p", tag("code", result.next_command)))
    return "" if result.staging else section("Next", note("Mend the problems, and inspect again."))


def _staging(result: Inspection) -> list[str]:
    if not (staging := result.staging):
        return []
    return [
        table("Manifests", wording.MANIFEST_HEADER, map(wording.manifest_row, staging.manifests)),
        table("Caches", wording.CACHE_HEADER, map(wording.cache_row, staging.caches)),
    ]


def _manifest(result: Inspection) -> list[str]:
    datasets = (
        [each.name, f"{100 * each.weight:.3g}%", f"{each.samples:,}", f"{each.passes:,.2f}", f"{each.read or 0:,}"]
        for each in result.datasets
    )
    history = [
        [
            str(number),
            f"in epoch {each.epoch}, after {counted(sum(each.read), 'sample')}" if each.read else "with no state",
            "; ".join(each.changes),
        ]
        for number, each in enumerate(result.history, 1)
    ]
    return [
        table("Datasets", ["dataset", "weight", "samples", "passes an epoch", "read by the latest change"], datasets),
        table("History", ["change", "when", "what"], reversed(history)),
    ]


def _samples(result: Inspection, caption: str, thumbnails: Sequence[Thumbnail | None]) -> str:
    if not (shown := result.shown):
        return ""
    pairs = zip(shown[:MOST_DRAWN], thumbnails, strict=False)
    cards = [_card(sample, thumbnail, wording.origin(sample, result)) for sample, thumbnail in pairs]
    grid = tag("div", *cards, style="grid" if any(thumbnails) else "grid wide")
    return section("Samples", note(caption) if caption else "", grid, rest(len(shown), MOST_DRAWN))


def _card(sample: ShownSample, thumbnail: Thumbnail | None, origin: str) -> str:
    image = ""
    if thumbnail:
        data = base64.b64encode(thumbnail.data).decode()
        image = Markup(f'<img alt="" src="data:image/{thumbnail.subtype};base64,{data}">')
    fields = [tag("div", tag("dt", f"{name} "), tag("dd", text)) for name, text in sample.fields.items()]
    return tag("figure", image, tag("figcaption", tag("b", origin), tag("dl", *fields)))


def _contents(result: Inspection) -> list[str]:
    splits = (
        [name, f"{each.samples:,}", format_size(each.bytes), each.read_as] for name, each in result.splits.items()
    )
    fields = (
        [name, each.type, f"{each.samples:,}", format_size(each.bytes) if each.bytes else ""]
        for name, each in result.fields.items()
    )
    made_by = (
        [each.name, ", ".join(map(" ".join, each.settings.items())), f"{each.samples_in:,}", f"{each.samples_out:,}"]
        for each in result.made_by
    )
    left_out = [[kind, f"{count:,}"] for kind, count in result.ignored.items()]
    left_out += [["by --skip-bad", f"{len(result.skipped):,}"]] if result.skipped else []
    return [
        table("Splits", ["split", "samples", "size", "read as"], splits),
        table("Fields", ["name", "type", "samples", "size"], fields),
        table("Made by", ["step", "settings", "samples in", "samples out"], made_by),
        table("Left out", ["what", "count"], left_out),
    ]
