"""The page that `inspect --html` writes: one file, with no script and nothing to fetch."""

import base64
import hashlib
import html
from collections.abc import Iterator
from importlib import resources

from shardtool.core import urls
from shardtool.core.arguments import counted, format_size
from shardtool.core.errors import BadInput
from shardtool.inspection import charts, wording
from shardtool.inspection.media import Thumbnail
from shardtool.inspection.results import Inspection, ShownSample
from shardtool.inspection.sampling import MOST_DRAWN, Sampler
from shardtool.inspection.wording import Table, cut
from shardtool.sources.listing import Listing
from shardtool.storage import Storage

_START = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="shardtool">'
_MOST_PROBLEMS = 30
_LONGEST = 2000
_MOST_ROWS = 100
_MOST_CLASSES = 45
_MOST_COUNTS = 30
_MOST_CHARTS = 12


class _Markup(str):
    """HTML that shardtool made. Any other text may be a stranger's, and is escaped."""


def _escaped(text: str) -> _Markup:
    if isinstance(text, _Markup):
        return text
    return _Markup(html.escape(wording.visible(cut(str(text), _LONGEST), keep="\t\n")))


def _tag(name: str, *children: str, style: str = "") -> _Markup:
    attribute = f' class="{style}"' if style else ""
    return _Markup(f"<{name}{attribute}>{''.join(map(_escaped, children))}</{name}>")


def _note(text: str) -> _Markup:
    return _tag("p", text, style="faint")


def _section(title: str, *children: str) -> _Markup:
    return _tag("section", _tag("h2", title), *children)


def _rest(count: int, shown: int) -> str:
    return _note(wording.rest(count - shown)) if count > shown else ""


def _tables(*tables: Table) -> Iterator[_Markup]:
    for title, header, rows in (each for each in tables if each.rows):
        head = _tag("tr", *(_tag("th", cell) for cell in header))
        body = [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows[:_MOST_ROWS]]
        yield _section(title, _tag("table", head, *body), _rest(len(rows), _MOST_ROWS))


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


