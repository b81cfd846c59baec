"""Charts as SVG. Their size does not depend on the number of shards or ranks."""

import html
from collections.abc import Sequence

from shardtool.core.arguments import format_size
from shardtool.inspection.results import Spread, Steps, ValueSpread
from shardtool.inspection.wording import cut, number, span, visible
from shardtool.partitioning.overview import LengthBuckets, PhaseShares, ValueBuckets

_WIDTH, _HEIGHT = 520, 190
_TOP, _BASE = 22, 164
_MOST_COLUMNS = 64
_MOST_LABELLED = 12
_MOST_ROWS = 9
_COLOURS = 6
_LINE, _LETTER = 14, 7  # the height and the width of a label's letters


def _chart(title: str, shapes: list[str], has_axis: bool = True) -> str:
    axis = f'<line class="axis" x1="0" x2="{_WIDTH}" y1="{_BASE}" y2="{_BASE}"/>' * has_axis
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(shapes)}{axis}</svg>'


def _level(value: int, most: int) -> float:
    return _BASE - max(2 * bool(value), (_BASE - _TOP) * value / max(1, most))


def _column(place: int, count: int, top: float, bottom: float, style: str, hint: str) -> str:
    slot = _WIDTH / count
    width = min(0.82 * slot, 96)
    return (
        f'<rect class="{style}" x="{(place + 0.5) * slot - width / 2:.1f}" y="{top:.1f}" width="{width:.1f}" '
        f'height="{bottom - top:.1f}" rx="1.5"><title>{hint}</title></rect>'
    )


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def histogram(sizes: Spread, title: str) -> str:
    bins, shapes = sizes.drawn, []
    most = max(each.shards for each in bins)
    for place, each in enumerate(bins):
        limits = span(format_size(each.least), format_size(each.most))
        middle, top = (place + 0.5) * _WIDTH / len(bins), _level(each.shards, most)
        shapes += [
            _column(place, len(bins), top, _BASE, "size", f"{limits}: {each.shards:,}"),
            _label(middle, top - 6, f"{each.shards:,}"),
            _label(middle, _BASE + 18, limits if len(bins) == 1 else f"&#8804; {format_size(each.most)}"),
        ]
    return _chart(title, shapes)


def values_chart(spread: ValueSpread) -> str:
    count, shapes = len(spread.counts), []
    for place, (start, samples) in enumerate(zip(spread.starts, spread.counts, strict=True)):
        top, middle = _level(samples, max(spread.counts)), (place + 0.5) * _WIDTH / count
        shapes.append(_column(place, count, top, _BASE, "size", f"from {number(start)}: {samples:,}"))
        if share := samples / sum(spread.counts):
            shapes.append(_label(middle, top - 6, f"{share:.0%}" if share >= 0.01 else "&lt;1%"))
        if place % 2 == 0:
            shapes.append(_label(place * _WIDTH / count if count > 1 else middle, _BASE + 18, number(start), "start"))
    return _chart("Samples by value", shapes)


