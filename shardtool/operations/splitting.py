"""`--split`: dividing samples among splits by a seeded hash of their keys or contents."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtool.core.errors import UsageError
from shardtool.core.hashing import Words, derive_key, mix
from shardtool.operations.sameness import content_hashes
from shardtool.sources import keys
from shardtool.sources.samples import Samples
from shardtool.sources.split_names import split_word

DROPPED = "_"
_NAME = re.compile(r"\w[\w.-]{0,99}")
_ROUNDING = Fraction(1, 10**9)  # Three floats of 1/3 need not add up to 1.
_SURELY_SOME = 12  # A split that can expect so many samples gets none less than once in 100,000 times.


def parse_fractions(given: str | Mapping[str, Any]) -> dict[str, Fraction]:
    if isinstance(given, Mapping):
        pairs = [(str(name), str(value)) for name, value in given.items()]
    else:
        pairs = [(name.strip(), value) for name, _, value in (each.partition("=") for each in str(given).split(","))]
    try:
        fractions = {name: Fraction(value if "/" in value else repr(float(value))) for name, value in pairs}
    except (ValueError, ZeroDivisionError):
        fractions = {}
    if not fractions or min(fractions.values()) <= 0:
        raise UsageError(f"--split takes names with fractions above 0, such as train=0.99,val=0.01, not {given!r}.")
    for name in fractions:
        if not _NAME.fullmatch(name) or name in ("shards", "groups", "index.json", "manifest.json"):
            raise UsageError(f"--split cannot name a folder {name!r}. Use a word such as train or val.")
    if len({name.lower() for name in fractions}) < len(pairs):
        raise UsageError(f"--split {given!r} names a split twice. Name each once.")
    return fractions


def whole_fractions(given: str | Mapping[str, Any]) -> dict[str, Fraction]:
    fractions = parse_fractions(given)
    rest = 1 - sum(fractions.values(), Fraction(0))
    if abs(rest) > _ROUNDING:
        mended = _as_text(fractions | {DROPPED: fractions.get(DROPPED, Fraction(0)) + rest})
        advice = f" Name every split in one command, or drop the rest with --split {mended}." if rest > 0 else ""
        raise UsageError(f"The fractions of --split add up to {float(1 - rest):.10g}, and must add up to 1.{advice}")
    if fractions.keys() == {DROPPED}:
        raise UsageError(f"--split {given!r} drops every sample. Name a split to keep.")
    return fractions


@dataclass(frozen=True)
class Splitter:
    fractions: dict[str, Fraction]
    seed: int
    key_column: str | None  # Samples with the same value there go to the same split.
    text_columns: tuple[str, ...] = ()  # Without a key, these decide, or else all the content does.
    depth: int = 0  # how often the samples have been through --split before

    @property
    def names(self) -> list[str]:
        return [name for name in self.fractions if name != DROPPED]

    @property
    def settings(self) -> dict[str, str]:
        settings = {"fractions": self.text} | ({"depth": str(self.depth)} if self.depth else {})
        if self.key_column:
            return settings | {"by": "key", "column": self.key_column}
        if self.text_columns:
            return settings | {"by": "text", "text": ",".join(self.text_columns)}
        return settings | {"by": "content"}

    @property
    def text(self) -> str:
        """`parse_fractions` reads it back exactly."""
        return _as_text(self.fractions)

    def _order(self, name: str) -> tuple[int, Fraction, str]:
        """Held-out splits come first, so that they stay the same when only the others' fractions change.

        Training comes last, so that it keeps clear of them even if another command writes it.
        """
        return {"train": 2, "": 1}.get(split_word(name), 0), self.fractions[name], name

    def holds(self, name: str, hashes: Words) -> NDArray[np.bool_]:
        """Whether the split gets the samples with these hashes."""
        before = sum(share for other, share in self.fractions.items() if self._order(other) < self._order(name))
        start, stop = (
            np.uint64(2**63 if total >= 1 - _ROUNDING else math.floor(total * 2**63))
            for total in (before, before + self.fractions[name])
        )
        places = hashes >> np.uint64(1)
        return (places >= start) & (places < stop)

    @property
    def _salt(self) -> np.uint64:
        """The samples of a split all have hashes in one range, so splitting them again takes another hash."""
        return np.uint64(derive_key(self.seed, "split", *([self.depth] if self.depth else [])))

    def hashes_of_keys(self, key_hashes: keys.KeyHashes) -> Words:
        return mix(mix(key_hashes[:, 0] ^ self._salt) ^ key_hashes[:, 1])

    def hashes(self, samples: Samples) -> Words:
        if column := self.key_column:
            return self.hashes_of_keys(keys.hash_keys(keys.as_text(samples.column(column), column, samples.file)))
        return mix(content_hashes(samples, self.text_columns) ^ self._salt)

    def hashes_of_results(self, results: Samples, source_keys: Mapping[int, Any]) -> Words:
        """For all that --map has made of some rows. Without a key, each goes with the first result of its row."""
        if column := self.key_column:
            pairs = zip(results.rows.tolist(), results.records(), strict=True)
            keyed = [{column: each.get(column, source_keys[row])} for row, each in pairs]
            return self.hashes(results.rewritten(results.rows, results.parts, keyed))
        is_first = results.parts == 0
        hashes: Words = self.hashes(results.take(np.flatnonzero(is_first)))[np.cumsum(is_first) - 1]
        return hashes

    def divide(self, samples: Samples, hashes: Words | None = None) -> Iterator[tuple[str, Samples]]:
        hashes = self.hashes(samples) if hashes is None else hashes
        for name in self.names:
            if len(rows := np.flatnonzero(self.holds(name, hashes))):
                yield name, samples.take(rows)

    def advice(self, empty: list[str], whole: float) -> str | None:
        """Fractions under which the `empty` splits would get some of the `whole` source's samples or groups."""
        wanted = _SURELY_SOME / max(whole, 1)
        scale = Fraction(10) ** (1 - math.floor(math.log10(wanted)))
        enough = math.ceil(wanted * scale) / scale
        fractions = {name: max(each, enough) if name in empty else each for name, each in self.fractions.items()}
        largest = max(fractions, key=fractions.__getitem__)
        fractions[largest] -= max(0, sum(fractions.values()) - 1)
        return _as_text(fractions) if fractions[largest] >= enough and fractions != self.fractions else None


def _as_text(fractions: Mapping[str, Fraction]) -> str:
    def number(value: Fraction) -> str:
        return repr(float(value)) if Fraction(repr(float(value))) == value else str(value)

    return ",".join(f"{name}={number(value)}" for name, value in fractions.items())