def page_of(result: Inspection, title: str, sampler: Sampler) -> bytes:
    style = resources.files("shardtool.inspection").joinpath("page.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    history = wording.history(result.history)
    body = _tag(
        "body",
        _tag("header", _note("shardtool inspect"), _tag("h1", title), _note(_subtitle(result))),
        _tiles(result),
        *(_section(label, _tag("p", text[0].upper() + text[1:])) for label, text in wording.basis(result).items()),
        _tag("div", _sizes(result), _steps(result), style="row"),
        _tag("div", *_buckets(result), style="row"),
        _tag("div", _problems(result), _next(result), style="row"),
        _tag("div", *_annotations(result), style="row thirds"),
        _section("Classes", _tag("p", wording.class_names(result.classes, _MOST_CLASSES))) if result.classes else "",
        *(
            _section(title, _Markup(charts.classes_chart(counts)), _note(words))
            for title, (words, counts) in wording.class_samples(result, _MOST_COUNTS).items()
        ),
        *_tables(*wording.staged(result.staging) if result.staging else ()),
        _section("The mix over the run", _Markup(charts.mix_chart(result.phases))) if result.phases else "",
        *_tables(wording.datasets(result.datasets), wording.phases(result.phases)),
        _section("Selection", *map(_note, selections)) if (selections := wording.selections(result.datasets)) else "",
        *_tables(history._replace(rows=history.rows[::-1])),
        _samples(result, sampler),
        *_tables(*_contents(result)),
    )
    return (
        f'{_START}\n<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{_tag('title', f'{title} - shardtool inspect')}<style>{style}</style></head>\n{body}</html>\n"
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
        return _tag("div", _tag("span", label), _tag("b", value, style=style), style="tile")

    tiles = [] if result.staging else [tile("Samples", wording.about(result, "samples", result.samples))]
    tiles += [] if result.format == "files" else [tile("Shards", f"{result.shards:,}")]
    tiles.append(tile("Size", format_size(result.bytes)))
    if result.classes:
        tiles.append(tile("Classes", f"{len(result.classes):,}"))
    if staging := result.staging:
        tiles.append(tile("In use", format_size(staging.in_use_bytes)))
        tiles.append(tile("Could be freed", format_size(staging.freeable_bytes)))
    if steps := result.steps:
        verdict = ("Would hang", "bad") if steps.hangs else ("No hang", "good")
        verdict = ("May hang", "warn") if "steps" in result.estimated and len(steps.per_rank) > 1 else verdict
        tiles.append(tile(f"DDP on {counted(len(steps.per_rank), 'rank')}", *verdict))
    severity = "bad" if any(each.fatal for each in result.problems) else "warn" if result.problems else "good"
    return _tag("div", *tiles, tile("Problems", f"{len(result.problems):,}", severity), style="tiles")


def _sizes(result: Inspection) -> str:
    sizes, (title, held) = result.shard_bytes, wording.sizes_title(result)
    facts = f"The median is {format_size(sizes.median)}." + (f" A shard holds {held}." if held else "")
    return _section(title, _Markup(charts.histogram(sizes, title)), _note(facts))


def _steps(result: Inspection) -> str:
    if not (steps := result.steps):
        flags = "--batch-size" if result.kind == "manifest" else "--nodes, --ranks-per-node and --batch-size"
        flags += " or --batch-budget" if result.buckets and result.buckets.lengths else ""
        return "" if result.staging else _section("Steps for each rank", _note(f"To see them, pass {flags}."))
    verdict, reason = wording.verdict(result, steps)
    subject, how = wording.steps_title(result, steps)
    return _section(
        f"{subject} for each rank at {wording.pace(steps.batch_size, steps.batch_budget)}, {how}",
        _Markup(charts.steps_chart(steps)),
        _tag("p", _tag("b", verdict, style="bad" if steps.hangs else "good"), reason),
    )


def _buckets(result: Inspection) -> Iterator[str]:
    if result.buckets and (lengths := result.buckets.lengths):
        yield _section(
            "Buckets by length", _Markup(charts.lengths_chart(lengths)), _note(wording.length_buckets(lengths))
        )
    if result.buckets and (values := result.buckets.values):
        yield _section(
            "Buckets by value", _Markup(charts.frequencies_chart(values)), _note(wording.value_buckets(values))
        )


def _annotations(result: Inspection) -> list[str]:
    spreads = [(name, each.spread) for name, each in result.annotations.items() if each.spread]
    return [
        _section(name, _Markup(charts.values_chart(spread)), _note(wording.values(spread, result.samples)))
        for name, spread in spreads[:_MOST_CHARTS]
    ]


def _problems(result: Inspection) -> str:
    lines = [
        _tag(
            "p",
            _tag("b", "Problem: ", style="bad") if each.fatal else _tag("b", "Note: ", style="warn"),
            each.message,
            _tag("span", f" {each.remedy}", style="faint"),
        )
        for each in result.problems[:_MOST_PROBLEMS]
    ]
    return _section(
        "Problems", *(lines or [_note(wording.no_problems(result))]), _rest(len(result.problems), _MOST_PROBLEMS)
    )


def _next(result: Inspection) -> str:
    if result.next_command:
        freeing = _note(wording.freeing(result.staging)) if result.staging else ""
        commands = (_tag("p", _tag("code", each)) for each in (result.next_command, result.plan_command) if each)
        return _section("Next", freeing, *commands, _note(result.advice) if result.advice else "")
    return "" if result.staging else _section("Next", _note("Mend the problems, and inspect again."))


def _samples(result: Inspection, sampler: Sampler) -> str:
    if not (found := sampler.found):
        return ""
    cards = [_card(sample, thumbnail, wording.origin(sample, result)) for sample, thumbnail in found[:MOST_DRAWN]]
    grid = _tag("div", *cards, style="grid" if any(thumbnail for _, thumbnail in found) else "grid wide")
    return _section("Samples", _note(sampler.caption) if sampler.caption else "", grid, _rest(len(found), MOST_DRAWN))


def _card(sample: ShownSample, thumbnail: Thumbnail | None, origin: str) -> str:
    image = ""
    if thumbnail:
        data = base64.b64encode(thumbnail.data).decode()
        image = _Markup(f'<img alt="" src="data:image/{thumbnail.subtype};base64,{data}">')
    fields = [_tag("div", _tag("dt", f"{name} "), _tag("dd", text)) for name, text in wording.shown_fields(sample)]
    return _tag("figure", image, _tag("figcaption", _tag("b", origin), _tag("dl", *fields)))


def _contents(result: Inspection) -> list[Table]:
    splits = [
        [name, wording.about(each, "samples", each.samples), format_size(each.bytes), each.read_as]
        for name, each in result.splits.items()
    ]
    fields = [
        [
            name + " (annotation)" * (name in result.annotations),
            each.type,
            wording.about(result, "fields", each.samples),
            format_size(each.bytes) if each.bytes else "",
        ]
        for name, each in result.fields.items()
    ]
    left_out = [[kind, f"{count:,}"] for kind, count in result.ignored.items()]
    left_out += [["by --skip-bad", f"{len(result.skipped):,}"]] if result.skipped else []
    return [
        Table("Splits", ["split", "samples", "size", "read as"], splits),
        Table(wording.marked(result, "fields", "Fields"), ["name", "type", "samples", "size"], fields),
        wording.operations(result.made_by),
        Table(wording.marked(result, "ignored", "Left out"), ["what", "count"], left_out),
    ]
