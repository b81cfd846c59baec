"""Columns, windows, pins and weights, as the user gives them and as a manifest holds them."""

import fnmatch
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from shardtool.core.arguments import comma_list, counted, whole_number
from shardtool.core.errors import BadInput, UsageError
from shardtool.documents.dataset import Dataset
from shardtool.documents.manifest import LONGEST_MIX_PERIOD, Window

Pins = Mapping[str, int] | Sequence[str] | str
_WEIGHT_TOLERANCE = 0.001  # of each weight itself


@dataclass(frozen=True)
class PlanChoices:
    seed: int | None
    columns: list[str] | None
    weights: str | Sequence[float] | None  # parsed once the datasets are told apart
    pins: dict[str, int]
    window: Window | None

    def __post_init__(self) -> None:
        if self.pins and self.weights is not None:
            raise UsageError("--weights gives every rank a part of each dataset, which --pin would undo. Give one.")


def parse_columns(given: str | Sequence[str] | None) -> list[str] | None:
    if given is None:
        return None
    names = comma_list(given)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise UsageError(f"--columns takes names, such as text,label, not {given!r}.")
    return names


def parse_window(length: int | None, stride: int | None) -> Window | None:
    if length is None:
        if stride is not None:
            raise UsageError("--stride is the step between windows, so it needs --window.")
        return None
    return Window(
        length=whole_number("--window", length, most=2**62),
        stride=whole_number("--stride", 1 if stride is None else stride, most=2**62),
    )


def parse_pins(given: Pins | None) -> dict[str, int]:
    if isinstance(given, Mapping):
        pairs: list[tuple[str, Any]] = [(str(pattern), rank) for pattern, rank in given.items()]
    else:
        pairs = [str(pin).rpartition("=")[::2] for pin in ([given] if isinstance(given, str) else given or ())]
    pins: dict[str, int] = {}
    for pattern, text in pairs:
        if not pattern:
            raise UsageError(f"--pin takes GLOB=RANK, such as 'eu/*=0', not {text!r}.")
        rank = whole_number(f"The rank of --pin {pattern}", text, least=0)
        if pins.setdefault(pattern, rank) != rank:
            raise UsageError(f"--pin {pattern}={pins[pattern]} and --pin {pattern}={rank} conflict. Give one.")
    return dict(sorted(pins.items()))


def check_pinned_ranks(pins: Mapping[str, int], ranks: int) -> None:
    for pattern, rank in pins.items():
        if rank >= ranks:
            raise UsageError(f"--pin {pattern}={rank} names no rank. Choose from 0 to {ranks - 1}, and give every pin.")


def pinned_shards(pins: Mapping[str, int], datasets: Sequence[Dataset], ranks: int) -> dict[tuple[int, int], int]:
    """The rank of each pinned (dataset, shard)."""
    check_pinned_ranks(pins, ranks)
    owners: dict[tuple[int, int], str] = {}
    paths = (
        {(d, s): shard.path for d, dataset in enumerate(datasets) for s, shard in enumerate(dataset.shards)}
        if pins
        else {}
    )
    for pattern, rank in pins.items():
        matches = re.compile(fnmatch.translate(pattern)).match
        found = [place for place, path in paths.items() if path == pattern or matches(path)]
        if not found:
            raise BadInput(f"--pin {pattern} matches no shard. Paths are within the dataset, such as {paths[0, 0]}.")
        for place in found:
            if pins[other := owners.setdefault(place, pattern)] != rank:
                raise BadInput(
                    f"--pin {other}={pins[other]} and --pin {pattern}={rank} conflict over {paths[place]}. Narrow "
                    "one of them."
                )
    return {place: pins[pattern] for place, pattern in owners.items()}


def parse_weights(given: str | Sequence[float], count: int, *, may_pause: bool = False) -> list[int]:
    """Whole numbers in the same proportions: exactly if their sum can stay within the period, else nearly."""
    parts = comma_list(given)
    if len(parts) != count:
        raise UsageError(
            f"--weights has {counted(len(parts), 'value')} for {counted(count, 'dataset')}. Give one each."
        )
    try:
        weights = [Fraction(float(Fraction(part) if "/" in str(part) else part)) for part in parts]
    except (ValueError, TypeError, OverflowError, ZeroDivisionError):
        weights = []
    if may_pause and (not any(weights) or min(weights) < 0):
        raise UsageError(f"--weights must be positive numbers, or 0 to pause some of the datasets, not {given!r}.")
    if not may_pause and (not weights or min(weights) <= 0):
        raise UsageError(
            f"--weights must be positive numbers, not {given!r}. To give a dataset none, leave it out, and bring it "
            "in later with `plan --from --add`."
        )
    total = sum(weights)
    shares = np.array([float(weight / total) for weight in weights])
    simple = [(weight / total).limit_denominator(LONGEST_MIX_PERIOD) for weight in weights]
    exact = math.lcm(*(share.denominator for share in simple))
    longest = LONGEST_MIX_PERIOD - count  # Rounding may add to it.
    periods = np.arange(longest, 0, -1)
    if exact <= LONGEST_MIX_PERIOD and sum(simple) == 1:
        periods = np.append(exact, periods)
    for wanted in sorted(share for share in shares if share):
        periods = periods[abs((periods * wanted).round() - periods * wanted) <= periods * wanted * _WEIGHT_TOLERANCE]
    for period in periods:
        whole = (shares * period).round()
        if (abs(whole / whole.sum() - shares) <= shares * _WEIGHT_TOLERANCE).all():
            return list(map(int, whole))
    nearest = ",".join(str(max(round(share * longest), int(share > 0))) for share in shares)
    raise UsageError(
        f"--weights {given!r} cannot each be kept to a thousandth, since a mix repeats after at most "
        f"{LONGEST_MIX_PERIOD:,} draws. The nearest that can is --weights {nearest}."
    )
