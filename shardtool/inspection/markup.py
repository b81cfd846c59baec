"""Building HTML in which users' text stays text: whatever is not `Markup` is escaped."""

import html
import re
from collections.abc import Iterable, Sequence

from shardtool.inspection.shortening import cut

_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST = 2000
_MOST_ROWS = 100


class Markup(str):
    """HTML that shardtool made."""


def escaped(text: str) -> Markup:
    if isinstance(text, Markup):
        return text
    return Markup(html.escape(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], cut(str(text), _LONGEST))))


def tag(name: str, *children: str, style: str = "") -> Markup:
    attribute = f' class="{style}"' if style else ""
    return Markup(f"<{name}{attribute}>{''.join(map(escaped, children))}</{name}>")


def note(text: str) -> Markup:
    return tag("p", text, style="faint")


def section(title: str, *children: str) -> Markup:
    return tag("section", tag("h2", title), *children)


def rest(count: int, shown: int) -> str:
    return note(f"... and {count - shown:,} more, which --json lists.") if count > shown else ""


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A section, or nothing if there are no rows."""
    rows = list(rows)
    head = tag("tr", *(tag("th", cell) for cell in header))
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows[:_MOST_ROWS]]
    return section(title, tag("table", head, *body), rest(len(rows), _MOST_ROWS)) if rows else ""
