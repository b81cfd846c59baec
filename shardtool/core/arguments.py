"""Checking the arguments of the commands and the reader, and wording numbers for their messages."""

import numbers
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardtool.core.errors import UsageError

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Topology:
    ranks: tuple[int, ...]  # one count for each node

    @property
    def nodes(self) -> int:
        return len(self.ranks)

    @property
    def world_size(self) -> int:
        return sum(self.ranks)

    @property
    def flags(self) -> str:
        """The command-line flags that spell this topology."""
        counts = self.ranks[:1] if len(set(self.ranks)) == 1 else self.ranks
        return f"--nodes {self.nodes} --ranks-per-node {','.join(map(str, counts))}"


def whole_number(name: str, value: Any, *, least: int = 1, most: int = 2**63 - 1) -> int:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be a whole number, not {value!r}.") from None
    if number < least:
        raise UsageError(f"{name} must be at least {least}, not {number}.")
    if number > most:
        raise UsageError(f"{name} is {number:,}, above the limit of {most:,}.")
    return number


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < 1e30:
        raise UsageError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def one_of(name: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def comma_list(value: Any) -> list[Any]:
    """`"a,b"`, `["a", "b"]` or a single value, as a list. `{"a": "b"}` stands for `"a=b"`, so no value is lost."""
    if isinstance(value, Mapping):
        return [f"{name}={each}" for name, each in value.items()]
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return list(value) if isinstance(value, Iterable) else [value]


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if size < 999.95 or unit == "PB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
