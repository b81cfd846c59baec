"""`--rank-by`: the rank that gets each sample."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardtool.core.hashing import derive_key, hash_numbers, mix
from shardtool.core.runs import Indices, by_value
from shardtool.sources import keys
from shardtool.sources.samples import Samples


@dataclass(frozen=True)
class Ranker:
    column: str
    alpha: float | None  # of --dirichlet
    world_size: int
    seed: int

    def ranks(self, samples: Samples) -> Indices:
        """Values are compared as text, so that 7 in one dataset is "7" in another."""
        texts = keys.as_text(samples.column(self.column), self.column, samples.file)
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        which, values = np.array([numbers[text] for text in texts]), list(numbers)
        if self.alpha is None:
            ranks: Indices = np.array(list(map(self._rank_of, values)))[which]
            return ranks
        words = mix(hash_numbers(derive_key(self.seed, "dirichlet"), samples.origins) + samples.parts.astype(np.uint64))
        chances, ranks = (words >> np.uint64(11)) / 2**53, np.empty(len(texts), np.int64)
        for number, rows in by_value(which):
            edges = _shares(self._hash(values[number]), self.alpha, self.world_size)
            ranks[rows] = edges.searchsorted(chances[rows], side="right")
        return ranks

    def _hash(self, value: bytes) -> int:
        return xxh3_64_intdigest(value, derive_key(self.seed, "ranks"))

    def _rank_of(self, value: bytes) -> int:
        digits = value.strip()
        is_rank = digits.isdigit() and len(digits) < 10 and int(digits) < self.world_size
        return int(digits) if is_rank else self._hash(value) % self.world_size


@functools.lru_cache(1024)
def _shares(key: int, alpha: float, ranks: int) -> NDArray[np.float64]:
    """Where each rank's share of one value ends, but for the last."""
    return np.random.default_rng(key).dirichlet([alpha] * ranks).cumsum()[:-1]
