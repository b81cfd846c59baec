"""`--split`: dividing samples among splits by a seeded hash."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtool.core.errors import UsageError
from shardtool.core.permutation import Words, derive_key, hash_numbers, mix
from shardtool.sources import keys
from shardtool.sources.samples import Samples

_NAME = re.compile(r"\w[\w.-]{0,99}")
_ROUNDING = Fraction(1, 10**9)  # Three floats of 1/3 need not add up to 1.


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
    if (total := sum(fractions.values())) > 1 + _ROUNDING:
        raise UsageError(f"The fractions of --split add up to {float(total):g}. They may add up to at most 1.")
    return fractions


@dataclass(frozen=True)
class Splitter:
    fractions: dict[str, Fraction]
    seed: int
    key_column: str | None  # Samples with the same value there go to the same split.

    @property
    def text(self) -> str:
        """`parse_fractions` reads it back exactly."""
        return _as_text(self.fractions)

    def _ranges(self) -> dict[str, tuple[int, int]]:
        """The smallest comes first, so that a validation set stays the same when only the largest fraction changes."""
        names = sorted(self.fractions, key=lambda name: (self.fractions[name], name))
        totals = list(itertools.accumulate((self.fractions[name] for name in names), initial=Fraction(0)))
        edges = [2**63 if total >= 1 - _ROUNDING else math.floor(total * 2**63) for total in totals]
        return dict(zip(names, itertools.pairwise(edges), strict=True))

    def _holds(self, name: str, hashes: Words) -> NDArray[np.bool_]:
        start, stop = map(np.uint64, self._ranges()[name])
        places = hashes >> np.uint64(1)
        return (places >= start) & (places < stop)

    def _hash_keys(self, key_hashes: keys.KeyHashes) -> Words:
        return mix(mix(key_hashes[:, 0] ^ np.uint64(derive_key(self.seed, "split"))) ^ key_hashes[:, 1])

    def holds(self, name: str, key_hashes: keys.KeyHashes) -> NDArray[np.bool_]:
        """Whether the split gets the samples with these keys."""
        return self._holds(name, self._hash_keys(key_hashes))

    def divide(self, samples: Samples) -> Iterator[tuple[str, Samples]]:
        if column := self.key_column:
            hashes = self._hash_keys(keys.hash_keys(keys.as_text(samples.column(column), column, samples.file)))
        else:
            hashes = hash_numbers(derive_key(self.seed, "split"), samples.origins)
        for name in self.fractions:
            if len(rows := np.flatnonzero(self._holds(name, hashes))):
                yield name, samples.take(rows)

    def advice(self, short: list[str], needed: int, whole: float) -> str | None:
        """Fractions under which the `short` splits would get `needed` of the `whole` source's samples or groups."""
        # A hash gives about as many as the fraction says, so the margin is four standard deviations and more.
        wanted = (needed + 4 * math.sqrt(needed) + 6) / max(whole, 1)
        scale = Fraction(10) ** (1 - math.floor(math.log10(wanted)))
        enough = math.ceil(wanted * scale) / scale
        fractions = {name: max(each, enough) if name in short else each for name, each in self.fractions.items()}
        largest = max(fractions, key=fractions.__getitem__)
        fractions[largest] -= max(0, sum(fractions.values()) - 1)
        return _as_text(fractions) if fractions[largest] >= enough and fractions != self.fractions else None


def _as_text(fractions: Mapping[str, Fraction]) -> str:
    def number(value: Fraction) -> str:
        return repr(float(value)) if Fraction(repr(float(value))) == value else str(value)

    return ",".join(f"{name}={number(value)}" for name, value in fractions.items())