def classes_chart(counts: Sequence[int]) -> str:
    """They come largest first. Of very many, evenly spaced ones are drawn."""
    drawn, shapes = min(len(counts), _MOST_COLUMNS), []
    for place in range(drawn):
        samples = counts[place * (len(counts) - 1) // max(1, drawn - 1)]
        shapes.append(_column(place, drawn, _level(samples, counts[0]), _BASE, "size", f"{samples:,}"))
    ends = (
        _label(0, _BASE + 18, f"most: {counts[0]:,}", "start"),
        _label(_WIDTH, _BASE + 18, f"fewest: {counts[-1]:,}", "end"),
    )
    return _chart("Samples by class", [*shapes, *ends])


def mix_chart(phases: Sequence[PhaseShares]) -> str:
    """Each phase is as wide as it is long, and its datasets are stacked."""
    scale, shapes, free = _WIDTH / phases[-1].end, [], 0.0
    for phase in phases:
        left, width, top = phase.start * scale, max(0, phase.end - phase.start) * scale, float(_TOP)
        for place, each in ((place, each) for place, each in enumerate(phase.datasets) if each.samples):
            height, text = each.share * (_BASE - _TOP), f"{cut(visible(each.name), 40)} {each.share:.0%}"
            shapes.append(
                f'<rect class="mix mix{place % _COLOURS}" x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" '
                f'height="{height:.1f}"><title>{html.escape(text)}</title></rect>'
            )
            if height > _LINE and width > (_LETTER - 1) * len(text):
                shapes.append(_label(left + width / 2, top + height / 2 + 4, html.escape(text)))
            top += height
        if left >= free:
            shapes.append(_label(left, _BASE + 18, f"{left / _WIDTH:.0%}", "start"))
            free = left + 4 * _LETTER
    return _chart("The mix over the run", [*shapes, _label(_WIDTH, _TOP - 8, f"{phase.end:,} {phase.unit}", "end")])


def lengths_chart(buckets: LengthBuckets) -> str:
    """A column for each bucket. They have different widths, so the labels do not rise evenly."""
    count, most, shapes = len(buckets.edges), max(buckets.samples), []
    for place, (edge, samples) in enumerate(zip(buckets.edges, buckets.samples, strict=True)):
        shapes.append(_column(place, count, _level(samples, most), _BASE, "size", f"up to {number(edge)}: {samples:,}"))
        if (count - 1 - place) % -(-count // 8) == 0:
            x = min(max((place + 0.5) * _WIDTH / count, 4 * _LETTER), _WIDTH - 4 * _LETTER)
            shapes.append(_label(x, _BASE + 18, f"&#8804; {number(edge)}"))
    return _chart("Samples by length", [*shapes, _label(0, _TOP - 8, f"up to {most:,} samples in a bucket", "start")])


def frequencies_chart(buckets: ValueBuckets) -> str:
    """A bar for each of the most frequent values."""
    height, left, shapes = (_BASE + _TOP) / _MOST_ROWS, _WIDTH / 4, []
    for place, (value, samples) in enumerate(zip(buckets.values[:_MOST_ROWS], buckets.samples, strict=False)):
        top, width = place * height, max(2, 0.6 * _WIDTH * samples / buckets.samples[0])
        shapes += [
            _label(left - 8, top + _LINE, html.escape(cut(visible(value), 18)), "end"),
            f'<rect class="size" x="{left}" y="{top + 2:.1f}" width="{width:.1f}" height="{height - 4:.1f}" rx="1.5"/>',
            _label(left + width + 6, top + _LINE, f"{samples:,}", "start"),
        ]
    return _chart("Samples by value", shapes, has_axis=False)


def steps_chart(steps: Steps) -> str:
    """With many ranks, a column stands for several neighbours and shows the fewest and the most among them."""
    per_rank = steps.per_rank
    fewest, most = min(per_rank), max(per_rank)
    run = -(-len(per_rank) // _MOST_COLUMNS)
    groups = [per_rank[first : first + run] for first in range(0, len(per_rank), run)]
    count, stop, shapes = len(groups), _level(fewest, most), []
    for place, group in enumerate(groups):
        ranks = f"rank {place}" if run == 1 else f"ranks {place * run:,} to {place * run + len(group) - 1:,}"
        hint = f"{ranks}: {span(f'{min(group):,}', f'{max(group):,}')}"
        low, high = _level(min(group), most), _level(max(group), most)
        layers = (high, low, "some"), (low, stop, "stuck"), (stop, _BASE, "taken")
        shapes += [_column(place, count, top, bottom, style, hint) for top, bottom, style in layers if top < bottom]
        if count <= _MOST_LABELLED:
            middle = (place + 0.5) * _WIDTH / count
            shapes += [_label(middle, high - 6, f"{group[0]:,}"), _label(middle, _BASE + 18, ranks)]
    if count > _MOST_LABELLED:
        shapes += [
            _label(0, _TOP - 8, f"{most:,} steps" + (f"; a column for every {run:,} ranks" * (run > 1)), "start"),
            _label(0, _BASE + 18, "rank 0", "start"),
            _label(_WIDTH, _BASE + 18, f"rank {len(per_rank) - 1:,}", "end"),
        ]
    if steps.hangs:
        shapes.append(f'<line class="hang" x1="0" x2="{_WIDTH}" y1="{stop:.1f}" y2="{stop:.1f}"/>')
    return _chart("Steps for each rank", shapes)
