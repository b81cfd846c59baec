"""Columns, windows, pins and weights, as the user gives them and as a manifest holds them."""

import fnmatch
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from shardtool.core.arguments import comma_list, counted, whole_number
from shardtool.core.errors import BadInput, UsageError
from shardtool.documents.dataset import Dataset
from shardtool.documents.manifest import LONGEST_MIX_PERIOD, Expressions, Window

if TYPE_CHECKING:
    from shardtool.planning.phases import BudgetChoices

Pins = Mapping[str, int] | Sequence[str] | str
Weights = Mapping[str, float] | Sequence[float] | str
_WEIGHT_TOLERANCE = 0.001  # of each weight itself


@dataclass(frozen=True)
class PlanChoices:
    seed: int | None
    columns: list[str] | None
    weights: Weights | None  # parsed once the datasets are told apart
    pins: dict[str, int]
    window: Window | None
    sql: dict[str, str]  # the expressions that were given, by their arguments' names
    budget: "BudgetChoices"

    @property
    def has_weights(self) -> bool:
        return self.weights is not None or bool(self.budget.phases)

    def expressions(self, old: Expressions | None) -> Expressions | None:
        """Each replaces the old one, except that exclusions add up."""
        given, old = dict(self.sql), old or Expressions()
        exclude = list(dict.fromkeys(filter(None, [*old.exclude, given.pop("exclude", "")])))
        new = replace(old, **given, exclude=exclude)
        return None if new == Expressions() else new

    def __post_init__(self) -> None:
        if self.pins and self.has_weights:
            raise UsageError("--weights gives every rank a part of each dataset, which --pin would undo. Give one.")


def parse_columns(given: str | Sequence[str] | None) -> list[str] | None:
    if given is None:
        return None
    names = comma_list(given)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise UsageError(f"--columns takes names, such as text,label, not {given!r}.")
    return names


def parse_sql(**given: str | None) -> dict[str, str]:
    for name, text in given.items():
        if text is not None and not isinstance(text, str):
            raise UsageError(f"--{name.replace('_', '-')} takes one SQL expression as text, not {text!r:.60}.")
    return {name: text.strip() for name, text in given.items() if text is not None}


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


def is_named(given: object) -> bool:
    return isinstance(given, Mapping) or any("=" in str(part) for part in comma_list(given))


def by_name(flag: str, given: Weights, names: list[str], default: object) -> list[Any]:
    """A value for each dataset, from NAME=VALUE pairs."""
    pairs = given.items() if isinstance(given, Mapping) else [str(n).rpartition("=")[::2] for n in comma_list(given)]
    values: dict[str, object] = {}
    for name, value in ((str(name).strip().rstrip("/"), value) for name, value in pairs):
        if name not in names or name in values:
            fault = f"names {name} twice" if name in values else f"has {name or value!r}, which names no dataset"
            raise UsageError(f"{flag} {fault}. Give NAME=NUMBER, with names from: {', '.join(names)}.")
        values[name] = value
    return [values.get(name, default) for name in names]


def parse_proportions(flag: str, given: Weights, names: list[str], *, may_pause: bool = True) -> list[float]:
    """They are given in the datasets' order or by name, and then one that is not named has 0."""
    parts = by_name(flag, given, names, 0) if is_named(given) else comma_list(given)
    if len(parts) != len(names):
        raise UsageError(
            f"{flag} has {counted(len(parts), 'value')} for {counted(len(names), 'dataset')}. Give one each, by name "
            f"or in this order: {', '.join(names)}."
        )
    try:
        weights = [float(Fraction(float(Fraction(part) if "/" in str(part) else part))) for part in parts]
    except (ValueError, TypeError, OverflowError, ZeroDivisionError):
        weights = []
    if may_pause and (not any(weights) or min(weights) < 0):
        raise UsageError(f"{flag} must be positive numbers, or 0 to pause some of the datasets, not {given!r}.")
    if not may_pause and (not weights or min(weights) <= 0):
        raise UsageError(
            f"{flag} must be positive numbers, not {given!r}. To give a dataset none, leave it out, and bring it "
            "in later with `plan --from --add`."
        )
    return weights


def parse_weights(given: Weights, names: list[str], *, may_pause: bool = False) -> list[int]:
    """Whole numbers in the same proportions: exactly if their sum can stay within the period, else nearly."""
    weights = list(map(Fraction, parse_proportions("--weights", given, names, may_pause=may_pause)))
    total, count = sum(weights), len(names)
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
