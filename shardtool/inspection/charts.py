"""Charts as SVG. They hold only numbers, and their size does not depend on the number of shards or ranks."""

from shardtool.core.arguments import format_size
from shardtool.inspection.results import Spread, Steps
from shardtool.inspection.wording import span

_WIDTH, _HEIGHT = 520, 190
_TOP, _BASE = 22, 164
_MOST_COLUMNS = 64
_MOST_LABELLED = 12


def _chart(title: str, shapes: list[str]) -> str:
    axis = f'<line class="axis" x1="0" x2="{_WIDTH}" y1="{_BASE}" y2="{_BASE}"/>'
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
