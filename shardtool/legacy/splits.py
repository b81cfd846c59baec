"""How release 0.2.0 divided samples for `--split`, which `verify --against` has to repeat."""

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from shardtool.core.hashing import Words, derive_key, hash_numbers, mix
from shardtool.core.runs import Indices


def in_split(
    name: str, fractions: Mapping[str, Fraction], seed: int, origins: Indices, key_hashes: Words | None
) -> NDArray[np.bool_]:
    """A sample went by its key or else by its place in the source, and the smallest split came first."""
    salt = derive_key(seed, "split")
    if key_hashes is None:
        hashes = hash_numbers(salt, origins)
    else:
        hashes = mix(mix(key_hashes[:, 0] ^ np.uint64(salt)) ^ key_hashes[:, 1])
    before = sum(share for other, share in fractions.items() if (share, other) < (fractions[name], name))
    start, stop = (
        np.uint64(2**63 if total >= 1 - Fraction(1, 10**9) else math.floor(total * 2**63))
        for total in (before, before + fractions[name])
    )
    places = hashes >> np.uint64(1)
    return (places >= start) & (places < stop)
