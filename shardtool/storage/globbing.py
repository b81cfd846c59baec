"""Wildcards, for every store.

The `glob` functions of Python and of fsspec both leave out a folder in silence if listing it fails.
"""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import unquote

from shardtool.core import urls
from shardtool.core.urls import Entry
from shardtool.storage.backend import Backend, NameFilter, link_loop

_WILDCARD = re.compile(r"[*?\[]")
_Children = Callable[[str, NameFilter, str], Sequence[Entry | str]]


def glob(backend: Backend, pattern: str) -> list[Entry | str]:
    """Matching files as entries, and matching folders as URLs."""
    pattern, mark, query = pattern.partition("?") if urls.is_web(pattern) else (pattern, "", "")
    folder = _WILDCARD.split(pattern)[0].rpartition("/")[0]
    below = pattern[len(folder) + 1 :]
    names = (unquote(below) if urls.is_web(pattern) else below).split("/")
    if urls.is_local(pattern):
        return list(_Walker(backend.children, is_local=True).matches(folder or "/", names))
    return list(_Walker(backend.children, walk=backend.walk).matches(folder + mark + query, names))


class _Walker:
    """On a local disk, as in a shell, a wildcard does not match the dot at the start of a name."""

    def __init__(
        self, children: _Children, *, walk: Callable[[str], list[Entry]] | None = None, is_local: bool = False
    ) -> None:
        self._children = children
        self._walk = walk
        self._is_local = is_local

    def matches(self, folder: str, names: list[str]) -> Iterator[Entry | str]:
        name, below = names[0], names[1:]
        if name == "**":
            yield from self._matches_at_any_depth(folder, below)
        elif not (name or below):
            yield folder
        elif below and not _WILDCARD.search(name):
            # The folder is not listed, since the user may not be allowed to.
            is_normalized = self._is_local or urls.is_web(folder)
            child_url = urls.exact(urls.join(folder, name)) if is_normalized else f"{folder}/{name}"
            yield from self.matches(child_url, below)
        else:
            fits = re.compile(fnmatch.translate(name)).match
            sees_hidden = name.startswith(".") or not self._is_local
            for child in self._children(
                folder, lambda each: each and fits(each) and (sees_hidden or each[0] != "."), _WILDCARD.split(name)[0]
            ):
                if not below:
                    yield child
                elif isinstance(child, str):
                    yield from self.matches(child, below)

    def _matches_at_any_depth(self, folder: str, names: list[str]) -> Iterator[Entry | str]:
        if self._walk:
            # A bucket lists a whole tree in far fewer requests than it has folders.
            tree = _Walker(_children_among(self._walk(folder), folder))
            yield from (match for match in tree.matches("", ["**", *names]) if isinstance(match, Entry))
        elif self._is_local and not names:
            yield folder
        else:
            for each in self._folders(folder, ()):
                yield from self.matches(each, names or ["*"])

    def _folders(self, folder: str, above: tuple[str, ...]) -> Iterator[str]:
        """This one and all below it."""
        real = os.path.realpath(folder) if self._is_local else folder
        if real in above:
            raise link_loop(folder)
        yield folder
        for child in self._children(folder, lambda name: not (self._is_local and name.startswith(".")), ""):
            if isinstance(child, str):
                yield from self._folders(child, (*above, real))


def _children_among(files: list[Entry], root: str) -> _Children:
    """Lists folders without a request. It calls `root` "", and the others by their paths, such as "/a/b"."""
    tree: dict[str, dict[Entry | str, str]] = defaultdict(dict)
    for file in files:
        child: Entry | str = file
        path = f"/{urls.relative(file.url, root)}"
        while path:
            path, _, name = path.rpartition("/")
            tree[path][child] = name
            child = path
    return lambda folder, wanted, _: [child for child, name in tree[folder].items() if wanted(name)]
